"""From a probe's sums to unbiased estimates, with standard errors.

Let S² be the variance between samples, and A that of one sample's augmentation and dropout. Contrasts
estimate S² + A, and repeats A. The mean of n samples, drawn from N without replacement, has the variance
(1 − n/N)·S²/n + A/n, which is ((1 − n/N)·(S² + A) + (n/N)·A)/n.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from igo_timm.measure._probe import Probe


@dataclass(frozen=True)
class NoiseMeasurement:
    """C², K and C²/K² at one set of weights, with their standard errors. docs/measuring.md defines each."""

    variance: float
    variance_se: float
    grad_norm: float
    grad_norm_se: float
    noise_scale: float
    noise_scale_se: float
    grad_norm_is_bound: bool
    measured_samples: int


class Estimate(NamedTuple):
    value: float
    se: float


class Root(NamedTuple):
    value: float
    se: float
    is_bound: bool


def summarise(probe: Probe, population: float) -> NoiseMeasurement:
    """`population` is N, and infinite for draws with replacement."""
    ones = np.ones(len(probe.parameters))
    variance = batch_variance(probe, population, 1, ones)
    squared = squared_norm(probe, population, probe.mean, ones)
    rounding = torch.finfo(probe.mean.dtype).eps ** 2 * variance.value  # Keeps C²/K² finite where K is 0.
    norm = root(Estimate(squared.value, max(squared.se, rounding)))
    scale = scale_se = 0.0
    if norm.value:
        scale = variance.value / norm.value**2
        scale_se = math.hypot(variance.se / norm.value**2, 2 * scale * norm.se / norm.value)
    return NoiseMeasurement(*variance, norm.value, norm.se, scale, scale_se, norm.is_bound, probe.samples)


def root(square: Estimate) -> Root:
    """The square root, or an upper bound on it where the square cannot be told from zero."""
    is_bound = square.value <= 2 * square.se
    value = math.sqrt(max(square.value, 0) + 2 * square.se if is_bound else square.value)
    return Root(value, square.se / (2 * value) if value else 0.0, is_bound)


def batch_variance(probe: Probe, population: float, size: int, factors: np.ndarray) -> Estimate:
    """The variance of the mean gradient of `size` samples, with each parameter's part times its factor."""
    value = error = 0.0
    for spread, weight in zip((probe.contrasts, probe.repeats), _mix(population, size), strict=True):
        squares = np.array(spread.squares) @ factors**2
        value += weight * squares.mean()
        error += weight**2 * squares.var(ddof=1) / len(squares)
    return Estimate(float(value), math.sqrt(error))


def squared_norm(probe: Probe, population: float, vector: Tensor, factors: np.ndarray) -> Estimate:
    """The squared norm of offset + factors·(full gradient), given `vector`, offset + factors·probe.mean."""
    noise = batch_variance(probe, population, probe.samples, factors)
    value = float(vector.square().sum()) - noise.value
    if noise.value == 0:
        return Estimate(value, 0.0)

    # For v + e with Cov(e) = Σ, the squared norm has the variance 4·vᵀΣv + 2·tr(Σ²).
    kinds = [np.array(spread.sketches, dtype=np.float64) for spread in (probe.contrasts, probe.repeats)]
    weights = _mix(population, probe.samples)
    direction = probe.sketch(vector * expand(probe, factors))
    along = sum(
        weight * np.mean((rows @ direction) ** 2) for rows, weight in zip(kinds, weights, strict=True)
    )
    # Adding the two kinds' roots bounds their cross term from above.
    trace = sum(weight * _root_trace(rows) for rows, weight in zip(kinds, weights, strict=True)) ** 2
    trace *= (
        noise.value / batch_variance(probe, population, probe.samples, np.ones_like(factors)).value
    ) ** 2
    # `vector` holds e itself, which adds tr(Σ²) to `along`.
    return Estimate(value, math.sqrt(4 * max(along - trace, 0) + 2 * trace + noise.se**2))


def expand(probe: Probe, factors: np.ndarray) -> Tensor:
    """One factor per parameter, repeated for each of its elements."""
    pairs = zip(factors.tolist(), probe.parameters, strict=True)
    return torch.cat([probe.mean.new_full((parameter.numel(),), factor) for factor, parameter in pairs])


def _mix(population: float, size: int) -> tuple[float, float]:
    """The weights of S² + A and of A in the variance of the mean of `size` samples."""
    fraction = min(size / population, 1.0)
    return (1 - fraction) / size, fraction / size


def _root_trace(rows: np.ndarray) -> float:
    """The root of tr(Σ²), from uncorrelated vectors whose covariance is Σ."""
    return math.sqrt(np.mean((rows @ rows.T)[np.triu_indices(len(rows), 1)] ** 2))
