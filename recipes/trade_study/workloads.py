"""The three workloads, each in its own host."""

import contextlib
import csv
import functools
import io
import logging
import math
import runpy
import sys
import sysconfig
import tempfile
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple
from unittest import mock

import datasets
import timm
import torch
import transformers
import xxhash
from filelock import FileLock
from timm.data import create_transform, resolve_data_config
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import igo_timm
from igo_timm._errors import Diverged
from igo_timm.plan._trade import DEFAULT_GROWTH
from igo_timm.training._measuring import measure_run
from trade_study import variants
from trade_study.ledger import Result, Trial

HELD_OUT, TEST = "held-out", "test"
_ACCUMULATION = 4  # Of the stock runs in Trainer and timm's script, whose batch grows by whole micro-batches.
_NOISE_SAMPLES = 2_048


class Sources(NamedTuple):
    """What the flags of these names gave."""

    dataset: str
    text: str | None
    text_key: str
    timm_script: Path | None


@dataclass(frozen=True)
class Workload:
    batch_size: int
    lr: float
    _: KW_ONLY
    control_lr: float | None = None  # The first guess. By default, the stock run's tuned rate.

    name: ClassVar[str]
    measure: ClassVar[str] = "top1"
    schedules: ClassVar[tuple[str, ...]] = ("cosine",)
    variants: ClassVar[tuple[str, ...]]
    batch_multiple: ClassVar[int] = 1

    def setting(self, sources: Sources) -> str:
        """A run is reused only under the same one."""
        return "s" + xxhash.xxh32_hexdigest(f"{self} {self._data_name(sources)}".encode())

    def _data_name(self, sources: Sources) -> str:
        return Path(sources.dataset).name

    def run(self, trial: Trial, sources: Sources, folder: Path) -> Result:
        raise NotImplementedError


@dataclass(frozen=True)
class Vision(Workload):
    model: str
    epochs: int
    stock: Mapping[str, Any]
    control: Mapping[str, Any]
    images: int | None = None
    scored: int | None = None

    name = "vision"
    variants = (*variants.SHARED, variants.GROWN)

    def settings(self, trial: Trial) -> dict[str, Any]:
        settings = {
            "opt": "shb",
            "sched": "cosine",
            "sched_kwargs": {"step_on_epochs": False},
            "weight_decay": 5e-4,
            "augment": "crop_flip",
            "precision": "fp32",
            "few_shapes": "never",  # On a GPU, BatchNorm would see other micro-batches than the stock run's.
            "epochs": self.epochs,
            "train_num_samples": self.images,
            "val_num_samples": self.scored,
            "holdout": 0.1 if trial.split == HELD_OUT else None,
            "batch_size": trial.batch_size,
            "lr": trial.lr,
            "seed": trial.seed,
            **(self.control if trial.arm == "control" else self.stock),
            **variants.trade_settings(trial.arm, trial.batch_size),
        }
        grown = {"max_micro_batch_size": DEFAULT_GROWTH * trial.batch_size}
        return settings | (grown if trial.arm == variants.GROWN else {})

    def run(self, trial: Trial, sources: Sources, folder: Path) -> Result:
        try:
            rows = igo_timm.train(
                self.model,
                sources.dataset,
                output=folder,
                resume="auto",
                save_minutes=1,
                **self.settings(trial),
            ).metrics
        except Diverged:
            return Result(0, math.inf)
        if not math.isfinite(rows[-1]["eval_loss"] or math.nan):
            return Result(0, math.inf)
        noise = measure_run(str(folder), None, _NOISE_SAMPLES, micro_batch_size=min(trial.batch_size, 256))
        updates = sum(row["updates"] for row in rows)
        return Result(updates, rows[-1]["eval_loss"], rows[-1]["eval_top1"], noise["noise_scale"])


