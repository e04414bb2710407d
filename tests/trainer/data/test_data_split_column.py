"""A column `split` in a data set that has no splits of its own."""

import dataclasses

import datasets
import pytest

from igo_timm._errors import IGOError
from igo_timm.trainer.data._settings import READS_TABLES

LABELS = ["cat", "dog"] * 6
SPLITS = ["train"] * 8 + ["test"] * 4


@pytest.fixture
def clean(table, load):
    return load({"train": table(LABELS[:8]), "test": table(LABELS[8:], first=8)})


@pytest.mark.parametrize("form", ["parquet", "saved", "class_label", "reordered"])
def test_the_column_divides_the_only_split(table, load, clean, assert_same, tmp_path, form):
    source = rows = table(LABELS).add_column("Split", SPLITS)
    if form == "parquet":
        rows.to_parquet(source := tmp_path / "train-00000-of-00001.parquet")
    elif form == "saved":
        datasets.DatasetDict(full=rows).save_to_disk(source := tmp_path / "saved")
    elif form == "class_label":
        source = rows.class_encode_column("Split")
    else:
        source = rows.select([8, 0, 1, 9, 2, 3, 10, 4, 5, 11, 6, 7])
    assert_same(load(source), clean)


def test_flags_name_the_columns_splits(table, load, clean, assert_same):
    rows = table(LABELS).add_column("split", [0] * 8 + [1] * 4)
    assert_same(load(rows, train_split="0", val_split="1"), clean)


@pytest.mark.parametrize(
    ("column", "cells", "cause"),
    [
        ("split", [*SPLITS[:11], "tset"], "split is 'tset' in 1 row, such as row 11"),
        ("split", [None, *SPLITS[1:]], "split is blank"),
        ("split", [0] * 8 + [1] * 4, "split is '0' in 8 rows"),
        ("is_training_image", [1] * 8 + [0] * 4, "'is_training_image' holds"),
        ("Usage", ["Training"] * 8 + ["PublicTest"] * 4, "'Usage' holds .* call that column split"),
    ],
)
def test_a_doubtful_column_is_refused(table, load, column, cells, cause):
    with pytest.raises(IGOError, match=cause):
        load(table(LABELS).add_column(column, cells))


@pytest.mark.parametrize("value", ["train", "full", None])
def test_a_column_of_one_value_divides_nothing(table, load, assert_same, value):
    assert_same(load(table(LABELS).add_column("split", [value] * 12)), load(table(LABELS)))


def test_a_data_sets_own_splits_come_first(table, load, clean, assert_same):
    train = table(LABELS[:8]).add_column("split", ["train", "test"] * 4)
    assert_same(load({"train": train, "test": table(LABELS[8:], first=8)}), clean)


@pytest.fixture
def earlier_run(table, load):
    """The info of a run by a release that ignored the column."""
    return dataclasses.replace(load(table(LABELS)).info, reading_version=READS_TABLES)


def test_a_stored_run_goes_on_ignoring_the_column(table, load, earlier_run):
    assert load(table(LABELS).add_column("split", SPLITS), stored=earlier_run).info == earlier_run


def test_weights_that_ignored_the_column_are_not_scored_on_its_test_rows(table, load, earlier_run):
    remembers_no_test_row = dataclasses.replace(
        earlier_run, trained_keys=load(table(LABELS[:8])).info.trained_keys
    )
    with pytest.raises(IGOError, match="trained on images of the split 'test'"):
        load(table(LABELS).add_column("Split", SPLITS), after=remembers_no_test_row)


def test_such_weights_may_start_a_run_on_other_images(table, load, earlier_run):
    assert len(load(table(LABELS, first=50).add_column("Split", SPLITS), after=earlier_run).eval) == 4
