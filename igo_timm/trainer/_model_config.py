"""Builds timm's `config.json` for a model, with the preprocessing that it was really trained with.

Transformers opens the same file. timm's own writer is private, and puts `num_classes` among the `model_args`,
where Transformers passes it a second time.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import timm
from torch import nn

from igo_timm.integrations.timm._model_arguments import model_arguments
from igo_timm.trainer.data._settings import DataInfo

PREPROCESSING = ("mean", "std", "crop_pct", "crop_mode", "interpolation")
# What still holds of the source's config. The rest describes its own weights, classes and preprocessing.
_INHERITED = (
    "tag",
    "fixed_input_size",
    "first_conv",
    "classifier",
    "license",
    "origin_url",
    "paper_name",
    "paper_ids",
)


def timm_config(model: Any, info: DataInfo) -> dict[str, Any]:
    """Return the contents of `config.json`, from which timm rebuilds this model."""
    source = model.pretrained_cfg
    arguments = model_arguments(model)
    arguments.pop("num_classes", None)
    return {
        "architecture": source["architecture"],
        "num_classes": model.num_classes,
        "num_features": model.num_features,
        "label_names": [output_name(info, index) for index in range(model.num_classes)],
        "model_args": arguments,
        "pretrained_cfg": {
            **{name: source[name] for name in _INHERITED if source.get(name) is not None},
            **preprocessing_config(info),
            "num_classes": model.num_classes,
        },
    }


def preprocessing_config(info: DataInfo) -> dict[str, Any]:
    """Return the data's preprocessing in the form of timm's `pretrained_cfg`."""
    kept = {name: getattr(info, name) for name in PREPROCESSING}
    return kept | {"input_size": [info.in_chans, *info.input_size]}


def output_name(info: DataInfo, index: int) -> str:
    """Return the class name of an output, or a placeholder if the model has more outputs than classes."""
    return info.class_names[index] if index < len(info.class_names) else f"unused output {index}"


def timm_rebuilds(model: nn.Module, info: DataInfo) -> bool:
    """Return whether timm rebuilds this module from `timm_config`. It cannot if a layer was replaced.

    Under a timm that records no arguments, there is no telling, and the answer is no.
    """
    if not hasattr(model, "pretrained_cfg"):
        return False
    with tempfile.TemporaryDirectory() as folder:
        try:
            Path(folder, "config.json").write_text(json.dumps(timm_config(model, info)))
            rebuilt = timm.create_model(f"local-dir:{folder}")
        except (ValueError, TypeError, RuntimeError, KeyError, AttributeError, AssertionError):
            return False
    return type(rebuilt) is type(model) and repr(rebuilt) == repr(model)
