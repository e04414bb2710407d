"""What both paths share: from uint8 pixels to the model's batches, on the device."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from igo_timm.data._augment import BatchAugmenter
from igo_timm.data._info import DataInfo
from igo_timm.data._order import Purpose, sample_draws


class Split(ABC):
    """Labelled images that can be read in any order."""

    def __init__(self, targets: np.ndarray, info: DataInfo, seed: int, device: torch.device) -> None:
        self._targets, self._info, self._seed, self._device = targets, info, seed, device
        self._augmenter: BatchAugmenter | None = None
        # Repeated along a row of pixels, since a last dimension of 3 would not be vectorised.
        mean, std = (np.tile(values, info.input_size[1]) for values in (info.mean, info.std))
        self._scale_and_shift = torch.from_numpy(np.stack([1 / (255 * std), -mean / std])).float().to(device)

    def __len__(self) -> int:
        return len(self._targets)

    def batches(
        self,
        index_batches: Sequence[np.ndarray],
        *,
        epoch: int | None,
        dtype: torch.dtype = torch.float32,
        channels_last: bool = False,
    ) -> Generator[tuple[Tensor, Tensor], None, None]:
        """Yield normalised NCHW images and int64 labels for each array of indices.

        With `epoch=None` the images are preprocessed for evaluation. Otherwise a sample's augmentation
        depends on the seed, the epoch and its index alone.
        """
        if not len(index_batches):
            return
        indices = np.concatenate(index_batches)
        sizes = [len(batch) for batch in index_batches]
        rows = [indices, self._targets[indices]]
        augmenter = None if epoch is None else self._batch_augmenter()
        if epoch is not None and augmenter is not None:
            rows.extend(augmenter.parameters(self._draws(epoch)[indices]))
        table = self._upload(torch.from_numpy(np.stack(rows).astype(np.int64, copy=False)))
        with closing(self._pixels(index_batches, table[0].split(sizes), epoch)) as pixel_batches:
            for pixels, columns in zip(pixel_batches, table.split(sizes, dim=1), strict=True):
                if augmenter is not None:
                    pixels = augmenter(pixels, columns[2:])
                yield self._normalise(pixels, dtype, channels_last), columns[1].clone()

    @abstractmethod
    def _pixels(
        self, index_batches: Sequence[np.ndarray], on_device: Sequence[Tensor], epoch: int | None
    ) -> Generator[Tensor, None, None]:
        """Yield each batch on the device, as uint8 of shape batch × height × width × channels."""

    def _draws(self, epoch: int) -> np.ndarray:
        return sample_draws(len(self), self._seed, epoch, Purpose.AUGMENTATION)

    def _batch_augmenter(self) -> BatchAugmenter | None:
        if self._augmenter is None and self._info.augment in ("paper", "crop_flip"):
            height, width = self._info.input_size
            self._augmenter = BatchAugmenter(height, width, self._info.augment == "paper", self._device)
        return self._augmenter

    def _upload(self, tensor: Tensor) -> Tensor:
        if self._device.type == "cuda":
            return tensor.pin_memory().to(self._device, non_blocking=True)
        return tensor.to(self._device)

    def _normalise(self, pixels: Tensor, dtype: torch.dtype, channels_last: bool) -> Tensor:
        scale, shift = self._scale_and_shift
        images = pixels.flatten(2).float().mul_(scale).add_(shift).view(pixels.shape).permute(0, 3, 1, 2)
        layout = torch.channels_last if channels_last else torch.contiguous_format
        return images.to(dtype, memory_format=layout).contiguous(memory_format=layout)
