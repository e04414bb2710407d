import dataclasses
import json
import os

import datasets
import numpy as np
import pytest
import torch

from igo_timm._errors import IGOError
from igo_timm.trainer.data import _images, _open
from igo_timm.trainer.data._settings import DataInfo

CFG = {"input_size": (3, 112, 112), "mean": (0.5,) * 3, "std": (0.25,) * 3, "crop_pct": 0.95}


@pytest.fixture
def decoded(monkeypatch):
    """The names of the images decoded so far."""
    names, decode = set(), _images.decode_image
    monkeypatch.setattr(
        _images, "decode_image", lambda file, name, *rest: names.add(name) or decode(file, name, *rest)
    )
    return names


def test_small_images_set_size_channels_and_statistics(pets, load, whole):
    data = load(pets(size=(8, 10), mode="L"), model_cfg=CFG)
    info = data.info
    assert (info.in_chans, info.input_size, info.crop_pct) == (1, [10, 8], 1.0)
    assert (info.augment, info.data_path, info.class_names) == ("paper", "memory", ["dog", "cat", "eel"])
    std, mean = torch.std_mean(whole(data.train)[0], correction=0)
    assert (mean.item(), std.item()) == pytest.approx((0, 1), abs=1e-5)


def test_a_runs_info_survives_json(pets, load):
    info = load(pets(size=(8, 10), mode="L"), model_cfg=CFG).info
    assert DataInfo(**json.loads(json.dumps(dataclasses.asdict(info)))) == info


def test_a_pretrained_model_sets_them_instead(pets, load):
    info = load(pets(mode="L"), model_cfg=CFG, pretrained=True).info
    assert (info.in_chans, info.input_size, info.crop_pct) == (3, [112, 112], 0.95)
    assert (info.mean, info.std, info.augment, info.data_path) == ([0.5] * 3, [0.25] * 3, "imagenet", "disk")
    with pytest.raises(IGOError, match="mean and std"):
        load(pets(), model_cfg={"input_size": (3, 32, 32)}, pretrained=True)


def test_mixed_sizes_take_the_models_size_but_one_odd_image_does_not(table, load):
    small, other = table([0, 1] * 10), table([0, 1] * 10, size=(20, 14))
    mixed = datasets.concatenate_datasets([small, other])
    assert load(mixed, model_cfg=CFG).info.input_size == [112, 112]
    assert load(mixed).info.input_size == [224, 224]
    assert load(mixed.select(range(21)), model_cfg=CFG).info.input_size == [12, 12]


def test_data_over_the_limit_goes_to_disk(pets, load, monkeypatch):
    monkeypatch.setattr(_open, "MEMORY_PATH_BYTES", 1000)
    assert load(pets()).info.data_path == "disk"


def test_a_resumed_run_keeps_its_data_path(pets, load, monkeypatch, decoded):
    source = pets()
    with monkeypatch.context() as patch:
        patch.setattr(_open, "MEMORY_PATH_BYTES", 1000)
        first = load(source).info
    decoded.clear()
    assert load(source, stored=first).info == first
    assert (first.data_path, decoded) == ("disk", set())


def test_sizes_past_a_limit_are_refused(pets, load):
    with pytest.raises(IGOError, match="512"):
        load(pets(), augment="paper", img_size=513)
    many = pets()
    many["train"] = many["train"].select([0, 1, 2] * 33_000)
    with pytest.raises(IGOError, match="--data-path disk"):
        load(many, data_path="memory", img_size=4096)


def test_subsets_decode_nothing_else(pets, load, whole, decoded):
    data = load(pets(), train_num_samples=6, val_num_samples=3)
    assert len(decoded) == 9
    assert whole(data.train)[1].bincount().tolist() == [2, 2, 2]
    assert len(load(pets(), train_num_samples=10**6).train) == 24


def test_the_fingerprint_follows_training_images_and_labels(table, load):
    def fingerprint(train, test_first=50):
        return load({"train": train, "test": table([0, 1], first=test_first)}).info.fingerprint

    base = table([0, 1, 0, 1])
    assert fingerprint(base) == fingerprint(table([0, 1, 0, 1]), test_first=60)
    one_swapped = datasets.concatenate_datasets([base.select(range(3)), table([1], first=9)])
    changed = [table([0, 1, 1, 1]), one_swapped, base.select([2, 1, 0, 3]), base.select(range(3))]
    assert len({fingerprint(split) for split in [base, *changed]}) == 5


@pytest.mark.parametrize("given", [{}, {"holdout": 0.25}, {"holdout": 0.25, "train_num_samples": 5}])
@pytest.mark.parametrize("splits", [["train"], ["train", "test"]])
def test_scoring_decodes_exactly_the_runs_own_evaluation_samples(pets, load, whole, decoded, splits, given):
    source = {name: split for name, split in pets().items() if name in splits}
    run = load(source, **given)
    decoded.clear()
    scored = load(source, stored=run.info, scoring=True, **given)
    assert (scored.info, len(decoded)) == (run.info, len(run.eval))
    torch.testing.assert_close(whole(scored.eval), whole(run.eval), rtol=0, atol=0)


def test_scoring_never_takes_the_split_that_was_trained_on(pets, load):
    source = dict(zip(("validation", "test"), pets().values(), strict=True))
    run = load(source, train_split="validation")
    assert len(load(source, stored=run.info, scoring=True, train_split="validation").eval) == 6


@pytest.mark.parametrize("name", ["train", "test", "photos"])
def test_other_data_is_scored_whole_with_labels_matched_by_name(pets, table, load, whole, caplog, name):
    run = load(pets()["train"])
    other = load({name: table(["eel", "dog", "dog"], size=(30, 30))}, stored=run.info, scoring=True)
    images, labels = whole(other.eval)
    assert (images.shape, labels.tolist(), other.info.mean) == ((3, 3, 12, 12), [2, 0, 0], run.info.mean)
    assert "inflates the score" not in caplog.text
    with pytest.raises(IGOError, match=r"does not know.*owl"):
        load({name: table(["eel", "owl"], first=50)}, stored=run.info, scoring=True)


@pytest.mark.skipif("IGO_TIMM_CIFAR100" not in os.environ, reason="IGO_TIMM_CIFAR100 names no folder")
def test_cifar100_has_its_published_statistics(load, whole):
    data = load(os.environ["IGO_TIMM_CIFAR100"])
    assert (len(data.train), len(data.info.class_names)) == (50_000, 100)
    assert whole(data.eval, size=1000)[1].bincount().tolist() == [100] * 100
    np.testing.assert_allclose(data.info.mean, [0.5071, 0.4865, 0.4409], atol=1e-4)
    np.testing.assert_allclose(data.info.std, [0.2673, 0.2564, 0.2762], atol=1e-4)
