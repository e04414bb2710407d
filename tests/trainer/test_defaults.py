import pydoc
import shutil

import pytest
import timm
import torch

import igo_timm
from igo_timm import IGOConfig, IGOError
from igo_timm.integrations.timm import _model_arguments
from igo_timm.trainer._folder import read_config
from igo_timm.trainer._keywords import TrainKeywords
from igo_timm.trainer._layers import inherited_settings, overlay
from igo_timm.trainer._settings import SETTING_NAMES, check_run, gather_settings
from tests.trainer.toys import Net, assert_same_weights, train_net, weights


@pytest.mark.parametrize(
    ("settings", "lr"),
    [
        ({}, 0.1),
        ({"opt": "lookahead_sgd"}, 0.1),
        ({"opt": "igo_adamw"}, 1e-3),
        ({"opt": "lion"}, 1e-4),
        ({"opt": "adamw", "lr": 0.1}, 0.1),
        ({"pretrained": True}, 0.01),
        ({"model": "resnet18.a1_in1k", "opt": "adamw"}, 1e-4),
        ({"model": "local-dir:run/model", "pretrained": False}, 0.1),
        ({"model_kwargs": {"checkpoint_path": "last.pth"}}, 0.01),
        ({"pretrained": True, "freeze_backbone": True}, 0.1),
    ],
)
def test_the_default_rate_suits_the_optimizer_and_the_weights(settings, lr):
    assert check_run(**settings).train.lr == lr


@pytest.mark.parametrize("opt", ["adadelta", "adamuon"])
def test_an_optimizer_with_no_usual_rate_needs_one(opt):
    with pytest.raises(IGOError, match="give --lr"):
        check_run(opt=opt)


def test_a_rate_is_not_lent_to_a_run_that_it_does_not_suit():
    whole = {"opt": "adamw", "lr": 1e-3}
    head = whole | {"pretrained": True, "freeze_backbone": True}
    for source, flags in (
        (whole, {"opt": "sgd"}),
        (whole | {"pretrained": False}, {"model": "hf-hub:timm/resnet18.a1_in1k"}),
        (head, {"freeze_backbone": False}),
    ):
        with pytest.raises(IGOError, match="was chosen for"):
            overlay(source, flags)
        assert overlay(source, flags | {"lr": 0.5})["lr"] == 0.5
    for flags in ({"opt": "igo_nadamw"}, {"init_from": "run"}):
        assert overlay(whole, flags)["lr"] == 1e-3


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "local-dir:run/model"},
        {"model": "local-dir:run/model", "pretrained": False},
        {"model_ema": True},
        {"model_ema": True, "model_ema_decay": 0.9998},
        {"model_ema": True, "model_ema_decay": 0.9, "model_ema_warmup": True},
    ],
)
def test_a_runs_settings_give_that_run_again(settings):
    stored = check_run(**settings).flat()
    assert check_run(stored["model"], **inherited_settings(stored, {}, same_data=True)).flat() == stored


def test_a_runs_weights_get_the_same_care_however_they_are_named(toy_images, tmp_path):
    short = {"epochs": 1, "augment": "none", "precision": "fp32", "holdout": 0.1}
    for run in ("first", "other"):
        igo_timm.train("convnet_cifar_small", toy_images, output=tmp_path / run, **short)
    igo_timm.train(init_from=tmp_path / "first", output=tmp_path / "heir")
    assert read_config(tmp_path / "heir")["settings"]["lr"] == 0.01
    named, file = f"local-dir:{tmp_path / 'first/model'}", tmp_path / "first/best/model.safetensors"
    for settings, message in (
        ({"model": named, "init_from": tmp_path / "other"}, "both name weights"),
        ({"model": named, "holdout": 0.5}, "may have trained on"),
        ({"model_kwargs": {"checkpoint_path": str(file)}, "holdout": 0.5}, "may have trained on"),
        ({"model_kwargs": {"checkpoint_path": "absent.pth"}}, r"absent\.pth"),
    ):
        given = {"model": "convnet_cifar_small", "dataset": toy_images} | short | settings
        with pytest.raises(IGOError, match=message):
            igo_timm.train(output=tmp_path / "refused", **given)


