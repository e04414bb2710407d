"""The grid and its summaries. Most tests stand a scripted trainer in for the real one."""

import csv
import shutil
import time
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

import igo_timm
from igo_timm._errors import Diverged, Interrupted
from igo_timm.cli._main import main
from igo_timm.trainer._folder import _CONFIG_KEYS, read_metrics, write_config, write_metrics
from igo_timm.trainer._settings import check_run
from igo_timm.trainer.experiments._grid import make_runs, shard_of
from tests.trainer.toys import assert_same_weights, finish, start_ranks


def table(path):
    return list(csv.DictReader(path.read_text("utf-8").splitlines()))


def rates(scale, model):
    epochs = 200 if scale == "paper" else 2
    return [{"group": "SHB", "label": f"lr {lr}", "lr": lr, "epochs": epochs} for lr in (1, 2, 3)]


class Scripted:
    def __init__(self, output):
        self.output, self.calls, self.figures, self.failures = output, [], {}, {}
        self.given, self.precision = {}, "fp32"

    def rows(self, epochs, seed, lr=0.1, **settings):
        return [{"epoch": epoch, "eval_top1": 10 * lr + 2 * seed, "updates": 4} for epoch in range(epochs)]

    def train(self, *, output, resume, dataset, **settings):
        assert resume == "auto"
        self.calls.append(output.name)
        self.given[output.name] = settings
        config = {
            "settings": check_run(**settings).flat(),
            "precision": self.precision,
            "igo_timm_version": "1",
        }
        config |= {
            "data": {"fingerprint": "f"},
            "few_shapes_multiple": settings.get("few_shapes") == "always",
        }
        write_config(output, dict.fromkeys(_CONFIG_KEYS) | config)
        if output.name in self.failures:
            write_metrics(output, self.rows(**settings)[:1])
            raise self.failures.pop(output.name)
        write_metrics(output, self.rows(**settings))
        return Mock(finished=True)

    def plot(self, panels, path, **_):
        self.figures[path.name] = panels
        path.touch()
        path.with_suffix(".pdf").touch()

    def __call__(self, *flags, summary="curves", grid=rates):
        return igo_timm.run_experiment(summary, grid, argv=["--output", str(self.output), *flags])


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    script = Scripted(tmp_path / "out")
    monkeypatch.setitem(vars(igo_timm), "train", script.train)
    monkeypatch.setattr("igo_timm.report._figures.plot_panels", script.plot)
    return script


@pytest.fixture
def with_a_diverged_run(scripted):
    scripted.failures = {"shb-lr_2-seed0": Diverged("the loss is not finite")}
    assert scripted("--seeds", "2") == 0


@pytest.mark.usefixtures("with_a_diverged_run")
def test_a_diverged_run_is_not_repeated(scripted):
    assert scripted("--seeds", "2") == 0
    assert len(scripted.calls) == 6


@pytest.mark.usefixtures("with_a_diverged_run")
def test_a_diverged_runs_message_is_recorded(scripted):
    assert table(scripted.output / "runs.csv")[1]["diverged"] == "the loss is not finite"


@pytest.mark.usefixtures("with_a_diverged_run")
def test_a_diverged_run_is_left_out_of_the_mean(scripted):
    rows = table(scripted.output / "summary.csv")
    assert [(row["eval_top1"], row["diverged"]) for row in rows] == [
        ("11.0", "0"),
        ("22.0", "1"),
        ("31.0", "0"),
    ]
    assert [line.y[-1] for line in scripted.figures["accuracy.png"][0].series] == [11, 22, 31]
    assert "11.00 ± 1.41" in page(scripted.output)


def test_the_page_lists_departures_from_paper_scale(scripted):
    assert scripted() == 0
    assert "| epochs | 200 | 2 |" in page(scripted.output)


def test_fresh_seeds_leave_the_earlier_ones_out_of_the_summary(scripted):
    assert scripted("--seeds", "2") == scripted("--seeds", "2", "--first-seed", "1") == 0
    assert scripted.calls[6:] == [f"shb-lr_{lr}-seed2" for lr in (1, 2, 3)]
    assert [row["eval_top1"] for row in table(scripted.output / "summary.csv")] == ["13.0", "23.0", "33.0"]
    assert "2 seeds from seed 1" in (scripted.output / "summary.md").read_text("utf-8")


def page(folder):
    return (folder / "summary.md").read_text("utf-8")


@pytest.fixture
def interrupted(scripted):
    scripted.failures = {"shb-lr_2-seed0": Interrupted("stopped")}
    assert scripted() == 130


