"""One update: the exact mean gradient of its samples, however they are split."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from igo_timm._errors import IGOError
from igo_timm._outputs import auxiliary_logits, logits_of
from igo_timm._seeding import reseed
from igo_timm.data._regularisers import Mixer
from igo_timm.optim._link import innermost
from igo_timm.training._hooks import Loss
from igo_timm.training._model import Numerics
from igo_timm.training._processes import Processes
from igo_timm.training._replica import PassLoss, Replica
from igo_timm.training._settings import TrainSettings

AUXILIARY_WEIGHT = 0.3  # GoogLeNet's.


class Outcome(NamedTuple):
    """The tensors stay on the device. `grad_norm` is there only if a setting needs it."""

    loss: Tensor
    grad_norm: Tensor | None
    skipped: bool


class Stepper:
    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        settings: TrainSettings,
        numerics: Numerics,
        processes: Processes,
        micro_batch_size: int,
        loss: Loss | None = None,
        overlaps: bool = False,
    ) -> None:
        self.optimizer = optimizer
        self.scaler = torch.amp.GradScaler(numerics.device.type, enabled=numerics.precision == "fp16")
        self._settings, self._processes = settings, processes
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        eager = SummedLoss(model, numerics, settings.smoothing, loss)
        summed_loss: PassLoss = (
            CompiledLoss(eager, micro_batch_size, settings.cuda_graphs) if settings.compile else eager
        )
        self._second_order = getattr(innermost(optimizer), "is_second_order", False)
        if self._second_order and (processes.count > 1 or settings.compile):
            raise IGOError(f"{settings.opt} needs second derivatives: use one process, without compile")
        self._replica = Replica(summed_loss, self._parameters, self.scaler, processes, overlaps)

    def update(
        self, micro_batches: Iterable[tuple[Tensor, Tensor]], passes: int, size: int, number: int
    ) -> Outcome:
        """`micro_batches` is this process's share of update `number`'s `size` samples, in `passes`."""
        self._seed_randomness(number)
        loss = self._replica.accumulate(micro_batches, passes, size, create_graph=self._second_order)

        grad_norm = None
        self.scaler.unscale_(self.optimizer)
        if self._settings.clip_grad is not None:
            grad_norm = nn.utils.clip_grad_norm_(self._parameters, self._settings.clip_grad)
        elif self._settings.stop_grad_norm is not None:
            grad_norm = nn.utils.get_total_norm([p.grad for p in self._parameters if p.grad is not None])
        scale = self.scaler.get_scale()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad(set_to_none=not self._settings.cuda_graphs)
        return Outcome(loss, grad_norm, skipped=self.scaler.get_scale() < scale)

    def _seed_randomness(self, number: int) -> None:
        counters = (self._settings.seed, number, self._processes.rank)
        seed = reseed(*counters, device=self._processes.device, torch_first=True)
        if self._second_order:  # Adahessian draws from a generator that its state leaves out.
            vars(innermost(self.optimizer)).get("generator", torch.default_generator).manual_seed(seed)


def mixer(
    settings: TrainSettings, num_classes: int, epoch: int
) -> Callable[[tuple[Tensor, Tensor]], tuple[Tensor, Tensor]]:
    """What mixes the micro-batches of `epoch`, or leaves them alone."""
    if not settings.mixes or 0 < settings.mixup_off_epoch <= epoch:
        return lambda batch: batch
    return Mixer(
        num_classes,
        mixup_alpha=settings.mixup,
        cutmix_alpha=settings.cutmix,
        cutmix_minmax=settings.cutmix_minmax or None,
        prob=settings.mixup_prob,
        switch_prob=settings.mixup_switch_prob,
        mode=settings.mixup_mode,
    )


class SummedLoss:
    """The sum over a micro-batch, whose labels are class numbers or, once mixed, probabilities."""

    def __init__(
        self, model: nn.Module, numerics: Numerics, smoothing: float = 0.0, loss: Loss | None = None
    ) -> None:
        self._model, self._numerics, self._smoothing, self._loss = model, numerics, smoothing, loss

    def __call__(self, images: Tensor, labels: Tensor) -> Tensor:
        with self._numerics.autocast():
            output = self._model(images)
            total = self._sum(logits_of(output), labels)
            for logits in auxiliary_logits(output):
                total = total + AUXILIARY_WEIGHT * self._sum(logits, labels)
            return total

    def _sum(self, logits: Tensor, labels: Tensor) -> Tensor:
        wide = torch.promote_types(logits.dtype, torch.float32)
        if labels.ndim == 2:  # A model may have more outputs than the data has classes.
            labels = nn.functional.pad(labels.to(wide), (0, logits.shape[1] - labels.shape[1]))
        if self._loss is None:
            return nn.functional.cross_entropy(
                logits, labels, reduction="sum", label_smoothing=self._smoothing
            )
        loss = self._loss(logits.to(wide), labels)
        if not isinstance(loss, Tensor) or loss.shape not in ((), (len(labels),)):
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise IGOError(f"loss must return a tensor with a value per sample, or their mean, not {got}")
        return loss.sum() if loss.ndim else loss * len(labels)


class CompiledLoss:
    """Two compilations serve any plan: one for the starting micro-batch, and one for every other size.

    Neither lr, momentum nor the update's size enters the graph, so no stage compiles again. A CUDA graph is
    recorded for each size, so under `cuda_graphs` a third compilation takes the few sizes that a micro-batch
    grows to, and the many remainders get none.
    """

    def __init__(self, eager: SummedLoss, micro_batch_size: int, cuda_graphs: bool) -> None:
        # torch keeps its compilations with a function's code, so each needs its own.
        def full(images: Tensor, labels: Tensor) -> Tensor:
            return eager(images, labels)

        def grown(images: Tensor, labels: Tensor) -> Tensor:
            return eager(images, labels)

        def partial(images: Tensor, labels: Tensor) -> Tensor:
            return eager(images, labels)

        self._eager, self._micro_batch_size = eager, micro_batch_size
        self._full = torch.compile(full, dynamic=False, mode="reduce-overhead" if cuda_graphs else None)
        self._partial = torch.compile(partial)
        self._grown = torch.compile(grown, mode="reduce-overhead") if cuda_graphs else self._partial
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
        halves, remainder = divmod(2 * len(labels), self._micro_batch_size)
        return (self._grown if halves > 2 and not remainder else self._partial)(images, labels)
