import io
import json
import os
import random
import re
import warnings
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.functional import cross_entropy
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    Sampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    get_worker_info,
)

from igo_timm import SHB, IGOError, IGOLoader, make_plan
from igo_timm._seeding import own_randomness
from igo_timm.integrations.loop._source import MODEL, READING
from tests.trainer.toys import finish, start, start_ranks

SAMPLES, EPOCHS = 103, 3
INPUTS = torch.randn(SAMPLES, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
LABELS = (INPUTS[:, 0] > 0).long()
DATA = TensorDataset(INPUTS, LABELS, torch.arange(SAMPLES))
EVERY_SAMPLE = list(range(SAMPLES))


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 4), *middle, nn.Tanh(), nn.Linear(4, 2)).double()


def loader_for(data, model=None, **settings):
    optimizer = SHB((model or network()).parameters(), lr=0.1, momentum=0.9)
    return IGOLoader(data, optimizer, **{"epochs": EPOCHS} | settings), optimizer


def train(loader, model, optimizer, backward=torch.Tensor.backward, until=None):
    """Returns each update's micro-batches, as their indices and weights."""
    seen = []
    for _ in range(loader.epoch, EPOCHS):
        for update in loader:
            seen.append([])
            for (inputs, labels, indices), weight in update:
                backward(cross_entropy(model(inputs), labels) * weight)
                seen[-1].append((indices.tolist(), weight))
            optimizer.step()
            optimizer.zero_grad()
            if update.number == until:
                return seen
    return seen


def indices_of(seen):
    return [index for update in seen for indices, weight in update if weight for index in indices]


def epochs_of(data, **settings):
    model = network()
    loader, optimizer = loader_for(data, model, **settings)
    return np.reshape(indices_of(train(loader, model, optimizer)), (EPOCHS, -1)).tolist()


