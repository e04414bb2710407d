"""A grid's runs: their settings, their cost, and their division into shards."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from igo_timm._checks import check_whole
from igo_timm._errors import IGOError
from igo_timm.plan._config import PLAN_SETTING_NAMES
from igo_timm.plan._make_plan import DEFAULT_BATCH_SIZE

Cell = Mapping[str, Any]
Grid = Callable[[str, str], Iterable[Cell]]

MAX_SEEDS = 100
_COST_UNIT = 50_000  # One CIFAR-100 epoch.
_EVALUATION_SAMPLES = 10_000
_UPDATE_COST = 7  # In training samples, as is the next: what makes tiny batches and short epochs slow.
_EVALUATION_COST = 0.3
_NAMES = ("group", "label")


@dataclass(frozen=True)
class Run:
    """One call of `train`. `settings` holds all its arguments but `output`."""

    group: str
    label: str
    settings: Mapping[str, Any]
    overruled: Sequence[str] = ()  # The grid's own settings that --opt-kwargs replaces.

    @property
    def keywords(self) -> dict[str, Any]:
        """What `train` is given."""
        return {name: value for name, value in self.settings.items() if name not in self.overruled}

    @property
    def seed(self) -> int:
        return self.settings["seed"]

    @property
    def name(self) -> str:
        return file_name(f"{self.group}-{self.label}-seed{self.seed}")

    @property
    def cost(self) -> float:
        """An estimate in CIFAR-100 epochs. It reads no data, so that every machine finds the same shards."""
        samples = self.settings.get("train_num_samples") or _COST_UNIT
        updates = samples / (self.settings.get("batch_size") or DEFAULT_BATCH_SIZE)
        scored = self.settings.get("val_num_samples") or _EVALUATION_SAMPLES
        epoch = samples + _UPDATE_COST * updates + _EVALUATION_COST * scored
        return self.settings["epochs"] * epoch / _COST_UNIT


def file_name(text: str) -> str:
    return re.sub(r"[^a-z0-9._-]+", "_", text.lower()).strip("._")


def make_runs(
    cells: Sequence[Cell], seeds: int, overrides: Mapping[str, Any], first_seed: int = 0
) -> list[Run]:
    """Every cell at every seed. One seed's runs come before the next's."""
    check_whole("--seeds", seeds, at_most=MAX_SEEDS)
    check_whole("--first-seed", first_seed, at_least=0, at_most=2**32)
    if not cells or not all(name in cell for cell in cells for name in (*_NAMES, "epochs")):
        raise IGOError("a grid needs at least one run, each with a group, a label and epochs")
    for name in overrides:
        if name in ("seed", "resume"):
            raise IGOError(
                f"{_flag(name)} is set by the grid, which always resumes and takes its seeds from --seeds"
            )
    # The trainer also takes a plan's settings from opt_kwargs.
    for name in (*overrides, *overrides.get("opt_kwargs", ())):
        if any(cell.get(name) != cells[0].get(name) for cell in cells):
            raise IGOError(
                f"{_flag(name)} is what this grid varies; to change its values, edit a copy of the recipe"
            )
    overruled = tuple(
        name
        for name in overrides.get("opt_kwargs", ())
        if name in PLAN_SETTING_NAMES and name not in overrides
    )
    runs = [
        Run(str(cell["group"]), str(cell["label"]), {**_settings(cell), **overrides, "seed": seed}, overruled)
        for seed in range(first_seed, first_seed + seeds)
        for cell in cells
    ]
    groups = {run.group for run in runs}
    if len({run.name for run in runs}) < len(runs) or len(set(map(file_name, groups))) < len(groups):
        raise IGOError(
            "two runs or groups of the grid would share a file name; make them differ in a to z or 0 to 9"
        )
    return runs


def read_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text)
    if not match or int(match[1]) >= int(match[2]):
        raise IGOError(f"--shard must be I/N with I from 0 to N - 1, such as 0/2 or 1/2, not {text!r}")
    return int(match[1]), int(match[2])


def assign_shards(runs: Sequence[Run], shards: int) -> dict[str, int]:
    """Each run's shard, by name. The dearest run that is left goes to the shard with the least work."""
    loads = [0.0] * min(shards, len(runs))
    assigned = {}
    for run in sorted(runs, key=lambda run: -run.cost):
        assigned[run.name] = lightest = loads.index(min(loads))
        loads[lightest] += run.cost
    return assigned


def departures(runs: Sequence[Run], paper_runs: Sequence[Run]) -> list[dict[str, str]]:
    """The settings whose values differ between a grid and the same grid at paper scale."""

    def values(some_runs: Sequence[Run], name: str) -> str:
        found = [run.settings[name] for run in some_runs if name in run.settings]
        if name == "dataset":  # A copy on disk is the same data, and its path is nobody else's business.
            found = [PurePath(value).name for value in found]
        return ", ".join(dict.fromkeys(map(str, found))) or (
            "all" if name.endswith("_samples") else "default"
        )

    names = dict.fromkeys(name for run in (*runs, *paper_runs) for name in run.settings)
    rows = [
        {"setting": name, "paper scale": values(paper_runs, name), "here": values(runs, name)}
        for name in names
        if name not in ("seed", "progress", "workers")
    ]
    return [row for row in rows if row["paper scale"] != row["here"]]


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _settings(cell: Cell) -> dict[str, Any]:
    return {name: value for name, value in cell.items() if name not in _NAMES}
