"""Chooses the sizes of the micro-batches, and cuts a process's share of an update into them."""

import math
import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from igo_timm._errors import IGOError
from igo_timm.plan._config import with_settings
from igo_timm.plan._cutting import micro_batches, process_share
from igo_timm.plan._plan import Plan
from igo_timm.trainer._processes import Processes
from igo_timm.trainer._settings import FEW_SHAPES_GROWTH, RunSettings, TrainSettings
from igo_timm.trainer._trial import Trial


class Passes(NamedTuple):
    """The sizes of one process's micro-batches, which start at `size` and may grow to `limit`."""

    size: int
    limit: int

    def cut(self, share: range) -> list[range]:
        """Cut a process's share of an update into micro-batches.

        Each is `size` doubled some number of times, so that they have few shapes, and the last takes what is
        left. Where they can grow, none is smaller than `size` unless the whole share is.

        >>> [len(places) for places in Passes(256, 1024).cut(range(1920))]
        [1024, 512, 384]
        """
        if self.limit < 2 * self.size:
            return micro_batches(share, self.limit)
        parts = []
        while len(share) >= 2 * self.size:
            part = _doubled(self.size, min(self.limit, len(share)))
            if 0 < len(share) - part < self.size:
                part //= 2
            parts.append(share[:part])
            share = share[part:]
        return [*parts, share] if share else parts


def _doubled(size: int, limit: int) -> int:
    """Double `size` as often as stays within `limit`."""
    return size << (max(limit // size, 1).bit_length() - 1)


def few_shapes_multiple(
    run: RunSettings, first_batch: int, device_type: str, earlier: Mapping[str, Any] | None
) -> int | None:
    """Return the number that `--few-shapes` rounds the batches to multiples of, or None if it is off.

    A resumed run keeps the one in its config, `earlier`.
    """
    if earlier:
        return earlier["few_shapes_multiple"]
    settings = run.train
    asked = settings.few_shapes or ("auto" if run.trades else "never")
    if asked == "never" or (asked == "auto" and device_type == "cpu"):
        return None
    # Steps of half a batch would each cost a small pass, unless the micro-batch may grow to take them in.
    may_grow = _asked_limit(settings, few_shapes=True) is not None
    default = first_batch // 2 if may_grow and first_batch % 2 == 0 else first_batch
    return run.igo.batch_multiple or default


def with_multiple(run: RunSettings, multiple: int | None) -> RunSettings:
    """Return the settings with `batch_multiple` set, unless `multiple` is None."""
    return replace(run, igo=with_settings(run.igo, batch_multiple=multiple)) if multiple else run


def _asked_limit(settings: TrainSettings, few_shapes: bool) -> int | str | None:
    """Return the largest micro-batch that the settings ask for: a size, `auto`, or None for no growth."""
    implied = few_shapes and settings.micro_batch_size in (None, "auto")
    return settings.max_micro_batch_size or ("auto" if implied else None)


class PassChooser:
    """Chooses the micro-batch sizes from the settings, and for `auto` by trying what fits in memory.

    What `auto` chose for the `earlier` part of a run stays, unless it no longer fits.
    """

    def __init__(
        self, settings: TrainSettings, trial: Trial, processes: Processes, earlier: Mapping[str, Any] | None
    ) -> None:
        self._settings, self._trial, self._processes, self._earlier = settings, trial, processes, earlier

    def size(self, first_batch: int) -> int:
        """Return the starting micro-batch size: by default, one process's share of the first batch."""
        asked, limit = self._settings.micro_batch_size, self._settings.max_micro_batch_size
        share = math.ceil(first_batch / self._processes.count)
        if limit is not None and limit != "auto":
            share = min(share, int(limit))
        if asked != "auto":
            return int(asked or share)
        return self._fitting("micro_batch_size", self._chosen_before("micro_batch_size") or share)

    def passes(self, size: int, plan: Plan, few_shapes: bool) -> Passes:
        """Choose how far micro-batches that start at `size` may grow under this plan."""
        asked = _asked_limit(self._settings, few_shapes)
        if asked != "auto":
            return Passes(size, int(asked or size))
        # A tail that joins an update makes it up to half as large again.
        largest_update = 1.5 * max(stage.batch_size for stage in plan)
        wanted = max(2 * size, math.ceil(largest_update / self._processes.count))
        if few_shapes and self._settings.max_micro_batch_size is None:
            wanted = min(wanted, FEW_SHAPES_GROWTH * size)
        wanted = self._chosen_before("max_micro_batch_size") or wanted
        return Passes(size, max(size, self._fitting("max_micro_batch_size", _doubled(size, wanted))))

    def check_growth(self, passes: Passes, plan: Plan) -> None:
        """Refuse a given limit that does not fit in memory, which the run might reach only near its end."""
        # What fits on a CPU is only estimated, and an estimate must not refuse a run.
        if self._processes.device.type == "cpu" or self._settings.max_micro_batch_size in (None, "auto"):
            return
        shares = {process_share(0, stage.batch_size, 0, self._processes.count) for stage in plan}
        largest = max(len(part) for share in shares for part in passes.cut(share))
        if largest > passes.size and (fitting := self._largest_fitting(largest)) < largest:
            raise IGOError(
                f"the micro-batch would grow to {largest}, which does not fit in memory; "
                f"give --max-micro-batch-size {fitting}, or run less beside this run"
            )

    def _chosen_before(self, name: str) -> int | None:
        """Return the size that the stored run used, unless the setting for it has changed since."""
        if self._earlier and self._earlier["settings"][name] == getattr(self._settings, name):
            return self._earlier[name]
        return None

    def _largest_fitting(self, size: int) -> int:
        """Halve `size` until it fits on every process."""
        here = self._trial.largest_micro_batch(size, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        (negated,) = self._processes.largest([-here])  # The least of all processes. Each must make this call.
        return -negated

    def _fitting(self, name: str, size: int) -> int:
        """Return `size`, halved until it fits in memory. Warn if a resumed run's `name` must shrink."""
        fitting = self._largest_fitting(size)
        if fitting < size and (before := self._chosen_before(name)):
            warnings.warn(
                f"The run's {name} of {before} does not fit here, so it goes on with {fitting}. "
                f"BatchNorm, dropout and mixup see the new split.",
                stacklevel=2,
            )
        return fitting
