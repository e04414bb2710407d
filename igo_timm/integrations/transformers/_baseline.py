"""The baseline run that TrainingArguments stand for: its epochs, its length and its steps."""

import math
import sys
import warnings
from typing import Any, NamedTuple

from transformers import TrainingArguments

from igo_timm._checks import check_number
from igo_timm._errors import IGOError
from igo_timm.integrations.transformers._checkpoint import Checkpoint
from igo_timm.integrations.transformers._data import TrainingData, epoch_length
from igo_timm.integrations.transformers._setup import scheduler_type, warmup_setting
from igo_timm.optim._driver import LoopDescription
from igo_timm.plan._config import IGOConfig, with_settings
from igo_timm.plan._make_plan import make_plan
from igo_timm.plan._timeline import Limits, Timeline

_REMEDIES = {
    "batch_size": "make per_device_train_batch_size x gradient_accumulation_steps x processes {value}",
    "lr": "set learning_rate={value}",
    "optimizer": "use the optimizer {value}",
    "dataset_length": "give it the train_dataset of {value} samples that it had, or ignore_data_skip=True",
    "seed": "set seed={value}, or ignore_data_skip=True",
    **dict.fromkeys(("total_samples", "epoch_samples"), "set max_steps and num_train_epochs as they were"),
    "warmup_samples": "set warmup_steps as it was",
    "anew": "load its model, and leave resume_from_checkpoint out",
}


class Layout(NamedTuple):
    """Records how a run first split its batch over processes, so that it can resume on another split.

    Attributes:
        round_size: One micro-batch on every process.
        padded: Whether an epoch is filled up to whole rounds with its first samples, as Accelerate does.
        first_release: The run began under version 0.1.0, and keeps its rounding and its length.
    """

    round_size: int
    padded: bool
    first_release: bool = False


