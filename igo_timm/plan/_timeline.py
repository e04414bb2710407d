"""A batch schedule, and its timeline: the one place where a run is cut into updates."""

import bisect
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

from igo_timm._errors import IGOError

MAX_EPOCHS = 1_000_000
_NUMBER, _START = operator.attrgetter("number"), operator.attrgetter("start")


@dataclass(frozen=True)
class BatchSchedule:
    """A run's batch size as a step function: `sizes[i]` holds from sample `starts[i]` on."""

    starts: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, entries: Iterable[tuple[int, int]]) -> Self:
        """Build a schedule from (first sample, size) pairs in order. Of two at one sample, the later holds.

        >>> BatchSchedule.of([(0, 4), (0, 8), (10, 8), (20, 16)]).entries
        [(0, 8), (20, 16)]
        """
        changes: list[tuple[int, int]] = []
        for start, size in dict(entries).items():
            if not changes or size != changes[-1][1]:
                changes.append((start, size))
        return cls(*zip(*changes, strict=True))

    @property
    def entries(self) -> list[tuple[int, int]]:
        """The schedule as a list of (first sample, batch size) pairs."""
        return list(zip(self.starts, self.sizes, strict=True))

    def at(self, position: int) -> int:
        """Return the batch size that holds after `position` samples."""
        return self.sizes[bisect.bisect_right(self.starts, max(position, 0)) - 1]

    def then(self, later: "BatchSchedule", position: int) -> "BatchSchedule":
        """Return a schedule that follows this one before sample `position`, and `later` from there on."""
        before = [entry for entry in self.entries if entry[0] < position]
        return self.of(before + [(max(start, position), size) for start, size in later.entries])


class Update(NamedTuple):
    """One optimizer step of a run, and the samples that it trains on.

    Attributes:
        number: Its place in the run, from 0.
        start: The samples that the run has seen before it.
        size: The samples that it trains on.
        batch_size: What the schedule asks for. Only an epoch's last update may have another `size`.
    """

    number: int
    start: int
    size: int
    batch_size: int

    @property
    def end(self) -> int:
        """The samples that the run has seen once this update is done."""
        return self.start + self.size


