import copy
import os
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.checkpoint import checkpoint

import igo_timm
from igo_timm.trainer._folder import read_metrics
from tests.processes import free_port
from tests.trainer.toys import (
    QUICK,
    TEST,
    TRAIN,
    assert_same_weights,
    finish,
    start,
    start_ranks,
    train_net,
    untimed,
)

UNEVEN = {"micro_batch_size": 3, "weight_decay": 1e-3, "clip_grad": 1.0}


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [(2, {}), (3, {"batch_size": 1, "lr": 0.005, "val_num_samples": 2}), (2, {"data_path": "disk"})],
    ids=["uneven", "empty shares", "disk"],
)
def test_several_processes_equal_one(toy_images, tmp_path, ranks, settings):
    alone = train_net(toy_images, tmp_path / "one", **UNEVEN, **settings)
    assert (
        finish(*start_ranks(ranks, train_net, toy_images, tmp_path / "many", **UNEVEN, **settings))
        == [0] * ranks
    )
    assert_same_weights(tmp_path / "many", tmp_path / "one", 1e-12)
    for row, expected in zip(untimed(read_metrics(tmp_path / "many")), untimed(alone.metrics), strict=True):
        assert row == pytest.approx(expected, rel=1e-5)


class Moody(nn.Module):
    """Only bright images reach `rare`, and `middle` is under a re-entrant checkpoint."""

    def __init__(self):
        super().__init__()
        self.first, self.middle, self.rare = nn.Linear(192, 3), nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, images):
        logits = self.first(images.flatten(1))
        if logits.requires_grad:
            logits = checkpoint(self.middle, logits, use_reentrant=True)
        bright = images.flatten(1).mean(1, keepdim=True) > 0.15
        return logits + bright * self.rare(logits) if bright.any() else logits


def model_of(kind):
    torch.manual_seed(0)
    if kind == "moody":
        return Moody().double()
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(144, 3))
    if kind == "library with an unused part":
        model[0].unused = nn.Parameter(torch.ones(2, 2))
    return model if kind == "float" else model.double()


def train_kind(kind, data, folder, **settings):
    return igo_timm.train(model_of(kind), data, output=folder, **(QUICK | UNEVEN | settings))


@pytest.mark.parametrize("kind", ["library", "library with an unused part", "moody"])
def test_either_exchange_is_exact_with_empty_and_uneven_shares(toy_images, tmp_path, monkeypatch, kind):
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4")
    settings = {"batch_size": 2, "micro_batch_size": 1, "lr": 0.01, "clip_grad": None, "measure_every": 1}
    if kind == "moody":
        del settings["measure_every"]
    train_kind(kind, toy_images, tmp_path / "one", **settings)
    assert finish(*start_ranks(3, train_kind, kind, toy_images, tmp_path / "many", **settings)) == [0] * 3
    assert_same_weights(tmp_path / "many", tmp_path / "one", 1e-11)


def train_with_a_meddling_callback(data, folder):
    def meddle(_, model):
        Accelerator(cpu=True, gradient_accumulation_steps=4)
        model(torch.ones(1, 3, 8, 8, dtype=torch.float64)).sum().backward()
        model.zero_grad()

    train_kind("moody", data, folder, on_update=meddle)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_callbacks_own_accelerator_and_backward_pass_change_nothing(toy_images, tmp_path, ranks):
    train_kind("moody", toy_images, tmp_path / "plain")
    meddling = (train_with_a_meddling_callback, toy_images, tmp_path / "run")
    assert finish(*start_ranks(ranks, *meddling) if ranks > 1 else [start(*meddling)]) == [0] * ranks
    assert_same_weights(tmp_path / "run", tmp_path / "plain", 1e-12)


def watch_exchanges(kind, data, folder):
    """For each exchange, whether a pass on images carried it."""
    prepare, carried, batches = Accelerator.prepare, [], []

    def exchange(group, bucket):
        carried.append(batches[-1] is not None)
        return allreduce_hook(group, bucket)

    def watching(accelerator, module, **options):
        module.register_forward_pre_hook(lambda _, inputs: batches.extend(inputs))
        prepared = prepare(accelerator, module, **options)
        # As on a GPU, where DDP moves the inputs first, and so needs some.
        prepared.device_ids, prepared.use_side_stream_for_tensor_copies = [0], False
        prepared.register_comm_hook(None, exchange)
        return prepared

    Accelerator.prepare = watching
    updates = sum(row["updates"] for row in train_kind(kind, data, folder, micro_batch_size=2).metrics)
    assert carried == [False] * 2 + [kind == "library"] * updates


@pytest.mark.parametrize("kind", ["library", "moody"])
def test_an_update_has_one_exchange_which_overlaps_a_library_model(toy_images, tmp_path, kind):
    assert finish(*start_ranks(2, watch_exchanges, kind, toy_images, tmp_path)) == [0, 0]


