"""The numbers that `on_epoch` adds to its row."""

import json
import os
import warnings

import numpy as np
import pytest
import torch

from igo_timm.report._columns import added_columns
from igo_timm.trainer._folder import read_metrics
from tests.trainer.toys import assert_same_weights, finish, start_ranks, train_net, untimed, weights


def add_norm(row, model):
    row["norm"] = model.layers[0].weight.norm()


@pytest.mark.parametrize("save_minutes", [0, 60])
def test_they_reach_the_metrics_file(toy_images, tmp_path, save_minutes):
    run = train_net(toy_images, tmp_path, on_epoch=add_norm, save_minutes=save_minutes)
    assert read_metrics(tmp_path) == run.metrics
    assert len({row["norm"] for row in run.metrics}) == 3
    assert run.metrics[-1]["norm"] == pytest.approx(weights(tmp_path)["layers.0.weight"].norm().item())


@pytest.mark.parametrize("save_minutes", [0, 60])
def test_they_survive_a_resume(toy_images, tmp_path, save_minutes):
    def add_and_stop(row, model):
        add_norm(row, model)
        return True

    whole = train_net(toy_images, tmp_path / "whole", on_epoch=add_norm)
    train_net(toy_images, tmp_path / "cut", on_epoch=add_and_stop, save_minutes=save_minutes)
    resumed = train_net(toy_images, tmp_path / "cut", on_epoch=add_norm, resume="auto")
    assert untimed(read_metrics(resumed.output)) == untimed(whole.metrics)
    assert_same_weights(resumed.output, whole.output)


def test_the_callback_finds_its_epoch_saved(toy_images, tmp_path):
    def count_saved(row, model):
        row["saved"] = len(read_metrics(tmp_path))

    assert [row["saved"] for row in train_net(toy_images, tmp_path, on_epoch=count_saved).metrics] == [
        1,
        2,
        3,
    ]


def test_any_single_number_is_stored_as_json(toy_images, tmp_path):
    def add(row, model):
        row.update(whole=np.int64(3), half=np.float32(0.5), broken=torch.tensor(float("nan")))

    train_net(toy_images, tmp_path, on_epoch=add, epochs=1)
    (row,) = read_metrics(tmp_path)
    assert (row["whole"], row["half"], row["broken"]) == (3, 0.5, None)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ({"eval_top1": -1.0}, "name is taken"),
        ({"updates_to_threshold": 1}, "name is taken"),
        ({"steps": 777}, "name is taken"),
        ({"norm_std": 0.5}, "name is taken"),
        ({"note": "text"}, "not a single number"),
        ({"norms": torch.ones(2)}, "not a single number"),
    ],
)
def test_any_other_edit_leaves_the_row_as_it_was(toy_images, tmp_path, edit, cause):
    plain = train_net(toy_images, tmp_path / "plain", epochs=1)
    with pytest.warns(UserWarning, match=cause):
        edited = train_net(
            toy_images, tmp_path / "edited", epochs=1, on_epoch=lambda row, _: row.update(edit)
        )
    assert untimed(edited.metrics) == untimed(plain.metrics)


def test_no_column_of_the_trainers_is_taken_for_a_users(toy_images, tmp_path):
    every_column = {"model_ema": True, "measure_every": 1, "stop_grad_norm": 1e9, "stop_after_epochs": 0}
    with warnings.catch_warnings(action="ignore"):
        (row,) = train_net(toy_images, tmp_path, opt="shb", on_epoch=add_norm, **every_column).metrics
    assert {"raw_top1", "realised_delta", "updates_to_threshold"} < row.keys()
    assert added_columns([row]) == ["norm"]


def write_own_metrics(data, folder):
    rows = train_net(data, folder / "run", epochs=1, on_epoch=add_norm).metrics
    (folder / f"{os.getpid()}.json").write_text(json.dumps(rows[0]["norm"]))


def test_every_process_gets_them(toy_images, tmp_path):
    assert finish(*start_ranks(2, write_own_metrics, toy_images, tmp_path)) == [0, 0]
    returned = [json.loads(path.read_text()) for path in tmp_path.glob("*.json")]
    assert returned == [read_metrics(tmp_path / "run")[0]["norm"]] * 2
