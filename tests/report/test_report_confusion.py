import numpy as np

from igo_timm.report._confusion import draw_confusion, plot_confusion


def drawn(names, truth, predicted):
    (axes,) = draw_confusion(names, np.array(truth), np.array(predicted)).axes
    rows, columns = ([label.get_text() for label in a.get_ticklabels()] for a in (axes.yaxis, axes.xaxis))
    return axes, rows, columns, axes.images[0].get_array()


def test_rows_are_true_classes():
    _, rows, columns, shares = drawn(["a", "b", "unseen"], [0, 0, 0, 0, 1], [0, 1, 1, 1, 2])
    assert rows == columns == ["a", "b", "unseen"]
    assert shares.tolist() == [[25, 75, 0], [0, 0, 100], [None] * 3]


def test_cells_hold_counts():
    axes, *_ = drawn(["a", "b", "unseen"], [0, 0, 0, 0, 1], [0, 1, 1, 1, 2])
    assert {text.get_position(): text.get_text() for text in axes.texts} == {
        (0, 0): "1",
        (1, 0): "3",
        (2, 1): "1",
    }


def test_of_very_many_classes_those_with_the_most_mistakes_are_shown():
    truth = [*range(20_000), 19_999, 19_999]
    predicted = [*range(20_000), 15_000, 20_003]  # The last is an output that has no class.
    axes, rows, columns, shares = drawn([f"n{index}" for index in range(20_000)], truth, predicted)
    assert (len(rows), rows[-2:]) == (100, ["n15000", "n19999"])
    assert columns == [*rows, "(any other)"]
    np.testing.assert_allclose(shares[-1, -3:], 100 / 3)
    assert "100 of 20,000 classes" in axes.get_title("left")


def test_names_stay_text(tmp_path):
    plot_confusion([r"$\broken$", "two\nlines"], np.array([0, 1]), np.array([0, 0]), tmp_path / "matrix.svg")
    assert r"two\nlines" in (tmp_path / "matrix.svg").read_text()
