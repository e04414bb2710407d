"""Steps the user's own scheduler as often as the baseline run would have by each sample."""

import copy
import inspect
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from igo_timm._errors import IGOError
from igo_timm._seeding import generators_kept
from igo_timm.optim._link import innermost
from igo_timm.optim._rates import Rates, current_rates, write_rates
from igo_timm.plan._plan import primitives
from igo_timm.plan._timeline import Timeline
from igo_timm.plan._trade import Forecast

MAX_SCHEDULE_STEPS = 20_000_000
_PROBES = 100_000  # The most steps at which a forecast reads the rates.
_STEPS_IN_A_ROW = 8  # Past this, a scheduler without memory is sent straight to its step.
_INSTEAD = "To change the batch under it, write a batch_schedule, with rescale=True for the trade's rule"


class BaselineRates:
    """Drives the user's learning-rate scheduler by samples seen, whatever the batch size is.

    Args:
        optimizer: The optimizer whose rates the scheduler sets.
        scheduler: A torch or timm scheduler, a function from the run's fraction to a factor on each rate, or
            None. One that watches a metric is left for the loop to step.
        clock: The run cut into the scheduler's steps: the baseline's updates, or its epochs.
    """

    def __init__(self, optimizer: Optimizer, scheduler: Any, clock: Timeline) -> None:
        if scheduler is not None and not hasattr(scheduler, "step"):
            if not callable(scheduler):
                raise IGOError(
                    f"a schedule is a torch or timm scheduler, or a function of the run's fraction, not "
                    f"{type(scheduler).__name__}"
                )
            factor = scheduler
            scheduler = Rates(
                optimizer, lambda step, lr: lr * factor(clock.start_of(step) / clock.total_samples)
            )
            scheduler.move_to(0)
        if innermost(getattr(scheduler, "optimizer", optimizer)) is not innermost(optimizer):
            raise IGOError("the scheduler belongs to another optimizer")
        self.optimizer, self.scheduler, self._clock = optimizer, scheduler, clock
        self.watches_metric = watches_metric(scheduler)
        self._counts_steps = not (self.watches_metric or scheduler is None or _is_told(scheduler))
        if self._counts_steps and (taken := getattr(scheduler, "last_epoch", 0)) > 0:
            raise IGOError(
                f"the scheduler has already taken {taken} steps; give a new one, which a resumed run moves "
                f"to its place"
            )
        self._step, self._count = 0, self._own_count()
        self.description = scheduler and ", ".join(map(_described, _parts(scheduler)))
        self._first_groups = _settings(optimizer)
        self._first_rates = current_rates(optimizer)
        self._first_state = _attributes(scheduler) if self._counts_steps else []
        self._initial_lr = float(self._first_groups[0].get("initial_lr", 0))
        # A checkpoint with the same three values has a scheduler of the same length and starting rate.
        self._identity = [clock.first_batch, clock.total_samples, self._initial_lr]

    def move_to(self, position: int) -> None:
        """Step the scheduler to where the baseline's would be after `position` samples."""
        if self._count != self._own_count():
            raise IGOError(
                "the scheduler is stepped for you, as the batch requires; take your own step() out"
            )
        step = self._clock.number_at(position)
        # Our own scheduler is moved even if the step is the same, since a group may have been added.
        if isinstance(self.scheduler, Rates):
            self.scheduler.move_to(min(step, self._clock.total_updates - 1))
        elif not self.watches_metric:
            _advance(self.scheduler, self._step, step)
        self._step, self._count = step, self._own_count()

    def forecast(self) -> Forecast:
        """Predict the run's rates by playing a copy of the scheduler. The optimizer is left as it was."""
        name, total = type(self.scheduler).__name__, self._clock.total_updates
        if self.watches_metric:
            raise IGOError(
                f"the trade cannot follow {name}: its rates depend on how the run goes, and the batch may "
                f"grow only where they will not rise again. {_INSTEAD}"
            )
        if total > MAX_SCHEDULE_STEPS and not _jumps(self.scheduler):
            raise IGOError(f"the trade takes a {name} of up to {MAX_SCHEDULE_STEPS:,} steps, not {total:,}")
        steps = np.unique(np.linspace(0, total - 1, min(total, _PROBES)).round().astype(np.int64))
        rates = self._play(steps)
        if not np.array_equal(self._play(steps[:3]), rates[:3], equal_nan=True):
            raise IGOError(f"the trade cannot foresee {name}: asked twice, it gives other rates. {_INSTEAD}")
        return Forecast(self._clock, steps, rates)

    def state_dict(self) -> dict[str, Any]:
        """Return the scheduler's step and rates, and what identifies the run that it belongs to."""
        return {
            "step": self._step,
            "lr": current_rates(self.optimizer),
            "first_lr": self._first_rates,
            "identity": self._identity,
            "watched": primitives(self.scheduler.state_dict()) if self.watches_metric else None,
        }

    def recall_start(self, saved: Mapping[str, Any] | None) -> None:
        """Take the starting learning rates from a checkpoint, since a loaded optimizer holds decayed ones.

        A checkpoint that began at another `initial_lr` is ignored.
        """
        if saved and saved["first_lr"]:
            *_, initial_lr = saved["identity"]
            if initial_lr == self._initial_lr:
                self._first_rates = saved["first_lr"]

    def began_at(self, rates: list[float]) -> bool:
        """Return whether the optimizer had these learning rates, and no `initial_lr`, when we got it."""
        return [float(group["lr"]) for group in self._first_groups] == rates and not self._initial_lr

    def resume(
        self, saved: Mapping[str, Any] | None, position: int, lr_factor: float, *, same_kind: bool
    ) -> None:
        """Bring the scheduler to `position`, once the optimizer's state is loaded.

        A scheduler is replayed from its start under today's settings. If those are the checkpoint's, the
        stored rates are then written back, which keeps any change that other code made to them.

        Args:
            saved: What `state_dict` returned, if the checkpoint has it.
            position: The samples that the run has seen.
            lr_factor: Today's starting rate over the first run's. It multiplies stored rates that cannot be
                replayed, as those of a scheduler that watches a metric.
            same_kind: Whether the scheduler has the checkpoint's class and arguments.
        """
        groups, loaded = self.optimizer.param_groups, _settings(self.optimizer)
        replays = self.scheduler is not None and not self.watches_metric
        same_settings = saved is not None and same_kind and saved["identity"] == self._identity
        unchanged = same_settings if replays else same_kind or self.watches_metric
        if self.watches_metric and same_kind and saved and saved["watched"]:
            self.scheduler.load_state_dict(copy.deepcopy(saved["watched"]))
        if replays:
            self._rewind()
            self._step = saved["step"] if saved and unchanged else self._clock.number_at(position)
            with warnings.catch_warnings(action="ignore"):  # torch expects the optimizer to step in between.
                _advance(self.scheduler, 0, self._step)
            for group, own in zip(groups, loaded, strict=True):
                for key, value in own.items():
                    if unchanged or not key.endswith("lr"):  # Under other settings, the replayed rates hold.
                        group[key] = value
        if saved and unchanged:
            write_rates(self.optimizer, [lr * (1 if replays else lr_factor) for lr in saved["lr"]])
        elif self.scheduler is None:
            write_rates(self.optimizer, self._first_rates)
        self._count = self._own_count()

    def _own_count(self) -> Any:
        """Return a torch scheduler's own count of steps, which shows if someone else has stepped it."""
        return getattr(self.scheduler, "last_epoch", None) if self._counts_steps else None

    def _rewind(self) -> None:
        """Put the scheduler and the parameter groups back to the run's start."""
        _restore(self._first_state)
        for group, first in zip(self.optimizer.param_groups, self._first_groups, strict=False):
            group.update({key: value for key, value in first.items() if key != "lr"})
        write_rates(self.optimizer, self._first_rates)

    def _play(self, steps: np.ndarray) -> np.ndarray:
        """Return each group's learning rate at each of `steps`, by running a copy of the scheduler."""
        rates, done = np.empty((len(steps), len(self.optimizer.param_groups))), 0
        with (
            groups_kept(self.optimizer),
            generators_kept(torch.device("cpu")),
            warnings.catch_warnings(action="ignore"),
        ):
            now = _attributes(self.scheduler) if self._counts_steps else []
            try:
                self._rewind()
                scheduler = _copied(self.scheduler, self.optimizer)
            finally:
                _restore(now)
            for row, step in enumerate(steps.tolist()):
                try:
                    _advance(scheduler, done, step)
                except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
                    raise IGOError(
                        f"the schedule fails by step {step} of {steps[-1] + 1}: {error}"
                    ) from error
                rates[row], done = current_rates(self.optimizer), step
        return rates


