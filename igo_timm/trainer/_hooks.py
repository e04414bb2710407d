"""Checks and calls what a Python caller adds to a run: a loss function, and callbacks."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from torch import Tensor, nn

from igo_timm._errors import IGOError
from igo_timm.report._columns import is_free_name
from igo_timm.trainer._settings import TrainSettings

Loss = Callable[[Tensor, Tensor], Tensor]
Callback = Callable[[dict[str, Any], nn.Module], Any]


@dataclass(frozen=True)
class Hooks:
    """The loss function and the callbacks that a user passed to `train`, each None if it was not given."""

    loss: Loss | None = None
    on_update: Callback | None = None
    on_epoch: Callback | None = None

    @property
    def loss_name(self) -> str | None:
        """The name of the user's loss function, which is all that a run's folder stores of it, or None."""
        return None if self.loss is None else getattr(self.loss, "__name__", type(self.loss).__name__)

    def check(self, settings: TrainSettings) -> None:
        """Refuse a hook that cannot be called, and a loss that the trainer would use wrongly."""
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, type) or not (value is None or callable(value)):
                raise IGOError(f"{field.name} must be a function or a callable object, not {value!r}")
        if self.loss is None:
            return
        if settings.smoothing:
            raise IGOError("smoothing belongs to the built-in loss; do it in yours, and leave it out")
        if getattr(self.loss, "reduction", None) == "sum":
            raise IGOError('loss must give a value per sample, or their mean; use reduction="none"')
        if isinstance(self.loss, nn.Module) and any(p.requires_grad for p in self.loss.parameters()):
            raise IGOError("the loss has parameters, which nothing would train; make them part of the model")


def asks_to_stop(callback: Callback, values: dict[str, Any], model: nn.Module) -> bool:
    """Call a user's callback, and return whether it asked to stop the run by returning True.

    No other value counts, since a callback that ends in `file.write(...)` returns a number.
    """
    trainable = [parameter.requires_grad for parameter in model.parameters()]
    answer = callback(values, model)
    if trainable != [parameter.requires_grad for parameter in model.parameters()]:
        raise IGOError(  # The optimizer, the clipping, the other processes and a resumed run would miss it.
            "a callback froze or unfroze parameters, which a run cannot follow; stop the run, and go on "
            "with another call of train"
        )
    return _plain(answer) is True


def added_numbers(row: Mapping[str, Any], edited: Mapping[str, Any]) -> dict[str, float | None]:
    """Return the numbers that `on_epoch` added to its copy of an epoch's row, and warn of any other edit."""
    added = {}
    for name, value in edited.items():
        if name in row and value is row[name]:
            continue
        number = _plain(value)
        if not is_free_name(name):
            cause = "that name is taken, as is any that ends in _std"
            warnings.warn(f"on_epoch's {name!r} is not stored: {cause}.", stacklevel=2)
        elif isinstance(number, int | float):
            added[name] = number if math.isfinite(number) else None  # JSON has no NaN.
        elif number is not None:
            warnings.warn(f"on_epoch's {name!r} is not stored: it is not a single number.", stacklevel=2)
    return added


def _plain(value: Any) -> Any:
    """Convert a scalar of torch or NumPy to a Python number, and return anything else as it is."""
    return value.item() if getattr(value, "ndim", None) == 0 else value
