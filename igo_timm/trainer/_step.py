"""Makes one optimizer update from the exact mean gradient of its samples, however they are split."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from timm.utils import ModelEmaV3
from torch import Tensor, nn
from torch.optim import Optimizer

from igo_timm._errors import IGOError
from igo_timm._outputs import auxiliary_logits, logits_of
from igo_timm._seeding import reseed
from igo_timm.optim._link import innermost
from igo_timm.plan._run_schedule import RunSchedule
from igo_timm.plan._timeline import Update
from igo_timm.trainer._hooks import Loss
from igo_timm.trainer._model import Numerics
from igo_timm.trainer._processes import Processes
from igo_timm.trainer._settings import TrainSettings
from igo_timm.trainer.data._regularisers import Mixer

AUXILIARY_WEIGHT = 0.3  # GoogLeNet's.
Batch = tuple[Tensor, Tensor]
PassLoss = Callable[[Tensor, Tensor], Tensor]
_STATIC_LIBRARIES = ("torch", "torchvision", "timm", "igo_timm")


def is_library_code(model: nn.Module) -> bool:
    """Tell whether all of a model's modules come from torch, torchvision, timm or this package.

    Such a model is taken to use the same parameters in every pass.
    """
    return all(type(module).__module__.partition(".")[0] in _STATIC_LIBRARIES for module in model.modules())


class UpdateOutcome(NamedTuple):
    """An update's mean loss, its gradient's norm if a setting needs it, and whether its step was skipped.

    The tensors stay on the device, so that nothing waits for them.
    """

    loss: Tensor
    grad_norm: Tensor | None
    skipped: bool


class Stepper:
    """Runs one update at a time: accumulates its micro-batches, exchanges the gradients, clips and steps.

    If it `overlaps`, the gradients are exchanged during the update's last backward pass, which needs every
    pass to reach every parameter. Otherwise a blank pass follows for the exchange. DDP's own search for
    unused parameters fails on re-entrant checkpoints, and after a backward pass that is not ours.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        settings: TrainSettings,
        numerics: Numerics,
        processes: Processes,
        micro_batch_size: int,
        loss: Loss | None,
        overlaps: bool,
    ) -> None:
        self.optimizer = optimizer
        self.scaler = torch.amp.GradScaler(numerics.device.type, enabled=numerics.precision == "fp16")
        self._settings, self._processes, self._overlaps = settings, processes, overlaps
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        eager = SummedLoss(model, numerics, settings.smoothing, loss)
        summed_loss: PassLoss = (
            CompiledLoss(eager, micro_batch_size, settings.cuda_graphs) if settings.compile else eager
        )
        self._second_order = getattr(innermost(optimizer), "is_second_order", False)
        if self._second_order and (processes.count > 1 or settings.compile):
            raise IGOError(f"{settings.opt} needs second derivatives: use one process, without compile")
        self._passes: nn.Module = _Passes(summed_loss, self._parameters)
        self._loss_dtype = torch.promote_types(self._parameters[0].dtype, torch.float32)
        if processes.count > 1:
            processes.accelerator.scaler = self.scaler  # The launcher's precision may not be the run's.
            self._passes = processes.accelerator.prepare(self._passes, device_placement=[False])
            # DDP's second pass talks to the others, to regroup its sums. In a run that could cross our own
            # messages, and a resumed run would round unlike a whole one.
            for _ in range(2):
                self._passes(None).backward()
            self._passes.zero_grad()

    def update(
        self, micro_batches: Iterable[Batch], passes: int, size: int, number: int, clip_factor: float
    ) -> UpdateOutcome:
        """Compute the gradient of one update, clip it, and step the optimizer.

        Args:
            micro_batches: This process's share of the update.
            passes: The number of those micro-batches.
            size: The update's samples, over all processes.
            number: The update's place in the run, which seeds its randomness.
            clip_factor: The driver's factor for the threshold `clip_grad`.
        """
        self._seed_randomness(number)
        loss = self._accumulate(micro_batches, passes, size)

        grad_norm = None
        self.scaler.unscale_(self.optimizer)
        if self._settings.clip_grad is not None:
            grad_norm = nn.utils.clip_grad_norm_(self._parameters, self._settings.clip_grad * clip_factor)
        elif self._settings.stop_grad_norm is not None:
            grad_norm = nn.utils.get_total_norm([p.grad for p in self._parameters if p.grad is not None])
        scale = self.scaler.get_scale()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad(set_to_none=not self._settings.cuda_graphs)
        return UpdateOutcome(loss, grad_norm, skipped=self.scaler.get_scale() < scale)

    def _accumulate(self, micro_batches: Iterable[Batch], passes: int, size: int) -> Tensor:
        """Leave the mean gradient of all processes' samples in the parameters, and return their mean loss."""
        loss = torch.zeros((), dtype=self._loss_dtype, device=self._processes.device)
        if self._processes.count == 1:  # Accelerate's state is global, and a callback may reset it.
            for batch in micro_batches:
                share = self._passes(batch) / size
                self.scaler.scale(share).backward(create_graph=self._second_order)
                loss += share.detach()
            return loss

        accelerator = self._processes.accelerator
        # DDP divides by the processes, and `backward` by the accumulation steps. This undoes both.
        undone = self._processes.count * accelerator.gradient_accumulation_steps
        for number, batch in enumerate(micro_batches, start=1):
            exchanges = self._overlaps and number == passes
            with nullcontext() if exchanges else accelerator.no_sync(self._passes):
                share = self._passes(batch) / size
                accelerator.backward(share * undone)
            loss += share.detach()
        if not self._overlaps:
            self._exchange_on_a_blank_pass()
        elif not passes:
            accelerator.backward(self._passes(None))
        return self._processes.sum(loss)

    def _exchange_on_a_blank_pass(self) -> None:
        """Exchange the gradients by a backward pass that adds 0 to each.

        A parameter that no process used keeps no gradient, so that the optimizer leaves it alone.
        """
        used = self._processes.largest([parameter.grad is not None for parameter in self._parameters])
        self._processes.accelerator.backward(self._passes(None))
        for parameter, is_used in zip(self._parameters, used, strict=True):
            if not is_used:
                parameter.grad = None

    def _seed_randomness(self, number: int) -> None:
        """Seed the generators from the update's number, so that a resumed run draws the same."""
        counters = (self._settings.seed, number, self._processes.rank)
        seed = reseed(*counters, device=self._processes.device, torch_first=True)
        if self._second_order:  # Adahessian draws from a generator that its state leaves out.
            vars(innermost(self.optimizer)).get("generator", torch.default_generator).manual_seed(seed)


