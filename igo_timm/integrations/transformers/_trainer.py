"""Transformers' Trainer, with a batch size that changes during the run."""

import contextlib
import logging
import math
import sys
import time
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import TrainOutput, has_length

from igo_timm._checks import check_whole
from igo_timm._errors import IGOError
from igo_timm._seeding import generators_kept, reseed
from igo_timm.integrations.transformers import _checks as checks
from igo_timm.integrations.transformers import _engines as engines
from igo_timm.integrations.transformers._baseline import Baseline, Source
from igo_timm.integrations.transformers._batches import (
    CALLBACKS,
    Batches,
    IndexedBatches,
    MicroBatchSize,
    StreamedBatches,
    StreamEnded,
)
from igo_timm.integrations.transformers._checkpoint import (
    GUARD,
    Checkpoint,
    last_whole_checkpoint,
    save_guard,
)
from igo_timm.integrations.transformers._gradient import BaselineGradient, Gradient, MeanGradient, replaced
from igo_timm.integrations.transformers._intervals import AVERAGES, INTERVALS, counting_baseline_steps
from igo_timm.integrations.transformers._loss_unit import LossCounter, LossUnit, check_loss_unit
from igo_timm.integrations.transformers._setup import (
    card_settings,
    check_config,
    check_optimizer,
    choose_optimizer,
    remarks,
)
from igo_timm.optim._baseline_rates import groups_kept
from igo_timm.optim._driver import Driver
from igo_timm.optim._groups import config_of, starting_point
from igo_timm.optim._link import innermost, warn_of_adam_settings
from igo_timm.optim._rates import current_rates
from igo_timm.plan._config import IGOConfig
from igo_timm.plan._plan import Plan, Stage
from igo_timm.plan._run_schedule import RunSchedule
from igo_timm.plan._timeline import Update
from igo_timm.report._plan import course_text, plot_course

logger = logging.getLogger(__name__)


class _Run(NamedTuple):
    baseline: Baseline
    driver: Driver
    batches: Batches


