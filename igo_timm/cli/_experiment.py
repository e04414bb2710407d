"""The command line that every experiment's recipe shares."""

import argparse
import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from igo_timm._checks import check_choice, check_whole
from igo_timm._errors import IGOError
from igo_timm.cli._support import add_training_flags, is_main_process, make_parser, run_command
from igo_timm.data._settings import DEFAULT_DATASET
from igo_timm.experiments._accuracy import summarise_batch_sweep, summarise_curves
from igo_timm.experiments._critical_batch import summarise_critical_batch
from igo_timm.experiments._grid import Cell, Grid, Run, assign_shards, departures, make_runs, read_shard
from igo_timm.experiments._outcomes import Outcome, precision_notes, read_outcome
from igo_timm.experiments._running import listing, train_runs
from igo_timm.experiments._smoothing import summarise_smoothing
from igo_timm.experiments._summary import Summary, check_unused, output_folder, write_summary
from igo_timm.plan._noise import UNCOVERED, formula_of
from igo_timm.report._tables import text_table
from igo_timm.training._settings import FREE_SETTINGS, check_run

_logger = logging.getLogger(__name__)
_DEFAULT_MODELS = {"paper": "resnet18_cifar", "cpu": "convnet_cifar_small", "smoke": "convnet_cifar_small"}
_PAPER_MODELS = ("resnet18_cifar", "wrn28_10")
_SUMMARIES: dict[str, Callable[[Sequence[Outcome]], Summary]] = {
    "curves": summarise_curves,
    "batch_sweep": summarise_batch_sweep,
    "critical_batch": summarise_critical_batch,
    "smoothing": lambda outcomes: summarise_smoothing(),
}
# Checked before any run, since a summary that cannot be made would otherwise show only after the last.
_NEEDED_SETTINGS = {
    "batch_sweep": ("batch_size",),
    "critical_batch": ("batch_size", "opt", "lr", "momentum", "stop_grad_norm", "stop_after_epochs"),
}


def run_experiment(
    summary: str,
    grid: Grid | None = None,
    *,
    description: str | None = None,
    argv: Sequence[str] | None = None,
) -> int:
    """Run a recipe as a command: read its flags, train its grid, and summarise. Returns the exit code.

    Args:
        summary: Which figures and tables to make: `"curves"`, `"batch_sweep"`, `"critical_batch"`, or
            `"smoothing"`, which takes no grid.
        grid: Given the scale and the model's name, it returns one mapping per run: settings of `train`,
            `epochs` among them, with the run's `group` and its `label` within that group.
        description: For `--help` and the head of summary.md, whose title is its first line.
        argv: The flags, in place of the command line's.
    """
    check_choice("summary", summary, _SUMMARIES)
    if (grid is None) != (summary == "smoothing"):
        raise IGOError("every summary needs a grid, except smoothing, which takes none")
    parser = make_parser(description=description)
    _add_arguments(parser)
    flags = vars(parser.parse_args(argv))
    return run_command(lambda: _run(summary, grid, description or "", **flags))


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "the grid", "The other flags change all its runs alike, and their defaults depend on --scale."
    )
    group.add_argument(
        "--scale", choices=list(_DEFAULT_MODELS), default="cpu", help="its size (default: cpu)"
    )
    group.add_argument("--seeds", type=int, default=1, metavar="N", help="how many seeds (default: 1)")
    group.add_argument("--first-seed", type=int, default=0, metavar="S", help="the lowest (default: 0)")
    group.add_argument("--shard", default="0/1", metavar="I/N", help="run part I of N, counting from 0")
    group.add_argument("--dry-run", action="store_true", help="list the runs and their cost, and stop")
    add_training_flags(parser)


