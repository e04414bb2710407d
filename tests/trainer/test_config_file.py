import shutil
from argparse import Namespace
from pathlib import Path

import pytest
import timm
import torch
import yaml
from timm.scheduler import create_scheduler_v2, scheduler_kwargs

from igo_timm import IGOError, run_recipe, train
from igo_timm.cli._main import main
from igo_timm.cli._train import with_config_file
from igo_timm.trainer._folder import read_config
from igo_timm.trainer._schedule import scheduling_of
from igo_timm.trainer._settings import check_run
from tests.trainer.toys import assert_same_weights, weights

ARGS = Path(__file__).parents[1] / "released/0.1.0/timm_script/adamw/args.yaml"  # As train.py wrote it.


@pytest.fixture
def read(tmp_path):
    def read(settings, **flags):
        path = tmp_path / "settings.yaml"
        path.write_text(settings if isinstance(settings, str) else yaml.safe_dump(settings))
        return with_config_file({"config": str(path), **flags})

    return read


def script_settings():
    return yaml.safe_load(ARGS.read_text()) | {"sched": "cosine", "opt_kwargs": {}}


@pytest.fixture
def script():
    return script_settings()


def test_flags_override_a_file_of_our_own(read):
    text = "lr: 1e-3\nbatch-size: '64'\nepochs: 3\nsched:\nopt_kwargs: {eps: 0.1, method: lr}\n"
    settings = read(text, epochs=5, opt_kwargs={"caution": True}, method="batch")
    keywords = {"eps": 0.1, "caution": True}
    assert settings == {"lr": 0.001, "batch_size": 64, "epochs": 5, "opt_kwargs": keywords, "method": "batch"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch: 3", "did you mean epochs"),
        ("dataset: 2024", "put it in quotes"),
        ("batch-size: 1\nbatch_size: 2", "twice"),
        ("dataset: torch/cifar100\ndata_dir: here", "as --dataset"),
    ],
)
def test_a_mistake_in_the_file_is_named(read, text, message):
    with pytest.raises(IGOError, match=message):
        read(text)


