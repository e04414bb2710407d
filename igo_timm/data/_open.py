"""Open a data set for a run."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from igo_timm.data._disk import DiskSplit
from igo_timm.data._info import DataInfo
from igo_timm.data._memory import MemorySplit
from igo_timm.data._pixels import decode_all, image_bytes
from igo_timm.data._preprocessing import MEMORY_PATH_BYTES, describe
from igo_timm.data._samples import Samples
from igo_timm.data._selection import select_for_scoring, select_for_training
from igo_timm.data._settings import DEFAULT_DATASET, DataSettings
from igo_timm.data._sources import Source, load_splits
from igo_timm.data._split import Split

__all__ = ["DEFAULT_DATASET", "DataInfo", "ImageData", "Split", "open_data"]

_logger = logging.getLogger(__name__)
_MEASURED_SAMPLES = 1024
_MEASURED_BYTES = 2**27


@dataclass(frozen=True)
class ImageData:
    """A run's two splits, and what its folder records about them."""

    train: Split
    eval: Split
    info: DataInfo


def open_data(
    dataset: Source,
    settings: DataSettings,
    *,
    seed: int,
    device: torch.device,
    model_cfg: Mapping[str, Any] | None = None,
    pretrained: bool = False,
    stored: DataInfo | None = None,
    eval_only: bool = False,
) -> ImageData:
    """Find a data set's splits, columns and classes, and make its images ready to be batched.

    Args:
        dataset: A Hub name, a local path, or a loaded data set.
        settings: The user's choices.
        seed: Decides the augmentation, but not which samples are held out or in a subset.
        device: Where the batches go.
        model_cfg: The timm model's `pretrained_cfg`.
        pretrained: Take size, channels and normalisation from `model_cfg`, not from the data.
        stored: An earlier run's info, whose classes, preprocessing and path are kept. The counts and the
            fingerprint that come back are those of the data as it is now.
        eval_only: Score the `stored` run, perhaps on other data. `train` is then empty.
    """
    splits = load_splits(dataset)
    if eval_only and stored is not None:
        selection = select_for_scoring(splits, settings, stored)
    else:
        selection = select_for_training(splits, settings)
    train, evaluation, held_out = selection

    decoded_train = None
    if stored is None:
        info = describe(selection, settings, model_cfg or {}, pretrained)
        if not pretrained:
            info, decoded_train = _with_measured_statistics(info, train)
    else:
        info = replace(
            stored,
            train_samples=len(train),
            eval_samples=len(evaluation),
            fingerprint=train.fingerprint(),
            held_out=held_out,
        )

    info = replace(info, eval_fingerprint=evaluation.fingerprint())

    # Both paths score alike, so data that is only scored need not fit where the run's own did.
    too_large = (
        eval_only and len(evaluation) * image_bytes(info.in_chans, info.input_size) > MEMORY_PATH_BYTES
    )
    in_memory = info.data_path == "memory" and not too_large

    def make_split(samples: Samples, decoded: dict[str, np.ndarray] | None = None) -> Split:
        if not in_memory or not samples:
            return DiskSplit(samples, info, seed, device, settings.workers)
        targets = samples.labels.targets(info.class_names)
        return MemorySplit((decoded or decode_all(samples, info))["pixels"], targets, info, seed, device)

    data = ImageData(
        make_split(train[np.arange(0)] if eval_only else train, decoded_train), make_split(evaluation), info
    )
    _logger.info(
        "Data: %s%d images of %r for evaluation, %d classes, %d×%d×%d, augment %s, read from %s.",
        "" if eval_only else f"{len(train)} images of {train.split!r} for training, ",
        len(evaluation),
        evaluation.split,
        len(info.class_names),
        info.in_chans,
        *info.input_size,
        info.augment,
        "memory" if in_memory else "disk",
    )
    return data


def _with_measured_statistics(
    info: DataInfo, train: Samples
) -> tuple[DataInfo, dict[str, np.ndarray] | None]:
    """Fill in mean and std. Also return the decoded training split, where it can be used as it is."""
    in_memory = info.data_path == "memory"
    count = min(_MEASURED_SAMPLES, _MEASURED_BYTES // image_bytes(info.in_chans, info.input_size))
    decoded = decode_all(train if in_memory else train.spread(max(count, 1)), info)
    measured = replace(info, mean=decoded["mean"].tolist(), std=decoded["std"].tolist())
    # A border was black just now, and is to have the mean's colour.
    return measured, decoded if in_memory and info.crop_mode != "border" else None
