"""Programs written for a release give its results, and what it stored still opens. See record.py."""

import contextlib
import gc
import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import igo_timm
from igo_timm.theory import Plan, Stage
from tests.released import cases, reseeded, surface, traded

RELEASE = Path(__file__).with_name("0.1.0")
EXACT = 1e-9
FLOAT32 = 2e-5  # Where images or logged losses pass through float32, whose last bits depend on the CPU.

needs_script = pytest.mark.skipif(
    not cases.SCRIPT, reason="IGO_TIMM_TRAIN_SCRIPT does not name timm's train.py"
)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@contextlib.contextmanager
def in_scratch(folder):
    gc.freeze()  # Trainer collects garbage, which takes longer than these runs.
    try:
        with contextlib.chdir(folder):
            yield
    finally:
        gc.unfreeze()


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path):
    with in_scratch(tmp_path):
        yield


def recorded(name):
    return json.loads((RELEASE / f"{name}.json").read_text())


def assert_kept(now, then, tolerance=EXACT, place="result"):
    """A later release may add keys, and nothing else."""
    if isinstance(then, dict):
        assert then.keys() <= now.keys(), place
        for key, value in then.items():
            assert_kept(now[key], value, tolerance, f"{place}.{key}")
    elif isinstance(then, list):
        assert len(now) == len(then), f"{place}: {now} was {then}"
        for index, value in enumerate(then):
            assert_kept(now[index], value, tolerance, f"{place}[{index}]")
    elif isinstance(then, float):
        assert now == pytest.approx(then, rel=tolerance, abs=tolerance / 10), place
    else:
        assert now == then, place


def assert_same_calls_work(now, then):
    for name, (place, default) in then.items():
        assert name in now
        assert place in (None, now[name][0]), f"{name} has moved"
        assert default in ("required", now[name][1]), f"{name} has another default"
    added = now.keys() - then.keys() - {"*", "**"}
    assert not [name for name in added if now[name][1] == "required"]


@pytest.mark.parametrize("name", recorded("names"))
def test_public_names_only_gain(name):
    item, then = surface.public_objects()[name], recorded("names")[name]
    now = surface.describe(item)
    if not name.endswith("()"):  # Users only read what a function returns.
        assert_same_calls_work(now["parameters"], then["parameters"])
    assert set(then["fields"]) <= set(now["fields"])
    assert set(then["bases"]) <= set(now["bases"])
    for attribute, parameters in then["attributes"].items():
        assert hasattr(item, attribute)
        if parameters is not None:
            assert_same_calls_work(surface.parameters(getattr(item, attribute)), parameters)


def test_commands_only_gain_flags():
    now = surface.flags()
    removed = {"report": {"--num-samples", "--world-size", "--file-times"}}  # See CHANGELOG.md.
    for command, flags in recorded("flags").items():
        assert set(flags) - removed.get(command, set()) <= set(now[command]), command


@pytest.mark.parametrize("settings", cases.PLANS, ids=lambda settings: "-".join(map(str, settings.values())))
def test_plans(settings):
    assert_kept(cases.plan(settings), recorded("plans")[json.dumps(settings)])


def test_the_plan_command():
    assert_kept(cases.plan_command(), recorded("plans")["command"])


def test_a_plan_built_by_hand_divides_its_samples_evenly():
    plan = Plan(tuple(Stage(index, 0.1, 0.9, 8, 1.0, 1.0) for index in range(3)), 10, None, ())
    assert [plan.stage_at(samples).stage for samples in range(-1, 12)] == [0] * 5 + [1] * 3 + [2] * 5


# A new run holds out other images than a release did. A stored one may not.
@pytest.mark.parametrize("name", [name for name, run in cases.RUNS.items() if "holdout" not in run])
def test_train_gives_the_same_run(name):
    then = recorded("train")[name]
    then.pop("evaluate", None)
    assert_kept(cases.run_trainer(name), then, FLOAT32)


