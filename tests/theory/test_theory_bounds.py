import math
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from igo_timm import QHM, SHB, IGOError, theory

OPTIMIZERS = ("sgd", "shb", "nshb", "qhm")


def setup_of(optimizer, **changes):
    constants = {"lr": 0.01, "momentum": 0.6, "nu": 0.5, "variance": 900, "grad_norm": 2}
    return theory.Setup(optimizer, **constants | {"start_distance": 0.2, "max_distance": 0.3} | changes)


@pytest.mark.parametrize(
    ("optimizer", "critical_batch", "variance", "grad_norm", "over_batch", "floor"),
    [  # Appendices B.5 and C.3, where delta = sqrt(over_batch / b + floor).
        ("sgd", 512, 1280, 4.528, 12.8, 0),
        ("shb", 1024, 25.318, 1.77, 21, 2.57),
        ("nshb", 512, 128, 4.5, 5.4, 0.66),
        ("sgd", 4, 10, 4.259, 0.1, 0),
        ("shb", 32, 0.79, 1.66, 0.65, 2.26),
        ("nshb", 4, 1.0, 4.262, 0.04, 0.59),
    ],
)
def test_the_papers_worked_numbers(optimizer, critical_batch, variance, grad_norm, over_batch, floor):
    knobs = {"lr": 0.1, "momentum": 0.9}
    ours = theory.variance_from_critical_batch(optimizer, critical_batch=critical_batch, epsilon=0.5, **knobs)
    assert ours == pytest.approx(variance, abs=2e-3)
    assert theory.critical_batch_bound(optimizer, variance=ours, epsilon=0.5, **knobs) == pytest.approx(
        critical_batch
    )
    for batch in (1, 256, 8192):
        delta = theory.degree_of_smoothing(
            optimizer, batch_size=batch, variance=ours, grad_norm=grad_norm, **knobs
        )
        assert delta == pytest.approx(math.sqrt(over_batch / batch + floor), rel=5e-3)


def test_the_bounds_are_the_printed_theorems():
    eta, beta, nu, steps, r, d, g2 = 0.01, 0.6, 0.5, 70, 0.2, 0.3, 900 / 16 + 2**2

    def theorem_3_2(nb):
        return r**2 / (2 * eta * (1 - nb) * steps) + nb * d / (1 - nb) * g2**0.5 + eta / (2 * (1 - nb)) * g2

    printed = {
        "sgd": r**2 / (2 * eta * steps) + eta / 2 * g2,
        "shb": r**2 / (2 * eta * steps)
        + beta * d / (1 - beta) * g2**0.5
        + eta * (beta**2 - beta + 1) / (2 * beta * (1 - beta) ** 2) * g2,
        "qhm": theorem_3_2(nu * beta),
        "nshb": theorem_3_2(beta),
    }
    for optimizer, value in printed.items():
        assert theory.convergence_bound(setup_of(optimizer), steps=steps, batch_size=16) == pytest.approx(
            value
        )
        without = setup_of(optimizer, momentum=0)
        assert theory.convergence_bound(without, steps=steps, batch_size=16) == pytest.approx(printed["sgd"])


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_steps_needed_reach_epsilon(optimizer):
    setup = setup_of(optimizer, start_distance=3, max_distance=3)
    epsilon = 12
    steps = theory.steps_needed(setup, epsilon=epsilon, batch_size=8)
    assert theory.convergence_bound(setup, steps=steps, batch_size=8) <= epsilon**2 * (1 + 1e-12)


