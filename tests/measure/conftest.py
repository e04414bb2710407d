import pytest
import torch
from torch import nn


@pytest.fixture
def problem():
    """A small model without BatchNorm, and samples sorted by class."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(12, 8), nn.Tanh(), nn.Linear(8, 3)).double()
        targets = torch.arange(192) // 64
        return model, torch.randn(192, 12).double() + 0.7 * torch.randn(3, 12)[targets], targets


@pytest.fixture
def exact():
    """C² and the full gradient, from each sample's own gradient."""

    def compute(model, inputs, targets):
        def loss(weights, sample, target):
            logits = torch.func.functional_call(model, weights, sample[None])
            return nn.functional.cross_entropy(logits, target[None])

        weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
        parts = torch.vmap(torch.func.grad(loss), (None, 0, 0))(weights, inputs, targets)
        gradients = torch.cat([part.flatten(1) for part in parts.values()], 1)
        return gradients.var(0, correction=0).sum().item(), gradients.mean(0)

    return compute
