"""Defines an experiment, which is a grid's runs, and writes the pages that show its results so far."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from igo_timm._errors import IGOError
from igo_timm.report._tables import Rows
from igo_timm.trainer.experiments._accuracy import summarise_batch_sweep, summarise_curves
from igo_timm.trainer.experiments._critical_batch import check_critical_run, summarise_critical_batch
from igo_timm.trainer.experiments._grid import GridRun
from igo_timm.trainer.experiments._outcomes import RunOutcome, condition_notes, precisions_used, read_outcome
from igo_timm.trainer.experiments._smoothing import summarise_smoothing
from igo_timm.trainer.experiments._summary import Summary

SUMMARIES: dict[str, Callable[[Sequence[RunOutcome]], Summary]] = {
    "curves": summarise_curves,
    "batch_sweep": summarise_batch_sweep,
    "critical_batch": summarise_critical_batch,
    "smoothing": lambda outcomes: summarise_smoothing(),
}
_SMOOTHING_PAGES = 10  # The smoothing page takes at most as long to make as this many others.
_NEEDED_SETTINGS = {
    "batch_sweep": ("batch_size",),
    "critical_batch": ("batch_size", "opt", "lr", "momentum", "stop_grad_norm", "stop_after_epochs"),
}


@dataclass(frozen=True)
class Experiment:
    """A grid's runs, with the `kind` of summary to make of them and the folder that it goes in."""

    kind: str
    folder: Path
    description: str
    caption: str = ""
    runs: Sequence[GridRun] = ()
    departures: Rows = ()

    def check(self) -> None:
        """Refuse runs whose settings are invalid or do not suit this summary, before any is trained."""
        runs = [run for run in self.runs if run.seed == self.runs[0].seed]
        needed = _NEEDED_SETTINGS.get(self.kind, ())
        for run in runs:
            checked = run.checked()
            if missing := [name for name in needed if run.settings.get(name) is None]:
                raise IGOError(f"the {self.kind} summary needs each run to set {', '.join(missing)}")
            if self.kind == "critical_batch":
                check_critical_run(checked)
        if needed and len({(run.group, run.batch_size) for run in runs}) < len(runs):
            raise IGOError(f"the {self.kind} summary takes one run per group and batch_size; use more groups")

    def summary(self, outcomes: Sequence[RunOutcome]) -> Summary:
        """Summarise these outcomes, with notes on unfinished runs and on departures from the paper."""
        shown = [each for each in outcomes if each.ended or (each.metrics and self.kind == "curves")]
        summary = SUMMARIES[self.kind](shown) if shown or not self.runs else Summary({})
        left = [
            {"run": each.run.name, "epochs saved": len(each.metrics), "of": each.run.settings["epochs"]}
            for each in outcomes
            if not each.ended
        ]
        notes = [f"Unfinished: {len(left)} of {len(outcomes)} runs, which are in no result."] if left else []
        notes += condition_notes(outcomes)
        precision = precisions_used(outcomes)
        tables = {**summary.tables, "Departures from paper scale": self._departures_as_run(precision)}
        if shown:
            tables["Unfinished"] = left
        summary = replace(summary, tables=tables, notes=[*notes, *summary.notes])
        caption = f"{self.caption} It ran in {precision}." if precision else self.caption
        return replace(summary, description=self.description, caption=caption)

    def _departures_as_run(self, precision: str) -> Rows:
        """List the settings that differ from paper scale, with the precision that the runs really took."""
        rows = [
            {**row, "here": precision} if precision and row["setting"] == "precision" else row
            for row in self.departures
        ]
        return [row for row in rows if row["here"] != row["paper scale"]]


@dataclass
class Pages:
    """Writes the summary page of each of a command's experiments.

    With `folders`, the page in `output` gathers theirs, also those that another command wrote.
    `other_networks` gives the model of each folder whose experiment this command leaves out for its network.
    """

    experiments: Sequence[Experiment]
    output: Path
    folders: Sequence[Path]
    description: str
    other_networks: Mapping[Path, str] = field(default_factory=dict)
    slowest: float = 4.0  # The seconds that a page is taken to need, until one has needed more.
    _table: Rows = ()

    def publish(self, until: float, finished_only: bool = False) -> Rows:
        """Bring the summary pages up to date, and return the table to print: the results, or the progress.

        Of several experiments, one is skipped if its page would not be written by the monotonic time `until`.
        `finished_only` skips those with unfinished runs.
        """
        try:
            with FileLock(self.output / ".pages.lock"):  # Or one shard's page could replace a newer one.
                progress = [self._publish(each, until, finished_only) for each in self.experiments]
                if not self.folders:
                    return self._table
                progress += [
                    {"experiment": folder.name, "note": f"not run: it needs --model {model}"}
                    for folder, model in self.other_networks.items()
                    if not (folder / "summary.md").exists()
                ]
                sections = [_section(folder) for folder in self.folders if (folder / "summary.md").exists()]
                page = Summary({"Progress": progress}, sections=sections, description=self.description)
                page.update(self.output)
                return progress
        except OSError as error:
            raise IGOError(f"cannot write the summary in {self.output}: {error.strerror or error}") from error

    def _publish(self, experiment: Experiment, until: float, finished_only: bool) -> dict[str, Any]:
        """Update one experiment's page, unless it is to be skipped, and return its row of progress."""
        start, outcomes = time.monotonic(), [read_outcome(run) for run in experiment.runs]
        left = sum(not outcome.ended for outcome in outcomes)
        row = {"experiment": experiment.folder.name, "runs": len(outcomes), "unfinished": left}
        if self.folders and not outcomes and (experiment.folder / "summary.md").exists():
            return row  # A page without runs never changes, and takes long to compute.
        expected_seconds = self.slowest * (1 if outcomes else _SMOOTHING_PAGES)
        late = self.folders and start + expected_seconds > until
        if (finished_only and left) or late:
            return row | {"note": "its section may be missing or behind"}
        summary = experiment.summary(outcomes)
        summary.update(experiment.folder)
        has_results = left < len(outcomes) or not outcomes
        self._table = next(iter(summary.tables.values())) if has_results else [row]
        if outcomes:
            self.slowest = max(self.slowest, time.monotonic() - start)
        return row


def _section(folder: Path) -> str:
    """Return the summary.md in `folder`, with its headings and image links adapted to the parent's page."""
    text = re.sub(r"(?m)^#", "##", (folder / "summary.md").read_text("utf-8").strip())
    return re.sub(r"(?m)^(!\[.*\]\()", rf"\g<1>{folder.name}/", text)
