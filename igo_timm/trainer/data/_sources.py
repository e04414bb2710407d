"""Loads the `dataset` that a user gave, from the Hub, parquet files or folders, as named splits."""

import glob
import os
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from igo_timm._errors import IGOError
from igo_timm.trainer.data._cache import cache_entry
from igo_timm.trainer.data._samples import respell_columns, stores_images
from igo_timm.trainer.data._settings import FOLDER_LABELS, READS_AS_TYPED, READS_TABLES, DataSettings
from igo_timm.trainer.data._split_column import divide_by_column
from igo_timm.trainer.data._split_names import is_plain_split_name, split_role
from igo_timm.trainer.data._tables import is_metadata, read_metadata, refuse_other_tables

DatasetSource: TypeAlias = str | os.PathLike[str] | datasets.DatasetDict | datasets.Dataset
_Loaded: TypeAlias = Mapping[str, datasets.Dataset] | datasets.Dataset

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SYSTEM_FOLDERS = {
    "__MACOSX",
    "__pycache__",
    "@eaDir",
    "$RECYCLE.BIN",
    "System Volume Information",
    "lost+found",
}
_PART_NAME = re.compile(r"(?i)(image|img|photo|part|batch|shard|chunk|fold|folder|data|vol)s?[-_ .]?\d+")
_ALLOWED = "--dataset takes a Hub name, parquet files, a save_to_disk folder or class folders"


def load_splits(source: DatasetSource, settings: DataSettings, reading: int) -> dict[str, datasets.Dataset]:
    """Load a data set, and return its non-empty splits by name. Only a Hub name touches the network.

    `reading` is the version of the rules by which the run reads its data.
    """
    if isinstance(source, str) and _is_hub_name(name := source.removeprefix("hfds/")):  # As timm spells it.
        source = _read_hub(name, settings.dataset_config, settings.dataset_revision)
    elif settings.dataset_config or settings.dataset_revision:
        warnings.warn("--dataset-config and --dataset-revision do nothing for local data.", stacklevel=2)
    loaded = _read(source, settings, reading) if isinstance(source, str | os.PathLike) else source
    if isinstance(loaded, datasets.Dataset):
        loaded = {"train": loaded}
    if not isinstance(loaded, Mapping) or not all(isinstance(s, datasets.Dataset) for s in loaded.values()):
        raise IGOError(f"dataset must be a name, path, Dataset or DatasetDict, not {type(source).__name__}.")
    splits = {str(name): split for name, split in loaded.items() if len(split)}
    if not splits:
        raise IGOError("The data set has no rows.")
    if any(split.format["type"] == "custom" for split in splits.values()):
        _doubt("A data set's transform is not applied: use map(), or drop it by with_format(None).", reading)
    if reading >= READS_AS_TYPED:
        splits = {name: respell_columns(split, settings) for name, split in splits.items()}
        if len(splits) == 1:
            ((name, rows),) = splits.items()
            splits = divide_by_column(name, rows, settings)
    return splits


def _doubt(message: str, reading: int) -> None:
    """Refuse doubtful data, or only warn of it in a run that began before it was refused."""
    if reading >= READS_TABLES:
        raise IGOError(message)
    warnings.warn(message, stacklevel=2)


def _read(source: str | os.PathLike[str], settings: DataSettings, reading: int) -> _Loaded:
    """Read the data at a local path: a folder, a parquet file, or a pattern of parquet files."""
    name = os.fspath(source).removeprefix("hfds/")
    if not name:
        raise IGOError(f"{_ALLOWED}, not an empty name.")
    path = Path(name).expanduser().absolute()
    try:
        if path.is_dir():
            return _read_folder(path.resolve(), settings, reading)
        if path.suffix.lower() == ".parquet":
            files = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
            if files:
                return _read_parquet(files, Path(os.path.commonpath([file.parent for file in files])))
        elif path.exists():
            raise IGOError(f"Cannot read the file {name!r}: {_ALLOWED}.")
    except OSError as error:
        raise IGOError(f"Cannot read the data set {name!r}: {error}") from error
    raise IGOError(f"{name!r} does not exist: {_ALLOWED}.")


