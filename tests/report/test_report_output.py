import csv
import math
import subprocess
import sys

import matplotlib
import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg

from igo_timm import IGOError
from igo_timm.report._figures import draw_panels, plot_curves
from igo_timm.report._panels import curve_panels
from igo_timm.report._tables import for_reading, markdown_table, text_table, write_csv
from igo_timm.trainer.experiments._accuracy import _by_updates, final_results, summarised


def metrics(*accuracies, **more):
    return [
        {"epoch": epoch, "eval_top1": top1, "train_loss": 2.0, "updates": 10 - epoch, "delta": 1.0, **more}
        for epoch, top1 in enumerate(accuracies)
    ]


def test_a_text_table_aligns_ragged_rows():
    rows = [{"name": "a", "lr": 0.123456789}, {"name": "long\x1b", "lr": None, "held": True}]
    assert text_table(rows).splitlines() == [
        "name            lr  held",
        "a         0.123457",
        r"long\x1b            yes",
    ]
    assert text_table([]) == markdown_table([]) == ""


def test_markup_stays_text():
    table = markdown_table([{"run_name": "_a_|<b>[c](d)*$\n", "n": 1}])
    assert table.splitlines() == [
        "| run_name | n |",
        "| --- | ---: |",
        r"| \_a\_\|\<b\>\[c\](d)\*\$\\n | 1 |",
    ]


def through_csv(rows, path):
    write_csv(rows, path)
    return list(csv.reader(path.read_text("utf-8").splitlines()))


def test_a_csv_keeps_every_value(tmp_path):
    rows = through_csv([{"name": "a", "x": -1 / 3}, {"name": 'δ, "b"'}], tmp_path / "a.csv")
    assert rows == [["name", "x"], ["a", repr(-1 / 3)], ['δ, "b"', ""]]


def test_a_csv_disarms_formulas(tmp_path):
    assert through_csv([{"@name": "=1+1"}], tmp_path / "a.csv") == [["'@name"], ["'=1+1"]]


def test_a_name_that_looks_like_a_number_or_a_date_stays_text(tmp_path):
    rewritten, kept = ["007", "1e5", "3-4", "2024/1/2", "1234567890123456"], ["7", "0", "007.png", "a-1"]
    write_csv([{"name": name} for name in rewritten + kept], tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_text().split()[1:] == [f"'{name}" for name in rewritten] + kept


def test_results_are_the_last_epochs_mean_and_spread():
    seeds = [metrics(90, 10), metrics(0, 14)]
    row = summarised(list(map(final_results, seeds)), "eval_top1", "updates")
    assert (row["eval_top1"], row["eval_top1_std"], row["updates"]) == (12, math.sqrt(8), 19)
    assert for_reading([row])[0]["eval_top1"] == "12.00 ± 2.83"
    assert for_reading([summarised(metrics(7), "eval_top1")])[0]["eval_top1"] == "7.00"


def test_accuracy_by_updates_is_the_mean_over_seeds():
    line = _by_updates("a", [metrics(90, 10), metrics(0, 14)])
    assert (line.x, line.y) == ([10, 19], [45, 12])


@pytest.fixture(scope="module")
def curves():
    measured = metrics(1, None, 3)
    measured[2]["realised_delta"] = 0.25
    figure = draw_panels(curve_panels({"a": [measured], "b": [metrics(5, 6), metrics(7, 10)]}), columns=3)
    return figure.axes


def test_curves_draw_the_seeds_mean_within_their_spread(curves):
    accuracy = curves[0]
    assert [line.get_xydata().tolist() for line in accuracy.lines] == [[[1, 1], [3, 3]], [[1, 6], [2, 8]]]
    band = accuracy.collections[0].get_paths()[0].vertices
    assert np.max(band[:, 1]) == pytest.approx(8 + math.sqrt(8))


def test_curves_draw_a_realised_delta_where_there_is_one(curves):
    planned, _, realised = curves[3].lines[:3]
    assert realised.get_xydata().tolist() == [[3, 0.25]]
    assert realised.get_color() == planned.get_color()


def test_the_curves_have_the_evaluation_loss():
    (panel,) = [
        p for p in curve_panels({"a": [metrics(1, 2, eval_loss=0.5)]}) if p.y_label == "Evaluation loss"
    ]
    assert (panel.series[0].x, panel.series[0].y) == ([1, 2], [0.5, 0.5])


def test_every_colour_shows_where_thin_curves_coincide():
    runs = {"a": [metrics(1, 1, 1)], "b": [metrics(1, 1, 1)], "c": [metrics(1, 1, 3)]}
    figure = draw_panels(curve_panels(runs)[:1], columns=1)
    canvas = FigureCanvasAgg(figure)
    figure.set_dpi(200)
    canvas.draw()
    (axes,), picture = figure.axes, np.asarray(canvas.buffer_rgba())[::-1]
    (left, height), (right, _) = axes.transData.transform([(1.1, 1), (1.9, 1)]).astype(int)
    shared = picture[height - 2 : height + 3, left:right] / 255
    for line in axes.lines[:3]:
        assert np.isclose(shared, line.get_color(), atol=0.02).all(axis=2).any(axis=0).mean() > 0.2
    assert max(line.get_linewidth() for line in axes.lines) < 1.5


def test_a_label_is_shown_as_it_was_typed(tmp_path):
    label = r"_run $\nonsense$"
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        plot_curves({label: metrics(1, math.nan), "empty": []}, tmp_path / "a.svg")
        assert matplotlib.rcParams["text.parse_math"]
    assert f">{label}</text>" in (tmp_path / "a.svg").read_text("utf-8")


def test_the_format_follows_the_suffix(tmp_path):
    runs = {"a": metrics(1, 2)}
    plot_curves(runs, tmp_path / "plan.PDF")
    assert (tmp_path / "plan.PDF").read_bytes().startswith(b"%PDF")
    with pytest.raises(IGOError, match=r"suffix must be one of \.png"):
        plot_curves(runs, tmp_path / "plan")


def test_a_recipes_help_needs_neither_torch_nor_matplotlib():
    code = "import sys, igo_timm.cli._experiment; print({'torch', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_table_reads_each_cell_a_fixed_number_of_times():
    reads = []

    class Row(dict):
        def get(self, name):
            reads.append(name)
            return self[name]

    assert text_table([Row(rank=rank) for rank in range(200)]).splitlines()[1] == "   0"
    assert len(reads) <= 2 * 200
