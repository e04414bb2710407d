"""Sharpness in the runs of the paper's figure 5: does more smoothing find flatter minima?

Sharpness is the largest rise of a batch's loss when each weight may move by 0.0002, averaged over 1,024
training images in batches of 128. For scaled_sharpness, a weight may move by that share of its own size.
probe_loss is the loss of those images before any move. If the claim holds, the constant run, whose
smoothing never falls, ends with less sharpness than each graduated run. If the two measures disagree, the
claim is undecided: under BatchNorm, larger weights alone lower the unscaled one.
"""

import argparse
import runpy
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from torch import Tensor, nn

import igo_timm

RADIUS = 0.0002
ASCENT_STEPS = 20
IMAGES = 1024
BATCH_SIZE = 128
RECIPE = Path(__file__).parents[1] / "recipes" / "igo_methods.py"
# Every scale trains on the whole data set, so that the measured images are training images.
SUBSETS = ("train_num_samples", "val_num_samples")
# With one of these, the trainer may read or prepare its images otherwise than `first_images` does.
OTHER_IMAGES = {
    "--pretrained",
    "--init-from",
    "--model-kwargs",
    "--img-size",
    "--train-split",
    "--input-key",
    "--target-key",
    "--dataset-config",
    "--dataset-revision",
}
CHANGES: dict[str, dict[str, Any]] = {"paper": {"precision": "auto"}, "cpu": {}, "smoke": {"batch_size": 64}}


def largest_rise(loss: Callable[[Tensor], Tensor], weights: Tensor, radius: Tensor | float) -> float:
    """Search for the largest rise of `loss` when each weight may move by `radius`.

    This is projected ascent along the gradient's sign. A step that gains nothing is undone and halved.
    """
    lowest, highest = weights - radius, weights + radius
    start, gradient = loss_and_gradient(loss, weights)
    best, step = start, 2 * radius
    for _ in range(ASCENT_STEPS):
        candidate = (weights + step * gradient.sign()).clamp(lowest, highest)
        candidate_loss, candidate_gradient = loss_and_gradient(loss, candidate)
        if candidate_loss > best:
            weights, best, gradient = candidate, candidate_loss, candidate_gradient
        else:
            step = step / 2
    return best - start


def loss_and_gradient(loss: Callable[[Tensor], Tensor], weights: Tensor) -> tuple[float, Tensor]:
    weights = weights.detach().requires_grad_()
    value = loss(weights)
    (gradient,) = torch.autograd.grad(value, weights)
    return value.item(), gradient


def batch_loss(model: nn.Module, images: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Return the batch's loss with the vector `weights` in place of the model's, which stay as they are."""
    own = dict(model.named_parameters())
    pieces = weights.split([parameter.numel() for parameter in own.values()])
    moved = {name: piece.view(own[name].shape) for name, piece in zip(own, pieces, strict=True)}
    logits = torch.func.functional_call(model, moved, images)
    return nn.functional.cross_entropy(logits.double(), labels)


@dataclass(frozen=True)
class Sharpness:
    """An `on_epoch` callback that adds the model's sharpness to the last epoch's row."""

    images: np.ndarray
    labels: np.ndarray
    training_images: int

    def __call__(self, row: dict[str, Any], model: nn.Module) -> None:
        if row["samples"] != self.training_images:
            raise igo_timm.IGOError("sharpness is measured on training images, so train on all of them")
        if row["epoch"] + 1 < row["epochs"]:  # Measuring takes longer than an epoch.
            return
        model.eval()
        weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
        images = torch.from_numpy(self.images).to(weights.device).split(BATCH_SIZE)
        labels = torch.from_numpy(self.labels).to(weights.device).split(BATCH_SIZE)
        losses = [partial(batch_loss, model, *batch) for batch in zip(images, labels, strict=True)]
        # TF32, the default for convolutions on a GPU, would round so small a move away.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            row["probe_loss"] = statistics.fmean(loss(weights).item() for loss in losses)
            for name, radius in (("sharpness", RADIUS), ("scaled_sharpness", RADIUS * weights.abs())):
                row[name] = statistics.fmean(largest_rise(loss, weights, radius) for loss in losses)


@cache
def first_images(dataset: str) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the first training images as the trainer normalises them, their labels, and the split's size."""
    train = datasets.load_dataset(dataset, split="train")
    pixels = np.stack([np.asarray(image) for image in train["img"]])
    mean = pixels.mean(axis=(0, 1, 2))
    std = np.array([pixels[..., channel].std() for channel in range(3)])
    images = ((pixels[:IMAGES] - mean) / std).astype(np.float32)
    return images.transpose(0, 3, 1, 2).copy(), np.array(train[:IMAGES]["fine_label"]), len(train)


def check_same_images(model: str, arguments: list[str]) -> None:
    """Refuse a command whose runs may see other images than the measured ones."""
    refused = sorted(OTHER_IMAGES.intersection(argument.partition("=")[0] for argument in arguments))
    if ":" in model or "." in model:  # Named weights bring their own size and normalisation.
        refused.append(f"--model {model}")
    if refused:
        raise igo_timm.IGOError(
            f"{refused[0]} may change the images that the runs see, and sharpness would be measured on "
            f"others; leave it out"
        )


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--dataset", default="uoft-cs/cifar100")
    flags, others = parser.parse_known_args(argv)  # The callback needs this flag, as `run_experiment` does.

    def grid(scale: str, model: str) -> list[dict[str, Any]]:
        check_same_images(model, others)
        changes = CHANGES[scale] | {"on_epoch": Sharpness(*first_images(flags.dataset))}
        return [
            {name: value for name, value in run.items() if name not in SUBSETS} | changes
            for run in runpy.run_path(str(RECIPE))["grid"](scale, model)
            if run["group"] == "SHB"
        ]

    return igo_timm.run_experiment("curves", grid, description=__doc__, argv=argv)


if __name__ == "__main__":
    raise SystemExit(main())
