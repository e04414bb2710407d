"""Small programs that a user of a release could have written: they use only public names and flags.

Each works in the current directory, so that what it stores holds no path, and returns plain values.
"""

import contextlib
import io
import json
import logging
import os
import runpy
import signal
import sys
from pathlib import Path
from unittest import mock

import datasets
import numpy as np
import safetensors.torch
import torch
from PIL import Image
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import igo_timm
from igo_timm import QHM, SHB, IGOConfig, IGOScheduler

SCRIPT = os.environ.get("IGO_TIMM_TRAIN_SCRIPT") and str(Path(os.environ["IGO_TIMM_TRAIN_SCRIPT"]).resolve())
SIDE = 6


def uniform(*shape):
    """Unlike torch's normal and Bernoulli draws, these are the same on every CPU."""
    return torch.rand(*shape, dtype=torch.float64) - 0.5


class Net(nn.Module):
    """Smooth and in float64, so that rounding stays small. `jitter` draws at random, as dropout does."""

    def __init__(self, num_classes=3, in_chans=3, jitter=0.0, **_):
        super().__init__()
        self.num_classes, self.num_features, self.jitter = num_classes, 8, jitter
        self.stem = nn.Parameter(uniform(2, in_chans, 3, 3))
        self.head = nn.Parameter(uniform(num_classes, 8))
        self.bias = nn.Parameter(uniform(num_classes))

    def forward(self, images):
        features = nn.functional.conv2d(images.double(), self.stem, stride=3).tanh().flatten(1)
        if self.training and self.jitter:
            features = features + self.jitter * uniform(*features.shape)
        return features @ self.head.T + self.bias


default_cfgs = generate_default_cfgs({"released_net": {"input_size": (3, SIDE, SIDE), "crop_pct": 1.0}})


@register_model
def released_net(pretrained=False, **kwargs):
    return build_model_with_cfg(Net, "released_net", pretrained, **kwargs)


def seeded(model, **kwargs):
    torch.manual_seed(0)
    return model(**kwargs)


def pictures(count, seed=0):
    labels = np.arange(count) % 3
    noise = np.random.RandomState(seed).randint(0, 160, (count, SIDE, SIDE, 3))
    return (noise + 90 * np.eye(3, dtype=int)[labels, None, None]).astype(np.uint8), labels


def tensors(count):
    pixels, labels = pictures(count)
    return torch.from_numpy(pixels / 255 - 0.5).permute(0, 3, 1, 2), torch.from_numpy(labels)


def flat(state):
    return {name: tensor.flatten().tolist() for name, tensor in state.items()}


@contextlib.contextmanager
def watching(stop_after=None):
    """Yields a list that gains each update's samples, lr and momentum."""
    updates, seen = [], []

    def count(module, inputs):
        if isinstance(module, Net) and module.training and torch.is_grad_enabled():
            seen.append(len(inputs[0]))

    def record(optimizer, *_):
        if seen:  # One optimizer may step another.
            group = optimizer.param_groups[-1]
            updates.append([sum(seen), float(group["lr"]), group.get("momentum")])
            seen.clear()
            if len(updates) == stop_after:
                signal.raise_signal(signal.SIGTERM)

    with register_optimizer_step_post_hook(record), nn.modules.module.register_module_forward_pre_hook(count):
        yield updates


def printed(function):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            function()
        except SystemExit as stop:
            if stop.code:
                raise
    return output.getvalue()


def command(flags):
    with mock.patch.object(sys, "argv", ["igo-timm", *flags.split()]):
        return printed(lambda: runpy.run_module("igo_timm", run_name="__main__"))


# Plans

METHODS = ("constant", "lr", "momentum", "lr_batch", "momentum_batch", "lr_momentum", "batch")
SIX = {"epochs": 6, "batch_size": 32}
PLANS = [
    *(
        SIX | {"method": method, "target_shape": shape} | ({"momentum": 0} if method == "batch" else {})
        for method in METHODS
        for shape in ((None,) if method == "constant" else (None, "cosine", "hold", "1,0.5,0.1"))
    ),
    *(
        SIX | {"method": method, "batch_shape": shape, "max_batch_size": 100, "ramp": 0.5}
        for method in ("lr_batch", "momentum_batch")
        for shape in ("polynomial", "cosine", "hold", "ramp", [1, 2, 3])
    ),
    *(
        SIX | {"optimizer": name, "method": method}
        for name in ("qhm", "nshb")
        for method in ("lr_batch", "momentum_batch")
    ),
    SIX | {"optimizer": "qhm", "variant": "ma_yarats", "nu": 0.5},
    SIX | {"optimizer": "adamw", "lr": 1e-3},
    SIX | {"optimizer": "adamw", "noise_model": "temperature", "method": "batch"},
    SIX | {"method": "momentum_batch", "noise_model": "temperature", "momentum": 0.95},
    SIX | {"method": "lr_momentum", "variance": 40, "grad_norm": 2, "power": 0.5},
    SIX | {"batch_power": 2, "batch_multiple": 24, "max_batch_size": 130},
    {"epochs": 3, "batch_size": 9, "num_samples": 103},
    {"epochs": 2.4, "batch_size": 9, "num_samples": 103, "stages": 7},
    {"total_samples": 5003, "batch_size": 16},
    {"epochs": 20, "num_samples": 50_000},
]


