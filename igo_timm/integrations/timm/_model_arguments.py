"""Creating a timm model so that its arguments can be read back later, under any version of timm."""

import inspect
from typing import Any, cast

import timm
from timm.models._hub import load_model_config_from_hf, load_model_config_from_path
from torch import nn

# Before 1.0.31, a model does not know the arguments that it was built with.
_TIMM_RECORDS = hasattr(timm.models, "get_model_args")
_LOADING_ARGUMENTS = {
    *inspect.signature(timm.create_model).parameters,
    "pretrained_strict",
    "device",
    "dtype",
}


def create_model(name: str, **arguments: Any) -> nn.Module:
    """Call `timm.create_model`, and record the arguments on the model where timm itself does not."""
    model: Any = timm.create_model(name, **arguments)
    if not _TIMM_RECORDS:
        source, place = timm.models.parse_model_name(name)
        read = load_model_config_from_hf if source == "hf-hub" else load_model_config_from_path
        given = {key: value for key, value in arguments.items() if value is not None}
        from_config = read(place)[2] if source else {}
        model.igo_model_args = {
            key: value
            for key, value in (from_config | given).items()
            if key not in _LOADING_ARGUMENTS and not ("drop" in key and key.endswith("_rate"))
        }
    return cast("nn.Module", model)


def model_arguments(model: Any) -> dict[str, Any]:
    """Return the arguments that a model was created with."""
    return timm.models.get_model_args(model) if _TIMM_RECORDS else dict(model.igo_model_args)
