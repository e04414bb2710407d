import io
import re
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

from igo_timm import QHM, SHB, IGOConfig, IGOError, IGOScheduler, make_plan


def parameter():
    return [nn.Parameter(torch.zeros(1))]


def knobs(scheduler):
    group = scheduler.optimizer.param_groups[0]
    return group["lr"], group["momentum"], scheduler.batch_size


@pytest.mark.parametrize(("cls", "name"), [(SHB, "shb"), (QHM, "qhm"), (torch.optim.SGD, "momentum")])
@pytest.mark.parametrize("method", ["lr_batch", "momentum_batch", "lr_momentum"])
def test_each_epoch_gets_its_stage(cls, name, method):
    scheduler = IGOScheduler(cls(parameter(), lr=0.2, momentum=0.8), IGOConfig(method=method), epochs=20)
    for stage in make_plan(optimizer=name, method=method, lr=0.2, momentum=0.8, epochs=20):
        assert knobs(scheduler) == (stage.lr, stage.momentum, stage.batch_size)
        scheduler.step(stage.stage + 1)


def unequal_groups():
    """Three groups at other rates in epoch 5, and that epoch's stage."""
    groups = [
        {"params": parameter()},
        {"params": parameter(), "lr": 0.02},
        {"params": parameter(), "lr_scale": 0.5},
    ]
    optimizer = SHB(groups, lr=0.1)
    scheduler = IGOScheduler(optimizer, epochs=10, method="lr_momentum")
    scheduler.step(5)
    return optimizer.param_groups, scheduler.plan[5]


def test_groups_keep_the_ratio_of_their_rates():
    groups, stage = unequal_groups()
    assert [group["lr"] for group in groups] == pytest.approx([stage.lr, stage.lr / 5, stage.lr / 2])


def test_layer_decay_spares_momentum():
    groups, stage = unequal_groups()
    assert {group["momentum"] for group in groups} == {stage.momentum}


def test_differing_momenta_are_refused_only_where_momentum_moves():
    def optimizer():
        return SHB([{"params": parameter()}, {"params": parameter(), "momentum": 0.5}])

    with pytest.raises(IGOError, match="one momentum"):
        IGOScheduler(optimizer(), epochs=10, method="momentum")
    scheduler = IGOScheduler(optimizer(), epochs=10, method="lr")
    scheduler.step(5)
    assert [group["momentum"] for group in scheduler.optimizer.param_groups] == [0.9, 0.5]


def test_warm_up_multiplies_the_plan_by_the_part_of_its_samples_seen():
    scheduler = IGOScheduler(SHB(parameter()), epochs=10, warmup_epochs=4, num_samples=1000, batch_size=10)
    scheduler.step_samples(2500)
    assert knobs(scheduler)[0] == pytest.approx(scheduler.plan[2].lr * 2.5 / 4)


def test_a_resumed_optimizer_gets_the_same_plan():
    first = IGOScheduler(SHB(parameter()), epochs=10, method="lr_momentum")
    first.step(6)
    optimizer = SHB(parameter())
    optimizer.load_state_dict(first.optimizer.state_dict())
    second = IGOScheduler(optimizer, epochs=10, method="lr_momentum")
    second.load_state_dict(first.state_dict())
    assert second.plan == first.plan
    assert knobs(second) == knobs(first)


def test_a_growing_batch_that_nobody_reads_warns_once():
    scheduler = IGOScheduler(SHB(parameter()), epochs=10)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for epoch in range(10):
            scheduler.step(epoch)
            scheduler.optimizer.step()
    assert len(caught) == 1
    assert "batch_size" in str(caught[0].message)


def test_reading_the_batch_once_does_not_silence_the_warning():
    scheduler = IGOScheduler(SHB(parameter()), epochs=10)
    assert scheduler.batch_size == 256
    scheduler.step(1)
    with pytest.warns(UserWarning, match="nothing reads"):
        scheduler.optimizer.step()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "lr"}, "method was lr_batch, now lr"),
        ({"epochs": 20}, "epochs was 10, now 20"),
        ({"num_samples": 9000}, "num_samples was 5000, now 9000"),
        ({"warmup_epochs": 2}, "warmup_epochs was 0, now 2"),
    ],
)
def test_the_state_of_another_plan_is_refused(change, message):
    settings, file = {"epochs": 10, "num_samples": 5000}, io.BytesIO()
    first = IGOScheduler(SHB(parameter()), **settings)
    first.step(6)
    torch.save(first.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    with pytest.raises(IGOError, match=message):
        IGOScheduler(SHB(parameter()), **settings | change).load_state_dict(state)
    respelled = IGOScheduler(SHB(parameter()), batch_size=256, max_batch_size=10**6, **settings)
    respelled.load_state_dict(state)
    assert knobs(respelled) == knobs(first)


def test_counting_grown_updates_as_starting_batches_warns():
    scheduler = IGOScheduler(SHB(parameter()), epochs=10, t_in_epochs=False, updates_per_epoch=100)
    scheduler.step_update(800)
    assert scheduler.stage.stage == 8
    with pytest.warns(UserWarning, match="step_samples"):
        scheduler.step_update(801)


def test_the_documented_loop_follows_the_plan():
    page = (Path(__file__).parents[2] / "docs" / "own-loop.md").read_text()
    torch.manual_seed(0)
    inputs = torch.randn(2000, 8, dtype=torch.float64)
    labels = (inputs[:, 0] > 0).long()
    model = nn.Linear(8, 2).double()
    plain = nn.Linear(8, 2).double()
    plain.load_state_dict(model.state_dict())
    names = {"model": model, "inputs": inputs, "labels": labels}
    torch.manual_seed(1)
    with warnings.catch_warnings(action="error"):
        exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[-1], names)

    torch.manual_seed(1)
    optimizer = torch.optim.SGD(plain.parameters(), momentum=0.9)
    for stage in make_plan(epochs=12, batch_size=64, num_samples=2000):
        optimizer.param_groups[0]["lr"] = stage.lr
        for batch in torch.randperm(2000).tensor_split(round(2000 / stage.batch_size)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(plain(inputs[batch]), labels[batch]).backward()
            optimizer.step()
    torch.testing.assert_close(model.weight, plain.weight, rtol=0, atol=1e-12)
