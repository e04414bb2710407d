"""The number format and memory layout in which a model runs."""

import os
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def choose_precision(asked: str, model: nn.Module, device: torch.device) -> str:
    if asked != "auto":
        return asked
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION")  # From `accelerate launch --mixed_precision`.
    if launched in _HALF_TYPES:
        return launched
    return "bf16" if next(model.parameters()).dtype == torch.float32 and has_fast_bf16(device) else "fp32"


def has_fast_bf16(device: torch.device) -> bool:
    """Emulated bf16 runs almost anywhere, and is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))


@dataclass(frozen=True)
class Numerics:
    device: torch.device
    precision: str
    channels_last: bool

    def place(self, model: nn.Module) -> None:
        model.to(self.device)
        if self.channels_last:
            model.to(memory_format=torch.channels_last)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, _HALF_TYPES.get(self.precision), self.precision != "fp32")

    def batch_format(self, model: nn.Module) -> dict[str, Any]:
        """The keywords with which a split yields batches that the model takes without a copy."""
        dtype = _HALF_TYPES.get(self.precision, next(model.parameters()).dtype)
        return {"dtype": dtype, "channels_last": self.channels_last}
