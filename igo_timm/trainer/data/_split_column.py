"""Divides rows into splits by a column, in a table beside the images or in a data set of one split."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import datasets
import numpy as np

from igo_timm._errors import IGOError, quoted
from igo_timm.trainer.data._samples import NO_LABEL, find_column, label_column, read_column, read_labels
from igo_timm.trainer.data._settings import DataSettings
from igo_timm.trainer.data._split_names import is_plain_split_name, split_role

_DISCRETE_TYPES = ("string", "large_string", "bool", "int", "uint")


def divide_by_column(
    name: str, rows: datasets.Dataset, settings: DataSettings
) -> dict[str, datasets.Dataset]:
    """Divide a data set's only split, called `name`, as its column `split` says, if it has one."""
    label_key = label_column(rows, settings.target_key)
    key = find_split_column(rows, label_key)
    if key is None:
        return {name: rows}
    names = read_split_names(rows, key, settings)
    if len(set(names)) == 1 and split_role(names[0]) is None:  # Such as "full": it divides nothing.
        return {name: rows}
    labelled = read_labels(rows, label_key).codes != NO_LABEL
    check_split_names(names, labelled, settings, lambda row: f"row {row}")
    members = defaultdict(list)
    for row, split in enumerate(names):
        members[split].append(row)
    return {split: rows.select(members[split], keep_in_memory=True) for split in sorted(members)}


def find_split_column(rows: datasets.Dataset, label_key: str) -> str | None:
    """Return the column called `split` in any letter case, or None.

    Stop if one of another name, such as `set`, holds splits, since its test rows would be trained on.
    """
    others = [column for column in rows.column_names if column != label_key]
    if found := find_column(others, "split"):
        return found
    for column in others:
        values = _distinct_values(rows, column)
        if _looks_like_splits(column, values):
            raise IGOError(
                f"The column {column!r} holds {quoted(sorted(values))}. If it gives the splits, call that "
                f"column split, and write train, validation or test in it; if not, delete it."
            )
    return None


def _looks_like_splits(column: str, values: set[str]) -> bool:
    """Tell whether a column's name and its different values suggest that it divides the rows into splits.

    >>> _looks_like_splits("Usage", {"Training", "PublicTest"}), _looks_like_splits("is_valid", {"0", "1"})
    (True, True)
    >>> _looks_like_splits("vehicle", {"train", "bus"}), _looks_like_splits("test_result", {"0", "1"})
    (False, False)
    """
    if column.lower().startswith("is") and split_role(column):
        return len(values) == 2
    names_train = any(is_plain_split_name(value) and split_role(value) == "train" for value in values)
    return names_train and any(split_role(value) in ("validation", "test") for value in values)


def _distinct_values(rows: datasets.Dataset, column: str) -> set[str]:
    """Return a column's different values as text, if it holds text, classes, truth values or integers."""
    feature = rows.features[column]
    is_discrete = isinstance(feature, datasets.Value) and feature.dtype.startswith(_DISCRETE_TYPES)
    if not (is_discrete or isinstance(feature, datasets.ClassLabel)):
        return set()
    return set(_as_text(read_column(rows, column).unique().to_pylist(), feature))


def _as_text(cells: list[object], feature: object) -> list[str]:
    """Spell out a column's cells, a `ClassLabel`'s by their names. A blank cell gives ""."""
    if isinstance(feature, datasets.ClassLabel):
        spellings: dict[object, str] = dict(enumerate(feature.names))
        cells = [spellings.get(cell) for cell in cells]
    return ["" if cell is None else str(cell).strip() for cell in cells]


def read_split_names(rows: datasets.Dataset, key: str, settings: DataSettings) -> list[str]:
    """Return each row's split in small letters, or as `--train-split` or `--val-split` spells it."""
    flags = {name.casefold(): name for name in (settings.train_split, settings.val_split) if name}
    names = [cell.casefold() for cell in _as_text(read_column(rows, key).to_pylist(), rows.features[key])]
    return [flags.get(name, name) for name in names]


def unknown_splits(names: set[str], settings: DataSettings) -> set[str]:
    """Return the split names that neither training nor evaluation would use, whose rows would be lost.

    Such are `trian`, and `train2` or `training` beside `train`.
    """
    roles = Counter(map(split_role, names))
    unknown = set()
    for name in names - {settings.train_split, settings.val_split}:
        role = split_role(name)
        if role is None or (roles[role] > 1 and name != role):
            unknown.add(name)
    return unknown


def check_split_names(
    names: Sequence[str], labelled: np.ndarray, settings: DataSettings, describe_row: Callable[[int], str]
) -> None:
    """Stop at the first row that has a label, but whose split is blank or unknown."""
    unknown = unknown_splits(set(names), settings)
    for row, name in enumerate(names):
        if name in unknown and labelled[row]:
            count = names.count(name)
            value = quoted(name) if name else "blank"
            by_flag = ", or name it with --train-split or --val-split" if name else ""
            raise IGOError(
                f"The column split is {value} in {count} row{'s' * (count > 1)}, such as "
                f"{describe_row(row)}. Write train, validation or test there{by_flag}. To leave such rows "
                f"out, delete them or empty their labels."
            )
