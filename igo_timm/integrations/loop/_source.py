"""The sources of `IGOLoader`'s micro-batches: their interface, and a data set that takes indices."""

import copy
import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from igo_timm._errors import IGOError
from igo_timm._order import epoch_order
from igo_timm._seeding import own_randomness
from igo_timm.integrations._reader import Job, Reader, is_plain
from igo_timm.integrations.loop._replicas import Replicas
from igo_timm.plan._config import IGOConfig
from igo_timm.plan._cutting import micro_batches, process_share
from igo_timm.plan._timeline import Limits, Update

ORDER, READING, MODEL = range(3)  # Names of independent random streams. Stored states depend on the values.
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


class UpdateShare(NamedTuple):
    """One process's part of an update: its micro-batches, and the weight of each one's loss.

    `batches` may go on into later updates, so take only one from it for each weight. Taking one may seed the
    global generators.
    """

    batches: Iterator[Any]
    weights: list[float]


class LoaderSource(ABC):
    """Reads the micro-batches of each update from a user's data.

    Attributes:
        dataset: The user's data set.
        batch_size: The DataLoader's batch size over all processes; None for a bare data set.
        drop_last: Whether the DataLoader asks for full batches only.
        sampled: The samples of one epoch, over all processes.
        order_checksum: Identifies the order of the epoch under way, so that a resumed run can compare it.
    """

    dataset: Any
    sampled: int
    batch_size: int | None = None
    drop_last = False
    order_checksum: int | None = None
    _generator: torch.Generator | None = None

    @property
    def epoch_samples(self) -> int:
        """The samples of one epoch that `drop_last` leaves."""
        dropped = self.sampled % self.batch_size if self.drop_last and self.batch_size else 0
        return self.sampled - dropped

    def default_seed(self) -> int:
        """Return the seed that would have decided the DataLoader's order."""
        return (self._generator or torch.default_generator).initial_seed()

    @abstractmethod
    def configure(self, config: IGOConfig, first_batch: int, micro_batch_size: int | None) -> None:
        """Settle the micro-batch size from the run's settings, and refuse what this source cannot read."""

    @abstractmethod
    def finest_limits(self) -> Limits:
        """Return the batch sizes that this source can make, in the finest steps that the data allows."""

    @abstractmethod
    def whole_pass_limits(self) -> Limits:
        """Return the batch sizes that this source can make, in steps of one micro-batch on each process."""

    @abstractmethod
    def read(self, updates: Sequence[Update], seed: int, epoch: int) -> Iterator[UpdateShare]:
        """Yield this process's share of each of `updates`, which are the rest of one epoch."""


