"""What the rescaling must know of an optimizer: its family, its weight decay and its momentum."""

import inspect
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch.optim import Optimizer

from igo_timm._errors import IGOError
from igo_timm.optim._link import innermost
from igo_timm.optim._momentum import MomentumOptimizer


class Rule(NamedTuple):
    """The rule by which a family of optimizers is rescaled for a batch of k times the baseline's.

    Attributes:
        rate_power: The learning rate is multiplied by k to this power.
        gradient_power: The gradient is multiplied by k to this power.
        fresh_share: This share of the step, times 1 − 1/k, follows the update's own gradient in place of
            the momentum, which lags further behind at a larger batch.
    """

    rate_power: float
    gradient_power: float
    fresh_share: float


_SGD_RULE = Rule(rate_power=1.0, gradient_power=0.0, fresh_share=0.15)
_ADAM_RULE = Rule(rate_power=0.5, gradient_power=0.5, fresh_share=0.5)
_MUON_RULE = Rule(rate_power=0.75, gradient_power=0.5, fresh_share=0.15)
# Adagrad sums its squares, so it must see the sum of the gradients.
_ADAGRAD_RULE = Rule(rate_power=0.0, gradient_power=1.0, fresh_share=0.0)
_NOISE_MODEL_RULES = {"temperature": _SGD_RULE, "paper": _ADAM_RULE}

# Patterns of library.Class, for a class or one of its bases, so that no optional library is imported.
_HEAVY_BALL = r"torch\.SGD|timm\.SGDW|igo_timm\.MomentumOptimizer"
_PLAIN_ADAM = r"torch\.AdamW?|timm\.AdamWLegacy"
_ADAM = rf"{_PLAIN_ADAM}|torch\.(NAdam|RAdam)|timm\.NAdamW"
_MUON = r"(torch|timm)\.Muon"
_RULES = {
    rf"{_HEAVY_BALL}|timm\.SGDP|bitsandbytes\.SGD\w*|apex\.FusedSGD": _SGD_RULE,
    _ADAM: _ADAM_RULE,
    _MUON: _MUON_RULE,
    r"torch\.(Adadelta|Adafactor|Adamax|RMSprop|SparseAdam)|transformers\.Adafactor": _ADAM_RULE,
    r"timm\.(AdaBelief|Adafactor\w*|AdamP|Adan|Adopt|Kron|Lamb|LaProp|Lars|Lion|Mars)": _ADAM_RULE,
    r"timm\.(NAdamLegacy|NvNovoGrad|RAdamLegacy|RMSpropTF)": _ADAM_RULE,
    r"(apex|deepspeed|torch_npu|torch_xla)\.(Npu)?(Fused)?(AdamW?|LAMB)": _ADAM_RULE,
    r"deepspeed\.DeepSpeedCPUAdam": _ADAM_RULE,
    r"(bitsandbytes|torchao)\.(Paged)?(AdamW?|LAMB|Lion|RMSprop)(\d+bit|Fp8)?": _ADAM_RULE,
    r"(optimi|pytorch_optimizer)\.StableAdamW": _ADAM_RULE,
    r"(torch|bitsandbytes)\.Adagrad\w*": _ADAGRAD_RULE,
}
# These optimizers' momentum remembers up to a hundred steps. In a run of under SLOW_STEPS, they therefore
# move too little as the batch grows.
_SLOW, SLOW_STEPS = r"\w+\.(Paged)?(Adan|Lion)\w*", 4000
_ADDS_DECAY_TO_GRADIENT = r"torch\.(?!Adafactor|Muon)\w+|igo_timm\.\w+|\w+\.(Fused)?SGD(\d+bit)?"
_DECOUPLING_FLAGS = ("decoupled_weight_decay", "decoupled_decay")
_SQUARES = ("exp_avg_sq", "exp_avg_var", "max_exp_avg_sq", "square_avg", "sum", "state2", "absmax2")


class Momentum(NamedTuple):
    """A momentum buffer that an optimizer keeps for the parameters of one group.

    Attributes:
        key: The buffer's name in a parameter's state.
        beta: The factor by which each step decays it.
        held: The part of a step that follows it. Nesterov's method gives the rest to the fresh gradient.
        gain: The buffer's size over the gradient's, where the gradient is constant.
        debiased: Whether the step divides it by 1 − beta^steps, as Adam does.
    """

    key: str
    beta: float
    held: float
    gain: float = 1.0
    debiased: bool = False


