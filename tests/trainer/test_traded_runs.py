import math
import signal

import pytest
import torch
from timm.optim import create_optimizer_v2
from timm.scheduler import create_scheduler_v2
from torch.nn.functional import cross_entropy

import igo_timm
from igo_timm import IGOError
from igo_timm._errors import Interrupted
from igo_timm._order import epoch_order
from igo_timm.trainer.data._open import open_data
from igo_timm.trainer.data._settings import DataSettings
from tests.trainer.toys import TRAIN, Net, assert_same_weights, train_net, untimed, weights

EACH_UPDATE = {"sched_kwargs": {"step_on_epochs": False}}


@pytest.mark.parametrize(
    ("stock", "traded", "schedule"),
    [
        ("adamw", {"opt": "igo_adamw"}, {"sched": "cosine", "warmup_epochs": 1}),
        (
            "shb",
            {"opt": "igo_shb", "method": "trade"},
            {"sched": "cosine", "warmup_epochs": 0.5, **EACH_UPDATE},
        ),
        ("lamb", {"opt": "lamb", "method": "trade"}, {"sched": "step", "sched_kwargs": {"decay_epochs": 1}}),
    ],
)
def test_a_trade_that_cannot_grow_is_the_stock_run(toy_images, tmp_path, stock, traded, schedule):
    common = {"stateful": True, "lr": 0.01, "weight_decay": 5e-3, **schedule}
    plain = train_net(toy_images, tmp_path / "stock", opt=stock, **common)
    ours = train_net(toy_images, tmp_path / "ours", max_batch_size=9, **traded, **common)
    assert_same_weights(ours.output, plain.output)
    for key in ("lr", "updates", "train_loss"):
        assert [row[key] for row in ours.metrics] == [row[key] for row in plain.metrics]


def test_a_growing_trade_equals_a_plain_loop(toy_images, tmp_path, caplog):
    caplog.set_level("INFO", "igo_timm")
    common = {"batch_size": 5, "lr": 0.01, "weight_decay": 0.1, "train_num_samples": 100}
    halving = {"sched": "step", "sched_kwargs": {"decay_epochs": 1, "decay_rate": 0.5}}
    run = train_net(
        toy_images, tmp_path, opt="igo_sgdw", momentum=0, opt_kwargs={"nesterov": False}, **common, **halving
    )
    assert "60 updates become 35; the batch grows from 5 to 20" in caplog.text

    net = Net()
    optimizer = create_optimizer_v2(net, "sgdw", lr=0.01, momentum=0, nesterov=False, weight_decay=0.1)
    scheduler, _ = create_scheduler_v2(optimizer, "step", 3, decay_epochs=1, decay_rate=0.5)
    data = open_data(toy_images, DataSettings(train_num_samples=100), seed=0, device=torch.device("cpu"))
    for epoch, growth in enumerate([1, 2, 4]):
        scheduler.step(epoch)
        for group in optimizer.param_groups:
            group["lr"] *= growth
        indices = epoch_order(100, 0, epoch).reshape(-1, 5 * growth)
        for pixels, labels in data.train.batches(list(indices), epoch=epoch, dtype=torch.float64):
            optimizer.zero_grad()
            cross_entropy(net(pixels), labels).backward()
            optimizer.step()
    torch.testing.assert_close(weights(run.output), dict(net.state_dict()), rtol=0, atol=1e-12)
    assert [(row["batch_size"], row["lr"]) for row in run.metrics] == [(5, 0.01), (10, 0.01), (20, 0.01)]


def test_a_stopped_trade_resumes_exactly(toy_images, tmp_path):
    settings = {"stateful": True, "opt": "igo_adamw", "lr": 0.01, "weight_decay": 0.05, **EACH_UPDATE}
    whole = train_net(toy_images, tmp_path / "whole", **settings)
    assert sum(row["updates"] for row in whole.metrics) < 0.75 * 3 * math.floor(TRAIN / 9)
    with pytest.raises(Interrupted):  # Within the second epoch, where the batch has begun to grow.
        train_net(toy_images, tmp_path / "cut", signal=(20, signal.SIGTERM), **settings)
    resumed = train_net(toy_images, tmp_path / "cut", resume="auto", **settings)
    assert_same_weights(resumed.output, whole.output)
    assert untimed(resumed.metrics) == untimed(whole.metrics)


