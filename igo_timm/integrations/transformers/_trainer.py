"""Transformers' Trainer, with a batch size that changes during the run."""

import functools
import inspect
import logging
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn, TypeVar, get_overloads, overload

from torch import nn
from torch.optim import Optimizer
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import TrainOutput

from igo_timm._errors import IGOError
from igo_timm.integrations.transformers._checkpoint import last_whole_checkpoint
from igo_timm.integrations.transformers._choices import choices_for
from igo_timm.integrations.transformers._dry_run import dry_run
from igo_timm.integrations.transformers._logs import without_own_keys
from igo_timm.integrations.transformers._loss_unit import LossUnit, check_loss_unit
from igo_timm.integrations.transformers._patching import replaced
from igo_timm.integrations.transformers._planning import preview
from igo_timm.integrations.transformers._run import TrainerRun
from igo_timm.integrations.transformers._setup import check_config, choose_optimizer
from igo_timm.integrations.transformers._variables import config_from_variables, variables_text, wants_dry_run
from igo_timm.optim._driver import Driver
from igo_timm.optim._link import warn_of_adam_settings
from igo_timm.plan._config import IGOConfig, with_settings
from igo_timm.plan._plan import Plan
from igo_timm.plan._run_schedule import RunSchedule
from igo_timm.report._plan import plot_schedule, schedule_text

logger = logging.getLogger(__name__)
AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)


