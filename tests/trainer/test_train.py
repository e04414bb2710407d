import json
import math
import random

import numpy as np
import pytest
import timm
import torch
from datasets import load_from_disk
from huggingface_hub import ModelCard
from PIL import Image
from torch import nn

import igo_timm
from igo_timm import IGOConfig, IGOError, make_plan
from igo_timm._order import epoch_order
from igo_timm.trainer._folder import read_metrics
from igo_timm.trainer.data._open import open_data
from igo_timm.trainer.data._settings import DataSettings
from tests.trainer.toys import QUICK, TEST, TRAIN, Net, assert_same_weights, train_net, weights


def plain_run(data, plan, weight_decay=0.0, warmup_samples=0, clip=math.inf, smoothing=0.0):
    """Whole batches, and the paper's algorithm 1 written out. Returns the model, losses and norms."""
    split = open_data(data, DataSettings(), seed=0, device=torch.device("cpu")).train
    net = Net()
    params = list(net.layers.parameters())
    buffers = [torch.zeros_like(p) for p in params]
    losses, norms = [], []
    for epoch in range(3):
        ((images, labels),) = split.batches([epoch_order(TRAIN, 0, epoch)], epoch=epoch, dtype=torch.float64)
        start, total = 0, 0.0
        while start < TRAIN:
            seen = epoch * TRAIN + start
            stage = plan[seen * len(plan) // (3 * TRAIN)]
            end = start + stage.batch_size
            end = TRAIN if TRAIN - end < stage.batch_size / 2 else end
            logits = net(images[start:end])
            loss = nn.functional.cross_entropy(logits, labels[start:end], label_smoothing=smoothing)
            grads = torch.autograd.grad(loss, params)
            norms.append(torch.cat([g.flatten() for g in grads]).norm().item())
            lr = stage.lr * (min(1, seen / warmup_samples) if warmup_samples else 1)
            with torch.no_grad():
                for p, g, m in zip(params, grads, buffers, strict=True):
                    g = g * min(1, clip / (norms[-1] + 1e-6)) + (weight_decay * p if p.ndim > 1 else 0)
                    m.copy_(g + stage.momentum * m)
                    p -= lr * m
            total += loss.item() * (end - start)
            start = end
        losses.append(total / TRAIN)
    return net, losses, norms


def toy_plan(method):
    return make_plan(method=method, lr=0.05, batch_size=9, epochs=3, num_samples=TRAIN)


@pytest.mark.parametrize(
    ("method", "micro_batch_size"),
    [("lr_batch", None), ("lr_batch", 1), ("momentum_batch", 4), ("lr_momentum", 500)],
)
def test_accumulation_equals_whole_batches(toy_images, tmp_path, method, micro_batch_size):
    result = train_net(toy_images, tmp_path, method=method, micro_batch_size=micro_batch_size)
    net, losses, _ = plain_run(toy_images, toy_plan(method))
    torch.testing.assert_close(weights(tmp_path), dict(net.state_dict()), rtol=0, atol=1e-13)
    assert [row["train_loss"] for row in result.metrics] == pytest.approx(losses, rel=1e-12)
    for row, stage in zip(result.metrics, toy_plan(method)[3::4], strict=True):
        assert all(row[name] == getattr(stage, name) for name in ("lr", "momentum", "batch_size", "delta"))
        assert (row["samples"], row["eval_samples"]) == (TRAIN, TEST)


def test_decay_warm_up_clipping_and_smoothing_equal_the_plain_loop(toy_images, tmp_path):
    train_net(toy_images, tmp_path, weight_decay=5e-3, warmup_epochs=1.5, clip_grad=0.5, smoothing=0.1)
    net, _, norms = plain_run(toy_images, toy_plan("lr_batch"), 5e-3, 1.5 * TRAIN, 0.5, 0.1)
    assert max(norms) > 0.5
    torch.testing.assert_close(weights(tmp_path), dict(net.state_dict()), rtol=0, atol=1e-13)


def test_a_run_stops_when_the_running_gradient_norm_meets_its_threshold(toy_images, tmp_path):
    *_, norms = plain_run(toy_images, toy_plan("constant"))
    running = np.cumsum(norms) / np.arange(1, len(norms) + 1)
    threshold = running[15] * (1 + 1e-9)
    rows = train_net(toy_images, tmp_path, opt="shb", stop_grad_norm=threshold, stop_after_epochs=1).metrics
    assert len(rows) == 2
    assert rows[1]["updates_to_threshold"] == 12 + np.argmax(running[11:] <= threshold)
    assert rows[1]["running_grad_norm"] == pytest.approx(running[21])


def test_a_timm_schedules_rows_hold_its_settings(toy_images, tmp_path):
    rows = train_net(toy_images, tmp_path, opt="momentum", sched="cosine").metrics
    assert [row["lr"] for row in rows] == pytest.approx([0.05, 0.0375, 0.0125])
    assert [row["delta"] / row["lr"] for row in rows] == pytest.approx([toy_plan("lr")[0].delta / 0.05] * 3)
    assert {row["batch_size"] for row in rows} == {9}


def test_a_plain_optimizer_keeps_its_rate(toy_images, tmp_path):
    train_net(toy_images, tmp_path / "plain", opt="momentum")
    train_net(toy_images, tmp_path / "constant", method="constant")
    assert_same_weights(tmp_path / "plain", tmp_path / "constant", 1e-13)


def test_sched_igo_drives_any_optimizer(toy_images, tmp_path):
    result = train_net(toy_images, tmp_path, opt="adamw", sched="igo", lr=0.01, igo=IGOConfig(power=0.5))
    expected = make_plan(optimizer="adamw", lr=0.01, power=0.5, batch_size=9, epochs=3, num_samples=TRAIN)
    assert result.plan == expected
    assert result.metrics[-1]["batch_size"] == expected[-1].batch_size > 9
    assert result.metrics[-1]["train_loss"] < result.metrics[0]["train_loss"]


def test_qhms_settings_reach_the_optimizer(toy_images, tmp_path):
    train_net(toy_images, tmp_path / "qhm", opt="igo_qhm", nu=0.5, momentum=0.8, method="lr")
    train_net(toy_images, tmp_path / "nshb", opt="igo_nshb", momentum=0.4, opt_kwargs={"method": "lr"})
    assert_same_weights(tmp_path / "qhm", tmp_path / "nshb", 1e-13)


@pytest.mark.parametrize(
    "twice",
    [
        {"method": "lr", "opt_kwargs": {"method": "momentum"}},
        {"method": "lr", "igo": IGOConfig(method="momentum")},
        {"opt_kwargs": {"power": 0.5}, "igo": IGOConfig(power=0.7)},
        {"batch_size": 9, "igo": IGOConfig(batch_size=10)},
        {"momentum": 0.5, "igo": IGOConfig(momentum=0.8)},
    ],
)
def test_a_setting_with_two_values_is_refused(toy_images, tmp_path, twice):
    with pytest.raises(IGOError, match=r"(method|power|batch_size|momentum) is given twice, as .* and, in"):
        train_net(toy_images, tmp_path / "run", **twice)
    assert not (tmp_path / "run").exists()


def test_settings_that_agree_may_come_from_anywhere(toy_images, tmp_path):
    igo = IGOConfig(power=0.5, target_shape=[1, 0.5])
    result = train_net(
        toy_images, tmp_path, igo=igo, power=0.5, target_shape=[1.0, 0.5], opt_kwargs={"method": "lr"}
    )
    assert result.plan == make_plan(igo, method="lr", lr=0.05, batch_size=9, epochs=3, num_samples=TRAIN)


def test_the_callers_random_state_is_untouched(toy_images, tmp_path):
    def next_draws(between):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        between()
        return random.random(), np.random.rand(), torch.rand(1).item()

    after = next_draws(lambda: igo_timm.train("convnet_cifar", toy_images, output=tmp_path, **QUICK))
    assert after == next_draws(lambda: None)


@pytest.mark.parametrize("model", ["convnet_cifar", "test_vit"])
def test_timm_opens_the_run_with_its_real_preprocessing(toy_images, tmp_path, draws_curves, model):
    size = 16 if model == "test_vit" else None
    result = igo_timm.train(
        model, toy_images, output=tmp_path, precision="fp32", img_size=size, log_with="tensorboard", **QUICK
    )
    assert read_metrics(tmp_path) == result.metrics
    assert json.loads((tmp_path / "config.json").read_text())["format_version"] == 1
    assert Image.open(tmp_path / "curves.png").format == "PNG"
    assert list((tmp_path / "logs").rglob("events.*"))

    loaded = timm.create_model(f"local-dir:{tmp_path / 'model'}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(loaded))
    test = load_from_disk(toy_images)["test"][:]
    logits = loaded(torch.stack([transform(image) for image in test["image"]]))
    loss = nn.functional.cross_entropy(logits, torch.tensor(test["label"]))
    assert loss.item() == pytest.approx(result.metrics[-1]["eval_loss"], rel=1e-3, abs=1e-6)
    assert loaded.pretrained_cfg["label_names"] == ["a", "b", "c"]
    assert igo_timm.evaluate(tmp_path).items() <= result.metrics[-1].items()

    card = ModelCard.load(tmp_path / "model" / "README.md")
    assert card.data.library_name == "timm"
    assert ("needs the igo_timm package" in card.text) == (model == "convnet_cifar")
    assert str(result.plan[-1].batch_size) in card.text
    assert toy_images not in card.text


def test_the_best_epoch_is_kept_beside_the_last(toy_images, tmp_path):
    spoil_last_epoch = Net(fault=lambda call, images: -images if call > 22 else images)
    rows = igo_timm.train(
        spoil_last_epoch,
        toy_images,
        output=tmp_path,
        opt="shb",
        **QUICK | {"batch_size": 9, "micro_batch_size": 20},
    ).metrics
    best = max(row["eval_top1"] for row in rows)
    assert rows[-1]["eval_top1"] < best
    assert igo_timm.evaluate(tmp_path, model=Net(), best=True)["eval_top1"] == best
    assert igo_timm.evaluate(tmp_path, model=Net())["eval_top1"] == rows[-1]["eval_top1"]
    with pytest.raises(IGOError, match="model=your_module"):
        igo_timm.evaluate(tmp_path)


def test_another_run_is_never_overwritten(toy_images, tmp_path):
    rows = train_net(toy_images, tmp_path).metrics
    with pytest.raises(IGOError, match="already holds"):
        train_net(toy_images, tmp_path, lr=0.01)
    assert read_metrics(tmp_path) == rows


@pytest.mark.parametrize(
    ("model", "words"),
    [(nn.Sequential(nn.Flatten(), nn.Linear(192, 2)), r"shape \(2, 3\)"), (nn.Linear(5, 3), "3×8×8 images")],
)
def test_a_model_that_does_not_fit_the_data_is_refused(toy_images, tmp_path, model, words):
    with pytest.raises(IGOError, match=words):
        igo_timm.train(model, toy_images, output=tmp_path, **QUICK)
    assert not (tmp_path / "config.json").exists()


def test_a_network_learns_real_cifar100(real_cifar100, tmp_path):
    settings = {"epochs": 2, "batch_size": 64, "train_num_samples": 4000, "val_num_samples": 1000}
    assert (
        igo_timm.train("convnet_cifar", real_cifar100, output=tmp_path, **settings).metrics[-1]["eval_top1"]
        > 5
    )
