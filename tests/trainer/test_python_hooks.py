"""What a caller brings from Python: a model with more outputs than logits, a loss, and callbacks."""

from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import igo_timm
from igo_timm import IGOError
from tests.trainer.toys import QUICK, TRAIN, Net, assert_same_weights, train_net, untimed, weights

Heads = namedtuple("Heads", ["logits", "aux_logits2", "aux_logits1"])  # As torchvision's GoogLeNet has it.


class Wrapped(Net):
    def __init__(self, wrap):
        super().__init__()
        self.wrap = wrap

    def forward(self, images):
        return self.wrap(super().forward(images))


@pytest.mark.parametrize(
    ("wrap", "factor"),
    [
        (lambda logits: {"features": -logits, "logits": logits}, 1),
        (lambda logits: (logits, logits.repeat(1, 2)), 1),
        (lambda logits: (logits, logits), 1.3),
        (lambda logits: Heads(logits, logits, logits), 1.6),
        (lambda logits: Heads(logits, None, None), 1),
    ],
)
def test_each_form_of_output_trains_with_its_auxiliary_heads_weight(toy_images, tmp_path, wrap, factor):
    settings = QUICK | {"opt": "shb", "epochs": 1}
    plain = igo_timm.train(Net(), toy_images, output=tmp_path / "plain", **settings | {"lr": 0.05 * factor})
    run = igo_timm.train(Wrapped(wrap), toy_images, output=tmp_path / "run", **settings)
    assert_same_weights(run.output, plain.output, 1e-10)
    assert run.metrics[0]["eval_loss"] == pytest.approx(plain.metrics[0]["eval_loss"])


@pytest.fixture(scope="module")
def transformers_run(toy_images, tmp_path_factory):
    """A run of a classifier from Transformers, and another model like it."""
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], num_labels=3, layer_type="basic")
    settings = QUICK | {"epochs": 1, "measure_every": 1, "precision": "fp32"}
    output = tmp_path_factory.mktemp("transformers")
    run = igo_timm.train(ResNetForImageClassification(config), toy_images, output=output, **settings)
    return run, ResNetForImageClassification(config)


def test_a_transformers_classifier_is_measured(transformers_run):
    run, _ = transformers_run
    (row,) = run.metrics
    assert row["variance"] > 0


def test_a_transformers_classifier_is_scored_again(transformers_run):
    run, model = transformers_run
    assert igo_timm.evaluate(run.output, model=model)["eval_loss"] == run.metrics[0]["eval_loss"]


@pytest.mark.parametrize(
    "wrap", [lambda logits: {"scores": logits}, lambda logits: (logits.repeat(1, 2), logits)]
)
def test_an_output_without_clear_logits_gets_one_line(toy_images, tmp_path, wrap):
    with pytest.raises(IGOError, match=r"must return .*logits"):
        igo_timm.train(Wrapped(wrap), toy_images, output=tmp_path, **QUICK)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_users_loss_gives_the_exact_mean_gradient(toy_images, tmp_path, reduction):
    built_in = train_net(toy_images, tmp_path / "built-in", smoothing=0.3)
    loss = nn.CrossEntropyLoss(label_smoothing=0.3, reduction=reduction)
    own = train_net(toy_images, tmp_path / "own", loss=loss, micro_batch_size=4)
    assert_same_weights(own.output, built_in.output, 1e-10)
    with pytest.raises(IGOError, match="loss was 'CrossEntropyLoss' and is now None"):
        train_net(toy_images, tmp_path / "own", resume="auto")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": nn.CrossEntropyLoss(reduction="sum")}, "a value per sample"),
        ({"loss": lambda logits, labels: logits**2}, r"not shape \(9, 3\)"),
        ({"loss": cross_entropy, "smoothing": 0.1}, "built-in loss"),
        ({"loss": nn.CrossEntropyLoss}, "callable object"),
        ({"on_epoch": [print]}, "on_epoch must be a function"),
    ],
)
def test_a_hook_that_would_mislead_is_refused(toy_images, tmp_path, settings, message):
    with pytest.raises(IGOError, match=message):
        train_net(toy_images, tmp_path, **settings)


@pytest.fixture(scope="module")
def watched(toy_images, tmp_path_factory):
    """A run, and what its two callbacks were given."""
    output = tmp_path_factory.mktemp("watched")
    updates, epochs = [], []

    def on_update(values, model):
        updates.append(values)
        model.eval()(torch.randn(2, 3, 8, 8))
        return 1  # As `file.write` would.

    run = train_net(toy_images, output, True, on_update=on_update, on_epoch=lambda row, _: epochs.append(row))
    return run, updates, epochs


def test_callbacks_do_not_change_the_run(watched, toy_images, tmp_path):
    run, _, _ = watched
    assert_same_weights(run.output, train_net(toy_images, tmp_path, stateful=True).output)


def test_on_epoch_gets_each_row_with_the_runs_length(watched):
    run, _, epochs = watched
    assert epochs == [row | {"epochs": 3} for row in run.metrics]


def test_on_update_gets_each_update(watched):
    _, updates, epochs = watched
    assert [values["updates"] for values in updates] == list(
        range(1, sum(row["updates"] for row in epochs) + 1)
    )
    assert updates[-1]["samples"] == 3 * TRAIN
    first = sum(values["loss"] * values["batch_size"] for values in updates if values["epoch"] == 0) / TRAIN
    assert first == pytest.approx(epochs[0]["train_loss"])


@pytest.mark.parametrize(
    "stop",
    [
        {"on_update": lambda values, _: values["samples"] > TRAIN},
        {"on_update": lambda values, _: values["samples"] == TRAIN},
        {"on_epoch": lambda row, _: torch.tensor(row["epoch"]) == 0},
    ],
)
def test_a_run_that_a_callback_stops_can_be_resumed(toy_images, tmp_path, stop):
    whole = train_net(toy_images, tmp_path / "whole", stateful=True)
    stopped = train_net(toy_images, tmp_path / "cut", stateful=True, **stop)
    assert (stopped.finished, len(stopped.metrics)) == (False, 1)
    assert weights(stopped.output)
    resumed = train_net(toy_images, tmp_path / "cut", stateful=True, resume="auto")
    assert resumed.finished
    assert_same_weights(resumed.output, whole.output)
    assert untimed(resumed.metrics) == untimed(whole.metrics)


@pytest.mark.parametrize("hook", ["on_update", "on_epoch"])
def test_a_callback_cannot_unfreeze_what_the_optimizer_lacks(toy_images, tmp_path, hook):
    unfreeze = {hook: lambda _, model: model.requires_grad_(True)}
    with pytest.raises(IGOError, match="froze or unfroze"):
        train_net(toy_images, tmp_path, freeze_backbone=True, weight_decay=1e-3, **unfreeze)