@dataclass(frozen=True)
class Timeline:
    """A run, cut into updates. Each takes the batch size of its first sample, and never outlasts an epoch.

    Attributes:
        batches: The batch schedule.
        epoch_samples: An epoch's length. A stream without one is a single epoch of `total_samples`.
        total_samples: The run's length. It may end within an epoch.
        longest_tail: An epoch's last samples join the update before them if they are no more than this, and
            under half a batch.
        origin: The updates and the samples that a resumed run has behind it. Only the rest is cut here.

    >>> timeline = Timeline(BatchSchedule((0, 34), (10, 20)), 34, 68, longest_tail=4)
    >>> [update.size for update in timeline.updates()]
    [10, 10, 14, 20, 14]
    >>> timeline.total_updates, timeline.number_at(40), timeline.start_of(3)
    (5, 3, 34)
    """

    batches: BatchSchedule
    epoch_samples: int
    total_samples: int
    longest_tail: int = 0
    origin: tuple[int, int] = (0, 0)

    def __post_init__(self) -> None:
        if (epochs := self.total_samples // self.epoch_samples) > MAX_EPOCHS:
            raise IGOError(
                f"the run would go {epochs:,} times through its {self.epoch_samples:,} samples, and the "
                f"limit is {MAX_EPOCHS:,}; give it fewer steps or epochs"
            )

    @classmethod
    def fixed(cls, batch_size: int, epoch_samples: int, total_samples: int, *, joins: bool = False) -> Self:
        """Build the timeline of a run at one batch size, such as the baseline.

        If it `joins`, an epoch's last samples join the update before them when they are under half a batch.
        """
        batches = BatchSchedule((0,), (batch_size,))
        return cls(batches, epoch_samples, total_samples, (batch_size - 1) // 2 if joins else 0)

    @property
    def first_batch(self) -> int:
        """The batch size with which the run starts."""
        return self.batches.sizes[0]

    @functools.cached_property
    def total_updates(self) -> int:
        """The number of updates in the whole run, with those before a resume."""
        return self._stretches[-1].number

    def updates(self, start: int | None = None, stop: int | None = None) -> Iterator[Update]:
        """Yield the updates that start from sample `start` on, and before `stop` or the run's end."""
        start = max(start or 0, self.origin[1])
        stop = self.total_samples if stop is None else min(stop, self.total_samples)
        numbers = itertools.count(self.count_before(start))
        while start < stop:
            size, count = self._cut(start)
            for first in range(start, min(start + count * size, stop), size):
                yield Update(next(numbers), first, size, self.batches.at(first))
            start += count * size

    def epoch(self, epoch: int) -> Iterator[Update]:
        """Yield one epoch's updates. An update's place in the epoch's order is `start % epoch_samples`."""
        return self.updates(epoch * self.epoch_samples, (epoch + 1) * self.epoch_samples)

    def kinds(self) -> list[Update]:
        """List the first update of each series of equally large ones.

        Together they have every size that runs, so a check need not look at all updates.
        """
        return self._stretches[:-1]

    def count_before(self, position: int) -> int:
        """Count the updates that start before sample `position`."""
        following = bisect.bisect_right(self._stretches, position, lo=1, key=_START)
        first = self._stretches[following - 1]
        begun = _divide_up(max(position - first.start, 0), first.size)
        return min(first.number + begun, self.total_updates)

    def number_at(self, position: int) -> int:
        """Return the number of the update that holds sample `position`. Past the end, count all updates."""
        begun = self.count_before(position + 1)
        return begun - 1 if position < self.total_samples else begun

    def start_of(self, number: int) -> int:
        """Return the samples that the run has seen after `number` updates."""
        following = bisect.bisect_right(self._stretches, number, lo=1, key=_NUMBER)
        first = self._stretches[following - 1]
        return min(first.start + max(number - first.number, 0) * first.size, self.total_samples)

    def updates_by(self, position: int) -> float:
        """Count the updates done after `position` samples, with the one under way as a fraction."""
        done = self.number_at(position)
        first, end = self.start_of(done), self.start_of(done + 1)
        return done + (position - first) / max(end - first, 1)

    def _cut(self, position: int) -> tuple[int, int]:
        """Return the size of the update at `position`, and how many such updates come in a row."""
        size, starts = self.batches.at(position), self.batches.starts
        left = min(self.epoch_samples - position % self.epoch_samples, self.total_samples - position)
        joining_tail = min(self.longest_tail, (size - 1) // 2)
        count = (left - joining_tail - 1) // size  # The full updates before the epoch's last one.
        if count < 1:
            return left, 1
        if (following := bisect.bisect_right(starts, position)) < len(starts):
            count = min(count, _divide_up(starts[following] - position, size))
        return size, count

    @functools.cached_property
    def _stretches(self) -> list[Update]:
        """The first update of each series of equal ones, and then a marker for the run's end.

        There are only a few for each batch size and epoch, so even a very long run is searched quickly.
        """
        stretches = []
        number, position = self.origin
        while position < self.total_samples:
            size, count = self._cut(position)
            stretches.append(Update(number, position, size, self.batches.at(position)))
            number, position = number + count, position + count * size
        return [*stretches, Update(number, position, 1, 1)]


class Limits(NamedTuple):
    """The batch sizes that a training loop can make, and when it can change from one to another.

    Attributes:
        multiple: The default `batch_multiple`.
        finest: The least `batch_multiple` that the loop could follow, if that is smaller.
        whole_epochs: Whether the loop can change the batch only between epochs, and only by `multiple`.
        impossible: A function that returns True for further sizes that the loop cannot make.
    """

    multiple: int = 1
    finest: int | None = None
    whole_epochs: bool = False
    impossible: Callable[[int], bool] | None = None

    def can_make(self, size: int) -> bool:
        """Say whether the loop can run an update of this many samples."""
        if self.whole_epochs and size % self.multiple:
            return False
        return self.impossible is None or not self.impossible(size)

    def first_chance(self, position: int, epoch_samples: int) -> int:
        """Return the first sample from `position` on at which the loop can change the batch size."""
        return _divide_up(position, epoch_samples) * epoch_samples if self.whole_epochs else position


def _divide_up(count: int, size: int) -> int:
    """Divide two whole numbers and round up, without the error of a float."""
    return -(-count // size)
