"""What the rescaling must know of an optimizer: its family, its weight decay and its momentum."""

import inspect
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch.optim import Optimizer

from igo_timm._errors import IGOError
from igo_timm.optim._link import innermost
from igo_timm.optim._momentum import MomentumOptimizer

# Patterns of library.Class, for a class or one of its bases, so that no optional library is imported.
_HEAVY_BALL = r"torch\.SGD|timm\.SGDW|igo_timm\.MomentumOptimizer"
_ADAM = r"torch\.(AdamW?|NAdam|RAdam)|timm\.(AdamWLegacy|NAdamW)"
# The power of the batch's growth that multiplies the gradient. The rate takes the rest, up to 1.
_GRADIENT_POWERS = {
    rf"{_HEAVY_BALL}|timm\.SGDP|bitsandbytes\.SGD\w*|apex\.FusedSGD": 0.0,
    _ADAM: 0.5,
    r"torch\.(Adadelta|Adafactor|Adamax|Muon|RMSprop|SparseAdam)|transformers\.Adafactor": 0.5,
    r"timm\.(AdaBelief|Adafactor\w*|AdamP|Adan|Adopt|Kron|Lamb|LaProp|Lars|Lion|Mars|Muon)": 0.5,
    r"timm\.(NAdamLegacy|NvNovoGrad|RAdamLegacy|RMSpropTF)": 0.5,
    r"(apex|deepspeed|torch_npu|torch_xla)\.(Npu)?(Fused)?(AdamW?|LAMB)": 0.5,
    r"(bitsandbytes|torchao)\.(Paged)?(AdamW?|LAMB|Lion|RMSprop)(\d+bit|Fp8)?": 0.5,
    r"(optimi|pytorch_optimizer)\.StableAdamW": 0.5,
    r"(torch|bitsandbytes)\.Adagrad\w*": 1.0,  # It sums its squares, so it must see the sum of the gradients.
}
# Their momentum remembers up to a hundred steps, so in a shorter run they move too little as the batch grows.
_SLOW, SLOW_STEPS = r"\w+\.(Paged)?(Adan|Lion)\w*", 4000
_NOISE_POWERS = {"temperature": 0.0, "paper": 0.5}
_DECOUPLING_FLAGS = ("decoupled_weight_decay", "decoupled_decay")


class Momentum(NamedTuple):
    """A group's momentum: `beta` decays it, and the mean of the gradients is `1 / gain` of its buffer.

    `held` is the part of a step that follows it. Nesterov's method gives the rest to the fresh gradient.
    """

    beta: float
    gain: float
    held: float


class OptimizerFamily:
    """At k times the batch, the gradient is multiplied by k^`gradient_power`, and lr by k^`rate_power`."""

    def __init__(self, optimizer: Optimizer, noise_model: str | None) -> None:
        self._optimizer = optimizer = innermost(optimizer)
        kinds: dict[str, Any] = {
            f"{kind.__module__.partition('.')[0]}.{kind.__name__}": kind for kind in type(optimizer).__mro__
        }
        self._name, own = next(
            (
                (name, power)
                for name in kinds
                for family, power in _GRADIENT_POWERS.items()
                if re.fullmatch(family, name)
            ),
            ("", None),
        )
        if any(group.get("lr_decay") for group in optimizer.param_groups):  # Adagrad's own count of steps.
            own = None
        power = own if noise_model is None else _NOISE_POWERS[noise_model]
        if power is None:
            raise IGOError(
                f"{type(optimizer).__name__} is not an optimizer whose steps we know how to rescale to a "
                f"larger batch. Use another, such as AdamW; or write a batch_schedule, which leaves the "
                f"optimizer alone. If you know that it scales like Adam, give noise_model=paper; like SGD, "
                f"noise_model=temperature"
            )
        self._is_slow = noise_model is None and re.fullmatch(_SLOW, self._name)
        self.rate_power = 1 - power
        self.gradient_power = 0.0 if own == 0 else power  # SGD would step by all of a scaled gradient.
        # A subclass with a step of its own may keep its momentum in another way.
        same_step = self._name and inspect.unwrap(type(optimizer).step) is inspect.unwrap(
            kinds[self._name].step
        )
        self.is_adam = bool(same_step and re.fullmatch(_ADAM, self._name))
        self._is_heavy_ball = bool(same_step and re.fullmatch(_HEAVY_BALL, self._name))

    def check_length(self, steps: int) -> None:
        if self._is_slow and steps < SLOW_STEPS:
            raise IGOError(
                f"{type(self._optimizer).__name__}'s momentum is too slow to be rescaled in a run of under "
                f"{SLOW_STEPS:,} steps, and this has {steps:,}; write a batch_schedule, which leaves it alone"
            )

    def decay_power(self, group: Mapping[str, Any]) -> int | None:
        """A step shrinks the weights by weight_decay·lr^power. None if the decay is added to the gradient."""
        if re.fullmatch(r"torch\.\w+|igo_timm\.\w+|\w+\.(Fused)?SGD(\d+bit)?", self._name) and not (
            any(map(group.get, _DECOUPLING_FLAGS)) or self._name in ("torch.Adafactor", "torch.Muon")
        ):
            return None
        # Elsewhere a decay in the gradient takes the same factor as a decoupled one.
        unscaled = group.get("fixed_decay") or group.get("unscaled_wd")
        return (0 if unscaled else 1) + bool(group.get("corrected_weight_decay"))

    def momentum(self, group: Mapping[str, Any]) -> Momentum | None:
        """None where there is none, or it cannot be reached. A cautious step is not linear in it."""
        if group.get("caution") or not (self.is_adam or self._is_heavy_ball):
            return None
        if self.is_adam:
            beta = float(group["betas"][0])
            gain, held = 1 - beta, beta if "NAdam" in self._name else 1.0
        elif isinstance(self._optimizer, MomentumOptimizer):
            beta, gain, bypass = self._optimizer._coefficients(dict(group))
            held = 1 - bypass
        else:
            beta, gain = group["momentum"], 1 - group["dampening"]
            held = beta if group["nesterov"] else 1.0
        return Momentum(beta, gain / (1 - beta), held) if 0 < beta < 1 and held else None
