"""A plan: the immutable table of a run's stages, and how two of them differ."""

import bisect
import functools
import itertools
import json
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from fractions import Fraction
from typing import Any, NamedTuple, Self, overload

from igo_timm._errors import IGOError


@dataclass(frozen=True)
class Stage:
    """The settings that hold during one stage of a run.

    Attributes:
        stage: Its number, from 0.
        lr: The learning rate.
        momentum: The momentum.
        batch_size: The samples of an update, over all processes.
        delta: The noise that those three make.
        target: The noise that the stage aims at.
    """

    stage: int
    lr: float
    momentum: float
    batch_size: int
    delta: float
    target: float


_STAGE_VALUES = tuple(column.name for column in fields(Stage) if column.name != "stage")


@dataclass(frozen=True)
class Plan(Sequence[Stage]):
    """A sequence of stages that divide a run's samples. `make_plan` builds it.

    Attributes:
        stages: The table.
        total_samples: The run's length, or None where the data set's size is unknown.
        lr_takes_over: The stage at which the batch or the momentum runs out and lr takes the rest, if any.
        notes: What the user should know of how the plan was made, one sentence each.
        uneven_starts: Each stage's first sample, or None for stages of equal length. Read `starts`.

    >>> stages = (Stage(0, 0.1, 0.9, 8, 1.0, 1.0), Stage(1, 0.05, 0.9, 16, 0.5, 0.5))
    >>> plan = Plan(stages, 100, None, (), uneven_starts=(0, 80))
    >>> plan.stage_at(79).batch_size, plan.stage_at(80).batch_size, Plan.from_dict(plan.to_dict()) == plan
    (8, 16, True)
    """

    stages: tuple[Stage, ...]
    total_samples: int | None
    lr_takes_over: int | None
    notes: tuple[str, ...]
    uneven_starts: tuple[int, ...] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        starts = self.uneven_starts
        if starts is None or starts == self._even_starts():  # One spelling, so that equal plans are equal.
            object.__setattr__(self, "uneven_starts", None)
        elif (
            len(starts) != len(self)
            or starts[0] != 0
            or any(first >= following for first, following in itertools.pairwise((*starts, self._length())))
        ):
            raise IGOError("a plan's starts must be one for each stage, rising from 0 to under total_samples")

    def __len__(self) -> int:
        return len(self.stages)

    @overload
    def __getitem__(self, index: int) -> Stage: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Stage]: ...
    def __getitem__(self, index: int | slice) -> Stage | Sequence[Stage]:
        return self.stages[index]

    def __iter__(self) -> Iterator[Stage]:
        return iter(self.stages)

    @functools.cached_property
    def starts(self) -> tuple[int, ...]:
        """For each stage, the number of samples that the run has seen when it begins."""
        return self.uneven_starts or self._even_starts()

    def stage_at(self, samples: int | Fraction) -> Stage:
        """Find the stage that holds at a place in the run.

        Args:
            samples: The samples that the run has seen.

        Returns:
            The stage of the update that starts there. Past the run's end, that is the last stage.
        """
        samples = max(samples, 0)
        if self.uneven_starts is not None:
            return self.stages[bisect.bisect_right(self.uneven_starts, samples) - 1]
        return self.stages[min(samples * len(self) // self._length(), len(self) - 1)]

    def values(self, index: int) -> dict[str, float]:
        """Return one stage's settings as a dictionary.

        Args:
            index: The stage's number, from 0.

        Returns:
            Its `lr`, `momentum`, `batch_size`, `delta` and `target`.
        """
        return {name: getattr(self.stages[index], name) for name in _STAGE_VALUES}

    def to_dict(self) -> dict[str, Any]:
        """Convert the plan to a form that can be stored, and that `from_dict` reads.

        Returns:
            A dictionary of JSON's primitives, which `torch.load(weights_only=True)` accepts too.
        """
        starts = [None] * len(self) if self.total_samples is None else self.starts
        stages = [{"start": start, "values": self.values(index)} for index, start in enumerate(starts)]
        about = {name: getattr(self, name) for name in ("total_samples", "lr_takes_over", "notes")}
        return primitives(about | {"stages": stages})

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Rebuild a stored plan.

        Args:
            stored: What `to_dict` returned.

        Returns:
            An equal plan.
        """
        with reading("plan"):
            total = stored["total_samples"]
            stages = tuple(
                Stage(index, **{name: stage["values"][name] for name in _STAGE_VALUES})
                for index, stage in enumerate(stored["stages"])
            )
            return cls(
                stages,
                total,
                stored["lr_takes_over"],
                tuple(stored["notes"]),
                uneven_starts=None if total is None else tuple(stage["start"] for stage in stored["stages"]),
            )

    def _length(self) -> int:
        if self.total_samples is None:
            raise IGOError("a plan made without num_samples or total_samples cannot count samples")
        return self.total_samples

    def _even_starts(self) -> tuple[int, ...]:
        """Return each stage's first sample, for stages that divide the run evenly."""
        return tuple(-(-index * self._length() // len(self)) for index in range(len(self)))


@contextmanager
def reading(what: str = "state") -> Iterator[None]:
    """Within a block, turn a missing key or a wrong type into an `IGOError` about damaged stored data."""
    try:
        yield
    except (KeyError, TypeError) as error:
        raise IGOError(f"the stored {what} is damaged: {error!r}") from error


def stage_rows(plan: Plan) -> list[dict[str, Any]]:
    """Convert a plan to one dictionary per stage, with None for a rate that is not known ahead."""
    return [
        {"stage": index, "start": start, "lr_takes_over": index == plan.lr_takes_over}
        | {name: None if math.isnan(value) else value for name, value in plan.values(index).items()}
        for index, start in enumerate(plan.starts)
    ]


def primitives(value: Any) -> Any:
    """Return `value` as JSON would give it back: tuples become lists, and NumPy's numbers Python's."""
    text = json.dumps(value, default=lambda n: int(n) if isinstance(n, numbers.Integral) else float(n))
    return json.loads(text)


class Difference(NamedTuple):
    """A setting whose value in a checkpoint, `before`, is not that of the run that resumes it, `now`."""

    name: str
    before: Any
    now: Any

    def __str__(self) -> str:
        return f"{self.name} was {self.before}, now {self.now}"


def plan_differences(saved: Plan, current: Plan) -> list[Difference]:
    """List how two plans differ: in their length, or else at the first stage at which each value does.

    >>> from igo_timm import make_plan
    >>> saved, current = (make_plan(batch_shape=[1, k], epochs=2, num_samples=5000) for k in (2, 3))
    >>> print(plan_differences(saved, current)[1])
    batch_size in stage 5 was 512, now 768
    """
    lengths = ({"total_samples": plan.total_samples, "stages": len(plan)} for plan in (saved, current))
    if changes := setting_differences(*lengths):
        return changes
    found: dict[str, Difference] = {}
    for index in range(len(saved)):
        for change in setting_differences(saved.values(index), current.values(index)):
            found.setdefault(change.name, change._replace(name=f"{change.name} in stage {index}"))
    return list(found.values())


def setting_differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[Difference]:
    """List the settings whose values differ between two runs. One that a run lacks counts as None."""
    pairs = ((name, saved.get(name), current.get(name)) for name in {**saved, **current})
    return [Difference(name, *pair) for name, *pair in pairs if not _same(*pair)]


def _same(before: Any, now: Any) -> bool:
    if isinstance(before, float) and isinstance(now, float):
        return math.isclose(before, now, rel_tol=1e-9)  # Another machine's `pow` may round otherwise.
    return before == now or primitives(before) == primitives(now)