def _is_told(scheduler: Any) -> bool:
    """Return whether the scheduler is told its step, as timm's are, and counts none itself."""
    return isinstance(scheduler, Rates) or hasattr(scheduler, "step_update")


def _jumps(scheduler: Any) -> bool:
    """Return whether the scheduler can go to any step at once, without taking those before it."""
    return scheduler is None or _is_told(scheduler) or type(scheduler) is LambdaLR


def _advance(scheduler: Any, done: int, step: int) -> None:
    """Move a scheduler that has taken `done` steps on to `step`."""
    if scheduler is None or step == done:
        return
    if isinstance(scheduler, Rates):
        scheduler.move_to(step)
    elif _is_told(scheduler):
        tell = scheduler.step if scheduler.t_in_epochs else scheduler.step_update
        tell(step)
    else:
        if step - done > _STEPS_IN_A_ROW and _jumps(scheduler):
            scheduler.last_epoch, done = step - 1, step - 1
        for _ in range(step - done):
            scheduler.step()


def watches_metric(scheduler: Any) -> bool:
    """Return whether the scheduler's rates depend on a metric, as those of a plateau scheduler do."""
    step: Callable[..., Any] | None = getattr(scheduler, "step", None)
    if step is None:
        return False
    needs = [each.name for each in inspect.signature(step).parameters.values() if each.default is each.empty]
    if any("metric" in name or "loss" in name for name in needs):
        return True
    return any("Plateau" in base.__name__ for part in _parts(scheduler) for base in type(part).__mro__)


