"""`igo-timm report` on the files that Trainer and IGOTrainer really write."""

import json
import math
import shutil
import statistics

import pytest
from transformers import Trainer

import igo_timm
from igo_timm import IGOConfig, IGOError
from igo_timm.report._trainer_state import trainer_history
from tests.integrations.transformers_kit import Classifier, arguments, logged, make_trainer, points
from tests.trainer.toys import Net

SETTINGS = {"eval_strategy": "epoch", "save_strategy": "epoch", "logging_steps": 5}


def accuracy(output):
    return {"accuracy": float((output.predictions.argmax(1) == output.label_ids).mean())}


def baseline(folder, data=None, evaluation=None, metrics=accuracy, **changes):
    """Two epochs of 103 samples, in updates of 8."""
    return Trainer(
        model=Classifier(),
        args=arguments(folder, **SETTINGS | changes),
        train_dataset=data or points(103),
        eval_dataset=evaluation or points(20),
        compute_metrics=metrics,
    )


def trained(trainer, **options):
    trainer.train(**options)
    trainer.save_state()
    return trainer


def test_a_baseline_run_and_ours_line_up(report, tmp_path, capsys):
    theirs = trained(baseline(tmp_path / "=baseline"))
    given = {"eval_dataset": points(20), "compute_metrics": accuracy}
    ours = trained(make_trainer(tmp_path / "ours", given=given, **SETTINGS))
    summary, _ = report(tmp_path / "=baseline", tmp_path / "ours")
    assert [(row["run"], row["samples"], row["state"]) for row in summary] == [
        ("'=baseline", "", "finished"),
        ("ours", "206", "finished"),
    ]
    by_epochs, by_updates, by_time = report.panels["comparison"][:3]
    for place, trainer in enumerate((theirs, ours)):
        assert by_epochs.series[place].x == [1, 2]
        assert by_epochs.series[place].y == [100 * value for value in logged(trainer, "eval_accuracy")]
        assert by_updates.series[place].x == [
            row["step"] for row in trainer.state.log_history if "eval_loss" in row
        ]
    (runtime,) = logged(theirs, "train_runtime")
    assert by_time.series[0].x == [runtime]
    assert "Samples are unknown" in capsys.readouterr().out
    report(tmp_path / "ours")
    assert report.panels["comparison"][0].series[0].x == [103, 206]


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """The folder of a finished baseline run, whose state was saved only in its checkpoints."""
    folder = tmp_path_factory.mktemp("baseline") / "run"
    baseline(folder, metrics=None).train()
    return folder


def test_checkpoints_alone_give_only_what_they_recorded(report, checkpoints, capsys):
    summary, _ = report(checkpoints, checkpoints / "checkpoint-13")
    assert [[row[key] for key in ("run", "updates", "samples", "seconds", "state")] for row in summary] == [
        ["run", "26", "", "", "finished"],
        ["run/checkpoint-13", "13", "", "", "unfinished"],
    ]
    assert "call trainer.save_state()" in capsys.readouterr().out


def test_a_run_without_accuracy_is_drawn_by_its_loss(report, checkpoints):
    report(checkpoints)
    corner = report.panels["comparison"][0]
    assert (corner.x_label, corner.y_label, corner.series[0].x) == ("Epochs", "Evaluation loss", [1, 2])


def test_a_state_file_stands_for_its_checkpoint(report, checkpoints):
    first = checkpoints / "checkpoint-13"
    assert report(first / "trainer_state.json") == report(first)


@pytest.mark.parametrize("logging_steps", [1, 5, 20, 500])
def test_a_resumed_runs_time_is_not_that_of_its_last_part(report, tmp_path, capsys, logging_steps):
    baseline(tmp_path / "run", logging_steps=logging_steps).train()
    again = baseline(tmp_path / "run", logging_steps=logging_steps)
    trained(again, resume_from_checkpoint=str(tmp_path / "run/checkpoint-13"))
    (row,), _ = report(tmp_path / "run")
    assert (row["updates"], row["seconds"]) == ("26", "")
    assert "was resumed" in capsys.readouterr().out


def write_older_state(folder, losses, logging_steps, resumed_at=0):
    """Write the state of Transformers 4.57 after one epoch of these losses, whose last part took 50 s."""
    log, start = [], 0
    for step in range(logging_steps, len(losses) + 1, logging_steps):
        if start < resumed_at < step:
            start = resumed_at
        loss = round(statistics.fmean(losses[start:step]), 4)
        log.append({"step": step, "epoch": step / len(losses), "loss": loss})
        start = step
    end = {
        "step": len(losses),
        "epoch": 1.0,
        "train_runtime": 50.0,
        "train_steps_per_second": round(len(losses) / 50, 3),
        "train_loss": sum(losses[resumed_at:]) / len(losses),
    }
    state = {"global_step": len(losses), "max_steps": len(losses), "epoch": 1.0, "save_steps": 500}
    (folder / "trainer_state.json").write_text(json.dumps(state | {"log_history": [*log, end]}))
    return folder