def critical_batch_of(optimizer):
    setup = setup_of(optimizer, variance=1e6, lr=0.1, start_distance=0.001, max_distance=0.001)
    return setup, theory.critical_batch_size(setup, epsilon=2)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_critical_batch_minimises_the_cost(optimizer):
    setup, best = critical_batch_of(optimizer)
    costs = [theory.sfo_complexity(setup, epsilon=2, batch_size=best * f) for f in (0.6, 0.99, 1, 1.01, 3)]
    assert costs[0] > costs[1] > costs[2] < costs[3] < costs[4]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_critical_batch_lies_over_its_bound(optimizer):
    _, best = critical_batch_of(optimizer)
    assert best > theory.critical_batch_bound(
        optimizer, variance=1e6, epsilon=2, lr=0.1, momentum=0.6, nu=0.5
    )


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_half_the_critical_batch_never_reaches_epsilon(optimizer):
    setup, best = critical_batch_of(optimizer)
    with pytest.raises(IGOError, match="batch_size must be above"):
        theory.steps_needed(setup, epsilon=2, batch_size=best / 2)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_at_batch_one_steps_needed_inverts_the_bound(optimizer):
    setup = setup_of(optimizer)
    epsilon = math.sqrt(theory.convergence_bound(setup, steps=40, batch_size=1))
    assert theory.steps_needed(setup, epsilon=epsilon, batch_size=1) == pytest.approx(40)


def test_the_papers_own_constants_have_no_critical_batch():
    setup = theory.Setup("sgd", lr=0.1, variance=1280, grad_norm=4.528, start_distance=1)
    with pytest.raises(IGOError, match=r"Z = 1\.025"):
        theory.critical_batch_size(setup, epsilon=0.5)


@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_bounds_hold_for_our_optimizers_on_a_noisy_quadratic(optimizer, batch):
    """f = ½ Σ h·x², with Gaussian gradient noise of total variance C². Each row is one independent run."""
    generator = torch.Generator().manual_seed(0)
    curvature, variance, lr, beta, steps = torch.tensor([0.5, 1.0, 2.0]), 12.0, 0.05, 0.6, 200
    x = torch.nn.Parameter(torch.ones(1000, 3))
    if optimizer in ("sgd", "shb"):
        stepper = SHB([x], lr=lr, momentum=beta if optimizer == "shb" else 0.0)
    else:
        stepper = QHM([x], lr=lr, momentum=beta, nu=0.5 if optimizer == "qhm" else 1.0)
    visited = []
    for _ in range(steps):
        visited.append(x.detach().clone())
        x.grad = curvature * x.detach() + math.sqrt(variance / 3 / batch) * torch.randn(
            x.shape, generator=generator
        )
        stepper.step()
    path = torch.stack(visited)
    setup = setup_of(
        optimizer,
        lr=lr,
        variance=variance,
        grad_norm=(curvature * path).square().sum(2).mean(1).max().sqrt().item(),
        start_distance=math.sqrt(3),
        max_distance=path.double().norm(dim=2).max().item() + 1e-9,
    )
    inner = (curvature * path**2).sum(2).mean(1)
    for count in (1, 10, steps):
        assert inner[:count].mean() <= theory.convergence_bound(setup, steps=count, batch_size=batch)
    if (optimizer, batch) == ("sgd", 1):  # Here the bound is tight enough that it needs its variance term.
        assert inner.mean() > theory.convergence_bound(replace(setup, variance=0), steps=steps, batch_size=1)


@pytest.mark.parametrize(
    "changes", [{"lr": 0}, {"momentum": 1}, {"variance": math.nan}, {"max_distance": 0.1}, {"nu": 2}]
)
def test_bad_constants_are_named(changes):
    with pytest.raises(IGOError, match=f"^{next(iter(changes))} must be"):
        setup_of("qhm", **changes)


def test_importing_the_theory_loads_no_torch():
    code = "import sys, igo_timm.theory; print({'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("optimizer", ["shb", "qhm", "nshb"])
def test_a_forgotten_constant_does_not_give_the_result_of_sgd(optimizer):
    with pytest.raises(IGOError, match=f"{optimizer} needs momentum"):
        theory.critical_batch_bound(optimizer, variance=1, epsilon=0.5, lr=0.1)
    with pytest.raises(IGOError, match=f"{optimizer} needs momentum"):
        theory.degree_of_smoothing(optimizer, lr=0.1, batch_size=8, variance=1, grad_norm=1)
    with pytest.raises(IGOError, match=f"{optimizer} needs grad_norm"):
        theory.degree_of_smoothing(optimizer, lr=0.1, batch_size=8, variance=1, momentum=0.9)
