"""The schedulers that change the batch size in timm's train.py.

The script saves no scheduler, so our state travels in the optimizer's first group, as primitives.
"""

import dataclasses
import math
import warnings
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

from timm.scheduler.scheduler import Scheduler
from torch.optim import Optimizer

from igo_timm._checks import check_whole, flag_of
from igo_timm._errors import IGOError
from igo_timm.integrations.timm._script import SUPPORTED, checkpoint_batch_size, find_ema
from igo_timm.integrations.timm._script_run import ScriptRun
from igo_timm.optim._baseline_rates import watches_metric
from igo_timm.optim._driver import Driver, LoopDescription
from igo_timm.optim._groups import config_of
from igo_timm.optim._link import innermost, plan_request
from igo_timm.optim._migration import take_script_state
from igo_timm.optim._qhm import QHM
from igo_timm.optim._rates import current_rates, write_rates
from igo_timm.plan._config import IGOConfig, with_settings
from igo_timm.plan._noise import with_igo
from igo_timm.plan._plan import plan_differences
from igo_timm.plan._resume_state import STATE_KEY, ResumeState
from igo_timm.plan._timeline import Timeline, Update
from igo_timm.report._plan import schedule_text

# A restored optimizer overrides these flags, so a resumed run that changed one would silently ignore it.
_RESTORED_FLAGS = ("lr", "momentum", "weight_decay")
_PLAN_FLAGS = ("epochs", "warmup_epochs", "warmup_lr")
# Settings that follow from the processes and the data, and may differ when a plan is resumed.
_LENGTHS = ("epoch_samples", "total_samples", "warmup_samples")
_REMEDIES = {
    **{name: f"give {flag_of(name)} {{value}}" for name in ("opt", *_RESTORED_FLAGS, *_PLAN_FLAGS)},
    "optimizer": "keep the optimizer",
    "batch_size": "make --batch-size x --grad-accum-steps x processes {value}",
    "": "give --opt-kwargs {name}={value}",
    "anew": "add --no-resume-opt, which takes a fresh optimizer",
}


