"""`IGOLoader`: the timeline for a user's own loop."""

import itertools
import logging
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from igo_timm._checks import check_choice, check_number, check_whole
from igo_timm._errors import IGOError
from igo_timm._seeding import own_randomness
from igo_timm.integrations.loop._source import MODEL, READING, LoaderSource
from igo_timm.optim._baseline_rates import watches_metric
from igo_timm.optim._driver import Driver, LoopDescription
from igo_timm.optim._groups import config_of
from igo_timm.optim._link import innermost
from igo_timm.optim._migration import planned_past, traded_past
from igo_timm.optim._rates import Rates
from igo_timm.plan._config import IGOConfig, with_settings
from igo_timm.plan._cutting import micro_batches, process_share
from igo_timm.plan._make_plan import DEFAULT_BATCH_SIZE
from igo_timm.plan._plan import Plan, Stage, reading
from igo_timm.plan._resume_state import ResumeState
from igo_timm.plan._timeline import Limits, Timeline, Update
from igo_timm.plan._trade import Forecast

_logger = logging.getLogger(__name__)
_REMEDIES = {
    "dataset_length": "give it the data of {value} samples that it had",
    "total_samples": "set epochs as they were",
    "warmup_samples": "set warmup_epochs as it was",
    "anew": "load the model's state, and not the loader's",
}


