"""One call of `train()`, as a guest in Trainer's own loop.

Trainer builds the baseline's loader, optimizer and scheduler as ever. For the length of the call, a few of
the trainer's public methods are wrapped, so that each step of its loop is one of our updates:

    get_train_dataloader, set_initial_training_values   an epoch has as many steps as we hand out
    create_scheduler                                    the driver moves the scheduler, not Trainer
    get_batch_samples, training_step                    an update has the micro-batches that its size needs
    log, save_model                                     logs and checkpoints gain our place in the run

This file follows Trainer's set-up, as far as `on_train_begin`. From there on, `UpdateLoop` takes its place.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch.optim import Optimizer
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from igo_timm._errors import IGOError
from igo_timm.integrations.transformers._checkpoint import OWN_FOLDER, Checkpoint
from igo_timm.integrations.transformers._checks import foreign_loop, has_given_scheduler
from igo_timm.integrations.transformers._choices import RunChoices
from igo_timm.integrations.transformers._engines import deepspeed_makes_scheduler
from igo_timm.integrations.transformers._logs import RunLog
from igo_timm.integrations.transformers._patching import replaced
from igo_timm.integrations.transformers._planning import Planner
from igo_timm.integrations.transformers._source import Place
from igo_timm.integrations.transformers._stand_ins import DrivenScheduler, EpochLoader
from igo_timm.integrations.transformers._updates import UpdateLoop
from igo_timm.optim._baseline_rates import watches_metric
from igo_timm.optim._driver import Driver


class TrainerRun(TrainerCallback):
    """Makes one call of a trainer's `train()` follow a batch schedule.

    Under `auto_find_batch_size`, Trainer makes a new attempt whenever it runs out of memory. If an earlier
    one has made updates, the next goes on from there.

    Attributes:
        loop: The updates of the last attempt, once training has begun.
    """

    _planner: Planner
    _driver: Driver

    def __init__(
        self,
        trainer: Any,
        choices: RunChoices,
        resume_from: str | None,
        announce: Callable[[Driver], None],
    ) -> None:
        """Prepare one run. `announce` is called with the run's driver when training begins."""
        self._trainer, self._choices, self._announce = trainer, choices, announce
        self._checkpoint = (
            None if resume_from is None else Checkpoint(resume_from, trainer.args.ignore_data_skip)
        )
        self._during_attempt, self._during_setup = contextlib.ExitStack(), contextlib.ExitStack()
        self._makes_scheduler = not has_given_scheduler(trainer)
        self._scheduler: DrivenScheduler | None = None
        self._trained_state: TrainerState | None = None  # That of an attempt which made updates.
        self.loop: UpdateLoop | None = None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Wrap the trainer's methods for a while. Afterwards it keeps only the run's results."""
        trainer = self._trainer
        self._choices.check_trainer(trainer)
        get_loader, set_values = trainer.get_train_dataloader, trainer.set_initial_training_values
        trainer.callback_handler.callbacks.insert(0, self)
        try:
            with replaced(
                trainer,
                get_train_dataloader=functools.partial(self._get_loader, get_loader),
                set_initial_training_values=functools.partial(self._begin_attempt, set_values),
            ):
                yield
        finally:
            self._end_attempt()
            trainer.callback_handler.remove_callback(self)

    def _get_loader(self, trainers_loader: Callable[[], Any]) -> EpochLoader:
        """Let the trainer build its loader, and return the stand-in that its loop is to hold."""
        trainer = self._trainer
        if self._checkpoint is not None and not trainer.args.auto_find_batch_size:
            # Older versions of Trainer go back to the checkpoint's micro-batch, whatever the arguments say.
            trainer._train_batch_size = trainer.args.train_batch_size
        return EpochLoader(trainers_loader())

    def _begin_attempt(
        self, trainers_values: Callable[..., Any], args: TrainingArguments, loader: Any, *others: Any
    ) -> tuple[Any, ...]:
        """Plan the baseline, and return `set_initial_training_values`' result with looser bounds.

        No epoch of ours reaches those, so that it is our updates that end Trainer's epochs.
        """
        trainer, checkpoint = self._trainer, self._checkpoint
        if not isinstance(loader, EpochLoader):
            raise foreign_loop(trainer)
        if self.loop is not None and self.loop.has_trained:
            self._check_restart()
            self._trained_state = trainer.state
        self._end_attempt()
        planner = Planner(trainer, self._choices, loader.inner, checkpoint)
        if self._trained_state is not None:  # Only the loader is new.
            planner.baseline = self._planner.baseline
        self._planner, baseline = planner, planner.baseline

        most_updates = baseline.steps.total_samples + 1 + (checkpoint.state.global_step if checkpoint else 0)
        loader.rounds = most_updates * args.gradient_accumulation_steps
        if checkpoint is not None and checkpoint.is_finished(baseline.steps):
            most_updates = 1  # Trainer then finds all its epochs done.
        # Transformers 4 and 5 agree on the places of these four: epochs, an epoch's steps and micro-batches,
        # and the run's steps. The last is the baseline's, as Trainer makes its scheduler for that many.
        values = list(trainers_values(args, loader.inner, *others))
        values[0], values[1] = baseline.epochs, most_updates
        values[5], values[6] = loader.rounds, baseline.steps.total_updates

        enter = self._during_setup.enter_context
        if deepspeed_makes_scheduler(trainer):
            prepare = functools.partial(self._prepare_deepspeed, trainer.accelerator.prepare)
            enter(replaced(trainer.accelerator, prepare=prepare))
        else:
            create = functools.partial(self._create_scheduler, trainer.create_scheduler)
            enter(replaced(trainer, create_scheduler=create))
        if checkpoint is not None:  # Trainer would skip data by its count of steps. Our source does that.
            enter(replaced(args, ignore_data_skip=True))
        return tuple(values)

    def _end_attempt(self) -> None:
        """Undo what was wrapped for this attempt, and give the trainer its real scheduler back."""
        self._during_setup.close()
        self._during_attempt.close()
        if self._scheduler is not None and self._trainer.lr_scheduler is self._scheduler:
            self._trainer.lr_scheduler = self._scheduler.inner
            self._trainer._created_lr_scheduler = self._makes_scheduler  # So the next run gets a new one.

    def _check_restart(self) -> None:
        """Refuse to go on after running out of memory, where Trainer would reset the optimizer's state."""
        trainer = self._trainer
        if self._checkpoint is not None or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
            raise IGOError(
                f"the run ran out of memory after {trainer.state.global_step:,} updates, and "
                f"auto_find_batch_size would go back to an earlier state with the trained weights; resume "
                f"the last checkpoint with a lower per_device_train_batch_size and more accumulation"
            )

    def _create_scheduler(
        self, create: Callable[..., Any], num_training_steps: int, optimizer: Any = None
    ) -> Any:
        """Let the trainer make its scheduler, unless a plan replaces it, and hand that to the driver."""
        trainer = self._trainer
        if self._trained_state is None:
            given = {} if optimizer is None else {"optimizer": optimizer}
            self._choices.create_scheduler(lambda: create(num_training_steps=num_training_steps, **given))
            self._drive(optimizer or trainer.optimizer, trainer.lr_scheduler)
        trainer.lr_scheduler = self._scheduler
        return self._scheduler

    def _prepare_deepspeed(self, prepare: Callable[..., Any], *objects: Any, **kwargs: Any) -> Any:
        """Take over the scheduler that DeepSpeed's engine has made, and would step after each update."""
        prepared = prepare(*objects, **kwargs)
        if len(objects) != 3:
            return prepared
        engine, optimizer, wrapper = prepared
        scheduler = getattr(wrapper, "scheduler", wrapper)
        self._drive(optimizer, scheduler, shown=wrapper)
        engine.lr_scheduler = DrivenScheduler(scheduler, scheduler.state_dict)
        return engine, optimizer, self._scheduler

    def _drive(self, optimizer: Optimizer, scheduler: Any, shown: Any = None) -> None:
        """Plan the run, and make the stand-in for the scheduler, or for DeepSpeed's wrapper `shown`."""
        self._driver = self._planner.drive(optimizer, scheduler)
        takes_metric = watches_metric(self._driver.scheduler)
        self._scheduler = DrivenScheduler(shown or self._driver.scheduler, self._state_dict, takes_metric)

    def _state_dict(self) -> dict[str, Any]:
        assert self.loop is not None
        return self.loop.state_dict()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        """Open the data at the run's place, now that Trainer has loaded any checkpoint."""
        trainer, checkpoint = self._trainer, self._checkpoint
        self._during_setup.close()
        if self._scheduler is None or state.global_step != (
            checkpoint.state.global_step if checkpoint else 0
        ):
            raise foreign_loop(trainer)
        run_schedule = self._driver.run_schedule
        if self.loop is not None and self._trained_state is not None:
            vars(state).update(vars(self._trained_state), train_batch_size=state.train_batch_size)
            place, log = self.loop.source.stored_place(), self.loop.log
            log.distrust_trainers_loss()
        elif checkpoint is not None:
            position = run_schedule.timeline.start_of(state.global_step)
            place = checkpoint.place(args, self._planner.data, position, run_schedule.timeline.epoch_samples)
            log = RunLog(trainer, position, checkpoint.scheduler.get("seconds", 0.0))
        else:
            place, log = Place(), RunLog(trainer, 0, 0.0)
            self._choices.set_intervals(state, args, run_schedule)
        state.max_steps = run_schedule.timeline.total_updates

        handler = trainer.callback_handler
        handler.train_dataloader, handler.lr_scheduler = self._planner.data.loader, self._scheduler.inner
        self.loop = UpdateLoop(trainer, self._planner, self._driver, log, place)
        self.loop.has_trained = self._trained_state is not None
        self._during_attempt.enter_context(self.loop.installed(in_place_of=self))
        if checkpoint is not None and checkpoint.hides_generators(args):
            # The one private method that is wrapped: where it looks, a message stops plain Trainer.
            load, folder = trainer._load_rng_state, str(Path(checkpoint.folder, OWN_FOLDER))
            self._during_attempt.enter_context(replaced(trainer, _load_rng_state=lambda _: load(folder)))
        self._announce(self._driver)