class Baseline:
    """Works out the length and the steps of the run that plain Trainer would make of the arguments.

    Attributes:
        num_samples: An epoch's, less what is dropped or with what pads it. A stream may have none.
        steps: The run in the steps that the arguments count, which are those of its scheduler.
        updates: The run cut into batches of today's size. Only a plan, or a resume at another batch size,
            makes these differ from `steps`.
        epochs: The most passes that the run makes through its data.
    """

    def __init__(
        self,
        config: IGOConfig,
        args: TrainingArguments,
        data: TrainingData,
        checkpoint: Checkpoint | None,
        given: bool,
    ) -> None:
        """Work out the baseline. `given` tells whether the user made the scheduler."""
        self._args, self._data, self._given, self._config = args, data, given, config
        self.data_seed = args.seed if args.data_seed is None else args.data_seed
        drop_last, padded = self._drops_and_pads()
        self._layout = layout = self._stored_layout(checkpoint, padded)
        self.num_samples = epoch_length(data.length, layout.round_size, drop_last, layout.padded)
        if self.num_samples == 0:
            raise IGOError("train_dataset is empty, or dataloader_drop_last leaves nothing of it")
        if args.max_steps <= 0:
            if data.length is None:
                raise IGOError("a train_dataset without a length needs max_steps above 0")
            check_number("num_train_epochs", args.num_train_epochs, above=0)
        self.steps = self._steps_of(data.batch_size)
        if checkpoint is not None:
            self.steps = self._steps_on_resuming(checkpoint)
        self.updates = Timeline.fixed(data.batch_size, self.steps.epoch_samples, self.steps.total_samples)
        self.epochs = -(-self.steps.total_samples // self.num_samples) if self.num_samples else sys.maxsize

    @property
    def data_settings(self) -> dict[str, Any]:
        """The settings that decide the samples and their order, which a resumed run may not change."""
        args = self._args
        older_strategy = "group_by_length" if getattr(args, "group_by_length", False) else "random"
        return {
            "seed": args.seed,
            "data_seed": self.data_seed,
            "dataset_length": self._data.length,
            "train_sampling_strategy": getattr(args, "train_sampling_strategy", older_strategy),
        }

    def describe(
        self, config: IGOConfig, scheduler: Any, lr: float, limits: Limits
    ) -> tuple[IGOConfig, LoopDescription]:
        """Return the settings and the description of this run that a `Driver` takes."""
        args = self._args
        sched = f"{scheduler_type(args)}, warm-up {warmup_setting(args):g} {args.lr_scheduler_kwargs or ''}"
        named = None if self._given else sched.strip()
        return config, self._loop(limits)._replace(scheduler=scheduler, clock=self.steps, sched=named)

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint must store for a run on another split to have the same baseline."""
        steps = {"step_size": self.steps.first_batch, "warmup_steps": warmup_setting(self._args)}
        return {"layout": self._layout._asdict(), "steps": steps}

    def _loop(self, limits: Limits) -> LoopDescription:
        """Describe Trainer's loop to a driver, as far as both kinds of run agree."""
        # The batch sizes keep to the first run's rounds, as long as today's batch is made of whole ones.
        can_recut = limits.finest == self._data.processes
        if can_recut and self._data.batch_size % self._layout.round_size == 0:
            limits = limits._replace(multiple=self._layout.round_size)
        return LoopDescription(
            self.updates,
            limits,
            fixed=self.data_settings,
            remedies=_REMEDIES,
            logs=self._args.process_index == 0,
            discards_gradients=True,
        )

    def _drops_and_pads(self) -> tuple[bool, bool]:
        """Return whether an epoch's short last round is dropped, and whether it is filled up."""
        return self._data.drop_last, self._data.padded

    def _steps_on_resuming(self, checkpoint: Checkpoint) -> Timeline:
        """Return the steps that the arguments count in a resumed run: today's, or the first run's.

        The user who lost half their machines changes the batch alone, and means the same run.
        """
        args, stored = self._args, checkpoint.steps()
        if not stored:
            return self.steps
        first_runs = self._steps_of(stored["step_size"])
        if args.max_steps > 0:
            same_length = first_runs.total_samples == stored["total_samples"]
        else:
            same_length = not self._given  # A scheduler that the user made counts today's steps.
        same_counts = same_length and stored["warmup_steps"] in (None, warmup_setting(args))
        return first_runs if same_counts or stored["batch_size"] == self._data.batch_size else self.steps

    def _stored_layout(self, checkpoint: Checkpoint | None, padded: bool) -> Layout:
        """Return the layout of the run that saved the checkpoint, or today's for a new run."""
        args, saved = self._args, checkpoint.scheduler if checkpoint else {}
        own = self._data.round_size
        if checkpoint is None or "layout" in saved:
            return Layout(**saved["layout"]) if saved else Layout(own, padded)
        ours = "igo" in saved
        if ours and self._config.batch_multiple is None and args.dataloader_drop_last:
            return Layout(saved["igo"]["batch_multiple"] or own, False, first_release=True)
        first = (checkpoint.state.train_batch_size or args.train_batch_size) * own // args.train_batch_size
        return Layout(
            own if self._data.batch_size % first else first, padded and not ours, first_release=ours
        )

    def _steps_of(self, batch: int) -> Timeline:
        """Return the updates that Trainer would make of the arguments, at this batch size."""
        args = self._args
        epoch = self.num_samples or int(args.max_steps) * batch
        per_epoch = -(-epoch // batch)
        steps = int(args.max_steps) if args.max_steps > 0 else math.ceil(args.num_train_epochs * per_epoch)
        epochs, rest = divmod(steps, per_epoch)
        return Timeline.fixed(batch, epoch, epochs * epoch + rest * batch)


class PaperBaseline(Baseline):
    """Works out a run's length under the paper's methods, whose stages divide samples and not batches."""

    def describe(
        self, config: IGOConfig, scheduler: Any, lr: float, limits: Limits
    ) -> tuple[IGOConfig, LoopDescription]:
        """Return the config and the loop's description that a `Driver` needs to run the paper's method.

        This also settles the run's total samples and its warm-up. The plan replaces `scheduler`.
        """
        args, epoch, batch_size = self._args, self.num_samples, self._data.batch_size
        loop = self._loop(limits)
        has_no_multiple = config.batch_multiple is None
        default_rounding = has_no_multiple and not self._layout.first_release
        holds_a_batch = epoch is None or epoch >= batch_size
        if (default_rounding and holds_a_batch) or (has_no_multiple and args.dataloader_drop_last):
            config = with_settings(config, batch_multiple=loop.limits.multiple)
        unit = loop.limits.multiple if args.dataloader_drop_last or default_rounding else 1
        total = self._total_samples(unit)

        with warnings.catch_warnings(action="ignore"):  # The run's own plan warns.
            plan = make_plan(config, lr=lr, total_samples=total, batch_size=batch_size, num_samples=epoch)
        if epoch and total > epoch and 0 < 2 * (total % epoch) < plan[-1].batch_size:
            total -= total % epoch  # So few would be an update of their own: the last, and the noisiest.
        first = plan[0].batch_size
        warmup = (args.get_warmup_steps(math.ceil(total / first)) * first, 0.0)
        self.updates = Timeline.fixed(batch_size, epoch or total, total)
        return config, loop._replace(baseline=self.updates, limits=Limits(), warmup=warmup)

    def _total_samples(self, unit: int) -> int:
        """Return the run's length, with a part of an epoch rounded up to a multiple of `unit`."""
        args, epoch = self._args, self.num_samples
        if epoch and args.max_steps <= 0:
            epochs, rest = divmod(max(1, math.ceil(round(args.num_train_epochs * epoch, 6))), epoch)
            return epochs * epoch + min(epoch, math.ceil(rest / unit) * unit)
        if epoch and self._layout.first_release:
            return args.max_steps * min(self._data.batch_size, epoch)
        return self.steps.total_samples

    def _drops_and_pads(self) -> tuple[bool, bool]:
        data = self._data
        drops = data.drop_last or (data.is_stream and self._args.dataloader_drop_last)
        return drops, data.padded and self._config.batch_multiple is None

    def _steps_on_resuming(self, checkpoint: Checkpoint) -> Timeline:
        """Keep today's steps, and refuse a checkpoint of plain Trainer, which has no plan to go on with."""
        if "igo" not in checkpoint.scheduler:
            raise IGOError(
                f"{checkpoint.folder} holds no plan, as another trainer saved it; resume it with "
                f'IGOConfig(method="trade") or a batch_schedule, or load its model and start a new run'
            )
        return self.steps
