import threading
from concurrent.futures import ThreadPoolExecutor

import datasets
import numpy as np
import pytest

from igo_timm.trainer.data import _cache
from igo_timm.trainer.data._cache import cache_entry, cached_arrays


@pytest.fixture(autouse=True)
def cache_everything(monkeypatch):
    monkeypatch.setattr(_cache, "_MIN_CACHED_SAMPLES", 0)


def test_a_second_opening_decodes_nothing_anew(pets, load, assert_same, monkeypatch):
    first = load(pets())
    monkeypatch.setattr(_cache, "_decode_all", lambda *_: pytest.fail("decoded again"))
    assert_same(load(pets()), first)


def test_no_change_of_data_or_preprocessing_meets_a_stale_entry(pets, table, load, assert_same, monkeypatch):
    source = pets(size=(12, 16))
    cfg = {"input_size": (3, 8, 8), "mean": (0.5,), "std": (0.5,), "crop_pct": 1.0}
    changes = [{}, {"crop_pct": 0.8}, {"interpolation": "bilinear"}, {"input_size": (1, 8, 8)}]
    changes += [{"crop_mode": "border"}, {"crop_mode": "border", "mean": (0.1,)}, {"input_size": (3, 6, 6)}]
    cases = [(source, {"model_cfg": cfg | change, "pretrained": True}) for change in changes]
    cases += [
        (other, cases[0][1])
        for other in (source.shuffle(0), source.cast_column("image", datasets.Image("L")))
    ]
    cached = [load(data, **options) for data, options in cases]
    monkeypatch.setattr(_cache, "_MIN_CACHED_SAMPLES", 1000)
    for result, (data, options) in zip(cached, cases, strict=True):
        assert_same(result, load(data, **options))


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-99], lambda b: b[:999] + b"oops" + b[1003:]])
def test_a_damaged_entry_is_made_again(pets, load, assert_same, cache, damage):
    first = load(pets())
    entries = list(cache.rglob("*.npz"))
    assert len(entries) == 2
    for entry in entries:
        entry.write_bytes(damage(entry.read_bytes()))
    assert_same(load(pets()), first)


def test_a_cache_that_cannot_be_written_only_costs_time(pets, load, cache, caplog):
    (cache / "igo_timm").touch()
    assert len(load(pets()).train) == 24
    assert "Cannot cache" in caplog.text


def test_of_several_openers_one_computes():
    calls, together = [], threading.Barrier(4)

    def compute():
        calls.append(1)
        return {"values": np.arange(10**6)}

    def fetch(_):
        together.wait()
        return cached_arrays(cache_entry("test", "key"), compute)["values"][-1]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(fetch, range(4))) == [10**6 - 1] * 4
    assert calls == [1]
