"""Holds a run's logged metrics in one form for all training loops, and compares runs by them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from igo_timm.report._columns import added_columns
from igo_timm.report._panels import Panel, Series, is_number
from igo_timm.report._tables import Rows, for_reading

_AXES = ("samples", "updates", "seconds")
_SCORES = {
    "eval_top1": "Evaluation accuracy (%)",
    "eval_loss": "Evaluation loss",
    "train_loss": "Training loss",
}


@dataclass
class History:
    """The metrics that one run logged, with its state and notes on what it did not record.

    The rows use the keys of metrics.jsonl. `epochs_done`, and any other `*_done`, counts from the run's
    start.
    """

    rows: list[dict[str, Any]]
    state: str | None  # Finished, unfinished or diverged, where the files say.
    notes: list[str] = field(default_factory=list)

    def results(self) -> dict[str, Any]:
        """Return the run's last scores (not its best), its state, and its total epochs, updates and time."""
        last = self.rows[-1] if self.rows else {f"{axis}_done": 0 for axis in ("epochs", *_AXES)}
        scores = {key: value for row in self.rows for key, value in row.items() if key in _SCORES}
        return {
            "epochs": last["epochs_done"],
            **{key: scores.get(key) for key in ("eval_top1", "train_loss")},
            **{axis: last.get(f"{axis}_done") for axis in ("updates", "seconds")},
            "state": self.state,
            "eval_loss": scores.get("eval_loss"),
            "samples": last.get("samples_done"),
            **self.added_results(),
        }

    def added_results(self) -> dict[str, Any]:
        """Return the last row's value of each number that a callback added, or None if that row lacks it."""
        return {name: self.rows[-1].get(name) for name in added_columns(self.rows)}


def own_history(metrics: Rows, state: str | None = None) -> History:
    """Build a `History` from the rows of our trainer's metrics.jsonl, by adding running totals to them."""
    rows: list[dict[str, Any]] = [{**row, "epochs_done": row["epoch"] + 1} for row in metrics]
    for axis in _AXES:
        done = 0
        for row in rows:
            if not is_number(row.get(axis)):
                break
            done += row[axis]
            row[f"{axis}_done"] = done
    return History(rows, state)


def results_table(runs: Mapping[str, History]) -> list[dict[str, Any]]:
    """Build the table that compares runs, with one row of rounded final results for each.

    `?` marks a total that was not recorded. A score that no run has is left out.
    """
    rows = for_reading([{"run": label, **run.results()} for label, run in runs.items()])
    scores = [key for key in _SCORES if any(row[key] for row in rows)]
    added = dict.fromkeys(name for run in runs.values() for name in run.added_results())
    return [
        {
            "run": row["run"],
            "epochs": row["epochs"] or "",
            **{key: row[key] or "" for key in scores},
            **{name: row.get(name) for name in added},
            **{axis: row[axis] or "?" for axis in _AXES},
            "state": row["state"] or "",
        }
        for row in rows
    ]


def run_notes(runs: Mapping[str, History]) -> list[str]:
    """Return each distinct note of the runs once, prefixed by the names of the runs that it applies to."""
    notes = dict.fromkeys(note for run in runs.values() for note in run.notes)
    return [f"{', '.join(name for name, run in runs.items() if note in run.notes)}: {note}" for note in notes]


def comparison_panels(runs: Mapping[str, History]) -> list[Panel]:
    """Return three panels for each logged score, which plot all runs by samples, by updates and by time."""
    scored = [row for run in runs.values() for row in run.rows if row.keys() & _SCORES]
    # If any run's samples are unknown, the first column plots epochs, so that no run is missing from it.
    axes = ("samples" if all("samples_done" in row for row in scored) else "epochs", "updates", "seconds")
    logged = [key for key in _SCORES if any(is_number(row.get(key)) for row in scored)]
    return [_panel(runs, key, axis) for key in logged or ["eval_top1"] for axis in axes]


def _panel(runs: Mapping[str, History], score: str, axis: str) -> Panel:
    """Build the panel that plots one score of every run against an axis such as `updates`."""
    series, unknown = [], 0
    for label, run in runs.items():
        scored = [row for row in run.rows if row.get(score) is not None]
        placed = [row for row in scored if f"{axis}_done" in row]
        series.append(Series(label, [row[f"{axis}_done"] for row in placed], [row[score] for row in placed]))
        if len(placed) < len(scored):
            unknown += 1
    key = f"unknown for {unknown} of {len(runs)} runs" if unknown else ""
    return Panel(axis.title(), _SCORES[score], series, log_y=score == "train_loss", key=key)
