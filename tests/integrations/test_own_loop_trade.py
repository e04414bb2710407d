import json
import math
import warnings

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from timm.scheduler import CosineLRScheduler
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, OneCycleLR, StepLR
from torch.utils.data import DataLoader, TensorDataset

from igo_timm import SHB, IGOConfig, IGOError, IGOLoader
from tests.integrations.test_own_loop import (
    DATA,
    EPOCHS,
    INPUTS,
    LABELS,
    assert_same_weights,
    documented,
    indices_of,
    network,
    train,
)

pytestmark = pytest.mark.filterwarnings("ignore:The traded run has only")
BATCH, UPDATES = 5, 21  # 103 samples leave a tail of 3.


def cosine(done):
    return (1 + math.cos(math.pi * done)) / 2


def traded(optimizer, schedule, **settings):
    settings = {"epochs": EPOCHS, "schedule": schedule} | settings
    return IGOLoader(DataLoader(DATA, BATCH), optimizer, **settings)


@pytest.mark.parametrize(
    ("schedule", "steps"),
    [
        (lambda optimizer: CosineAnnealingLR(optimizer, EPOCHS * UPDATES), "update"),
        (lambda optimizer: OneCycleLR(optimizer, 0.05, total_steps=EPOCHS * UPDATES), "update"),
        (lambda optimizer: StepLR(optimizer, 1, 0.3), "epoch"),
    ],
)
def test_without_growth_it_is_the_usual_loop(schedule, steps):
    model, plain = network(), network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    train(
        traded(optimizer, schedule(optimizer), schedule_steps=steps, max_batch_size=BATCH), model, optimizer
    )

    optimizer = torch.optim.AdamW(plain.parameters(), 0.05)
    scheduler = schedule(optimizer)
    for _ in range(EPOCHS):
        for inputs, labels, _ in DataLoader(DATA, BATCH):
            cross_entropy(plain(inputs), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
            if steps == "update":
                scheduler.step()
        if steps == "epoch":
            scheduler.step()
    assert_same_weights(model, plain, 0)


def test_a_growing_run_equals_a_plain_loop():
    model, plain = network(), network()
    optimizer = SHB(model.parameters(), lr=0.1, weight_decay=1e-3)
    loader = traded(optimizer, cosine)
    seen = train(loader, model, optimizer)

    sizes, means = [], [torch.zeros_like(weights) for weights in plain.parameters()]
    for epoch in range(EPOCHS):
        batch = 0
        while batch < UPDATES:
            factor = cosine((epoch * 103 + batch * BATCH) / (EPOCHS * 103))
            growth = min(4, int(1 / factor + 1e-9), UPDATES - batch)
            chosen = slice(batch * BATCH, (batch + growth) * BATCH)
            gradients = torch.autograd.grad(
                cross_entropy(plain(INPUTS[chosen]), LABELS[chosen]), plain.parameters()
            )
            for weights, mean, gradient in zip(plain.parameters(), means, gradients, strict=True):
                gradient = gradient + 1e-3 * weights.data
                weights.data -= (
                    factor * growth * mean.lerp_(gradient, 0.1).lerp(gradient, 0.15 * (1 - 1 / growth))
                )
            sizes.append(len(LABELS[chosen]))
            batch += growth
    assert [sum(len(indices) for indices, _ in update) for update in seen] == sizes
    assert loader.total_updates == len(sizes) < 0.75 * EPOCHS * UPDATES
    assert_same_weights(model, plain)


def test_the_documented_trade_learns_in_fewer_updates():
    names = {"model": network(), "dataset": TensorDataset(INPUTS.repeat(4, 1), LABELS.repeat(4))}
    exec(documented(1), names)
    assert names["update"].number + 1 == names["loader"].total_updates <= 0.7 * 12 * 26
    assert cross_entropy(names["model"](INPUTS), LABELS) < 0.1


def test_an_update_tells_its_own_rate_and_growth():
    optimizer = torch.optim.AdamW(network().parameters(), 0.05)
    loader, total = traded(optimizer, CosineLRScheduler(optimizer, EPOCHS * UPDATES, t_in_epochs=False)), 0
    for _ in range(EPOCHS):
        for update in loader:
            total += update.growth
            assert update.stage.lr == pytest.approx(optimizer.param_groups[0]["lr"] * update.growth**0.5)
            list(update)
    assert total == pytest.approx(EPOCHS * UPDATES)


@pytest.mark.parametrize(("stop", "first_epochs"), [(36, EPOCHS), (12, 2)])
def test_a_resumed_run_is_the_whole_one_even_if_it_was_lengthened(stop, first_epochs):
    def build(epochs):
        model, end = network(torch.nn.Dropout(0.2)), epochs * UPDATES
        optimizer = torch.optim.AdamW(model.parameters(), 0.05)
        schedule = LambdaLR(optimizer, lambda step: min(1, ((end - step) / 28) ** 3))
        return traded(optimizer, schedule, schedule_steps="update", epochs=epochs), model, optimizer

    whole, first, second = build(EPOCHS), build(first_epochs), build(EPOCHS)
    train(*whole)
    train(*first, until=stop)
    second[0].load_state_dict(json.loads(json.dumps(first[0].state_dict())))
    for part, saved in zip(second[1:], first[1:], strict=True):
        part.load_state_dict(saved.state_dict())
    assert len(train(*second)) > 2
    assert_same_weights(second[1], whole[1], 0)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adagrad, SHB])
