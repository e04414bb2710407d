"""No image that the weights have trained on is scored."""

import pytest

from igo_timm._errors import IGOError


@pytest.fixture
def photos(table):
    return table([0, 1, 2] * 40)


def files(split):
    return {encoded for encoded, _ in split._samples.encoded()}


def test_an_image_keeps_its_side_whatever_its_neighbours_and_the_seed(photos, load):
    first = load(photos)
    assert 4 <= len(first.eval) <= 22
    for rows in (range(1, 120), range(119, -1, -1), range(0, 120, 2), [*range(120)] * 2):
        other = load(photos.select(rows), seed=5, after=first.info)
        assert files(other.eval) <= files(first.eval)
        assert files(other.train) <= files(first.train)


def test_holdout_overrides_a_test_split(photos, table, load):
    info = load({"train": photos, "test": table([0, 1], first=500)}, holdout=0.5).info
    assert info.train_samples + info.eval_samples == 120
    assert 40 <= info.eval_samples <= 80


def test_both_parts_have_an_image(photos, load):
    assert len(load(photos, holdout=1e-9).eval) == 1
    with pytest.raises(IGOError, match="leaves nothing"):
        load(photos, holdout=1 - 1e-9)


def test_a_run_is_scored_on_unseen_images_after_some_were_added(photos, load):
    run = load(photos.select(range(100)))
    scored = load(photos, stored=run.info, scoring=True)
    assert files(run.eval) <= files(scored.eval) == files(load(photos).eval)
    seen = [
        row for row, cell in enumerate(photos.data["image"].to_pylist()) if cell["bytes"] in files(run.train)
    ]
    with pytest.raises(IGOError, match="--val-split train"):
        load(photos.select(seen), stored=run.info, scoring=True)
    assert len(load(photos.select(seen), stored=run.info, scoring=True, val_split="train").eval) == len(seen)


def test_holding_out_what_the_starting_weights_saw_is_refused(photos, table, load):
    tenth, nothing = load(photos).info, load({"train": photos, "val": table([0, 1], first=500)}).info
    for source, holdout in ((tenth, 0.2), (nothing, None)):
        with pytest.raises(IGOError, match="may have trained on"):
            load(photos, after=source, holdout=holdout)
        assert load(table([0, 1] * 10, first=600), after=source, holdout=holdout).info.held_out


def test_what_earlier_weights_in_a_chain_saw_is_neither_held_out_nor_scored(photos, table, load):
    first = load({"train": photos, "val": table([0, 1], first=500)}).info
    second = load(table([0, 1, 2] * 10, first=600), after=first).info
    with pytest.raises(IGOError, match="may have trained on"):
        load(photos, after=second)
    for run in (first, second):
        with pytest.raises(IGOError, match="--val-split train"):
            load(photos.select(range(1, 120)), stored=run, scoring=True)


def test_a_released_run_keeps_its_split(photos, load, released_run):
    old = released_run(photos, load(photos).info)
    held = load(photos, stored=old, scoring=True).eval
    as_released = [11, 23, 52, 54, 69, 83, 84, 102, 106, 107, 112, 118]
    assert held._samples.rows.tolist() == as_released


def test_a_released_runs_heirs_keep_its_split(photos, table, load, released_run):
    old = released_run(photos, load(photos).info)
    held = load(photos, stored=old, scoring=True).eval
    heir = load(photos, after=old)
    for data in (heir, load(photos, stored=heir.info), load(photos, after=heir.info)):
        assert files(data.eval) == files(held)
    for source in (old, heir.info):
        with pytest.raises(IGOError, match="may have trained on"):
            load(photos.select(range(1, 120)), after=source)
    assert load(table(["owl", "bat"] * 10, first=600), after=old).info.held_out


@pytest.fixture
def divided(photos):
    return {"train": photos.select(range(60)), "val": photos.select(range(60, 120))}


def test_trained_images_that_moved_to_an_evaluation_split_are_refused(photos, divided, load):
    run = load(photos).info
    for use in ({"after": run}, {"stored": run, "scoring": True}):
        with pytest.raises(IGOError, match=r"trained on images of the split 'val'.*--val-split val"):
            load(divided, **use)


def test_naming_such_a_split_scores_it_with_a_warning(photos, divided, load):
    with pytest.warns(UserWarning, match="inflates its score"):
        assert len(load(divided, after=load(photos).info, val_split="val").eval) == 60


def test_a_data_sets_own_duplicates_stop_no_later_run(table, load):
    data = {"train": table([0, 1] * 4), "val": table([1, 0, 1], first=7)}
    assert len(load(data, after=load(data).info).eval) == 3
