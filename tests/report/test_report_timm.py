"""`igo-timm report` on train.py's output, as timm's own writers leave it."""

import argparse
import fractions
import json

import pytest
import torch
import yaml
from timm.utils import CheckpointSaver, update_summary

from igo_timm import IGOError
from tests.integrations.timm_kit import SCRIPT, run_real


def write_run(folder, epochs=range(4), *, evaluated=True, top1=10, **args):
    folder.mkdir(exist_ok=True)
    usual = {"epochs": 4, "batch_size": 4, "grad_accum_steps": 2, "opt": "sgd", "sched": "cosine"}
    (folder / "args.yaml").write_text(yaml.safe_dump(usual | args))
    for epoch in epochs:
        scores = {"loss": 2.5, "top1": top1 + epoch + 0.5, "top5": 90.0} if evaluated else None
        update_summary(
            epoch, {"loss": 3.25}, scores, folder / "summary.csv", lr=0.1, write_header=epoch == epochs[0]
        )
    return folder


def column(rows, name):
    return [float(row[name]) for row in rows]


def test_a_resumed_runs_rows_replace_those_it_went_back_over(report, tmp_path):
    write_run(tmp_path / "run")
    (row,), curves = report(write_run(tmp_path / "run", [1, 2], top1=50, resume="checkpoint-0.pth.tar"))
    assert (column(curves, "epochs_done"), column(curves, "eval_top1")) == ([1, 2, 3], [10.5, 51.5, 52.5])
    assert (row["state"], row["samples"], row["updates"], row["seconds"]) == ("unfinished", "", "", "")


def save_checkpoint(folder, epochs, **args):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    if epochs is not None:
        optimizer.param_groups[0]["igo"] = {
            "epochs": [{"epoch": e, "batch_size": 8 << e, "updates": 16 >> e, "samples": 128} for e in epochs]
        }
    saver = CheckpointSaver(model, optimizer, argparse.Namespace(model="a", **args), checkpoint_dir=folder)
    saver.save_checkpoint(3, metric=1.0)


def test_epochs_without_a_row_still_count_beside_our_own_run(report, tmp_path):
    (tmp_path / "ours").mkdir()
    (tmp_path / "ours/metrics.jsonl").write_text(
        json.dumps({"epoch": 0, "eval_top1": 9, "updates": 3, "samples": 99})
    )
    run = write_run(tmp_path / "run", [1, 3], evaluated=False, val_interval=2)
    save_checkpoint(run, range(4))
    summary, curves = report(run, tmp_path / "ours")
    assert (column(curves, "updates_done"), column(curves, "samples_done")) == ([24, 30, 3], [256, 512, 99])
    assert [summary[0][key] for key in ("epochs", "updates", "state")] == ["4", "30", "finished"]


@pytest.mark.parametrize(
    ("epochs", "args", "batch_sizes", "cause"),
    [
        (None, {}, [None] * 4, "holds no counts"),  # As when timm ran igo_adamw as plain AdamW.
        ([2, 3], {}, ["", "", "32", "64"], "does not count every epoch"),
        (range(4), {"lr": fractions.Fraction(1, 10)}, [None] * 4, "without running code"),
    ],
)
def test_what_was_not_recorded_is_unknown(report, tmp_path, capsys, epochs, args, batch_sizes, cause):
    run = write_run(tmp_path / "run", opt="igo_adamw")
    save_checkpoint(run, epochs, **args)
    (row,), curves = report(run)
    assert (row["eval_top1"], row["updates"], row["samples"], row["seconds"]) == ("13.5", "", "", "")
    assert [each.get("batch_size") for each in curves] == batch_sizes
    assert cause in capsys.readouterr().out


@pytest.mark.skipif(not SCRIPT, reason="IGO_TIMM_TRAIN_SCRIPT does not name timm's train.py")
@pytest.mark.filterwarnings("ignore:The traded run has only")
def test_the_real_script_shows_the_updates_that_it_made_under_our_scheduler_alone(report, tmp_path):
    flags = "--epochs 6 --warmup-epochs 0 --sched cosine --lr 0.01 --opt"
    options = {
        "plain": "adamw",
        "traded": "igo_adamw",
        "written": "igo_adamw --opt-kwargs batch_schedule=0:4,2ep:8",
    }
    runs = {name: run_real(f"{flags} {opt}", tmp_path / name) for name, opt in options.items()}
    resume = f"--resume {tmp_path / 'traded/checkpoint-2.pth.tar'}"
    run_real(f"{flags} igo_adamw {resume}", tmp_path / "resumed")
    (plain, traded, written, resumed), _ = report(*(tmp_path / name for name in (*runs, "resumed")))
    assert (plain["updates"], plain["samples"]) == ("", "")
    for row, run in ((traded, runs["traded"]), (written, runs["written"]), (resumed, runs["traded"])):
        assert (int(row["updates"]), int(row["samples"])) == (len(run.sizes), sum(run.sizes))
        assert len(run.sizes) < len(runs["plain"].sizes)


def test_a_summary_that_a_spreadsheet_saved_reads_the_same(report, tmp_path):
    path = write_run(tmp_path / "run") / "summary.csv"
    clean, text = report(path), path.read_text()
    path.write_text("My run\n\n" + text.title().replace(",", ";").replace(".", ",") + ";;;\n", "utf-8-sig")
    assert report(path) == clean
    path.write_text("\n".join(",".join(line.split(",")[::-1]) for line in text.splitlines()))
    assert report(path) == clean
    for damaged, cause in (
        (text + "4,3.1", "line 6: it has 2 values under 6 names"),
        (text.replace("12.5", "high"), "line 4: eval_top1 is 'high'"),
        ("a,b\n1,2\n", "no line names epoch"),
    ):
        path.write_text(damaged)
        with pytest.raises(IGOError, match=cause):
            report(path)


def test_the_scripts_summary_is_never_replaced(report, tmp_path):
    run = write_run(tmp_path / "run")
    before = (run / "summary.csv").read_bytes()
    for _ in range(2):
        with pytest.raises(IGOError, match="would be replaced"):
            report(run, "--output", run)
        (run / "args.yaml").unlink(missing_ok=True)
    assert (run / "summary.csv").read_bytes() == before


@pytest.mark.parametrize("name", ["summary.md", "summary.csv", "curves.csv", "updates.png"])
def test_only_a_reports_own_files_are_replaced(report, tmp_path, name):
    run, mine = write_run(tmp_path / "run"), tmp_path / "out" / name
    mine.parent.mkdir()
    for _ in ("in a new folder", "over an earlier report"):
        mine.write_text("my notes")
        before = {file: file.read_bytes() for file in mine.parent.iterdir()}
        with pytest.raises(IGOError, match=f"{name} would be replaced"):
            report(run)
        assert {file: file.read_bytes() for file in mine.parent.iterdir()} == before
        mine.unlink()
        assert report(run) == report(run)
