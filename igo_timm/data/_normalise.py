"""From a batch of packed pixels to the model's input."""

import torch
from torch import Tensor

from igo_timm.data._info import DataInfo


class Normaliser:
    """Unpacks and normalises batches of up to `capacity` images."""

    def __init__(
        self, scale_and_shift: Tensor, info: DataInfo, capacity: int, dtype: torch.dtype, channels_last: bool
    ) -> None:
        self._dtype = dtype
        self._layout = torch.channels_last if channels_last else torch.contiguous_format
        # One value per pixel in the batch's own layout, since a last dimension of 3 is not vectorised.
        per_pixel = scale_and_shift[..., None, None].expand(-1, -1, *info.input_size)
        self._scale, self._shift = per_pixel.contiguous(memory_format=self._layout)
        # Kept between batches: on a CPU, touching fresh memory costs more than the arithmetic.
        self._levels = torch.empty(
            (capacity, info.in_chans, *info.input_size),
            dtype=scale_and_shift.dtype,
            device=scale_and_shift.device,
            memory_format=self._layout,
        )

    def __call__(self, pixels: Tensor) -> Tensor:
        """Return a new NCHW tensor."""
        levels = self._levels[: len(pixels)]
        unpacked = pixels.view(torch.uint8).view(*pixels.shape, -1)
        for channel in range(levels.shape[1]):  # Long strided copies beat one that steps by three.
            levels[:, channel] = unpacked[..., channel]
        torch.addcmul(self._shift, levels, self._scale, out=levels)
        return levels.to(self._dtype, memory_format=self._layout, copy=True)
