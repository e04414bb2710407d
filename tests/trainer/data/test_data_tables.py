"""Labels in a table beside the images."""

import dataclasses
import json
import socket
import zipfile

import datasets
import pytest

from igo_timm._errors import IGOError
from igo_timm.trainer._upgrade import upgrade_data
from igo_timm.trainer.data._settings import DataInfo

LABELS = ["well", "ill", "unsure"] * 4
SPLITS = ["train"] * 8 + ["test"] * 4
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


def with_splits(splits=SPLITS, labels=LABELS, header="file_name,label,split"):
    return as_csv(NAMES, map(",".join, zip(labels, splits, strict=True)), header)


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
    cells = map(",".join, zip(LABELS, [*parts[:11], "Test"], strict=True))
    (root / "metadata.csv").write_text(
        as_csv([f"{n}.png" for n in range(12)], cells, "file_name,label,split")
    )
    assert_same(load(root), load({"train": table(LABELS[:8]), "test": table(LABELS[8:], first=8)}))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (as_csv().replace("unsure", "None"), "If it is a class, rename it"),
        (as_csv() + f"{NAMES[0]},ill\n", "more than once"),
        (as_csv().replace("well", "Well", 1), "'Well' and 'well'"),
        (as_csv().replace(",", ";"), "'file_name;label'.*not semicolons or tabs"),
        (as_csv().replace(",", "\t"), "not semicolons or tabs"),
        (as_csv(labels=["-1", "0", "1"] * 4), "holds -1.*rename it.*empty those cells"),
        (as_csv(labels=["-1.0", "0.0", "1.0"] * 4), "holds -1.0"),
        (as_csv(labels=[f"0.{n}5" for n in range(12)]), "holds measurements"),
        (as_csv().replace("unsure", "ill, or not"), "line 4 has more cells"),
        (as_csv().replace("unsure", '"unsure', 1), "unexpected end of data"),
        (as_csv().replace(NAMES[2], ""), "row 3 below the header names no file"),
        (as_csv().replace(NAMES[2], "../other.png"), "not a path inside"),
        (with_splits(header="file_name,label,Label"), "could each be the column label"),
        (with_splits(header="file_name,label,set"), "call that column split"),
        (with_splits(["trian", *SPLITS[1:]]), "split is 'trian' in 1 row, .*scan 00"),
        (with_splits(["train2", *SPLITS[1:]]), "split is 'train2'"),
        (with_splits([*SPLITS[:7], "val", "test", "test", "testing", "testing"]), "split is 'testing' in 2"),
        (with_splits(["False"] * 8 + ["True"] * 4, header="file_name,label,is_valid"), "'is_valid' holds"),
        (with_splits([*SPLITS[:10], "", " "]), "split is blank in 2 rows"),
        (with_splits(["0"] * 8 + ["1"] * 4), "split is '0' in 8 rows"),
        (as_csv(header="file,label"), "column file_name"),
    ],
)
def test_metadata_that_would_be_misread_is_refused(scans, load, text, cause):
    (scans() / "metadata.csv").write_text(text)
    with pytest.raises(IGOError, match=cause):
        load(scans())


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        (with_splits(header="File_Name, LABEL ,Split"), {}),
        (with_splits(header="Scan_File_Name,Finding,SPLIT"), {"input_key": "scan", "target_key": "finding"}),
        (with_splits(["Train", *SPLITS[1:11], " TEST"]), {}),
        (with_splits(["A"] * 8 + ["b"] * 4), {"train_split": "a", "val_split": "B"}),
        ("\ufeff" + with_splits().replace("/", "\\").replace("\n", ",\r\n") + ",,,\r\n", {}),
    ],
)
def test_a_table_as_people_type_it_gives_the_clean_result(scans, table, load, assert_same, text, flags):
    (scans() / "Metadata.CSV").write_text(text, encoding="utf-8")
    clean = load({"train": table(LABELS[:8]), "test": table(LABELS[8:], first=8)})
    assert_same(load(scans(), **flags), clean)


@pytest.mark.parametrize(
    "names", [["001", "01", "1", "10"], ["1.1", "1.10", "1e3", "007"], ["TRUE", "false"]]
)
def test_a_label_stays_as_it_was_typed(scans, load, whole, names):
    labels = (names * 6)[:12]
    (scans() / "metadata.csv").write_text(with_splits(labels=labels))
    data = load(scans())
    assert [data.info.class_names[number] for number in whole(data.train)[1]] == labels[:8]


def test_a_row_with_neither_label_nor_split_is_reported(scans, load):
    (scans() / "metadata.csv").write_text(with_splits(["", *SPLITS[1:]], ["", *LABELS[1:]]))
    with pytest.warns(UserWarning, match="Leaving out 1 images"):
        assert load(scans()).info.train_samples == 7


def test_a_parquet_table_keeps_the_order_of_its_classes(scans, load):
    rows = datasets.Dataset.from_dict({"File_Name": NAMES, "Label": [0, 1, 2] * 4, "Split": SPLITS})
    rows = rows.cast_column("Label", datasets.ClassLabel(names=LABELS[:3]))
    rows.class_encode_column("Split").to_parquet(scans() / "metadata.parquet")
    info = load(scans()).info
    assert (info.class_names, info.train_samples) == (LABELS[:3], 8)


@pytest.mark.filterwarnings("ignore:Leaving out")
@pytest.mark.parametrize(
    ("text", "classes", "counts"),
    [
        (with_splits(labels=["007", "7", "10"] * 4), ["7", "10"], (8, 4)),
        (with_splits(labels=["-1", "0", "1"] * 4), ["0", "1"], (5, 3)),
        (with_splits(["trian", "", *SPLITS[2:]]), sorted(LABELS[:3]), (6, 4)),
        (with_splits(header="file_name,Label,Split"), sorted(LABELS[:3]), (10, 2)),
    ],
)
def test_a_stored_run_reads_its_table_as_it_first_did(scans, table, load, whole, text, classes, counts):
    (scans() / "metadata.csv").write_text(text)
    stored = dataclasses.asdict(load(table(LABELS)).info) | {"class_names": classes, "reads_tables": True}
    del stored["reading_version"]
    data = load(scans(), stored=DataInfo(**upgrade_data(stored)))
    assert (len(whole(data.train)[1]), len(whole(data.eval)[1])) == counts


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
