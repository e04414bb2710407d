import copy
import random

import numpy as np
import pytest
import torch
from accelerate.data_loader import prepare_data_loader
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from igo_timm import IGOError
from igo_timm.measure._noise import measure_noise


class Restless(nn.Module):
    """Writes to everything that a forward pass can."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5, 4, max_norm=0.5, sparse=True)
        self.layers = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 3))
        self.unused = nn.Parameter(torch.ones(2))
        self.register_buffer("passes", torch.zeros(()))

    def forward(self, tokens):
        assert self.layers[0].training
        assert self.passes == 0
        self.passes = self.passes + 1
        return self.layers(self.embedding(tokens)) * (random.random() + np.random.rand())


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_is_left_changed(fails):
    model = Restless()
    model.layers[0].eval()
    model.unused.grad = torch.full((2,), 7.0)
    generator = torch.Generator()
    data = TensorDataset(torch.arange(24) % 5, torch.arange(24) % (4 if fails else 3))
    loader = DataLoader(data, 4, shuffle=True, generator=generator)

    def state():
        return (
            {name: tensor.tolist() for name, tensor in model.state_dict().items()},
            [None if p.grad is None else p.grad.tolist() for p in model.parameters()],
            [module.training for module in model.modules()],
            [torch.get_rng_state().tolist(), generator.get_state().tolist(), random.getstate()],
            [np.asarray(part).tolist() for part in np.random.get_state()],
        )

    before = state()
    if fails:
        with pytest.raises(IndexError):
            measure_noise(model, loader)
    else:
        with torch.no_grad():
            assert measure_noise(model, loader) == measure_noise(model, loader)
        assert measure_noise(model, loader) != measure_noise(model, loader, seed=1)
    assert state() == before


def test_another_loss_with_batches_as_dicts(problem):
    model, inputs, targets = problem
    rows = [{"x": x, "y": y, "name": "text"} for x, y in zip(inputs, targets, strict=True)]
    doubled = measure_noise(
        model, DataLoader(rows, 8), loss_fn=lambda m, b: 2 * nn.functional.cross_entropy(m(b["x"]), b["y"])
    )
    plain = measure_noise(model, DataLoader(TensorDataset(inputs, targets), 8))
    assert (doubled.variance, doubled.grad_norm) == pytest.approx((4 * plain.variance, 2 * plain.grad_norm))


def test_workers_and_accelerates_wrapper_change_nothing(problem):
    model, *tensors = problem
    data = TensorDataset(*tensors)
    plain = measure_noise(model, DataLoader(data, 16))
    assert measure_noise(model, DataLoader(data, 16, num_workers=1)) == plain
    assert measure_noise(model, prepare_data_loader(DataLoader(data, 16), put_on_device=False)) == plain


def test_mistakes_are_named(problem):
    model, inputs, targets = problem
    loader = DataLoader(TensorDataset(inputs, targets), 32)
    for message, arguments, keywords in (
        ("too few batches", (model, DataLoader(loader.dataset, 96)), {}),
        ("too few batches", (model, []), {}),
        ("max_batches", (model, loader), {"max_batches": 2}),
        ("loss_fn", (model, DataLoader(inputs, 32)), {}),
        ("one number", (model, loader), {"loss_fn": lambda m, batch: m(batch[0])}),
        ("one row per sample", (model, ["text"]), {}),
        ("not finite", (model, [(x * torch.nan, y) for x, y in loader]), {}),
        ("no trainable", (copy.deepcopy(model).requires_grad_(False), loader), {}),
        ("torch.nn.Module", ("resnet18", loader), {}),
    ):
        with pytest.raises(IGOError, match=message):
            measure_noise(*arguments, **keywords)
