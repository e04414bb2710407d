"""The study's tables and its figure. A part whose runs are not all made is left out, and named."""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from igo_timm.experiments._summary import Summary
from igo_timm.plan._trade import DEFAULT_GROWTH
from igo_timm.report._panels import Panel, Series, mean_and_spread
from trade_study.ledger import NotRun, Result, Trial
from trade_study.protocol import MARGIN, Protocol

Row = dict[str, Any]
Arms = Mapping[str, Sequence[Result]]
_MOST_UPDATES = 0.6
_STUDENTS_T = {2: 12.706, 5: 2.776}  # Two-sided 95%, by the number of seeds.


class Gain(NamedTuple):
    """In points of top-1, or in percent of the loss. Over 0 is better."""

    mean: float
    half_width: float

    def __str__(self) -> str:
        return f"{self.mean:+.2f} ({self.mean - self.half_width:+.2f} to {self.mean + self.half_width:+.2f})"


def gains(runs: Sequence[Result], others: Sequence[Result], measure: str) -> list[float]:
    pairs = zip(runs, others, strict=True)
    return [a.top1 - b.top1 if measure == "top1" else 100 * (1 - a.loss / b.loss) for a, b in pairs]


def gain(runs: Sequence[Result], others: Sequence[Result], measure: str) -> Gain:
    values = gains(runs, others, measure)
    if not all(map(math.isfinite, values)):
        return Gain(math.nan, math.nan)
    error = statistics.stdev(values) / math.sqrt(len(values))
    return Gain(statistics.fmean(values), _STUDENTS_T[len(values)] * error)


def summarise(protocols: Sequence[Protocol]) -> Summary:
    tables: dict[str, list[Row]] = {}
    panels: list[Panel] = []
    missing = []
    for protocol in protocols:
        name, schedules = protocol.workload.name, protocol.workload.schedules
        parts: list[tuple[str, str, Callable[[], Iterator[Row]]]] = [
            *(
                ("Final runs", f"{name}, {each}", partial(_final, protocol, each, panels))
                for each in schedules
            ),
            ("Diagnosis", name, partial(_diagnosis, protocol)),
            ("Too large a batch", name, partial(_too_large, protocol)),
            ("Batches tried", name, partial(_batches, protocol)),
            *(("Tuned settings", f"{name}, {each}", partial(_tuned, protocol, each)) for each in schedules),
        ]
        for heading, label, rows in parts:
            try:
                tables.setdefault(heading, []).extend([{"workload": label} | row for row in rows()])
            except NotRun:
                missing.append(f"{heading.lower()} ({label})")
    notes = ["A gain is in points of top-1, or in percent of the loss. Over 0 is better, for both."]
    notes += [f"Not yet run in full: {'; '.join(missing)}."] if missing else []
    return Summary(tables, {}, {"updates": panels} if panels else {}, notes)


def _share(runs: Sequence[Result], arms: Arms) -> float:
    """A run that diverged may have counted none."""
    own, stock = (max(run.updates for run in each) for each in (runs, arms["stock"]))
    return own / stock if own and stock else math.nan


def _final(protocol: Protocol, schedule: str, panels: list[Panel]) -> Iterator[Row]:
    arms, measure = protocol.final(schedule), protocol.workload.measure
    scores = {arm: mean_and_spread(getattr(run, measure) for run in runs) for arm, runs in arms.items()}
    panels.append(_panel(arms, measure, f"{protocol.workload.name}, {schedule}"))
    share = _share(arms["trade"], arms)
    over_stock, over_control = (gain(arms["trade"], arms[arm], measure) for arm in ("stock", "control"))
    yield {
        "measure": measure,
        **{arm: mean and round(mean, 4) for arm, (mean, _) in scores.items()},
        "updates kept": f"{share:.0%}",
        "gain over stock": str(over_stock),
        "gain over control": str(over_control),
        "goal met": over_stock.mean >= -100 * MARGIN and share <= _MOST_UPDATES and over_control.mean > 0,
    }


def _panel(arms: Arms, measure: str, title: str) -> Panel:
    """Paired gains, since the seeds differ by more than the arms do."""
    series, most = [], arms["stock"][0].updates
    for arm, runs in arms.items():
        mean, half_width = gain(runs, arms["stock"], measure)
        nudge = most // 30 if arm == "control" else 0  # Or its bar would hide the trade's.
        series.append(Series(arm, [runs[0].updates + nudge], [mean], [half_width], "dots"))
    series.append(Series("the goal's margin", [0, most], [-100 * MARGIN] * 2, style="dashed"))
    unit = "points" if measure == "top1" else "% of the loss"
    return Panel(
        "Updates (control nudged right)", f"Gain over stock ({unit})", series, title, key="bars: 95%"
    )


def _against_stock(runs: Sequence[Result], arms: Arms) -> Row:
    by_seed = ", ".join(f"{value:+.2f}" for value in gains(runs, arms["stock"], "loss"))
    return {"updates kept": f"{_share(runs, arms):.0%}", "gain in loss over stock, by seed": by_seed}


def _diagnosis(protocol: Protocol) -> Iterator[Row]:
    arms = protocol.diagnosis()
    for arm, runs in arms.items():
        if arm != "stock":
            yield {"rule": arm} | _against_stock(runs, arms)


def _too_large(protocol: Protocol) -> Iterator[Row]:
    def row(trial: Trial, arms: Arms) -> Row:
        scale = statistics.fmean(run.noise_scale for run in arms["stock"])
        noise = {"noise scale": float(f"{scale:.3g}"), "warns": scale < DEFAULT_GROWTH * trial.batch_size}
        return {"starting batch": trial.batch_size} | _against_stock(arms["trade"], arms) | noise

    yield row(protocol.stock().trial, protocol.diagnosis())
    yield row(*protocol.too_large())


def _batches(protocol: Protocol) -> Iterator[Row]:
    chosen, tried = protocol.batches()
    for trial, result in tried:
        yield _tuning_row(trial, result) | {"chosen": trial == chosen.trial}


def _tuned(protocol: Protocol, schedule: str) -> Iterator[Row]:
    for trial, result in (protocol.stock(schedule), protocol.control(schedule)):
        yield {"arm": trial.arm} | _tuning_row(trial, result)


def _tuning_row(trial: Trial, result: Result) -> Row:
    loss = round(result.loss, 4)
    return {"batch": trial.batch_size, "lr": trial.lr, "updates": result.updates, "held-out loss": loss}
