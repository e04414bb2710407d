"""Decodes image files to upright 8-bit pixels at the model's input size.

Pixels are packed, so that moving one is a single look-up: a grey one is a uint8, and a colour one an int32
whose bytes are red, green, blue and one unused.
"""

import contextlib
import functools
import io
import math
import random
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, cast

import numpy as np
import torch
from datasets.utils import tqdm
from PIL import Image, ImageOps, UnidentifiedImageError
from timm.data import create_transform

from igo_timm._errors import IGOError
from igo_timm._seeding import generators_kept
from igo_timm.trainer.data._samples import Samples
from igo_timm.trainer.data._settings import DataInfo, DataSettings

MAX_PIXELS = 80_000_000
MAX_ASPECT_RATIO = 1000  # Scaling the short side of a thinner image up would pass the pixel limit.

_Ranges = Mapping[str, Sequence[float]]

_WIDE_MODES = ("I;16", "I", "F")  # A mode's first four letters, which leave out the byte order.
_USUAL_MAXIMA = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
_FAINT = 32  # A picture of fewer levels than this, or this close to its ground, is nearly lost.
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
# Size and layout, strips, orientation, fax options, predictor, palette, tiles, sample types, and JPEG's.
_TIFF_PIXEL_TAGS = frozenset(
    {*range(254, 267), 273, 274, 277, 278, 279, 284, 292, 293, 317, 320, 322, 323, 324, 325, 338, 339, 347}
    | {*range(512, 533)}
)


