"""What a run recorded, in one form for our trainer, timm's script and Transformers' Trainer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from igo_timm.report._comparison import for_reading
from igo_timm.report._panels import Panel, Series, is_number
from igo_timm.report._tables import Rows

_AXES = ("samples", "updates", "seconds")
_SCORES = {
    "eval_top1": "Evaluation accuracy (%)",
    "eval_loss": "Evaluation loss",
    "train_loss": "Training loss",
}


@dataclass
class History:
    """What a run logged.

    Attributes:
        rows: In order, under the names of metrics.jsonl. Each has `epochs_done`, and where they are known
            `samples_done`, `updates_done` and `seconds_done`, all counted from the run's start.
        state: "finished", "unfinished" or "diverged"; None if the files do not say.
        notes: What a reader must know of these figures, as sentences.
    """

    rows: list[dict[str, Any]]
    state: str | None
    notes: list[str] = field(default_factory=list)

    def results(self) -> dict[str, Any]:
        """The last of each score, never the best, and how far the run came."""
        last = (
            self.rows[-1] if self.rows else dict.fromkeys(("epochs_done", *(f"{a}_done" for a in _AXES)), 0)
        )
        scores = {key: value for row in self.rows for key, value in row.items() if key in _SCORES}
        return {
            "epochs": last["epochs_done"],
            **{key: scores.get(key) for key in ("eval_top1", "train_loss")},
            **{axis: last.get(f"{axis}_done") for axis in ("updates", "seconds")},
            "state": self.state,
            "eval_loss": scores.get("eval_loss"),
            "samples": last.get("samples_done"),
        }


def own_history(metrics: Rows, state: str | None) -> History:
    """From the rows of metrics.jsonl, which count each epoch by itself."""
    rows: list[dict[str, Any]] = [{**row, "epochs_done": row["epoch"] + 1} for row in metrics]
    for axis in _AXES:
        done = 0
        for row in rows:
            if not is_number(row.get(axis)):
                break
            row[f"{axis}_done"] = done = done + row[axis]
    return History(rows, state)


def results_table(runs: Mapping[str, History]) -> list[dict[str, Any]]:
    """For a person: `?` marks what was not recorded. A score that no run has is left out."""
    results = [run.results() for run in runs.values()]
    scores = [key for key in _SCORES if any(row[key] is not None for row in results)]
    table = []
    for (label, run), row in zip(
        runs.items(), for_reading(results, eval_loss=".4g", samples=".0f", epochs=".4g"), strict=True
    ):
        axes = {a: "?" if row[a] is None else row[a] for a in _AXES}
        table.append(
            {"run": label, **{key: row[key] for key in ("epochs", *scores)}, **axes, "state": run.state}
        )
    return table


def run_notes(runs: Mapping[str, History]) -> list[str]:
    """Each note once, after the runs of which it holds."""
    notes = dict.fromkeys(note for run in runs.values() for note in run.notes)
    return [f"{', '.join(name for name, run in runs.items() if note in run.notes)}: {note}" for note in notes]


def comparison_panels(runs: Mapping[str, History]) -> dict[str, list[Panel]]:
    """For each score that was logged, its panels by samples, updates and time."""
    scored = [row for run in runs.values() for row in run.rows if row.keys() & _SCORES]
    counted = all("samples_done" in row for row in scored)
    longest = max(run.results()["seconds"] or 0 for run in runs.values())
    time = ("Hours", 3600) if longest >= 7200 else ("Minutes", 60) if longest >= 120 else ("Seconds", 1)
    # Epochs stand in for samples, so that no run is missing from the first column.
    axes = [
        ("samples", "Samples", 1) if counted else ("epochs", "Epochs", 1),
        ("updates", "Updates", 1),
        ("seconds", *time),
    ]
    logged = [key for key in _SCORES if any(is_number(row.get(key)) for row in scored)]
    return {key: [_panel(runs, key, *axis) for axis in axes] for key in logged or ["eval_top1"]}


def _panel(runs: Mapping[str, History], score: str, axis: str, x_label: str, unit: int) -> Panel:
    series, unknown = [], 0
    for label, run in runs.items():
        scored = [row for row in run.rows if row.get(score) is not None]
        placed = [row for row in scored if f"{axis}_done" in row]
        x = [row[f"{axis}_done"] / unit if unit > 1 else row[f"{axis}_done"] for row in placed]
        series.append(Series(label, x, [row[score] for row in placed]))
        unknown += len(placed) < len(scored)
    key = f"unknown for {unknown} of {len(runs)} runs" if unknown else ""
    return Panel(x_label, _SCORES[score], series, log_y=score == "train_loss", key=key)
