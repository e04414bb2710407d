"""Constant settings against each graduated method, for SHB and NSHB.

The paper's figures 5 and 16 to 19. It finds that graduation beats constant settings in both test accuracy
and training loss, and prints no accuracy.
"""

from typing import Any

import igo_timm

SCALES: dict[str, dict[str, Any]] = {
    "paper": {"epochs": 200, "batch_size": 256, "precision": "fp32", "few_shapes": "always"},
    # A smaller batch, so that a short run still takes some thousands of updates.
    "cpu": {"epochs": 10, "batch_size": 64, "train_num_samples": 25_000},
    "smoke": {"epochs": 2, "batch_size": 8, "train_num_samples": 64, "val_num_samples": 64},
}
METHODS = ("constant", "lr", "momentum", "lr_batch", "momentum_batch", "lr_momentum")
# The paper's C² and K for WRN-28-10. Other models take the default, its values for ResNet18.
CONSTANTS = {
    ("wrn28_10", "shb"): {"variance": 0.79, "grad_norm": 1.66},
    ("wrn28_10", "nshb"): {"variance": 1.0, "grad_norm": 4.262},
}


def grid(scale: str, model: str) -> list[dict[str, Any]]:
    return [
        {"group": optimizer.upper(), "label": method, "opt": f"igo_{optimizer}", "method": method}
        | CONSTANTS.get((model, optimizer), {})
        | SCALES[scale]
        for optimizer in ("shb", "nshb")
        for method in METHODS
    ]


if __name__ == "__main__":
    raise SystemExit(igo_timm.run_experiment("curves", grid, description=__doc__))
