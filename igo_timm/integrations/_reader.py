"""Reading micro-batches of chosen samples from a user's data set, for `IGOTrainer` and `IGOLoader`."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, default_collate, get_worker_info

from igo_timm._seeding import generators_kept, reseed

Collator = Callable[[list[Any]], Any]
Job = tuple[Sequence[Any], tuple[int, ...]]  # A micro-batch's indices, and the counters of its randomness.


class Reader:
    """A DataLoader that is told each batch. Its other keywords are DataLoader's.

    A caller that `reseeds` the global generators before it next draws spares it putting them back.
    """

    def __init__(
        self,
        dataset: Any,
        collate_fn: Collator = default_collate,
        worker_init_fn: Callable[[int], None] | None = None,
        reseeds: bool = False,
        **options: Any,
    ) -> None:
        self._jobs: list[Job] = []  # One list and one loader for all epochs, so that workers may persist.
        self._loader = DataLoader(
            _Fetcher(dataset, collate_fn, reseeds),
            sampler=self._jobs,
            batch_size=None,
            collate_fn=unchanged,
            worker_init_fn=functools.partial(_start_worker, worker_init_fn),
            generator=torch.Generator(),  # Otherwise the loader draws from the global one.
            **options,
        )

    def read(self, jobs: Sequence[Job]) -> Iterator[Any]:
        if not (self._loader.num_workers or self._loader.pin_memory):  # The loader would only add its cost.
            return map(self._loader.dataset.__getitem__, jobs)
        self._jobs[:] = jobs
        return iter(self._loader)


class _Fetcher(Dataset[Any]):
    """Augmentation and collating draw from the job's counters, so the number of workers changes nothing."""

    def __init__(self, dataset: Any, collate: Collator, reseeds: bool) -> None:
        self.dataset, self._collate, self._reseeds = dataset, collate, reseeds

    def __getitem__(self, job: Job) -> Any:
        indices, counters = job
        with nullcontext() if self._reseeds else generators_kept(torch.device("cpu")):
            reseed(*counters)
            if getattr(self.dataset, "__getitems__", None):
                return self._collate(self.dataset.__getitems__(indices))
            return self._collate([self.dataset[index] for index in indices])


def _start_worker(users_own: Callable[[int], None] | None, worker_id: int) -> None:
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)  # Users expect their own data set there.
    if users_own is not None:
        users_own(worker_id)


def is_plain(batch_sampler: Any) -> bool:
    """Whether it only cuts its sampler's order into batches, as torch's and torchdata's do."""
    own = getattr(type(batch_sampler), "__iter__", None)
    return own is BatchSampler.__iter__ or getattr(own, "__module__", "").startswith("torchdata.")


def unchanged(batch: Any) -> Any:
    return batch
