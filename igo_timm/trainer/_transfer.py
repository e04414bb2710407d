"""Starts a model from an earlier run's weights, perhaps for other classes, and freezes its backbone."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from igo_timm._errors import IGOError
from igo_timm.trainer._export import read_weights
from igo_timm.trainer._folder import read_config, source_folders
from igo_timm.trainer._model import load_weights
from igo_timm.trainer._settings import TrainSettings
from igo_timm.trainer.data._settings import DataInfo

_logger = logging.getLogger(__name__)


def source_info(path: str) -> DataInfo:
    """Return the classes and preprocessing of the run at `path`, which may name its weights' folder."""
    return DataInfo(**read_config(source_folders(path)[0])["data"])


def starting_info(model: str, settings: TrainSettings) -> DataInfo | None:
    """Return the `DataInfo` of the run that trained a new run's starting weights, or None if no run did."""
    if settings.init_from:
        return source_info(settings.init_from)
    if file := settings.model_kwargs.get("checkpoint_path"):
        folder = Path(file).resolve().parent
    elif settings.pretrained and model.startswith("local-dir:"):
        folder = Path(model.removeprefix("local-dir:")).resolve()
    else:
        return None
    is_a_runs = folder.name in ("model", "best") and (folder.parent / "metrics.jsonl").exists()
    return source_info(str(folder)) if is_a_runs else None


def load_source(model: nn.Module, path: str, info: DataInfo) -> None:
    """Load the weights of the run at `path` into a new run's model.

    A class keeps its row of the classifier by name, and a new class keeps the model's fresh row.
    """
    _, folder = source_folders(path)
    weights = read_weights(folder)
    known, classes = source_info(path).class_names, info.class_names
    rows = {name: row for row, name in enumerate(known)}
    kept = {row: rows[name] for row, name in enumerate(classes) if name in rows}
    if classes != known:
        weights |= _class_rows(model, weights, kept, len(known), len(classes))
    load_weights(model, weights)
    _logger.info("Starting from %s, which knows %d of the %d classes.", folder, len(kept), len(classes))


def _class_rows(
    model: nn.Module, weights: Mapping[str, Any], kept: Mapping[int, int], before: int, now: int
) -> dict[str, Any]:
    """Return the classifier's weights for `now` classes, from saved `weights` for `before` classes.

    `kept` maps a class's new row to its saved one. The other rows are the model's own.
    """
    head = {id(parameter) for parameter in _head_parameters(model, now)}
    changed = {}
    for name, own in model.named_parameters():
        saved = weights.get(name)
        if saved is None or saved.shape != (before, *own.shape[1:]) or own.shape[:1] != (now,):
            continue
        if id(own) in head or before != now:  # An auxiliary head shows only by its size.
            changed[name] = own.detach().to("cpu", saved.dtype, copy=True)
            changed[name][list(kept)] = saved[list(kept.values())]
    return changed


def freeze_backbone(model: nn.Module, classes: int) -> None:
    """Freeze every parameter but the classifier's."""
    head = _head_parameters(model, classes)
    model.requires_grad_(False)
    for parameter in head:
        parameter.requires_grad_(True)


def _head_parameters(model: nn.Module, classes: int) -> list[nn.Parameter]:
    """Return the parameters of timm's classifier, or else of the last layer with one output per class."""
    if callable(get_classifier := getattr(model, "get_classifier", None)):
        found = get_classifier()
        heads = found if isinstance(found, tuple | list) else [found]  # A distilled model has two.
    else:
        layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
        heads = [layer for layer in layers if len(layer.weight) == classes][-1:]
    parameters = [parameter for head in heads for parameter in head.parameters()]
    if not parameters:
        raise IGOError(f"cannot find the model's classifier for {classes} classes; give it get_classifier()")
    return parameters
