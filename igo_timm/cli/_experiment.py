"""Provides `run_experiment`, the command line that every experiment's recipe shares."""

import argparse
import logging
import math
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from igo_timm._checks import check_choice, check_number, check_whole, flag_of, setting
from igo_timm._errors import IGOError
from igo_timm.cli._flags import add_flags
from igo_timm.cli._support import Parser, add_training_flags, is_main_process, run_command
from igo_timm.report._tables import text_table
from igo_timm.trainer._settings import FREE_SETTINGS
from igo_timm.trainer.data._settings import DEFAULT_DATASET
from igo_timm.trainer.experiments._experiment import SUMMARIES, Experiment, Pages
from igo_timm.trainer.experiments._grid import Grid, GridRun, departures, make_runs, shard_of
from igo_timm.trainer.experiments._outcomes import read_outcome, with_one_rule
from igo_timm.trainer.experiments._running import (
    SAVING_SECONDS,
    Command,
    saved_progress,
    train_in_jobs,
    train_run,
)
from igo_timm.trainer.experiments._summary import check_unused, output_folder
from igo_timm.trainer.experiments._timing import hours_text

_logger = logging.getLogger(__name__)
_SHORT_EPOCHS = 15
_SCALES = ("paper", "short", "small_net", "cpu", "smoke")
_ON_THE_PAPERS_NETWORKS = ("paper", "short")
# These scales are a grid's paper scale with a few changes. BatchNorm sees a whole batch of up to 2,048.
_EXACT_BATCHES = {"few_shapes": "never", "micro_batch_size": 2048}
_CHANGES_TO_PAPER_SCALE: dict[str, dict[str, Any]] = {
    "short": {"epochs": _SHORT_EPOCHS, "precision": "auto", **_EXACT_BATCHES},
    "small_net": {"precision": "fp32", **_EXACT_BATCHES},
}
_EPILOG = (
    "Any other flag of `igo-timm train --help`, such as --precision or --compile, changes all runs alike. "
    "The runs' settings depend on --scale."
)


@dataclass(frozen=True, kw_only=True)
class _Options:
    """The flags that control a grid as a whole, and not the training of one of its runs."""

    scale: str = setting(
        "cpu",
        f"paper: the paper's networks at full length, for a GPU. short: those for {_SHORT_EPOCHS} epochs, "
        "which takes hours a run on a CPU. small_net: a small network at full length. cpu: that on part of "
        "the data, in minutes a run. smoke: a few updates, to check the set-up.",
    )
    seeds: int = setting(1, "How many seeds.")
    first_seed: int = setting(0, "The lowest seed.")
    jobs: int = setting(1, "Runs at a time, spread over the GPUs or the CPU's cores.")
    shard: str = setting("0/1", "I/N runs part I of N, counting from 0.")
    minutes: float | None = setting(None, "End within this time, saved and summarised.")
    dry_run: bool = setting(False, "List the runs and their hours on this machine, and stop.")

    def __post_init__(self) -> None:
        check_choice("--scale", self.scale, _SCALES)
        check_whole("--seeds", self.seeds)
        check_whole("--jobs", self.jobs)
        if self.minutes is not None:
            check_number("--minutes", self.minutes, above=0)
        if (self.jobs > 1 or self.minutes) and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise IGOError("--jobs and --minutes start processes of their own; start the recipe with python")


def run_experiment(
    summary: str | Sequence[Mapping[str, Any]],
    grid: Grid | None = None,
    *,
    description: str | None = None,
    argv: Sequence[str] | None = None,
) -> int:
    """Run a recipe as a command: read its flags, train its grid, and summarise.

    Args:
        summary: `"curves"`, `"batch_sweep"`, `"critical_batch"`, or `"smoothing"`, which takes no grid. Or a
            list of experiments, each with its `summary`, `grid`, `description`, `figures` and `model`.
        grid: `grid(scale, model)` gives each run's keywords of `train`, with `epochs`, a `group` and a
            `label`. A run may have the callbacks `on_epoch` and `on_update`.
        description: The head of `--help` and of summary.md.
        argv: The flags; by default the process's own.

    Returns:
        The exit code.
    """
    start = time.monotonic()
    several = not isinstance(summary, str)
    parts: Any = summary if several else [{"summary": summary, "grid": grid, "description": description}]
    for part in parts:
        check_choice("summary", part["summary"], SUMMARIES)
        if (part.get("grid") is None) != (part["summary"] == "smoothing"):
            raise IGOError("every summary needs a grid, except smoothing, which takes none")
    flags = _read_flags(argv, description, several)
    as_command = _without_smoke_warnings if flags.get("scale") == "smoke" else run_command

    def command() -> None:
        given = {each.name: flags.pop(each.name) for each in fields(_Options) if each.name in flags}
        options = _Options(**given)
        pages = _pages(parts, several, description or "", options, flags)
        _run(pages, options, as_command, deadline=start + 60 * (options.minutes or math.inf))

    return as_command(command)