@pytest.mark.usefixtures("interrupted")
def test_an_interrupted_grid_shows_its_partial_run(scripted):
    assert "Unfinished: 2 of 3 runs" in page(scripted.output)
    assert "| shb-lr_2-seed0 | 1 | 2 |" in page(scripted.output)
    assert [row["eval_top1"] for row in table(scripted.output / "summary.csv")] == ["10.0", ""]
    lines = scripted.figures["accuracy.png"][0].series
    assert [(line.label, line.y) for line in lines] == [("lr 1", [10, 10]), ("lr 2 (unfinished)", [20])]


@pytest.mark.usefixtures("interrupted")
def test_an_interrupted_grid_goes_on_only_with_its_settings(scripted, capsys):
    shutil.rmtree(scripted.output / "runs/shb-lr_1-seed0")
    assert scripted("--weight-decay", "0.1") == 2
    assert "weight_decay was 0.0" in capsys.readouterr().err
    assert scripted() == 0
    assert scripted.calls == [f"shb-lr_{lr}-seed0" for lr in (1, 2, 1, 2, 3)]
    assert "nfinished" not in page(scripted.output)


def test_a_grid_refuses_a_dropped_setting_of_a_run_saved_within_its_first_epoch(scripted, capsys):
    scripted.failures = {"shb-lr_1-seed0": Interrupted("stopped")}
    assert scripted("--weight-decay", "0.1") == 130
    (scripted.output / "runs/shb-lr_1-seed0/metrics.jsonl").write_text("")
    assert scripted() == 2
    assert "weight_decay was 0.1" in capsys.readouterr().err


def test_shards_make_each_run_once(scripted):
    assert scripted("--seeds", "3", "--shard", "1/2") == 0
    assert "Unfinished: 5 of 9 runs" in page(scripted.output)
    assert scripted("--seeds", "3", "--shard", "0/2") == 0
    assert len(scripted.calls) == len(set(scripted.calls)) == 9
    sharded = (scripted.output / "runs.csv").read_bytes()
    shutil.rmtree(scripted.output)
    assert scripted("--seeds", "3") == 0
    assert (scripted.output / "runs.csv").read_bytes() == sharded


def test_a_result_file_stands_for_its_run_on_another_machine(scripted, capsys):
    assert scripted("--dataset", "/home/one/cifar100", "--shard", "0/2") == 0
    for path in scripted.output.glob("runs/*/*"):
        if path.name != "result.json":
            path.unlink()
        else:
            assert "/home" not in path.read_text()
    assert scripted("--dataset", "data/cifar10") == scripted("--weight-decay", "0.1") == 2
    assert "dataset='cifar100', not 'cifar10'" in capsys.readouterr().err
    scripted.precision = "bf16"
    assert scripted("--dataset", "data/cifar100") == 0
    assert scripted.calls == [f"shb-lr_{lr}-seed0" for lr in (1, 3, 2)]
    assert [row["eval_top1"] for row in table(scripted.output / "summary.csv")] == ["10.0", "20.0", "30.0"]
    assert "differ in precision: 1 in bf16, 2 in fp32" in page(scripted.output)
    assert "differ in training data" not in page(scripted.output)
    assert scripted("--dataset", "other/cifar100") == 2  # Here the whole path is known.


@pytest.mark.parametrize("kept", ["*", "result.json"])
def test_runs_with_another_micro_batch_are_named(scripted, kept):
    assert scripted("--shard", "0/2", "--micro-batch-size", "2") == 0
    assert "another micro-batch" not in page(scripted.output)
    for path in set(scripted.output.glob("runs/*/*")) - set(scripted.output.glob(f"runs/*/{kept}")):
        path.unlink()
    assert scripted() == 0
    assert "micro_batch_size 2, in: shb-lr_1-seed0, shb-lr_3-seed0." in page(scripted.output)
    assert scripted("--micro-batch-size", "2") == 0
    assert "the default, in: shb-lr_2-seed0." in page(scripted.output)


def test_a_sweeps_own_micro_batches_get_no_note(scripted):
    def sweep(scale, model):
        shared = {"group": "a", "epochs": 1, "few_shapes": "always"}
        return [shared | {"label": size, "batch_size": size} for size in (8, 16)]

    assert scripted(grid=sweep) == 0
    assert [given["max_micro_batch_size"] for given in scripted.given.values()] == [64, 128]
    assert "micro-batch" not in page(scripted.output)


def test_shards_are_balanced_by_cost_not_by_count(tmp_path):
    cells = [{"group": "a", "label": index, "epochs": epochs} for index, epochs in enumerate([1, 1, 1, 1, 4])]
    runs = make_runs(tmp_path, cells, 1, {})
    assert (shard_of(runs, "0/2"), shard_of(runs, "1/2")) == (runs[4:], runs[:4])


