"""The baseline run that TrainingArguments stand for: its epochs, its length and its steps."""

import math
import warnings
from typing import Any, NamedTuple

from transformers import TrainingArguments

from igo_timm._checks import check_number
from igo_timm._errors import IGOError
from igo_timm.integrations.transformers._checkpoint import Checkpoint
from igo_timm.integrations.transformers._setup import scheduler_type
from igo_timm.optim._driver import LoopDescription
from igo_timm.plan._config import IGOConfig, with_settings
from igo_timm.plan._make_plan import make_plan
from igo_timm.plan._timeline import Limits, Timeline

_REMEDIES = {
    "batch_size": "make per_device_train_batch_size x gradient_accumulation_steps x processes {value}",
    "lr": "set learning_rate={value}",
    "optimizer": "use the optimizer {value}",
    "dataset_length": "give it the train_dataset of {value} samples that it had",
    **dict.fromkeys(("total_samples", "epoch_samples"), "set max_steps and num_train_epochs as they were"),
    "warmup_samples": "set warmup_steps as it was",
    "anew": "load its model, and leave resume_from_checkpoint out",
}


class Source(NamedTuple):
    """The data's length, if it has one, and what Trainer's loader does with an epoch's last round."""

    length: int | None
    drop_last: bool
    padded: bool


class Layout(NamedTuple):
    """What a run's first split over processes decided. It is stored, so that another split may resume.

    Attributes:
        round_size: One micro-batch on every process.
        padded: Whether an epoch is filled up to whole rounds with its first samples, as Accelerate does.
        first_release: The run began under version 0.1.0, and keeps its rounding and its length.
    """

    round_size: int
    padded: bool
    first_release: bool = False


