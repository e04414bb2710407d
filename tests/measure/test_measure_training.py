import json
import logging
import math
import signal

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import igo_timm
from igo_timm import IGOError
from igo_timm._errors import Interrupted
from igo_timm.cli._main import main
from igo_timm.trainer._measuring import Prober
from igo_timm.trainer._step import Stepper

RUN = {"epochs": 2, "batch_size": 16, "micro_batch_size": 8, "precision": "fp32", "progress": False}
WATCHED = RUN | {"opt": "igo_qhm", "variance": "auto", "measure_every": 1}


@pytest.fixture(scope="module", autouse=True)
def _no_curves():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("igo_timm.trainer._run.draw_curves", lambda run: None)
        patch.setattr("igo_timm.trainer._loop.draw_curves", lambda run: None)
        yield


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def pictures(pixels, labels):
    split = datasets.Dataset.from_dict({"image": list(map(Image.fromarray, pixels)), "label": labels})
    return datasets.DatasetDict(train=split, test=split.select(range(4)))


@pytest.fixture(scope="module")
def data():
    pixels = np.random.default_rng(0).integers(0, 256, (64, 8, 8, 3), dtype=np.uint8)
    return pictures(pixels, [0, 1, 1, 1] * 16)


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dropout(), nn.Linear(144, 2)
    )


def linear():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 2))


def weights(result):
    return (result.output / "model" / "model.safetensors").read_bytes()