def cosines(scale, model):
    shared = {"group": "a", "opt": "shb", "sched": "cosine", "epochs": 2}
    rule = {"few_shapes": "always"} if scale == "paper" else {}
    return [shared | rule | {"label": "cosine"}, shared | rule | {"label": "trade", "method": "trade"}]


@pytest.mark.parametrize(
    ("flags", "rule"),
    [
        ("", ("never", None, None)),
        ("--scale paper", ("always", None, 2048)),
        ("--scale paper --max-micro-batch-size 512", ("always", None, 512)),
        ("--scale paper --micro-batch-size 64", ("always", 64, None)),
        ("--scale small_net", ("never", 2048, None)),
    ],
)
def test_all_rows_get_one_rule_for_their_passes(scripted, flags, rule):
    assert scripted(*flags.split(), grid=cosines) == 0
    names = ("few_shapes", "micro_batch_size", "max_micro_batch_size")
    assert [tuple(map(given.get, names)) for given in scripted.given.values()] == [rule] * 2


@pytest.mark.parametrize("scale", ["cpu", "paper", "small_net"])
def test_all_rows_save_rarely(scripted, scale):
    assert scripted("--scale", scale, grid=cosines) == 0
    assert [given["save_minutes"] for given in scripted.given.values()] == [2, 2]


@pytest.mark.parametrize("scale", ["paper", "cpu"])
def test_a_grid_begun_without_a_rule_goes_on_without_one(scripted, monkeypatch, scale):
    with monkeypatch.context() as released:
        released.setattr("igo_timm.cli._experiment.with_one_rule", lambda *_: cosines("cpu", ""))
        assert scripted("--scale", scale, "--shard", "0/2", grid=cosines) == 0
    assert scripted("--scale", scale, grid=cosines) == 0
    assert scripted.calls == ["a-cosine-seed0", "a-trade-seed0"]
    assert scripted.given["a-trade-seed0"].keys().isdisjoint({"few_shapes", "max_micro_batch_size"})


def figures():
    shared = {"summary": "curves", "grid": rates}
    return [
        shared | {"figures": numbers, "model": model, "description": f"Figure {numbers[0]}"}
        for numbers, model in (([5, 16], "resnet18_cifar"), ([17], "wrn28_10"), ([4], "resnet18_cifar"))
    ]


@pytest.fixture
def reproduce(scripted):
    """Runs a recipe of several experiments with these flags."""

    def run(flags=""):
        return scripted("--scale", "paper", "--epochs", "1", *flags.split(), summary=figures(), grid=None)

    return run


def test_experiments_are_chosen_by_figure_or_network(scripted, reproduce):
    assert reproduce("--figures 16") == reproduce("--model wrn28_10") == 0
    assert (len(scripted.calls), scripted.given["shb-lr_1-seed0"]["model"]) == (6, "wrn28_10")
    assert reproduce() == 0
    assert len(scripted.calls) == 9


def test_the_experiments_that_have_run_share_a_page(scripted, reproduce):
    assert reproduce("--figures 16") == reproduce("--model wrn28_10") == 0
    assert "## Figure 5\n" in page(scripted.output)
    assert "![accuracy](figure-17/accuracy.png)" in page(scripted.output)
    assert "Figure 4" not in page(scripted.output)


def test_a_figure_of_another_network_is_refused(reproduce, capsys):
    assert reproduce("--figures 5 17 --model resnet18_cifar") == 2
    assert "figure 17 is of wrn28_10, and these runs would train resnet18_cifar" in capsys.readouterr().err


def test_only_an_experiment_that_lacks_a_file_is_drawn_again(scripted, reproduce):
    assert reproduce() == 0
    scripted.figures.clear()
    (scripted.output / "figure-4/updates.png").unlink()
    assert reproduce() == 0
    assert len(scripted.figures) == 3
    assert (scripted.output / "figure-4/updates.png").exists()


@pytest.fixture
def forked(monkeypatch):
    """So that the jobs have the scripted trainer, and import nothing."""
    monkeypatch.setattr("igo_timm.trainer.experiments._running._START_METHOD", "fork")


def test_jobs_on_a_gpu_each_make_every_run_once(scripted, forked, monkeypatch):
    def rows(device, **settings):
        (scripted.output / device).touch()
        while len(list(scripted.output.glob("cuda*"))) < 2:  # Both jobs are at work.
            time.sleep(0.01)
        with (scripted.output / "made").open("a") as made:
            made.write(f"{settings['lr']}\n")
        return Scripted.rows(scripted, **settings)

    scripted.rows = rows
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    assert scripted("--jobs", "2", "--minutes", "2") == 0
    assert sorted((scripted.output / "made").read_text().split()) == ["1", "2", "3"]
    assert [row["eval_top1"] for row in table(scripted.output / "summary.csv")] == ["10.0", "20.0", "30.0"]


