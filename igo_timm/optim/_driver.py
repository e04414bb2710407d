"""The driver, through which every training loop follows a run's schedule and stores its place in it."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch.optim import Optimizer

from igo_timm._errors import IGOError
from igo_timm.optim._families import OptimizerFamily
from igo_timm.optim._groups import starting_point
from igo_timm.optim._link import innermost, stepping_optimizers
from igo_timm.optim._migration import upgrade_optimizer
from igo_timm.optim._rate_sources import PaperRates, RateSource, UserRates
from igo_timm.optim._rescaling import Rescaling, rescale_state
from igo_timm.plan._config import DEFAULT_GROWTH, IGOConfig, RunKind
from igo_timm.plan._plan import Difference, Stage, primitives
from igo_timm.plan._resume_state import ResumeState
from igo_timm.plan._timeline import Limits, Timeline, Update

_logger = logging.getLogger(__name__)
# These settings mostly change because another has. An error names them only if no other has changed.
_EFFECTS = ("epoch_samples", "total_samples", "warmup_samples", "stages", "batch_multiple", "nu", "sched")


class LoopDescription(NamedTuple):
    """What the driver must know of a training loop in order to plan a run for it.

    Attributes:
        baseline: The updates that the loop would make at its starting batch.
        limits: The batch sizes that it can make.
        scheduler: The user's learning-rate scheduler, in any form that `BaselineRates` takes.
        clock: The run cut into that scheduler's steps, if they are not the baseline's updates.
        warmup: For the paper's methods, the warm-up's samples and its first rate.
        fixed: The loop's own settings that a resumed run may not change, such as the seed.
        sched: A name for the scheduler's settings, where the loop made the scheduler.
        remedies: The advice that an error gives when a resume is refused. Under a setting's name is how to
            set it back to `{value}`. Under "" is the same for any other `{name}`. Under "anew" is how to
            start another run from the checkpoint's weights.
        logs: Whether this process is the one that logs.
        discards_gradients: Whether the loop drops the gradients after each step, unread. A rescaled step then
            saves the pass that would put them back as they were.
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
    """Plans a run's updates, and sets the optimizer up for each of them.

    For each update of `run_schedule.timeline`, a training loop calls `begin`, computes the gradient, clips
    it by `clip_factor`, calls `optimizer.step()`, and then `end`. A checkpoint stores `state_dict`. To
    resume, the loop calls `plan_from`, and `restore` once the optimizer's state is loaded too.

    Args:
        optimizer: The run's optimizer, at its starting rates.
        config: The settings. What the optimizer decides, such as the momentum, is read from it.
        loop: What the training loop says of itself.
        resume_state: A checkpoint's state, which is given to `plan_from`.
        preview: Whether to forecast the rates even where the run does not need that, so as to show them.

    Attributes:
        run_schedule: The run's schedule.

    >>> import torch
    >>> optimizer = torch.optim.AdamW([torch.zeros(1)])
    >>> cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)
    >>> loop = LoopDescription(Timeline.fixed(32, 32_000, 32_000), scheduler=cosine)
    >>> Driver(optimizer, IGOConfig(method="trade"), loop).run_schedule.headline
    '1,000 updates become 561; the batch grows from 32 to 128'
    """

    def __init__(
        self,
        optimizer: Optimizer,
        config: IGOConfig,
        loop: LoopDescription,
        resume_state: ResumeState | None = None,
        *,
        preview: bool = False,
    ) -> None:
        config.refuse_trainer_settings()
        self.optimizer, self._loop, self._preview = optimizer, loop, preview
        self._config, lr = starting_point(optimizer, config)
        self._first_groups = [dict(group, params=None) for group in optimizer.param_groups]
        self._rescalings: list[Rescaling] = []  # A wrapper of Muon and AdamW has one for each.
        if config.rescales:
            self._rescalings = [
                Rescaling.of(part, family, restores_gradients=not loop.discards_gradients)
                for part, family in self._families(config.noise_model)
            ]
        source = PaperRates if config.kind is RunKind.PLAN else UserRates
        self._rates: RateSource = source(optimizer, self._config, loop, lr)
        self.plan_from(resume_state)

    @property
    def lr(self) -> float:
        """The run's starting learning rate, in its fastest group."""
        return self._rates.lr

    @property
    def scheduler(self) -> Any:
        """The scheduler that sets the learning rates: the user's, or ours."""
        return self._rates.scheduler

    def begin(self, update: Update) -> None:
        """Prepare the optimizer for an update: set its learning rates, and the rescaling of its step."""
        self.restore()  # For a loop that cannot tell when its user loads the optimizer.
        self._begin(update.start, self.run_schedule.counted_samples(update))

    def begin_whole(self, update: Update, position: int) -> None:
        """Set the learning rates as for a full batch at `position`, so that they can be logged."""
        self._begin(position, update.batch_size)

    def end(self, update: Update | None = None, *, skipped: bool = False) -> None:
        """Finish an update: stop rescaling, and move the scheduler to the update's last sample.

        Args:
            update: The update that has run. Without one, the rates stay as they are.
            skipped: Whether a loss scaler skipped its step, in a loop that then skips its scheduler's too.
                The user's scheduler stays one step behind from here on.
        """
        for rescaling in self._rescalings:
            rescaling.set(1.0)
        if update is not None:
            if skipped:
                self._rates.skip(update)
            self.move_to(update.end)

    def move_to(self, position: int) -> None:
        """Set the optimizer's learning rates to those that are due after `position` samples, unrescaled."""
        self._rates.move_to(position)

    def clip_factor(self) -> float:
        """Return the factor for the clipping threshold of the update that has begun.

        It is 1/√k where the step is rescaled, since a mean over k batches has 1/√k of the noise, and else 1.
        """
        return self._rescalings[0].clip_factor if self._rescalings else 1.0

    def scale_gradients_for_clipping(self) -> None:
        """Divide the gradients by `clip_factor()`, so that code which keeps its threshold clips rightly.

        This is for a loop whose threshold we cannot reach. Call it once for an update, after its last
        backward pass, and do not also use `clip_factor`. The step takes the factor out again.
        """
        for rescaling in self._rescalings:
            rescaling.scale_gradients_for_clipping()

    def rates_used(self) -> list[float]:
        """Return each group's learning rate in a step that is taken now, with its rescaling."""
        factors = {
            id(group): rescaling.rate_factor(group)
            for rescaling in self._rescalings
            for group in rescaling.optimizer.param_groups
        }
        return [float(group["lr"]) * factors.get(id(group), 1) for group in self.optimizer.param_groups]

    def stage(self, update: Update, rates_used: list[float] | None = None) -> Stage:
        """Return the current update's learning rate, momentum, batch size and noise, for the logs.

        Under one of the paper's methods, the rate is the plan's, without its warm-up. With the `rates_used`
        that an update had, this can describe it after it has ended.
        """
        return self._rates.stage(self.run_schedule, update, lambda: max(rates_used or self.rates_used()))

    def state_dict(self, position: int) -> dict[str, Any]:
        """Return what a checkpoint must store of the run after `position` samples."""
        if self._to_restore is not None:  # Nothing has run since it was loaded.
            return self._to_restore.to_dict()
        return ResumeState(
            position=position,
            updates=self.run_schedule.timeline.count_before(position),
            batches=self.run_schedule.timeline.batches,
            settings=self._settings,
            plan=self.run_schedule.binding_plan,
            default_growth=self._default_growth,
            rescaled_to=self.run_schedule.rescaled_to if self._rescalings else None,
            rates=self._rates.state_dict(),
        ).to_dict()

    def plan_from(self, resume_state: ResumeState | None) -> None:
        """Plan the run, or what a checkpoint has left of it, and refuse settings that it cannot go on under.

        This is the first half of resuming. The optimizer's state may be loaded before or after it.
        """
        rate_power = self._rescalings[0].family.rule.rate_power if self._rescalings else None
        run_schedule = self._rates.plan(resume_state, rate_power, preview=self._preview)
        batch_changes = run_schedule.timeline.batches != run_schedule.baseline.batches
        if batch_changes:
            for rescaling in self._rescalings:
                rescaling.family.check_length(run_schedule.baseline.total_updates)
        settings = self._settings_to_store()
        if resume_state is not None:
            fixed = {"optimizer", *self._loop.fixed}
            if changes := resume_state.refused_changes(settings, run_schedule.binding_plan, fixed):
                raise _refusal(changes, self._loop.remedies)
        self.run_schedule, self._settings = run_schedule, settings
        self._default_growth = resume_state.default_growth if resume_state else DEFAULT_GROWTH
        # A plan's rates follow from the position alone, so they leave nothing to restore.
        self._to_restore = resume_state if run_schedule.binding_plan is None else None

    def restore(self) -> None:
        """Fit the loaded optimizer and the scheduler to the checkpoint that `plan_from` was given.

        This is the second half of resuming. It does nothing without a checkpoint, or if it was done already.
        """
        resume_state, self._to_restore = self._to_restore, None
        if resume_state is None:
            return
        upgrade_optimizer(self.optimizer, resume_state, self._first_groups)
        self._fit_optimizer_state(resume_state)
        same_scheduler = all(change.name != "sched" for change in resume_state.changes(self._settings))
        self._rates.restore(resume_state, same_scheduler=same_scheduler)
        self._log_changes(resume_state)

    def _fit_optimizer_state(self, resume_state: ResumeState) -> None:
        """Rescale the optimizer's running averages if a resume turns the rescaling of steps on or off."""
        rescaled_before, rescales_now = bool(resume_state.rescaled_to), bool(self._rescalings)
        if not resume_state.position or rescaled_before == rescales_now:
            return
        # The state holds the noise of a batch of `before`, and will now be fed that of `now`.
        if resume_state.rescaled_to:
            before = resume_state.rescaled_to
            now = self.run_schedule.timeline.batches.at(resume_state.position)
            noise_model = resume_state.settings["noise_model"]
        else:
            before, now = resume_state.last_batch, self.run_schedule.rescaled_to
            noise_model = self._config.noise_model
        for part, family in self._families(noise_model):
            rescale_state(part, family, before / now)

    def _log_changes(self, resume_state: ResumeState) -> None:
        """Log which settings differ from the checkpoint's, and how the batch and the rate change."""
        changes = resume_state.noted_changes(self._settings)
        update = next(self.run_schedule.timeline.updates(resume_state.position), None)
        if not (changes and update and resume_state.position and self._loop.logs):
            return
        self._begin(update.start, self.run_schedule.counted_samples(update))
        rate = f"is {max(self.rates_used()):.4g}"
        if resume_state.rates:
            last_rate = max(resume_state.rates["lr"])
            if resume_state.rescaled_to:
                _, family = self._families(resume_state.settings["noise_model"])[0]
                last_rate *= (resume_state.last_batch / resume_state.rescaled_to) ** family.rule.rate_power
            rate = f"goes from {last_rate:.4g} to {max(self.rates_used()):.4g}"
        self.end()
        total = self.run_schedule.timeline.total_samples
        _logger.warning(
            f"Resuming after {resume_state.position:,} of {total:,} samples: "
            f"{'; '.join(map(str, changes))}. The batch goes from {resume_state.last_batch:,} to "
            f"{update.batch_size:,}, and the learning rate {rate}."
        )

    def _begin(self, position: int, samples: float) -> None:
        """Set the learning rates for `position`, and rescale the next step for a batch of `samples`."""
        self.move_to(position)
        if self._rescalings:
            groups = innermost(self.optimizer).param_groups
            peaks = dict(zip(map(id, groups), self.run_schedule.peaks, strict=False))
            for rescaling in self._rescalings:
                rescaling.set(samples / self.run_schedule.rescaled_to, peaks, self._config.batch_boost)

    def _families(self, noise_model: str | None) -> list[tuple[Optimizer, OptimizerFamily]]:
        """Pair each optimizer that takes a step, which is usually just one, with its family."""
        return [(part, OptimizerFamily(part, noise_model)) for part in stepping_optimizers(self.optimizer)]

    def _settings_to_store(self) -> dict[str, Any]:
        """Gather every setting that the run depends on, for a resumed run to compare with its own."""
        loop = self._loop
        of_the_loop = {
            "batch_size": loop.baseline.first_batch,
            "num_samples": None,
            "lr": self.lr,
            "sched": loop.sched or self._rates.description,
            "epoch_samples": loop.baseline.epoch_samples,
            "total_samples": loop.baseline.total_samples,
            "warmup_samples": loop.warmup[0],
            "warmup_lr": loop.warmup[1],
        }
        return primitives(dataclasses.asdict(self._config.resolved()) | of_the_loop | dict(loop.fixed))


def _refusal(changes: list[Difference], remedies: Mapping[str, str]) -> IGOError:
    """Build the error for a resume under changed settings, which says how to set each of them back."""
    remedies = {"": "set {name}={value}", "anew": "load only its weights", **remedies}
    changes = [change for change in changes if change.name not in _EFFECTS] or changes
    steps = []
    for name, before, _ in changes:
        if name.isidentifier():  # A difference such as "lr in stage 3" is no setting.
            remedy = "leave {name} out" if before is None else remedies.get(name, remedies[""])
            steps.append(remedy.format(name=name, value=before))
    return IGOError(
        f"cannot resume from this checkpoint: {'; '.join(map(str, changes))}. To go on, "
        f"{', and '.join(dict.fromkeys(steps)) or 'restore the settings that it was made with'}. "
        f"To start another run from it, {remedies['anew']}"
    )
