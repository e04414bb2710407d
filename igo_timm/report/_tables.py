"""Formats rows as a terminal table, a Markdown table or a CSV file. A row may lack a column, or hold None."""

import csv
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

Rows = Sequence[Mapping[str, Any]]

# How many digits of each result a reader can use.
_DIGITS = {
    "eval_top1": ".2f",
    **dict.fromkeys(("train_loss", "eval_loss", "epochs", "variance", "grad_norm"), ".4g"),
    **dict.fromkeys(("samples", "updates", "seconds", "steps", "sfo"), ".0f"),
}
# An underscore inside a word is not emphasis, and names such as lr_batch should stay readable.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
_FORMULA_STARTS = ("=", "+", "-", "@")
# Names that a spreadsheet would turn into another number or a date: 007, 1e5, 3-4, or a long ID.
_REWRITTEN = re.compile(r"0\d+|\d+[eE]\d+|\d{12,}|\d+(?:[-/:]\d+){1,2}")


def text_table(rows: Rows) -> str:
    """Format rows as a table for a terminal, with numbers aligned to the right and text to the left."""
    columns = []
    for name in _column_names(rows):
        cells = [printable(name), *(format_cell(row.get(name)) for row in rows)]
        width = max(map(len, cells))
        align = str.rjust if _is_numeric(rows, name) else str.ljust
        columns.append([align(cell, width) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def markdown_table(rows: Rows) -> str:
    """Format rows as a Markdown table, in which no cell's text counts as markup."""
    names = _column_names(rows)
    lines = [
        [markdown_text(name) for name in names],
        ["---:" if _is_numeric(rows, name) else "---" for name in names],
        *([markdown_text(format_cell(row.get(name))) for name in names] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines if line)


def write_csv(rows: Rows, path: str | Path) -> None:
    """Write rows to a CSV file, with every digit of their numbers.

    Text that a spreadsheet would run or rewrite gets a leading apostrophe.
    """
    names = _column_names(rows)
    with Path(path).open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(_inert, names))
        writer.writerows([_inert(row.get(name)) for name in names] for row in rows)


def for_reading(rows: Rows) -> list[dict[str, Any]]:
    """Round the results in rows for display, and join each `<name>_std` to its mean as "mean ± std"."""
    return [{key: _rounded(row, key) for key in row if not key.endswith("_std")} for row in rows]


def _rounded(row: Mapping[str, Any], key: str) -> Any:
    """Format `row[key]` as rounded text if it is a result, with any "± std". Leave other values alone."""
    is_result = key in _DIGITS or f"{key}_std" in row
    if not is_result or row[key] is None:
        return row[key]
    digits, spread = _DIGITS.get(key, ".4g"), row.get(f"{key}_std")
    mean = format(row[key], digits)
    return mean if spread is None else f"{mean} ± {format(spread, digits.replace('4g', '2g'))}"


def markdown_text(text: str) -> str:
    """Escape text so that Markdown shows it literally."""
    return _MARKUP.sub(r"\\\g<0>", printable(text))


def printable(text: str) -> str:
    """Replace line breaks and other control characters in text by their backslash escapes."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def format_cell(value: Any) -> str:
    """Format one value of a table as text: None as nothing, and a truth value as yes or no."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.6g}" if isinstance(value, float) else printable(str(value))


def _column_names(rows: Rows) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _is_numeric(rows: Rows, name: str) -> bool:
    return all(not isinstance(row.get(name), str | bool) for row in rows)


def _inert(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would take for a formula, a number or a date."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    at_risk = text.lstrip().startswith(_FORMULA_STARTS) or _REWRITTEN.fullmatch(text.strip())
    return f"'{text}" if at_risk else text
