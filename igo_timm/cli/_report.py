"""Implements `igo-timm report`, which compares any runs by their curves and a table."""

import argparse
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from igo_timm._errors import IGOError
from igo_timm.cli._yaml import read_yaml
from igo_timm.report._history import History, comparison_panels, own_history, results_table, run_notes
from igo_timm.report._panels import curve_panels
from igo_timm.report._tables import Rows, printable, text_table
from igo_timm.report._timm_output import ARGS_FILE, SUMMARY_FILE, timm_history
from igo_timm.report._trainer_state import STATE_FILE, state_files, trainer_history
from igo_timm.trainer._folder import is_finished, read_config
from igo_timm.trainer.experiments._outcomes import OUTCOME_FILE, checked_metrics, read_record
from igo_timm.trainer.experiments._summary import Summary, check_unused, output_folder

MAX_RUNS = 20  # Beyond this, two runs would share a colour.
_RECEIPT = ".igo-timm-report.sha256"  # The checksums of the files that a folder's last report wrote.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    runs = f"a run's folder (ours, train.py's or Trainer's), or its {SUMMARY_FILE} or {STATE_FILE}"
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help=runs)
    parser.add_argument("--output", default="runs/report", help="where to write (default: %(default)s)")


def run(args: argparse.Namespace) -> None:
    paths = list(dict.fromkeys(path.resolve() for path in args.runs))
    output = output_folder(args.output)
    if len(paths) > MAX_RUNS:
        raise IGOError(f"a report can tell at most {MAX_RUNS} runs apart, not {len(paths)}")
    check_unused(output)
    runs = {label: _read(path) for label, path in zip(_labels(paths), paths, strict=True)}
    table, notes, panels = results_table(runs), run_notes(runs), comparison_panels(runs)
    curves = curve_panels({label: [run.rows] for label, run in runs.items()})
    summary = Summary(
        {"Last epoch": table},
        {
            "summary": [{"run": label, **run.results()} for label, run in runs.items()],
            "curves": [{"run": label, **row} for label, run in runs.items() for row in run.rows],
        },
        {
            "comparison": panels,
            "curves": [panel for panel in curves if any(series.x for series in panel.series)] or curves,
            "updates": [panel for panel in panels if panel.x_label == "Updates"][:1],
        },
        notes,
        description="Runs",
    )
    try:
        _write_over_only_ours(summary, output)
    except OSError as error:
        raise IGOError(f"cannot write the report in {output}: {error}") from error
    print(text_table(table), "", *map(printable, notes), f"The report is {output / 'summary.md'}.", sep="\n")


def _write_over_only_ours(summary: Summary, folder: Path) -> None:
    """Write the report into `folder`. Refuse to replace any file but an earlier report's unedited ones."""

    def checksum(file: Path) -> bytes:
        return f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.name}\n".encode()

    receipt, files = folder / _RECEIPT, [folder / name for name in summary.files]
    written = receipt.read_bytes() if receipt.exists() else b""
    for file in filter(os.path.lexists, files):
        if checksum(file) not in written:
            raise IGOError(f"{file} would be replaced, and is not as a report left it; change --output")
    try:
        summary.write(folder)
    finally:  # A report that was interrupted can be made again.
        receipt.write_bytes(b"".join(checksum(file) for file in files if file.exists()))


def _read(path: Path) -> History:
    """Read a run's history from a folder or a file, whichever training loop wrote it."""
    if not path.exists():
        raise IGOError(f"{path} is not a run: it does not exist")
    if path.is_file() and path.suffix.lower() == ".csv":
        return _read_timm(path)
    if path.is_file() and path.suffix.lower() == ".json":
        return trainer_history([path])
    metrics = checked_metrics(path)  # Empty for a run that is in its first epoch, or diverged there.
    if (state := _state(path, metrics)) or metrics:
        return own_history(metrics, state)
    if files := state_files(path):
        return trainer_history(files)
    if (path / "runs").is_dir():
        raise IGOError(f"{path} is not a run; for those inside it, give {path / 'runs' / '*'}")
    if (path / SUMMARY_FILE).exists() or (path / ARGS_FILE).exists():
        return _read_timm(path / SUMMARY_FILE)
    raise IGOError(f"{path} is not a run: give a folder with metrics.jsonl, {SUMMARY_FILE} or {STATE_FILE}")


def _read_timm(summary: Path) -> History:
    stored = summary.with_name(ARGS_FILE)
    return timm_history(summary, read_yaml(stored) if stored.exists() else None)


def _state(folder: Path, metrics: Rows) -> str | None:
    """Return whether our trainer's run is "finished", "unfinished" or "diverged", or None if unknown."""
    if end := read_record(folder / OUTCOME_FILE):
        return "finished" if end["diverged"] is None else "diverged"
    try:
        epochs = read_config(folder)["settings"]["epochs"]
    except (IGOError, KeyError, TypeError):
        return None
    return "finished" if is_finished(metrics, epochs) else "unfinished"


def _labels(paths: Sequence[Path]) -> list[str]:
    """Return a distinct label for each run: its folder's name, or more of its path if two names are equal."""
    places = [path.parent if path.name in (SUMMARY_FILE, STATE_FILE) else path for path in paths]
    names = [
        f"{place.parent.name}/{place.name}" if place.name.startswith("checkpoint-") else place.name
        for place in places
    ]
    if len(set(names)) == len(names):
        return names
    common = os.path.commonpath([path.parent for path in paths])
    return [path.relative_to(common).as_posix() for path in paths]