@dataclass(frozen=True)
class Language(Workload):
    width: int
    layers: int
    length: int
    sequences: int
    scored: int = 2_048

    name = "language"
    measure = "loss"
    schedules = ("cosine", "linear", "warmup_stable_decay")
    variants = (*variants.SHARED, *variants.ADAM)

    def _data_name(self, sources: Sources) -> str:
        """The standard library differs between versions of Python."""
        return xxhash.xxh32_hexdigest(_text(sources.text, sources.text_key))

    def splits(self, sources: Sources) -> dict[str, torch.Tensor]:
        """A fixed random choice of sequences, none of which overlap."""
        text = torch.frombuffer(_text(sources.text, sources.text_key), dtype=torch.uint8)
        sizes = {HELD_OUT: self.scored, TEST: self.scored, "train": self.sequences}
        if len(text) < (needed := sum(sizes.values()) * self.length):
            raise igo_timm.IGOError(f"this scale needs {needed:,} bytes of --text, and has {len(text):,}")
        rows = text[: len(text) // self.length * self.length].view(-1, self.length)
        chosen = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[: sum(sizes.values())]
        return dict(zip(sizes, rows[chosen].split(list(sizes.values())), strict=True))

    def run(self, trial: Trial, sources: Sources, folder: Path) -> Result:
        splits, steps = self.splits(sources), math.ceil(self.sequences / trial.batch_size)
        transformers.set_seed(trial.seed)
        shape = {"hidden_size": self.width, "intermediate_size": 3 * self.width}
        shape |= {"num_hidden_layers": self.layers, "num_attention_heads": max(1, self.width // 16)}
        config = transformers.AutoConfig.for_model("llama", vocab_size=256, use_cache=False, **shape)
        model = transformers.AutoModelForCausalLM.from_config(config)
        decay = {"num_decay_steps": steps // 5} if trial.schedule == "warmup_stable_decay" else {}
        args = transformers.TrainingArguments(
            str(folder),
            per_device_train_batch_size=trial.batch_size,
            learning_rate=trial.lr,
            weight_decay=0.1,
            lr_scheduler_type=trial.schedule,
            lr_scheduler_kwargs=decay,
            warmup_steps=steps // 20,
            num_train_epochs=1,
            seed=trial.seed,
            remove_unused_columns=False,
            dataloader_pin_memory=False,
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            report_to="none",
        )
        trainer: transformers.Trainer
        if trade := variants.trade_settings(trial.arm, trial.batch_size):
            # The batches of an accumulating run, in fewer passes. The gradients are the same.
            igo = igo_timm.IGOConfig(**trade, batch_multiple=max(1, trial.batch_size // _ACCUMULATION))
            limit = DEFAULT_GROWTH * trial.batch_size
            trainer = igo_timm.IGOTrainer(
                model, args, _collate, splits["train"], igo=igo, max_per_device_train_batch_size=limit
            )
        else:
            trainer = transformers.Trainer(model, args, _collate, splits["train"])
        with contextlib.redirect_stdout(io.StringIO()):
            updates = trainer.train().global_step

        def loss_of(model: torch.nn.Module, rows: torch.Tensor) -> torch.Tensor:
            return model(**_collate(list(rows.to(args.device)))).loss

        with torch.no_grad():
            loss = float(
                torch.stack([loss_of(model.eval(), part) for part in splits[trial.split].split(64)]).mean()
            )
        if not math.isfinite(loss):
            return Result(updates, math.inf)
        noise = igo_timm.measure_noise(model, splits["train"][:_NOISE_SAMPLES].split(32), loss_fn=loss_of)
        return Result(updates, loss, noise_scale=noise.noise_scale)


def _collate(rows: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    return dict.fromkeys(("input_ids", "labels"), torch.stack(rows).long())


@functools.cache
def _text(source: str | None, key: str) -> bytearray:
    if source is None:
        files = sorted(map(str, Path(sysconfig.get_path("stdlib")).glob("*.py")))
        rows = datasets.load_dataset("text", data_files=files, sample_by="document", split="train")
    else:
        try:
            rows = datasets.load_dataset(source, split="train")
        except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
            raise igo_timm.IGOError(f"cannot read --text {source}: {error.__cause__ or error}") from error
    if getattr(rows.features.get(key), "dtype", None) not in ("string", "large_string"):
        raise igo_timm.IGOError(f"--text-key must name a column of text among {rows.column_names}, not {key}")
    return bytearray("\n".join(filter(None, rows[key])).encode() + b"\n")


@dataclass(frozen=True)
class Finetune(Workload):
    """A model's name with no tag starts from random weights, so that smoke scale fetches none."""

    model: str
    img_size: int
    epochs: int
    images: int
    scored: int = 10_000

    name = "finetune"
    variants = (*variants.SHARED, *variants.ADAM)
    batch_multiple = _ACCUMULATION

    def run(self, trial: Trial, sources: Sources, folder: Path) -> Result:
        images = self._class_folders(sources.dataset, folder.parent / f"images-{trial.setting}")
        classes = len(list((images / "train").iterdir()))
        trade = variants.trade_settings(trial.arm, trial.batch_size)
        flags = (
            f"--model {self.model} {'--pretrained' * ('.' in self.model)} --num-classes {classes} "
            f"--img-size {self.img_size} --crop-pct 1 --scale 0.7 1 --color-jitter 0 --channels-last "
            f"--opt {'igo_' * bool(trade)}adamw --lr {trial.lr} --weight-decay 0.05 --epochs {self.epochs} "
            f"--sched cosine --sched-on-updates --warmup-epochs 1 --seed {trial.seed} "
            f"-b {trial.batch_size // _ACCUMULATION} --grad-accum-steps {_ACCUMULATION} -vb 256 -j 1 "
            f"--val-interval {self.epochs} --checkpoint-hist 1 --log-interval 1000000 --experiment run "
            f"--val-split {trial.split} --device {'cuda' if torch.cuda.is_available() else 'cpu'}"
        ).split()
        flags += ["--opt-kwargs", *(f"{name}={value}" for name, value in trade.items())] if trade else []
        steps: list[None] = []
        with (
            tempfile.TemporaryDirectory() as output,
            mock.patch.object(
                sys, "argv", ["train.py", "--data-dir", str(images), "--output", output, *flags]
            ),
            mock.patch.object(logging.root, "handlers", []),  # The script adds one each time.
            register_optimizer_step_post_hook(lambda *_: steps.append(None)),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            runpy.run_path(str(sources.timm_script), run_name="__main__")
            *_, last = csv.DictReader(Path(output, "run", "summary.csv").read_text().splitlines())
            weights = Path(output, "run", "last.pth.tar")
            model = timm.create_model(self.model, num_classes=classes, checkpoint_path=weights)
        if not math.isfinite(loss := float(last["eval_loss"])):
            return Result(len(steps), math.inf)
        config = resolve_data_config({"img_size": self.img_size}, model=model)
        transform = create_transform(**config, is_training=True, scale=(0.7, 1), color_jitter=0)
        loader = DataLoader(ImageFolder(images / "train", transform), 32)
        noise = igo_timm.measure_noise(model, loader, max_batches=_NOISE_SAMPLES // 32)
        return Result(len(steps), loss, float(last["eval_top1"]), noise.noise_scale)

    def _class_folders(self, dataset: str, root: Path) -> Path:
        """As many images of each class, since timm numbers a split's classes by those that it finds.

        The names have leading zeros, so that timm and torchvision put them in the same order.
        """
        with FileLock(root.with_suffix(".lock")):
            if (root / "complete").exists():
                return root
            data = datasets.load_dataset(dataset)
            classes = len(set(data["train"]["fine_label"]))
            trained, scored = self.images // classes, self.scored // classes
            for name, split, part in (
                ("train", data["train"], slice(trained)),
                (HELD_OUT, data["train"], slice(trained, trained + scored)),
                (TEST, data["test"], slice(scored)),
            ):
                labels = torch.tensor(list(split["fine_label"]))
                for label in labels.unique().tolist():
                    (root / name / f"{label:03d}").mkdir(parents=True, exist_ok=True)
                    for row in (labels == label).nonzero().flatten()[part].tolist():
                        split[row]["img"].save(root / name / f"{label:03d}" / f"{row}.png")
            (root / "complete").touch()
        return root
