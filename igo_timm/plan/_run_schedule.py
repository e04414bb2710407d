"""A run's schedule: its updates and their batch sizes, from whichever source the settings name."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from igo_timm._errors import IGOError
from igo_timm.plan._config import DEFAULT_GROWTH, IGOConfig, RunKind, with_settings
from igo_timm.plan._make_plan import choose_noise, plan_within
from igo_timm.plan._plan import Plan, Stage
from igo_timm.plan._resume_state import ResumeState
from igo_timm.plan._timeline import BatchSchedule, Limits, Timeline, Update
from igo_timm.plan._written import is_relative, written_batches

if TYPE_CHECKING:
    from igo_timm.plan._trade import Forecast


@dataclass(frozen=True)
class RunSchedule:
    """Everything that is decided before a run starts: its updates, their batch sizes, and their rescaling.

    Attributes:
        timeline: The run's updates.
        baseline: The updates that the same run would make if its batch never changed.
        plan: The run's stages. Under the user's scheduler a stage is a batch size, with the rate that is
            forecast for its first update, or NaN.
        sets_rates: Whether the plan also sets the learning rates, as under the paper's methods.
        rate_power: Each rate is multiplied by the batch's growth to this power; None for no rescaling.
        forecast: A thinned-out forecast of the user's rates, where they are known ahead.
        peaks: Under the trade, the baseline's highest rate in each parameter group.
        rescaled_to: The batch size at which a rescaling changes nothing.
    """

    timeline: Timeline
    baseline: Timeline
    plan: Plan
    sets_rates: bool
    rate_power: float | None = None
    forecast: "Forecast | None" = None
    peaks: tuple[float, ...] = ()
    rescaled_to: int = 1

    @property
    def headline(self) -> str:
        """One line on how the number of updates and the batch size differ from the baseline's."""
        sizes = list(self.timeline.batches.sizes)
        if len(sizes) == 1:
            batch = f"stays at {sizes[0]:,}"
        elif sizes == sorted(sizes):
            batch = f"grows from {sizes[0]:,} to {sizes[-1]:,}"
        else:
            batch = f"moves between {min(sizes):,} and {max(sizes):,}"
        before, after = self.baseline.total_updates, self.timeline.total_updates
        return f"{before:,} updates become {after:,}; the batch {batch}"

    @property
    def binding_plan(self) -> Plan | None:
        """The plan that a checkpoint stores and a resumed run must repeat.

        It is None under the user's own scheduler, where a resumed run may change its batch sizes.
        """
        return self.plan if self.sets_rates else None

    def counted_samples(self, update: Update) -> float:
        """Return the batch size by which an update's step is rescaled: `growth` times the baseline's."""
        return self.growth(update) * self.baseline.first_batch

    def growth(self, update: Update) -> float:
        """Return k, the number of the baseline's updates that this update takes the place of."""
        baseline = self.baseline
        # A baseline's batch that is larger than the data set holds only an epoch.
        baseline_batch = min(baseline.first_batch, max(baseline.epoch_samples, update.batch_size))
        growth = update.batch_size / baseline_batch
        ends_epoch = update.end % baseline.epoch_samples == 0 or update.end >= baseline.total_samples
        if not ends_epoch:
            return growth
        # An epoch's last update counts for less if it is short. If it is long it counts for no more than a
        # full one, which would lift the rate over its peak.
        return min(growth, baseline.updates_by(update.end) - baseline.updates_by(update.start))

    def lr_at(self, position: int) -> float:
        """Return the learning rate of a full batch after `position` samples, or NaN if it is not known."""
        if self.forecast is None:
            return self.plan.stage_at(position).lr
        growth = self.timeline.batches.at(position) / self.rescaled_to
        return self.forecast.lr_at(position) * growth ** (self.rate_power or 0)


