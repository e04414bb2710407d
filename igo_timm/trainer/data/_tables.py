"""Tables beside the images: those that `datasets`' imagefolder reads, and others that may hold the labels."""

import csv
import glob
import os
import re
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import datasets
import pyarrow.parquet as pq
from datasets.packaged_modules.imagefolder.imagefolder import ImageFolder

from igo_timm._errors import IGOError
from igo_timm.trainer.data._cache import cache_entry
from igo_timm.trainer.data._samples import image_column, label_column, read_labels
from igo_timm.trainer.data._settings import FOLDER_LABELS, DataSettings

METADATA_NAMES = frozenset(ImageFolder.METADATA_FILENAMES)

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".xml", ".parquet", ".xlsx", ".ods")
_SEARCHED_BYTES = 2**22
_OR_IGNORE = f"If the folders' names are the labels, give --target-key {FOLDER_LABELS}."
_FORMAT = (
    "It must be UTF-8, with commas between a CSV file's cells and the columns' names in its first line. "
    "The column file_name holds each image's path from the table's folder, and label its class."
)


def read_metadata(tables: Sequence[Path], settings: DataSettings) -> tuple[datasets.Dataset, list[str]]:
    """Return the rows of the tables that have labels, and the path of each row's image."""
    parts, failure = [], None
    for table in tables:
        rows = _read_table(table)
        try:
            key = label_column(rows, settings.target_key)
        except IGOError as error:  # Test labels are often withheld.
            failure = IGOError(f"In {str(table)!r}: {error} {_OR_IGNORE}")
            continue
        if table.suffix == ".csv":
            _require_labels_kept(table, rows, key)
        parts.append(rows)
    if failure and not parts:
        raise failure
    try:
        rows = datasets.concatenate_datasets(parts)
    except ValueError as error:
        raise IGOError(f"The columns of {[str(table) for table in tables]} differ: {error}") from error
    _require_one_spelling(read_labels(rows, label_column(rows, settings.target_key)).names)
    key = image_column(rows, settings.input_key)
    paths = [cell and os.path.normpath(cell["path"]) for cell in rows.data[key].to_pylist()]
    if repeated := [path for path, count in Counter(filter(None, paths)).items() if count > 1]:
        raise IGOError(f"The metadata lists {repeated[0]!r} more than once; an image has one label.")
    return rows, paths


def _read_table(table: Path) -> datasets.Dataset:
    """Unlike `load_dataset`, the builder reports no download count over the network."""
    cache = cache_entry("metadata", (str(table), table.read_bytes()))
    try:
        builder = ImageFolder(data_files=glob.escape(str(table)), cache_dir=str(cache))
        builder.download_and_prepare()
        return builder.as_dataset("train")
    except Exception as error:  # pandas, Arrow and the builder each have their own classes.
        cause = " ".join(str(error.__cause__ or error).split())[:300].rstrip(".")
        raise IGOError(f"Cannot read {str(table)!r}: {cause}. {_FORMAT} {_OR_IGNORE}") from error


def _require_labels_kept(table: Path, rows: datasets.Dataset, key: str) -> None:
    """pandas takes such words as None for an empty cell, which would drop a whole class."""
    with table.open(encoding="utf-8-sig", newline="") as file:
        written = sum(bool(row.get(key)) for row in csv.DictReader(file))
    if written > len(rows) - rows.data[key].null_count:
        raise IGOError(
            f"The column {key!r} of {str(table)!r} holds a word such as NA, None or null. "
            "If that is a class, rename it; if it means no label, empty those cells."
        )


def _require_one_spelling(names: Sequence[str]) -> None:
    """A typing slip would be a class of its own. Single letters, as in handwriting, may differ by case."""
    first: dict[str, str] = {}
    for name in names:
        other = first.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if other != name and len(name) > 1:
            raise IGOError(f"The metadata has the labels {other!r} and {name!r}; spell them alike, or apart.")


def refuse_other_tables(others: Sequence[str], images: Sequence[str]) -> None:
    """Stop if one of the `others` lists the images, since the folders may then be no classes."""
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
    """Enough of a file to find names in, whatever its layout."""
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
