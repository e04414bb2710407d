"""What the trainer's own data loader says about the baseline: its batch size and the length of its epochs."""

import math
from typing import Any

from accelerate.data_loader import BatchSamplerShard, DataLoaderShard, IterableDatasetShard
from torch.utils.data import IterableDataset
from transformers import Trainer
from transformers.trainer_utils import has_length

from igo_timm.integrations._reader import is_plain


class TrainingData:
    """Describes the trainer's loader: its batch size, its sampler, and the length of its epochs.

    A round is one micro-batch on every data-parallel process. Where a loader makes its batches in a way of
    its own, each round counts as `round_size` samples, whatever it holds.

    Attributes:
        loader: What the trainer's `get_train_dataloader` returned.
        processes: The processes that train on different samples.
        accumulation: The micro-batches in one of the baseline's steps.
        round_size: The samples in a round, by the arguments.
        loaded_round: The samples in a round of this loader, which `auto_find_batch_size` may have lowered.
        rounds: The loader's length, if it has one.
        sampler: The order that the loader cuts into equal batches. None for any other loader.
        shuffler: What draws the order under any loader, perhaps from a `generator` of its own.
        is_stream: Whether the loader cuts the trainer's iterable data set into equal batches.
        stream_parts: The number of processes among which a stream's shards are dealt, which sets its order.
        length: The samples in an epoch, before any are dropped or added. None if that is unknown.
        drop_last: Whether the loader drops an epoch's last round if it is short.
        padded: Whether Accelerate fills up that round with the epoch's first samples.
    """

    def __init__(self, trainer: Any, loader: Any) -> None:
        args, accelerator = trainer.args, trainer.accelerator
        self.loader, self.accumulation = loader, args.gradient_accumulation_steps
        micro_batch = trainer._train_batch_size
        self.processes = trainer.get_total_train_batch_size(args) // (self.accumulation * micro_batch)
        copies = 1 if accelerator.split_batches else self.processes
        self.loaded_round = micro_batch * copies
        self.round_size = args.train_batch_size * copies if args.auto_find_batch_size else self.loaded_round
        self.rounds = len(loader) if has_length(loader) else None

        batches: Any = getattr(loader, "batch_sampler", None)
        if isinstance(batches, BatchSamplerShard):
            batches = batches.batch_sampler
        iterable = isinstance(getattr(loader, "dataset", None), IterableDataset)
        cuts_evenly = is_plain(batches) and getattr(batches, "batch_size", None) == micro_batch
        self.sampler: Any = (
            batches.sampler if cuts_evenly and not iterable and self.rounds is not None else None
        )
        self.shuffler: Any = getattr(batches, "sampler", batches)
        self.is_stream = iterable and cuts_evenly and not overrides(trainer, "get_train_dataloader")
        each_reads_its_own = self.is_stream and type(loader) is DataLoaderShard
        deals_shards = each_reads_its_own and not isinstance(loader.dataset, IterableDatasetShard)
        self.stream_parts = self.processes if deals_shards else 1

        self.length = None if self.rounds is None else self.rounds * self.loaded_round
        self.drop_last = self.padded = False
        if self.sampler is not None:
            self.length, self.drop_last = len(self.sampler), batches.drop_last
            self.padded = self.processes > 1 and accelerator.even_batches
        elif self.is_stream and self.rounds is not None:
            self.length = len(trainer.train_dataset)

    @property
    def batch_size(self) -> int:
        """The baseline's batch size."""
        return self.round_size * self.accumulation

    @property
    def loaded_samples(self) -> int | None:
        """The samples that the loader gives in an epoch, over all processes."""
        return epoch_length(self.length, self.loaded_round, self.drop_last, self.padded)

    def rounds_of_this_epoch(self) -> int | None:
        """Return the rounds that Trainer reads in the epoch that was set last, if the loader has a length."""
        if self.rounds is None or hasattr(Trainer, "_run_epoch"):  # Since then, it keeps the first's length.
            return self.rounds
        return len(self.loader)

    def set_epoch(self, epoch: int) -> None:
        """Tell the loader and its batch sampler which epoch is about to be read."""
        inner: Any = getattr(getattr(self.loader, "batch_sampler", None), "batch_sampler", None)
        for target in (self.loader, inner):
            if hasattr(target, "set_epoch"):
                target.set_epoch(epoch)


def epoch_length(length: int | None, round_size: int, drop_last: bool, padded: bool) -> int | None:
    """Return the samples in an epoch, once a short last round is dropped or filled up.

    >>> epoch_length(10, 4, False, False), epoch_length(10, 4, True, True), epoch_length(10, 4, False, True)
    (10, 8, 12)
    """
    if not length or not (drop_last or padded):
        return length
    rounding = math.floor if drop_last else math.ceil
    return rounding(length / round_size) * round_size


def overrides(trainer: Any, name: str) -> bool:
    """Return whether the trainer's class has its own version of this method of `Trainer`."""
    return getattr(type(trainer), name) is not getattr(Trainer, name)