class IGOTrainer(Trainer):
    """A `Trainer` whose batch size changes during the run. See docs/transformers.md.

    The starting batch, the starting rate, the warm-up and the run's length come from `TrainingArguments`.
    To combine it with another trainer, list it first: `class IGOSFTTrainer(IGOTrainer, SFTTrainer)`.

    Args:
        igo: Which batch sizes to take. Every argument not named here is the base trainer's.
        loss_unit: What a loss of your own is the mean over: `"token"` (labels other than -100), `"sample"`,
            or a function from a micro-batch's inputs to its count. Only the paper's methods need it.
        max_per_device_train_batch_size: The micro-batch grows with the batch, up to this size.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        checks.check_bases(cls, IGOTrainer)

    def __init__(
        self,
        *args: Any,
        igo: IGOConfig | None = None,
        loss_unit: LossUnit = None,
        max_per_device_train_batch_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        checks.check_private_methods()
        self._igo_config = check_config(igo)
        self._igo_loss_unit = check_loss_unit(loss_unit)
        self._igo_micro_batch_limit = max_per_device_train_batch_size
        self._igo_given_scheduler: Any = None
        self._igo_checkpoint: Checkpoint | None = None
        self._igo_run: _Run | None = None
        self._igo_gradient: Gradient | None = None
        self._igo_stage: Stage | None = None
        self._igo_samples_run = 0
        self._igo_clock_start: float | None = None
        self._igo_remarks: set[str] = set()
        super().__init__(*args, **kwargs)
        self._igo_check()
        if loss_unit is not None and not self._igo_config.sets_rates:
            warnings.warn(
                "loss_unit has no effect under your own schedule: Trainer weights the loss.", stacklevel=2
            )

    @property
    def plan(self) -> Plan:
        """The stages of the current or last run. Before any run, those that `train()` would follow."""
        return self._igo_course().plan

    def print_plan(self, figure: str | Path | None = None) -> None:
        """Show the plan, before training or after. With a path such as plan.png, draw it there too."""
        course = self._igo_course()
        if self.is_world_process_zero():
            print(course_text(course), *remarks(self.args, course), sep="\n")
            if figure is not None:
                plot_course(course, figure)

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any
    ) -> TrainOutput:
        """With True, the run resumes from the last checkpoint that was saved whole."""
        if resume_from_checkpoint is True:
            resume_from_checkpoint = last_whole_checkpoint(str(self.args.output_dir))
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Optimizer:
        with replaced(self, optimizer_cls_and_kwargs=choose_optimizer(self._igo_config, self)):
            return super().create_optimizer(*args, **kwargs)

    def create_scheduler(self, num_training_steps: int, optimizer: Optimizer | None = None) -> Any:
        """The baseline's scheduler, or the plan's. The run's length comes from `args` alone."""
        run = self._igo_run if self.is_in_train else None
        # Under DeepSpeed, Trainer has made another optimizer since it asked for the run's length.
        if run is None or innermost(run.driver.optimizer) is not innermost(self.optimizer):
            run = self._igo_prepare(self.get_train_dataloader())
        self._igo_run = run if self.is_in_train else self._igo_run
        self.lr_scheduler: Any = run.driver.scheduler
        self._created_lr_scheduler = self._igo_given_scheduler is None
        return self.lr_scheduler

    def set_initial_training_values(
        self, args: TrainingArguments, dataloader: DataLoader
    ) -> tuple[int, int, int, int, int, int | None, int]:
        """Make the plan, and give Trainer the run's real number of updates."""
        self._igo_check()
        if self.is_deepspeed_enabled:  # Each run gets a new one.
            self.optimizer = None
        self._igo_run = baseline, driver, batches = self._igo_prepare(dataloader)
        course, timeline = driver.course, driver.course.timeline
        engines.check_cuda_graphs(self, map(batches.count_rounds, timeline.kinds()))
        self._igo_stage = self._igo_gradient = self._igo_clock_start = None
        self._igo_samples_run = 0
        if self.is_world_process_zero():
            warn_of_adam_settings(self._igo_optimizer(), "leave optimizer out of IGOConfig")
            for remark in (course.headline, *course.plan.notes, *remarks(args, course)):
                if remark not in self._igo_remarks:
                    self._igo_remarks.add(remark)
                    logger.warning(remark)
        total, epoch_size = timeline.total_samples, timeline.epoch_samples
        first_batch = course.baseline.first_batch
        epochs = math.ceil(total / epoch_size) if baseline.num_samples else sys.maxsize
        first_epoch = math.ceil(epoch_size / first_batch)
        return epochs, first_epoch, epoch_size, total, first_batch, None, timeline.total_updates

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Add the progress to a run's logs, and the last update's stage to those of the training loss."""
        if "loss" in logs and self._igo_stage is not None:
            for name in ("stage", "momentum", "batch_size", "delta"):
                logs[f"igo/{name}"] = getattr(self._igo_stage, name)
        if logs.get("train_runtime"):  # Trainer's figure takes all updates to be of one size.
            logs["train_samples_per_second"] = round(self._igo_samples_run / logs["train_runtime"], 3)
        elif self.is_in_train and self._igo_run is not None:
            logs["igo/samples"], logs["igo/seconds"] = self._igo_progress()
        super().log(logs, start_time)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """A checkpoint's state marks it as whole, so that goes first where one is about to be replaced."""
        if _internal_call and output_dir and self.is_in_train and self.args.should_save:
            Path(output_dir, TRAINER_STATE_NAME).unlink(missing_ok=True)
        super().save_model(output_dir, _internal_call)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Trainer's card would name the schedule and optimizer in `args`, which did not run."""
        driver = self._igo_run and self._igo_run.driver
        ran = card_settings(self._igo_config, self.args, driver.course, driver.lr) if driver else {}
        with replaced(self.args, **ran):
            super().create_model_card(*args, **kwargs)

    def _igo_check(self) -> None:
        checks.check_settings(self)
        if self._igo_micro_batch_limit is not None:
            least = self.args.per_device_train_batch_size
            check_whole("max_per_device_train_batch_size", self._igo_micro_batch_limit, at_least=least)
        if not self._created_lr_scheduler:
            if self.lr_scheduler is not None and self._igo_config.sets_rates:
                raise IGOError(
                    "the plan replaces the scheduler; give optimizers=(optimizer, None), or keep yours with "
                    'IGOConfig(method="trade") or a batch_schedule'
                )
            self._igo_given_scheduler = self.lr_scheduler

    def _igo_optimizer(self) -> Optimizer:
        if self.optimizer is None:
            engines.reshard(self)
            self.create_optimizer()
        optimizer = innermost(self.optimizer) if self.is_deepspeed_enabled else self.optimizer
        return check_optimizer(self._igo_config, optimizer)

    def _igo_course(self) -> RunSchedule:
        if self._igo_run is not None:
            return self._igo_run.driver.course
        self._igo_check()
        kept = contextlib.nullcontext() if self.optimizer is None else groups_kept(self.optimizer)
        with replaced(self, optimizer=self.optimizer, _igo_checkpoint=None), kept:
            return self._igo_prepare(self.get_train_dataloader(), preview=True).driver.course

    def _igo_prepare(self, loader: DataLoader, preview: bool = False) -> _Run:
        """Trainer's loader is never run. It lends its data set and collator, less the unused columns."""
        args, dataset = self.args, self.train_dataset
        micro = MicroBatchSize(
            # auto_find_batch_size lowers this one, and leaves the plan's starting batch as it is.
            self.get_total_train_batch_size(args) // (args.gradient_accumulation_steps * args.world_size),
            (self._igo_micro_batch_limit or args.train_batch_size) // args.train_batch_size,
        )
        if isinstance(dataset, IterableDataset):
            length = len(dataset) if has_length(dataset) else None
            baseline, driver = self._igo_plan(Source(length, drop_last=False, padded=False), preview)
            batches = StreamedBatches(
                baseline, driver.course.timeline, args, micro, dataset, loader.collate_fn
            )
            return _Run(baseline, driver, batches)
        sampler: Any = self._get_train_sampler(loader.dataset)
        if sampler is None:
            sampler = range(self.num_examples(loader))
        if self._igo_checkpoint is not None:
            self._igo_checkpoint.check_order(args, sampler)
        padded = args.world_size > 1 and self.accelerator.even_batches
        baseline, driver = self._igo_plan(Source(len(sampler), args.dataloader_drop_last, padded), preview)
        run = (baseline, driver.course.timeline, args, micro, loader.dataset, loader.collate_fn)
        return _Run(baseline, driver, IndexedBatches(*run, sampler))

    def _igo_plan(self, source: Source, preview: bool) -> tuple[Baseline, Driver]:
        optimizer = self._igo_optimizer()
        checkpoint, scheduler = self._igo_checkpoint, self._igo_given_scheduler
        config, lr = starting_point(optimizer, config_of(optimizer, self._igo_config))
        baseline = Baseline(config, self.args, source, checkpoint, given=scheduler is not None)
        if not config.sets_rates:
            with replaced(self, lr_scheduler=scheduler, _created_lr_scheduler=False):
                scheduler = super().create_scheduler(baseline.steps.total_updates)
        past = None
        if checkpoint is not None:
            past = checkpoint.past(self.args, baseline.steps, baseline.num_samples, config.sets_rates)
        return baseline, Driver(optimizer, *baseline.loop(scheduler, lr), past, preview=preview)

    def _igo_progress(self) -> tuple[int, float]:
        """The samples and seconds of the run so far, with those before a resume."""
        samples = self._igo_course().timeline.start_of(self.state.global_step)
        before = self._igo_checkpoint.scheduler.get("seconds", 0.0) if self._igo_checkpoint else 0.0
        since = 0.0 if self._igo_clock_start is None else time.monotonic() - self._igo_clock_start
        return samples, round(before + since, 3)

    def _inner_training_loop(  # type: ignore[override]
        self, batch_size: int | None = None, *, resume_from_checkpoint: str | None = None, **kwargs: Any
    ) -> TrainOutput:
        """The plan depends on the checkpoint, which Trainer names only after it has asked for the length."""
        self._igo_checkpoint = None if resume_from_checkpoint is None else Checkpoint(resume_from_checkpoint)

        def check_own_loop(optimizer: Optimizer, *_: Any) -> None:
            # Before FSDP loads a state, it makes room for it by a step at a rate of zero.
            ours = optimizer is innermost(self.optimizer)
            if self._igo_gradient is None and ours and any(current_rates(optimizer)):
                raise checks.unsupported_version("a training loop that calls _run_epoch")

        # Another Trainer in this process takes its order from torch's last seed.
        with generators_kept(torch.device("cpu")), register_optimizer_step_pre_hook(check_own_loop):
            return super()._inner_training_loop(
                batch_size, resume_from_checkpoint=resume_from_checkpoint, **kwargs
            )

    def _init_training_state(
        self,
        max_steps: int,
        num_update_steps_per_epoch: int,
        num_train_epochs: int,
        resume_from_checkpoint: str | None,
        trial: Any,
    ) -> tuple[int, int]:
        super()._init_training_state(
            max_steps, num_update_steps_per_epoch, num_train_epochs, resume_from_checkpoint, trial
        )
        assert self._igo_run is not None
        baseline, driver, _ = self._igo_run
        if not driver.course.sets_rates and resume_from_checkpoint is None:
            self.state.compute_steps(self.args, baseline.steps.total_updates)
        # Trainer divides the updates done by an epoch's updates, and those differ from epoch to epoch.
        return int(self.state.epoch), 0

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        assert self._igo_run is not None
        (baseline, driver, _), (samples, seconds) = self._igo_run, self._igo_progress()
        state = {"igo": driver.state_dict(samples), "seconds": seconds} | baseline.state_dict() | GUARD
        with replaced(self, lr_scheduler=SimpleNamespace(state_dict=lambda: state)):
            super()._save_optimizer_and_scheduler(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """The driver has read the scheduler's file, and brings the scheduler to its place."""
        with replaced(self, lr_scheduler=SimpleNamespace(load_state_dict=lambda _: None)):
            super()._load_optimizer_and_scheduler(checkpoint)

    def _save_rng_state(self, output_dir: str) -> None:
        save_guard(output_dir, self.args)

    def _run_epoch(  # type: ignore[override]
        self,
        *,
        model: nn.Module,
        epoch: int,
        trial: Any,
        ignore_keys_for_eval: Any,
        start_time: float,
        **_: Any,
    ) -> None:
        """Trainer's own loop ends an update by a fixed count of micro-batches, so it cannot be reused."""
        checks.check_private_attributes(self)
        assert self._igo_run is not None
        baseline, driver, batches = self._igo_run
        course = driver.course
        if self._igo_gradient is None:
            self._igo_gradient = self._igo_make_gradient(model, course, batches)
            self._igo_clock_start = time.monotonic()
        gradient, micro_batches, grad_norm, lr = self._igo_gradient, None, None, None
        # Under the paper's methods there is no baseline to keep the intervals of.
        counting = (
            (AVERAGES, course.baseline) if course.sets_rates else (AVERAGES | INTERVALS, baseline.steps)
        )

        def log_save_evaluate() -> None:
            self._maybe_log_save_evaluate(
                tr_loss=self._tr_loss,
                grad_norm=grad_norm,
                model=model,
                trial=trial,
                epoch=epoch,
                ignore_keys_for_eval=ignore_keys_for_eval,
                start_time=start_time,
                learning_rate=lr,
            )

        for update in course.timeline.updates(course.timeline.start_of(self.state.global_step)):
            if micro_batches is None:
                micro_batches = batches.open_epoch(update)
            self._igo_begin(driver, update)
            try:
                loss = gradient.accumulate(update, micro_batches, batches.count_rounds(update))
            except StreamEnded:
                warnings.warn(
                    f"The stream ended for good, so training stops after {update.start:,} of "
                    f"{course.timeline.total_samples:,} samples. To finish the schedule, lower max_steps to "
                    f"the stream's length.",
                    stacklevel=2,
                )
                model.zero_grad()
                self.control.should_training_stop = True
                break
            grad_norm, lr = self._igo_finish(model, driver, update, loss)
            epochs_done = int(self.state.epoch)
            self.state.epoch = batches.epoch_after(update)
            with counting_baseline_steps(self.callback_handler.callbacks, *counting, update):
                self._igo_call("on_step_end")
            log_save_evaluate()
            if self.control.should_training_stop or int(self.state.epoch) > epochs_done:
                break
            if self.control.should_epoch_stop:
                raise IGOError("a callback set should_epoch_stop, but a plan cannot skip samples")
        else:
            self.control.should_training_stop = True
        self._igo_call("on_epoch_end")
        log_save_evaluate()
        if self.control.should_training_stop:
            batches.close()
            driver.end()
            self._igo_gradient = None

    def _igo_make_gradient(self, model: nn.Module, course: RunSchedule, batches: Batches) -> Gradient:
        shared = (self, model, course.baseline, batches.micro)
        if course.sets_rates:
            return MeanGradient(*shared, LossCounter(self, model, self._igo_loss_unit))
        return BaselineGradient(*shared)

    def _igo_begin(self, driver: Driver, update: Update) -> None:
        driver.begin(update)
        vars(self.state)["igo_growth"] = driver.course.growth(update)
        reseed(self.args.seed, CALLBACKS, update.number, self.args.process_index, device=self.args.device)
        self._igo_call("on_step_begin")

    def _igo_finish(
        self, model: nn.Module, driver: Driver, update: Update, loss: Tensor
    ) -> tuple[Tensor, float]:
        """Clip, step and count the update. Returns the gradient's norm before clipping, and the rate used."""
        if self.args.logging_nan_inf_filter and not torch.isfinite(loss):
            loss = self._tr_loss / max(1, self.state.global_step - self._globalstep_last_logged)
        self._tr_loss += loss
        limit = self.args.max_grad_norm if self.args.max_grad_norm > 0 else math.inf
        parameters = list(model.parameters())  # In a small model, finding them costs as much as using them.
        grad_norm = self.accelerator.clip_grad_norm_(parameters, limit)
        self._igo_call("on_pre_optimizer_step")
        self.optimizer.step()  # type: ignore[union-attr]
        self._igo_call("on_optimizer_step")
        self._igo_stage, lr = driver.stage(update), driver.rates_used()[0]
        driver.end(update)
        for parameter in parameters:
            parameter.grad = None
        self.state.global_step += 1
        self._igo_samples_run += update.size
        return grad_norm, lr

    def _igo_call(self, event: str) -> None:
        self.control = getattr(self.callback_handler, event)(self.args, self.state, self.control)