def test_the_other_jobs_go_on_after_one_has_failed(scripted, forked, capsys):
    def rows(lr, **settings):
        while lr != 1 and not (scripted.output / "runs/shb-lr_1-seed0/metrics.jsonl").exists():
            time.sleep(0.01)
        time.sleep(0 if lr == 1 else 0.3)  # Until the failure is known.
        return Scripted.rows(scripted, lr=lr, **settings)

    scripted.rows, scripted.failures = rows, {"shb-lr_1-seed0": igo_timm.IGOError("out of memory")}
    assert scripted("--jobs", "2") == 2
    assert "1 of 2 jobs failed" in capsys.readouterr().err
    assert [row["eval_top1"] for row in table(scripted.output / "summary.csv")] == ["", "20.0", "30.0"]


def test_the_jobs_are_stopped_when_the_minutes_are_up(scripted, forked, monkeypatch):
    scripted.rows = lambda lr, **settings: Scripted.rows(scripted, **settings) if lr == 1 else time.sleep(600)
    ended = scripted.output / "runs/shb-lr_1-seed0/outcome.json"
    clock = Mock(monotonic=lambda: time.monotonic() + 600 * ended.exists())
    monkeypatch.setattr("igo_timm.cli._experiment.time", clock)
    assert scripted("--minutes", "5") == 0
    assert "Unfinished: 2 of 3" in page(scripted.output)


def test_too_few_minutes_to_train_anything_are_an_error(scripted, forked, capsys):
    scripted.rows = lambda **_: time.sleep(600)
    assert scripted("--minutes", "0.01") == 2
    said = capsys.readouterr().err
    assert "--minutes 0.01 ran out before anything was trained" in said
    assert "repeat the command" not in said


def test_a_callback_that_jobs_cannot_be_sent_is_refused_before_any_run(scripted, capsys):
    def grid(scale, model):
        return [run | {"on_epoch": lambda row, model: None} for run in rates(scale, model)]

    assert scripted("--jobs", "2", grid=grid) == 2
    assert "define it at the top level" in capsys.readouterr().err
    assert not (scripted.output / "runs").exists()


@pytest.fixture
def dry_run(scripted, monkeypatch, capsys):
    def time_update(settings):
        size = settings["batch_size"]
        return size, 0.36 + 0.0036 * size, {"train_samples": 6400, "eval_samples": 1000}

    def grid(scale, model):
        return [
            {"group": "a", "label": "small", "epochs": 100, "batch_size": 8, "stop_grad_norm": 1},
            {"group": "a", "label": "large", "epochs": 100, "batch_size": 256, "train_num_samples": 3200},
        ]

    monkeypatch.setattr("igo_timm.trainer.experiments._timing._time_update", time_update)
    assert scripted("--dry-run", grid=grid) == 0
    return capsys.readouterr().out.splitlines()


def test_a_dry_run_gives_hours_with_their_upper_bounds_marked(dry_run):
    _, small, large, _, total = dry_run
    scoring = 0.3 * 1000 * 0.5904 / 64
    assert small.split()[2:] == ["at", "most", f"{(800 * 0.3888 + scoring) / 36:.2g}"]
    assert large.split()[2:] == [f"{(50 * 0.5904 + scoring) / 36:.2g}"]
    assert total.startswith("At most 9.6 hours")


@pytest.mark.usefixtures("dry_run")
def test_a_dry_run_writes_nothing(scripted):
    assert not scripted.output.exists()


def test_a_folder_of_other_or_partial_runs_is_refused(scripted, capsys):
    assert scripted() == scripted("--micro-batch-size", "8") == 0
    assert scripted("--weight-decay", "0.1") == 2
    assert "weight_decay=None, not 0.1" in capsys.readouterr().err
    folder = scripted.output / "runs/shb-lr_1-seed0"
    write_metrics(folder, read_metrics(folder)[:1])
    assert scripted() == 2
    assert "lacks part" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--shard 2/2", "I from 0"),
        ("--shard half", "I from 0"),
        ("--seeds 0", "--seeds must be"),
        ("--first-seed -1", "--first-seed must be"),
        ("--jobs 0", "--jobs must be"),
        ("--minutes 0", "--minutes must be"),
        ("--scale huge", "--scale must be"),
        ("--seed 1", "--seeds"),
        ("--lr 5", "this grid varies"),
        ("--opt-kwargs lr=5", "this grid varies"),
        ("--output ~no-such-user/x", "home folder"),
        ("--momentum 1", "momentum must be"),
    ],
)
def test_mistakes_are_refused_before_any_run(scripted, capsys, flags, message):
    assert scripted(*flags.split()) == 2
    assert message in capsys.readouterr().err
    assert not scripted.calls