class _Passes(nn.Module):
    """The module that DDP wraps in place of the model: it maps a micro-batch to its summed loss.

    It has no buffers, since broadcasting those would need as many passes on each process.
    """

    def __init__(self, loss: PassLoss, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self._loss = loss
        self.trained = nn.ParameterList(parameters)

    def forward(self, batch: Batch | None) -> Tensor:
        """Return a micro-batch's summed loss, or without one a blank loss that adds 0 to every gradient."""
        if batch is None:
            return 0 * torch.stack([parameter.sum().float() for parameter in self.trained]).sum()
        return self._loss(*batch)


def mixer(settings: TrainSettings, num_classes: int, epoch: int) -> Callable[[Batch], Batch]:
    """Return the function that applies Mixup and CutMix in `epoch`, or one that changes nothing."""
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
    """Computes the loss summed over a micro-batch, whose labels are class numbers or mixed probabilities."""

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
    """A `SummedLoss` that is compiled twice: for the starting micro-batch's size, and for all others.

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
        is_grown = halves > 2 and not remainder  # Grown sizes are multiples of half the starting one.
        return self._grown(images, labels) if is_grown else self._partial(images, labels)


class WeightAverage:
    """Keeps an exponential moving average of the weights, whose horizon in samples ignores the batch size."""

    def __init__(self, model: nn.Module, settings: TrainSettings, run_schedule: RunSchedule) -> None:
        if any(parameter.element_size() < 4 for parameter in model.parameters()):
            raise IGOError("model_ema needs weights in fp32, where its small steps are not rounded away")
        self._model, self._run_schedule = model, run_schedule
        self._ema = ModelEmaV3(model, decay=settings.model_ema_decay, use_warmup=settings.model_ema_warmup)
        self.module: nn.Module = self._ema.module

    @torch.no_grad()
    def follow(self, update: Update) -> None:
        """Move the average towards the weights after an update.

        An update of k starting batches uses the decay to the power k.
        """
        decay = self._ema.get_decay(self._run_schedule.baseline.count_before(update.end))
        self._ema.apply_update_(self._model, decay ** self._run_schedule.growth(update))
