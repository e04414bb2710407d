"""`make_plan`, which solves each stage's learning rate, momentum and batch size for a falling noise."""

import math
import warnings
from collections.abc import Callable
from typing import Any

from igo_timm._checks import check_number, check_whole
from igo_timm._errors import IGOError
from igo_timm.plan._config import MAX_STAGES, IGOConfig, with_settings
from igo_timm.plan._noise import (
    DEFAULT_NU,
    UNCOVERED,
    Noise,
    formula_of,
    paper_constants,
    split_optimizer_name,
)
from igo_timm.plan._plan import Plan, Stage
from igo_timm.plan._shapes import batch_factor, holds_throughout, target_factor
from igo_timm.plan._timeline import Limits

DEFAULT_BATCH_SIZE = 256
DEFAULT_MOMENTUM = 0.9
MOVES_MOMENTUM = ("momentum", "momentum_batch", "lr_momentum")
_GROWS_BATCH = ("lr_batch", "momentum_batch")
_MIN_STAGES = 10
_LARGEST_BATCH = 2**40  # Keeps a plan finite where nothing else caps the batch.


def make_plan(
    config: IGOConfig | None = None,
    *,
    lr: float = 0.1,
    epochs: float = 200,
    total_samples: int | None = None,
    **settings: Any,
) -> Plan:
    """Compute the learning rate, momentum and batch size of each stage of one of the paper's methods.

    Stage s of M aims at the noise δ_0·((M − s)/M)^power.

    Args:
        config: The plan's settings. Any of its fields may be given as a keyword instead. `optimizer` is
            a timm name here, `"shb"` by default. Without `num_samples`, a stage is an epoch and only
            `max_batch_size` caps the batch.
        lr: The starting learning rate.
        epochs: The run's length.
        total_samples: The run's length in samples, in place of `epochs`.
        **settings: Fields of `IGOConfig`, which replace those of `config`.

    Returns:
        The plan, which is a sequence of stages.

    >>> plan = make_plan(method="lr_batch", lr=0.1, momentum=0.9, batch_size=256, epochs=200)
    >>> round(plan[100].lr, 7), plan[100].momentum, plan[100].batch_size
    (0.0539276, 0.9, 430)
    """
    return plan_within(Limits(), with_settings(config, **settings), lr, epochs, total_samples)


