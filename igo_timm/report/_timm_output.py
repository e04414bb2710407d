"""Reads the output folder of timm's train.py. Only our scheduler records its samples and updates."""

import argparse
import csv
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from igo_timm._checks import check_whole
from igo_timm._errors import IGOError
from igo_timm.report._history import History, own_history

SUMMARY_FILE, ARGS_FILE, _CHECKPOINT_FILE = "summary.csv", "args.yaml", "last.pth.tar"
_COUNTS = ("epoch", "batch_size", "updates", "samples")
_COLUMNS = ("train_loss", "eval_loss", "eval_top1", "eval_top5", "lr")
_HEADER = re.compile(r"([,;\t])[ \"]*epoch[ \"]*$|(?:^|[,;\t])[ \"]*epoch[ \"]*([,;\t])", re.IGNORECASE)


def timm_history(summary: Path, args: Mapping[str, Any] | None) -> History:
    """Read the history of a train.py run from its `summary` file, and from its args.yaml's `args`."""
    history = History(_read_summary(summary) if summary.exists() else [], None)
    if args is not None:
        check_whole(f"epochs in {summary.with_name(ARGS_FILE)}", args.get("epochs"))
        # These options make the run longer than `epochs`, by an amount that only its scheduler knows.
        has_cycles = args.get("lr_cycle_limit", 1) != 1
        lengthened = args.get("cooldown_epochs") or args.get("warmup_prefix") or has_cycles
        if history.results()["epochs"] < args["epochs"]:
            history.state = "unfinished"
        elif not lengthened:
            history.state = "finished"
    if history.rows:
        averages = args and args.get("model_ema") and not args.get("model_ema_force_cpu")
        if averages and "eval_loss" in history.rows[-1]:
            history.notes.append("Its scores are those of the weights' average (--model-ema).")
        if gap := _add_counts(history.rows, summary.with_name(_CHECKPOINT_FILE)):
            history.notes.append(f"Samples and updates are unknown, as {gap}.")
        history.notes.append("Time is unknown, as train.py records none.")
    return history


def _add_counts(rows: Sequence[dict[str, Any]], checkpoint: Path) -> str | None:
    """Add each epoch's samples and updates from the checkpoint to `rows`.

    Returns:
        Why the last row has no totals, or None if it has them.
    """
    if not checkpoint.is_file():
        return f"there is no {_CHECKPOINT_FILE} beside its summary"
    import torch

    try:
        with torch.serialization.safe_globals([argparse.Namespace]):
            saved = torch.load(checkpoint, map_location="cpu", weights_only=True, mmap=True)
    except Exception:  # A damaged file raises anything from RuntimeError to KeyError.
        return f"its {_CHECKPOINT_FILE} is damaged, or cannot be read without running code"
    try:
        recorded = saved["optimizer"]["param_groups"][0]["igo"]["epochs"]
        epochs = [{name: int(epoch[name]) for name in _COUNTS} for epoch in recorded]
    except (LookupError, TypeError, ValueError):
        return "train.py counts neither, and its checkpoint holds no counts from igo_timm"
    # Running totals need every epoch from the first on.
    from_start = [epoch for place, epoch in enumerate(epochs) if epoch["epoch"] == place]
    counts = {epoch["epoch"]: epoch for epoch in (*epochs, *own_history(from_start).rows)}
    for row in rows:
        row |= counts.get(row["epoch"], {})
    return None if "updates_done" in rows[-1] else f"its {_CHECKPOINT_FILE} does not count every epoch"


def _read_summary(path: Path) -> list[dict[str, Any]]:
    """Read summary.csv into one row for each epoch. A resumed run's rows replace those that it repeats."""
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except (OSError, ValueError) as error:
        raise IGOError(f"cannot read {path} as UTF-8 text: {error}") from None
    rows: list[dict[str, Any]] = []
    names: list[str] = []
    for number, line in enumerate(lines, start=1):
        if header := _HEADER.search(line):  # The script writes it again when it resumes.
            delimiter = header[1] or header[2]
        elif not names:
            continue
        try:
            (cells,) = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
            cells = [cell.strip() for cell in cells]
            if header:
                names = [cell.lower() for cell in cells]
            elif any(cells):
                row = _row(names, cells)
                while rows and rows[-1]["epoch"] >= row["epoch"]:
                    rows.pop()
                rows.append(row)
        except (ValueError, csv.Error) as error:
            raise IGOError(f"{path}, line {number}: {error}") from None
    if "train_loss" not in names:
        raise IGOError(f"{path} is not a summary of timm's train.py: no line names epoch and train_loss")
    return rows


def _row(names: Sequence[str], cells: Sequence[str]) -> dict[str, Any]:
    """Convert one line of summary.csv to a row of numbers."""
    named = max(place for place, name in enumerate(names, start=1) if name)
    if len(cells) < named or any(cells[named:]):
        raise ValueError(f"it has {len(cells)} values under {named} names")
    row: dict[str, Any] = {}
    for name, cell in zip(names, cells, strict=False):
        if name == "epoch" or (name in _COLUMNS and cell):
            try:
                row[name] = float(cell.replace(",", "."))  # The script writes no thousands separator.
            except ValueError:
                raise ValueError(f"{name} is {cell!r}, not a number") from None
    if not row["epoch"].is_integer() or not 0 <= row["epoch"] < 1_000_000:
        raise ValueError(f"the epoch, {row['epoch']:g}, must be a whole number from 0 to 999,999")
    return row | {"epoch": int(row["epoch"]), "epochs_done": int(row["epoch"]) + 1}
