"""The updates of a run inside Trainer's loop: where each begins and ends, and what a checkpoint stores.

Clipping, stepping, logging, evaluating and saving stay Trainer's. This is the first callback to hear of each.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME

from igo_timm._errors import IGOError
from igo_timm.integrations.transformers import _checkpoint as checkpoints
from igo_timm.integrations.transformers._checks import foreign_loop
from igo_timm.integrations.transformers._engines import clipping_scaled, deepspeed_makes_scheduler
from igo_timm.integrations.transformers._gradient import Gradient
from igo_timm.integrations.transformers._intervals import counting_baseline_steps
from igo_timm.integrations.transformers._logs import RunLog
from igo_timm.integrations.transformers._patching import replaced
from igo_timm.integrations.transformers._planning import Planner
from igo_timm.integrations.transformers._source import Place, TrainerLoaderSource
from igo_timm.integrations.transformers._stand_ins import EpochStart
from igo_timm.optim._driver import Driver
from igo_timm.optim._link import innermost
from igo_timm.plan._timeline import Update

_STEPS_TO_PEAK_MEMORY = 2  # The optimizer's state is only there from the second on.


class UpdateLoop(TrainerCallback):
    """Makes each step of Trainer's loop one update of the run's timeline.

    Attributes:
        source: Where the micro-batches come from.
        log: The run's log, which knows the samples seen.
        has_trained: Whether this call of `train()` has changed the weights.
    """

    def __init__(self, trainer: Any, planner: Planner, driver: Driver, log: RunLog, place: Place) -> None:
        """Prepare the updates from sample `log.samples` on, which is at `place` in the data."""
        self._trainer, self._planner, self._driver, self.log = trainer, planner, driver, log
        self._run_schedule, self._scheduler = driver.run_schedule, trainer.lr_scheduler
        self._weights = planner.weights(self._run_schedule)
        self.source = planner.source(self._run_schedule, self._weights, log.samples, place)
        self._has_trainers_weights = self._weights.are_trainers and isinstance(
            self.source, TrainerLoaderSource
        )
        # DeepSpeed steps within the last backward pass, so its gradient cannot be scaled afterwards.
        weighs_losses = not self._has_trainers_weights or trainer.is_deepspeed_enabled
        self._gradient = Gradient(trainer, self._weights, planner.data.accumulation, weighs_losses)
        rounds = [self.source.count_rounds(update) for update in self._run_schedule.timeline.kinds()]
        self._accumulates = max(rounds, default=1) > 1 and not trainer.is_deepspeed_enabled
        self._accumulates_later = self._accumulates and rounds[0] == 1
        self._steps_taken = 0  # By the optimizer, in this call.
        self._update: Update | None = None
        self._updates = self._run_schedule.timeline.updates(log.samples)
        self._next_update = next(self._updates, None)
        self._until_step = contextlib.ExitStack()
        self._ends_epoch = False
        self._saved_to: str | None = None
        self.has_trained = False

    @contextlib.contextmanager
    def installed(self, in_place_of: TrainerCallback) -> Iterator[None]:
        """Wrap the methods that Trainer's loop calls for a while, and take the place of another callback."""
        trainer, run_schedule = self._trainer, self._run_schedule
        callbacks = trainer.callback_handler.callbacks
        stays_baseline = self._is_baseline_until(run_schedule.timeline.total_samples)
        self.log.keeps_trainers_figures = stays_baseline and not trainer.args.auto_find_batch_size
        with contextlib.ExitStack() as stack:
            samples = functools.partial(self._get_batch_samples, trainer.get_batch_samples)
            save = functools.partial(self._save_model, trainer.save_model)
            stack.enter_context(replaced(trainer, get_batch_samples=samples, log=self.log, save_model=save))
            stack.enter_context(self._gradient.installed())
            if not stays_baseline:
                names, steps = self._planner.choices.step_counters(run_schedule, self._planner.baseline)
                stack.enter_context(counting_baseline_steps(callbacks, names, steps, self._current_update))
            stack.callback(self.source.close)
            stack.callback(self._driver.end)
            stack.enter_context(self._until_step)
            callbacks[callbacks.index(in_place_of)] = self
            try:
                yield
            finally:
                callbacks[callbacks.index(self)] = in_place_of

    def state_dict(self) -> dict[str, Any]:
        """Return what scheduler.pt holds. While the run is the baseline, plain Trainer can resume it."""
        driver, position = self._driver, self.log.samples
        place = checkpoints.place_state(self.source.stored_place(), self._planner.data, self._trainer.args)
        own = {"igo": driver.state_dict(position), "seconds": self.log.seconds, "place": place}
        trainers = driver.scheduler.state_dict() if self._is_baseline_until(position) else checkpoints.GUARD
        return trainers | own | self._planner.baseline.state_dict()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._current_update()

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._until_step.close()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        """End the update, before the other callbacks hear of it."""
        driver, update = self._driver, self._current_update()
        self._scheduler.check_steps()
        rates = driver.rates_used()
        stage = functools.partial(driver.stage, update, rates)  # Few updates are logged.
        self.log.add_update(stage, rates[0], self._gradient.losses, self._gradient.steps, update.end)
        skipped = self._trainer.accelerator.optimizer_step_was_skipped
        driver.end(update, skipped=skipped)
        self.source.finish_update()
        self._next_update = next(self._updates, None)
        state.epoch = self.source.epochs_done
        self.has_trained = True
        if not skipped:
            self._steps_taken += 1
        control.should_training_stop |= update.end >= self._run_schedule.timeline.total_samples

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        """Skip the rest of the data's pass, if it was a callback that ended the epoch."""
        self._until_step.close()
        if control.should_epoch_stop and not (self._ends_epoch or control.should_training_stop):
            if self._update is not None and self.log.samples < self._update.end:
                raise IGOError(
                    "a callback set should_epoch_stop within an update, which cannot be cut short; "
                    "set it in on_step_end"
                )
            self.source.skip_epoch()
        self._ends_epoch = False

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        """Keep plain Trainer from resuming the new checkpoint, if the run has left the baseline."""
        if self._saved_to is not None and not self._is_baseline_until(self.log.samples):
            checkpoints.guard_against_plain_trainer(self._saved_to, args)
        self._saved_to = None

    def _get_batch_samples(
        self, trainers_own: Callable[..., Any], iterator: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Stand in for `get_batch_samples`: begin the next update, or end Trainer's epoch."""
        if not isinstance(iterator, EpochStart):  # The call is our source's, or a subclass's.
            return trainers_own(iterator, *args, **kwargs)
        trainer, driver = self._trainer, self._driver
        self._check_unchanged()
        starts_epoch = iterator.is_new()
        if starts_epoch:
            self.source.begin_epoch()
        update = self._next_update
        if update is None or not self.source.has_update():
            if update is not None and starts_epoch:
                warnings.warn(
                    f"The data has ended for good, so training stops after {update.start:,} of "
                    f"{self._run_schedule.timeline.total_samples:,} samples. "
                    f"To finish the plan, lower max_steps.",
                    stacklevel=2,
                )
            self._ends_epoch = trainer.control.should_epoch_stop = True
            return [], None

        self._until_step.close()
        if self._update is None and hasattr(trainer.args, "steps_per_generation"):
            self._resume_generation(update)
        self._update = update
        self._reach_peak_memory()
        driver.begin(update)
        vars(trainer.state)["igo_growth"] = self._run_schedule.growth(update)
        if (factor := driver.clip_factor()) != 1:
            self._until_step.enter_context(clipping_scaled(trainer, factor))
        return self._gradient.fill_slots(self.source.take(update), self._weights.steps_in(update)), None

    def _reach_peak_memory(self) -> None:
        """Make the first updates take the memory that later ones will, so that a run fails early or never."""
        is_early = self._steps_taken < _STEPS_TO_PEAK_MEMORY
        self._gradient.reserves_memory = is_early and self._accumulates_later
        if self._steps_taken == _STEPS_TO_PEAK_MEMORY - 1:
            grown = self.source.take_grown_micro_batch()
            if grown is not None:
                self._gradient.rehearse(grown, accumulates=self._accumulates)

    def _check_unchanged(self) -> None:
        """Refuse to go on if a callback has changed what the run was planned for."""
        trainer = self._trainer
        same_optimizer = innermost(trainer.optimizer) is innermost(self._driver.optimizer)
        if not same_optimizer or trainer.lr_scheduler is not self._scheduler:
            raise IGOError(
                "the trainer's optimizer or scheduler was replaced during the run, and the batch sizes were "
                "planned for the first ones; add parameters with add_param_group, or start a second run"
            )
        if trainer.args.gradient_accumulation_steps != self._planner.data.accumulation:
            raise IGOError(
                "gradient_accumulation_steps was changed during the run; leave it as it is, and write the "
                'batch sizes as a batch_schedule, such as "0:1x 1ep:2x"'
            )

    def _resume_generation(self, first: Update) -> None:
        """Tell TRL's GRPO and RLOO their count of micro-batches, which they would take from the updates."""
        trainer = self._trainer
        if not self._is_baseline_until(first.start) and not trainer.args.ignore_data_skip:
            trainer._step = first.start // self._planner.data.round_size
            self._until_step.enter_context(replaced(trainer.args, ignore_data_skip=True))

    def _save_model(self, save: Callable[..., None], *given: Any, **options: Any) -> None:
        """Stand in for `save_model`, and add to a checkpoint the files that only we need."""
        args = self._trainer.args
        checkpoint = given[0] if given and options.get("_internal_call") else None  # As Trainer calls it.
        if checkpoint and args.should_save:  # A state marks a checkpoint as whole, so an old one goes first.
            Path(checkpoint, TRAINER_STATE_NAME).unlink(missing_ok=True)
        save(*given, **options)
        if checkpoint and not args.save_only_model:
            self._saved_to = checkpoint
            checkpoints.save_loader_generators(checkpoint, self.source.stored_place(), args)
            if args.should_save and deepspeed_makes_scheduler(self._trainer):
                torch.save(self.state_dict(), Path(checkpoint, SCHEDULER_NAME))

    def _current_update(self) -> Update:
        if self._update is None:  # Trainer takes a step that we did not begin.
            raise foreign_loop(self._trainer)
        return self._update

    def _is_baseline_until(self, position: int) -> bool:
        """Return whether the run is plain Trainer's, update for update, up to sample `position`."""
        run_schedule, steps = self._run_schedule, self._planner.baseline.steps
        sizes = {size for start, size in run_schedule.timeline.batches.entries if start < position}
        same_sizes = {*sizes, run_schedule.rescaled_to, run_schedule.baseline.first_batch} == {
            steps.first_batch
        }
        same_count = run_schedule.timeline.count_before(position) == steps.count_before(position)
        return self._has_trainers_weights and same_sizes and same_count
