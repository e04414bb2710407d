"""The paper's ResNet18 runs, the most important first.

The runs of igo_methods.py, cosine from lr_schedules.py and that cosine's trade, in an order that gives a
result however early the time runs out. Paper scale is in bf16, where the paper has fp32.
"""

from typing import Any

import igo_timm

SCALES: dict[str, dict[str, Any]] = {
    "paper": {"epochs": 200, "batch_size": 256, "precision": "bf16"},
    "cpu": {"epochs": 10, "batch_size": 64, "train_num_samples": 25_000},
    "smoke": {"epochs": 2, "batch_size": 8, "train_num_samples": 64, "val_num_samples": 64},
}
SCHEDULES = ("constant", "lr_batch", "cosine", "trade", "momentum_batch", "lr", "momentum", "lr_momentum")


def settings(optimizer: str, schedule: str) -> dict[str, Any]:
    cosine = {"opt": optimizer, "sched": "cosine"}
    others = {"cosine": cosine, "trade": cosine | {"method": "trade"}}
    return others.get(schedule, {"opt": f"igo_{optimizer}", "method": schedule})


def grid(scale: str, model: str) -> list[dict[str, Any]]:
    return [
        {"group": optimizer.upper(), "label": schedule, **SCALES[scale], **settings(optimizer, schedule)}
        for optimizer in ("shb", "nshb")
        for schedule in SCHEDULES
    ]


if __name__ == "__main__":
    raise SystemExit(igo_timm.run_experiment("curves", grid, description=__doc__))