def _read_folder(root: Path, settings: DataSettings, reading: int) -> _Loaded:
    """Read a `save_to_disk` folder, parquet files, images with a table of labels, or class folders."""
    if (root / "dataset_dict.json").is_file() or _is_saved_split(root):
        return _read_saved(root)
    files = list(visible_files(root, frozenset()))
    suffixes = [os.path.splitext(file)[1].lower() for file in files]  # noqa: PTH122 (Path is slow by the million)
    images = [file for file, suffix in zip(files, suffixes, strict=True) if suffix in IMAGE_SUFFIXES]
    tables = [Path(file) for file, suffix in zip(files, suffixes, strict=True) if suffix == ".parquet"]
    if tables and (not images or any(map(_holds_images, tables))):
        _check_shards(tables, reading)
        return _read_parquet(tables, root)
    if saved := [folder for folder in sorted(root.iterdir()) if not images and _is_saved_split(folder)]:
        return {folder.name: _read_saved(folder) for folder in saved}
    if not images:
        raise IGOError(f"Found no images or parquet files in {str(root)!r}: {_ALLOWED}.")
    others = [file for file, suffix in zip(files, suffixes, strict=True) if suffix not in IMAGE_SUFFIXES]
    folders_are_classes = reading < READS_TABLES or settings.target_key == FOLDER_LABELS
    if not folders_are_classes:
        if metadata := [Path(file) for file in others if is_metadata(file, reading)]:
            return _read_listed(metadata, images, root, settings, reading)
        refuse_other_tables(others, images)
    splits = _split_trees(_tree(images, root))
    if not any(folder for split in splits.values() for folder in split):
        raise IGOError(
            f"The images in {str(root)!r} have no labels; put them in one folder per class, "
            "or list them in a metadata.csv."
        )
    if not folders_are_classes:
        _refuse_doubtful_classes(splits)
    label_key = FOLDER_LABELS if settings.target_key == FOLDER_LABELS else "label"
    return {name: _as_dataset(split, label_key) for name, split in splits.items()}


def _refuse_doubtful_classes(splits: Mapping[str, "_Tree"]) -> None:
    """Refuse class folders that hold further folders, or that are named like the parts of a download."""
    nested = [name for split in splits.values() for name, child in _children(split).items() if len(child) > 1]
    if nested:
        raise IGOError(
            f"The folder {nested[0]!r} holds folders of images. If those are the classes, point --dataset at "
            f"it; if it is one class, give --target-key {FOLDER_LABELS}."
        )
    numbered = [name for split in splits.values() for name in _children(split) if _PART_NAME.fullmatch(name)]
    if len(numbered) > 1:
        raise IGOError(
            f"The folders {numbered[:2]} look like parts of a download, not classes. List the labels in a "
            f"metadata.csv beside them; if they are classes, give --target-key {FOLDER_LABELS}."
        )


def _is_saved_split(folder: Path) -> bool:
    """Tell whether `Dataset.save_to_disk` wrote this folder."""
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def _read_saved(folder: Path) -> datasets.DatasetDict | datasets.Dataset:
    try:
        return datasets.load_from_disk(str(folder))
    except (ValueError, KeyError) as error:
        raise IGOError(f"The save_to_disk folder {str(folder)!r} is damaged: {error!r}") from error


def visible_files(folder: Path, above: frozenset[Path]) -> Iterator[str]:
    """Yield the paths of all files under a folder, in order, except hidden and system files.

    `above` holds the folders on the way here. Unlike timm's walk, this follows no cycle of links, and fails
    on a folder that it cannot read.
    """
    real = folder.resolve()
    if real in above:
        return
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        if entry.name.startswith(".") or entry.name in _SYSTEM_FOLDERS:
            continue
        if entry.is_dir():
            yield from visible_files(Path(entry.path), above | {real})
        else:
            yield entry.path


# The Hub


def _is_hub_name(name: str) -> bool:
    is_local = os.path.lexists(name) or name.lower().endswith(".parquet")
    return bool(_HUB_NAME.fullmatch(name)) and not is_local


def _read_hub(name: str, config: str | None, revision: str | None) -> datasets.DatasetDict:
    # Where the Hub fails, `datasets` takes its newest copy of any revision, so each gets a cache of its own.
    cache_dir = revision and str(cache_entry("revisions", revision))
    try:
        return datasets.load_dataset(name, config, revision=revision, cache_dir=cache_dir)
    except Exception as error:  # The Hub's client, its HTTP library and each builder have their own classes.
        reason = " ".join(str(error).split()).rstrip(".")
        if status := _http_status(error):  # `datasets` leaves it out.
            reason += f" (HTTP {status})"
        raise IGOError(
            f"{name!r} is not a local path, and loading it from the Hugging Face Hub failed: {reason}. "
            "Point --dataset at a local copy, or check the name and any --dataset-config."
        ) from error


