"""`IGOLoader`, which changes the batch size in a user's own training loop."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from igo_timm._checks import check_choice, check_number, check_whole
from igo_timm._errors import IGOError
from igo_timm._seeding import generators_kept, own_randomness, reseed
from igo_timm.integrations.loop._replicas import Replicas
from igo_timm.integrations.loop._source import MODEL, IndexedSource, LoaderSource, UpdateShare
from igo_timm.integrations.loop._stream import StreamSource, is_stream
from igo_timm.optim._baseline_rates import watches_metric
from igo_timm.optim._driver import Driver, LoopDescription
from igo_timm.optim._groups import config_of
from igo_timm.optim._link import stepping_optimizers
from igo_timm.optim._migration import read_loader_state
from igo_timm.optim._rates import Rates
from igo_timm.plan._config import FOLLOWING_METHODS, IGOConfig
from igo_timm.plan._make_plan import DEFAULT_BATCH_SIZE
from igo_timm.plan._plan import Plan, Stage, reading
from igo_timm.plan._timeline import Timeline, Update
from igo_timm.plan._trade import Forecast

_logger = logging.getLogger(__name__)
_NEEDS_SCHEDULE = "the trade needs schedule=: your scheduler, or a function of the run's fraction"
_REMEDIES = {
    "dataset_length": "give it the data of {value} samples that it had",
    "total_samples": "set epochs as they were",
    "warmup_samples": "set warmup_epochs as it was",
    "anew": "load the model's state, and not the loader's",
}


class LoadedUpdate:
    """The data of one optimizer step, as `IGOLoader` yields it. Users do not build one themselves.

    Iterating over it gives this process's `(micro_batch, weight)` pairs, once.

    Attributes:
        number: The update's place in the run, from 0.
        start: The samples that the run has seen before it.
        size: Its samples, over all processes. For a stream, those that the stream's length promises.
        stage: The plan's stage, with `lr` (before warm-up), `momentum`, `batch_size` and `delta`.
            Under your own schedule, `lr` and `delta` are this update's own.
        growth: The number of starting batches that it stands for. Raise an EMA's decay to this power.
    """

    def __init__(
        self, update: Update, stage: Stage, growth: float, pairs: Iterator[tuple[Any, float]]
    ) -> None:
        self.number, self.start, self.size = update.number, update.start, update.size
        self.stage, self.growth = stage, growth
        self._pairs = [pairs]

    def __iter__(self) -> Iterator[tuple[Any, float]]:
        if not self._pairs:
            raise IGOError("an update's micro-batches can be read only once")
        return self._pairs.pop()  # Held by the caller's loop alone, so leaving that loop closes it.


class IGOLoader:
    """A data loader for your own loop, which changes the batch size and also stands in for the scheduler.

    Iterating over it gives one epoch's updates, and iterating over an update gives `(micro_batch, weight)`
    pairs. Multiply each micro-batch's mean loss by its weight, and step once after the last. The gradient is
    then the exact mean over the update's samples, on any number of processes.

    Where steps are rescaled to k times the starting batch, as under the trade, the gradient that you see
    after the last micro-batch is that mean times √k. It has the baseline's noise, so clip it at your usual
    threshold. Add any penalty to the loss inside the inner loop.

    Args:
        data: A DataLoader, over a data set that takes indices or over a stream with a length. A bare data set
            that takes indices is shuffled, and read without workers.
        optimizer: Any optimizer, or a wrapper that steps several.
        config: The settings, as an `IGOConfig`. The default is the paper's plan, or with a `schedule` the
            trade, which replaces part of that schedule's decay by a growing batch.
        epochs: The run's length.
        schedule: Your own learning-rate schedule, which the loader steps for you: a torch or timm scheduler,
            or a function from the run's fraction, 0 to 1, to a factor on each group's rate.
        schedule_steps: "update" or "epoch": how often your loop stepped a torch scheduler.
        model: On several processes, the model from `accelerator.prepare` or DistributedDataParallel.
        micro_batch_size: The most samples in one pass of one process. By default the DataLoader's batch size.
        warmup_epochs: The length of a linear warm-up, for the paper's methods.
        seed: Decides the order, the augmentation and dropout. By default that of the DataLoader's generator,
            or the last `torch.manual_seed`.
        **settings: Any field of `IGOConfig`, laid over `config`. The usual ones are `batch_schedule`, your
            own sizes such as "0:64 2ep:256"; `method`; `max_batch_size`; `batch_boost`; `batch_multiple`,
            which is 2 for Mixup; and `batch_size`, the starting batch over all processes, which by default is
            the DataLoader's on each. `help(IGOConfig)` lists them all.

    Attributes:
        dataset: The DataLoader's data set.
        sampler: The DataLoader's sampler, or None. The loader calls its `set_epoch`, and so may you.
        batch_sampler: The DataLoader's batch sampler, or None. Its batch size is not the run's.

    >>> import torch
    >>> from igo_timm import SHB
    >>> model = torch.nn.Linear(2, 1)
    >>> optimizer = SHB(model.parameters(), lr=0.1)
    >>> loader = IGOLoader(torch.randn(70, 2), optimizer, epochs=2, batch_size=16, stages=2)
    >>> for epoch in range(2):
    ...     for update in loader:
    ...         for batch, weight in update:
    ...             (model(batch).square().mean() * weight).backward()
    ...         optimizer.step()
    ...         optimizer.zero_grad()
    ...     print(update.stage.batch_size, update.size)
    16 22
    27 16
    """

    def __init__(
        self,
        data: Any,
        optimizer: Optimizer,
        config: IGOConfig | None = None,
        *,
        epochs: int,
        schedule: Any = None,
        schedule_steps: str | None = None,
        model: nn.Module | None = None,
        micro_batch_size: int | None = None,
        warmup_epochs: float = 0,
        seed: int | None = None,
        **settings: Any,
    ) -> None:
        check_whole("epochs", epochs)
        check_number("warmup_epochs", warmup_epochs, at_least=0, at_most=epochs)
        for name, value, least in (("micro_batch_size", micro_batch_size, 1), ("seed", seed, 0)):
            if value is not None:
                check_whole(name, value, at_least=least)
        if not hasattr(optimizer, "param_groups"):
            raise IGOError(f"IGOLoader takes the data and then the optimizer, not {type(optimizer).__name__}")
        _refuse_accumulation(data, optimizer)
        self._optimizer, self._stepping = optimizer, stepping_optimizers(optimizer)
        self._replicas = Replicas(model)
        source_class = StreamSource if is_stream(data) else IndexedSource
        source = source_class(data, self._replicas)
        if not source.epoch_samples:
            raise IGOError("the data has no samples, or with drop_last fewer than one batch")
        self._source: LoaderSource = source
        self.dataset = source.dataset
        self.sampler = getattr(data, "sampler", None)
        self.batch_sampler = getattr(data, "batch_sampler", None)

        config = config_of(optimizer, config, **settings)
        if schedule is not None:
            config = config.with_default_method("trade")
        if config.num_samples not in (None, source.epoch_samples):
            raise IGOError(f"num_samples is {config.num_samples}, but an epoch has {source.epoch_samples}")
        first, epoch = config.batch_size or source.batch_size or DEFAULT_BATCH_SIZE, source.epoch_samples
        source.configure(config, first, micro_batch_size)
        if config.sets_rates:  # One of the paper's plans takes the place of a schedule.
            _refuse_schedule(config, schedule, schedule_steps)
            limits, per_epoch = source.finest_limits(), False
        else:
            _check_schedule(config, schedule, schedule_steps, warmup_epochs)
            limits, per_epoch = source.whole_pass_limits(), _steps_each_epoch(schedule, schedule_steps)
        baseline = Timeline.fixed(first, epoch, epochs * epoch)
        clock = Timeline.fixed(epoch, epoch, epochs * epoch) if per_epoch else None
        loop = LoopDescription(
            baseline,
            limits,
            schedule,
            clock,
            (float(warmup_epochs * epoch), 0.0),
            fixed={"dataset_length": source.sampled},
            remedies=_REMEDIES,
            logs=self._replicas.rank == 0,
        )
        self._driver = Driver(optimizer, config, loop)
        _warn_of_another_length(schedule, self._driver.run_schedule.forecast, clock or baseline)
        _logger.info("\n".join([self._driver.run_schedule.headline, *self.plan.notes]))
        self._seed = self._replicas.gather(source.default_seed() if seed is None else int(seed))[0]
        self._position = 0
        self._lr_written: float | None = None
        self._begun = False

    @property
    def plan(self) -> Plan:
        """The run's stages, each with its batch size, learning rate and momentum."""
        return self._driver.run_schedule.plan

    @property
    def epoch(self) -> int:
        """The epoch of the next update, from 0. A resumed loop runs `range(loader.epoch, epochs)`."""
        return self._position // self._timeline.epoch_samples

    @property
    def total_updates(self) -> int:
        """The number of updates in the whole run."""
        return self._timeline.total_updates

    def set_epoch(self, epoch: int) -> None:
        """Do nothing, since the loader knows its epoch. A loop written for Accelerate's loader may call this.

        Args:
            epoch: Ignored.
        """

    def __len__(self) -> int:
        """Count the updates that are left in this epoch. Once it is over, that is all of the next one's."""
        return self._timeline.count_before(self._epoch_end) - self._timeline.count_before(self._position)

    def __iter__(self) -> Iterator[LoadedUpdate]:
        """Yield the updates from the current position to the end of its epoch."""
        if self._position == self._timeline.total_samples:
            raise IGOError(
                f"the plan's {self.epoch} epochs are over; loop over range(loader.epoch, {self.epoch})"
            )
        if self._position == 0 and not self._begun and any(map(_has_stepped, self._stepping)):
            warnings.warn(
                "The optimizer has stepped before, but IGOLoader starts from its first update. To resume a "
                "run, also save loader.state_dict(), and give it to loader.load_state_dict().",
                stacklevel=2,
            )
        self._replicas.check_agreement((self._position, self._timeline), "their plan or their position")
        updates = list(self._timeline.updates(self._position, self._epoch_end))
        for update, share in zip(updates, self._source.read(updates, self._seed, self.epoch), strict=False):
            self._warn_if_lr_changed()
            self._driver.begin(update)
            self._begun, self._lr_written = True, self._lr_of_ours()
            pairs = self._pairs(update, share)
            try:
                growth = self._driver.run_schedule.growth(update)
                yield LoadedUpdate(update, self._driver.stage(update), growth, pairs)
            finally:
                self._driver.end()
            if self._position != update.end:
                raise IGOError(
                    f"update {update.number} was left before its last micro-batch; "
                    f"read each to its end, with `for batch, weight in update`"
                )
            self._warn_if_lr_changed()
            self._driver.end(update)
            self._lr_written = self._lr_of_ours()
        if self._position < updates[-1].end:  # A stream's workers have dropped their last batches.
            self._position = updates[-1].end
            self._driver.end(updates[-1])
            self._lr_written = self._lr_of_ours()

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's state, for a checkpoint.

        Returns:
            The place after the last update that was read to its end, and the run's seed and schedule, in
            JSON's primitives.
        """
        own = {"position": self._position, "seed": self._seed, "order_checksum": self._source.order_checksum}
        return self._driver.state_dict(self._position) | own

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from a stored place, with that run's seed. What lies ahead follows this loader's settings.

        Args:
            state_dict: What `state_dict` returned. Under one of the paper's methods, the state of another
                plan is refused.
        """
        if not isinstance(state_dict, Mapping) or not state_dict.keys() >= {"format_version", "seed"}:
            raise IGOError("this is not the state of an IGOLoader, or it is damaged")
        resume_state = read_loader_state(state_dict, self._source.sampled - self._source.epoch_samples)
        with reading():
            position, seed, checksum = (state_dict[key] for key in ("position", "seed", "order_checksum"))
        if not resume_state.followed_a_plan:
            resume_state = resume_state.on_epochs_of(self._timeline.epoch_samples)
            position = resume_state.position
        self._driver.plan_from(resume_state)
        if self._timeline.start_of(self._timeline.count_before(position)) != position:
            raise IGOError(f"no update starts at the state's position, sample {position}")
        self._position, self._seed, self._source.order_checksum = position, seed, checksum
        self._lr_written, self._begun = None, False

    @property
    def _timeline(self) -> Timeline:
        return self._driver.run_schedule.timeline

    @property
    def _epoch_end(self) -> int:
        return (self.epoch + 1) * self._timeline.epoch_samples

    def _warn_if_lr_changed(self) -> None:
        """Warn if the loop has overwritten a learning rate that we set."""
        if self._lr_written not in (None, self._lr_of_ours()):
            warnings.warn(
                "Something changed the optimizer's lr, and IGOLoader overwrites it. Remove the loop's own "
                "scheduler, or give it as schedule= and no longer step it.",
                stacklevel=3,
            )

    def _lr_of_ours(self) -> float | None:
        """Return the first group's learning rate, so that we notice if the user's loop overwrites it.

        It is None where the user's own scheduler sets the rate, or where reading it might wait for a GPU.
        """
        lr = self._optimizer.param_groups[0]["lr"]
        return lr if isinstance(self._driver.scheduler, Rates) and not isinstance(lr, Tensor) else None

    def _pairs(self, update: Update, share: UpdateShare) -> Iterator[tuple[Any, float]]:
        """Yield an update's micro-batches and weights, and catch a misplaced `step` or `zero_grad`."""
        if self._position != update.start:
            raise IGOError(f"update {update.number} is read out of turn")
        parameters = [parameter for group in self._optimizer.param_groups for parameter in group["params"]]
        counters = (self._seed, MODEL, update.number, self._replicas.rank)
        batches = _read_between_passes(share.batches, counters)
        with ExitStack() as stack:
            stack.enter_context(own_randomness(parameters[0].device, counters))
            for optimizer in self._stepping:
                stack.enter_context(optimizer.register_step_pre_hook(_refuse_early_step))
            for index, weight in enumerate(share.weights):
                if index == 1:
                    _guard_gradient(parameters, stack)
                with self._replicas.backward_pass(syncs=index == len(share.weights) - 1):
                    yield next(batches), weight
        self._driver.scale_gradients_for_clipping()
        self._position = update.end


