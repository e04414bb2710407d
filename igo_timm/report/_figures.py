"""Draws figures without pyplot, so that no display is needed and a user's own figures are left alone."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from igo_timm._checks import check_choice
from igo_timm.report._panels import Panel, Series, curve_panels
from igo_timm.report._tables import Rows, printable

FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp")
_STYLES: dict[str, dict[str, Any]] = {
    "line": {},
    "dashed": {"linestyle": "--", "zorder": 3},  # Above the solid lines, which show through its gaps.
    "steps": {"drawstyle": "steps-post"},
    "dashed_steps": {"drawstyle": "steps-post", "linestyle": "--", "zorder": 3},
    "points": {"marker": "o", "markersize": 4},
    "dots": {"marker": "o", "markersize": 4, "linestyle": ""},
    "crosses": {"marker": "x", "markersize": 7, "linestyle": ""},
    "triangles": {"marker": "v", "markersize": 7, "fillstyle": "none", "linestyle": ""},
}
_LINE_WIDTH = 1.2  # In points.
_DASH = 4  # In line widths.
# Labels hold users' text, which is never mathematics. Tick labels are plain numbers for the same reason.
PLAIN_TEXT: Any = {"text.parse_math": False, "text.usetex": False, "axes.formatter.use_mathtext": False}
_EMBEDDED_FONTS: Any = {"pdf.fonttype": 42}  # Publishers refuse the default, Type 3.


def plot_curves(runs: Mapping[str, Rows], path: str | Path) -> None:
    """Save a figure of the runs' scores and settings by epoch. `runs` maps a label to its rows of metrics."""
    plot_panels(curve_panels({label: [rows] for label, rows in runs.items()}), path)


def plot_panels(
    panels: Sequence[Panel], path: str | Path, *, columns: int = 3, title: str = "", with_pdf: bool = False
) -> None:
    """Draw panels as one figure, and save it in the format of the path's suffix.

    `with_pdf` also saves a PDF beside it.
    """
    check_choice("a figure's suffix", Path(path).suffix.lower(), FORMATS)
    with matplotlib.rc_context(PLAIN_TEXT | _EMBEDDED_FONTS):
        figure = draw_panels(panels, min(columns, len(panels)), title)
        figure.savefig(path, dpi=110, bbox_inches="tight")
        if with_pdf:
            save_pdf_beside(figure, path)


def save_pdf_beside(figure: Figure, path: str | Path) -> None:
    """Save a figure as a PDF beside `path`. It has no date, so that the same results give the same file."""
    with matplotlib.rc_context(_EMBEDDED_FONTS):
        figure.savefig(Path(path).with_suffix(".pdf"), metadata={"CreationDate": None})


