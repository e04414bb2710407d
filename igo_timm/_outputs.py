"""Finding the logits in whatever a classifier returns."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from igo_timm._errors import IGOError


def logits_of(output: Any) -> Tensor:
    """Return the logits in a model's output: itself, its field or key `logits`, or its first item."""
    if isinstance(output, Mapping):
        logits = output.get("logits")
    elif isinstance(output, tuple | list) and output and not hasattr(output, "logits"):
        logits = output[0]
    else:
        logits = getattr(output, "logits", output)
    if not isinstance(logits, Tensor):
        raise IGOError(
            f"the model must return its logits: alone, first in a tuple, or under the name logits; "
            f"it returned a {type(output).__name__} without them"
        )
    return logits


def auxiliary_logits(output: Any) -> list[Tensor]:
    """Return the logits of a model's auxiliary heads.

    They have the shape of the main logits, and are named `aux…` or follow them in a plain tuple.
    """
    named = output._asdict() if hasattr(output, "_asdict") else output
    if isinstance(named, Mapping):
        others = [value for name, value in named.items() if str(name).startswith("aux")]
    else:
        others = list(output[1:]) if isinstance(output, tuple | list) else []
    shape = logits_of(output).shape
    return [other for other in others if isinstance(other, Tensor) and other.shape == shape]
