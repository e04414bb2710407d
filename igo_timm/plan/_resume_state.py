"""What a checkpoint stores of a run's schedule, and which settings a resumed run may change."""

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from igo_timm._checks import check_whole
from igo_timm._errors import IGOError
from igo_timm.plan._config import DEFAULT_GROWTH, PAPER_METHODS
from igo_timm.plan._plan import Difference, Plan, plan_differences, primitives, reading, setting_differences
from igo_timm.plan._timeline import BatchSchedule, Timeline

FORMAT_VERSION = 2
STATE_KEY = "igo"  # Where a checkpoint that holds other things too keeps the state.
_STORED = (
    "position",
    "updates",
    "settings",
    "default_growth",
    "rescaled_to",
    "rates",
    "migrated",
    "rescaled_groups",
)
# Settings that came after this format did, with the value that describes a run from before them.
_LATER_SETTINGS = {"batch_boost": 1.0}
# Under the user's scheduler, the settings whose change is worth a line in the log.
_NOTED = (
    "method",
    "batch_schedule",
    "max_batch_size",
    "batch_boost",
    "rescale",
    "noise_model",
    "batch_size",
    "total_samples",
    "lr",
    "sched",
)


@dataclass(frozen=True)
class ResumeState:
    """What a checkpoint stores of the part of a run that is done. It is the same in every training loop.

    Attributes:
        position: The samples that the run has trained on.
        updates: The updates that it has made.
        batches: The batch sizes that it had.
        settings: The fields of `IGOConfig`, the baseline's sizes, and what else the loop depends on.
        plan: The stages, if one of the paper's methods set the rates.
        default_growth: The cap that a trade without `max_batch_size` began under, and keeps.
        rescaled_to: The batch size to whose noise its steps were rescaled, if they were.
        rates: Where the user's scheduler stood.
        migrated: Whether `settings` holds only some of them, as after a conversion from another format.
        rescaled_groups: The stored parameter groups of a trade of format 1, which left rescaled values in
            them that a resumed run must undo. None for any other run.
    """

    position: int
    updates: int
    batches: BatchSchedule
    settings: Mapping[str, Any]
    plan: Plan | None = None
    default_growth: int = DEFAULT_GROWTH
    rescaled_to: int | None = None
    rates: Mapping[str, Any] | None = None
    migrated: bool = False
    rescaled_groups: list[dict[str, Any]] | None = field(default=None, repr=False)

    @classmethod
    def of_baseline(cls, baseline: Timeline, position: int, **known: Any) -> Self:
        """Build the resume state for a checkpoint that was saved without igo_timm.

        `known` holds the other fields that the loop can tell from that checkpoint.
        """
        plain = {"method": None, "batch_schedule": None, "batch_size": baseline.first_batch}
        settings = plain | _LATER_SETTINGS | known.pop("settings", {})
        updates = baseline.count_before(position)
        return cls(position, updates, baseline.batches, settings, migrated=True, **known)

    @property
    def followed_a_plan(self) -> bool:
        """Whether the stored run was under one of the paper's methods."""
        return self.plan is not None or self.settings["method"] in PAPER_METHODS

    @property
    def last_batch(self) -> int:
        """The batch size of the last update that ran."""
        return self.batches.at(self.position - 1)

    def to_dict(self) -> dict[str, Any]:
        """Convert the state to JSON's primitives, which `torch.load(weights_only=True)` accepts too."""
        stored = {name: getattr(self, name) for name in _STORED} | {"batches": self.batches.entries}
        plan = self.plan.to_dict() if self.plan else None
        return primitives(stored) | {"format_version": FORMAT_VERSION, "plan": plan}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Rebuild a state from what `to_dict` returned, and add the settings that it is too old to hold."""
        with reading():
            if (version := stored["format_version"]) != FORMAT_VERSION:
                raise IGOError(
                    f"this state has format {version}, and igo_timm reads {FORMAT_VERSION}; upgrade it"
                )
            plan = None if stored["plan"] is None else Plan.from_dict(stored["plan"])
            values = {name: stored[name] for name in _STORED}
            settings = values["settings"] = {**_LATER_SETTINGS, **values["settings"]}
            check_whole(
                "the state's position", values["position"], at_least=0, at_most=settings["total_samples"]
            )
            return cls(batches=BatchSchedule.of(stored["batches"]), plan=plan, **values)

    def on_epochs_of(self, samples: int) -> Self:
        """Return the state with its positions converted to a run whose epochs have `samples` samples.

        Each position keeps its epoch, and its place in that epoch. This is needed because a loader that drops
        its last short batch has epochs of another length at another batch size.
        """
        before = self.settings["epoch_samples"]

        def moved(position: int) -> int:
            return position // before * samples + min(position % before, samples)

        batches = BatchSchedule.of((moved(start), size) for start, size in self.batches.entries)
        lengths = {"epoch_samples": samples, "total_samples": moved(self.settings["total_samples"])}
        return dataclasses.replace(
            self, position=moved(self.position), batches=batches, settings={**self.settings, **lengths}
        )

    def changes(self, settings: Mapping[str, Any]) -> list[Difference]:
        """List the differences between the checkpoint's settings and `settings`, which are the resumed run's.

        A migrated state is compared only in the settings that it holds.
        """
        names = self.settings.keys() if self.migrated else self.settings.keys() | settings.keys()
        return setting_differences(self.settings, {name: settings.get(name) for name in names})

    def refused_changes(
        self, settings: Mapping[str, Any], plan: Plan | None, fixed: Collection[str]
    ) -> list[Difference]:
        """List the changes of settings under which the stored run cannot go on.

        Args:
            settings: The resumed run's settings.
            plan: The resumed run's plan, if it is under one of the paper's methods.
            fixed: The names of the settings that no run may change.
        """
        changes = self.changes(settings)
        if self.followed_a_plan != (plan is not None):
            named = [change for change in changes if change.name in ("method", "batch_schedule")]
            return named or [Difference("the schedule", "one of the paper's", "your own")]
        if plan is None:
            return [change for change in changes if change.name in fixed]
        if self.plan is None:
            return changes
        if stages := plan_differences(self.plan, plan):
            return changes or stages
        return [change for change in changes if change.name in fixed or change.name.startswith("warmup")]

    def noted_changes(self, settings: Mapping[str, Any]) -> list[Difference]:
        """List the changes of settings that are allowed, but worth a line in the log."""
        return [change for change in self.changes(settings) if change.name in _NOTED]
