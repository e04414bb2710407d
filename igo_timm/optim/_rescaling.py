"""The trade's rule: a pair of hooks that fit one `optimizer.step()` to a batch k times the baseline's."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from igo_timm.optim._families import Momentum, OptimizerFamily
from igo_timm.optim._link import innermost

_LARGEST_SHARE = 0.75  # Taking a share back out of a momentum divides by 1 − share.
_CHANGED_SETTINGS = ("lr", "weight_decay", "betas")


class Rescaling:
    """Optimizer hooks that scale the learning rate, weight decay and gradients for one step.

    They also give the fresh gradient a share of the step, beside the momentum. After the step, the parameter
    groups hold the user's values again, and the momentum is an ordinary one. No tensor is copied.

    >>> weight = torch.nn.Parameter(torch.zeros(1))
    >>> optimizer = torch.optim.SGD([weight], lr=0.25)
    >>> Rescaling.of(optimizer, OptimizerFamily(optimizer, None)).set(4.0)
    >>> weight.grad = torch.ones(1)
    >>> optimizer.step(); weight.item(), optimizer.param_groups[0]["lr"]
    (-1.0, 0.25)
    """

    def __init__(self, optimizer: Optimizer, family: OptimizerFamily) -> None:
        self.optimizer, self.family = optimizer, family
        self._restores_gradients = True
        self._growth = 1.0
        self._peaks: Mapping[int, float] = {}
        self._boost = 1.0
        self._gradient_scale = 1.0  # What the gradients were multiplied by before the step.
        self._kernel_factor = 1.0  # What the fused kernel will multiply them by, in the step under way.
        self._open_steps = 0
        self._step_counts = _StepCounts(optimizer)
        self._undo = ExitStack()
        optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_step_post_hook(self._after_step)

    @classmethod
    def of(
        cls, optimizer: Optimizer, family: OptimizerFamily, *, restores_gradients: bool = True
    ) -> "Rescaling":
        """Return the optimizer's rescaling, and install it if there is none yet.

        An optimizer has one, however many runs it serves, because two would multiply. Unless it
        `restores_gradients`, a step leaves the gradients scaled, which saves a pass over them.
        """
        inner = innermost(optimizer)
        if "_igo_rescaling" not in vars(inner):
            vars(inner)["_igo_rescaling"] = cls(inner, family)
        rescaling = vars(inner)["_igo_rescaling"]
        rescaling.family, rescaling._restores_gradients = family, restores_gradients
        return rescaling

    @torch.no_grad()
    def set(self, growth: float, peaks: Mapping[int, float] | None = None, boost: float = 1.0) -> None:
        """Rescale the steps from now on to `growth` times the baseline's batch. A growth of 1 turns it off.

        Args:
            growth: k, the batch over the baseline's.
            peaks: The baseline's highest learning rates, by the `id` of each parameter group. ZeRO steps with
                one group in the list at a time, so a group's place in that list would say nothing.
            boost: No rate is lifted over what its peak would become at this growth.
        """
        if self._open_steps:  # A step raised, so its second hook never ran.
            self._undo.close()
            self._step_counts.forget()
        self._growth, self._peaks, self._boost = growth, peaks or {}, boost
        self._gradient_scale, self._open_steps = 1.0, 0

    @property
    def clip_factor(self) -> float:
        """The factor, 1/√k, by which a threshold must be multiplied to clip as it did in the baseline run."""
        return self._growth**-0.5

    @torch.no_grad()
    def scale_gradients_for_clipping(self) -> None:
        """Divide the gradients by `clip_factor`, so that an unchanged threshold clips them rightly.

        The next step takes that factor out again.
        """
        self._gradient_scale = self._growth**0.5
        if self._gradient_scale != 1:
            for group in self.optimizer.param_groups:
                for parameters in by_gradient_type(_with_gradients(group)):
                    _multiply(_gradients(parameters), self._gradient_scale)

    def rate_factor(self, group: Mapping[str, Any]) -> float:
        """Return the factor on the group's learning rate in a step that is taken now."""
        power, lr, peak = self.family.rule.rate_power, group["lr"], self._peaks.get(id(group))
        factor = self._growth**power
        reading_would_wait = isinstance(lr, Tensor) and not lr.is_cpu
        if peak is None or reading_would_wait or not lr:
            return factor
        return min(factor, max(1.0, peak * self._boost**power / float(lr)))

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Rescale every parameter group just before the optimizer steps, unless the gradients overflowed."""
        self._open_steps += 1
        if self._open_steps > 1:  # A subclass that calls its parent's step comes here twice.
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        # A loss scaler leaves it to a fused kernel to unscale, and to skip a step that overflowed.
        overflow, loss_scale = getattr(optimizer, "found_inf", None), getattr(optimizer, "grad_scale", None)
        if self._growth == 1:
            if closure is None and overflow is None:
                self._step_counts.count_step()
            else:  # We cannot tell from here which parameters will step.
                self._step_counts.forget()
            return None

        if closure is not None:  # We need the gradients now.
            with torch.enable_grad():
                loss = closure()
            args, kwargs = args[:1], kwargs | {"closure": lambda: loss}
        if overflow is None or not overflow:
            if loss_scale is not None:  # We unscale, in the pass that we make anyway.
                vars(optimizer)["grad_scale"] = None
            self._step_counts.count_step()
            self._kernel_factor = self._let_kernel_scale_gradients() if overflow is None else 1.0
            with torch.no_grad():
                for group in optimizer.param_groups:
                    self._rescale(group, 1.0 if loss_scale is None else float(loss_scale))
        return args, kwargs

    def _after_step(self, *_: Any) -> None:
        """Undo the changes to the groups, the gradients and the momentum, once the optimizer has stepped."""
        self._open_steps = max(self._open_steps - 1, 0)  # An earlier hook may have called `set`.
        if not self._open_steps and self._growth != 1:
            with torch.no_grad():
                self._undo.close()

    def _let_kernel_scale_gradients(self) -> float:
        """Have a fused Adam multiply the gradients as it reads them, and return the factor, or else 1.

        It divides them in place by the optimizer's `grad_scale`, for a loss scaler. That saves us a pass.
        """
        groups = self.optimizer.param_groups
        factor = self._growth**self.family.rule.gradient_power / self._gradient_scale
        if factor == 1 or not self.family.is_plain_adam or not all(group.get("fused") for group in groups):
            return 1.0
        gradients = [each for group in groups for each in _gradients(_with_gradients(group))]
        devices = {each.device for each in gradients}
        # grad_scale is one plain number in single precision, on one device.
        if len(devices) != 1 or any(type(g) is not Tensor or g.dtype == torch.float64 for g in gradients):
            return 1.0
        (device,) = devices
        if device.type not in ("cpu", "cuda"):
            return 1.0
        vars(self.optimizer)["grad_scale"] = torch.full((), 1 / factor, dtype=torch.float32, device=device)
        self._undo.callback(vars(self.optimizer).pop, "grad_scale")
        return factor

    def _rescale(self, group: dict[str, Any], loss_scale: float) -> None:
        """Change one group's settings, gradients and momentum for the step, and note how to undo that."""
        self._undo.callback(group.update, {key: group[key] for key in _CHANGED_SETTINGS if key in group})
        self._scale_rate(group, self.rate_factor(group))
        gradient_factor = self._growth**self.family.rule.gradient_power
        if group.get("weight_decay"):
            in_gradient = self.family.decay_power(group) is None
            group["weight_decay"] = group["weight_decay"] * (gradient_factor if in_gradient else self._growth)
            if self.family.is_torchao:  # It compiles its step anew for each number, but once for any tensor.
                group["weight_decay"] = torch.tensor(group["weight_decay"])

        parameters = _with_gradients(group)
        momenta = self.family.momenta(group) if self._growth > 1 else []
        if momenta and self.family.is_heavy_ball:
            self._share_by_extra_step(group, parameters, momenta[0], gradient_factor, loss_scale)
            return
        self._scale_gradients(parameters, gradient_factor, loss_scale)
        if momenta:
            self._move_decay_into_gradients(group, parameters)
        for momentum in momenta:
            by_steps = self._by_steps_taken(parameters, momentum)
            if self.family.is_plain_adam and len(by_steps) == 1 and 0 not in by_steps:
                self._share_by_lower_beta(group, parameters, momentum, *by_steps)
            else:
                by_steps.pop(0, None)  # A first step follows its gradient anyway.
                for steps, alike in by_steps.items():
                    self._share_by_mixing(group, alike, momentum, steps)

    def _scale_rate(self, group: dict[str, Any], factor: float) -> None:
        """Multiply the learning rate, and keep a decoupled weight decay shrinking the weights as before."""
        group["lr"] = group["lr"] * factor
        if group.get("weight_decay") and (power := self.family.decay_power(group)):
            group["weight_decay"] = group["weight_decay"] / factor**power

    def _scale_gradients(self, parameters: list[Tensor], factor: float, loss_scale: float) -> None:
        """Scale the gradients to `factor` times the update's mean, and take out a loss scale, in one pass."""
        for alike in by_gradient_type(parameters):
            gradients = _gradients(alike)
            _multiply(gradients, factor / (loss_scale * self._gradient_scale) / self._kernel_factor)
            if self._restores_gradients:
                self._undo.callback(_multiply, gradients, self._gradient_scale / factor)

    def _move_decay_into_gradients(self, group: dict[str, Any], parameters: list[Tensor]) -> None:
        """Add an L2 weight decay to the gradients ourselves, and turn the optimizer's off for this step.

        Mending the momentum after the step needs that sum, which the optimizer would not keep.
        """
        if not group.get("weight_decay") or self.family.decay_power(group) is not None:
            return
        decay, group["weight_decay"] = _sign(group) * group["weight_decay"], 0
        for alike in by_gradient_type(parameters):
            gradients = _gradients(alike)
            torch._foreach_add_(gradients, alike, alpha=decay / self._kernel_factor)
            if self._restores_gradients:
                self._undo.callback(torch._foreach_add_, gradients, alike, alpha=-decay)

    def _share(self, momentum: Momentum) -> float:
        """Return the fraction of the momentum's step that follows the update's own gradient instead."""
        share = self.family.rule.fresh_share * (1 - 1 / self._growth)
        return min(share / momentum.held, _LARGEST_SHARE)

    def _share_by_extra_step(
        self,
        group: dict[str, Any],
        parameters: list[Tensor],
        momentum: Momentum,
        gradient_factor: float,
        loss_scale: float,
    ) -> None:
        """Give the update's gradient its share under SGD: step along it here, and shorten SGD's own step.

        Our step comes first, so SGD would add the weight decay of weights that have already moved. Scaling
        the gradient and the decay by `correction` gives it the sum that it would have had.
        """
        share = self._share(momentum)
        own_rate = float(group["lr"]) * share * momentum.gain
        decay = group.get("weight_decay", 0) if self.family.decay_power(group) is None else 0
        correction = 1 / (1 - own_rate * decay)
        self._scale_rate(group, 1 - share)
        if decay:
            group["weight_decay"] = decay * correction
        self._scale_gradients(parameters, gradient_factor * correction, loss_scale)
        for alike in by_gradient_type(parameters):
            _multiply(alike, 1 / correction)
            torch._foreach_add_(alike, _gradients(alike), alpha=-_sign(group) * own_rate / correction)

    def _share_by_lower_beta(
        self, group: dict[str, Any], parameters: list[Tensor], momentum: Momentum, steps: float
    ) -> None:
        """Give the update's gradient its share under Adam: lower β₁ for a step, then mend the momentum.

        The step that we want is a weighted sum of the old momentum and the gradient, and so is Adam's. β₁
        sets the ratio of the two weights, and the rate their sum. This costs one pass where mixing costs up
        to four, but one β₁ serves only parameters that have all taken the same number of `steps`.
        """
        beta, share = momentum.beta, self._share(momentum)
        bias_correction = 1 - beta ** (steps + 1)
        total_weight = (1 - share) / bias_correction + share
        lower_beta = (1 - share) * beta / bias_correction / total_weight
        group["betas"] = (lower_beta, *group["betas"][1:])
        self._scale_rate(group, total_weight * (1 - lower_beta ** (steps + 1)))
        for alike in by_gradient_type(parameters):
            means = [self.optimizer.state[each][momentum.key] for each in alike]
            self._undo.callback(_mix, means, _gradients(alike), 1 - beta / lower_beta, _sign(group))

    def _share_by_mixing(
        self, group: dict[str, Any], parameters: list[Tensor], momentum: Momentum, steps: float
    ) -> None:
        """Mix the gradient into the momentum for the length of the step, and take it out afterwards.

        After few `steps`, Adam's momentum is short of a mean by its bias correction, so the gradient is
        shortened as much.
        """
        share, sign = self._share(momentum), _sign(group)
        length_before, length_after = 1 - momentum.beta**steps, 1 - momentum.beta ** (steps + 1)
        for alike in by_gradient_type(parameters):
            means = [self.optimizer.state[each][momentum.key] for each in alike]
            gradients = _gradients(alike)
            _mix(means, gradients, share, sign * length_before * self._kernel_factor)
            if self.family.may_overwrite_gradients:
                gradients = [gradient.clone() for gradient in gradients]
            self._undo.callback(_mix, means, gradients, share / (share - 1), sign * length_after)

    def _by_steps_taken(self, parameters: list[Tensor], momentum: Momentum) -> dict[float, list[Tensor]]:
        """Group parameters by the number of steps that they have taken, which sets their bias correction.

        Those without this momentum come under 0, and those with no bias left to correct under infinity.
        """
        state, by_steps = self.optimizer.state, defaultdict(list)
        for parameter in parameters:
            if momentum.key not in state.get(parameter, ()):
                steps = 0.0
            elif momentum.debiased:
                steps = self._step_counts.before_this_step(parameter)
                if 1 - momentum.beta**steps == 1:
                    steps = math.inf
            else:
                steps = math.inf
            by_steps[steps].append(parameter)
        return by_steps