def test_a_grid_that_its_summary_cannot_use_is_refused_before_any_run(scripted, capsys):
    assert scripted(summary="batch_sweep") == 2
    assert "set batch_size" in capsys.readouterr().err
    flags = "--opt adamw --momentum 0 --batch-size 8 --stop-grad-norm 1 --stop-after-epochs 1"
    assert scripted(*flags.split(), summary="critical_batch") == 2
    assert "not adamw" in capsys.readouterr().err
    assert not scripted.calls


def batches(scale, model):
    shared = {"lr": 0.1, "momentum": 0.9, "epochs": 3, "stop_grad_norm": 0.5, "stop_after_epochs": 1}
    return [
        {"group": opt, "label": size, "opt": opt, "batch_size": size, **shared}
        for opt in ("shb", "nshb", "qhm")
        for size in (512, 1024, 2048)
    ]


def test_the_critical_batch_counts_only_sizes_at_which_every_seed_reached_epsilon(scripted):
    steps = {
        ("shb", 512): (50, 54),
        ("shb", 1024): (20, 22),
        ("shb", 2048): (12, None),
        ("nshb", 512): (11, 11),
        ("nshb", 1024): (25, 25),
    }

    def rows(opt, batch_size, seed, **_):
        epochs = [
            {"epoch": n, "updates": 10, "train_loss": 4 / 3**n, "batch_grad_norm_max": n + 512 / batch_size}
            for n in range(3)
        ]
        if reached := steps.get((opt, batch_size), (None, None))[seed]:
            epochs[-1]["updates_to_threshold"] = reached
        return epochs

    scripted.rows = rows
    assert scripted("--seeds", "2", summary="critical_batch", grid=batches) == 0
    shb, nshb, qhm = table(scripted.output / "constants.csv")
    assert (shb["critical_batch"], shb["grad_norm"], shb["caveat"]) == ("1024", "3.0", "")
    assert float(shb["variance"]) == pytest.approx(float(shb["paper_variance"]), abs=1e-3)
    assert nshb["critical_batch"] == "1024"
    assert nshb["caveat"].startswith("without batch 512, under ε too early; at the grid's edge")
    assert (qhm["critical_batch"], qhm["variance"]) == ("", "")
    largest = table(scripted.output / "summary.csv")[2]
    assert (largest["sfo"], largest["not_reached"]) == ("", "1")
    crosses = [s for s in scripted.figures["critical_batch.png"][1].series if s.style == "crosses"]
    assert [(s.x, s.y) for s in crosses if s.label == "shb"] == [
        ([pytest.approx(2048, rel=0.1)], [30 * 2048])
    ]


@pytest.mark.parametrize(("last_loss", "critical", "apart"), [(3.9, "1024", [512]), (0.1, "512", [])])
def test_a_run_that_reached_epsilon_unfitted_is_not_the_critical_one(scripted, last_loss, critical, apart):
    def rows(batch_size, **_):
        steps, loss = (13, last_loss) if batch_size == 512 else (15, 0.1)
        return [
            {"epoch": 0, "updates": 10, "train_loss": 4.6},
            {"epoch": 1, "updates": 10, "train_loss": loss, "updates_to_threshold": steps},
        ]

    scripted.rows = rows
    assert scripted(summary="critical_batch", grid=lambda *_: batches(*_)[:3]) == 0
    assert table(scripted.output / "constants.csv")[0]["critical_batch"] == critical
    line, *marks = scripted.figures["critical_batch.png"][0].series
    assert [x for x, y in zip(line.x, line.y, strict=True) if y is None] == apart
    assert [(*mark.x, *mark.y) for mark in marks if mark.style == "triangles"] == [(x, 13) for x in apart]


