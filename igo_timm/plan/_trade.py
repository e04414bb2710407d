"""The trade's batch sizes, which grow wherever the user's learning rate has fallen for good."""

import dataclasses
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from igo_timm._errors import IGOError
from igo_timm.plan._timeline import BatchSchedule, Limits, Timeline

SAFE_UPDATES = 300
_LITTLE_GAIN = 0.8
_WORTH_FINER_STEPS = 0.9
_ROUNDING = 1 + 1e-9  # A rate that fell to a tenth must allow ten times the batch, not nine.
_DRAWN_STEPS = 1500  # More than a figure has pixels across.


@dataclass(frozen=True, eq=False)
class Forecast:
    """The learning rates that the user's scheduler is predicted to give over the run.

    The trade chooses its batch sizes from them. The rates that a run uses always come from the scheduler.

    Attributes:
        clock: The run cut into the scheduler's steps.
        steps: The steps that were looked at: all of them, unless they are very many.
        rates: A row for each of those, with a column for each parameter group.
    """

    clock: Timeline
    steps: np.ndarray
    rates: np.ndarray

    def lr_at(self, position: int) -> float:
        """Return the fastest parameter group's learning rate after `position` samples."""
        row = np.searchsorted(self.steps, self.clock.number_at(position), "right") - 1
        return float(self.rates[row].max())

    @property
    def peak_position(self) -> int:
        """The sample at which the learning rate first reaches its highest value."""
        return self.clock.start_of(int(self.steps[self.rates.max(axis=1).argmax()]))

    def sketch(self, *positions: int) -> "Forecast":
        """Thin the forecast out to the steps that a figure needs, and those at `positions`.

        The steps are denser at the start, so that a short warm-up still shows.
        """
        count = len(self.steps)
        asked = [self.clock.number_at(each) for each in (*positions, self.peak_position)]
        spread = (np.linspace(0, count - 1, _DRAWN_STEPS), np.geomspace(1, count, 200) - 1)
        asked_rows = np.searchsorted(self.steps, asked, "right") - 1
        rows = np.unique(np.concatenate([*spread, asked_rows]).astype(int))
        return Forecast(self.clock, self.steps[rows], self.rates[rows])


def traded_batches(
    forecast: Forecast, baseline: Timeline, cap: int, multiple: int, limits: Limits, boost: float = 1.0
) -> BatchSchedule:
    """Compute the trade's batch sizes from a forecast of the learning rates.

    The batch is the baseline's times `boost`, over the largest fraction of its peak that the rate will still
    reach. That is capped at `cap`, and rounded down to a `multiple` that the loop can make.

    >>> epochs = Timeline.fixed(8000, 8000, 24_000)
    >>> forecast = Forecast(epochs, np.arange(3), np.array([[0.4], [0.2], [0.01]]))
    >>> traded_batches(forecast, Timeline.fixed(10, 8000, 24_000), 40, 1, Limits()).entries
    [(0, 10), (8000, 20), (16000, 40)]
    """
    first, rates = baseline.first_batch, forecast.rates
    if cap < first:
        raise IGOError(f"max_batch_size must be at least the starting batch, {first}, not {cap}")
    if not np.isfinite(rates).all() or rates.min() < -1e-9 * rates.max() or rates.max() <= 0:
        raise IGOError("the trade needs a schedule whose rates are finite, never negative, and not all 0")
    peaks = rates.max(axis=0)
    # Each step's rate over its peak, in the parameter group whose rate has fallen least.
    fractions = (rates[:, peaks > 0] / peaks[peaks > 0]).max(axis=1)
    largest_ahead = np.maximum.accumulate(fractions[::-1])[::-1]
    uncapped = first * boost * _ROUNDING / np.maximum(largest_ahead, 1e-100)
    wanted = np.minimum(uncapped, min(cap, baseline.epoch_samples))
    sizes = np.maximum(first, wanted // multiple * multiple).astype(np.int64)
    entries = [(0, first)]
    for row in np.flatnonzero(np.diff(sizes, prepend=first)).tolist():
        start = limits.first_chance(forecast.clock.start_of(int(forecast.steps[row])), baseline.epoch_samples)
        if start < baseline.total_samples:
            _, current = entries[-1]
            possible = filter(limits.can_make, range(sizes[row], current, -multiple))  # The largest first.
            entries.append((start, next(possible, current)))
    return BatchSchedule.of(entries)


def trade_notes(
    timeline: Timeline, forecast: Forecast, baseline: Timeline, cap: int, limits: Limits, boost: float
) -> Iterator[str]:
    """Yield a sentence on each thing that keeps the trade from saving more, and warn of a very short run."""
    updates, first = timeline.total_updates, baseline.first_batch
    if updates < min(SAFE_UPDATES, baseline.total_updates):
        warnings.warn(
            f"The traded run has only {updates} updates. Under about {SAFE_UPDATES}, fewer updates often "
            f"cost quality. Compare it with the baseline run, or lower "
            f"{'batch_boost' if boost > 1 else 'max_batch_size'} (for timm's script, in --opt-kwargs).",
            stacklevel=2,
        )
    if boost > 1 and not timeline.origin[1] and timeline.first_batch < math.floor(boost * first):
        yield (
            f"batch_boost={boost:g} asks for a first batch of {math.floor(boost * first):,}. max_batch_size, "
            f"batch_multiple and the training loop allow {timeline.first_batch:,}."
        )
    if (kept := updates / baseline.total_updates) > _LITTLE_GAIN:
        causes = {
            "max_batch_size leaves the batch little room": cap < 2 * first,
            "an update cannot be longer than an epoch": timeline.epoch_samples < 2 * first,
            "most of the run is done": timeline.origin[1] > timeline.total_samples / 2,
            "the schedule takes only a few steps": forecast.clock.total_updates <= 3,
        }
        cause = next(filter(causes.get, causes), "the schedule stays near its peak for most of the run")
        yield f"There is little to gain: {kept:.0%} of the updates remain, since {cause}."
    if limits.finest is not None and limits.finest < limits.multiple:
        finer = traded_batches(forecast, baseline, cap, limits.finest, limits, boost)
        fewer = dataclasses.replace(timeline, batches=finer).total_updates
        if fewer < _WORTH_FINER_STEPS * updates:
            yield (
                f"The batch grows in whole micro-batches. With batch_multiple={limits.finest} the run would "
                f"take {fewer:,} updates, in micro-batches of varying size."
            )
    last_size, highest = timeline.batches.sizes[-1], min(cap, timeline.epoch_samples)
    larger = range(last_size + limits.multiple, highest + 1, limits.multiple)
    if larger and not any(map(limits.can_make, larger)):
        yield f"The batch stays under {larger[-1]:,}, at which the loop would split each epoch's last update."
