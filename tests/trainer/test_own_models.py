import json

import pytest
import timm
import torch
from torch import nn

import igo_timm
from igo_timm import IGOError
from igo_timm.trainer._folder import read_config
from tests.trainer.toys import QUICK, Net

BRIEF = QUICK | {"epochs": 1, "lr": 0.01}


def test_a_modules_classes_are_stored_in_the_default_output_folder(toy_images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = igo_timm.train(Net(), toy_images, **BRIEF).output
    assert json.loads((run / "model" / "preprocessing.json").read_text())["class_names"] == ["a", "b", "c"]


@pytest.mark.skipif(not hasattr(timm.models, "get_model_args"), reason="this timm records no arguments")
def test_a_timm_module_is_stored_for_timm_unless_it_was_edited(toy_images, tmp_path):
    rows = igo_timm.train(
        timm.create_model("test_resnet", num_classes=3), toy_images, output=tmp_path / "a", **BRIEF
    ).metrics
    assert igo_timm.evaluate(tmp_path / "a").items() <= rows[-1].items()

    edited = timm.create_model("test_resnet", num_classes=3)
    edited.maxpool = nn.Identity()
    rows = igo_timm.train(edited, toy_images, output=tmp_path / "b", **BRIEF).metrics
    with pytest.raises(IGOError, match="cannot rebuild"):
        igo_timm.evaluate(tmp_path / "b")
    assert igo_timm.evaluate(tmp_path / "b", model=edited).items() <= rows[-1].items()


def test_bf16_is_avoided_where_torchs_cpu_kernel_is_wrong(toy_images, tmp_path, monkeypatch):
    monkeypatch.setattr("igo_timm.trainer._model.has_fast_bf16", lambda device: True)
    for model, precision in (("test_resnet", "fp32"), ("convnet_cifar", "bf16")):
        igo_timm.train(model, toy_images, output=tmp_path / model, **BRIEF)
        assert read_config(tmp_path / model)["precision"] == precision
    with pytest.raises(IGOError, match="one-pixel map"):
        igo_timm.train("test_resnet", toy_images, output=tmp_path / "typed", precision="bf16", **BRIEF)


def test_a_run_that_failed_before_saving_leaves_its_folder_free(toy_images, tmp_path):
    with pytest.raises(IGOError, match="one sample reached a BatchNorm"):
        igo_timm.train("test_resnet", toy_images, output=tmp_path, **BRIEF | {"batch_size": 1})
    assert len(igo_timm.train("test_resnet", toy_images, output=tmp_path, **BRIEF).metrics) == 1


@pytest.mark.parametrize(
    "bad", [{"resume": True}, {"opt": torch.optim.SGD}, {"opt_kwargs": None}, {"log_with": None}, {"igo": {}}]
)
def test_a_keyword_of_the_wrong_type_is_refused(toy_images, tmp_path, bad):
    with pytest.raises(IGOError, match="must be"):
        igo_timm.train(Net(), toy_images, output=tmp_path, **bad)
