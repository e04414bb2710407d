"""From an encoded file to an upright 8-bit image."""

import io
import warnings

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from igo_timm._errors import IGOError

MAX_PIXELS = 80_000_000
MAX_ASPECT_RATIO = 1000  # Scaling the short side of a thinner image up would pass the pixel limit.


def decode_image(encoded: bytes, name: str) -> Image.Image:
    """Return the image in mode L or RGB. `name` says in an error where it came from."""
    too_large = f"The image {name} is over the limit of {MAX_PIXELS:,} pixels; scale it down or remove it."
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(encoded))  # Reads the header only.
        if image.width * image.height > MAX_PIXELS:
            raise IGOError(too_large)
        if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
            raise IGOError(
                f"The image {name} is over {MAX_ASPECT_RATIO} times as long as wide; crop or remove it."
            )
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return _as_8_bit(image, name)
    except IGOError:
        raise
    except Image.DecompressionBombError as error:
        raise IGOError(too_large) from error
    except Exception as error:  # Pillow's decoders raise anything from OSError to SyntaxError.
        cause = (
            "unknown format" if isinstance(error, UnidentifiedImageError) else " ".join(str(error).split())
        )
        raise IGOError(f"The image {name} cannot be decoded ({cause}); repair or remove it.") from error


def _as_8_bit(image: Image.Image, name: str) -> Image.Image:
    if image.mode in ("L", "RGB"):
        return image
    # Pillow's own conversion clips wide pixels at 255, which turns most of a 16-bit image white.
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        pixels = np.asarray(image)
        if not np.array_equal(pixels, np.clip(pixels.round(), 0, 255)):
            raise IGOError(
                f"The image {name} has 32-bit pixels of no known range; store it with 8 or 16 bits."
            )
    if image.mode == "P":
        image = image.convert("RGBA")  # The direct way warns where the palette has transparency.
    return image.convert("L" if image.mode in ("1", "LA", "I", "F") else "RGB")
