"""The second source of micro-batches, for a run that the trainer's loader cannot feed.

That is a batch that is not whole micro-batches, a micro-batch that grows or has shrunk, or an epoch of
another length than the loader's. The samples are the loader's, in its sampler's order, and are collated anew.
What reading them draws is seeded from their place in the run, so a resumed run reads the same.
"""

import dataclasses
import itertools
import math
import pickle
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from accelerate.utils import send_to_device
from torch import Tensor
from torch.utils.data import DataLoader

from igo_timm._errors import IGOError
from igo_timm._seeding import generators_kept, own_randomness
from igo_timm.integrations._reader import Reader
from igo_timm.integrations.transformers._baseline import Baseline
from igo_timm.integrations.transformers._data import TrainingData
from igo_timm.integrations.transformers._generators import drawing_as_in, restore
from igo_timm.integrations.transformers._source import MicroBatch, MicroBatchSource, Place
from igo_timm.integrations.transformers._weights import Part, Weighted, Weights
from igo_timm.plan._cutting import process_share
from igo_timm.plan._timeline import Timeline, Update

ORDER, READING, COLLATING = range(3)  # What a seed is for. Stored runs depend on these numbers.
_CPU = torch.device("cpu")


class Round(NamedTuple):
    """Describes one micro-batch on every process: its samples, and this process's share of them.

    Attributes:
        places: Its samples' places in the run.
        own: The places that this process trains on. If there are none, it runs the first, without weight.
        inputs: This process's micro-batch.
        epochs_done: Trainer's `state.epoch` after it.
    """

    places: range
    own: list[int]
    inputs: Any = None
    epochs_done: float = 0.0

    @property
    def collated(self) -> list[int]:
        """The places in the run of the samples that `inputs` holds."""
        return self.own or list(self.places)[:1]

    @property
    def part(self) -> Part:
        return self.inputs, len(self.own)


