"""Crop, flip and rotation of a whole batch, as one look-up of each pixel's source."""

from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from torch import Tensor

PADDING = 4
MAX_DEGREES = 15
STEPS_PER_DEGREE = 4
MAX_ROTATED_SIDE = 512  # The table of rotations then takes half a gigabyte.

_SHIFTS = 2 * PADDING + 1


class BatchAugmenter:
    """torchvision's `RandomCrop(padding=4)`, `RandomHorizontalFlip` and `RandomRotation(15)`, in turn."""

    def __init__(self, height: int, width: int, rotate: bool, upload: Callable[[Tensor], Tensor]) -> None:
        steps = MAX_DEGREES * STEPS_PER_DEGREE if rotate else 0
        self.angles = np.arange(-steps, steps + 1) / STEPS_PER_DEGREE
        self._stride = width + 2 * PADDING
        # Below each padded image lie black rows, where a rotation's corners look whatever the crop's shift.
        self._canvas_height = height + 3 * PADDING + 1
        black = (height + PADDING) * self._stride
        positions = (np.arange(height)[:, None] * self._stride + np.arange(width)).astype(np.int32)
        # Turning a picture of positions with Pillow gives exactly the pixels that it would pick.
        warps = [
            np.asarray(Image.fromarray(np.ascontiguousarray(view)).rotate(angle, fillcolor=black)).ravel()
            for view in (positions, positions[:, ::-1])
            for angle in self.angles.tolist()
        ]
        self._warps = upload(torch.from_numpy(np.stack(warps, dtype=np.int64)))
        self._canvas = self._sources = torch.empty(0)

    def choices(self, draws: np.ndarray) -> tuple[np.ndarray, ...]:
        """Turn one random word per sample into the crop's top and left, the flip and the angle's index."""
        shape = (_SHIFTS, _SHIFTS, 2, len(self.angles))
        return np.unravel_index((draws % np.prod(shape, dtype=np.uint64)).astype(np.int64), shape)

    def parameters(self, draws: np.ndarray) -> np.ndarray:
        """Return the two rows that `apply_` takes: each sample's warp and shift."""
        top, left, flip, angle = self.choices(draws)
        return np.stack([flip * len(self.angles) + angle, top * self._stride + left])

    def apply_(self, pixels: Tensor, parameters: Tensor) -> None:
        """Augment packed pixels of shape batch × height × width, in place."""
        count, height, width = pixels.shape
        if count > len(self._canvas):  # Kept between batches, and only the middle is ever written.
            with torch.inference_mode(False):  # Otherwise they could not be written outside that mode.
                self._canvas = pixels.new_zeros(count, self._canvas_height, self._stride)
                self._sources = self._warps.new_empty(count, height * width)
        canvas, sources = self._canvas[:count], self._sources[:count]
        canvas[:, PADDING : PADDING + height, PADDING : PADDING + width] = pixels
        torch.index_select(self._warps, 0, parameters[0], out=sources).add_(parameters[1, :, None])
        torch.gather(canvas.flatten(1), 1, sources, out=pixels.view(count, -1))
