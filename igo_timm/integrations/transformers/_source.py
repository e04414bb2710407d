"""The micro-batches of each update, and their usual source: the trainer's own loader."""

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from accelerate import skip_first_batches
from accelerate.data_loader import DataLoaderShard
from torch.utils.data import DataLoader, IterableDataset
from transformers.trainer_pt_utils import find_batch_size

from igo_timm._seeding import generators_kept
from igo_timm.integrations.transformers._data import TrainingData
from igo_timm.integrations.transformers._generators import (
    Snapshot,
    drawing_as_in,
    restore,
    snapshot,
    workers_draw,
)
from igo_timm.integrations.transformers._weights import Weighted, Weights
from igo_timm.plan._timeline import Update

if TYPE_CHECKING:
    from igo_timm.integrations.transformers._baseline import Baseline


class Place(NamedTuple):
    """Records how far the data has been read, for a checkpoint to store.

    Attributes:
        epoch: The number of the pass through the data.
        read: The samples read since that pass began, over all processes.
        recut: Whether the run cuts its own micro-batches.
        at_start: The generators when the trainer's loader began the pass. It is empty where they are
            unknown, and None where the loader did not draw the pass's order.
        at_fetch: The generators when the last of the baseline's steps was read.
    """

    epoch: int = 0
    read: int = 0
    recut: bool = False
    at_start: Snapshot | None = None
    at_fetch: Snapshot | None = None


class MicroBatch(NamedTuple):
    """Holds the inputs of one pass through the model, and where the run stands after it.

    Attributes:
        weighted: Its inputs, and how its loss counts.
        end: The samples that the run has seen once it is done.
        epochs_done: Trainer's `state.epoch` then.
        place: How far the data has been read then.
    """

    weighted: Weighted
    end: int
    epochs_done: float
    place: Place


class MicroBatchSource:
    """Queues a run's micro-batches, of which each update takes those up to its end.

    Attributes:
        place: How far the data had been read at the end of the last update.
        epochs_done: Trainer's `state.epoch` at that point.
    """

    _taken: MicroBatch

    def __init__(self, place: Place) -> None:
        self.place, self.epochs_done = place, float(place.epoch)
        self._waiting: deque[MicroBatch] = deque()
        self._epoch: int | None = None

    def begin_epoch(self) -> None:
        """Note that Trainer has begun one of its epochs."""
        self._epoch = None

    def has_update(self) -> bool:
        """Read ahead, and return whether Trainer's epoch goes on."""
        if self._epoch is not None:
            return int(self.epochs_done) <= self._epoch and (bool(self._waiting) or self._read())
        if not self._waiting and not self._read_on():
            return False
        self._epoch = math.ceil(self._waiting[0].epochs_done) - 1
        return True

    def take(self, update: Update) -> Iterator[tuple[Weighted, bool]]:
        """Yield an update's micro-batches, each with whether it is the last. Call `has_update` first."""
        last = False
        while not last:
            current = self._waiting.popleft()
            last = current.end >= update.end or not (self._waiting or self._read_on())
            if last:
                self._taken = current
            yield current.weighted, last

    def finish_update(self) -> None:
        """Move `place` and `epochs_done` past the update that was taken last."""
        self.place, self.epochs_done = self._taken.place, self._taken.epochs_done

    def stored_place(self) -> Place:
        """Return the place from which a resumed run goes on."""
        return self.place

    def count_rounds(self, update: Update) -> int:
        """Return the number of micro-batches that an update takes on each process."""
        raise NotImplementedError

    def take_grown_micro_batch(self) -> Weighted | None:
        """Return, once, a micro-batch without weight of the largest size to come, if the size grows.

        Every process must make this call.
        """
        return None

    def skip_epoch(self) -> None:
        """Drop the rest of this pass through the data, as a callback has asked."""
        raise NotImplementedError

    def close(self) -> None:
        """Let go of the data, so that the workers that read it end."""
        raise NotImplementedError

    def _read(self) -> bool:
        """Queue more micro-batches of this pass through the data, and return whether it had any."""
        raise NotImplementedError

    def _read_on(self) -> bool:
        """Queue more micro-batches, from the next pass if need be, and return whether there were any."""
        return self._read()