class LoadedUpdate:
    """One update. Iterating over it gives this process's `(micro_batch, weight)` pairs, once.

    Attributes:
        number: Its place in the run, from 0.
        start: The samples that the run has seen before it.
        size: Its samples, over all processes.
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
    """Takes the place of a DataLoader and a scheduler: it yields an epoch's updates, and applies the plan.

    Multiply each micro-batch's mean loss by its weight, and step once after the last. The gradient is then
    the exact mean over the update's samples, on any number of processes.

    `data` is a DataLoader or a data set, and `settings` are fields of `config`. docs/own-loop.md describes
    the other arguments.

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
        if not isinstance(optimizer, Optimizer):
            raise IGOError(f"IGOLoader takes the data and then the optimizer, not {type(optimizer).__name__}")
        _refuse_accumulation(data, optimizer)
        self._optimizer, self._replicas = optimizer, _Replicas(model)
        self._source = source = LoaderSource(data, self._replicas.count)
        self.dataset = source.dataset

        config = config_of(optimizer, config, **settings)
        if schedule is not None and config.sets_rates and config.method is None:
            config = with_settings(config, method="trade")
        if config.num_samples not in (None, source.epoch_samples):
            raise IGOError(f"num_samples is {config.num_samples}, but an epoch has {source.epoch_samples}")
        first, epoch = config.batch_size or source.batch_size or DEFAULT_BATCH_SIZE, source.epoch_samples
        if config.sets_rates:
            multiple = source.batch_size if source.drop_last else 1
        else:
            one_pass = micro_batch_size * self._replicas.count if micro_batch_size else source.batch_size
            multiple = min(one_pass or first, first)
        per_epoch = _steps_each_epoch(config, schedule, schedule_steps, warmup_epochs)
        baseline = Timeline.fixed(first, epoch, epochs * epoch)
        clock = Timeline.fixed(epoch, epoch, epochs * epoch) if per_epoch else None
        loop = LoopDescription(
            baseline,
            Limits(multiple or 1),
            schedule,
            clock,
            (float(warmup_epochs * epoch), 0.0),
            fixed={"dataset_length": source.sampled},
            remedies=_REMEDIES,
            logs=self._replicas.rank == 0,
        )
        self._driver = Driver(optimizer, config, loop)
        _warn_of_another_length(schedule, self._driver.course.forecast, clock or baseline)
        _logger.info("\n".join([self._driver.course.headline, *self.plan.notes]))
        share = -(-(source.batch_size or self._driver.course.baseline.first_batch) // self._replicas.count)
        self._micro_batch_size = micro_batch_size or share
        self._seed = self._replicas.gather(source.default_seed() if seed is None else int(seed))[0]
        self._position = 0
        self._order_checksum: int | None = None
        self._written: float | None = None
        self._begun = False

    @property
    def plan(self) -> Plan:
        return self._driver.course.plan

    @property
    def epoch(self) -> int:
        """The epoch of the next update, from 0. A resumed loop runs `range(loader.epoch, epochs)`."""
        return self._position // self._timeline.epoch_samples

    @property
    def total_updates(self) -> int:
        return self._timeline.total_updates

    def __len__(self) -> int:
        """The updates that are left in this epoch."""
        return self._timeline.count_before(self._epoch_end) - self._timeline.count_before(self._position)

    def __iter__(self) -> Iterator[LoadedUpdate]:
        """The updates from the position to its epoch's end."""
        if self._position == self._timeline.total_samples:
            raise IGOError(
                f"the plan's {self.epoch} epochs are over; loop over range(loader.epoch, {self.epoch})"
            )
        if self._position == 0 and not self._begun and _has_stepped(self._optimizer):
            warnings.warn(
                "The optimizer has stepped before, but IGOLoader starts from its first update. To resume a "
                "run, also save loader.state_dict(), and give it to loader.load_state_dict().",
                stacklevel=2,
            )
        order = self._order()
        updates = list(self._timeline.updates(self._position, self._epoch_end))
        shares = [self._share(update) for update in updates]
        jobs = [
            (order[places.start : places.stop], (self._seed, READING, self.epoch, places.start))
            for places, _ in itertools.chain.from_iterable(shares)
        ]
        batches = self._source.read(jobs)
        for update, share in zip(updates, shares, strict=True):
            self._check_rate()
            self._driver.begin(update)
            self._begun, self._written = True, self._own_rate()
            pairs = self._pairs(update, batches, [weight for _, weight in share])
            try:
                yield LoadedUpdate(
                    update, self._driver.stage(update), self._driver.course.growth(update), pairs
                )
            finally:
                self._driver.end()
            if self._position != update.end:
                raise IGOError(
                    f"update {update.number} was left before its last micro-batch; "
                    f"read each to its end, with `for batch, weight in update`"
                )
            self._check_rate()
            self._driver.end(update)
            self._written = self._own_rate()

    def state_dict(self) -> dict[str, Any]:
        """The place after the last update that was read to its end, in JSON's primitives."""
        own = {"position": self._position, "seed": self._seed, "order_checksum": self._order_checksum}
        return self._driver.state_dict(self._position) | own

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go to a stored place, with that run's seed. What lies ahead follows this loader's settings.

        Under one of the paper's methods, the state of another plan is refused.
        """
        if not isinstance(state_dict, Mapping) or not state_dict.keys() >= {"format_version", "seed"}:
            raise IGOError("this is not the state of an IGOLoader, or it is damaged")
        with reading():
            past, position = self._past_of(state_dict), state_dict["position"]
            seed, checksum = state_dict["seed"], state_dict["order_checksum"]
        if not past.followed_a_plan:
            past = past.on_epochs_of(self._timeline.epoch_samples)
            position = past.position
        self._driver.plan_from(past)
        if self._timeline.start_of(self._timeline.count_before(position)) != position:
            raise IGOError(f"no update starts at the state's position, sample {position}")
        self._position, self._seed, self._order_checksum = position, seed, checksum
        self._written, self._begun = None, False

    def _past_of(self, state: Mapping[str, Any]) -> ResumeState:
        if state["format_version"] != 1:
            return ResumeState.from_dict(state)
        settings, source = dict(state["settings"]), self._source
        # That format tells the data by its epoch, which a dropped last batch shortens.
        settings["dataset_length"] = settings["epoch_samples"] + source.sampled - source.epoch_samples
        return (
            traded_past(state, settings) if settings.pop("traded") else planned_past(settings, state["plan"])
        )

    @property
    def _timeline(self) -> Timeline:
        return self._driver.course.timeline

    @property
    def _epoch_end(self) -> int:
        return (self.epoch + 1) * self._timeline.epoch_samples

    def _order(self) -> list[Any]:
        """With any other order than the one begun, some samples would be repeated and others left out."""
        order = self._source.order(self._seed, self.epoch)
        checksum, kept = (
            zlib.crc32(np.asarray(each).tobytes()) for each in (order, order[: self._source.epoch_samples])
        )
        own = (checksum, self._position, self._micro_batch_size, self._timeline)
        if any(other != own for other in self._replicas.gather(own)):
            raise IGOError(
                "the processes differ in their sampler's order, their plan or their position; give each the "
                "whole data, and the same sampler, settings and state"
            )
        if self._position % self._timeline.epoch_samples and self._order_checksum not in (checksum, kept):
            raise IGOError(
                f"cannot go on within epoch {self.epoch}: the sampler's order is not the one that it began "
                f"with. It must follow from set_epoch, its torch generator or the global generators"
            )
        self._order_checksum = checksum
        return order

    def _share(self, update: Update) -> list[tuple[range, float]]:
        """This process's places in the epoch's order, with their weights.

        Every process makes as many passes as the first, since a pass may talk to the others.
        """
        start, count = update.start % self._timeline.epoch_samples, self._replicas.count
        first, own = (
            micro_batches(process_share(start, update.size, rank, count), self._micro_batch_size)
            for rank in (0, self._replicas.rank)
        )
        if own and len(own) < len(first) and (half := len(own[-1]) // 2):
            own[-1:] = [own[-1][:-half], own[-1][-half:]]
        # DistributedDataParallel divides by the number of processes.
        weighted = [(places, count * len(places) / update.size) for places in own]
        return weighted + [(stand_in, 0.0) for stand_in in first[len(own) :]]

    def _check_rate(self) -> None:
        if self._written not in (None, self._own_rate()):
            warnings.warn(
                "Something changed the optimizer's lr, and IGOLoader overwrites it. Remove the loop's own "
                "scheduler, or give it as schedule= and no longer step it.",
                stacklevel=3,
            )

    def _own_rate(self) -> float | None:
        """The first group's lr, if a scheduler of ours sets it. A tensor would wait for its device."""
        lr = self._optimizer.param_groups[0]["lr"]
        return lr if isinstance(self._driver.scheduler, Rates) and not isinstance(lr, Tensor) else None

    def _pairs(
        self, update: Update, batches: Iterator[Any], weights: Sequence[float]
    ) -> Iterator[tuple[Any, float]]:
        if self._position != update.start:
            raise IGOError(f"update {update.number} is read out of turn")
        parameters = [parameter for group in self._optimizer.param_groups for parameter in group["params"]]
        counters = (self._seed, MODEL, update.number, self._replicas.rank)
        with ExitStack() as stack:
            stack.enter_context(own_randomness(parameters[0].device, counters))
            stack.enter_context(innermost(self._optimizer).register_step_pre_hook(_refuse_early_step))
            for index, weight in enumerate(weights):
                if index == 1:
                    _guard_gradient(parameters, stack)
                with self._replicas.passing(syncs=index == len(weights) - 1):
                    yield next(batches), weight
        self._position = update.end


class _Replicas:
    """The processes that share each update: one, or those of a DistributedDataParallel model."""

    def __init__(self, model: nn.Module | None) -> None:
        model = getattr(model, "_orig_mod", model)  # From torch.compile.
        self._model = model if isinstance(model, DistributedDataParallel) else None
        self.rank, self.count = 0, 1
        if self._model is not None:
            self.rank, self.count = self._model.process_group.rank(), self._model.process_group.size()
        elif dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            raise IGOError(
                "on several processes IGOLoader needs model=, as accelerator.prepare or "
                "DistributedDataParallel returned it. It does not support FSDP or DeepSpeed"
            )

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.count
        if self._model is not None:
            dist.all_gather_object(values, value, self._model.process_group)
        return values

    def passing(self, *, syncs: bool) -> AbstractContextManager[Any]:
        return nullcontext() if syncs or self._model is None else self._model.no_sync()


def _steps_each_epoch(config: IGOConfig, schedule: Any, steps: str | None, warmup_epochs: float) -> bool:
    if warmup_epochs and not config.sets_rates:
        raise IGOError("the warm-up is part of your schedule; leave warmup_epochs out")
    if schedule is None:
        if config.method == "trade" or steps is not None:
            raise IGOError("the trade needs schedule=: your scheduler, or a function of the run's fraction")
        return False
    if config.sets_rates:
        raise IGOError(
            f"method {config.method} brings its own schedule; leave yours out, or use method trade"
        )
    if hasattr(schedule, "step_with_optimizer"):
        raise IGOError(
            "a prepared scheduler steps once for each process; give IGOLoader one that was not prepared, "
            "with its length in the run's updates"
        )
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
    """A scheduler that was sized for another loop would be followed all the same."""
    steps = clock.total_updates
    moving = steps if forecast is None else int(forecast.steps[forecast.rates.any(axis=1)][-1]) + 1
    length = getattr(schedule, "T_max", None) or getattr(schedule, "total_steps", None) or moving
    if max(length, steps) > 1.5 * min(length, steps):
        warnings.warn(
            f"The schedule is {length:,} steps long, but the run steps it {steps:,} times. Check epochs, "
            f"schedule_steps, and that batch_size holds all of an update's samples, over all processes.",
            stacklevel=3,
        )


def _refuse_accumulation(*prepared: Any) -> None:
    for part in prepared:
        if (steps := getattr(getattr(part, "gradient_state", None), "num_steps", 1)) != 1:
            raise IGOError(
                f"IGOLoader accumulates by itself; drop the Accelerator's gradient_accumulation_steps="
                f"{steps}, and give IGOLoader the whole starting batch as batch_size"
            )


def _has_stepped(optimizer: Optimizer) -> bool:
    """Adagrad has its state from the start."""
    return any(state and state.get("step", 1) for state in innermost(optimizer).state.values())


def _refuse_early_step(*_: Any) -> None:
    raise IGOError("call optimizer.step() once per update, after the loop over its micro-batches")


def _guard_gradient(parameters: Sequence[Tensor], stack: ExitStack) -> None:
    """A `zero_grad` left in the inner loop would keep only the last micro-batch, without a sign."""
    watched = next((p for p in parameters if p.requires_grad and p.grad is not None), None)

    def check(_: Tensor) -> None:
        if watched is not None and watched.grad is None:
            raise IGOError("call zero_grad() once per update, outside the loop over its micro-batches")

    if watched is not None:
        stack.enter_context(watched.register_hook(check))
