"""Small data and models, and real processes that start quickly."""

import multiprocessing
import os
import sys
from pathlib import Path

import datasets
import numpy as np
import safetensors.torch
import torch
from PIL import Image
from torch import nn

import igo_timm
from igo_timm.cli._support import run_command
from tests.processes import rank_environments

TRAIN, TEST = 103, 31  # Primes, so that nothing divides them.
QUICK = {"epochs": 3, "batch_size": 9, "lr": 0.05, "progress": False}


def write_images(folder, train=TRAIN, seed=0):
    random = np.random.default_rng(seed)
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=list("abc"))})

    def split(count):
        labels = np.arange(count) % 3
        pixels = random.integers(0, 160, (count, 8, 8, 3)) + 90 * np.eye(3, dtype=int)[labels, None, None]
        images = [Image.fromarray(image.astype(np.uint8)) for image in pixels]
        return datasets.Dataset.from_dict({"image": images, "label": labels}, features)

    datasets.DatasetDict(train=split(train), test=split(TEST)).save_to_disk(folder)
    return str(folder)


class Net(nn.Module):
    """`stateful` adds BatchNorm and dropout. `fault(call)` runs before each training pass."""

    def __init__(self, stateful=False, fault=None, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        middle = [nn.BatchNorm2d(4), nn.Dropout(0.3)] if stateful else []
        self.layers = nn.Sequential(nn.Conv2d(3, 4, 3), *middle, nn.Tanh(), nn.Flatten(), nn.Linear(144, 3))
        self.unused = nn.Parameter(torch.ones(2, 2))
        self.fault, self.calls = fault, 0
        if not stateful:
            self.double()

    def forward(self, images):
        if self.training and self.fault:
            self.calls += 1
            images = self.fault(self.calls, images)
        return self.layers(images)


def signal_at(call, number, rank="0"):
    def fault(calls, images):
        if calls == call and os.environ.get("RANK", "0") == rank:
            os.kill(os.getpid(), number)
        return images

    return fault


def train_net(data, output, stateful=False, signal=None, **settings):
    # Each rank starts from other weights, as unseeded user code would.
    net = Net(stateful, signal and signal_at(*signal), seed=int(os.environ.get("RANK", 0)))
    return igo_timm.train(net, data, output=output, **(QUICK | settings))


def weights(run, name="model"):
    return safetensors.torch.load_file(Path(run, name, "model.safetensors"))


def assert_same_weights(run, other, tolerance=0.0):
    torch.testing.assert_close(weights(run), weights(other), rtol=0, atol=tolerance)


def untimed(rows):
    return [{name: value for name, value in row.items() if name != "seconds"} for row in rows]


def start(function, *args, environment=None, log=None, **kwargs):
    """Run `function` as a command would, in a process forked from one that has imported everything."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["igo_timm.trainer._train", "igo_timm.report._figures"])
    process = context.Process(
        target=_child, args=(function, args, kwargs, os.environ | (environment or {}), log)
    )
    process.start()
    return process


def start_ranks(count, function, *args, **kwargs):
    environments = rank_environments(count)
    return [start(function, *args, environment=environment, **kwargs) for environment in environments]


def finish(*processes):
    for process in processes:
        process.join(120)
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return codes


def _child(function, args, kwargs, environment, log):
    os.environ.update(environment, OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    datasets.config.HF_DATASETS_CACHE = Path(environment["HF_DATASETS_CACHE"])
    torch.set_num_threads(1)
    multiprocessing.set_start_method(None, force=True)  # Loader workers start as they would from a shell.
    if log:
        sys.stderr = Path(log).open("a", buffering=1)  # noqa: SIM115
    sys.exit(run_command(lambda: function(*args, **kwargs)))
