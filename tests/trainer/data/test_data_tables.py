"""Labels in a table beside the images."""

import json
import socket
import zipfile

import datasets
import pytest

from igo_timm._errors import IGOError

LABELS = ["well", "ill", "unsure"] * 4
NAMES = [f"images_00{1 + n // 6}/scan {n:02}.png" for n in range(12)]


@pytest.fixture
def scans(tmp_path, picture, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("used the network"))

    def write(names=NAMES):
        for number, name in enumerate(names):
            file = tmp_path / ".a/__b/scans [1]" / name
            file.parent.mkdir(parents=True, exist_ok=True)
            picture(number).save(file)
        return tmp_path / ".a/__b/scans [1]"

    return write


def as_csv(names=NAMES, labels=LABELS, header="file_name,label"):
    return "".join(f"{line}\n" for line in (header, *map(",".join, zip(names, labels, strict=True))))


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_metadata_gives_the_labels(scans, table, load, assert_same, tmp_path, suffix):
    root, rows = scans(), datasets.Dataset.from_dict({"file_name": NAMES, "finding": LABELS})
    getattr(rows, f"to_{suffix.removesuffix('l')}")(tmp_path / "blob")
    (root / f"metadata.{suffix}").symlink_to(tmp_path / "blob")  # As in the Hub's cache.
    (tmp_path / "link").symlink_to(root)
    for path in (root, tmp_path / "link", root / "images_001/.."):
        assert_same(load(path, target_key="finding"), load(table(LABELS)))
    with pytest.raises(IGOError, match=r"metadata\..*\['finding'\].*--target-key folders"):
        load(root)


def test_splits_come_from_folders_or_a_column(scans, table, load, assert_same):
    parts = ["train"] * 8 + ["test"] * 3 + ["extra"]
    clean = load({"train": table(LABELS[:8]), "test": table(LABELS[8:11], first=8)})
    root = scans(names := [f"{part}/test_{n}.png" for n, part in enumerate(parts)])
    (root / "metadata.csv").write_text(as_csv(names))
    assert_same(load(root), clean)

    (root / "metadata.csv").unlink()
    for part, rows in (("train", slice(8)), ("test", slice(8, 11))):
        own = [name.partition("/")[2] for name in names[rows]]
        (root / part / "metadata.csv").write_text(as_csv(own, LABELS[rows]))
    (root / "extra/metadata.csv").write_text("file_name\ntest_11.png\n")
    with pytest.warns(UserWarning, match=r"Leaving out 1 images.*test_11\.png"):
        assert_same(load(root), clean)

    root = scans([f"flat/{n}.png" for n in range(12)]) / "flat"
    cells = map(",".join, zip(LABELS, parts, strict=True))
    (root / "metadata.csv").write_text(
        as_csv([f"{n}.png" for n in range(12)], cells, "file_name,label,split")
    )
    assert_same(load(root), clean)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (as_csv().replace("unsure", "None"), "If that is a class, rename it"),
        (as_csv() + f"{NAMES[0]},ill\n", "more than once"),
        (as_csv().replace("well", "Well", 1), "'Well' and 'well'"),
        (as_csv().replace(",", ";"), "with commas"),
        (as_csv(header="file,label"), "column file_name"),
    ],
)
def test_metadata_that_would_be_misread_is_refused(scans, load, text, cause):
    (scans() / "metadata.csv").write_text(text)
    with pytest.raises(IGOError, match=cause):
        load(scans())


BASE_NAMES = [name.partition("/")[2] for name in NAMES]
OTHER_TABLES = {
    "entries.csv": as_csv(BASE_NAMES, header="file,finding").encode(),
    "meta/ids.TSV": as_csv([name[:-4] for name in BASE_NAMES]).replace(",", "\t").encode("utf-16"),
    "labels.json": json.dumps(dict(zip(NAMES, LABELS, strict=True))).encode(),
    "labels.xlsx": "".join(f"<si><t>{name}</t></si>" for name in BASE_NAMES).encode(),
}


@pytest.mark.parametrize("name", OTHER_TABLES)
def test_another_table_of_the_images_stops_a_new_run_only(scans, load, released_run, name):
    file = scans() / name
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(OTHER_TABLES[name])
    if file.suffix == ".xlsx":
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("xl/sharedStrings.xml", OTHER_TABLES[name])
    with pytest.raises(IGOError, match=rf"{file.name}.*save it as metadata\.csv.*--target-key folders"):
        load(scans())
    (scans() / "metadata.csv").write_text(as_csv())
    assert load(scans()).info.class_names == ["ill", "unsure", "well"]
    by_folders = load(scans(), target_key="folders").info
    assert by_folders.class_names == ["images_001", "images_002"]
    assert released_run(scans(), by_folders).train_samples == 11  # Its labels are still the folders' names.


def test_numbered_parts_of_a_download_are_no_classes(scans, load):
    with pytest.raises(IGOError, match="parts of a download"):
        load(scans())


def test_files_that_list_no_images_are_passed_over(scans, load):
    root = scans([f"{label}/{n}.png" for n, label in enumerate(LABELS)])
    (root / "README.txt").write_text("3 classes, 12 images, such as well/0.png")
    (root / "classes.csv").write_text("0,well\n1,ill\n2,unsure\n")
    (root / "well/0.txt").write_text(" ".join(map(str, range(12))))
    assert load(root).info.class_names == ["ill", "unsure", "well"]
