"""Implements `igo-timm demo`, which trains on small digits with a cosine schedule and with its trade."""

import argparse
import logging
import math
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import igo_timm
from igo_timm._errors import IGOError
from igo_timm.cli._support import is_main_process
from igo_timm.report._tables import text_table

_RUNS = {  # The optimizer's name is all that differs.
    "baseline": ("adamw", "the learning rate decays along a cosine"),
    "traded": ("igo_adamw", "the batch grows in place of part of that decay"),
}
_SETTINGS: dict[str, Any] = {
    "model": "convnet_cifar_small",
    "sched": "cosine",
    "sched_kwargs": {"step_on_epochs": False},
    "epochs": 10,
    "batch_size": 20,
    "lr": 2e-3,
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
    for name, (opt, words) in _RUNS.items():
        if is_main_process():
            print(f'Training "{name}" on small digits, with --opt {opt}: {words}.', flush=True)
        folder = output / name
        result = igo_timm.train(
            dataset=digits, output=folder, resume="auto", opt=opt, seed=args.seed, **_SETTINGS
        )
        runs[name] = result.metrics
    if not is_main_process():
        return
    plot_curves(runs, output / "demo.png")
    results = [{"run": name, **_summary(metrics)} for name, metrics in runs.items()]
    print(f"\n{text_table(results)}\n")
    print(_conclusion(results[0], results[1], images=runs["baseline"][-1]["eval_samples"]))
    print(f"The learning curves are in {output / 'demo.png'}.")


def _summary(metrics: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    last = metrics[-1]
    return {
        "optimizer steps": sum(row["updates"] for row in metrics),
        "last batch size": last["batch_size"],
        "accuracy %": round(last["eval_top1"], 2),
        "errors": round(last["eval_samples"] * (1 - last["eval_top1"] / 100)),
    }


def _conclusion(baseline: Mapping[str, Any], traded: Mapping[str, Any], images: int) -> str:
    """Say how many steps the trade saved, and whether the two runs' errors differ by more than chance."""
    saved = 1 - traded["optimizer steps"] / baseline["optimizer steps"]
    more_errors = traded["errors"] - baseline["errors"]
    # A count of rare errors has a variance about equal to itself. Two standard deviations count as chance.
    if abs(more_errors) <= 2 * math.sqrt(traded["errors"] + baseline["errors"]):
        verdict = "so few images cannot tell the two apart"
    else:
        verdict = f"it is {'worse' if more_errors > 0 else 'better'} by more than chance"
    return (
        f"The trade trained the same network on the same samples in {saved:.0%} fewer optimizer steps.\n"
        f"It gets {traded['errors']} of {images} unseen images wrong, and the baseline {baseline['errors']}: "
        f"{verdict}.\n"
        "Fewer steps save time where a step costs much beside its samples, as with several devices."
    )


def _digits() -> Any:
    """Return scikit-learn's 8×8 digits, which ship with it, as a `datasets.Dataset`."""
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