def plain_run(order, warmup_epochs=0, **settings):
    """Whole batches, cut and stepped by hand. `order` is the run's indices."""
    model, plan = network(), make_plan(lr=0.1, epochs=EPOCHS, num_samples=SAMPLES, **settings)
    optimizer, done, sizes = torch.optim.SGD(model.parameters(), momentum=0.9), 0, []
    while done < len(order):
        stage, left = plan[done * len(plan) // len(order)], SAMPLES - done % SAMPLES
        sizes.append(left if left < 1.5 * stage.batch_size else stage.batch_size)
        warmup = min(1, done / (warmup_epochs * SAMPLES)) if warmup_epochs else 1
        optimizer.param_groups[0].update(lr=stage.lr * warmup, momentum=stage.momentum)
        batch = order[done : done + sizes[-1]]
        optimizer.zero_grad()
        cross_entropy(model(INPUTS[batch]), LABELS[batch]).backward()
        optimizer.step()
        done += sizes[-1]
    return model, sizes


def assert_same_weights(model, other, tolerance=1e-13):
    torch.testing.assert_close(list(model.parameters()), list(other.parameters()), rtol=0, atol=tolerance)


@pytest.mark.parametrize("method", ["lr_batch", "momentum_batch"])
@pytest.mark.parametrize("wrapped", [False, True])
def test_it_equals_a_plain_large_batch_loop(method, wrapped):
    model, settings = network(), {"method": method, "warmup_epochs": 0.5}
    data, sizes = (DataLoader(DATA, 10, shuffle=True), {}) if wrapped else (DATA, {"batch_size": 10})
    loader, optimizer = loader_for(data, model, **settings, **sizes)
    first_epoch = len(loader)
    with warnings.catch_warnings(action="error"):
        seen = train(loader, model, optimizer)
    plain, sizes = plain_run(indices_of(seen), batch_size=10, **settings)
    assert_same_weights(model, plain)
    assert [len(indices_of([update])) for update in seen] == sizes
    assert (loader.total_updates, sum(sizes[:first_epoch])) == (len(sizes), SAMPLES)
    assert max(len(indices) for update in seen for indices, _ in update) == 10 < max(sizes) / 2
    epochs = np.reshape(indices_of(seen), (EPOCHS, -1)).tolist()
    assert all(sorted(epoch) == EVERY_SAMPLE for epoch in epochs)
    assert epochs[0] != epochs[1] != EVERY_SAMPLE


def test_an_epochs_last_few_samples_join_the_update_before():
    loader, _ = loader_for(DataLoader(DATA, 25), method="lr")
    assert [update.size for update in loader if list(update)] == [25, 25, 25, 28]


def test_samplers_keep_their_meaning():
    def epochs_by(sampler):
        return epochs_of(DataLoader(DATA, 10, sampler=sampler))

    assert epochs_by(None) == [EVERY_SAMPLE] * EPOCHS
    assert sorted(epochs_by(SubsetRandomSampler(range(0, 100, 2)))[1]) == list(range(0, 100, 2))
    weighted = epochs_by(WeightedRandomSampler([1.0] * 3 + [0.0] * 100, 60))
    assert (np.shape(weighted), set(weighted[0])) == ((EPOCHS, 60), {0, 1, 2})
    whole = DistributedSampler(DATA, num_replicas=1, rank=0, seed=4)
    whole.set_epoch(2)
    assert epochs_by(DistributedSampler(DATA, num_replicas=2, rank=1, seed=4))[2] == list(whole)


def test_the_seed_that_would_shuffle_the_loader_still_does():
    def first_batch(global_seed, own_seed=None):
        generator = own_seed and torch.Generator().manual_seed(own_seed)
        model = network()
        torch.manual_seed(global_seed)
        loader, optimizer = loader_for(DataLoader(DATA, 10, shuffle=True, generator=generator), model)
        return train(loader, model, optimizer, until=0)

    assert first_batch(1) == first_batch(1) != first_batch(2)
    assert first_batch(1, own_seed=5) == first_batch(2, own_seed=5) != first_batch(1, own_seed=6)


def test_drop_last_gives_full_micro_batches_only():
    model = network()
    loader, optimizer = loader_for(DataLoader(DATA, 10, drop_last=True), model)
    seen = train(loader, model, optimizer)
    assert indices_of(seen) == list(range(100)) * EPOCHS
    assert {len(indices) for update in seen for indices, _ in update} == {10}
    assert max(map(len, seen)) > 1


class Noisy(Dataset):
    shift = 0

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        noise = random.random() + np.random.rand() + torch.rand(()).item()
        return INPUTS[index] + noise, LABELS[index], index + self.shift


def shift_in_worker(worker_id):
    get_worker_info().dataset.shift = 1000


def collated(**workers):
    """The augmented values of two epochs, and the shifts that `shift_in_worker` left in their indices."""

    def collate(samples):
        return [sample[0][0].item() for sample in samples], {sample[2] // 1000 for sample in samples}

    loader, _ = loader_for(DataLoader(Noisy(), 10, collate_fn=collate, **workers), seed=0)
    batches = [batch for _ in range(2) for update in loader for batch, _ in update]
    return [value for values, _ in batches for value in values], set().union(*(s for _, s in batches))


@pytest.fixture(scope="module")
def collated_by_workers():
    return collated(num_workers=2, persistent_workers=True, worker_init_fn=shift_in_worker)


def test_collate_fn_gets_every_sample_augmented_anew():
    values, shifts = collated()
    assert (len(set(values)), shifts) == (2 * SAMPLES, {0})


def test_the_loaders_workers_are_kept(collated_by_workers):
    assert collated_by_workers[1] == {1}


def test_the_draws_do_not_depend_on_the_workers(collated_by_workers):
    assert collated_by_workers[0] == collated()[0]


def test_a_hugging_face_data_set_is_read():
    data = datasets.Dataset.from_dict({"x": EVERY_SAMPLE}).with_format("torch")
    loader, _ = loader_for(data, batch_size=10)
    assert sorted(x for update in loader for batch, _ in update for x in batch["x"].tolist()) == EVERY_SAMPLE


class Jitter(nn.Module):
    def forward(self, inputs):
        return inputs * (0.5 + random.random() * np.random.rand())


@pytest.mark.parametrize("until", [2, 8, 12])
@pytest.mark.parametrize("optimizer_first", [False, True])
def test_resuming_is_exact_with_noise_everywhere(until, optimizer_first):
    def build(seed, optimizer_state=None):
        model = network(nn.Dropout(0.3), Jitter())
        optimizer = SHB(model.parameters(), lr=0.1, momentum=0.9)
        if optimizer_state:
            optimizer.load_state_dict(optimizer_state)
        torch.manual_seed(seed)
        data = DataLoader(Noisy(), 10, shuffle=True)
        return IGOLoader(data, optimizer, epochs=EPOCHS, method="momentum_batch"), model, optimizer

    whole, before, file = build(1), build(1), io.BytesIO()
    expected, seen = train(*whole), train(*before, until=until)
    torch.save([part.state_dict() for part in before], file)
    states = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert json.loads(json.dumps(states[0])) == states[0]
    after = build(2, optimizer_first and states[2])
    for part, state in zip(after, states, strict=True):
        part.load_state_dict(state)
    assert seen + train(*after) == expected
    assert_same_weights(after[1], whole[1], tolerance=0)


def test_each_update_has_the_draws_of_a_loop_that_seeds_and_keeps_at_every_turn():
    def draws():
        return random.random(), np.random.randn(), torch.rand(()).item()

    data = DataLoader(range(90), 10, collate_fn=lambda _: draws())
    loader, _ = loader_for(data, seed=5, batch_size=30, batch_schedule="0:1x")
    seen = [[(batch, draws()) for batch, _ in update] for update in loader]

    expected, cpu = [], torch.device("cpu")
    for number, first in enumerate(range(0, 90, 30)):
        expected.append([])
        with own_randomness(cpu, (5, MODEL, number, 0)):
            for place in range(first, first + 30, 10):
                with own_randomness(cpu, (5, READING, 0, place)):
                    batch = draws()
                expected[-1].append((batch, draws()))
    assert seen == expected


@pytest.mark.gpu
def test_a_collator_that_draws_on_the_gpu_gets_new_numbers_in_each_update():
    data = DataLoader(range(90), 10, collate_fn=lambda _: torch.rand((), device="cuda").item())
    loader, _ = loader_for(data, network().cuda(), batch_schedule="0:1x")
    assert len({batch for update in loader for batch, _ in update}) == 9


def test_an_updates_stage_is_its_own_whenever_it_is_read():
    loader, _ = loader_for(
        DataLoader(DATA, 10), epochs=1, schedule=lambda done: 1 - done, batch_schedule="0:1x"
    )
    updates = [update for update in loader if list(update)]
    expected = [0.1 * (1 - start / SAMPLES) for start in range(0, SAMPLES, 10)]
    assert [update.stage.lr for update in updates] == pytest.approx(expected)


def test_the_loops_own_random_numbers_are_untouched():
    def next_draws(between):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        between()
        return random.random(), np.random.rand(), torch.rand(1).item()

    model = network(nn.Dropout(), Jitter())
    loader, optimizer = loader_for(DataLoader(Noisy(), 10, shuffle=True), model)
    assert next_draws(lambda: train(loader, model, optimizer)) == next_draws(lambda: None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "lr"}, "method was lr_batch, now lr. To go on, set method=lr_batch"),
        ({"epochs": 4}, "total_samples was 309, now 412"),
        ({"warmup_epochs": 1}, "warmup_samples was 0.0, now 103.0"),
    ],
)
def test_the_state_of_another_plan_is_refused(change, message):
    state = loader_for(DATA, batch_size=10)[0].state_dict()
    with pytest.raises(IGOError, match=message):
        loader_for(DATA, batch_size=10, **change)[0].load_state_dict(state)


