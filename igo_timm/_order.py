"""Randomness from counters: each draw is a function of the seed, the epoch and the sample's index."""

from enum import IntEnum

import numpy as np


class Purpose(IntEnum):
    """What random words are drawn for. Each purpose has its own stream, and stored runs rely on these."""

    ORDER = 0
    AUGMENTATION = 1
    SELECTION = 2
    ERASING = 3
    AUTO_AUGMENT = 4


def sample_draws(num_samples: int, seed: int, epoch: int, purpose: Purpose) -> np.ndarray:
    """Return one random uint64 per sample."""
    key = np.random.SeedSequence(int(seed) % 2**64, spawn_key=(int(purpose), int(epoch)))
    # NumPy keeps a bit generator's raw stream across versions, but not that of `Generator`'s methods.
    return np.random.PCG64(key).random_raw(num_samples)


def epoch_order(num_samples: int, seed: int, epoch: int) -> np.ndarray:
    """Return the order in which an epoch visits the samples, as int64 indices."""
    draws = sample_draws(num_samples, seed, epoch, Purpose.ORDER)
    return np.argsort(draws, kind="stable").astype(np.int64, copy=False)
