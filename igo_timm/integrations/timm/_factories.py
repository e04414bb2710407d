"""Registers our optimizers, schedulers and models with timm's factories.

This module may run while one of ours is importing timm, so it imports timm and our optimizers late.
"""

import functools
import inspect
import math
import sys
import warnings
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from igo_timm._checks import check_names
from igo_timm._errors import IGOError
from igo_timm.integrations.timm._script import (
    SUPPORTED,
    ScheduleName,
    callers,
    has_live_batch,
    leave_stored_plan,
    refusal_in_script,
    script_variable,
)
from igo_timm.integrations.timm._script_run import ScriptRun
from igo_timm.plan._config import SETTING_NAMES
from igo_timm.plan._noise import OWN_OPTIMIZERS, PLAN_SCHEDULERS, check_optimizer_name, split_optimizer_name

_OPTIMIZERS = {
    "shb": ("igo_timm.optim._shb.SHB", "Stochastic heavy ball"),
    "qhm": ("igo_timm.optim._qhm.QHM", "Quasi-hyperbolic momentum"),
    "nshb": ("igo_timm.optim._qhm.QHM", "Normalised stochastic heavy ball"),
}
_OPTIMIZER_KEYWORDS = tuple(name for name in SETTING_NAMES if name not in ("optimizer", "momentum"))
_DROPPED_BY_TIMM = ("eps", "betas")  # A YAML written for Adam holds these; timm drops them for SGD too.
# timm's scheduler options that a plan cannot honour: train.py's flag, and the values that leave it off.
REFUSED_OPTIONS = {
    "min_lr": ("--min-lr", (0,)),
    "warmup_prefix": ("--warmup-prefix", (False,)),
    "cooldown_epochs": ("--cooldown-epochs", (0,)),
    "noise": ("--lr-noise", ()),
    "cycle_mul": ("--lr-cycle-mul", (1,)),
    "cycle_decay": ("--lr-cycle-decay", (0.1, 0.5)),  # The factory's default, and the script's.
    "cycle_limit": ("--lr-cycle-limit", (1,)),
    "k_decay": ("--lr-k-decay", (1,)),
    "decay_fn": ("--lr-decay-fn", ()),
    "stable_timescale": ("--lr-stable-timescale", ()),
}


def install() -> None:
    """Wrap timm's optimizer and scheduler factories, and register our optimizers and models."""
    from timm.optim._optim_factory import OptimInfo, default_registry
    from timm.scheduler import create_scheduler_v2, scheduler_kwargs

    # The wrappers go first: without them, timm would build plain SHB for `igo_shb`.
    create = _wrap_create_optimizer(default_registry, default_registry.create_optimizer)
    default_registry.create_optimizer = create  # type: ignore[method-assign]
    _rebind(create_scheduler_v2, _wrap_create_scheduler(create_scheduler_v2))
    _rebind(scheduler_kwargs, _wrap_scheduler_kwargs(scheduler_kwargs))
    for rule, (path, description) in _OPTIMIZERS.items():
        features: dict[str, Any] = {"has_eps": False, "has_momentum": True}
        features["defaults"] = {"nu": 1.0} if rule == "nshb" else None
        default_registry.register(OptimInfo(rule, path, description, **features))
        planned = f"igo_timm.integrations.timm._planned.Planned{rule.upper()}"
        default_registry.register(
            OptimInfo(f"igo_{rule}", planned, f"{description}, under a plan", **features)
        )

    import igo_timm.models._convnet
    import igo_timm.models._resnet
    import igo_timm.models._wide_resnet  # noqa: F401


