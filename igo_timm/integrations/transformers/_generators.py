"""Snapshots of the generators that a data loader draws from, so that a resumed run draws the same."""

import contextlib
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from igo_timm.integrations.transformers._patching import replaced

Snapshot = dict[str, Any]


def snapshot(sampler: Any = None) -> Snapshot:
    """Return the states of the global generators on the CPU, and of the sampler's own if it has one."""
    own = getattr(sampler, "generator", None)
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
        "sampler": own.get_state() if isinstance(own, torch.Generator) else None,
    }


def restore(states: Snapshot | None, sampler: Any = None) -> None:
    """Put the generators back to a snapshot, if there is one."""
    if not states:
        return
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if states["sampler"] is not None and isinstance(getattr(sampler, "generator", None), torch.Generator):
        sampler.generator.set_state(states["sampler"])


@contextlib.contextmanager
def drawing_as_in(states: Snapshot | None, sampler: Any) -> Iterator[None]:
    """Let the sampler have a generator of its own, for a while, only if it had one in the snapshot.

    Accelerate gives an unseeded sampler a generator only on several processes, and that changes its order.
    """
    changes: dict[str, Any] = {}
    if states and hasattr(sampler, "generator"):
        had_one, has_one = states["sampler"] is not None, isinstance(sampler.generator, torch.Generator)
        if had_one != has_one:
            changes["generator"] = torch.Generator() if had_one else None
    with replaced(sampler, **changes) if changes else contextlib.nullcontext():
        yield


def save_snapshots(snapshots: dict[str, Snapshot | None], path: Path) -> None:
    """Write snapshots in a form that `torch.load(weights_only=True)` reads."""
    stored = {}
    for name, states in snapshots.items():
        if states:
            kind, keys, *rest = states["numpy"]
            states = states | {"numpy": (kind, np.asarray(keys).tolist(), *rest)}
        stored[name] = states
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(stored, path)


def workers_draw(loader: DataLoader, batch_size: int) -> bool:
    """Return whether reading a batch in one of this loader's workers uses a global generator."""
    probe = DataLoader(
        _DrawProbe(loader.dataset, loader.collate_fn, batch_size),
        batch_size=None,
        sampler=[0],
        num_workers=1,
        generator=torch.Generator(),  # Otherwise it draws from the global one.
        multiprocessing_context=loader.multiprocessing_context,
    )
    return bool(next(iter(probe)))


class _DrawProbe(Dataset[bool]):
    """A data set whose one item says whether reading a batch of another moved a global generator."""

    def __init__(self, dataset: Any, collate: Any, batch_size: int) -> None:
        self._dataset, self._collate, self._batch_size = dataset, collate, batch_size

    def __getitem__(self, _: int) -> bool:
        def states() -> tuple[Any, ...]:
            _, keys, place, *_ = np.random.get_state()
            return random.getstate(), list(keys), place, torch.get_rng_state().tolist()

        before = states()
        try:
            self._collate([self._dataset[index] for index in range(self._batch_size)])
        except Exception:  # It cannot be read like this, so nothing is known.
            return True
        return states() != before
