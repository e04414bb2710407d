"""`IGOLoader`'s source for a DataLoader over a stream, that is, an `IterableDataset` with a length."""

import functools
import itertools
import math
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from igo_timm._errors import IGOError
from igo_timm._seeding import own_randomness
from igo_timm.integrations.loop._replicas import Replicas
from igo_timm.integrations.loop._source import (
    ORDER,
    READING,
    LoaderSource,
    UpdateShare,
    check_plain_loader,
    reading_options,
)
from igo_timm.plan._config import IGOConfig
from igo_timm.plan._timeline import Limits, Update

_CPU = torch.device("cpu")


def is_stream(data: Any) -> bool:
    """Return whether `data` is a DataLoader over an `IterableDataset`."""
    return isinstance(data, DataLoader) and isinstance(data.dataset, IterableDataset)


class StreamSource(LoaderSource):
    """Reads a DataLoader over a stream, and makes each update of its next few batches, which stay whole.

    Each process reads its own part of the stream, as in the plain loop. An update's batches are read before
    its first pass, since any of them may be short, and each one's weight depends on the others' sizes.
    """

    batch_size: int

    def __init__(self, loader: Any, replicas: Replicas) -> None:
        self._replicas, self.dataset = replicas, loader.dataset
        self._is_prepared = hasattr(loader, "base_dataloader")  # By Accelerate.
        plain = loader.base_dataloader if self._is_prepared else loader
        check_plain_loader(plain, plain.batch_sampler)
        try:
            length = len(loader.dataset)
        except TypeError:
            raise IGOError(
                f"IGOLoader plans the run ahead, so the stream {type(loader.dataset).__name__} needs a "
                f"__len__: the samples that it gives one process in an epoch"
            ) from None
        self.drop_last, self._generator = plain.drop_last, plain.generator
        # Each worker ends with a short batch of its own, or drops it.
        self._slack = max(1, plain.num_workers)

        if self._is_prepared:  # It shares the stream out, and moves the batches to the device.
            self._loader = loader
            is_split = getattr(loader, "split_batches", False)
            self.batch_size = plain.batch_size * (1 if is_split else replicas.count)
            self.sampled = length if replicas.count == 1 else len(loader) * self.batch_size
        else:
            options = reading_options(plain)
            options["collate_fn"] = functools.partial(_counted, plain.collate_fn)
            self._loader = DataLoader(self.dataset, plain.batch_size, drop_last=self.drop_last, **options)
            self.batch_size, self.sampled = plain.batch_size * replicas.count, length * replicas.count

    def configure(self, config: IGOConfig, first_batch: int, micro_batch_size: int | None) -> None:
        whole = self.batch_size
        if micro_batch_size not in (None, whole // self._replicas.count):
            raise IGOError("a stream's micro-batches are its DataLoader's; leave micro_batch_size out")
        for name, size in (("batch_size", first_batch), ("batch_multiple", config.batch_multiple or whole)):
            if size % whole:
                raise IGOError(
                    f"a stream is read in whole batches of its DataLoader, so {name} must be a multiple of "
                    f"{whole}, not {size}"
                )

    def finest_limits(self) -> Limits:
        return self.whole_pass_limits()  # The stream's batches are never cut.

    def whole_pass_limits(self) -> Limits:
        whole = self.batch_size
        return Limits(whole, impossible=lambda size: size % whole > 0 and size < self.epoch_samples)

    def read(self, updates: Sequence[Update], seed: int, epoch: int) -> Iterator[UpdateShare]:
        def batches_before(sample: int) -> int:
            return math.ceil((sample - epoch * self.epoch_samples) / self.batch_size)

        done, expected = batches_before(updates[0].start), batches_before(updates[-1].end)
        stream = self._batches(seed, epoch)
        first = list(itertools.islice(stream, 1))
        self._check_order(first, epoch, continues=done > 0)
        stream = itertools.islice(itertools.chain(first, stream), done, None)
        del first

        for update in updates:
            is_last = update is updates[-1]
            end = expected + self._slack + 1 if is_last else batches_before(update.end)
            counted = list(itertools.islice(stream, end - done))
            done += len(counted)
            if (is_last or done < end) and abs(done - expected) > self._slack:
                raise IGOError(
                    f"the stream's length promises each process {expected} batches, but in epoch {epoch} it "
                    f"gave {done if done < expected else 'more'}. Its __len__ must count the samples of one "
                    f"process, and its workers must not repeat each other's"
                )
            if not counted:
                return
            samples = sum(count for count, _ in counted)
            yield UpdateShare((batch for _, batch in counted), [count / samples for count, _ in counted])

    def _batches(self, seed: int, epoch: int) -> Iterator[tuple[int, Any]]:
        """Yield an epoch's batches as pairs of (number of samples, batch), with randomness from the seed.

        The processes draw alike, since a stream may shuffle before it takes its own part.
        """
        with own_randomness(_CPU, (seed, ORDER, epoch)):  # The workers' seeds are drawn here.
            for part in (self.dataset, self._loader):
                if hasattr(part, "set_epoch"):
                    part.set_epoch(epoch)
            batches = iter(self._loader)
        for index in itertools.count():
            with own_randomness(_CPU, (seed, READING, epoch, index)):
                batch = next(batches, None)
            if batch is None:
                return
            if self._is_prepared:
                from accelerate.utils import find_batch_size

                batch = find_batch_size(batch), batch
            yield batch

    def _check_order(self, first_batch: Any, epoch: int, *, continues: bool) -> None:
        """Warn if an epoch that is being continued does not start with the batch that it began with."""
        checksums = self._replicas.gather(_checksum(first_batch))
        if continues and sum(checksums) != self.order_checksum:
            warnings.warn(
                f"Epoch {epoch} goes on from a stream whose first batch is not the one that it began with. "
                f"If its order has changed, this epoch repeats some samples and leaves others out.",
                stacklevel=4,
            )
        self.order_checksum = sum(checksums)


def _counted(collate: Callable[[list[Any]], Any], samples: list[Any]) -> tuple[int, Any]:
    """Collate the samples and count them, since a collated batch need not show its size."""
    return len(samples), collate(samples)


def _checksum(batch: Any) -> int:
    """Compute a checksum of the tensors, numbers and text in a batch."""
    if isinstance(batch, Mapping):
        return _checksum(list(batch.values()))
    if isinstance(batch, list | tuple):
        return zlib.crc32(repr([_checksum(part) for part in batch]).encode())
    if isinstance(batch, Tensor) and batch.layout == torch.strided and not batch.is_nested:
        return zlib.crc32(batch.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return zlib.crc32(repr(batch).encode()) if isinstance(batch, str | int | float) else 0
