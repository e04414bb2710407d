"""Records in its folder how a grid's run ended, and reads that back for any shard on any machine."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Any, TypeVar

from igo_timm._errors import IGOError
from igo_timm.report._tables import Rows
from igo_timm.trainer._folder import (
    check_same_run,
    earlier_config,
    is_finished,
    read_config,
    read_metrics,
    write_json,
)
from igo_timm.trainer._settings import FREE_SETTINGS
from igo_timm.trainer.experiments._grid import Cell, GridRun

OUTCOME_FILE = "outcome.json"
_RESULT_FILE = "result.json"  # It stands for the whole folder on any machine, so it holds no path.
_NUMBERS = ("eval_top1", "train_loss", "updates", "seconds", "batch_size", "updates_to_threshold")
_PASSES = "micro-batch"
Item = TypeVar("Item")


@dataclass(frozen=True)
class RunOutcome:
    """What one run of a grid has produced so far: its metrics, and whether it has ended or diverged.

    `diverged` is the trainer's error message. `conditions` are what may differ between machines, such as the
    precision and the data's fingerprint.
    """

    run: GridRun
    metrics: Rows
    ended: bool = False
    diverged: str | None = None
    conditions: Mapping[str, str] = field(default_factory=dict)


def record_end(run: GridRun, diverged: str | None) -> None:
    """Write the files that mark a run as ended, with its settings, its metrics and any divergence."""
    end = {"diverged": diverged, "settings": _recorded(run)}
    result = {"settings": _recorded(run, portable=True), "conditions": _conditions(run.folder)}
    write_json(run.folder / _RESULT_FILE, end | result | {"metrics": read_metrics(run.folder)})
    write_json(run.folder / OUTCOME_FILE, end)


def read_outcome(run: GridRun) -> RunOutcome:
    """Read from its folder how far a grid's run has come. Refuse a folder that holds other settings."""
    folder, metrics = run.folder, checked_metrics(run.folder)
    has_ended = any((folder / name).exists() for name in (OUTCOME_FILE, _RESULT_FILE))
    if not has_ended and (config := earlier_config(folder, resume=True)):
        # `train` would inherit a setting that the grid has dropped. Under --init-from it must.
        inherited = config["settings"] if run.settings.get("init_from") else {}
        check_same_run(folder, config, run.checked(**inherited), loss=None)
        return RunOutcome(run, metrics)
    if end := read_record(folder / OUTCOME_FILE):
        wanted, conditions = _recorded(run), _conditions(folder)
    elif end := read_record(folder / _RESULT_FILE, metrics=list, conditions=dict):
        wanted, conditions = _recorded(run, portable=True), end["conditions"]
        metrics = _checked(end["metrics"], folder / _RESULT_FILE)
    else:
        return RunOutcome(run, [])
    for name in wanted | end["settings"]:
        if end["settings"].get(name) != wanted.get(name):
            raise IGOError(
                f"{folder} was run with {name}={end['settings'].get(name)!r}, not {wanted.get(name)!r}; "
                f"give the same settings, or another --output"
            )
    if end["diverged"] is None and not is_finished(metrics, run.settings["epochs"]):
        raise IGOError(f"{folder} lacks part of its metrics; copy it whole, or delete it")
    return RunOutcome(run, metrics, True, end["diverged"], conditions)


def read_record(path: Path, **kinds: type) -> dict[str, Any] | None:
    """Read a file that `record_end` wrote, or return None if it is missing.

    The result has `settings`, `diverged`, and each key of `kinds`, converted to the type given there.
    """
    try:
        record = json.loads(path.read_bytes())
        parts = {name: kind(record[name]) for name, kind in ({"settings": dict} | kinds).items()}
        return parts | {"diverged": record["diverged"]}
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise IGOError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):
        raise IGOError(f"{path} is damaged; delete it and run the grid again") from None


def checked_metrics(folder: Path) -> Rows:
    """Read a run's metrics.jsonl, and refuse rows that do not hold an epoch's numbers."""
    return _checked(read_metrics(folder), folder / "metrics.jsonl")


def _checked(metrics: Rows, path: Path) -> Rows:
    for row in metrics:
        if (
            not isinstance(row, dict)
            or not isinstance(row.get("epoch"), int)
            or any(not isinstance(row.get(name), int | float | None) for name in _NUMBERS)
        ):
            raise IGOError(f"{path} is damaged: each row must hold an epoch's numbers")
    return metrics


