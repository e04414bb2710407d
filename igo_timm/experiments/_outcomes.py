"""How a grid's run ended, recorded in its folder so that any shard, on any machine, can read it."""

import json
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from igo_timm._errors import IGOError
from igo_timm.experiments._grid import Run
from igo_timm.report._tables import Rows
from igo_timm.training._files import write_json
from igo_timm.training._folder import read_metrics
from igo_timm.training._settings import FREE_SETTINGS

_FILE = "outcome.json"
Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Outcome:
    """A run that has ended. `diverged` is the trainer's message, or None for a run that finished."""

    run: Run
    metrics: Rows
    diverged: str | None = None


def run_folder(output: Path, run: Run) -> Path:
    return output / "runs" / run.name


def record_end(output: Path, run: Run, diverged: str | None) -> None:
    write_json(run_folder(output, run) / _FILE, {"diverged": diverged, "settings": _recorded(run)})


def read_outcome(output: Path, run: Run) -> Outcome | None:
    """None if the run has not ended. It is an error if the folder holds a run with other settings."""
    folder = run_folder(output, run)
    path = folder / _FILE
    if not path.exists():
        return None
    try:
        record = json.loads(path.read_bytes())
        diverged, stored = record["diverged"], dict(record["settings"])
    except (ValueError, KeyError, TypeError):
        raise IGOError(f"{path} is damaged; delete it and run the command again") from None
    wanted = _recorded(run)
    for name in wanted | stored:
        if stored.get(name) != wanted.get(name):
            raise IGOError(
                f"{folder} was run with {name}={stored.get(name)!r}, not {wanted.get(name)!r}; "
                f"give the same settings, or another --output"
            )
    metrics = read_metrics(folder)
    if diverged is None and not _is_complete(metrics, run):
        raise IGOError(f"{folder} lacks part of its metrics.jsonl; copy it whole, or delete {_FILE} there")
    return Outcome(run, metrics, diverged)


def grouped(outcomes: Iterable[Outcome], key: Callable[[Run], Key]) -> dict[Key, list[Outcome]]:
    groups: dict[Key, list[Outcome]] = {}
    for outcome in outcomes:
        groups.setdefault(key(outcome.run), []).append(outcome)
    return groups


def _is_complete(metrics: Rows, run: Run) -> bool:
    return len(metrics) == run.settings["epochs"] or any("updates_to_threshold" in row for row in metrics)


def _recorded(run: Run) -> dict[str, Any]:
    """The settings as they come back from JSON."""
    settings = {name: value for name, value in run.settings.items() if name not in FREE_SETTINGS}
    return json.loads(json.dumps(settings, default=str))
