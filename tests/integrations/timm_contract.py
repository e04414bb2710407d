"""A small loop that treats timm's factories as train.py does, in the same order, faults included."""

import argparse
import io
from types import SimpleNamespace
from typing import NamedTuple

import timm.optim
import timm.scheduler
import torch
from timm.utils import ModelEmaV3

import igo_timm  # noqa: F401

DEFAULTS = {
    "opt": "igo_shb",
    "opt_kwargs": {},
    "lr": 0.1,
    "momentum": 0.9,
    "weight_decay": 2e-5,
    "sched": "cosine",
    "sched_on_updates": False,
    "epochs": 6,
    "warmup_epochs": 0,
    "warmup_lr": 1e-5,
    "lr_cycle_decay": 0.5,
    "batch_size": 4,
    "grad_accum_steps": 2,
    "world_size": 1,
    "rank": 0,
    "model_ema": False,
    "model_ema_warmup": False,
    "resume": "",
    "no_resume_opt": False,
    "lr_base_size": 256,
    "recovery_interval": 0,
    "device_modules": None,
}


class Update(NamedTuple):
    epoch: int
    lr: float
    momentum: float | None
    steps: int
    ema_decay: float | None


def script_args(**flags):
    return argparse.Namespace(**DEFAULTS | flags)


def run_script(micro_batches=24, **flags):
    """`resume` is one of an earlier run's `checkpoints`."""
    resume = flags.pop("resume", None)
    args = script_args(resume="last.pth.tar" if resume else "", **flags)
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 1).double()
    loader_train = list(torch.randn(micro_batches, args.batch_size, 3, dtype=torch.float64))
    optimizer = timm.optim.create_optimizer_v2(model, **timm.optim.optimizer_kwargs(args), **args.opt_kwargs)
    start_epoch = 0
    if resume:
        saved = load(resume)
        model.load_state_dict(saved["model"])
        if not args.no_resume_opt:
            optimizer.load_state_dict(saved["optimizer"])
        start_epoch = saved["epoch"] + 1
    model_ema = ModelEmaV3(model, decay=0.99, use_warmup=args.model_ema_warmup) if args.model_ema else None

    per_epoch = -(-len(loader_train) // args.grad_accum_steps)
    options = timm.scheduler.scheduler_kwargs(args, decreasing_metric=False)
    scheduler, epochs = timm.scheduler.create_scheduler_v2(optimizer, **options, updates_per_epoch=per_epoch)
    if start_epoch and args.sched_on_updates:
        scheduler.step_update(start_epoch * per_epoch)
    elif start_epoch:
        scheduler.step(start_epoch)

    updates, checkpoints = [], []
    for epoch in range(start_epoch, epochs):
        steps = args.grad_accum_steps
        count = epoch * -(-len(loader_train) // steps)
        for window in windows(loader_train, steps):
            for inputs in window:
                ((model(inputs) - inputs.sum(1, keepdim=True)).square().mean() / (10 * steps)).backward()
            optimizer.step()
            optimizer.zero_grad()
            count += 1
            group = optimizer.param_groups[-1]
            decay = model_ema.get_decay(count) if model_ema else None
            updates.append(Update(epoch, group["lr"], group.get("momentum"), steps, decay))
            scheduler.step_update(num_updates=count, metric=1.0)
        file = io.BytesIO()
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state | {"epoch": epoch, "args": args}, file)
        checkpoints.append(file.getvalue())
        scheduler.step(epoch + 1, 1.0)
    return SimpleNamespace(updates=updates, checkpoints=checkpoints, model=model, args=args)


def windows(loader, steps):
    """A short last window of several micro-batches is cut in two, as the script can cut it."""
    cut = [loader[start : start + steps] for start in range(0, len(loader), steps)]
    if 1 < len(cut[-1]) < steps:
        cut[-1:] = [cut[-1][:-1], cut[-1][-1:]]
    return cut


def load(checkpoint):
    with torch.serialization.safe_globals([argparse.Namespace]):
        return torch.load(io.BytesIO(checkpoint), weights_only=True)