def _http_status(error: BaseException) -> int | None:
    """Return the status code of the Hub's answer that led to an error, if one did."""
    cause = error.__cause__ or error.__context__
    while cause is not None:
        response = getattr(cause, "response", None)  # The error's class depends on the Hub client's version.
        if response is not None:
            return response.status_code
        cause = cause.__cause__ or cause.__context__
    return None


# Parquet files, sorted into splits by their names

_SHARD_MARK = re.compile(r"[-_.]\d+-of-\d+.*|[-_.]?(part|shard)?[-_.]?\d+$")


def _holds_images(file: Path) -> bool:
    """Tell whether a parquet file has a column of images, and so is a shard and not a stray table."""
    try:
        return any(stores_images(column.type) for column in pq.read_schema(file))
    except pa.ArrowInvalid as error:
        raise IGOError(f"{str(file)!r} is not a whole parquet file; fetch or write it again.") from error


def _read_parquet(files: list[Path], root: Path) -> dict[str, datasets.Dataset]:
    """Read parquet files under `root` into splits by their names. If none names a split, all train."""
    files = [file for file in files if _holds_images(file)] or files
    shards = defaultdict(list)
    for file in files:
        shards[_split_name(file.relative_to(root))].append(file)
    if not any(map(split_role, shards)):
        return {"train": _read_split(files)}
    for name, members in shards.items():
        if len(folders := sorted({str(file.parent) for file in members})) > 1:
            raise IGOError(f"The split {name!r} is in the folders {folders[:2]}; give --dataset one of them.")
    return {name: _read_split(members) for name, members in shards.items()}


def _split_name(file: Path) -> str:
    """Return the name of the split that a parquet file belongs to, from its own name or its folder's.

    >>> [_split_name(Path(p)) for p in ("data/train-00001-of-00010.parquet", "val/0.parquet")]
    ['train', 'val']
    """
    stem = _SHARD_MARK.sub("", file.stem)
    folder = file.parent.name
    if is_plain_split_name(folder) or (split_role(folder) and not split_role(stem)):
        return folder
    return stem or folder