FALLING = [2 / (1 + step / 300) + 0.1 * math.sin(step) for step in range(937)]


@pytest.mark.parametrize("logging_steps", [1, 10, 100, 937])
def test_an_older_trainers_whole_run_has_its_time(report, tmp_path, logging_steps):
    (row,), _ = report(write_older_state(tmp_path, FALLING, logging_steps))
    assert row["seconds"] == "50.0"


@pytest.mark.parametrize("losses", [FALLING, [1.0] * 937, [0.0] * 937], ids=["falling", "flat", "zero"])
@pytest.mark.parametrize("logging_steps", [1, 10, 100, 500, 1000])
def test_an_older_trainers_resumed_run_has_no_time(tmp_path, losses, logging_steps):
    for resumed_at in (47, 500, 930):
        write_older_state(tmp_path, losses, logging_steps, resumed_at)
        assert trainer_history([tmp_path / "trainer_state.json"]).results()["seconds"] is None


def test_the_best_checkpoints_score_is_not_taken_for_the_last(report, tmp_path, capsys):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "a_loss", "greater_is_better": True}
    steps = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 10, "save_steps": 10}
    trainer = baseline(tmp_path / "run", evaluation={"a": points(20), "b": points(9)}, **best, **steps)
    trainer.train()
    losses = logged(trainer, "eval_a_loss")
    assert trainer.evaluate()["eval_a_loss"] == losses[0] != losses[-1]
    trainer.save_state()
    assert float(report(tmp_path / "run")[0][0]["eval_loss"]) == losses[-1]
    assert "those of eval_a" in capsys.readouterr().out


def test_two_runs_in_a_folder_are_refused(report, checkpoints, tmp_path):
    shutil.copytree(checkpoints, tmp_path / "run")
    baseline(tmp_path / "run", num_train_epochs=1, learning_rate=0.01).train()
    with pytest.raises(IGOError, match="different runs"):
        report(tmp_path / "run")


def test_a_damaged_state_is_refused(report, checkpoints, tmp_path):
    path = tmp_path / "trainer_state.json"
    state = json.loads((checkpoints / "checkpoint-26/trainer_state.json").read_text())
    for text, cause in (
        (json.dumps(state)[:100], "cannot read"),
        ("[]", "no log_history"),
        (json.dumps(state | {"global_step": "26"}), "global_step is '26'"),
        (
            json.dumps(state | {"log_history": [{"step": 1, "epoch": 1, "loss": "low"}]}),
            "entry 1 .* loss 'low'",
        ),
    ):
        path.write_text(text)
        with pytest.raises(IGOError, match=cause):
            report(path)


def traded(folder):
    return make_trainer(folder, igo=IGOConfig(method="trade"), given={"eval_dataset": points(20)}, **SETTINGS)


@pytest.mark.filterwarnings("ignore:The traded run has only")
def test_a_traded_runs_totals_are_exact(report, tmp_path):
    trainer = trained(traded(tmp_path / "run"))
    (row,), _ = report(tmp_path / "run")
    assert trainer.state.global_step < 26
    assert (int(row["updates"]), row["samples"]) == (trainer.state.global_step, "206")
    assert row["seconds"] == str(logged(trainer, "igo/seconds")[-1])


@pytest.mark.filterwarnings("ignore:The traded run has only")
def test_a_trade_begun_as_a_baseline_run_lacks_only_its_time(report, checkpoints, tmp_path):
    trainer = trained(traded(tmp_path / "run"), resume_from_checkpoint=str(checkpoints / "checkpoint-13"))
    (row,), _ = report(tmp_path / "run")
    assert (int(row["updates"]), row["samples"], row["seconds"]) == (trainer.state.global_step, "206", "")


def test_runs_under_a_written_batch_schedule_are_read(report, toy_images, tmp_path, monkeypatch):
    monkeypatch.setattr("igo_timm.report._figures.plot_curves", lambda runs, path: path.touch())
    igo, given = IGOConfig(batch_schedule="0:8 50%:16"), {"eval_dataset": points(20)}
    trainer = trained(make_trainer(tmp_path / "trainer", igo=igo, given=given, **SETTINGS))
    own = igo_timm.train(
        Net(), toy_images, output=tmp_path / "own", epochs=2, batch_size=8, sched="cosine", igo=igo
    )
    summary, curves = report(tmp_path / "trainer", tmp_path / "own")
    assert [(int(row["updates"]), row["state"]) for row in summary] == [
        (trainer.state.global_step, "finished"),
        (sum(row["updates"] for row in own.metrics), "finished"),
    ]
    for name in ("trainer", "own"):
        assert {row["batch_size"] for row in curves if row["run"] == name} - {""} == {"8", "16"}