@pytest.mark.parametrize("schedule", [cosine, None])
def test_resuming_without_the_loaders_state_warns(kind, schedule):
    def build():
        optimizer = kind((model := network()).parameters(), 0.05)
        return traded(optimizer, schedule), model, optimizer

    first, forgetful, resumed = build(), build(), build()
    for run in (first, resumed):
        run[0].load_state_dict(first[0].state_dict())
        run[2].load_state_dict(first[2].state_dict())
        with warnings.catch_warnings(action="error"):
            train(*run, until=run[0].state_dict()["position"] // BATCH + 1)
    forgetful[2].load_state_dict(first[2].state_dict())
    with pytest.warns(UserWarning, match="starts from its first update"):
        train(*forgetful, until=0)


def test_after_the_run_the_groups_are_those_of_the_usual_loop():
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05, weight_decay=0.1)
    loader = traded(optimizer, StepLR(optimizer, 1, 0.25), schedule_steps="epoch")
    train(loader, model, optimizer)
    (group,) = optimizer.param_groups
    assert loader.plan[-1].batch_size == 4 * BATCH
    assert (group["lr"], group["weight_decay"], group["betas"]) == (0.05 / 64, 0.1, (0.9, 0.999))


def test_a_scheduler_that_the_loop_still_steps_is_an_error():
    model = network()
    optimizer = SHB(model.parameters())
    loader = traded(optimizer, scheduler := StepLR(optimizer, 5), schedule_steps="update")
    train(loader, model, optimizer, until=0)
    scheduler.step()
    with pytest.raises(IGOError, match="take your own step"):
        train(loader, model, optimizer)


@pytest.mark.parametrize(
    "build",
    [CosineAnnealingLR, lambda optimizer, steps: LambdaLR(optimizer, lambda s: max(0, 1 - s / steps))],
)
def test_a_schedule_sized_for_an_accumulating_loop_needs_its_batch_size(build):
    optimizer, run = SHB(network().parameters()), {"schedule_steps": "update"}
    with pytest.warns(UserWarning, match="18 steps long, but the run steps it 63 times"):
        traded(optimizer, build(optimizer, 18), **run)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The schedule is")
        traded(optimizer, build(optimizer, 18), batch_size=4 * BATCH, **run)


def test_the_state_of_another_method_is_refused():
    model = network()
    optimizer = SHB(model.parameters())
    loader, graduated = traded(optimizer, cosine), traded(optimizer, None)
    train(loader, model, optimizer, until=10)
    for one, other in ((loader, graduated), (graduated, loader)):
        with pytest.raises(IGOError, match="method was"):
            one.load_state_dict(other.state_dict())


