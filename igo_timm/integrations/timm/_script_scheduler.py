"""The scheduler that changes the batch size in timm's train.py."""

import dataclasses
import math
import warnings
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
from igo_timm.plan._config import IGOConfig
from igo_timm.plan._noise import with_igo
from igo_timm.plan._plan import plan_differences
from igo_timm.plan._resume_state import STATE_KEY, ResumeState
from igo_timm.plan._timeline import Timeline, Update
from igo_timm.report._plan import schedule_text

# A restored optimizer overrides these flags, so a resumed run that changed one would silently ignore it.
_RESTORED_FLAGS = ("lr", "momentum", "weight_decay")
_PLAN_FLAGS = ("epochs", "warmup_epochs", "warmup_lr")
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
    """

    def __init__(
        self, optimizer: Optimizer, users: Scheduler | None, run: ScriptRun, epochs: int, options: Any
    ) -> None:
        """Plan the run, resume it if the optimizer was restored, and open its first epoch.

        Args:
            optimizer: The script's optimizer.
            users: The scheduler that timm's factory made, or None where the paper's plan replaces it.
            run: The script's `args` and batches.
            epochs: The run's length.
            options: The arguments of timm's scheduler factory.
        """
        check_whole("--epochs", epochs)
        # timm's constructor is left out: it would overwrite the rates of the user's scheduler.
        self.optimizer, self._run, self._epochs, self._users = optimizer, run, epochs, users
        self.t_in_epochs = users.t_in_epochs if users else options["step_on_epochs"]
        self._started, self._announced = False, 0
        self._clip_grad = getattr(run.args, "clip_grad", None)  # As the user set it.
        self._hidden_rates: list[float] | None = None
        self._ahead: Iterator[Update] = iter(())
        self._optimizer_steps = self._told = 0  # In this epoch: the steps, and the calls of `step_update`.
        config = run.checked(_typed_config(optimizer, run.args), epochs)
        resume_state, self._records = take_script_state(optimizer)
        self._has_own_state = resume_state is not None

        inner = innermost(optimizer)
        inner.register_step_pre_hook(self._before_update)  # Before the rescaling, which reads the rates.
        self.driver = Driver(optimizer, config, self._loop(config, options), preview=True)
        inner.register_step_post_hook(self._after_update)
        inner.register_state_dict_post_hook(self._store)
        self._epoch = self._resume(resume_state)
        run_schedule = self.driver.run_schedule
        run.check_compiling(run_schedule.timeline.batches)
        if getattr(run.args, "model_ema", False) and run_schedule.timeline.batches.sizes != (
            run.first_batch,
        ):
            self._keep_horizon(find_ema(run.args))
        if (request := plan_request(optimizer)) is not None:
            request.refusal = None
        run.log("\n".join([schedule_text(run_schedule), *run.notes(run_schedule)]))
        self._open(self._epoch)

    def step(self, epoch: float, metric: float | None = None) -> None:
        """Start `epoch`. The script calls this after each epoch, and once when it resumes."""
        if epoch != math.floor(epoch):
            return
        self._hide_rates()
        run_schedule = self.driver.run_schedule
        # The script starts at another epoch than our state says, as when it resumes from a plain checkpoint.
        joins = not self._started and epoch != self._epoch
        if not run_schedule.sets_rates and (
            joins or epoch * self._run.epoch_samples < run_schedule.timeline.origin[1]
        ):
            self._join(int(epoch))
        if self._users is not None and watches_metric(self._users):
            self._users.step(int(epoch), metric)
        self._recorded()
        self._open(int(epoch))

    def step_update(self, num_updates: int, metric: float | None = None) -> None:
        """Prepare the next update. The script calls this after each one."""
        if not self._started and metric is None and num_updates % self._run.first_updates == 0:
            self.step(num_updates // self._run.first_updates)  # How --sched-on-updates resumes.
            return
        self._hide_rates()
        self._started, self._told = True, self._told + 1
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

    def _loop(self, config: IGOConfig, options: Any) -> LoopDescription:
        """Describe the script's loop to the driver."""
        run, args = self._run, self._run.args
        total = self._epochs * run.epoch_samples
        fixed = {name: getattr(args, name, None) for name in _RESTORED_FLAGS}
        opt = getattr(args, "opt", "")
        fixed["opt"] = opt if config.sets_rates else with_igo(opt)
        if config.sets_rates:
            fixed |= {"epochs": self._epochs} | {name: options[name] for name in _PLAN_FLAGS[1:]}
        warmup = (options["warmup_epochs"] * run.epoch_samples, options["warmup_lr"])
        return LoopDescription(
            Timeline.fixed(run.first_batch, run.epoch_samples, total),
            run.limits,
            self._users,
            Timeline.fixed(run.epoch_samples, run.epoch_samples, total) if self.t_in_epochs else None,
            warmup if config.sets_rates else (0, 0.0),
            fixed,
            None if config.sets_rates else str(options["sched"]),
            _REMEDIES,
            getattr(args, "rank", 0) == 0,
            discards_gradients=True,
        )

    def _resume(self, resume_state: ResumeState | None) -> int:
        """Go on from a checkpoint's state, and return the first epoch to run, or 0 if that is unknown."""
        args, run_schedule = self._run.args, self.driver.run_schedule
        if resume_state is None:
            resumed = getattr(args, "resume", "") and not getattr(args, "no_resume_opt", False)
            if resumed and run_schedule.sets_rates and innermost(self.optimizer).state:
                warnings.warn(
                    "The checkpoint was not made under a plan, so the run joins this plan part of the way "
                    "through. To run all of it from those weights, use --initial-checkpoint in place of "
                    "--resume.",
                    stacklevel=2,
                )
            return 0
        if resume_state.followed_a_plan:  # Its batches may round otherwise, on other processes or data.
            derived = {"epoch_samples", "total_samples", "warmup_samples"}
            settings = {name: value for name, value in resume_state.settings.items() if name not in derived}
            self.driver.plan_from(
                dataclasses.replace(resume_state, settings=settings, plan=None, migrated=True)
            )
            if resume_state.plan and (changes := plan_differences(resume_state.plan, run_schedule.plan)):
                warnings.warn(
                    f"This script, micro-batch and data set round the batch sizes otherwise than the "
                    f"checkpoint's did, so the run goes on under a plan that differs: "
                    f"{'; '.join(map(str, changes))}.",
                    stacklevel=2,
                )
            return 0
        resume_state = resume_state.on_epochs_of(self._run.epoch_samples)
        if getattr(args, "start_epoch", None) is not None:
            resume_state = dataclasses.replace(
                resume_state, position=args.start_epoch * self._run.epoch_samples
            )
        self.driver.plan_from(resume_state)
        return resume_state.position // self._run.epoch_samples

    def _join(self, epoch: int) -> None:
        """Plan the run from `epoch` on, taking the epochs before it for those of a plain run."""
        run, earlier_batch = self._run, None
        if getattr(run.args, "resume", "") and not self._has_own_state:
            earlier_batch = checkpoint_batch_size(run.args.resume)
        total = self._epochs * run.epoch_samples
        earlier = Timeline.fixed(earlier_batch or run.first_batch, run.epoch_samples, total)
        self.driver.plan_from(ResumeState.of_baseline(earlier, min(epoch * run.epoch_samples, total)))
        run.log(self.driver.run_schedule.headline)

    def _open(self, epoch: int) -> None:
        """Set the script's accumulation for `epoch`, and prepare that epoch's first update."""
        self._epoch, self._optimizer_steps, self._told = epoch, 0, 0
        if epoch >= self._epochs:  # Another run on these `args` must start from the user's value.
            self.driver.end()
            self._run.args.grad_accum_steps = self._run.first_steps
            self._scale_clipping(1.0)
            return
        self._ahead = self.driver.run_schedule.timeline.epoch(epoch)
        self._begin(next(self._ahead))
        self._run.args.grad_accum_steps = self._update.batch_size // self._run.micro_batch

    def _begin(self, update: Update) -> None:
        self._update = update
        self.driver.begin(update)
        self._scale_clipping(self.driver.clip_factor())

    def _scale_clipping(self, factor: float) -> None:
        """Set `--clip-grad` to `factor` times the user's value. The script reads it anew for each update."""
        if self._clip_grad is not None:
            self._run.args.clip_grad = self._clip_grad * factor

    def _before_update(self, *_: Any) -> None:
        """Before each optimizer step, check that the script follows us, and log a new batch size."""
        if self._hidden_rates is not None:
            self._hide_rates()
            if not self._told and not self.driver.run_schedule.sets_rates:
                raise IGOError(f"the script must call scheduler.step_update after each update; {SUPPORTED}")
        self._started = True
        self._optimizer_steps += 1
        self._run.check_pace(self.driver.run_schedule.timeline, self._epoch, self._optimizer_steps)
        if (batch := self._update.batch_size) != self._announced:
            self._announced, micro_batch = batch, self._run.micro_batch
            parts = f"{batch // micro_batch} x {micro_batch}"
            self._run.log(f"From epoch {self._epoch} the batch is {batch} ({parts}); epochs count from 0.")

    def _after_update(self, *_: Any) -> None:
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
        saved["param_groups"][0][STATE_KEY] = self.driver.state_dict(done) | {"epochs": self._recorded()}
        if shown:
            self._show_rates()

    def _recorded(self) -> list[dict[str, int]]:
        """Record this epoch's batch size, updates and samples, and return all epochs' records."""
        if self._told:
            counts = {
                "batch_size": self._update.batch_size,
                "updates": self._told,
                "samples": self._run.epoch_samples,
            }
            self._records = [row for row in self._records if row["epoch"] < self._epoch]
            self._records.append({"epoch": self._epoch, **counts})
        return list(self._records)

    def _keep_horizon(self, ema: Any) -> None:
        """Make the EMA average over as many samples as in the baseline run, and warm up by samples."""
        baseline_decay = ema.get_decay

        def get_decay(step: int | None = None) -> float:
            update, run_schedule = self._update, self.driver.run_schedule
            if step is not None and update.batch_size != self._run.first_batch:
                step = run_schedule.baseline.count_before(update.end)
            return baseline_decay(step) ** run_schedule.growth(update)

        ema.get_decay = get_decay


def _typed_config(optimizer: Optimizer, args: Any) -> IGOConfig:
    """Read the run's config. QHM's `nu` and `variant` come from `args`: a checkpoint overwrites them."""
    typed = (getattr(args, "opt_kwargs", None) or {}) if isinstance(innermost(optimizer), QHM) else {}
    return config_of(optimizer, **{name: typed[name] for name in ("nu", "variant") if name in typed})
