"""Previews a run of timm's train.py from its settings alone, by calling timm's factories on a toy model."""

import argparse
import dataclasses
import math
import warnings
from collections.abc import Mapping
from typing import Any

from igo_timm._checks import check_number, check_whole
from igo_timm._errors import IGOError
from igo_timm.integrations.timm._script_run import ONLY_IN_OPT_KWARGS, ScriptRun
from igo_timm.plan._config import FOLLOWING_METHODS, MAX_STAGES
from igo_timm.plan._noise import PLAN_SCHEDULERS, split_optimizer_name, with_igo
from igo_timm.plan._run_schedule import RunSchedule

# The script's flags that shape its updates: the type of a value or of a list's items, and the default.
SCRIPT_FLAGS: dict[str, tuple[Any, Any]] = {
    "opt": (str, "sgd"),
    "opt_kwargs": (dict, {}),
    "opt_eps": (float, None),
    "opt_betas": ([float], None),
    "momentum": (float, 0.9),
    "weight_decay": (float, 2e-5),
    "batch_size": (int, 128),
    "grad_accum_steps": (int, 1),
    "aug_repeats": (float, 0),
    "epochs": (int, 300),
    "seed": (int, 42),
    "lr": (float, None),
    "lr_base": (float, 0.1),
    "lr_base_size": (int, 256),
    "lr_base_scale": (str, ""),
    "sched": (str, "cosine"),
    "sched_on_updates": (bool, False),
    "warmup_epochs": (int, 5),
    "warmup_lr": (float, 1e-5),
    "warmup_prefix": (bool, False),
    "min_lr": (float, 0),
    "cooldown_epochs": (int, 0),
    "decay_epochs": (float, 90),
    "decay_milestones": ([int], [90, 180, 270]),
    "decay_rate": (float, 0.1),
    "patience_epochs": (int, 10),
    "lr_noise": ([float], None),
    "lr_noise_pct": (float, 0.67),
    "lr_noise_std": (float, 1.0),
    "lr_cycle_mul": (float, 1.0),
    "lr_cycle_decay": (float, 0.5),
    "lr_cycle_limit": (int, 1),
    "lr_k_decay": (float, 1.0),
    "lr_decay_fn": (str, None),  # These two came after 1.0.29, whose YAML passes them on all the same.
    "lr_stable_timescale": (float, None),
}
# For a flag that is no number: the type that its value must have, and how an error names that.
_ACCEPTED: dict[type, tuple[type, str]] = {
    bool: (int, "true or false"),
    str: (str, "text"),
    dict: (dict, "a mapping"),
    list: (list, "a list"),
}
_KEYS_OF_LATER_SCRIPTS = {"stop_epoch", "save_epochs"}  # An args.yaml of 1.0.29 has neither.
_ONLY_CHECKED = ("naflex_loader", "train_img_sizes", "torchcompile", "torchcompile_mode", "device")


def preview_script(settings: Mapping[str, Any], num_samples: int, world_size: int = 1) -> RunSchedule:
    """Return the schedule that train.py would follow with these settings on `num_samples` images."""
    check_whole("num_samples", num_samples)
    check_whole("world_size", world_size)
    args = script_args(settings, world_size)
    run = ScriptRun.of(args, world_size, _loader_length(args, num_samples))
    asks = args.opt_kwargs.get("method") in FOLLOWING_METHODS or "batch_schedule" in args.opt_kwargs
    if not split_optimizer_name(args.opt)[1] and args.sched not in PLAN_SCHEDULERS and not asks:
        raise IGOError(
            f"{args.opt} under --sched {args.sched} follows no plan; to trade that schedule, add "
            f"--opt {with_igo(args.opt)}"
        )
    scheduler = _scheduler_by_factories(run)
    run_schedule = scheduler.driver.run_schedule
    notes = (*run_schedule.plan.notes, *scheduler.notes())
    return dataclasses.replace(run_schedule, plan=dataclasses.replace(run_schedule.plan, notes=notes))


