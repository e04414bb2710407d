"""What both paths share: from packed pixels to the model's batches, on the device."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from igo_timm.data._augment import BatchAugmenter
from igo_timm.data._info import DataInfo
from igo_timm.data._normalise import Normaliser
from igo_timm.data._order import Purpose, sample_draws


class Split(ABC):
    """Labelled images that can be read in any order."""

    def __init__(self, targets: np.ndarray, info: DataInfo, seed: int, device: torch.device) -> None:
        self._targets, self._info, self._seed, self._device = targets, info, seed, device
        self._augmenter: BatchAugmenter | None = None
        mean, std = np.array(info.mean), np.array(info.std)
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
        normalise = Normaliser(self._scale_and_shift, self._info, max(sizes), dtype, channels_last)
        with closing(self._pixels(index_batches, table[0].split(sizes), epoch)) as pixel_batches:
            for pixels, columns in zip(pixel_batches, table.split(sizes, dim=1), strict=True):
                if augmenter is not None:
                    augmenter.apply_(pixels, columns[2:])
                yield normalise(pixels), columns[1].clone()

    @abstractmethod
    def _pixels(
        self, index_batches: Sequence[np.ndarray], on_device: Sequence[Tensor], epoch: int | None
    ) -> Generator[Tensor, None, None]:
        """Yield each batch's packed pixels on the device, in a tensor that may be overwritten."""

    def _draws(self, epoch: int) -> np.ndarray:
        return sample_draws(len(self), self._seed, epoch, Purpose.AUGMENTATION)

    def _batch_augmenter(self) -> BatchAugmenter | None:
        if self._augmenter is None and self._info.augment in ("paper", "crop_flip"):
            height, width = self._info.input_size
            self._augmenter = BatchAugmenter(height, width, self._info.augment == "paper", self._upload)
        return self._augmenter

    def _upload(self, tensor: Tensor) -> Tensor:
        """Copy to the device without waiting for it."""
        if self._device.type == "cuda":
            return tensor.pin_memory().to(self._device, non_blocking=True)
        return tensor.to(self._device)
