import numpy as np
import pytest

from igo_timm._order import Purpose, epoch_order, sample_draws


@pytest.mark.parametrize("count", [0, 1, 2, 997])
@pytest.mark.parametrize("seed", [0, -1, 2**63])
def test_an_epoch_visits_each_sample_once(count, seed):
    assert sorted(epoch_order(count, seed, 3)) == list(range(count))


def test_seeds_epochs_and_purposes_have_their_own_streams():
    keys = [(seed, epoch, purpose) for seed in (0, 1, 2**32) for epoch in range(3) for purpose in Purpose]
    assert len({sample_draws(4, *key).tobytes() for key in keys}) == len(keys)


def test_the_order_of_stored_runs_stays_the_same():
    assert epoch_order(8, seed=42, epoch=1).tolist() == [6, 3, 4, 1, 5, 2, 0, 7]


def test_a_sample_lands_anywhere_equally_often():
    firsts = np.bincount([epoch_order(5, 0, epoch)[0] for epoch in range(2000)])
    assert np.abs(firsts - 400).max() < 70
