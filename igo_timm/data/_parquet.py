"""Local parquet files, sorted into splits by their names."""

import glob
import re
import warnings
from collections import defaultdict
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from igo_timm._errors import IGOError
from igo_timm.data._cache import cache_entry
from igo_timm.data._columns import stores_images
from igo_timm.data._split_names import is_plain_split_name, split_role

_SHARD_MARK = re.compile(r"[-_.]\d+-of-\d+.*|[-_.]?(part|shard)?[-_.]?\d+$")


def holds_images(file: Path) -> bool:
    """Tell a data set's shard from a stray table."""
    try:
        return any(stores_images(column.type) for column in pq.read_schema(file))
    except pa.ArrowInvalid as error:
        raise IGOError(f"{str(file)!r} is not a whole parquet file; fetch or write it again.") from error


def read_parquet(files: list[Path], root: Path) -> dict[str, datasets.Dataset]:
    """Read files under `root`. Where no name mentions a split, all are training data."""
    files = [file for file in files if holds_images(file)] or files
    shards = defaultdict(list)
    for file in files:
        shards[_split_name(file.relative_to(root))].append(file)
    if not any(map(split_role, shards)):
        return {"train": _read_split("train", files)}
    for name, members in shards.items():
        folders = sorted({str(file.parent) for file in members})
        if len(folders) > 1:
            raise IGOError(
                f"The split {name!r} is in {folders[0]!r} and {folders[1]!r}; give --dataset one of them."
            )
    return {name: _read_split(name, members) for name, members in shards.items()}


def _split_name(file: Path) -> str:
    """Return the name in a file's own name or its folder's.

    >>> [_split_name(Path(p)) for p in ("data/train-00001-of-00010.parquet", "val/0.parquet")]
    ['train', 'val']
    """
    stem = _SHARD_MARK.sub("", file.stem)
    folder = file.parent.name
    if is_plain_split_name(folder) or (split_role(folder) and not split_role(stem)):
        return folder
    return stem or folder


def _read_split(name: str, files: list[Path]) -> datasets.Dataset:
    _warn_of_missing_shards(files)
    _require_same_classes(files)
    # `datasets` keys its copy by modification time, which copying tools preserve. They cannot set ctime.
    stats = [file.stat() for file in files]
    key = [(str(f), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for f, s in zip(files, stats, strict=True)]
    patterns = [glob.escape(str(file)) for file in files]
    shown = datasets.NamedSplit(split_role(name) or "other")  # In the progress bar.
    try:
        # Unlike `load_dataset`, this reports no download count over the network.
        return datasets.Dataset.from_parquet(
            patterns, split=shown, cache_dir=str(cache_entry("parquet", key))
        )
    except (datasets.exceptions.DatasetGenerationError, ValueError) as error:
        cause = " ".join(str(error.__cause__ or error).split())[:200]
        raise IGOError(f"Cannot read the split of {str(files[0])!r} as one table: {cause}") from error


def _require_same_classes(files: list[Path]) -> None:
    """`datasets` would read every file's label numbers by the first file's names."""

    def classes(file: Path) -> dict[str, list[str]]:
        features = datasets.Features.from_arrow_schema(pq.read_schema(file))
        return {key: item.names for key, item in features.items() if isinstance(item, datasets.ClassLabel)}

    first = classes(files[0])
    for file in files[1:]:
        if classes(file) != first:
            raise IGOError(f"{str(files[0])!r} and {str(file)!r} are of one split, but list other classes.")


def _warn_of_missing_shards(files: list[Path]) -> None:
    """Warn of a download that stopped half-way, which would otherwise be a smaller data set."""
    mark = re.search(r"-\d+-of-(\d+)", files[0].stem)
    if mark and len(files) < int(mark[1]):
        warnings.warn(
            f"Found only {len(files)} of the {int(mark[1])} shards of {str(files[0])!r}.", stacklevel=2
        )