def test_timms_defaults_ask_for_nothing_that_we_lack(read, script, recwarn, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    settings = read(script | {"lr": None, "opt": "sgd"})
    assert not recwarn.list
    assert (settings["batch_size"], settings["micro_batch_size"], settings["lr"]) == (32, 4, 0.1 * 32 / 256)
    assert (settings["dataset"], settings["augment"], settings["precision"]) == ("images", "none", "fp32")
    assert read(script | {"lr": None, "opt": "sgd"}, batch_size=512)["lr"] == 0.2
    assert read("grad_accum_steps: 2")["warmup_epochs"] == 5


def test_the_least_crop_is_honoured_but_not_the_largest(read, script):
    script["no_aug"] = False
    assert read(script | {"scale": [0.6, 1.0]})["crop_scale"] == 0.6
    with pytest.raises(IGOError, match=r"them: scale: \[0.6, 0.9\]$"):
        read(script | {"scale": [0.6, 0.9]})


def test_keys_that_cannot_be_honoured_stop_the_run(read, script):
    changes = {"bce_loss": True, "hflip": 0.0, "clip_mode": "agc", "resume": "last.pth", "a_newer_key": 3}
    listed = "them: a_newer_key: 3, bce_loss: True, clip_mode: agc, hflip: 0.0, resume: last.pth$"
    with pytest.raises(IGOError, match=listed):
        read(script | changes | {"no_aug": False})
    with pytest.raises(IGOError, match=r"them: min_lr: 0\.001$"):
        read(script | {"min_lr": 0.001, "opt": "igo_shb"})
    assert read(script | {"log_wandb": True, "grad_checkpointing": True, "hflip": 0.0}) == read(script)


@pytest.mark.parametrize("key", ["initial_checkpoint", "pretrained_path"])
def test_a_timm_files_weights_are_loaded(read, toy_images, tmp_path, key):
    saved = timm.create_model("test_resnet", num_classes=3).state_dict()
    torch.save(saved, tmp_path / "saved.pth")
    script = {"model": "test_resnet", "data_dir": toy_images, key: str(tmp_path / "saved.pth"), "lr": 1e-30}
    flags = {"sched": "none", "epochs": 1, "img_size": 32, "augment": "none", "workers": 0}
    run = train(**read(script, **flags), output=tmp_path / "run").output
    assert torch.equal(weights(run)["conv1.0.weight"], saved["conv1.0.weight"])
    assert torch.equal(weights(run)["fc.weight"], saved["fc.weight"]) == (key == "initial_checkpoint")
    assert not [file for file in run.glob("model/*") if str(tmp_path).encode() in file.read_bytes()]
    (tmp_path / "saved.pth").unlink()
    assert train(resume=run).finished


@pytest.mark.parametrize(
    "changes",
    [
        {"min_lr": 1e-4, "cooldown_epochs": 2, "warmup_prefix": True},
        {"lr_cycle_limit": 2, "sched_on_updates": False},
        {"sched": "multistep", "decay_milestones": [2, 4], "decay_rate": 0.3},
    ],
)
def test_timms_schedule_is_kept_whole(read, script, changes):
    settings = read(script | changes)
    run = check_run(**{name: value for name, value in settings.items() if name != "dataset"})
    scheduling = scheduling_of(run)
    ours = scheduling.create_driver(scheduling.create_optimizer(torch.nn.Linear(2, 2)), 80)

    optimizer = torch.optim.AdamW([torch.zeros(1)], script["lr"])
    options = scheduler_kwargs(Namespace(**script | changes))
    scheduler, epochs = create_scheduler_v2(optimizer, **options, updates_per_epoch=10)
    assert run.train.epochs == epochs
    for epoch in range(epochs):
        for update in ours.run_schedule.timeline.updates(80 * epoch, 80 * (epoch + 1)):
            ours.begin(update)
            assert ours.optimizer.param_groups[0]["lr"] == optimizer.param_groups[0]["lr"]
            scheduler.step_update(update.number + 1)
        scheduler.step(epoch + 1)


@pytest.fixture(scope="module")
def timm_files_run(toy_images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("timm_file")
    small = {"model": "convnet_cifar_small", "data_dir": toy_images, "epochs": 2, "batch_size": 16}
    (folder / "args.yaml").write_text(yaml.safe_dump(script_settings() | small | {"mixup": 0.2}))
    assert main(["train", "-c", str(folder / "args.yaml"), "--output", str(folder / "run")]) == 0
    return folder / "run"


def test_a_timm_file_trains_on_its_device(timm_files_run):
    assert read_config(timm_files_run)["settings"]["device"] == "cpu"


def test_a_run_given_as_the_file_is_repeated(timm_files_run, tmp_path):
    assert main(["train", "-c", str(timm_files_run), "--output", str(tmp_path)]) == 0
    assert_same_weights(tmp_path, timm_files_run)
    assert read_config(tmp_path)["settings"] == read_config(timm_files_run)["settings"]


def test_a_run_given_as_the_file_takes_the_recipes_place(timm_files_run, tmp_path):
    flags = ["-c", str(timm_files_run), "--output", str(tmp_path)]
    assert run_recipe(None, {"only": {"clip_grad": 1.0}}, argv=flags) == 0
    assert read_config(tmp_path)["settings"] == read_config(timm_files_run)["settings"]


def test_a_copy_of_a_runs_config_can_be_traded(timm_files_run, tmp_path):
    copy = shutil.copy(timm_files_run / "config.json", tmp_path / "kept.json")
    assert main(["train", "-c", str(copy), "--opt", "igo_adamw", "--output", str(tmp_path / "run")]) == 0
    assert read_config(tmp_path / "run")["settings"]["method"] == "trade"


def test_a_file_says_whose_defaults_it_gets(read, caplog):
    caplog.set_level("INFO", "igo_timm")
    assert read("sched_kwargs: {min_lr: 1e-5}") == {"sched_kwargs": {"min_lr": 1e-5}}
    assert "read as ours, with our defaults" in caplog.messages[0]
    read("min_lr: 1e-5")
    assert "read as timm's, with timm's defaults" in caplog.messages[1]


def test_a_timm_file_keeps_its_splits_where_the_data_has_moved(read):
    text = "data_dir: /old\ndataset: torch/folder\ntrain_split: clean\nval_split: test"
    settings = read(text, dataset="new")
    assert [settings[name] for name in ("dataset", "train_split", "val_split")] == ["new", "clean", "test"]
    assert "val_split" not in read(text, dataset="new", holdout=0.2)


def test_the_scripts_default_rate_is_for_sgd_from_random_weights(read):
    assert read("opt: adamw\nlr_base: 0.001\nbatch_size: 256")["lr"] == 0.001
    assert read("opt: adamw\nmin_lr: 0", lr=0.1)["lr"] == 0.1
    with pytest.raises(IGOError, match="chosen for sgd, not for adamw"):
        read("opt: adamw\nmin_lr: 0")
    with pytest.raises(IGOError, match="chosen for sgd, not for adamw"):
        read("lr: 0.4\nmin_lr: 0", opt="adamw")
    with pytest.raises(IGOError, match="chosen for random weights"):
        read("pretrained: true\nmin_lr: 0")


def test_a_file_may_repeat_a_value_by_an_alias(read):
    settings = read("drop: &rate 0.1\ndrop_path: *rate\n")
    assert settings == {"drop": 0.1, "drop_path": 0.1}
