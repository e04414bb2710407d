"""Makes the paper's figures that need no training, and shows graduation on a function with many valleys."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from igo_timm import theory
from igo_timm.plan._noise import PAPER_CONSTANTS
from igo_timm.report._panels import Panel, Series
from igo_timm.report._tables import Rows
from igo_timm.trainer.experiments._summary import Summary

_SETTINGS: dict[str, Any] = {"lr": 0.1, "momentum": 0.9}
_EPSILON = 0.5
_BATCH_SIZE = 256
_BATCH_SIZES = [2**exponent for exponent in range(1, 14)]
_STAGES = 200
# Appendix C.3 prints each δ as sqrt(a/b + c). These are a and c.
_PRINTED_DELTAS = {
    "resnet18": {"sgd": (12.8, 0), "shb": (21, 2.57), "nshb": (5.4, 0.66)},
    "wrn28_10": {"sgd": (0.1, 0), "shb": (0.65, 2.26), "nshb": (0.04, 0.59)},
}
_STARTS = (-2.9, -2.1, -1.2, -0.6, 0.9, 1.5, 2.7)
_SMALL_STEP = 0.01


def summarise_smoothing() -> Summary:
    """Compute the tables and figures of the paper's theory, which need no training.

    They show δ against the batch size, which learning-rate decays meet inequality 18, and where
    gradient descents end on a function with many valleys.
    """
    constants = [_constants(model, name) for model, row in PAPER_CONSTANTS.items() for name in row]
    deltas = [
        {"model": row["model"], "optimizer": row["optimizer"], "batch_size": size, "delta": _delta(row, size)}
        for row in constants
        for size in _BATCH_SIZES
    ]
    beside_paper = [row | _printed(row["model"], row["optimizer"]) for row in constants]
    verdicts, rates, decay_panels = _decay()
    ends, valley_panels, valley_note = _valleys()
    return Summary(
        {"Constants": beside_paper, "Inequality 18": verdicts, "A function with many valleys": ends},
        {"constants": constants, "delta": deltas, "decay_rates": rates, "valleys": ends},
        {"delta": _delta_panels(deltas), "decay_rates": decay_panels, "valleys": valley_panels},
        [
            f"critical_batch and grad_norm are the paper's measurements. variance follows from "
            f"proposition 3.1 at ε = {_EPSILON}, and delta is at lr 0.1, momentum 0.9, batch {_BATCH_SIZE}. "
            f"Inequality 18 is checked over {_STAGES} stages, counted from 0.",
            valley_note,
        ],
    )


def _constants(model: str, optimizer: str) -> dict[str, Any]:
    _, grad_norm, critical_batch = PAPER_CONSTANTS[model][optimizer]
    row = {"model": model, "optimizer": optimizer, "critical_batch": critical_batch}
    variance = theory.variance_from_critical_batch(
        optimizer, critical_batch=critical_batch, epsilon=_EPSILON, **_SETTINGS
    )
    row |= {"variance": variance, "grad_norm": grad_norm}
    return row | {"delta": _delta(row, _BATCH_SIZE)}


def _delta(row: dict[str, Any], batch_size: int) -> float:
    noise = {name: row[name] for name in ("variance", "grad_norm")}
    return theory.degree_of_smoothing(row["optimizer"], batch_size=batch_size, **noise, **_SETTINGS)


def _printed(model: str, optimizer: str) -> dict[str, float]:
    over_batch, floor = _PRINTED_DELTAS[model][optimizer]
    delta = round(math.sqrt(over_batch / _BATCH_SIZE + floor), 3)
    return {"paper_variance": PAPER_CONSTANTS[model][optimizer].variance, "paper_delta": delta}


def _delta_panels(deltas: Rows) -> list[Panel]:
    def line(model: str, optimizer: str) -> Series:
        values = [row["delta"] for row in deltas if (row["model"], row["optimizer"]) == (model, optimizer)]
        return Series(optimizer.upper(), _BATCH_SIZES, values, style="points")

    return [
        Panel("Batch size", "Degree of smoothing δ", [line(model, name) for name in row], model, True, log_y)
        for log_y in (False, True)
        for model, row in PAPER_CONSTANTS.items()
    ]


def _decay() -> tuple[Rows, Rows, list[Panel]]:
    """Check learning-rate schedules against the paper's bound on decay. Return verdicts, rates and panels."""
    every = range(_STAGES)
    schedules = {
        "constant": [1.0 for _ in every],
        "cosine": [1 + math.cos(math.pi * m / _STAGES) for m in every],
        "exponential 0.9": [0.9**m for m in every],
        **{f"polynomial {p:g}": [(_STAGES - m) ** p for m in every] for p in (0.1, 0.5, 0.9, 1)},
    }
    verdicts = []
    for name, values in schedules.items():
        failure = theory.first_decay_violation(values)
        paper_holds = name.startswith("polynomial")  # Appendix F.4.
        verdicts.append(
            {"schedule": name, "holds": failure is None, "paper_holds": paper_holds, "first_failure": failure}
        )

    stages = every[1:]
    rates = {name: [b / a for a, b in itertools.pairwise(values)] for name, values in schedules.items()}
    rates["least allowed"] = [theory.decay_rate_bound(m, _STAGES) for m in stages]
    rows = [{"stage": m, **{name: values[m - 1] for name, values in rates.items()}} for m in stages]

    def panel(title: str, part: slice, leave_out: str = "") -> Panel:
        series = [
            Series(name, stages[part], values[part], style="line" if name in schedules else "dashed")
            for name, values in rates.items()
            if name != leave_out
        ]
        return Panel("Stage m", "Decay rate γ", series, title)

    panels = [
        panel("Allowed: from the dashed line to just under 1", slice(None)),
        panel("The first 140 stages, enlarged", slice(140), leave_out="exponential 0.9"),
        panel("The last 10 stages", slice(-10, None)),
    ]
    return verdicts, rows, panels


