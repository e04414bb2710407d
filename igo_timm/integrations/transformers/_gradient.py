"""One update's gradient, from micro-batches that go through the trainer's own `training_step`.

Trainer leaves the division by an update's length to the model, and cannot know whether the model did it.
So each loss is weighted on its way into `backward`, in a way that is right in both cases.

A mean over the tokens of a grown update would weigh long samples more than the baseline does. So each
baseline batch's worth of samples is normalised on its own, and those are averaged by their samples.
"""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer

from igo_timm._errors import IGOError
from igo_timm._seeding import reseed
from igo_timm.integrations.transformers._batches import DROPOUT, MicroBatch, MicroBatchSize
from igo_timm.integrations.transformers._engines import without_exchange
from igo_timm.integrations.transformers._loss_unit import IGNORED_LABEL, LABEL_KEYS, LossCounter
from igo_timm.plan._cutting import process_share
from igo_timm.plan._timeline import Timeline, Update

Weighted = Iterator[tuple[Any, Tensor | None, float]]  # Inputs, their `num_items_in_batch`, and their weight.


class Gradient:
    """It holds the inputs of one baseline batch at a time, as Trainer does."""

    def __init__(self, trainer: Trainer, model: nn.Module, baseline: Timeline, micro: MicroBatchSize) -> None:
        self._trainer: Any = trainer
        self._model, self._baseline = model, baseline
        self._round_size = micro.first * trainer.args.world_size
        self._rounds = -(-baseline.first_batch // self._round_size)  # Of a baseline batch.
        self._outgrows = micro.most_growth > self._rounds
        self._backward_options: dict[str, Any] = {}
        self._last_operations: tuple[Any, float] = (None, 0.0)
        self._last_density: Any = None  # The count for each sample, earlier in this update.

    def accumulate(self, update: Update, micro_batches: Iterator[MicroBatch], rounds: int) -> Tensor:
        """Leave the gradient in the model. The loss returned is to be averaged over processes."""
        loss, left, index = torch.zeros((), device=self._trainer.args.device), update.size, 0
        self._last_density = None
        for group in self._groups(itertools.islice(micro_batches, rounds)):
            for (inputs, items, weight), part in zip(self._weigh(update, group), group, strict=True):
                left -= part.whole
                loss += self._backward(inputs, items, weight, update, index, last=not left)
                index += 1
        return loss

    def _weigh(self, update: Update, group: list[MicroBatch]) -> Weighted:
        raise NotImplementedError

    def _count(self, part: MicroBatch) -> float:
        """What its loss is a mean over."""
        raise NotImplementedError

    def _filled_up(self, total: Any, group: list[MicroBatch]) -> Any:
        """A group's count, as if a short one had been filled up to a baseline batch from the one before.

        On its own, a small group would give its short samples more weight than the baseline does.
        """
        samples, whole = sum(part.whole for part in group), self._baseline.first_batch
        before, self._last_density = self._last_density, total / samples
        if before is None or samples >= whole:
            return total
        return (total + (whole - samples) * before) * samples / whole

    def _groups(self, passes: Iterator[MicroBatch]) -> Iterator[list[MicroBatch]]:
        """Each baseline batch's worth. A micro-batch that reaches past one is cut, where that matters."""
        waiting: deque[MicroBatch] = deque()
        while True:
            group: list[MicroBatch] = []
            while self._length(group) < self._rounds and (
                part := waiting.popleft() if waiting else next(passes, None)
            ):
                group.append(part)
            if not group:
                return
            overshoots = self._length(group) > self._rounds
            if (overshoots or self._outgrows) and self._is_uneven(group) and overshoots:
                pieces = [piece for part in group for piece in self._pieces(part)]
                group = pieces[: self._rounds]
                waiting.extendleft(reversed(pieces[self._rounds :]))
            yield group

    def _length(self, group: list[MicroBatch]) -> int:
        return sum(-(-part.whole // self._round_size) for part in group)

    def _is_uneven(self, group: list[MicroBatch]) -> bool:
        """Whether the pieces differ in their count for each sample, in any process, and can be cut apart."""
        counted = [part for part in group if part.samples and self._count(part) != part.samples]
        fused = not all(_has_rows(part) for part in counted)
        pieces = [piece for part in ([] if fused or not counted else group) for piece in self._pieces(part)]
        uneven = len({self._count(piece) / piece.samples for piece in pieces if piece.samples}) > 1
        fused, uneven = map(bool, self._sum_over_processes(fused, uneven))
        if fused and self._outgrows:
            share = self._rounds * self._round_size // self._trainer.args.world_size
            raise IGOError(
                f"a micro-batch of over {share} samples must be cut into rows to weigh its tokens as the "
                f"baseline does, and this collator's have none; set max_per_device_train_batch_size={share}"
            )
        return uneven and not fused

    def _pieces(self, part: MicroBatch) -> Iterator[MicroBatch]:
        """Micro-batches of the starting size."""
        count = self._length([part])
        for index in range(count):
            rows, whole = (process_share(0, size, index, count) for size in (part.samples, part.whole))
            taken = slice(rows.start, rows.stop) if rows else slice(1)
            inputs = {
                key: value[taken] if _is_batched(value) else value for key, value in part.inputs.items()
            }
            yield MicroBatch(inputs, len(rows), len(whole))

    def _sum_over_processes(self, *counts: float) -> list[float]:
        if self._trainer.args.world_size == 1:
            return list(counts)
        own = torch.tensor(counts, dtype=torch.float64, device=self._trainer.args.device)
        return self._trainer.accelerator.gather(own[None]).sum(0).tolist()

    def _backward(
        self, inputs: Any, items: Tensor | None, weight: float, update: Update, index: int, last: bool
    ) -> Tensor:
        """Run the update's micro-batch `index`. Returns its weighted loss."""
        trainer, accelerator, args = self._trainer, self._trainer.accelerator, self._trainer.args
        backward, weighted = accelerator.backward, False

        def weighted_backward(loss: Tensor, **kwargs: Any) -> None:
            nonlocal weighted
            weighted = True
            backward(loss if weight == 1 else loss * weight, **kwargs | self._backward_options)

        reseed(args.seed, DROPOUT, update.number, index, args.process_index, device=args.device)
        accelerator.sync_gradients = last
        with (
            contextlib.nullcontext() if last else without_exchange(trainer, self._model),
            self._shown(),
            replaced(accelerator, backward=weighted_backward),
        ):
            loss = trainer.training_step(self._model, inputs, items).detach()
        if not weighted:
            raise IGOError(
                "training_step must call self.accelerator.backward(loss), where its loss is weighted"
            )
        trainer.current_flos += self._operations(inputs)
        trainer._track_num_input_tokens(inputs)
        if not last:
            trainer.control = trainer.callback_handler.on_substep_end(args, trainer.state, trainer.control)
        return loss * weight if weight else torch.zeros_like(loss)  # A mean over no tokens may be NaN.

    def _operations(self, inputs: Any) -> float:
        """Trainer walks the whole model for this, and the same shapes give the same count."""
        values = inputs.values() if isinstance(inputs, Mapping) else ()
        shapes = [getattr(value, "shape", None) for value in values]
        if not any(shapes) or shapes != self._last_operations[0]:
            self._last_operations = shapes, float(self._trainer.floating_point_ops(inputs))
        return self._last_operations[1]

    def _shown(self) -> contextlib.AbstractContextManager[None]:
        """The arguments as `training_step` is to see them."""
        return contextlib.nullcontext()


class MeanGradient(Gradient):
    """The mean over samples or tokens, whatever Trainer would make of it, as the paper's methods assume.

    Each micro-batch is shown to Trainer as a whole update of a lone process, so its loss is its own mean.
    """

    def __init__(
        self,
        trainer: Trainer,
        model: nn.Module,
        baseline: Timeline,
        micro: MicroBatchSize,
        counter: LossCounter,
    ) -> None:
        super().__init__(trainer, model, baseline, micro)
        self._counter = counter
        if trainer.is_deepspeed_enabled:
            self._backward_options["scale_wrt_gas"] = False

    def _weigh(self, update: Update, group: list[MicroBatch]) -> Weighted:
        self._trainer.current_gradient_accumulation_steps = 1
        counts = [self._counter.count(part.inputs, part.samples) for part in group]
        total = self._filled_up(self._sum_over_processes(sum(count for count, _ in counts))[0], group) or 1.0
        share = self._trainer.args.world_size * sum(part.whole for part in group) / update.size
        for part, (count, items) in zip(group, counts, strict=True):
            yield part.inputs, items, share * count / total
            self._counter.review(items)

    def _count(self, part: MicroBatch) -> float:
        return self._counter.count(part.inputs, part.samples)[0]

    def _shown(self) -> contextlib.AbstractContextManager[None]:
        return replaced(
            self._trainer.args, gradient_accumulation_steps=1, average_tokens_across_devices=False
        )


class BaselineGradient(Gradient):
    """The gradient as Trainer weights and scales it, over another number of samples.

    Each micro-batch is shown to Trainer as part of a baseline batch, and is weighted by its share of one. A
    loss that divides by the count of tokens then gives their mean; one that Trainer divides gives the mean;
    and one that nobody divides keeps the size that it was tuned at.
    """

    def _weigh(self, update: Update, group: list[MicroBatch]) -> Weighted:
        trainer, args, baseline = self._trainer, self._trainer.args, self._baseline
        counted = (part.inputs if part.samples else _unlabelled(part.inputs) for part in group)
        _, total = trainer.get_batch_samples(counted, len(group), args.device)
        first, end = (baseline.start_of(baseline.number_at(update.start) + step) for step in (0, 1))
        rounds = trainer.current_gradient_accumulation_steps = -(-(end - first) // self._round_size)
        if (update.start, update.end, len(group)) == (first, end, rounds):
            # In an update of its own, Trainer gives a short last micro-batch the weight of a full one.
            yield from ((part.inputs, total, float(part.samples > 0)) for part in group)
            return
        if total is not None:  # A part of a batch may hold no labels.
            total = self._filled_up(torch.as_tensor(total), group)
            total = total.where(total > 0, 1) * update.size / sum(part.whole for part in group)
        for part in group:
            weight = rounds * part.samples * args.world_size / update.size
            yield part.inputs, total if total is None or not weight else total * weight, weight

    def _count(self, part: MicroBatch) -> float:
        trainer = self._trainer
        labels = part.inputs.get("labels") if isinstance(part.inputs, Mapping) else None
        if isinstance(labels, Tensor) and (trainer.model_accepts_loss_kwargs or trainer.compute_loss_func):
            return int(labels.ne(IGNORED_LABEL).sum())
        return part.samples


def _is_batched(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, Tensor) and value.ndim > 0)


def _has_rows(part: MicroBatch) -> bool:
    """A padding-free collator makes one row of all its samples."""
    values = part.inputs.values() if isinstance(part.inputs, Mapping) else None
    return values is not None and all(len(value) == part.samples for value in values if _is_batched(value))


def _unlabelled(inputs: Any) -> Any:
    """A stand-in's labels must not be counted."""
    if not isinstance(inputs, Mapping):
        return inputs
    labels = {key: inputs[key] for key in LABEL_KEYS if isinstance(inputs.get(key), Tensor)}
    return {**inputs, **{key: torch.full(value.shape, IGNORED_LABEL) for key, value in labels.items()}}


@contextlib.contextmanager
def replaced(target: Any, **values: Any) -> Iterator[None]:
    """Give `target` these attributes for a while."""
    before = {name: getattr(target, name) for name in values}
    try:
        for name, value in values.items():
            setattr(target, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(target, name, value)
