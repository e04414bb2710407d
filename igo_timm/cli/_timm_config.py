"""Converts the settings of timm's train.py to our trainer's."""

import inspect
import logging
import os
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from igo_timm._errors import IGOError
from igo_timm.integrations.timm._factories import REFUSED_OPTIONS
from igo_timm.integrations.timm._preview import SCRIPT_FLAGS, script_args
from igo_timm.plan._noise import PLAN_SCHEDULERS, split_optimizer_name
from igo_timm.trainer._defaults import check_borrowed_rate
from igo_timm.trainer._layers import overlay
from igo_timm.trainer._settings import MIXING_OPTIONS, gather_settings, keeps_schedule

_logger = logging.getLogger(__name__)
# Keys that our trainer takes under the same name.
_SAME = (
    *("model", "pretrained", "drop", "drop_path", "layer_decay", "clip_grad", "smoothing", "workers"),
    *(
        "mixup",
        "cutmix",
        "cutmix_minmax",
        *MIXING_OPTIONS,
        "model_ema",
        "model_ema_decay",
        "model_ema_warmup",
    ),
    *("aa", "reprob", "remode", "recount", "img_size", "input_key", "target_key", "model_kwargs"),
)
_MODEL_KEYWORDS = {
    "gp": "global_pool",
    "drop_block": "drop_block_rate",
    "bn_momentum": "bn_momentum",
    "bn_eps": "bn_eps",
}
_LAYER_DECAY_OPTIONS = ("layer_decay_min_scale", "layer_decay_no_opt_scale")
# Keys that our trainer takes in another form.
_CONVERTED = (
    *(
        "data",
        "data_dir",
        "dataset",
        "train_split",
        "val_split",
        "no_aug",
        "amp",
        "amp_dtype",
        "torchcompile",
        "device",
    ),
    *("initial_checkpoint", "pretrained_path"),
    *_MODEL_KEYWORDS,
    *_LAYER_DECAY_OPTIONS,
)
# These leave the weights as they are, or follow from the data.
_HARMLESS = (
    *("output", "experiment", "num_classes", "device_modules", "local_rank", "channels_last"),
    *("log_interval", "checkpoint_hist", "recovery_interval", "validation_batch_size", "pin_mem", "dist_bn"),
    *("no_prefetcher", "use_multi_epochs_loader", "worker_seeding", "synchronize_step", "no_ddp_bb"),
    *("torchcompile_mode", "model_ema_force_cpu", "dataset_download", "variable_batch_loss_scale"),
    *("grad_checkpointing", "log_wandb", "val_interval", "save_images", "torchscript", "fuser"),
    *("persistent_workers", "save_epochs", "model_ema_force_fp32"),
)
_AUGMENTATION = ("scale", "ratio", "hflip", "vflip", "color_jitter", "train_interpolation")
# Keys that start like this only tune a feature that another key switches on.
_OPTIONS_OF_SWITCHES = (
    *("naflex_", "kd_", "train_size_", "wandb_", "multilabel_"),
    *("loss_weight_", "asl_", "poly_", "twoway_", "db_"),
)
# Later scripts have these keys. Left empty, each means the value here, which is what our trainer does.
_IMPLIED = {"task": "classification", "loss": "ce", "eval_metric": "top1"}
# Keys for features that our trainer lacks, each with the one value that it accepts.
_LACKING: dict[str, Any] = {
    "scale": [0.08, 1.0],
    "ratio": [3 / 4, 4 / 3],
    "hflip": 0.5,
    "color_jitter": 0.4,
    "train_interpolation": "random",
    "clip_mode": "norm",
} | dict.fromkeys(
    (
        *("aug_repeats", "aug_splits", "jsd_loss", "bce_loss", "resplit", "vflip", "grayscale_prob"),
        *("gaussian_blur_prob", "color_jitter_prob", "train_crop_mode", "crop_pct", "mean", "std", "tta"),
        *("interpolation", "in_chans", "input_size", "class_map"),
        *("start_epoch", "epoch_repeats", "sync_bn", "split_bn", "model_dtype"),
        *("head_init_scale", "head_init_bias", "drop_connect", "naflex_loader", "kd_model_name"),
    )
)
SCRIPT_KEYS = frozenset({*SCRIPT_FLAGS, *_SAME, *_CONVERTED, *_HARMLESS, *_LACKING, *_IMPLIED})


