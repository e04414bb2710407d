"""Planning a trainer's run: its baseline, its batch sizes, and where its micro-batches will come from."""

import contextlib
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch.optim import Optimizer

from igo_timm._errors import IGOError
from igo_timm._seeding import generators_kept
from igo_timm.integrations.transformers import _checks as checks
from igo_timm.integrations.transformers import _engines as engines
from igo_timm.integrations.transformers._checkpoint import Checkpoint
from igo_timm.integrations.transformers._choices import RunChoices
from igo_timm.integrations.transformers._data import TrainingData
from igo_timm.integrations.transformers._patching import replaced
from igo_timm.integrations.transformers._recut import RecutDataset, RecutStream
from igo_timm.integrations.transformers._setup import check_named_optimizer
from igo_timm.integrations.transformers._source import MicroBatchSource, Place, TrainerLoaderSource
from igo_timm.integrations.transformers._weights import Weights
from igo_timm.optim._baseline_rates import groups_kept
from igo_timm.optim._driver import Driver
from igo_timm.optim._groups import config_of, starting_point
from igo_timm.optim._link import innermost
from igo_timm.plan._config import with_settings
from igo_timm.plan._run_schedule import RunSchedule


class Planner:
    """Plans one run of a trainer, in the order in which Trainer makes its loader, optimizer and scheduler.

    Attributes:
        choices: What this kind of run does differently from the other.
        config: The run's settings, with those that came with the optimizer.
        data: The trainer's loader.
        baseline: The run that Trainer would make.
    """

    def __init__(self, trainer: Any, choices: RunChoices, loader: Any, checkpoint: Checkpoint | None) -> None:
        self._trainer, self.choices, self._checkpoint = trainer, choices, checkpoint
        self._micro_batch_limit = choices.config.max_per_device_train_batch_size
        self.config = with_settings(choices.config, max_per_device_train_batch_size=None)
        if trainer.optimizer is not None:
            self.config = config_of(trainer.optimizer, self.config)
        self.data = TrainingData(trainer, loader)
        choices.check_data(trainer, self.data)
        given = checks.has_given_scheduler(trainer)
        self.baseline = choices.baseline_type(self.config, trainer.args, self.data, checkpoint, given)

    def drive(self, optimizer: Optimizer, scheduler: Any, preview: bool = False) -> Driver:
        """Decide the batch sizes, and return the driver that sets this optimizer's rates."""
        trainer, baseline = self._trainer, self.baseline
        bare = optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer
        optimizer = check_named_optimizer(
            self.config, innermost(optimizer) if trainer.is_deepspeed_enabled else bare
        )
        config, lr = starting_point(optimizer, config_of(optimizer, self.config))
        resume_state = None
        if self._checkpoint is not None:
            resume_state = self._checkpoint.resume_state(
                trainer.args, self.data, baseline.steps, baseline.data_settings
            )
        config, loop = baseline.describe(config, scheduler, lr, checks.batch_limits(trainer, self.data))
        return Driver(optimizer, config, loop, resume_state, preview=preview)

    def weights(self, run_schedule: RunSchedule) -> Weights:
        """Return the rule by which the micro-batches' losses count."""
        return self.choices.weights(self._trainer, self.data, self.baseline.updates, run_schedule.timeline)

    def source(
        self, run_schedule: RunSchedule, weights: Weights, position: int, place: Place
    ) -> MicroBatchSource:
        """Return the source of the micro-batches from sample `position` on, which is at `place`."""
        trainer, data, baseline, timeline = self._trainer, self.data, self.baseline, run_schedule.timeline
        obstacle, reason = (
            checks.recutting_obstacle(trainer, data),
            self._reason_to_recut(run_schedule, position, place),
        )
        # The loader's last batch of a stream may be short.
        prefers_recut = weights.needs_full_batches and data.is_stream and not obstacle
        source: MicroBatchSource
        if reason is None and not prefers_recut:
            source = TrainerLoaderSource(trainer, data, weights, baseline, position, place)
        elif obstacle:
            raise IGOError(
                f"{reason}, so the data would have to be cut anew, which is impossible with {obstacle}"
            )
        else:
            if (
                data.sampler is not None
                and place.read
                and place.read != (position - 1) % timeline.epoch_samples + 1
            ):
                raise IGOError(
                    f"{reason}, so the data would have to be cut anew, but this run's epochs have differed "
                    f"in length; keep the batch sizes that it had, or set ignore_data_skip=True"
                )
            if data.stream_parts > 1 and place.read and not place.recut:
                raise IGOError(
                    f"{reason}, so the stream would have to be cut anew, but each process has read its own "
                    f"shards of it; keep the batch sizes that it had, or set ignore_data_skip=True"
                )
            kind = RecutStream if data.is_stream else RecutDataset
            source = kind(trainer, data, weights, baseline, timeline, self._micro_batch_limit, place)
            source.start(position)
        engines.check_cuda_graphs(trainer, map(source.count_rounds, timeline.kinds()))
        return source

    def _reason_to_recut(self, run_schedule: RunSchedule, position: int, place: Place) -> str | None:
        """Say why the trainer's loader cannot feed the rest of this run, if it cannot."""
        data, timeline = self.data, run_schedule.timeline
        unit = checks.batch_limits(self._trainer, data).multiple
        ahead = [update for update in timeline.kinds() if update.start >= timeline.origin[1]]
        micro_batch = data.round_size // data.processes
        grows = (self._micro_batch_limit or 0) >= 2 * micro_batch
        for update in ahead:
            if update.batch_size % unit and update.size < timeline.epoch_samples:
                return f"a batch of {update.batch_size:,} is not a multiple of {unit:,}"
            if update.start % timeline.epoch_samples % unit:
                return f"the update at sample {update.start:,} does not start on a multiple of {unit:,}"
            if grows and update.batch_size > data.batch_size:
                return "max_per_device_train_batch_size lets the micro-batch grow"
        if data.loaded_round != data.round_size:
            return "auto_find_batch_size has shrunk the micro-batch"
        if timeline.total_samples % timeline.epoch_samples % data.round_size:
            return "the run ends within a micro-batch"
        uneven_processes = (
            data.sampler is not None and (data.loaded_samples or 0) % data.round_size and data.processes > 1
        )
        if self.baseline.num_samples != data.loaded_samples or uneven_processes:
            return "the epochs are not padded or cut short as the data loader's are"
        if place.recut or place.read % data.round_size:
            return "the checkpoint was saved with other micro-batches"
        return None


