"""Describes figures as plain data, so that only drawing them needs matplotlib."""

import math
import statistics
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from igo_timm.report._columns import added_columns
from igo_timm.report._tables import Rows

MAX_ADDED_PANELS = 11  # A callback may add a number for each layer. The tables hold them all.
Style = Literal["line", "dashed", "steps", "dashed_steps", "points", "dots", "crosses", "triangles"]


@dataclass(frozen=True)
class Series:
    """The points of one line in a plot. Lines with the same `label` get the same colour.

    None in `y` leaves a gap. `spread` is drawn above and below the line.
    """

    label: str
    x: Sequence[float]
    y: Sequence[float | None]
    spread: Sequence[float | None] | None = None
    style: Style = "line"


@dataclass(frozen=True)
class Panel:
    """One plot of a figure, with its lines and the labels of its axes.

    `key` is a small remark above the plot, such as what its line styles mean.
    """

    x_label: str
    y_label: str
    series: Sequence[Series]
    title: str = ""
    log_x: bool = False
    log_y: bool = False
    key: str = ""


def is_number(value: Any) -> bool:
    """Tell whether a value is a finite int or float."""
    return isinstance(value, int | float) and math.isfinite(value)


def mean_and_spread(values: Iterable[Any]) -> tuple[float | None, float | None]:
    """Return the mean and sample standard deviation of the finite values, each None if there are too few."""
    numbers = [value for value in values if is_number(value)]
    return (
        statistics.fmean(numbers) if numbers else None,
        statistics.stdev(numbers) if len(numbers) > 1 else None,
    )


def curve_panels(groups: Mapping[str, Sequence[Rows]]) -> list[Panel]:
    """Return the panels that plot accuracy, losses, settings and a callback's numbers by epoch.

    `groups` maps each line's label to the metrics of one or more seeds, which are shown as mean and spread.
    """

    def curves(key: str, style: Style = "line") -> list[Series]:
        return [by_epoch(label, seeds, key, style) for label, seeds in groups.items()]

    def added_style(name: str) -> Style:
        return "line" if all(name in row for row in every_row) else "points"

    every_row = [row for seeds in groups.values() for rows in seeds for row in rows]
    added = added_columns(every_row)
    realised = [series for series in curves("realised_delta", "dots") if any(map(is_number, series.y))]
    noise_key = "line: planned, dots: realised" if realised else ""
    return [
        Panel("Epoch", "Evaluation accuracy (%)", curves("eval_top1")),
        Panel("Epoch", "Training loss", curves("train_loss"), log_y=True),
        Panel("Epoch", "Evaluation loss", curves("eval_loss"), log_y=True),
        Panel("Epoch", "Degree of smoothing δ", curves("delta") + realised, log_y=True, key=noise_key),
        Panel("Epoch", "Learning rate", curves("lr")),
        Panel("Epoch", "Momentum", curves("momentum")),
        Panel("Epoch", "Batch size", curves("batch_size"), log_y=True),
        *(Panel("Epoch", name, curves(name, added_style(name))) for name in added[:MAX_ADDED_PANELS]),
    ]


def last_quarter(panel: Panel) -> Panel:
    """Return a copy of a panel that shows only the last quarter of its x range, to enlarge the runs' ends."""
    start = math.floor(0.75 * max((x for series in panel.series for x in series.x), default=0))
    shortened = []
    for series in panel.series:
        first = bisect_left(series.x, start)
        spread = series.spread and series.spread[first:]
        shortened.append(replace(series, x=series.x[first:], y=series.y[first:], spread=spread))
    return replace(panel, series=shortened, key="the last quarter")


def by_epoch(label: str, seeds: Sequence[Rows], key: str, style: Style = "line") -> Series:
    """Build the line of the metric `key` against the epoch, as its mean and spread over the seeds."""
    values: dict[float, list[Any]] = {}
    for rows in seeds:
        for row in rows:
            if is_number(row.get(key)):
                # A stored epoch counts from 0, and a reader from 1.
                done = row["epochs_done"] if "epochs_done" in row else row["epoch"] + 1
                values.setdefault(done, []).append(row[key])
    epochs = sorted(values)
    summaries = [mean_and_spread(values[epoch]) for epoch in epochs]
    return Series(label, epochs, [mean for mean, _ in summaries], [spread for _, spread in summaries], style)
