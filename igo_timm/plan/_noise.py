"""How much noise an optimizer makes at a given learning rate, momentum and batch size."""

import difflib
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from igo_timm._checks import check_choice, check_number
from igo_timm._errors import IGOError

DEFAULT_NU = 0.7
OWN_OPTIMIZERS = ("shb", "qhm", "nshb")
PLANNED_OPTIMIZERS = tuple(f"igo_{name}" for name in OWN_OPTIMIZERS)
PLAN_SCHEDULERS = ("igo", *OWN_OPTIMIZERS, *PLANNED_OPTIMIZERS)
VARIANTS = ("paper", "ma_yarats")
UNCOVERED = "uncovered"  # The formula of an optimizer that the paper does not treat.


class Constants(NamedTuple):
    """The constants of the noise that the paper gives for one network and optimizer.

    They are C² (`variance`), K (`grad_norm`), and the critical batch size from which C² was worked out.
    """

    variance: float
    grad_norm: float
    critical_batch: int


PAPER_CONSTANTS = {
    "resnet18": {
        "sgd": Constants(1280.0, 4.528, 512),
        "shb": Constants(25.318, 1.77, 1024),
        "nshb": Constants(128.0, 4.5, 512),
    },
    "wrn28_10": {
        "sgd": Constants(10.0, 4.259, 4),
        "shb": Constants(0.79, 1.66, 32),
        "nshb": Constants(1.0, 4.262, 4),
    },
}


def paper_constants(model: str, formula: str) -> Constants:
    """Return the paper's noise constants for a network and an optimizer's formula.

    The paper ran no QHM with ν < 1, so QHM borrows NSHB's constants.
    """
    return PAPER_CONSTANTS[model]["nshb" if formula == "qhm" else formula]


def split_optimizer_name(name: str) -> tuple[str, bool]:
    """Split a timm optimizer's name into its update rule and whether it has the prefix `igo_`.

    >>> split_optimizer_name("lookahead_igo_sgd")
    ('sgd', True)
    """
    bare = name.lower().removeprefix("lookahead_")
    words = bare.split("_")
    if "igo" in words and (len(words) != 2 or words[1] in ("", "igo")):
        raise IGOError(
            f"unknown optimizer {name!r}: igo_ goes right before a timm optimizer's name, as in igo_adamw, "
            f"lookahead_igo_sgd, and the paper's {', '.join(PLANNED_OPTIMIZERS)}"
        )
    return words[-1], "igo" in words


def with_igo(name: str) -> str:
    """Put `igo_` into a timm optimizer's name, after any wrapper, unless it is there already.

    >>> with_igo("lookahead_adamw"), with_igo("igo_sgd")
    ('lookahead_igo_adamw', 'igo_sgd')
    """
    *wrapper, rule = name.lower().replace("igo_", "").split("_")
    return "_".join([*wrapper, "igo", rule])


def trades_by_default(name: str) -> bool:
    """Say whether a timm optimizer's name implies `method=trade`, as any `igo_` name but the paper's does.

    >>> [trades_by_default(name) for name in ("igo_adamw", "lookahead_igo_sgd", "igo_shb", "adamw")]
    [True, True, False, False]
    """
    rule, planned = split_optimizer_name(name)
    return planned and rule not in OWN_OPTIMIZERS


def check_optimizer_name(name: str, known: Collection[str]) -> None:
    """Refuse an optimizer's name whose update rule is not among `known`, and suggest the nearest."""
    rule, _ = split_optimizer_name(name)
    if rule not in known:
        close = difflib.get_close_matches(rule, [each for each in known if "_" not in each])
        close.sort(key=lambda each: sorted(each) != sorted(rule))  # admaw is adamw, not adanw.
        hint = f"did you mean {name.lower().removesuffix(rule)}{close[0]}? " if close else ""
        raise IGOError(f"unknown optimizer {name!r}; {hint}timm.optim.list_optimizers() has the names")


def formula_of(optimizer: str, momentum: float, variant: str = "paper") -> str:
    """Name the paper's formula for δ that holds for a timm optimizer, or give `UNCOVERED` if none does."""
    rule, _ = split_optimizer_name(optimizer)
    if rule in ("sgd", "momentum") and momentum == 0:
        return "sgd"
    if rule == "momentum":  # timm's name for heavy ball; its "sgd" is Nesterov.
        return "shb"
    if rule == "qhm" and variant != "paper":
        return UNCOVERED
    return rule if rule in OWN_OPTIMIZERS else UNCOVERED


