"""One optimizer step on ResNet18: SHB against torch's fused SGD, and QHM against pytorch-optimizer's."""

import time
from collections.abc import Callable
from typing import Any

import pytorch_optimizer
import timm
import torch
from harness import DEVICE, in_turn, parser, print_hardware, print_ratio, wait_for_device

from igo_timm import QHM, SHB

_STEPS = 3


def timer(cls: Any, **options: Any) -> Callable[[], float]:
    parameters = list(timm.create_model("resnet18_cifar").to(DEVICE).parameters())
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    optimizer = cls(parameters, lr=1e-3, momentum=0.9, **options)

    def milliseconds() -> float:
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
        "shb": timer(SHB),
        "fused SGD": timer(torch.optim.SGD, fused=True),
        "qhm": timer(QHM, nu=0.7),
        "qhm ma_yarats": timer(QHM, nu=0.7, variant="ma_yarats"),
        "their QHM": timer(pytorch_optimizer.QHM, nu=0.7),
    }
    results = in_turn(contenders, args.repeats, "ms")
    print_ratio(results, "shb", "fused SGD")
    print_ratio(results, "their QHM", "qhm")
    print_ratio(results, "their QHM", "qhm ma_yarats")


if __name__ == "__main__":
    main()
