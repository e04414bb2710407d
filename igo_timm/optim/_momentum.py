"""The base class of SHB and QHM: a buffer m = decay·m + gain·g, and the kernels that step along it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, ParamsT
from torch.optim.sgd import sgd

from igo_timm._checks import check_number


class MomentumOptimizer(Optimizer):
    """A momentum optimizer whose subclass gives the update's `_coefficients`.

    The learning rate and the momentum are read from the parameter groups at every step.
    """

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        self._check(defaults)
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._check(self.defaults | param_group)
        super().add_param_group(param_group)

    def _check(self, group: dict[str, Any]) -> None:
        lr = group["lr"]
        check_number("lr", lr.item() if isinstance(lr, Tensor) and lr.numel() == 1 else lr, at_least=0)
        check_number("momentum", group["momentum"], at_least=0, below=1)
        check_number("weight_decay", group["weight_decay"], at_least=0)

    def _coefficients(self, group: dict[str, Any]) -> tuple[float, float, float]:
        """Return the three numbers that define a group's update rule: (decay, gain, bypass).

        The buffer becomes m = decay·m + gain·g, and the weights move by −lr·(bypass·g + (1 − bypass)·m).
        """
        raise NotImplementedError

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters from their gradients.

        Args:
            closure: A function that recomputes the gradients and returns the loss.

        Returns:
            The closure's loss, or None without one.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            self._step_group(group)
        return loss

    def _step_group(self, group: dict[str, Any]) -> None:
        """Step one group: with torch's fused kernel where that is safe, and otherwise with foreach."""
        decay, gain, bypass = self._coefficients(group)
        lr, weight_decay = float(group["lr"]), group["weight_decay"]
        # torch's fused kernel skips the buffer at momentum 0, and a bypass needs the x that it overwrites.
        may_fuse = decay > 0 and not (bypass and weight_decay) and group["foreach"] is None
        fused: list[tuple[Tensor, Tensor, Tensor]] = []
        rest: list[tuple[Tensor, Tensor, Tensor]] = []
        for param in group["params"]:
            grad = param.grad
            if grad is None:
                continue
            state = self.state[param]
            buffer = state.get("momentum_buffer")
            if buffer is None:
                buffer = state["momentum_buffer"] = torch.zeros_like(param)
            if may_fuse and _can_fuse(param, grad, buffer):
                fused.append((param, grad, buffer))
            else:
                rest.append((param, grad, buffer))

        if fused:
            params, grads, buffers = map(list, zip(*fused, strict=True))
            sgd(
                params,
                grads,
                buffers,
                fused=True,
                lr=lr * (1 - bypass),
                momentum=decay,
                dampening=1 - gain,
                weight_decay=weight_decay,
                nesterov=False,
                maximize=False,
            )
            if bypass:
                torch._foreach_add_(params, grads, alpha=-lr * bypass)
        if rest:
            calls = [[one] for one in rest] if group["foreach"] is False else [rest]
            for tensors in calls:
                params, grads, buffers = map(list, zip(*tensors, strict=True))
                torch._foreach_mul_(buffers, decay)
                torch._foreach_add_(buffers, grads, alpha=gain)
                if weight_decay:
                    torch._foreach_add_(buffers, params, alpha=gain * weight_decay)
                if bypass:
                    if weight_decay:
                        torch._foreach_mul_(params, 1 - lr * bypass * weight_decay)
                    torch._foreach_add_(params, grads, alpha=-lr * bypass)
                torch._foreach_add_(params, buffers, alpha=-lr * (1 - bypass))


def _can_fuse(param: Tensor, grad: Tensor, buffer: Tensor) -> bool:
    """Return whether torch's fused SGD kernel is safe for these tensors.

    It walks raw memory, so unequal strides give wrong numbers, and it refuses DTensors.
    """
    return (
        type(param) in (nn.Parameter, Tensor)
        and param.dtype in (torch.float32, torch.float64)
        and (param.is_cuda or param.is_cpu)
        and not grad.is_sparse
        and param.stride() == grad.stride() == buffer.stride()
        and (param.is_contiguous() or param.is_contiguous(memory_format=torch.channels_last))
    )
