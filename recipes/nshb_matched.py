"""Constant settings against each graduated method, for NSHB at the rate that matches SHB's.

The paper runs both optimizers at lr 0.1, where NSHB's steps are a tenth of SHB's. These are the NSHB runs of
igo_methods.py at lr 1. A method that keeps the momentum then differs from SHB's only in the formula for δ.
"""

import runpy
from pathlib import Path
from typing import Any

import igo_timm


def grid(scale: str, model: str) -> list[dict[str, Any]]:
    runs = runpy.run_path(str(Path(__file__).with_name("igo_methods.py")))["grid"](scale, model)
    return [run | {"lr": 1.0} for run in runs if run["group"] == "NSHB"]


if __name__ == "__main__":
    raise SystemExit(igo_timm.run_experiment("curves", grid, description=__doc__))
