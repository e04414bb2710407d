"""`igo-timm report`: the curves and a table of any runs."""

import argparse
import contextlib
import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from igo_timm._errors import IGOError
from igo_timm.report._history import History, comparison_panels, own_history, results_table, run_notes
from igo_timm.report._tables import Rows, printable, text_table
from igo_timm.report._timm_output import ARGS_FILE, SUMMARY_FILE, timm_history
from igo_timm.report._trainer_state import STATE_FILE, state_files, trainer_history

MAX_RUNS = 20  # Beyond this, two runs would share a colour.
_RECEIPT = ".igo-timm-report.sha256"  # What the last report in a folder wrote there.
_NOTE = (
    "A run that is unfinished is still going, was stopped, or diverged outside a grid. "
    "Its numbers, like a diverged run's, are the last that it logged."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        nargs="+",
        type=Path,
        metavar="RUN",
        help=f"a run's folder (ours, train.py's or Trainer's), or its {SUMMARY_FILE} or {STATE_FILE}",
    )
    parser.add_argument(
        "--output", type=Path, default=Path("runs/report"), help="where to write (default: runs/report)"
    )


def run(args: argparse.Namespace) -> None:
    from igo_timm.experiments._summary import Summary, check_unused, output_folder, write_summary
    from igo_timm.report._panels import curve_panels

    paths = list(dict.fromkeys(path.resolve() for path in args.runs))
    output = output_folder(args.output)
    if len(paths) > MAX_RUNS:
        raise IGOError(f"a report can tell at most {MAX_RUNS} runs apart, not {len(paths)}")
    check_unused(output)
    if any(output.glob(ARGS_FILE)):
        raise IGOError(f"{output} holds a run, whose {SUMMARY_FILE} would be replaced; give another --output")
    runs = {label: _read(path) for label, path in zip(_labels(paths), paths, strict=True)}
    table, notes, compared = results_table(runs), run_notes(runs), comparison_panels(runs)
    curves = curve_panels({label: [run.rows] for label, run in runs.items()})
    best = next(iter(compared.values()))
    summary = Summary(
        {"Last epoch": table},
        {
            "summary": [{"run": label, **run.results()} for label, run in runs.items()],
            "curves": [{"run": label, **row} for label, run in runs.items() for row in run.rows],
        },
        {
            "comparison": [panel for panels in compared.values() for panel in panels],
            "curves": [panel for panel in curves if any(series.x for series in panel.series)] or curves,
            "updates": [best[1]],
        },
        [*notes, _NOTE] if any(run.state in ("unfinished", "diverged") for run in runs.values()) else notes,
    )
    names = ["summary.md", *(f"{s}.csv" for s in summary.data), *(f"{s}.png" for s in summary.figures)]
    with _replacing_only_ours(output, names):
        write_summary(summary, output, description="Runs")
    print(text_table(table), "", *map(printable, notes), f"The report is {output / 'summary.md'}.", sep="\n")


@contextlib.contextmanager
def _replacing_only_ours(folder: Path, names: Sequence[str]) -> Iterator[None]:
    """Refuse if any of these files exists and is not as a report left it. Afterwards, note how they are."""

    def checksums() -> dict[Path, bytes]:
        files = [folder / name for name in names if os.path.lexists(folder / name)]
        return {
            file: f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.name}\n".encode() for file in files
        }

    receipt = folder / _RECEIPT
    try:
        written = receipt.read_bytes() if receipt.exists() else b""
        for file, checksum in checksums().items():
            if checksum not in written:
                raise IGOError(
                    f"{file} would be replaced, and it is not as a report left it; "
                    "move it, or give another --output"
                )
        try:
            yield
        finally:  # A report that was interrupted can be made again.
            receipt.write_bytes(b"".join(checksums().values()))
    except OSError as error:
        raise IGOError(f"cannot write the report in {folder}: {error}") from error


def _read(path: Path) -> History:
    from igo_timm.experiments._outcomes import checked_metrics

    if path.is_file():
        if path.suffix.lower() == ".csv":
            return _read_timm(path)
        if path.suffix.lower() == ".json":
            return trainer_history([path])
        raise IGOError(f"{path} is not a run: give its folder, a {SUMMARY_FILE} or a {STATE_FILE}")
    if not path.exists():
        raise IGOError(f"{path} is not a run: it does not exist")
    metrics = checked_metrics(path)  # Empty for a run that is in its first epoch, or diverged there.
    if (state := _state(path, metrics)) or metrics:
        return own_history(metrics, state)
    if files := state_files(path):
        return trainer_history(files)
    if (path / "runs").is_dir():
        raise IGOError(f"{path} is not a run; for those inside it, give {path / 'runs' / '*'}")
    if (path / SUMMARY_FILE).exists() or (path / ARGS_FILE).exists():
        return _read_timm(path / SUMMARY_FILE)
    raise IGOError(
        f"{path} is not a run: it has no run's config.json, metrics.jsonl, {SUMMARY_FILE} or {STATE_FILE}"
    )


def _read_timm(summary: Path) -> History:
    from igo_timm.cli._yaml import read_yaml

    stored = summary.with_name(ARGS_FILE)
    return timm_history(summary, read_yaml(stored) if stored.exists() else None)


def _state(folder: Path, metrics: Rows) -> str | None:
    """None if the folder does not say how long the run is."""
    from igo_timm.experiments._outcomes import read_end
    from igo_timm.training._folder import is_finished, read_config

    if end := read_end(folder):
        return "finished" if end[0] is None else "diverged"
    try:
        epochs = read_config(folder)["settings"]["epochs"]
    except (IGOError, KeyError, TypeError):
        return None
    return "finished" if is_finished(metrics, epochs) else "unfinished"


def _labels(paths: Sequence[Path]) -> list[str]:
    """Folders' names, with as much of their paths as tells them apart."""
    places = [path.parent if path.name in (SUMMARY_FILE, STATE_FILE) else path for path in paths]
    names = [f"{place.parent.name}/" * place.name.startswith("checkpoint-") + place.name for place in places]
    if len(set(names)) == len(names):
        return names
    common = os.path.commonpath([path.parent for path in paths])
    return [path.relative_to(common).as_posix() for path in paths]
