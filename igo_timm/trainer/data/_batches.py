"""Turns sample indices into the model's batches on the device: fetched, augmented and normalised."""

import warnings
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from functools import cached_property, partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from igo_timm._order import Purpose, sample_draws
from igo_timm.trainer.data._images import read_pixels
from igo_timm.trainer.data._regularisers import erase_
from igo_timm.trainer.data._samples import Samples
from igo_timm.trainer.data._settings import DataInfo, DataSettings
from igo_timm.trainer.data._workers import load_in_workers

PADDING = 4
MAX_DEGREES = 15
STEPS_PER_DEGREE = 4
MAX_ROTATED_SIDE = 512  # The table of rotations then takes half a gigabyte.

_SHIFTS = 2 * PADDING + 1


class Split:
    """The labelled images of one split, served as batches in any order.

    They come from `arrays`, which it keeps on the device, or else are decoded when they are due.
    """

    def __init__(
        self,
        samples: Samples,
        arrays: Mapping[str, np.ndarray] | None,
        info: DataInfo,
        seed: int,
        device: torch.device,
        settings: DataSettings,
    ) -> None:
        self._samples, self._info, self._seed, self._device = samples, info, seed, device
        self._settings = settings
        self.num_classes = len(info.class_names)
        self._targets = samples.labels.targets(info.class_names)
        self._pixels = None if arrays is None else torch.from_numpy(arrays["pixels"]).to(device)
        self._has_warned = False
        if arrays is not None:
            self._warn_of_flat_images(np.flatnonzero(arrays["flat"]), f"the {len(self)} images")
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
        augmenter = None if epoch is None else self._augmenter
        if epoch is not None and augmenter is not None:
            rows.extend(augmenter.parameters(self._draws(epoch)[indices]))
        table = self._upload(torch.from_numpy(np.stack(rows).astype(np.int64, copy=False)))
        normalise = self._normaliser(max(sizes), dtype, channels_last)
        if self._pixels is None:
            pixel_batches = self._from_disk(index_batches, epoch)
        else:
            pixel_batches = _from_memory(self._pixels, table[0].split(sizes))
        erasing = self._draws(epoch, Purpose.ERASING) if epoch is not None and self._settings.reprob else None
        with closing(pixel_batches):
            for pixels, columns, own in zip(pixel_batches, table.split(sizes, 1), index_batches, strict=True):
                if augmenter is not None:
                    augmenter.apply_(pixels, columns[2:])
                images = normalise(pixels)
                if erasing is not None:
                    erase_(images, erasing[own], self._settings, self._upload)
                yield images, columns[1].clone()

    def _normaliser(self, most: int, dtype: torch.dtype, channels_last: bool) -> Callable[[Tensor], Tensor]:
        """Return a function that turns up to `most` packed images into a new, normalised NCHW tensor."""
        layout = torch.channels_last if channels_last else torch.contiguous_format
        # One value per pixel in the batch's own layout, since a last dimension of 3 is not vectorised.
        per_pixel = self._scale_and_shift[..., None, None].expand(-1, -1, *self._info.input_size)
        scale, shift = per_pixel.contiguous(memory_format=layout)
        # Kept between batches: on a CPU, touching fresh memory costs more than the arithmetic.
        kept = torch.empty((most, *scale.shape), dtype=scale.dtype, device=scale.device, memory_format=layout)

        def normalise(pixels: Tensor) -> Tensor:
            levels, unpacked = kept[: len(pixels)], pixels.view(torch.uint8).view(*pixels.shape, -1)
            for channel in range(levels.shape[1]):  # Long strided copies beat one that steps by three.
                levels[:, channel] = unpacked[..., channel]
            return torch.addcmul(shift, levels, scale, out=levels).to(dtype, memory_format=layout, copy=True)

        return normalise

    def _from_disk(
        self, index_batches: Sequence[np.ndarray], epoch: int | None
    ) -> Generator[Tensor, None, None]:
        """Yield each batch's packed pixels on the device, decoded by the loader's workers."""
        draws, settings = None, self._settings
        if epoch is not None and self._info.augment == "imagenet":
            draws = self._draws(epoch)
        elif epoch is not None and settings.aa:  # The batch's crop and flip use those draws.
            draws = self._draws(epoch, Purpose.AUTO_AUGMENT)
        reader = partial(_read_batch, self._samples, self._info, draws, settings)
        loaded = load_in_workers(reader, index_batches, settings.workers, self._device.type == "cuda")
        with closing(loaded):
            for (pixels, flat), indices in zip(loaded, index_batches, strict=True):
                self._warn_of_flat_images(indices[flat], f"a batch of {len(indices)} images")
                yield self._upload(pixels)

    def _warn_of_flat_images(self, indices: np.ndarray, among: str) -> None:
        if len(indices) and not self._has_warned:
            self._has_warned = True
            _, name = next(self._samples[indices[:1]].encoded())
            warnings.warn(
                f"{len(indices)} of {among} of the split {self._samples.split!r} decode to one flat colour, "
                f"such as the image {name}. The model sees nothing in them; check how they were saved.",
                stacklevel=2,
            )

    def _draws(self, epoch: int, purpose: Purpose = Purpose.AUGMENTATION) -> np.ndarray:
        """Return one random 64-bit number for each sample of the split, for this epoch and purpose."""
        return sample_draws(len(self), self._seed, epoch, purpose)

    @cached_property
    def _augmenter(self) -> "BatchAugmenter | None":
        """The crop, flip and rotation that run on the device, or None if the run has none there."""
        (height, width), name = self._info.input_size, self._info.augment
        on_device = name in ("paper", "crop_flip")
        return BatchAugmenter(height, width, name == "paper", self._upload) if on_device else None

    def _upload(self, tensor: Tensor) -> Tensor:
        """Copy to the device without waiting for it."""
        if self._device.type == "cuda":
            return tensor.pin_memory().to(self._device, non_blocking=True)
        return tensor.to(self._device)


def _from_memory(pixels: Tensor, index_batches: Sequence[Tensor]) -> Generator[Tensor, None, None]:
    """Yield each batch's packed pixels, in one buffer that the next batch overwrites."""
    buffer = pixels.new_empty((max(map(len, index_batches)), *pixels.shape[1:]))
    for indices in index_batches:
        yield torch.index_select(pixels, 0, indices, out=buffer[: len(indices)])


def _read_batch(
    samples: Samples, info: DataInfo, draws: np.ndarray | None, settings: DataSettings, indices: np.ndarray
) -> tuple[Tensor, list[bool]]:
    pixels, flat = read_pixels(samples[indices], info, None if draws is None else draws[indices], settings)
    return torch.from_numpy(pixels), flat.tolist()


class BatchAugmenter:
    """Crops, flips and rotates a whole batch on the device, by one look-up for each pixel.

    It gives the pixels of torchvision's `RandomCrop(padding=4)`, `RandomHorizontalFlip` and
    `RandomRotation(15)`, in that order.
    """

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
        """Turn one random number per sample into the crop's top and left, the flip and the angle's index."""
        shape = (_SHIFTS, _SHIFTS, 2, len(self.angles))
        return np.unravel_index((draws % np.prod(shape, dtype=np.uint64)).astype(np.int64), shape)

    def parameters(self, draws: np.ndarray) -> np.ndarray:
        """Turn one random number per sample into the two rows that `apply_` takes.

        The first row picks each sample's flip and rotation from a table, and the second is its crop's offset.
        """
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
