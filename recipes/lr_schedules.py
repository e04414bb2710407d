"""Constant, cosine, exponential and polynomial learning rates, for SHB and NSHB.

The paper's figures 22 to 25. It asks whether polynomial decay with a power of at most 1 gives the least
training loss, and prints no accuracy. At the smaller scales, the exponential rate falls as far over the run
as the paper's 0.9 per epoch does over 200 epochs.
"""

from typing import Any

import igo_timm

SCALES: dict[str, dict[str, Any]] = {
    "paper": {"epochs": 200, "batch_size": 256, "precision": "fp32", "few_shapes": "always"},
    # A smaller batch, so that a short run still takes some thousands of updates.
    "cpu": {"epochs": 10, "batch_size": 64, "train_num_samples": 25_000},
    "smoke": {"epochs": 2, "batch_size": 16, "train_num_samples": 64, "val_num_samples": 64},
}


def grid(scale: str, model: str) -> list[dict[str, Any]]:
    decay_rate = float(f"{0.9 ** (200 / SCALES[scale]['epochs']):.3g}")
    schedules: dict[str, dict[str, Any]] = {
        "constant": {},
        "cosine": {"sched": "cosine"},
        "exponential": {"sched": "step", "sched_kwargs": {"decay_epochs": 1, "decay_rate": decay_rate}},
        **{f"polynomial {p}": {"sched": "igo", "method": "lr", "power": p} for p in (0.1, 0.5, 0.9, 1)},
    }
    return [
        {"group": optimizer.upper(), "label": label, "opt": optimizer, **schedule, **SCALES[scale]}
        for optimizer in ("shb", "nshb")
        for label, schedule in schedules.items()
    ]


if __name__ == "__main__":
    raise SystemExit(igo_timm.run_experiment("curves", grid, description=__doc__))