class IndexedSource(LoaderSource):
    """Reads a data set that takes indices, in micro-batches of any size.

    Of a DataLoader it keeps the order, the collating, the workers and the device, but not the batches.
    """

    def __init__(self, data: Any, replicas: Replicas) -> None:
        self._replicas = replicas
        self._sampler: Any = None
        self._device: torch.device | None = None
        is_loader = isinstance(data, DataLoader)
        self.dataset = data.dataset if is_loader else data
        _check_random_access(self.dataset)
        if is_loader:
            self._take_over(data)
        generator = getattr(self._sampler, "generator", None)
        self._generator = generator if isinstance(generator, torch.Generator) else None
        self.sampled = len(self.dataset if self._sampler is None else self._sampler)
        self._reader = Reader(self.dataset, **(reading_options(data) if is_loader else {}))

    def configure(self, config: IGOConfig, first_batch: int, micro_batch_size: int | None) -> None:
        processes = self._replicas.count
        usual_batch = self.batch_size or min(first_batch, self.epoch_samples)
        self._micro_batch_size = micro_batch_size or math.ceil(usual_batch / processes)
        self._multiple = config.batch_multiple or 1
        one_pass = micro_batch_size * processes if micro_batch_size else self.batch_size
        self._pass_samples = min(one_pass or first_batch, first_batch)

    def finest_limits(self) -> Limits:
        return Limits(self.batch_size if self.drop_last and self.batch_size else 1)

    def whole_pass_limits(self) -> Limits:
        return Limits(self._pass_samples)

    def read(self, updates: Sequence[Update], seed: int, epoch: int) -> Iterator[UpdateShare]:
        order = self._order(seed, epoch)
        self._check_order(order, epoch, continues=updates[0].start % self.epoch_samples > 0)
        shares = [self._share(update) for update in updates]
        jobs = [
            (order[places.start : places.stop], (seed, READING, epoch, places.start))
            for share in shares
            for places, _ in share
        ]
        batches = self._load(jobs)
        for share in shares:
            yield UpdateShare(batches, [weight for _, weight in share])

    def _order(self, seed: int, epoch: int) -> list[Any]:
        """List all of an epoch's indices in their order, with those that `drop_last` will leave out.

        A random sampler is seeded from the run's seed and the epoch.
        """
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

    def _check_order(self, order: list[Any], epoch: int, *, continues: bool) -> None:
        """Raise if the epoch's order differs between the processes, or from the one that it was begun with.

        Some samples would then be repeated, and others left out.
        """
        checksum = zlib.crc32(np.asarray(order).tobytes())
        without_dropped = zlib.crc32(np.asarray(order[: self.epoch_samples]).tobytes())
        self._replicas.check_agreement((checksum, self._micro_batch_size), "their order or micro-batch size")
        if continues and self.order_checksum not in (checksum, without_dropped):
            raise IGOError(
                f"cannot go on within epoch {epoch}: the sampler's order is not the one that it began "
                f"with. It must follow from set_epoch, its torch generator or the global generators"
            )
        self.order_checksum = checksum

    def _share(self, update: Update) -> list[tuple[range, float]]:
        """List this process's micro-batches, as places in the epoch's order, each with its loss weight.

        Every process makes as many passes as the first, since a pass may talk to the others.
        """
        processes = self._replicas.count
        # The update is cut in whole units, so that `batch_multiple=2` gives Mixup even micro-batches.
        unit = math.gcd(self._multiple, self._micro_batch_size, update.size)
        if update.batch_size < unit * processes:  # Some process would never get a unit.
            unit = math.gcd(unit, max(1, update.batch_size // processes))
        update_units, units_in_a_pass = update.size // unit, self._micro_batch_size // unit
        first = micro_batches(process_share(0, update_units, 0, processes), units_in_a_pass)
        own = micro_batches(process_share(0, update_units, self._replicas.rank, processes), units_in_a_pass)
        if own and len(own) < len(first) and (half := len(own[-1]) // 2):  # Halving it makes up the pass.
            own[-1:] = [own[-1][:-half], own[-1][-half:]]

        # DistributedDataParallel divides by the number of processes.
        weighted = [(units, processes * len(units) * unit / update.size) for units in own]
        weighted += [(stand_in, 0.0) for stand_in in first[len(own) :]]
        start = update.start % self.epoch_samples
        return [
            (range(start + units.start * unit, start + units.stop * unit), weight)
            for units, weight in weighted
        ]

    def _load(self, jobs: Sequence[Job]) -> Iterator[Any]:
        """Read and collate each job's samples. They go to the device if Accelerate prepared the loader."""
        batches = self._reader.read(jobs)
        if self._device is None:
            return batches
        from accelerate.utils import send_to_device

        return (
            send_to_device(batch, self._device, non_blocking=self._device.type == "cuda") for batch in batches
        )

    def _take_over(self, loader: Any) -> None:
        """Take the batch size, the sampler and the device from the user's DataLoader."""
        batches, is_split = loader.batch_sampler, False
        if hasattr(loader, "base_dataloader"):  # Accelerate prepared it.
            from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher

            dispatches = isinstance(loader, DataLoaderDispatcher)
            self._device = loader.state.device if dispatches else loader.device
            is_split = getattr(loader if dispatches else batches, "split_batches", False)
            if isinstance(batches, BatchSamplerShard):
                batches = batches.batch_sampler
            loader = loader.base_dataloader
        check_plain_loader(loader, batches)
        self.batch_size = batches.batch_size * (1 if is_split else self._replicas.count)
        self.drop_last = batches.drop_last
        self._sampler = _unsharded(batches.sampler)


def reading_options(loader: DataLoader[Any]) -> dict[str, Any]:
    """Return the arguments of a DataLoader that say how its batches are read, whatever their size."""
    return {name: getattr(loader, name) for name in _KEPT_OPTIONS}


def check_plain_loader(loader: DataLoader[Any], batch_sampler: Any) -> None:
    """Refuse a DataLoader that iterates or forms its batches in a way of its own."""
    # torchdata's iterates in its own way only to keep its place, which our state does too.
    if type(loader).__iter__.__qualname__ not in ("DataLoader.__iter__", "StatefulDataLoader.__iter__"):
        raise IGOError(
            f"{type(loader).__name__} iterates in its own way, which IGOLoader cannot keep; "
            f"pass a plain DataLoader"
        )
    if not is_plain(batch_sampler):
        raise IGOError(
            "the plan decides the batches, so IGOLoader cannot keep a batch_sampler or batch_size=None; "
            "give the DataLoader a batch_size, and a sampler if you need one"
        )


def _check_random_access(dataset: Any) -> None:
    """Refuse anything but a data set that has a length and takes indices."""
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not indexed or isinstance(dataset, IterableDataset | Mapping | str):
        raise IGOError(
            f"IGOLoader needs a data set with a length that takes indices, or a DataLoader over one or over "
            f"a stream with a length, not {type(dataset).__name__}"
        )


def _unsharded(sampler: Any) -> Any:
    """Return a sampler of the whole epoch in place of a `DistributedSampler`, and refuse other sharding.

    Each update is shared out among the processes later, so no sample is repeated as padding.
    """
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
