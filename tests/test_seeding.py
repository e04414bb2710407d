import random

import numpy as np
import pytest
import torch

from igo_timm._seeding import own_randomness


@pytest.fixture(params=[np.random.MT19937, np.random.PCG64, np.random.Philox])
def numpy_algorithm(request):
    before = np.random.get_bit_generator()
    np.random.set_bit_generator(request.param())
    yield
    np.random.set_bit_generator(before)


@pytest.mark.usefixtures("numpy_algorithm")
def test_the_generators_go_on_after_a_block_even_with_a_normal_draw_in_hand():
    def draws():  # Normal numbers are made in pairs, so one is left over.
        return random.gauss(), np.random.randn(), torch.randn(()).item()

    random.seed(1), np.random.seed(1), torch.manual_seed(1)
    expected = [draws() for _ in range(4)]
    random.seed(1), np.random.seed(1), torch.manual_seed(1)
    first = draws()
    with own_randomness(torch.device("cpu"), [7]):
        assert draws() not in expected
    assert [first, draws(), draws(), draws()] == expected