@dataclass(frozen=True)
class Noise:
    """One optimizer's noise as a function of lr, momentum and batch size, and its inverses.

    Both noise models are proportional to lr, rise with momentum and fall with the batch.
    """

    formula: str
    variance: float
    grad_norm: float
    nu: float = 1.0
    model: str = "paper"

    def __call__(self, lr: float, momentum: float, batch_size: float) -> float:
        if self.model == "temperature":
            return lr / (batch_size * (1 - momentum if self.formula == "shb" else 1))
        weight = self._momentum_weight(momentum)
        return lr * math.sqrt((1 + weight) * self.variance / batch_size + weight * self.grad_norm**2)

    @property
    def depends_on_momentum(self) -> bool:
        """Whether a lower momentum lowers this noise."""
        return self(1, 0.5, 1) > self(1, 0, 1)

    def batch_can_reach_zero(self, momentum: float) -> bool:
        """Say whether a growing batch alone can take the noise to 0. It cannot where δ has a K² term."""
        return self.model == "temperature" or self._momentum_weight(momentum) == 0

    def solve_lr(self, target: float, momentum: float, batch_size: float) -> float:
        """Return the learning rate at which the noise equals `target`."""
        return target / self(1, momentum, batch_size)

    def solve_batch(self, target: float, lr: float, momentum: float) -> float:
        """Return the batch size at which the noise equals `target`. This needs `batch_can_reach_zero`."""
        ratio = self(lr, momentum, 1) / target
        return ratio if self.model == "temperature" else ratio * ratio

    def solve_momentum(self, target: float, lr: float, batch_size: float, ceiling: float) -> float:
        """Return the largest momentum up to `ceiling` whose noise is within the target, or else 0."""
        if self(lr, ceiling, batch_size) <= target:
            return ceiling
        if self(lr, 0, batch_size) >= target:
            return 0.0
        low, high = 0.0, ceiling
        for _ in range(60):
            middle = (low + high) / 2
            low, high = (middle, high) if self(lr, middle, batch_size) <= target else (low, middle)
        return low

    def _momentum_weight(self, momentum: float) -> float:
        """Return w, the term by which momentum enters the paper's δ."""
        if self.formula == "shb":
            return momentum * (momentum**2 - momentum + 1) / (1 - momentum) ** 2
        if self.formula in ("qhm", "nshb"):
            return 4 * (self.nu * momentum) ** 2
        return 0.0


def needed_beyond_sgd(optimizer: str, name: str, value: float | None) -> float:
    """Return the argument `value`. If it is None, return 0 for plain SGD, and raise for other optimizers.

    For another optimizer, a default of 0 would pass SGD's result off as that optimizer's.
    """
    if value is None and optimizer != "sgd":
        raise IGOError(f"{optimizer} needs {name}")
    return 0.0 if value is None else value


def degree_of_smoothing(
    optimizer: str,
    *,
    lr: float,
    batch_size: float,
    variance: float,
    grad_norm: float | None = None,
    momentum: float | None = None,
    nu: float = DEFAULT_NU,
) -> float:
    """Compute the degree δ to which an optimizer's noise smooths the loss.

    δ = η·sqrt((1 + w)·C²/b + w·K²), by the paper's equations 2 to 4.

    w is 0 for `"sgd"`, β(β² − β + 1)/(1 − β)² for `"shb"`, 4ν²β² for `"qhm"` and 4β² for `"nshb"`.

    Args:
        optimizer: One of those four names.
        lr: η, the learning rate.
        batch_size: b.
        variance: C², the variance of one sample's gradient.
        grad_norm: K, the norm of the full gradient. Only `"sgd"` may leave it out.
        momentum: β. Only `"sgd"` may leave it out.
        nu: ν, for `"qhm"`.

    Returns:
        δ, in the units of the weights.

    >>> delta = degree_of_smoothing(
    ...     "shb", lr=0.1, momentum=0.9, batch_size=256, variance=25.318, grad_norm=1.77
    ... )
    >>> round(delta, 5)
    1.62722
    """
    check_choice("optimizer", optimizer, ("sgd", *OWN_OPTIMIZERS))
    check_number("lr", lr, above=0)
    check_number("batch_size", batch_size, above=0)
    check_number("variance", variance, at_least=0)
    momentum = needed_beyond_sgd(optimizer, "momentum", momentum)
    grad_norm = needed_beyond_sgd(optimizer, "grad_norm", grad_norm)
    check_number("grad_norm", grad_norm, at_least=0)
    check_number("momentum", momentum, at_least=0, below=1)
    check_number("nu", nu, at_least=0, at_most=1)
    return Noise(optimizer, variance, grad_norm, nu if optimizer == "qhm" else 1.0)(lr, momentum, batch_size)