def _read_between_passes(batches: Iterator[Any], counters: Sequence[int]) -> Iterator[Any]:
    """Yield an update's micro-batches, and undo what reading each one does to the CPU's generators.

    Those must have just been seeded from `counters` when the first is taken.
    """
    batch = next(batches)
    reseed(*counters)  # No pass has drawn yet, and seeding again is far quicker than keeping.
    while True:
        yield batch
        with generators_kept(torch.device("cpu")):
            batch = next(batches)


def _refuse_schedule(config: IGOConfig, schedule: Any, steps: str | None) -> None:
    """Refuse `schedule` and `schedule_steps` in a run under one of the paper's methods."""
    if schedule is not None:
        raise IGOError(
            f"method {config.method} brings its own schedule; leave yours out, or use method trade"
        )
    if steps is not None:
        raise IGOError(_NEEDS_SCHEDULE)


def _check_schedule(config: IGOConfig, schedule: Any, steps: str | None, warmup_epochs: float) -> None:
    """Refuse arguments that do not fit a run under the user's own learning-rate schedule."""
    if warmup_epochs:
        raise IGOError("the warm-up is part of your schedule; leave warmup_epochs out")
    if schedule is None and (config.method in FOLLOWING_METHODS or steps is not None):
        raise IGOError(_NEEDS_SCHEDULE)
    if hasattr(schedule, "step_with_optimizer"):
        raise IGOError(
            "a prepared scheduler steps once for each process; give IGOLoader one that was not prepared, "
            "with its length in the run's updates"
        )


