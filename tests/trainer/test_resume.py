import itertools
import json
import os
import random
import resource
import shutil
import signal
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import igo_timm
from igo_timm import IGOError
from igo_timm._errors import Interrupted
from igo_timm.trainer._checkpoint import load_checkpoint, save_checkpoint
from igo_timm.trainer._folder import lock_folder, read_metrics
from tests.trainer.toys import (
    QUICK,
    TEST,
    Net,
    assert_same_weights,
    finish,
    signal_at,
    start,
    train_net,
    untimed,
    weights,
    write_images,
)

NOISY = {"stateful": True, "method": "momentum_batch", "micro_batch_size": 5, "channels_last": True}


@pytest.fixture(scope="module")
def unbroken(toy_images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert finish(start(train_net, toy_images, folder, **NOISY)) == [0]
    return folder


def assert_same_run(run, other):
    assert_same_weights(run, other)
    torch.testing.assert_close(weights(run, "best"), weights(other, "best"), rtol=0, atol=0)
    assert untimed(read_metrics(run)) == untimed(read_metrics(other))


def stop_early(data, folder, call=30, **settings):
    with pytest.raises(Interrupted, match="--resume"):
        train_net(data, folder, signal=(call, signal.SIGTERM), **settings)


def die_at_rename(count, after, *args, **kwargs):
    renames, replace = itertools.count(1), os.replace

    def dying_replace(source, target):
        due = next(renames) == count
        if due and not after:
            os.truncate(source, 10)
            os.kill(os.getpid(), signal.SIGKILL)
        replace(source, target)
        if due:
            os.kill(os.getpid(), signal.SIGKILL)

    os.replace = dying_replace
    train_net(*args, **kwargs)


@pytest.mark.parametrize("after", [False, True])
def test_a_kill_at_each_write_loses_nothing(toy_images, tmp_path, unbroken, after):
    # Each restart gets one write further, so kills fall on every kind of file until the run ends.
    kills = 0
    while finish(start(die_at_rename, kills + 1, after, toy_images, tmp_path, resume="auto", **NOISY)) == [
        -9
    ]:
        kills += 1
    assert kills >= 7
    assert_same_run(tmp_path, unbroken)
    assert (tmp_path / "curves.png").stat().st_size > 1000


def test_kills_within_epochs_lose_nothing(toy_images, tmp_path, unbroken):
    settings = NOISY | {"resume": "auto", "checkpoint_updates": 2, "signal": (19, signal.SIGKILL)}
    kills = 0
    while finish(start(train_net, toy_images, tmp_path, **settings)) == [-9] and kills < 20:
        kills += 1
    assert 3 <= kills < 20
    assert_same_run(tmp_path, unbroken)
    assert sorted(path.suffix for path in (tmp_path / "checkpoints").iterdir()) == 2 * [".json"] + 2 * [
        ".safetensors"
    ]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signalled_run_resumes_exactly_as_its_message_advises(toy_images, tmp_path, unbroken, number):
    run, log = tmp_path / "run", tmp_path / "log"
    assert finish(start(train_net, toy_images, run, signal=(3, number), log=log, **NOISY)) == [130]
    assert f"after update 2. To continue, repeat the command with --resume {run}" in log.read_text()
    assert finish(start(train_net, toy_images, run, resume=run, **NOISY)) == [0]
    assert_same_run(run, unbroken)


def test_saving_by_the_clock(toy_images, tmp_path):
    process = start(train_net, toy_images, tmp_path, checkpoint_minutes=1e-9, signal=(4, signal.SIGKILL))
    assert finish(process) == [-9]
    assert (tmp_path / "checkpoints" / "000000003.json").exists()


@pytest.mark.parametrize(
    "variation",
    [
        {"opt": "adamw", "sched": "igo", "lr": 0.01},
        {"opt": "lookahead_igo_nshb"},
        {"opt": "sgd", "sched": "cosine", "warmup_epochs": 1, "sched_kwargs": {"step_on_epochs": False}},
        {"opt": "sgd", "sched": "plateau", "epochs": 6, "call": 55, "sched_kwargs": {"patience_epochs": 0}},
        {"opt": "madgrad", "lr": 0.001},
        {"opt": "lookahead_adahessian", "precision": "fp32"},
        {"precision": "fp16"},
        {"stop_grad_norm": 1e-9},
        {"data_path": "disk", "workers": 0, "augment": "imagenet"},
    ],
    ids=str,
)
def test_resuming_is_exact_for(toy_images, tmp_path, variation):
    settings = {"stateful": True, "channels_last": True} | variation
    call = settings.pop("call", 17)
    train_net(toy_images, tmp_path / "whole", **settings)
    stop_early(toy_images, tmp_path / "parts", call, **settings)
    train_net(toy_images, tmp_path / "parts", resume="auto", **settings)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


@settings(max_examples=12, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    samples=st.integers(20, 103),
    batch=st.integers(1, 20),
    before=st.integers(1, 9),
    after=st.integers(1, 9),
    call=st.integers(1, 4),
)
def test_resuming_anywhere_sees_the_same_remaining_samples(
    toy_images, tmp_path_factory, samples, batch, before, after, call
):
    def seen_by(folder, micro_batch_size, fault=lambda call, images: images):
        def record(call, images):
            seen.append(images.clone())
            return fault(call, images)

        sizes = {"train_num_samples": samples, "batch_size": batch, "micro_batch_size": micro_batch_size}
        igo_timm.train(
            Net(fault=record), toy_images, output=folder, resume="auto", **QUICK | sizes | {"epochs": 5}
        )

    whole, parts, seen = tmp_path_factory.mktemp("whole"), tmp_path_factory.mktemp("parts"), []
    seen_by(whole, None)
    expected, seen = torch.cat(seen), []
    with pytest.raises(Interrupted):
        seen_by(parts, before, signal_at(call, signal.SIGTERM))
    seen_by(parts, after)
    assert len(expected) == 5 * samples
    assert torch.equal(torch.cat(seen), expected)


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_a_model_that_draws_from_python_or_numpy_resumes_to_the_same_run(toy_images, tmp_path, draw):
    def run(folder, fault=lambda call, images: images):
        draw()  # Whatever the caller has drawn changes nothing.
        net = Net(fault=lambda call, images: fault(call, images * (0.5 + draw())))
        igo_timm.train(net, toy_images, output=tmp_path / folder, resume="auto", **QUICK)

    run("whole")
    with pytest.raises(Interrupted):
        run("parts", signal_at(17, signal.SIGTERM))
    run("parts")
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_a_checkpoint_of_another_plan_is_refused(toy_images, tmp_path):
    stop_early(toy_images, tmp_path / "run")
    stop_early(toy_images, tmp_path / "other", method="lr")
    shutil.rmtree(tmp_path / "run" / "checkpoints")
    shutil.copytree(tmp_path / "other" / "checkpoints", tmp_path / "run" / "checkpoints")
    with pytest.raises(IGOError, match="method was lr, now lr_batch"):
        train_net(toy_images, tmp_path / "run", resume="auto")


def test_a_checkpoint_without_a_plan_is_held_to_that_of_its_config(toy_images, tmp_path):
    stop_early(toy_images, tmp_path)
    state = load_checkpoint(tmp_path)
    del state["igo"]
    save_checkpoint(tmp_path, 99, state)
    config = json.loads((tmp_path / "config.json").read_text())
    config["settings"]["lr"] = 0.2
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(IGOError, match=r"lr .*was 0.05, now 0.2"):
        igo_timm.train(Net(), resume=tmp_path)


def test_a_finished_run_is_reported_with_its_weights(toy_images, tmp_path):
    first = train_net(toy_images, tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    net = Net(fault=lambda *_: pytest.fail("a finished run trained"))
    assert igo_timm.train(net, toy_images, output=tmp_path, resume="auto", **QUICK) == first
    torch.testing.assert_close(dict(net.state_dict()), weights(tmp_path), rtol=0, atol=0)


def test_a_signal_in_the_last_update_stops_the_caller_of_a_finished_run(toy_images, tmp_path):
    one_update = {"epochs": 1, "batch_size": 103, "method": "constant"}
    with pytest.raises(Interrupted, match="is finished"):
        train_net(toy_images, tmp_path / "stopped", signal=(1, signal.SIGTERM), **one_update)
    train_net(toy_images, tmp_path / "whole", **one_update)
    assert_same_run(tmp_path / "stopped", tmp_path / "whole")


def test_a_folder_supplies_the_settings(toy_images, tmp_path):
    stop_early(toy_images, tmp_path / "parts", method="lr", seed=3, target_shape=[1, 0.5])
    igo_timm.train(Net(), resume=tmp_path / "parts")
    train_net(toy_images, tmp_path / "whole", method="lr", seed=3, target_shape=[1, 0.5])
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_changed_settings_or_data_are_refused(toy_images, tmp_path):
    run = tmp_path / "run"
    stop_early(toy_images, run)
    with pytest.raises(IGOError, match=r"lr was 0.05 and is now 0.2; epochs was 3 and is now 4"):
        train_net(toy_images, run, resume="auto", lr=0.2, epochs=4)
    with pytest.raises(IGOError, match="precision was 'fp32' and is now 'bf16'"):
        train_net(toy_images, run, resume="auto", precision="bf16")
    with pytest.raises(IGOError, match="fingerprint was"):
        train_net(write_images(tmp_path / "other", seed=1), run, resume="auto")
    splits = datasets.load_from_disk(toy_images)
    with pytest.raises(IGOError, match="eval_fingerprint was"):
        train_net(datasets.DatasetDict(splits | {"test": splits["train"].take(TEST)}), run, resume="auto")
    moved = shutil.copytree(toy_images, tmp_path / "moved")
    assert len(train_net(moved, run, resume="auto").metrics) == 3


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        (".safetensors", flip_last_byte),
        (".safetensors", Path.unlink),
        (".json", lambda path: path.write_text("")),
        (".json", lambda path: path.write_text(path.read_text().replace("0.9", "0.8"))),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(toy_images, tmp_path, suffix, damage):
    train_net(toy_images, tmp_path / "whole")
    stop_early(toy_images, tmp_path / "parts")
    damage(max((tmp_path / "parts" / "checkpoints").glob(f"*{suffix}")))
    with pytest.warns(UserWarning, match="damaged checkpoint"):
        train_net(toy_images, tmp_path / "parts", resume="auto")
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_a_run_without_a_whole_checkpoint_is_not_restarted(toy_images, tmp_path):
    stop_early(toy_images, tmp_path)
    for path in (tmp_path / "checkpoints").glob("*.safetensors"):
        flip_last_byte(path)
    with pytest.warns(UserWarning, match="damaged"), pytest.raises(IGOError, match="every checkpoint"):
        train_net(toy_images, tmp_path, resume="auto")
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(IGOError, match="checkpoints are gone"):
        train_net(toy_images, tmp_path, resume="auto")


def test_a_newer_format_is_refused(toy_images, tmp_path):
    stop_early(toy_images, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"format_version": 99}))
    with pytest.raises(IGOError, match="format 99"):
        train_net(toy_images, tmp_path, resume="auto")


def train_until_writes_fail(data, folder):
    def fault(call, images):
        if call == 30:
            resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
        return images

    igo_timm.train(Net(fault=fault), data, output=folder, **QUICK)


def test_a_full_disk_leaves_the_last_checkpoint_whole(toy_images, tmp_path):
    run, log = tmp_path / "parts", tmp_path / "log"
    assert finish(start(train_until_writes_fail, toy_images, run, log=log)) == [2]
    assert "error: cannot write" in log.read_text()
    assert len(list((run / "checkpoints").iterdir())) == 2
    train_net(toy_images, run, resume="auto")
    train_net(toy_images, tmp_path / "whole")
    assert_same_weights(run, tmp_path / "whole", 1e-13)


def test_a_second_process_on_the_folder_is_refused(toy_images, tmp_path):
    with lock_folder(tmp_path / "run"):
        process = start(train_net, toy_images, tmp_path / "run", resume="auto", log=tmp_path / "log")
        assert finish(process) == [2]
    assert "another process is training" in (tmp_path / "log").read_text()