class Baseline:
    """Trainer's run, as far as the arguments and a checkpoint describe it.

    Attributes:
        num_samples: An epoch's, less what is dropped or with what pads it. A stream may have none.
        steps: The run in the steps that the arguments count, which are those of its scheduler.
    """

    def __init__(
        self,
        config: IGOConfig,
        args: TrainingArguments,
        source: Source,
        checkpoint: Checkpoint | None,
        given: bool,
    ) -> None:
        """`given` tells whether the user made the scheduler."""
        self._args, self._length, self._given, self.config = args, source.length, given, config
        self.batch_size = args.train_batch_size * args.world_size * args.gradient_accumulation_steps
        self.data_seed = args.seed if args.data_seed is None else args.data_seed
        if config.sets_rates:
            source = Source(
                source.length, args.dataloader_drop_last, source.padded and config.batch_multiple is None
            )
        self._layout = layout = self._stored_layout(checkpoint, source.padded)
        self.num_samples = length = source.length
        if length and (source.drop_last or layout.padded):
            rounding = math.floor if source.drop_last else math.ceil
            self.num_samples = rounding(length / layout.round_size) * layout.round_size
        if self.num_samples == 0:
            raise IGOError("train_dataset is empty, or dataloader_drop_last leaves nothing of it")
        if args.max_steps <= 0:
            if length is None:
                raise IGOError("a train_dataset without a length needs max_steps above 0")
            check_number("num_train_epochs", args.num_train_epochs, above=0)
        self.steps = self._steps_of(self.batch_size)
        if checkpoint is not None and not config.sets_rates and (stored := checkpoint.steps()):
            # The user who lost half their machines changes the batch alone, and means the same run.
            kept = self._steps_of(stored["step_size"])
            same_length = kept.total_samples == stored["total_samples"] if args.max_steps > 0 else not given
            same_counts = same_length and stored["warmup_steps"] in (None, args.warmup_steps)
            self.steps = kept if same_counts or stored["batch_size"] == self.batch_size else self.steps

    def loop(self, scheduler: Any, lr: float) -> tuple[IGOConfig, LoopDescription]:
        args, config, steps = self._args, self.config, self.steps
        fits = self.batch_size % self._layout.round_size == 0
        limits = Limits(
            self._layout.round_size if fits else args.train_batch_size * args.world_size, args.world_size
        )
        fixed: dict[str, Any] = {
            "seed": args.seed,
            "data_seed": self.data_seed,
            "dataset_length": self._length,
        }
        fixed["train_sampling_strategy"] = args.train_sampling_strategy
        baseline = Timeline.fixed(self.batch_size, steps.epoch_samples, steps.total_samples)
        loop = LoopDescription(
            baseline, limits, fixed=fixed, remedies=_REMEDIES, logs=args.process_index == 0
        )
        if not config.sets_rates:
            sched = f"{scheduler_type(args)}, warm-up {args.warmup_steps:g} {args.lr_scheduler_kwargs or ''}"
            named = None if self._given else sched.strip()
            return config, loop._replace(scheduler=scheduler, clock=steps, sched=named)
        return self._for_a_plan(loop, lr)

    def state_dict(self) -> dict[str, Any]:
        steps = {"step_size": self.steps.first_batch, "warmup_steps": self._args.warmup_steps}
        return {"layout": self._layout._asdict(), "steps": steps}

    def _for_a_plan(self, loop: LoopDescription, lr: float) -> tuple[IGOConfig, LoopDescription]:
        """A plan's stages divide the samples, so its length need not be whole batches."""
        args, epoch, config = self._args, self.num_samples, self.config
        default_rounding = config.batch_multiple is None and not self._layout.first_release
        holds_a_batch = epoch is None or epoch >= self.batch_size
        if (default_rounding and holds_a_batch) or (
            config.batch_multiple is None and args.dataloader_drop_last
        ):
            config = with_settings(config, batch_multiple=loop.limits.multiple)
        total = self.steps.total_samples
        if args.max_steps > 0 and epoch and self._layout.first_release:
            total = args.max_steps * min(self.batch_size, epoch)
        elif args.max_steps <= 0 and epoch:
            epochs, rest = divmod(max(1, math.ceil(round(args.num_train_epochs * epoch, 6))), epoch)
            unit = loop.limits.multiple if args.dataloader_drop_last or default_rounding else 1
            total = epochs * epoch + min(epoch, math.ceil(rest / unit) * unit)
        with warnings.catch_warnings(action="ignore"):  # The run's own plan warns.
            plan = make_plan(
                config, lr=lr, total_samples=total, batch_size=self.batch_size, num_samples=epoch
            )
        if epoch and total > epoch and 0 < 2 * (total % epoch) < plan[-1].batch_size:
            total -= total % epoch  # So few would be an update of their own: the last, and the noisiest.
        first = plan[0].batch_size
        warmup = (args.get_warmup_steps(math.ceil(total / first)) * first, 0.0)
        baseline = Timeline.fixed(self.batch_size, epoch or total, total)
        return config, loop._replace(baseline=baseline, limits=Limits(), warmup=warmup)

    def _stored_layout(self, checkpoint: Checkpoint | None, padded: bool) -> Layout:
        args, saved = self._args, checkpoint.scheduler if checkpoint else {}
        own = args.train_batch_size * args.world_size
        if checkpoint is None or "layout" in saved:
            return Layout(**saved["layout"]) if saved else Layout(own, padded)
        ours = "igo" in saved
        if ours and self.config.batch_multiple is None and args.dataloader_drop_last:
            return Layout(saved["igo"]["batch_multiple"] or own, False, first_release=True)
        first = (checkpoint.state.train_batch_size or args.train_batch_size) * args.world_size
        return Layout(own if self.batch_size % first else first, padded and not ours, first_release=ours)

    def _steps_of(self, batch: int) -> Timeline:
        """The updates that Trainer makes of these arguments."""
        args = self._args
        epoch = self.num_samples or int(args.max_steps) * batch
        per_epoch = -(-epoch // batch)
        steps = int(args.max_steps) if args.max_steps > 0 else math.ceil(args.num_train_epochs * per_epoch)
        epochs, rest = divmod(steps, per_epoch)
        return Timeline.fixed(batch, epoch, epochs * epoch + rest * batch)
