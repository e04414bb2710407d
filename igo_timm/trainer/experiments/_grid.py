"""Expands a grid into its runs, estimates their cost, and divides them into shards."""

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from igo_timm._checks import check_whole, flag_of
from igo_timm._errors import IGOError
from igo_timm.plan._config import PLAN_SETTING_NAMES
from igo_timm.plan._make_plan import DEFAULT_BATCH_SIZE
from igo_timm.trainer._settings import FEW_SHAPES_GROWTH, RunSettings, check_run

Cell = Mapping[str, Any]
Grid = Callable[[str, str], Iterable[Cell]]

MAX_SEEDS = 100
# What a run gets that leaves these settings out.
_UNSET = {"train_num_samples": "all", "val_num_samples": "all", "few_shapes": "never", "precision": "auto"}
_CALLBACKS = ("on_update", "on_epoch")
# Scoring one image, and an update's fixed work, each cost as much as training on this many images.
EVALUATION_COST = 0.3
_UPDATE_COST = 7
_SAVE_MINUTES = 2  # On a GPU, a save takes nearly as long as an epoch of CIFAR-100.


@dataclass(frozen=True)
class GridRun:
    """One run of a grid: its group, its label and its settings for `train`. `grid` is the grid's folder."""

    grid: Path
    group: str
    label: str
    settings: Mapping[str, Any]
    overruled: Collection[str] = ()  # The grid's own settings that --opt-kwargs replaces.
    callbacks: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # They are not recorded.

    @property
    def keywords(self) -> dict[str, Any]:
        """The settings that `train` is given, without `output` and the callbacks."""
        given = {name: value for name, value in self.settings.items() if name not in self.overruled}
        if given.get("few_shapes") == "always" and "micro_batch_size" not in given:
            # The trainer's own limit follows the free memory, so runs that share a GPU would differ.
            given.setdefault("max_micro_batch_size", FEW_SHAPES_GROWTH * self.batch_size)
        return {"save_minutes": _SAVE_MINUTES} | given

    def checked(self, **defaults: Any) -> RunSettings:
        """Validate the run's settings, with `defaults` for those that it leaves out, and return them."""
        given = {name: value for name, value in self.keywords.items() if name != "dataset"}
        return check_run(**defaults | given)

    @property
    def batch_size(self) -> int:
        return self.settings.get("batch_size") or DEFAULT_BATCH_SIZE

    @property
    def seed(self) -> int:
        return self.settings["seed"]

    @property
    def name(self) -> str:
        return file_name(f"{self.group}-{self.label}-seed{self.seed}")

    @property
    def folder(self) -> Path:
        return self.grid / "runs" / self.name

    @property
    def cost(self) -> float:
        """A rough estimate of the run's work, in training samples, by which shards are balanced.

        It reads no data, so every machine finds the same shards.
        """
        samples = self.settings.get("train_num_samples") or 50_000
        scored = self.settings.get("val_num_samples") or 10_000
        epoch = samples * (1 + _UPDATE_COST / self.batch_size) + EVALUATION_COST * scored
        return self.settings["epochs"] * epoch


def file_name(text: str) -> str:
    """Turn text into a safe file name in small letters."""
    return re.sub(r"[^a-z0-9._-]+", "_", text.lower()).strip("._")


def make_runs(
    grid: Path, cells: Sequence[Cell], seeds: int, overrides: Mapping[str, Any], first_seed: int = 0
) -> list[GridRun]:
    """Make one run for each of a grid's cells at each seed, with `overrides` applied to all.

    A cell is one run's settings. One seed's runs come before the next's.
    """
    check_whole("--seeds", seeds, at_most=MAX_SEEDS)
    check_whole("--first-seed", first_seed, at_least=0, at_most=2**32)
    if not cells or not all(name in cell for cell in cells for name in ("group", "label", "epochs")):
        raise IGOError("a grid needs at least one run, each with a group, a label and epochs")
    if overrides.keys() & {"seed", "resume"}:
        raise IGOError("a grid takes no --seed or --resume FOLDER: it always resumes, and takes --seeds")
    for name, flag in (("model", "--model"), ("dataset", "--dataset"), ("seed", "--seeds")):
        if any(name in cell and cell[name] != overrides.get(name) for cell in cells):
            raise IGOError(f"a run of a grid cannot set its own {name}; use {flag}")
    # The trainer also takes a plan's settings from opt_kwargs.
    for name in (*overrides, *overrides.get("opt_kwargs", ())):
        if any(cell.get(name) != cells[0].get(name) for cell in cells):
            raise IGOError(f"{flag_of(name)} is what this grid varies; change it in a copy of the recipe")
    overruled = set(overrides.get("opt_kwargs", ())).intersection(PLAN_SETTING_NAMES) - overrides.keys()
    runs = []
    for seed, cell in itertools.product(range(first_seed, first_seed + seeds), cells):
        settings = {**cell, **overrides, "seed": seed}
        group, label = str(settings.pop("group")), str(settings.pop("label"))
        callbacks = {name: settings.pop(name) for name in _CALLBACKS if name in settings}
        runs.append(GridRun(grid, group, label, settings, overruled, callbacks))
    groups = {run.group for run in runs}
    if len({run.name for run in runs}) < len(runs) or len(set(map(file_name, groups))) < len(groups):
        raise IGOError("two runs or groups would share a file name; make them differ in a to z or 0 to 9")
    return runs


def shard_of(runs: Sequence[GridRun], shard: str) -> list[GridRun]:
    """Divide the runs into N parts of about equal cost, and return the part that `shard`, "I/N", names.

    The runs keep their order.
    """
    match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", shard)
    if not match or int(match[1]) >= int(match[2]):
        raise IGOError(f"--shard must be I/N with I from 0 to N - 1, such as 0/2 or 1/2, not {shard!r}")
    loads = [0.0] * min(int(match[2]), len(runs))
    assigned = {}
    for run in sorted(runs, key=lambda run: -run.cost):
        assigned[run.folder] = lightest = loads.index(min(loads))
        loads[lightest] += run.cost
    return [run for run in runs if assigned[run.folder] == int(match[1])]


def departures(runs: Sequence[GridRun], paper_runs: Sequence[GridRun]) -> list[dict[str, str]]:
    """Return a table of the settings whose values differ between a grid and the same grid at paper scale."""

    def values(some_runs: Sequence[GridRun], name: str) -> str:
        found = [run.settings[name] for run in some_runs if name in run.settings]
        if name == "dataset":  # A copy on disk is the same data, and its path is nobody else's business.
            found = [PurePath(value).name for value in found]
        return ", ".join(dict.fromkeys(map(str, found))) or _UNSET.get(name, "default")

    names = dict.fromkeys(name for run in (*runs, *paper_runs) for name in run.settings)
    rows = [
        {"setting": name, "paper scale": values(paper_runs, name), "here": values(runs, name)}
        for name in names
        if name not in ("seed", "progress", "workers")
    ]
    return [row for row in rows if row["paper scale"] != row["here"]]
