import copy
import itertools
import math
from functools import partial

import numpy as np
import pytest
import torch
from timm.optim import create_optimizer_v2
from torch import nn
from torch.nn.utils import parameters_to_vector

from igo_timm import QHM, SHB
from igo_timm.measure._probe import Draw, is_repeated, run_probe
from igo_timm.measure._realised import has_realised_delta, realised_delta

OPTIMIZERS = {
    "shb": SHB,
    "qhm": QHM,
    "nshb": partial(QHM, nu=1),
    "ma_yarats": partial(QHM, variant="ma_yarats"),
    "sgd": torch.optim.SGD,
    "dampened": partial(torch.optim.SGD, momentum=0.8, dampening=0.3),
    "nesterov": partial(torch.optim.SGD, momentum=0.8, nesterov=True),
}


def step(model, optimizer, inputs, targets):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(inputs), targets).backward()
    optimizer.step()


def probe(model, batches):
    draws = [
        Draw(batch, len(batch[1]), again)
        for number, batch in enumerate(batches)
        for again in (False, True)[: 1 + is_repeated(number)]
    ]
    return run_probe(
        model, draws, lambda b: nn.functional.cross_entropy(model(b[0]), b[1]), fp16=False, distributed=False
    )


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_equals_the_mean_over_every_possible_next_step(problem, name):
    model, inputs, targets = problem
    inputs, targets = inputs[::28], targets[::28]
    groups = [
        {"params": model[0].parameters(), "lr": 0.3, "weight_decay": 0.2},
        {"params": model[2].parameters(), "lr": 0.05},
    ]
    optimizer = OPTIMIZERS[name](groups)
    for start in range(3):
        step(model, optimizer, inputs[start::3], targets[start::3])

    descended = copy.deepcopy(model)
    plain = torch.optim.SGD(
        {"params": layer.parameters(), "lr": group["lr"], "weight_decay": group["weight_decay"]}
        for layer, group in zip(descended[::2], optimizer.param_groups, strict=True)
    )
    step(descended, plain, inputs, targets)
    squares = []
    for batch in map(list, itertools.combinations(range(7), 2)):
        stepped, stepper = copy.deepcopy((model, optimizer))
        step(stepped, stepper, inputs[batch], targets[batch])
        gap = parameters_to_vector(stepped.parameters()) - parameters_to_vector(descended.parameters())
        squares.append(gap.square().sum().item())

    whole = probe(model, zip(inputs.split(1), targets.split(1), strict=True))
    assert has_realised_delta(optimizer)
    assert realised_delta(whole, 7, optimizer, 2).value == pytest.approx(
        math.sqrt(np.mean(squares)), rel=1e-9
    )


def test_a_small_probes_own_noise_is_subtracted(problem, exact):
    model, inputs, targets = problem
    optimizer = QHM(model.parameters(), lr=0.1, nu=1)
    step(model, optimizer, inputs[::4], targets[::4])
    variance, gradient = exact(*problem)
    buffer = torch.cat([optimizer.state[p]["momentum_buffer"].flatten() for p in model.parameters()])
    truth = 0.1**2 * (0.81 * (buffer - gradient).square().sum().item() + 0.01 * variance / 48 * 144 / 191)
    results = []
    for seed in range(60):
        batches = torch.randperm(192, generator=torch.Generator().manual_seed(seed))[:64].split(8)
        results.append(
            realised_delta(probe(model, [(inputs[b], targets[b]) for b in batches]), 192, optimizer, 48)
        )
    squares = np.array([result.value**2 for result in results])
    error = squares.std() / math.sqrt(len(squares))
    assert abs(squares.mean() - truth) < 3 * error < 0.1**2 * 0.81 * variance * (1 / 64 - 1 / 192)
    assert 0.7 < np.mean([2 * result.value * result.se for result in results]) / squares.std() < 1.5


@pytest.mark.parametrize("name", ["adamw", "rmsprop", "lars", "sgdp", "lookahead_momentum"])
def test_it_is_not_defined_for_other_optimizers(name):
    assert not has_realised_delta(create_optimizer_v2(nn.Linear(2, 2), name, lr=0.1))
