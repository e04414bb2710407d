"""Random numbers that depend only on the seed, the epoch and the sample's index, and on no generator."""

from enum import IntEnum

import numpy as np


class Purpose(IntEnum):
    """The uses of random numbers, each of which has an independent stream.

    Stored runs rely on these values.
    """

    ORDER = 0
    AUGMENTATION = 1
    SELECTION = 2
    ERASING = 3
    AUTO_AUGMENT = 4


def sample_draws(num_samples: int, seed: int, epoch: int, purpose: Purpose) -> np.ndarray:
    """Return one random uint64 for each sample, which is the same for the same seed, epoch and purpose."""
    key = np.random.SeedSequence(int(seed) % 2**64, spawn_key=(int(purpose), int(epoch)))
    # NumPy keeps a bit generator's raw stream across versions, but not that of `Generator`'s methods.
    return np.random.PCG64(key).random_raw(num_samples)


def epoch_order(num_samples: int, seed: int, epoch: int) -> np.ndarray:
    """Return the order in which an epoch visits the samples, as int64 indices."""
    draws = sample_draws(num_samples, seed, epoch, Purpose.ORDER)
    return np.argsort(draws, kind="stable").astype(np.int64, copy=False)
