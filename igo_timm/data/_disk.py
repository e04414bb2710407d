"""The path for large data: loader workers read and resize each batch when it is due."""

import contextlib
import random
from collections.abc import Generator, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from igo_timm._errors import IGOError
from igo_timm.data._info import DataInfo
from igo_timm.data._pixels import empty_pixels, make_transform
from igo_timm.data._samples import Samples
from igo_timm.data._split import Split
from igo_timm.data._workers import load_in_workers


class DiskSplit(Split):
    """A split that holds only its labels and row numbers in memory."""

    def __init__(
        self, samples: Samples, info: DataInfo, seed: int, device: torch.device, workers: int
    ) -> None:
        super().__init__(samples.labels.targets(info.class_names), info, seed, device)
        self._samples, self._workers = samples, workers

    def _pixels(
        self, index_batches: Sequence[np.ndarray], on_device: Sequence[Tensor], epoch: int | None
    ) -> Generator[Tensor, None, None]:
        draws = self._draws(epoch) if epoch is not None and self._info.augment == "imagenet" else None
        reader = _BatchReader(self._samples, self._info, draws)
        loaded = load_in_workers(reader, index_batches, self._workers, pin_memory=self._device.type == "cuda")
        with contextlib.closing(loaded):
            for pixels in loaded:
                yield self._upload(pixels)


class _BatchReader(Dataset[Tensor | IGOError]):
    """Reads a batch. With `draws`, one per sample, it applies timm's training transform."""

    def __init__(self, samples: Samples, info: DataInfo, draws: np.ndarray | None) -> None:
        self._samples, self._info, self._draws = samples, info, draws

    def __getitem__(self, indices: np.ndarray) -> Tensor | IGOError:
        transform = make_transform(self._info, training=self._draws is not None)
        pixels = empty_pixels(len(indices), self._info)
        try:
            with _global_generators_kept():
                for position, image in enumerate(self._samples[indices].decoded()):
                    if self._draws is not None:
                        _seed_global_generators(int(self._draws[indices[position]]))
                    pixels[position] = transform(image)
        except IGOError as error:
            return error
        return torch.from_numpy(pixels)


def _seed_global_generators(draw: int) -> None:
    # All three are Mersenne Twisters, so each gets other bits, or the crop and the flip would go together.
    random.seed(draw)
    np.random.seed(draw >> 32)
    torch.default_generator.manual_seed(draw % 2**32)


@contextlib.contextmanager
def _global_generators_kept() -> Iterator[None]:
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
