import argparse
import csv
import json

import pytest

from igo_timm import IGOError
from igo_timm.cli import _report
from igo_timm.trainer._folder import _CONFIG_KEYS, write_config


def report(*arguments):
    parser = argparse.ArgumentParser()
    _report.add_arguments(parser)
    _report.run(parser.parse_args(list(map(str, arguments))))


def make_run(folder, *accuracies):
    folder.mkdir(parents=True)
    rows = [{"epoch": epoch, "eval_top1": top1, "updates": 5} for epoch, top1 in enumerate(accuracies)]
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return folder


def test_a_callbacks_numbers_are_reported_under_their_own_names(tmp_path, capsys):
    plain, measured = make_run(tmp_path / "plain", 50), make_run(tmp_path / "measured", 30, 40)
    first, last = map(json.loads, (measured / "metrics.jsonl").read_text().splitlines())
    (measured / "metrics.jsonl").write_text(f"{json.dumps(first)}\n{json.dumps(last | {'=$a|b$': 0.25})}\n")
    report(plain, measured, "--output", tmp_path / "out")
    rows = csv.DictReader((tmp_path / "out/summary.csv").read_text().splitlines())
    assert [row["'=$a|b$"] for row in rows] == ["", "0.25"]
    assert r"| =\$a\|b\$ |" in (tmp_path / "out/summary.md").read_text()
    assert "0.25" in capsys.readouterr().out


def test_runs_of_one_name_stay_apart(tmp_path, capsys):
    first, second = make_run(tmp_path / "a/run", 50, 40), make_run(tmp_path / "b/run", 30)
    report(first, second, first, "--output", tmp_path / "out")
    rows = csv.DictReader((tmp_path / "out/summary.csv").read_text().splitlines())
    assert [(row["run"], row["eval_top1"], row["updates"]) for row in rows] == [
        ("a/run", "40", "10"),
        ("b/run", "30", "5"),
    ]
    assert "| a/run | 2 | 40.00 |" in (tmp_path / "out/summary.md").read_text()
    assert (tmp_path / "out/curves.png").read_bytes().startswith(b"\x89PNG")
    assert "40.00" in capsys.readouterr().out


def test_runs_that_did_not_finish_are_marked(tmp_path):
    runs = [make_run(tmp_path / f"run{count}", *[50] * count) for count in (2, 1, 0)]
    for run in runs:
        write_config(run, dict.fromkeys(_CONFIG_KEYS) | {"settings": {"epochs": 2}})
    runs.append(make_run(tmp_path / "wild", 9))
    (runs[-1] / "outcome.json").write_text(json.dumps({"diverged": "not finite", "settings": {}}))
    report(*runs, "--output", tmp_path / "out")
    rows = csv.DictReader((tmp_path / "out/summary.csv").read_text().splitlines())
    assert [row["state"] for row in rows] == ["finished", "unfinished", "unfinished", "diverged"]


def test_what_is_not_a_run_is_refused(tmp_path):
    run = make_run(tmp_path / "run", 1)
    with pytest.raises(IGOError, match="not a run"):
        report(tmp_path, "--output", tmp_path / "out")
    with pytest.raises(IGOError, match=r"give .*runs.\*"):
        report(make_run(tmp_path / "grid/runs/a", 1).parents[1], "--output", tmp_path / "out")
    with pytest.raises(IGOError, match="damaged"):
        report(make_run(tmp_path / "bad", "high"), "--output", tmp_path / "out")
    with pytest.raises(IGOError, match="would be replaced"):
        report(run, "--output", run)
    with pytest.raises(IGOError, match="cannot write"):
        report(run, "--output", run / "metrics.jsonl")