class _StepCounts:
    """Counts the steps that an optimizer has taken for each parameter, so that we never wait for a GPU.

    A fused or capturable optimizer keeps its counts on the device, so we count along on the host.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._counts: dict[int, float] = {}  # By the parameter's id, with the step under way.
        optimizer.register_load_state_dict_post_hook(self.forget)

    def count_step(self) -> None:
        """Add the coming step to each parameter's count. One that we lack is read from the optimizer."""
        state, counts = self._optimizer.state, self._counts
        for group in self._optimizer.param_groups:
            if group.get("fused") or group.get("capturable"):
                for parameter in _with_gradients(group):
                    own, key = state.get(parameter, ()), id(parameter)
                    if "step" not in own:
                        counts[key] = 1
                    else:
                        counts[key] = 1 + (counts[key] if key in counts else float(own["step"]))

    def before_this_step(self, parameter: Tensor) -> float:
        """Return the steps that a parameter had taken before the one under way."""
        if (count := self._counts.get(id(parameter))) is not None:
            return count - 1
        return float(self._optimizer.state[parameter]["step"])

    def forget(self, *_: Any) -> None:
        """Drop our counts of steps, so that they are read anew from the optimizer's state."""
        self._counts.clear()


def rescale_state(optimizer: Optimizer, family: OptimizerFamily, variance_ratio: float) -> None:
    """Fit an optimizer's state to gradients that will have `variance_ratio` times their past variance.

    A resumed run needs this where it begins or ends rescaling. Otherwise the running squares would hold the
    old noise, so the steps would jump by the ratio's root and take thousands of updates to settle.
    """
    if not family.rule.gradient_power:
        return
    for state in innermost(optimizer).state.values():
        for name, value in state.items():
            power = family.state_power(name, state)
            if not (power and isinstance(value, Tensor) and value.is_floating_point()):
                continue
            factor = variance_ratio ** (power / 2)
            if family.is_torchao:  # Its quantized tensors can only be read by lerp, and written by copy_.
                value.copy_(value.lerp(value, 0.0) * factor)
            else:
                value.mul_(factor)


def _with_gradients(group: Mapping[str, Any]) -> list[Tensor]:
    return [parameter for parameter in group["params"] if parameter.grad is not None]


def _gradients(parameters: Sequence[Tensor]) -> list[Any]:
    return [parameter.grad for parameter in parameters]


def by_gradient_type(parameters: Sequence[Tensor]) -> list[list[Tensor]]:
    """Split parameters into sharded and plain ones, since one call of a foreach kernel cannot take both."""
    lists = defaultdict(list)
    for parameter in parameters:
        lists[type(parameter.grad)].append(parameter)
    return list(lists.values())


def _sign(group: Mapping[str, Any]) -> int:
    return -1 if group.get("maximize") else 1


def _multiply(tensors: list[Any], factor: float) -> None:
    if factor != 1:
        torch._foreach_mul_(tensors, factor)


def _mix(means: list[Any], gradients: list[Any], share: float, length: float) -> None:
    """Set each mean to (1 − share)·mean + share·length·gradient, in place."""
    torch._foreach_lerp_(means, gradients, share)
    if length != 1:
        torch._foreach_add_(means, gradients, alpha=share * (length - 1))
