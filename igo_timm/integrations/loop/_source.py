"""Taking over a user's data set or DataLoader: its order, its batch, its workers and its device."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
)

from igo_timm._errors import IGOError
from igo_timm._seeding import own_randomness
from igo_timm.integrations._reader import Job, Reader, is_plain
from igo_timm.trainer.data._order import epoch_order

ORDER, READING, MODEL = range(3)  # Keeps the random streams apart. Stored states depend on these values.
_KEPT_OPTIONS = (
    "collate_fn",
    "worker_init_fn",
    "num_workers",
    "pin_memory",
    "timeout",
    "prefetch_factor",
    "persistent_workers",
    "multiprocessing_context",
)


class LoaderSource:
    """What a DataLoader says about reading, apart from its fixed batch and its split among processes.

    Attributes:
        batch_size: The loader's batch over all processes; None for a data set.
        drop_last: Whether the loader asks for full batches only.
        sampled: The samples of one epoch, over all processes.
        epoch_samples: Those that are not dropped.
    """

    def __init__(self, data: Any, processes: int) -> None:
        self.batch_size: int | None = None
        self.drop_last = False
        self._sampler: Any = None
        self._device: torch.device | None = None
        is_loader = isinstance(data, DataLoader)
        self.dataset = data.dataset if is_loader else data
        _check_random_access(self.dataset)
        if is_loader:
            self._take_over(data, processes)
        generator = getattr(self._sampler, "generator", None)
        self._generator = generator if isinstance(generator, torch.Generator) else None
        self.epoch_samples = self.sampled = len(self.dataset if self._sampler is None else self._sampler)
        if self.drop_last and self.batch_size:
            self.epoch_samples -= self.epoch_samples % self.batch_size
        if not self.epoch_samples:
            raise IGOError("the data has no samples, or with drop_last fewer than one batch")
        options = {name: getattr(data, name) for name in _KEPT_OPTIONS if is_loader}
        self._reader = Reader(self.dataset, **options)

    def default_seed(self) -> int:
        """The seed that would have decided the loader's order."""
        return (self._generator or torch.default_generator).initial_seed()

    def order(self, seed: int, epoch: int) -> list[Any]:
        """The epoch's indices, dropped or not. A random sampler draws from the seed and the epoch alone."""
        for part in (self.dataset, self._sampler):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        if self._sampler is None:
            return epoch_order(self.epoch_samples, seed, epoch).tolist()
        with ExitStack() as stack:
            drawn = stack.enter_context(own_randomness(torch.device("cpu"), (seed, ORDER, epoch)))
            if (generator := self._generator) is not None:
                stack.callback(generator.set_state, generator.get_state())
                generator.manual_seed(drawn)
            order = list(self._sampler)
        if len(order) != self.sampled:
            raise IGOError(
                f"the sampler gave {len(order)} samples in epoch {epoch}, but the plan was made for "
                f"{self.sampled} in every epoch"
            )
        return order

    def read(self, jobs: Sequence[Job]) -> Iterator[Any]:
        """Each job's collated batch, on the device if Accelerate prepared the loader."""
        batches = self._reader.read(jobs)
        if self._device is None:
            return batches
        from accelerate.utils import send_to_device

        return (
            send_to_device(batch, self._device, non_blocking=self._device.type == "cuda") for batch in batches
        )

    def _take_over(self, loader: Any, processes: int) -> None:
        batches, is_split = loader.batch_sampler, False
        if hasattr(loader, "base_dataloader"):  # Accelerate prepared it.
            from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher

            dispatches = isinstance(loader, DataLoaderDispatcher)
            self._device = loader.state.device if dispatches else loader.device
            is_split = getattr(loader if dispatches else batches, "split_batches", False)
            if isinstance(batches, BatchSamplerShard):
                batches = batches.batch_sampler
            loader = loader.base_dataloader
        # torchdata's iterates in its own way only to keep its place, which our state does too.
        if type(loader).__iter__.__qualname__ not in ("DataLoader.__iter__", "StatefulDataLoader.__iter__"):
            raise IGOError(
                f"{type(loader).__name__} iterates in its own way, which IGOLoader cannot keep; "
                f"pass a plain DataLoader"
            )
        if not is_plain(batches):
            raise IGOError(
                "the plan decides the batches, so IGOLoader cannot keep a batch_sampler or batch_size=None; "
                "give the DataLoader a batch_size, and a sampler if you need one"
            )
        self.batch_size = batches.batch_size * (1 if is_split else processes)
        self.drop_last = batches.drop_last
        self._sampler = _unsharded(batches.sampler)


def _check_random_access(dataset: Any) -> None:
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not indexed or isinstance(dataset, IterableDataset | Mapping | str):
        raise IGOError(
            f"IGOLoader needs a data set with a length that takes indices, or a DataLoader over one, "
            f"not {type(dataset).__name__}"
        )


def _unsharded(sampler: Any) -> Any:
    """The sampler of the whole epoch. Each update is shared out later, with no sample repeated as padding."""
    if type(sampler) is DistributedSampler:
        sampler = copy.copy(sampler)
        sampler.num_replicas, sampler.rank = 1, 0
        sampler.num_samples = sampler.total_size = len(sampler.dataset)
    if getattr(sampler, "num_replicas", 1) > 1 or not hasattr(sampler, "__len__"):
        raise IGOError(
            f"IGOLoader shares each update among the processes itself, so it needs a sampler of the whole "
            f"epoch, with a length, which this {type(sampler).__name__} is not"
        )
    return sampler
