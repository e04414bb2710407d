"""IGO_TIMM_DRY_RUN: time a few updates, and predict how long the baseline and the planned run would take."""

import contextlib
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import psutil
import torch
from transformers import TrainerCallback

from igo_timm._errors import IGOError
from igo_timm.integrations.transformers._patching import replaced
from igo_timm.integrations.transformers._recut import has_rows
from igo_timm.optim._driver import Driver
from igo_timm.plan._config import IGOConfig
from igo_timm.plan._run_schedule import RunSchedule
from igo_timm.plan._timeline import Timeline

_UNTIMED, _TIMED = 3, 8  # Updates at each batch size. The first compile kernels and reserve memory.
_WORTH_GROWING = 0.9  # The most that a sample may cost in a larger micro-batch, as a part of its cost now.
_KEPT_SETTINGS = ("optimizer", "momentum", "nu", "variant", "noise_model", "max_per_device_train_batch_size")


class Cost(NamedTuple):
    """Holds the time and the peak memory that one update of `size` samples takes."""

    size: int
    seconds: float
    peak_bytes: int


class _Measured(Exception):
    """Is raised to leave Trainer's loop once enough is timed, before anything is saved."""


def dry_run(
    trainer: Any, config: IGOConfig, run_schedule: RunSchedule, train: Callable[[IGOConfig], Any]
) -> str:
    """Measure a trainer's updates, and return the report. Its weights are spoilt afterwards.

    Args:
        trainer: The trainer. None of its callbacks is called, so it logs, evaluates and saves nothing.
        config: The settings of the planned run.
        run_schedule: That run's schedule.
        train: A function that trains the trainer under other settings.
    """
    first, sizes = run_schedule.baseline.first_batch, run_schedule.timeline.batches.sizes
    other = max(sizes) if max(sizes) > first else min(sizes)
    kept = {name: getattr(config, name) for name in _KEPT_SETTINGS}
    switch = run_schedule.baseline.start_of(_UNTIMED + _TIMED)
    trial = IGOConfig(batch_schedule={0: first, switch: other}, rescale=config.rescales, **kept)
    timer = _Timer(trainer, {first, other})
    with (
        replaced(trainer.callback_handler, callbacks=[timer]),
        replaced(trainer.args, eval_on_start=False),
        contextlib.suppress(_Measured),
    ):
        train(trial)
    small, large = timer.cost(first), timer.cost(other)

    before = predicted_seconds(run_schedule.baseline, small, large) + timer.start_up_seconds(first)
    after = predicted_seconds(run_schedule.timeline, small, large)
    after += sum(map(timer.start_up_seconds, {first, other}))
    peak = max(small.peak_bytes, large.peak_bytes)
    lines = [
        f"igo_timm's dry run: {run_schedule.headline}.",
        f"  baseline: {_duration(before)}, and {small.peak_bytes / 2**30:.2f} GiB at the peak",
        f"  this run: {_duration(after)}, and {peak / 2**30:.2f} GiB at the peak",
        f"That is {before / after:.2f} times as fast, without evaluating and saving. An update took "
        f"{small.seconds:.3g} s at a batch of {first:,}, and {large.seconds:.3g} s at {other:,}.",
    ]
    growth = other // first
    if growth > 1 and config.max_per_device_train_batch_size is None and trainer.args.world_size == 1:
        share = _cost_in_a_larger_micro_batch(trainer, growth)
        if share < _WORTH_GROWING:
            lines.append(
                f"A larger micro-batch would save more: with max_per_device_train_batch_size="
                f"{growth * trainer.args.per_device_train_batch_size}, a sample's passes take {share:.0%} "
                f"of the time."
            )
    return "\n".join([*lines, "Nothing was saved."])


