"""Creating a run's optimizer, scheduler and driver, which our trainer does in one of three ways."""

import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from timm.optim import create_optimizer_v2
from timm.scheduler import create_scheduler_v2
from torch import nn
from torch.optim import Optimizer

from igo_timm._errors import IGOError
from igo_timm.integrations.timm._factories import check_created, follows_plan
from igo_timm.optim._baseline_rates import watches_metric
from igo_timm.optim._driver import Driver, LoopDescription
from igo_timm.optim._families import OptimizerFamily
from igo_timm.plan._config import IGOConfig, with_settings
from igo_timm.plan._make_plan import make_plan
from igo_timm.plan._noise import split_optimizer_name
from igo_timm.plan._plan import stage_rows
from igo_timm.plan._resume_state import ResumeState
from igo_timm.plan._run_schedule import RunSchedule
from igo_timm.plan._timeline import Timeline
from igo_timm.report._plan import plan_summary
from igo_timm.trainer._defaults import check_optimizer
from igo_timm.trainer._settings import RunSettings, TrainSettings, with_constants

_REMEDIES = {"": "give {name}={value}, as in its config.json", "anew": "give its folder to --init-from"}
_ANY_LENGTH = 2**40  # A data set of so many samples caps no plan.


@dataclass(frozen=True)
class Scheduling(ABC):
    """Builds a run's optimizer, scheduler and driver. `scheduling_of` picks the subclass for its kind."""

    run: RunSettings

    def create_optimizer(self, model: nn.Module) -> Optimizer:
        """Create the run's optimizer by timm's factory, and report its failures as a user's mistakes."""
        settings, config = self.run.train, self.run.igo
        arguments: dict[str, Any] = {
            "lr": settings.lr,
            "momentum": settings.momentum,
            "weight_decay": settings.weight_decay,
        }
        if settings.layer_decay is not None:
            arguments["layer_decay"] = settings.layer_decay
        if split_optimizer_name(settings.opt)[0] == "qhm":
            arguments["variant"] = config.variant
            if config.nu is not None:
                arguments["nu"] = config.nu
        name = self._optimizer_name()
        try:
            return create_optimizer_v2(model, name, **arguments, **settings.opt_kwargs)
        except IGOError:
            raise
        except (ValueError, TypeError, ImportError, AssertionError, IndexError, RuntimeError) as error:
            check_optimizer(settings.opt)
            raise IGOError(f"timm cannot create the optimizer {settings.opt}: {error}") from error

    def toy_optimizer(self) -> Optimizer:
        """Create the run's optimizer for a tiny stand-in model, which has no layers for a layer decay."""
        settings = self.run.train
        opt_kwargs = {name: value for name, value in settings.opt_kwargs.items() if name != "layer_decay"}
        toy = replace(self.run, train=replace(settings, opt_kwargs=opt_kwargs, layer_decay=None))
        return replace(self, run=toy).create_optimizer(nn.Linear(2, 2))

    def try_out(self) -> None:
        """Build the optimizer and its schedule on a stand-in, to find wrong settings before data is read."""
        with warnings.catch_warnings(action="ignore"):
            self._try_schedule(self.toy_optimizer())

    def first_batch(self, num_samples: int) -> int:
        """Return the starting batch size, fitted to the data's size and to the settings that limit it."""
        plan = make_plan(
            method="constant",
            epochs=1,
            batch_size=self.run.train.batch_size,
            num_samples=num_samples,
            batch_multiple=self.run.igo.batch_multiple,
            max_batch_size=self.run.igo.max_batch_size,
        )
        return plan[0].batch_size

    @abstractmethod
    def create_driver(
        self,
        optimizer: Optimizer,
        num_samples: int,
        measured: dict[str, Any] | None = None,
        resume_state: ResumeState | None = None,
    ) -> Driver:
        """Create the run's scheduler and its driver. `measured` holds the constants of `variance=auto`."""

    def plan_rows(self, run_schedule: RunSchedule) -> list[dict[str, Any]] | None:
        """Return the table of stages for the run's config.json, or None for a run that has no plan."""
        return stage_rows(run_schedule.plan)

    @abstractmethod
    def summary(self, run_schedule: RunSchedule) -> str | None:
        """Sum the run's schedule up in a sentence for the log, or return None if there is nothing to say."""

    def _optimizer_name(self) -> str:
        """Return the name under which timm's factory is asked for the optimizer."""
        return self.run.train.opt

    @abstractmethod
    def _try_schedule(self, optimizer: Optimizer) -> None:
        """Build as much of the run's schedule as can be checked without knowing the data's size."""

    def _driver_under_timm(
        self, optimizer: Optimizer, config: IGOConfig, num_samples: int, resume_state: ResumeState | None
    ) -> Driver:
        """Create a driver whose learning rates are those of timm's scheduler, or of a plain warm-up."""
        settings = self.run.train
        total = settings.epochs * num_samples
        baseline = Timeline.fixed(self.first_batch(num_samples), num_samples, total, joins=True)
        scheduler = _create_scheduler(optimizer, settings, baseline)
        steps_each_epoch = getattr(scheduler, "t_in_epochs", False)
        sched = f"{settings.sched}, warm-up {settings.warmup_epochs:g} {settings.sched_kwargs or ''}".strip()
        loop = LoopDescription(
            baseline,
            scheduler=scheduler,
            clock=Timeline.fixed(num_samples, num_samples, total) if steps_each_epoch else None,
            sched=sched,
            remedies=_REMEDIES,
            logs=os.environ.get("RANK", "0") == "0",
            discards_gradients=True,
        )
        return Driver(optimizer, config, loop, resume_state, preview=True)