def _steps_each_epoch(schedule: Any, steps: str | None) -> bool:
    """Return whether the user's schedule steps once an epoch, and not once an update.

    `steps` is the user's answer. It is required where the scheduler itself does not tell.
    """
    if steps is None:
        if hasattr(schedule, "step") and not (hasattr(schedule, "t_in_epochs") or watches_metric(schedule)):
            # A wrong guess would give another schedule, without a sign.
            raise IGOError(
                'say how often your loop stepped its scheduler: schedule_steps="update" or "epoch"'
            )
        return getattr(schedule, "t_in_epochs", False)
    check_choice("schedule_steps", steps, ("update", "epoch"))
    if getattr(schedule, "t_in_epochs", steps == "epoch") != (steps == "epoch"):
        raise IGOError(f"schedule_steps={steps} contradicts the scheduler's t_in_epochs")
    return steps == "epoch"


def _warn_of_another_length(schedule: Any, forecast: Forecast | None, clock: Timeline) -> None:
    """Warn if the scheduler seems sized for a loop with another number of steps."""
    steps = clock.total_updates
    until_zero = steps
    if forecast is not None:  # A schedule that is too short mostly stays at a rate of 0 once it has ended.
        steps_over_zero = forecast.steps[forecast.rates.any(axis=1)]
        until_zero = int(steps_over_zero[-1]) + 1
    length = getattr(schedule, "T_max", None) or getattr(schedule, "total_steps", None) or until_zero
    if max(length, steps) > 1.5 * min(length, steps):
        warnings.warn(
            f"The schedule is {length:,} steps long, but the run steps it {steps:,} times. Check epochs, "
            f"schedule_steps, and that batch_size holds all of an update's samples, over all processes.",
            stacklevel=3,
        )


