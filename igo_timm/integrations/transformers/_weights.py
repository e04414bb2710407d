"""How much each micro-batch's loss counts, in units of one of the baseline's steps.

A mean over all the tokens of a grown update would weigh long samples more than the baseline does. So a sample
keeps the weight that its baseline step gives it, wherever the updates are cut. An update's gradient is the
sum of its weighted losses' gradients, divided by the number of baseline steps that it covers.

There is one exception. Trainer may weigh an epoch's short last micro-batch like a full one. Where two updates
share that step, the second would get far more than a mean, so the step's samples then weigh the same.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from igo_timm.integrations.transformers._data import TrainingData
from igo_timm.integrations.transformers._loss_unit import IGNORED_LABEL, LABEL_KEYS, LossCounter
from igo_timm.integrations.transformers._patching import replaced
from igo_timm.plan._timeline import Timeline, Update

Part = tuple[Any, int]  # Inputs, and how many of their samples count: none, on a process that has no work.


class Weighted(NamedTuple):
    """Holds a micro-batch with the values that `training_step` needs to give its loss the right weight.

    Attributes:
        inputs: What the collator made.
        items: Its `num_items_in_batch`.
        accumulation: The trainer's `current_gradient_accumulation_steps`.
        weight: A factor on the loss that `training_step` makes of these.
    """

    inputs: Any
    items: Any
    accumulation: int
    weight: float = 1.0


class Weights:
    """Gives each micro-batch the weight that its samples would have in plain Trainer's steps.

    Attributes:
        are_trainers: Whether the loader's own micro-batches need no weight beyond what Trainer gives them.
        needs_full_batches: Whether a micro-batch must hold as many samples as it is counted for.
    """

    are_trainers, needs_full_batches = True, False

    def __init__(self, trainer: Any, data: TrainingData, baseline: Timeline, timeline: Timeline) -> None:
        """Prepare for the updates of `timeline`, which take the place of the steps of `baseline`."""
        self._trainer, self._data, self._baseline, self._timeline = trainer, data, baseline, timeline

    def steps_in(self, update: Update) -> float:
        """Return the number of baseline steps that an update covers."""
        return self._steps_in(range(update.start, update.end))

    def of_step(self, batches: list[Any], sizes: list[int], items: Any, places: range) -> list[Weighted]:
        """Weigh micro-batches of these sizes, as one call of the trainer's `get_batch_samples` gave them.

        They take `places` in the run: a baseline step, or a part of one that several updates share.
        """
        if not self.is_shared(places.start):
            return [Weighted(inputs, items, len(batches)) for inputs in batches]
        # Each micro-batch must weigh what its places do, since the updates are divided by those.
        step, round_size = self._step_at(places.start), self._data.round_size
        accumulation, weighted = -(-len(step) // round_size), []
        for inputs, size, first in zip(batches, sizes, places[::round_size], strict=True):
            weight = min(round_size, places.stop - first) * accumulation / len(step)
            # A loss that divides by a count is not divided by `accumulation`, so its count does that too.
            share = size * accumulation / sum(sizes)
            own_items = items if items is None or share == 1 else items * share
            weighted.append(Weighted(inputs, own_items, accumulation, weight))
        return weighted

    def is_shared(self, position: int) -> bool:
        """Return whether this sample's baseline step has several rounds, and goes into several updates."""
        if self._data.accumulation == 1:
            return False
        step = self._step_at(position)
        return self._timeline.start_of(self._timeline.number_at(step.stop - 1)) > step.start

    def counts_tokens(self, part: Part) -> bool:
        """Return whether the loss is divided by a count that can differ from sample to sample."""
        trainer, (inputs, samples) = self._trainer, part
        labels = inputs.get("labels")
        is_counted = trainer.model_accepts_loss_kwargs or trainer.compute_loss_func is not None
        return is_counted and isinstance(labels, Tensor) and labels.numel() > samples

    def density(self, parts: Sequence[Part], all_samples: int) -> float | None:
        """Return the items per sample that Trainer counts in these parts, or None if it counts none.

        Every process must make this call, with its own parts of `all_samples` samples.
        """
        counted = (inputs if samples else _unlabelled(inputs) for inputs, samples in parts)
        _, total = self._trainer.get_batch_samples(counted, len(parts), self._trainer.args.device)
        if total is None:
            return None
        if not self._trainer.args.average_tokens_across_devices:
            # The count is this process's alone, and it may hold more or less than its share.
            all_samples = self._data.processes * sum(samples for _, samples in parts)
        return float(total) / max(1, all_samples)

    def even_stretches(self, places: range) -> list[range]:
        """Cut an update's places wherever the weight that the baseline gives a sample changes.

        It is higher in an epoch's short last step, and higher again in that step's short last round.
        """
        step = self._step_at(places.stop - 1)
        if len(step) == self._baseline.first_batch:
            return [places]
        last_round = step.stop - len(step) % self._data.round_size
        changes = sorted({at for at in (step.start, last_round) if places.start < at < places.stop})
        return [range(*pair) for pair in itertools.pairwise([places.start, *changes, places.stop])]

    def of_part(self, part: Part, places: range, density: float | None) -> Weighted:
        """Weigh this process's part of a round that holds the run's samples at `places`.

        Those must lie within one of `even_stretches`. `density` is that of their baseline steps.
        """
        inputs, samples = part
        step, round_size = self._step_at(places.start), self._data.round_size
        accumulation = -(-len(step) // round_size)
        round_start = places.start - (places.start - step.start) % round_size
        baselines_round: float = min(round_size, step.stop - round_start)
        if self.is_shared(step.start):
            baselines_round = len(step) / accumulation
        weight = samples * self._data.processes / baselines_round
        if density is None:
            return Weighted(inputs, None, accumulation, weight)
        # A loss that divides by this count needs no weight, so the count cancels it.
        items = weight * density * len(step) or 1.0
        return Weighted(inputs, torch.tensor(items, device=self._trainer.args.device), accumulation, weight)

    def around_step(self, weighted: Weighted) -> contextlib.AbstractContextManager[None]:
        """Return the context in which `training_step` runs a micro-batch."""
        return contextlib.nullcontext()

    def _step_at(self, position: int) -> range:
        """Return the places of the baseline's step that holds this sample."""
        number = self._baseline.number_at(position)
        return range(self._baseline.start_of(number), self._baseline.start_of(number + 1))

    def _steps_in(self, places: range) -> float:
        return self._baseline.updates_by(places.stop) - self._baseline.updates_by(places.start)


class MeanWeights(Weights):
    """Weighs micro-batches into the mean over samples or tokens, which the paper's methods assume.

    Each micro-batch is shown to Trainer as a whole update of a lone process, so its loss is its own mean.
    """

    are_trainers, needs_full_batches = False, True

    def __init__(
        self, trainer: Any, data: TrainingData, baseline: Timeline, timeline: Timeline, counter: LossCounter
    ) -> None:
        super().__init__(trainer, data, baseline, timeline)
        self._counter = counter

    def of_step(self, batches: list[Any], sizes: list[int], items: Any, places: range) -> list[Weighted]:
        parts = list(zip(batches, sizes, strict=True))
        density = self.density(parts, len(places))
        return [self.of_part(part, places, density) for part in parts]

    def counts_tokens(self, part: Part) -> bool:
        return self._counter.varies(*part)

    def density(self, parts: Sequence[Part], all_samples: int) -> float:
        total = float(sum(self._counter.count(*part)[0] for part in parts))
        if self._data.processes > 1:
            own = torch.tensor([total], device=self._trainer.args.device)
            total = self._trainer.accelerator.gather(own).sum().item()
        return total / max(1, all_samples)

    def even_stretches(self, places: range) -> list[range]:
        return [places]

    def of_part(self, part: Part, places: range, density: float | None) -> Weighted:
        count, items = self._counter.count(*part)
        weight = self._data.processes * count / ((density or 1) * self._baseline.first_batch)
        return Weighted(part[0], items, 1, weight)

    @contextlib.contextmanager
    def around_step(self, weighted: Weighted) -> Iterator[None]:
        trainer = self._trainer
        with contextlib.ExitStack() as stack:
            stack.enter_context(
                replaced(trainer.args, gradient_accumulation_steps=1, average_tokens_across_devices=False)
            )
            if trainer.is_deepspeed_enabled:  # It would divide by its own count of micro-batches.
                backward = functools.partial(trainer.accelerator.backward, scale_wrt_gas=False)
                stack.enter_context(replaced(trainer.accelerator, backward=backward))
            yield
        self._counter.review(weighted.items)

    def _steps_in(self, places: range) -> float:
        return len(places) / self._baseline.first_batch


def _unlabelled(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the inputs with labels of which none is counted."""
    labels = {key: inputs[key] for key in LABEL_KEYS if isinstance(inputs.get(key), Tensor)}
    return {**inputs, **{key: torch.full(value.shape, IGNORED_LABEL) for key, value in labels.items()}}