@pytest.mark.parametrize(
    ("damage", "message"),
    [({"position": 3}, "no update starts"), ({"format_version": 3}, "format 3"), ({"plan": {}}, "damaged")],
)
def test_a_damaged_state_is_refused(damage, message):
    loader, optimizer = loader_for(DATA, batch_size=10)
    with pytest.raises(IGOError, match=message):
        loader.load_state_dict(loader.state_dict() | damage)
    with pytest.raises(IGOError, match="not the state of an IGOLoader"):
        loader.load_state_dict(optimizer.state_dict())


class Private(Sampler):
    """Its order follows from nothing that a resumed run could restore."""

    def __init__(self, seed, length=SAMPLES):
        self.generator, self.length = np.random.default_rng(seed), length

    def __len__(self):
        return self.length

    def __iter__(self):
        return iter(self.generator.permutation(SAMPLES).tolist())


def test_an_epoch_is_not_continued_in_another_order():
    model = network()
    loader, optimizer = loader_for(DataLoader(DATA, 10, sampler=Private(0)), model)
    train(loader, model, optimizer, until=2)
    with pytest.raises(IGOError, match="not the one that it began with"):
        train(loader, model, optimizer)


class OwnLoader(DataLoader):
    def __iter__(self):
        return (batch[::-1] for batch in super().__iter__())


class OwnBatches(BatchSampler):
    def __iter__(self):
        return (batch[::-1] for batch in super().__iter__())


