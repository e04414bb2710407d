"""Reads labels and splits from metadata tables beside the images, and notices other tables that list them."""

import csv
import glob
import json
import os
import re
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
from datasets.packaged_modules.imagefolder.imagefolder import ImageFolder

from igo_timm._errors import IGOError, quoted
from igo_timm.trainer.data._cache import cache_entry
from igo_timm.trainer.data._samples import (
    EITHER_MEANING,
    NO_LABEL,
    find_column,
    image_column,
    label_column,
    read_labels,
    respell_columns,
)
from igo_timm.trainer.data._settings import FOLDER_LABELS, READS_AS_TYPED, DataSettings
from igo_timm.trainer.data._split_column import (
    check_split_names,
    find_split_column,
    read_split_names,
    unknown_splits,
)
from igo_timm.trainer.data._split_names import split_role

_METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".xml", ".parquet", ".xlsx", ".ods")
_SEARCHED_BYTES = 2**22
# What pandas, R, databases and spreadsheets write in a CSV file for a missing value.
_MAYBE_MISSING = re.compile(r"-1(\.0*)?|#?N/?A|n/a|<NA>|NULL|null|-?(NaN|nan)|None|\\N")
_FRACTION = re.compile(r"[-+]?\d*[.,]\d*[1-9]\d*([eE][-+]?\d+)?")
_OR_IGNORE = f"If the folders' names are the labels, give --target-key {FOLDER_LABELS}."
_FORMAT = (
    "It must be UTF-8, with commas between a CSV file's cells (not semicolons or tabs) and the columns' "
    "names in its first line. The column file_name holds each image's path from the table's folder, and "
    "label its class."
)


class Metadata(NamedTuple):
    """The rows of a folder's tables, and for each row its image's path and the name of its split."""

    rows: datasets.Dataset
    paths: list[str]
    split_names: list[str] | None  # None if the tables do not give the splits.


def is_metadata(file: str, reading: int) -> bool:
    """Tell by its name whether a file is a table that we read labels from."""
    name = file.rpartition(os.sep)[2]
    return (name.lower() if reading >= READS_AS_TYPED else name) in _METADATA_NAMES


def read_metadata(tables: Sequence[Path], settings: DataSettings, reading: int) -> Metadata:
    """Read a folder's metadata tables, and join those that have labels into one set of rows.

    `reading` is the version of the rules by which the run reads its data.
    """
    as_typed = reading >= READS_AS_TYPED
    parts, failure = [], None
    for table in tables:
        rows = _read_as_typed(table, settings) if as_typed else _read_with_guessed_types(table)
        try:
            key = label_column(rows, settings.target_key)
        except IGOError as error:  # Test labels are often withheld.
            failure = IGOError(f"In {str(table)!r}: {error} {_OR_IGNORE}")
            continue
        if as_typed:
            _check_typed_labels(table, rows, key)
            rows = _needed_columns(rows, key, settings)
        parts.append(rows)
    if failure and not parts:
        raise failure
    try:
        rows = datasets.concatenate_datasets(parts)
    except ValueError as error:
        raise IGOError(f"The columns of {[str(table) for table in tables]} differ: {error}") from error
    labels = read_labels(rows, label_column(rows, settings.target_key))
    _require_one_spelling(labels.names)
    cells = rows.data[image_column(rows, settings.input_key)].to_pylist()
    paths = [os.path.normpath(cell["path"]) if cell else "" for cell in cells]
    if repeated := [path for path, count in Counter(filter(None, paths)).items() if count > 1]:
        raise IGOError(f"The metadata lists {repeated[0]!r} more than once; an image has one label.")

    if "split" not in rows.column_names:
        return Metadata(rows, paths, None)
    if not as_typed:
        names = [str(name).strip() for name in rows.data["split"]]
        return Metadata(rows, paths, names if any(map(split_role, set(names))) else None)
    names = read_split_names(rows, "split", settings)
    check_split_names(names, labels.codes != NO_LABEL, settings, lambda row: f"that of {paths[row]!r}")
    # Any row that still has an unknown split has no label either. It is left out like an unlisted image.
    unknown = unknown_splits(set(names), settings)
    paths = ["" if name in unknown else path for name, path in zip(names, paths, strict=True)]
    return Metadata(rows, paths, names)


