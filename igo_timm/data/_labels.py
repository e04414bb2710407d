"""Labels of any type as names, and the one map from names to the model's outputs."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import datasets
import numpy as np
import pyarrow.compute as pc
from timm.utils import natural_key

from igo_timm._errors import IGOError

NO_LABEL = -1


@dataclass(frozen=True)
class Labels:
    """A column of labels: row `i` is of class `names[codes[i]]`, or has the code `NO_LABEL`."""

    names: list[str]
    codes: np.ndarray
    declared: bool  # Whether the data set itself fixes the order of `names`.

    def __getitem__(self, rows: np.ndarray) -> "Labels":
        return Labels(self.names, self.codes[rows], self.declared)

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
    """Read a column without touching the images. A missing column leaves every row without a label."""
    if key not in split.column_names:
        return Labels([], np.full(len(split), NO_LABEL), declared=False)
    column = split.select_columns([key]).with_format("arrow")[:][key]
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


def merge_classes(train: Labels, evaluation: Labels) -> list[str]:
    """Return the classes of both splits: in the declared order if there is one, else sorted as timm sorts."""
    names = list(dict.fromkeys(train.names + evaluation.present()))
    return names if train.declared else _in_natural_order(set(names))


def _in_natural_order(names: set[str]) -> list[str]:
    return sorted(names, key=lambda name: (natural_key(name), name))


def _tidy(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip()  # macOS stores accents in folder names decomposed.


def _value_name(value: object, key: str) -> str:
    """Return a value's class name, or "" for no label."""
    if isinstance(value, str | bool):
        return _tidy(str(value))
    if value is None or value != value or value == NO_LABEL:
        return ""
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return str(int(value))  # pandas turns whole numbers into floats when one is missing.
    raise IGOError(
        f"The column {key!r} holds {value!r}; a label is a name or a whole number. See --target-key."
    )
