"""The paper's graduated run of ResNet18 on CIFAR-100: SHB, with a falling rate and a growing batch."""

import igo_timm

PAPER = {
    "model": "resnet18_cifar",
    "opt": "igo_shb",
    "lr": 0.1,
    "momentum": 0.9,
    "batch_size": 256,
    "epochs": 200,
    "few_shapes": "auto",
    "save_minutes": 2,
}
# Not the paper's: the setting that scored 77.5% in uoguelph-mlrg/Cutout, without cutout.
PUBLISHED = PAPER | {
    "opt": "sgd",  # Nesterov's method.
    "weight_decay": 5e-4,
    "opt_kwargs": {"filter_bias_and_bn": False},
    "batch_size": 128,
    "augment": "crop_flip",
    "sched": "multistep",
    "sched_kwargs": {"decay_milestones": [61, 121, 161], "decay_rate": 0.2},  # timm counts these from 1.
}
SMOKE = PAPER | {"epochs": 2, "batch_size": 32, "train_num_samples": 256, "val_num_samples": 64}
SCALES = {"paper": PAPER, "published": PUBLISHED, "smoke": SMOKE}

if __name__ == "__main__":
    raise SystemExit(igo_timm.run_recipe(__doc__, SCALES, paper_model="resnet18"))
