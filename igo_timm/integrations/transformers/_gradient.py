"""One update's gradient, from any number of micro-batches, inside a loop that expects a fixed number.

Trainer calls `training_step` `gradient_accumulation_steps` times, and then steps the optimizer. Here each of
those calls is a slot. It runs one micro-batch, and the last slot runs all that are left. If an update has
fewer micro-batches than slots, the first stay empty. At the baseline's batch size, this is Trainer's loop.
"""

import contextlib
import copy
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from igo_timm._errors import IGOError
from igo_timm._seeding import generators_kept
from igo_timm.integrations.transformers._data import overrides
from igo_timm.integrations.transformers._engines import without_exchange
from igo_timm.integrations.transformers._patching import replaced
from igo_timm.integrations.transformers._weights import Weighted, Weights
from igo_timm.measure._probe import training_mode
from igo_timm.optim._rescaling import by_gradient_type

_LARGEST_STATISTIC = 2**16  # Values in a tensor. A larger one is taken for data, which is not worth a copy.


class Gradient:
    """Computes an update's gradient, by running its micro-batches through the trainer's `training_step`.

    Attributes:
        steps: The number of the baseline's steps that this update covers.
        losses: Those of its slots so far, whose sum is its loss.
        reserves_memory: Whether to hold as much memory as a later update will, which accumulates.
    """

    def __init__(self, trainer: Any, weights: Weights, slots: int, weighs_losses: bool) -> None:
        """Prepare for a trainer that calls `training_step` `slots` times for each step.

        Unless this `weighs_losses`, it scales the summed gradients, and leaves the backward passes alone.
        """
        self._trainer, self._weights = trainer, weights
        self._slots, self._weighs_losses = slots, weighs_losses
        self._training_step = trainer.training_step
        self._on_substep_end = trainer.callback_handler.on_substep_end
        self._input_name = getattr(trainer.model, "main_input_name", "input_ids")
        # An empty slot shows these, since Trainer counts the tokens and the operations of what it sees.
        self._no_inputs = {self._input_name: torch.empty(0, dtype=torch.int64)}
        self._filled: deque[tuple[Weighted, bool] | None] = deque()
        self._rest: Iterator[tuple[Weighted, bool]] = iter(())
        self.steps = 1.0
        self._in_slot = self._slot_was_empty = self._in_backward = False
        self.losses: list[Tensor] = []
        self.reserves_memory = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Take over the trainer's calls of `training_step` for a while."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(self._trainer, training_step=self._run_slot))
            stack.enter_context(replaced(self._trainer.callback_handler, on_substep_end=self._end_slot))
            if not overrides(self._trainer, "floating_point_ops"):
                count = functools.partial(self._operations, self._trainer.floating_point_ops, {})
                stack.enter_context(replaced(self._trainer, floating_point_ops=count))
            if self._weighs_losses and overrides(self._trainer, "training_step"):
                trained = self._trained_parameters()
                for parameter in trained[:1] + trained[-1:]:
                    stack.enter_context(parameter.register_post_accumulate_grad_hook(self._check_backward))
            yield

    def fill_slots(self, micro_batches: Iterator[tuple[Weighted, bool]], steps: float) -> list[Any]:
        """Begin an update that covers `steps` of the baseline's, and return the inputs for Trainer to see."""
        first = list(itertools.islice(micro_batches, self._slots))
        self._filled = deque([*[None] * (self._slots - len(first)), *first])
        self._rest, self.steps, self.losses = micro_batches, steps, []
        return [slot[0].inputs if slot else self._no_inputs for slot in self._filled]

    def rehearse(self, weighted: Weighted, *, accumulates: bool) -> None:
        """Run a micro-batch without weight between updates, so that one that cannot fit fails now.

        The generators, the model's buffers, and the statistics on the trainer and the model stay as they
        were, and nothing is logged. If the run `accumulates`, the pass also holds the gradients' memory.
        """
        trainer = self._trainer
        trainer.accelerator.sync_gradients = False  # Otherwise DeepSpeed would step.
        with contextlib.ExitStack() as stack:
            stack.enter_context(generators_kept(trainer.args.device))
            stack.enter_context(training_mode(trainer.model, copies_on="cpu"))
            stack.enter_context(replaced(trainer, **_statistics_of(trainer), log=lambda *_, **__: None))
            for module in trainer.model.modules():
                stack.enter_context(replaced(module, **_counters_of(module)))
            if accumulates:
                stack.enter_context(self._memory_reserved())
            self._run(trainer.model_wrapped, weighted)
        trainer.model_wrapped.zero_grad()

    def _run_slot(self, model: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        """Answer one of Trainer's calls of `training_step`, which we call a slot, and return its loss.

        The call runs the micro-batch that `fill_slots` gave it, and the update's last call runs all the rest.
        """
        if self._in_slot or not self._filled:  # The call is not from Trainer's loop.
            return self._training_step(model, *args, **kwargs)
        slot = self._filled.popleft()
        self._slot_was_empty = slot is None
        if slot is None:
            return torch.zeros((), device=self._trainer.args.device)
        self._in_slot = True
        try:
            loss = self._run(model, slot[0]) if self._filled else self._run_last_slot(model, *slot)
        finally:
            self._in_slot = False
        self.losses.append(loss)
        return loss

    def _end_slot(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        return control if self._slot_was_empty else self._on_substep_end(args, state, control, **kwargs)

    def _run_last_slot(self, model: nn.Module, weighted: Weighted, last: bool) -> Tensor:
        """Run all the micro-batches that are left of the update, and return the sum of their losses."""
        trainer, losses = self._trainer, []
        while not last:
            trainer.accelerator.sync_gradients = False
            with without_exchange(trainer, model, baseline_accumulates=self._slots > 1):
                losses.append(self._run(model, weighted))
            trainer.control = self._on_substep_end(trainer.args, trainer.state, trainer.control)
            weighted, last = next(self._rest)
            self._count(weighted.inputs)
        trainer.accelerator.sync_gradients = True
        with self._memory_reserved() if self.reserves_memory else contextlib.nullcontext():
            loss = self._run(model, weighted)
        if not self._weighs_losses:
            self._divide_gradients(self.steps)
        if not losses:
            return loss
        stacked = torch.stack([*losses, loss])
        if not trainer.args.logging_nan_inf_filter:
            return stacked.sum()
        # As in Trainer, a loss that is not finite is logged as the mean of the others.
        return stacked.where(stacked.isfinite(), torch.nan).nanmean() * len(stacked)

    def _run(self, model: nn.Module, weighted: Weighted) -> Tensor:
        """Run one micro-batch, and return its share of the update's loss."""
        trainer, factor = self._trainer, weighted.weight / self.steps
        trainer.current_gradient_accumulation_steps = weighted.accumulation
        if self._weighs_losses:
            backward = functools.partial(self._weighted_backward, trainer.accelerator.backward, factor)
            with replaced(trainer.accelerator, backward=backward), self._weights.around_step(weighted):
                loss = self._training_step(model, weighted.inputs, weighted.items)
        else:  # The weight is nearly always 1. If not, this leaves it on the new gradient alone.
            self._divide_gradients(weighted.weight)
            loss = self._training_step(model, weighted.inputs, weighted.items)
            self._divide_gradients(1 / weighted.weight)
        if factor == 1:
            return loss
        return loss.detach() * factor if factor else torch.zeros_like(loss)  # A mean over no tokens is NaN.

    def _weighted_backward(
        self, backward: Callable[..., None], factor: float, loss: Tensor, **kwargs: Any
    ) -> None:
        """Run Accelerate's backward pass on the loss times `factor`."""
        self._in_backward = True
        try:
            backward(loss if factor == 1 else loss * factor, **kwargs)
        finally:
            self._in_backward = False

    def _check_backward(self, _: Tensor) -> None:
        """Refuse a backward pass that bypasses Accelerate's, and so our weights."""
        if self._in_slot and not self._in_backward:
            raise IGOError(
                "training_step calls backward() itself, and this run weighs each loss on its way into "
                "self.accelerator.backward(loss); call that instead"
            )

    def _trained_parameters(self) -> list[Tensor]:
        return [parameter for parameter in self._trainer.model.parameters() if parameter.requires_grad]

    def _divide_gradients(self, divisor: float) -> None:
        """Divide the gradients that have been summed so far, in place."""
        if divisor == 1:
            return
        # An optimizer may hold parameters that the model does not, such as those of a loss.
        held = (each for group in self._trainer.optimizer.param_groups for each in group["params"])
        trained = [each for each in {*self._trainer.model.parameters(), *held} if each.grad is not None]
        for parameters in by_gradient_type(trained):
            gradients: list[Any] = [each.grad for each in parameters]
            with torch.no_grad():
                torch._foreach_div_(gradients, divisor)

    @contextlib.contextmanager
    def _memory_reserved(self) -> Iterator[None]:
        """Hold a buffer for each gradient until the backward pass makes it, as if it were already there."""
        buffers = {each: torch.empty_like(each) for each in self._trained_parameters() if each.grad is None}

        def release(parameter: Tensor) -> None:
            buffers.pop(parameter, None)

        with contextlib.ExitStack() as stack:
            stack.callback(buffers.clear)
            for parameter in buffers:
                stack.enter_context(parameter.register_post_accumulate_grad_hook(release))
            yield

    def _operations(self, count: Callable[[Any], int], known: dict[int, int], inputs: Any) -> int:
        """Return Trainer's count of a batch's operations. That is slow, so it is cached by the size."""
        main_input = inputs.get(self._input_name) if isinstance(inputs, Mapping) else None
        if not isinstance(main_input, Tensor):
            return count(inputs)
        if main_input.numel() not in known:
            known[main_input.numel()] = count(inputs)
        return known[main_input.numel()]

    def _count(self, inputs: Any) -> None:
        """Add the operations and the tokens of a micro-batch that Trainer does not see to its totals."""
        trainer, mode = self._trainer, self._trainer.args.include_num_input_tokens_seen
        trainer.current_flos += float(trainer.floating_point_ops(inputs))
        if mode in ("no", False) or not isinstance(inputs, Mapping) or self._input_name not in inputs:
            return
        ids, padding = inputs[self._input_name], getattr(trainer.processing_class, "pad_token_id", None)
        tokens = ids.numel()
        if mode == "non_padding" and "attention_mask" in inputs:
            tokens = inputs["attention_mask"].sum()
        elif mode == "non_padding" and padding is not None:
            tokens = ids.ne(padding).sum()
        gathered = trainer.accelerator.gather(torch.as_tensor(tokens, device=trainer.args.device))
        trainer.state.num_input_tokens_seen += int(gathered.sum())


def _statistics_of(trainer: Any) -> dict[str, Any]:
    """Copy the numbers and containers on a trainer, in which TRL and its like keep what they will log."""

    def copied(value: Any) -> Any:
        if isinstance(value, Tensor) and not value.requires_grad and value.numel() <= _LARGEST_STATISTIC:
            return value.clone()
        if not isinstance(value, dict):
            return copy.copy(value) if isinstance(value, list | deque) else value
        own = copy.copy(value)  # This keeps a defaultdict's default.
        own.update({key: copied(each) for key, each in value.items()})
        return own

    kinds = int | float | dict | list | deque | Tensor
    return copied({name: value for name, value in vars(trainer).items() if isinstance(value, kinds)})


def _counters_of(module: nn.Module) -> dict[str, Any]:
    """Return a module's public plain numbers, such as a count of its passes."""
    public = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    return {name: value for name, value in public.items() if type(value) in (int, float)}
