"""The realised δ: how far an optimizer's next step lies from that of gradient descent.

With weight decay λ, the objective's gradient is ∇f + λx. A momentum optimizer's next direction is
d = a·(g + λx) + c·m, where m is its buffer and g the next batch's gradient. Since g has the mean ∇f,

    E‖d − ∇f − λx‖² = ‖c·m + (a − 1)·(∇f + λx)‖² + a²·Var(g),

and δ is η times its root. Every gradient in it is taken at the present weights.
"""

import math
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from igo_timm.measure._estimates import Estimate, Root, batch_variance, expand, root, squared_norm
from igo_timm.measure._probe import Probe
from igo_timm.optim._momentum import MomentumOptimizer


def has_realised_delta(optimizer: Optimizer) -> bool:
    """Tell whether the optimizer's step is a fixed mix of gradient and momentum, as the realised δ needs."""
    return isinstance(optimizer, MomentumOptimizer) or (
        type(optimizer) is torch.optim.SGD and not any(group["maximize"] for group in optimizer.param_groups)
    )


@torch.no_grad()
def realised_delta(probe: Probe, population: float, optimizer: Optimizer, batch_size: int) -> Root:
    """Estimate how far the optimizer's next step will lie from that of gradient descent.

    The optimizer must have taken a step. Each parameter group counts with its own learning rate.
    """
    groups = {parameter: group for group in optimizer.param_groups for parameter in group["params"]}
    offsets, on_batch, on_full = [], [], []
    for parameter in probe.parameters:
        offset = torch.zeros_like(parameter, dtype=probe.mean.dtype)
        group = groups.get(parameter)
        lr = 0.0 if group is None else float(group["lr"])
        gain = 1.0
        buffer = optimizer.state.get(parameter, {}).get("momentum_buffer")
        if group is not None and buffer is not None:
            gain, memory = _direction(optimizer, group)
            offset.add_(buffer, alpha=lr * memory)
            offset.add_(parameter, alpha=lr * (gain - 1) * group["weight_decay"])
        offsets.append(offset.reshape(-1).to(probe.mean.device))
        on_batch.append(lr * gain)
        on_full.append(lr * (gain - 1))
    factors = np.array(on_full)
    vector = torch.cat(offsets).addcmul_(probe.mean, expand(probe, factors))
    lag = squared_norm(probe, population, vector, factors)
    noise = batch_variance(probe, population, batch_size, np.array(on_batch))
    return root(Estimate(lag.value + noise.value, math.hypot(lag.se, noise.se)))


def _direction(optimizer: Optimizer, group: dict[str, Any]) -> tuple[float, float]:
    """Return the weights (a, c) of the gradient g and the buffer m in the next direction, a·g + c·m."""
    if isinstance(optimizer, MomentumOptimizer):
        decay, gain, bypass = optimizer._coefficients(group)
        return bypass + (1 - bypass) * gain, (1 - bypass) * decay
    momentum, gain = group["momentum"], 1 - group["dampening"]
    if momentum == 0:
        return 1.0, 0.0
    return (1 + momentum * gain, momentum**2) if group["nesterov"] else (gain, momentum)