def test_a_sweep_has_one_line_per_group(scripted):
    scripted.rows = lambda batch_size, **_: [{"epoch": n, "eval_top1": n * batch_size / 64} for n in range(3)]
    assert scripted(summary="batch_sweep", grid=batches) == 0
    lines = scripted.figures["accuracy.png"][0].series
    assert [(line.label, line.x, line.y) for line in lines] == [
        (opt, [512, 1024, 2048], [16, 32, 64]) for opt in ("shb", "nshb", "qhm")
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--epochs 1", "first tested after 1"),
        ("--sched igo", "constant lr"),
        ("--sched cosine", "constant lr"),
        ("--variant ma_yarats", "the paper's QHM"),
    ],
)
def test_a_critical_batch_that_would_mean_nothing_is_refused(scripted, capsys, flags, message):
    assert scripted(*flags.split(), summary="critical_batch", grid=lambda *_: batches(*_)[-3:]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"model": "resnet18"}, {"model": "resnet18"}, "use --model"),
        ({"dataset": "mine"}, {"dataset": "mine"}, "use --dataset"),
        ({"seed": 1}, {"seed": 2}, "use --seeds"),
        ({"group": "η"}, {"group": "β"}, "share a file name"),
        ({"lr": 1}, {"lr": 2}, "one run per group and batch_size"),
    ],
)
def test_runs_that_would_be_replaced_or_merged_are_refused(scripted, capsys, first, second, message):
    shared = {"group": "a", "epochs": 1, "batch_size": 8}
    cells = [shared | {"label": "x"} | first, shared | {"label": "y"} | second]
    assert scripted(summary="batch_sweep", grid=lambda *_: cells) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("summary", ["batch_sweep", "critical_batch"])
def test_a_capped_batch_is_shown_once_at_the_size_that_ran(scripted, summary):
    scripted.rows = lambda batch_size, **_: [
        {"epoch": 0, "updates": 9, "batch_size": min(batch_size, 600), "updates_to_threshold": 9}
    ]
    assert scripted(summary=summary, grid=batches) == 0
    rows = [row for row in table(scripted.output / "summary.csv") if row["group"] == "shb"]
    assert [(row["batch_size"], row["seeds"]) for row in rows] == [("512", "1"), ("600", "1")]
    assert summary == "batch_sweep" or float(rows[1]["sfo"]) == 9 * 600
    assert "1024 as 600, 2048 as 600" in (scripted.output / "summary.md").read_text("utf-8")


def test_the_variance_takes_the_settings_of_the_critical_run(scripted):
    def grid(scale, model):
        return [cell | {"lr": cell["batch_size"] / 1024} for cell in batches(scale, model)[-3:]]

    scripted.rows = lambda batch_size, **_: [
        {"epoch": 0, "updates": 1, "train_loss": 4},
        {"epoch": 1, "updates": 1, "train_loss": 1, "updates_to_threshold": 5 if batch_size == 1024 else 50},
    ]
    assert scripted("--opt-kwargs", "nu=0.5", summary="critical_batch", grid=grid) == 0
    (qhm,) = table(scripted.output / "constants.csv")
    assert float(qhm["variance"]) == pytest.approx(1024 * 0.5**2 * (1 - 0.5 * 0.9))


def test_opt_kwargs_override_the_grids_own_setting_but_not_a_flag(scripted):
    def grid(scale, model):
        return [{"group": "g", "label": "l", "epochs": 1, "power": 0.9}]

    assert scripted("--power", "0.7", "--opt-kwargs", "power=0.5", grid=grid) == 2
    assert scripted("--opt-kwargs", "power=0.5", grid=grid) == 0


def test_the_caption_says_what_ran(scripted):
    assert scripted("--scale", "paper", "--epochs", "3", "--weight-decay", "0.1", "--no-progress") == 0
    assert (
        "*resnet18_cifar was trained on cifar100 for 3 epochs, with one seed. "
        "The command also set --weight-decay. It ran in fp32.*"
    ) in page(scripted.output)


@pytest.mark.parametrize(("ran", "rows"), [("bf16", ["| precision | fp32 | bf16 |"]), ("fp32", [])])
def test_the_departures_give_the_precision_that_ran(scripted, ran, rows):
    def grid(scale, model):
        return [run | ({"precision": "fp32"} if scale == "paper" else {}) for run in rates(scale, model)]

    scripted.precision = ran
    assert scripted(grid=grid) == 0
    assert [line for line in page(scripted.output).splitlines() if line.startswith("| precision")] == rows


def test_the_accuracy_figure_shows_the_last_quarter_closely(scripted):
    assert scripted("--scale", "paper") == 0
    whole, end, loss = scripted.figures["accuracy.png"]
    assert (whole.series[0].x, end.series[0].x) == (list(range(1, 201)), list(range(150, 201)))
    assert loss.log_y


def test_a_small_scale_says_which_experiments_it_leaves_out(scripted):
    assert scripted("--scale", "smoke", summary=figures(), grid=None) == 0
    assert "| figure-17 |  |  | not run: it needs --model wrn28_10 |" in page(scripted.output)


@pytest.mark.parametrize(
    ("figure", "message"), [("17", "give --model wrn28_10"), ("99", "no experiment gives figure 99\n")]
)
def test_a_figure_that_cannot_be_made_gets_its_cause(scripted, capsys, figure, message):
    assert scripted("--scale", "smoke", "--figures", figure, summary=figures(), grid=None) == 2
    assert message in capsys.readouterr().err


