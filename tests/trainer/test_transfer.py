import runpy
from pathlib import Path

import datasets
import pytest
import torch

import igo_timm
from igo_timm import IGOError
from igo_timm.cli._main import main
from igo_timm.trainer._folder import read_config
from tests.trainer.toys import Net, train_net, weights

SMALL = {"epochs": 1, "batch_size": 32, "precision": "fp32"}
STILL = {"opt": "shb", "lr": 1e-30, "freeze_backbone": True}  # Shows the weights that a run starts from.


@pytest.fixture(scope="module")
def source(toy_images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    return igo_timm.train("convnet_cifar_small", toy_images, output=folder, smoothing=0.1, **SMALL).output


def renamed(data, names):
    return datasets.load_from_disk(data).cast_column("label", datasets.ClassLabel(names=names))


def test_a_finished_run_goes_on_in_a_new_folder(source, tmp_path):
    before = weights(source)
    with pytest.raises(IGOError, match="--init-from"):
        igo_timm.train(resume=source, epochs=2)
    more = igo_timm.train(init_from=source, output=tmp_path, epochs=2, **STILL)
    torch.testing.assert_close(weights(tmp_path), before, rtol=0, atol=1e-20)
    torch.testing.assert_close(weights(source), before, rtol=0, atol=0)
    old, new = read_config(source), read_config(tmp_path)
    assert new["data"] == old["data"] | {"earlier_keys": old["data"]["trained_keys"]}
    assert (new["settings"]["smoothing"], new["settings"]["method"], len(more.metrics)) == (
        0.1,
        "constant",
        2,
    )
    assert igo_timm.train(resume=tmp_path).metrics == more.metrics


def test_settings_that_are_given_back_win_over_their_source(source, tmp_path):
    first = igo_timm.train(init_from=source, output=tmp_path / "first", smoothing=0.0)
    assert main(["train", "-c", str(first.output), "--output", str(tmp_path / "again")]) == 0
    assert read_config(tmp_path / "again")["settings"] == read_config(first.output)["settings"]


@pytest.mark.parametrize("names", [["c", "new", "a"], ["c", "new", "a", "unused"]])
def test_on_other_classes_a_known_class_keeps_its_row(source, toy_images, tmp_path, names):
    igo_timm.train(dataset=renamed(toy_images, names), init_from=source / "best", output=tmp_path, **STILL)
    old, new = weights(source), weights(tmp_path)
    for name in ("fc.weight", "fc.bias"):
        before, after = old.pop(name), new.pop(name)
        assert len(after) == len(names)
        assert torch.equal(after[[0, 2]], before[[2, 0]])
        assert not torch.equal(after[1], before[1])
    torch.testing.assert_close(new, old, rtol=0, atol=0)


def test_a_frozen_backbone_keeps_its_weights_and_statistics(toy_images, tmp_path):
    settings = {"freeze_backbone": True, "weight_decay": 1e-3, "measure_every": 1, **SMALL}
    igo_timm.train(Net(stateful=True), toy_images, output=tmp_path, **settings | {"epochs": 2})
    start = Net(stateful=True).state_dict()
    moved = {name for name, tensor in weights(tmp_path).items() if not torch.equal(tensor, start[name])}
    assert moved == {"layers.5.weight", "layers.5.bias"}


def test_weights_that_cannot_be_used_are_refused(source, toy_images, tmp_path):
    with pytest.raises(IGOError, match="do not fit this model"):
        igo_timm.train("convnet_cifar", init_from=source, output=tmp_path)
    with pytest.raises(IGOError, match="not a run folder"):
        igo_timm.train(init_from=tmp_path / "nothing")
    with pytest.raises(IGOError, match="would freeze random weights"):
        igo_timm.train("convnet_cifar", toy_images, freeze_backbone=True, output=tmp_path)


@pytest.fixture(scope="module")
def from_named_weights(source, toy_images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("named")
    return igo_timm.train(f"local-dir:{source / 'model'}", toy_images, output=folder, **SMALL, **STILL).output


def test_named_weights_are_loaded(source, from_named_weights):
    torch.testing.assert_close(weights(from_named_weights), weights(source), rtol=0, atol=1e-20)


def test_the_path_of_named_weights_is_not_exported(source, from_named_weights):
    files = [*from_named_weights.glob("model/*"), *from_named_weights.glob("best/*")]
    assert len(files) == 6
    assert not [file for file in files if source.parent.name.encode() in file.read_bytes()]


def test_a_module_is_frozen_for_one_run_only(toy_images, tmp_path):
    net = Net()
    net.unused.requires_grad_(False)
    igo_timm.train(net, toy_images, output=tmp_path, freeze_backbone=True, **SMALL)
    assert [name for name, parameter in net.named_parameters() if not parameter.requires_grad] == ["unused"]


def test_the_recipe_trains_the_whole_model_after_a_run_of_the_head(source, tmp_path, capsys):
    head = igo_timm.train(init_from=source, output=tmp_path / "head", freeze_backbone=True).output
    recipe = runpy.run_path(str(Path(__file__).parents[2] / "recipes/finetune.py"))
    flags = ["--init-from", str(head), "--epochs", "1", "--output"]
    assert igo_timm.run_recipe(None, {"whole": recipe["WHOLE"]}, argv=[*flags, str(tmp_path / "whole")]) == 0
    assert not any(torch.equal(new, weights(head)[name]) for name, new in weights(tmp_path / "whole").items())
    assert "classifier alone" not in capsys.readouterr().err
    assert main(["train", *flags, str(tmp_path / "still")]) == 0
    assert "igo_shb on the classifier alone" in capsys.readouterr().err


def test_what_the_source_trained_on_is_never_held_out(toy_images, tmp_path):
    photos = datasets.load_from_disk(toy_images)["train"]
    first = train_net(photos.select(range(60)), tmp_path / "first", epochs=1).output
    assert train_net(photos, tmp_path / "more", epochs=1, init_from=first).finished
    with pytest.raises(IGOError, match="inflate the score"):
        train_net(photos, tmp_path / "wider", epochs=1, init_from=first, holdout=0.5)


def test_what_a_source_cannot_pass_on_must_be_given(toy_images, tmp_path):
    data, loss = datasets.load_from_disk(toy_images), torch.nn.MultiMarginLoss()
    first = train_net(data, tmp_path / "first", epochs=1, loss=loss, train_num_samples=12).output
    with pytest.raises(IGOError, match="the loss MultiMarginLoss"):
        train_net(data, tmp_path / "next", init_from=first)
    with pytest.raises(IGOError, match="train_num_samples=12; give each again"):
        train_net(data, tmp_path / "next", init_from=first, loss=loss)
    again = train_net(data, tmp_path / "next", epochs=1, init_from=first, loss=loss, train_num_samples=None)
    assert again.metrics[0]["samples"] == len(data["train"])


def test_a_folder_of_weights_is_not_taken_for_its_run(source):
    with pytest.raises(IGOError, match="holds only weights; name its run"):
        igo_timm.evaluate(source / "best")
