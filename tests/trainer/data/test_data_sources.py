import os
import socket

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from igo_timm._errors import IGOError


@pytest.fixture
def write_shards(tmp_path):
    def save(source, names):
        for split, files in zip(source.values(), names, strict=True):
            for index, name in enumerate(files):
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                split.shard(len(files), index, contiguous=True).to_parquet(tmp_path / name)
        return tmp_path

    return save


@pytest.fixture
def no_network(monkeypatch):
    attempts = []
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: attempts.append(address) or [])
    yield
    assert attempts == []


@pytest.mark.usefixtures("no_network")
@pytest.mark.parametrize(
    "names",
    [
        (["train-00000-of-00002.parquet", "train-00001-of-00002.parquet"], ["test-00000-of-00001.parquet"]),
        (["data [1]/train-00000-of-00001-9f3a.parquet"], ["data [1]/validation-00000-of-00001-77bc.parquet"]),
        (["train/0000.parquet", "train/latest_test.parquet"], ["val/0000.parquet"]),
        (["contest2_train_1.parquet", "contest2_train_2.parquet"], ["contest2_val.parquet"]),
    ],
)
def test_parquet_files_give_the_data_that_was_written(pets, write_shards, load, assert_same, names):
    root = write_shards(pets(), names)
    pq.write_table(pa.table({"score": [1.0]}), root / "train_results.parquet")
    (root / "._train.parquet").write_text("resource fork")
    assert_same(load(root), load(pets()))


@pytest.mark.usefixtures("no_network")
def test_one_file_a_pattern_and_saved_folders_work(pets, write_shards, load, assert_same, tmp_path):
    source = pets()
    write_shards(source, (["a/pets.parquet"], ["b/test.parquet"]))
    source.save_to_disk(tmp_path / "saved")
    assert_same(load(tmp_path / "saved"), load(source))
    for name in ("a/pets.parquet", "a/*.parquet", "a", "saved/train"):
        assert_same(load(str(tmp_path / name)), load(source["train"]))
    (tmp_path / "saved/dataset_dict.json").unlink()
    assert_same(load(tmp_path / "saved"), load(source))


def test_parquet_of_plain_bytes_and_categories_works(picture, encode, table, load, assert_same, tmp_path):
    labels = ["b", "a"] * 5
    columns = {
        "png": [encode(picture(row)) for row in range(10)],
        "Class": pa.array(labels).dictionary_encode(),
    }
    pq.write_table(pa.table(columns), tmp_path / "all.parquet")
    assert_same(load(tmp_path), load(table(labels)))


def test_a_file_replaced_under_its_old_date_is_read_anew(table, load, tmp_path):
    file = tmp_path / "train.parquet"
    for names in (["a", "b"], ["c", "d"]):
        table(names * 5).to_parquet(file)
        os.utime(file, (1e9, 1e9))
        assert load(file).info.class_names == names


def test_parquet_that_would_be_misread_is_refused(pets, table, write_shards, load, released_run, tmp_path):
    write_shards(pets(), (["two/small/train.parquet"], ["two/large/train.parquet"]))
    with pytest.raises(IGOError, match="give --dataset one of them"):
        load(tmp_path / "two")
    swapped = {"x": table([0, 1], ["a", "b"]), "y": table([0, 1], ["b", "a"])}
    write_shards(swapped, (["swapped/0.parquet"], ["swapped/1.parquet"]))
    with pytest.raises(IGOError, match="other classes"):
        load(tmp_path / "swapped")
    write_shards(pets(), (["cut/train-00000-of-00003.parquet"], ["cut/test.parquet"]))
    with pytest.raises(IGOError, match="1 of the 3 shards"):
        load(tmp_path / "cut")
    chosen = load(tmp_path / "cut/*.parquet").info
    with pytest.warns(UserWarning, match="1 of the 3 shards"):
        assert released_run(tmp_path / "cut", chosen).fingerprint == chosen.fingerprint
    os.truncate(tmp_path / "cut/test.parquet", 500)
    with pytest.raises(IGOError, match=r"test\.parquet' is not a whole parquet file"):
        load(tmp_path / "cut/*.parquet")


@pytest.mark.usefixtures("no_network")
def test_what_is_no_data_set_is_refused(pets, load, tmp_path):
    (tmp_path / "pets.zip").touch()
    for source, message in [
        (tmp_path, "no images or parquet"),
        (tmp_path / "pets.zip", "Cannot read the file"),
        ("../missing", "does not exist"),
        ("missing.parquet", "does not exist"),
        ("", "empty name"),
        (pets()["train"].to_iterable_dataset(), "not IterableDataset"),
        (pets()["train"].select([]), "no rows"),
    ]:
        with pytest.raises(IGOError, match=message):
            load(source)