def _many_valleys(x: Sequence[float]) -> float:
    return x[0] ** 2 / 2 + (1 - math.cos(9 * x[0])) / 3


def _valleys() -> tuple[Rows, list[Panel], str]:
    """Descend `_many_valleys` with and without graduation. Return the end points, panels and a note."""
    variance, grad_norm, _ = PAPER_CONSTANTS["resnet18"]["shb"]
    stages = theory.graduated_stages(
        "shb", epsilon=1, sigma=1, lipschitz=6, d_bar=1, h3=0, h4=1, variance=variance, grad_norm=grad_norm
    )
    small_steps = [replace(stage, delta=0, lr=_SMALL_STEP) for stage in stages]
    paths = [
        (label, theory.graduated_descent(_many_valleys, [start], schedule)[:, 0].tolist())
        for label, schedule in (("graduated", stages), ("fixed small step", small_steps))
        for start in _STARTS
    ]
    ends = [
        {"method": label, "start": start, "x": round(end, 4) + 0, "f": round(_many_valleys([end]), 4)}
        for label, (start, *_, end) in paths
    ]

    xs = [index / 50 for index in range(-160, 161)]
    landscape = []
    for delta in (0, stages[-15].delta, stages[0].delta):
        values = [theory.Smoothed(_many_valleys, delta)([x]) for x in xs]
        landscape.append(Series(f"smoothed, δ = {delta:.2f}" if delta else "f", xs, values))
    landscape += [Series(row["method"], [row["x"]], [row["f"]], style="dots") for row in ends]
    steps = list(itertools.accumulate((stage.steps for stage in stages), initial=1))
    moves = [Series(label, steps, path) for label, path in paths]
    panels = [
        Panel("x", "f(x)", landscape, "The function, and where the runs end"),
        Panel("Steps + 1", "x", moves, f"Runs from {len(_STARTS)} starts", log_x=True),
    ]
    note = (
        f"The function with many valleys is f(x) = x²/2 + (1 − cos 9x)/3, least at x = 0. Algorithm 3 takes "
        f"{len(stages)} stages and {steps[-1] - 1:,} steps on it. Plain gradient descent takes as many, "
        f"at lr {_SMALL_STEP}."
    )
    return ends, panels, note