def _pages(
    parts: Sequence[Mapping[str, Any]],
    several: bool,
    description: str,
    options: _Options,
    flags: dict[str, Any],
) -> Pages:
    """Build those of a recipe's experiments, `parts`, that the flags select, and return their pages.

    If the recipe lists `several`, each gets a folder of its own in the output folder.
    """
    figures = set(flags.pop("figures", None) or ())
    full_size = options.scale in _ON_THE_PAPERS_NETWORKS
    both_networks = several and full_size and "model" not in flags
    model = flags.pop("model", "resnet18_cifar" if full_size else "convnet_cifar_small")

    name_parts = [Path(sys.argv[0]).stem]
    if several:
        name_parts += [options.scale]
    elif parts[0]["grid"]:
        name_parts += [options.scale, Path(model).name]
    output = output_folder(flags.pop("output", f"runs/{'-'.join(name_parts)}"))
    if unknown := figures - {number for part in parts for number in part.get("figures", ())}:
        raise IGOError(f"no experiment gives figure {min(unknown)}")

    experiments, folders, other_networks = [], [], {}
    for part in parts:
        folder = output / f"figure-{part['figures'][0]}" if several else output
        folders.append(folder)
        asked = figures.intersection(part.get("figures", ()))
        if figures and not asked:
            continue
        own = part.get("model", model) if both_networks else model
        if part.get("model") in (None, _paper_model(own)):
            experiments.append(_experiment(part, folder, own, options, flags))
        elif asked:
            raise IGOError(
                f"figure {min(asked)} is of {part['model']}, and these runs would train {own}; "
                f"give --model {part['model']}"
            )
        else:
            other_networks[folder] = part["model"]
    trains_nothing = not several and not parts[0]["grid"]
    if trains_nothing and (unused := flags.keys() - {"dataset"}):
        raise IGOError(f"this recipe trains nothing, so it has no use for {', '.join(unused)}")
    return Pages(experiments, output, folders if several else (), description, other_networks)


def _read_flags(argv: Sequence[str] | None, description: str | None, several: bool) -> dict[str, Any]:
    """Return the flags that were typed. `--help` lists the grid's own, and points to the trainer's many."""
    own = Parser(description=description, epilog=_EPILOG, argument_default=argparse.SUPPRESS)
    own.add_argument("--model", metavar="NAME", help="Any timm model. Default: that of --scale.")
    own.add_argument("--dataset", metavar="NAME_OR_PATH", help=f"The images. [{DEFAULT_DATASET}]")
    own.add_argument("--output", metavar="FOLDER", help="Where runs and summaries go. Default: under runs/.")
    if several:
        own.add_argument("--figures", nargs="+", type=int, metavar="N", help="Run only what these need.")
    add_flags(own, "the grid", _Options)
    known, others = own.parse_known_args(argv)
    training = Parser(add_help=False)
    add_training_flags(training)
    flags = vars(known) | vars(training.parse_args(others))
    if flags.get("resume") == "auto":  # A grid does that anyway, and the trainer's errors advise it.
        del flags["resume"]
    return flags


def _paper_model(model: str) -> str:
    """Return the name of the paper's network that `model` stands in for: WRN-28-10, or else ResNet18."""
    return model if model == "wrn28_10" else "resnet18_cifar"


def _experiment(
    part: Mapping[str, Any], folder: Path, model: str, options: _Options, flags: Mapping[str, Any]
) -> Experiment:
    """Build and check one experiment's runs from its entry in a recipe and the command's flags."""
    kind, grid, description = part["summary"], part.get("grid"), part.get("description") or ""
    if grid is None:
        check_unused(folder)
        return Experiment(kind, folder, description)
    scale, seeds, dataset = options.scale, options.seeds, flags.get("dataset", DEFAULT_DATASET).rstrip("/")
    if scale in _CHANGES_TO_PAPER_SCALE:
        cells = [{**cell, **_CHANGES_TO_PAPER_SCALE[scale]} for cell in grid("paper", model)]
    else:
        cells = list(grid(scale, model))
    overrides = {"model": model, **flags, "dataset": dataset}
    runs = make_runs(folder, with_one_rule(cells, folder), seeds, overrides, options.first_seed)
    paper = {"model": _paper_model(model), "dataset": DEFAULT_DATASET}
    paper_runs = make_runs(folder, list(grid("paper", paper["model"])), 1, paper)

    caption = _caption(runs, options, flags)
    experiment = Experiment(kind, folder, description, caption, runs, departures(runs, paper_runs))
    experiment.check()
    return experiment


