import shutil

import pytest

from igo_timm._errors import IGOError


@pytest.fixture
def write(tmp_path, picture):
    """Save the same pictures under any pattern of paths."""

    def save(root, pattern, splits=("train", "test"), classes=("cat", "dog", "eel")):
        for split_number, split in enumerate(splits):
            for class_number, name in enumerate(classes):
                for n in range(4):
                    file = tmp_path / root / pattern.format(split=split, name=name, n=n)
                    file.parent.mkdir(parents=True, exist_ok=True)
                    picture(100 * split_number + 10 * class_number + n).save(file)
        return tmp_path / root

    return save


@pytest.fixture
def clean(write, load):
    return load(write("clean", "{split}/{name}/{n}.png"))


def test_class_folders_give_each_picture_its_label(clean, table, load, assert_same):
    numbers = [10 * kind + n for kind in range(3) for n in range(4)]
    labels = [("cat", "dog", "eel", "")[min(row // 10, 3)] for row in range(24)]
    source = {"train": table(labels).select(numbers), "test": table(labels, first=100).select(numbers)}
    assert_same(clean, load(source))


@pytest.mark.parametrize(
    ("pattern", "splits"),
    [
        ("{split}/{name}/{n}.PNG", ("Training", "Validation")),
        ("{split}/{name}/{n}.png", ("train_set", "valid")),
        ("{split}/{name}/test_{n}_val.png", ("train", "val")),
        ("archive/pets [v2]/{split}/{name}/{n}.png", ("train", "dev")),
        ("{split}/{split}/{name}/{n}.png", ("seg_train", "seg_test")),
        ("{split}/{name}/images/{n}.png", ("TRAIN", "eval")),
        ("{name}/{split}/{n}.png", ("train", "test")),
    ],
)
def test_other_layouts_give_the_clean_result(write, load, clean, assert_same, pattern, splits):
    assert_same(load(write("other", pattern, splits)), clean)


def test_stray_files_and_links_change_nothing(write, load, clean, assert_same, picture, encode):
    root = write(".hidden/pets", "{split}/{name}/{n}.png")
    for name in (
        "README.md",
        "train/.DS_Store",
        "train/cat/._0.png",
        "train/cat/Thumbs.db",
        "test/dog/0.xml",
    ):
        (root / name).write_text("not an image")
    for name in ("train/.ipynb_checkpoints/0.png", "train/cat/@eaDir/0.png", "__MACOSX/train/cat/0.png"):
        (root / name).parent.mkdir(parents=True)
        (root / name).write_bytes(encode(picture(0)))
    (root / "train/empty").mkdir()
    (root / "train/cat/loop").symlink_to(root / "train")
    (root / "train/dog").rename(root.parent / "dogs")
    (root / "train/dog").symlink_to(root.parent / "dogs")
    assert_same(load(root), clean)


@pytest.mark.parametrize("place", ["preview.png", "train/preview.png"])
def test_an_image_outside_the_class_folders_is_reported(write, load, clean, assert_same, picture, place):
    root = write("pets", "{split}/{name}/{n}.png")
    picture(0).save(root / place)
    with pytest.warns(UserWarning, match=r"Leaving out.*preview\.png"):
        assert_same(load(root), clean)


def test_mixed_modes_and_formats_give_the_same_pixels(write, load, clean, whole, picture):
    root = write("pets", "{split}/{name}/{n}.png")
    for n, (suffix, mode) in enumerate([("bmp", "RGB"), ("tiff", "RGBA"), ("webp", "RGB"), ("png", "RGBA")]):
        (root / f"train/cat/{n}.png").unlink()
        picture(n, mode=mode).save(root / f"train/cat/{n}.{suffix}", lossless=True)
    assert whole(load(root).train)[0].equal(whole(clean.train)[0])


def test_a_class_missing_from_one_split_shifts_no_label(write, load, whole):
    root = write("pets", "{split}/{name}/{n}.png")
    for name in ("cat", "dog"):
        shutil.rmtree(root / "test" / name)
    assert whole(load(root).eval)[1].tolist() == [2] * 4


def test_a_class_may_be_called_train(write, load):
    classes = ("bus", "test_tube", "train")
    info = load(write("things", "{name}/train_{n}.png", ["all"], classes), holdout=0.25).info
    assert (info.class_names, info.train_samples + info.eval_samples) == (list(classes), 12)


def test_doubtful_layouts_are_refused(write, load):
    with pytest.raises(IGOError, match="one folder per class"):
        load(write("flat", "{split}/{name}_{n}.png"))
    with pytest.raises(IGOError, match="'train' may be a split or a class"):
        load(write("either", "{name}/{split}/{n}.png", ("red", "blue"), ("bus", "car", "train")))
    deep = write("deep", "{name}/{split}/{n}.png", ("red", "blue"))
    with pytest.raises(IGOError, match="'cat' holds folders of images"):
        load(deep)
    assert load(deep, target_key="folders").info.class_names == ["cat", "dog", "eel"]


@pytest.mark.parametrize("data_path", ["memory", "disk"])
def test_a_corrupt_or_missing_file_is_named(write, load, whole, data_path):
    root = write("pets", "{split}/{name}/{n}.png")
    file = root / "test/dog/2.png"
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(IGOError, match=r"\AThe image '[^\n]*2\.png' cannot be decoded[^\n]*\Z"):
        whole(load(root, data_path=data_path, workers=2).eval)
    file.unlink()
    file.symlink_to("nowhere")
    with pytest.raises(IGOError, match=r"2\.png' cannot be read"):
        whole(load(root, data_path=data_path).eval)
