"""`igo-timm plan`. It loads no data, and torch only to ask timm for a schedule or an unusual optimizer."""

import argparse
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from igo_timm._checks import check_whole, flag_of
from igo_timm._errors import IGOError
from igo_timm.cli._flags import add_flags
from igo_timm.cli._yaml import read_yaml
from igo_timm.integrations.timm._preview import SCRIPT_FLAGS, preview_script
from igo_timm.plan._config import PLAN_SETTING_NAMES, IGOConfig
from igo_timm.plan._plan import stage_rows
from igo_timm.plan._run_schedule import RunSchedule, make_run_schedule
from igo_timm.plan._timeline import Limits, Timeline
from igo_timm.report._plan import plot_schedule, preview_text
from igo_timm.trainer._defaults import check_optimizer
from igo_timm.trainer._settings import TrainSettings, check_run, gather_settings, keeps_schedule

_logger = logging.getLogger(__name__)
_RUN_FLAGS = (
    *("opt", "opt_kwargs", "sched", "sched_kwargs", "lr", "momentum", "weight_decay"),
    *("batch_size", "epochs", "warmup_epochs"),
)
_SCRIPT_ONLY = ("world_size", *(name for name in SCRIPT_FLAGS if name not in _RUN_FLAGS))
_DEFAULT_SAMPLES = 50_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-c",
        "--config",
        type=Path,
        metavar="FILE",
        help="Preview timm's train.py on this YAML, or a run's args.yaml. Flags override the file, and they "
        "and their defaults are then the script's: --batch-size is that of one process.",
    )
    parser.add_argument(
        "--num-samples",
        type=int,
        metavar="N",
        help=f"The data set's size. Needed with -c. [{_DEFAULT_SAMPLES}]",
    )
    parser.add_argument("--json", action="store_true", help="Print only JSON: one object per stage.")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="Also draw the plan.")
    add_flags(parser, "run", TrainSettings, _RUN_FLAGS)
    add_flags(parser, "plan", IGOConfig, PLAN_SETTING_NAMES)
    group = parser.add_argument_group("train.py, with -c", argument_default=argparse.SUPPRESS)
    group.add_argument("--world-size", type=int, metavar="N", help="The number of processes. [1]")
    for name in _SCRIPT_ONLY[1:]:
        kind, _ = SCRIPT_FLAGS[name]
        if kind is bool:
            group.add_argument(flag_of(name), action="store_true")
        elif isinstance(kind, list):
            group.add_argument(flag_of(name), type=kind[0], nargs="+", metavar="N")
        else:
            group.add_argument(flag_of(name), type=kind, metavar="VALUE" if kind is str else "N")


def run(args: argparse.Namespace) -> None:
    typed = {
        name: value
        for name, value in vars(args).items()
        if name in (*_RUN_FLAGS, *PLAN_SETTING_NAMES, *_SCRIPT_ONLY)
    }
    if args.config:
        _show(args, _preview_script(args, typed))
        _logger.info("That is the run of timm's train.py, with its defaults, and not of igo-timm train.")
    elif misplaced := [flag_of(name) for name in _SCRIPT_ONLY if name in typed]:
        raise IGOError(
            f"{', '.join(misplaced)} of timm's train.py can be given only with -c FILE; our trainer takes a "
            f"schedule's options as --sched-kwargs"
        )
    else:
        _show(args, *_preview_trainer(args, gather_settings(typed)))


def _preview_script(args: argparse.Namespace, typed: dict[str, Any]) -> RunSchedule:
    """Work out the batch sizes that timm's train.py would use, from the YAML and the typed flags."""
    if "sched_kwargs" in typed:
        raise IGOError("train.py has no --sched-kwargs; give its own flags, such as --min-lr")
    settings = read_yaml(args.config) | typed
    if args.num_samples is None:
        raise IGOError("a YAML does not say how many images there are to train on; give --num-samples")
    if isinstance(keywords := settings.get("opt_kwargs", {}), dict):
        settings["opt_kwargs"] = keywords | {
            name: typed[name] for name in PLAN_SETTING_NAMES if name in typed
        }
    check_optimizer(str(settings.get("opt", "sgd")))
    return preview_script(settings, args.num_samples, typed.get("world_size", 1))


def _preview_trainer(args: argparse.Namespace, typed: dict[str, Any]) -> tuple[RunSchedule, list[str]]:
    """Work out the batch sizes that `igo-timm train` would use, and any notes to print with them."""
    num_samples = _DEFAULT_SAMPLES if args.num_samples is None else args.num_samples
    check_whole("num_samples", num_samples)
    check_optimizer(typed.get("opt", TrainSettings.opt))
    if keeps_schedule(typed):
        checked = check_run(**typed)
        from igo_timm.trainer._schedule import UserScheduling

        scheduling = UserScheduling(checked)
        return scheduling.create_driver(scheduling.toy_optimizer(), num_samples).run_schedule, []
    settings = TrainSettings(**{name: typed[name] for name in _RUN_FLAGS if name in typed})
    if settings.sched is not None and not settings.follows_plan:
        raise IGOError(f"--sched {settings.sched} is no plan; to trade that schedule, add --method trade")
    own = {name: typed[name] for name in PLAN_SETTING_NAMES if name in typed}
    config = IGOConfig(optimizer=settings.opt, momentum=settings.momentum, **own)
    baseline = Timeline.fixed(settings.batch_size, num_samples, settings.epochs * num_samples)
    notes = [] if settings.follows_plan else [f"To follow this plan, {settings.opt} needs --sched igo."]
    if settings.warmup_epochs:
        notes.append(f"Warm-up scales the plan's lr for {settings.warmup_epochs:g} epochs.")
    return make_run_schedule(config, baseline, Limits(), lr=settings.lr), notes


def _show(args: argparse.Namespace, run_schedule: RunSchedule, notes: Sequence[str] = ()) -> None:
    """Print the schedule as a table or as JSON, and draw it if `--plot` asks."""
    if args.plot:
        try:
            plot_schedule(run_schedule, args.plot)
        except (OSError, ValueError) as error:
            raise IGOError(f"cannot write {args.plot}: {error}") from error
    if args.json:
        print(json.dumps(stage_rows(run_schedule.plan), indent=1))
        for note in (run_schedule.headline, *run_schedule.plan.notes, *notes):
            _logger.info(note)
    else:
        print(preview_text(run_schedule), *notes, sep="\n")
