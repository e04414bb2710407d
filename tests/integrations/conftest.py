import gc
import logging
import os
import runpy
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from timm.optim import Lookahead
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests.integrations.timm_kit import rates_used, typed

SCRIPT = os.environ.get("IGO_TIMM_TRAIN_SCRIPT", "")


@pytest.fixture(autouse=True)
def _quick_collections():
    """Every Trainer run collects garbage, and walking the imported modules takes longer than these runs."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def script_command(tmp_path_factory):
    if not SCRIPT:
        pytest.skip("IGO_TIMM_TRAIN_SCRIPT does not name timm's train.py")
    folder = tmp_path_factory.mktemp("script")
    pixels = np.random.default_rng(0)
    for split, count in (("train", 92), ("validation", 8)):
        for index in range(count):
            path = folder / split / str(index % 2) / f"{index}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(path)
    flags = "--model convnet_cifar --num-classes 5 --img-size 16 --device cpu -j 1 -b 4 --grad-accum-steps 2"
    return [SCRIPT, "--data-dir", str(folder), "--epochs", "6", "--experiment", "run", *flags.split()]


@pytest.fixture(scope="session")
def train_script_in(script_command):
    """Runs the script here, into a folder, and gives each update's epoch, top lr, momentum and samples."""

    def run(folder, flags):
        updates, seen = [], [0]

        def count(module, inputs):
            if module.training and type(module).__name__ == "ConvNet":
                seen[0] += len(inputs[0])

        def record(optimizer, *_):
            if isinstance(optimizer, Lookahead):  # The optimizer inside it comes here too.
                return
            top = max(optimizer.param_groups, key=lambda group: group["lr"])
            done = sum(update[3] for update in updates)
            updates.append((done // 92, max(rates_used(optimizer)), top.get("momentum"), seen[0] - done))

        with (
            pytest.MonkeyPatch.context() as patch,
            register_optimizer_step_pre_hook(record),
            torch.nn.modules.module.register_module_forward_pre_hook(count),
        ):
            patch.setattr(sys, "argv", [*script_command, "--output", str(folder), *typed(flags)])
            patch.setattr(logging.root, "handlers", [])
            patch.setattr(logging.root, "level", logging.root.level)
            runpy.run_path(SCRIPT, run_name="__main__")
        return updates

    return run


@pytest.fixture
def train_script(train_script_in, tmp_path):
    """The same, into the test's own folder."""
    return lambda flags, output="first": train_script_in(tmp_path / output, flags)