def from_script(script: Mapping[str, Any], flags: Mapping[str, Any], path: str) -> dict[str, Any]:
    """Convert the settings of timm's train.py to our trainer's, and let our `flags` override them.

    A key that our trainer cannot honour is an error, which names the file at `path`.
    """
    processes = int(os.environ.get("WORLD_SIZE", 1))  # The script does not store it.
    shared = {
        name: flags[name] for name in ("opt", "sched", "epochs", "warmup_epochs", "seed") if name in flags
    }
    args = script_args({**script, **shared}, processes)
    batch = args.batch_size * args.grad_accum_steps * processes
    if not script.get("lr") and "batch_size" in flags:  # The script derives its rate from the batch.
        args.lr = script_args(
            {**script, **shared, "batch_size": flags["batch_size"], "grad_accum_steps": 1}, 1
        ).lr
    lacking = _lacking(script)

    settings: dict[str, Any] = {"model": "resnet50", "smoothing": 0.1, "augment": "imagenet"}
    settings |= {name: script[name] for name in _SAME if script.get(name) is not None}
    settings |= {name: getattr(args, name) for name in ("opt", "lr", "momentum", "weight_decay", "seed")}
    settings |= {
        "batch_size": batch,
        "micro_batch_size": args.batch_size,
        "opt_kwargs": _opt_kwargs(script, args),
    }
    if keywords := {
        key: script[name] for name, key in _MODEL_KEYWORDS.items() if script.get(name) is not None
    }:
        settings = overlay(settings, {"model_kwargs": keywords})
    if weights := script.get("pretrained_path") or script.get("initial_checkpoint"):
        # As pretrained weights they get the model's preprocessing. Only a checkpoint keeps its classifier.
        loading = {
            "pretrained_cfg_overlay": {"file": weights, "num_classes": -1},
            "checkpoint_path": script.get("initial_checkpoint"),
        }
        settings |= {"pretrained": True, "model_kwargs": settings.get("model_kwargs", {}) | loading}
    if script.get("no_aug"):
        lacking = [name for name in lacking if name not in _AUGMENTATION]
        settings |= {"augment": "none", "aa": None, "reprob": 0.0}
    match script.get("input_size"):
        case [3, height, width] if height == width:
            settings["img_size"] = height
            lacking.remove("input_size")
    match script.get("scale"):
        case [least, 1.0] if "scale" in lacking:
            settings["crop_scale"] = least
            lacking.remove("scale")
    half = "bf16" if script.get("amp_dtype") == "bfloat16" else "fp16"
    settings |= {
        "precision": half if script.get("amp") else "fp32",
        "compile": bool(script.get("torchcompile")),
    }
    if script.get("device") not in (None, "cuda"):  # The script's default says nothing.
        settings["device"] = script["device"]
    settings = gather_settings(settings | _data(script, flags, path))
    if "lr" not in flags:
        source = settings | {"opt": script.get("opt", "sgd")}
        if not script.get("lr") and args.lr_base == SCRIPT_FLAGS["lr_base"][1]:
            source = {"opt": "sgd", "lr": args.lr_base}  # The script's default.
        check_borrowed_rate(source, {**settings, **flags})

    trades = keeps_schedule({**settings, **flags})
    planned = args.sched in PLAN_SCHEDULERS or (split_optimizer_name(args.opt)[1] and args.sched == "cosine")
    if planned and not trades:
        schedule = {"sched": args.sched if args.sched in PLAN_SCHEDULERS else None, "epochs": args.epochs}
        lacking += _refused_by_plans(args)
    else:
        schedule = _schedule(args)
    settings = overlay(settings | schedule | {"warmup_epochs": args.warmup_epochs}, flags)
    settings |= {name: schedule[name] for name in ("sched", "epochs")}  # These follow the flags already.

    if "batch_size" not in flags:
        sizes = (args.batch_size, args.grad_accum_steps, processes, batch)
        _logger.info("timm's batch_size %d × grad_accum_steps %d × %d processes is --batch-size %d.", *sizes)
    if lacking:
        listed = ", ".join(f"{name}: {script[name]}" for name in lacking)
        raise IGOError(
            f"the trainer cannot honour these keys of {path}; use timm's train.py, or delete them: {listed}"
        )
    return settings


