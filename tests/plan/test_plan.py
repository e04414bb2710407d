import itertools
import math
import warnings

import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from igo_timm import IGOConfig, IGOError, make_plan
from igo_timm.plan._config import PAPER_METHODS


@pytest.mark.parametrize(
    ("optimizer", "method", "middle", "last"),
    [
        ("shb", "lr", (0.0535887, 0.9, 256), (0.000849323, 0.9, 256)),
        ("shb", "momentum", (0.1, 0.826432, 256), (0.0439464, 0, 256)),
        ("shb", "lr_batch", (0.0539276, 0.9, 430), (0.000862523, 0.9, 13400)),
        ("shb", "momentum_batch", (0.1, 0.827392, 430), (0.1, 0.00546009, 13400)),
        ("shb", "lr_momentum", (0.0732043, 0.86769, 256), (0.00921587, 0.356999, 256)),
        ("nshb", "momentum", (0.1, 0.477826, 256), (0.00988504, 0, 256)),
    ],
)
def test_reference_values(optimizer, method, middle, last):
    plan = make_plan(optimizer=optimizer, method=method, num_samples=50_000)
    assert len(plan) == 200
    assert plan[0].delta == pytest.approx({"shb": 1.62722, "nshb": 0.822982}[optimizer], rel=5e-6)
    for stage, expected in ((plan[100], middle), (plan[199], last)):
        assert (stage.lr, stage.momentum, stage.batch_size) == pytest.approx(expected, rel=5e-6)


@pytest.mark.parametrize(("optimizer", "epoch"), [("shb", 199), ("nshb", 188)])
def test_the_plan_marks_where_momentum_runs_out(optimizer, epoch):
    plan = make_plan(optimizer=optimizer, method="momentum")
    assert plan.lr_takes_over == epoch - 1
    assert plan[epoch - 2].momentum > 0 == plan[epoch - 1].momentum
    assert plan[epoch - 1].lr < plan[epoch - 2].lr == 0.1


def plain_noise(config, stage):
    lr, beta, batch = stage.lr, stage.momentum, stage.batch_size
    if config.noise_model == "temperature":
        return lr / batch / (1 - beta if config.optimizer == "shb" else 1)
    weight = {
        "shb": beta * (beta**2 - beta + 1) / (1 - beta) ** 2,
        "nshb": 4 * beta**2,
        "qhm": 4 * 0.7**2 * beta**2,
        "adamw": 0,
    }[config.optimizer]
    return lr * math.sqrt((1 + weight) * config.variance / batch + weight * config.grad_norm**2)


