"""One process's copy of the model: its passes, and the exchange that sums all processes' gradients."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from igo_timm.training._processes import Processes

Batch = tuple[Tensor, Tensor]
PassLoss = Callable[[Tensor, Tensor], Tensor]
_STATIC_LIBRARIES = ("torch", "torchvision", "timm", "igo_timm")


def is_library_code(model: nn.Module) -> bool:
    """Whether its passes can be trusted to use the same parameters each time."""
    return all(type(module).__module__.partition(".")[0] in _STATIC_LIBRARIES for module in model.modules())


class Replica:
    """Where it `overlaps`, the last backward pass of an update carries the exchange.

    That needs every pass to reach every parameter. Otherwise a blank pass follows, and carries it. DDP's own
    search for unused parameters fails on re-entrant checkpoints, and after a backward pass that is not ours.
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
        self._parameters, self._scaler, self._overlaps = parameters, scaler, overlaps
        self._passes: nn.Module = _Passes(loss, parameters)
        self._loss_dtype = torch.promote_types(parameters[0].dtype, torch.float32)
        if processes.count > 1:
            self._accelerator.scaler = scaler  # The run's precision is not always the launcher's.
            self._passes = self._accelerator.prepare(self._passes, device_placement=[False])
            # DDP's second pass talks to the others, to regroup its sums. In a run that could cross our own
            # messages, and a resumed run would round unlike a whole one.
            for _ in range(2):
                self._passes(None).backward()
            self._passes.zero_grad()

    def accumulate(
        self, micro_batches: Iterable[Batch], passes: int, size: int, create_graph: bool
    ) -> Tensor:
        """Leave the mean gradient of all processes' `size` samples in the parameters; return the mean loss.

        This process has `passes` of their micro-batches, perhaps none.
        """
        loss = torch.zeros((), dtype=self._loss_dtype, device=self._processes.device)
        if self._processes.count == 1:  # Accelerate's state is global, and a callback may reset it.
            for batch in micro_batches:
                share = self._passes(batch) / size
                self._scaler.scale(share).backward(create_graph=create_graph)
                loss += share.detach()
            return loss

        accelerator = self._accelerator
        undone = self._processes.count * accelerator.gradient_accumulation_steps  # DDP and `backward` divide.
        for number, batch in enumerate(micro_batches, start=1):
            with nullcontext() if self._overlaps and number == passes else accelerator.no_sync(self._passes):
                share = self._passes(batch) / size
                accelerator.backward(share * undone)
            loss += share.detach()
        if not self._overlaps:
            self._exchange_on_a_blank_pass()
        elif not passes:
            accelerator.backward(self._passes(None))
        return self._processes.sum(loss)

    def _exchange_on_a_blank_pass(self) -> None:
        """A parameter that no process used keeps no gradient, so that the optimizer leaves it alone."""
        used = self._processes.largest([parameter.grad is not None for parameter in self._parameters])
        self._accelerator.backward(self._passes(None))
        for parameter, is_used in zip(self._parameters, used, strict=True):
            if not is_used:
                parameter.grad = None


class _Passes(nn.Module):
    """What DDP wraps. It has no buffers, whose broadcast would need as many passes on each process."""

    def __init__(self, loss: PassLoss, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self._loss = loss
        self.trained = nn.ParameterList(parameters)

    def forward(self, batch: Batch | None) -> Tensor:
        """With no batch, the pass is blank: it adds 0 to every gradient."""
        if batch is None:
            return 0 * torch.stack([parameter.sum().float() for parameter in self.trained]).sum()
        return self._loss(*batch)
