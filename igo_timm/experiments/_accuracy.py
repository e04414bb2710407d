"""The summaries that compare accuracy: by training curves, and against batch size."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from igo_timm.experiments._grid import file_name
from igo_timm.experiments._outcomes import Outcome, at_real_batch_sizes, grouped
from igo_timm.experiments._summary import Summary
from igo_timm.report._comparison import final_results, for_reading, results_over_seeds, updates_panel
from igo_timm.report._panels import Panel, Series, curve_panels
from igo_timm.report._tables import Rows

_NOTE = (
    "Results are those of the last epoch: the mean ± the sample standard deviation over the seeds that "
    "finished. A run that diverged is counted under diverged, and is in no mean and no figure."
)


def summarise_curves(outcomes: Sequence[Outcome]) -> Summary:
    """One figure of curves per group, with a line per label."""
    rows = [
        {"group": group, "label": label, **_results(seeds)}
        for (group, label), seeds in grouped(outcomes, lambda run: (run.group, run.label)).items()
    ]
    figures, overview, by_updates = {}, [], []
    for group, members in grouped(outcomes, lambda run: run.group).items():
        lines = {}
        for label, seeds in grouped(members, lambda run: run.label).items():
            finished = _finished(seeds)
            # Only one, since a mean of curves that end at different epochs would jump.
            begun = [outcome.metrics for outcome in seeds if not outcome.ended][:1]
            lines[f"{label} (unfinished)" if begun and not finished else label] = finished or begun
        panels = [replace(panel, title=group) for panel in curve_panels(lines)]
        figures[f"curves-{file_name(group)}"] = panels
        overview += panels[:2]
        by_updates.append(updates_panel(lines, group))
    figures = {"accuracy": overview, "updates": by_updates, **figures}
    return Summary({"Results": for_reading(rows)}, _data(rows, outcomes), figures, [_NOTE])


def summarise_batch_sweep(outcomes: Sequence[Outcome]) -> Summary:
    """Accuracy and loss against batch size, with a line per group."""
    sized, notes = at_real_batch_sizes(outcomes)
    rows = [
        {"group": group, "batch_size": batch_size, **_results(seeds)}
        for (group, batch_size), seeds in grouped(
            sized, lambda run: (run.group, run.settings["batch_size"])
        ).items()
    ]
    panels = [
        Panel("Batch size", "Evaluation accuracy (%)", against_batch(rows, "eval_top1"), log_x=True),
        Panel("Batch size", "Training loss", against_batch(rows, "train_loss"), log_x=True, log_y=True),
    ]
    tables = {"Results": for_reading(rows)}
    return Summary(tables, _data(rows, outcomes), {"accuracy": panels}, [_NOTE, *notes])


def against_batch(rows: Rows, key: str) -> list[Series]:
    series = []
    for group in dict.fromkeys(row["group"] for row in rows):
        own = sorted((row for row in rows if row["group"] == group), key=lambda row: row["batch_size"])
        x, y, spread = ([row[name] for row in own] for name in ("batch_size", key, f"{key}_std"))
        series.append(Series(group, x, y, spread, "points"))
    return series


def run_columns(outcome: Outcome) -> dict[str, Any]:
    return {"group": outcome.run.group, "label": outcome.run.label, "seed": outcome.run.seed}


def _finished(seeds: Sequence[Outcome]) -> list[Rows]:
    return [outcome.metrics for outcome in seeds if outcome.ended and outcome.diverged is None]


def _results(seeds: Sequence[Outcome]) -> dict[str, Any]:
    finished, ended = _finished(seeds), sum(outcome.ended for outcome in seeds)
    return {"seeds": ended, "diverged": ended - len(finished), **results_over_seeds(finished)}


def _data(rows: Rows, outcomes: Sequence[Outcome]) -> dict[str, Rows]:
    return {
        "summary": rows,
        "runs": [
            {**run_columns(outcome), **final_results(outcome.metrics), "diverged": outcome.diverged}
            for outcome in outcomes
            if outcome.ended
        ],
        "curves": [{**run_columns(outcome), **row} for outcome in outcomes for row in outcome.metrics],
    }