class OptimizerFamily:
    """The rule by which an optimizer is rescaled, and the facts about it that applying the rule needs.

    The family is that of the optimizer's class, or of its nearest base class that we know. A `noise_model`
    chooses the rule instead, and is the only way to rescale an optimizer that we do not know.

    Attributes:
        rule: The powers of k, and the fresh gradient's share.
        is_heavy_ball: Whether its step is SGD's, which is linear in the gradient.
        is_plain_adam: Whether its step is exactly Adam's, which uses β₁ for nothing but the momentum.
        may_overwrite_gradients: Whether its step may write into the gradients, as timm 1.0.29's Muon does.
        is_torchao: Whether it compiles its step for each weight decay, and keeps a quantized state.
    """

    def __init__(self, optimizer: Optimizer, noise_model: str | None) -> None:
        self._optimizer = innermost(optimizer)
        self._name, base, own_rule = _nearest_known_base(type(self._optimizer))
        if any(group.get("lr_decay") for group in self._optimizer.param_groups):
            own_rule = None  # With lr_decay, Adagrad lowers its rate by its own count of steps.
        self.rule = self._choose_rule(own_rule, noise_model)
        self._is_slow = noise_model is None and self._matches(_SLOW)

        # A subclass with a step of its own may keep its momentum in another way.
        self._has_known_step = inspect.unwrap(type(self._optimizer).step) is inspect.unwrap(base.step)
        self.is_heavy_ball = self._has_known_step and self._matches(_HEAVY_BALL)
        self.is_plain_adam = self._has_known_step and self._matches(_PLAIN_ADAM)
        self.may_overwrite_gradients = self._matches(r"timm\.Muon")
        self.is_torchao = self._name.startswith("torchao.")

    def check_length(self, steps: int) -> None:
        """Refuse an optimizer whose momentum is too slow for a run of this many baseline steps."""
        if self._is_slow and steps < SLOW_STEPS:
            raise IGOError(
                f"{type(self._optimizer).__name__}'s momentum is too slow to be rescaled in a run of under "
                f"{SLOW_STEPS:,} steps, and this has {steps:,}; write a batch_schedule, which leaves it alone"
            )

    def decay_power(self, group: Mapping[str, Any]) -> int | None:
        """Return the power p of the learning rate by which a step decays the weights: weight_decay·lr^p.

        Returns None if the optimizer adds its weight decay to the gradient instead. Adaptive optimizers from
        outside torch are not told apart, since both kinds of decay take the same factor under Adam's rule.
        """
        if self._matches(_ADDS_DECAY_TO_GRADIENT) and not any(map(group.get, _DECOUPLING_FLAGS)):
            return None
        power = 0 if group.get("fixed_decay") or group.get("unscaled_wd") else 1
        return power + 1 if group.get("corrected_weight_decay") else power

    def momenta(self, group: Mapping[str, Any]) -> list[Momentum]:
        """List the group's momentum buffers into which the rescaling may mix the update's own gradient.

        timm's Muon has two, since some of its parameters fall back on AdamW. A cautious optimizer has none,
        since its step is not linear in the momentum.
        """
        if group.get("caution") or not self._has_known_step:
            return []
        momenta = []
        if self._matches(_ADAM):
            momenta.append(_adams_momentum(group, nesterov="NAdam" in self._name))
        elif self._matches(_MUON):
            beta = float(group["momentum"])
            momenta.append(Momentum("momentum_buffer", beta, beta if group["nesterov"] else 1.0))
            if "betas" in group:
                momenta.append(_adams_momentum(group, nesterov=group["nesterov"]))
        elif self.is_heavy_ball and 0 < group["momentum"] < 1:
            momenta.append(self._heavy_balls_momentum(group))
        return [each for each in momenta if 0 < each.beta < 1 and each.held]

    def state_power(self, name: str, state: Mapping[str, Any]) -> int:
        """Return the power of the gradient's size with which the entry `name` of a state scales.

        That is 2 for a mean of squares, 1 for a mean, and 0 for an entry that we leave alone.
        """
        if self._matches(_MUON) and "momentum_buffer" in state:
            return int(name == "momentum_buffer")  # AdaMuon's squares are of a normalised step.
        if name.startswith(_SQUARES):
            return 2
        averages_gradients = self.is_torchao or (self._has_known_step and self._matches(f"{_ADAM}|{_MUON}"))
        return int(name == "exp_inf" or (name == "exp_avg" and averages_gradients))

    def _matches(self, pattern: str) -> bool:
        return re.fullmatch(pattern, self._name) is not None

    def _choose_rule(self, own_rule: Rule | None, noise_model: str | None) -> Rule:
        """Return the rule that `noise_model` names, or else the optimizer's own. Raise without either."""
        if noise_model is not None:
            rule = _NOISE_MODEL_RULES[noise_model]
            if own_rule == _SGD_RULE:  # SGD does not normalise, so it would step by all of a scaled gradient.
                return _SGD_RULE._replace(rate_power=rule.rate_power)
            if own_rule == _MUON_RULE:
                return rule._replace(fresh_share=_MUON_RULE.fresh_share)
            return rule
        if own_rule is None:
            raise IGOError(
                f"{type(self._optimizer).__name__} is not an optimizer whose steps we know how to rescale to "
                f"a larger batch. Use another, such as AdamW; or write a batch_schedule, which leaves the "
                f"optimizer alone. If you know that it scales like Adam, give noise_model=paper; like SGD, "
                f"noise_model=temperature"
            )
        return own_rule

    def _heavy_balls_momentum(self, group: Mapping[str, Any]) -> Momentum:
        """Describe the momentum buffer of a group of SGD, SHB or QHM."""
        if isinstance(self._optimizer, MomentumOptimizer):
            beta, gradient_weight, bypass = self._optimizer._coefficients(dict(group))
            held = 1 - bypass
        else:
            beta, gradient_weight = group["momentum"], 1 - group["dampening"]
            held = beta if group["nesterov"] else 1.0
        return Momentum("momentum_buffer", beta, held, gain=gradient_weight / (1 - beta))


def _nearest_known_base(optimizer_class: type[Optimizer]) -> tuple[str, Any, Rule | None]:
    """Find the first of an optimizer's base classes that has a rule, and return its name, it and the rule."""
    for base in optimizer_class.__mro__:
        name = f"{base.__module__.partition('.')[0]}.{base.__name__}"
        for pattern, rule in _RULES.items():
            if re.fullmatch(pattern, name):
                return name, base, rule
    return "", Optimizer, None


def _adams_momentum(group: Mapping[str, Any], *, nesterov: bool) -> Momentum:
    beta = float(group["betas"][0])
    return Momentum("exp_avg", beta, beta if nesterov else 1.0, debiased=True)
