"""One interface for the two sources of learning rates: the paper's plan, and the user's scheduler."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from igo_timm._errors import IGOError
from igo_timm.optim._baseline_rates import BaselineRates
from igo_timm.optim._rates import PlanRates
from igo_timm.plan._config import IGOConfig, RunKind
from igo_timm.plan._plan import Stage
from igo_timm.plan._resume_state import ResumeState
from igo_timm.plan._run_schedule import RunSchedule, UserStages, make_run_schedule
from igo_timm.plan._timeline import Update

if TYPE_CHECKING:
    from igo_timm.optim._driver import LoopDescription


class RateSource(ABC):
    """The interface through which the driver plans a run and sets its learning rates, whoever decides them.

    Attributes:
        lr: The run's starting learning rate.
        description: The user's scheduler in words, so that a resumed run notices another. None for a plan.
    """

    description: str | None = None

    def __init__(self, optimizer: Optimizer, config: IGOConfig, loop: "LoopDescription", lr: float) -> None:
        self._optimizer, self._config, self._loop, self.lr = optimizer, config, loop, lr

    @property
    @abstractmethod
    def scheduler(self) -> Any:
        """The object that sets the rates, which a training loop may show as its scheduler."""

    @abstractmethod
    def plan(
        self, resume_state: ResumeState | None, rate_power: float | None, *, preview: bool
    ) -> RunSchedule:
        """Decide the batch sizes of the run, or of what a checkpoint's `resume_state` has left of it."""

    @abstractmethod
    def move_to(self, position: int) -> None:
        """Set the optimizer's learning rates for the update that starts after `position` samples."""

    @abstractmethod
    def stage(self, run_schedule: RunSchedule, update: Update, lr_used: Callable[[], float]) -> Stage:
        """Return an update's learning rate, momentum, batch size and noise, for the logs.

        `lr_used` reads the update's highest rate. It is a function because reading may wait for a GPU.
        """

    @abstractmethod
    def skip(self, update: Update) -> None:
        """Take note that a loss scaler has skipped this update's step."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any] | None:
        """Return what a checkpoint must store of the learning rates, for `restore` to read."""

    @abstractmethod
    def restore(self, resume_state: ResumeState, *, same_scheduler: bool) -> None:
        """Set the learning rates to where a checkpoint left them, once the optimizer's state is loaded."""


class PaperRates(RateSource):
    """Sets the learning rates by one of the paper's plans. They depend only on the place in the run."""

    _rates: PlanRates

    @property
    def scheduler(self) -> PlanRates:
        return self._rates

    def plan(
        self, resume_state: ResumeState | None, rate_power: float | None, *, preview: bool
    ) -> RunSchedule:
        run_schedule = make_run_schedule(self._config, self._loop.baseline, self._loop.limits, lr=self.lr)
        if not hasattr(self, "_rates"):  # Planning again gives the same plan, and the loop holds these rates.
            self._rates = PlanRates(self._optimizer, run_schedule.plan, *self._loop.warmup)
        return run_schedule

    def move_to(self, position: int) -> None:
        if (clock := self._loop.clock) is not None:
            position = clock.start_of(clock.number_at(position))
        self._rates.move_to(position)

    def stage(self, run_schedule: RunSchedule, update: Update, lr_used: Callable[[], float]) -> Stage:
        return run_schedule.plan.stage_at(update.start)

    def skip(self, update: Update) -> None:
        pass

    def state_dict(self) -> None:
        return None

    def restore(self, resume_state: ResumeState, *, same_scheduler: bool) -> None:
        pass


class UserRates(RateSource):
    """Sets the learning rates by the user's own scheduler, under the trade or a written batch schedule."""

    _stages: UserStages

    def __init__(self, optimizer: Optimizer, config: IGOConfig, loop: "LoopDescription", lr: float) -> None:
        super().__init__(optimizer, config, loop, lr)
        self._clock = loop.clock or loop.baseline
        self._rates = BaselineRates(optimizer, loop.scheduler, self._clock)
        self._skipped_steps = 0
        self.description = self._rates.description

    @property
    def scheduler(self) -> Any:
        return self._rates.scheduler

    def plan(
        self, resume_state: ResumeState | None, rate_power: float | None, *, preview: bool
    ) -> RunSchedule:
        if resume_state is not None:
            self._check_length(resume_state)
            self._rates.recall_start(resume_state.rates)
            if resume_state.rates and self._rates.began_at(resume_state.rates["lr"]):
                # The optimizer was loaded before we saw it, so what it held was no starting rate.
                self.lr = resume_state.settings.get("lr", self.lr)
        self._stages = UserStages(self._config, rate_power)
        forecasts = self._config.kind is not RunKind.WRITTEN or (preview and not self._rates.watches_metric)
        return make_run_schedule(
            self._config,
            self._loop.baseline,
            self._loop.limits,
            lr=self.lr,
            rate_power=rate_power,
            forecast=self._rates.forecast if forecasts else None,
            resume_state=resume_state,
        )

    def move_to(self, position: int) -> None:
        self._rates.move_to(self._scheduler_position(position))

    def stage(self, run_schedule: RunSchedule, update: Update, lr_used: Callable[[], float]) -> Stage:
        index = run_schedule.plan.stage_at(update.start).stage
        return self._stages.make(index, lr_used(), update.batch_size, run_schedule.counted_samples(update))

    def skip(self, update: Update) -> None:
        """Hold the scheduler back by one of its steps, unless this update would not have moved it."""
        if self._clock.number_at(update.end) > self._clock.number_at(update.start):
            self._skipped_steps += 1

    def state_dict(self) -> dict[str, Any]:
        return self._rates.state_dict() | {"skipped": self._skipped_steps}

    def restore(self, resume_state: ResumeState, *, same_scheduler: bool) -> None:
        self._skipped_steps = resume_state.rates.get("skipped", 0) if resume_state.rates else 0
        lr_factor = self.lr / (resume_state.settings.get("lr") or self.lr or 1)
        position = self._scheduler_position(resume_state.position)
        self._rates.resume(resume_state.rates, position, lr_factor, same_kind=same_scheduler)

    def _scheduler_position(self, position: int) -> int:
        """Return the sample at which the scheduler stands, which is behind the run's after skipped steps."""
        if not self._skipped_steps:
            return position
        return self._clock.start_of(max(self._clock.number_at(position) - self._skipped_steps, 0))

    def _check_length(self, resume_state: ResumeState) -> None:
        """Refuse a checkpoint that has trained on more samples than this run has."""
        if resume_state.position > (total := self._loop.baseline.total_samples):
            raise IGOError(
                f"cannot resume: the checkpoint has trained on {resume_state.position:,} samples, and this "
                f"run has only {total:,}; give it more epochs or steps"
            )
