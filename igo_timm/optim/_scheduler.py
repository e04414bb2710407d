"""The timm scheduler that applies a plan to an optimizer."""

import math
import warnings
from dataclasses import asdict, replace
from fractions import Fraction
from typing import Any

from timm.scheduler.scheduler import Scheduler
from torch.optim import Optimizer

from igo_timm._checks import check_number, check_whole
from igo_timm._errors import IGOError
from igo_timm.optim._groups import config_of, starting_point
from igo_timm.optim._link import watch_steps
from igo_timm.optim._migration import upgrade_scheduler_state
from igo_timm.optim._rates import PlanRates
from igo_timm.plan._config import IGOConfig, with_settings
from igo_timm.plan._make_plan import DEFAULT_BATCH_SIZE, make_plan
from igo_timm.plan._plan import Plan, Stage, plan_differences, primitives, setting_differences


class IGOScheduler(Scheduler):
    """A timm scheduler that sets lr and momentum by a plan, and tells your loop the batch size to use.

    As with every timm scheduler, you tell it where the run is: by `step(epoch)`, `step_samples(samples)`
    or `step_update(num_updates)`. The starting lr and momentum, and the formula for δ, follow the optimizer.

    Args:
        optimizer: Any optimizer. Its steps raise if the scheduler is left behind. Without the size of an
            epoch that cannot be counted, so the scheduler must then be moved before the first step.
        config: The plan's settings, as an `IGOConfig`. The default is the paper's plan.
        epochs: The run's length.
        warmup_epochs: The length of a linear warm-up, which overlaps the plan and multiplies lr.
        warmup_lr: The rate at which the warm-up starts.
        t_in_epochs: If true, `step_update` does nothing, as in timm.
        updates_per_epoch: An epoch's updates at the starting batch. Stands in for `num_samples`.
        **settings: Any field of `IGOConfig`, laid over `config`. The usual ones are `batch_size`, the
            starting batch; `num_samples`, the data set's size; `method`; `max_batch_size`; and `stages`,
            by default one for each epoch. `help(IGOConfig)` lists them all.

    >>> import torch
    >>> from igo_timm import SHB
    >>> optimizer = SHB(torch.nn.Linear(2, 2).parameters(), lr=0.1)
    >>> scheduler = IGOScheduler(optimizer, epochs=200, batch_size=256, num_samples=50_000)
    >>> scheduler.step(100)
    >>> round(optimizer.param_groups[0]["lr"], 7), scheduler.batch_size
    (0.0539276, 430)
    """

    def __init__(
        self,
        optimizer: Optimizer,
        config: IGOConfig | None = None,
        *,
        epochs: int,
        warmup_epochs: float = 0,
        warmup_lr: float = 0.0,
        t_in_epochs: bool = True,
        updates_per_epoch: int = 0,
        **settings: Any,
    ) -> None:
        check_whole("epochs", epochs)
        check_number("warmup_epochs", warmup_epochs, at_least=0)
        check_number("warmup_lr", warmup_lr, at_least=0)
        check_whole("updates_per_epoch", updates_per_epoch, at_least=0)
        config = config_of(optimizer, config, **settings)
        config.require_paper_method("IGOScheduler")
        config, lr = starting_point(optimizer, config.resolved())
        first_batch = config.batch_size or DEFAULT_BATCH_SIZE
        self._num_samples = config.num_samples or updates_per_epoch * first_batch or None
        if not t_in_epochs and self._num_samples is None:
            raise IGOError("a scheduler that steps on updates needs updates_per_epoch or num_samples")
        config = with_settings(config, stages=config.stages or epochs, num_samples=self._num_samples)
        self._plan = make_plan(config, lr=lr, epochs=epochs)
        self._updates_per_epoch = updates_per_epoch or math.ceil((self._num_samples or 0) / first_batch)
        self._settings = primitives(asdict(config) | {"lr": lr, "epochs": epochs})
        self._warmup = primitives({"warmup_epochs": warmup_epochs, "warmup_lr": warmup_lr})
        self._epoch_samples = samples = self._num_samples or 1  # Without a size, it counts in epochs.
        self._counted = replace(self._plan, total_samples=epochs * samples)
        self._rates = PlanRates(optimizer, self._counted, warmup_epochs * samples, warmup_lr)
        self._position = Fraction(0)  # In epochs, and exact, so that no stage starts an update late.
        self._stage = self._plan[0]
        self._last_update: int | None = None
        self._batch_read: int | None = None
        self._warned = False
        self._steps_here = 0  # The optimizer's steps since the position last changed.
        # Where the batch size was not given, an epoch has at most one step for each sample.
        epoch_steps = self._updates_per_epoch if config.batch_size or updates_per_epoch else self._num_samples
        self._stage_steps = (epoch_steps or math.inf) * max(1, epochs / len(self._plan))
        super().__init__(optimizer, param_group_field="lr", t_in_epochs=t_in_epochs)
        watch_steps(optimizer, self._check_step)
        self._move(Fraction(0))
        self._awaits_first_move = self._num_samples is None

    @property
    def plan(self) -> Plan:
        """All of the run's stages, each with its learning rate, momentum, batch size and δ."""
        return self._plan

    @property
    def stage(self) -> Stage:
        """The current stage, with its lr, momentum, batch size and δ."""
        self._batch_read = self._stage.batch_size
        return self._stage

    @property
    def batch_size(self) -> int:
        """The number of samples that the next update should average, over all processes."""
        return self.stage.batch_size

    def step(self, epoch: float, metric: float | None = None) -> None:
        """Move the scheduler to the start of an epoch, and set that epoch's learning rate and momentum.

        Args:
            epoch: The epoch, counted from 0. A fraction moves within an epoch.
            metric: Ignored. timm's schedulers take it.
        """
        self._move(Fraction(epoch).limit_denominator(10**12))

    def step_samples(self, samples: int) -> None:
        """Move the scheduler to a place in the run that is given in samples. It needs `num_samples`.

        Args:
            samples: The samples that the run has seen, over all processes.
        """
        if self._num_samples is None:
            raise IGOError("step_samples needs the scheduler to be given num_samples")
        self._move(Fraction(samples, self._num_samples))

    def step_update(self, num_updates: int, metric: float | None = None) -> None:
        """Move the scheduler to a place that is given in updates. With `t_in_epochs`, do nothing, as in timm.

        Args:
            num_updates: The samples seen, in starting batches. An update of twice that size counts twice.
            metric: Ignored. timm's schedulers take it.
        """
        if self.t_in_epochs:
            return
        doubled = self._stage.batch_size >= 2 * self._plan[0].batch_size
        if doubled and self._batch_read and self._last_update == num_updates - 1:
            warnings.warn(
                "IGOScheduler.step_update counts starting batches, but the count rose by 1 after the batch "
                "had grown, so the plan will fall behind. Call step_samples(samples seen) instead.",
                stacklevel=2,
            )
        self._last_update = num_updates
        self._move(Fraction(num_updates, self._updates_per_epoch))

    def state_dict(self) -> dict[str, Any]:
        """Return the scheduler's state, for a checkpoint.

        Returns:
            The plan, its settings and the place in it, in primitives that load with `weights_only=True`.
        """
        return {
            "position": [self._position.numerator, self._position.denominator],
            "plan": self._plan.to_dict(),
            "settings": self._settings | self._warmup,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Move the scheduler to the place in the plan at which a state was saved.

        Args:
            state_dict: What `state_dict` returned. The state of another plan or warm-up is refused.
        """
        state = upgrade_scheduler_state(state_dict)
        if state["plan"] is not None:
            self._check_same_plan(Plan.from_dict(state["plan"]), state["settings"])
        self._move(Fraction(*state["position"]))

    def update_groups(self, values: float | list[float]) -> None:
        """Write learning rates to the optimizer. timm's base class calls this.

        Args:
            values: One rate for all parameter groups, or one for each.
        """
        rates = values if isinstance(values, list | tuple) else [values] * len(self.optimizer.param_groups)
        self._rates.write(rates)

    def _get_lr(self, t: Any) -> list[float]:
        return self._rates.rates_at(t * self._epoch_samples)

    def _check_same_plan(self, stored_plan: Plan, stored_settings: dict[str, Any]) -> None:
        """Refuse a stored state whose plan or warm-up is not ours, and name the settings that differ."""
        settings = setting_differences(stored_settings, self._settings | self._warmup)
        changes = plan_differences(stored_plan, self._plan)
        if changes:  # A changed setting tells the user more than the stages that it has changed.
            changes = [each for each in settings if each.name not in self._warmup] or changes
        changes += [each for each in settings if each.name in self._warmup]
        if changes:
            raise IGOError(
                f"the state was saved under another plan: {'; '.join(map(str, changes))}. Build the "
                f"scheduler as before, or call step(epoch) to join this plan part of the way through"
            )

    def _move(self, epoch: Fraction) -> None:
        """Set the stage, the learning rate and the momentum for a place in the run, given in epochs."""
        if epoch < 0:
            raise IGOError(f"the scheduler cannot move to epoch {float(epoch):g}; epochs count from 0")
        stage = self._counted.stage_at(epoch * self._epoch_samples)
        if stage is not self._stage and self._batch_read is None:
            self._warn_if_batch_is_ignored()
        if epoch != self._position:
            self._steps_here = 0
        self._position, self._stage, self._awaits_first_move = epoch, stage, False
        self._rates.move_to(epoch * self._epoch_samples)

    def _check_step(self, *_: Any) -> None:
        """Before each step of the optimizer, raise if the loop has forgotten to move the scheduler."""
        self._steps_here += 1
        overdue = self._steps_here > 1.25 * self._stage_steps + 2  # A loop may round an epoch otherwise.
        has_changes_ahead = self._plan[-1].delta != self._stage.delta
        if self._awaits_first_move and has_changes_ahead:
            raise IGOError(
                "the optimizer is stepping, but nothing has moved its scheduler. Call scheduler.step(epoch) "
                "at the start of each epoch, or give num_samples if your loop calls it at the end"
            )
        if overdue and has_changes_ahead:
            raise IGOError(
                f"the optimizer has taken {self._steps_here:,} steps while its scheduler stayed at epoch "
                f"{float(self._position):g}, so the run is not following its plan. Call "
                f"scheduler.step(epoch) in each epoch, and check batch_size and num_samples"
            )
        self._warn_if_batch_is_ignored()

    def _warn_if_batch_is_ignored(self) -> None:
        """Warn once if the batch size has grown past the last one that the loop has read."""
        if not self._warned and self._stage.batch_size > (self._batch_read or self._plan[0].batch_size):
            self._warned = True
            warnings.warn(
                "The plan has grown the batch, but nothing reads IGOScheduler.batch_size, so the noise is "
                "above its target. Average scheduler.batch_size samples per update, or use method='lr'.",
                stacklevel=2,
            )
