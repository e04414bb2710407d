"""Where an epoch's time goes. All parts are timed within one run, so a slow machine slows them alike."""

import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from contenders import FULL_EPOCH
from harness import parser, print_hardware, spread, wait_for_device

import igo_timm
from igo_timm.cli._allocator import keep_freed_memory
from igo_timm.trainer import _loop
from igo_timm.trainer._step import Stepper, SummedLoss


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--model", default="convnet_cifar")
    flags.add_argument("--samples", type=int, default=FULL_EPOCH, help="Training images in an epoch.")
    args = flags.parse_args()
    print_hardware()
    keep_freed_memory()
    epochs: list[Counter[str]] = []

    def timed(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments, **keywords)
            wait_for_device()
            if epochs:
                epochs[-1][part] += time.perf_counter() - start  # type: ignore[assignment]
            return result

        return call

    def epoch(*arguments: Any, run: Any = timed("epoch", _loop.TrainingLoop._epoch)) -> Any:  # noqa: B008
        epochs.append(Counter())
        return run(*arguments)

    def update(stepper: Stepper, batches: Iterator[Any], *arguments: Any, run: Any = Stepper.update) -> Any:
        return run(stepper, iter(timed("data", partial(next, batches, None)), None), *arguments)

    with (
        patch.object(_loop.TrainingLoop, "_epoch", epoch),
        patch.object(Stepper, "update", update),
        patch.object(SummedLoss, "__call__", timed("forward and backward", SummedLoss.__call__)),
        patch.object(torch.Tensor, "backward", timed("forward and backward", torch.Tensor.backward)),
        patch.object(torch.amp.GradScaler, "step", timed("optimizer", torch.amp.GradScaler.step)),
        patch.object(_loop, "score", timed("evaluation", _loop.score)),
        tempfile.TemporaryDirectory() as output,
    ):
        sizes = {"train_num_samples": args.samples, "val_num_samples": args.samples // 5}
        igo_timm.train(args.model, args.dataset, output=output, opt="shb", epochs=args.repeats + 1, **sizes)
    for parts in epochs:
        parts["other"] = 2 * parts["epoch"] - parts.total()
    for part in ("forward and backward", "evaluation", "data", "optimizer", "other"):
        print(f"{part}: {spread([100 * parts[part] / parts['epoch'] for parts in epochs[1:]])} %")


if __name__ == "__main__":
    main()