def config(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.fixture(scope="module")
def whole(data, tmp_path_factory):
    """An uninterrupted run that measures at its start and after each epoch."""
    return igo_timm.train(network(), data, output=tmp_path_factory.mktemp("whole") / "run", **WATCHED)


def test_measuring_changes_no_weight(whole, data, tmp_path):
    measured = config(whole.output)["measured"]
    constants = {name: measured[name] for name in ("variance", "grad_norm")}
    plain = igo_timm.train(network(), data, output=tmp_path / "plain", opt="igo_qhm", **RUN, **constants)
    assert plain.plan == whole.plan
    assert weights(plain) == weights(whole)


def test_a_resumed_run_keeps_its_measured_plan(whole, data, tmp_path, monkeypatch):
    update = Stepper.update

    def stop_in_second_epoch(self, batches, passes, size, number, *rest):
        if number == whole.metrics[0]["updates"]:
            signal.raise_signal(signal.SIGTERM)
        return update(self, batches, passes, size, number, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(Stepper, "update", stop_in_second_epoch)
        with pytest.raises(Interrupted):
            igo_timm.train(network(), data, output=tmp_path / "parts", **WATCHED)
    other_start = network()
    nn.init.ones_(other_start[0].weight)  # Measuring these would give another plan.
    resumed = igo_timm.train(other_start, data, resume=tmp_path / "parts")
    assert resumed.plan == whole.plan
    assert weights(resumed) == weights(whole)
    assert [row | {"seconds": 0} for row in resumed.metrics] == [
        row | {"seconds": 0} for row in whole.metrics
    ]


def test_each_epochs_row_holds_the_measurements(whole):
    for name in ("variance", "grad_norm", "noise_scale", "realised_delta"):
        assert all(row[name] > 0 and math.isfinite(row[f"{name}_se"]) for row in whole.metrics)


def test_the_logged_values_are_the_exact_ones(data, exact, tmp_path):
    model = linear().double()
    settings = RUN | {"micro_batch_size": 1, "augment": "none", "lr": 0.001, "measure_every": 2}
    result = igo_timm.train(
        model, data, output=tmp_path, opt="momentum", momentum=0, variance="auto", **settings
    )
    info = config(tmp_path)["data"]
    pixels = (np.stack(list(data["train"]["image"])) / 255 - info["mean"]) / info["std"]
    samples = torch.from_numpy(pixels).permute(0, 3, 1, 2), torch.tensor(list(data["train"]["label"]))
    for row, at in ((config(tmp_path)["measured"], linear().double()), (result.metrics[1], model)):
        variance, gradient = exact(at, *samples)
        assert (row["variance"], row["grad_norm"]) == pytest.approx(
            (variance, gradient.norm().item()), rel=1e-4
        )
    assert row["realised_delta"] == pytest.approx(0.001 * math.sqrt(variance / 16 * 48 / 63), rel=1e-4)
    assert "variance" not in result.metrics[0]


@pytest.mark.parametrize("settings", [{"opt": "adamw"}, {"clip_grad": 1.0}])
def test_an_undefined_delta_is_left_out_with_the_reason(data, tmp_path, caplog, settings):
    with caplog.at_level(logging.INFO, "igo_timm"):
        result = igo_timm.train(linear(), data, output=tmp_path, measure_every=2, **RUN, **settings)
    assert "realised_delta is not defined" in caplog.text
    assert result.metrics[1].keys() & {"variance", "realised_delta"} == {"variance"}


def test_a_failed_measurement_does_not_end_the_run(data, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise IGOError("the gradients are not finite")

    monkeypatch.setattr(Prober, "probe", fail)
    with pytest.warns(UserWarning, match="Nothing was measured after epoch 2"):
        result = igo_timm.train(linear(), data, output=tmp_path, measure_every=2, **RUN)
    assert "variance" not in result.metrics[1]


def test_auto_says_that_it_uses_a_bound(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (32, 8, 8, 3), dtype=np.uint8).repeat(2, 0)
    model = linear()
    for parameter in model.parameters():  # Each picture has both labels, so this is the optimum.
        nn.init.zeros_(parameter)
    with pytest.warns(UserWarning, match="uses an upper bound"):
        result = igo_timm.train(model, pictures(pixels, [0, 1] * 32), output=tmp_path, variance="auto", **RUN)
    measured = config(tmp_path)["measured"]
    assert measured["grad_norm_is_bound"]
    constants = {name: measured[name] for name in ("variance", "grad_norm")}
    assert result.plan[0] == igo_timm.make_plan(batch_size=16, **constants)[0]


def test_auto_is_refused_with_the_cause(data, tmp_path):
    dead, broken = linear().append(nn.ReLU()), linear()
    nn.init.constant_(dead[1].bias, -1e3)
    nn.init.constant_(broken[1].bias, math.inf)
    for cause, model, settings in (
        ("does not use", linear(), {"noise_model": "temperature"}),
        ("no noise", dead, {}),
        ("not finite", broken, {}),
        ("at least 8 training samples", linear(), {"train_num_samples": 6}),
    ):
        with pytest.raises(IGOError, match=f"variance=auto.*{cause}"):
            igo_timm.train(model, data, output=tmp_path / "run", variance="auto", **RUN, **settings)
    assert not (tmp_path / "run" / "config.json").exists()


def test_the_command_measures_what_the_trainer_does(data, tmp_path, capsys):
    data.save_to_disk(tmp_path / "data")
    # Without BatchNorm, the full gradient does not depend on which samples share a micro-batch.
    flags = ["--model", "test_efficientnet_gn", "--img-size", "32", "--precision", "fp32"]
    flags += ["--dataset", str(tmp_path / "data"), "--micro-batch-size", "16"]
    folder = tmp_path / "run"
    training = ["--variance", "auto", "--measure-every", "1", "--epochs", "1", "--batch-size", "16"]
    assert main(["train", *flags, *training, "--augment", "none", "--output", str(folder)]) == 0
    capsys.readouterr()
    assert main(["measure", *flags, "--augment", "none", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == config(folder)["measured"]

    assert main(["measure", str(folder), "--json"]) == 0
    last, logged = json.loads(capsys.readouterr().out), json.loads((folder / "metrics.jsonl").read_text())
    assert last["grad_norm"] == pytest.approx(logged["grad_norm"], rel=1e-3)
    assert last["grad_norm"] != pytest.approx(config(folder)["measured"]["grad_norm"], rel=0.1)
    assert main(["measure", str(folder), "--max-samples", "48"]) == 0
    assert capsys.readouterr().out.startswith("On 48 images: variance ")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "either a run folder or --model"),
        (["run", "--model", "resnet18"], "either a run folder or --model"),
        (["run", "--img-size", "64"], "--img-size is settled by the run"),
        (["run", "--max-samples", "0"], "--max-samples must be"),
        (["no-such-run"], "not a run folder"),
    ],
)
def test_the_command_names_mistakes(arguments, cause, capsys):
    assert main(["measure", *arguments]) == 2
    assert cause in capsys.readouterr().err
