"""The callbacks of Transformers and TRL that count steps, which must keep their span in samples."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from transformers import TrainerControl, TrainerState, TrainingArguments

from igo_timm.integrations.transformers._gradient import replaced
from igo_timm.plan._timeline import Timeline, Update

# By the name of a class or of one of its bases, so that TRL need not be imported.
AVERAGES = frozenset({"BEMACallback", "PEFTAdapterEMACallback", "SyncRefModelCallback"})
INTERVALS = frozenset({"DefaultFlowCallback", "LogCompletionsCallback", "StepIntervalCallback"})


@contextlib.contextmanager
def counting_baseline_steps(
    callbacks: Sequence[Any], names: frozenset[str], steps: Timeline, update: Update
) -> Iterator[None]:
    """The named callbacks hear of each baseline step that ends within `update`, and of no other."""
    with contextlib.ExitStack() as stack:
        for callback in callbacks:
            if any(kind.__name__ in names for kind in type(callback).__mro__):
                asked = functools.partial(_ask, callback.on_step_end, steps, update)
                stack.enter_context(replaced(callback, on_step_end=asked))
        yield


def _ask(
    on_step_end: Callable[..., Any],
    steps: Timeline,
    update: Update,
    args: TrainingArguments,
    state: TrainerState,
    control: TrainerControl,
    **kwargs: Any,
) -> TrainerControl:
    for step in range(steps.number_at(update.start) + 1, steps.number_at(update.end) + 1):
        with replaced(state, global_step=step, max_steps=steps.total_updates):
            control = on_step_end(args, state, control, **kwargs) or control
    return control
