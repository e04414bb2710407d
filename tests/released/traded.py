"""A traded AdamW run in each of the four kinds of loop, saved after its batch has grown past four times.

Each function makes the whole run, or with `stored` goes on from that folder's copy, and returns the samples
of each update. As a program, this records commit b368ec9, checked out as record.py describes.
"""

import contextlib
import json
import logging
import runpy
import shutil
import sys
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import igo_timm
from tests.released import cases
from tests.released.record import UNREAD, scratch

FOLDER = Path(__file__).resolve().with_name("b368ec9")
LR, DECAY, BETAS = 0.01, 0.1, (0.9, 0.99)


def train(stored=None, stop_after=None):
    settings = cases.QUICK | {
        "opt": "igo_adamw",
        "lr": LR,
        "weight_decay": DECAY,
        "opt_kwargs": {"betas": BETAS},
    }
    settings |= {"sched": "cosine", "sched_kwargs": {"step_on_epochs": False}, "batch_size": 3}
    if stored:
        shutil.copytree(stored / "train", "train")
        settings = {"resume": "train"}
    with cases.watching(stop_after) as updates, contextlib.suppress(*[igo_timm.IGOError] * bool(stop_after)):
        igo_timm.train("released_net", cases.image_data(), output="train", **settings)
    return [size for size, *_ in updates]


def timm_script(stored=None, opt="igo_adamw"):
    cases.write_images()
    flags = f"{cases.SCRIPT_FLAGS} --opt {opt} --lr {LR} --weight-decay {DECAY} --opt-betas 0.9 0.99"
    flags += " -b 2 --grad-accum-steps 1 --epochs 10 --warmup-epochs 1"
    flags += " --checkpoint-hist 20 --experiment timm_script"
    resume = ["--resume", str(stored / "timm_script/checkpoint-7.pth.tar")] if stored else []
    with (
        mock.patch.object(sys, "argv", [cases.SCRIPT, *flags.split(), *resume]),
        mock.patch.multiple(logging.root, handlers=[], level=logging.root.level),
        cases.watching() as updates,
    ):
        runpy.run_path(cases.SCRIPT, run_name="__main__")
    return [size for size, *_ in updates]


def igo_trainer(stored=None):
    from transformers import TrainingArguments

    samples = [{"images": x, "labels": y} for x, y in zip(*cases.tensors(103), strict=True)]
    args = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False}
    args |= {
        "learning_rate": LR,
        "weight_decay": DECAY,
        "adam_beta2": BETAS[1],
        "lr_scheduler_type": "cosine",
    }
    args |= {"per_device_train_batch_size": 2, "num_train_epochs": 2, "save_steps": 80}
    trainer = igo_timm.IGOTrainer(
        model=cases.seeded(cases.Classifier, jitter=0),
        args=TrainingArguments("igo_trainer", **args),
        train_dataset=samples,
        igo=igo_timm.IGOConfig(method="trade"),
    )
    with cases.watching() as updates:
        trainer.train(stored and str(next((stored / "igo_trainer").iterdir())))
    return [size for size, *_ in updates]


def own_loop(stored=None):
    model = cases.seeded(cases.Net)
    optimizer = torch.optim.AdamW(model.parameters(), LR, BETAS, weight_decay=DECAY)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 * 52)
    data = DataLoader(TensorDataset(*cases.tensors(103)), 2, shuffle=True)
    loader = igo_timm.IGOLoader(data, optimizer, epochs=2, schedule=scheduler, schedule_steps="update")
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    for name, state in torch.load(stored / "own_loop.pt", weights_only=True).items() if stored else ():
        parts[name].load_state_dict(state)
    with cases.watching() as updates:
        for _ in range(loader.epoch, 2):
            for update in loader:
                for (images, labels), weight in update:
                    (weight * nn.functional.cross_entropy(model(images), labels)).backward()
                optimizer.step()
                optimizer.zero_grad()
                if update.start < 160:
                    torch.save({name: part.state_dict() for name, part in parts.items()}, "own_loop.pt")
    return [size for size, *_ in updates]


def record():
    """Keep each run's checkpoint, and what the release made of the rest of the run from there."""
    FOLDER.mkdir()
    with scratch():
        updates = len(train())
        shutil.rmtree("train")
        train(stop_after=updates - 4)
        timm_script(), igo_trainer(), own_loop()
        shutil.copytree("train", FOLDER / "train", ignore=UNREAD)
        first = min(Path("igo_trainer").iterdir())
        shutil.copytree(first, FOLDER / first)
        (FOLDER / "timm_script").mkdir()
        for file in ("timm_script/checkpoint-7.pth.tar", "own_loop.pt"):
            shutil.copy(file, FOLDER / file)
    rest = {}
    for run in (train, timm_script, igo_trainer, own_loop):
        with scratch():
            rest[run.__name__] = run(FOLDER)
    (FOLDER / "rest.json").write_text(json.dumps(rest) + "\n")


if __name__ == "__main__":
    record()