def make_run_schedule(
    config: IGOConfig,
    baseline: Timeline,
    limits: Limits,
    *,
    lr: float,
    rate_power: float | None = None,
    forecast: Callable[[], "Forecast"] | None = None,
    resume_state: ResumeState | None = None,
) -> RunSchedule:
    """Decide a run's batch sizes: by the paper's plan, by the trade, or as the user wrote them.

    Args:
        config: The settings.
        baseline: The updates that the loop would make at its starting batch.
        limits: The batch sizes that the loop can make.
        lr: The starting learning rate.
        rate_power: The power of k by which a step's rate is multiplied, or None if steps are not rescaled.
        forecast: A function that foresees the user's rates. The trade needs it.
        resume_state: A checkpoint's state. What it has run keeps the batch sizes that it had.

    >>> baseline = Timeline.fixed(16, 640, 640)
    >>> make_run_schedule(IGOConfig(batch_schedule="0:8 50%:32"), baseline, Limits(), lr=1).headline
    '40 updates become 50; the batch grows from 8 to 32'
    """
    if config.kind is RunKind.PLAN:
        return _paper_schedule(config, baseline, limits, lr)

    rates = forecast() if forecast else None
    peaks: tuple[float, ...] = ()
    rescaled_to = baseline.first_batch
    if config.kind is RunKind.WRITTEN:
        text = str(config.batch_schedule)
        batches, notes = written_batches(
            text, baseline, limits, config.batch_multiple, config.tokens_per_sample
        )
        timeline = _timeline_after(resume_state, baseline, batches)
        # Sizes in samples stay the same on fewer machines, so their rescaling must too.
        if resume_state and resume_state.rescaled_to and not is_relative(text):
            rescaled_to = resume_state.rescaled_to
    elif rates is None:
        raise IGOError("method trade follows a schedule of your own, and none was given here")
    else:
        timeline, notes = _traded_timeline(config, baseline, limits, rates, resume_state)
        peaks = tuple(rates.rates.max(axis=0).tolist())
    if rate_power is not None:
        rule = {1.0: "k", 0.5: "sqrt(k)", 0.0: "1"}.get(rate_power, f"k^{rate_power:g}")
        notes.insert(0, f"At k times the baseline's batch, the learning rate is the baseline's times {rule}.")

    timeline = _as_run(timeline)
    run_schedule = RunSchedule(
        timeline,
        baseline,
        Plan((), None, None, ()),  # Its stages need the rates, which `lr_at` works out from the rest.
        sets_rates=False,
        rate_power=rate_power,
        forecast=rates.sketch(*timeline.batches.starts) if rates else None,
        peaks=peaks,
        rescaled_to=rescaled_to,
    )
    user_stages = UserStages(config, rate_power)
    stages = tuple(
        user_stages.make(index, run_schedule.lr_at(start) if rates else math.nan, size, size)
        for index, (start, size) in enumerate(timeline.batches.entries)
    )
    plan = Plan(stages, baseline.total_samples, None, tuple(notes), uneven_starts=timeline.batches.starts)
    return dataclasses.replace(run_schedule, plan=plan)


def _paper_schedule(config: IGOConfig, baseline: Timeline, limits: Limits, lr: float) -> RunSchedule:
    """Build the schedule of a run under one of the paper's methods, from the plan of its stages."""
    epoch, total = baseline.epoch_samples, baseline.total_samples
    config = with_settings(
        config,
        batch_size=baseline.first_batch,
        num_samples=epoch,
        batch_multiple=config.batch_multiple or limits.multiple,
    )
    plan = plan_within(limits, config, lr, total_samples=total)
    batches = BatchSchedule.of(zip(plan.starts, (stage.batch_size for stage in plan), strict=True))
    joins = not limits.whole_epochs
    timeline = Timeline(batches, epoch, total, longest_tail=total if joins else 0)
    baseline = Timeline.fixed(batches.sizes[0], epoch, total, joins=joins)  # The plan may round its start.
    return RunSchedule(timeline, baseline, plan, sets_rates=True)


def _traded_timeline(
    config: IGOConfig, baseline: Timeline, limits: Limits, rates: "Forecast", resume_state: ResumeState | None
) -> tuple[Timeline, list[str]]:
    """Return the trade's updates, and notes on what keeps it from saving more."""
    from igo_timm.plan._trade import trade_notes, traded_batches  # The commands start without NumPy.

    default_growth = resume_state.default_growth if resume_state else DEFAULT_GROWTH
    cap = config.batch_cap(baseline.first_batch) or default_growth * baseline.first_batch
    multiple = config.batch_multiple or limits.multiple
    batches = traded_batches(rates, baseline, cap, multiple, limits, config.batch_boost)
    timeline = _timeline_after(resume_state, baseline, batches)
    if config.batch_multiple:  # The user has chosen it, so the notes advise no finer one.
        limits = limits._replace(multiple=multiple, finest=None)
    return timeline, list(trade_notes(timeline, rates, baseline, cap, limits, config.batch_boost))


def _timeline_after(resume_state: ResumeState | None, baseline: Timeline, batches: BatchSchedule) -> Timeline:
    """Cut the run into updates of the sizes in `batches`. What a checkpoint has run keeps its sizes."""
    if resume_state is None:
        return dataclasses.replace(baseline, batches=batches)
    stored, position = resume_state.batches, resume_state.position
    batches = stored if position >= baseline.total_samples else stored.then(batches, position)
    return dataclasses.replace(baseline, batches=batches, origin=(resume_state.updates, position))


class UserStages:
    """Builds the `Stage` that logs and tables show for a batch size under the user's own scheduler.

    Its δ is the noise that the rescaling keeps, or the paper's δ if steps are not rescaled.
    """

    def __init__(self, config: IGOConfig, rate_power: float | None) -> None:
        self._momentum, self._rate_power = config.momentum or 0.0, rate_power
        if rate_power is None:
            self._paper_noise, _ = choose_noise(config, self._momentum)

    def make(self, index: int, lr: float, batch_size: int, counted_samples: float) -> Stage:
        """Return stage number `index`, for a batch whose step is rescaled as one of `counted_samples`."""
        if self._rate_power is None:
            delta = self._paper_noise(lr, self._momentum, batch_size)
        else:
            delta = lr / counted_samples**self._rate_power
        return Stage(index, lr, self._momentum, batch_size, delta, delta)


def _as_run(timeline: Timeline) -> Timeline:
    """Return the same updates, under a schedule that lists only the batch sizes that really run.

    Each size then starts at its first update, and not at the sample from which it was allowed.
    """
    if not timeline.kinds():
        return timeline
    ahead = BatchSchedule.of((update.start, update.batch_size) for update in timeline.kinds())
    return dataclasses.replace(timeline, batches=timeline.batches.then(ahead, timeline.origin[1]))
