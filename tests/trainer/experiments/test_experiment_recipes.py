import csv
import math
import runpy
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn

from igo_timm.plan._noise import formula_of, paper_constants
from igo_timm.trainer._schedule import scheduling_of
from igo_timm.trainer._settings import check_run
from igo_timm.trainer.experiments._grid import make_runs, shard_of
from tests.trainer.toys import assert_same_weights, train_net

RECIPES = Path(__file__).parents[3] / "recipes"
RUNS_AT_PAPER_SCALE = {"igo_methods": 12, "lr_schedules": 14, "batch_sweep": 33, "critical_batch": 33}


def runs_of(recipe, scale, model="resnet18_cifar"):
    return make_runs(Path(), runpy.run_path(str(RECIPES / f"{recipe}.py"))["grid"](scale, model), 1, {})


def run_script(monkeypatch, recipe, *flags):
    monkeypatch.syspath_prepend(RECIPES)
    monkeypatch.setattr("sys.argv", [f"{recipe}.py", *flags])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(RECIPES / f"{recipe}.py"), run_name="__main__")
    return stop.value.code


def planned(monkeypatch, tmp_path, recipe, *flags):
    """The settings of each run that a dry run would time, by name."""
    runs = {}
    monkeypatch.setattr("igo_timm.cli._experiment.hours_text", runs.update)
    assert run_script(monkeypatch, recipe, *flags, "--dry-run", "--output", str(tmp_path)) == 0
    return {name: settings for name, (settings, _) in runs.items()}


@pytest.mark.parametrize("recipe", RUNS_AT_PAPER_SCALE)
def test_the_trainer_accepts_every_run_of_every_scale(recipe):
    assert len(runs_of(recipe, "paper")) == RUNS_AT_PAPER_SCALE[recipe]
    for scale in ("paper", "cpu", "smoke"):
        for run in runs_of(recipe, scale):
            settings = check_run(**run.settings)
            scheduling_of(settings).try_out()
            assert formula_of(settings.train.opt, settings.train.momentum) == run.group.lower()


@pytest.mark.parametrize("recipe", RUNS_AT_PAPER_SCALE)
def test_a_cpu_grid_is_two_even_shards_of_about_forty_epochs(recipe):
    runs = runs_of(recipe, "cpu")
    costs = [sum(run.cost for run in shard_of(runs, shard)) / 50_000 for shard in ("0/2", "1/2")]
    assert 35 < min(costs) <= max(costs) < 45
    assert min(costs) > 0.85 * max(costs)


def test_reproduce_has_every_run_of_the_paper(monkeypatch, tmp_path):
    runs = planned(monkeypatch, tmp_path, "reproduce", "--scale", "paper")
    assert Counter(settings["model"] for settings in runs.values()) == {"resnet18_cifar": 92, "wrn28_10": 86}


def test_reproduce_starts_with_the_runs_of_figure_5(monkeypatch, tmp_path):
    runs = planned(monkeypatch, tmp_path, "reproduce", "--scale", "paper")
    first = list(runs.values())[:12]
    for settings, run in zip(first, runs_of("igo_methods", "paper"), strict=True):
        assert settings == run.keywords | {
            "model": "resnet18_cifar",
            "dataset": "uoft-cs/cifar100",
            "precision": "auto",
        }


def test_reproduce_has_every_figure_of_the_paper(monkeypatch):
    monkeypatch.syspath_prepend(RECIPES)
    experiments = runpy.run_path(str(RECIPES / "reproduce.py"))["EXPERIMENTS"]
    assert sorted(number for each in experiments for number in each["figures"]) == list(range(2, 26))


def test_the_short_scale_is_the_papers_but_for_length_and_precision(monkeypatch, tmp_path):
    short, small = (
        planned(monkeypatch, tmp_path, "reproduce", "--scale", scale, "--figures", "5")
        for scale in ("short", "small_net")
    )
    changes = {"model": "resnet18_cifar", "epochs": 15, "precision": "auto"}
    assert short == {name: settings | changes for name, settings in small.items()}


def test_the_small_net_scale_is_the_papers_but_for_the_network(monkeypatch, tmp_path):
    runs = planned(monkeypatch, tmp_path, "reproduce", "--scale", "small_net", "--figures", "5")
    assert len(runs) == 6
    for settings in runs.values():
        run = check_run(**{name: value for name, value in settings.items() if name != "dataset"})
        papers = {"epochs": 200, "batch_size": 256, "lr": 0.1, "momentum": 0.9, "weight_decay": 0}
        papers |= {"precision": "fp32", "few_shapes": "never", "train_num_samples": None, "augment": None}
        assert (run.model, {name: run.flat()[name] for name in papers}) == ("convnet_cifar_small", papers)


@pytest.mark.parametrize("recipe", ["resnet18", "wrn28_10"])
def test_the_published_setting_is_torchs_nesterov_under_its_multistep(recipe):
    settings = check_run(**runpy.run_path(str(RECIPES / f"{recipe}.py"))["PUBLISHED"])
    scheduling = scheduling_of(settings)
    ours = scheduling.create_optimizer(nn.Linear(1, 1))
    driver = scheduling.create_driver(ours, num_samples=128)
    theirs = torch.optim.SGD([torch.zeros(1)], 0.1, momentum=0.9, nesterov=True, weight_decay=5e-4)
    steps = torch.optim.lr_scheduler.MultiStepLR(theirs, [60, 120, 160], 0.2)
    for epoch in range(200):
        driver.move_to(epoch * 128)
        (group,) = ours.param_groups
        for key in ("lr", "momentum", "nesterov", "weight_decay"):
            assert group[key] == pytest.approx(theirs.param_groups[0][key])
        theirs.step()
        steps.step()


