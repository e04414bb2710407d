"""Builds the model that a run trains, and chooses the number format and memory layout in which it runs."""

import difflib
import os
from dataclasses import dataclass
from typing import Any

import timm
import torch
from accelerate.utils import is_compiled_module
from timm.models import get_pretrained_cfg, parse_model_name
from torch import nn

from igo_timm._errors import IGOError
from igo_timm._seeding import reseed
from igo_timm.integrations.timm._model_arguments import create_model
from igo_timm.trainer._settings import TrainSettings
from igo_timm.trainer.data._settings import DataInfo

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def model_config(model: str | nn.Module, settings: TrainSettings) -> dict[str, Any] | None:
    """Check the model against the settings, and return timm's `pretrained_cfg` for it, without any data."""
    if isinstance(model, nn.Module):
        if settings.model_arguments:
            raise IGOError(
                "drop, drop_path and model_kwargs are for a timm name, not for a module that is already built"
            )
        if is_compiled_module(model):
            raise IGOError("pass the model uncompiled, with compile=True")
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise IGOError("the model has no parameter to train")
        if settings.pretrained and not hasattr(model, "pretrained_cfg"):
            raise IGOError("pretrained needs a timm model, whose pretrained_cfg gives the preprocessing")
        return getattr(model, "pretrained_cfg", None)
    if not isinstance(model, str):
        raise IGOError(f"model must be a timm name or a torch.nn.Module, not {model!r}")
    if "pretrained" in settings.model_kwargs:
        raise IGOError("give pretrained as a setting of its own, not in model_kwargs")
    config = _named_config(model, settings)
    trained = settings.pretrained or settings.init_from or "checkpoint_path" in settings.model_kwargs
    if settings.freeze_backbone and not trained:
        raise IGOError("--freeze-backbone would freeze random weights; add --pretrained or --init-from")
    return config


def _named_config(model: str, settings: TrainSettings) -> dict[str, Any] | None:
    """Return the `pretrained_cfg` of a timm name, and refuse an unknown name or keyword."""
    if ":" in model or (settings.model_arguments and timm.is_model(model)):
        # This finds a wrong keyword before the data is loaded. A checkpoint needs the data's classes.
        built = _create(model, **settings.model_arguments | {"checkpoint_path": None})
        return getattr(built, "pretrained_cfg", None)
    if "/" in model:
        raise IGOError(
            f"unknown model {model!r}; a repository is hf-hub:{model}, and a folder local-dir:{model}"
        )
    if not timm.is_model(model):
        close = ", ".join(difflib.get_close_matches(model, timm.list_models())) or "resnet18_cifar"
        raise IGOError(f"unknown model {model!r}; any of timm.list_models() will do, such as {close}")
    try:
        config = get_pretrained_cfg(parse_model_name(model)[1])
    except RuntimeError as error:
        raise IGOError(f"unknown model {model!r}: {error}") from None
    if settings.pretrained and (config is None or not config.has_weights):
        raise IGOError(f"{model} has no pretrained weights; give --no-pretrained")
    return None if config is None else config.to_dict()


def build_model(
    name: str, config: dict[str, Any] | None, info: DataInfo, settings: TrainSettings, pretrained: bool
) -> nn.Module:
    """Create a timm model for the data's classes, channels and size, with weights drawn from the seed."""
    arguments: dict[str, Any] = {"num_classes": len(info.class_names), "in_chans": info.in_chans}
    if config and config.get("fixed_input_size"):
        arguments["img_size"] = tuple(info.input_size)
    reseed(settings.seed)  # A model may also draw its starting weights from `random` or NumPy.
    torch.manual_seed(settings.seed)
    return _create(name, pretrained=pretrained, **(arguments | settings.model_arguments))


def _create(name: str, **arguments: Any) -> nn.Module:
    try:
        return create_model(name, **arguments)
    except (OSError, TypeError, ValueError, AssertionError, RuntimeError, KeyError) as error:
        cause = str(error) or f"{type(error).__name__} for {arguments.get('checkpoint_path')}"
        raise IGOError(f"timm cannot create the model {name}: {cause}") from error


def load_weights(model: nn.Module, weights: dict[str, torch.Tensor]) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise IGOError(f"the run's weights do not fit this model: {' '.join(str(error).split())}") from error


def start_training(model: nn.Module, settings: TrainSettings) -> None:
    """Put the model in training mode, except that a frozen backbone keeps its normalisation statistics."""
    model.train()
    if not settings.freeze_backbone:
        return
    for module in model.modules():
        frozen = not any(parameter.requires_grad for parameter in module.parameters())
        if frozen and getattr(module, "track_running_stats", False):
            module.eval()


def choose_precision(asked: str, model: nn.Module, device: torch.device) -> str:
    """Return the precision to run in: `asked`, or for `auto` the launcher's, else bf16 if fast, else fp32."""
    if asked != "auto":
        return asked
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION")  # From `accelerate launch --mixed_precision`.
    if launched in _HALF_TYPES:
        return launched
    return "bf16" if next(model.parameters()).dtype == torch.float32 and has_fast_bf16(device) else "fp32"


def has_fast_bf16(device: torch.device) -> bool:
    """Tell whether the device has instructions for bf16. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))


@dataclass(frozen=True)
class Numerics:
    """The device, number format and memory layout in which a model runs."""

    device: torch.device
    precision: str
    channels_last: bool

    def place(self, model: nn.Module) -> None:
        """Move the model to the device, in the memory layout."""
        model.to(self.device)
        if self.channels_last:
            model.to(memory_format=torch.channels_last)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, _HALF_TYPES.get(self.precision), self.precision != "fp32")

    def batch_format(self, model: nn.Module) -> dict[str, Any]:
        """Return the keywords of `Split.batches` for batches that the model takes without a copy."""
        dtype = _HALF_TYPES.get(self.precision, next(model.parameters()).dtype)
        return {"dtype": dtype, "channels_last": self.channels_last}
