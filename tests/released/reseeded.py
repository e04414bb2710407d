"""IGOTrainer runs as commit f05a11d saved them, which drew its order and its dropout from counters.

As a program, this records that commit, checked out as record.py describes.
"""

import json
import shutil
from pathlib import Path

import torch
from transformers import TrainingArguments

import igo_timm
from tests.released import cases
from tests.released.record import scratch

FOLDER = Path(__file__).resolve().with_name("f05a11d")
SAMPLES = 43
# No step is rescaled, so the rest of a run does not depend on the trade's rule.
RUNS = {
    "by_length": ({"batch_schedule": "0:4 30:8"}, {"train_sampling_strategy": "group_by_length"}),
    "finer": ({"batch_schedule": "0:3 30:7"}, {"accelerator_config": {"use_seedable_sampler": False}}),
    "stream": ({"batch_schedule": "0:4 30:8"}, {"max_steps": 24}),
    "paper": ({"optimizer": "shb", "stages": 4}, {"warmup_steps": 2}),
    "constant": ({"batch_schedule": "0:4"}, {}),
}


class Noting(cases.Classifier):
    """Notes the rows that it trains on."""

    def __init__(self):
        super().__init__(jitter=0)
        self.rows = []

    def forward(self, images, labels, row, input_ids=None):
        self.rows += row.tolist()
        return super().forward(images, labels)


def collate(samples):
    return {name: torch.stack([each[name] for each in samples]) for name in ("images", "labels", "row")}


def run(name, stored=None):
    """Make the whole run, or go on from its copy in the folder `stored`. Returns its rows and weights."""
    settings, changes = RUNS[name]
    samples = [
        {"images": x, "labels": y, "row": torch.tensor(row), "input_ids": [0] * (1 + row % 7)}
        for row, (x, y) in enumerate(zip(*cases.tensors(SAMPLES), strict=True))
    ]
    args = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False}
    args |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
    args |= {"learning_rate": 0.05, "optim": "sgd", "save_steps": 11 if name == "paper" else 14}
    trainer = igo_timm.IGOTrainer(
        model=cases.seeded(Noting),
        args=TrainingArguments(name, **args | changes),
        train_dataset=cases.Stream(samples) if name == "stream" else samples,
        data_collator=collate,
        igo=igo_timm.IGOConfig(**settings),
    )
    trainer.train(stored and str(next((stored / name).iterdir())))
    return {"rows": trainer.model.rows, "model": cases.flat(trainer.model.state_dict())}


def record():
    """Keep each run's first checkpoint, and what the release made of the rest of the run from there."""
    rest = {}
    for name in RUNS:
        with scratch():
            run(name)
            first = min(Path(name).iterdir(), key=lambda path: int(path.name.removeprefix("checkpoint-")))
            shutil.copytree(first, FOLDER / first)
            rest[name] = run(name, FOLDER)
    (FOLDER / "rest.json").write_text(json.dumps(rest) + "\n")


if __name__ == "__main__":
    record()
