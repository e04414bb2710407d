"""Draws a classifier's confusion matrix."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from igo_timm._checks import check_choice
from igo_timm._errors import IGOError
from igo_timm.report._figures import FORMATS, PLAIN_TEXT
from igo_timm.report._tables import printable

MAX_CLASSES = 100
_MAX_COUNTED = 25  # With more classes, a cell is too small for its count.
_MAX_LETTERS = 128


def check_picture(path: Path) -> None:
    """Refuse a path to which no figure can be saved, for its suffix or for a missing folder."""
    check_choice("a figure's suffix", path.suffix.lower(), FORMATS)
    if not path.parent.is_dir():
        raise IGOError(f"cannot write {path}: there is no folder {path.parent}")


def plot_confusion(names: Sequence[str], truth: np.ndarray, predicted: np.ndarray, path: Path) -> None:
    """Save a picture of the confusion matrix at `path`.

    `truth` and `predicted` give each sample's class as an index into `names`.
    """
    with matplotlib.rc_context(PLAIN_TEXT):
        try:
            draw_confusion(names, truth, predicted).savefig(path, dpi=110, bbox_inches="tight")
        except OSError as error:
            raise IGOError(f"cannot write {path}: {error.strerror or error}") from error


def draw_confusion(names: Sequence[str], truth: np.ndarray, predicted: np.ndarray) -> Figure:
    """Draw the confusion matrix, with a row for each true class, and return the figure."""
    shown, counts = _counts(len(names), truth, predicted)
    rows = [printable(names[index])[:_MAX_LETTERS] for index in shown]
    columns = [*rows, "(any other)"][: counts.shape[1]]
    with np.errstate(invalid="ignore"):  # A class without samples stays blank.
        shares = 100 * counts / counts.sum(axis=1, keepdims=True)

    side = float(np.clip(0.5 * len(rows), 3, 13))
    figure = Figure(figsize=(side, side))
    axes = figure.add_axes((0, 0, 1, 1))
    # On a linear scale the mistakes, which are what one looks for, would be too pale to see.
    image = axes.imshow(shares, cmap="Blues", norm=PowerNorm(0.5, 0, 100), interpolation="none")
    bar = figure.colorbar(image, axes.inset_axes((1 + 0.2 / side, 0, 0.18 / side, 1)))
    bar.set_label("% of the true class")
    bar.set_ticks([0, 1, 5, 10, 25, 50, 75, 100])
    size = 10 if len(rows) <= _MAX_COUNTED else 7
    axes.set_yticks(range(len(rows)), rows, fontsize=size)
    axes.set_xticks(range(len(columns)), columns, fontsize=size, rotation=90)
    axes.set(xlabel="Predicted class", ylabel="True class")
    title = f"Top-1 {100 * np.mean(truth == predicted):.2f}% on {len(truth):,} images"
    if len(shown) < len(names):
        title += f"; the {len(shown)} of {len(names):,} classes with the most mistakes"
    axes.set_title(title, fontsize="medium", loc="left")
    if len(rows) <= _MAX_COUNTED:
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 35 else "black"
            axes.text(column, row, f"{counts[row, column]}", ha="center", va="center", color=colour)
    return figure


def _counts(classes: int, truth: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Count the confusion matrix of up to `MAX_CLASSES` classes, those with the most mistakes.

    Return the indices of those classes, and the matrix. If any prediction lies outside them, an extra last
    column counts it.
    """
    wrong = truth != predicted
    mistakes = np.bincount(np.concatenate([truth[wrong], predicted[wrong]]), minlength=classes)[:classes]
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:MAX_CLASSES])
    places = np.full(max(classes, predicted.max() + 1), len(shown))
    places[shown] = np.arange(len(shown))
    counts = np.zeros((len(shown) + 1, len(shown) + 1), np.int64)
    np.add.at(counts, (places[truth], places[predicted]), 1)
    return shown, counts[:-1] if counts[:-1, -1].any() else counts[:-1, :-1]
