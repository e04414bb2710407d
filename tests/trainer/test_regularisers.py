import signal

import numpy as np
import pytest
import timm
import torch
from timm.data import Mixup
from timm.loss import SoftTargetCrossEntropy
from timm.optim import create_optimizer_v2
from timm.scheduler import create_scheduler_v2
from timm.utils import ModelEmaV3
from torch.nn.functional import cross_entropy

import igo_timm
from igo_timm import IGOError
from igo_timm._order import epoch_order
from igo_timm._seeding import reseed
from igo_timm.trainer._folder import read_metrics
from igo_timm.trainer.data._open import open_data
from igo_timm.trainer.data._regularisers import Mixer
from igo_timm.trainer.data._settings import DataSettings
from tests.trainer.toys import Net, assert_same_weights, finish, start, train_net, untimed, weights

PLAIN = {"opt": "momentum", "batch_size": 10, "train_num_samples": 40}
ALL_ON = {
    **{
        "mixup": 0.4,
        "cutmix": 1.0,
        "mixup_mode": "elem",
        "aa": "rand-m9-mstd0.5",
        "reprob": 0.5,
        "workers": 0,
    },
    **{"model_ema": True, "model_ema_decay": 0.9, "model_ema_warmup": True, "layer_decay": 0.7},
    **{"opt": "igo_adamw", "lr": 0.01, "weight_decay": 0.05, "sched_kwargs": {"step_on_epochs": False}},
    **{"stateful": True, "train_num_samples": 61, "checkpoint_updates": 3},
}


def plain_updates(data, sizes=(10, 10, 10), dtype=torch.float64):
    """Each update's number from 1, epoch and batch, with the generators as the trainer seeds them."""
    split = open_data(data, DataSettings(train_num_samples=40), seed=0, device=torch.device("cpu")).train
    number = 0
    for epoch, size in enumerate(sizes):
        for batch in split.batches(
            list(epoch_order(40, 0, epoch).reshape(-1, size)), epoch=epoch, dtype=dtype
        ):
            reseed(0, number, 0, torch_first=True)
            number += 1
            yield number, epoch, *batch


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def assert_weights_of(run, model, tolerance=1e-12):
    torch.testing.assert_close(weights(run.output), dict(model.state_dict()), rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("ours", "timms"),
    [
        ({"mixup": 0.8, "mixup_off_epoch": 2}, {"mixup_alpha": 0.8}),
        (
            {"mixup": 0.2, "cutmix": 1.0, "mixup_mode": "pair", "mixup_prob": 0.9, "mixup_switch_prob": 0.3},
            {"mixup_alpha": 0.2, "cutmix_alpha": 1.0, "mode": "pair", "prob": 0.9, "switch_prob": 0.3},
        ),
        ({"cutmix_minmax": [0.3, 0.8]}, {"mixup_alpha": 0, "cutmix_minmax": [0.3, 0.8]}),
    ],
)
def test_mixup_equals_a_plain_loop(toy_images, tmp_path, ours, timms):
    run = train_net(toy_images, tmp_path, smoothing=0.1, **PLAIN, **ours)
    net, mixup = Net(), Mixup(label_smoothing=0.1, num_classes=3, **timms)
    optimizer = torch.optim.SGD(net.parameters(), 0.05, momentum=0.9)
    for _, epoch, images, labels in plain_updates(toy_images):
        mixup.mixup_enabled = epoch < ours.get("mixup_off_epoch", 3)
        images, targets = mixup(images, labels)
        step(optimizer, SoftTargetCrossEntropy()(net(images), targets))
    assert_weights_of(run, net, 1e-6)  # timm's targets are in fp32.


@pytest.mark.parametrize("size", [1, 5])
@pytest.mark.parametrize("mode", ["batch", "pair", "elem"])
def test_an_odd_batch_is_mixed_as_its_targets_say(mode, size):
    np.random.seed(0)
    labels = torch.arange(size)
    images = torch.eye(5)[labels, :, None, None].repeat(1, 1, 4, 4)  # A channel for each class.
    images, targets = Mixer(5, mixup_alpha=5.0, mode=mode)((images, labels))
    torch.testing.assert_close(images.mean((2, 3)), targets)
    assert (targets.amax(1) < 1).tolist() == [True] * (size - 1) + [False]


@pytest.mark.parametrize("warmup", [False, True])
def test_the_average_equals_a_plain_loop(toy_images, tmp_path, warmup):
    trained = Net()
    settings = {
        "model_ema": True,
        "model_ema_decay": 0.7,
        "model_ema_warmup": warmup,
        "epochs": 3,
        "lr": 0.05,
    }
    run = igo_timm.train(trained, toy_images, output=tmp_path, **settings, **PLAIN)
    net = Net()
    optimizer, ema = torch.optim.SGD(net.parameters(), 0.05, 0.9), ModelEmaV3(net, 0.7, use_warmup=warmup)
    for number, _, images, labels in plain_updates(toy_images):
        step(optimizer, cross_entropy(net(images), labels))
        ema.update(net, step=number)
    assert_weights_of(run, ema.module)
    assert_weights_of(run, trained)
    last = run.metrics[-1]
    assert igo_timm.evaluate(tmp_path, model=Net())["eval_loss"] == last["eval_loss"] != last["raw_loss"]


