"""Opens a data set for a run, with the preprocessing that suits it and the model."""

import logging
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import psutil
import torch

from igo_timm._errors import IGOError
from igo_timm.trainer.data._batches import MAX_ROTATED_SIDE, Split
from igo_timm.trainer.data._cache import decode_all
from igo_timm.trainer.data._images import decoded, image_bytes, pixel_ranges
from igo_timm.trainer.data._samples import Samples, merge_classes
from igo_timm.trainer.data._selection import Selection, select_for_scoring, select_for_training
from igo_timm.trainer.data._settings import READS_AS_TYPED, DataInfo, DataSettings, reading_version
from igo_timm.trainer.data._sources import DatasetSource, load_splits

SMALL_SIDE = 96
MEMORY_PATH_BYTES = 2 * 2**30  # Fixed, so that every process on every machine takes the same path.

_logger = logging.getLogger(__name__)
_MEASURED_SAMPLES = 1024
_MEASURED_BYTES = 2**27
_SURVEYED = 256
_REMEMBERED = 32
_UNIFORM_SHARE = 0.9


@dataclass(frozen=True)
class ImageData:
    """A run's two splits, and what its folder records about them."""

    train: Split
    eval: Split
    info: DataInfo


def open_data(
    dataset: DatasetSource,
    settings: DataSettings,
    *,
    seed: int,
    device: torch.device,
    model_cfg: Mapping[str, Any] | None = None,
    pretrained: bool = False,
    stored: DataInfo | None = None,
    eval_only: bool = False,
    source: DataInfo | None = None,
) -> ImageData:
    """Find a data set's splits, columns and classes, and make its images ready to be batched.

    Args:
        dataset: What the user gave as the data.
        settings: How to read it.
        seed: Decides the augmentation.
        device: Where the batches go.
        model_cfg: timm's `pretrained_cfg` of the model.
        pretrained: Take all preprocessing from `model_cfg`, and measure none on the data.
        stored: The info of an existing run, whose classes and preprocessing to keep. The counts and
            fingerprints in the result are those of the data as it is now.
        eval_only: Open the data only to score the `stored` run, and leave `train` empty.
        source: The info of the run whose weights a new one starts from. No image that it trained on is
            held out.
    """
    splits = load_splits(dataset, settings, reading_version(stored))
    if eval_only and stored is not None:
        selection = select_for_scoring(splits, settings, stored)
    else:
        selection = select_for_training(splits, settings, stored, source)
    train, evaluation, held_out, _ = selection

    info = replace(
        stored or _describe(selection, settings, model_cfg or {}, pretrained),
        train_samples=len(train),
        eval_samples=len(evaluation),
        fingerprint=train.fingerprint(),
        eval_fingerprint=evaluation.fingerprint(),
        held_out=held_out,
    )
    if source is not None:
        info = replace(info, earlier_keys=sorted({*source.trained_keys, *source.earlier_keys}))
    train_arrays, size = None, image_bytes(info.in_chans, info.input_size)
    if stored is None and not pretrained:
        count = max(min(_MEASURED_SAMPLES, _MEASURED_BYTES // size), 1)
        measured = decode_all(train if info.data_path == "memory" else train.spread(count), info)
        info = replace(info, mean=measured["mean"].tolist(), std=measured["std"].tolist())
        # These pixels can serve for training, unless their border is black: it is to have the mean's colour.
        if info.data_path == "memory" and info.crop_mode != "border":
            train_arrays = measured

    # Both paths score alike, so data that is only scored need not fit where the run's own did.
    too_large_to_score = eval_only and len(evaluation) * size > MEMORY_PATH_BYTES
    in_memory = info.data_path == "memory" and not too_large_to_score

    def make_split(samples: Samples, arrays: dict[str, np.ndarray] | None = None) -> Split:
        if arrays is None and in_memory and samples:
            arrays = decode_all(samples, info)
        return Split(samples, arrays, info, seed, device, settings)

    _logger.info(
        "Data: %s%d images of %r for evaluation, %d classes, %d×%d×%d, augment %s, read from %s.",
        "" if eval_only else f"{len(train)} images of {train.split!r} for training, ",
        len(evaluation),
        f"{evaluation.split} (held out)" if held_out else evaluation.split,
        len(info.class_names),
        info.in_chans,
        *info.input_size,
        info.augment,
        "memory" if in_memory else "disk",
    )
    train = train[np.arange(0)] if eval_only else train
    return ImageData(make_split(train, train_arrays), make_split(evaluation), info)


def _describe(
    selection: Selection, settings: DataSettings, model_cfg: Mapping[str, Any], pretrained: bool
) -> DataInfo:
    """Choose a new run's classes and preprocessing from its data and the model's config.

    Without `pretrained`, the mean and std are placeholders, which the caller replaces by measured ones.
    """
    class_names = _class_names(selection)
    in_chans, *input_size = model_cfg.get("input_size") or (3, 224, 224)
    crop_pct, crop_mode = model_cfg.get("crop_pct") or 0.875, model_cfg.get("crop_mode") or "center"
    surveyed = selection.train.spread(_SURVEYED)
    ranges = pixel_ranges(surveyed)
    if pretrained:
        mean, std = _pretrained_statistics(model_cfg, in_chans)
    else:
        survey = [(image.mode, image.size) for image in decoded(surveyed, ranges)]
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
        data_path="disk" if settings.aa else _data_path(settings.data_path, augment, num_bytes),
        reading_version=READS_AS_TYPED,
        holdout_limit=selection.holdout_limit,
        trained_keys=sorted(surveyed.keys.tolist())[:_REMEMBERED],  # A later holdout would take these first.
        blend_alpha=True,
        pixel_ranges=ranges,
    )


def _class_names(selection: Selection) -> list[str]:
    """Return the run's classes, and refuse splits whose classes do not go together."""
    train, evaluation = selection.train.labels, selection.eval.labels
    if len(train.names) < 2:
        raise IGOError(f"Training needs at least two classes, but the data has only {train.names}.")
    unseen = sorted(set(evaluation.present()) - set(train.present()))
    if set(train.names).isdisjoint(evaluation.present()):
        raise IGOError(
            f"The split {selection.eval.split!r} shares no class with {selection.train.split!r} "
            f"({unseen[:3]} against {train.names[:3]}); use --val-split or --holdout."
        )
    spellings = {name.casefold(): name for name in train.present()}
    for name in unseen:
        if other := spellings.get(name.casefold()):
            raise IGOError(f"The training class {other!r} is {name!r} in evaluation; spell them alike.")
    if unseen:
        warnings.warn(
            f"{len(unseen)} evaluation classes have no training rows, such as {unseen[:5]}.", stacklevel=2
        )
    return merge_classes(train, evaluation)


def _pretrained_statistics(model_cfg: Mapping[str, Any], in_chans: int) -> tuple[list[float], list[float]]:
    """Return a pretrained model's mean and std, with one value for each channel."""
    mean, std = ([float(value) for value in model_cfg.get(key) or ()] for key in ("mean", "std"))
    if in_chans not in (1, 3) or {len(mean), len(std)} - {1, in_chans}:
        raise IGOError(
            "--pretrained needs a model for 1 or 3 channels whose config has their mean and std, "
            f"not {in_chans} channels with mean {mean} and std {std}."
        )
    return mean * (in_chans // len(mean)), std * (in_chans // len(std))


def _augment(settings: DataSettings, side: int) -> str:
    """Return the name of the augmentation: the one asked for, or the default for inputs of this side."""
    if settings.augment == "paper" and side > MAX_ROTATED_SIDE:
        raise IGOError(f"--augment paper takes inputs of up to {MAX_ROTATED_SIDE} pixels a side, not {side}.")
    for_large = "crop_flip" if settings.data_path == "memory" else "imagenet"
    augment = settings.augment or ("paper" if side <= SMALL_SIDE else for_large)
    if augment != "imagenet" and settings.crop_scale != DataSettings.crop_scale:
        warnings.warn(f"--crop-scale has no effect with --augment {augment}, only imagenet.", stacklevel=2)
    return augment


def _data_path(wanted: str, augment: str, num_bytes: int) -> str:
    """Decide whether decoded images of this total size are kept in `memory`, or read from `disk`."""
    if wanted == "auto":
        return "memory" if augment != "imagenet" and num_bytes <= MEMORY_PATH_BYTES else "disk"
    if wanted == "memory" and num_bytes > psutil.virtual_memory().total:
        raise IGOError(f"Decoded, the images take {num_bytes / 2**30:,.0f} GiB; use --data-path disk.")
    return wanted
