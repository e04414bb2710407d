import json
import math
from dataclasses import astuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, RandomSampler, SubsetRandomSampler, TensorDataset

from igo_timm.measure import _probe
from igo_timm.measure._noise import measure_noise
from tests.processes import run_on_two_processes


def linear_loss(model, batch):
    """Its gradient is the sample itself."""
    return model(batch).mean()


class Jittered(Dataset):
    def __init__(self, points, jitter):
        self.points, self.jitter = points, jitter

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        return self.points[index] + self.jitter * torch.randn(self.points.shape[1])


def cloud(count, width, squared_mean):
    points = torch.randn(count, width, generator=torch.Generator().manual_seed(0))
    return points - points.mean(0) + math.sqrt(squared_mean / width)


@pytest.mark.parametrize("wrap", [lambda loader: loader, list, iter])
def test_single_samples_give_the_exact_values(problem, exact, wrap):
    model, *data = problem
    variance, gradient = exact(*problem)
    noise = measure_noise(model, wrap(DataLoader(TensorDataset(*data))))
    assert noise.variance == pytest.approx(variance, rel=1e-10)
    assert noise.grad_norm == pytest.approx(gradient.norm().item(), rel=1e-10)
    assert noise.noise_scale == pytest.approx(variance / gradient.square().sum().item(), rel=1e-10)
    assert noise.measured_samples == 192


def test_a_sorted_loader_with_a_ragged_end_gives_the_true_values(problem, exact):
    model, *data = problem
    variance, gradient = exact(*problem)
    noise = measure_noise(model, DataLoader(TensorDataset(*data), 10, drop_last=True))
    assert noise.grad_norm == pytest.approx(gradient.norm().item(), rel=1e-10)
    assert abs(noise.variance - variance) < 3 * noise.variance_se < variance / 2


def test_only_the_samplers_samples_count(problem, exact):
    model, inputs, targets = problem
    loader = DataLoader(TensorDataset(inputs, targets), sampler=SubsetRandomSampler(range(50, 90)))
    variance, _ = exact(model, inputs[50:90], targets[50:90])
    assert measure_noise(model, loader).variance == pytest.approx(variance, rel=1e-10)


@pytest.fixture(
    scope="module",
    params=[(0, 8, False, 2**15), (1, None, False, 2**15), (1, 8, False, 150), (0, None, True, 2**15)],
    ids=str,
)
def sixty_measurements(request):
    """The measurements under sixty seeds, and for C² and for K² the truth, the estimates and their errors."""
    jitter, max_batches, replacement, sketch_width = request.param
    data = Jittered(cloud(64, 200, squared_mean=16), jitter)
    loader = DataLoader(data, 5, sampler=RandomSampler(data, replacement=replacement))
    model = nn.Linear(200, 1, bias=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_probe, "_SKETCH_WIDTH", sketch_width)
        runs = [
            measure_noise(model, loader, loss_fn=linear_loss, max_batches=max_batches, seed=seed)
            for seed in range(60)
        ]
    variance = data.points.var(0, correction=0).sum().item() + 200 * jitter**2
    variances = np.array([(run.variance, run.variance_se) for run in runs])
    squared_norms = np.array([(run.grad_norm**2, 2 * run.grad_norm * run.grad_norm_se) for run in runs])
    return runs, [(variance, *variances.T), (16, *squared_norms.T)]


def test_estimates_are_unbiased(sixty_measurements):
    runs, quantities = sixty_measurements
    for truth, values, _ in quantities:  # Scaling the wrong part of the correction by 1 − n/N moves K² by 3.
        assert abs(values.mean() - truth) < 3.5 * values.std() / math.sqrt(len(runs))


def test_standard_errors_match_the_spread_over_seeds(sixty_measurements):
    runs, quantities = sixty_measurements
    for _, values, errors in quantities:
        assert 0.75 < np.sqrt(np.mean(errors**2)) / values.std() < 2
    scales, scale_errors = np.array([(run.noise_scale, run.noise_scale_se) for run in runs]).T
    assert 0.75 < scale_errors.mean() / scales.std() < 2


def test_dropout_counts_as_noise_that_a_whole_pass_does_not_remove():
    points = torch.ones(40, 400)
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(400, 1, bias=False)).eval()
    runs = [measure_noise(model, points.split(4), loss_fn=linear_loss, seed=seed) for seed in range(20)]
    assert np.mean([run.variance for run in runs]) == pytest.approx(400, rel=0.03)
    assert np.mean([run.grad_norm**2 for run in runs]) == pytest.approx(400, abs=5)  # Uncorrected: 410.


def test_a_gradient_lost_in_the_noise_is_bounded():
    points, model = cloud(400, 50, squared_mean=0.01), nn.Linear(50, 1, bias=False)
    runs = [
        measure_noise(model, DataLoader(points, 4), loss_fn=linear_loss, max_batches=10, seed=seed)
        for seed in range(20)
    ]
    bounded = [run for run in runs if run.grad_norm_is_bound]
    assert len(bounded) >= 18
    assert all(0.1 < run.grad_norm < 2 and 0 < run.noise_scale < 5000 for run in bounded)


@pytest.mark.parametrize("size", [0.0, 1.0])
def test_a_gradient_of_exactly_zero_gives_finite_values(size):
    points = torch.tensor([[size], [-size]]).repeat(4, 1)
    noise = measure_noise(nn.Linear(1, 1, bias=False), points.split(1), loss_fn=linear_loss)
    assert noise.grad_norm_is_bound
    assert noise.variance == pytest.approx(size)
    assert all(map(math.isfinite, astuple(noise)))


def test_fp16_gradients_neither_underflow_nor_overflow():
    points, model = cloud(32, 8, squared_mean=4), nn.Linear(8, 1, bias=False)
    for factor in (1e-8, 100):
        with torch.autocast("cpu", torch.float16):
            noise = measure_noise(
                model, DataLoader(points, 4), loss_fn=lambda m, x, f=factor: m(x).float().mean() * f
            )
        assert noise.grad_norm == pytest.approx(2 * factor, rel=0.01)


def test_two_processes_give_the_exact_values(problem, exact, tmp_path):
    torch.save(problem, tmp_path / "problem.pt")
    run_on_two_processes("tests.measure.measure_two_processes", tmp_path)
    results, others = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert results == others
    variance, gradient = exact(*problem)
    for name, tolerance in (("sampler", 0.02), ("uneven", 0.1), ("one_empty", 1e-10)):
        assert results[name]["grad_norm"] == pytest.approx(gradient.norm().item(), rel=1e-10)
        assert results[name]["variance"] == pytest.approx(variance, rel=tolerance)
        assert results[name]["measured_samples"] == 192
    assert "same data" in results["same_loader"]
    assert "same data" in results["same_list"]
    assert "not finite" in results["one_broken"]
