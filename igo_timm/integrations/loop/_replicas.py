"""The processes that share each update of a user's own loop."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from igo_timm._errors import IGOError


class Replicas:
    """The processes that hold a copy of the model: one, or those of a DistributedDataParallel model.

    Attributes:
        rank: This process's number among them, from 0.
        count: How many there are.
    """

    def __init__(self, model: nn.Module | None) -> None:
        model = getattr(model, "_orig_mod", model)  # From torch.compile.
        self._model = model if isinstance(model, DistributedDataParallel) else None
        self.rank, self.count = 0, 1
        if self._model is not None:
            self.rank, self.count = self._model.process_group.rank(), self._model.process_group.size()
        elif dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            raise IGOError(
                "on several processes IGOLoader needs model=, as accelerator.prepare or "
                "DistributedDataParallel returned it. It does not support FSDP or DeepSpeed"
            )

    def gather(self, value: Any) -> list[Any]:
        """Return each process's `value`, by rank. Every process must make this call."""
        values = [value] * self.count
        if self._model is not None:
            dist.all_gather_object(values, value, self._model.process_group)
        return values

    def check_agreement(self, value: Any, subject: str) -> None:
        """Raise unless all processes hold the same `value`. Every process must make this call."""
        if any(other != value for other in self.gather(value)):
            raise IGOError(
                f"the processes differ in {subject}; give each the whole data, and the same sampler, "
                f"settings and state"
            )

    def backward_pass(self, *, syncs: bool) -> AbstractContextManager[Any]:
        """Return the context for one micro-batch, which exchanges gradients only if it `syncs`."""
        return nullcontext() if syncs or self._model is None else self._model.no_sync()
