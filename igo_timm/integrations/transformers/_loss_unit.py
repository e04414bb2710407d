"""What a micro-batch's loss is the mean over, which is its weight in an update under the paper's methods."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from igo_timm._checks import check_choice, check_number
from igo_timm._errors import IGOError

LossUnit = str | Callable[[Any], float | Tensor] | None

IGNORED_LABEL = -100
LABEL_KEYS = ("labels", "shift_labels")
_CAUSAL_MODELS = frozenset(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())


def check_loss_unit(unit: LossUnit) -> LossUnit:
    """Return `unit` if it is a valid `loss_unit`, and otherwise raise."""
    if unit is not None and not callable(unit):
        check_choice("loss_unit, unless it is a function of the inputs,", unit, ("sample", "token"))
    return unit


class LossCounter:
    """Counts the tokens or samples that a micro-batch's loss is the mean over, and warns if it must guess."""

    def __init__(self, trainer: Trainer, model: nn.Module, unit: LossUnit) -> None:
        self._trainer: Any = trainer
        inner = trainer.accelerator.unwrap_model(model, keep_torch_compile=False)
        inner = inner.get_base_model() if hasattr(inner, "get_base_model") else inner
        config = getattr(inner, "config", None)
        self._name = type(inner).__name__
        # Trainer goes by the end of the class's name, and so misses GPT2LMHeadModel.
        self._shifts_labels = getattr(trainer, "_loss_shifts_labels", False) or (
            any(cls.__name__ in _CAUSAL_MODELS for cls in type(inner).__mro__)
            and not getattr(config, "is_encoder_decoder", False)
        )
        self._ignored = getattr(config, "semantic_loss_ignore_index", IGNORED_LABEL)
        # CTC's labels are sequences, but its loss is one number for each sample.
        self._unit = unit or ("sample" if hasattr(config, "ctc_loss_reduction") else None)
        steps = (type(trainer).compute_loss, type(trainer).training_step, type(inner).forward)
        self._users_own = trainer.compute_loss_func is not None or not all(
            getattr(step, "__module__", "").startswith("transformers.") for step in steps
        )
        self._guessing = self._unit is None and self._users_own
        self._labels_per_sample: set[float] = set()
        self._watching = True
        self._divides_by_count = False

    def count(self, inputs: Any, samples: int) -> tuple[float, Tensor | None]:
        """Return the micro-batch's count, and its `num_items_in_batch`, which `review` takes afterwards."""
        labels, items = self._count_labels(inputs), None
        if labels is not None:
            items = torch.tensor(max(labels, 1), device=self._trainer.args.device)
            if self._watching and (self._guessing or self._trainers_factor() > 1):
                items = items.float().requires_grad_()  # It gets a gradient only if the loss uses it.
        if not samples:
            return 0, items
        if self._guessing:
            self._note(inputs, labels, samples)
        if callable(self._unit):
            count = float(self._unit(inputs))
            check_number("what loss_unit returns", count, at_least=0)
            return count, items
        if labels is None and self._unit == "token":
            raise IGOError(
                'loss_unit="token" counts the tensor `labels`, which a micro-batch lacks; give a function '
                "that counts your own"
            )
        return samples if labels is None or self._unit == "sample" else labels, items

    def varies(self, inputs: Any, samples: int) -> bool:
        """Return whether inputs like these can count for more or less than their samples."""
        labels = inputs.get("shift_labels", inputs.get("labels"))
        has_tokens = isinstance(labels, Tensor) and labels.numel() > samples
        return callable(self._unit) or (has_tokens and self._unit != "sample")

    def review(self, items: Tensor | None) -> None:
        """Look at whether the loss used `items`, and warn if its unit or its scale may surprise the user."""
        if self._watching and items is not None and items.requires_grad:
            self._divides_by_count = items.grad is not None
            if not self._divides_by_count and (factor := self._trainers_factor()) > 1:
                warnings.warn(
                    f"The loss of {self._name} ignores num_items_in_batch, so plain Trainer sums it over "
                    f"micro-batches and processes, and its gradient is {factor} times the mean that "
                    f"IGOTrainer takes. To match a run tuned there, divide max_grad_norm by {factor} and "
                    f'multiply an SGD rate by {factor}; or use method="trade", which keeps Trainer\'s scale.',
                    stacklevel=2,
                )
        self._watching = False
        if self._guessing and len(self._labels_per_sample) > 1 and not self._divides_by_count:
            self._guessing = False
            warnings.warn(
                "Samples differ in their number of labels, and IGOTrainer cannot see what your loss is the "
                "mean over. It weights micro-batches by their `labels` other than -100, or without those by "
                'their samples. Say which is right: IGOTrainer(loss_unit="token"), "sample", or a function '
                "that gives a micro-batch's count.",
                stacklevel=2,
            )

    def _note(self, inputs: Any, labels: int | None, samples: int) -> None:
        """Record this micro-batch's labels per sample. If those never differ, the unit does not matter."""
        if labels is None and isinstance(inputs, Mapping):  # Labels may go by another name.
            others = [value for value in inputs.values() if isinstance(value, Tensor)]
            labels = sum(int(value.eq(IGNORED_LABEL).sum()) for value in others if value.dtype == torch.int64)
        self._labels_per_sample.add((labels or 0) / samples)
        self._guessing = not self._divides_by_count

    def _trainers_factor(self) -> int:
        """Return how many means plain Trainer adds up, if the loss ignores the count that it is handed."""
        trainer, args = self._trainer, self._trainer.args
        if not trainer.model_accepts_loss_kwargs and trainer.compute_loss_func is None:
            return 1
        steps = (
            args.gradient_accumulation_steps if getattr(trainer, "loss_is_scaled_for_ga", None) is None else 1
        )
        multiplied = args.average_tokens_across_devices and type(trainer).compute_loss is Trainer.compute_loss
        return steps * (args.world_size if multiplied else 1)

    def _count_labels(self, inputs: Any) -> int | None:
        """Count the labels that the loss scores, or return None for inputs without labels."""
        labels = inputs.get("shift_labels", inputs.get("labels")) if isinstance(inputs, Mapping) else None
        if not isinstance(labels, Tensor):
            return None
        # A loss of the user's own may give a language model one label for each sample.
        tokens = inputs.get("input_ids")
        per_token = labels.ndim > 1 and (not isinstance(tokens, Tensor) or labels.shape[1] >= tokens.shape[1])
        if self._shifts_labels and per_token and "shift_labels" not in inputs:
            labels = labels[..., 1:]
        return int(labels.ne(self._ignored).sum())
