"""The trade's rule: a pair of hooks that fit one `optimizer.step()` to a batch k times the baseline's."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from igo_timm.optim._families import Momentum, OptimizerFamily
from igo_timm.optim._link import innermost

_SHARES = {False: 0.15, True: 0.5}  # Of the fresh gradient as k grows, by whether the optimizer normalises.
_MOST_SHARE = 0.75
_SQUARES = ("exp_avg_sq", "exp_avg_var", "max_exp_avg_sq", "square_avg", "sum", "state2", "absmax2")


class Rescaling:
    """Between steps the groups are the user's. It keeps no copy of the weights, gradients or state.

    >>> weight = torch.nn.Parameter(torch.zeros(1))
    >>> optimizer = torch.optim.SGD([weight], lr=0.25)
    >>> Rescaling.of(optimizer, OptimizerFamily(optimizer, None)).set(4.0)
    >>> weight.grad = torch.ones(1)
    >>> optimizer.step(); weight.item(), optimizer.param_groups[0]["lr"]
    (-1.0, 0.25)
    """

    def __init__(self, optimizer: Optimizer, traits: OptimizerFamily) -> None:
        self._optimizer, self._traits = optimizer, traits
        self._growth, self._depth = 1.0, 0
        self._prescale, self._restores_gradients = 1.0, True
        self._peaks: dict[int, float] = {}
        self._undo = ExitStack()
        self._settled: dict[Tensor, Tensor] = {}
        optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_step_post_hook(self._after_step)

    @classmethod
    def of(
        cls, optimizer: Optimizer, traits: OptimizerFamily, *, restores_gradients: bool = True
    ) -> "Rescaling":
        """An optimizer has one, however many runs it serves: two would multiply."""
        inner = innermost(optimizer)
        own = vars(inner)["_igo_rescaling"] = vars(inner).get("_igo_rescaling") or cls(inner, traits)
        own._traits, own._restores_gradients = traits, restores_gradients
        return own

    def set(self, growth: float, peaks: Sequence[float] = ()) -> None:
        """For the steps from now on. No group's rate is lifted over its peak."""
        self._undo.close()  # In case a step raised.
        self._growth, self._depth, self._prescale = growth, 0, 1.0
        # ZeRO steps with one group in the list at a time, so a group's place in it says nothing.
        self._peaks = dict(zip(map(id, self._optimizer.param_groups), peaks, strict=False))

    @property
    def clip_factor(self) -> float:
        """The factor on a clipping threshold that holds this step back as much as the baseline's."""
        return self._growth**-0.5

    @torch.no_grad()
    def scale_gradients_for_clipping(self) -> None:
        """Divide the gradients by `clip_factor` now. The next step allows for that."""
        self._prescale = self._growth**0.5
        if self._prescale != 1:
            for group in self._optimizer.param_groups:
                for parameters in _by_type(group["params"]):
                    _multiply([parameter.grad for parameter in parameters], self._prescale)

    def rate_factor(self, group: Mapping[str, Any]) -> float:
        factor, peak, lr = self._growth**self._traits.rate_power, self._peaks.get(id(group)), group["lr"]
        if peak is None or (isinstance(lr, Tensor) and not lr.is_cpu) or not lr:  # Reading it would wait.
            return factor
        return min(factor, max(1.0, peak / float(lr)))

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._depth += 1  # A subclass that calls its parent's step comes here twice.
        if self._depth > 1 or self._growth == 1:
            return None
        if closure := kwargs.get("closure", args[1] if len(args) > 1 else None):
            with torch.enable_grad():
                loss = closure()
            args, kwargs = args[:1], kwargs | {"closure": lambda: loss}
        # A loss scaler leaves it to a fused kernel to skip the step, and to unscale.
        if (overflow := getattr(optimizer, "found_inf", None)) is None or not overflow:
            loss_scale = getattr(optimizer, "grad_scale", None)
            if loss_scale is not None:
                vars(optimizer)["grad_scale"] = None
            with torch.no_grad():
                for group in optimizer.param_groups:
                    self._rescale(group, 1.0 if loss_scale is None else float(loss_scale))
        return args, kwargs

    @torch.no_grad()
    def _after_step(self, *_: Any) -> None:
        self._depth -= 1
        if not self._depth:
            self._undo.close()

    def _rescale(self, group: dict[str, Any], loss_scale: float) -> None:
        traits, growth = self._traits, self._growth
        self._undo.callback(
            partial(group.update, {key: group[key] for key in ("lr", "weight_decay") if key in group})
        )
        momentum = traits.momentum(group) if growth > 1 else None
        share = 0.0
        if momentum is not None:
            share = min(_SHARES[traits.gradient_power > 0] * (1 - 1 / growth) / momentum.held, _MOST_SHARE)
        factor, scale = self.rate_factor(group), growth**traits.gradient_power
        lr, decay, power = group["lr"] * factor, group.get("weight_decay") or 0, traits.decay_power(group)
        coupled = decay * scale if power is None else 0
        sign = -1 if group.get("maximize") else 1
        kept = 1.0 if traits.is_adam else 1 - share
        # Heavy ball's share is a step of its own, taken first. Its decay was due on the weights before that.
        fresh = 0.0 if momentum is None or traits.is_adam else float(lr) * share * momentum.gain
        amends = 1 / (1 - fresh * coupled)

        group["lr"] = lr * kept
        if decay:
            group["weight_decay"] = (
                coupled * amends if power is None else decay * growth / (factor * kept) ** power
            )
        for parameters in _by_type(group["params"]):
            gradients: list[Any] = [parameter.grad for parameter in parameters]
            _multiply(gradients, scale * amends / (loss_scale * self._prescale))
            if self._restores_gradients:
                self._undo.callback(_multiply, gradients, self._prescale / (scale * amends))
            if fresh:
                _multiply(parameters, 1 / amends)
                torch._foreach_add_(parameters, gradients, alpha=-sign * fresh / amends)
            elif momentum is not None and traits.is_adam:
                if coupled:  # Once the weights have moved, Adam's gradient could not be formed again.
                    group["weight_decay"] = 0
                    torch._foreach_add_(gradients, parameters, alpha=sign * coupled)
                    self._undo.callback(
                        partial(torch._foreach_add_, gradients, parameters, alpha=-sign * coupled)
                    )
                self._share_adams_step(parameters, momentum, share, sign)

    def _share_adams_step(
        self, parameters: list[Tensor], momentum: Momentum, share: float, sign: int
    ) -> None:
        """Mix the gradient into the momentum, so that Adam's own step has the share, and take it out after.

        The momentum is short of a mean by its bias correction, so the gradient is shortened as much.
        """
        state, by_age = self._optimizer.state, defaultdict(list)
        for parameter in parameters:
            if "exp_avg" in state.get(parameter, ()):  # A first step follows its gradient anyway.
                by_age[self._remainder(parameter, momentum.beta)].append(parameter)
        for remainder, alike in by_age.items():
            means, gradients = [state[each]["exp_avg"] for each in alike], [each.grad for each in alike]
            _mix(means, gradients, share, sign * (1 - remainder))
            self._undo.callback(
                _mix, means, gradients, share / (share - 1), sign * (1 - remainder * momentum.beta)
            )

    def _remainder(self, parameter: Tensor, beta: float) -> float:
        """β₁ to the power of the steps taken. Reading those may wait for a GPU, so that ends at 0."""
        steps = self._optimizer.state[parameter]["step"]
        if self._settled.get(parameter) is steps:
            return 0.0
        remainder = beta ** float(steps)
        if 1 - remainder < 1:
            return remainder
        self._settled[parameter] = steps
        return 0.0


