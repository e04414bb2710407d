"""Starts a run's processes through Accelerate, and exchanges values between them."""

import importlib.metadata
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import InitProcessGroupKwargs
from packaging.version import Version
from torch import Tensor

from igo_timm._checks import check_choice
from igo_timm._errors import IGOError

T = TypeVar("T")
# Newer than setup.cfg asks for, which lets the plugin be installed beside frameworks that pin older ones.
_OLDEST_LIBRARIES = {"accelerate": "1.13", "datasets": "4.8.5"}
_PATIENCE = timedelta(minutes=30)  # For a save or a callback on the main process. NCCL's own is 10.


class Processes:
    """Sets up Accelerate, and gives this process's rank and device, and ways to talk to the others."""

    def __init__(self, log_with: Sequence[str] = (), device: str | None = None) -> None:
        _check_libraries()
        for plugin in ("DeepSpeed", "FSDP", "Megatron_LM"):
            if os.environ.get(f"ACCELERATE_USE_{plugin.upper()}", "").lower() == "true":
                raise IGOError(f"this trainer is data-parallel only; launch it without {plugin}")
        asked = None if device is None else _present_device(device)
        several = int(os.environ.get("WORLD_SIZE", 1)) > 1
        try:
            # Without `cpu`, processes launched on a machine with no GPU each believe they are alone.
            # One process does not set it: Accelerate could then never start another run on the GPU.
            cpu = not torch.accelerator.is_available() or (several and device == "cpu")
            self.accelerator = Accelerator(
                cpu=cpu,
                log_with=list(log_with) or None,
                project_dir=".",
                dynamo_backend="no",  # `compile` is the run's own setting.
                kwargs_handlers=[InitProcessGroupKwargs(backend=None, timeout=_PATIENCE)],
            )
        except ValueError as error:
            raise IGOError(f"Accelerate cannot start: {error}") from error
        if "all" not in log_with and len(self.accelerator.log_with) < len(set(log_with)):
            raise IGOError(f"log_with names a tracker whose package is not installed: {', '.join(log_with)}")
        self.count: int = self.accelerator.num_processes
        self.rank: int = self.accelerator.process_index
        self.is_main = self.rank == 0
        self.device = self._choose_device(asked)

    def _choose_device(self, asked: torch.device | None) -> torch.device:
        device = self.accelerator.device
        if asked is None:
            if device.type == "mps":
                warnings.warn("igo_timm is untested on Apple's MPS; --device cpu avoids it.", stacklevel=3)
        elif asked.type != device.type or asked.index is not None:
            if self.count > 1:
                raise IGOError(
                    f"--device {asked} is for one process; the launcher gives each of several its own"
                )
            device = asked
            if device.type != "cpu" and device.index is not None:
                torch.accelerator.set_device_index(device.index)
        return torch.device("cpu") if device.type == "cpu" else device

    @property
    def device_name(self) -> str:
        name = str(self.device) if self.count == 1 else self.device.type
        return f"{name} ({torch.cuda.get_device_name(self.device)})" if self.device.type == "cuda" else name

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
        dist.broadcast_object_list(outcome, device=self.device)
        if isinstance(outcome[0], IGOError):
            raise outcome[0]
        return outcome[0]

    def largest(self, values: Sequence[int]) -> list[int]:
        """Return the maximum of each of these values over all processes. Every process must call this."""
        if self.count == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.int64, device=self.device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def sum(self, tensor: Tensor) -> Tensor:
        """Return the sum of a tensor over all processes. Every process must call this."""
        return self.accelerator.reduce(tensor, "sum") if self.count > 1 else tensor

    def copy_from_main(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite these tensors, in every process, with the main process's values."""
        if self.count > 1:
            for tensor in tensors:
                dense = tensor.detach().contiguous()
                dist.broadcast(dense, src=0)
                tensor.detach().copy_(dense)


def _present_device(name: str) -> torch.device:
    """Return the device of this name, and refuse one that this machine lacks."""
    present = ["cpu"]
    if kind := torch.accelerator.current_accelerator(check_available=True):
        present += [kind.type, *(f"{kind.type}:{index}" for index in range(torch.accelerator.device_count()))]
    check_choice("device, on this machine,", name, present)
    return torch.device(name)


def _check_libraries() -> None:
    """Refuse libraries that are too old for the image trainer, all in one error."""
    installed = {name: importlib.metadata.version(name) for name in _OLDEST_LIBRARIES}
    too_old = [
        name for name, oldest in _OLDEST_LIBRARIES.items() if Version(installed[name]) < Version(oldest)
    ]
    if too_old:
        found = " and ".join(f"{name} {installed[name]}" for name in too_old)
        wanted = " ".join(f"'{name}>={_OLDEST_LIBRARIES[name]}'" for name in too_old)
        raise IGOError(f"the image trainer cannot run on {found}; upgrade with: pip install {wanted}")
