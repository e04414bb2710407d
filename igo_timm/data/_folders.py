"""Class folders, with or without split folders around them."""

import os
import warnings
from collections import defaultdict
from pathlib import Path
from typing import TypeAlias

import datasets

from igo_timm._errors import IGOError
from igo_timm.data._split_names import split_role

# HEIC is listed so that such photos fail by name, and are not left out, where Pillow lacks the plugin.
IMAGE_SUFFIXES = frozenset(
    ".avif .bmp .gif .heic .heif .jfif .jp2 .jpe .jpeg .jpg .pbm .pgm .png .pnm .ppm .tif .tiff .webp".split()  # noqa: SIM905
)

_Tree: TypeAlias = dict[tuple[str, ...], list[str]]  # From a folder's relative path to its own images.


def read_class_folders(images: list[str], root: Path) -> dict[str, datasets.Dataset]:
    """Label each image with its class folder's name. An image outside any has no label.

    `datasets`' own folder reader takes `cat/test_1.jpg` for a test image, and a class `train` for a split.
    """
    by_folder = defaultdict(list)
    for image in images:
        by_folder[image.rpartition(os.sep)[0]].append(image)
    tree = _unwrap({Path(folder).relative_to(root).parts: files for folder, files in by_folder.items()})
    splits = _split_trees(tree)
    if not any(folder for split in splits.values() for folder in split):
        raise IGOError(f"The images in {str(root)!r} have no labels; put them in one folder per class.")
    for table in (*root.glob("metadata.*"), *root.glob("*/metadata.*")):
        if table.suffix in (".csv", ".jsonl", ".parquet"):
            warnings.warn(f"{str(table)!r} is not read: the labels are the folders' names.", stacklevel=2)
    return {name: _as_dataset(split) for name, split in splits.items()}


def _children(tree: _Tree) -> dict[str, _Tree]:
    children: dict[str, _Tree] = defaultdict(dict)
    for folder, files in tree.items():
        if folder:
            children[folder[0]][folder[1:]] = files
    return children


def _is_nested(tree: _Tree) -> bool:
    """Tell a folder of folders, perhaps with a stray picture, from a folder of images."""
    return sum(len(files) for folder, files in tree.items() if folder) > len(tree.get((), ()))


def _unwrap(tree: _Tree) -> _Tree:
    """Step into a lone folder of folders, as unpacking an archive leaves."""
    children = _children(tree)
    if len(children) == 1 and _is_nested(tree):
        (child,) = children.values()
        if _is_nested(child):
            return _unwrap({**child, (): [*child.get((), []), *tree[()]]} if () in tree else child)
    return tree


def _split_trees(tree: _Tree) -> dict[str, _Tree]:
    children = _children(tree)
    if children and all(len(folder) > 1 and split_role(folder[1]) for folder in tree if folder):
        children = _children({(f[1], f[0], *f[2:]): files for f, files in tree.items() if f})  # cat/train/…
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


def _as_dataset(tree: _Tree) -> datasets.Dataset:
    for name, child in _children(tree).items():
        if len(child) > 1:
            warnings.warn(
                f"The folders inside a class folder, such as {name!r}, count as that class.", stacklevel=2
            )
            break
    folders = sorted(tree)
    columns = {
        "image": [file for folder in folders for file in tree[folder]],
        "label": [folder[0] if folder else "" for folder in folders for _ in tree[folder]],
    }
    try:
        return datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    except UnicodeEncodeError as error:
        raise IGOError(f"The name {error.object!r} is not valid UTF-8; rename the file.") from error