def script_args(settings: Mapping[str, Any], world_size: int) -> argparse.Namespace:
    """Build the `args` that train.py would parse from a YAML's settings, with its derived learning rate."""
    for key in settings.keys() - SCRIPT_FLAGS.keys():
        if (name := key.strip().lstrip("-").lower().replace("-", "_")) in SCRIPT_FLAGS:
            warnings.warn(
                f"train.py ignores the key {key!r}, and so does this; it reads {name}.", stacklevel=3
            )
    values = {
        name: _read(name, settings.get(name, default), kind) for name, (kind, default) in SCRIPT_FLAGS.items()
    }
    checked = {name: settings[name] for name in (*_ONLY_CHECKED, *ONLY_IN_OPT_KWARGS) if name in settings}
    args = argparse.Namespace(**values, **checked, world_size=world_size, rank=None)  # Only rank 0 logs.
    args.previews_later_script = settings.keys() >= _KEYS_OF_LATER_SCRIPTS
    args.grad_accum_steps = max(1, args.grad_accum_steps)
    check_whole("epochs", args.epochs, at_most=MAX_STAGES)
    for name in ("batch_size", "grad_accum_steps", "lr_base_size"):
        check_whole(name, getattr(args, name))
    if not args.lr:
        adaptive = "ada" in args.opt.lower() or "lamb" in args.opt.lower()
        root = args.lr_base_scale == "sqrt" if args.lr_base_scale else adaptive
        ratio = args.batch_size * world_size * args.grad_accum_steps / args.lr_base_size
        args.lr = args.lr_base * (math.sqrt(ratio) if root else ratio)
    return args


def _read(name: str, value: Any, kind: Any) -> Any:
    """Convert and check one YAML value as train.py's parser would: only text is converted."""
    if value is None and (kind is bool or name == "decay_epochs" or SCRIPT_FLAGS[name][1] in (None, "")):
        return None
    if isinstance(kind, list) and isinstance(value, list):
        return [_read(name, item, kind[0]) for item in value]
    if kind in (int, float):
        try:
            value = kind(value) if isinstance(value, str) else value
        except ValueError:
            raise IGOError(f"{name} must be a number, not {value!r}") from None
        check_number(name, value, at_least=0)
        return value
    accepted, words = _ACCEPTED[list if isinstance(kind, list) else kind]
    if not isinstance(value, accepted):
        raise IGOError(f"{name} must be {words}, not {value!r}")
    return value


def _loader_length(args: argparse.Namespace, num_samples: int) -> int:
    """Count the micro-batches that one process of train.py reads in an epoch."""
    share = -(-num_samples // args.world_size)
    if args.aug_repeats:
        if args.world_size == 1:
            raise IGOError(
                "train.py runs aug_repeats only on several processes; give their number, --world-size"
            )
        from timm.data.distributed_sampler import RepeatAugSampler

        share = len(RepeatAugSampler(range(num_samples), args.world_size, 0, num_repeats=args.aug_repeats))
    if share < args.batch_size:
        raise IGOError(f"a process has {share} samples, which do not fill one batch of {args.batch_size}")
    return share // args.batch_size


def _scheduler_by_factories(run: ScriptRun) -> Any:
    """Call timm's factories as train.py does, and return the `ScriptScheduler` that they give."""
    import timm.optim
    import timm.scheduler
    from torch import nn

    # The adapter looks for these two names among its callers' variables, as they are the script's.
    args, loader_train = run.args, range(run.loader_length)  # noqa: F841
    keywords = {name: value for name, value in args.opt_kwargs.items() if name != "layer_decay"}
    try:
        optimizer = timm.optim.create_optimizer_v2(
            nn.Linear(2, 2), **timm.optim.optimizer_kwargs(args), **keywords
        )
        options = timm.scheduler.scheduler_kwargs(args)
        if options["decay_epochs"] is None:  # That means the default, but timm 1.0.29 fails on it.
            del options["decay_epochs"]
        scheduler, _ = timm.scheduler.create_scheduler_v2(
            optimizer, **options, updates_per_epoch=run.first_updates
        )
    except IGOError:
        raise
    except Exception as error:  # timm checks few of these settings, so a bad one may raise anything.
        raise IGOError(f"timm cannot create {args.opt} under --sched {args.sched}: {error}") from error
    return scheduler
