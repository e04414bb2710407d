"""Creating a run's optimizer and scheduler, and the driver that follows its schedule."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from timm.optim import create_optimizer_v2
from timm.scheduler import create_scheduler_v2
from torch import nn
from torch.optim import Optimizer

from igo_timm._errors import IGOError
from igo_timm.integrations.timm._factories import check_created, follows_plan
from igo_timm.optim._baseline_rates import watches_metric
from igo_timm.optim._driver import Driver, LoopDescription
from igo_timm.optim._families import OptimizerFamily
from igo_timm.plan._config import with_settings
from igo_timm.plan._make_plan import make_plan
from igo_timm.plan._noise import split_optimizer_name
from igo_timm.plan._resume_state import ResumeState
from igo_timm.plan._timeline import Timeline
from igo_timm.trainer._defaults import check_optimizer
from igo_timm.trainer._settings import RunSettings, TrainSettings, with_constants

_REMEDIES = {"": "give {name}={value}, as in its config.json", "anew": "give its folder to --init-from"}


def create_optimizer(model: nn.Module, run: RunSettings) -> Optimizer:
    """Create the run's optimizer by timm's factory, and report its failures as a user's mistakes."""
    settings = run.train
    arguments: dict[str, Any] = {
        "lr": settings.lr,
        "momentum": settings.momentum,
        "weight_decay": settings.weight_decay,
    }
    if settings.layer_decay is not None:
        arguments["layer_decay"] = settings.layer_decay
    if split_optimizer_name(settings.opt)[0] == "qhm":
        arguments |= {
            name: getattr(run.plan, name) for name in ("nu", "variant") if getattr(run.plan, name) is not None
        }
    name = settings.opt
    if not run.plan.sets_rates:  # Under an igo_ name, timm's factory would not give its own scheduler.
        check_optimizer(name)
        name = name.lower().replace("igo_", "")
    try:
        return create_optimizer_v2(model, name, **arguments, **settings.opt_kwargs)
    except IGOError:
        raise
    except (ValueError, TypeError, ImportError, AssertionError, IndexError, RuntimeError) as error:
        check_optimizer(settings.opt)
        raise IGOError(f"timm cannot create the optimizer {settings.opt}: {error}") from error


def toy_optimizer(run: RunSettings) -> Optimizer:
    """Create the run's optimizer for a tiny stand-in model, so that it can be tried before the real one."""
    opt_kwargs = {name: value for name, value in run.train.opt_kwargs.items() if name != "layer_decay"}
    toy = replace(run, train=replace(run.train, opt_kwargs=opt_kwargs, layer_decay=None))  # It has no layers.
    return create_optimizer(nn.Linear(2, 2), toy)


def try_schedule(run: RunSettings) -> None:
    """Build the optimizer and the schedule on a stand-in, to find wrong settings before any data is read."""
    with warnings.catch_warnings(action="ignore"):
        optimizer, samples = toy_optimizer(run), run.train.batch_size
        if run.plan.sets_rates:
            create_driver(optimizer, run, 2**40 if run.train.follows_plan else samples)
            return
        OptimizerFamily(optimizer, run.plan.noise_model if run.plan.rescales else "paper")
        _create_scheduler(optimizer, run.train, Timeline.fixed(samples, samples, run.train.epochs * samples))


def first_batch(run: RunSettings, num_samples: int) -> int:
    """Return the baseline's batch size, once it is fitted to the data's size and to the plan's limits."""
    if not run.plan.sets_rates:
        return min(run.train.batch_size, num_samples)
    sizes = {name: getattr(run.plan, name) for name in ("batch_multiple", "max_batch_size")}
    return make_plan(
        method="constant", epochs=1, batch_size=run.train.batch_size, num_samples=num_samples, **sizes
    )[0].batch_size


def create_driver(
    optimizer: Optimizer,
    run: RunSettings,
    num_samples: int,
    measured: dict[str, Any] | None = None,
    resume_state: ResumeState | None = None,
) -> Driver:
    """Create the run's scheduler and its driver. `measured` holds the constants of `variance=auto`."""
    settings, config = run.train, with_constants(run.plan, measured)
    total = settings.epochs * num_samples
    if settings.follows_plan:
        follows_plan(optimizer, settings.sched or "igo")
        baseline = Timeline.fixed(settings.batch_size, num_samples, total)
        warmup = settings.warmup_epochs * num_samples
        return Driver(
            optimizer,
            config,
            LoopDescription(baseline, warmup=(warmup, 0.0), remedies=_REMEDIES),
            resume_state,
        )
    baseline = Timeline.fixed(first_batch(run, num_samples), num_samples, total, joins=True)
    if config.sets_rates:  # A plain run has a batch schedule of one entry.
        config = with_settings(config, method=None, batch_schedule={0: baseline.first_batch})
    scheduler = _create_scheduler(optimizer, settings, baseline)
    clock = (
        Timeline.fixed(num_samples, num_samples, total) if getattr(scheduler, "t_in_epochs", False) else None
    )
    sched = f"{settings.sched}, warm-up {settings.warmup_epochs:g} {settings.sched_kwargs or ''}".strip()
    loop = LoopDescription(
        baseline,
        scheduler=scheduler,
        clock=clock,
        sched=sched,
        remedies=_REMEDIES,
        logs=os.environ.get("RANK", "0") == "0",
        discards_gradients=True,
    )
    return Driver(optimizer, config, loop, resume_state, preview=True)


def report_epochs(driver: Driver, rows: Sequence[Mapping[str, Any]]) -> None:
    """Give a plateau scheduler these epochs' scores. A resumed run gives all, as timm stores too little."""
    for row in rows if watches_metric(driver.scheduler) else ():
        driver.scheduler.step(row["epoch"] + 1, row["eval_top1"])


def _create_scheduler(optimizer: Optimizer, settings: TrainSettings, baseline: Timeline) -> Any:
    """Create timm's scheduler, or for a run without one a function that only warms the rate up."""
    if not settings.follows_timm_schedule:
        warmup = settings.warmup_epochs / settings.epochs
        return lambda done: 1.0 if done >= warmup else done / warmup
    try:
        scheduler, epochs = create_scheduler_v2(
            optimizer,
            str(settings.sched),
            warmup_epochs=settings.warmup_epochs,  # type: ignore[arg-type]
            updates_per_epoch=baseline.total_updates // settings.epochs,
            **{"num_epochs": settings.epochs, **settings.sched_kwargs},
        )
    except (ValueError, TypeError, AssertionError) as error:
        raise IGOError(f"timm cannot create the schedule {settings.sched}: {error}") from error
    check_created(scheduler, settings.sched)
    if epochs != settings.epochs:
        raise IGOError(f"sched_kwargs make the schedule {epochs} epochs long, not {settings.epochs}")
    return scheduler