class IGOTrainer(Trainer):
    """A `Trainer` whose batch size changes during the run.

    The starting batch, the starting rate, the warm-up and the run's length come from `TrainingArguments`.
    To combine it with another trainer, list it first, as in `class IGOSFTTrainer(IGOTrainer, SFTTrainer)`,
    or give that trainer to `igo_timm.attach`.

    Args:
        model: The model to train, as for `Trainer`.
        args: Its `TrainingArguments`.
        data_collator: The function that makes a micro-batch of samples.
        train_dataset: The samples, with random access or as a stream.
        igo: Which batch sizes to take. Without it, the `IGO_TIMM_*` variables decide, and without those the
            paper's method.
        loss_unit: What a loss of your own is the mean over: `"token"` (labels other than -100), `"sample"`,
            or a function from a micro-batch's inputs to its count. Only the paper's methods need it.
        max_per_device_train_batch_size: The micro-batch grows with the batch, up to this size. It wins over
            the setting of that name in `igo`.
        **kwargs: Any other argument of the base trainer, such as `eval_dataset` or `callbacks`.

    Example::

        trainer = IGOTrainer(model=model, args=args, train_dataset=train, igo=IGOConfig(method="trade"))
        trainer.train()
    """

    @overload
    def __init__(
        self,
        model: nn.Module | None = None,
        args: TrainingArguments | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        *others: Any,
        igo: IGOConfig | None = None,
        loss_unit: LossUnit = None,
        max_per_device_train_batch_size: int | None = None,
        **kwargs: Any,
    ) -> None: ...

    @overload
    def __init__(self, *args: Any, **kwargs: Any) -> None: ...  # Another base may have another order.

    def __init__(
        self,
        *args: Any,
        igo: IGOConfig | None = None,
        loss_unit: LossUnit = None,
        max_per_device_train_batch_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        self._igo_configure(igo, loss_unit, max_per_device_train_batch_size)
        super().__init__(*args, **kwargs)
        self._igo_choices.check_trainer(self)

    @property
    def plan(self) -> Plan:
        """The stages of the current or last run. Before any run, those that `train()` would follow."""
        return self._igo_run_schedule().plan

    def print_plan(self, figure: str | Path | None = None) -> None:
        """Show the plan, before training or after. It raises whatever `train()` would refuse.

        Args:
            figure: A path such as plan.png, to draw the plan there too.
        """
        run_schedule = self._igo_run_schedule()
        if self.is_world_process_zero():
            print(schedule_text(run_schedule), *self._igo_choices.remarks(self.args, run_schedule), sep="\n")
            if figure is not None:
                plot_schedule(run_schedule, figure)

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any
    ) -> TrainOutput:
        """Train as the base trainer does, at the batch sizes that the config asks for.

        Args:
            resume_from_checkpoint: A checkpoint's folder, or True for the last one that was saved whole.
            *args: Further arguments of the base trainer's `train`.
            **kwargs: The same, by name.

        Returns:
            The number of updates, the mean loss over the samples, and the run's metrics.
        """
        if self._igo_variables and self.is_world_process_zero():
            logger.warning(f"igo_timm changes this run, as asked by {self._igo_variables}")
        if wants_dry_run():
            self._igo_dry_run()
        if resume_from_checkpoint is True:
            resume_from_checkpoint = last_whole_checkpoint(str(self.args.output_dir))
        folder = str(resume_from_checkpoint) if resume_from_checkpoint else None
        run = TrainerRun(self, self._igo_choices, folder, self._igo_begin)
        given: tuple[Any, ...] = (folder, *args) if folder or args else ()  # A subclass may take none.
        with run.installed():
            output = super().train(*given, **kwargs)
        if run.loop is None:
            warnings.warn(
                f"{type(self).__name__} did not run Trainer's loop, so its batch size never changed.",
                stacklevel=2,
            )
        elif run.loop.log.train_loss is not None and isinstance(output, TrainOutput):
            output = output._replace(training_loss=run.loop.log.train_loss)
        return output

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Optimizer:
        """Create the base trainer's optimizer, or the paper's if the config names one.

        Args:
            *args: The arguments of the base trainer's method.
            **kwargs: The same, by name.

        Returns:
            The optimizer, which the trainer also keeps.
        """
        choices = self._igo_choices
        chosen = choose_optimizer(choices.config, self, choices.optimizer_defaults(self.args))
        with replaced(self, optimizer_cls_and_kwargs=chosen):
            return super().create_optimizer(*args, **kwargs)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Write the base trainer's card, with the schedule and the optimizer that really ran.

        Args:
            *args: The arguments of the base trainer's method.
            **kwargs: The same, by name.
        """
        choices, ran = self._igo_choices, {}
        if (driver := self._igo_driver) is not None:
            ran = {
                "learning_rate": driver.lr,
                "lr_scheduler_type": SimpleNamespace(value=choices.describe(self.args, driver.run_schedule)),
                "optim": choices.config.optimizer or self.args.optim,
            }
        # The card lists every key beside an evaluation's loss as a score.
        with (
            replaced(self.args, **ran),
            replaced(self.state, log_history=without_own_keys(self.state.log_history)),
        ):
            super().create_model_card(*args, **kwargs)

    def _igo_configure(
        self, config: IGOConfig | None, loss_unit: LossUnit, micro_batch_limit: int | None = None
    ) -> None:
        """Check and keep the settings of the runs to come. Without a config, the variables give them."""
        self._igo_variables = variables_text() if config is None else ""
        config = check_config(config_from_variables() if config is None else config)
        if micro_batch_limit is not None:
            config = with_settings(config, max_per_device_train_batch_size=micro_batch_limit)
        self._igo_choices = choices_for(config, check_loss_unit(loss_unit))
        self._igo_choices.warn_of_idle_settings()
        self._igo_driver: Driver | None = None
        self._igo_remarks: set[str] = set()

    def _igo_dry_run(self) -> NoReturn:
        """Print how long the baseline and this run would take, and end the process."""

        def train(trial: IGOConfig) -> None:
            keep_driver = functools.partial(setattr, self, "_igo_driver")
            with TrainerRun(self, choices_for(trial), None, keep_driver).installed():
                super(IGOTrainer, self).train()

        report = dry_run(self, self._igo_choices.config, preview(self, self._igo_choices), train)
        if self.is_world_process_zero():
            print(report, flush=True)
        raise SystemExit(0)

    def _igo_run_schedule(self) -> RunSchedule:
        """Return the schedule of the current or last run, or a preview if there has been none."""
        if self._igo_driver is not None:
            return self._igo_driver.run_schedule
        return preview(self, self._igo_choices)

    def _igo_begin(self, driver: Driver) -> None:
        """Keep the driver of the run that begins, and tell the user what that run will do."""
        self._igo_driver, run_schedule = driver, driver.run_schedule
        if not self.is_world_process_zero():
            return
        remarks = self._igo_choices.remarks(self.args, run_schedule)
        for remark in (run_schedule.headline, *run_schedule.plan.notes, *remarks):
            if remark not in self._igo_remarks:
                self._igo_remarks.add(remark)
                logger.warning(remark)
        warn_of_adam_settings(driver.optimizer, "leave optimizer out of IGOConfig")


# `help` would show only *args and **kwargs, which must reach any base trainer as they were given.
vars(IGOTrainer.__init__)["__signature__"] = inspect.signature(get_overloads(IGOTrainer.__init__)[0])


def attach(trainer: AnyTrainer, config: IGOConfig | None = None, *, loss_unit: LossUnit = None) -> AnyTrainer:
    """Make a trainer that is already built change its batch size during the run.

    The trainer keeps its own loader, scheduler and `training_step`. It becomes an `IGOTrainer` too, with
    `plan` and `print_plan`.

    Args:
        trainer: An instance of Transformers' `Trainer`, or of any subclass.
        config: Which batch sizes to take. Without it, the `IGO_TIMM_*` variables decide, and without those
            the paper's method. It replaces any config that the trainer had.
        loss_unit: As for `IGOTrainer`.

    Returns:
        The same trainer.

    Example::

        trainer = igo_timm.attach(SFTTrainer(model, args, train_dataset=train), IGOConfig(method="trade"))
        trainer.train()
    """
    if not isinstance(trainer, Trainer):
        raise IGOError(f"attach takes a transformers.Trainer that is already built, not {trainer!r}")
    if "train" in vars(trainer):
        raise IGOError("this trainer's train() was replaced on the instance; call attach before that is done")
    IGOTrainer._igo_configure(trainer, config, loss_unit)  # type: ignore[arg-type]
    kind = type(trainer)
    if not isinstance(trainer, IGOTrainer):
        trainer.__class__ = type(kind.__name__, (IGOTrainer, kind), {"__module__": kind.__module__})
    return trainer
