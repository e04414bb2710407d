"""The study's runs, as the rows of one CSV file. It is all that is needed to go on, or to summarise."""

import csv
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, get_type_hints

from filelock import FileLock, Timeout

from igo_timm import IGOError
from igo_timm.experiments._grid import file_name
from igo_timm.report._tables import write_csv
from igo_timm.training._folder import replacing


class Trial(NamedTuple):
    """`arm` is stock, control, trade or a variant. `setting` digests the workload, data and trade's rules."""

    workload: str
    schedule: str
    arm: str
    batch_size: int
    lr: float
    split: str
    seed: int
    setting: str

    @property
    def name(self) -> str:
        return file_name("-".join(map(str, self)))


class Result(NamedTuple):
    """A run that diverged has an infinite loss. What a run does not measure is NaN."""

    updates: int
    loss: float
    top1: float = math.nan
    noise_scale: float = math.nan


class NotRun(Exception):
    """Its argument lists the trials that are missing."""


class Ledger:
    """Several processes may share one: each takes a run that no other has begun."""

    def __init__(self, folder: Path, run: Callable[[Trial, Path], Result] | None = None) -> None:
        self._path, self._runs, self._run = folder / "runs.csv", folder / "runs", run

    def results(self, trials: Sequence[Trial]) -> list[Result]:
        """Make those that are missing. With nothing to run them, raise `NotRun`."""
        for timeout in (0, -1):  # First the free ones. Then wait for the others, whose process may have died.
            for trial in self._missing(trials):
                if self._run is None:
                    raise NotRun(self._missing(trials))
                try:
                    with FileLock(self._runs / f"{trial.name}.lock", timeout=timeout):
                        if self._missing([trial]):
                            self._add(trial, self._run(trial, self._runs / trial.name))
                except Timeout:
                    continue
        rows = self.read()
        return [rows[trial] for trial in trials]

    def read(self) -> dict[Trial, Result]:
        if not self._path.exists():
            return {}
        rows = {}
        try:
            for row in csv.DictReader(self._path.read_text(encoding="utf-8-sig").splitlines()):
                trial, result = (
                    [kind(row[name]) for name, kind in get_type_hints(part).items()]
                    for part in (Trial, Result)
                )
                rows[Trial(*trial)] = Result(*result)
        except (KeyError, TypeError, ValueError, csv.Error) as error:
            raise IGOError(f"{self._path} is not as this recipe wrote it ({error!r}); restore it") from None
        return rows

    def _missing(self, trials: Sequence[Trial]) -> list[Trial]:
        rows = self.read()
        return [trial for trial in trials if trial not in rows]

    def _add(self, trial: Trial, result: Result) -> None:
        with FileLock(self._runs / "ledger.lock"), replacing(self._path) as scratch:
            rows = sorted((self.read() | {trial: result}).items())
            write_csv([key._asdict() | value._asdict() for key, value in rows], scratch)
