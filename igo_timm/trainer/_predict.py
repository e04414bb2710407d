"""Provides `predict`, which classifies images that have no labels with a run's stored model."""

import io
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import datasets
import numpy as np
import torch
from PIL import ExifTags, Image
from timm.utils import natural_key
from torch import nn

from igo_timm._checks import check_whole
from igo_timm._errors import IGOError
from igo_timm.trainer._evaluate import batch_logits, ranked, stored_batch_size, stored_model
from igo_timm.trainer._folder import read_config
from igo_timm.trainer._model_config import output_name
from igo_timm.trainer._processes import Processes
from igo_timm.trainer.data._batches import Split
from igo_timm.trainer.data._samples import Labels, Samples
from igo_timm.trainer.data._settings import DataInfo, DataSettings
from igo_timm.trainer.data._sources import IMAGE_SUFFIXES, visible_files

_Input: TypeAlias = str | os.PathLike[str] | Image.Image
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def predict(
    run: str | os.PathLike[str],
    images: _Input | Iterable[_Input],
    *,
    topk: int = 1,
    model: nn.Module | None = None,
    best: bool = False,
    precision: str = "auto",
    device: str | None = None,
    micro_batch_size: int | None = None,
    workers: int = DataSettings.workers,
) -> list[dict[str, Any]]:
    """Name the likeliest classes of new images, with a run's stored model.

    Args:
        run: The run folder.
        images: A file, a folder or a Pillow image, or several of them.
        topk: The number of classes to give for each image.
        model: A module to load the weights into, for a run whose model timm cannot rebuild.
        best: Use the best epoch's weights, and not the last.
        precision: `fp32`, `bf16`, `fp16`, or `auto` for the run's.
        device: A name such as `cpu` or `cuda:1`. Default: the accelerator, if there is one.
        micro_batch_size: The number of images to classify at a time. Default: the run's.
        workers: The number of processes that read the images.

    Returns:
        `topk` rows for each image, in order. Each is a dictionary of `image`, `rank` (from 1), `label` and
        `probability`.

    Raises:
        IGOError: The folder holds no trained model, or an image cannot be read.

    Example::

        for row in igo_timm.predict("runs/photos", "new_photos", topk=2):
            print(row["image"], row["label"], row["probability"])
    """
    check_whole("topk", topk)
    check_whole("workers", workers, at_least=0)
    config = read_config(run)
    batch_size = stored_batch_size(config, micro_batch_size)
    info = DataInfo(**config["data"])
    names, samples = _find_images(images, info)
    instead = "igo_timm.predict(run, images, model=your_module)"
    model, numerics = stored_model(run, model, best, precision, Processes(device=device).device, instead)
    reading = DataSettings(workers=workers if len(names) > batch_size else 0)
    split = Split(samples, None, info, 0, numerics.device, reading)

    classes, probabilities = [], []
    for logits, _ in batch_logits(model, split, range(len(names)), numerics, batch_size):
        top = ranked(logits, topk)
        classes += top.tolist()
        probabilities += torch.softmax(logits, dim=1).gather(1, top).tolist()
    if broken := np.flatnonzero(np.isnan(probabilities).any(axis=1)).tolist():
        raise IGOError(
            f"the model's output for {names[broken[0]]} is not finite at precision {numerics.precision}; "
            "try --precision fp32, or --best"
        )
    return [
        {"image": name, "rank": rank, "label": output_name(info, index), "probability": probability}
        for name, indices, values in zip(names, classes, probabilities, strict=True)
        for rank, (index, probability) in enumerate(zip(indices, values, strict=True), start=1)
    ]


def _find_images(images: _Input | Iterable[_Input], info: DataInfo) -> tuple[list[str], Samples]:
    """Return a name for each of the given images, and the images as samples that a `Split` can read."""
    names: list[str] = []
    cells: list[dict[str, Any]] = []
    is_many = isinstance(images, Iterable) and not isinstance(images, str | bytes)
    for place, item in enumerate(images if is_many else [images]):  # type: ignore[arg-type]
        if isinstance(item, Image.Image):
            names.append(f"image {place}")
            cells.append({"bytes": _losslessly_encoded(item), "path": None})
        elif isinstance(item, str | os.PathLike):
            for file in _image_files(item):
                names.append(file)
                cells.append({"bytes": None, "path": str(Path(file).absolute())})
        else:
            raise IGOError(f"images must be files, folders or Pillow images, not {type(item).__name__}")
    if not names:
        raise IGOError("no images were given")
    try:
        table = datasets.Dataset.from_dict({"image": cells}).with_format("arrow")
    except UnicodeEncodeError as error:
        raise IGOError(f"the name {error.object!r} is not valid UTF-8; rename the file") from error
    unread_labels = Labels(info.class_names, np.zeros(len(names), np.int64), declared=True)
    return names, Samples("input", table, np.arange(len(names)), unread_labels)


def _image_files(given: str | os.PathLike[str]) -> Iterator[str]:
    """Yield the image files in a folder, or the one file that is named, whatever its suffix."""
    path = Path(given).expanduser()
    try:
        if not os.fspath(given) or not path.exists():
            raise IGOError(f"there is no file or folder {os.fspath(given)!r}")
        if not path.is_dir():
            yield str(path)
            return
        files = [f for f in visible_files(path, frozenset()) if Path(f).suffix.lower() in IMAGE_SUFFIXES]
    except OSError as error:
        raise IGOError(f"cannot read {path}: {error}") from error
    if not files:
        raise IGOError(f"found no images in the folder {path}")
    yield from sorted(files, key=natural_key)


def _losslessly_encoded(image: Image.Image) -> bytes:
    """Encode a Pillow image as PNG or TIFF, with its orientation.

    `datasets` would read the file that the image came from, whatever was done to it since.
    """
    image.load()
    buffer, orientation = io.BytesIO(), Image.Exif()
    orientation[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    image.save(buffer, "PNG" if image.mode in _PNG_MODES else "TIFF", exif=orientation)
    return buffer.getvalue()
