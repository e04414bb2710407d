"""Seeds the global generators from counters, so that a resumed run draws what a whole one would."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch


def reseed(*counters: int, device: torch.device | None = None, torch_first: bool = False) -> int:
    """Seed Python's, NumPy's and torch's global generators from `counters`, and return torch's seed.

    Args:
        counters: What the draws may depend on, such as (seed, update, rank).
        device: A device whose generator is seeded too.
        torch_first: Whether torch takes the first of the three derived seeds, and not the last. Stored runs
            depend on which: our trainer's updates take the first.

    >>> draws = [(reseed(7, 0), random.random(), np.random.rand(), torch.rand(1).item()) for _ in range(2)]
    >>> draws[0] == draws[1] and len(set(draws[0])) == 4
    True
    """
    # One seed each: they are all Mersenne Twisters, and would draw alike.
    seeds = np.random.SeedSequence(counters).generate_state(3).tolist()
    for_python, for_numpy, for_torch = reversed(seeds) if torch_first else seeds
    random.seed(for_python)
    np.random.seed(for_numpy)
    torch.default_generator.manual_seed(for_torch)  # `torch.manual_seed` is far slower.
    if device is not None and device.type != "cpu":
        module = torch.get_device_module(device)
        getattr(module, "manual_seed_all", module.manual_seed)(for_torch)  # A model may span devices.
    return for_torch


@contextmanager
def generators_kept(device: torch.device) -> Iterator[None]:
    """Restore the global random generators, and the device's, when the block ends."""
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    if numpy_state["bit_generator"] == "MT19937":  # NumPy takes a list back many times as fast as its array.
        numpy_state["state"]["key"] = numpy_state["state"]["key"].tolist()
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextmanager
def own_randomness(device: torch.device, counters: Sequence[int]) -> Iterator[int]:
    """Seed the global generators from `counters` within a block, and restore them. Yields torch's seed."""
    with generators_kept(device):
        seed = reseed(*counters)  # Only this process's device is put back, so no other is seeded.
        if device.type != "cpu":
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield seed