class TrainerLoaderSource(MicroBatchSource):
    """Supplies the baseline's own micro-batches, a step at a time, by the trainer's `get_batch_samples`.

    The loader is read at the same moments as in Trainer, so the two draw the same random numbers.
    """

    def __init__(
        self,
        trainer: Any,
        data: TrainingData,
        weights: Weights,
        baseline: "Baseline",
        position: int,
        place: Place,
    ) -> None:
        """Prepare to feed the run's updates from sample `position` on, which is at `place`."""
        super().__init__(place)
        self._trainer, self._data, self._weights = trainer, data, weights
        self._steps, self._epochs = baseline.updates, baseline.epochs
        self._position = position
        self._pass, self._rounds_read = place.epoch, 0
        self._rounds_in_pass = data.rounds
        self._until_pass_ends = contextlib.ExitStack()
        self._batches: Iterator[Any] | None = None
        self._at_start: Snapshot | None = None
        self._resumes = position > 0
        self._has_workers = bool(getattr(data.loader, "num_workers", 0))

    def stored_place(self) -> Place:
        place, rounds = self.place, self._rounds_in_pass
        if rounds is not None and place.read >= rounds * self._data.round_size:
            return Place(place.epoch + 1, at_start=snapshot(self._data.shuffler))
        return place

    def count_rounds(self, update: Update) -> int:
        return -(-update.size // self._data.round_size)

    def skip_epoch(self) -> None:
        if self._batches is not None:
            self._end_pass()
        self.place = Place(self._pass, at_start=snapshot(self._data.shuffler))

    def close(self) -> None:
        self._batches = None
        self._until_pass_ends.close()

    def _read_on(self) -> bool:
        if self._resumes:
            self._resumes = False
            self._resume()
            if self._waiting:
                return True
        was_reading = self._batches is not None
        return self._read() or (was_reading and self._read())

    def _read(self) -> bool:
        """Queue the micro-batches of the baseline's next step, and return whether this pass had any.

        As in Trainer, a step is whatever one fetch gives, however short. But where several updates share a
        step, each was planned for its rounds, so what this pass lacks of those is left to the next.
        """
        data, steps, start = self._data, self._steps, self._position
        if self._batches is None and self._pass < self._epochs:
            self._open_pass()
        if self._batches is None:
            return False
        stop = steps.start_of(steps.number_at(start) + 1)
        is_shared = self._weights.is_shared(start)
        ends_within_epoch = start < stop == steps.total_samples and stop % steps.epoch_samples
        count, first_round = data.accumulation, self._rounds_read
        if is_shared or ends_within_epoch:
            count = min(count, math.ceil((stop - start) / data.round_size))
        if self._rounds_in_pass is not None:
            count = min(count, self._rounds_in_pass - first_round)
        at_fetch = None if self._has_workers else snapshot()
        batches, items = self._fetch(count)
        if not batches:
            self._end_pass()
            return False

        self._rounds_read += len(batches)
        self._position = min(stop, start + len(batches) * data.round_size) if is_shared else stop
        sizes = [self._samples_in(first_round + index) for index in range(len(batches))]
        if is_shared and data.rounds is None:  # Only its rows tell that a stream's last round is short.
            sizes = [find_batch_size(inputs) or size for inputs, size in zip(batches, sizes, strict=True)]
        self._queue(
            self._weights.of_step(batches, sizes, items, range(start, self._position)), start, at_fetch
        )
        if self._rounds_read == self._rounds_in_pass:
            self._end_pass()
        return True

    def _fetch(self, count: int) -> tuple[list[Any], Any]:
        """Read up to `count` rounds of this pass, and return them with their `num_items_in_batch`."""
        try:
            return self._trainer.get_batch_samples(self._batches, count, self._trainer.args.device)
        except ValueError as error:  # Accelerate's way to say that a stream did not start again.
            if not self._pass or self._rounds_read or "does not contain any data" not in str(error):
                raise
            return [], None

    def _queue(self, fetched: list[Weighted], start: int, at_fetch: Snapshot | None) -> None:
        """Queue the micro-batches that were read last, which take the run from sample `start` on."""
        round_size, stop = self._data.round_size, self._position
        rounds_in_epoch = self._rounds_in_pass or self._steps.total_updates * self._data.accumulation
        for number, weighted in enumerate(fetched, 1):
            # Whatever they really hold, they end with the last of them and no earlier.
            end = stop if number == len(fetched) else min(start + number * round_size, stop - 1)
            rounds = self._rounds_read - len(fetched) + number
            place = Place(self._pass, rounds * round_size, False, self._at_start, at_fetch)
            self._waiting.append(MicroBatch(weighted, end, self._pass + rounds / rounds_in_epoch, place))

    def _samples_in(self, round_number: int) -> int:
        """Return this process's samples in a round of the pass, of which the last may be short."""
        data = self._data
        left = (data.loaded_samples or math.inf) - round_number * data.round_size
        return max(1, int(min(data.round_size, left)) // data.processes)

    def _open_pass(self) -> None:
        self._data.set_epoch(self._pass)
        self._rounds_in_pass = self._data.rounds_of_this_epoch()
        self._at_start = snapshot(self._data.shuffler)
        self._batches = iter(self._data.loader)

    def _end_pass(self) -> None:
        self._pass, self._rounds_read, self._batches = self._pass + 1, 0, None
        self._until_pass_ends.close()

    def _resume(self) -> None:
        """Bring the loader to the stored place, with what it had read ahead by then.

        The last step is read again from the generators that it was first read with, and then dropped as far
        as it was used. That gives the batches after it their random augmentation back.
        """
        data, place, steps = self._data, self.place, self._steps
        rounds = place.read // data.round_size
        if rounds:
            self._until_pass_ends.enter_context(drawing_as_in(place.at_start, data.shuffler))
        with generators_kept(torch.device("cpu")):
            if place.epoch:
                self._start_persistent_workers(data.loader)
            restore(place.at_start, data.shuffler)
            if not rounds:
                return
            position, number = self._position, steps.number_at(self._position - 1)
            step_start, is_step_done = steps.start_of(number), steps.start_of(number + 1) == position
            used = min(rounds, math.ceil((position - step_start) / data.round_size))
            if is_step_done and data.rounds is not None:  # It may not have held the rounds of its plan.
                used = (rounds - 1) % data.accumulation + 1
            self._skip(rounds - used)
            restore(place.at_fetch)
            if is_step_done:
                self._rounds_read += len(self._fetch(used)[0])
                if self._rounds_read == self._rounds_in_pass:
                    self._end_pass()
                return
            self._position = max(step_start, position - used * data.round_size)
            self._read()
            self._position = max(self._position, position)
        for _ in range(min(used, len(self._waiting))):
            self._waiting.popleft()

    def _skip(self, rounds: int) -> None:
        """Open the pass, and go past its first rounds."""
        data, loader = self._data, self._data.loader
        self._open_pass()
        if rounds > 1 and self._may_skip_unread():
            self._rounds_read = rounds - 1  # Accelerate reads one ahead, so the last of them is read.
            loader = skip_first_batches(loader, self._rounds_read)
            if hasattr(loader, "set_epoch"):
                loader.set_epoch(self._pass)
            if self._pass:
                self._start_persistent_workers(loader)
            restore(self._at_start, data.shuffler)
            self._batches = iter(loader)
        unread = itertools.islice(self._batches or (), rounds - self._rounds_read)
        self._rounds_read += sum(1 for _ in unread)

    def _may_skip_unread(self) -> bool:
        """Return whether skipping batches by their indices leaves the loader as reading them would."""
        loader = self._data.loader
        # Accelerate would rebuild a subclass without its methods, and skip too little of a dispatched round.
        if type(loader) not in (DataLoader, DataLoaderShard):
            return False
        if loader.batch_sampler is None or isinstance(loader.dataset, IterableDataset):
            return False
        # Workers that draw random numbers only reach the same ones again by reading the same samples.
        return not (self._has_workers and workers_draw(loader, self._samples_in(0)))

    @staticmethod
    def _start_persistent_workers(loader: Any) -> None:
        """Start a loader's persistent workers, which in a later epoch have long drawn their seed."""
        if getattr(loader, "persistent_workers", False):
            iter(getattr(loader, "base_dataloader", loader))
