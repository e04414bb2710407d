"""Decodes a split once, and keeps its pixels in the `datasets` cache under a hash of all their inputs."""

import contextlib
import logging
import zipfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import datasets
import numpy as np
import xxhash
from filelock import FileLock

from igo_timm.trainer.data._images import read_pixels
from igo_timm.trainer.data._samples import Samples
from igo_timm.trainer.data._settings import DataInfo, DataSettings

_logger = logging.getLogger(__name__)
_CACHE_FORMAT = 3  # Raise it whenever decoding or resizing changes.
_MIN_CACHED_SAMPLES = 2000  # Fewer decode in a moment, and would only litter the cache.


def decode_all(samples: Samples, info: DataInfo) -> dict[str, np.ndarray]:
    """Decode all samples as evaluation sees them, through the cache if they are many.

    The result holds their packed `pixels`, which of them are one `flat` colour, and each channel's `mean`
    and `std`.
    """
    if len(samples) < _MIN_CACHED_SAMPLES:
        return _decode_all(samples, info)
    key = (
        _CACHE_FORMAT,
        [version(name) for name in ("pillow", "timm", "torchvision")],
        (samples.content_hash, samples.forced_mode, info.blend_alpha, sorted(info.pixel_ranges.items())),
        (info.in_chans, info.input_size, info.crop_pct, info.crop_mode, info.interpolation),
        info.mean if info.crop_mode == "border" else None,  # The border's colour.
    )
    return cached_arrays(cache_entry("pixels", key), lambda: _decode_all(samples, info))


def _decode_all(samples: Samples, info: DataInfo) -> dict[str, np.ndarray]:
    pixels, flat = read_pixels(samples, info, None, DataSettings(), progress=True)
    return {"pixels": pixels, "flat": flat, **_moments(pixels, info.in_chans)}


def _moments(pixels: np.ndarray, in_chans: int) -> dict[str, np.ndarray]:
    """Return each channel's mean and std. The sums are of integers, so every machine finds the same."""
    values = pixels.reshape(-1, 1).view(np.uint8)[:, :in_chans]
    counts = np.zeros((in_chans, 256), dtype=np.int64)
    for start in range(0, len(values), 2**18):
        counts += [np.bincount(channel, minlength=256) for channel in values[start : start + 2**18].T]
    levels = np.arange(256)
    mean = counts @ levels / len(values)
    variance = np.maximum(counts @ levels**2 / len(values) - mean**2, 0)
    return {"mean": mean / 255, "std": np.where(variance > 0, np.sqrt(variance) / 255, 1.0)}


def cache_entry(kind: str, key: object) -> Path:
    """Return the path in the cache for the result that `key`, made of plain values, describes."""
    name = xxhash.xxh3_128_hexdigest(ascii(key).encode())
    return Path(datasets.config.HF_DATASETS_CACHE).expanduser() / "igo_timm" / kind / name


def cached_arrays(entry: Path, compute: Callable[[], dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Return the stored arrays, or compute and store them. Of several processes, one computes."""
    file, partial = entry.with_suffix(".npz"), entry.with_suffix(".partial.npz")
    arrays = _load(file)
    try:
        if arrays is None:
            with FileLock(entry.with_suffix(".lock")):
                if (arrays := _load(file)) is None:
                    arrays = compute()
                    np.savez(partial, **arrays)  # type: ignore[arg-type]  # No array is named allow_pickle.
                    partial.replace(file)
    except OSError as error:
        _logger.warning("Cannot cache the decoded images: %s", error)
        with contextlib.suppress(OSError):
            partial.unlink()
    return arrays or compute()


def _load(file: Path) -> dict[str, np.ndarray] | None:
    """Return a cache file's arrays, or None if it is missing or damaged."""
    try:
        with file.open("rb") as stream, np.load(stream) as archive:
            return dict(archive)  # The archive's checksums catch a damaged file.
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        return None
