"""Reading the variables of timm's train.py while it runs, and the checkpoints that it saved."""

import argparse
import inspect
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any, Self

from igo_timm._errors import IGOError

SUPPORTED = "igo_timm supports timm's train.py of versions 1.0.29 to 1.0.32"
# Flags by which we recognise the script and its forks. They are not flags that we use, so a fork that has
# renamed one of those is still recognised, and gets an error.
_SIGNATURE_FLAGS = ("lr_base_size", "recovery_interval", "device_modules")


class ScheduleName(str):
    """A string that names a schedule, and also carries the script's `args` to timm's scheduler factory."""

    args: Any

    def __new__(cls, name: str, args: Any) -> Self:
        schedule = super().__new__(cls, name)
        schedule.args = args
        return schedule

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def has_live_batch(args: Any) -> bool:
    """Return whether `args` has train.py's `batch_size` and `grad_accum_steps`, which we change."""
    return all(isinstance(getattr(args, name, None), int) for name in ("batch_size", "grad_accum_steps"))


def callers() -> Iterator[FrameType]:
    """Yield the frames of the calling functions, innermost first."""
    frame = inspect.currentframe()
    frame = frame.f_back if frame else None
    while frame is not None:
        yield frame
        frame = frame.f_back


def script_variable(args: Any, name: str) -> Any:
    """Return the local variable `name` of a calling function that also holds `args`, or None."""
    scopes = (frame.f_locals for frame in callers())
    return next((scope[name] for scope in scopes if scope.get("args") is args and name in scope), None)


def splits_short_updates(args: Any) -> bool:
    """Return whether the calling script can make two updates of an epoch's short last one, as 1.0.29 does.

    Later scripts keep that update's length in a variable of its own. A script that we cannot look into is
    taken to split, unless `args` come from the preview of a later script's YAML.
    """
    for frame in callers():
        code = getattr(frame.f_globals.get("train_one_epoch"), "__code__", None)
        if code is not None and frame.f_locals.get("args") is args:
            return "batch_accum_steps" not in (*code.co_varnames, *code.co_cellvars)
    return not getattr(args, "previews_later_script", False)


def checkpoint_batch_size(path: str) -> int | None:
    """Read the batch size, over all processes, at which train.py saved a checkpoint. None if unknown."""
    import torch

    try:
        with torch.serialization.safe_globals([argparse.Namespace]):
            args = torch.load(path, map_location="cpu", weights_only=True, mmap=True)["args"]
        return int(args.batch_size * getattr(args, "grad_accum_steps", 1) * getattr(args, "world_size", 1))
    except Exception:  # The script also resumes from bare weights, and from files of other formats.
        return None


def find_ema(args: Any) -> Any:
    """Find the script's `ModelEmaV3`, which its task holds, or in older scripts `main` itself."""
    task = script_variable(args, "task")
    for ema in (getattr(task, "trainable_module_ema", None), script_variable(args, "model_ema")):
        if hasattr(ema, "get_decay"):
            return ema
    raise IGOError(
        f"--model-ema must follow the growing batch, but this script's ModelEmaV3 was not found; "
        f"{SUPPORTED}. Leave --model-ema out, or keep the batch fixed"
    )


def refusal_in_script(name: str) -> str | None:
    """Return the error's text for an optimizer that steps without its plan in train.py. Elsewhere, None.

    In the script's log a mere warning would scroll away.
    """
    candidates = (frame.f_locals.get("args") for frame in callers())
    if not any(all(hasattr(args, flag) for flag in _SIGNATURE_FLAGS) for args in candidates):
        return None
    return (
        f"the plan of {name} could not attach to this script, which must pass scheduler_kwargs(args) "
        f"and updates_per_epoch to create_scheduler_v2, and have args.grad_accum_steps; {SUPPORTED}"
    )


def leave_stored_plan(optimizer: Any) -> None:
    """Undo what igo_timm left in a restored optimizer, for a run that goes on without igo_timm."""
    from igo_timm.optim._migration import take_script_state, upgrade_optimizer  # It loads torch.

    if not getattr(optimizer, "param_groups", None):
        return
    resume_state, _ = take_script_state(optimizer)
    if resume_state is None:
        return
    upgrade_optimizer(optimizer, resume_state, optimizer.param_groups)
    momentum = " Momentum stays where the plan left it." if resume_state.followed_a_plan else ""
    warnings.warn(
        f"The checkpoint was made under igo_timm, and this run goes on without it, at a fixed "
        f"batch.{momentum}",
        stacklevel=3,
    )
