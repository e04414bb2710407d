"""Finds a split's columns of images and labels, and reads the labels as names and the images on demand."""

import itertools
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from datasets.utils.file_utils import xopen
from timm.utils import natural_key

from igo_timm._checks import check_choice
from igo_timm._errors import IGOError
from igo_timm.trainer.data._settings import DataSettings

NO_LABEL = -1
EITHER_MEANING = (
    "which may be a class or may mean no label. If it is a class, rename it; if it means no label, empty "
    "those cells"
)

_USUAL_LABEL_COLUMNS = ("label", "fine_label")
_ROWS_PER_READ = 64
_PROBES = 256
_FULL_HASH_BYTES = 2**29


def stores_images(storage: pa.DataType) -> bool:
    """Tell whether a column's type can hold images: an `Image` feature's, or bytes as pandas writes them."""
    if pa.types.is_struct(storage):
        return storage.get_field_index("bytes") >= 0
    return pa.types.is_binary(storage) or pa.types.is_large_binary(storage)


def find_column(columns: Sequence[str], wanted: str) -> str | None:
    """Return the column called `wanted` in any letter case, or None. Two such columns are an error."""
    found = [name for name in columns if name.strip().casefold() == wanted.casefold()]
    if len(found) > 1:
        raise IGOError(f"The columns {found} could each be the column {wanted}; rename all but one.")
    return found[0] if found else None


def respell_columns(split: datasets.Dataset, settings: DataSettings) -> datasets.Dataset:
    """Rename the columns of images and labels to the letter case in which we look for them."""
    for key in (settings.input_key, settings.target_key):
        if key is not None and key not in split.column_names:
            split = _respell(split, key)
    if settings.target_key is None:
        for name in _USUAL_LABEL_COLUMNS:
            split = _respell(split, name)
    return split


def _respell(split: datasets.Dataset, wanted: str) -> datasets.Dataset:
    found = find_column(split.column_names, wanted)
    return split if found in (None, wanted) else split.rename_column(found, wanted)


def image_column(split: datasets.Dataset, key: str | None) -> str:
    """Return the column of images: `key`, or else the only one."""
    found = [name for name, feature in split.features.items() if isinstance(feature, datasets.Image)]
    encoded = [column.name for column in split.features.arrow_schema if stores_images(column.type)]
    if not encoded:
        raise IGOError(f"None of the columns {split.column_names} holds images; cast one to datasets.Image.")
    if key is not None:
        check_choice("--input-key", key, encoded)
        return key
    if len(found := found or encoded) > 1:
        raise IGOError(f"The columns {found} all hold images; choose one with --input-key.")
    return found[0]


def label_column(split: datasets.Dataset, key: str | None) -> str:
    """Return the column of labels: `key`, `label`, `fine_label`, or else the only candidate."""
    features = split.features
    classes = [name for name, feature in features.items() if isinstance(feature, datasets.ClassLabel)]
    scalars = [name for name, feature in features.items() if isinstance(feature, datasets.Value)]
    usable = classes + [name for name in scalars if not stores_images(features[name].pa_type)]
    if not usable:
        raise IGOError(f"None of the columns {split.column_names} holds one label per row.")
    if key is not None:
        check_choice("--target-key", key, usable)
        return key
    for name in _USUAL_LABEL_COLUMNS:
        if name in usable:
            return name
    # A lone column of any other name may be an id or a caption.
    found = classes or [name for name in usable if name.lower() in ("label", "labels", "class", "target")]
    if len(found) != 1:
        raise IGOError(f"Cannot tell which of the columns {usable} holds the labels; give --target-key.")
    return found[0]


@dataclass(frozen=True)
class Labels:
    """A column of labels: row `i` is of class `names[codes[i]]`, or has the code `NO_LABEL`."""

    names: list[str]
    codes: np.ndarray
    declared: bool  # Whether the data set itself fixes the order of `names`.

    def present(self) -> list[str]:
        """Return the classes that have rows."""
        return [self.names[code] for code in np.unique(self.codes) if code != NO_LABEL]

    def targets(self, class_names: Sequence[str]) -> np.ndarray:
        """Return each row's position in `class_names`."""
        positions = {name: position for position, name in enumerate(class_names)}
        if unknown := [name for name in self.present() if name not in positions]:
            raise IGOError(
                f"The data has classes that the run does not know, such as {unknown[:3]}; "
                f"its {len(class_names)} classes start with {list(class_names[:3])}."
            )
        return np.array([positions.get(name, NO_LABEL) for name in self.names], dtype=np.int64)[self.codes]


def read_labels(split: datasets.Dataset, key: str) -> Labels:
    """Read the column `key` as class labels, without touching the images.

    If the column is missing, no row has a label.
    """
    if key not in split.column_names:
        return Labels([], np.full(len(split), NO_LABEL), declared=False)
    column = read_column(split, key)
    distinct = pc.unique(column)
    values, feature = distinct.to_pylist(), split.features[key]
    declared = isinstance(feature, datasets.ClassLabel)
    if declared:
        names = [_tidy(name) for name in feature.names]
        codes = [NO_LABEL if value is None or value < 0 else value for value in values]
        if max(codes) >= len(names):
            raise IGOError(f"The column {key!r} holds the label {max(codes)}, but has {len(names)} classes.")
    else:
        spelt = [_value_name(value, key) for value in values]
        names = _in_natural_order({name for name in spelt if name})
        positions = {name: position for position, name in enumerate(names)}
        codes = [positions.get(name, NO_LABEL) for name in spelt]
    rows = pc.index_in(column, value_set=distinct).fill_null(0).to_numpy()
    return Labels(names, np.array(codes, dtype=np.int64)[rows], declared)


