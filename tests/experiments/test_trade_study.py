import csv
import importlib
import math
import os
import runpy
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

from igo_timm import IGOError
from igo_timm.training._schedule import Schedule, create_optimizer
from igo_timm.training._settings import check_run

RECIPES = Path(__file__).parents[2] / "recipes"
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(RECIPES)
    SCALES = runpy.run_path(str(RECIPES / "trade.py"))["SCALES"]
    ledger, protocol, summary, variants, workloads = (
        importlib.import_module(f"trade_study.{name}")
        for name in ("ledger", "protocol", "summary", "variants", "workloads")
    )
VISION, LANGUAGE, _ = SCALES["cpu"]


def bowl(trial, _folder):
    """Batches up to 64 are free, the best rate is 0.032, and one over 0.1 diverges."""
    trades = trial.arm not in ("stock", "control")
    loss = 2 + 0.01 * math.log2(trial.lr / 0.032) ** 2 + 0.1 * (trial.batch_size > 64) + 0.004 * trades
    loss += trial.batch_size / 1e5 + trial.seed / 1e3
    return ledger.Result(6400 // trial.batch_size // (1 + trades), loss if trial.lr < 0.1 else math.inf)


def study(folder, run=bowl, workload=LANGUAGE):
    return protocol.Protocol(workload, "s", ledger.Ledger(folder, run))


def trial_of(workload, arm="stock", **changes):
    trial = ledger.Trial(workload.name, "cosine", arm, workload.batch_size, workload.lr, "held-out", 0, "s")
    return trial._replace(**changes)


def test_tuning_ends_inside_its_grid_at_the_largest_free_batch(tmp_path):
    chosen, tried = study(tmp_path).batches()
    assert (chosen.trial.batch_size, chosen.trial.lr) == (64, 0.032)
    assert [each.trial.batch_size for each in tried] == [8, 16, 32, 64, 128]
    rates = {trial.lr for trial in ledger.Ledger(tmp_path).read() if trial.batch_size == 64}
    assert rates == {0.016, 0.032, 0.064}


def test_tuning_comes_down_from_rates_that_diverge(tmp_path):
    assert study(tmp_path).with_tuned_rate(trial_of(LANGUAGE, lr=1.024)).trial.lr == 0.032


def test_the_final_runs_are_paired_on_fresh_seeds_and_the_trade_is_not_tuned(tmp_path):
    arms = study(tmp_path).final("linear")
    assert arms["control"][0].updates == arms["trade"][0].updates == 50
    trials = ledger.Ledger(tmp_path).read()
    final = {trial for trial in trials if trial.split == "test"}
    assert {(t.arm, t.batch_size, t.lr, t.seed) for t in final} == {
        (arm, size, 0.032, seed)
        for arm, size in (("stock", 64), ("trade", 64), ("control", 128))
        for seed in range(10, 15)
    }
    assert {trial.seed for trial in trials.keys() - final} == {100}


def test_the_summary_needs_only_the_ledger_and_names_what_is_missing(tmp_path):
    study(tmp_path).final("cosine")
    made = summary.summarise([study(tmp_path, run=None)])
    (row,) = made.tables["Final runs"]
    assert (row["updates kept"], row["goal met"]) == ("50%", True)
    assert row["gain over stock"] == "-0.20 (-0.20 to -0.20)"
    (panel,) = made.figures["updates"]
    drawn = {series.label: (series.x[-1], round(series.y[-1], 2)) for series in panel.series}
    assert (drawn["stock"], drawn["trade"]) == ((100, 0), (50, -0.2))
    assert "final runs (language, linear)" in made.notes[-1]
    assert "final runs (language, cosine)" not in made.notes[-1]


def test_other_rules_repeat_the_trades_runs_alone(tmp_path, monkeypatch):
    study(tmp_path).final("cosine")
    before = ledger.Ledger(tmp_path).read()
    monkeypatch.setattr(protocol, "digest_of_rules", variants.digest_of_rules.__wrapped__)
    with variants.rules_of("fixed decay"):
        study(tmp_path).final("cosine")
    assert [trial.arm for trial in ledger.Ledger(tmp_path).read().keys() - before] == ["trade"] * 6


def test_a_gains_interval_is_students():
    runs, others = ([ledger.Result(1, 1.0, top1) for top1 in row] for row in ([1, 2, 3, 4, 5], [0] * 5))
    assert str(summary.gain(runs, others, "top1")) == "+3.00 (+1.04 to +4.96)"


def test_two_commands_share_the_runs_and_make_none_twice(tmp_path):
    made, both = [], threading.Barrier(2, timeout=30)

    def run(trial, folder):
        made.append(trial)
        both.wait()
        return bowl(trial, folder)

    trials = [trial_of(LANGUAGE, seed=seed) for seed in range(4)]
    threads = [threading.Thread(target=ledger.Ledger(tmp_path, run).results, args=(trials,)) for _ in "ab"]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert sorted(made) == list(ledger.Ledger(tmp_path).read()) == trials


def test_a_damaged_ledger_is_named_and_kept(tmp_path):
    (tmp_path / "runs.csv").write_text("group,label\nSHB,stock\n")
    with pytest.raises(IGOError, match=r"runs\.csv is not as this recipe wrote it"):
        study(tmp_path).batches()
    assert (tmp_path / "runs.csv").read_text() == "group,label\nSHB,stock\n"


def test_the_vision_run_is_the_tuned_cosine_and_its_trade_differs_in_one_word():
    tuned, large, _ = runpy.run_path(str(RECIPES / "versus_cosine.py"))["grid"]("cpu", "")
    stock = VISION.settings(trial_of(VISION))
    control = VISION.settings(trial_of(VISION, "control", batch_size=516, lr=VISION.control_lr))
    for ours, theirs in ((stock, tuned), (control, large)):
        assert {name for name in theirs if ours.get(name) != theirs[name]} == {"group", "label"}
    assert VISION.settings(trial_of(VISION, "trade")) == stock | {"method": "trade"}


@pytest.mark.parametrize(
    ("arm", "opt", "expected"),
    [
        ("trade", "adamw", {"size": 400, "lr": 0.5, "betas": (0.9, 0.999**4), "weight_decay": 0.2}),
        ("cap 2", "adamw", {"size": 200}),
        ("slow growth", "adamw", {"size": 263}),
        ("fixed beta2", "adamw", {"betas": (0.9, 0.999), "weight_decay": 0.2}),
        ("fixed decay", "adamw", {"betas": (0.9, 0.999**4), "weight_decay": 0.1}),
        ("beta1^k", "adamw", {"lr": 0.5, "betas": (0.9**4, 0.999**4)}),
        ("beta1^k", "shb", {"lr": (1 - 0.9**4) / 0.1, "momentum": 0.9**4}),
    ],
)
def test_a_variant_changes_its_one_rule(arm, opt, expected):
    steps = {"sched": "step", "sched_kwargs": {"decay_epochs": 1, "decay_rate": 0.25}, "epochs": 2}
    settings = {"opt": opt, "lr": 1.0, "weight_decay": 0.1, "batch_size": 100}
    run = check_run(**settings, **steps, **variants.trade_settings(arm, 100))
    optimizer = create_optimizer(nn.Linear(1, 1, bias=False), run)
    with variants.rules_of(arm):
        schedule = Schedule(optimizer, run, 40_000)
        schedule.apply(update := schedule.timeline.at(40_000))
    found = optimizer.param_groups[-1] | {"size": update.size}
    for name, value in expected.items():
        assert found[name] == pytest.approx(value)


@pytest.fixture
def sources(tmp_path):
    (tmp_path / "text").mkdir()
    with (tmp_path / "text" / "train.csv").open("w") as file:
        csv.writer(file).writerows([["body"], *([f"é {n} × {n} = {n * n}"] for n in range(400))])
    return workloads.Sources("", str(tmp_path / "text"), "body", None)


def test_the_language_model_learns_from_any_text_and_its_trade_takes_fewer_updates(sources, tmp_path):
    language = SCALES["smoke"][1]
    assert [len(rows) for rows in language.splits(sources).values()] == [64, 64, 256]
    stock, trade = (language.run(trial_of(language, arm), sources, tmp_path) for arm in ("stock", "trade"))
    assert (stock.updates, trade.updates) == (16, 11)
    assert stock.loss < trade.loss < 0.9 * math.log(256)
    assert stock.noise_scale > 0


def test_no_byte_is_in_two_splits(sources, monkeypatch):
    text = bytearray(torch.arange(2**12, dtype=torch.int16).numpy().tobytes())
    monkeypatch.setattr(workloads, "_text", lambda *_: text)
    numbers = torch.cat(list(SCALES["smoke"][1].splits(sources).values())).view(torch.int16)
    assert len(numbers.unique()) == numbers.numel() == 384 * 8


def test_text_that_will_not_do_is_refused(sources):
    with pytest.raises(IGOError, match=r"needs 2,359,296 bytes of --text"):
        LANGUAGE.splits(sources)
    with pytest.raises(IGOError, match=r"column of text among \['body'\], not text"):
        LANGUAGE.splits(sources._replace(text_key="text"))


@pytest.mark.parametrize("index", [0, 2], ids=["vision", "finetune"])
def test_the_image_workloads_trade_on_real_data(real_cifar100, tmp_path, index):
    workload = SCALES["smoke"][index]
    script = index and (os.environ.get("IGO_TIMM_TRAIN_SCRIPT") or pytest.skip("no train.py is named"))
    sources = workloads.Sources(real_cifar100, None, "text", script)
    stock, trade = (
        workload.run(trial_of(workload, arm), sources, tmp_path / arm) for arm in ("stock", "trade")
    )
    assert 0 < trade.updates < stock.updates
    assert trade.loss == pytest.approx(stock.loss, rel=0.1)
    assert trade.noise_scale > 0
