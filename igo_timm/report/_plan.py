"""A run's schedule as a table and as a figure, for a log, a preview or a model card."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from igo_timm.plan._plan import Plan
from igo_timm.plan._run_schedule import RunSchedule
from igo_timm.plan._timeline import Timeline
from igo_timm.report._panels import Panel, Series, Style
from igo_timm.report._tables import Rows, text_table

_DRAWN_UPDATES = 1500  # More than a panel has pixels across.
_EXCERPT_STAGES = 21
_Curve = tuple[str, str, Style]  # A field of `Stage`, its label and its style.


class _View(NamedTuple):
    """The parts of a run's stages that tables and figures show, beside batch sizes and learning rates.

    Attributes:
        columns: The fields of `Stage` that get a column in the table.
        panels: The label and the curves of each further panel in the figure.
        whole_table: The most stages that a preview lists without leaving any out.
    """

    columns: tuple[str, ...]
    panels: dict[str, list[_Curve]]
    whole_table: int


_PAPER_VIEW = _View(
    columns=("stage", "momentum", "delta"),
    panels={
        "Momentum": [("momentum", "this run", "steps")],
        "Degree of smoothing δ": [("delta", "this run", "steps"), ("target", "target", "dashed_steps")],
    },
    whole_table=200,
)
_USER_VIEW = _View(columns=(), panels={}, whole_table=_EXCERPT_STAGES)


def _view_of(run_schedule: RunSchedule) -> _View:
    """Choose what to show of a run. Only the paper's plans decide a momentum and a noise δ."""
    return _PAPER_VIEW if run_schedule.sets_rates else _USER_VIEW


def preview_text(run_schedule: RunSchedule) -> str:
    """Describe a run's schedule as `schedule_text` does, with the longer table of `igo-timm plan`."""
    whole_table = _view_of(run_schedule).whole_table
    fits = len(run_schedule.plan) <= whole_table
    return schedule_text(run_schedule, whole_table if fits else _EXCERPT_STAGES)


def schedule_text(run_schedule: RunSchedule, most: int = 12) -> str:
    """Describe a run's schedule as text: its headline, a table, and its notes.

    The table has up to `most` stages, and also the updates at the peak rate and at the end.
    """
    plan, timeline, forecast = run_schedule.plan, run_schedule.timeline, run_schedule.forecast
    _, resumed_at = timeline.origin
    ahead = [index for index, start in enumerate(plan.starts) if start >= resumed_at]
    shown = {ahead[place] for place in _spaced(len(ahead), most)}
    if plan.lr_takes_over is not None:
        shown.add(plan.lr_takes_over)
    positions = {plan.starts[index] for index in shown} | {resumed_at}
    if forecast is not None:
        last_update = timeline.total_updates - 1
        peak_update = min(timeline.count_before(forecast.peak_position), last_update)
        positions |= {timeline.start_of(peak_update), timeline.start_of(last_update)}

    stage_columns = _view_of(run_schedule).columns
    rows = [_row(run_schedule, at, stage_columns) for at in sorted(positions) if at < timeline.total_samples]
    filled = {name for row in rows for name, value in row.items() if value is not None}
    table = text_table([{name: value for name, value in row.items() if name in filled} for row in rows])
    lines = [run_schedule.headline, table]
    if len(shown) < len(ahead):
        lines.append(f"The table shows {len(shown)} of the {len(ahead):,} stages.")
    return "\n".join([*lines, *plan.notes])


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
    stages = "1 stage" if len(plan) == 1 else f"{len(plan)} stages"
    return f"{stages}: {', '.join(parts)}"


def _row(run_schedule: RunSchedule, position: int, stage_columns: Sequence[str]) -> dict[str, Any]:
    """Build the table's row for the update at `position`, with None for what does not apply to this run."""
    timeline, plan, forecast = run_schedule.timeline, run_schedule.plan, run_schedule.forecast
    stage, lr = plan.stage_at(position), run_schedule.lr_at(position)
    of_stage = {name: getattr(stage, name) for name in stage_columns}
    has_epochs = timeline.total_samples > timeline.epoch_samples
    return {
        "stage": of_stage.get("stage"),
        "update": timeline.count_before(position) + 1,
        "epoch": position // timeline.epoch_samples + 1 if has_epochs else None,
        "% done": 100 * position // timeline.total_samples,
        "batch_size": stage.batch_size,
        "baseline lr": forecast.lr_at(position) if forecast and run_schedule.rate_power else None,
        "lr": None if math.isnan(lr) else lr,
        "momentum": of_stage.get("momentum"),
        "delta": of_stage.get("delta"),
        "note": "lr takes over" if stage.stage == plan.lr_takes_over else None,
    }


def plot_schedule(run_schedule: RunSchedule, path: str | Path) -> None:
    """Draw a run's schedule, and save the figure at `path`."""
    from igo_timm.report._figures import plot_panels

    plot_panels(schedule_panels(run_schedule), path, title=run_schedule.headline, columns=2)


def schedule_panels(run_schedule: RunSchedule) -> list[Panel]:
    """Build a panel for each setting that the run changes, against samples and beside the baseline's."""
    plan, forecast = run_schedule.plan, run_schedule.forecast

    def line(
        label: str, timeline: Timeline, value_at: Callable[[int], float], style: Style = "steps"
    ) -> Series:
        starts = _drawn_starts(timeline)
        values = [value_at(start) for start in starts]
        return Series(label, [*starts, timeline.total_samples], [*values, values[-1]], style=style)

    def stages(name: str, label: str = "this run", style: Style = "steps") -> Series:
        return line(label, run_schedule.timeline, lambda start: getattr(plan.stage_at(start), name), style)

    baseline = line("baseline", run_schedule.baseline, run_schedule.baseline.batches.at, "dashed_steps")
    panels = [Panel("Samples", "Batch size", [stages("batch_size"), baseline])]
    if not math.isnan(plan[0].lr):
        rates = [line("this run", run_schedule.timeline, run_schedule.lr_at)]
        if forecast:
            rates.append(line("baseline", run_schedule.baseline, forecast.lr_at, "dashed_steps"))
        panels.append(Panel("Samples", "Learning rate", rates))
    for label, curves in _view_of(run_schedule).panels.items():
        panels.append(Panel("Samples", label, [stages(*curve) for curve in curves]))
    return panels


def _drawn_starts(timeline: Timeline) -> list[int]:
    """Choose the samples at which to draw a curve.

    They are evenly spaced, with each change of the batch size, and more at the start for a short warm-up.
    """
    total, changes = timeline.total_updates, timeline.batches.starts
    numbers = _spaced(total, _DRAWN_UPDATES) | {int(total ** (step / 200)) - 1 for step in range(200)}
    drawn_changes = {changes[index] for index in _spaced(len(changes), _DRAWN_UPDATES)}
    return sorted({timeline.start_of(number) for number in numbers} | drawn_changes)


def _spaced(count: int, most: int) -> set[int]:
    """Return up to `most` evenly spaced indices under `count`, the first and the last among them."""
    if not count:
        return set()
    return {round(step * (count - 1) / (most - 1)) for step in range(most)}
