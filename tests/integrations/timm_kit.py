"""timm's real train.py, run in this process on a tiny float64 model and batches that a plain loop can repeat.

As a program, it runs the script on two gloo processes: FOLDER FLAGS.
"""

import argparse
import functools
import logging
import os
import re
import socket
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import timm
import torch
from timm.optim import Lookahead
from timm.utils import ModelEmaV3
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import igo_timm  # noqa: F401

SCRIPT = os.environ.get("IGO_TIMM_TRAIN_SCRIPT", "")
FLAGS = "--device cpu -b 4 --img-size 2 --num-classes 3 --smoothing 0 --val-split= --checkpoint-hist 20"
# What later scripts do: a short last window changes the loss's divisor, and not where updates fall.
MENDING = (
    (
        "if batch_idx >= last_batch_idx_to_accum:\n            accum_steps = last_accum_steps",
        "batch_accum_steps = accum_steps if batch_idx < last_batch_idx_to_accum else last_accum_steps",
    ),
    ("_loss /= accum_steps", "_loss /= batch_accum_steps"),
)
# The script hands DDP its device, and torch refuses a CPU there.
DDP_ON_CPU = ("device_ids=[device]", "device_ids=None")


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(12, 6).double(), nn.Linear(6, 3).double()
        self.pretrained_cfg, self.seen = {}, 0

    def group_matcher(self, coarse=False):
        return {"stem": "^stem", "blocks": "^head"}

    def forward(self, images):
        self.seen += len(images)
        return self.head(self.stem(images.flatten(1).double()).tanh())


def new_model():
    torch.manual_seed(0)
    return Tiny()


def epoch_data(epoch, samples):
    images = torch.randn(samples, 3, 2, 2, generator=torch.Generator().manual_seed(epoch)).double()
    return images, images.mean((2, 3)).argmax(1)


class Loader:
    """The script's own loader shuffles by a generator that its checkpoints leave out."""

    batch_sampler = sampler = None

    def __init__(self, samples, batch_size):
        self.dataset, self.samples, self.batch_size = self, samples, batch_size
        self.rank, self.ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.samples // (self.batch_size * self.ranks)

    def __iter__(self):
        images, labels = (each.split(self.batch_size) for each in epoch_data(self.epoch, self.samples))
        return iter(list(zip(images, labels, strict=True))[self.rank :: self.ranks][: len(self)])


@functools.cache
def compiled_script(*edits):
    source = Path(SCRIPT).read_text()
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return compile(source, SCRIPT, "exec")


def script_names(*edits):
    names = {"__name__": "train"}
    exec(compiled_script(*edits), names)
    return names


def typed(flags):
    """timm 1.0.29 reads a batch schedule only in quotes, as docs/batch-schedule.md says."""
    quoted = re.sub(r"(?<=batch_schedule=)\S+", r"'\g<0>'", flags)
    return (quoted if timm.__version__ == "1.0.29" else flags).split()


def rates_used(optimizer):
    """For a global hook, which runs before ours rescales."""
    rescaling = vars(optimizer).get("_igo_rescaling")
    return [
        group["lr"] * (rescaling.rate_factor(group) if rescaling else 1) for group in optimizer.param_groups
    ]


def run_real(flags, output, samples=96, edits=(), **replaced):
    """Each update's samples and groups, each decay of the EMA, and the last checkpoint."""
    model, updates, decays = new_model(), [], []
    script = script_names(*edits)
    script["create_model"] = lambda *_, **__: model
    script["create_dataset"] = lambda *_, **__: None
    script["create_loader"] = lambda _, batch_size, **__: Loader(samples, batch_size)
    script |= replaced

    def record(optimizer, *_):
        if not isinstance(optimizer, Lookahead):  # The optimizer inside it comes here too.
            pairs = zip(optimizer.param_groups, rates_used(optimizer), strict=True)
            groups = [dict(group, params=None, lr=lr) for group, lr in pairs]
            updates.append(SimpleNamespace(size=model.seen, groups=groups, optimizer=optimizer))
            model.seen = 0

    def record_decay(ema, source, decay, apply_update=ModelEmaV3.apply_update_):
        decays.append(decay)
        apply_update(ema, source, decay)

    argv = [SCRIPT, *FLAGS.split(), "--output", str(output.parent), "--experiment", output.name]
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(sys, "argv", [*argv, *typed(flags)]))
        stack.enter_context(mock.patch("timm.utils.setup_default_logging"))
        stack.enter_context(mock.patch.object(ModelEmaV3, "apply_update_", record_decay))
        stack.enter_context(register_optimizer_step_pre_hook(record))
        script["main"]()
    return SimpleNamespace(
        updates=updates,
        sizes=[update.size for update in updates],
        rates=[[group["lr"] for group in update.groups] for update in updates],
        decays=decays,
        weights=model.state_dict(),
    )


def load(path):
    with torch.serialization.safe_globals([argparse.Namespace]):
        return torch.load(path, weights_only=True)


class Images(torch.utils.data.Dataset):
    """For timm's own loader, which gives each process its share."""

    def __len__(self):
        return 191

    def __getitem__(self, index):
        return torch.full((3, 2, 2), index, dtype=torch.uint8), index % 3


def run_rank(rank, ports, folder, flags):
    from timm.data import create_loader

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    own_loader = {"create_dataset": lambda *_, **__: Images(), "create_loader": create_loader}
    for name, port, replaced in zip(("repeatable", "own"), ports, ({}, own_loader), strict=True):
        os.environ["MASTER_PORT"] = str(port)
        run = run_real(flags, folder / name, edits=[DDP_ON_CPU], **replaced)
        torch.save([run.sizes, run.rates, run.decays, run.weights], folder / f"{name}-{rank}.pt")


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as two:
        free = [each.getsockname()[1] for each in (one, two)]
    script_names()  # Its imports, once for both.
    arguments = (free, Path(sys.argv[1]), sys.argv[2])
    torch.multiprocessing.start_processes(run_rank, arguments, nprocs=2, start_method="fork")