def _run(
    kind: str,
    grid: Grid | None,
    description: str,
    *,
    scale: str,
    seeds: int,
    first_seed: int,
    shard: str,
    dry_run: bool,
    model: str | None = None,
    dataset: str = DEFAULT_DATASET,
    output: str | None = None,
    **overrides: Any,
) -> None:
    own_shard, shard_count = read_shard(shard)
    dataset = dataset.rstrip("/")
    recipe = Path(sys.argv[0]).stem
    if grid is None:
        check_whole("--seeds", seeds)
        if overrides:
            raise IGOError(f"this recipe trains nothing, so it has no use for {', '.join(overrides)}")
        folder = output_folder(output or f"runs/{recipe}")
        check_unused(folder)
        _logger.info("This recipe trains nothing, and is the same at every scale, model and seed.")
        if own_shard != 0:
            _logger.info("Shard 0 makes all of it.")
        elif is_main_process() and not dry_run:
            _publish(_SUMMARIES[kind]([]), folder, description)
        return

    model = model or _DEFAULT_MODELS[scale]
    folder = output_folder(output or f"runs/{recipe}-{scale}-{Path(model).name}")
    cells, common = list(grid(scale, model)), {"model": model, "dataset": dataset}
    _check_cells(cells, common)
    runs = make_runs(cells, seeds, common | overrides, first_seed)
    for run in runs[: len(cells)]:
        _check(run, kind)
    points = {(run.group, run.settings.get("batch_size")) for run in runs}
    if kind in _NEEDED_SETTINGS and len(points) < len(cells):
        raise IGOError(f"the {kind} summary takes one run per group and batch_size; use more groups")
    paper_model = model if model in _PAPER_MODELS else _DEFAULT_MODELS["paper"]
    paper_runs = make_runs(
        list(grid("paper", paper_model)), 1, {"model": paper_model, "dataset": DEFAULT_DATASET}
    )
    changes = departures(runs, paper_runs)

    shards, ended = assign_shards(runs, shard_count), _ended(runs, folder)
    to_do = [run for run in runs if shards[run.name] == own_shard and run.name not in ended]
    if is_main_process():
        print(text_table(listing(runs, shards, ended)))
        if changes:
            print(f"\n{text_table(changes)}")
        print(
            f"\n{len(runs)} runs in {folder}, at a cost of {sum(run.cost for run in runs):,.2f} "
            f"CIFAR-100 epochs. Left to do here: {len(to_do)}, at {sum(run.cost for run in to_do):,.2f}.",
            flush=True,
        )
    if dry_run:
        return
    train_runs(to_do, folder, is_main=is_main_process())
    if not is_main_process():
        return

    ended = _ended(runs, folder)
    if len(ended) < len(runs):
        _logger.info(
            "Other shards have %d runs left. The last to end writes the summary; if they ran elsewhere, copy "
            "their runs into %s and run this command again.",
            len(runs) - len(ended),
            folder / "runs",
        )
        return
    summary = _SUMMARIES[kind](list(ended.values()))
    summary = replace(
        summary,
        tables={**summary.tables, "Departures from the paper": changes},
        notes=[*summary.notes, *precision_notes(folder, runs)],
    )
    caption = f"{model} on {Path(dataset).name}, {scale} scale, {seeds} seed{'s' * (seeds > 1)}"
    if first_seed:
        caption += f" from seed {first_seed}"
    if changed := [name for name in overrides if name not in FREE_SETTINGS]:
        caption += f"; changed: {', '.join(changed)}"
    _publish(summary, folder, description, caption)


def _check_cells(cells: Sequence[Cell], common: Mapping[str, str]) -> None:
    """The command's model, data and seeds would otherwise replace a run's own without a word."""
    for cell in cells:
        for name, flag in (("model", "--model"), ("dataset", "--dataset"), ("seed", "--seeds")):
            if name in cell and cell[name] != common.get(name):
                raise IGOError(f"a run of a grid cannot set its own {name}; use {flag}")


def _check(run: Run, kind: str) -> None:
    checked = check_run(**{name: value for name, value in run.keywords.items() if name != "dataset"})
    if missing := [name for name in _NEEDED_SETTINGS.get(kind, ()) if run.settings.get(name) is None]:
        raise IGOError(f"the {kind} summary needs each run to set {', '.join(missing)}")
    if kind != "critical_batch":
        return
    train = checked.train
    if formula_of(train.opt, train.momentum, checked.plan.variant or "paper") == UNCOVERED:
        raise IGOError(
            f"proposition 3.1 covers SGD, SHB and the paper's QHM, not {train.opt} as it is set here"
        )
    if train.follows_timm_schedule or checked.plan.method != "constant":
        raise IGOError(
            "proposition 3.1 is for a constant lr, momentum and batch; leave out the plan or --sched"
        )
    if train.epochs <= train.stop_after_epochs:
        raise IGOError(
            f"ε is first tested after {train.stop_after_epochs} epochs, so {train.epochs} cannot reach it; "
            f"raise --epochs or lower --stop-after-epochs"
        )


def _ended(runs: Sequence[Run], folder: Path) -> dict[str, Outcome]:
    return {run.name: outcome for run in runs if (outcome := read_outcome(folder, run)) is not None}


def _publish(summary: Summary, folder: Path, description: str, caption: str = "") -> None:
    write_summary(summary, folder, description=description, caption=caption)
    print(f"\n{text_table(next(iter(summary.tables.values())))}\n\nThe summary is {folder / 'summary.md'}.")
