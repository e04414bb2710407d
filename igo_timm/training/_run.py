"""The parts of a run, and the state of them that a checkpoint holds."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from igo_timm.data._open import ImageData
from igo_timm.optim._link import innermost
from igo_timm.training._model import load_weights
from igo_timm.training._precision import Numerics
from igo_timm.training._processes import Processes
from igo_timm.training._schedule import Schedule
from igo_timm.training._settings import TrainSettings
from igo_timm.training._step import Stepper


@dataclass
class Run:
    folder: Path
    config: dict[str, Any]
    settings: TrainSettings
    processes: Processes
    numerics: Numerics
    data: ImageData
    model: nn.Module
    schedule: Schedule
    stepper: Stepper
    micro_batch_size: int
    history: list[dict[str, Any]] = field(default_factory=list)
    unfinished_epoch: dict[str, Any] | None = None

    @property
    def finished(self) -> bool:
        return is_finished(self.history, self.settings.epochs)

    @property
    def updates_before_epoch(self) -> int:
        return sum(row["updates"] for row in self.history)

    @property
    def updates(self) -> int:
        """Up to the last save."""
        return self.updates_before_epoch + (self.unfinished_epoch["done"] if self.unfinished_epoch else 0)

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "optimizer": self.stepper.optimizer.state_dict(),
            "scaler": self.stepper.scaler.state_dict(),
            "history": self.history,
            "unfinished_epoch": self.unfinished_epoch,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history, self.unfinished_epoch = state["history"], state["unfinished_epoch"]
        load_weights(self.model, state["model"])
        self.schedule.after_epochs(self.history)
        self.stepper.scaler.load_state_dict(state["scaler"])
        self.stepper.optimizer.load_state_dict(state["optimizer"])
        # Files are contiguous, but kernels round differently unless a buffer has its parameter's layout.
        for parameter, entries in innermost(self.stepper.optimizer).state.items():
            if isinstance(parameter, torch.Tensor):
                for name, value in entries.items():
                    if isinstance(value, torch.Tensor) and value.ndim > 1 and value.shape == parameter.shape:
                        entries[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def is_finished(history: list[dict[str, Any]], epochs: int) -> bool:
    return len(history) == epochs or any("updates_to_threshold" in row for row in history[-1:])
