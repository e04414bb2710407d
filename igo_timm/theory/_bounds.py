"""The convergence bounds, and what they say of the critical batch size."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from igo_timm._checks import check_choice, check_number
from igo_timm._errors import IGOError
from igo_timm.plan._noise import DEFAULT_NU, OWN_OPTIMIZERS, needed_beyond_sgd

_LARGEST = 1e30  # With its reciprocal, keeps every square and quotient below finite.


@dataclass(frozen=True)
class Setup:
    """An optimizer and the constants of its problem, as the bounds need them.

    Attributes:
        optimizer: `"sgd"`, `"shb"`, `"qhm"` or `"nshb"`.
        lr: η.
        variance: C², which bounds the variance of one sample's gradient.
        grad_norm: K, which bounds the root mean square of the full gradient's norm.
        start_distance: ‖x_0 − x‖, where x is the point that the run is compared with.
        max_distance: D(x), which bounds ‖x_t − x‖ at every step. Needed with momentum only.
        momentum: β. SGD ignores it, and the others need it.
        nu: QHM's ν.

    >>> Setup("shb", lr=0.1, momentum=0.9, variance=4, grad_norm=1, start_distance=1)
    Traceback (most recent call last):
    igo_timm._errors.IGOError: with momentum the bounds need max_distance, which bounds ‖x_t − x‖
    """

    optimizer: str
    _: KW_ONLY
    lr: float
    variance: float
    grad_norm: float
    start_distance: float
    max_distance: float | None = None
    momentum: float | None = None
    nu: float = DEFAULT_NU

    def __post_init__(self) -> None:
        weights = _weights(self.optimizer, self.lr, self.momentum, self.nu)
        for name in ("variance", "grad_norm", "start_distance"):
            check_number(name, getattr(self, name), at_least=0, at_most=_LARGEST)
        if self.max_distance is not None:
            check_number("max_distance", self.max_distance, at_least=self.start_distance, at_most=_LARGEST)
        elif weights.drift:
            raise IGOError("with momentum the bounds need max_distance, which bounds ‖x_t − x‖")


def convergence_bound(setup: Setup, *, steps: float, batch_size: float) -> float:
    """Bound the mean of E⟨x_t − x, ∇f(x_t)⟩ over T steps, by theorems A.1, 3.1 and 3.2.

    With G² = C²/b + K², and R = ‖x_0 − x‖:

    - SGD: R²/(2ηT) + ηG²/2
    - SHB: R²/(2ηT) + βDG/(1 − β) + η(β² − β + 1)G²/(2β(1 − β)²), or SGD's at β = 0
    - QHM: (R²/(2ηT) + νβDG + ηG²/2)/(1 − νβ), and NSHB has ν = 1

    Args:
        setup: The optimizer and the constants of its problem.
        steps: T.
        batch_size: b, which need not be whole.

    Returns:
        The bound.

    Example:
        >>> setup = Setup("sgd", lr=0.1, variance=4, grad_norm=1, start_distance=1)
        >>> round(convergence_bound(setup, steps=100, batch_size=4), 6)
        0.15
    """
    check_number("steps", steps, at_least=1)
    check_number("batch_size", batch_size, at_least=1)
    x, y, z = _terms(setup, batch_under_root=batch_size)
    return x / steps + y / batch_size + z


def steps_needed(setup: Setup, *, epsilon: float, batch_size: float) -> float:
    """Compute the number of steps after which the convergence bound is ε², by theorem B.1.

    X/T + Y/b + Z is `convergence_bound` with b = 1 in the term that holds D, so with momentum T(b) is
    more than enough. It is an error if no number of steps is: where Z ≥ ε², or b ≤ Y/(ε² − Z).

    Args:
        setup: The optimizer and the constants of its problem.
        epsilon: ε. The bound is to fall to ε².
        batch_size: b, which need not be whole.

    Returns:
        T(b) = Xb/((ε² − Z)b − Y), not rounded.

    Example:
        >>> setup = Setup("sgd", lr=0.1, variance=4, grad_norm=1, start_distance=1)
        >>> round(steps_needed(setup, epsilon=0.5, batch_size=2), 6)
        50.0
    """
    check_number("batch_size", batch_size, at_least=1)
    x, y, room = _terms_with_room(setup, epsilon)
    if room - y / batch_size <= 1e-12 * room:  # At the pole itself, only rounding is left.
        raise IGOError(
            f"batch_size must be above {y / room:g} for the bound to reach epsilon², not {batch_size:g}"
        )
    return x / (room - y / batch_size)


def sfo_complexity(setup: Setup, *, epsilon: float, batch_size: float) -> float:
    """Count the single-sample gradients after which the convergence bound is ε², by equation 15.

    Args:
        setup: The optimizer and the constants of its problem.
        epsilon: ε. The bound is to fall to ε².
        batch_size: b, which need not be whole.

    Returns:
        T(b)·b, where T(b) is `steps_needed`.

    Example:
        >>> setup = Setup("sgd", lr=0.1, variance=4, grad_norm=1, start_distance=1)
        >>> [round(sfo_complexity(setup, epsilon=0.5, batch_size=b), 1) for b in (1.5, 2, 4)]
        [112.5, 100.0, 133.3]
    """
    return steps_needed(setup, epsilon=epsilon, batch_size=batch_size) * batch_size


def critical_batch_size(setup: Setup, *, epsilon: float) -> float:
    """Compute the batch size that needs the fewest single-sample gradients, by theorem B.2.

    Args:
        setup: The optimizer and the constants of its problem.
        epsilon: ε. The bound is to fall to ε².

    Returns:
        b* = 2Y/(ε² − Z), the real number that minimises `sfo_complexity`.

    Example:
        >>> setup = Setup("sgd", lr=0.1, variance=4, grad_norm=1, start_distance=1)
        >>> round(critical_batch_size(setup, epsilon=0.5), 6)
        2.0
    """
    _, y, room = _terms_with_room(setup, epsilon)
    return 2 * y / room


def critical_batch_bound(
    optimizer: str,
    *,
    variance: float,
    epsilon: float,
    lr: float,
    momentum: float | None = None,
    nu: float = DEFAULT_NU,
) -> float:
    """Compute a lower bound on the critical batch size, by proposition 3.1.

    Args:
        optimizer: `"sgd"`, `"shb"`, `"qhm"` or `"nshb"`.
        variance: C², the variance of one sample's gradient.
        epsilon: ε. The bound is to fall to ε².
        lr: η.
        momentum: β. SGD ignores it, and the others need it.
        nu: QHM's ν.

    Returns:
        2Y/ε². That is ηC²/ε² for SGD, times (β² − β + 1)/(β(1 − β)²) for SHB, or over 1 − νβ for QHM.

    Example:
        >>> round(critical_batch_bound("sgd", variance=1280, epsilon=0.5, lr=0.1))
        512
    """
    check_number("variance", variance, at_least=0, at_most=_LARGEST)
    _check_positive("epsilon", epsilon)
    return 2 * _weights(optimizer, lr, momentum, nu).noise * variance / epsilon**2


def variance_from_critical_batch(
    optimizer: str,
    *,
    critical_batch: float,
    epsilon: float,
    lr: float,
    momentum: float | None = None,
    nu: float = DEFAULT_NU,
) -> float:
    """Estimate the variance of one sample's gradient from a critical batch size, as in appendix B.5.

    Args:
        optimizer: `"sgd"`, `"shb"`, `"qhm"` or `"nshb"`.
        critical_batch: The batch size that was measured to need the fewest single-sample gradients.
        epsilon: ε. The bound is to fall to ε².
        lr: η.
        momentum: β. SGD ignores it, and the others need it.
        nu: QHM's ν.

    Returns:
        The C² at which `critical_batch_bound` equals `critical_batch`.

    Example:
        >>> variance = variance_from_critical_batch(
        ...     "shb", critical_batch=1024, epsilon=0.5, lr=0.1, momentum=0.9
        ... )
        >>> round(variance, 2)
        25.32
    """
    _check_positive("critical_batch", critical_batch)
    per_variance = critical_batch_bound(
        optimizer, variance=1, epsilon=epsilon, lr=lr, momentum=momentum, nu=nu
    )
    return critical_batch / per_variance


class _Weights(NamedTuple):
    """The three coefficients of an optimizer's bound, which is start·R²/T + drift·D·G + noise·G²."""

    start: float
    drift: float
    noise: float