@pytest.mark.parametrize(
    ("schedule", "settings", "message"),
    [
        (lambda optimizer: StepLR(optimizer, 1), {}, "how often your loop stepped"),
        (lambda optimizer: CosineLRScheduler(optimizer, 3), {"schedule_steps": "update"}, "contradicts"),
        (lambda optimizer: Accelerator().prepare(StepLR(optimizer, 1)), {}, "once for each process"),
        (lambda _: None, {"method": "trade"}, "needs schedule="),
        (lambda _: cosine, {"config": IGOConfig(method="lr_batch")}, "lr_batch brings its own schedule"),
        (lambda _: cosine, {"warmup_epochs": 1}, "part of your schedule"),
    ],
)
def test_what_is_unclear_is_refused(schedule, settings, message):
    optimizer = SHB(network().parameters())
    with pytest.raises(IGOError, match=message):
        traded(optimizer, schedule(optimizer), **settings)


def test_a_written_schedule_resumed_at_another_batch_equals_a_plain_loop():
    def build(batch, schedule):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
        run = {"schedule": StepLR(optimizer, 1, 0.5), "schedule_steps": "epoch", "batch_schedule": schedule}
        return (
            IGOLoader(DataLoader(DATA, batch, shuffle=True), optimizer, epochs=EPOCHS, **run),
            model,
            optimizer,
        )

    first, second = build(BATCH, "0:2 10:31 1ep:40"), build(8, "0:21")
    seen = train(*first, until=8)
    for part, saved in zip(second, first, strict=True):
        part.load_state_dict(saved.state_dict())
    batches = [indices_of([update]) for update in seen + train(*second)]
    assert list(map(len, batches)) == [2] * 5 + [31] * 3 + [40] + [21] * 3 + [21] * 4 + [19]

    plain, done = network(), []
    optimizer = torch.optim.SGD(plain.parameters(), momentum=0.9)
    for batch in batches:
        optimizer.param_groups[0]["lr"] = 0.05 * 0.5 ** (len(done) // 103)
        optimizer.zero_grad()
        cross_entropy(plain(INPUTS[batch]), LABELS[batch]).backward()
        optimizer.step()
        done += batch
    assert_same_weights(second[1], plain)
    assert done == indices_of(train(*build(BATCH, "0:5")))


def test_with_drop_last_another_batch_goes_on_from_the_same_sample():
    def build(batch):
        optimizer = SHB((model := network()).parameters())
        data = DataLoader(DATA, batch, drop_last=True)
        return IGOLoader(data, optimizer, epochs=EPOCHS, batch_schedule={0: batch}), model, optimizer

    first, second = build(10), build(6)
    train(*first, until=12)
    second[0].load_state_dict(first[0].state_dict())
    assert indices_of(train(*second)) == [*range(30, 102), *range(102)]


def test_a_plateau_schedulers_patience_is_stored_with_the_loader():
    def build():
        optimizer = SHB((model := network()).parameters())
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)
        return traded(optimizer, scheduler, batch_schedule="0:50"), model, optimizer, scheduler

    first, second = build(), build()
    train(*first[:3], until=1)
    first[3].step(1.0), first[3].step(2.0)
    second[0].load_state_dict(json.loads(json.dumps(first[0].state_dict())))
    train(*second[:3], until=2)
    second[3].step(3.0)
    assert second[2].param_groups[0]["lr"] == pytest.approx(0.01)


def test_accelerates_stateful_loader_is_taken():
    pytest.importorskip("torchdata")
    runs = []
    for stateful in (False, True):
        accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=stateful))
        optimizer = SHB((model := network()).parameters())
        data = accelerator.prepare(DataLoader(DATA, BATCH, shuffle=True))
        assert hasattr(data, "state_dict") or not stateful
        runs.append(train(IGOLoader(data, optimizer, epochs=EPOCHS, seed=0), model, optimizer))
    assert runs[0] == runs[1]