def refuse_minus_one(split: datasets.Dataset, key: str, split_name: str) -> None:
    """Stop if a column of plain numbers holds -1 among other labels, since that may well be a class.

    In a `ClassLabel`, or in a whole split whose labels are withheld, -1 can only mean no label.
    """
    if key not in split.column_names or isinstance(split.features[key], datasets.ClassLabel):
        return
    values = pc.unique(read_column(split, key)).to_pylist()
    if NO_LABEL in values and any(_value_name(value, key) for value in values):
        raise IGOError(
            f"The column {key!r} of the split {split_name!r} holds -1, {EITHER_MEANING} (None in Python)."
        )


def read_column(split: datasets.Dataset, key: str) -> pa.ChunkedArray:
    """Return one column in the order of the rows, which `split.data` ignores after a shuffle."""
    return split.select_columns([key]).with_format("arrow")[:][key]


def merge_classes(train: Labels, evaluation: Labels) -> list[str]:
    """Return the classes of both splits: in the declared order if there is one, else sorted as timm sorts."""
    names = list(dict.fromkeys(train.names + evaluation.present()))
    return names if train.declared else _in_natural_order(set(names))


def _in_natural_order(names: set[str]) -> list[str]:
    return sorted(names, key=lambda name: (natural_key(name), name))


def _tidy(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip()  # macOS stores accents in folder names decomposed.


def _value_name(value: object, key: str) -> str:
    """Return the class name that a label's value stands for, or "" for no label."""
    if isinstance(value, str | bool):
        return _tidy(str(value))
    if value is None or value != value or value == NO_LABEL:
        return ""
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return str(int(value))  # pandas turns whole numbers into floats when one is missing.
    raise IGOError(
        f"The column {key!r} holds {value!r}; a label is a name or a whole number. See --target-key."
    )


@dataclass(frozen=True)
class Samples:
    """Some rows of a split, with their labels. Their image files are read only on demand.

    Sample `i` is row `rows[i]` of `images`, a one-column data set in Arrow format.
    """

    split: str
    images: datasets.Dataset
    rows: np.ndarray
    labels: Labels

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: np.ndarray) -> "Samples":
        labels = replace(self.labels, codes=self.labels.codes[indices])
        return replace(self, rows=self.rows[indices], labels=labels)

    def spread(self, count: int) -> "Samples":
        """Return up to `count` samples, evenly spaced."""
        count = min(count, len(self))
        return self[np.arange(count) * len(self) // max(count, 1)]

    def encoded(self) -> Iterator[tuple[bytes, str]]:
        """Yield the bytes of each sample's image file, and how to name that image in an error."""
        for start in range(0, len(self), _ROWS_PER_READ):
            rows = self.rows[start : start + _ROWS_PER_READ].tolist()
            is_run = rows == list(range(rows[0], rows[0] + len(rows)))
            table = self.images[slice(rows[0], rows[-1] + 1) if is_run else rows]
            yield from itertools.starmap(self._file, zip(rows, table.column(0).to_pylist(), strict=True))

    @cached_property
    def forced_mode(self) -> str | None:
        """The mode that the data set's `Image` feature asks for."""
        (feature,) = self.images.features.values()
        return getattr(feature, "mode", None)

    @cached_property
    def content_hash(self) -> str:
        """A hash of every byte of every image, in order."""
        digest = xxhash.xxh3_128()
        for encoded, _ in self.encoded():
            digest.update(xxhash.xxh3_128_digest(encoded))
        return digest.hexdigest()

    @cached_property
    def keys(self) -> np.ndarray:
        """For each sample, a hash of its file's bytes, as a number from 0 to 1.

        The samples with the lowest keys are held out, whatever other images the data has.
        """
        return np.array([xxhash.xxh3_64_intdigest(encoded) / 2**64 for encoded, _ in self.encoded()])

    def fingerprint(self) -> str:
        """Hash all labels and all images, or a spread of the images where reading all would take long."""
        probes = self.spread(_PROBES)
        probed_bytes = sum(len(encoded) for encoded, _ in probes.encoded())
        is_small = probed_bytes * len(self) <= _FULL_HASH_BYTES * len(probes)
        classes = self.labels.present()
        digest = xxhash.xxh3_128(ascii(((self if is_small else probes).content_hash, classes)).encode())
        digest.update(self.labels.targets(classes).astype("<i8").tobytes())
        return digest.hexdigest()

    def _file(self, row: int, cell: dict[str, bytes | str | None] | bytes | None) -> tuple[bytes, str]:
        """Return the bytes of one row's image, and how to name it in an error."""
        content, path = (cell.get("bytes"), cell.get("path")) if isinstance(cell, dict) else (cell, None)
        place = f"in row {row} of the split {self.split!r}"
        if isinstance(content, bytes):
            return content, f"{path!r} {place}" if path else place
        if not path:
            raise IGOError(f"There is no image {place}; remove the row.")
        try:
            with xopen(path, "rb") as file:  # As `datasets` does, since a path may lead into an archive.
                return file.read(), repr(path)
        except OSError as error:
            raise IGOError(f"The image {path!r} cannot be read: {error.strerror or error}.") from error
