"""`ScriptRun`, which describes how timm's train.py cuts a run into updates. It loads no torch."""

import logging
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from igo_timm._checks import flag_of
from igo_timm._errors import IGOError
from igo_timm.integrations.timm._script import SUPPORTED, splits_short_updates
from igo_timm.plan._config import IGOConfig
from igo_timm.plan._timeline import BatchSchedule, Limits, Timeline

if TYPE_CHECKING:
    from igo_timm.plan._run_schedule import RunSchedule

_logger = logging.getLogger(__name__)
_GRAPH_MODES = ("reduce-overhead", "max-autotune")
# Settings of ours that a user may put at the top of the script's YAML by mistake.
ONLY_IN_OPT_KWARGS = ("batch_schedule", "max_batch_size", "batch_shape", "target_shape", "noise_model")
# The flags that shape only timm's own schedules, with their defaults in the script.
_IDLE_UNDER_A_PLAN = {
    "decay_milestones": [90, 180, 270],
    "decay_epochs": 90,
    "decay_rate": 0.1,
    "patience_epochs": 10,
    "lr_noise_pct": 0.67,
    "lr_noise_std": 1.0,
}


@dataclass(frozen=True)
class ScriptRun:
    """A run of timm's train.py: its live `args`, and its batch sizes as the user set them.

    Attributes:
        micro_batch: The samples of one forward pass, over all processes.
        first_steps: The user's `--grad-accum-steps`.
        loader_length: An epoch's micro-batches.
        can_split: Whether the script is one that splits an epoch's last update at some batch sizes.
    """

    args: Any
    micro_batch: int
    first_steps: int
    loader_length: int
    can_split: bool = True

    @classmethod
    def of(cls, args: Any, processes: int, loader_length: int) -> Self:
        """Describe the run of these `args` on that many `processes`, before we change `grad_accum_steps`."""
        micro_batch = args.batch_size * processes
        return cls(args, micro_batch, args.grad_accum_steps, loader_length, splits_short_updates(args))

    @property
    def first_batch(self) -> int:
        """The starting batch size, over all processes and accumulated micro-batches."""
        return self.micro_batch * self.first_steps

    @property
    def epoch_samples(self) -> int:
        return self.micro_batch * self.loader_length

    @property
    def first_updates(self) -> int:
        """The number of updates in an epoch at the starting batch size."""
        return math.ceil(self.loader_length / self.first_steps)

    @property
    def limits(self) -> Limits:
        """The batch sizes that the script can make: whole micro-batches, changed between epochs."""

        def impossible(batch_size: int) -> bool:
            return batch_size != self.first_batch and self.splits_last_update(batch_size)

        return Limits(self.micro_batch, whole_epochs=True, impossible=impossible)

    def splits_last_update(self, batch_size: int) -> bool:
        """Return whether the script makes two updates of an epoch's short last one at this batch size.

        From that update's second micro-batch on, 1.0.29 steps at each multiple of the update's own length.

        >>> [batch for batch in range(1, 13) if ScriptRun(None, 1, 1, 12).splits_last_update(batch)]
        [7]
        """
        short = self.loader_length % (batch_size // self.micro_batch)
        return self.can_split and short > 0 and 0 < self.loader_length % short < short - 1

    def notes(self, run_schedule: "RunSchedule") -> Iterator[str]:
        """Yield a remark for the log if the script will make more updates than the run's schedule counts."""
        own, baseline = self._count_updates(run_schedule.timeline), self._count_updates(run_schedule.baseline)
        if (own, baseline) != (run_schedule.timeline.total_updates, run_schedule.baseline.total_updates):
            yield (
                f"At the starting batch size, train.py 1.0.29 splits an epoch's last update in two: there, "
                f"{baseline:,} updates become {own:,}."
            )

    def _count_updates(self, timeline: Timeline) -> int:
        """Count the updates that the script will really make, with one more for each epoch that it splits."""
        ahead = range(timeline.origin[1], timeline.total_samples, self.epoch_samples)
        splits = sum(self.splits_last_update(timeline.batches.at(start)) for start in ahead)
        return timeline.total_updates + splits

    def log(self, message: str) -> None:
        """Log a message on the first process only."""
        if getattr(self.args, "rank", 0) == 0:
            _logger.info(message)

    def check_pace(self, timeline: Timeline, epoch: int, steps: int) -> None:
        """Raise if the optimizer's `steps` in this epoch show that the script ignores the batch size."""
        before, after = (timeline.count_before(each * self.epoch_samples) for each in (epoch, epoch + 1))
        expected = after - before
        if expected and steps > 1.25 * expected + 2:  # A streamed loader's length is an estimate.
            raise IGOError(
                f"the script is not following the plan: epoch {epoch} should have {expected} updates "
                f"and has more. It must read args.grad_accum_steps and call scheduler.step each epoch; "
                f"{SUPPORTED}"
            )

    def check_settings(self, config: IGOConfig, epochs: int) -> None:
        """Refuse settings and flags that the script cannot follow in a run of `epochs` epochs."""
        for flag in ("naflex_loader", "train_img_sizes"):
            if getattr(self.args, flag, None):
                raise IGOError(
                    f"{flag_of(flag)} varies the batch from step to step, which a plan cannot follow; "
                    f"leave it out, or use a plain optimizer with one of timm's schedules"
                )
        for name in ONLY_IN_OPT_KWARGS:  # The script takes any key of its YAML for a flag.
            if getattr(self.args, name, None) is not None and getattr(config, name) is None:
                raise IGOError(f"{name} has no effect at the top of the YAML; move it under opt_kwargs")
        for name in ("batch_size", "num_samples"):
            if getattr(config, name) is not None:
                raise IGOError(f"the script decides {name}; leave it out of --opt-kwargs")
        if config.stages and epochs % config.stages:
            raise IGOError(
                f"the script changes stage only between epochs, so stages must divide --epochs {epochs}, "
                f"which {config.stages} does not"
            )
        if config.batch_multiple and config.batch_multiple % self.micro_batch:
            raise IGOError(
                f"the script grows the batch in whole micro-batches, so batch_multiple must be a multiple of "
                f"{self.micro_batch} (--batch-size x processes), not {config.batch_multiple}"
            )

    def warn_of_idle_flags(self) -> None:
        """Warn of flags that shape only timm's own schedules, in a run where a plan replaces those."""
        idle = [
            flag_of(name)
            for name, default in _IDLE_UNDER_A_PLAN.items()
            if getattr(self.args, name, None) not in (None, default)
        ]
        if idle:
            warnings.warn(
                f"The paper's method replaces timm's schedule, so {', '.join(idle)} will have no effect. To "
                f"keep a schedule of timm's, use --opt-kwargs method=trade.",
                stacklevel=2,
            )

    def check_compiling(self, batches: BatchSchedule) -> None:
        """Refuse CUDA graphs if gradient accumulation would start in mid-run.

        A replayed graph overwrites the gradients that the micro-batch before it left.
        """
        backend, mode = (getattr(self.args, name, None) for name in ("torchcompile", "torchcompile_mode"))
        graphs = backend == "cudagraphs" or (backend and mode in _GRAPH_MODES)
        if not graphs or batches.sizes[0] > self.micro_batch or max(batches.sizes) == self.micro_batch:
            return
        flag = "--torchcompile cudagraphs" if backend == "cudagraphs" else f"--torchcompile-mode {mode}"
        fault = (
            f"{flag} replays CUDA graphs, which fail once gradients accumulate, as they will when the batch "
            f"grows; use --torchcompile with its default mode, or max-autotune-no-cudagraphs"
        )
        if getattr(self.args, "device", "cuda") != "cpu":
            raise IGOError(fault)
        warnings.warn(f"On a GPU this run would be refused: {fault}.", stacklevel=2)
