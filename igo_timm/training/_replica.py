"""One process's copy of the model: its passes, and the exchange that sums all processes' gradients."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from accelerate.utils import DistributedDataParallelKwargs
from torch import Tensor, nn

from igo_timm.training._processes import Processes

PassLoss = Callable[[Tensor, Tensor], Tensor]
_STATIC_LIBRARIES = ("torch", "torchvision", "timm", "igo_timm")


def is_library_code(model: nn.Module) -> bool:
    """Whether its passes can be trusted to use the same parameters each time."""
    return all(type(module).__module__.partition(".")[0] in _STATIC_LIBRARIES for module in model.modules())


class Replica:
    """Where it `overlaps`, the last backward pass of an update carries the exchange.

    That needs every pass to reach every parameter. Otherwise a blank pass follows, and carries it. Looking
    for unused parameters in a real pass would fail on a model with re-entrant checkpoints.
    """

    def __init__(
        self,
        loss: PassLoss,
        parameters: Sequence[nn.Parameter],
        scaler: torch.amp.GradScaler,
        processes: Processes,
        overlaps: bool,
    ) -> None:
        self._processes, self._accelerator = processes, processes.accelerator
        self._accelerator.scaler = scaler  # The run's precision is not always the launcher's.
        self._module = _Passes(loss, parameters, overlaps)
        self._prepared: nn.Module = self._module
        self._needs_blank_pass = processes.count > 1 and not overlaps
        if processes.count > 1:
            self._accelerator.ddp_handler = DistributedDataParallelKwargs(find_unused_parameters=not overlaps)
            self._prepared = self._accelerator.prepare(self._module, device_placement=[False])
            # DDP regroups its sums after its first exchange, and a resumed run must round like a whole one.
            self._prepared().backward()
            self._module.zero_grad()

    def accumulate(
        self, micro_batches: Iterable[tuple[Tensor, Tensor]], passes: int, size: int, **options: Any
    ) -> Tensor:
        """Leave the mean gradient of all processes' `size` samples in the parameters; return the mean loss.

        This process has `passes` of their micro-batches, perhaps none. `options` go to `backward`.
        """
        count, loss = self._processes.count, self._module.zero()
        blank = self._needs_blank_pass or not passes
        for number, batch in enumerate(micro_batches, start=1):
            exchanges = number == passes and not blank
            with nullcontext() if exchanges else self._accelerator.no_sync(self._prepared):
                share = self._prepared(*batch) / size
                self._accelerator.backward(share * count if count > 1 else share, **options)  # DDP averages.
            loss += share.detach()
        if blank:
            self._accelerator.backward(self._prepared())
            self._module.carrier.zero_grad()
        return self._processes.sum(loss)


class _Passes(nn.Module):
    """What DDP wraps. It has no buffers, whose broadcast would need as many passes on each process."""

    def __init__(self, loss: PassLoss, parameters: Sequence[nn.Parameter], overlaps: bool) -> None:
        super().__init__()
        self._loss = loss
        self.trained = nn.ParameterList(parameters)
        self.carrier = nn.ParameterList([] if overlaps else [nn.Parameter(self.zero())])

    def zero(self) -> Tensor:
        first = self.trained[0]
        return first.new_zeros((), dtype=torch.promote_types(first.dtype, torch.float32))

    def forward(self, *batch: Tensor) -> Tensor:
        """A blank pass adds nothing to any gradient, and gives none to a parameter that may be unused."""
        if batch:
            return self._loss(*batch)
        return sum((0 * parameter.sum() for parameter in self.carrier or self.trained), self.zero())
