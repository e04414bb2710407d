"""Samples as uint8 arrays of the model's input size, by timm's transforms."""

from collections.abc import Callable
from importlib.metadata import version
from typing import TypeAlias

import numpy as np
from datasets.utils import tqdm
from PIL import Image
from timm.data import create_transform

from igo_timm.data._cache import cache_entry, cached_arrays
from igo_timm.data._info import DataInfo
from igo_timm.data._samples import Samples

Transform: TypeAlias = Callable[[Image.Image], np.ndarray]

_CACHE_FORMAT = 1  # Raise it whenever decoding or resizing changes.
_MIN_CACHED_SAMPLES = 2000  # Fewer decode in a moment, and would only litter the cache.


def make_transform(info: DataInfo, training: bool = False) -> Transform:
    """Return timm's transform up to, but without, normalisation. It gives height × width × channels."""
    height, width = info.input_size
    mode = "L" if info.in_chans == 1 else "RGB"
    timm_transform = create_transform(
        (info.in_chans, height, width),
        is_training=training,
        interpolation=info.interpolation,
        mean=tuple(info.mean),
        crop_pct=info.crop_pct,
        crop_mode=info.crop_mode,
        normalize=False,
    )

    def transform(image: Image.Image) -> np.ndarray:
        image = image if image.mode == mode else image.convert(mode)
        if not training and info.crop_pct == 1 and image.size == (width, height):
            return np.asarray(image).reshape(height, width, info.in_chans)
        return timm_transform(image).permute(1, 2, 0).numpy()

    return transform


def decode_all(samples: Samples, info: DataInfo) -> dict[str, np.ndarray]:
    """Return the `pixels` of all samples as evaluation sees them, and each channel's `mean` and `std`."""
    if len(samples) < _MIN_CACHED_SAMPLES:
        return _decode_all(samples, info)
    key = (
        _CACHE_FORMAT,
        [version(name) for name in ("pillow", "timm", "torchvision")],
        (samples.content_hash, samples.forced_mode),
        (info.in_chans, info.input_size, info.crop_pct, info.crop_mode, info.interpolation),
        info.mean if info.crop_mode == "border" else None,  # The border's colour.
    )
    return cached_arrays(cache_entry("pixels", key), lambda: _decode_all(samples, info))


def _decode_all(samples: Samples, info: DataInfo) -> dict[str, np.ndarray]:
    transform = make_transform(info)
    pixels = np.empty((len(samples), *info.input_size, info.in_chans), dtype=np.uint8)
    images = tqdm(samples.decoded(), f"Decoding {samples.split}", len(samples), leave=False, delay=1)
    for index, image in enumerate(images):
        pixels[index] = transform(image)
    return {"pixels": pixels, **_moments(pixels)}


def _moments(pixels: np.ndarray) -> dict[str, np.ndarray]:
    """Sum in integers, so that every machine finds the same statistics."""
    flat = pixels.reshape(-1, pixels.shape[-1])
    counts = np.zeros((flat.shape[1], 256), dtype=np.int64)
    for start in range(0, len(flat), 2**18):
        counts += [np.bincount(channel, minlength=256) for channel in flat[start : start + 2**18].T]
    levels = np.arange(256)
    mean = counts @ levels / len(flat)
    variance = np.maximum(counts @ levels**2 / len(flat) - mean**2, 0)
    return {"mean": mean / 255, "std": np.where(variance > 0, np.sqrt(variance) / 255, 1.0)}
