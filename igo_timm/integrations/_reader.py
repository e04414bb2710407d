"""Reading micro-batches of chosen samples from a user's data set, for `IGOTrainer` and `IGOLoader`."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, default_collate, get_worker_info

from igo_timm._seeding import reseed

Collator = Callable[[list[Any]], Any]
Job = tuple[Sequence[Any], tuple[int, ...]]  # A micro-batch's indices, and the counters of its randomness.


class Reader:
    """Loads and collates the micro-batches whose indices it is given, through one lasting DataLoader.

    `options` are further keywords of DataLoader, such as `num_workers`.
    """

    def __init__(
        self,
        dataset: Any,
        collate_fn: Collator = default_collate,
        worker_init_fn: Callable[[int], None] | None = None,
        **options: Any,
    ) -> None:
        self._jobs: list[Job] = []  # One list and one loader for all epochs, so that workers may persist.
        self._generator = torch.Generator()  # Otherwise the loader draws from the global one.
        self._loader = DataLoader(
            _Fetcher(dataset, collate_fn),
            sampler=self._jobs,
            batch_size=None,
            collate_fn=unchanged,
            worker_init_fn=functools.partial(_start_worker, worker_init_fn),
            generator=self._generator,
            **options,
        )

    def read(self, jobs: Sequence[Job]) -> Iterator[Any]:
        """Yield one collated micro-batch for each job, in order.

        Without workers, reading one seeds this process's generators. The caller must put them back.
        """
        if not (self._loader.num_workers or self._loader.pin_memory):  # The loader would only add its cost.
            return map(self._loader.dataset.__getitem__, jobs)
        self._jobs[:] = jobs
        if jobs:  # The workers' seeds come from this, so they follow the run's seed and the place in it.
            self._generator.manual_seed(int(np.random.SeedSequence(jobs[0][1]).generate_state(1)[0]))
        return iter(self._loader)


class _Fetcher(Dataset[Any]):
    """A data set whose items are whole micro-batches, each loaded from the indices in its job.

    Augmentation and collating are seeded from the job's counters, so the number of workers changes nothing.
    """

    def __init__(self, dataset: Any, collate: Collator) -> None:
        self.dataset, self._collate = dataset, collate

    def __getitem__(self, job: Job) -> Any:
        indices, counters = job
        reseed(*counters)
        if getattr(self.dataset, "__getitems__", None):
            return self._collate(self.dataset.__getitems__(indices))
        return self._collate([self.dataset[index] for index in indices])


def _start_worker(users_own: Callable[[int], None] | None, worker_id: int) -> None:
    """Let `get_worker_info()` show the user's data set in a worker, and call their `worker_init_fn`."""
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)  # Users expect their own data set there.
    if users_own is not None:
        users_own(worker_id)


def is_plain(batch_sampler: Any) -> bool:
    """Return whether a batch sampler only cuts its sampler's order into batches, as torch's does."""
    own = getattr(type(batch_sampler), "__iter__", None)
    return own is BatchSampler.__iter__ or getattr(own, "__module__", "").startswith("torchdata.")


def unchanged(batch: Any) -> Any:
    """Return the batch as it is. This is the `collate_fn` of a loader whose items are already collated."""
    return batch