class OwnShards(DistributedSampler):
    pass


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (DataLoader(DATA, batch_sampler=OwnBatches(range(SAMPLES), 4, False)), "cannot keep a batch_sampler"),
        (DataLoader(DATA, batch_size=None), "cannot keep a batch_sampler"),
        (OwnLoader(DATA, 10), "OwnLoader iterates in its own way"),
        (DataLoader(DATA, 10, sampler=OwnShards(DATA, 2, 0)), "sampler of the whole epoch"),
        (DataLoader(DATA, 10, sampler=Private(0, length=100)), "gave 103 samples"),
        (DataLoader(DATA, 200, drop_last=True), "fewer than one batch"),
        (torch.utils.data.ChainDataset([]), "takes indices"),
        ({"train": DATA}, "takes indices"),
    ],
)
def test_what_cannot_be_kept_is_refused(data, message):
    with pytest.raises(IGOError, match=message):
        next(iter(loader_for(data)[0]))


@pytest.mark.parametrize("mistake", ["step", "zero_grad"])
def test_a_call_left_in_the_inner_loop_is_refused(mistake):
    model = network()
    loader, optimizer = loader_for(DataLoader(DATA, 5), model, batch_size=10)

    def backward(loss):
        getattr(optimizer, mistake)()
        loss.backward()

    with pytest.raises(IGOError, match=rf"{mistake}\(\) once per update"):
        train(loader, model, optimizer, backward)


def test_other_mistakes_of_a_loop_are_named():
    model = network()
    loader, optimizer = loader_for(DataLoader(DATA, 10), model)
    with pytest.raises(IGOError, match="update 0 was left before its last"):
        list(loader)
    update = next(iter(loader))
    list(update)
    with pytest.raises(IGOError, match="only once"):
        list(update)
    optimizer.param_groups[0]["lr"] /= 2
    with pytest.warns(UserWarning, match="own scheduler"):
        train(loader, model, optimizer)
    with pytest.raises(IGOError, match="3 epochs are over"):
        list(loader)


def documented(number):
    page = (Path(__file__).parents[2] / "docs" / "own-loop.md").read_text()
    return re.findall(r"```python\n(.*?)```", page, re.DOTALL)[number]


def assert_documented_loop_is_the_plain_one(number):
    inputs, model, seen = INPUTS.repeat(20, 1), network(), []

    class Recorded(Dataset):
        def __len__(self):
            return len(inputs)

        def __getitem__(self, index):
            seen.append(index % SAMPLES)
            return inputs[index], LABELS[index % SAMPLES]

    names = {"model": model, "dataset": Recorded()}
    with warnings.catch_warnings(action="error", category=UserWarning):
        exec(documented(number), names)
    plain, plan, done = network(), make_plan(epochs=12, batch_size=64, num_samples=len(inputs)), 0
    optimizer = torch.optim.SGD(plain.parameters(), momentum=0.9)
    assert len(seen) == 12 * len(inputs)
    for stage in plan:
        optimizer.param_groups[0]["lr"] = stage.lr
        for left in reversed(range(int(len(inputs) / stage.batch_size + 0.5))):
            end = done + stage.batch_size if left else (stage.stage + 1) * len(inputs)
            optimizer.zero_grad()
            cross_entropy(plain(INPUTS[seen[done:end]]), LABELS[seen[done:end]]).backward()
            optimizer.step()
            done = end
    assert_same_weights(model, plain, 1e-11)


def test_the_documented_loops_are_the_plain_one():
    assert_documented_loop_is_the_plain_one(0)
    assert finish(start(assert_documented_loop_is_the_plain_one, 2)) == [0]


def accelerated(accelerator, data, compiled=False, **settings):
    model = network()
    optimizer = SHB(model.parameters(), lr=0.1, momentum=0.9)
    model, optimizer, data = accelerator.prepare(model, optimizer, data)
    torch.manual_seed(accelerator.process_index)  # Users often seed each process in its own way.
    model = torch.compile(model, backend="eager") if compiled else model
    return IGOLoader(data, optimizer, epochs=EPOCHS, model=model, **settings), model, optimizer


def assert_ranks_equal_the_plain_loop(accelerator, data, first_batch, **settings):
    loader, model, optimizer = accelerated(accelerator, data, **settings)
    exchanges = []
    getattr(model, "_orig_mod", model).register_comm_hook(
        None, lambda _, bucket: exchanges.append(1) or allreduce_hook(None, bucket)
    )
    ranks = [None, None]
    torch.distributed.all_gather_object(ranks, train(loader, model, optimizer, accelerator.backward))
    order = indices_of(share for shares in zip(*ranks, strict=True) for share in shares)
    assert all(sorted(epoch) == EVERY_SAMPLE for epoch in np.reshape(order, (EPOCHS, -1)).tolist())
    plain, sizes = plain_run(order, batch_size=first_batch)
    assert_same_weights(model, plain, 1e-11)
    assert len(exchanges) == len(sizes)
    assert list(map(len, ranks[0])) == list(map(len, ranks[1]))
    return sum(weight == 0 for update in ranks[1] for _, weight in update)