def read_pixels(
    samples: Samples, info: DataInfo, draws: np.ndarray | None, settings: DataSettings, progress: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Decode and resize the samples, and return their packed pixels and which are one flat colour.

    With `draws`, one random word for each sample, it also applies timm's training transform or policy.
    """
    height, width = info.input_size
    mode = "L" if info.in_chans == 1 else "RGB"
    transform = functools.partial(
        create_transform,
        (info.in_chans, height, width),
        interpolation=info.interpolation,
        mean=tuple(info.mean),
        crop_pct=info.crop_pct,
        crop_mode=info.crop_mode,
        normalize=False,
        auto_augment=settings.aa,
        scale=(settings.crop_scale, 1.0),
    )
    crops = draws is not None and info.augment == "imagenet"
    *steps, _to_tensor = transform(is_training=crops).transforms
    policy = []
    if draws is not None and settings.aa and not crops:
        _crop, colours, _to_tensor = transform(is_training=True, separate=True)
        policy = colours.transforms
    pixels = np.empty((len(samples), height, width), np.uint8 if mode == "L" else np.int32)
    flat = np.empty(len(samples), bool)
    images: Iterable[Image.Image] = decoded(samples, info.pixel_ranges, info.blend_alpha)
    if progress:
        images = tqdm(images, f"Decoding {samples.split}", len(samples), leave=False, delay=1, disable=None)
    with generators_kept(torch.device("cpu")):
        for index, image in enumerate(images):
            image = image if image.mode == mode else image.convert(mode)
            flat[index] = image.getcolors(1) is not None
            if draws is not None:
                seed_global_generators(int(draws[index]))
            fits = not crops and info.crop_pct == 1 and image.size == (width, height)
            for step in policy if fits else steps + policy:
                image = step(image)
            packed = image.tobytes("raw", "L" if mode == "L" else "RGBX")
            pixels[index] = np.frombuffer(packed, pixels.dtype).reshape(height, width)
    return pixels, flat


def image_bytes(in_chans: int, input_size: list[int]) -> int:
    """Return the number of bytes of one packed image."""
    return (1 if in_chans == 1 else 4) * math.prod(input_size)


def seed_global_generators(draw: int) -> None:
    """Seed `random`, NumPy and torch from one random 64-bit number, each with another part of it.

    Equal seeds would tie the crop to the flip. `reseed` would do as well, but would change stored runs.
    """
    random.seed(draw)
    np.random.seed(draw >> 32)
    torch.default_generator.manual_seed(draw % 2**32)


def decoded(samples: Samples, ranges: _Ranges, blend_alpha: bool = True) -> Iterator[Image.Image]:
    """Yield each sample's image, in the mode that the data set asks for, if any."""
    for encoded, name in samples.encoded():
        image = decode_image(encoded, name, ranges, blend_alpha)
        yield image.convert(samples.forced_mode) if samples.forced_mode in ("L", "RGB") else image


def decode_image(
    encoded: bytes, name: str, ranges: _Ranges | None = None, blend_alpha: bool = True
) -> Image.Image:
    """Decode an image file to an upright image in mode L or RGB.

    `name` is for errors. `ranges` and `blend_alpha` are `DataInfo`'s `pixel_ranges` and `blend_alpha`.
    """
    with _errors_naming(name):
        return _as_8_bit(_upright(encoded), ranges or {}, blend_alpha)


@contextlib.contextmanager
def _errors_naming(name: str) -> Iterator[None]:
    """Turn any error of decoding into an `IGOError` that names the image."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Pillow's, of metadata and of size, name no file.
            yield
    except Image.DecompressionBombError as error:
        limit = f"the limit of {MAX_PIXELS:,} pixels"
        raise IGOError(f"The image {name} is over {limit}; scale it down or remove it.") from error
    except Exception as error:  # Pillow's decoders raise anything from OSError to SyntaxError.
        cause = "unknown format" if isinstance(error, UnidentifiedImageError) else str(error).strip()
        raise IGOError(f"The image {name} cannot be decoded ({cause}); repair or remove it.") from error


def _upright(encoded: bytes) -> Image.Image:
    """Decode a file and turn it by its EXIF. If that fails, try again without its metadata."""
    try:
        return _load(encoded, None)
    except Exception:
        return _load(*_without_metadata(encoded))


def _load(encoded: bytes, exif: bytes | None) -> Image.Image:
    """Decode a file, unless it is too large or too thin, and turn it by `exif` or else by its own."""
    image = Image.open(io.BytesIO(encoded))  # Reads the header only.
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise ValueError(f"it is over {MAX_ASPECT_RATIO} times as long as wide")
    image.load()
    if exif:
        image.info["exif"] = exif
    with contextlib.suppress(Exception):  # It turns the pixels first, and then fails to rewrite a bad tag.
        ImageOps.exif_transpose(image, in_place=True)
    return image.convert("I;16") if image.mode == "I" and image.format in ("PNG", "PPM") else image


def _without_metadata(encoded: bytes) -> tuple[bytes, bytes | None]:
    """Strip an image file of what its pixels do not depend on, and return it and its EXIF block.

    No setting of Pillow's does this. LOAD_TRUNCATED_IMAGES passes over only some PNG chunks, and makes up
    the pixels of a file that was cut short; MAX_TEXT_CHUNK admits long PNG text, but no broken chunk.
    """
    exif = None
    if encoded.startswith(b"\x89PNG"):
        kept, start = [encoded[:8]], 8
        while start < len(encoded):
            chunk = encoded[start : start + 12 + int.from_bytes(encoded[start : start + 4])]
            if chunk[4:8] in _PNG_PIXEL_CHUNKS:
                kept.append(chunk)
            elif chunk[4:8] == b"eXIf":
                exif = chunk[8:-4]
            start += len(chunk)
        return b"".join(kept), exif
    if encoded.startswith(b"\xff\xd8"):
        kept, start = [encoded[:2]], 2
        while b"\xff\xc0" <= (marker := encoded[start : start + 2]) < b"\xff\xff" and marker != b"\xff\xda":
            segment = encoded[start : start + 2 + int.from_bytes(encoded[start + 2 : start + 4])]
            names_colour_space = segment.startswith((b"JFIF", b"Adobe"), 4) and len(segment) >= 16
            if marker < b"\xff\xe0" or names_colour_space:
                kept.append(segment)
            elif segment.startswith(b"Exif", 4):
                exif = exif or segment[4:]
            start += len(segment)
        return b"".join([*kept, encoded[start:]]), exif
    if encoded.startswith((b"II*\0", b"MM\0*")):
        order: Literal["little", "big"] = "little" if encoded.startswith(b"II") else "big"
        start = int.from_bytes(encoded[4:8], order) + 2
        end = start + 12 * int.from_bytes(encoded[start - 2 : start], order)
        entries = (encoded[place : place + 12] for place in range(start, end, 12))
        kept = [entry for entry in entries if int.from_bytes(entry[:2], order) in _TIFF_PIXEL_TAGS]
        directory = len(kept).to_bytes(2, order) + b"".join(kept).ljust(end - start + 4, b"\0")
        return encoded[: start - 2] + directory + encoded[end + 4 :], None
    if encoded.startswith(b"ftypavi", 4):  # An item of unknown type is skipped. The orientation lies apart.
        return encoded.replace(b"Exif", b"skip", 1), None
    return encoded, None


def pixel_ranges(samples: Samples) -> dict[str, list[float]]:
    """Choose, for each mode of over 8 bits among the samples, the values that become black and white."""
    extremes: dict[str, list[float]] = {}
    for encoded, name in samples.encoded():
        with _errors_naming(name):
            with contextlib.suppress(Exception):  # The header alone spares most images a decoding.
                if Image.open(io.BytesIO(encoded)).mode[:4] not in _WIDE_MODES:
                    continue
            image = _upright(encoded)
        if (mode := image.mode[:4]) in _WIDE_MODES:
            extremes.setdefault(mode, []).extend(_extremes(np.asarray(image)))
    return {mode: _range_for(values) for mode, values in extremes.items()}


def _extremes(values: np.ndarray) -> list[float]:
    finite = values[np.isfinite(values)]
    return [float(finite.min()), float(finite.max())] if finite.size else []


def _range_for(values: Sequence[float]) -> list[float]:
    """Return the smallest usual range that holds the values, or their own if they fill too little of it.

    >>> _range_for([3, 4000]), _range_for([0.1, 0.9]), _range_for([-1000, 400]), _range_for([270, 300])
    ([0, 4095], [0, 1], [-1000, 400], [270, 300])
    """
    low, high = min(values, default=0), max(values, default=0)
    for top in _USUAL_MAXIMA:
        if low >= 0 and high <= top and not 0 < high - low < top * _FAINT / 256:
            return [0, top]
    return [low, high if high > low else low + max(1, abs(low))]


def _as_8_bit(image: Image.Image, ranges: _Ranges, blend_alpha: bool) -> Image.Image:
    if (mode := image.mode[:4]) in _WIDE_MODES:
        image = _narrowed(image, ranges.get(mode))
    result = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = image.convert(f"{result}A")
        if blend_alpha:
            return _on_ground(image, result)
    return image if image.mode == result else image.convert(result)


def _narrowed(image: Image.Image, wanted: Sequence[float] | None) -> Image.Image:
    """Scale a grey image of over 8 bits to 8, with the range `wanted` running from black to white.

    Pillow's own conversion clips at 255. Here an image that passes the range widens it for itself.
    """
    values = np.asarray(image)
    extremes = _extremes(values)
    ends = [*(wanted or _range_for(extremes)), *extremes]
    levels = (values.astype(np.float64) - min(ends)) * 256 / (max(ends) - min(ends))
    narrow = Image.fromarray(np.nan_to_num(levels, copy=False).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        narrow.putalpha(Image.fromarray(values != image.info["transparency"]))
    return narrow


def _on_ground(image: Image.Image, mode: str) -> Image.Image:
    """Blend a transparent image onto a white background, or a black or grey one if white would hide it."""
    colours, alpha = image.convert(mode), image.getchannel("A")
    least, most = cast(tuple[int, int], alpha.getextrema())
    if least == 255 or most == 0:  # Some programs write an alpha channel and leave it empty.
        return colours
    # The grey levels of the pixels that are more opaque than not.
    counts = colours.convert("L").histogram(alpha.point(lambda level: 255 * (2 * level > most)))
    has_dark = sum(counts[:_FAINT]) >= sum(counts) / 4
    has_light = sum(counts[-_FAINT:]) >= sum(counts) / 4
    ground = "white"
    if has_light:
        ground = "gray" if has_dark else "black"
    return Image.composite(colours, Image.new(mode, image.size, ground), alpha)
