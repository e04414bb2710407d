"""Using a finished run: `predict`, the details of `evaluate`, and the exported model in other libraries."""

import csv
import io
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image
from torch import nn
from transformers import AutoImageProcessor, AutoModelForImageClassification, pipeline

import igo_timm
from igo_timm import IGOError
from igo_timm.cli._main import main
from igo_timm.integrations.timm._model_arguments import create_model
from igo_timm.trainer._folder import read_config
from igo_timm.trainer._model_config import timm_config
from igo_timm.trainer.data._settings import DataInfo
from tests.trainer.toys import QUICK, Net, finish, start_ranks, weights

CLASSES = ["=1+1", "a", "b", "c", "d", "e", "é, $x$"]
SETTINGS = {"epochs": 2, "batch_size": 8, "lr": 0.02, "precision": "fp32", "progress": False, "workers": 0}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Of uneven sizes, so that the resize and the crop matter. Class `e` has none to evaluate on."""
    root, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for split in ("train", "val"):
        for index, name in enumerate(CLASSES):
            folder = root / split / name
            folder.mkdir(parents=True)
            for number in range(0 if (split, name) == ("val", "e") else 3 + index % 2):
                pixels = random.integers(0, 130, (*random.integers(30, 60, 2), 3))
                looks_like = index + number * (split == "val")  # So that it makes mistakes of every rank.
                pixels += 120 * ((looks_like + 1) >> np.arange(3) & 1)
                Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
    return root


@pytest.fixture(scope="module")
def run(photos, tmp_path_factory):
    output = tmp_path_factory.mktemp("run")
    return igo_timm.train("test_vit", photos, output=output, img_size=32, **SETTINGS).output


@pytest.fixture(scope="module")
def plain(run, photos):
    """The files, their labels, and the probabilities from timm alone."""
    files = sorted((photos / "val").glob("*/*.png"))
    model = timm.create_model(f"local-dir:{run / 'model'}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        logits = model(torch.stack([transform(Image.open(file)) for file in files]))
    assert model.pretrained_cfg["label_names"] == CLASSES
    return files, torch.tensor([CLASSES.index(file.parent.name) for file in files]), logits.softmax(1)


def as_matrix(rows):
    by_image = {}
    for row in rows:
        by_image.setdefault(row["image"], {})[row["label"]] = row["probability"]
    return torch.tensor([[found[name] for name in CLASSES] for found in by_image.values()])


def test_predictions_are_timms(run, plain):
    files, _, expected = plain
    rows = igo_timm.predict(run, files, topk=100)
    assert [(row["image"], row["rank"]) for row in rows] == [(str(f), r) for f in files for r in range(1, 8)]
    torch.testing.assert_close(as_matrix(rows), expected)
    assert [row["label"] for row in rows[::7]] == [CLASSES[index] for index in expected.argmax(1)]


def test_predict_sees_awkward_files_as_evaluate_does(run, photos, tmp_path):
    picture = Image.open(photos / "val" / "a" / "0.png")
    turned = Image.Exif()
    turned[0x0112] = 6
    strokes = Image.new("RGBA", picture.size)
    strokes.putalpha(picture.getchannel("G"))
    folder = tmp_path / "b"
    folder.mkdir()
    picture.save(folder / "turned.JPG", exif=turned)
    picture.convert("CMYK").save(folder / "turned.tif", exif=turned)
    picture.convert("P").save(folder / "palette.gif", transparency=0)
    strokes.save(folder / "strokes.png")
    Image.fromarray(np.asarray(picture)[..., 0].astype(np.uint16) * 16).save(folder / "wide.png")
    (folder / "notes.txt").write_text("not an image")
    (folder / "._turned.JPG").write_text("left by macOS")

    matrix = as_matrix(igo_timm.predict(run, tmp_path, topk=7, micro_batch_size=2))
    scores = igo_timm.evaluate(run, tmp_path)
    assert len(matrix) == scores["eval_samples"] == 5
    assert -matrix[:, CLASSES.index("b")].log().mean().item() == pytest.approx(scores["eval_loss"], rel=1e-6)
    # From bytes, since Pillow scrambles a turned TIFF that it maps from a file.
    opened = (
        Image.open(io.BytesIO(Path(row["image"]).read_bytes())) for row in igo_timm.predict(run, folder)
    )
    torch.testing.assert_close(as_matrix(igo_timm.predict(run, opened, topk=7)), matrix)


def test_a_pillow_image_counts_as_it_is_now(run, plain, tmp_path):
    image = Image.open(plain[0][0])
    image.paste("white", (0, 0, 20, 20))
    image.save(tmp_path / "edited.png")
    now, saved = (as_matrix(igo_timm.predict(run, x, topk=7)) for x in (image, tmp_path / "edited.png"))
    assert torch.equal(now, saved)
    assert not torch.allclose(now, plain[2][:1])


def test_the_command_gives_a_table_csv_or_json(run, plain, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(plain[0][0], "@sum.png")
    command = ["predict", str(run), "@sum.png", "--topk", "7"]
    rows = igo_timm.predict(run, "@sum.png", topk=7)
    assert main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == rows
    assert main(command) == 0
    header, first, *_ = capsys.readouterr().out.splitlines()
    assert header.split() == ["image", "rank", "label", "probability"]
    assert first.endswith(f"{rows[0]['probability']:.4f}")
    assert main([*command, "--csv", "out.csv"]) == 0
    written = list(csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines()))
    assert {row["image"] for row in written} == {"'@sum.png"}
    assert {row["label"] for row in written} == {"'=1+1", *CLASSES[1:]}
    assert [float(row["probability"]) for row in written] == [row["probability"] for row in rows]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("predict missing.jpg", "no file or folder 'missing.jpg'"),
        ("predict empty", "no images in the folder empty"),
        ("predict bad.jpg", "bad.jpg' cannot be decoded"),
        ("predict bad.jpg --topk 0", "topk must be"),
        ("predict --csv bad.jpg bad.jpg", ".csv file to write"),
        ("predict bad.jpg --csv nowhere/out.csv", "no folder nowhere"),
        ("evaluate --confusion matrix.txt", "suffix must be"),
        ("evaluate --confusion nowhere/matrix.png", "no folder nowhere"),
    ],
)
def test_a_mistake_is_one_line(arguments, words, run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "bad.jpg").write_text("text")
    command, *rest = arguments.split()
    assert main([command, str(run), *rest]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
    assert (tmp_path / "bad.jpg").read_text() == "text"


def with_head(run, copy, value):
    shutil.copytree(run, copy)
    changed = {k: torch.full_like(v, value) if k.startswith("head.") else v for k, v in weights(run).items()}
    safetensors.torch.save_file(changed, copy / "model" / "model.safetensors")
    return copy


def test_a_broken_model_names_no_class(run, plain, tmp_path):
    broken = with_head(run, tmp_path / "run", torch.nan)
    with pytest.raises(IGOError, match="not finite"):
        igo_timm.predict(broken, plain[0][0])
    assert igo_timm.predict(broken, plain[0][0], best=True) == igo_timm.predict(run, plain[0][0], best=True)


def test_ties_go_to_the_first_classes(run, plain, tmp_path):
    scores = igo_timm.evaluate(with_head(run, tmp_path / "run", 0))
    assert scores["eval_top1"] == pytest.approx(100 * (plain[1] == 0).double().mean())
    assert scores["eval_top5"] == pytest.approx(100 * (plain[1] < 5).double().mean())


def test_a_module_of_ones_own_may_have_spare_outputs(toy_images, tmp_path):
    def wide():
        return nn.Sequential(Net(), nn.Linear(3, 4).double())

    igo_timm.train(wide(), toy_images, output=tmp_path, **QUICK | {"epochs": 1})
    image = Image.effect_noise((8, 8), 50)
    rows = igo_timm.predict(tmp_path, image, topk=4, model=wide())
    assert {row["label"] for row in rows} == {"a", "b", "c", "unused output 3"}
    with pytest.raises(IGOError, match="model=your_module"):
        igo_timm.predict(tmp_path, image)


def test_top5_matches_timms_count(run, plain):
    _, labels, probabilities = plain
    scores = igo_timm.evaluate(run, micro_batch_size=4)
    top1, top5 = timm.utils.accuracy(probabilities, labels, topk=(1, 5))
    assert 0 < top1 < top5 < 100
    assert (scores["eval_top1"], scores["eval_top5"]) == pytest.approx((top1.item(), top5.item()))


def test_each_class_matches_a_plain_count(run, plain):
    _, labels, probabilities = plain
    scores = igo_timm.evaluate(run, per_class=True, micro_batch_size=4)
    assert [row["label"] for row in scores["per_class"]] == CLASSES
    for index, row in enumerate(scores["per_class"]):
        right = (probabilities.argmax(1) == index)[labels == index].tolist()
        assert (row["samples"], row["correct"]) == (len(right), sum(right))
        assert row["top1"] == (100 * sum(right) / len(right) if right else None)


def test_the_command_shows_the_details_of_each_class(run, plain, tmp_path, capsys):
    _, labels, probabilities = plain
    top1, top5 = timm.utils.accuracy(probabilities, labels, topk=(1, 5))
    assert main(["evaluate", str(run), "--per-class", "--confusion", str(tmp_path / "matrix.png")]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == f"Top-1 {top1:.2f}% and top-5 {top5:.2f}% on {len(labels)} images."
    accuracies = [float(line.split()[-1]) for line in lines[2:-1]]
    assert len(accuracies) == 6
    assert accuracies == sorted(accuracies)
    assert Image.open(tmp_path / "matrix.png").format == "PNG"


def test_two_processes_score_each_class_as_one_does(run, tmp_path):
    code = (
        "import igo_timm, json, pathlib; pathlib.Path(out).write_text(json.dumps(igo_timm.evaluate(**ask)))"
    )
    ask = {"run": run, "per_class": True}
    assert finish(*start_ranks(2, exec, code, {"ask": ask, "out": tmp_path / "scores"})) == [0, 0]
    shared, alone = json.loads((tmp_path / "scores").read_text()), igo_timm.evaluate(**ask)
    assert shared == alone | {"eval_loss": pytest.approx(alone["eval_loss"])}


def test_transformers_opens_the_model_with_its_classes_and_preprocessing(run, plain):
    files, _, expected = plain
    folder = str(run / "model")
    found = pipeline("image-classification", folder, device="cpu")([str(file) for file in files], top_k=7)
    rows = [
        {"image": place, "label": row["label"], "probability": row["score"]}
        for place, ranking in enumerate(found)
        for row in ranking
    ]
    torch.testing.assert_close(as_matrix(rows), expected)
    inputs = AutoImageProcessor.from_pretrained(folder)(Image.open(files[0]))
    logits = AutoModelForImageClassification.from_pretrained(folder)(**inputs).logits
    torch.testing.assert_close(logits.softmax(1), expected[:1])


def test_a_models_arguments_survive_one_export_after_another(run, tmp_path):
    """Neither argument changes the weights' shapes, so losing one would raise no error."""
    info = DataInfo(**read_config(run)["data"])
    built = create_model("test_vit", img_size=32, num_classes=7, act_layer="relu", num_heads=4, drop_rate=0.5)
    model, images = built, torch.randn(2, 3, 32, 32)
    for _ in range(2):
        (tmp_path / "config.json").write_text(json.dumps(timm_config(model, info)))
        model = create_model(f"local-dir:{tmp_path}")
        model.load_state_dict(built.state_dict())
        assert torch.equal(model.eval()(images), built.eval()(images))
        assert model.head_drop.p == 0


def test_nothing_of_the_sources_classes_or_preprocessing_is_exported(run, tmp_path):
    stale = {"test_input_size": (3, 288, 288), "test_crop_pct": 0.5, "label_descriptions": {"x": "y"}}
    model = create_model("test_resnet", num_classes=7, in_chans=1, pretrained_cfg_overlay=stale)
    info = replace(
        DataInfo(**read_config(run)["data"]), in_chans=1, mean=[0.2], std=[0.3], crop_mode="squash"
    )
    (tmp_path / "config.json").write_text(json.dumps(timm_config(model, info)))
    rebuilt = timm.create_model(f"local-dir:{tmp_path}")
    rebuilt.load_state_dict(model.state_dict())
    assert "label_descriptions" not in rebuilt.pretrained_cfg
    assert json.loads(json.dumps(timm.data.resolve_model_data_config(rebuilt, use_test_size=True))) == {
        "input_size": [1, 32, 32],
        "interpolation": info.interpolation,
        "mean": [0.2],
        "std": [0.3],
        "crop_pct": info.crop_pct,
        "crop_mode": "squash",
    }
