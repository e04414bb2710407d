import csv
import runpy
from pathlib import Path
from unittest.mock import Mock

import datasets
import pytest
import timm
import torch

import igo_timm
from igo_timm.trainer._folder import read_metrics

ROOT = Path(__file__).parents[2]
example = runpy.run_path(str(ROOT / "examples" / "sharpness.py"))
CURVATURES = torch.tensor([1.0, 4.0, 9.0], dtype=torch.float64)
WEIGHTS = torch.tensor([0.5, -2.0, 0.01], dtype=torch.float64)


@pytest.mark.parametrize("radius", [0.1, 0.1 * WEIGHTS.abs()], ids=["plain", "scaled"])
def test_a_bowl_rises_most_at_the_outer_corner(radius):
    rise = example["largest_rise"](lambda weights: CURVATURES @ weights**2 / 2, WEIGHTS, radius)
    assert rise == pytest.approx((CURVATURES @ (WEIGHTS.abs() * radius + radius**2 / 2)).item())


def test_a_summit_inside_the_ball_is_found():
    summit = WEIGHTS + torch.tensor([0.03, -0.07, 0.01])
    rise = example["largest_rise"](lambda weights: -CURVATURES @ (weights - summit) ** 2, WEIGHTS, 0.1)
    assert rise == pytest.approx((CURVATURES @ (WEIGHTS - summit) ** 2).item(), rel=1e-3)


@pytest.fixture
def like_cifar(toy_images, tmp_path):
    for name, split in datasets.load_from_disk(toy_images).items():
        renamed = split.rename_columns({"image": "img", "label": "fine_label"})
        renamed.select(range(24)).to_parquet(tmp_path / "data" / f"{name}-0.parquet")
    return str(tmp_path / "data")


def test_the_example_measures_the_images_as_the_trainer_sees_them(like_cifar, tmp_path, monkeypatch):
    monkeypatch.setattr("igo_timm.report._figures.plot_panels", lambda panels, path, **_: Path(path).touch())
    flags = ["--scale", "smoke", "--shard", "0/6", "--precision", "fp32", "--dataset", like_cifar]
    assert example["main"]([*flags, "--output", str(tmp_path / "out")]) == 0
    run = tmp_path / "out/runs/shb-constant-seed0"
    last = read_metrics(run)[-1]
    assert last["probe_loss"] == pytest.approx(
        igo_timm.evaluate(run, val_split="train")["eval_loss"], rel=1e-5
    )
    assert last["sharpness"] > last["scaled_sharpness"] > 0
    (row,) = csv.DictReader((tmp_path / "out/summary.csv").read_text().splitlines())
    assert float(row["sharpness"]) == last["sharpness"]


@pytest.mark.parametrize(
    "flag", ["--pretrained", "--img-size=16", "--init-from run", "--model resnet18.a1_in1k"]
)
def test_a_flag_that_changes_the_images_is_refused(flag, like_cifar, tmp_path, capsys):
    flags = ["--scale", "smoke", "--dataset", like_cifar, "--output", str(tmp_path / "out")]
    assert example["main"]([*flags, *flag.split()]) != 0
    assert "may change the images" in capsys.readouterr().err
    assert not (tmp_path / "out/runs").exists()


def test_measuring_leaves_the_model_as_it_was(like_cifar):
    model = timm.create_model("convnet_cifar_small", num_classes=3)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    example["Sharpness"](*example["first_images"](like_cifar))(
        {"epoch": 0, "epochs": 1, "samples": 24}, model
    )
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_its_runs_at_paper_scale_are_those_of_figure_5(like_cifar, monkeypatch):
    monkeypatch.setitem(vars(igo_timm), "run_experiment", run_experiment := Mock())
    example["main"](["--dataset", like_cifar])
    own = run_experiment.call_args.args[1]("paper", "resnet18_cifar")
    monkeypatch.syspath_prepend(ROOT / "recipes")
    figure_5 = runpy.run_path(str(ROOT / "recipes/reproduce.py"))["EXPERIMENTS"][0]["grid"]
    assert [run | {"on_epoch": None} for run in own] == [
        run | {"on_epoch": None} for run in figure_5("paper", "resnet18_cifar")
    ]


def test_it_measures_only_at_the_runs_end(like_cifar):
    callback = example["Sharpness"](*example["first_images"](like_cifar))
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 3))
    rows = [{"epoch": epoch, "epochs": 7, "samples": 24} for epoch in range(7)]
    for row in rows:
        callback(row, model)
    assert [row["epoch"] + 1 for row in rows if "sharpness" in row] == [7]
