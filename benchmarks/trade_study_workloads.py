"""The workloads of trade_study.py. Each runs as the baseline, or traded if it is given `trade` settings."""

import csv
import logging
import math
import runpy
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import datasets
import timm.optim
import torch
import transformers
from filelock import FileLock
from torch.optim.optimizer import register_optimizer_step_post_hook

import igo_timm

Settings = dict[str, Any]
MICRO_BATCHES = 4


class Sources(NamedTuple):
    dataset: str
    text: bytes
    timm_script: Path | None
    scratch: Path


class Result(NamedTuple):
    updates: int
    loss: float
    top1: float | None = None


def read_text(path: Path | None) -> bytes:
    paths = [path] if path else sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "".join(each.read_text(encoding="utf-8-sig") + "\n" for each in paths).encode()


@dataclass(frozen=True)
class Workload:
    """A training run. `control` holds the settings from which its control is tuned, or is empty for none."""

    batch_size: int
    lr: float
    control: Settings

    def run(self, seed: int, trade: Settings, sources: Sources, folder: Path) -> Result:
        raise NotImplementedError


@dataclass(frozen=True)
class Vision(Workload):
    model: str = "convnet_cifar_small"
    opt: str = "shb"
    epochs: int = 12
    warmup_epochs: int = 3
    momentum: float = 0.9
    images: int | None = None
    scored: int = 10_000

    def run(self, seed: int, trade: Settings, sources: Sources, folder: Path) -> Result:
        names = ("batch_size", "lr", "opt", "epochs", "warmup_epochs", "momentum")
        rows = igo_timm.train(
            self.model,
            sources.dataset,
            output=folder / "run",
            sched="cosine",
            sched_kwargs={"step_on_epochs": False},
            weight_decay=5e-4,
            augment="crop_flip",
            precision="fp32",
            few_shapes="never",  # On a GPU, BatchNorm would see other micro-batches than the baseline's.
            train_num_samples=self.images,
            val_num_samples=16,  # Only the last weights are scored in full.
            save_minutes=60,
            progress=False,
            seed=seed,
            **{name: getattr(self, name) for name in names} | trade,
        ).metrics
        scores = igo_timm.evaluate(folder / "run", val_num_samples=self.scored, precision="fp32")
        return Result(sum(row["updates"] for row in rows), scores["eval_loss"], scores["eval_top1"])