def ranks_equal_the_plain_loop(folder):
    accelerator = Accelerator(cpu=True)
    assert accelerator.num_processes == 2
    assert not assert_ranks_equal_the_plain_loop(accelerator, DataLoader(DATA, 4, shuffle=True), 8)
    assert not assert_ranks_equal_the_plain_loop(accelerator, DATA, 9, batch_size=9, micro_batch_size=4)
    assert assert_ranks_equal_the_plain_loop(accelerator, DATA, 1, batch_size=1)  # Shares are empty.
    assert_ranks_equal_the_plain_loop(accelerator, DataLoader(DATA, 8), 16, compiled=True)
    for options, batch in (({"split_batches": True}, 8), ({"dispatch_batches": True}, 16)):
        other = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))
        assert_ranks_equal_the_plain_loop(other, DataLoader(DATA, 8, shuffle=True), batch)


def ranks_resume_exactly(folder):
    runs = []
    for until, resumes in ((None, False), (4, False), (None, True)):
        accelerator = Accelerator(cpu=True)
        loader, model, optimizer = accelerated(
            accelerator, DataLoader(Noisy(), 4, shuffle=True), seed=3 + resumes
        )
        accelerator.register_for_checkpointing(loader)
        if resumes:
            accelerator.load_state(folder)
        train(loader, model, optimizer, accelerator.backward, until)
        if until:
            accelerator.save_state(folder)
            accelerator.wait_for_everyone()
        runs.append(model)
    assert_same_weights(runs[0], runs[2], tolerance=0)


def ranks_work_without_accelerate(folder):
    # With buffers that each update's first pass broadcasts.
    model = nn.parallel.DistributedDataParallel(network(nn.BatchNorm1d(4)))
    optimizer = SHB(model.parameters(), lr=0.1)
    data = DataLoader(DATA, 8, sampler=DistributedSampler(DATA))
    seen = indices_of(train(IGOLoader(data, optimizer, epochs=EPOCHS, model=model), model, optimizer))
    ranks = [None, None]
    torch.distributed.all_gather_object(ranks, (seen, [p.tolist() for p in model.parameters()]))
    assert sorted(ranks[0][0] + ranks[1][0]) == sorted(EVERY_SAMPLE * EPOCHS)
    assert ranks[0][1] == ranks[1][1]


def ranks_get_even_micro_batches(folder):
    accelerator = Accelerator(cpu=True)
    even = accelerated(accelerator, DataLoader(DATA, 4, drop_last=True), batch_multiple=2)
    assert not any(len(indices) % 2 for update in train(*even, accelerator.backward) for indices, _ in update)


def ranks_refuse_what_they_cannot_follow(folder):
    accelerator = Accelerator(cpu=True)
    with pytest.raises(IGOError, match="needs model="):
        loader_for(DATA)
    own_order = DataLoader(DATA, 4, sampler=Private(int(os.environ["RANK"])))
    with pytest.raises(IGOError, match="the processes differ"):
        train(*accelerated(accelerator, own_order))
    with pytest.raises(IGOError, match="gradient_accumulation_steps=2"):
        accelerated(Accelerator(cpu=True, gradient_accumulation_steps=2), DATA)


RANK_CHECKS = (
    ranks_equal_the_plain_loop,
    ranks_resume_exactly,
    ranks_work_without_accelerate,
    ranks_get_even_micro_batches,
    ranks_refuse_what_they_cannot_follow,
)


def on_two_ranks(folder):
    for check in RANK_CHECKS:
        check(folder)
        Path(folder, f"{check.__name__}.passed-{os.environ['RANK']}").touch()


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    """Run all checks in one pair of processes. Gives the folder of their marks, and their exit codes."""
    folder = tmp_path_factory.mktemp("ranks")
    return folder, finish(*start_ranks(2, on_two_ranks, str(folder)))


@pytest.mark.parametrize("check", RANK_CHECKS)
def test_both_ranks_pass(two_ranks, check):
    folder, _ = two_ranks
    assert len(list(folder.glob(f"{check.__name__}.passed-*"))) == 2


def test_two_ranks_exit_cleanly(two_ranks):
    assert two_ranks[1] == [0, 0]
