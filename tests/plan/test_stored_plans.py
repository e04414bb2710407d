"""A plan as data: storing it, and naming what differs between two."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pytest

from igo_timm import IGOConfig, IGOError, make_plan
from igo_timm.plan._plan import plan_differences, setting_differences
from igo_timm.theory import Plan

EVEN = make_plan(
    method="lr", target_shape=[1, 0.5, 0.25], lr=1.0, batch_size=4, epochs=3, stages=3, num_samples=100
)
UNEVEN = replace(EVEN, uneven_starts=(0, 100, 250))


def named(saved, current):
    return [str(difference) for difference in plan_differences(saved, current)]


@pytest.mark.parametrize(
    "plan",
    [EVEN, UNEVEN, make_plan(method="momentum"), make_plan(lr=np.float64(1), num_samples=np.int64(999))],
)
def test_a_plan_survives_json(plan):
    stored = plan.to_dict()
    assert repr(json.loads(json.dumps(stored))) == repr(stored)
    assert Plan.from_dict(stored) == plan
    assert hash(Plan.from_dict(stored)) == hash(plan)
    assert named(plan, Plan.from_dict(stored)) == []


def test_a_damaged_plan_is_refused():
    with pytest.raises(IGOError, match=r"damaged.*lr"):
        Plan.from_dict(EVEN.to_dict() | {"stages": [{"start": 0, "values": {}}]})


@pytest.mark.parametrize("starts", [(0, 100), (1, 100, 200), (0, 100, 100), (0, 100, 300)])
def test_starts_must_rise_within_the_run(starts):
    with pytest.raises(IGOError, match="starts"):
        replace(EVEN, uneven_starts=starts)


def test_each_value_is_named_where_it_first_differs():
    assert named(make_plan(epochs=3), make_plan(epochs=4)) == ["stages was 3, now 4"]
    assert named(make_plan(), make_plan(lr=0.2))[0] == "lr in stage 0 was 0.1, now 0.2"


def test_settings_are_compared_as_json_holds_them():
    saved = {"shape": [1, 2], "lr": 0.1, "seed": 1}
    current = {"shape": (1, 2), "lr": 0.1 + 1e-17, "seed": 2}
    assert setting_differences(saved, current) == [("seed", 1, 2)]


def test_a_missing_setting_is_a_difference():
    assert setting_differences({"seed": 1}, {"seed": 2, "newer": 3}) == [("seed", 1, 2), ("newer", None, 3)]


@pytest.mark.parametrize("value", [make_plan(epochs=3, num_samples=1000), IGOConfig(power=0.5)])
def test_pickles_that_name_the_released_modules_load(value):
    released = pickle.dumps(value, protocol=0).replace(b"igo_timm.plan.", b"igo_timm.theory.")
    assert pickle.loads(released) == value