def plan(settings):
    made = igo_timm.make_plan(**settings)
    result = {
        name: [getattr(stage, name) for stage in made]
        for name in ("stage", "lr", "momentum", "batch_size", "delta", "target")
    }
    if made.total_samples:
        places = range(0, made.total_samples + 30, made.total_samples // 23)
        result["stage_at"] = [made.stage_at(samples).stage for samples in places]
    return result | {"total_samples": made.total_samples, "lr_takes_over": made.lr_takes_over}


def plan_command():
    return json.loads(command("plan --json --epochs 4 --opt igo_qhm --method momentum_batch --stages 5"))


# Our trainer. `stop_after` is the update after which the stored copy of the run was stopped.

QUICK = {"epochs": 3, "batch_size": 9, "lr": 0.05, "precision": "fp32", "progress": False}
RUNS = {
    "finished": {"weight_decay": 0.01, "model_kwargs": {"jitter": 0.2}, "seed": 3},
    "mid_epoch": {
        "stop_after": 15,
        "own_module": True,
        "opt": "igo_qhm",
        "method": "momentum_batch",
        "micro_batch_size": 5,
        "warmup_epochs": 1.5,
        "augment": "crop_flip",
    },
    "timm_schedule": {
        "stop_after": 14,
        "opt": "adamw",
        "lr": 0.01,
        "sched": "cosine",
        "sched_kwargs": {"step_on_epochs": False},
        "warmup_epochs": 1,
        "clip_grad": 1.0,
        "smoothing": 0.1,
        "holdout": 0.2,
    },
    "timm_epochs": {"stop_after": 13, "opt": "shb", "sched": "cosine", "epochs": 4, "warmup_epochs": 1},
    "measured": {"stop_after": 13, "variance": "auto", "method": "lr_momentum", "augment": "none"},
}


def image_data():
    """As PPM files, whose bytes, and so the data's fingerprint, depend on no compressor."""
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=list("abc"))})

    def split(count, seed):
        pixels, labels = pictures(count, seed)
        files = [{"bytes": b"P6 %d %d 255\n" % (SIDE, SIDE) + image.tobytes()} for image in pixels]
        return datasets.Dataset.from_dict({"image": files, "label": labels}, features)

    return datasets.DatasetDict(train=split(103, 0), test=split(31, 1))


def run_model(name):
    return seeded(Net, jitter=0.2) if RUNS[name].get("own_module") else "released_net"


def run_trainer(name, *, stop=False):
    settings = QUICK | RUNS[name]
    stop_after = settings.pop("stop_after", None)
    settings.pop("own_module", None)
    with watching(stop_after if stop else None) as updates:
        igo_timm.train(run_model(name), image_data(), output=name, **settings)
    return run_folder(name) | {"updates": updates[1:]}  # The first count may hold trial passes.


def run_folder(name):
    config = json.loads(Path(name, "config.json").read_text())
    rows = [json.loads(line) for line in Path(name, "metrics.jsonl").read_text().splitlines()]
    return {
        "config": {key: config[key] for key in ("settings", "data", "plan", "measured")},
        "metrics": [{key: value for key, value in row.items() if key != "seconds"} for row in rows],
        **{
            kind: flat(safetensors.torch.load_file(Path(name, kind, "model.safetensors")))
            for kind in ("model", "best")
        },
    }


# timm's train.py, on 46 images

SCRIPT_RUNS = {
    "igo_shb": "--opt igo_shb --opt-kwargs method=momentum_batch --warmup-epochs 2 --model-ema",
    "adamw": "--opt adamw --sched igo --sched-on-updates --warmup-epochs 1 --opt-kwargs target_shape=cosine",
}
SCRIPT_FLAGS = (
    "--data-dir images --model released_net --num-classes 5 --device cpu -j 1 -b 4 --grad-accum-steps 2 "
    "--epochs 5 --lr 0.02 --no-aug --output ."
)
SCRIPT_CHECKPOINT = "checkpoint-2.pth.tar"


