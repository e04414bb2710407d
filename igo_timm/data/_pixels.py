"""Samples at the model's input size, by timm's transforms.

Pixels are packed, so that moving one is a single look-up: a grey one is a uint8, and a colour one an int32
whose bytes are red, green, blue and one unused.
"""

import math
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

_CACHE_FORMAT = 2  # Raise it whenever decoding or resizing changes.
_MIN_CACHED_SAMPLES = 2000  # Fewer decode in a moment, and would only litter the cache.


def _packed_dtype(in_chans: int) -> np.dtype:
    """Return the type of one packed pixel."""
    return np.dtype(np.uint8 if in_chans == 1 else np.int32)


def image_bytes(in_chans: int, input_size: list[int]) -> int:
    """Return the size of one packed image."""
    return _packed_dtype(in_chans).itemsize * math.prod(input_size)


def empty_pixels(count: int, info: DataInfo) -> np.ndarray:
    """Return room for `count` images."""
    return np.empty((count, *info.input_size), dtype=_packed_dtype(info.in_chans))


def make_transform(info: DataInfo, training: bool = False) -> Transform:
    """Return timm's transform without its last steps, giving packed pixels instead of a normalised tensor."""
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
    *steps, _to_tensor = timm_transform.transforms

    def transform(image: Image.Image) -> np.ndarray:
        image = image if image.mode == mode else image.convert(mode)
        if training or info.crop_pct != 1 or image.size != (width, height):
            for step in steps:
                image = step(image)
        packed = image.tobytes("raw", "L" if mode == "L" else "RGBX")
        return np.frombuffer(packed, _packed_dtype(info.in_chans)).reshape(height, width)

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
    pixels = empty_pixels(len(samples), info)
    images = tqdm(
        samples.decoded(), f"Decoding {samples.split}", len(samples), leave=False, delay=1, disable=None
    )
    for index, image in enumerate(images):
        pixels[index] = transform(image)
    return {"pixels": pixels, **_moments(pixels, info.in_chans)}


def _moments(pixels: np.ndarray, in_chans: int) -> dict[str, np.ndarray]:
    """Sum in integers, so that every machine finds the same statistics."""
    flat = pixels.reshape(-1, 1).view(np.uint8)[:, :in_chans]
    counts = np.zeros((in_chans, 256), dtype=np.int64)
    for start in range(0, len(flat), 2**18):
        counts += [np.bincount(channel, minlength=256) for channel in flat[start : start + 2**18].T]
    levels = np.arange(256)
    mean = counts @ levels / len(flat)
    variance = np.maximum(counts @ levels**2 / len(flat) - mean**2, 0)
    return {"mean": mean / 255, "std": np.where(variance > 0, np.sqrt(variance) / 255, 1.0)}