def test_the_help_points_to_the_trainers_flags_without_listing_them(scripted, capsys):
    with pytest.raises(SystemExit):
        scripted("--help")
    said = " ".join(capsys.readouterr().out.split())
    assert "igo-timm train --help" in said
    assert "--mixup" not in said


@pytest.mark.parametrize(("summary", "figure"), [("curves", "curves-a.png"), ("batch_sweep", "accuracy.png")])
def test_a_callbacks_numbers_reach_the_tables_and_figures(scripted, summary, figure):
    def grid(scale, model):
        return [{"group": "a", "label": size, "batch_size": size, "epochs": 2} for size in (8, 16)]

    def rows(**settings):
        first, last = Scripted.rows(scripted, **settings)
        return [first | {"width": 9}, last | {"width": settings["batch_size"] + settings["seed"]}]

    scripted.rows = rows
    assert scripted("--seeds", "2", summary=summary, grid=grid) == 0
    assert "| 8.5 ± 0.71 |" in page(scripted.output)
    assert [row["width"] for row in table(scripted.output / "runs.csv")] == ["8", "16", "9", "17"]
    panel = scripted.figures[figure][-1]
    assert (panel.y_label, panel.series[-1].y[-1]) == ("width", 16.5)


@pytest.mark.parametrize("gap", [{}, {"width": None}], ids=["not measured", "not finite"])
def test_a_number_that_one_seed_lacks_at_its_end_has_no_mean(scripted, gap):
    def rows(**settings):
        first, last = Scripted.rows(scripted, **settings)
        return [first | {"width": 9}, last | ({"width": 1} if settings["seed"] else gap)]

    scripted.rows = rows
    assert scripted("--seeds", "2") == 0
    assert [row["width"] for row in table(scripted.output / "summary.csv")] == ["", "", ""]
    assert [row["width"] for row in table(scripted.output / "runs.csv")] == ["", "", "", "1", "1", "1"]


def test_a_run_that_its_callback_stops_goes_on_with_the_next_command(toy_images, tmp_path, monkeypatch):
    def on_epoch(row, model):
        row["twice"] = 2 * row["epoch"]
        return row["epoch"] == 0

    def grid(scale, model):
        return [{"group": "a", "label": "b", "epochs": 2, "img_size": 16, "on_epoch": on_epoch}]

    monkeypatch.setattr("igo_timm.report._figures.plot_panels", Mock())
    flags = ["--dataset", str(toy_images), "--output", str(tmp_path), "--precision", "fp32"]
    assert igo_timm.run_experiment("curves", grid, argv=flags) == 0
    assert "Unfinished: 1 of 1" in page(tmp_path)
    assert igo_timm.run_experiment("curves", grid, argv=flags) == 0
    assert [row["twice"] for row in table(tmp_path / "curves.csv")] == ["0", "2"]


