"""The driver, through which every training loop follows a run's course and stores its place in it."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch.optim import Optimizer

from igo_timm._errors import IGOError
from igo_timm.optim._baseline_rates import BaselineRates
from igo_timm.optim._families import OptimizerFamily
from igo_timm.optim._groups import starting_point
from igo_timm.optim._migration import restore_groups
from igo_timm.optim._rates import PlanRates
from igo_timm.optim._rescaling import Rescaling, rescale_state
from igo_timm.plan._config import DEFAULT_GROWTH, IGOConfig
from igo_timm.plan._plan import Difference, Stage, primitives
from igo_timm.plan._resume_state import ResumeState
from igo_timm.plan._run_schedule import plan_course, user_stage
from igo_timm.plan._timeline import Limits, Timeline, Update

_logger = logging.getLogger(__name__)
# These mostly change because another setting has, which is then the one to name.
_EFFECTS = ("epoch_samples", "total_samples", "warmup_samples", "stages", "batch_multiple", "nu", "sched")


class LoopDescription(NamedTuple):
    """What a training loop says of itself.

    Attributes:
        baseline: The updates that it would make at its starting batch.
        limits: The batch sizes that it can make.
        scheduler: The user's, as `BaselineRates` takes it.
        clock: The run cut into that scheduler's steps, if they are not the baseline's updates.
        warmup: For the paper's methods, the warm-up's samples and its first rate.
        fixed: Its own settings that a resumed run may not change, such as the seed.
        sched: A name for the scheduler's settings, where the loop made it.
        remedies: How its user sets a setting back, by name, as a template for the value. Under "" is the
            template for any other, and under "anew" the way to start another run from the same weights.
        logs: Whether this process is the one that logs.
        discards_gradients: Whether it drops the gradients after each step, unread. A rescaled step then saves
            the pass that would put them back as they were.
    """

    baseline: Timeline
    limits: Limits = Limits()
    scheduler: Any = None
    clock: Timeline | None = None
    warmup: tuple[float, float] = (0, 0.0)
    fixed: Mapping[str, Any] = {}
    sched: str | None = None
    remedies: Mapping[str, str] = {}
    logs: bool = True
    discards_gradients: bool = False


class Driver:
    """For each update of `course.timeline`: `begin`, the gradient, `optimizer.step()`, and `end`.

    >>> import torch
    >>> optimizer = torch.optim.AdamW([torch.zeros(1)])
    >>> cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)
    >>> loop = LoopDescription(Timeline.fixed(32, 32_000, 32_000), scheduler=cosine)
    >>> Driver(optimizer, IGOConfig(method="trade"), loop).course.headline
    '1,000 updates become 561; the batch grows from 32 to 128'
    """

    def __init__(
        self,
        optimizer: Optimizer,
        config: IGOConfig,
        loop: LoopDescription,
        past: ResumeState | None = None,
        *,
        preview: bool = False,
    ) -> None:
        """A `preview` also forecasts the rates that a written schedule does not need, where it can."""
        config.refuse_trainer_settings()
        self.optimizer, self._loop, self._preview = optimizer, loop, preview
        self._config, self.lr = starting_point(optimizer, config)
        self._first_groups = [dict(group, params=None) for group in optimizer.param_groups]
        self._traits = OptimizerFamily(optimizer, config.noise_model) if config.rescales else None
        self._rescaling = self._traits and Rescaling.of(
            optimizer, self._traits, restores_gradients=not loop.discards_gradients
        )
        self._users = None
        if not config.sets_rates:
            self._users = BaselineRates(optimizer, loop.scheduler, loop.clock or loop.baseline)
        self.plan_from(past)
        self._rates = self._users or PlanRates(optimizer, self.course.plan, *loop.warmup)

    @property
    def scheduler(self) -> Any:
        """The object that sets the rates: the user's, or ours."""
        return self._users.scheduler if self._users else self._rates

    def plan_from(self, past: ResumeState | None) -> None:
        """Plan the rest of the run. The optimizer's state may be loaded before or after, until `begin`."""
        config, loop, users = self._config, self._loop, self._users
        if past is not None and users:
            self._check_length(past)
            users.recall_start(past.rates)
            if past.rates and users.began_at(past.rates["lr"]):
                self.lr = past.settings.get("lr", self.lr)
        needed = config.method == "trade" or (self._preview and not (users and users.watches_metric))
        course = plan_course(
            config,
            loop.baseline,
            loop.limits,
            lr=self.lr,
            rate_power=self._traits.rate_power if self._traits else None,
            forecast=users.forecast if users and needed else None,
            past=past,
        )
        if self._traits and course.timeline.batches != course.baseline.batches:
            self._traits.check_length(course.baseline.total_updates)
        sizes = {name: getattr(loop.baseline, name) for name in ("epoch_samples", "total_samples")}
        sched = loop.sched or (users and users.description)
        own = {"batch_size": loop.baseline.first_batch, "num_samples": None, "lr": self.lr, "sched": sched}
        warmup = dict(zip(("warmup_samples", "warmup_lr"), loop.warmup, strict=True))
        settings = primitives(dataclasses.asdict(config.resolved()) | own | sizes | warmup | dict(loop.fixed))
        if past is not None:
            plan = course.plan if course.sets_rates else None
            if changes := past.refused_changes(settings, plan, {"optimizer", *loop.fixed}):
                raise _refusal(changes, loop.remedies)
        self.course, self._settings, self._resuming = course, settings, past if users else None
        self._default_growth = past.default_growth if past else DEFAULT_GROWTH

    def begin(self, update: Update) -> None:
        past, self._resuming = self._resuming, None
        if past is not None:
            self._restore(past, update)
        self._begin(update.start, self._weight(update))
        if past is not None and past.position and self._loop.logs:
            self._log_changes(past, update)

    def begin_whole(self, update: Update, position: int) -> None:
        """As for a whole batch of the update's size, at `position`."""
        self._begin(position, update.batch_size)

    def end(self, update: Update | None = None) -> None:
        """Stop rescaling. After an `update`, the groups get what the baseline's would hold at its end."""
        if self._rescaling:
            self._rescaling.set(1.0)
        if update is not None:
            self.move_to(update.end)

    def move_to(self, position: int) -> None:
        clock = self._loop.clock
        self._rates.move_to(
            position if self._users or not clock else clock.start_of(clock.number_at(position))
        )

    def clip_factor(self) -> float:
        """Return the factor for the clipping threshold of the update that has begun.

        It is 1/√k where the step is rescaled, since a mean over k batches has 1/√k of the noise, and else 1.
        """
        return self._rescaling.clip_factor if self._rescaling else 1.0

    def scale_gradients_for_clipping(self) -> None:
        """Divide the gradients by `clip_factor()`, so that code which keeps its threshold clips rightly.

        This is for a loop whose threshold we cannot reach. Call it once for an update, after its last
        backward pass, and do not also use `clip_factor`. The step takes the factor out again.
        """
        if self._rescaling:
            self._rescaling.scale_gradients_for_clipping()

    def rates_used(self) -> list[float]:
        """Each group's rate in a step that is taken now."""
        rescaling, groups = self._rescaling, self.optimizer.param_groups
        return [float(group["lr"]) * (rescaling.rate_factor(group) if rescaling else 1) for group in groups]

    def stage(self, update: Update) -> Stage:
        """What to log of the update that has begun. A plan's rate is that before its warm-up."""
        stage = self.course.plan.stage_at(update.start)
        if self.course.sets_rates:
            return stage
        power = self.course.rate_power
        size = update.batch_size if power is None else self._weight(update)
        used = user_stage(self._config, power, stage.stage, max(self.rates_used()), size)
        return used if size == update.batch_size else dataclasses.replace(used, batch_size=update.batch_size)

    def state_dict(self, position: int) -> dict[str, Any]:
        """What a checkpoint after `position` samples stores."""
        course, waiting = self.course, self._resuming
        if waiting is not None:  # Nothing has run since it was loaded.
            return waiting.to_dict()
        return ResumeState(
            position,
            course.timeline.count_before(position),
            course.timeline.batches,
            self._settings,
            course.plan if course.sets_rates else None,
            self._default_growth,
            course.rescaled_to if self._rescaling else None,
            self._users.state_dict() if self._users else None,
        ).to_dict()

    def _begin(self, position: int, samples: float) -> None:
        self.move_to(position)
        if self._rescaling:
            self._rescaling.set(samples / self.course.rescaled_to, self.course.peaks)

    def _weight(self, update: Update) -> float:
        """The samples that it counts for."""
        return self.course.growth(update) * self.course.baseline.first_batch

    def _restore(self, past: ResumeState, update: Update) -> None:
        if past.rescaled_groups is not None:
            restore_groups(self.optimizer, past.rescaled_groups, self._first_groups)
        if past.position and bool(self._traits) != bool(past.rescaled_to):
            traits = self._traits or self._stored_traits(past)
            before = past.rescaled_to or past.batches.at(past.position - 1)
            now = self.course.rescaled_to if self._traits else update.batch_size
            rescale_state(self.optimizer, traits, before / now)
        if self._users:
            same_kind = all(change.name != "sched" for change in past.changes(self._settings))
            lr_factor = self.lr / (past.settings.get("lr") or self.lr or 1)
            self._users.resume(past.rates, past.position, lr_factor, same_kind=same_kind)

    def _log_changes(self, past: ResumeState, update: Update) -> None:
        if changes := past.noted_changes(self._settings):
            last, before = past.batches.at(past.position - 1), "is"
            if past.rates:
                growth = last / (past.rescaled_to or last)
                power = self._stored_traits(past).rate_power if growth != 1 else 0
                before = f"goes from {max(past.rates['lr']) * growth**power:.4g} to"
            _logger.warning(
                f"Resuming after {past.position:,} of {self.course.timeline.total_samples:,} samples: "
                f"{'; '.join(map(str, changes))}. The batch goes from {last:,} to {update.batch_size:,}, "
                f"and the learning rate {before} {max(self.rates_used()):.4g}."
            )

    def _stored_traits(self, past: ResumeState) -> OptimizerFamily:
        return OptimizerFamily(self.optimizer, past.settings["noise_model"])

    def _check_length(self, past: ResumeState) -> None:
        if past.position > (total := self._loop.baseline.total_samples):
            raise IGOError(
                f"cannot resume: the checkpoint has trained on {past.position:,} samples, and this run has "
                f"only {total:,}; give it more epochs or steps"
            )


def _refusal(changes: list[Difference], remedies: Mapping[str, str]) -> IGOError:
    remedies = {"": "set {name}={value}", "anew": "load only its weights", **remedies}
    changes = [change for change in changes if change.name not in _EFFECTS] or changes
    steps = [
        f"leave {name} out"
        if before is None
        else remedies.get(name, remedies[""]).format(name=name, value=before)
        for name, before, _ in changes
        if name.isidentifier()
    ]
    return IGOError(
        f"cannot resume from this checkpoint: {'; '.join(map(str, changes))}. To go on, "
        f"{', and '.join(dict.fromkeys(steps)) or 'restore the settings that it was made with'}. "
        f"To start another run from it, {remedies['anew']}"
    )
