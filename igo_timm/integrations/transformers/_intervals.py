"""The callbacks of Transformers and TRL that count steps, which must keep their span in samples."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from transformers import TrainerControl, TrainerState, TrainingArguments

from igo_timm.integrations.transformers._patching import replaced
from igo_timm.plan._timeline import Timeline, Update

# By the name of a class or of one of its bases, so that TRL need not be imported.
AVERAGES = frozenset({"BEMACallback", "PEFTAdapterEMACallback", "SyncRefModelCallback"})
INTERVALS = frozenset({"DefaultFlowCallback", "LogCompletionsCallback", "StepIntervalCallback"})
PROGRESS_BARS = frozenset({"ProgressCallback", "NotebookProgressCallback", "RichProgressCallback"})


@contextlib.contextmanager
def counting_baseline_steps(
    callbacks: Sequence[Any], names: frozenset[str], steps: Timeline, current: Callable[[], Update]
) -> Iterator[None]:
    """Let the named callbacks hear of each of the baseline's `steps` that ends within the `current` update.

    They hear of no other step, and take the baseline's number of steps for the run's length.
    """

    def at_start(method: Callable[..., Any]) -> Callable[..., Any]:
        def on_train_begin(
            args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
        ) -> Any:
            with replaced(state, max_steps=steps.total_updates):
                return method(args, state, control, **kwargs)

        return on_train_begin

    def for_each_step(method: Callable[..., Any]) -> Callable[..., Any]:
        def on_step_end(
            args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
        ) -> Any:
            update = current()
            for step in range(steps.number_at(update.start) + 1, steps.number_at(update.end) + 1):
                with replaced(state, global_step=step, max_steps=steps.total_updates):
                    control = method(args, state, control, **kwargs) or control
            return control

        return on_step_end

    with contextlib.ExitStack() as stack:
        for callback in callbacks:
            if any(kind.__name__ in names for kind in type(callback).__mro__):
                begin, end = at_start(callback.on_train_begin), for_each_step(callback.on_step_end)
                stack.enter_context(replaced(callback, on_train_begin=begin, on_step_end=end))
        yield
