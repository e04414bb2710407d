"""`IGOLoader` under the habits of ordinary loops: samplers, wrappers, Mixup, clipping and streams."""

import json
import random
import threading

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from timm.data import Mixup
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, get_worker_info

from igo_timm import IGOError, IGOLoader
from tests.integrations.test_own_loop import (
    DATA,
    EPOCHS,
    INPUTS,
    LABELS,
    SAMPLES,
    assert_same_weights,
    indices_of,
    network,
    train,
)
from tests.trainer.toys import finish, start_ranks

pytestmark = pytest.mark.filterwarnings("ignore:The traded run has only")


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def build(data, create=sgd, **settings):
    model = network()
    optimizer = create(model)
    return IGOLoader(data, optimizer, **{"epochs": EPOCHS, "seed": 0} | settings), model, optimizer


def plain_run(batches, create=sgd):
    model = network()
    optimizer = create(model)
    for batch in batches:
        cross_entropy(model(INPUTS[batch]), LABELS[batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def batches_of(seen):
    return [indices_of([update]) for update in seen]


def test_the_loops_own_set_epoch_calls_change_nothing():
    def order(calls):
        loader, *_ = build(DataLoader(DATA, 8, sampler=DistributedSampler(DATA, 1, 0)), batch_schedule="0:16")
        seen = []
        for epoch in range(EPOCHS):
            for part in (loader, loader.sampler, loader.batch_sampler.sampler)[:calls]:
                part.set_epoch(epoch)
            seen += [batch[2].tolist() for update in loader for batch, _ in update]
        return seen

    assert order(calls=3) == order(calls=0)


class MuonAndAdamW(torch.optim.Optimizer):
    def __init__(self, model):
        matrices, biases = ([p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1))
        self.parts = [torch.optim.Muon(matrices, lr=0.01), torch.optim.AdamW(biases, lr=0.02)]
        self.param_groups = [group for part in self.parts for group in part.param_groups]

    def step(self):
        for part in self.parts:
            part.step()

    def zero_grad(self):
        for part in self.parts:
            part.zero_grad()


def test_a_wrapper_of_two_optimizers_follows_a_written_schedule():
    run = build(DataLoader(DATA, 8), MuonAndAdamW, batch_schedule="0:8 1ep:32")
    assert_same_weights(run[1], plain_run(batches_of(train(*run)), MuonAndAdamW), 1e-9)


def test_the_trade_rescales_each_part_of_a_wrapper_as_it_would_alone():
    def moved(part):
        """The gradients do not depend on the weights, so one part's steps do not depend on the other's."""
        model = network()
        wrapper = MuonAndAdamW(model)
        optimizer = wrapper if part is None else wrapper.parts[part]
        loader = IGOLoader(DataLoader(DATA, 8), optimizer, epochs=1, schedule=lambda done: (1 - done) ** 2)
        for update in loader:
            for (inputs, *_), weight in update:
                sum((each * inputs.mean(0)[: each.shape[-1]]).sum() for each in model.parameters()).mul(
                    weight
                ).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert loader.plan[-1].batch_size == 32
        return [each.param_groups[0]["params"] for each in wrapper.parts]

    torch.testing.assert_close(moved(None), [moved(0)[0], moved(1)[1]], rtol=0, atol=0)


def test_a_wrappers_step_in_the_inner_loop_is_refused():
    loader, model, optimizer = build(DataLoader(DATA, 8), MuonAndAdamW, batch_schedule="0:16")
    with pytest.raises(IGOError, match="once per update"):
        train(loader, model, optimizer, lambda _: optimizer.step())


def test_a_wrapper_that_hides_its_parts_is_refused_by_name():
    optimizer = MuonAndAdamW(network())
    del optimizer.parts
    with pytest.raises(IGOError, match="MuonAndAdamW must call"):
        IGOLoader(DATA, optimizer, epochs=1)


@pytest.mark.parametrize("settings", [{"batch_schedule": "0:8 2ep:..30"}, {"method": "lr_batch"}])
def test_batch_multiple_gives_mixup_even_micro_batches(settings):
    loader, *_ = build(DataLoader(DATA, 8, drop_last=True), batch_multiple=2, **settings)
    mixup, sizes = Mixup(num_classes=2), set()
    for _ in range(EPOCHS):
        for update in loader:
            pairs = list(update)
            assert sum(weight for _, weight in pairs) == pytest.approx(1)
            sizes |= {len(mixup(inputs[..., None, None], labels)[0]) for (inputs, labels, _), _ in pairs}
    assert sizes >= {4, 6, 8}


def test_a_schedule_may_be_a_method_of_an_object_that_cannot_be_copied():
    class Owner:
        def __init__(self):
            self.lock = threading.Lock()

        def factor(self, step):
            return 1 - step / 39

    def plan(factor):
        optimizer = sgd(network())
        run = {"schedule": LambdaLR(optimizer, factor), "schedule_steps": "update"}
        return IGOLoader(DataLoader(DATA, 8), optimizer, epochs=EPOCHS, **run).plan

    assert plan(Owner().factor) == plan(lambda step: 1 - step / 39)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_an_unchanged_clipping_threshold_keeps_the_baselines_noise(kind):
    noise = torch.randn(800, 500, generator=torch.Generator().manual_seed(0))

    def distance(**settings):
        weight = nn.Parameter(torch.zeros(500))
        optimizer = kind([weight], lr=0.01)
        for update in IGOLoader(DataLoader(noise, 4), optimizer, epochs=1, **settings):
            for batch, share in update:
                ((batch @ weight).mean() * share).backward()
            assert nn.utils.clip_grad_norm_(weight, 1.0) > 1
            optimizer.step()
            optimizer.zero_grad()
        return weight.norm().item()

    assert distance(batch_schedule="0:4x", rescale=True) == pytest.approx(
        distance(batch_schedule="0:1x"), rel=0.15
    )


class Stream(IterableDataset):
    """Every `step`-th sample from `first`, shuffled by the global generator and shared among workers."""

    def __init__(self, length=None, first=0, step=1):
        self.indices = range(SAMPLES)[first : SAMPLES - SAMPLES % step : step]
        self.length = length or len(self.indices)

    def __len__(self):
        return self.length

    def __iter__(self):
        worker = get_worker_info()
        own = self.indices[worker.id :: worker.num_workers] if worker else self.indices
        return (DATA[index] for index in random.sample(own, len(own)))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_equals_a_plain_loop_over_the_same_batches(workers):
    run = build(DataLoader(Stream(), 8, num_workers=workers), batch_schedule="0:8 1ep:24")
    batches = batches_of(train(*run))
    assert [len(batch) for batch in batches] == [8] * 12 + [7] + ([24] * 4 + [7]) * 2
    assert sorted(index for batch in batches[-5:] for index in batch) == list(range(SAMPLES))
    assert batches[-5:] != batches[-10:-5]
    assert_same_weights(run[1], plain_run(batches))


def test_a_stream_grows_by_whole_batches_under_the_papers_plan():
    run = build(DataLoader(Stream(), 4))
    seen = train(*run)
    assert sorted(indices_of(seen)) == sorted([*range(SAMPLES)] * EPOCHS)
    assert len(seen) == run[0].total_updates < 60


def test_an_epoch_ends_where_the_streams_workers_drop_their_last_batches():
    run = build(DataLoader(Stream(), 20, num_workers=2, drop_last=True), batch_schedule="0:20")
    assert len(train(*run)) == 4 * EPOCHS
    assert run[0].epoch == EPOCHS


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("until", [4, 12, 14])
def test_a_stream_resumes_exactly(until):
    whole, first, second = (build(DataLoader(Stream(), 8), batch_schedule="0:8 1ep:24") for _ in range(3))
    seen = train(*first, until=until)
    second[0].load_state_dict(json.loads(json.dumps(first[0].state_dict())))
    second[1].load_state_dict(first[1].state_dict())
    second[2].load_state_dict(first[2].state_dict())
    assert seen + train(*second) == train(*whole)
    assert_same_weights(second[1], whole[1], 0)


def test_a_stream_that_goes_on_in_another_order_is_pointed_out():
    run = build(DataLoader(stream := Stream(), 8), batch_schedule="0:8")
    train(*run, until=2)
    stream.indices = stream.indices[::-1]
    with pytest.warns(UserWarning, match="first batch is not the one that it began with"):
        train(*run, until=3)


class Endless(IterableDataset):
    def __iter__(self):
        return iter(int, 1)


@pytest.mark.filterwarnings("ignore:Length of IterableDataset")
@pytest.mark.parametrize(
    ("stream", "settings", "message"),
    [
        (Endless(), {}, "Endless needs a __len__"),
        (Stream(200), {}, "promises each process 25 batches, but in epoch 0 it gave 13"),
        (Stream(50), {}, "promises each process 7 batches, but in epoch 0 it gave more"),
        (Stream(), {"batch_schedule": "0:12"}, "Use 8 or 16"),
        (Stream(), {"batch_size": 12}, "batch_size must be a multiple of 8"),
        (Stream(), {"micro_batch_size": 4}, "leave micro_batch_size out"),
    ],
)
def test_a_stream_that_cannot_be_followed_is_refused(stream, settings, message):
    with pytest.raises(IGOError, match=message):
        train(*build(DataLoader(stream, 8), **settings))


class Ordered(Stream):
    def __iter__(self):
        return (DATA[index] for index in self.indices)


def streams_on_two_ranks():
    rank = Accelerator(cpu=True).process_index
    ways = [None, {}, {"dispatch_batches": False}, {"split_batches": True}]
    for options in ways:
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options or {}))
        model = accelerator.prepare(network())
        if options is None:
            data = DataLoader(Stream(first=rank, step=2), 4)
        else:
            data = accelerator.prepare(DataLoader(Ordered(), 8 if "split_batches" in options else 4))
        optimizer, ranks = sgd(model), [None, None]
        loader = IGOLoader(data, optimizer, epochs=EPOCHS, model=model, batch_schedule="0:8 1ep:24")
        torch.distributed.all_gather_object(ranks, batches_of(train(loader, model, optimizer)))
        batches = [one + other for one, other in zip(*ranks, strict=True)]
        assert [len(batch) for batch in batches[-5:-1]] == [24] * 4
        assert_same_weights(model, plain_run(batches), 1e-11)


def test_a_stream_on_two_ranks_equals_the_plain_loop():
    assert finish(*start_ranks(2, streams_on_two_ranks)) == [0, 0]


def test_a_state_that_is_saved_again_before_an_update_keeps_its_place():
    first, second, third = (
        build(DataLoader(DATA, batch, drop_last=True), batch_schedule="0:1x") for batch in (10, 16, 16)
    )
    train(*first, until=19)
    second[0].load_state_dict(first[0].state_dict())
    third[0].load_state_dict(second[0].state_dict())
    assert third[0].epoch == 2
    assert indices_of(train(*third)) == list(range(96))


class WorkerSeeds(Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return get_worker_info().seed


def test_a_workers_seed_follows_the_runs_seed_and_the_epoch():
    def seeds(seed):
        loader, *_ = build(DataLoader(WorkerSeeds(), 2, num_workers=1), batch_schedule="0:2", seed=seed)
        return [batch[0].item() for _ in range(2) for update in loader for batch, _ in update]

    first = seeds(1)
    assert first == seeds(1)
    assert len({*first, *seeds(2)}) == 4