# Reading one table


def _read_as_typed(table: Path, settings: DataSettings) -> datasets.Dataset:
    """Read a table, with its column of file names turned into images, and no cell's type guessed."""
    read = {".csv": _read_csv, ".jsonl": _read_jsonl, ".parquet": pq.read_table}[table.suffix.lower()]
    try:
        rows = datasets.Dataset(read(table))
        if not rows:
            raise IGOError("it has no rows")
        return _with_images(respell_columns(rows, settings), table.parent, settings.input_key)
    except (ValueError, TypeError, csv.Error, pa.ArrowException) as error:
        raise _unreadable(table, error) from error


def _read_csv(table: Path) -> pa.Table:
    """Read every cell as text, without the spaces around it. Empty rows and unnamed columns are skipped."""
    with table.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file, skipinitialspace=True, strict=True)
        lines = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    if not lines:
        raise IGOError("it is empty")
    _, header = lines.pop(0)
    _file_name_columns(header)  # Another separator shows here, before it does in the rows' lengths.
    for number, cells in lines:
        if any(cells[len(header) :]):
            raise IGOError(f"line {number} has more cells than the first; quote a cell that holds a comma")
        cells += [""] * (len(header) - len(cells))
    columns = {}
    for place, name in enumerate(header):
        if name in columns:
            raise IGOError(f"two columns are called {quoted(name)}")
        if name:
            columns[name] = [cells[place] for _, cells in lines]
    return pa.table(columns)


def _read_jsonl(table: Path) -> pa.Table:
    """Read one JSON object from each line. Arrow's own reader would turn some labels into dates."""
    rows = []
    with table.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, start=1):
            try:
                if line.strip():
                    rows.append(dict(json.loads(line)))
            except (ValueError, TypeError):
                raise IGOError(f"line {number}, {quoted(line.strip())}, is not one JSON object") from None
    names = dict.fromkeys(name for row in rows for name in row)
    return pa.table({name: [row.get(name) for row in rows] for name in names})


def _file_name_columns(columns: Sequence[str]) -> dict[str, str]:
    """Find the columns of paths, under the names that `datasets` gives their images.

    >>> _file_name_columns(["File_Name", "mask_file_name", "label"])
    {'mask': 'mask_file_name', 'image': 'File_Name'}
    """
    found = {}
    for column in columns:
        if prefixed := re.fullmatch(r"([^;\t]+)_file_name", column.strip(), re.IGNORECASE):
            found[prefixed[1]] = column
    if plain := find_column(columns, "file_name"):
        found["image"] = plain
    if not found:
        raise IGOError(f"none of its columns {quoted(list(columns))} is file_name")
    return found


def _with_images(rows: datasets.Dataset, folder: Path, input_key: str | None) -> datasets.Dataset:
    """Replace the chosen column of file names by a column of images."""
    columns = _file_name_columns(rows.column_names)
    name = find_column(list(columns), input_key) if input_key else next(iter(columns))
    if name is None or (input_key is None and len(columns) > 1):
        raise IGOError(f"--input-key must choose one of its columns of images, {list(columns)}")
    paths = []
    for number, cell in enumerate(rows.data[columns[name]].to_pylist(), start=1):
        if not isinstance(cell, str) or not cell:
            raise IGOError(f"row {number} below the header names no file in its column {columns[name]}")
        relative = Path(os.path.normpath(cell.replace("\\", "/")))
        if relative.is_absolute() or ".." in relative.parts or ":/" in relative.as_posix():
            raise IGOError(f"{quoted(cell)} is not a path inside the table's folder")
        paths.append(str(folder / relative))
    key = input_key or name
    others = rows.remove_columns([each for each in rows.column_names if each in (key, *columns.values())])
    images = datasets.Dataset.from_dict({key: paths}).cast_column(key, datasets.Image())
    return datasets.concatenate_datasets([images, others], axis=1) if others.column_names else images


def _read_with_guessed_types(table: Path) -> datasets.Dataset:
    """Read a metadata table through `datasets`, which guesses types, so that the label 007 becomes 7.

    Stored runs of the version `READS_TABLES` read their tables in this way.
    """
    cache = cache_entry("metadata", (str(table), table.read_bytes()))
    try:
        # Unlike `load_dataset`, the builder reports no download count over the network.
        builder = ImageFolder(data_files=glob.escape(str(table)), cache_dir=str(cache))
        builder.download_and_prepare()
        return builder.as_dataset("train")
    except Exception as error:  # pandas, Arrow and the builder each have their own classes.
        raise _unreadable(table, error.__cause__ or error) from error


