"""The curves along which a plan's target noise falls and its batch size grows."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from igo_timm._checks import check_number
from igo_timm._errors import IGOError

TARGET_SHAPES = ("polynomial", "cosine", "hold")
BATCH_SHAPES = (*TARGET_SHAPES, "ramp")

Shape = Sequence[float] | str


def read_shape(name: str, value: Any, *, growing: bool) -> Shape:
    """Check a shape setting, and return its name or its factors. Factors may come as text, like "1,0.5"."""
    names = BATCH_SHAPES if growing else TARGET_SHAPES
    if isinstance(value, str) and value in names:
        return value
    try:
        factors = tuple(map(float, value.strip("[]() ").split(",") if isinstance(value, str) else value))
    except (TypeError, ValueError):
        raise IGOError(
            f"{name} must be one of {', '.join(names)} or a list of factors, not {value!r}"
        ) from None
    for factor in factors:
        check_number(f"each factor of {name}", factor, above=0)
    in_order = all(a <= b if growing else a >= b for a, b in itertools.pairwise(factors))
    if factors[:1] != (1,) or not in_order:
        raise IGOError(f"the factors of {name} must start at 1 and never {'fall' if growing else 'rise'}")
    return factors


def target_factor(shape: Shape, stage: int, stages: int, *, power: float, hold: float) -> float:
    """Return the factor by which a stage's target noise is lower than the first stage's, such as 0.5.

    The cosine takes no power, so that it is the schedule that people know.
    """
    if not isinstance(shape, str):
        return shape[stage * len(shape) // stages]
    return _remaining(shape, stage, stages, hold) ** (1 if shape == "cosine" else power)


def batch_factor(
    shape: Shape, stage: int, stages: int, *, power: float, hold: float, ramp: float, largest: float
) -> float:
    """Return the factor by which a stage's batch is larger than the first's: unrounded, up to `largest`."""
    if not isinstance(shape, str):
        return min(shape[stage * len(shape) // stages], largest)
    if shape == "ramp":
        return 1 + (largest - 1) * min(1, stage / stages / ramp)
    shrunk = _remaining(shape, stage, stages, hold) ** power
    return largest if shrunk * largest <= 1 else 1 / shrunk


def _remaining(shape: str, stage: int, stages: int, hold: float) -> float:
    """Return the shape's curve at a stage, which falls from 1 towards 0 over the run."""
    if shape == "cosine":
        return math.cos(math.pi / 2 * stage / stages) ** 2
    left = (stages - stage) / stages
    if shape != "hold":
        return left
    return min(1, left / (2 / stages if holds_throughout(hold, stages) else 1 - hold))


def holds_throughout(hold: float, stages: int) -> bool:
    """Say whether the shape `hold` stays flat for so long that one stage or less is left for its fall.

    A fall starts from 1, so within a single stage it would never show. It is then given two.
    """
    return (1 - hold) * stages < 1 + 1e-9