@pytest.mark.parametrize("recipe", ["resnet18", "wrn28_10"])
def test_a_single_runs_dry_run_only_gives_its_hours(recipe, monkeypatch, capsys, tmp_path):
    def time_update(settings):
        assert settings["model"].startswith(recipe)
        return (
            settings["batch_size"],
            settings["batch_size"] / 1000,
            {"train_samples": 900, "eval_samples": 0},
        )

    monkeypatch.setattr("igo_timm.trainer.experiments._timing._time_update", time_update)
    assert run_script(monkeypatch, recipe, "--dry-run", "--output", str(tmp_path / "run")) == 0
    assert "About 0.05 hours" in capsys.readouterr().out
    assert run_script(monkeypatch, recipe, "--dry-run", "--power", "-1") == 2
    assert not (tmp_path / "run").exists()


def test_nshb_at_the_matching_rate_takes_shbs_steps(toy_images, tmp_path):
    runs = runs_of("nshb_matched", "cpu")
    assert [run.settings | {"lr": 0.1} for run in runs] == [
        run.settings | {"lr": 0.1} for run in runs_of("igo_methods", "cpu") if run.group == "NSHB"
    ]
    train_net(toy_images, tmp_path / "nshb", opt="igo_nshb", method="constant", lr=runs[0].settings["lr"])
    train_net(toy_images, tmp_path / "shb", opt="igo_shb", method="constant", lr=0.1)
    assert_same_weights(tmp_path / "nshb", tmp_path / "shb", 1e-9)


def test_wrn_takes_its_own_constants():
    for run in runs_of("igo_methods", "paper", "wrn28_10"):
        constants = paper_constants("wrn28_10", run.group.lower())
        assert (run.settings["variance"], run.settings["grad_norm"]) == constants[:2]


def test_wrn_takes_its_own_batch_sizes():
    sizes = {run.settings["batch_size"] for run in runs_of("batch_sweep", "paper", "wrn28_10")}
    assert sizes == {2**power for power in range(2, 12)}


def test_the_schedules_give_the_papers_rates():
    factors = {
        "constant": lambda m: 1,
        "cosine": lambda m: (1 + math.cos(math.pi * m / 200)) / 2,
        "exponential": lambda m: 0.9**m,
        **{f"polynomial {p}": lambda m, p=p: (1 - m / 200) ** p for p in (0.1, 0.5, 0.9, 1)},
    }
    for run in runs_of("lr_schedules", "paper"):
        settings = check_run(**run.settings)
        scheduling = scheduling_of(settings)
        optimizer = scheduling.create_optimizer(nn.Linear(1, 1))
        driver = scheduling.create_driver(optimizer, num_samples=2560)
        for epoch in range(200):
            driver.begin(update := next(driver.run_schedule.timeline.epoch(epoch)))
            stage = driver.stage(update)
            assert optimizer.param_groups[0]["lr"] == pytest.approx(0.1 * factors[run.label](epoch))
            assert (stage.momentum, stage.batch_size) == (0.9, 256)


@pytest.fixture(scope="module")
def smoothing(tmp_path_factory):
    output = tmp_path_factory.mktemp("smoothing")
    with pytest.MonkeyPatch.context() as patch:
        assert run_script(patch, "smoothing", "--scale", "smoke", "--output", str(output)) == 0
    return output


def test_smoothing_derives_the_papers_constants(smoothing):
    constants = list(csv.DictReader((smoothing / "constants.csv").read_text().splitlines()))
    assert list(constants[0]) == ["model", "optimizer", "critical_batch", "variance", "grad_norm", "delta"]
    variances = [float(row["variance"]) for row in constants]
    assert variances == pytest.approx([1280, 25.318, 128, 10, 0.79, 1], abs=2e-3)
    assert [float(row["delta"]) for row in constants[1:3]] == pytest.approx([1.62722, 0.822982], abs=1e-5)


def test_only_graduation_escapes_the_valleys(smoothing):
    valleys = csv.DictReader((smoothing / "valleys.csv").read_text().splitlines())
    assert {(row["method"], float(row["f"]) < 1e-3) for row in valleys} == {
        ("graduated", True),
        ("fixed small step", False),
    }


def test_smoothing_draws_its_figures(smoothing):
    assert {path.name for path in smoothing.glob("*.png")} == {"delta.png", "decay_rates.png", "valleys.png"}


def updates_of(run, num_samples):
    settings = check_run(**run.settings)
    scheduling = scheduling_of(settings)
    driver = scheduling.create_driver(scheduling.create_optimizer(nn.Linear(1, 1)), num_samples=num_samples)
    return driver.run_schedule.timeline.total_updates


@pytest.fixture(scope="module", params=["paper", "cpu"])
def updates(request):
    return {run.label: updates_of(run, 50_000) for run in runs_of("versus_cosine", request.param)}


def test_the_plan_takes_half_of_the_small_batchs_updates(updates):
    assert updates["plan"] <= updates["cosine 256"] / 2


def test_the_plan_takes_as_many_updates_as_the_large_batch(updates):
    assert updates["plan"] == pytest.approx(updates["cosine 516"], rel=0.02)


def test_the_trainer_accepts_the_comparison_with_cosine_at_every_scale(monkeypatch, tmp_path):
    for scale in ("paper", "small_net", "cpu", "smoke"):
        assert len(planned(monkeypatch, tmp_path, "versus_cosine", "--scale", scale)) == 3
