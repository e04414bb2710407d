"""Quasi-hyperbolic momentum: the paper's algorithm 2, and Ma and Yarats's original."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from igo_timm._checks import check_choice, check_number
from igo_timm.optim._momentum import MomentumOptimizer
from igo_timm.plan._noise import DEFAULT_NU, VARIANTS


class QHM(MomentumOptimizer):
    """Quasi-hyperbolic momentum, from d = 0. With `nu=1` both variants are normalised heavy ball (NSHB).

    - `variant="paper"`: d = (1 − νβ)·g + νβ·d; x −= lr·d.
    - `variant="ma_yarats"`: d = (1 − β)·g + β·d; x −= lr·((1 − ν)·g + ν·d).

    Args:
        params: Parameters, or groups of them.
        lr: The learning rate: a number, or a tensor of one element that may be changed in place.
        momentum: β, from 0 up to but not including 1.
        weight_decay: Adds `weight_decay·x` to g.
        nu: ν, from 0 to 1.
        variant: Which of the two updates to take.
        foreach: As for `SHB`.

    >>> import torch
    >>> x = torch.nn.Parameter(torch.tensor([1.0]))
    >>> optimizer = QHM([x], lr=0.5, momentum=0.5, nu=0.5)
    >>> x.grad = torch.ones(1)
    >>> optimizer.step(); x.item()
    0.625
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.1,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        *,
        nu: float = DEFAULT_NU,
        variant: str = "paper",
        foreach: bool | None = None,
    ) -> None:
        shared = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "foreach": foreach}
        super().__init__(params, shared | {"nu": nu, "variant": variant})

    def _check(self, group: dict[str, Any]) -> None:
        super()._check(group)
        check_number("nu", group["nu"], at_least=0, at_most=1)
        check_choice("variant", group["variant"], VARIANTS)

    def _coefficients(self, group: dict[str, Any]) -> tuple[float, float, float]:
        momentum, nu = group["momentum"], group["nu"]
        if group["variant"] == "ma_yarats":
            return momentum, 1 - momentum, 1 - nu
        return nu * momentum, 1 - nu * momentum, 0.0