def _read_split(files: list[Path]) -> datasets.Dataset:
    """Read parquet files as one split."""
    _require_same_classes(files)
    # `datasets` keys its copy by modification time, which copying tools preserve. They cannot set ctime.
    stats = [file.stat() for file in files]
    key = [(str(f), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for f, s in zip(files, stats, strict=True)]
    patterns = [glob.escape(str(file)) for file in files]
    try:
        # Unlike `load_dataset`, this reports no download count over the network.
        return datasets.Dataset.from_parquet(patterns, cache_dir=str(cache_entry("parquet", key)))
    except (datasets.exceptions.DatasetGenerationError, ValueError) as error:
        cause = " ".join(str(error.__cause__ or error).split())[:200]
        raise IGOError(f"Cannot read the split of {str(files[0])!r} as one table: {cause}") from error


def _require_same_classes(files: list[Path]) -> None:
    """Refuse shards that list different classes, since `datasets` would give all the first one's."""

    def classes(file: Path) -> dict[str, list[str]]:
        features = datasets.Features.from_arrow_schema(pq.read_schema(file))
        return {key: item.names for key, item in features.items() if isinstance(item, datasets.ClassLabel)}

    first = classes(files[0])
    for file in files[1:]:
        if classes(file) != first:
            raise IGOError(f"{str(files[0])!r} and {str(file)!r} are of one split, but list other classes.")


def _check_shards(files: list[Path], reading: int) -> None:
    """Refuse a split that lacks some of its numbered shards, as after a download that stopped half-way."""
    marks = (re.fullmatch(r"(.*)-\d+-of-(\d+)[^/\\]*", str(file)) for file in files)
    for (name, total), count in Counter(mark.groups() for mark in marks if mark).items():
        if count < int(total):
            advice = "Fetch the others, or give --dataset a pattern such as 'folder/*.parquet' to use these."
            _doubt(f"Found only {count} of the {int(total)} shards of {name!r}. {advice}", reading)


# Folders of images, with or without split folders around them

# HEIC is listed so that such photos fail by name, and are not left out, where Pillow lacks the plugin.
IMAGE_SUFFIXES = frozenset(
    ".avif .bmp .gif .heic .heif .jfif .jp2 .jpe .jpeg .jpg .pbm .pgm .png .pnm .ppm .tif .tiff .webp".split()  # noqa: SIM905
)

_Tree: TypeAlias = dict[tuple[str, ...], list[str]]  # From a folder's relative path to its own images.


def _tree(images: Sequence[str], root: Path) -> _Tree:
    """Group images by their folders under `root`.

    `datasets`' own search takes `cat/test_1.jpg` for a test image, and a class `train` for a split.
    """
    by_folder = defaultdict(list)
    for image in images:
        by_folder[image.rpartition(os.sep)[0]].append(image)
    return _unwrap({Path(folder).relative_to(root).parts: files for folder, files in by_folder.items()})


def _read_listed(
    tables: list[Path], images: list[str], root: Path, settings: DataSettings, reading: int
) -> _Loaded:
    """Read the images that metadata tables list. Their column `split`, or else the folders, give splits."""
    rows, paths, split_names = read_metadata(tables, settings, reading)
    row_of = {path: row for row, path in enumerate(paths) if path}
    if unlisted := [image for image in images if image not in row_of]:
        warnings.warn(
            f"Leaving out {len(unlisted)} images to which the metadata gives no label, such as "
            f"{unlisted[0]!r}.",
            stacklevel=2,
        )
    members = defaultdict(list)
    if split_names is not None:
        for row in row_of.values():
            members[split_names[row]].append(row)
    else:
        tree = _tree(list(row_of), root)
        are_splits = sum(map(is_plain_split_name, _children(tree))) > 1 and () not in tree
        for name, split in (_children(tree) if are_splits else _split_trees(tree)).items():
            members[name] = sorted(row_of[file] for files in split.values() for file in files)
    return {name: rows.select(members[name], keep_in_memory=True) for name in sorted(members)}


def _children(tree: _Tree) -> dict[str, _Tree]:
    """Return the tree of each folder at the top of `tree`, by its name."""
    children: dict[str, _Tree] = defaultdict(dict)
    for folder, files in tree.items():
        if folder:
            children[folder[0]][folder[1:]] = files
    return children


def _is_nested(tree: _Tree) -> bool:
    """Tell whether most of a folder's images lie in its subfolders, and not in the folder itself."""
    return sum(len(files) for folder, files in tree.items() if folder) > len(tree.get((), ()))


def _unwrap(tree: _Tree) -> _Tree:
    """Return a tree of images without the lone folders that wrap it, such as unpacking an archive leaves."""
    children = _children(tree)
    if len(children) == 1 and _is_nested(tree):
        (child,) = children.values()
        if _is_nested(child):
            if () in tree:  # Stray images beside that folder stay strays.
                child[()] = [*child.get((), []), *tree[()]]
            return _unwrap(child)
    return tree


def _split_trees(tree: _Tree) -> dict[str, _Tree]:
    """Divide a tree of images into splits by its folders' names. Without split folders, all is `train`."""
    children = _children(tree)
    if children and all(len(folder) > 1 and split_role(folder[1]) for folder in tree if folder):
        # The splits lie inside the classes, so read cat/train/… as train/cat/….
        swapped = {(path[1], path[0], *path[2:]): files for path, files in tree.items() if path}
        children = _children(swapped)
    named = [child for name, child in children.items() if split_role(name)]
    # A folder `train` of images beside `tulip` and `turtle` is a class, as in CIFAR-100.
    if not named or not (len(named) == len(children) or any(map(_is_nested, named))):
        return {"train": tree}
    if len(named) == 1 and len(children) > 2:
        name = next(filter(split_role, children))
        raise IGOError(
            f"The folder {name!r} may be a split or a class. If a split, point --dataset at it; "
            "if a class, move its images out of its subfolders."
        )
    if () in tree:
        warnings.warn(f"Leaving out images beside the split folders, such as {tree[()][0]!r}.", stacklevel=2)
    return {name: _unwrap(child) for name, child in children.items()}


def _as_dataset(tree: _Tree, label_key: str) -> datasets.Dataset:
    """Label each image with its class folder's name. An image outside any has no label."""
    folders = sorted(tree)
    columns = {
        "image": [file for folder in folders for file in tree[folder]],
        label_key: [folder[0] if folder else "" for folder in folders for _ in tree[folder]],
    }
    try:
        return datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    except UnicodeEncodeError as error:
        raise IGOError(f"The name {error.object!r} is not valid UTF-8; rename the file.") from error
