"""The processes of a run, as Accelerate started them, and what they exchange."""

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn

from igo_timm._errors import IGOError

T = TypeVar("T")


class Processes:
    def __init__(self, log_with: Sequence[str] = ()) -> None:
        for plugin in ("DeepSpeed", "FSDP", "Megatron_LM"):
            if os.environ.get(f"ACCELERATE_USE_{plugin.upper()}", "").lower() == "true":
                raise IGOError(f"this trainer is data-parallel only; launch it without {plugin}")
        try:
            # Without `cpu`, processes launched on a machine with no GPU each believe they are alone.
            cpu = not torch.accelerator.is_available()
            self.accelerator = Accelerator(cpu=cpu, log_with=list(log_with) or None, project_dir=".")
        except ValueError as error:
            raise IGOError(f"Accelerate cannot start: {error}") from error
        if "all" not in log_with and len(self.accelerator.log_with) < len(set(log_with)):
            raise IGOError(f"log_with names a tracker whose package is not installed: {', '.join(log_with)}")
        self.count: int = self.accelerator.num_processes
        self.rank: int = self.accelerator.process_index
        self.is_main = self.rank == 0
        device = self.accelerator.device
        self.device = torch.device("cpu") if device.type == "cpu" else device
        self._hosts = _host_group(dist.group.WORLD) if self.count > 1 else None

    def on_main(self, function: Callable[[], T]) -> T:
        """Run `function` on the main process. Every process gets its result, or its IGOError."""
        if self.count == 1:
            return function()
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome[0] = function()
            except IGOError as error:
                outcome[0] = error
        dist.broadcast_object_list(outcome, group=self._hosts)
        if isinstance(outcome[0], IGOError):
            raise outcome[0]
        return outcome[0]

    def largest(self, values: Sequence[int]) -> list[int]:
        """Each value's maximum over the processes. It never waits for a device."""
        if self.count == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.int64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self._hosts)
        return tensor.tolist()

    def sum(self, tensor: Tensor) -> Tensor:
        return self.accelerator.reduce(tensor, "sum") if self.count > 1 else tensor

    def copy_from_main(self, tensors: Iterable[Tensor]) -> None:
        if self.count > 1:
            for tensor in tensors:
                dense = tensor.detach().contiguous()
                dist.broadcast(dense, src=0)
                tensor.detach().copy_(dense)

    def sum_gradients(self, parameters: Sequence[nn.Parameter], loss: Tensor) -> Tensor:
        """Sum the gradients in place, and return the summed loss, in one reduction.

        DDP would need a forward pass from a process that has no share of the update; this does not.
        """
        if self.count == 1:
            return loss
        used = self.largest([parameter.grad is not None for parameter in parameters])
        gradients = []
        for parameter, is_used in zip(parameters, used, strict=True):
            if is_used:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                gradients.append(parameter.grad)
        tensors = [*gradients, loss]
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        dist.all_reduce(flat)
        for tensor, summed in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(summed.view(tensor.shape))
        return loss


@functools.cache
def _host_group(world: Any) -> Any:
    """A gloo group beside `world`, for messages that must not queue behind a GPU's work."""
    return dist.new_group(backend="gloo")
