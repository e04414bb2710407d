"""A plan against tuned cosine schedules, over the same epochs.

Except at smoke scale, the plan takes under half the updates of cosine at the small batch, and about as many
as cosine at the large one. At cpu scale, the rates, momenta and warm-ups are those tuned for
convnet_cifar_small. The paper has no such experiment: paper scale here means 200 epochs, with customary
values that nobody has tuned.
"""

from typing import Any

import igo_timm

SCALES: dict[str, dict[str, Any]] = {
    "paper": {"epochs": 200},
    "cpu": {"epochs": 12},
    "smoke": {"epochs": 2, "train_num_samples": 2_560, "val_num_samples": 64},
}
COMMON = {"group": "SHB", "weight_decay": 5e-4, "augment": "crop_flip"}
COSINE = {"opt": "shb", "sched": "cosine", "sched_kwargs": {"step_on_epochs": False}}
HOLD_THEN_DECAY = {"opt": "igo_shb", "target_shape": "hold", "hold": 0.65, "power": 1}
GROWTH = {"method": "lr_batch", "batch_shape": "hold", "batch_power": 0.5}
STAGES_PER_EPOCH = 4

# Each is the best of its arm's trials, by the loss on images held out from the training set.
TUNED_SMALL = {"lr": 1.6, "momentum": 0.9, "warmup_epochs": 3}
TUNED_LARGE = {"lr": 8.0, "momentum": 0.7, "warmup_epochs": 5}
TUNED_PLAN = {"lr": 0.9, "momentum": 0.8, "warmup_epochs": 3}


def grid(scale: str, model: str) -> list[dict[str, Any]]:
    plan = HOLD_THEN_DECAY | GROWTH | {"stages": STAGES_PER_EPOCH * SCALES[scale]["epochs"]}
    arms: list[tuple[str, int, dict[str, Any], dict[str, Any]]] = [
        ("cosine 256", 256, COSINE, TUNED_SMALL),
        ("cosine 516", 516, COSINE, TUNED_LARGE),
        ("plan", 464, plan, TUNED_PLAN),
    ]
    return [
        {"label": label, "batch_size": batch_size, **COMMON, **schedule, **SCALES[scale]}
        | (tuned if scale == "cpu" else customary(batch_size, warmup_epochs=5 if scale == "paper" else 1))
        for label, batch_size, schedule, tuned in arms
    ]


def customary(batch_size: int, *, warmup_epochs: int) -> dict[str, Any]:
    return {"lr": round(0.1 * batch_size / 256, 3), "momentum": 0.9, "warmup_epochs": warmup_epochs}


if __name__ == "__main__":
    raise SystemExit(igo_timm.run_experiment("curves", grid, description=__doc__))