@pytest.mark.parametrize(
    "growth",
    [
        {"opt": "igo_momentum", "sched": "step", "sched_kwargs": {"decay_epochs": 1, "decay_rate": 0.5}},
        {"opt": "igo_shb", "batch_shape": [1, 2, 4], "stages": 3},
    ],
)
def test_the_average_keeps_its_horizon_in_samples(toy_images, tmp_path, growth):
    expected, sizes = [], []

    def follow(values, model):
        bias, decay = model.layers[0].bias.detach(), 0.8 ** (values["batch_size"] / 10)
        expected.append(decay * expected[-1] + (1 - decay) * bias if expected else bias.clone())
        sizes.append(values["batch_size"])

    train_net(toy_images, tmp_path, model_ema=True, model_ema_decay=0.8, on_update=follow, **PLAIN | growth)
    assert sizes == [10] * 4 + [20] * 2 + [40]
    torch.testing.assert_close(weights(tmp_path)["layers.0.bias"], expected[-1], rtol=0, atol=1e-12)


@pytest.mark.parametrize("sched", [None, "cosine"])
def test_layer_decay_and_dropout_equal_a_plain_loop(toy_images, tmp_path, sched):
    shape = {"patch_size": 4, "embed_dim": 8, "depth": 2, "num_heads": 1}
    settings = {
        "layer_decay": 0.5,
        "weight_decay": 0.1,
        "drop": 0.2,
        "drop_path": 0.3,
        "lr": 0.05,
        "epochs": 3,
    }
    numerics = {"precision": "fp32", "channels_last": False}
    run = igo_timm.train(
        "test_vit",
        toy_images,
        output=tmp_path,
        model_kwargs=shape,
        sched=sched,
        **settings,
        **numerics,
        **PLAIN,
    )
    torch.manual_seed(0)
    net = timm.create_model("test_vit", num_classes=3, img_size=8, drop_rate=0.2, drop_path_rate=0.3, **shape)
    optimizer = create_optimizer_v2(net, "momentum", 0.05, weight_decay=0.1, layer_decay=0.5)
    scheduler, _ = create_scheduler_v2(optimizer, sched or "step", 3)  # No step falls within three epochs.
    assert len({group["lr"] for group in optimizer.param_groups}) > 2
    for _, epoch, images, labels in plain_updates(toy_images, dtype=torch.float32):
        scheduler.step(epoch)
        step(optimizer, cross_entropy(net(images), labels))
    assert_weights_of(run, net, 1e-5)


def test_a_run_killed_with_all_on_resumes_to_the_same_weights(toy_images, tmp_path):
    whole = train_net(toy_images, tmp_path / "whole", **ALL_ON)
    killed = start(train_net, toy_images, tmp_path / "cut", signal=(13, signal.SIGKILL), **ALL_ON)
    assert finish(killed) == [-signal.SIGKILL]
    assert len(read_metrics(tmp_path / "cut")) == 1
    resumed = train_net(toy_images, tmp_path / "cut", resume="auto", **ALL_ON)
    assert_same_weights(resumed.output, whole.output)
    assert untimed(resumed.metrics) == untimed(whole.metrics)


@pytest.mark.parametrize("augment", ["none", "paper", "imagenet"])
@pytest.mark.parametrize("extra", [{"aa": "rand-m9-mstd0.5"}, {"reprob": 0.5, "recount": 2}])
def test_an_images_augmentation_does_not_depend_on_its_batch(toy_images, augment, extra):
    def read(batches, epoch=1, **settings):
        settings = DataSettings(augment=augment, workers=0, **settings)
        split = open_data(toy_images, settings, seed=0, device=torch.device("cpu")).train
        return torch.cat([images for images, _ in split.batches(batches, epoch=epoch)])

    indices = np.arange(60)
    together = read([indices], **extra)
    assert torch.equal(together.flip(0), read(np.array_split(indices[::-1], 7), **extra))
    changed = (together != read([indices])).flatten(1).any(1).float().mean()
    assert 0.3 < changed <= (0.7 if "reprob" in extra else 1)
    assert torch.equal(read([indices], None, **extra), read([indices], None))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"aa": "randy"}, "cannot read --aa"),
        ({"aa": "rand-m9", "data_path": "memory"}, "disk or auto"),
        ({"cutmix_minmax": [0.8, 0.2]}, "two rising shares"),
        ({"mixup": -1}, "mixup must be"),
        ({"drop": 0.1}, "already built"),
        ({"model_ema": "no"}, "true or false"),
        ({"layer_decay": 0.5, "opt_kwargs": {"layer_decay": 0.6}}, "given twice"),
    ],
)
def test_mistakes_are_refused_before_the_data(tmp_path, settings, message):
    with pytest.raises(IGOError, match=message):
        train_net("no such data", tmp_path, **settings)