def draw_panels(panels: Sequence[Panel], columns: int, title: str = "") -> Figure:
    """Draw panels in a grid with one shared legend, and return the figure."""
    labels = list(dict.fromkeys(series.label for panel in panels for series in panel.series))
    palette = matplotlib.colormaps["tab10" if len(labels) <= 10 else "tab20"]
    colours = {label: palette(index % palette.N) for index, label in enumerate(labels)}
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(max(4.2 * columns, 6.4), 3.1 * rows + 0.7), layout="constrained")
    for place, panel in enumerate(panels, start=1):
        _draw_panel(figure.add_subplot(rows, columns, place), panel, colours)
    if title:
        figure.suptitle(printable(title), fontsize="medium")
    if labels:
        letters_across = 10 * figure.get_figwidth()
        figure.legend(
            [Line2D([], [], color=colours[label], linewidth=2.5) for label in labels],
            [printable(label) for label in labels],
            loc="outside lower center",
            ncols=max(1, int(letters_across // (max(map(len, labels)) + 6))),
            frameon=False,
        )
    return figure


def _draw_panel(axes: Axes, panel: Panel, colours: Mapping[str, Any]) -> None:
    for series in panel.series:
        _draw_series(axes, series, colours[series.label], panel.log_y)
    drawn = zip(axes.lines, panel.series, strict=True)
    _uncover(axes, [line for line, series in drawn if series.style in ("line", "dashed")])
    axes.set(xlabel=panel.x_label, ylabel=printable(panel.y_label))
    axes.set_title(printable(panel.title), fontsize="medium", loc="left")
    axes.set_title(panel.key, fontsize="small", loc="right", color="dimgray")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if not any(np.isfinite(line.get_ydata()).any() for line in axes.lines):
        axes.text(0.5, 0.5, "no data", ha="center", color="dimgray", transform=axes.transAxes)
        axes.set(xticks=[], yticks=[])
        return
    if panel.log_x:
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
    elif all(isinstance(x, int) for series in panel.series for x in series.x):
        whole_ticks = ticker.MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
        axes.xaxis.set_major_locator(whole_ticks)
    if not panel.log_x and axes.dataLim.xmax >= 10_000:
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    if panel.log_y and axes.dataLim.ymax > axes.dataLim.minposy:
        _use_log_y(axes)


def _use_log_y(axes: Axes) -> None:
    """Give the axes a logarithmic y scale, with plain numbers at ticks that suit the range."""
    axes.set_yscale("log")
    span = axes.dataLim.ymax / axes.dataLim.minposy
    if span <= 5:
        axes.yaxis.set_major_locator(ticker.MaxNLocator(6))
        axes.yaxis.set_minor_locator(ticker.NullLocator())
    else:
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if span < 300 else (1,)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(ticker.NullFormatter())


def _uncover(axes: Axes, lines: Sequence[Line2D]) -> None:
    """Redraw as dashes the stretches of lines that later lines hide, so that every colour stays visible."""
    shared = [[_shared(line, upper) for upper in lines[place + 1 :]] for place, line in enumerate(lines)]
    covers = [sum(points.any() for points in each) for each in shared]
    for line, points, count in zip(lines, shared, covers, strict=True):
        if count:
            x, y = np.array(line.get_data(), dtype=float)
            y[~np.any(points, axis=0)] = np.nan
            dashes = (count * _DASH, (_DASH, max(covers) * _DASH))
            axes.plot(x, y, color=line.get_color(), linewidth=_LINE_WIDTH, linestyle=dashes, zorder=4)


def _shared(lower: Line2D, upper: Line2D) -> np.ndarray:
    """Return a mask of the points of `lower` that lie in a stretch which the line `upper` covers."""
    (x, y), (upper_x, upper_y) = (np.array(line.get_data(), dtype=float) for line in (lower, upper))
    above = np.interp(x, upper_x, upper_y, left=np.nan, right=np.nan) if len(upper_x) else np.nan
    # A point counts only beside another close one, since lines that merely cross hide nothing.
    close = np.pad(np.isclose(above, y, rtol=2e-3, atol=0), 1)
    return close[1:-1] & (close[:-2] | close[2:])


def _draw_series(axes: Axes, series: Series, colour: Any, positive_only: bool) -> None:
    """Draw one line, with its spread as a band or as bars."""
    y = np.array(series.y, dtype=float)
    y[~np.isfinite(y) | (positive_only & (y <= 0))] = np.nan
    lone_point: dict[str, Any] = {"marker": "o"} if np.isfinite(y).sum() == 1 else {}
    axes.plot(series.x, y, color=colour, linewidth=_LINE_WIDTH, **(lone_point | _STYLES[series.style]))
    spread = np.array(series.spread, dtype=float)
    if not np.isfinite(spread).any():
        return
    low = np.maximum(y - spread, y / 10) if positive_only else y - spread
    if series.style == "line" and not lone_point:
        axes.fill_between(series.x, low, y + spread, color=colour, alpha=0.18, linewidth=0)
    else:
        axes.vlines(series.x, low, y + spread, color=colour)