@pytest.mark.parametrize("name", cases.RUNS)
def test_a_stored_run_folder_resumes(name):
    shutil.copytree(RELEASE / "train" / name, name)
    with cases.watching() as updates:
        if cases.RUNS[name].get("own_module"):
            igo_timm.train(cases.run_model(name), cases.image_data(), resume=name)
        else:
            cases.image_data().save_to_disk("data")
            cases.command(f"train --resume {name} --dataset data")
    then = recorded("train")[name]
    left = then.pop("updates")[cases.RUNS[name]["stop_after"] :] if "stop_after" in cases.RUNS[name] else []
    assert_kept(updates[1:], left, FLOAT32)
    assert_kept(cases.run_folder(name), {key: then[key] for key in cases.run_folder(name)}, FLOAT32)


def test_a_stored_run_folder_refuses_other_settings():
    shutil.copytree(RELEASE / "train/mid_epoch", "run")
    with pytest.raises(igo_timm.IGOError, match="power"):
        igo_timm.train(cases.run_model("mid_epoch"), cases.image_data(), resume="run", power=0.5)


@pytest.fixture
def finished():
    """Copy a finished run to `run`, and give what the release recorded of it."""
    shutil.copytree(RELEASE / "train/finished", "run")
    return recorded("train")["finished"]


def test_a_stored_run_is_scored(finished):
    assert_kept(igo_timm.evaluate("run", cases.image_data()), finished["evaluate"], FLOAT32)


def test_a_stored_run_loads_in_timm(finished):
    model = timm.create_model("local-dir:run/best", pretrained=True)
    assert_kept(cases.flat(model.state_dict()), finished["best"])


def test_a_stored_run_is_reported(finished):
    assert f"{finished['metrics'][-1]['eval_top1']:.2f}" in cases.command("report run")


def assert_script_kept(name, now, then):
    if "--model-ema" in cases.SCRIPT_RUNS[name]:  # The average now counts a short last update as short.
        assert_kept(now["eval_loss"], then.pop("eval_loss"), 1e-3)
    assert_kept(now, then, FLOAT32)


@needs_script
@pytest.mark.parametrize("name", cases.SCRIPT_RUNS)
def test_timms_script_gives_the_same_run(name):
    assert_script_kept(name, cases.run_script(name), recorded("timm_script")[name]["whole"])


@needs_script
@pytest.mark.parametrize("name", cases.SCRIPT_RUNS)
def test_a_stored_checkpoint_of_timms_script_resumes(name):
    now = cases.run_script(name, resume=RELEASE / "timm_script" / name)
    assert_script_kept(name, now, recorded("timm_script")[name]["resumed"])


def assert_log_kept(now, then):
    if "loss" in then:  # Transformers 4 rounds it to four places.
        assert now["loss"] == pytest.approx(then.pop("loss"), abs=1e-4)
    assert_kept(now, then, FLOAT32)


def recorded_by_igo_trainer(name):
    """Without what depends on a model's random numbers, which are now Trainer's."""
    then = recorded("igo_trainer")[name]
    if cases.TRAINER_RUNS[name].get("jitter"):
        del then["model"], then["log"]["loss"]
    return then


# A new run with the default batch_multiple may round its batches in another way. A stored one may not.
@pytest.mark.parametrize("name", [name for name in cases.TRAINER_RUNS if name != "defaults"])
def test_igo_trainer_gives_the_same_run(name):
    now, then = cases.run_igo_trainer(name), recorded_by_igo_trainer(name)
    assert_log_kept(now["log"], then.pop("log"))
    assert_kept(now, then)


@pytest.mark.parametrize("name", cases.TRAINER_RUNS)
def test_a_stored_checkpoint_of_igo_trainer_resumes(name):
    shutil.copytree(RELEASE / "igo_trainer" / name, name)
    now = cases.run_igo_trainer(name, resume=Path(name, cases.TRAINER_CHECKPOINT))
    then = recorded_by_igo_trainer(name)
    assert_log_kept(now["log"], then.pop("log"))
    assert_kept(now, then | {"updates": then["updates"][8:]})


