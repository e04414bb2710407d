"""Measuring contenders in turn, and printing each ratio with its spread."""

import argparse
import multiprocessing
import os
import platform
import statistics
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

from igo_timm.trainer._model import has_fast_bf16
from igo_timm.trainer.data._settings import DEFAULT_DATASET

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def parser(description: str | None, repeats: int = 3) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--dataset", default=DEFAULT_DATASET, help="CIFAR-100, on the Hub or in a folder.")
    parser.add_argument("--repeats", type=int, default=repeats)
    return parser


def print_hardware() -> None:
    name = (
        torch.cuda.get_device_name()
        if DEVICE.type == "cuda"
        else torch.cpu.get_capabilities().get("cpu_name")
    )
    bf16 = "with" if has_fast_bf16(DEVICE) else "without"
    print(
        f"{name}, {bf16} fast bf16; {os.cpu_count()} cores;",
        f"torch {torch.__version__}, Python {platform.python_version()}",
    )


def in_turn(contenders: Mapping[str, Callable[[], float]], repeats: int, unit: str) -> dict[str, list[float]]:
    """Alternating spreads a machine's slow spells over all contenders."""
    results: dict[str, list[float]] = {name: [] for name in contenders}
    for repeat in range(repeats):
        for name in reversed(list(contenders)) if repeat % 2 else contenders:
            results[name].append(contenders[name]())
    for name, values in results.items():
        print(f"{name}: {spread(values)} {unit}", flush=True)
    return results


def print_ratio(results: Mapping[str, Sequence[float]], top: str, bottom: str) -> None:
    if top in results and bottom in results:
        print(
            f"{top} / {bottom}: {spread([a / b for a, b in zip(results[top], results[bottom], strict=True)])}"
        )


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.4g} ({min(values):.4g} to {max(values):.4g})"


def alone(function: Callable[..., float], *args: object, **kwargs: object) -> Callable[[], float]:
    """`function` in a process of its own, so that no contender inherits another's memory or settings."""

    def run() -> float:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["igo_timm.trainer._train"])
        with ProcessPoolExecutor(1, context, initializer=_start_workers_as_usual) as pool:
            return pool.submit(partial(function, *args, **kwargs)).result()

    return run


def _start_workers_as_usual() -> None:
    """Otherwise each loader worker would import torch anew, which no user's does."""
    multiprocessing.set_start_method(None, force=True)


def wait_for_device() -> None:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
