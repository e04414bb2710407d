"""Reading each update's samples, a micro-batch at a time, from a data set or a stream.

Accelerate's loaders cannot serve: their batch is fixed, and they fill a short one with repeated samples.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader
from transformers import TrainingArguments

from igo_timm._errors import IGOError
from igo_timm._seeding import reseed
from igo_timm.integrations._reader import Collator, Job, Reader, unchanged
from igo_timm.integrations.transformers._baseline import Baseline
from igo_timm.plan._cutting import process_share
from igo_timm.plan._timeline import Timeline, Update

ORDER, READING, COLLATING, CALLBACKS, DROPOUT = range(5)


class MicroBatch(NamedTuple):
    """`samples` is 0 for a stand-in, run without weight by a process that has nothing left to do.

    `whole` counts the samples of this pass over all processes.
    """

    inputs: Any
    samples: int
    whole: int


class MicroBatchSize(NamedTuple):
    """A process's micro-batch at the starting batch, and how many times that it may become."""

    first: int
    most_growth: int


class StreamEnded(Exception):
    """The stream ran out, and gave nothing when it was started again."""


@dataclass
class Batches:
    """Deals each update out in rounds, of one micro-batch for every process."""

    _baseline: Baseline
    _timeline: Timeline
    _args: TrainingArguments
    micro: MicroBatchSize
    _dataset: Any
    _collate: Collator

    def __post_init__(self) -> None:
        args, self._step = self._args, math.gcd(self.micro.first, *self._timeline.batches.sizes)
        self._workers: dict[str, Any] = {
            "num_workers": args.dataloader_num_workers,
            "prefetch_factor": args.dataloader_prefetch_factor,
            "multiprocessing_context": args.dataloader_multiprocessing_context,
        }

    def count_rounds(self, update: Update) -> int:
        return -(-update.size // self._round_size(update))

    def _round_size(self, update: Update) -> int:
        growth = min(self.micro.most_growth, -(-update.batch_size // self._baseline.batch_size))
        return self.micro.first * growth * self._args.world_size

    def _rounds(self, update: Update) -> Iterator[tuple[range, range, int]]:
        """The places in the run of each round's samples and of this process's, and how many of its count."""
        rank, processes = self._args.process_index, self._args.world_size
        usual, rounds = self.micro.first * processes, self.count_rounds(update)
        place = update.start % self._timeline.epoch_samples
        if update.batch_size % usual == 0 and place % usual == 0:
            # Trainer's own micro-batches: full ones, and what is left of the epoch.
            size = self._round_size(update)
            wholes = [
                range(first, min(first + size, update.end)) for first in range(update.start, update.end, size)
            ]
        else:
            wholes = [self._share(range(update.start, update.end), index, rounds) for index in range(rounds)]
        for whole in wholes:
            own = self._share(whole, rank, processes)
            yield whole, own or self._share(whole, 0, processes), len(own)

    def _share(self, places: range, index: int, parts: int) -> range:
        """An even part, in the steps that all the plan's batches allow: Mixup, for one, needs pairs."""
        step = math.gcd(self._step, len(places))
        share = process_share(0, len(places) // step, index, parts)
        return places[share.start * step : share.stop * step]

    def open_epoch(self, first: Update) -> Iterator[MicroBatch]:
        """This process's micro-batches, from the update `first` to the epoch's end."""
        raise NotImplementedError

    def close(self) -> None:
        """Let the workers end."""

    def epoch_after(self, update: Update) -> float:
        """Trainer's `state.epoch`, once `update` has been read."""
        return update.end / self._timeline.epoch_samples


@dataclass
class IndexedBatches(Batches):
    """A data set with random access, in the order of Trainer's sampler."""

    _sampler: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        self._reader = Reader(
            self._dataset,
            self._collate,
            reseeds=True,
            pin_memory=self._args.dataloader_pin_memory and self._args.device.type != "cpu",
            persistent_workers=self._args.dataloader_persistent_workers,
            **self._workers,
        )

    def open_epoch(self, first: Update) -> Iterator[MicroBatch]:
        length, seed = self._timeline.epoch_samples, self._baseline.data_seed
        epoch = first.start // length
        order = self._order(epoch)
        jobs: list[Job] = []
        counts = []
        for update in self._timeline.updates(first.start, (epoch + 1) * length):
            for whole, own, count in self._rounds(update):
                indices = [order[place % length % len(order)] for place in own]  # A padded epoch wraps.
                jobs.append((indices, (seed, COLLATING, own.start)))
                counts.append((count, len(whole)))
        return (
            MicroBatch(inputs, *count) for inputs, count in zip(self._reader.read(jobs), counts, strict=True)
        )

    def close(self) -> None:
        del self._reader

    def _order(self, epoch: int) -> list[Any]:
        reseed(self._baseline.data_seed, ORDER, epoch)
        if hasattr(self._sampler, "generator"):  # Accelerate's seed, so the order is Trainer's.
            self._sampler.generator = torch.Generator().manual_seed(self._baseline.data_seed + epoch)
        for source in (self._sampler, self._dataset):
            if hasattr(source, "set_epoch"):
                source.set_epoch(epoch)
        return list(self._sampler)


class StreamedBatches(Batches):
    """A stream, started again whenever it ends. Every process reads all of it and collates its own part."""

    _micro_batches: Iterator[MicroBatch] | None = None
    _passes = 0
    _read_in_pass = 0

    def open_epoch(self, first: Update) -> Iterator[MicroBatch]:
        # An update may reach into the next pass, which keeps the count of updates known from the start.
        if self._micro_batches is None:
            self._micro_batches = self._read_from(first)
        return self._micro_batches

    def close(self) -> None:
        self._micro_batches = None

    def epoch_after(self, update: Update) -> float:
        if self._baseline.num_samples:
            return super().epoch_after(update)
        return self._passes + self._read_in_pass / self._timeline.total_samples

    def _read_from(self, first: Update) -> Iterator[MicroBatch]:
        skipped = 0 if self._args.ignore_data_skip else first.start
        samples = itertools.islice(self._samples(), skipped, None)
        for update in self._timeline.updates(first.start):
            for whole, own, count in self._rounds(update):
                read = list(itertools.islice(samples, len(whole)))
                reseed(self._baseline.data_seed, COLLATING, own.start)
                yield MicroBatch(
                    self._collate([read[place - whole.start] for place in own]), count, len(whole)
                )

    def _samples(self) -> Iterator[Any]:
        end = object()
        while True:
            passes = self._passes
            one_pass = itertools.islice(self._one_pass(passes), self._baseline.num_samples)
            for sample, following in itertools.pairwise(itertools.chain(one_pass, [end])):
                self._read_in_pass += 1
                if following is end:
                    self._passes, self._read_in_pass = passes + 1, 0
                yield sample
            if self._passes == passes:
                raise StreamEnded if passes else IGOError("train_dataset gave no samples")

    def _one_pass(self, number: int) -> Iterable[Any]:
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(number)
        reseed(self._baseline.data_seed, ORDER, number)
        chunk_size = self._args.train_batch_size
        chunks = iter(DataLoader(self._dataset, chunk_size, collate_fn=unchanged, **self._workers))
        for index in itertools.count():
            # A stream that draws random numbers must draw the same ones in every process.
            reseed(self._baseline.data_seed, READING, number, index)
            chunk = next(chunks, None)
            if chunk is None:
                return
            yield from chunk
