import math

import numpy as np
import pytest

from igo_timm import IGOError, theory

CONSTANTS = {"epsilon": 1, "sigma": 1, "lipschitz": 6, "d_bar": 1, "h3": 0, "h4": 1}
CONSTANTS |= {"variance": 25.318, "grad_norm": 1.77}


def valleys(x):
    return sum(value**2 / 2 - math.cos(9 * value) / 3 for value in x)


@pytest.mark.parametrize("stages", [2, 10, 200])
@pytest.mark.parametrize("power", [0.1, 0.5, 0.9, 1])
def test_polynomial_decay_meets_inequality_18(power, stages):
    assert theory.first_decay_violation(theory.make_plan(method="lr", power=power, epochs=stages)) is None


def test_other_schedules_fail_where_the_printed_inequality_does():
    cosine = [1 + math.cos(math.pi * m / 200) for m in range(200)]
    shifts = {m: m - 200 - math.sqrt(2) for m in range(1, 200)}
    printed = {m: (math.sqrt(shift**2 - 1) - 1) / -shift for m, shift in shifts.items()}
    assert {m: theory.decay_rate_bound(m, 200) for m in printed} == pytest.approx(printed)
    first = min(m for m in printed if cosine[m] / cosine[m - 1] < printed[m])
    assert theory.first_decay_violation(cosine) == first > 1
    assert theory.first_decay_violation([(200 - m) ** 1.1 for m in range(200)]) == 1
    assert theory.first_decay_violation([4, 3, 3, 2]) == 2
    assert theory.first_decay_violation([4, 3, 0, 0]) == 2


@pytest.mark.parametrize("schedule", [[], [1], [0, 0], [1, math.nan], [1, -1]])
def test_a_schedule_without_decay_rates_is_refused(schedule):
    with pytest.raises(IGOError, match="schedule"):
        theory.first_decay_violation(schedule)


@pytest.mark.parametrize("delta", [0, 0.2, 1.5])
def test_smoothing_in_one_dimension_has_its_closed_form(delta):
    smoothed, damping, x = theory.Smoothed(valleys, delta), np.sinc(9 * delta / math.pi), 0.4
    assert smoothed(x) == pytest.approx(x**2 / 2 + delta**2 / 6 - damping * math.cos(9 * x) / 3, abs=1e-4)
    assert smoothed.gradient(x) == pytest.approx([x + 3 * damping * math.sin(9 * x)])


def test_smoothing_in_three_dimensions_is_over_the_ball():
    wave, x, delta = np.array([1.0, -2.0, 2.0]), np.array([0.3, 0.1, 0.2]), 0.8
    k = 3 * delta
    damping = 3 * (math.sin(k) - k * math.cos(k)) / k**3  # The ball's Fourier transform.
    smoothed = theory.Smoothed(lambda point: math.cos(wave @ point), delta, samples=8000)
    assert smoothed(x) == pytest.approx(damping * math.cos(wave @ x), abs=0.01)
    assert smoothed.gradient(x) == pytest.approx(-damping * math.sin(wave @ x) * wave, abs=0.02)
    assert theory.Smoothed(lambda point: point @ point, 5, samples=1).gradient(x) == pytest.approx(2 * x)


@pytest.mark.parametrize("method", ["lr", "momentum", "lr_batch"])
@pytest.mark.parametrize("optimizer", ["shb", "nshb"])
def test_stages_follow_the_printed_algorithm(optimizer, method):
    stages = theory.graduated_stages(
        optimizer, method=method, **CONSTANTS | {"sigma": 2, "h3": 0.001, "h4": 3}
    )
    first = theory.degree_of_smoothing(
        optimizer, lr=0.1, momentum=0.9, batch_size=256, variance=25.318, grad_norm=1.77
    )
    alpha = min(1 / (4 * 6 * first * 2), 1 / (math.sqrt(2) * 2 * first))
    count = math.ceil((1 / alpha) ** (1 / 0.9))
    assert [stage.delta for stage in stages] == pytest.approx(
        [first * (1 - m / count) ** 0.9 for m in range(count)]
    )
    for stage in stages:
        assert stage.tolerance == pytest.approx(4 * stage.delta**2)
        assert stage.steps == math.ceil(3 / (stage.tolerance - 0.001 * stage.lr))


@pytest.mark.parametrize("start", [[2.7], [-1.4], [2.7, -2.0]])
def test_graduation_finds_the_minimum_that_a_small_step_misses(start):
    stages = theory.graduated_stages("shb", **CONSTANTS)
    path = theory.graduated_descent(valleys, start, stages, samples=32)
    assert path.shape == (len(stages) + 1, len(start))
    assert abs(path[-1]).max() < 1e-6
    stuck = theory.gradient_descent(lambda x: x + 3 * np.sin(9 * x), start, lr=0.01, steps=2000)
    assert abs(stuck).min() > 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"h3": 1}, "no number of steps solves stage"),
        ({"epsilon": 1e-300}, "stages; raise epsilon"),
        ({"h4": 1e20}, "steps; raise epsilon"),
        ({"power": 2}, "power must be"),
        ({"method": "constant"}, "never lowers"),
    ],
)
def test_impossible_constants_are_refused(changes, message):
    with pytest.raises(IGOError, match=message):
        theory.graduated_stages("shb", **CONSTANTS | changes)


def test_a_wrong_shape_is_an_error():
    with pytest.raises(IGOError, match="one number"):
        theory.Smoothed(lambda x: x, 1)([1, 2])
    with pytest.raises(IGOError, match="a point must be"):
        theory.Smoothed(valleys, 1)(np.zeros(1001))
    with pytest.raises(IGOError, match="point's shape"):
        theory.gradient_descent(lambda x: 1.0, [1, 2], lr=0.1, steps=1)


def test_divergence_is_an_error():
    with np.errstate(over="ignore"), pytest.raises(IGOError, match="diverged"):
        theory.gradient_descent(lambda x: x, [1], lr=1e100, steps=10)