def _unreadable(table: Path, error: BaseException) -> IGOError:
    cause = " ".join(str(error).split())[:300].rstrip(".")
    return IGOError(f"Cannot read {str(table)!r}: {cause}. {_FORMAT} {_OR_IGNORE}")


def _needed_columns(rows: datasets.Dataset, label_key: str, settings: DataSettings) -> datasets.Dataset:
    """Keep the images, the labels and any splits, under names that are the same for every table."""
    names = {label_key: settings.target_key or "label"}
    if split_key := find_split_column(rows, label_key):
        names[split_key] = "split"
    return rows.select_columns([image_column(rows, settings.input_key), *names]).rename_columns(names)


# The column of labels


def _check_typed_labels(table: Path, rows: datasets.Dataset, key: str) -> None:
    """Refuse the cells of a CSV file that may not be classes. Other formats have numbers and nulls."""
    if table.suffix.lower() != ".csv":
        return
    labels = rows.data[key].unique().to_pylist()
    if doubtful := [label for label in labels if _MAYBE_MISSING.fullmatch(label)]:
        raise IGOError(f"The column {key!r} of {str(table)!r} holds {doubtful[0]}, {EITHER_MEANING}.")
    fractions = [label for label in labels if _FRACTION.fullmatch(label)]
    if len(fractions) > len(rows) / 2:  # A few, such as the grades 0.5 and 1.5, may well be classes.
        raise IGOError(
            f"The column {key!r} of {str(table)!r} holds measurements, such as {fractions[0]}, and not "
            f"classes. See --target-key."
        )


def _require_one_spelling(names: Sequence[str]) -> None:
    """Refuse labels that differ only by letter case or a full stop, since a slip would become a class.

    Single letters, as in handwriting, may differ by case.
    """
    first: dict[str, str] = {}
    for name in names:
        other = first.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if other != name and len(name) > 1:
            raise IGOError(f"The metadata has the labels {other!r} and {name!r}; spell them alike, or apart.")


def refuse_other_tables(others: Sequence[str], images: Sequence[str]) -> None:
    """Raise an error if one of the files `others` is a table that lists the images.

    It may hold their labels, and the folders' names would then not be the classes.
    """
    tables = [Path(file) for file in others if file.lower().endswith(_TABLE_SUFFIXES)]
    names = {image.rpartition(os.sep)[2].lower() for image in images} if tables else set()
    stems = {name.rpartition(".")[0] for name in names}
    for table in tables:
        if table.stem.lower() in stems:  # One image's caption or boxes.
            continue
        text = _opening_text(table).lower()
        cells = {cell.strip() for cell in re.split(r"""[\n\r\t,;|"'<>/\\]""", text)}
        cells |= {word for cell in cells for word in cell.split()}
        named = (cells & stems) | {name.rpartition(".")[0] for name in cells & names}
        numbers = {cell for cell in cells & stems if cell.isdigit()}  # Any table has a few small numbers.
        if len(named - numbers) >= 10 or len(named) >= min(max(len(stems) / 2, 2), 1000):
            raise IGOError(
                f"{str(table)!r} names the images, so it may hold their labels. To use it, save it as "
                f"metadata.csv. {_FORMAT} {_OR_IGNORE}"
            )


def _opening_text(table: Path) -> str:
    """Return enough of a file's text to find the images' names in, whatever its layout."""
    if table.suffix.lower() == ".parquet":
        batch = next(pq.ParquetFile(table).iter_batches(), None)
        return str(batch and batch.to_pydict())
    if zipfile.is_zipfile(table):  # A spreadsheet.
        with zipfile.ZipFile(table) as archive:
            parts = [name for name in archive.namelist() if name.endswith(".xml")]
            content = b"".join(archive.open(name).read(_SEARCHED_BYTES) for name in parts)
    else:
        with table.open("rb") as file:
            content = file.read(_SEARCHED_BYTES)
    return content.decode(errors="ignore").replace("\0", "")  # UTF-16 puts a zero beside each letter.
