"""Stochastic heavy ball, the paper's algorithm 1."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from igo_timm.optim._momentum import MomentumOptimizer


class SHB(MomentumOptimizer):
    """Stochastic heavy ball: m = g + β·m; x −= lr·m, from m = 0.

    It equals `torch.optim.SGD(momentum=β)`, and also keeps its buffer current while β is 0.

    Args:
        params: Parameters, or groups of them.
        lr: The learning rate: a number, or a tensor of one element that may be changed in place.
        momentum: β, from 0 up to but not including 1.
        weight_decay: Adds `weight_decay·x` to g.
        foreach: None takes the fused kernel where it is safe, True the multi-tensor kernels, and False
            one tensor at a time.

    >>> import torch
    >>> x = torch.nn.Parameter(torch.tensor([1.0]))
    >>> optimizer = SHB([x], lr=0.125, momentum=0.5)
    >>> x.grad = torch.ones(1)
    >>> optimizer.step(); optimizer.step(); x.item()
    0.6875
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.1,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
    ) -> None:
        super().__init__(
            params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "foreach": foreach}
        )

    def _coefficients(self, group: dict[str, Any]) -> tuple[float, float, float]:
        return group["momentum"], 1.0, 0.0