def _refuse_accumulation(*prepared: Any) -> None:
    """Refuse a loader or an optimizer from an Accelerator that accumulates gradients itself."""
    for part in prepared:
        if (steps := getattr(getattr(part, "gradient_state", None), "num_steps", 1)) != 1:
            raise IGOError(
                f"IGOLoader accumulates by itself; drop the Accelerator's gradient_accumulation_steps="
                f"{steps}, and give IGOLoader the whole starting batch as batch_size"
            )


def _has_stepped(optimizer: Optimizer) -> bool:
    """Return whether the optimizer has taken a step. Adagrad has a state before that, at step 0."""
    return any(state and state.get("step", 1) for state in optimizer.state.values())


def _refuse_early_step(*_: Any) -> None:
    """Raise an error, as the hook on a step that is taken before the update's last micro-batch."""
    raise IGOError("call optimizer.step() once per update, after the loop over its micro-batches")


def _guard_gradient(parameters: Sequence[Tensor], stack: ExitStack) -> None:
    """Until `stack` closes, raise if `zero_grad` drops the gradients of the earlier micro-batches."""
    watched = next((p for p in parameters if p.requires_grad and p.grad is not None), None)

    def check(_: Tensor) -> None:
        if watched is not None and watched.grad is None:
            raise IGOError("call zero_grad() once per update, outside the loop over its micro-batches")

    if watched is not None:
        stack.enter_context(watched.register_hook(check))