class RecutSource(MicroBatchSource):
    """Cuts each update into micro-batches of its own, and weighs them as the baseline would their samples."""

    def __init__(
        self,
        trainer: Any,
        data: TrainingData,
        weights: Weights,
        baseline: Baseline,
        timeline: Timeline,
        micro_batch_limit: int | None,
        place: Place,
    ) -> None:
        super().__init__(place._replace(recut=True))
        self._trainer, self._data, self._weights = trainer, data, weights
        self._baseline, self._timeline, self._steps = baseline, timeline, baseline.updates
        self._from_the_start = dataclasses.replace(timeline, origin=(0, 0))
        self._micro_batch = data.loaded_round // data.processes
        self._most_growth = (micro_batch_limit or 0) // (data.round_size // data.processes) or 1
        self._unit = math.gcd(self._micro_batch, *timeline.batches.sizes)  # Mixup, for one, needs pairs.
        names = ("num_workers", "prefetch_factor", "multiprocessing_context", "worker_init_fn")
        self._workers = {name: getattr(data.loader, name) for name in names}
        self._counts_tokens = self._cuts_at_steps = False
        self._position, self._first_place = 0, place
        self._largest_inputs: Any = None
        self._micro_batches: Iterator[MicroBatch] = iter(())

    def start(self, position: int) -> None:
        """Look at the first samples, refuse what cannot be cut, and get ready to read from `position` on."""
        self._position = position
        rounds = (places for update in self._timeline.kinds() for places in self._cut(update))
        largest = -(-max(map(len, rounds), default=0) // self._data.processes)
        inputs, samples = self._first_batch(max(2, self._micro_batch, largest))
        self._largest_inputs = inputs if largest > self._micro_batch else None
        if not isinstance(inputs, Mapping):
            raise IGOError(
                f"this trainer's micro-batches are of type {type(inputs).__name__}, and only dictionaries "
                f"can be cut anew; keep every batch size a multiple of {self._data.round_size}, and leave "
                f"max_per_device_train_batch_size out"
            )
        self._counts_tokens = self._weights.counts_tokens((inputs, samples))
        self._cuts_at_steps = self._counts_tokens and not has_rows(inputs, samples)
        if (
            self._cuts_at_steps
            and max(map(self._round_size, self._timeline.batches.sizes)) > self._data.batch_size
        ):
            share = self._data.batch_size // self._data.processes
            raise IGOError(
                f"a micro-batch of over {share} samples must be cut into rows to weigh its tokens as the "
                f"baseline does, and this collator's have none; set max_per_device_train_batch_size={share}"
            )
        self._micro_batches = self._weighed_by_step() if self._counts_tokens else self._weighed_alone()

    def count_rounds(self, update: Update) -> int:
        return len(self._cut(update))

    def take_grown_micro_batch(self) -> Weighted | None:
        inputs, self._largest_inputs = self._largest_inputs, None
        if inputs is None:
            return None
        weightless = Round(range(self._position, self._position + 1), [], inputs)
        return self._micro_batch_of(weightless, self._weights.density([weightless.part], 1)).weighted

    def skip_epoch(self) -> None:
        raise IGOError(
            "a callback set should_epoch_stop, but a run that cuts its own micro-batches cannot skip samples"
        )

    def close(self) -> None:
        self._micro_batches = iter(())

    def _first_batch(self, size: int) -> Part:
        """Return a collated batch of the data's first `size` samples, without using them up."""
        raise NotImplementedError

    def _collated_rounds(self, start: int) -> Iterator[Round]:
        """Yield the run's rounds with their inputs, from the update that starts at sample `start` on."""
        raise NotImplementedError

    def _place_at(self, position: int) -> Place:
        """Return how far the data has been read once the run has seen `position` samples."""
        raise NotImplementedError

    def _read(self) -> bool:
        following = next(self._micro_batches, None)
        if following is not None:
            self._waiting.append(following)
        return following is not None

    def _round_size(self, batch_size: int) -> int:
        """Return the most samples that a round may hold at this batch size, over all processes."""
        growth = min(self._most_growth, -(-batch_size // self._data.batch_size))
        return self._data.loaded_round * growth

    def _rounds(self, start: int, stop: int | None = None) -> Iterator[Round]:
        """Yield the rounds of the updates from `start` to `stop`. Any before a resume are cut again."""
        done = (
            update._replace(size=min(update.size, self._position - update.start))
            for update in self._from_the_start.updates(start, self._position)
        )
        for update in itertools.chain(done, self._timeline.updates(max(start, self._position), stop)):
            for whole in self._cut(update):
                for places in self._by_step(whole) if self._cuts_at_steps else [whole]:
                    unit, rank = math.gcd(self._unit, len(places)), self._trainer.args.process_index
                    own = [at for at in places if (at - places.start) // unit % self._data.processes == rank]
                    yield Round(places, own)

    def _cut(self, update: Update) -> list[range]:
        """Cut an update into rounds, within each of which all samples weigh the same."""
        size, usual = self._round_size(update.batch_size), self._data.loaded_round
        place_in_epoch = update.start % self._timeline.epoch_samples
        is_whole_micro_batches = update.batch_size % usual == 0 and place_in_epoch % usual == 0
        rounds = []
        for places in self._weights.even_stretches(range(update.start, update.end)):
            if is_whole_micro_batches:
                rounds += [places[first : first + size] for first in range(0, len(places), size)]
            else:
                rounds += self._cut_evenly(places, -(-len(places) // size))
        return rounds

    def _cut_evenly(self, places: range, count: int) -> list[range]:
        """Cut these places into `count` rounds, as equal as the unit of the batch sizes allows."""
        unit = math.gcd(self._unit, len(places))
        shares = (process_share(0, len(places) // unit, index, count) for index in range(count))
        return [places[share.start * unit : share.stop * unit] for share in shares]

    def _by_step(self, places: range) -> list[range]:
        """Split a range of places in the run wherever one of the baseline's steps ends."""
        numbers = range(self._steps.number_at(places.start) + 1, self._steps.number_at(places.stop - 1) + 1)
        edges = [places.start, *map(self._steps.start_of, numbers), places.stop]
        return [range(*pair) for pair in itertools.pairwise(edges)]

    def _weighed_alone(self) -> Iterator[MicroBatch]:
        """Yield the weighted micro-batches of a loss in which every sample counts the same."""
        for whole in self._collated_rounds(self._position):
            yield self._micro_batch_of(whole, self._weights.density([whole.part], len(whole.places)))

    def _weighed_by_step(self) -> Iterator[MicroBatch]:
        """Yield the weighted micro-batches of a loss over tokens.

        Each waits until all the baseline steps that it lies in have been read, and their tokens counted.
        """
        steps, updates = self._steps, self._from_the_start
        step_start = steps.start_of(steps.number_at(self._position))
        start = self._position
        if step_start < start:  # The part of this step before a resume counts too.
            start = updates.start_of(updates.number_at(step_start))
        densities: dict[int, float] = {}  # The count for each sample, by the step's number.
        uncounted: list[Round] = []
        unweighed: deque[tuple[Round, list[Round]]] = deque()
        for whole in self._collated_rounds(start):
            pieces = self._pieces(whole)
            if whole.places.start >= self._position:
                unweighed.append((whole, pieces))
            for piece in pieces:
                uncounted.append(piece)
                number = steps.number_at(piece.places.start)
                if piece.places.stop == steps.start_of(number + 1):
                    samples = sum(len(each.places) for each in uncounted)
                    parts = [each.part for each in uncounted]
                    densities[number] = self._weights.density(parts, samples) or 0.0
                    uncounted = []
            while unweighed and steps.number_at(unweighed[0][0].places.stop - 1) in densities:
                ready, pieces = unweighed.popleft()
                own = [densities[steps.number_at(piece.places.start)] for piece in pieces]
                if len(pieces) > 1 and self._on_any_process(len(set(own)) > 1):
                    yield from map(self._micro_batch_of, pieces, own)
                else:
                    yield self._micro_batch_of(ready, own[0])
                first_needed = steps.number_at(ready.places.stop)
                densities = {number: value for number, value in densities.items() if number >= first_needed}

    def _pieces(self, whole: Round) -> list[Round]:
        """Cut a collated round's rows wherever one of the baseline's steps ends."""
        cuts = self._by_step(whole.places)
        if len(cuts) == 1:
            return [whole]
        if not has_rows(whole.inputs, len(whole.collated)):  # The first batch may have had them by chance.
            raise IGOError(
                "this micro-batch must be cut into rows to weigh its tokens as the baseline does, but not "
                "all its inputs have one row for each sample; keep every batch size a multiple of "
                f"{self._data.round_size}, and leave max_per_device_train_batch_size out"
            )
        pieces, row = [], 0
        for places in cuts:
            own = [at for at in whole.own if at in places]
            rows = slice(row, row + len(own)) if own else slice(1)
            inputs = {
                key: value[rows] if _is_batched(value) else value for key, value in whole.inputs.items()
            }
            pieces.append(Round(places, own, inputs, whole.epochs_done))
            row += len(own)
        return pieces

    def _on_any_process(self, holds: bool) -> bool:
        if self._data.processes == 1:
            return holds
        flag = torch.tensor([int(holds)], device=self._trainer.args.device)
        return bool(self._trainer.accelerator.gather(flag).any())

    def _micro_batch_of(self, whole: Round, density: float | None) -> MicroBatch:
        """Weigh a round, and move this process's part of it to the device."""
        weighted = self._weights.of_part(whole.part, whole.places, density)
        inputs = send_to_device(
            weighted.inputs, self._trainer.args.device, self._trainer.accelerator.non_blocking
        )
        end = whole.places.stop
        return MicroBatch(weighted._replace(inputs=inputs), end, whole.epochs_done, self._place_at(end))


class RecutDataset(RecutSource):
    """Cuts micro-batches from a data set with random access, in the order of the loader's sampler."""

    def close(self) -> None:
        super().close()
        del self._reader

    def _first_batch(self, size: int) -> Part:
        loader = self._data.loader
        self._reader = Reader(
            loader.dataset,
            loader.collate_fn,
            pin_memory=loader.pin_memory and self._trainer.args.device.type != "cpu",
            persistent_workers=loader.persistent_workers,
            **self._workers,
        )
        indices = [index % len(loader.dataset) for index in range(size)]
        with generators_kept(_CPU):
            (inputs,) = self._reader.read([(indices, (self._baseline.data_seed,))])
        return inputs, len(indices)

    def _collated_rounds(self, start: int) -> Iterator[Round]:
        length, seed = self._timeline.epoch_samples, self._baseline.data_seed
        for epoch in range(start // length, -(-self._timeline.total_samples // length)):
            order = self._order(epoch)
            rounds = list(self._rounds(max(start, epoch * length), (epoch + 1) * length))
            jobs = [
                # A padded epoch wraps around.
                (
                    [order[at % length % len(order)] for at in each.collated],
                    (seed, COLLATING, each.collated[0]),
                )
                for each in rounds
            ]
            batches = self._reader.read(jobs)
            for each in rounds:
                with generators_kept(_CPU):
                    inputs = next(batches)
                yield each._replace(inputs=inputs, epochs_done=each.places.stop / length)
            del batches  # This epoch's workers end before the next one's start.

    def _place_at(self, position: int) -> Place:
        epoch, read = divmod(position - 1, self._timeline.epoch_samples)
        first = self._first_place
        return Place(epoch, read + 1, True, first.at_start if first.read and epoch == first.epoch else None)

    def _order(self, epoch: int) -> list[Any]:
        """Draw an epoch's order, the same on every process. One that the trainer's loader began is kept."""
        sampler, first, seed = self._data.sampler, self._first_place, self._baseline.data_seed
        self._data.set_epoch(epoch)
        if first.read and epoch == first.epoch and first.at_start is not None:
            with generators_kept(_CPU), drawing_as_in(first.at_start, sampler):
                restore(first.at_start, sampler)
                if not (epoch and self._data.loader.persistent_workers):
                    # A DataLoader first draws its workers' seed.
                    torch.empty((), dtype=torch.int64).random_()
                order = list(sampler)
        else:
            if hasattr(sampler, "generator"):
                sampler.generator = torch.Generator().manual_seed(seed + epoch)
            if hasattr(sampler, "initial_seed"):  # Accelerate's sampler adds the epoch to it.
                sampler.initial_seed = seed
            with own_randomness(_CPU, (seed, ORDER, epoch)):
                order = list(sampler)
        if len(order) != self._data.length:
            raise IGOError(
                f"the sampler gave {len(order):,} samples in epoch {epoch + 1}, not "
                f"{self._data.length:,}, and a run that cuts its own micro-batches needs epochs of one length"
            )
        return order


class RecutStream(RecutSource):
    """Cuts micro-batches from a stream, and starts it again whenever it ends. Every process reads it all."""

    def close(self) -> None:
        super().close()
        del self._samples

    def _first_batch(self, size: int) -> Part:
        samples = self._read_samples()
        first = list(itertools.islice(samples, size))
        if not first:
            raise IGOError("train_dataset gave no samples")
        self._samples = itertools.chain(first, samples)
        with generators_kept(_CPU):
            return self._data.loader.collate_fn([sample for sample, _ in first]), len(first)

    def _collated_rounds(self, start: int) -> Iterator[Round]:
        origin = self._position - self._first_place.read  # The place in the run of the first sample read.
        start = start if start >= origin else self._position
        self._skip(start - origin)
        for each in self._rounds(start):
            read = list(itertools.islice(self._samples, len(each.places)))
            if len(read) < len(each.places):
                return
            with own_randomness(_CPU, (self._baseline.data_seed, COLLATING, each.collated[0])):
                inputs = self._data.loader.collate_fn(
                    [read[at - each.places.start][0] for at in each.collated]
                )
            sized = self._baseline.num_samples
            yield each._replace(inputs=inputs, epochs_done=each.places.stop / sized if sized else read[-1][1])

    def _skip(self, count: int) -> None:
        """Go past `count` samples. The trainer's loader counted a pass's short last round as a full one."""
        first = self._first_place
        for skipped, (_, epochs_done) in enumerate(itertools.islice(self._samples, count), 1):
            if not first.recut and epochs_done % 1 == 0:
                self._first_place = first._replace(read=first.read - count + skipped)
                return

    def _place_at(self, position: int) -> Place:
        first = self._first_place
        return Place(first.epoch, first.read + position - self._position, True)

    def _read_samples(self) -> Iterator[tuple[Any, float]]:
        """Yield each sample with Trainer's `state.epoch` after it, until a pass gives nothing."""
        end = object()
        for number in itertools.count(self._first_place.epoch):
            one_pass = itertools.islice(self._one_pass(number), self._baseline.num_samples)
            read = 0
            for read, (sample, following) in enumerate(
                itertools.pairwise(itertools.chain(one_pass, [end])), 1
            ):
                yield sample, number + (1 if following is end else read / self._timeline.total_samples)
            if not read:
                return

    def _one_pass(self, number: int) -> Iterable[Any]:
        """Yield the samples of the stream's pass `number`, read by the loader's workers if it has any."""
        dataset, seed = self._trainer.train_dataset, self._baseline.data_seed
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(number)
        # A worker would send each tensor of a list through a file of its own.
        packed = self._workers["num_workers"] > 0
        loader = DataLoader(
            dataset,
            self._trainer.args.train_batch_size,
            collate_fn=pickle.dumps if packed else list,
            **self._workers,
        )
        with own_randomness(_CPU, (seed, ORDER, number)):
            chunks = iter(loader)
        for index in itertools.count():
            # A stream that draws random numbers must draw the same ones in every process.
            with own_randomness(_CPU, (seed, READING, number, index)):
                chunk = next(chunks, None)
            if chunk is None:
                return
            yield from pickle.loads(chunk) if packed else chunk


def _is_batched(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, Tensor) and value.ndim > 0)


def has_rows(inputs: Mapping[str, Any], samples: int) -> bool:
    """Return whether each sample is a row. A padding-free collator makes one row of them all."""
    return all(len(value) == samples for value in inputs.values() if _is_batched(value))
