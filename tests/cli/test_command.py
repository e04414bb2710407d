import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from igo_timm import make_plan, run_recipe
from igo_timm.cli._demo import _conclusion
from igo_timm.cli._main import main
from igo_timm.cli._support import run_command
from igo_timm.trainer._folder import read_config, read_metrics

RECIPES = Path(__file__).parents[2] / "recipes"


def exit_code(*arguments):
    try:
        return main([str(argument) for argument in arguments])
    except SystemExit as stop:
        return stop.code


def test_plan_prints_only_json(capsys):
    assert exit_code("plan", "--json", "--opt", "igo_nshb", "--method", "momentum") == 0
    expected = make_plan(optimizer="nshb", method="momentum", num_samples=50_000)
    for row, stage in zip(json.loads(capsys.readouterr().out), expected, strict=True):
        assert vars(stage).items() <= row.items()


def test_plan_prints_every_stage(capsys):
    assert exit_code("plan", "--epochs", 12) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines[2:14]] == [str(stage) for stage in range(12)]
    assert "values for ResNet18" in lines[14]
    assert lines[0].startswith("2,340 updates become 1,437")


def test_plan_draws_a_figure(tmp_path):
    assert exit_code("plan", "--epochs", 12, "--plot", tmp_path / "plan.png") == 0
    assert Image.open(tmp_path / "plan.png").format == "PNG"


@pytest.mark.parametrize("arguments", [["plan"], ["--help"], ["train", "--momentum", "1"]])
def test_quick_commands_load_no_library(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "igo_timm", *arguments]
    report = subprocess.run(command, capture_output=True, text=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "igo_timm.cli._main" in loaded
    assert loaded.isdisjoint({"torch", "numpy", "matplotlib", "datasets"})


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--momentum 1", "momentum must be a finite number at least 0 and below 1"),
        ("--lr nan", "lr must be"),
        ("--weight-decay -1", "weight_decay must be"),
        ("--epochs 0", "epochs must be a whole number of at least 1"),
        ("--epochs two", "--epochs"),
        ("--method fast", "method must be one of constant, lr"),
        ("--method batch", "no batch size lowers"),
        ("--model resnet18_cifr", "resnet18_cifar"),
        ("--model resnet18.nonsense", "unknown model"),
        ("--model convnet_cifar --pretrained", "no pretrained weights"),
        ("--opt shbb", "did you mean shb?"),
        ("--opt adamw_igo", "igo_ goes right before"),
        ("--opt sgd --sched cosin", "schedule cosin"),
        ("--opt adamw --sched igo_shb", "contradicts"),
        ("--sched cosine", "cannot follow --sched cosine"),
        ("--opt momentum --method lr", "method needs a plan"),
        ("--opt shb --method lr_batch", "method needs a plan"),
        ("--opt sgd --sched cosine --warmup-epochs 0.5", "step_on_epochs=False"),
        ("--opt sgd --sched step --sched-kwargs decay_epochs=0", "the schedule fails by step 1"),
        ("--model convnet_cifar --model-kwargs width=3", "width"),
        ("--model timm/resnet18", "hf-hub:timm/resnet18"),
        ("--epoch 3", "unrecognized arguments: --epoch 3"),
        ("--opt-kwargs metod=lr", "did you mean method"),
        ("--method lr --opt-kwargs method=momentum", "given twice"),
        ("--opt-kwargs lr", "KEY=VALUE"),
        ("--micro-batch-size big", "micro_batch_size"),
        ("--log-with nothing", "nothing"),
        ("--resume auto", "needs --output"),
        ("--resume nowhere", "not a run folder"),
    ],
)
def test_a_mistake_is_one_line_before_any_data(flags, words, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("igo_timm.trainer._run.open_data", lambda *_, **__: pytest.fail("data was opened"))
    assert exit_code("train", *flags.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
    assert not list(tmp_path.iterdir())


def test_train_then_evaluate(toy_images, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert (
        exit_code(
            "train", "--model", "convnet_cifar", "--dataset", toy_images, "--epochs", 2, "--batch-size", 16
        )
        == 0
    )
    (run,) = Path("runs").iterdir()
    log = capsys.readouterr().err
    assert "Epoch 2/2" in log
    assert log.endswith(f"Next: igo-timm predict {run} IMAGES\n")
    assert exit_code("evaluate", run, "--json") == 0
    assert json.loads(capsys.readouterr().out).items() <= read_metrics(run)[-1].items()
    assert exit_code("train", "--resume", run) == 0
    assert "is finished" in capsys.readouterr().err


def test_demo(tmp_path, capsys):
    assert exit_code("demo", "--output", tmp_path) == 0
    printed = capsys.readouterr()
    assert len((printed.out + printed.err).splitlines()) <= 20
    results = {words[0]: words[1:] for words in map(str.split, printed.out.splitlines()) if words}
    for name in ("baseline", "traded"):
        assert int(results[name][0]) == sum(row["updates"] for row in read_metrics(tmp_path / name))
        assert float(results[name][2]) > 95
    assert f"in {1 - int(results['traded'][0]) / int(results['baseline'][0]):.0%} fewer" in printed.out
    assert int(results["traded"][0]) < 0.62 * int(results["baseline"][0])
    assert Image.open(tmp_path / "demo.png").format == "PNG"


@pytest.mark.parametrize(
    ("recipe", "opt", "variance"), [("resnet18", "igo_shb", 25.318), ("wrn28_10", "igo_nshb", 1.0)]
)
def test_a_recipe_takes_its_models_constants_for_the_optimizer_of_the_flags(
    recipe, opt, variance, toy_images, tmp_path, monkeypatch
):
    flags = f"--scale smoke --model convnet_cifar --opt {opt} --train-num-samples 64 --val-num-samples 8"
    monkeypatch.setattr(
        sys, "argv", [recipe, *flags.split(), "--dataset", toy_images, "--output", str(tmp_path)]
    )
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(RECIPES / f"{recipe}.py"), run_name="__main__")
    assert read_config(tmp_path)["settings"]["variance"] == variance
    assert len(read_metrics(tmp_path)) == 2


def test_opt_kwargs_override_a_recipes_own_settings(monkeypatch):
    trained = []
    monkeypatch.setattr("igo_timm.cli._recipe.train_by_flags", trained.append)
    argv = ["--opt-kwargs", "method=momentum", "variance=3"]
    assert run_recipe("", {"only": {"model": "m", "method": "lr"}}, paper_model="resnet18", argv=argv) == 0
    assert [(run["method"], run["variance"]) for run in trained] == [("momentum", 3)]


@pytest.mark.parametrize(
    ("arguments", "closed", "code"),
    [
        ("plan", "stdout", 141),  # More than Python's buffer holds, so `print` fails.
        ("plan --epochs 3", "stdout", 141),  # Less, so only the last flush does.
        ("--help", "stdout", 0),
        ("plan --epochs 0", "stderr", 141),
    ],
)
def test_a_closed_pipe_ends_a_command_quietly(arguments, closed, code):
    reading, writing = os.pipe()
    os.close(reading)
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, closed: writing}
    command = [sys.executable, "-m", "igo_timm", *arguments.split()]
    ended = subprocess.run(command, env=os.environ | {"PYTHONUNBUFFERED": ""}, **streams)
    os.close(writing)
    assert ended.returncode == code
    assert not (ended.stdout or ended.stderr or b"").strip()


def test_a_broken_pipe_that_is_not_our_output_is_reported():
    def lose_a_worker():
        raise BrokenPipeError("a worker died")

    with pytest.raises(BrokenPipeError, match="a worker died"):
        run_command(lose_a_worker)


def nested_aliases(template):
    levels = [f"a{n}: &a{n} " + template.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 12)]
    return "\n".join(["a0: &a0 {x: 1}", *levels, "lr: *a11"])