def _weights(optimizer: str, lr: float, momentum: float | None, nu: float) -> _Weights:
    """Check an optimizer's settings, and return the coefficients of its bound."""
    check_choice("optimizer", optimizer, ("sgd", *OWN_OPTIMIZERS))
    _check_positive("lr", lr)
    momentum = needed_beyond_sgd(optimizer, "momentum", momentum)
    check_number("momentum", momentum, at_least=0, below=1)
    check_number("nu", nu, at_least=0, at_most=1)
    beta = momentum * {"sgd": 0, "qhm": nu}.get(optimizer, 1)
    drift = beta / (1 - beta)
    if optimizer == "shb" and beta > 0:
        return _Weights(1 / (2 * lr), drift, lr * (beta**2 - beta + 1) / (2 * beta * (1 - beta) ** 2))
    return _Weights(1 / (2 * lr * (1 - beta)), drift, lr / (2 * (1 - beta)))


def _terms(setup: Setup, batch_under_root: float) -> tuple[float, float, float]:
    """Return X, Y and Z, the three terms of the convergence bound X/T + Y/b + Z in equations 9 to 11.

    Z is without the stray C² that equation 11 prints.
    """
    weights = _weights(setup.optimizer, setup.lr, setup.momentum, setup.nu)
    root = math.sqrt(setup.variance / batch_under_root + setup.grad_norm**2)
    return (
        weights.start * setup.start_distance**2,
        weights.noise * setup.variance,
        weights.noise * setup.grad_norm**2 + weights.drift * (setup.max_distance or 0) * root,
    )


def _terms_with_room(setup: Setup, epsilon: float) -> tuple[float, float, float]:
    """Return the bound's terms X and Y, and ε² − Z. Refuse an ε that the bound never reaches."""
    _check_positive("epsilon", epsilon)
    x, y, z = _terms(setup, batch_under_root=1)
    if z >= epsilon**2:
        raise IGOError(
            f"the bound stays above Z = {z:g}, so epsilon must be above {math.sqrt(z):g}, not {epsilon:g}"
        )
    return x, y, epsilon**2 - z


def _check_positive(name: str, value: float) -> None:
    check_number(name, value, at_least=1 / _LARGEST, at_most=_LARGEST)