def at_real_batch_sizes(outcomes: Sequence[RunOutcome]) -> tuple[list[RunOutcome], list[str]]:
    """Relabel outcomes with the batch sizes that the trainer really used, after capping or rounding.

    Runs that thereby become equal are kept once. Return the outcomes, and a note if any size changed.
    """
    real = {}  # From a batch size that was asked for to the one that ran, where they differ.
    for outcome in outcomes:
        asked = outcome.run.settings["batch_size"]
        used = {row.get("batch_size", asked) for row in outcome.metrics}
        if len(used) == 1 and asked not in used:
            real[asked] = used.pop()
    kept: dict[tuple[str, int, int], RunOutcome] = {}
    for outcome in outcomes:
        run = outcome.run
        size = real.get(run.settings["batch_size"], run.settings["batch_size"])
        moved = replace(outcome, run=replace(run, settings={**run.settings, "batch_size": size}))
        kept.setdefault((run.group, size, run.seed), moved)  # A repeat is not one more seed.
    changes = ", ".join(f"{asked} as {used}" for asked, used in real.items())
    note = f"Batch sizes that were capped or rounded are shown as they ran, once each: {changes}."
    return list(kept.values()), [note] if real else []


def grouped(items: Iterable[Item], key: Callable[[Item], Any]) -> dict[Any, list[Item]]:
    groups: dict[Any, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def with_one_rule(cells: Sequence[Cell], grid: Path) -> list[Cell]:
    """Default each cell's `few_shapes` to "never", so that all runs of a grid cut their batches alike.

    The trainer's own default differs between a traded run and the others. A grid whose stored runs began
    without that setting goes on without it.
    """
    begun = [read_config(path.parent)["settings"] for path in grid.glob("runs/*/config.json")]
    if all(settings.get("few_shapes") for settings in begun):
        return [{"few_shapes": "never", **cell} for cell in cells]
    # A grid that was begun before its recipe had a rule goes on without one.
    rule = {"few_shapes"} if all("few_shapes" in cell for cell in cells) else set()
    return [{name: value for name, value in cell.items() if name not in rule} for cell in cells]


def _conditions(folder: Path) -> dict[str, str]:
    """Return what a run's config says of its precision, data, version and micro-batch."""
    if not (folder / "config.json").exists():
        return {}
    config = read_config(folder)
    data, version = config["data"]["fingerprint"], config["igo_timm_version"]
    found = {"precision": config["precision"], "training data": data, "version": version}
    return found | {_PASSES: _passes(config["settings"])}


def _passes(settings: Mapping[str, Any]) -> str:
    given = [name for name in ("micro_batch_size", "max_micro_batch_size") if settings.get(name)]
    return ", ".join(f"{name} {settings[name]}" for name in given) or "the default"


def precisions_used(outcomes: Sequence[RunOutcome]) -> str:
    """Return the precision of the runs that have ended, such as "bf16" or "bf16 and fp32"."""
    used = {each.conditions["precision"] for each in outcomes if "precision" in each.conditions}
    return " and ".join(sorted(used))


def condition_notes(outcomes: Sequence[RunOutcome]) -> list[str]:
    """Write a note for each way in which a grid's runs differ in precision, data, version or micro-batch."""
    notes = []
    for name in dict.fromkeys(name for each in outcomes for name in each.conditions if name != _PASSES):
        counts = Counter(each.conditions[name] for each in outcomes if name in each.conditions)
        shares = ", ".join(f"{count} in {value}" for value, count in sorted(counts.items()))
        if len(counts) > 1:
            notes.append(f"The runs differ in {name}: {shares}.")
    # A sweep's micro-batch differs from row to row, so compare each run with its own settings.
    other = [
        each for each in outcomes if each.conditions.get(_PASSES) not in (None, _passes(each.run.keywords))
    ]
    for passes, some in grouped(other, lambda each: each.conditions[_PASSES]).items():
        names = ", ".join(each.run.name for each in some)
        notes.append(
            f"BatchNorm saw another micro-batch than this page's settings give, {passes}, in: {names}."
        )
    return notes


def _recorded(run: GridRun, portable: bool = False) -> dict[str, Any]:
    """Return the run's settings that affect its result, in the form in which JSON gives them back.

    If `portable`, the data set's path is cut to its name.
    """
    settings = {name: value for name, value in run.settings.items() if name not in FREE_SETTINGS}
    if portable:
        settings["dataset"] = PurePath(settings["dataset"]).name
    return json.loads(json.dumps(settings, default=str))