def write_images():
    for split, count in (("train", 46), ("validation", 6)):
        for index, (pixels, label) in enumerate(zip(*pictures(count), strict=True)):
            path = Path("images", split, str(label), f"{index}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path)


def run_script(name, *, resume=None):
    write_images()
    if resume:
        name, flags = "resumed", ["-c", f"{resume}/args.yaml", "--resume", f"{resume}/{SCRIPT_CHECKPOINT}"]
    else:
        flags = f"{SCRIPT_FLAGS} {SCRIPT_RUNS[name]}".split()
    with (
        mock.patch.object(sys, "argv", [SCRIPT, *flags, "--experiment", name]),
        mock.patch.multiple(logging.root, handlers=[], level=logging.root.level),
        watching() as updates,
    ):
        runpy.run_path(SCRIPT, run_name="__main__")
    summary = np.genfromtxt(Path(name, "summary.csv"), delimiter=",", names=True)
    return {
        "updates": updates,
        **{column: summary[column].tolist() for column in ("epoch", "train_loss", "eval_loss", "lr")},
        "model": flat(torch.load(Path(name, "last.pth.tar"), weights_only=False)["state_dict"]),
    }


# IGOTrainer. Only "even" draws at random, since the others' updates may be split in other ways.

TRAINER_RUNS = {
    "even": {
        "samples": 96,
        "jitter": 0.2,
        "igo": {"optimizer": "shb", "method": "momentum_batch", "stages": 4, "batch_multiple": 4},
    },
    "tails": {
        "samples": 43,
        "igo": {"optimizer": "qhm", "batch_multiple": 1, "stages": 5},
        "args": {"num_train_epochs": 2.6, "warmup_steps": 3, "weight_decay": 0.01},
    },
    "defaults": {"samples": 103, "igo": {}, "args": {"learning_rate": 0.01, "max_grad_norm": 1}},
    "stream": {
        "samples": 43,
        "igo": {"optimizer": "nshb", "stages": 3, "batch_multiple": 4},
        "args": {"max_steps": 18},
    },
}
TRAINER_CHECKPOINT = "checkpoint-8"


class Classifier(nn.Module):
    def __init__(self, jitter):
        super().__init__()
        self.net = Net(jitter=jitter)

    def forward(self, images, labels):
        return {"loss": nn.functional.cross_entropy(self.net(images), labels)}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def run_igo_trainer(name, *, resume=None):
    from transformers import TrainingArguments

    case = TRAINER_RUNS[name]
    samples = [{"images": x, "labels": y} for x, y in zip(*tensors(case["samples"]), strict=True)]
    args = {
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        "logging_steps": 1,
        "save_steps": 8,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "learning_rate": 0.05,
        "max_grad_norm": 0,
    }
    trainer = igo_timm.IGOTrainer(
        model=seeded(Classifier, jitter=case.get("jitter", 0)),
        args=TrainingArguments(name, **args | case.get("args", {})),
        train_dataset=Stream(samples) if name == "stream" else samples,
        igo=IGOConfig(**case["igo"]),
    )
    with watching() as updates:
        trainer.train(resume_from_checkpoint=resume and str(resume))
    rows = [row for row in trainer.state.log_history if "loss" in row]
    keys = ["loss", "learning_rate", "epoch", *(key for key in rows[0] if key.startswith("igo/"))]
    return {
        "updates": updates,
        "log": {key: [row[key] for row in rows] for key in keys},
        "model": flat(trainer.model.state_dict()),
    }


# A user's own loop, on 43 samples. It saves before its eighth update, in the second epoch.

LOOPS = {
    "shb_by_epoch": (SHB, {"weight_decay": 0.01}, {"method": "momentum_batch"}),
    "qhm_by_samples": (QHM, {"nu": 0.6}, {"stages": 9, "warmup_epochs": 1.5, "warmup_lr": 0.001}),
    "ma_yarats_by_updates": (QHM, {"variant": "ma_yarats"}, {"method": "lr", "t_in_epochs": False}),
    "adamw_by_samples": (torch.optim.AdamW, {}, {"stages": 5, "target_shape": "cosine"}),
}


def run_loop(name, *, resume=None):
    optimizer_class, optimizer_settings, settings = LOOPS[name]
    images, labels = tensors(43)
    model = seeded(Net)
    optimizer = optimizer_class(model.parameters(), lr=0.05, **optimizer_settings)
    saved = torch.load(resume, weights_only=True) if resume else {"place": (0, 0)}
    if resume:
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    scheduler = IGOScheduler(optimizer, epochs=4, batch_size=8, num_samples=43, **settings)
    if resume:
        scheduler.load_state_dict(saved["scheduler"])
    (seen, count), losses = saved["place"], []
    with watching() as updates:
        while seen < 4 * 43:
            if count == 7:
                parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
                state = {key: part.state_dict() for key, part in parts.items()}
                torch.save(state | {"place": (seen, count)}, f"{name}.pt")
            batch = slice(seen % 43, seen % 43 + scheduler.batch_size)
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            seen, count = seen + len(labels[batch]), count + 1
            if name.endswith("by_samples"):
                scheduler.step_samples(seen)
            elif name.endswith("by_updates"):
                scheduler.step_update(count)
            elif seen % 43 == 0:
                scheduler.step(seen // 43)
    return {"updates": updates, "losses": losses, "model": flat(model.state_dict())}