@pytest.mark.parametrize("name", reseeded.RUNS)
def test_a_checkpoint_that_drew_its_order_from_counters_goes_on_in_that_order(name):
    if name == "by_length":
        pytest.importorskip("transformers", minversion="5.2")  # Its arguments are not the same before.
    now, then = (
        reseeded.run(name, reseeded.FOLDER),
        json.loads((reseeded.FOLDER / "rest.json").read_text())[name],
    )
    assert now["rows"] == then["rows"]
    # Beside the user's schedule, an epoch's short last step now keeps the weight that Trainer gives it.
    assert_kept(now["model"], then["model"], EXACT if name in ("paper", "stream") else 0.1)


@pytest.mark.parametrize("name", cases.LOOPS)
def test_an_own_loop_gives_the_same_run(name):
    assert_kept(cases.run_loop(name), recorded("own_loop")[name])


@pytest.mark.parametrize("name", cases.LOOPS)
def test_stored_optimizer_and_scheduler_states_resume(name):
    now = cases.run_loop(name, resume=RELEASE / "own_loop" / f"{name}.pt")
    then = recorded("own_loop")[name]
    assert_kept(now, {"updates": then["updates"][7:], "losses": then["losses"][7:], "model": then["model"]})


@pytest.fixture(
    scope="module",
    params=["train", pytest.param("timm_script", marks=needs_script), "igo_trainer", "own_loop"],
)
def resumed_trade(request, tmp_path_factory):
    """Resume one loop's stored trade. Gives the loop's name, the batch sizes, and every step's groups."""
    groups = []

    def note(optimizer, *_):
        groups.extend(map(dict, optimizer.param_groups))

    with in_scratch(tmp_path_factory.mktemp("traded")), register_optimizer_step_post_hook(note):
        sizes = getattr(traded, request.param)(traded.FOLDER)
    return request.param, sizes, groups


def test_a_stored_trade_keeps_its_batch_sizes(resumed_trade):
    name, sizes, _ = resumed_trade
    rest = json.loads((traded.FOLDER / "rest.json").read_text())[name]
    assert sizes[1:] == rest[1:]  # The first count may hold trial passes.


def test_a_stored_trade_gets_its_own_optimizer_settings_back(resumed_trade):
    *_, groups = resumed_trade
    assert {group["weight_decay"] for group in groups} - {0} == {traded.DECAY}
    assert {tuple(group["betas"]) for group in groups} == {traded.BETAS}


def test_a_stored_trade_goes_on_with_steps_of_the_size_that_it_had():
    """The released rule's squares hold a grown batch's noise, and its own bias correction."""
    saved = torch.load(traded.FOLDER / "own_loop.pt", weights_only=True)["optimizer"]
    (steps, product), states = saved["param_groups"][0]["igo_beta2"], []

    def note(optimizer, *_):
        states.append({key: value.clone() for key, value in next(iter(optimizer.state.values())).items()})

    with register_optimizer_step_pre_hook(note):
        traded.own_loop(traded.FOLDER)
    before, after = saved["state"][0], states[0]
    torch.testing.assert_close(
        after["exp_avg"] / (after["exp_avg_sq"] / (1 - traded.BETAS[1] ** steps)).sqrt(),
        before["exp_avg"] / (before["exp_avg_sq"] / (1 - product)).sqrt(),
    )
    torch.testing.assert_close(after["exp_avg"], before["exp_avg"] * 7**0.5)


@needs_script
def test_a_stored_trade_goes_on_under_the_plain_optimizer_with_its_own_decay():
    decays = set()
    with register_optimizer_step_post_hook(
        lambda optimizer, *_: decays.add(optimizer.param_groups[1]["weight_decay"])
    ):
        assert set(traded.timm_script(traded.FOLDER, "adamw")) == {2}
    assert decays == {traded.DECAY}
