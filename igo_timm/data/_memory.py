"""The path for small data: decoded once, and kept on the device."""

from collections.abc import Generator, Sequence

import numpy as np
import torch
from torch import Tensor

from igo_timm.data._info import DataInfo
from igo_timm.data._split import Split


class MemorySplit(Split):
    """A split whose images are one tensor of packed pixels."""

    def __init__(
        self, pixels: np.ndarray, targets: np.ndarray, info: DataInfo, seed: int, device: torch.device
    ) -> None:
        super().__init__(targets, info, seed, device)
        self._images = torch.from_numpy(pixels).to(device)

    def _pixels(
        self, index_batches: Sequence[np.ndarray], on_device: Sequence[Tensor], epoch: int | None
    ) -> Generator[Tensor, None, None]:
        buffer = self._images.new_empty((max(map(len, on_device)), *self._images.shape[1:]))
        for indices in on_device:
            yield torch.index_select(self._images, 0, indices, out=buffer[: len(indices)])