def train_convnet(data, folder, stop_at=None, **settings):
    def stop(values, _):
        return values["updates"] == stop_at

    igo_timm.train(
        "convnet_cifar", data, output=folder, on_update=stop, **(QUICK | {"batch_size": 18} | settings)
    )


def test_three_overlapping_processes_resume_to_the_bit(toy_images, tmp_path):
    for name, settings in (("whole", {}), ("parts", {"stop_at": 5}), ("parts", {"resume": "auto"})):
        assert finish(*start_ranks(3, train_convnet, toy_images, tmp_path / name, **settings)) == [0] * 3
    assert_same_weights(tmp_path / "parts", tmp_path / "whole")


def test_fp16_scales_alike_on_a_process_with_no_share(toy_images, tmp_path):
    settings = {"precision": "fp16", "batch_size": 2, "micro_batch_size": 1, "lr": 0.002, "epochs": 1}
    train_kind("float", toy_images, tmp_path / "one", **settings)
    assert finish(*start_ranks(3, train_kind, "float", toy_images, tmp_path / "many", **settings)) == [0] * 3
    # Three times the loss overflows one halving or two sooner, and each of those skips an update.
    assert read_metrics(tmp_path / "many")[0]["skipped_updates"] < 8
    assert_same_weights(tmp_path / "many", tmp_path / "one", 1e-2)


def test_two_ranks_resume_exactly_after_a_signal_to_one(toy_images, tmp_path):
    def run(name, **settings):
        return finish(*start_ranks(2, train_net, toy_images, tmp_path / name, stateful=True, **settings))

    assert run("whole") == [0, 0]
    assert run("parts", signal=(25, signal.SIGTERM, "1")) == [130, 130]
    assert run("parts", resume="auto") == [0, 0]
    assert_same_weights(tmp_path / "parts", tmp_path / "whole")
    assert untimed(read_metrics(tmp_path / "parts")) == untimed(read_metrics(tmp_path / "whole"))


def test_one_process_continues_a_run_that_a_dead_rank_ended(toy_images, tmp_path):
    run = tmp_path / "parts"
    ranks = start_ranks(2, train_net, toy_images, run, checkpoint_updates=3, signal=(25, signal.SIGKILL, "1"))
    assert finish(*ranks) == [1, -9]
    train_net(toy_images, run, resume="auto", micro_batch_size=7)
    train_net(toy_images, tmp_path / "whole")
    assert_same_weights(run, tmp_path / "whole", 1e-12)


def test_a_refusal_on_the_main_process_reaches_every_rank(toy_images, tmp_path):
    (tmp_path / "metrics.jsonl").touch()
    assert finish(*start_ranks(2, train_net, toy_images, tmp_path)) == [2, 2]


def step_sharded():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2,))
    for cls, options in ((igo_timm.SHB, {}), (igo_timm.QHM, {}), (igo_timm.QHM, {"variant": "ma_yarats"})):
        torch.manual_seed(0)
        plain, inputs = nn.Linear(5, 3).double(), torch.randn(4, 5, dtype=torch.float64)
        sharded = fully_shard(copy.deepcopy(plain), mesh=mesh)
        for model, rows in ((plain, inputs), (sharded, inputs.chunk(2)[dist.get_rank()])):
            optimizer = cls(model.parameters(), weight_decay=0.01, **options)
            for momentum in (0.9, 0.0, 0.5):
                optimizer.param_groups[0]["momentum"] = momentum
                model(rows).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        torch.testing.assert_close(sharded.weight.full_tensor(), plain.weight, rtol=0, atol=1e-14)


def test_the_optimizers_step_on_sharded_parameters():
    assert finish(*start_ranks(2, step_sharded)) == [0, 0]


def test_accelerate_launches_two_machines_that_share_no_folder(toy_images, tmp_path):
    port = free_port()
    machines = []
    for rank in range(2):
        (tmp_path / str(rank)).mkdir()
        command = (
            f"-m accelerate.commands.launch --multi_gpu --num_processes 2 --num_machines 2 "
            f"--machine_rank {rank} "
            f"--main_process_ip 127.0.0.1 --main_process_port {port} -m igo_timm train --model convnet_cifar "
            "--epochs 2 --batch-size 16 --output run --dataset"
        )
        machines.append(
            subprocess.Popen(
                [sys.executable, *command.split(), toy_images],
                cwd=tmp_path / str(rank),
                env=os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
                stderr=subprocess.PIPE,
                text=True,
            )
        )
    try:
        logs = [machine.communicate(timeout=240)[1] for machine in machines]
    finally:
        for machine in machines:
            machine.terminate()
    assert [machine.returncode for machine in machines] == [0, 0], logs
    assert "on 2 × cpu" in logs[0]
    assert "Epoch" not in logs[1]
    assert [(row["samples"], row["eval_samples"]) for row in read_metrics(tmp_path / "0" / "run")] == [
        (TRAIN, TEST)
    ] * 2
    assert not list((tmp_path / "1").iterdir())