@pytest.mark.parametrize("command", ["plan --num-samples 100", "train"])
@pytest.mark.parametrize(
    ("text", "words"),
    [
        pytest.param(nested_aliases("[{}]"), "with its aliases written out", id="lists"),
        pytest.param(nested_aliases("{{<<: [{}]}}"), "with its aliases written out", id="merges"),
        pytest.param("lr: &a [*a]", "contains itself", id="a cycle"),
        pytest.param("# " + "x" * 2_000_000, "too large", id="a large file"),
        pytest.param(f"epochs: {[1] * 700}", "epochs must be", id="a long list"),
        pytest.param(f"opt: {'x' * 5000}", "unknown optimizer", id="a long name"),
    ],
)
def test_an_oversized_yaml_gets_one_short_line(command, text, words, tmp_path, capsys):
    (tmp_path / "big.yaml").write_text(text)
    assert exit_code(*command.split(), "-c", tmp_path / "big.yaml") == 2
    line = capsys.readouterr().err.splitlines()[-1]
    assert words in line
    assert len(line) < 1000


@pytest.mark.parametrize(("errors", "words"), [(6, "cannot tell"), (30, "is worse"), (0, "is better")])
def test_the_demos_verdict_follows_its_results(errors, words):
    baseline, traded = {"optimizer steps": 100, "errors": 5}, {"optimizer steps": 60, "errors": errors}
    assert words in _conclusion(baseline, traded, images=444)


def test_a_number_that_no_float_holds_is_a_mistake(tmp_path, capsys):
    (tmp_path / "run.yaml").write_text(f"opt: igo_adamw\nepochs: {10**400}")
    assert main(["plan", "-c", str(tmp_path / "run.yaml"), "--num-samples", "1000"]) == 2
    assert "epochs must be a finite number" in capsys.readouterr().err
