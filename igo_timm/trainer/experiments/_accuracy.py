"""Makes the summaries that compare accuracy: by training curves, and against batch size."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from operator import attrgetter, itemgetter
from typing import Any

from igo_timm.report._columns import added_columns
from igo_timm.report._history import own_history
from igo_timm.report._panels import (
    MAX_ADDED_PANELS,
    Panel,
    Series,
    by_epoch,
    curve_panels,
    is_number,
    last_quarter,
    mean_and_spread,
)
from igo_timm.report._tables import Rows, for_reading
from igo_timm.trainer.experiments._grid import file_name
from igo_timm.trainer.experiments._outcomes import RunOutcome, at_real_batch_sizes, grouped
from igo_timm.trainer.experiments._summary import Summary

_RESULTS = ("eval_top1", "train_loss", "updates", "seconds")
_NOTE = (
    "Results are those of the last epoch: the mean ± the sample standard deviation over the seeds that "
    "finished. A run that diverged is counted under diverged, and is in no mean and no figure."
)


def summarise_curves(outcomes: Sequence[RunOutcome]) -> Summary:
    """Summarise a grid as a table and training curves, with a figure per group and a line per label."""
    figures, overview, by_updates, rows = {}, [], [], []
    for group, members in grouped(outcomes, attrgetter("run.group")).items():
        lines = {}
        for label, seeds in grouped(members, attrgetter("run.label")).items():
            rows.append({"group": group, "label": label, **_results(seeds)})
            finished = _finished(seeds)
            # Draw only one unfinished seed, since a mean of curves that end at different epochs would jump.
            begun = [outcome.metrics for outcome in seeds if not outcome.ended][:1]
            lines[f"{label} (unfinished)" if begun and not finished else label] = finished or begun
        panels = [replace(panel, title=group) for panel in curve_panels(lines)]
        figures[f"curves-{file_name(group)}"] = panels
        accuracy, loss, *_ = panels
        overview += [accuracy, last_quarter(accuracy), loss]
        series = [_by_updates(label, seeds) for label, seeds in lines.items()]
        by_updates.append(replace(accuracy, x_label="Updates", series=series))
    return _summary(outcomes, rows, {"accuracy": overview, "updates": by_updates, **figures}, [])


def _by_updates(label: str, seeds: Sequence[Rows]) -> Series:
    """Build the line of mean accuracy against the number of updates made."""
    updates, accuracy = (by_epoch(label, seeds, key) for key in ("updates", "eval_top1"))
    done = dict(zip(updates.x, accumulate(count or 0 for count in updates.y), strict=True))
    return replace(accuracy, x=[done.get(epoch, 0) for epoch in accuracy.x])


def summarise_batch_sweep(outcomes: Sequence[RunOutcome]) -> Summary:
    """Summarise a grid as a table and plots of final accuracy and loss by batch size, a line per group."""
    sized, notes = at_real_batch_sizes(outcomes)
    rows = [
        {"group": group, "batch_size": batch_size, **_results(seeds)}
        for (group, batch_size), seeds in grouped(sized, attrgetter("run.group", "run.batch_size")).items()
    ]
    panels = [
        Panel("Batch size", "Evaluation accuracy (%)", against_batch(rows, "eval_top1"), log_x=True),
        Panel("Batch size", "Training loss", against_batch(rows, "train_loss"), log_x=True, log_y=True),
    ]
    for name in added_by_callbacks(sized)[:MAX_ADDED_PANELS]:
        panels.append(Panel("Batch size", name, against_batch(rows, name), log_x=True))
    return _summary(outcomes, rows, {"accuracy": panels}, notes)


def against_batch(rows: Rows, key: str) -> list[Series]:
    """Build one line for each group of rows, of the column `key` against the batch size."""
    series = []
    for group, own in grouped(rows, itemgetter("group")).items():
        own.sort(key=itemgetter("batch_size"))
        means, spreads = ([row.get(name) for row in own] for name in (key, f"{key}_std"))
        series.append(Series(group, [row["batch_size"] for row in own], means, spreads, "points"))
    return series


def run_columns(outcome: RunOutcome) -> dict[str, Any]:
    """Return the columns that identify a run in a table: its group, label and seed."""
    return {"group": outcome.run.group, "label": outcome.run.label, "seed": outcome.run.seed}


def final_results(metrics: Rows) -> dict[str, Any]:
    """Return a run's totals and last scores, and the numbers that a callback added to its last epoch."""
    results = own_history(metrics).results()
    return {key: results[key] for key in ("epochs", *_RESULTS, *added_columns(metrics))}


def added_by_callbacks(outcomes: Sequence[RunOutcome]) -> list[str]:
    return added_columns(row for outcome in outcomes for row in outcome.metrics)


def summarised(rows: Rows, *keys: str) -> dict[str, float | None]:
    """Return the mean of each key, and under `<key>_std` its standard deviation.

    Both are None unless every row has a finite value, since a mean of the others would hide the gap.
    """
    summary = {}
    for key in keys:
        values = [row.get(key) for row in rows]
        summary[key], summary[f"{key}_std"] = mean_and_spread(values if all(map(is_number, values)) else [])
    return summary


def _finished(seeds: Sequence[RunOutcome]) -> list[Rows]:
    return [outcome.metrics for outcome in seeds if outcome.ended and outcome.diverged is None]


def _results(seeds: Sequence[RunOutcome]) -> dict[str, Any]:
    """Return one setting's row of a table: its counts of seeds, and its results over those that finished."""
    finished = [final_results(metrics) for metrics in _finished(seeds)]
    ended = sum(outcome.ended for outcome in seeds)
    means = summarised(finished, *_RESULTS, *added_by_callbacks(seeds))
    return {"seeds": ended, "diverged": ended - len(finished), **means}


def _summary(
    outcomes: Sequence[RunOutcome], rows: Rows, figures: dict[str, list[Panel]], notes: list[str]
) -> Summary:
    ended = [each for each in outcomes if each.ended]
    runs = [{**run_columns(each), **final_results(each.metrics), "diverged": each.diverged} for each in ended]
    curves = [{**run_columns(outcome), **row} for outcome in outcomes for row in outcome.metrics]
    data = {"summary": rows, "runs": runs, "curves": curves}
    return Summary({"Results": for_reading(rows)}, data, figures, [_NOTE, *notes])