def test_the_default_average_of_a_short_run_is_near_its_end(toy_images, tmp_path):
    steps = []
    train_net(
        toy_images,
        tmp_path / "default",
        model_ema=True,
        on_update=lambda _, model: steps.append(model.layers[0].weight.detach().clone()),
    )
    average = weights(tmp_path / "default")["layers.0.weight"]
    assert 0 < average.dist(steps[-1]) < 0.2 * average.dist(steps[0])
    with pytest.raises(IGOError, match="99% the starting weights"):
        train_net(toy_images, tmp_path / "slow", model_ema=True, model_ema_decay=0.9998)


def test_resume_auto_inherits_what_is_not_given_again(toy_images, tmp_path):
    first = {"opt": "adamw", "lr": 0.02, "epochs": 2, "batch_size": 52, "opt_kwargs": {"eps": 0.1}}
    igo_timm.train(Net(), toy_images, output=tmp_path / "whole", **first)
    igo_timm.train(Net(), toy_images, output=tmp_path / "cut", on_epoch=lambda *_: True, **first)
    with pytest.raises(IGOError, match=r"lr was 0\.02"):
        igo_timm.train(Net(), output=tmp_path / "cut", resume="auto", lr=0.03)
    igo_timm.train(Net(), output=tmp_path / "cut", resume="auto", opt_kwargs={})
    assert_same_weights(tmp_path / "cut", tmp_path / "whole")


def test_a_resumed_run_no_longer_needs_the_run_that_it_started_from(toy_images, tmp_path):
    train_net(toy_images, tmp_path / "source", epochs=1)
    command = {"init_from": tmp_path / "source", "epochs": 2, "resume": "auto"}
    train_net(toy_images, tmp_path / "heir", on_epoch=lambda *_: True, **command)
    shutil.rmtree(tmp_path / "source")
    assert train_net(toy_images, tmp_path / "heir", **command).finished


def test_a_resumed_trade_stops_with_the_name_that_asked_for_it(toy_images, tmp_path):
    train_net(toy_images, tmp_path, opt="igo_adamw", on_epoch=lambda *_: True)
    igo_timm.train(Net(), output=tmp_path, resume="auto", opt="adamw")
    assert read_config(tmp_path)["settings"]["method"] == "constant"


def test_editors_are_told_every_setting_of_train():
    assert TrainKeywords.__annotations__.keys() == set(SETTING_NAMES)


def test_help_explains_every_setting_of_train():
    text = pydoc.plain(pydoc.render_doc(igo_timm.train))
    assert [name for name in SETTING_NAMES if f" {name}: " not in text] == []
    assert "epochs: The run's length. [200]" in text


def test_a_field_of_igo_at_its_default_is_not_given(toy_images, tmp_path):
    train_net(toy_images, tmp_path / "object", opt="igo_adamw", igo=IGOConfig(max_batch_size=64))
    train_net(toy_images, tmp_path / "keyword", opt="igo_adamw", max_batch_size=64)
    assert read_config(tmp_path / "object")["settings"]["method"] == "trade"
    assert_same_weights(tmp_path / "object", tmp_path / "keyword")
    chosen = {"method": "trade", "noise_model": "paper"}
    assert gather_settings({}, IGOConfig(**chosen)) == chosen
    with pytest.raises(IGOError, match="method needs a plan"):
        train_net(toy_images, tmp_path / "unplanned", opt="adamw", igo=IGOConfig())


def test_a_model_that_cannot_be_saved_is_refused_before_it_trains(toy_images, tmp_path):
    net = Net(fault=lambda calls, images: images)
    net.register_buffer("table", torch.zeros(2, dtype=torch.complex128))
    with pytest.raises(IGOError, match="trained, but not saved"):
        igo_timm.train(net, toy_images, output=tmp_path, on_update=lambda *_: pytest.fail("it trained"))


def test_a_timm_that_records_no_arguments_exports_them_all_the_same(toy_images, tmp_path, monkeypatch):
    monkeypatch.setattr(_model_arguments, "_TIMM_RECORDS", False)
    monkeypatch.delattr(timm.models, "get_model_args", raising=False)
    short = {"epochs": 1, "augment": "none", "precision": "fp32"}
    shape = {"patch_size": 4, "depth": 1, "num_heads": 4}
    igo_timm.train("test_vit", toy_images, output=tmp_path / "first", model_kwargs=shape, drop=0.5, **short)
    igo_timm.train(f"local-dir:{tmp_path / 'first/model'}", toy_images, output=tmp_path / "next", **short)
    for run in ("first", "next"):
        model = timm.create_model(f"local-dir:{tmp_path / run / 'model'}", pretrained=True)
        assert (model.blocks[0].attn.num_heads, model.head_drop.p) == (4, 0)
