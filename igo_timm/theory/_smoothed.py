"""The smoothed function of definition 4.1, and gradient descent."""

import functools
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from igo_timm._checks import check_number, check_whole
from igo_timm._errors import IGOError

MAX_DIMENSIONS = 1000
MAX_STEPS = 10_000_000
_MAX_SAMPLES = 100_000
_DIFFERENCE_STEP = 1e-6


@dataclass(frozen=True)
class Smoothed:
    """A function averaged over a ball of radius δ: the f̂_δ(x) = E f(x − δu) of definition 4.1.

    The mean is taken over a fixed set of points, so equal calls give equal results. In one dimension
    the value is the midpoint rule and the gradient is exact.

    Attributes:
        function: f. It takes a vector of up to 1,000 numbers and returns one number.
        delta: δ. At 0 this is f, and the gradient is a central difference.
        samples: How many points to take, rounded up to a multiple of twice the dimension.
        seed: Chooses the points.

    Example:
        >>> smoothed = Smoothed(lambda x: abs(x[0]), delta=2)
        >>> round(smoothed([0.0]), 6), smoothed.gradient([1.0]).tolist()
        (1.0, [0.5])
    """

    function: Callable[[Any], Any]
    delta: float
    _: KW_ONLY
    samples: int = 256
    seed: int = 0

    def __post_init__(self) -> None:
        check_number("delta", self.delta, at_least=0)
        check_whole("samples", self.samples, at_most=_MAX_SAMPLES)
        check_whole("seed", self.seed, at_least=0)

    def __call__(self, x: ArrayLike) -> float:
        """Compute the smoothed function's value.

        Args:
            x: The point.

        Returns:
            The mean of f over the ball of radius δ around it.
        """
        point = _as_point(x)
        directions = _directions(point.size, self.samples, self.seed)
        radii = ((np.arange(len(directions)) + 0.5) / len(directions)) ** (1 / point.size)
        offsets = self.delta * radii[:, None] * directions
        return float((self._values(point + offsets) + self._values(point - offsets)).mean() / 2)

    def gradient(self, x: ArrayLike) -> np.ndarray:
        """Compute the smoothed function's gradient, from values of f alone.

        Args:
            x: The point.

        Returns:
            ∇f̂_δ(x) = (d/δ)·E[f(x + δv)·v], with v uniform on the unit sphere in d dimensions.
        """
        point = _as_point(x)
        directions = _directions(point.size, self.samples if point.size > 1 else 1, self.seed)
        radius = max(self.delta, _DIFFERENCE_STEP * max(1.0, abs(point).max()))
        rise = self._values(point + radius * directions) - self._values(point - radius * directions)
        return rise @ directions * (point.size / (2 * radius * len(directions)))

    def _values(self, points: np.ndarray) -> np.ndarray:
        values = np.array([self.function(point) for point in points], dtype=float)
        if values.size != len(points):
            raise IGOError(f"the function must return one number, not an array of shape {values.shape[1:]}")
        return values.ravel()


def gradient_descent(
    gradient: Callable[[Any], Any], start: ArrayLike, *, lr: float, steps: int
) -> np.ndarray:
    """Run plain gradient descent, x −= η·∇F(x), which is algorithm 4.

    Args:
        gradient: A function from a point to the gradient there.
        start: The starting point.
        lr: η.
        steps: The number of steps.

    Returns:
        The last point.

    Example:
        >>> gradient_descent(lambda x: 2 * x, [8.0], lr=0.25, steps=3).tolist()
        [1.0]
    """
    check_number("lr", lr, above=0)
    check_whole("steps", steps, at_least=0, at_most=MAX_STEPS)
    point = _as_point(start)
    for step in range(steps):
        slope = np.atleast_1d(gradient(point))
        if slope.shape != point.shape:
            raise IGOError(f"the gradient must have the point's shape, {point.shape}, not {slope.shape}")
        point = point - lr * slope
        if not np.isfinite(point).all():
            raise IGOError(f"gradient descent diverged at step {step}; lower lr from {lr:g}")
    return point


def _as_point(x: ArrayLike) -> np.ndarray:
    point = np.array(x, dtype=float, ndmin=1)
    if point.ndim > 1 or not 1 <= point.size <= MAX_DIMENSIONS or not np.isfinite(point).all():
        raise IGOError(f"a point must be a vector of 1 to {MAX_DIMENSIONS:,} finite numbers")
    return point


@functools.lru_cache(maxsize=4)
def _directions(dimensions: int, samples: int, seed: int) -> np.ndarray:
    """Return random unit vectors, each to be used with both signs.

    They form whole orthonormal bases, which makes a quadratic's gradient exact.
    """
    shape = (math.ceil(samples / (2 * dimensions)), dimensions, dimensions)
    bases = np.linalg.qr(np.random.default_rng(seed).standard_normal(shape)).Q
    return bases.swapaxes(1, 2).reshape(-1, dimensions)