def plain_run(toy_images, sizes, lr_at):
    net, done = Net(), 0
    optimizer = torch.optim.SGD(net.parameters(), momentum=0.9)
    data = open_data(toy_images, DataSettings(train_num_samples=100), seed=0, device=torch.device("cpu"))
    for size in sizes:
        epoch, place = divmod(done, 100)
        indices = epoch_order(100, 0, epoch)[place : place + size]
        ((pixels, labels),) = data.train.batches([indices], epoch=epoch, dtype=torch.float64)
        optimizer.param_groups[0]["lr"] = lr_at(done)
        optimizer.zero_grad()
        cross_entropy(net(pixels), labels).backward()
        optimizer.step()
        done += size
    return dict(net.state_dict())


def cosine(done, batch=10, epochs=3):
    return 0.05 * math.cos(math.pi / 2 * (done // batch) / (epochs * 100 // batch)) ** 2


WRITTEN = {
    "opt": "shb",
    "sched": "cosine",
    "lr": 0.05,
    "batch_size": 10,
    "train_num_samples": 100,
    **EACH_UPDATE,
}


def test_a_written_schedule_equals_a_plain_loop(toy_images, tmp_path):
    run = train_net(toy_images, tmp_path, **WRITTEN, batch_schedule={0: 4, 40: 30, "2ep": 25})
    expected = plain_run(toy_images, [4] * 10 + [30, 30] + [30, 30, 30, 10] + [25] * 4, cosine)
    torch.testing.assert_close(weights(run.output), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("change", "rest", "lr_at"),
    [
        ({"batch_schedule": "0:35"}, [35, 35, 35, 35, 30], cosine),
        ({"batch_size": 5}, [5] * 34, lambda done: cosine(done, batch=5)),
        ({"epochs": 4}, [10] * 27, lambda done: cosine(done, epochs=4)),
    ],
)
def test_a_plain_run_goes_on_from_the_same_sample_under_other_settings(
    toy_images, tmp_path, caplog, change, rest, lr_at
):
    igo_timm.train(
        Net(), toy_images, output=tmp_path, epochs=3, on_update=lambda at, _: at["updates"] == 13, **WRITTEN
    )
    run = igo_timm.train(Net(), toy_images, resume=tmp_path, **change)
    assert "Resuming after 130 of" in caplog.text
    assert [row["samples"] for row in run.metrics] == [100] * len(run.metrics)
    assert sum(row["updates"] for row in run.metrics) == 13 + len(rest)
    expected = plain_run(
        toy_images, [10] * 13 + rest, lambda done: cosine(done) if done < 130 else lr_at(done)
    )
    torch.testing.assert_close(weights(run.output), expected, rtol=0, atol=1e-12)


def test_a_finished_trade_goes_on_for_longer_under_another_cap_but_is_not_taken_for_another_run(
    toy_images, tmp_path
):
    train_net(toy_images, tmp_path, **WRITTEN | {"opt": "igo_adamw", "lr": 0.01})
    with pytest.raises(IGOError, match="max_batch_size was None"):
        igo_timm.train(Net(), toy_images, resume=tmp_path, max_batch_size=15)
    run = igo_timm.train(Net(), toy_images, resume=tmp_path, epochs=5, max_batch_size=15)
    assert [row["batch_size"] for row in run.metrics[2:]] == [40, 15, 15]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"opt": "igo_madgrad", "lr": 0.01}, "MADGRAD is not an optimizer whose steps"),
        ({"batch_schedule": "0:8", "method": "lr"}, "method=lr cannot go with batch_schedule"),
        ({"batch_schedule": "0:8", "sched": "igo"}, "follows one of timm's schedules"),
        ({"opt": "igo_adamw", "sched": "none"}, "follows one of timm's schedules"),
        ({"opt": "igo_shb", "sched": "cosine"}, "--method trade"),
        ({"opt": "igo_admaw"}, "did you mean igo_adamw"),
    ],
)
def test_what_cannot_be_traded_is_refused_before_the_data(tmp_path, settings, message):
    with pytest.raises(IGOError, match=message):
        train_net("no such data", tmp_path, **settings)


def test_a_recipe_of_the_paper_can_trade(toy_images, tmp_path):
    scale = {
        "model": "convnet_cifar_small",
        "dataset": toy_images,
        "opt": "igo_shb",
        "epochs": 2,
        "batch_size": 32,
    }
    argv = ["--method", "trade", "--output", str(tmp_path)]
    assert igo_timm.run_recipe(None, {"paper": scale}, paper_model="resnet18", argv=argv) == 0
    assert [row["batch_size"] for row in igo_timm.train(resume=tmp_path).metrics] == [32, 64]