def _lacking(script: Mapping[str, Any]) -> list[str]:
    """List the keys whose values ask for something that our trainer cannot do."""
    honoured = SCRIPT_KEYS - _LACKING.keys() - _IMPLIED.keys()
    lacking = []
    for name, value in script.items():
        if name in honoured or (name not in _LACKING and name.startswith(_OPTIONS_OF_SWITCHES)):
            continue
        harmless = (None, _IMPLIED[name]) if name in _IMPLIED else (_LACKING.get(name),)
        if (value or None) not in harmless:
            lacking.append(name)
    return lacking


def _opt_kwargs(script: Mapping[str, Any], args: Namespace) -> dict[str, Any]:
    """Gather the script's optimizer flags into one mapping of keywords."""
    keywords = {"eps": args.opt_eps, "betas": args.opt_betas}
    keywords |= {name: script.get(name) or None for name in _LAYER_DECAY_OPTIONS}
    return {name: value for name, value in keywords.items() if value is not None} | args.opt_kwargs


def _data(script: Mapping[str, Any], flags: Mapping[str, Any], path: str) -> dict[str, Any]:
    """Convert the script's data set and splits to our trainer's settings."""
    kind, _, name = str(script.get("dataset") or "").partition("/")
    if kind not in ("", "hfds", "hfids") and "dataset" not in flags:
        raise IGOError(
            f"{path} names the data set {script['dataset']}; give a Hub name or a path as --dataset"
        )
    named = {"dataset": name or script.get("data_dir") or script.get("data")}
    named |= {key: script.get(key) for key in ("train_split", "val_split")}
    if "holdout" in flags:
        del named["val_split"]
    usual = {"train_split": "train", "val_split": "validation"}  # Left out, these find the same splits.
    return {key: value for key, value in named.items() if value and value != usual.get(key)}


def _refused_by_plans(args: Namespace) -> list[str]:
    """List the script's scheduler keys that are set, and that the paper's plan cannot honour."""
    names = {flag.removeprefix("--").replace("-", "_"): off for flag, off in REFUSED_OPTIONS.values()}
    return [name for name, off in names.items() if getattr(args, name) not in (None, *off)]


def _schedule(args: Namespace) -> dict[str, Any]:
    """Convert the script's scheduler flags to `sched`, `sched_kwargs` and `epochs`.

    timm's own factory reads them, and says how long the run is with its cycles, cool-down and warm-up.
    """
    import torch
    from timm.scheduler import create_scheduler_v2, scheduler_kwargs

    options = inspect.unwrap(scheduler_kwargs)(args)
    if options["decay_epochs"] is None:  # Later scripts mean the default, but timm 1.0.29 would fail.
        del options["decay_epochs"]
    try:
        _, epochs = create_scheduler_v2(
            torch.optim.SGD([torch.zeros(1)], 1), **options, updates_per_epoch=100
        )
    except (ValueError, TypeError, AssertionError, ArithmeticError) as error:
        raise IGOError(f"timm cannot create the schedule {args.sched}: {error}") from error
    defaults = {
        name: each.default for name, each in inspect.signature(create_scheduler_v2).parameters.items()
    }
    defaults |= {"sched": args.sched, "num_epochs": epochs, "warmup_epochs": args.warmup_epochs}
    defaults["decay_milestones"] = list(defaults["decay_milestones"])
    keywords = {name: value for name, value in options.items() if value != defaults[name]}
    if args.sched == "none":
        args.warmup_epochs, keywords = 0, {}  # The script's warm-up belongs to its scheduler.
    return {"sched": args.sched, "sched_kwargs": keywords, "epochs": epochs}
