"""The tables and the figure of trade_study.py, from whatever runs its CSV file holds."""

import csv
import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from scipy import stats

from igo_timm.report._figures import save_pdf_beside

TUNING_ARM = "tuning"
_RESULT_COLUMNS = "Workload, Arm, Baseline, Updates kept, Unit, Gain over baseline, Gain over control, Goal"
MARGINS = {"points of top-1": 0.2, "% of the loss": 0.1}
ARM_TITLES = {"trade": "The trade", "boost": "With batch_boost=2"}


class StudyRun(NamedTuple):
    scale: str
    workload: str
    arm: str
    seed: int


Rows = dict[StudyRun, dict[str, str]]


class Goal(NamedTuple):
    """The part of the baseline's updates that a traded arm may keep, and whether the control is its rival."""

    most_updates: float
    has_control: bool


class Gain(NamedTuple):
    """One arm's gain over another, on the seeds that both have. `kept` is the ratio of their updates."""

    mean: float
    half_width: float
    unit: str
    kept: float
    seeds: int
    other_score: float

    def __str__(self) -> str:
        interval = f" ({self.mean - self.half_width:+.2f} to {self.mean + self.half_width:+.2f})"
        return f"{self.mean:+.2f}{interval * (self.seeds > 1)}, n = {self.seeds}"


def read_runs(table: Path) -> Rows:
    lines = table.read_text(encoding="utf-8-sig").splitlines() if table.exists() else []
    try:
        return {
            StudyRun(r["scale"], r["workload"], r["arm"], int(r["seed"])): r for r in csv.DictReader(lines)
        }
    except (KeyError, TypeError, ValueError) as error:
        raise SystemExit(f"{table} is not as this study wrote it ({error!r}); restore it") from None


def gain(rows: Rows, workload: str, arm: str, other: str = "baseline") -> Gain | None:
    runs = [run for run in rows if (run.workload, run.arm) == (workload, arm)]
    pairs = [(rows[run], rows[twin]) for run in runs if (twin := run._replace(arm=other)) in rows]
    if not pairs:
        return None
    if len({row["text_crc"] for pair in pairs for row in pair}) > 1:
        raise SystemExit(f"the runs of {workload} read different texts; give each text its own --output")
    measure, unit = ("top1", "points of top-1") if pairs[0][0]["top1"] else ("loss", "% of the loss")
    scores = [(float(a[measure]), float(b[measure])) for a, b in pairs]
    gains = [a - b if measure == "top1" else 100 * (1 - a / b) for a, b in scores]
    half_width = stats.t.ppf(0.975, len(gains) - 1) * stats.sem(gains) if len(gains) > 1 else math.nan
    kept = statistics.fmean(int(a["updates"]) / int(b["updates"]) for a, b in pairs)
    return Gain(
        statistics.fmean(gains), half_width, unit, kept, len(gains), statistics.fmean(b for _, b in scores)
    )


def verdict(trade: Gain, over_control: Gain | None, goal: Goal) -> str:
    goals = {
        "quality": trade.mean >= -MARGINS[trade.unit],
        "updates": trade.kept <= goal.most_updates,
        "control": not over_control or over_control.mean + over_control.half_width >= 0,
    }
    return "met" if all(goals.values()) else "missed: " + ", ".join(name for name in goals if not goals[name])


def draw(rows: Rows, workloads: list[str], path: Path) -> None:
    """Draw a line for each workload's gain, in a column of panels for each arm and a row for each unit."""
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    figure.suptitle("Gain over the baseline: means of n paired seeds, with 95% intervals")
    grid = figure.add_gridspec(len(MARGINS), len(ARM_TITLES), height_ratios=(1, 2))
    for row, unit in enumerate(MARGINS):
        for column, (arm, title) in enumerate(ARM_TITLES.items()):
            gains = {name: each for name in workloads if (each := gain(rows, name, arm))}
            gains = {name: each for name, each in gains.items() if each.unit == unit}
            panel = figure.add_subplot(grid[row, column])
            for place, each in enumerate(gains.values()):
                color = "C0" if each.mean >= -MARGINS[unit] else "C3"
                panel.errorbar(each.mean, place, xerr=each.half_width, fmt="o", color=color, capsize=3)
            labels = [f"{name}: {each.kept:.0%} of updates, n = {each.seeds}" for name, each in gains.items()]
            panel.set_yticks(range(len(labels)), labels, fontsize="small")
            panel.set_ylim(len(labels), -1)
            panel.axvline(0, color="black", linewidth=0.8)
            panel.set(xlabel=f"{unit}; right is better", title="" if row else title)
    figure.savefig(path, dpi=120)
    save_pdf_beside(figure, path)


def markdown(header: str, rows: list[list[object]]) -> str:
    lines: list[Sequence[object]] = [header.split(", "), ["---"] * len(header.split(", ")), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def write_summary(table: Path, protocol: list[StudyRun], goals: Mapping[str, Goal], folder: Path) -> str:
    """Write summary.md and its figure, and return the summary's text."""
    scale, workloads = protocol[0].scale, list(dict.fromkeys(run.workload for run in protocol))
    rows = {
        run: row
        for run, row in read_runs(table).items()
        if run.scale == scale and not run.arm.startswith(TUNING_ARM)
    }
    final = {run: rows[run] for run in protocol if run in rows}
    missing: dict[tuple[str, str], list[str]] = {}
    for run in protocol:
        if run not in rows:
            missing.setdefault((run.workload, run.arm), []).append(str(run.seed))
    results: list[list[object]] = []
    for name in workloads:
        is_whole = all(name != each for each, _ in missing)
        for arm, goal in goals.items():
            if traded := gain(final, name, arm):
                control = gain(final, name, arm, "control") if goal.has_control else None
                scores = [
                    f"{traded.other_score:.4g}",
                    f"{traded.kept:.1%}",
                    traded.unit,
                    traded,
                    control or "",
                ]
                results.append(
                    [name, arm, *scores, verdict(traded, control, goal) if is_whole else "runs missing"]
                )
    others = {run: row for run, row in rows.items() if run not in final or run.arm == "baseline"}
    diagnosis: list[list[object]] = [
        [name, arm, f"{each.kept:.1%}", each.unit, each]
        for name, arm in sorted({(run.workload, run.arm) for run in others if run.arm != "baseline"})
        if (each := gain(others, name, arm))
    ]
    machines = ", ".join(sorted({row["machine"] for row in rows.values()}))
    parts = [
        f"# The trade against its baselines, at {scale} scale",
        "`python benchmarks/trade_study.py --help` gives the protocol. A gain over 0 is better; it is the "
        f"mean of n paired seeds, with its 95% interval. Hardware: {machines}.",
        markdown(_RESULT_COLUMNS, results),
        "![Each workload's gain over its baseline](updates.png)",
    ]
    if missing:
        parts += [
            "## Not run",
            markdown("Workload, Arm, Seeds", [[*k, " ".join(v)] for k, v in missing.items()]),
        ]
    if diagnosis:
        parts += [
            "## Diagnosis",
            markdown("Workload, Arm, Updates kept, Unit, Gain over baseline", diagnosis),
        ]
    text = "\n\n".join(parts) + "\n"
    folder.mkdir(parents=True, exist_ok=True)
    draw(final, workloads, folder / "updates.png")
    (folder / "summary.md").write_text(text, encoding="utf-8")
    return text
