"""Drawing random batches from a user's loader for a measurement of the gradient noise."""

import copy
import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from igo_timm._errors import IGOError
from igo_timm._seeding import own_randomness
from igo_timm.measure._probe import Draw, gather, is_repeated
from igo_timm.plan._cutting import micro_batches


class Draws:
    """Iterates over random batches of a user's loader on one process, and yields some of them twice.

    Once it has been read, `population` is the number of samples that this process's loader draws from.
    """

    def __init__(self, loader: Iterable[Any], max_batches: int | None, distributed: bool) -> None:
        self.population = math.inf
        self._loader, self._max_batches, self._distributed = loader, max_batches, distributed

    def __iter__(self) -> Iterator[Draw]:
        loader = getattr(self._loader, "base_dataloader", self._loader)  # Inside Accelerate's wrapper.
        if (
            type(loader) is DataLoader
            and not isinstance(loader.dataset, IterableDataset)
            and loader.batch_sampler is not None
        ):
            return self._by_index(loader)
        return self._as_they_come()

    def _by_index(self, loader: DataLoader[Any]) -> Iterator[Draw]:
        """Shuffle the loader's samples, which may be sorted by class, and load them as it would."""
        indices, size, with_replacement = _epoch_indices(loader)
        if not with_replacement:
            self.population = len(indices)
        if self._distributed:
            # Draws with replacement may well be from the same samples, so they have nothing to compare.
            lowest = [] if with_replacement else sorted(indices)[:16]
            with own_randomness(torch.device("cpu"), [0]):
                first = [loader.collate_fn([loader.dataset[index] for index in lowest])] if lowest else []
            _check_shares_differ(first)
        order = [indices[place] for place in np.random.permutation(len(indices))]
        cuts = micro_batches(range(len(order)), size)[: self._max_batches]
        tasks = []  # Each batch's indices, and whether it repeats the batch before it.
        for number, cut in enumerate(cuts):
            tasks.append((order[cut.start : cut.stop], False))
            if is_repeated(number):
                tasks.append((order[cut.start : cut.stop], True))
        batches = DataLoader(
            loader.dataset,
            batch_sampler=[samples for samples, _ in tasks],
            collate_fn=loader.collate_fn,
            num_workers=loader.num_workers,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
            pin_memory=loader.pin_memory,
        )
        for batch, (samples, again) in zip(batches, tasks, strict=True):
            yield Draw(batch, len(samples), again)

    def _as_they_come(self) -> Iterator[Draw]:
        """Yield the batches of any iterable in its own order.

        Samples cannot be asked for again here, so a repeat renews only the model's own randomness.
        """
        batches = itertools.islice(self._loader, self._max_batches)
        first = list(itertools.islice(batches, 1))
        if self._distributed:
            _check_shares_differ(first)
        count = samples = 0
        for batch in itertools.chain(first, batches):
            size = _count_samples(batch)
            yield Draw(batch, size)
            if is_repeated(count):
                yield Draw(batch, size, again=True)
            count, samples = count + 1, samples + size
        if count != self._max_batches:
            self.population = samples
        elif isinstance(self._loader, Sized):
            try:
                self.population = samples * len(self._loader) / count
            except TypeError:  # A DataLoader over a stream of unknown length.
                self.population = math.inf


def tensors_in(batch: Any) -> Iterator[Tensor]:
    """Yield every tensor in a batch of nested dictionaries, lists and tuples."""
    if isinstance(batch, Tensor):
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from tensors_in(item)


def _count_samples(batch: Any) -> int:
    """Return a batch's size: the length of its first tensor that has one."""
    for tensor in tensors_in(batch):
        if tensor.ndim and len(tensor):
            return len(tensor)
    raise IGOError(
        f"a batch must hold a tensor with one row per sample; this {type(batch).__name__} has none"
    )


def _epoch_indices(loader: DataLoader[Any]) -> tuple[list[Any], int, bool]:
    """Return an epoch's indices, the batch size, and whether the indices are drawn with replacement."""
    # A copy, since a sampler may own a generator or count its epochs. The data itself is not copied.
    batcher: Any = copy.deepcopy(loader.batch_sampler, {id(loader.dataset): loader.dataset})
    sampler = getattr(getattr(batcher, "batch_sampler", batcher), "sampler", None)
    with_replacement = bool(getattr(sampler, "replacement", False))
    if type(batcher) is BatchSampler:  # `drop_last` drops other samples in each epoch, so all count.
        return list(batcher.sampler), batcher.batch_size, with_replacement
    batches = list(batcher)
    return list(itertools.chain(*batches)), len(batches[0]) if batches else 1, with_replacement


def _check_shares_differ(first: list[Any]) -> None:
    """Refuse to measure if two processes have the same first batch. Every process must call this.

    Each sample would count twice, and the sampling noise would be taken out only in part.
    """
    digest = hashlib.sha256()
    tensors = list(tensors_in(first))
    for tensor in tensors:
        digest.update(tensor.detach().to_dense().cpu().flatten().view(torch.uint8).numpy().tobytes())
    digests = gather(digest.digest() if tensors else dist.get_rank(), distributed=True)
    if len(set(digests)) < len(digests):
        raise IGOError(
            "two processes were given the same data; give each its own share, as DistributedSampler and "
            "accelerator.prepare do, or pass distributed=False"
        )
