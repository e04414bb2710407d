"""Our own schedulers, which are told the place in the run: for the paper's plans and for a function."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from igo_timm.plan._plan import Plan

JOINED_LATE = "igo_joined_late"  # Marks a group whose `initial_lr` was worked back from a later rate.


class Rates:
    """A scheduler that gives each parameter group `rate(position, the group's starting rate)`.

    The rate is then multiplied by the group's `lr_scale`, which timm's layer decay sets.

    The groups remember their starting rates, as `initial_lr`, because a resumed optimizer holds decayed ones.
    """

    def __init__(self, optimizer: Optimizer, rate: Callable[[Any, float], float]) -> None:
        self.optimizer, self._rate = optimizer, rate
        self._position: int | Fraction = 0
        self._fastest = max(float(starting_value(group, "lr")) for group in optimizer.param_groups)

    def move_to(self, position: int | Fraction) -> None:
        """Set each parameter group's learning rate to the one that is due at `position`."""
        for group in self.optimizer.param_groups:
            if "initial_lr" not in group:  # It was added at a rate that is meant for now.
                factor = self._rate(self._position, self._fastest) / self._fastest
                group |= {"initial_lr": float(group["lr"]) / (factor or 1), JOINED_LATE: True}
        self._position = position
        self.write(self.rates_at(position))

    def rates_at(self, position: int | Fraction) -> list[float]:
        """Return each group's rate at `position`, before its `lr_scale`."""
        return [self._rate(position, starting_value(group, "lr")) for group in self.optimizer.param_groups]

    def write(self, rates: Sequence[float]) -> None:
        """Set each parameter group's learning rate to its entry of `rates`, times the group's `lr_scale`."""
        groups = self.optimizer.param_groups
        write_rates(
            self.optimizer, [lr * group.get("lr_scale", 1) for group, lr in zip(groups, rates, strict=True)]
        )

    def get_last_lr(self) -> list[float]:
        return current_rates(self.optimizer)


class PlanRates(Rates):
    """A scheduler that sets a plan's learning rate and momentum, under a linear warm-up from `warmup_lr`.

    >>> import torch
    >>> from igo_timm import SHB, make_plan
    >>> optimizer = SHB([{"params": [torch.zeros(1)], "lr_scale": 0.5}], lr=0.1)
    >>> plan = make_plan(method="lr", target_shape=[1, 0.5], total_samples=1000)
    >>> rates = PlanRates(optimizer, plan, warmup_samples=1000)
    >>> rates.move_to(500); round(rates.get_last_lr()[0], 6)
    0.0125
    """

    def __init__(
        self, optimizer: Optimizer, plan: Plan, warmup_samples: float = 0, warmup_lr: float = 0
    ) -> None:
        def rate(position: int | Fraction, start: float) -> float:
            factor = 1.0
            if position < warmup_samples:
                floor = warmup_lr / start if start else 0
                factor = floor + (1 - floor) * float(position / warmup_samples)
            return plan.stage_at(position).lr * (start / plan[0].lr) * factor

        super().__init__(optimizer, rate)
        self._plan, self._moves_momentum = plan, plan[-1].momentum != plan[0].momentum
        for group in optimizer.param_groups:
            if "momentum" in group:
                starting_value(group, "momentum")

    def move_to(self, position: int | Fraction) -> None:
        super().move_to(position)
        if not self._moves_momentum:
            return
        for group in self.optimizer.param_groups:
            if "momentum" in group:
                group.setdefault("initial_momentum", self._plan[0].momentum)
                group["momentum"] = self._plan.stage_at(position).momentum


def starting_value(group: dict[str, Any], key: str) -> Any:
    """Return a group's value of `key` from before any scheduler wrote it, and keep that in the group."""
    value = group.setdefault(f"initial_{key}", group[key])
    if isinstance(value, Tensor):  # It may be the tensor that is about to be filled.
        value = group[f"initial_{key}"] = value.item()
    return value


def current_rates(optimizer: Optimizer) -> list[float]:
    """Return each parameter group's learning rate as a float."""
    return [float(group["lr"]) for group in optimizer.param_groups]


def write_rates(optimizer: Optimizer, rates: Sequence[float]) -> None:
    """Give each parameter group its learning rate. A rate that is a tensor is filled in place."""
    filled: dict[int, float] = {}
    for group, rate in zip(optimizer.param_groups, rates, strict=False):
        lr = group["lr"]
        if not isinstance(lr, Tensor):
            group["lr"] = rate
        elif filled.setdefault(id(lr), rate) == rate:
            lr.fill_(rate)  # A compiled or captured step reads this very tensor.
        else:  # Groups start out sharing the optimizer's default.
            group["lr"] = lr.clone().fill_(rate)
