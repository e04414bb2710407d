"""Adapts timm's AutoAugment, random erasing and mixup to draw from our seeds and to take any batch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from timm.data import Mixup, create_transform
from timm.data.random_erasing import RandomErasing
from torch import Tensor, nn

from igo_timm._errors import IGOError
from igo_timm._seeding import generators_kept
from igo_timm.trainer.data._images import seed_global_generators
from igo_timm.trainer.data._settings import DataSettings


def check_auto_augment(policy: str | None) -> None:
    """Refuse an `--aa` policy that timm cannot read, by trying it on a blank image."""
    if policy is None:
        return
    try:
        step: Callable[[Image.Image], Any] = create_transform(8, is_training=True, auto_augment=policy)
        with generators_kept(torch.device("cpu")):
            step(Image.new("RGB", (8, 8)))
    except (AssertionError, ValueError, IndexError, KeyError, TypeError) as error:
        raise IGOError(
            f"timm cannot read --aa {policy}: {error}. It takes policies such as rand-m9-mstd0.5-inc1, "
            f"original, v0 and augmix-m5"
        ) from error


def erase_(
    images: Tensor, draws: np.ndarray, settings: DataSettings, upload: Callable[[Tensor], Tensor]
) -> None:
    """Apply timm's random erasing to normalised images in place, seeding each from its entry in `draws`.

    timm erases blank tensors on the CPU, which go to the device together, so that nothing waits for it.
    """
    chosen = np.flatnonzero(draws / 2**64 < settings.reprob)
    sheets = torch.full((len(chosen), *images.shape[1:]), torch.nan, dtype=images.dtype)
    eraser = RandomErasing(1.0, mode=settings.remode, max_count=settings.recount, device="cpu")
    with generators_kept(torch.device("cpu")):
        for sheet, draw in zip(sheets, draws[chosen].tolist(), strict=True):
            seed_global_generators(draw)
            eraser(sheet)
    sheets, rows = upload(sheets), upload(torch.from_numpy(chosen))
    images[rows] = torch.where(sheets.isnan(), images[rows], sheets)


class Mixer:
    """Applies timm's `Mixup` to one micro-batch, in place, with NumPy's global generator.

    The targets are not smoothed: the loss does that.
    """

    def __init__(self, num_classes: int, **options: Any) -> None:
        self._num_classes = num_classes
        self._mixup = Mixup(num_classes=num_classes, label_smoothing=0.0, **options)

    def __call__(self, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        images, labels = batch
        targets = nn.functional.one_hot(labels, self._num_classes).to(torch.float32)
        if paired := len(labels) // 2 * 2:  # timm mixes pairs, so an odd batch's last image stays as it is.
            _, targets[:paired] = self._mixup(images[:paired], labels[:paired])
        return images, targets
