"""Algorithms 3 and 5 as printed: gradient descent on ever less smoothed versions of a plain function."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from igo_timm._checks import check_choice, check_number
from igo_timm._errors import IGOError
from igo_timm.plan._config import MAX_STAGES
from igo_timm.plan._make_plan import make_plan
from igo_timm.plan._noise import degree_of_smoothing
from igo_timm.plan._plan import Stage
from igo_timm.theory._smoothed import MAX_STEPS, Smoothed, gradient_descent


@dataclass(frozen=True)
class GraduatedStage(Stage):
    """A stage of `graduated_descent`: the fields of a plan's `Stage`, and how long it runs.

    Attributes:
        tolerance: ε_m, the accuracy to which the stage is solved.
        steps: T_F, the number of steps of gradient descent that this takes.
    """

    tolerance: float
    steps: int


def graduated_stages(
    optimizer: str,
    *,
    epsilon: float,
    sigma: float,
    lipschitz: float,
    d_bar: float,
    h3: float,
    h4: float,
    variance: float,
    grad_norm: float,
    lr: float = 0.1,
    momentum: float = 0.9,
    batch_size: int = 256,
    method: str = "lr",
    power: float = 0.9,
) -> tuple[GraduatedStage, ...]:
    """Work out the stages of the paper's algorithm 3 (`"shb"`) or algorithm 5 (`"nshb"`).

    With α_0 = min(1/(4·L_f·δ_1·(1 + d̄)), 1/(√2·σ·δ_1)), M = ⌈(α_0·ε)^(−1/p)⌉. Stage m has ε_m = σ²δ_m² and
    T_F = ⌈H_4/(ε_m − H_3·η_m)⌉; it is an error if ε_m ≤ H_3·η_m. The paper's stage M + 1 is left out:
    its δ of 0 needs η = 0, which moves nothing.

    Args:
        optimizer: Whose formula gives δ.
        epsilon: ε, the accuracy wanted of f, up to 1.
        sigma: σ, the strong convexity of each smoothed function near the minimum.
        lipschitz: L_f.
        d_bar: d̄, the largest ratio of that neighbourhood's radius to δ.
        h3: H_3 in gradient descent's error, H_4/T + H_3·η (theorem D.1).
        h4: H_4 in the same.
        variance: C², the variance of one sample's gradient.
        grad_norm: K, the norm of the full gradient.
        lr: The starting learning rate.
        momentum: The starting momentum.
        batch_size: The starting batch size.
        method: What lowers δ, as for `make_plan`.
        power: p in the decay of δ, up to 1.

    Returns:
        The M stages, for `graduated_descent`.

    Example:
        >>> stages = graduated_stages(
        ...     "shb", epsilon=1, sigma=1, lipschitz=1, d_bar=2, h3=0, h4=1, variance=25.318, grad_norm=1.77
        ... )
        >>> len(stages), stages[0].steps, stages[-1].steps
        (28, 1, 153)
    """
    check_choice("optimizer", optimizer, ("shb", "nshb"))
    if method == "constant":
        raise IGOError("method constant never lowers delta; use lr or another graduated method")
    check_number("epsilon", epsilon, above=0, at_most=1)
    check_number("power", power, above=0, at_most=1)
    check_number("d_bar", d_bar, above=0)
    check_number("h3", h3, at_least=0)
    for name, value in (("sigma", sigma), ("lipschitz", lipschitz), ("h4", h4)):
        check_number(name, value, above=0, at_most=1e30)
    noise: dict[str, Any] = {"lr": lr, "momentum": momentum, "batch_size": batch_size}
    noise |= {"variance": variance, "grad_norm": grad_norm}

    first_delta = degree_of_smoothing(optimizer, **noise)
    total_decay = first_delta * max(4 * lipschitz * (1 + d_bar), math.sqrt(2) * sigma) / epsilon
    if total_decay > MAX_STAGES**power:
        raise IGOError(f"these constants need over {MAX_STAGES:,} stages; raise epsilon or power")
    count = max(1, math.ceil(total_decay ** (1 / power)))
    plan = make_plan(optimizer=optimizer, method=method, power=power, epochs=count, **noise)
    stages = tuple(_with_steps(stage, sigma, h3, h4) for stage in plan)
    if sum(stage.steps for stage in stages) > MAX_STEPS:
        raise IGOError(f"these constants need over {MAX_STEPS:,} steps; raise epsilon, or lower h4")
    return stages


def graduated_descent(
    function: Callable[[Any], Any],
    start: ArrayLike,
    stages: Iterable[GraduatedStage],
    *,
    samples: int = 256,
    seed: int = 0,
) -> np.ndarray:
    """Minimise a function by gradient descent on ever less smoothed versions of it: algorithms 3 and 5.

    Each stage is x_(m+1) = GD(T_F, x_m, f̂_(δ_m), η_m).

    Args:
        function: f. It takes a vector and returns one number.
        start: The starting point.
        stages: The result of `graduated_stages`.
        samples: The number of points over which `Smoothed` averages.
        seed: Chooses those points.

    Returns:
        One row for the start and one for each stage's end, so the last row is the answer.

    Example:
        >>> import math
        >>> stages = graduated_stages(
        ...     "shb", epsilon=1, sigma=1, lipschitz=6, d_bar=1, h3=0, h4=1, variance=25.318, grad_norm=1.77
        ... )
        >>> path = graduated_descent(lambda x: x[0] ** 2 / 2 - math.cos(9 * x[0]) / 3, [2.7], stages)
        >>> abs(path[-1].item()) < 1e-6
        True
    """
    path = [np.array(start, dtype=float, ndmin=1)]
    for stage in stages:
        smoothed = Smoothed(function, stage.delta, samples=samples, seed=seed)
        path.append(gradient_descent(smoothed.gradient, path[-1], lr=stage.lr, steps=stage.steps))
    return np.stack(path)


def _with_steps(stage: Stage, sigma: float, h3: float, h4: float) -> GraduatedStage:
    """Add to a plan's stage its tolerance, and the number of steps that reach it."""
    tolerance = (sigma * stage.delta) ** 2
    if tolerance <= h3 * stage.lr:
        raise IGOError(
            f"no number of steps solves stage {stage.stage}: its tolerance, {tolerance:g}, is not above "
            f"h3 * lr, {h3 * stage.lr:g}; lower h3, or raise epsilon"
        )
    steps = min(h4 / (tolerance - h3 * stage.lr), MAX_STEPS + 1)
    return GraduatedStage(**vars(stage), tolerance=tolerance, steps=math.ceil(steps))
