"""Unbiased estimates of the gradient noise, with standard errors, from the sums that a probe took.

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
    """The gradient noise at one set of weights, as `measure_noise` returns it.

    Attributes:
        variance: C², the variance of one sample's gradient.
        variance_se: Its standard error.
        grad_norm: K, the norm of the full gradient.
        grad_norm_se: Its standard error.
        noise_scale: C²/K², the batch size at which a gradient's noise is as large as the full gradient.
        noise_scale_se: Its standard error.
        grad_norm_is_bound: True if K cannot be told from zero. `grad_norm` is then an upper bound, and
            `noise_scale` a lower one.
        measured_samples: The number of samples whose gradients were taken.
    """

    variance: float
    variance_se: float
    grad_norm: float
    grad_norm_se: float
    noise_scale: float
    noise_scale_se: float
    grad_norm_is_bound: bool
    measured_samples: int


class Estimate(NamedTuple):
    """A value and its standard error."""

    value: float
    se: float


class Root(NamedTuple):
    """A square root and its standard error. If `is_bound`, the value is only an upper bound."""

    value: float
    se: float
    is_bound: bool


def summarise(probe: Probe, population: float) -> NoiseMeasurement:
    """Estimate the gradient's variance C², its norm K and the noise scale from a probe's sums.

    `population` is the number of samples that the probe drew from, or infinity if it drew with replacement.
    """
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
    """Take an estimate's square root, or an upper bound on it if the square cannot be told from zero."""
    is_bound = square.value <= 2 * square.se
    value = math.sqrt(max(square.value, 0) + 2 * square.se if is_bound else square.value)
    return Root(value, square.se / (2 * value) if value else 0.0, is_bound)


def batch_variance(probe: Probe, population: float, size: int, factors: np.ndarray) -> Estimate:
    """Estimate the variance of the mean gradient of `size` samples, scaled by one factor per parameter."""
    value = error = 0.0
    for spread, weight in zip((probe.contrasts, probe.repeats), _mix(population, size), strict=True):
        squares = np.array(spread.squares) @ factors**2
        value += weight * squares.mean()
        error += weight**2 * squares.var(ddof=1) / len(squares)
    return Estimate(float(value), math.sqrt(error))


def squared_norm(probe: Probe, population: float, vector: Tensor, factors: np.ndarray) -> Estimate:
    """Estimate the squared norm of a vector that holds the full gradient, corrected for sampling noise.

    The vector is some offset plus the full gradient times `factors`, of which there is one per parameter.
    `vector` is the same sum with the probe's mean gradient in place of the full one.
    """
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
    unscaled_noise = batch_variance(probe, population, probe.samples, np.ones_like(factors))
    trace *= (noise.value / unscaled_noise.value) ** 2  # The sketches were taken without the factors.
    # `vector` holds e itself, which adds tr(Σ²) to `along`.
    return Estimate(value, math.sqrt(4 * max(along - trace, 0) + 2 * trace + noise.se**2))


def expand(probe: Probe, factors: np.ndarray) -> Tensor:
    """Repeat each parameter's factor for all its elements, in one flat tensor."""
    pairs = zip(factors.tolist(), probe.parameters, strict=True)
    return torch.cat([probe.mean.new_full((parameter.numel(),), factor) for factor, parameter in pairs])


def _mix(population: float, size: int) -> tuple[float, float]:
    """Return the weights of the two measured variances in the variance of the mean of `size` samples.

    The first weighs the variance between different samples, augmentation included. The second weighs that
    between augmentations of one sample, which alone remains once `size` is the data's whole `population`.
    """
    fraction = min(size / population, 1.0)
    return (1 - fraction) / size, fraction / size


def _root_trace(rows: np.ndarray) -> float:
    """Estimate the root of tr(Σ²) from rows that are uncorrelated vectors with the covariance Σ."""
    return math.sqrt(np.mean((rows @ rows.T)[np.triu_indices(len(rows), 1)] ** 2))