@dataclass(frozen=True)
class TextWorkload(Workload):
    length: int
    sequences: int
    scored: int = 2_048

    def split(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Training and test sequences, none of which overlap. A third part is held out for tuning."""
        sizes = [self.scored, self.scored, self.sequences]
        if len(tokens) < (needed := sum(sizes) * self.length):
            raise ValueError(f"this scale needs {needed:,} tokens of --text, and has {len(tokens):,}")
        rows = tokens.unfold(0, self.length, self.length)
        chosen = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[: sum(sizes)]
        _, test, train = rows[chosen].long().split(sizes)
        return train, test

    def arguments(self, seed: int, folder: Path) -> Settings:
        return {
            "output_dir": str(folder),
            "per_device_train_batch_size": self.batch_size,
            "learning_rate": self.lr,
            "warmup_steps": math.ceil(self.sequences / self.batch_size) // 20,
            "num_train_epochs": 1,
            "seed": seed,
            "bf16": False,
            "gradient_checkpointing": False,
            "dataloader_pin_memory": False,
            "save_strategy": "no",
            "logging_strategy": "no",
            "disable_tqdm": True,
            "report_to": "none",
        }

    def fit(self, base: type, trade: Settings, test: torch.Tensor, **arguments: Any) -> Result:
        if trade:  # The batches of an accumulating run, in fewer passes. The gradients are the same.
            base = type("Traded", (igo_timm.IGOTrainer, base), {})
            arguments["igo"] = igo_timm.IGOConfig(**trade, batch_multiple=self.batch_size // MICRO_BATCHES)
            arguments["max_per_device_train_batch_size"] = 4 * self.batch_size
        trainer = base(**arguments)
        updates, model = trainer.train().global_step, trainer.model.eval()
        with torch.no_grad():
            parts = test.to(model.device).split(32)
            loss = sum(len(part) * float(model(input_ids=part, labels=part).loss) for part in parts)
        return Result(updates, loss / len(test))


@dataclass(frozen=True)
class Language(TextWorkload):
    width: int = 16
    layers: int = 1
    schedule: str = "cosine"
    optimizer: str = "adamw"

    def run(self, seed: int, trade: Settings, sources: Sources, folder: Path) -> Result:
        train, test = self.split(torch.frombuffer(bytearray(sources.text), dtype=torch.uint8))
        transformers.set_seed(seed)
        shape = {"hidden_size": self.width, "intermediate_size": 3 * self.width}
        shape |= {"num_hidden_layers": self.layers, "num_attention_heads": self.width // 16}
        config = transformers.AutoConfig.for_model("llama", vocab_size=256, use_cache=False, **shape)
        own: Settings = {
            "weight_decay": 0.1,
            "lr_scheduler_type": self.schedule,
            "remove_unused_columns": False,
        }
        model, optimizer = transformers.AutoModelForCausalLM.from_config(config), None
        if self.optimizer == "muon":  # As is usual, Muon leaves the embeddings and the head to AdamW.
            optimizer = timm.optim.create_optimizer_v2(
                model, "muon", self.lr, own["weight_decay"], 0.95, fallback_list=("*embed*", "lm_head*")
            )
        return self.fit(
            transformers.Trainer,
            trade,
            test,
            model=model,
            args=transformers.TrainingArguments(**self.arguments(seed, folder), **own),
            data_collator=lambda rows: dict.fromkeys(("input_ids", "labels"), torch.stack(rows)),
            train_dataset=train,
            optimizers=(optimizer, None),
            optimizer_cls_and_kwargs=(timm.optim.NAdamW, {"lr": self.lr})
            if self.optimizer == "nadamw"
            else None,
        )


@dataclass(frozen=True)
class Sft(TextWorkload):
    model: str = "distilbert/distilgpt2"

    def run(self, seed: int, trade: Settings, sources: Sources, folder: Path) -> Result:
        from peft import LoraConfig
        from trl import SFTConfig, SFTTrainer

        tokenizer = transformers.AutoTokenizer.from_pretrained(self.model)
        train, test = self.split(torch.tensor(tokenizer(sources.text.decode(), verbose=False).input_ids))
        transformers.set_seed(seed)
        return self.fit(
            SFTTrainer,
            trade,
            test,
            model=transformers.AutoModelForCausalLM.from_pretrained(self.model, dtype=torch.float32),
            args=SFTConfig(**self.arguments(seed, folder), lr_scheduler_type="linear"),
            train_dataset=datasets.Dataset.from_dict({"input_ids": train.tolist()}),
            processing_class=tokenizer,
            peft_config=LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True),
        )


@dataclass(frozen=True)
class Finetune(Workload):
    """A model's name with no tag starts from random weights, so that smoke scale fetches none."""

    model: str
    img_size: int
    epochs: int
    images: int
    scored: int = 10_000
    micro_batch: int | None = None

    def run(self, seed: int, trade: Settings, sources: Sources, folder: Path) -> Result:
        micro = self.micro_batch or self.batch_size // MICRO_BATCHES
        flags = (
            f"--model {self.model} {'--pretrained' * ('.' in self.model)} --num-classes 100 "
            f"--img-size {self.img_size} --crop-pct 1 --scale 0.7 1 --color-jitter 0 --channels-last "
            f"--opt {'igo_' * bool(trade)}adamw --lr {self.lr} --weight-decay 0.05 --epochs {self.epochs} "
            f"--sched cosine --sched-on-updates --warmup-epochs 1 --seed {seed} "
            f"-b {micro} --grad-accum-steps {self.batch_size // micro} -vb 256 -j 1 "
            f"--val-interval {self.epochs} --checkpoint-hist 1 --log-interval 1000000 --experiment run "
            f"--val-split test --device {'cuda' if torch.cuda.is_available() else 'cpu'}"
        ).split()
        flags += ["--data-dir", str(self.class_folders(sources)), "--output", str(folder)]
        flags += ["--opt-kwargs", *(f"{name}={value}" for name, value in trade.items())] if trade else []
        steps: list[None] = []
        with (
            mock.patch.object(sys, "argv", ["train.py", *flags]),
            mock.patch.object(logging.root, "handlers", []),  # The script adds one each time.
            register_optimizer_step_post_hook(lambda *_: steps.append(None)),
        ):
            runpy.run_path(str(sources.timm_script), run_name="__main__")
        *_, last = csv.DictReader((folder / "run" / "summary.csv").read_text().splitlines())
        return Result(len(steps), float(last["eval_loss"]), float(last["eval_top1"]))

    def class_folders(self, sources: Sources) -> Path:
        """As many images of each class, since timm numbers a split's classes by those that it finds."""
        root = sources.scratch / f"images-{self.images}-{self.scored}"
        with FileLock(root.with_suffix(".lock")):
            if not (root / "complete").exists():
                data = datasets.load_dataset(sources.dataset)
                for name, count in (("train", self.images), ("test", self.scored)):
                    labels = torch.tensor(list(data[name]["fine_label"]))
                    for label in range(100):
                        (root / name / f"{label:03d}").mkdir(parents=True, exist_ok=True)
                        for row in (labels == label).nonzero().flatten()[: count // 100].tolist():
                            data[name][row]["img"].save(root / name / f"{label:03d}" / f"{row}.png")
                (root / "complete").touch()
        return root
