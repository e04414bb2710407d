import datasets
import pytest

from igo_timm._errors import IGOError


@pytest.mark.parametrize(
    ("values", "names", "targets"),
    [
        (["b10", "b9", " a", "a"], ["a", "b9", "b10"], [2, 1, 0, 0]),
        (["caf\u00e9", "cafe\u0301", "tea"], ["caf\u00e9", "tea"], [0, 0, 1]),
        ([10, 2, 1], ["1", "2", "10"], [2, 1, 0]),
        ([1.0, 0.0], ["0", "1"], [1, 0]),
        ([True, False], ["False", "True"], [1, 0]),
    ],
)
def test_plain_labels_are_sorted_into_classes(table, load, whole, values, names, targets):
    data = load({"train": table(values), "test": table(values)})
    assert (data.info.class_names, whole(data.train)[1].tolist()) == (names, targets)


@pytest.mark.parametrize(
    ("values", "names"),
    [
        ([0, -1, 1, None], ["a", "b"]),
        (["a", "", "b", None], None),
        ([0, None, 1, None], None),
        ([0.0, float("nan"), 1.0, None], None),
    ],
)
def test_rows_without_a_label_are_left_out_with_a_warning(table, load, assert_same, values, names):
    split = table(values, names)
    clean = split.select([0, 2])
    with pytest.warns(UserWarning, match="2 of the 4 rows of the split 'train'.*row 1"):
        data = load({"train": split, "test": clean})
    assert_same(data, load({"train": clean, "test": clean}))


def test_one_map_serves_splits_that_list_their_classes_differently(table, load, whole):
    source = {"train": table([0, 1], ["dog", "cat"]), "test": table([0, 1, 2], ["cat", "eel", "dog"])}
    with pytest.warns(UserWarning, match="no training rows.*eel"):
        data = load(source)
    assert (data.info.class_names, whole(data.eval)[1].tolist()) == (["dog", "cat", "eel"], [1, 2, 0])


def test_a_test_split_without_labels_gives_way_to_a_held_out_part(pets, table, load):
    for test in (table([-1, -1]), table([0, 0]).remove_columns("label")):
        with pytest.warns(UserWarning, match="2 of the 2 rows"):
            assert load({"train": pets()["train"], "test": test}).info.held_out


def test_shuffled_and_formatted_rows_keep_their_labels(pets, load, assert_same):
    shuffled = pets().shuffle(seed=1)
    assert_same(load(shuffled.with_format("torch")), load(shuffled.flatten_indices()))


def test_a_data_set_with_a_transform_is_refused(pets, load):
    with pytest.raises(IGOError, match="transform is not applied"):
        load(pets().with_transform(lambda batch: batch))


@pytest.mark.parametrize(
    ("train", "test", "message"),
    [
        ([0.5, 1.0], [1.0], "0.5"),
        ([[0], [1]], [[0]], "one label per row"),
        (["a", "a"], ["a"], "two classes"),
        (["a", "b"], ["a", "B"], "'b' is 'B' in evaluation"),
        (["a", "b"], [0, 1], "shares no class"),
    ],
)
def test_unusable_labels_are_refused(table, load, train, test, message):
    with pytest.raises(IGOError, match=message):
        load({"train": table(train), "test": table(test)})


def test_columns_are_found_or_the_flag_is_named(pets, load):
    split = pets()["train"].rename_columns({"image": "img", "label": "fine_label"})
    split = split.add_column("coarse_label", [0, 1] * 12, feature=datasets.ClassLabel(names=["x", "y"]))
    assert load(split).info.class_names == ["dog", "cat", "eel"]
    assert load(split, target_key="coarse_label").info.class_names == ["x", "y"]
    masks = pets(mode="L")["train"].select_columns("image")
    two_images = datasets.concatenate_datasets([split, masks], axis=1)
    assert load(two_images, input_key="image").info.in_chans == 1
    for source, given, message in [
        (split.rename_column("fine_label", "kind"), {}, "kind.*coarse_label.*--target-key"),
        (split, {"target_key": "img"}, "--target-key.*fine_label"),
        (two_images, {}, "img.*image.*--input-key"),
        (split, {"input_key": "image"}, "--input-key.*img"),
        (split.remove_columns("img"), {}, "holds images"),
    ]:
        with pytest.raises(IGOError, match=message):
            load(source, **given)


def test_splits_are_found_or_the_flag_is_named(table, load):
    two, three, four = (table([0, 1, 0, 1][:count]) for count in (2, 3, 4))
    source = {"Training": four, "train_extra": two, "test": two, "val": three}
    assert (len(load(source).train), len(load(source).eval)) == (4, 3)
    assert len(load(source, val_split="validation").eval) == 3
    assert len(load(source, train_split="train_extra", val_split="test").eval) == 2
    for splits, given, message in [
        (source, {"val_split": "nope"}, "--val-split.*Training"),
        ({"a": two, "b": two}, {}, "--train-split"),
        ({"test": four}, {}, "--train-split"),
        ({"train": four, "val": two, "dev": two}, {}, "--val-split"),
        ({"train": four.select([0])}, {}, "too few"),
    ]:
        with pytest.raises(IGOError, match=message):
            load(splits, **given)


def test_minus_one_among_plain_numbers_is_refused(table, load):
    with pytest.raises(IGOError, match=r"holds -1.*rename it.*empty those cells"):
        load(table([-1, 0, 1] * 4))


def test_a_column_of_labels_in_capitals_wins_over_another_class_label(pets, load):
    split = pets()["train"].rename_column("label", "colour").add_column("Label", ["x", "y"] * 12)
    assert load(split).info.class_names == ["x", "y"]
    assert load(split, target_key="Colour", input_key="IMAGE").info.class_names == ["dog", "cat", "eel"]