@settings(max_examples=600, derandomize=True, deadline=None)
@given(
    lr=st.floats(1e-5, 10),
    epochs=st.integers(1, 40),
    config=st.builds(
        IGOConfig,
        method=st.sampled_from(PAPER_METHODS),
        optimizer=st.sampled_from(["shb", "nshb", "qhm", "adamw"]),
        noise_model=st.sampled_from(["paper", "paper", "temperature"]),
        momentum=st.floats(0.01, 0.999),
        power=st.floats(0.05, 2),
        batch_power=st.floats(0, 3),
        variance=st.floats(1e-2, 1e4),
        grad_norm=st.floats(0, 10),
        batch_size=st.integers(1, 600),
        batch_multiple=st.sampled_from([None, 1, 7, 32]),
        max_batch_size=st.none() | st.integers(600, 5000),
        num_samples=st.integers(40, 60_000),
    ),
)
def test_every_plan_keeps_the_rules(config, lr, epochs):
    with warnings.catch_warnings(action="ignore"):
        try:
            plan = make_plan(config, lr=lr, epochs=epochs)
        except IGOError as error:
            assert str(error).startswith(f"method {config.method}")  # noqa: PT017
            reject()
    multiple = config.batch_multiple or 1
    cap = min(config.max_batch_size or math.inf, config.num_samples, epochs * config.num_samples // len(plan))
    assert (plan[0].lr, plan[0].momentum) == (lr, config.momentum)
    for before, stage in itertools.pairwise(plan):
        assert 0 < stage.lr <= before.lr
        assert 0 <= stage.momentum <= before.momentum
        assert before.batch_size <= stage.batch_size <= cap
        assert stage.batch_size % multiple == 0
        assert stage.delta == pytest.approx(plain_noise(config, stage), rel=1e-9)
        decay = 1 if config.method == "constant" else (1 - stage.stage / len(plan)) ** config.power
        target = plan[0].delta * decay
        assert stage.target == pytest.approx(target, rel=1e-9)
        if config.method == "batch" and stage.lr == lr:
            exact = stage.batch_size * (stage.delta / target) ** (2 if config.noise_model == "paper" else 1)
            assert abs(stage.batch_size - exact) <= multiple / 2 + 1e-6
        elif stage.delta != pytest.approx(target, rel=1e-7):
            assert stage.delta < target
            assert stage.momentum == before.momentum
            assert stage.lr == before.lr or config.method == "lr_momentum"
        if stage.batch_size > before.batch_size:
            assert "batch" in config.method
        if stage.momentum < before.momentum:
            assert "momentum" in config.method
        if stage.lr < before.lr and "lr" not in config.method:
            assert stage.stage >= plan.lr_takes_over


def test_a_doubled_batch_never_raises_the_rate():
    plan = make_plan(optimizer="adamw", lr=1e-3, batch_multiple=256)
    doubled = next(stage for stage in plan if stage.batch_size == 512)
    assert doubled.lr == plan[doubled.stage - 1].lr
    assert doubled.delta < doubled.target


@pytest.mark.parametrize(
    ("epochs", "num_samples", "stages"), [(200, 50_000, 200), (3, 50_000, 12), (1, 50_000, 10), (2, 800, 6)]
)
def test_a_short_run_gets_a_whole_number_of_stages_per_epoch(epochs, num_samples, stages):
    assert len(make_plan(epochs=epochs, num_samples=num_samples)) == stages


def test_a_starting_batch_over_the_data_set_is_capped_first():
    plan = make_plan(batch_size=256, num_samples=100, epochs=10)
    assert plan.stages == make_plan(batch_size=100, num_samples=100, epochs=10).stages
    assert any("100, not 256" in note for note in plan.notes)


def test_a_cap_that_the_user_did_not_set_is_named():
    assert "stops at 300" in make_plan(epochs=1, num_samples=3000).notes[-1]
    assert len(make_plan(epochs=10, num_samples=3000, max_batch_size=300).notes) == 1


def test_assumed_constants_are_named():
    assert "ResNet18" in make_plan().notes[0]
    assert make_plan(variance=3, grad_norm=1).notes == ()


@pytest.mark.parametrize("uncovered", [{"optimizer": "sgd"}, {"optimizer": "qhm", "variant": "ma_yarats"}])
def test_an_optimizer_outside_the_paper_has_the_plain_formula(uncovered):
    assert make_plan(**uncovered)[0].delta == 0.1 / 16


def test_timms_momentum_is_heavy_ball():
    assert make_plan(optimizer="momentum") == make_plan(optimizer="lookahead_igo_shb")


def test_temperature_lets_the_batch_replace_the_rate():
    plan = make_plan(noise_model="temperature", method="batch", power=1, epochs=4, max_batch_size=512)
    assert [stage.batch_size for stage in plan] == [256, 341, 512, 512]
    assert [stage.lr for stage in plan] == pytest.approx([0.1, 0.1, 0.1, 0.05])
    assert plan.lr_takes_over == 3


@pytest.mark.parametrize(
    ("shape", "factors"),
    [
        ("cosine", [(1 + math.cos(math.pi * s / 4)) / 2 for s in range(4)]),
        ("hold", [1, 1, 1, 0.5**0.9]),
        ("1,0.1", [1, 1, 0.1, 0.1]),
        ([1, 0.5, 0.5, 0.2], [1, 0.5, 0.5, 0.2]),
    ],
)
def test_target_shapes(shape, factors):
    assert [s.lr / 0.1 for s in make_plan(method="lr", target_shape=shape, epochs=4)] == pytest.approx(
        factors
    )


@pytest.mark.parametrize(("hold", "stages"), [(0.9, 10), (0.99, 10), (0.75, 4), (0.5, 2)])
def test_a_hold_never_takes_the_whole_run(hold, stages):
    plan = make_plan(target_shape="hold", batch_shape="hold", hold=hold, epochs=stages)
    assert [stage.target / plan[0].target for stage in plan] == pytest.approx([1] * (stages - 1) + [0.5**0.9])
    assert [stage.batch_size for stage in plan] == [256] * (stages - 1) + [430]
    assert "only the last stage" in plan.notes[-1]


def test_a_ramp_holds_its_batch_once_it_has_reached_it():
    plan = make_plan(batch_shape="ramp", ramp=0.2, batch_size=64, max_batch_size=256, epochs=10)
    assert [stage.batch_size for stage in plan] == [64, 160, *[256] * 8]


@pytest.mark.parametrize(("odd", "words"), [({"power": 1.5}, "inequality 18"), ({"stages": 1}, "one stage")])
def test_warnings(odd, words):
    with pytest.warns(UserWarning, match=words):
        make_plan(**odd)


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ({"momentum": 1}, "momentum .* below 1"),
        ({"lr": math.nan}, "lr .* above 0"),
        ({"power": 0}, "power"),
        ({"batch_power": -1}, "batch_power"),
        ({"epochs": 0}, "epochs"),
        ({"stages": 10**9}, "stages must be at most"),
        ({"variance": "big"}, "a number or auto"),
        ({"method": "fast"}, "method must be one of constant"),
        ({"powr": 1}, "did you mean power"),
        ({"method": "batch"}, "no batch size lowers"),
        ({"method": "momentum", "optimizer": "adamw"}, "does not depend on momentum"),
        ({"method": "momentum", "optimizer": "nshb", "noise_model": "temperature"}, "does not depend"),
        ({"method": "momentum", "momentum": 0}, "start above 0"),
        ({"max_batch_size": 255}, "at least the starting batch"),
        ({"stages": 100, "epochs": 1, "num_samples": 1000}, "stages must be at most 3"),
        ({"optimizer": "adamw_igo"}, "igo_ goes right before"),
        ({"nu": 0.5}, "settings of qhm"),
        ({"target_shape": [1, 2]}, "never rise"),
        ({"target_shape": [1, 0.5, 0.1], "stages": 4}, "evenly"),
        ({"batch_shape": "ramp"}, "needs max_batch_size"),
        ({"batch_shape": "cosine", "method": "lr"}, "batch_shape needs"),
    ],
)
def test_refusals(bad, words):
    with pytest.raises(IGOError, match=words):
        make_plan(**bad)