def preview(trainer: Any, choices: RunChoices) -> RunSchedule:
    """Return the schedule that `train()` would follow, or raise what it would. The trainer stays as it is."""
    choices.check_trainer(trainer)
    given = trainer.lr_scheduler if checks.has_given_scheduler(trainer) else None
    with contextlib.ExitStack() as stack:
        stack.enter_context(generators_kept(torch.device("cpu")))
        stack.enter_context(
            replaced(trainer, optimizer=trainer.optimizer, lr_scheduler=given, _created_lr_scheduler=False)
        )
        planner = Planner(trainer, choices, trainer.get_train_dataloader(), None)
        if trainer.optimizer is None:
            engines.reshard(trainer)
            trainer.create_optimizer()
        stack.enter_context(groups_kept(trainer.optimizer))
        steps = planner.baseline.steps.total_updates
        if "scheduler" in engines.deepspeed_config(trainer):
            trainer.lr_scheduler = engines.preview_deepspeed_scheduler(trainer, trainer.optimizer, steps)
        else:
            choices.create_scheduler(
                lambda: trainer.create_scheduler(num_training_steps=steps, optimizer=trainer.optimizer)
            )
        run_schedule = planner.drive(trainer.optimizer, trainer.lr_scheduler, preview=True).run_schedule
        planner.source(run_schedule, planner.weights(run_schedule), 0, Place())
    return run_schedule
