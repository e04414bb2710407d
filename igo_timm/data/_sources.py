"""From what the user gave as `dataset` to named splits."""

import glob
import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeAlias

import datasets

from igo_timm._errors import IGOError
from igo_timm.data._folders import IMAGE_SUFFIXES, read_class_folders
from igo_timm.data._hub import read_hub
from igo_timm.data._parquet import holds_images, read_parquet

Source: TypeAlias = str | os.PathLike[str] | datasets.DatasetDict | datasets.Dataset

_logger = logging.getLogger(__name__)
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SYSTEM_FOLDERS = {
    "__MACOSX",
    "__pycache__",
    "@eaDir",
    "$RECYCLE.BIN",
    "System Volume Information",
    "lost+found",
}
_ALLOWED = "--dataset takes a Hub name, parquet files, a save_to_disk folder or class folders"


def load_splits(source: Source) -> dict[str, datasets.Dataset]:
    """Return the splits that have rows. Only a Hub name touches the network."""
    loaded = _read(source) if isinstance(source, str | os.PathLike) else source
    if isinstance(loaded, datasets.Dataset):
        loaded = {"train": loaded}
    if not isinstance(loaded, Mapping) or not all(isinstance(s, datasets.Dataset) for s in loaded.values()):
        raise IGOError(
            f"dataset must be a name, a path, a Dataset or a DatasetDict, not {type(source).__name__}."
        )
    splits = {str(name): split for name, split in loaded.items() if len(split)}
    if not splits:
        raise IGOError("The data set has no rows.")
    return splits


def _read(source: str | os.PathLike[str]) -> Mapping[str, datasets.Dataset] | datasets.Dataset:
    name = os.fspath(source).removeprefix("hfds/")  # As timm's scripts spell a Hub name.
    if not name:
        raise IGOError(f"{_ALLOWED}, not an empty name.")
    path = Path(name).expanduser().absolute()
    try:
        if path.is_dir():
            return _read_folder(path)
        if path.suffix.lower() == ".parquet":
            files = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
            if files:
                return read_parquet(files, Path(os.path.commonpath([file.parent for file in files])))
        elif path.exists():
            raise IGOError(f"Cannot read the file {name!r}: {_ALLOWED}.")
        elif isinstance(source, str) and _HUB_NAME.fullmatch(name):
            return read_hub(name)
    except OSError as error:
        raise IGOError(f"Cannot read the data set {name!r}: {error}") from error
    raise IGOError(f"{name!r} does not exist: {_ALLOWED}.")


def _read_folder(root: Path) -> Mapping[str, datasets.Dataset] | datasets.Dataset:
    if (root / "dataset_dict.json").is_file() or _is_saved_split(root):
        return _read_saved(root)
    files = list(_walk(root, frozenset()))
    suffixes = [os.path.splitext(file)[1].lower() for file in files]  # noqa: PTH122 (Path is slow by the million)
    images = [file for file, suffix in zip(files, suffixes, strict=True) if suffix in IMAGE_SUFFIXES]
    tables = [Path(file) for file, suffix in zip(files, suffixes, strict=True) if suffix == ".parquet"]
    if tables and (not images or any(map(holds_images, tables))):
        return read_parquet(tables, root)
    if saved := [folder for folder in sorted(root.iterdir()) if not images and _is_saved_split(folder)]:
        return {folder.name: _read_saved(folder) for folder in saved}
    if not images:
        raise IGOError(f"Found no images or parquet files in {str(root)!r}: {_ALLOWED}.")
    if strays := Counter(suffix for suffix in suffixes if suffix not in IMAGE_SUFFIXES):
        _logger.info("Passing over files that are not images: %s", dict(strays.most_common(8)))
    return read_class_folders(images, root)


def _is_saved_split(folder: Path) -> bool:
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def _read_saved(folder: Path) -> datasets.DatasetDict | datasets.Dataset:
    try:
        return datasets.load_from_disk(str(folder))
    except (ValueError, KeyError) as error:
        raise IGOError(f"The save_to_disk folder {str(folder)!r} is damaged: {error!r}") from error


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[str]:
    """Yield the visible files. Unlike timm's walk, it stops at link cycles and unreadable folders."""
    real = folder.resolve()
    if real in above:
        return
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        if entry.name.startswith(".") or entry.name in _SYSTEM_FOLDERS:
            continue
        if entry.is_dir():
            yield from _walk(Path(entry.path), above | {real})
        else:
            yield entry.path
