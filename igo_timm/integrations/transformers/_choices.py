"""What differs inside Trainer between a run beside the user's scheduler and one under the paper's methods.

`choices_for` is the only place that asks which of the two a config means.
"""

import warnings
from collections.abc import Callable
from typing import Any

from transformers import TrainerState, TrainingArguments

from igo_timm._errors import IGOError
from igo_timm.integrations.transformers import _checks as checks
from igo_timm.integrations.transformers._baseline import Baseline, PaperBaseline
from igo_timm.integrations.transformers._data import TrainingData
from igo_timm.integrations.transformers._engines import deepspeed_makes_scheduler
from igo_timm.integrations.transformers._intervals import AVERAGES, INTERVALS, PROGRESS_BARS
from igo_timm.integrations.transformers._loss_unit import LossCounter, LossUnit
from igo_timm.integrations.transformers._setup import scheduler_type, warmup_setting
from igo_timm.integrations.transformers._weights import MeanWeights, Weights
from igo_timm.plan._config import IGOConfig, RunKind
from igo_timm.plan._run_schedule import RunSchedule
from igo_timm.plan._timeline import Timeline
from igo_timm.report._plan import plan_summary


class RunChoices:
    """The choices of a run beside the user's scheduler, which keeps all that it can of the trainer's.

    Attributes:
        config: The run's settings.
        baseline_type: The class that works out the run's length.
    """

    baseline_type = Baseline

    def __init__(self, config: IGOConfig, loss_unit: LossUnit) -> None:
        self.config, self._loss_unit = config, loss_unit

    def warn_of_idle_settings(self) -> None:
        """Warn of a setting that was given, and that this kind of run does not use."""
        if self._loss_unit is not None:
            warnings.warn(
                "loss_unit has no effect under your own schedule: Trainer weights the loss.", stacklevel=4
            )

    def check_trainer(self, trainer: Any) -> None:
        """Refuse a trainer whose settings this kind of run cannot follow."""
        checks.check_settings(trainer, self.config)

    def check_data(self, trainer: Any, data: TrainingData) -> None:
        """Refuse a loader whose micro-batches this kind of run cannot weigh. This one takes any."""

    def optimizer_defaults(self, args: TrainingArguments) -> dict[str, Any]:
        """Return the settings to fill in where `optimizer_cls_and_kwargs` leaves them out."""
        return {}

    def create_scheduler(self, trainers_own: Callable[[], Any]) -> None:
        """Have the trainer create its scheduler, if the run follows that."""
        trainers_own()

    def weights(self, trainer: Any, data: TrainingData, baseline: Timeline, timeline: Timeline) -> Weights:
        """Return the rule by which the micro-batches' losses count in the updates of `timeline`."""
        return Weights(trainer, data, baseline, timeline)

    def set_intervals(self, state: TrainerState, args: TrainingArguments, run_schedule: RunSchedule) -> None:
        """Turn intervals that are given as a part of the run into steps. Trainer has, for the baseline."""

    def step_counters(self, run_schedule: RunSchedule, baseline: Baseline) -> tuple[frozenset[str], Timeline]:
        """Return the names of the callbacks that count the baseline's steps, and those steps."""
        return AVERAGES | PROGRESS_BARS | INTERVALS, baseline.steps

    def remarks(self, args: TrainingArguments, run_schedule: RunSchedule) -> list[str]:
        """Return a sentence on each of the trainer's arguments that the run ignores or works against."""
        return []

    def describe(self, args: TrainingArguments, run_schedule: RunSchedule) -> str:
        """Describe the schedule that ran, for the model card."""
        written = self.config.batch_schedule
        how = f"with the batch schedule {written}" if written else "traded"
        return f"{scheduler_type(args)}, {how} by igo_timm: {run_schedule.headline}"


class PaperRunChoices(RunChoices):
    """The choices of a run whose plan replaces the scheduler, and whose gradient is always the mean."""

    baseline_type = PaperBaseline

    def warn_of_idle_settings(self) -> None:
        pass

    def check_trainer(self, trainer: Any) -> None:
        super().check_trainer(trainer)
        if checks.has_given_scheduler(trainer) or deepspeed_makes_scheduler(trainer):
            raise IGOError(
                "the plan replaces the scheduler; give optimizers=(optimizer, None) and no optimizer or "
                'scheduler in DeepSpeed\'s config, or keep yours with method="trade" or a batch_schedule'
            )

    def check_data(self, trainer: Any, data: TrainingData) -> None:
        checks.check_own_mean(trainer, data)

    def optimizer_defaults(self, args: TrainingArguments) -> dict[str, Any]:
        return {"lr": args.learning_rate}

    def create_scheduler(self, trainers_own: Callable[[], Any]) -> None:
        pass

    def weights(self, trainer: Any, data: TrainingData, baseline: Timeline, timeline: Timeline) -> Weights:
        counter = LossCounter(trainer, trainer.model, self._loss_unit)
        return MeanWeights(trainer, data, baseline, timeline, counter)

    def set_intervals(self, state: TrainerState, args: TrainingArguments, run_schedule: RunSchedule) -> None:
        state.compute_steps(args, run_schedule.timeline.total_updates)

    def step_counters(self, run_schedule: RunSchedule, baseline: Baseline) -> tuple[frozenset[str], Timeline]:
        return AVERAGES | PROGRESS_BARS, run_schedule.baseline  # The intervals count real updates.

    def remarks(self, args: TrainingArguments, run_schedule: RunSchedule) -> list[str]:
        plan = run_schedule.plan
        warmup = ", and keeps its warm-up" if warmup_setting(args) else ""
        said = [
            f"The plan replaces lr_scheduler_type={scheduler_type(args)}{warmup}. "
            f"It has {plan_summary(plan)}."
        ]
        if plan[0].lr != args.learning_rate:
            said.append(
                f"The plan starts from the optimizer's lr, not from learning_rate={args.learning_rate:g}."
            )
        if args.max_grad_norm > 0:
            said.append(
                f"Gradients are clipped at max_grad_norm={args.max_grad_norm:g}, which delta does not "
                f"account for. The paper's method has max_grad_norm=0."
            )
        if args.neftune_noise_alpha:
            said.append(
                "neftune_noise_alpha adds noise that delta does not account for, and the plan does not lower."
            )
        return said

    def describe(self, args: TrainingArguments, run_schedule: RunSchedule) -> str:
        return f"igo_timm, method {self.config.resolved().method} in {plan_summary(run_schedule.plan)}"


def choices_for(config: IGOConfig, loss_unit: LossUnit = None) -> RunChoices:
    """Return the choices of the kind of run that a config asks for."""
    kind = PaperRunChoices if config.kind is RunKind.PLAN else RunChoices
    return kind(config, loss_unit)