class ScriptScheduler(Scheduler):
    """Stands in for train.py's scheduler: it sets each epoch's accumulation and each update's rates.

    It counts the script's calls of `step_update`, which come even where a loss scaler skips the step.
    The script's own `num_updates` goes backwards as accumulation grows.

    timm's factory chooses one of the two subclasses, by who sets the learning rates.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        user_scheduler: Scheduler | None,
        run: ScriptRun,
        epochs: int,
        options: Any,
    ) -> None:
        """Plan the run, resume it if the optimizer was restored, and open its first epoch.

        Args:
            optimizer: The script's optimizer.
            user_scheduler: The scheduler that timm's factory made, or None if the run follows none.
            run: The script's `args` and batches.
            epochs: The run's length.
            options: The arguments of timm's scheduler factory.
        """
        check_whole("--epochs", epochs)
        # timm's constructor is left out: it would overwrite the rates of the user's scheduler.
        self.optimizer, self._user_scheduler = optimizer, user_scheduler
        self._run, self._epochs = run, epochs
        self.t_in_epochs = user_scheduler.t_in_epochs if user_scheduler else options["step_on_epochs"]
        self._started, self._logged_batch = False, 0
        self._clip_grad = getattr(run.args, "clip_grad", None)  # As the user set it.
        self._hidden_rates: list[float] | None = None
        self._ahead: Iterator[Update] = iter(())
        self._optimizer_steps = self._step_update_calls = 0  # Both count within the epoch.
        config = _typed_config(optimizer, run.args)
        run.check_settings(config, epochs)
        resume_state, self._records = take_script_state(optimizer)
        self._has_own_state = resume_state is not None

        inner = innermost(optimizer)
        inner.register_step_pre_hook(self._before_update)  # Before the rescaling, which reads the rates.
        self.driver = self._create_driver(config, options)
        inner.register_step_post_hook(self._after_update)
        inner.register_state_dict_post_hook(self._store)
        self._epoch = self._resume(resume_state)
        run_schedule = self.driver.run_schedule
        run.check_compiling(run_schedule.timeline.batches)
        batch_changes = run_schedule.timeline.batches.sizes != (run.first_batch,)
        if batch_changes and getattr(run.args, "model_ema", False):
            self._keep_horizon(find_ema(run.args))
        if (request := plan_request(optimizer)) is not None:
            request.refusal = None
        run.log("\n".join([schedule_text(run_schedule), *self.notes()]))
        self._open(self._epoch)

    def notes(self) -> list[str]:
        """List the remarks on the run that are logged below its table."""
        return list(self._run.notes(self.driver.run_schedule))

    def step(self, epoch: float, metric: float | None = None) -> None:
        """Prepare `epoch`'s batch size and rates. The script calls this after each epoch, and on resuming."""
        if epoch != math.floor(epoch):
            return
        self._hide_rates()
        self._before_epoch(int(epoch), metric)
        self._record_epoch()
        self._open(int(epoch))

    def step_update(self, num_updates: int, metric: float | None = None) -> None:
        """Prepare the next update. The script calls this after each one."""
        if not self._started and metric is None and num_updates % self._run.first_updates == 0:
            self.step(num_updates // self._run.first_updates)  # How --sched-on-updates resumes.
            return
        self._hide_rates()
        self._started, self._step_update_calls = True, self._step_update_calls + 1
        if (update := next(self._ahead, None)) is not None:
            self._begin(update)
        else:  # The epoch is over. summary.csv gets a full batch's rate, and not a short last update's.
            self.driver.begin_whole(self._update, self._update.end - self._run.micro_batch)
            self._after_update()

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.step(state_dict["epoch"])

    def _get_lr(self, t: int) -> list[float]:
        raise NotImplementedError("the rates are those of the scheduler that this one moves")

    @abstractmethod
    def _create_driver(self, config: IGOConfig, options: Any) -> Driver:
        """Create the run's driver, from its settings and the arguments of timm's scheduler factory."""

    def _before_epoch(self, epoch: int, metric: float | None) -> None:
        """Let a subclass act before `epoch` is opened. `metric` is the score of the epoch before it."""

    def _describe_loop(self, fixed: dict[str, Any], **fields: Any) -> LoopDescription:
        """Describe the script's loop to the driver.

        Args:
            fixed: More settings that a resumed run may not change, beside the optimizer's flags.
            **fields: More fields of `LoopDescription`.
        """
        run, args = self._run, self._run.args
        total = self._epochs * run.epoch_samples
        return LoopDescription(
            Timeline.fixed(run.first_batch, run.epoch_samples, total),
            run.limits,
            scheduler=self._user_scheduler,
            clock=Timeline.fixed(run.epoch_samples, run.epoch_samples, total) if self.t_in_epochs else None,
            fixed={name: getattr(args, name, None) for name in _RESTORED_FLAGS} | fixed,
            remedies=_REMEDIES,
            logs=getattr(args, "rank", 0) == 0,
            discards_gradients=True,
            **fields,
        )

    def _resume(self, resume_state: ResumeState | None) -> int:
        """Plan the run from a checkpoint's state, and return the first epoch to run, or 0 if unknown."""
        if resume_state is None:
            return 0
        if resume_state.followed_a_plan:
            self._resume_plan(resume_state)
            return 0
        epoch_samples = self._run.epoch_samples
        resume_state = resume_state.on_epochs_of(epoch_samples)
        if (start_epoch := getattr(self._run.args, "start_epoch", None)) is not None:
            resume_state = dataclasses.replace(resume_state, position=start_epoch * epoch_samples)
        self.driver.plan_from(resume_state)
        return resume_state.position // epoch_samples

    def _resume_plan(self, resume_state: ResumeState) -> None:
        """Check a checkpoint of one of the paper's methods against this run.

        Its settings must be the same. Its stages may differ, with a warning, since other processes or other
        data round the batch sizes otherwise.
        """
        settings = {name: value for name, value in resume_state.settings.items() if name not in _LENGTHS}
        self.driver.plan_from(dataclasses.replace(resume_state, settings=settings, plan=None, migrated=True))
        if resume_state.plan is None:
            return
        if changes := plan_differences(resume_state.plan, self.driver.run_schedule.plan):
            warnings.warn(
                f"This script, micro-batch and data set round the batch sizes otherwise than the "
                f"checkpoint's did, so the run goes on under a plan that differs: "
                f"{'; '.join(map(str, changes))}.",
                stacklevel=2,
            )

    def _open(self, epoch: int) -> None:
        """Set the script's gradient accumulation for `epoch`, and prepare that epoch's first update."""
        self._epoch, self._optimizer_steps, self._step_update_calls = epoch, 0, 0
        if epoch >= self._epochs:  # Another run on these `args` must start from the user's value.
            self.driver.end()
            self._run.args.grad_accum_steps = self._run.first_steps
            self._scale_clipping(1.0)
            return
        self._ahead = self.driver.run_schedule.timeline.epoch(epoch)
        self._begin(next(self._ahead))
        self._run.args.grad_accum_steps = self._update.batch_size // self._run.micro_batch

    def _begin(self, update: Update) -> None:
        """Set the learning rates, the rescaling and the script's clipping threshold for an update."""
        self._update = update
        self.driver.begin(update)
        self._scale_clipping(self.driver.clip_factor())

    def _scale_clipping(self, factor: float) -> None:
        """Set `--clip-grad` to `factor` times the user's value. The script reads it anew for each update."""
        if self._clip_grad is not None:
            self._run.args.clip_grad = self._clip_grad * factor

    def _before_update(self, *_: Any) -> None:
        """Before each optimizer step, check that the script follows us, and log a new batch size."""
        self._hide_rates()
        self._started = True
        self._optimizer_steps += 1
        self._run.check_pace(self.driver.run_schedule.timeline, self._epoch, self._optimizer_steps)
        if (batch := self._update.batch_size) != self._logged_batch:
            self._logged_batch, micro_batch = batch, self._run.micro_batch
            parts = f"{batch // micro_batch} x {micro_batch}"
            self._run.log(f"From epoch {self._epoch} the batch is {batch} ({parts}); epochs count from 0.")

    def _after_update(self, *_: Any) -> None:
        """After each optimizer step, restore `--clip-grad`, and show the script the rates that were used."""
        self._scale_clipping(1.0)  # A checkpoint stores `args`.
        self._show_rates()

    def _show_rates(self) -> None:
        """Put the rescaled rates into the groups, where the script reads them for its log."""
        if self._hidden_rates is None:
            self._hidden_rates, used = current_rates(self.optimizer), self.driver.rates_used()
            write_rates(self.optimizer, used)

    def _hide_rates(self) -> None:
        """Put back the scheduler's own rates, which `_show_rates` replaced."""
        if self._hidden_rates is not None:
            write_rates(self.optimizer, self._hidden_rates)
        self._hidden_rates = None

    def _store(self, _: Optimizer, saved: dict[str, Any]) -> None:
        """Add our state to the optimizer's `state_dict`, since the script saves no scheduler.

        The script saves before it tells us of the epoch's end, so the epoch under way counts as done.
        """
        shown = self._hidden_rates is not None
        self._hide_rates()
        for group, lr in zip(saved["param_groups"], current_rates(self.optimizer), strict=True):
            group["lr"] = lr
        done = min(self._epoch + 1, self._epochs) * self._run.epoch_samples
        saved["param_groups"][0][STATE_KEY] = self.driver.state_dict(done) | {"epochs": self._record_epoch()}
        if shown:
            self._show_rates()

    def _record_epoch(self) -> list[dict[str, int]]:
        """Record this epoch's batch size, updates and samples, and return all epochs' records."""
        if self._step_update_calls:
            counts = {
                "batch_size": self._update.batch_size,
                "updates": self._step_update_calls,
                "samples": self._run.epoch_samples,
            }
            self._records = [row for row in self._records if row["epoch"] < self._epoch]
            self._records.append({"epoch": self._epoch, **counts})
        return list(self._records)

    def _keep_horizon(self, ema: Any) -> None:
        """Adjust the weights' EMA, so that it averages over as many samples as in the baseline run."""
        baseline_decay = ema.get_decay

        def get_decay(step: int | None = None) -> float:
            update, run_schedule = self._update, self.driver.run_schedule
            if step is not None and update.batch_size != self._run.first_batch:
                step = run_schedule.baseline.count_before(update.end)
            return baseline_decay(step) ** run_schedule.growth(update)

        ema.get_decay = get_decay


class PaperScriptScheduler(ScriptScheduler):
    """The script's scheduler under one of the paper's methods, whose plan replaces timm's schedule."""

    def notes(self) -> list[str]:
        notes = super().notes()
        if warmup := getattr(self._run.args, "warmup_epochs", 0):
            notes.append(
                f"Warm-up scales the plan's lr for {warmup:g} epochs; --warmup-epochs 0 turns it off."
            )
        return notes

    def _create_driver(self, config: IGOConfig, options: Any) -> Driver:
        self._run.warn_of_idle_flags()
        warmup_epochs, warmup_lr = options["warmup_epochs"], options["warmup_lr"]
        fixed = {
            "opt": getattr(self._run.args, "opt", ""),
            "epochs": self._epochs,
            "warmup_epochs": warmup_epochs,
            "warmup_lr": warmup_lr,
        }
        loop = self._describe_loop(fixed, warmup=(warmup_epochs * self._run.epoch_samples, warmup_lr))
        return Driver(self.optimizer, with_settings(config, stages=config.stages or self._epochs), loop)

    def _resume(self, resume_state: ResumeState | None) -> int:
        args = self._run.args
        restored = getattr(args, "resume", "") and not getattr(args, "no_resume_opt", False)
        if resume_state is None and restored and innermost(self.optimizer).state:
            warnings.warn(
                "The checkpoint was not made under a plan, so the run joins this plan part of the way "
                "through. To run all of it from those weights, use --initial-checkpoint in place of "
                "--resume.",
                stacklevel=2,
            )
        return super()._resume(resume_state)


class UserScriptScheduler(ScriptScheduler):
    """The script's scheduler under the trade or a written batch schedule. It steps timm's own scheduler."""

    def _create_driver(self, config: IGOConfig, options: Any) -> Driver:
        # With or without its prefix, the name is that of the same optimizer.
        fixed = {"opt": with_igo(getattr(self._run.args, "opt", ""))}
        loop = self._describe_loop(fixed, sched=str(options["sched"]))
        return Driver(self.optimizer, config, loop, preview=True)

    def _before_epoch(self, epoch: int, metric: float | None) -> None:
        # The script may start at another epoch than our state says, as from a plain checkpoint.
        starts_elsewhere = not self._started and epoch != self._epoch
        goes_back = epoch * self._run.epoch_samples < self.driver.run_schedule.timeline.origin[1]
        if starts_elsewhere or goes_back:
            self._join(epoch)
        if self._user_scheduler is not None and watches_metric(self._user_scheduler):
            self._user_scheduler.step(epoch, metric)

    def _before_update(self, *_: Any) -> None:
        has_stepped = self._hidden_rates is not None
        if has_stepped and not self._step_update_calls:
            self._hide_rates()
            raise IGOError(f"the script must call scheduler.step_update after each update; {SUPPORTED}")
        super()._before_update()

    def _join(self, epoch: int) -> None:
        """Plan the run anew from `epoch` on, assuming that the epochs before it had a fixed batch size."""
        run, earlier_batch = self._run, None
        if getattr(run.args, "resume", "") and not self._has_own_state:
            earlier_batch = checkpoint_batch_size(run.args.resume)
        total = self._epochs * run.epoch_samples
        earlier = Timeline.fixed(earlier_batch or run.first_batch, run.epoch_samples, total)
        self.driver.plan_from(ResumeState.of_baseline(earlier, min(epoch * run.epoch_samples, total)))
        run.log(self.driver.run_schedule.headline)


def _typed_config(optimizer: Optimizer, args: Any) -> IGOConfig:
    """Build the run's config from the settings that the user typed.

    QHM's `nu` and `variant` come from `args`, since a checkpoint overwrites those in the optimizer.
    """
    typed = (getattr(args, "opt_kwargs", None) or {}) if isinstance(innermost(optimizer), QHM) else {}
    return config_of(optimizer, **{name: typed[name] for name in ("nu", "variant") if name in typed})
