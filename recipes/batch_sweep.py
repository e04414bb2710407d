"""Test accuracy against batch size, for SGD, SHB and NSHB at constant settings.

The paper's figures 4, 14 and 15. It finds that SGD's accuracy falls as the batch grows, while SHB's holds
from batch 256 to 4096 on ResNet18 and from 16 to 512 on WRN-28-10. It prints no accuracy.
"""

from typing import Any

import igo_timm

SCALES: dict[str, dict[str, Any]] = {
    "paper": {"epochs": 200, "precision": "fp32", "few_shapes": "always"},
    # Many epochs of few images, so that large batches too get some hundreds of updates.
    "cpu": {"epochs": 44, "train_num_samples": 5_000, "val_num_samples": 2_500},
    "smoke": {"epochs": 1, "train_num_samples": 64, "val_num_samples": 64},
}
# Plain SGD is timm's "momentum" optimizer at 0; its "sgd" is Nesterov's method.
OPTIMIZERS: dict[str, dict[str, Any]] = {
    "SGD": {"opt": "momentum", "momentum": 0.0},
    "SHB": {"opt": "shb", "momentum": 0.9},
    "NSHB": {"opt": "nshb", "momentum": 0.9},
}


def grid(scale: str, model: str) -> list[dict[str, Any]]:
    paper = range(2, 12) if model == "wrn28_10" else range(3, 14)
    batch_sizes = {"paper": [2**power for power in paper], "cpu": [8, 32, 128, 512], "smoke": [8, 32]}[scale]
    return [
        {"group": name, "label": f"b{size}", "batch_size": size, **optimizer, **SCALES[scale]}
        for name, optimizer in OPTIMIZERS.items()
        for size in batch_sizes
    ]


if __name__ == "__main__":
    raise SystemExit(igo_timm.run_experiment("batch_sweep", grid, description=__doc__))