def test_an_output_under_the_home_folder_is_one_folder(scripted, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert scripted("--output=~/out") == 0
    assert (scripted.output / "summary.md").exists()
    assert not (tmp_path / "~").exists()


def test_damaged_files_are_named(scripted, capsys):
    assert scripted() == 0
    folder = scripted.output / "runs/shb-lr_1-seed0"
    (folder / "metrics.jsonl").write_text("1\n2\n")
    assert scripted() == 2
    assert "metrics.jsonl is damaged" in capsys.readouterr().err
    (folder / "metrics.jsonl").unlink()
    (folder / "outcome.json").unlink()
    (folder / "outcome.json").mkdir()
    assert scripted() == 2
    assert "cannot read" in capsys.readouterr().err


def test_smoothing_spares_a_grid(scripted, capsys):
    assert scripted() == 0
    assert scripted(summary="smoothing", grid=None) == 2
    assert "would be replaced" in capsys.readouterr().err


REAL = {"opt": "shb", "momentum": 0.9, "epochs": 2, "batch_size": 4, "precision": "fp32"}
REAL |= {"stop_grad_norm": 1000.0, "stop_after_epochs": 1}


def run_real_grid(data, output, *flags):
    def grid(scale, model):
        return [
            {"group": name, "label": "b4", "lr": lr, **REAL} for name, lr in (("wild", 1e30), ("tame", 0.1))
        ]

    argv = ["--dataset", str(data), "--output", str(output), *flags]
    return igo_timm.run_experiment("critical_batch", grid, argv=argv)


@pytest.fixture(scope="module")
def noise_images(tmp_path_factory):
    root = tmp_path_factory.mktemp("noise")
    pixels = np.random.default_rng(0).integers(256, size=(16, 16, 16, 3), dtype=np.uint8)
    for index, image in enumerate(pixels):
        folder = root / ("train" if index < 12 else "test") / "ab"[index % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{index}.png")
    return root


@pytest.fixture(scope="module")
def real_grid(noise_images, tmp_path_factory):
    output = tmp_path_factory.mktemp("grid")
    assert run_real_grid(noise_images, output) == 0
    return output


def test_a_real_dry_run_writes_nothing(noise_images, tmp_path):
    assert run_real_grid(noise_images, tmp_path / "out", "--dry-run") == 0
    assert not (tmp_path / "out").exists()


def test_a_real_grid_survives_divergence(real_grid):
    wild, tame = table(real_grid / "runs.csv")
    assert wild["state"] == "diverged"
    assert (tame["state"], tame["steps"], tame["too_early"]) == ("reached", "4", "True")


def test_a_real_grids_runs_can_be_reported(real_grid, tmp_path, monkeypatch):
    monkeypatch.setattr("igo_timm.report._figures.plot_panels", lambda panels, path, **_: path.touch())
    assert main(["report", *map(str, sorted(real_grid.glob("runs/*"))), "--output", str(tmp_path)]) == 0
    assert [row["state"] for row in table(tmp_path / "summary.csv")] == ["finished", "diverged"]


def test_a_real_grid_gives_what_train_gives(real_grid, noise_images, tmp_path):
    alone = igo_timm.train("convnet_cifar_small", noise_images, output=tmp_path, lr=0.1, **REAL)
    _, tame = table(real_grid / "runs.csv")
    assert float(tame["train_loss"]) == alone.metrics[-1]["train_loss"]


def test_a_real_grids_figure_is_drawn_in_both_formats(real_grid):
    assert (real_grid / "critical_batch.png").read_bytes().startswith(b"\x89PNG")
    assert (real_grid / "critical_batch.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.filterwarnings("always")
@pytest.mark.parametrize(("scale", "warns"), [("cpu", True), ("smoke", False)])
def test_only_the_smoke_scale_is_spared_the_advice_to_run_longer(toy_images, tmp_path, capsys, scale, warns):
    def grid(scale, model):
        shared = {"epochs": 1, "batch_size": 2, "train_num_samples": 2, "img_size": 16, "mixup_prob": 0.5}
        return [{"group": "shb", "label": "short", "precision": "fp32", **shared}]

    flags = ["--scale", scale, "--dataset", str(toy_images), "--output", str(tmp_path)]
    assert igo_timm.run_experiment("curves", grid, argv=flags) == 0
    said = capsys.readouterr().err
    assert ("This run makes only 1 update" in said, "have no training rows" in said) == (warns, warns)
    assert "--mixup-prob has no effect" in said


def test_the_advice_after_a_failure_is_one_that_a_grid_takes(toy_images, tmp_path, monkeypatch, capsys):
    def grid(scale, model):
        return [{"group": "shb", "label": "big", "epochs": 1, "img_size": 16, "precision": "fp32"}]

    flags = ["--dataset", str(toy_images), "--output", str(tmp_path)]
    with monkeypatch.context() as patch:
        patch.setattr("igo_timm.trainer._step.Stepper.update", Mock(side_effect=MemoryError))
        assert igo_timm.run_experiment("curves", grid, argv=flags) == 2
    said = capsys.readouterr().err
    assert "shb-big-seed0 ran out of memory. Repeat the command with fewer --jobs" in said
    assert "--resume" not in said
    assert igo_timm.run_experiment("curves", grid, argv=[*flags, "--resume", "auto"]) == 0  # A full disk's.
    assert len(table(tmp_path / "runs.csv")) == 1


def grid_and_single_run(data, output):
    shared = {"opt": "igo_shb", "epochs": 2, "batch_size": 8, "precision": "fp32", "img_size": 16}
    rates = {"wild": 1e30, "tame": 0.1}

    def grid(scale, model):
        return [{"group": "shb", "label": name, "lr": lr, **shared} for name, lr in rates.items()]

    assert igo_timm.run_experiment("curves", grid, argv=["--dataset", data, "--output", str(output)]) == 0
    igo_timm.train("convnet_cifar_small", data, output=output / "alone", lr=0.1, **shared)


def test_a_grid_on_two_processes_gives_what_train_gives_on_them(toy_images, tmp_path):
    assert finish(*start_ranks(2, grid_and_single_run, toy_images, tmp_path)) == [0, 0]
    rows = table(tmp_path / "summary.csv")
    assert [(row["label"], row["diverged"]) for row in rows] == [("wild", "1"), ("tame", "0")]
    assert_same_weights(tmp_path / "runs/shb-tame-seed0", tmp_path / "alone")
