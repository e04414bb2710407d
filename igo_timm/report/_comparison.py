"""Comparing runs: the table of their last epochs, and their accuracy against updates."""

from collections.abc import Mapping, Sequence
from typing import Any

from igo_timm.report._panels import Panel, Series, mean_and_spread
from igo_timm.report._tables import Rows

# How many digits of each result a reader can use.
_RESULTS = {"eval_top1": ".2f", "train_loss": ".4g", "updates": ".0f", "seconds": ".0f"}


def final_results(metrics: Rows) -> dict[str, Any]:
    """A run's last epoch, never its best, with the updates and seconds of all its epochs."""
    last = metrics[-1] if metrics else {}
    totals = {key: sum(row.get(key) or 0 for row in metrics) for key in ("updates", "seconds")}
    return {"epochs": len(metrics), **{key: last.get(key) for key in ("eval_top1", "train_loss")}, **totals}


def results_over_seeds(seeds: Sequence[Rows]) -> dict[str, Any]:
    """The mean of each of `final_results`, and beside it, under `<name>_std`, its standard deviation."""
    results = [final_results(metrics) for metrics in seeds]
    return {name: value for key in _RESULTS for name, value in summarised(key, results).items()}


def summarised(key: str, rows: Rows) -> dict[str, float | None]:
    mean, spread = mean_and_spread(row.get(key) for row in rows)
    return {key: mean, f"{key}_std": spread}


def for_reading(rows: Rows, **formats: str) -> list[dict[str, Any]]:
    """Rows for a table: results rounded, and each `<name>_std` joined to its mean as "mean ± std"."""
    formats = _RESULTS | formats

    def cell(row: Mapping[str, Any], key: str) -> Any:
        if key not in formats or row[key] is None:
            return row[key]
        spread = row.get(f"{key}_std")
        mean = format(row[key], formats[key])
        return mean if spread is None else f"{mean} ± {format(spread, formats[key].replace('4g', '2g'))}"

    return [{key: cell(row, key) for key in row if not key.endswith("_std")} for row in rows]


def updates_panel(groups: Mapping[str, Sequence[Rows]], title: str = "") -> Panel:
    """Accuracy against the updates made so far, as the mean and spread over each label's seeds."""
    series = []
    for label, seeds in groups.items():
        made, updates, accuracy = 0.0, [], []
        for epoch in zip(*seeds, strict=False):
            made += summarised("updates", epoch)["updates"] or 0
            updates.append(made)
            accuracy.append(mean_and_spread(row.get("eval_top1") for row in epoch))
        series.append(Series(label, updates, [mean for mean, _ in accuracy], [std for _, std in accuracy]))
    return Panel("Updates", "Evaluation accuracy (%)", series, title)