def _rebind(original: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
    """Replace a function of timm's by `wrapper`, in every module that has imported it.

    A script has done that before we are loaded, if it loads us by `--device-modules`.
    """
    modules = [module for module in list(sys.modules.values()) if issubclass(type(module), ModuleType)]
    # `vars` would make a lazy module load. A profiler runs a script in globals that belong to no module.
    namespaces = [object.__getattribute__(module, "__dict__") for module in modules]
    for namespace in (*namespaces, *(frame.f_globals for frame in callers())):
        if namespace.get(original.__name__) is original:
            namespace[original.__name__] = wrapper


def _wrap_create_optimizer(registry: Any, create: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap timm's optimizer factory, so that it takes the `igo_` names and a plan's settings."""

    @functools.wraps(create)
    def create_optimizer(model_or_params: Any, opt: str, *args: Any, **kwargs: Any) -> Any:
        rule, planned = split_optimizer_name(opt)
        if planned:
            check_optimizer_name(opt, registry.list_optimizers())
        settings = _take_plan_settings(registry, opt, create, kwargs)
        if not planned and not settings and rule not in OWN_OPTIMIZERS:
            return create(model_or_params, opt, *args, **kwargs)

        from igo_timm.optim._link import PlanRequest, request_plan, warn_of_adam_settings

        request = PlanRequest(opt, settings, refusal_in_script(opt) if planned else None)
        request.config()
        optimizer = create(model_or_params, opt, *args, **kwargs)
        if planned or settings:
            request_plan(optimizer, request)
        warn_of_adam_settings(
            optimizer, "use --opt adamw --sched igo, or --opt igo_adamw to trade its schedule"
        )
        return optimizer

    return create_optimizer


def _take_plan_settings(
    registry: Any, opt: str, create: Callable[..., Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Remove the plan's settings from `kwargs`, but leave any that the optimizer has a use for itself."""
    rule, planned = split_optimizer_name(opt)
    ours = rule in OWN_OPTIMIZERS
    if not ours and not planned and kwargs.keys().isdisjoint(_OPTIMIZER_KEYWORDS):
        return {}
    accepted = inspect.signature(registry.get_optimizer_class(rule, bind_defaults=False)).parameters
    if ours or (planned and all(each.kind != each.VAR_KEYWORD for each in accepted.values())):
        general = [name for name in inspect.signature(create).parameters if name != "kwargs"]
        own = [name for name in accepted if name != "params"]
        check_names(
            kwargs.keys() - {*general, *_DROPPED_BY_TIMM}, list(dict.fromkeys([*_OPTIMIZER_KEYWORDS, *own]))
        )
    if ours and rule != "qhm" and (kwargs.get("nu", 1) != 1 or kwargs.get("variant", "paper") != "paper"):
        raise IGOError(f"nu and variant are settings of qhm and igo_qhm, not of {rule}")
    return {name: kwargs.pop(name) for name in _OPTIMIZER_KEYWORDS if name in kwargs and name not in accepted}


def _wrap_scheduler_kwargs(convert: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `scheduler_kwargs`, so that the script's live `args` reach the scheduler factory."""

    @functools.wraps(convert)
    def scheduler_kwargs(cfg: Any, *args: Any, **kwargs: Any) -> Any:
        options = convert(cfg, *args, **kwargs)
        asks_by_name = options["sched"] in PLAN_SCHEDULERS or "igo_" in str(getattr(cfg, "opt", "")).lower()
        opt_kwargs = getattr(cfg, "opt_kwargs", None) or ()
        asks_by_setting = "method" in opt_kwargs or "batch_schedule" in opt_kwargs
        if (asks_by_name or asks_by_setting) and has_live_batch(cfg):
            options["sched"] = ScheduleName(options["sched"], cfg)
        return options

    return scheduler_kwargs


def _wrap_create_scheduler(create: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap timm's scheduler factory, so that it returns our scheduler to a run that asks for one."""
    signature = inspect.signature(create)

    @functools.wraps(create)
    def create_scheduler_v2(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        options = dict(call.arguments)
        optimizer, sched, epochs = options["optimizer"], options["sched"], options["num_epochs"]
        in_script = isinstance(sched, ScheduleName) and options["updates_per_epoch"]
        if _keeps_schedule(optimizer, sched):
            user_scheduler, epochs = create(*args, **kwargs)
            check_created(user_scheduler, sched)
            if not in_script:  # The optimizer refuses to step until an IGOLoader has taken it up.
                return user_scheduler, epochs
            from igo_timm.integrations.timm._script_scheduler import UserScriptScheduler

            run = _script_run(sched.args, options["updates_per_epoch"], exact=True)
            return UserScriptScheduler(optimizer, user_scheduler, run, epochs, options), epochs
        if follows_plan(optimizer, sched):
            check_plan_options(options)
            if not in_script:
                return _own_scheduler(options), epochs
            from igo_timm.integrations.timm._script_scheduler import PaperScriptScheduler

            run = _script_run(sched.args, options["updates_per_epoch"], exact=False)
            return PaperScriptScheduler(optimizer, None, run, epochs, options), epochs
        leave_stored_plan(optimizer)
        return create(*args, **kwargs)

    return create_scheduler_v2


def check_created(scheduler: Any, sched: str | None) -> None:
    """Raise if timm's factory made no scheduler for `sched`, as it does before 1.0.31 for an unknown name."""
    if scheduler is None and sched not in (None, "", "none"):
        raise IGOError(f"this version of timm has no schedule {sched}")


def _keeps_schedule(optimizer: Any, sched: str | None) -> bool:
    """Return whether the run changes its batch size under timm's own learning-rate schedule."""
    from igo_timm.optim._link import plan_request

    request = plan_request(optimizer)
    if request is None or request.config().sets_rates:
        return False
    if sched in PLAN_SCHEDULERS:
        raise IGOError(
            f"{request.name} as set follows one of timm's schedules, such as --sched cosine, and {sched} is "
            f"none; for the paper's plan, give --opt-kwargs method=lr_batch"
        )
    return True


def _script_run(args: Any, updates_per_epoch: int, *, exact: bool) -> ScriptRun:
    """Describe the calling script's batches.

    An epoch's length comes from the script's `loader_train`. If that is not found, it is the fewest micro-
    batches that make `updates_per_epoch` updates, or an error where it must be `exact`.
    """
    from torch import distributed

    ranks = distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1
    steps, loader = args.grad_accum_steps, script_variable(args, "loader_train")
    if loader is not None and math.ceil(len(loader) / steps) == updates_per_epoch:
        length = len(loader)
    elif exact and steps > 1:
        raise IGOError(
            f"under --grad-accum-steps igo_timm needs the length of the script's loader_train, which was "
            f"not found, or does not give its updates_per_epoch; {SUPPORTED}"
        )
    else:
        length = max(steps, (updates_per_epoch - 1) * steps + 1)
    return ScriptRun.of(args, getattr(args, "world_size", ranks), length)


def follows_plan(optimizer: Any, sched: str | None) -> bool:
    """Return whether the optimizer and `sched` ask for the paper's plan. Raise if they disagree."""
    from igo_timm.optim._link import optimizer_fields, plan_request

    request = plan_request(optimizer)
    if sched in PLAN_SCHEDULERS:
        named, actual = sched.removeprefix("igo_"), optimizer_fields(optimizer)["optimizer"]
        if named not in ("igo", actual) and (named, actual) not in (("shb", "momentum"), ("qhm", "nshb")):
            raise IGOError(f"the scheduler {sched} contradicts the optimizer, {actual}; use --sched igo")
        return True
    if request is None:
        return False
    if not split_optimizer_name(request.name)[1]:
        raise IGOError(f"the plan settings {', '.join(request.settings)} need --sched igo, not {sched}")
    if sched != "cosine":
        raise IGOError(
            f"{request.name} brings its own schedule and cannot follow --sched {sched}; leave --sched out, "
            f"add --opt-kwargs method=trade to keep that schedule in fewer updates, "
            f"or use --opt {request.name.replace('igo_', '')}"
        )
    warnings.warn(f"The plan of {request.name} replaces timm's default cosine schedule.", stacklevel=3)
    return True


def check_plan_options(options: Mapping[str, Any]) -> None:
    """Refuse those options of timm's scheduler factory that the paper's plan cannot honour."""
    refused = [
        f"{name}={options[name]} ({flag})"
        for name, (flag, off) in REFUSED_OPTIONS.items()
        if options.get(name) not in (None, *off)
    ]
    if refused:  # A recipe often sets several.
        raise IGOError(
            f"a plan cannot honour {', '.join(refused)}; leave each out of the flags and the YAML, "
            f"or keep them under --opt-kwargs method=trade"
        )


def _own_scheduler(options: Mapping[str, Any]) -> Any:
    """Build an `IGOScheduler` from the options of timm's scheduler factory."""
    from igo_timm.optim._scheduler import IGOScheduler

    shared = {name: options[name] for name in ("warmup_epochs", "warmup_lr", "updates_per_epoch")}
    return IGOScheduler(
        options["optimizer"], epochs=options["num_epochs"], t_in_epochs=options["step_on_epochs"], **shared
    )
