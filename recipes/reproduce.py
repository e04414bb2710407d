"""The experiments of Sato and Iiduka, arXiv 2402.02325, version 1, by the numbers of their figures.

At paper scale, runs take bf16 where the device is fast at it; --precision fp32 gives the paper's. Grown
batches are rounded to multiples of 128, and BatchNorm sees up to eight starting batches at a time.
"""

from collections.abc import Callable
from typing import Any

import batch_sweep
import critical_batch
import igo_methods
import lr_schedules

import igo_timm

Grid = Callable[[str, str], list[dict[str, Any]]]
NETWORKS = {"ResNet18": "resnet18_cifar", "WRN-28-10": "wrn28_10"}
METHODS = ("constant settings against each graduated method", "curves", igo_methods.grid)
SCHEDULES = ("learning-rate schedules", "curves", lr_schedules.grid)
SWEEP = ("accuracy against batch size", "batch_sweep", batch_sweep.grid)
CRITICAL = ("the critical batch size", "critical_batch", critical_batch.grid)


def experiment(
    figures: list[int], network: str, kind: tuple[str, str, Grid], optimizer: str = ""
) -> dict[str, Any]:
    """Describe the experiment behind some figures, for one optimizer's runs or by default for all."""
    title, summary, whole_grid = kind

    def grid(scale: str, model: str) -> list[dict[str, Any]]:
        faster = {"precision": "auto"} if scale == "paper" else {}
        return [run | faster for run in whole_grid(scale, model) if optimizer in ("", run["group"])]

    word = "Figures" if len(figures) > 1 else "Figure"
    numbers = f"{word} {', '.join(map(str, figures))}"
    return {
        "figures": figures,
        "description": f"{numbers} ({network} in the paper): {title}, for {optimizer or 'SGD, SHB and NSHB'}",
        "summary": summary,
        "grid": grid,
        "model": NETWORKS[network],
    }


# The most important first.
EXPERIMENTS = [
    experiment([5, 16], "ResNet18", METHODS, "SHB"),
    experiment([18], "ResNet18", METHODS, "NSHB"),
    experiment([22], "ResNet18", SCHEDULES, "SHB"),
    experiment([23], "ResNet18", SCHEDULES, "NSHB"),
    experiment([17], "WRN-28-10", METHODS, "SHB"),
    experiment([19], "WRN-28-10", METHODS, "NSHB"),
    experiment([24], "WRN-28-10", SCHEDULES, "SHB"),
    experiment([25], "WRN-28-10", SCHEDULES, "NSHB"),
    experiment([4, 14], "ResNet18", SWEEP),
    experiment([2, 6, 7], "ResNet18", CRITICAL),
    experiment([15], "WRN-28-10", SWEEP),
    experiment([8, 9], "WRN-28-10", CRITICAL),
    {
        "figures": [3, 10, 11, 12, 13, 20, 21],
        "description": "Figures 3, 10 to 13, 20, 21: the degree of smoothing, and decay rates",
        "summary": "smoothing",
    },
]

if __name__ == "__main__":
    raise SystemExit(igo_timm.run_experiment(EXPERIMENTS, description=__doc__))
