"""`igo-timm demo`: a cosine against its trade, and constant against graduated settings, on small digits."""

import argparse
import logging
from datetime import datetime
from pathlib import Path
from typing import Any

import igo_timm
from igo_timm._errors import IGOError
from igo_timm.cli._support import is_main_process
from igo_timm.report._tables import text_table

_COSINE = {
    "model": "convnet_cifar_small",
    "sched": "cosine",
    "sched_kwargs": {"step_on_epochs": False},
    "batch_size": 20,
    "lr": 2e-3,
}
_RUNS: dict[str, tuple[str, dict[str, Any]]] = {
    "cosine": ("AdamW, with a learning rate that decays along a cosine", {"opt": "adamw", **_COSINE}),
    "traded": ("the same run, but the batch grows in place of that decay", {"opt": "igo_adamw", **_COSINE}),
    "constant": ("SGD with momentum, at one learning rate and batch size", {"method": "constant"}),
    "graduated": ("the paper's method, which lowers that rate and grows the batch", {"method": "lr_batch"}),
}
_SETTINGS: dict[str, Any] = {
    "model": "convnet_cifar",
    "epochs": 10,
    "batch_size": 32,
    "lr": 0.05,
    "augment": "none",
    "holdout": 0.25,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="Default: a new one under runs/.")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="[0]")


def run(args: argparse.Namespace) -> None:
    from igo_timm.report._figures import plot_curves

    output = args.output or Path("runs", f"{datetime.now():%Y%m%d-%H%M%S}-demo")
    digits, runs = _digits(), {}
    logging.getLogger("igo_timm").setLevel(logging.WARNING)  # A line for each run, and not for each epoch.
    for name, (words, own) in _RUNS.items():
        if is_main_process():
            print(f'Training "{name}" on small digits: {words}.', flush=True)
        settings = _SETTINGS | own | {"seed": args.seed}
        runs[name] = igo_timm.train(dataset=digits, output=output / name, resume="auto", **settings).metrics
    if not is_main_process():
        return
    plot_curves(runs, output / "demo.png")
    results = [
        {
            "run": name,
            "accuracy %": round(rows[-1]["eval_top1"], 2),
            "training loss": round(rows[-1]["train_loss"], 4),
            "optimizer steps": sum(row["updates"] for row in rows),
            "model": (_SETTINGS | _RUNS[name][1])["model"],
        }
        for name, rows in runs.items()
    ]
    print(f"\n{text_table(results)}\n\nThe learning curves are in {output / 'demo.png'}.")


def _digits() -> Any:
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise IGOError(
            'the demo needs scikit-learn: pip install ".[demo]" in a checkout of igo_timm'
        ) from None
    import datasets
    from PIL import Image

    digits = load_digits()
    images = [Image.fromarray((image * (255 / 16)).round().astype("uint8")) for image in digits.images]
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(num_classes=10)})
    return datasets.Dataset.from_dict({"image": images, "label": digits.target}, features)
