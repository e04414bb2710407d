import importlib
import math
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from filelock import FileLock

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    study, summary, workloads = (
        importlib.import_module(f"trade_study{part}") for part in ("", "_summary", "_workloads")
    )


@pytest.fixture
def command(tmp_path):
    def run(flags, *more):
        study.main(["--scale", "smoke", "--output", str(tmp_path), *flags.split(), *more])
        return summary.read_runs(tmp_path / "runs.csv")

    return run


@pytest.fixture
def made(monkeypatch):
    """The language runs, which train nothing. Their trades lose 1% to 5% on the final seeds."""
    calls = []

    def run(self, seed, trade, *_):
        calls.append((seed, self.batch_size, trade))
        return workloads.Result(60, 2 + 0.02 * (seed - 69)) if trade else workloads.Result(100, 2.0)

    monkeypatch.setattr(workloads.Language, "run", run)
    return calls


def test_the_verdict_waits_for_every_run(command, made, tmp_path):
    command("--workloads language-cosine --seeds 70 7 --arms baseline trade")
    text = (tmp_path / "summary.md").read_text()
    assert "| 60.0% | % of the loss | -1.00, n = 1 |  | runs missing |" in text
    assert "| language-cosine | trade | 71 72 73 74 |" in text


def test_the_verdict_ignores_runs_made_for_diagnosis(command, made, tmp_path):
    command("--workloads language-cosine --seeds 70 7 --arms baseline trade")
    command("--workloads language-cosine --seeds 70 --arms trade --cap 2")
    assert made[-1] == (70, 16, {"method": "trade", "max_batch_size": "2x"})
    rows = command("--workloads language-cosine")
    assert len(made) == len(rows) == 20 + 3 + 3  # With those for diagnosis, and for tuning.
    assert made[-1] == (74, 43, {})
    text = (tmp_path / "summary.md").read_text()
    assert (
        "| -3.00 (-4.96 to -1.04), n = 5 | missed: quality, updates, control |" in text
    )  # 2.776 * sqrt(2.5 / 5)
    assert "| language-cosine | trade-cap2 | 60.0% | % of the loss | -1.00, n = 1 |" in text


@pytest.fixture
def tunable(monkeypatch):
    """Language runs that train nothing. They are best at a rate of 0.032, and the boost loses 1%."""
    calls = []

    def run(self, seed, trade, *_):
        calls.append((seed, self.batch_size, self.lr, trade))
        updates = 35 if "batch_boost" in trade else 60 if trade else 1600 // self.batch_size
        loss = (2 + abs(math.log2(self.lr / 0.032))) * (1.01 if "batch_boost" in trade else 1)
        return workloads.Result(updates, math.nan if self.lr > 0.04 else loss + seed * 1e-6)

    monkeypatch.setattr(workloads.Language, "run", run)
    return calls


def test_the_boosts_control_is_tuned_once_on_a_seed_of_its_own(command, tunable):
    command("--workloads language-cosine --arms control --seeds 70")
    command("--workloads language-cosine --arms control")
    trials = [(100, 43, lr, {}) for lr in (0.008, 0.004, 0.016, 0.032, 0.064)]
    assert tunable == trials + [(seed, 43, 0.032, {}) for seed in range(70, 75)]


def test_each_traded_arm_is_judged_by_its_own_goal(command, tunable, tmp_path):
    command("--workloads language-muon")
    assert tunable[-1] == (72, 16, 0.032, {"method": "trade", "batch_boost": 2})
    rows = [line for line in (tmp_path / "summary.md").read_text().splitlines() if "language-muon" in line]
    assert [row.split(" | ")[-1] for row in rows] == ["met |", "missed: quality |"]


def test_the_stored_summary_follows_from_the_stored_runs(tmp_path):
    stored = Path(__file__).parents[2] / "docs/results/trade_study"
    protocol = list(study.final_runs("cpu"))
    text = summary.write_summary(stored / "runs.csv", protocol, study.GOALS, tmp_path)
    assert text == (stored / "summary.md").read_text()


def test_a_run_that_another_process_is_making_is_left_to_it(command, made, tmp_path):
    with FileLock(tmp_path / "scratch" / "smoke-language-nadamw-trade-71.lock"):
        assert [run.seed for run in command("--workloads language-nadamw --arms trade")] == [70, 72]


def test_runs_on_different_texts_are_not_compared(command, made, tmp_path):
    command("--workloads language-cosine --seeds 70 --arms baseline")
    (tmp_path / "text").write_text("other")
    with pytest.raises(SystemExit, match="different texts"):
        command("--workloads language-cosine --seeds 70 --arms trade --text", str(tmp_path / "text"))


def test_no_token_is_both_trained_on_and_scored():
    language = replace(study.SCALES["smoke"]["language-cosine"], sequences=8, scored=2)
    train, test = language.split(torch.arange(200))
    assert len(torch.cat([train, test]).unique()) == 10 * 16
    with pytest.raises(ValueError, match="needs 192 tokens"):
        language.split(torch.arange(191))


def test_the_language_model_learns_in_fewer_updates_when_traded(command):
    baseline, trade = command("--workloads language-nadamw --seeds 1 --arms baseline trade").values()
    assert int(trade["updates"]) < int(baseline["updates"]) == 16
    assert max(float(baseline["loss"]), float(trade["loss"])) < math.log(256) - 0.5


@pytest.mark.parametrize(("name", "baseline_updates"), [("vision-nesterov", 12), ("finetune", 21)])
def test_the_image_workloads_trade_on_real_data(command, real_cifar100, name, baseline_updates):
    script = os.environ.get("IGO_TIMM_TRAIN_SCRIPT") or pytest.skip("IGO_TIMM_TRAIN_SCRIPT names no file")
    flags = f"--workloads {name} --seeds 1 --arms trade"
    (row,) = command(flags, "--dataset", real_cifar100, "--timm-script", script).values()
    assert baseline_updates / 2 < int(row["updates"]) < baseline_updates
