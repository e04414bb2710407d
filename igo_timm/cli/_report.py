"""`igo-timm report`: the curves and a table of any runs."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from igo_timm._errors import IGOError
from igo_timm.report._tables import Rows, text_table

MAX_RUNS = 20  # Beyond this, two runs would share a colour.
_NUMBERS = ("eval_top1", "train_loss", "updates", "seconds")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run's folder, finished or not")
    parser.add_argument(
        "--output", type=Path, default=Path("runs/report"), help="where to write (default: runs/report)"
    )


def run(args: argparse.Namespace) -> None:
    from igo_timm.experiments._summary import Summary, write_summary
    from igo_timm.report._comparison import final_results, for_reading, updates_panel
    from igo_timm.report._panels import curve_panels

    folders = list(dict.fromkeys(folder.resolve() for folder in args.runs))
    if len(folders) > MAX_RUNS:
        raise IGOError(f"a report can tell at most {MAX_RUNS} runs apart, not {len(folders)}")
    if (args.output / "metrics.jsonl").exists() or any(args.output.glob("runs/*/outcome.json")):
        raise IGOError(
            f"{args.output} holds a run or a grid, whose files would be replaced; give another --output"
        )
    runs = {label: _read(folder) for label, folder in zip(_labels(folders), folders, strict=True)}
    rows = [{"run": label, **final_results(metrics)} for label, metrics in runs.items()]
    lines = {label: [metrics] for label, metrics in runs.items()}
    summary = Summary(
        {"Last epoch": for_reading(rows)},
        {
            "summary": rows,
            "curves": [{"run": label, **row} for label, metrics in runs.items() for row in metrics],
        },
        {"curves": curve_panels(lines), "updates": [updates_panel(lines)]},
    )
    write_summary(summary, args.output, description="Runs")
    print(f"{text_table(for_reading(rows))}\n\nThe report is {args.output / 'summary.md'}.")


def _read(folder: Path) -> Rows:
    from igo_timm.training._folder import read_metrics

    metrics = read_metrics(folder)
    if not metrics:
        raise IGOError(f"{folder} is not a run with a finished epoch: it has no rows in a metrics.jsonl")
    for row in metrics:
        if (
            not isinstance(row, dict)
            or not isinstance(row.get("epoch"), int)
            or any(not isinstance(row.get(name), int | float | None) for name in _NUMBERS)
        ):
            raise IGOError(f"{folder / 'metrics.jsonl'} is damaged: each line must hold an epoch's numbers")
    return metrics


def _labels(folders: Sequence[Path]) -> list[str]:
    """Folders' names, with as much of their paths as tells them apart."""
    if len({folder.name for folder in folders}) == len(folders):
        return [folder.name for folder in folders]
    common = os.path.commonpath([folder.parent for folder in folders])
    return [folder.relative_to(common).as_posix() for folder in folders]
