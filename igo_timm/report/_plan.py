"""A run's schedule as a table and as a figure, for a log, a preview or a model card."""

import math
from pathlib import Path
from typing import Any

from igo_timm.plan._plan import Plan
from igo_timm.plan._run_schedule import RunSchedule
from igo_timm.plan._timeline import Timeline
from igo_timm.report._panels import Panel, Series, Style
from igo_timm.report._tables import Rows, text_table

_DRAWN_UPDATES = 1500  # More than a panel has pixels across.


def schedule_text(run_schedule: RunSchedule, most: int = 12) -> str:
    """Describe a run's schedule as text: its headline, a table, and its notes.

    The table has up to `most` stages, and also the updates at the peak rate and at the end.
    """
    plan, timeline, forecast = run_schedule.plan, run_schedule.timeline, run_schedule.forecast
    ahead = [index for index, start in enumerate(plan.starts) if start >= timeline.origin[1]]
    shown = {ahead[place] for place in _spaced(len(ahead), most)} | {plan.lr_takes_over} - {None}
    positions = {plan.starts[index] for index in shown if index is not None} | {timeline.origin[1]}
    if forecast is not None:
        marked = (timeline.count_before(forecast.peak_position), timeline.total_updates - 1)
        positions |= {timeline.start_of(min(number, marked[1])) for number in marked}
    rows = [
        _row(run_schedule, position) for position in sorted(positions) if position < timeline.total_samples
    ]
    known = [name for name in (rows or [{}])[0] if any(row[name] is not None for row in rows)]
    table = text_table([{name: row[name] for name in known} for row in rows])
    left_out = (
        [f"The table shows {len(shown)} of the {len(ahead):,} stages."] if len(shown) < len(ahead) else []
    )
    return "\n".join([run_schedule.headline, table, *left_out, *plan.notes])


def plan_excerpt(rows: Rows) -> Rows:
    """Pick a dozen evenly spaced rows of a plan's table, with its main columns."""
    columns = ("stage", "lr", "momentum", "batch_size", "delta")
    return [{name: rows[index][name] for name in columns} for index in sorted(_spaced(len(rows), 12))]


def plan_summary(plan: Plan) -> str:
    """Sum a plan up in one line, such as `12 stages: lr 0.1 to 0.01, momentum 0.9, batch 256 to 1,638`."""
    parts = []
    for words, name, style in (
        ("lr", "lr", ".3g"),
        ("momentum", "momentum", ".3g"),
        ("batch", "batch_size", ","),
    ):
        first, last = (format(getattr(plan[index], name), style) for index in (0, -1))
        parts.append(f"{words} {first}" if first == last else f"{words} {first} to {last}")
    return f"{len(plan)} stage{'s' * (len(plan) > 1)}: {', '.join(parts)}"


def _row(run_schedule: RunSchedule, position: int) -> dict[str, Any]:
    """Build the table's row for the update at `position`, with None for what does not apply to this run."""
    timeline, plan, lr = run_schedule.timeline, run_schedule.plan, run_schedule.lr_at(position)
    stage, epochs = plan.stage_at(position), timeline.total_samples / timeline.epoch_samples
    own = (
        {"stage": stage.stage, "momentum": stage.momentum, "delta": stage.delta}
        if run_schedule.sets_rates
        else {}
    )
    return {
        "stage": own.get("stage"),
        "update": timeline.count_before(position) + 1,
        "epoch": position // timeline.epoch_samples + 1 if epochs > 1 else None,
        "% done": 100 * position // timeline.total_samples,
        "batch_size": stage.batch_size,
        "baseline lr": run_schedule.forecast.lr_at(position)
        if run_schedule.forecast and run_schedule.rate_power
        else None,
        "lr": None if math.isnan(lr) else lr,
        "momentum": own.get("momentum"),
        "delta": own.get("delta"),
        "note": "lr takes over" if stage.stage == plan.lr_takes_over else None,
    }


def plot_schedule(run_schedule: RunSchedule, path: str | Path) -> None:
    """Draw a run's schedule, and save the figure at `path`."""
    from igo_timm.report._figures import plot_panels

    plot_panels(schedule_panels(run_schedule), path, title=run_schedule.headline, columns=2)


def schedule_panels(run_schedule: RunSchedule) -> list[Panel]:
    """Build a panel for each setting that the run changes, against samples and beside the baseline's."""
    plan, forecast = run_schedule.plan, run_schedule.forecast

    def line(label: str, timeline: Timeline, value_at: Any, style: Style = "steps") -> Series:
        starts = _drawn_starts(timeline)
        values = [value_at(start) for start in starts]
        return Series(label, [*starts, timeline.total_samples], [*values, values[-1]], style=style)

    def stages(name: str, label: str = "this run", style: Style = "steps") -> Series:
        return line(label, run_schedule.timeline, lambda start: getattr(plan.stage_at(start), name), style)

    baseline = line("baseline", run_schedule.baseline, run_schedule.baseline.batches.at, "dashed_steps")
    panels = [Panel("Samples", "Batch size", [stages("batch_size"), baseline])]
    if not math.isnan(plan[0].lr):
        rates = [line("this run", run_schedule.timeline, run_schedule.lr_at)]
        rates += [line("baseline", run_schedule.baseline, forecast.lr_at, "dashed_steps")] if forecast else []
        panels.append(Panel("Samples", "Learning rate", rates))
    if run_schedule.sets_rates:
        noise = [stages("delta"), stages("target", "target", "dashed_steps")]
        panels += [
            Panel("Samples", "Momentum", [stages("momentum")]),
            Panel("Samples", "Degree of smoothing δ", noise),
        ]
    return panels


def _drawn_starts(timeline: Timeline) -> list[int]:
    """Choose the samples at which to draw a curve.

    They are evenly spaced, with each change of the batch size, and more at the start for a short warm-up.
    """
    total, changes = timeline.total_updates, timeline.batches.starts
    numbers = _spaced(total, _DRAWN_UPDATES) | {int(total ** (step / 200)) - 1 for step in range(200)}
    return sorted(
        {*map(timeline.start_of, numbers), *(changes[at] for at in _spaced(len(changes), _DRAWN_UPDATES))}
    )


def _spaced(count: int, most: int) -> set[int]:
    """Return up to `most` evenly spaced indices under `count`, the first and the last among them."""
    return {round(step * (count - 1) / (most - 1)) for step in range(most if count else 0)}