def plan_within(
    limits: Limits, config: IGOConfig, lr: float, epochs: float = 200, total_samples: int | None = None
) -> Plan:
    """Compute a plan as `make_plan` does, from only the batch sizes that a training loop can make."""
    config = config.resolved()
    config.require_paper_method("make_plan")
    config.refuse_trainer_settings()
    check_number("lr", lr, above=0, at_most=1e30)
    check_number("epochs", epochs, above=0, at_most=MAX_STAGES)
    if total_samples is not None:
        check_whole("total_samples", total_samples)
        epochs = total_samples / config.num_samples if config.num_samples else 1
    elif config.num_samples:
        total_samples = math.ceil(epochs * config.num_samples)
    if config.variance == "auto":
        raise IGOError(
            "variance=auto needs the model and its data, so only igo_timm's own trainer offers it; "
            "here, give the variance and grad_norm that `igo-timm measure` or measure_noise reports"
        )
    momentum = DEFAULT_MOMENTUM if config.momentum is None else config.momentum
    noise, noise_note = choose_noise(config, momentum)
    _check_method(config, noise, momentum)

    asked = config.batch_size or DEFAULT_BATCH_SIZE
    largest = config.batch_cap(asked)
    if largest is not None and largest < asked:
        raise IGOError(
            f"max_batch_size must be at least the starting batch, {asked}, not {config.max_batch_size}"
        )
    multiple = config.batch_multiple or 1
    cap = _cap(multiple, largest, config.num_samples)
    first_batch = _fit(asked, multiple, cap)
    count = _count_stages(config, epochs, total_samples, first_batch)
    if total_samples is not None:
        cap = _cap(multiple, cap, total_samples // count)

    notes = [noise_note] if noise_note else []
    if first_batch != asked:
        notes.append(f"The starting batch is {first_batch}, not {asked}, to fit batch_multiple and the caps.")
    holds = config.method != "constant" and "hold" in (config.target_shape, config.batch_shape)
    if holds and count > 1 and holds_throughout(config.hold, count):
        notes.append(f"With hold={config.hold:g}, only the last stage moves; give more than {count} stages.")
    _warn_of_weak_plans(config, count)
    stages, lr_takes_over = _solve(config, noise, count, lr, momentum, first_batch, cap, limits.can_make)
    grows = config.method in (*_GROWS_BATCH, "batch")
    if grows and stages[-1].batch_size == cap < _cap(multiple, largest):
        notes.append(f"The batch stops at {cap}, since it must fit in a stage and in the data set.")
    return Plan(stages, total_samples, lr_takes_over, tuple(notes))


def choose_noise(config: IGOConfig, momentum: float) -> tuple[Noise, str | None]:
    """Return the optimizer's noise function, and a note for the user if it rests on our assumptions."""
    optimizer = config.optimizer or "shb"
    rule, _ = split_optimizer_name(optimizer)
    allowed_nu = (None, 1) if rule == "nshb" else (None,)
    if rule != "qhm" and (config.variant != "paper" or config.nu not in allowed_nu):
        raise IGOError(f"nu and variant are settings of qhm and igo_qhm, not of {optimizer}")
    formula = formula_of(optimizer, momentum, config.variant)
    given = {"variance": config.variance, "grad_norm": config.grad_norm}
    if formula == UNCOVERED:
        defaults = {"variance": 1.0, "grad_norm": 0.0}
    else:
        defaults = paper_constants("resnet18", formula)._asdict()
    values = {name: float(defaults[name] if value is None else value) for name, value in given.items()}
    nu = 1.0
    if rule == "qhm":
        nu = DEFAULT_NU if config.nu is None else config.nu
    noise = Noise(formula, values["variance"], values["grad_norm"], nu, config.noise_model or "paper")

    if config.noise_model == "temperature":
        divisor = "(batch * (1 - momentum))" if formula == "shb" else "batch"
        return noise, f"delta is the temperature, lr / {divisor}."
    if formula == UNCOVERED:
        note = f"The paper has no delta for {rule} as set: using lr * sqrt({noise.variance:g} / batch)."
        return noise, note
    assumed = " and ".join(f"{name} {values[name]:g}" for name, value in given.items() if value is None)
    if not assumed:
        return noise, None
    note = f"delta, the size of the noise, is worked out from the paper's values for ResNet18: {assumed}."
    return noise, note


def _check_method(config: IGOConfig, noise: Noise, momentum: float) -> None:
    """Refuse a method whose setting cannot lower this optimizer's noise."""
    optimizer = config.optimizer or "shb"
    if config.method in MOVES_MOMENTUM:
        if not noise.depends_on_momentum:
            raise IGOError(
                f"method {config.method} lowers momentum, but under noise_model={config.noise_model} "
                f"the noise of {optimizer} as set does not depend on momentum; use lr or lr_batch"
            )
        if momentum == 0:
            raise IGOError(f"method {config.method} lowers momentum, which must start above 0")
    if config.method == "batch" and not noise.batch_can_reach_zero(momentum):
        raise IGOError(
            f"method batch cannot work with {optimizer}: with momentum, the paper's delta has a part that no "
            f"batch size lowers; use lr_batch, momentum_batch, or noise_model=temperature"
        )


def _cap(multiple: int, *limits: int | None) -> int:
    """Return the largest multiple of `multiple` within all of the limits that are given."""
    limit = min(limit for limit in (*limits, _LARGEST_BATCH) if limit is not None)
    if limit < multiple:
        raise IGOError(f"batch_multiple must be at most the largest possible batch, {limit}, not {multiple}")
    return limit // multiple * multiple


def _fit(batch: float, multiple: int, cap: int) -> int:
    """Round a batch size to the nearest multiple of `multiple`, from one multiple up to `cap`."""
    return max(1, math.floor(min(batch, cap) / multiple + 0.5)) * multiple


def _nearest_possible(size: int, least: int, multiple: int, cap: int, can_make: Callable[[int], bool]) -> int:
    """Return the batch size nearest to `size`, from `least` to `cap`, that the training loop can make."""
    below = next(filter(can_make, range(size, least, -multiple)), least)
    above = next(filter(can_make, range(size, min(cap, 2 * size - below) + 1, multiple)), below)
    return min(below, above, key=lambda each: abs(each - size))


def _count_stages(config: IGOConfig, epochs: float, total_samples: int | None, first_batch: int) -> int:
    """Return the number of stages: the user's, or one per epoch and at least ten where those fit."""
    most = MAX_STAGES if total_samples is None else min(MAX_STAGES, total_samples // first_batch)
    factor_lists = [shape for shape in (config.target_shape, config.batch_shape) if isinstance(shape, tuple)]
    listed = math.lcm(*map(len, factor_lists))  # The number of stages must be a multiple of this.
    count = config.stages
    if count is None:
        per_epoch = 1
        if total_samples is not None:
            batches_per_epoch = (config.num_samples or total_samples) // first_batch
            per_epoch = max(1, min(math.ceil(_MIN_STAGES / epochs), batches_per_epoch))
        count = max(1, min(math.ceil(epochs * per_epoch - 1e-9), most))
        if count % listed:
            count = listed
    if count % listed:
        raise IGOError(
            f"a list of factors must divide the {count} stages evenly; change its length or stages"
        )
    if count > most:
        raise IGOError(
            f"stages must be at most {most}, not {count}: each must hold the starting batch, {first_batch}"
        )
    return count


def _warn_of_weak_plans(config: IGOConfig, count: int) -> None:
    """Warn if the plan has only one stage, or if its noise falls faster than the paper's theory allows."""
    if config.method == "constant":
        return
    if count == 1:
        warnings.warn("The plan has one stage, so its settings stay constant.", stacklevel=4)
    if (
        config.power > 1
        and config.noise_model == "paper"
        and config.target_shape in (None, "polynomial", "hold")
    ):
        warnings.warn(
            f"power {config.power:g} is over 1, which breaks the paper's inequality 18 on the decay.",
            stacklevel=4,
        )


def _solve(
    config: IGOConfig,
    noise: Noise,
    count: int,
    lr: float,
    momentum: float,
    batch: int,
    cap: int,
    can_make: Callable[[int], bool],
) -> tuple[tuple[Stage, ...], int | None]:
    """Solve the learning rate, momentum and batch size of each of a plan's `count` stages in turn.

    From one stage to the next the batch never shrinks, and lr and momentum never rise.

    Returns:
        The stages, and the first at which the batch or the momentum has run out so that lr must fall.
    """
    method, multiple = config.method, config.batch_multiple or 1
    first_lr, first_batch, first_delta = lr, batch, noise(lr, momentum, batch)
    stages = [Stage(0, lr, momentum, batch, first_delta, first_delta)]
    ramp_end = None
    if config.batch_shape == "ramp":
        ramp_end = config.batch_cap(config.batch_size or DEFAULT_BATCH_SIZE)
    lr_takes_over = None
    for index in range(1, count):
        decay = 1.0
        if method != "constant":
            shape = config.target_shape or "polynomial"
            decay = target_factor(shape, index, count, power=config.power, hold=config.hold)
        target = first_delta * decay
        if target < 1e-100:
            raise IGOError(f"the target vanishes at stage {index}; lower power, or raise lr")

        wanted: float = batch
        if method in _GROWS_BATCH:
            wanted = first_batch * batch_factor(
                config.batch_shape or "polynomial",
                index,
                count,
                power=config.batch_power,
                hold=config.hold,
                ramp=config.ramp,
                largest=(ramp_end or cap) / first_batch,
            )
        elif method == "batch":
            wanted = noise.solve_batch(target, first_lr, momentum)
        batch = _nearest_possible(max(batch, _fit(wanted, multiple, cap)), batch, multiple, cap, can_make)

        if method == "lr_momentum":
            lr = min(lr, first_lr * math.sqrt(decay))
        if method in MOVES_MOMENTUM:
            momentum = noise.solve_momentum(target, lr, batch, ceiling=momentum)
        ran_out = (method in MOVES_MOMENTUM and momentum == 0) or (method == "batch" and wanted > cap)
        if (ran_out or method in ("lr", "lr_batch")) and noise(lr, momentum, batch) > target:
            lr = min(lr, noise.solve_lr(target, momentum, batch))
            if lr_takes_over is None and ran_out:
                lr_takes_over = index
        stages.append(Stage(index, lr, momentum, batch, noise(lr, momentum, batch), target))
    return tuple(stages), lr_takes_over