def _described(scheduler: Any) -> str:
    """Describe a scheduler by its class and the numbers that it was built with."""
    names = () if watches_metric(scheduler) else inspect.signature(type(scheduler).__init__).parameters
    built = {name: getattr(scheduler, name, None) for name in names if name != "last_epoch"}
    numbers = (f"{name}={value}" for name, value in built.items() if isinstance(value, int | float | Counter))
    return f"{type(scheduler).__name__}({', '.join(numbers)})"


def _parts(scheduler: Any) -> list[Any]:
    """List the scheduler and all those that it wraps."""
    parts = [scheduler]
    for part in parts:
        for value in getattr(part, "__dict__", {}).values():
            for item in value if isinstance(value, list | tuple) else [value]:
                if _is_scheduler(item) and all(item is not known for known in parts):
                    parts.append(item)
    return parts


def _is_scheduler(item: Any) -> bool:
    """Return whether an object is a scheduler, or a wrapper that forwards its attributes to one."""
    if isinstance(item, Optimizer):
        return False
    return hasattr(type(item), "step") or (hasattr(type(item), "__getattr__") and hasattr(item, "optimizer"))


def _attributes(scheduler: Any) -> list[tuple[Any, dict[str, Any]]]:
    """Take a snapshot of the attributes of a scheduler, and of each one that it wraps.

    Its `state_dict` is not used, since that of a user's own class may never have been tried.
    """
    return [(part, dict(vars(part))) for part in _parts(scheduler)]


def _restore(attributes: list[tuple[Any, dict[str, Any]]]) -> None:
    """Set the schedulers' attributes back to a snapshot that `_attributes` took."""
    for part, own in attributes:
        vars(part).clear()
        vars(part).update(own)


def _copied(scheduler: Any, optimizer: Optimizer) -> Any:
    """Deep-copy a scheduler, so that the copy drives the same optimizer.

    The parts are made by hand, since `deepcopy` recurses for ever on a wrapper with a `__getattr__`.
    """
    if scheduler is None or isinstance(scheduler, Rates):
        return copy.copy(scheduler)
    parts, groups = _parts(scheduler), optimizer.param_groups
    shared = [
        optimizer,
        innermost(optimizer),
        groups,
        *groups,
        *(each for group in groups for each in group["params"]),
    ]
    shared += [value for part in parts for value in vars(part).values() if isinstance(value, Optimizer)]
    memo = {id(each): each for each in shared} | {id(part): object.__new__(type(part)) for part in parts}
    for function in _functions_of(parts):
        if not _can_copy(function, memo):  # Such as a method of an object that holds a lock or a file.
            memo[id(function)] = function
    try:
        for part in parts:
            vars(memo[id(part)]).update(copy.deepcopy(vars(part), memo))
    except (TypeError, RuntimeError, copy.Error) as error:
        raise IGOError(
            f"the trade foresees the rates on a copy of {type(scheduler).__name__}, which cannot be copied "
            f"({error}). {_INSTEAD}"
        ) from error
    return memo[id(scheduler)]


def _functions_of(schedulers: list[Any]) -> list[Any]:
    """List the callables that the schedulers hold, such as a `LambdaLR`'s."""
    values = [value for scheduler in schedulers for value in vars(scheduler).values()]
    items = [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]
    return list(filter(callable, items))


def _can_copy(value: Any, memo: dict[int, Any]) -> bool:
    """Return whether `deepcopy` succeeds on a value, leaving `memo` as it is."""
    try:
        copy.deepcopy(value, dict(memo))
    except Exception:  # An object may refuse with an error of any kind.
        return False
    return True


def _settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Copy each parameter group's settings, without its parameters."""
    return [
        {key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups
    ]


@contextmanager
def groups_kept(optimizer: Optimizer) -> Iterator[None]:
    """Restore the optimizer's parameter groups when the block ends."""
    before = _settings(optimizer)
    try:
        for group in optimizer.param_groups:
            if isinstance(group["lr"], torch.Tensor):  # It would be filled in place.
                group["lr"] = group["lr"].item()
        yield
    finally:
        for group, own in zip(optimizer.param_groups, before, strict=True):
            for key in group.keys() - own.keys() - {"params"}:
                del group[key]
            group.update(own)