def predicted_seconds(timeline: Timeline, small: Cost, large: Cost) -> float:
    """Return a run's time, if an update's grows in a straight line with its size.

    >>> predicted_seconds(Timeline.fixed(16, 160, 160), Cost(8, 2.0, 0), Cost(32, 5.0, 0))
    30.0
    """
    per_sample = (large.seconds - small.seconds) / (large.size - small.size or 1)
    per_update = small.seconds - per_sample * small.size
    return per_update * timeline.total_updates + per_sample * timeline.total_samples


class _Timer(TrainerCallback):
    """Times each whole update from the end of the one before, and ends the run once it has enough.

    The first is timed from when this was built, so it includes Trainer's set-up.
    """

    def __init__(self, trainer: Any, sizes: set[int]) -> None:
        self._trainer, self._device = trainer, trainer.args.device
        self._costs: dict[int, list[Cost]] = {size: [] for size in sizes}
        self._last = _now(self._device)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        driver: Driver = self._trainer._igo_driver
        timeline, now = driver.run_schedule.timeline, _now(self._device)
        size = timeline.start_of(state.global_step) - timeline.start_of(state.global_step - 1)
        if size in self._costs:
            self._costs[size].append(Cost(size, now - self._last, self._peak_bytes()))
        if control.should_training_stop or all(
            len(each) >= _UNTIMED + _TIMED for each in self._costs.values()
        ):
            raise _Measured
        self._last = time.perf_counter()

    def cost(self, size: int) -> Cost:
        """Return the median time and the highest peak of the updates of this size."""
        timed = self._costs[size][_UNTIMED:]
        if not timed:
            raise IGOError(f"this run or its epochs are too short for a dry run at a batch of {size:,}")
        return Cost(
            size, statistics.median(each.seconds for each in timed), max(each.peak_bytes for each in timed)
        )

    def start_up_seconds(self, size: int) -> float:
        """Return the time that the first updates of this size took beyond the usual, as for compiling."""
        taken = sum(each.seconds for each in self._costs[size][:_UNTIMED])
        return max(taken - _UNTIMED * self.cost(size).seconds, 0.0)

    def _peak_bytes(self) -> int:
        """Return the device's peak since the last call. On a CPU, it is what the process holds now."""
        if self._device.type in ("cpu", "mps"):
            return psutil.Process().memory_info().rss
        module = torch.get_device_module(self._device)
        peak = module.max_memory_allocated(self._device)
        module.reset_peak_memory_stats(self._device)
        return peak


def _cost_in_a_larger_micro_batch(trainer: Any, growth: int) -> float:
    """Return a sample's time in `growth` times the micro-batch over its time now; 1 if that cannot run."""
    inputs = next(iter(trainer.get_train_dataloader()))
    only_tensors = isinstance(inputs, Mapping) and all(
        torch.is_tensor(each) and each.ndim for each in inputs.values()
    )
    if (
        trainer.is_deepspeed_enabled
        or not only_tensors
        or not has_rows(inputs, trainer.args.train_batch_size)
    ):
        return 1.0

    def seconds(copies: int) -> float:
        times = []
        for _ in range(_UNTIMED + _TIMED):
            start = _now(trainer.args.device)
            batch = {name: torch.cat([value] * copies) for name, value in inputs.items()}
            trainer.training_step(trainer.model_wrapped, batch, None)
            times.append(_now(trainer.args.device) - start)
        return statistics.median(times[_UNTIMED:])

    try:
        return seconds(growth) / (growth * seconds(1))
    except torch.OutOfMemoryError:
        return 1.0


def _now(device: torch.device) -> float:
    torch.get_device_module(device).synchronize()
    return time.perf_counter()


def _duration(seconds: float) -> str:
    """Write a time in the largest unit of which it has one.

    >>> _duration(5400), _duration(90), _duration(9)
    ('1.5 hours', '1.5 minutes', '9.0 seconds')
    """
    unit, length = (
        ("hours", 3600) if seconds >= 3600 else ("minutes", 60) if seconds >= 60 else ("seconds", 1)
    )
    return f"{seconds / length:,.1f} {unit}"
