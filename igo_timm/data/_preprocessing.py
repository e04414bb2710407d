"""The preprocessing that suits a data set and a model."""

import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import psutil

from igo_timm._errors import IGOError
from igo_timm.data._augment import MAX_ROTATED_SIDE
from igo_timm.data._info import DataInfo
from igo_timm.data._labels import merge_classes
from igo_timm.data._pixels import image_bytes
from igo_timm.data._selection import Selection
from igo_timm.data._settings import DataSettings

SMALL_SIDE = 96
MEMORY_PATH_BYTES = 2 * 2**30  # Fixed, so that every process on every machine takes the same path.

_SURVEYED = 256
_UNIFORM_SHARE = 0.9


def describe(
    selection: Selection, settings: DataSettings, model_cfg: Mapping[str, Any], pretrained: bool
) -> DataInfo:
    """Describe a new run's data. Without `pretrained`, mean and std are neutral until they are measured."""
    class_names = _class_names(selection)
    in_chans, *input_size = model_cfg.get("input_size") or (3, 224, 224)
    crop_pct, crop_mode = model_cfg.get("crop_pct") or 0.875, model_cfg.get("crop_mode") or "center"
    if pretrained:
        mean, std = _pretrained_statistics(model_cfg, in_chans)
    else:
        survey = [(image.mode, image.size) for image in selection.train.spread(_SURVEYED).decoded()]
        in_chans = 1 if all(mode == "L" for mode, _ in survey) else 3
        mean, std = [0.0] * in_chans, [1.0] * in_chans
        ((width, height), count) = Counter(size for _, size in survey).most_common(1)[0]
        if max(width, height) <= SMALL_SIDE and count >= _UNIFORM_SHARE * len(survey):
            input_size, crop_pct, crop_mode = [height, width], 1.0, "center"
    if settings.img_size is not None:
        input_size = [settings.img_size] * 2
    augment = _augment(settings, max(input_size))
    num_bytes = (len(selection.train) + len(selection.eval)) * image_bytes(in_chans, input_size)
    return DataInfo(
        class_names=class_names,
        in_chans=in_chans,
        input_size=input_size,
        mean=mean,
        std=std,
        crop_pct=float(crop_pct),
        crop_mode=crop_mode,
        interpolation=model_cfg.get("interpolation") or "bicubic",
        augment=augment,
        data_path=_data_path(settings.data_path, augment, num_bytes),
        train_samples=len(selection.train),
        eval_samples=len(selection.eval),
        fingerprint=selection.train.fingerprint(),
        held_out=selection.held_out,
    )


def _class_names(selection: Selection) -> list[str]:
    train, evaluation = selection.train.labels, selection.eval.labels
    if len(train.names) < 2:
        raise IGOError(f"Training needs at least two classes, but the data has only {train.names}.")
    known = set(train.names)
    unseen = [name for name in evaluation.present() if name not in known]
    if len(unseen) == len(evaluation.present()):
        raise IGOError(
            f"The split {selection.eval.split!r} shares no class with {selection.train.split!r} "
            f"({unseen[:3]} against {train.names[:3]}); use --val-split or --holdout."
        )
    if unseen:
        warnings.warn(f"{len(unseen)} evaluation classes have no training rows: {unseen[:5]}.", stacklevel=2)
    return merge_classes(train, evaluation)


def _pretrained_statistics(model_cfg: Mapping[str, Any], in_chans: int) -> tuple[list[float], list[float]]:
    mean, std = ([float(value) for value in model_cfg.get(key) or ()] for key in ("mean", "std"))
    if in_chans not in (1, 3) or {len(mean), len(std)} - {1, in_chans}:
        raise IGOError(
            "--pretrained needs a model for 1 or 3 channels whose config has their mean and std, "
            f"not {in_chans} channels with mean {mean} and std {std}."
        )
    return mean * (in_chans // len(mean)), std * (in_chans // len(std))


def _augment(settings: DataSettings, side: int) -> str:
    if settings.augment == "paper" and side > MAX_ROTATED_SIDE:
        raise IGOError(f"--augment paper takes inputs of up to {MAX_ROTATED_SIDE} pixels a side, not {side}.")
    if settings.augment is not None:
        return settings.augment
    if side <= SMALL_SIDE:
        return "paper"
    return "crop_flip" if settings.data_path == "memory" else "imagenet"


def _data_path(wanted: str, augment: str, num_bytes: int) -> str:
    if wanted == "auto":
        return "memory" if augment != "imagenet" and num_bytes <= MEMORY_PATH_BYTES else "disk"
    if wanted == "memory" and num_bytes > psutil.virtual_memory().total:
        raise IGOError(
            f"The decoded images take {num_bytes / 2**30:,.0f} GiB, too much; use --data-path disk."
        )
    return wanted
