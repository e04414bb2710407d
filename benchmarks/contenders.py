"""Ways to train an epoch. Each returns the seconds of its second epoch, evaluation included."""

import contextlib
import logging
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import timm
import torch
import torch.distributed as dist
from harness import DEVICE, wait_for_device
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms

import igo_timm
from igo_timm.cli._allocator import keep_freed_memory
from igo_timm.trainer._folder import read_metrics
from igo_timm.trainer._model import Numerics, choose_precision, has_fast_bf16

BATCH = 256
WORKERS = 2
FULL_EPOCH = 50_000


@dataclass(frozen=True)
class Task:
    """Training on `samples` images and scoring a fifth as many, as in all of CIFAR-100."""

    model: str
    dataset: str
    samples: int

    def splits(self) -> dict[str, Any]:
        whole = datasets.load_dataset(self.dataset)
        return {
            "train": whole["train"].take(self.samples),
            "validation": whole["test"].take(self.samples // 5),
        }


class _TwoEpochsDone(Exception):
    pass


class EpochClock(logging.Handler):
    """Notes when the trainer reports each epoch, which it does after saving it."""

    def __init__(self, stop_after: int | None = None) -> None:
        super().__init__()
        self.times: list[float] = []
        self._stop_after = stop_after
        logging.getLogger("igo_timm").addHandler(self)
        logging.getLogger("igo_timm").setLevel(logging.INFO)

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage().startswith("Epoch "):
            self.times.append(time.perf_counter())
            if len(self.times) == self._stop_after:
                raise _TwoEpochsDone


def ours(task: Task, **settings: Any) -> float:
    """As the command runs it, with the paper's augmentation. A part of an epoch bears its part of a save."""
    keep_freed_memory()
    clock = EpochClock(stop_after=2)
    settings |= {"train_num_samples": task.samples, "val_num_samples": task.samples // 5}
    with tempfile.TemporaryDirectory() as output:
        with contextlib.suppress(_TwoEpochsDone):
            igo_timm.train(task.model, task.dataset, output=output, epochs=3, progress=False, **settings)
        before_save = read_metrics(output)[1]["seconds"]
    return before_save + (clock.times[1] - clock.times[0] - before_save) * task.samples / FULL_EPOCH


def model_alone(task: Task) -> float:
    """Forward and backward passes on one ready batch, in our format: no data, no step, no evaluation."""
    keep_freed_memory()
    model = timm.create_model(task.model)
    numerics = Numerics(DEVICE, choose_precision("auto", model, DEVICE), channels_last=True)
    numerics.place(model)
    images = torch.randn(BATCH, 3, 32, 32, device=DEVICE, dtype=numerics.batch_format(model)["dtype"])
    images = images.contiguous(memory_format=torch.channels_last)
    labels = torch.randint(100, (BATCH,), device=DEVICE)
    passes = task.samples // BATCH
    for count in (3, passes):
        wait_for_device()
        start = time.perf_counter()
        for _ in range(count):
            model.zero_grad()
            with numerics.autocast():
                loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
    wait_for_device()
    return (time.perf_counter() - start) * task.samples / (passes * BATCH)


class _Transformed(torch.utils.data.Dataset[Any]):
    def __init__(self, split: Any, *steps: Any) -> None:
        self._rows = [(row["img"].copy(), row["fine_label"]) for row in split]
        self._transform = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(0.5, 0.27)])

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        image, label = self._rows[index]
        return self._transform(image), label


def usual_loop(task: Task, our_allocator: bool = False) -> float:
    """Decoded images in memory, torchvision's transforms, a DataLoader, and fp32."""
    if our_allocator:
        keep_freed_memory()
    splits = task.splits()
    augment = transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip(), transforms.RandomRotation(15)
    training = DataLoader(_Transformed(splits["train"], *augment), BATCH, shuffle=True, num_workers=WORKERS)
    scoring = DataLoader(_Transformed(splits["validation"]), BATCH, num_workers=WORKERS)
    model = timm.create_model(task.model).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(2):
        start = time.perf_counter()
        model.train()
        for images, labels in training:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images.to(DEVICE)), labels.to(DEVICE)).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            sum(int((model(images.to(DEVICE)).argmax(1).cpu() == labels).sum()) for images, labels in scoring)
    return time.perf_counter() - start


def ours_on_processes(task: Task) -> float:
    """The work of `ddp_loop`: no augmentation or save, and next to no evaluation."""
    settings: dict[str, Any] = {
        "method": "constant",
        "augment": "none",
        "precision": "fp32",
        "save_minutes": 60,
    }
    settings |= {"train_num_samples": task.samples, "val_num_samples": 2}
    with tempfile.TemporaryDirectory() as output:
        run = igo_timm.train(task.model, task.dataset, output=output, epochs=2, progress=False, **settings)
    return run.metrics[1]["seconds"]


def ddp_loop(task: Task) -> float:
    """The least that a loop under DistributedDataParallel can do, on images that are ready."""
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    model = timm.create_model(task.model).to(memory_format=torch.channels_last)
    replica = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, fused=True)
    images = torch.randn(task.samples, 3, 32, 32).contiguous(memory_format=torch.channels_last)
    labels = torch.randint(100, (task.samples,))
    for _ in range(2):
        start = time.perf_counter()
        for batch in torch.randperm(task.samples).split(BATCH):
            own = batch[dist.get_rank() :: dist.get_world_size()]
            optimizer.zero_grad()
            nn.functional.cross_entropy(replica(images[own]), labels[own]).backward()
            optimizer.step()
    return time.perf_counter() - start


def write_class_folders(task: Task, root: Path) -> None:
    for name, split in task.splits().items():
        for label in range(100):
            (root / name / f"{label:02d}").mkdir(parents=True)
        for index, row in enumerate(split):
            row["img"].save(root / name / f"{row['fine_label']:02d}" / f"{index}.png")


def timm_script(task: Task, script: Path, folders: Path, our_allocator: bool = False) -> float:
    """timm's train.py at its fastest flags, with a crop and a flip only."""
    flags = f"--model {task.model} --num-classes 100 --device {DEVICE.type} --channels-last"
    flags += f" -j {WORKERS} -b {BATCH}"
    flags += " --opt momentum --lr 0.1 --epochs 3 --warmup-epochs 0 --scale 0.7 1 --color-jitter 0"
    flags += " --amp --amp-dtype bfloat16" if has_fast_bf16(DEVICE) else ""
    allocator = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)} if our_allocator else {}
    starts: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as output:
        command = [
            sys.executable,
            str(script),
            "--data-dir",
            str(folders),
            "--output",
            output,
            *flags.split(),
        ]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=os.environ | allocator
        ) as process:
            for line in process.stdout or ():
                if line.startswith("Train: "):
                    starts.setdefault(line.split()[1], time.perf_counter())
                if "2" in starts:
                    process.terminate()
                    return starts["2"] - starts["1"]
    raise RuntimeError(f"train.py stopped before its third epoch: {' '.join(command)}")
