"""Steps and SFO complexity against batch size, and the critical batch size, for SGD, SHB and NSHB.

The paper's figures 2 and 6 to 9. Its text lists no batch sizes for them, so paper scale takes those of its
accuracy sweep, and gives up after 1,000 epochs. The gradient's norm falls only once the network has fitted
its training images, so the smaller scales take a few images, without augmentation, and a larger ε.
"""

from typing import Any

import igo_timm

PAPER = {"precision": "fp32", "few_shapes": "always"}
SMALL = {"val_num_samples": 100, "augment": "none"}
SCALES: dict[str, dict[str, Any]] = {
    "paper": {"epochs": 1000, "stop_grad_norm": 0.5, "stop_after_epochs": 11, **PAPER},
    "cpu": {"epochs": 260, "stop_grad_norm": 1.0, "stop_after_epochs": 11, "train_num_samples": 512, **SMALL},
    "smoke": {"epochs": 3, "stop_grad_norm": 3.0, "stop_after_epochs": 1, "train_num_samples": 64, **SMALL},
}
# timm's "sgd" is Nesterov's method, so plain SGD is its "momentum" with none.
OPTIMIZERS = {"SGD": ("momentum", 0.0), "SHB": ("shb", 0.9), "NSHB": ("nshb", 0.9)}


def grid(scale: str, model: str) -> list[dict[str, Any]]:
    paper = range(2, 12) if model == "wrn28_10" else range(3, 14)
    batch_sizes = [2**power for power in {"paper": paper, "cpu": range(2, 8), "smoke": (3, 5)}[scale]]
    return [
        {"group": name, "label": f"b{size}", "opt": opt, "lr": 0.1, "momentum": momentum, "batch_size": size}
        | SCALES[scale]
        for name, (opt, momentum) in OPTIMIZERS.items()
        for size in batch_sizes
    ]


if __name__ == "__main__":
    raise SystemExit(igo_timm.run_experiment("critical_batch", grid, description=__doc__))