class PaperScheduling(Scheduling):
    """Sets up a run under one of the paper's methods, whose plan decides the rates and the batch sizes."""

    def create_driver(
        self,
        optimizer: Optimizer,
        num_samples: int,
        measured: dict[str, Any] | None = None,
        resume_state: ResumeState | None = None,
    ) -> Driver:
        settings, config = self.run.train, with_constants(self.run.igo, measured)
        follows_plan(optimizer, settings.sched or "igo")  # It raises if the two contradict each other.
        baseline = Timeline.fixed(settings.batch_size, num_samples, settings.epochs * num_samples)
        warmup = (settings.warmup_epochs * num_samples, 0.0)
        loop = LoopDescription(baseline, warmup=warmup, remedies=_REMEDIES)
        return Driver(optimizer, config, loop, resume_state)

    def summary(self, run_schedule: RunSchedule) -> str:
        return f"Method {self.run.igo.method} in {plan_summary(run_schedule.plan)}."

    def _try_schedule(self, optimizer: Optimizer) -> None:
        self.create_driver(optimizer, _ANY_LENGTH)


class UserScheduling(Scheduling):
    """Sets up a run whose batch size changes beside timm's schedule: by the trade, or as it was written."""

    def first_batch(self, num_samples: int) -> int:
        return min(self.run.train.batch_size, num_samples)

    def create_driver(
        self,
        optimizer: Optimizer,
        num_samples: int,
        measured: dict[str, Any] | None = None,
        resume_state: ResumeState | None = None,
    ) -> Driver:
        config = with_constants(self.run.igo, measured)
        return self._driver_under_timm(optimizer, config, num_samples, resume_state)

    def summary(self, run_schedule: RunSchedule) -> str:
        return f"{run_schedule.headline}."

    def _optimizer_name(self) -> str:
        check_optimizer(self.run.train.opt)
        # Under an igo_ name, timm's factory would not give its own scheduler.
        return self.run.train.opt.lower().replace("igo_", "")

    def _try_schedule(self, optimizer: Optimizer) -> None:
        settings, config = self.run.train, self.run.igo
        # This refuses an optimizer whose steps would have to be rescaled by a rule that we do not know.
        OptimizerFamily(optimizer, config.noise_model if config.rescales else "paper")
        samples = settings.batch_size
        _create_scheduler(optimizer, settings, Timeline.fixed(samples, samples, settings.epochs * samples))


class PlainScheduling(Scheduling):
    """Sets up an ordinary run at one batch size, which the driver follows as a schedule of one entry."""

    def create_driver(
        self,
        optimizer: Optimizer,
        num_samples: int,
        measured: dict[str, Any] | None = None,
        resume_state: ResumeState | None = None,
    ) -> Driver:
        config = with_constants(self.run.igo, measured)
        config = with_settings(config, method=None, batch_schedule={0: self.first_batch(num_samples)})
        return self._driver_under_timm(optimizer, config, num_samples, resume_state)

    def plan_rows(self, run_schedule: RunSchedule) -> None:
        return None

    def summary(self, run_schedule: RunSchedule) -> None:
        return None

    def _try_schedule(self, optimizer: Optimizer) -> None:
        self.create_driver(optimizer, self.run.train.batch_size)


def scheduling_of(run: RunSettings) -> Scheduling:
    """Decide which of the three kinds of run these settings ask for, and return what sets it up."""
    if not run.igo.sets_rates:
        return UserScheduling(run)
    return PaperScheduling(run) if run.train.follows_plan else PlainScheduling(run)


def report_epochs(driver: Driver, rows: Sequence[Mapping[str, Any]]) -> None:
    """Tell a plateau scheduler the scores of these epochs. Any other scheduler is left alone.

    A resumed run tells it all of its epochs again, since timm stores too little of such a scheduler.
    """
    if watches_metric(driver.scheduler):
        for row in rows:
            driver.scheduler.step(row["epoch"] + 1, row["eval_top1"])


def _create_scheduler(optimizer: Optimizer, settings: TrainSettings, baseline: Timeline) -> Any:
    """Create timm's scheduler, or for a run without one a function that only warms the rate up."""
    if not settings.follows_timm_schedule:
        warmup = settings.warmup_epochs / settings.epochs
        return lambda done: 1.0 if done >= warmup else done / warmup
    try:
        scheduler, epochs = create_scheduler_v2(
            optimizer,
            str(settings.sched),
            warmup_epochs=settings.warmup_epochs,  # type: ignore[arg-type]
            updates_per_epoch=baseline.total_updates // settings.epochs,
            **{"num_epochs": settings.epochs, **settings.sched_kwargs},
        )
    except (ValueError, TypeError, AssertionError) as error:
        raise IGOError(f"timm cannot create the schedule {settings.sched}: {error}") from error
    check_created(scheduler, settings.sched)
    if epochs != settings.epochs:
        raise IGOError(f"sched_kwargs make the schedule {epochs} epochs long, not {settings.epochs}")
    return scheduler
