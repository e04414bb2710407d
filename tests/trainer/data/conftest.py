import dataclasses
import io

import datasets
import numpy as np
import pytest
import torch
from PIL import Image

from igo_timm.trainer.data._open import open_data
from igo_timm.trainer.data._settings import DataInfo, DataSettings


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", folder)
    return folder


@pytest.fixture
def picture():
    """Make a noise image that depends on its number alone."""

    def make(number, size=(12, 12), mode="RGB"):
        pixels = np.random.default_rng(number).integers(1, 256, (size[1], size[0], 3), dtype=np.uint8)
        return Image.fromarray(pixels).convert(mode)

    return make


@pytest.fixture
def encode():
    def make(image, kind="PNG", **options):
        stream = io.BytesIO()
        image.save(stream, kind, **options)
        return stream.getvalue()

    return make


@pytest.fixture
def table(picture):
    """Make a split with one picture per label."""

    def make(labels, names=None, first=0, **style):
        images = [picture(first + row, **style) for row in range(len(labels))]
        split = datasets.Dataset.from_dict({"image": images, "label": list(labels)})
        return split if names is None else split.cast_column("label", datasets.ClassLabel(names=names))

    return make


@pytest.fixture
def pets(table):
    def make(**style):
        names = ["dog", "cat", "eel"]
        return datasets.DatasetDict(
            train=table([0, 1, 2] * 8, names, **style), test=table([2, 1, 0] * 2, names, first=100, **style)
        )

    return make


@pytest.fixture
def load():
    """Call `open_data`, with the settings as keywords."""

    def call(
        source,
        seed=0,
        device="cpu",
        model_cfg=None,
        pretrained=False,
        stored=None,
        scoring=False,
        after=None,
        **given,
    ):
        return open_data(
            source,
            DataSettings(**{"workers": 0, **given}),
            seed=seed,
            device=torch.device(device),
            model_cfg=model_cfg,
            pretrained=pretrained,
            stored=stored,
            eval_only=scoring,
            source=after,
        )

    return call


@pytest.fixture
def released_run(load):
    """The info of a run on this data as an earlier release stored it, which lacks the newer fields."""

    def make(source, like, **given):
        newer = ("reading_version", "holdout_limit", "trained_keys")
        stored = DataInfo(
            **{key: value for key, value in dataclasses.asdict(like).items() if key not in newer}
        )
        return load(source, stored=stored, **given).info

    return make


@pytest.fixture
def whole():
    """Read all images and labels of a split, in batches of five."""

    def read(split, epoch=None, order=None, size=5, **options):
        order = np.arange(len(split)) if order is None else order
        batches = [order[start : start + size] for start in range(0, len(order), size)]
        images, labels = zip(*split.batches(batches, epoch=epoch, **options), strict=True)
        return torch.cat(images), torch.cat(labels)

    return read


@pytest.fixture
def assert_same(whole):
    def check(data, expected):
        assert data.info == expected.info
        for part in ("train", "eval"):
            torch.testing.assert_close(
                whole(getattr(data, part)), whole(getattr(expected, part)), rtol=0, atol=0
            )

    return check
