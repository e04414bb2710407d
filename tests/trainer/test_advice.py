import pytest
import torch

import igo_timm
from igo_timm import IGOError
from tests.trainer.toys import Net, train_net


def warned(recwarn):
    return " ".join(str(warning.message) for warning in recwarn)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"opt": "sgd"}, None),
        ({"opt": "adamw", "lr": 1e-3, "momentum": 0.8}, "--momentum has no effect on adamw"),
        ({"mixup_prob": 0.5}, "--mixup-prob has no effect"),
        ({"model_ema_decay": 0.9}, "without --model-ema"),
        ({"stop_after_epochs": 2}, "without --stop-grad-norm"),
    ],
)
def test_a_setting_that_suits_another_run_is_named(tmp_path, recwarn, settings, words):
    with pytest.raises(IGOError, match="no-data"):
        igo_timm.train(Net(), tmp_path / "no-data", output=tmp_path, **settings)
    assert words in warned(recwarn) if words else "--" not in warned(recwarn)


def test_the_text_false_is_refused(tmp_path):
    with pytest.raises(IGOError, match="counts as true; write False"):
        igo_timm.train(Net(), tmp_path, output=tmp_path, opt_kwargs={"filter_bias_and_bn": "false"})


def test_a_short_run_is_told_which_flags_to_change(toy_images, tmp_path, recwarn):
    train_net(toy_images, tmp_path / "long", epochs=1, batch_size=1, opt="shb")
    assert "updates" not in warned(recwarn)
    train_net(toy_images, tmp_path / "short", batch_size=256)
    assert "only 3 updates" in warned(recwarn)
    assert "Lower --batch-size, or raise --epochs" in warned(recwarn)


@pytest.mark.parametrize("verbose", [False, True])
def test_the_plans_table_is_for_verbose_runs(toy_images, tmp_path, caplog, verbose):
    caplog.set_level("INFO", "igo_timm")
    igo_timm.train(
        "convnet_cifar_small", toy_images, output=tmp_path, epochs=1, batch_size=9, verbose=verbose
    )
    lines = "\n".join(caplog.messages).splitlines()
    assert sum("".join(line.split()[:2]).isdigit() for line in lines) == (10 if verbose else 0)
    assert verbose or any(line.startswith("Method lr_batch in 10 stages: lr 0.1 to ") for line in lines)
    assert lines[-2].startswith("Epoch 1/1: loss ")
    assert "is finished" in lines[-1]


def test_mixup_needs_a_pair(toy_images, tmp_path):
    short = {"epochs": 1, "train_num_samples": 9, "mixup": 1.0}
    train_net(toy_images, tmp_path / "pairs", micro_batch_size=2, **short)
    with pytest.raises(IGOError, match="micro-batches of one image"):
        train_net(toy_images, tmp_path / "single", micro_batch_size=1, **short)


def test_a_recipes_keywords_merge_with_the_flags(monkeypatch):
    calls = []
    monkeypatch.setattr("igo_timm.cli._recipe.train_by_flags", calls.append)
    scale = {"opt": "sgd", "sched": "cosine", "sched_kwargs": {"step_on_epochs": False}}
    igo_timm.run_recipe(None, {"only": scale}, argv=["--sched-kwargs", "min_lr=1e-5"])
    assert calls[0]["sched_kwargs"] == {"step_on_epochs": False, "min_lr": 1e-5}


def test_a_mistyped_optimizer_gets_the_nearest_name(tmp_path):
    with pytest.raises(IGOError, match="did you mean adamw"):
        igo_timm.train(Net(), tmp_path, output=tmp_path, opt="admaw")


def test_a_run_without_a_plan_does_not_speak_of_delta(toy_images, tmp_path, caplog):
    caplog.set_level("INFO", "igo_timm")
    train_net(toy_images, tmp_path, opt="adamw", epochs=1, batch_size=256)
    assert "The batch is 103, not 256." in caplog.messages
    assert "no delta" not in caplog.text


def test_a_weighted_mean_is_refused(tmp_path):
    with pytest.raises(IGOError, match="depend on the split"):
        igo_timm.train(Net(), tmp_path, output=tmp_path, loss=torch.nn.CrossEntropyLoss(torch.ones(3)))