def _caption(runs: Sequence[GridRun], options: _Options, flags: Mapping[str, Any]) -> str:
    """Write the sentence for a grid's figures that names its model, data, epochs and seeds."""
    settings = [run.settings for run in runs]
    data = Path(settings[0]["dataset"]).name
    if any(each.get("train_num_samples") for each in settings):
        data = f"part of {data}"
    lengths = {each["epochs"] for each in settings}
    epochs = "one epoch" if max(lengths) == 1 else f"{max(lengths)} epochs"
    if len(lengths) > 1 or any(each.get("stop_grad_norm") for each in settings):
        epochs = f"up to {epochs}"
    seeds = "one seed" if options.seeds == 1 else f"{options.seeds} seeds"
    if options.first_seed:
        seeds += f" from seed {options.first_seed}"
    caption = f"{settings[0]['model']} was trained on {data} for {epochs}, with {seeds}."
    if options.scale == "smoke":
        caption += " That is too short to compare."
    # The epochs are said above, and the summary adds the precision that ran.
    changed = [
        flag_of(name) for name in flags if name not in {"dataset", "epochs", "precision", *FREE_SETTINGS}
    ]
    return f"{caption} The command also set {', '.join(changed)}." if changed else caption


def _without_smoke_warnings(function: Callable[[], object]) -> int:
    """Run a command with the warnings of too few images and updates hidden, and return its exit code.

    `--scale smoke` is that small by design, which its caption says once.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"This run makes only|\d+ evaluation classes have no training rows")
        return run_command(function)


def _run(pages: Pages, options: _Options, as_command: Command, deadline: float) -> None:
    """Train this shard's unfinished runs until the deadline, and write the summaries.

    Under `--dry-run`, only print the hours that they would take.
    """
    every = [run for experiment in pages.experiments for run in experiment.runs]
    outcomes = {run.folder: read_outcome(run) for run in every}
    left = [outcomes[run.folder] for run in shard_of(every, options.shard) if not outcomes[run.folder].ended]
    runs = [outcome.run for outcome in left]
    is_main = is_main_process()
    _logger.info("%d runs in %s. Left to do here: %d.", len(every), pages.output, len(left))
    if options.dry_run:
        named = {str(each.run.folder.relative_to(pages.output)): each for each in left}
        print(hours_text({name: (each.run.keywords, len(each.metrics)) for name, each in named.items()}))
        return

    def seconds_left() -> float:
        """Return the seconds that remain for training, after time is set aside to write the summaries."""
        return deadline - time.monotonic() - pages.slowest * (2 + options.jobs / 4)

    def publish_finished() -> None:
        if is_main:
            pages.publish(time.monotonic() + seconds_left() - SAVING_SECONDS, finished_only=True)

    def conclude() -> None:
        print(f"\n{text_table(pages.publish(deadline))}\n\nThe summary is {pages.output / 'summary.md'}.")

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            # SIGTERM acts as Ctrl-C, so that a stop between two runs still writes the summary.
            before = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, before)
        if is_main:
            stack.callback(conclude)
        if runs and (options.jobs > 1 or options.minutes):
            saved_before = saved_progress(runs)
            train_in_jobs(runs, options.jobs, as_command, seconds_left, publish_finished)
            if options.minutes and saved_progress(runs) == saved_before:
                raise IGOError(
                    f"--minutes {options.minutes:g} ran out before anything was trained, since starting, "
                    f"saving and drawing take that long here; give more minutes"
                )
        else:
            for number, run in enumerate(runs, start=1):
                publish_finished()
                _logger.info("Run %d of %d: %s", number, len(runs), run.name)
                train_run(run, is_main)
    if is_main and (unfinished := sum(not read_outcome(run).ended for run in every)):
        _logger.info("Unfinished: %d runs. To go on, repeat the command, for each shard.", unfinished)
