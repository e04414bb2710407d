"""One optimizer step on ResNet18: a rescaled AdamW against a plain one, and SHB and QHM against others'."""

import time
from collections.abc import Callable
from typing import Any

import pytorch_optimizer
import timm
import torch
from harness import DEVICE, in_turn, parser, print_hardware, print_ratio, wait_for_device

from igo_timm import QHM, SHB
from igo_timm.optim._families import OptimizerFamily
from igo_timm.optim._rescaling import Rescaling

_STEPS = 3
_GROWTH = 4.0


def timer(cls: Any, *, rescaled: str | None = None, **options: Any) -> Callable[[], float]:
    """Return a function that times one step, in milliseconds.

    `rescaled` says what the loop does with the gradients after a rescaled step: "discards" or "keeps" them.
    """
    parameters = list(timm.create_model("resnet18_cifar").to(DEVICE).parameters())
    gradients = [torch.randn_like(parameter) for parameter in parameters]
    optimizer = cls(parameters, lr=1e-3, **options)
    if rescaled:
        family = OptimizerFamily(optimizer, None)
        Rescaling.of(optimizer, family, restores_gradients=rescaled == "keeps").set(_GROWTH)

    def milliseconds() -> float:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient.clone()  # A step that does not restore them would compound its factor.
        optimizer.step()
        wait_for_device()
        start = time.perf_counter()
        for _ in range(_STEPS):
            optimizer.step()
        wait_for_device()
        return 1000 * (time.perf_counter() - start) / _STEPS

    return milliseconds


def main() -> None:
    args = parser(__doc__, repeats=201).parse_args()
    print_hardware()
    contenders = {
        "fused AdamW": timer(torch.optim.AdamW, fused=True),
        "rescaled": timer(torch.optim.AdamW, fused=True, rescaled="discards"),
        "rescaled, gradients kept": timer(torch.optim.AdamW, fused=True, rescaled="keeps"),
        "shb": timer(SHB, momentum=0.9),
        "fused SGD": timer(torch.optim.SGD, momentum=0.9, fused=True),
        "qhm": timer(QHM, momentum=0.9, nu=0.7),
        "qhm ma_yarats": timer(QHM, momentum=0.9, nu=0.7, variant="ma_yarats"),
        "their QHM": timer(pytorch_optimizer.QHM, momentum=0.9, nu=0.7),
    }
    results = in_turn(contenders, args.repeats, "ms")
    print_ratio(results, "rescaled", "fused AdamW")
    print_ratio(results, "rescaled, gradients kept", "fused AdamW")
    print_ratio(results, "shb", "fused SGD")
    print_ratio(results, "their QHM", "qhm")
    print_ratio(results, "their QHM", "qhm ma_yarats")


if __name__ == "__main__":
    main()