def rescale_state(optimizer: Optimizer, traits: OptimizerFamily, growth: float) -> None:
    """For a state whose gradients will have `growth` times their variance, as rescaling begins or ends.

    Its squares hold the old noise, so the steps would jump by the root and take thousands to settle.
    """
    for state in innermost(optimizer).state.values() if traits.gradient_power else ():
        for name, value in state.items():
            if isinstance(value, Tensor) and value.is_floating_point():
                if name.startswith(_SQUARES):
                    value.mul_(growth)
                elif name == "exp_inf" or (name == "exp_avg" and traits.is_adam):
                    value.mul_(growth**0.5)


def _by_type(parameters: Sequence[Tensor]) -> list[list[Tensor]]:
    """Those that have a gradient. One call cannot take both sharded and plain tensors."""
    lists = defaultdict(list)
    for parameter in parameters:
        if parameter.grad is not None:
            lists[type(parameter.grad)].append(parameter)
    return list(lists.values())


def _multiply(tensors: list[Any], factor: float) -> None:
    if factor != 1:
        torch._foreach_mul_(tensors, factor)


def _mix(means: list[Any], gradients: list[Any], share: float, length: float) -> None:
    """mean = (1 − share)·mean + share·length·gradient."""
    torch._foreach_lerp_(means, gradients, share)
    if length != 1:
        torch._foreach_add_(means, gradients, alpha=share * (length - 1))
