"""A micro-batch's summed loss, computed eagerly or by a compiled model."""

import torch
from torch import Tensor, nn

from igo_timm.training._precision import Numerics


class SummedLoss:
    def __init__(self, model: nn.Module, numerics: Numerics, smoothing: float = 0.0) -> None:
        self._model, self._numerics, self._smoothing = model, numerics, smoothing

    def __call__(self, images: Tensor, labels: Tensor) -> Tensor:
        with self._numerics.autocast():
            logits = self._model(images)
            return nn.functional.cross_entropy(
                logits, labels, reduction="sum", label_smoothing=self._smoothing
            )


class CompiledLoss:
    """Two compilations serve any plan: one for full micro-batches, and one for every other size.

    Neither lr, momentum nor the update's size enters the graph, so no stage compiles again.
    """

    def __init__(self, eager: SummedLoss, micro_batch_size: int, cuda_graphs: bool) -> None:
        def full(images: Tensor, labels: Tensor) -> Tensor:
            return eager(images, labels)

        def partial(images: Tensor, labels: Tensor) -> Tensor:
            return eager(images, labels)

        self._eager, self._micro_batch_size = eager, micro_batch_size
        # A CUDA graph is recorded for each size, so only full micro-batches get one.
        self._full = torch.compile(full, dynamic=False, mode="reduce-overhead" if cuda_graphs else None)
        self._partial = torch.compile(partial)
        self._cuda_graphs = cuda_graphs
        self._gradients_exist = False

    def __call__(self, images: Tensor, labels: Tensor) -> Tensor:
        if self._cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
            if not self._gradients_exist:  # Each replay would overwrite gradients that a graph had allocated.
                self._gradients_exist = True
                return self._eager(images, labels)
        if len(labels) == self._micro_batch_size:
            return self._full(images, labels)
        for tensor in (images, labels):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return self._partial(images, labels)
