"""A resumed run ends with the uninterrupted run's weights, bit for bit, or is refused."""

import multiprocessing
import random
import shutil

import numpy as np
import pytest
import torch
from transformers import Trainer

from igo_timm import IGOConfig, IGOError
from igo_timm.theory import Plan
from tests.integrations import transformers_kit as kit

POINTS = kit.points(43)
SAVING = {"save_strategy": "steps", "save_steps": 1}


def jitter(sample):
    return sample | {"x": sample["x"] + 0.1 * (random.random() + np.random.rand() + torch.rand(4))}


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return len(POINTS)

    def __getitem__(self, index):
        return jitter(POINTS[index])


class RandomStream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (jitter(sample) for sample in random.sample(POINTS, len(POINTS)))


MOMENTUM = IGOConfig(optimizer="shb", method="momentum_batch", stages=4)
WRITTEN = IGOConfig(batch_schedule="0:4 12:12")
RUNS = {
    "shb": {"data": Augmented(), "igo": MOMENTUM, "warmup_steps": 3},
    "adamw": {"data": Augmented(), "igo": IGOConfig(stages=3), "num_train_epochs": 2.4, "max_grad_norm": 1},
    "stream": {"data": RandomStream(), "igo": IGOConfig(optimizer="qhm", stages=4), "max_steps": 14},
    "epochs": {"data": Augmented(), "num_train_epochs": 3, "save_strategy": "epoch"},
    "workers": {"data": RandomStream(), "max_steps": 12, "save_steps": 7, "dataloader_num_workers": 1},
    "loader's stream": {"data": RandomStream(), "igo": WRITTEN, "max_steps": 14, "save_steps": 3},
    "restart within an update": {
        "data": RandomStream(),
        "igo": IGOConfig(batch_schedule="0:4 24:20 84:16"),
        "gradient_accumulation_steps": 4,
        "max_steps": 10,
    },
    "workers' restart within an update": {
        "data": RandomStream(),
        "igo": IGOConfig(batch_schedule="0:20 20:4 44:20"),
        "gradient_accumulation_steps": 4,
        "max_steps": 10,
        "dataloader_num_workers": 1,
    },
    "loader's workers": {"data": Augmented(), "igo": WRITTEN, "save_steps": 9, "dataloader_num_workers": 1},
    "unseeded": {
        "igo": WRITTEN,
        "data": POINTS,
        "save_steps": 4,
        "accelerator_config": {"use_seedable_sampler": False},
    },
    "persistent": {
        "igo": WRITTEN,
        "data": POINTS,
        "save_steps": 9,
        "accelerator_config": {"use_seedable_sampler": False},
        "dataloader_num_workers": 1,
        "dataloader_persistent_workers": True,
    },
    "finer": {"data": Augmented(), "igo": IGOConfig(batch_schedule="0:7 1ep:13"), "save_steps": 4},
}


@pytest.mark.parametrize("name", RUNS)
def test_resuming_from_every_checkpoint(tmp_path, name):
    whole = kit.make_trainer(tmp_path, kit.Classifier(0.3), **SAVING | RUNS[name])
    whole.train()
    checkpoints = list(tmp_path.glob("checkpoint-*"))
    assert tmp_path / f"checkpoint-{whole.state.max_steps}" in checkpoints
    assert len(checkpoints) > 1
    for checkpoint in checkpoints:
        again = kit.make_trainer(
            tmp_path / "again", kit.Classifier(0.3), **RUNS[name] | {"save_strategy": "no"}
        )
        again.train(str(checkpoint))
        assert kit.distance(again.model, whole.model) == 0, checkpoint.name
        for key in ("loss", "learning_rate", "igo/samples"):
            assert kit.logged(again, key) == kit.logged(whole, key)
        assert again.state.epoch == whole.state.epoch


@pytest.mark.parametrize("data", [Augmented(), RandomStream()])
def test_the_workers_end_with_the_run(tmp_path, data):
    before = set(multiprocessing.active_children())
    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    config = IGOConfig(batch_schedule="0:7")
    trainer = kit.make_trainer(tmp_path, data=data, igo=config, max_steps=8, **workers)
    trainer.train()
    assert set(multiprocessing.active_children()) <= before


def test_a_model_that_draws_from_random_and_numpy_resumes_exactly(tmp_path):
    class Drawing(kit.Classifier):
        def forward(self, x, labels):
            return super().forward(x + random.random() - np.random.rand(), labels)

    whole = kit.make_trainer(tmp_path, Drawing(), POINTS, save_strategy="steps", save_steps=3)
    whole.train()
    again = kit.make_trainer(tmp_path, Drawing(), POINTS)
    again.train(str(tmp_path / "checkpoint-3"))
    assert kit.distance(again.model, whole.model) == 0


def rows_seen(trainer):
    seen = []
    trainer.model.register_forward_pre_hook(
        lambda _, __, inputs: seen.extend(inputs["input_ids"].tolist()), with_kwargs=True
    )
    return seen


@pytest.mark.parametrize("split", [(4, 2), (2, 1), (3, 1)])
def test_an_epoch_grouped_by_length_goes_on_in_its_order_under_any_split(tmp_path, split):
    run = {"train_sampling_strategy": "group_by_length", "igo": IGOConfig(batch_schedule="0:8 16:16")}
    run |= {"given": {"data_collator": kit.pad}, "data": kit.sentences(120), "num_train_epochs": 1}
    whole = kit.make_trainer(tmp_path, kit.language_model(0.1), **run | SAVING | {"save_steps": 8})
    before = rows_seen(whole)
    whole.train()
    sizes = dict(zip(("per_device_train_batch_size", "gradient_accumulation_steps"), split, strict=True))
    again = kit.make_trainer(tmp_path, kit.language_model(0.1), **run | sizes)
    after = rows_seen(again)
    again.train(str(tmp_path / "checkpoint-5"))
    assert [list(filter(None, row)) for row in after] == [list(filter(None, row)) for row in before[64:]]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    kit.make_trainer(folder, data=POINTS, save_strategy="steps", save_steps=4).train()
    return str(folder / "checkpoint-4")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"igo": IGOConfig(optimizer="shb", power=0.5)}, "power was 0.9, now 0.5. To go on, set power=0.9"),
        ({"igo": IGOConfig()}, "use the optimizer shb"),
        ({"learning_rate": 0.1}, "set learning_rate=0.05"),
        ({"num_train_epochs": 3}, "total_samples was 86.*set max_steps and num_train_epochs as"),
        ({"gradient_accumulation_steps": 1}, "gradient_accumulation_steps x processes 8"),
        ({"warmup_steps": 2}, "set warmup_steps as it was"),
        ({"data": POINTS[:40]}, "train_dataset of 43 samples"),
        ({"seed": 1}, "seed was 42"),
    ],
)
def test_resuming_with_another_plan_is_refused(tmp_path, checkpoint, changes, message):
    with pytest.raises(IGOError, match=message):
        kit.make_trainer(tmp_path, **{"data": POINTS} | changes).train(checkpoint)


def test_a_checkpoint_holds_its_plan(tmp_path, checkpoint):
    saved = torch.load(f"{checkpoint}/scheduler.pt", weights_only=True)
    assert Plan.from_dict(saved["igo"]["plan"]) == kit.make_trainer(tmp_path, data=POINTS).plan


def test_equal_settings_do_not_excuse_another_plan(tmp_path, checkpoint):
    trainer = kit.make_trainer(tmp_path, data=POINTS)
    path = shutil.copytree(checkpoint, tmp_path / "copy") / "scheduler.pt"
    saved = torch.load(path, weights_only=True)
    saved["igo"]["plan"]["stages"][0]["values"]["momentum"] = 0.5
    torch.save(saved, path)
    with pytest.raises(IGOError, match=r"momentum in stage 0 was 0\.5, now 0\.9"):
        trainer.train(str(path.parent))


def test_resuming_with_the_same_batch_split_otherwise(tmp_path, checkpoint):
    whole = kit.make_trainer(tmp_path, data=POINTS)
    whole.train()
    again = kit.make_trainer(
        tmp_path, data=POINTS, per_device_train_batch_size=2, gradient_accumulation_steps=4
    )
    again.train(checkpoint)
    assert kit.distance(whole.model, again.model) < 1e-12


def test_a_checkpoint_that_does_not_exist_is_named_with_those_that_do(tmp_path):
    (tmp_path / "checkpoint-4").mkdir()
    with pytest.raises(IGOError, match=r"no checkpoint folder .*checkpoint-5; beside it are checkpoint-4"):
        kit.make_trainer(tmp_path).train(str(tmp_path / "checkpoint-5"))


def test_checkpoints_without_a_plan_are_refused(tmp_path):
    saving = {"max_steps": 4, "save_strategy": "steps"}
    Trainer(kit.Classifier(), kit.arguments(tmp_path / "stock", **saving), train_dataset=POINTS).train()
    kit.make_trainer(tmp_path / "model", save_only_model=True, **saving).train()
    for name in ("stock", "model"):
        with pytest.raises(IGOError, match="holds no plan"):
            kit.make_trainer(tmp_path / name, max_steps=4).train(True)


def test_ignore_data_skip_restarts_the_stream_but_not_the_plan(tmp_path):
    settings, seen = {"data": kit.Stream(kit.points(200)), "max_steps": 20}, []
    whole = kit.make_trainer(tmp_path, save_strategy="steps", save_steps=8, **settings)
    whole.train()
    again = kit.make_trainer(tmp_path, ignore_data_skip=True, **settings)
    again.model.net.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0]))
    again.train(str(tmp_path / "checkpoint-8"))
    assert torch.equal(seen[0], settings["data"].samples[0]["x"])
    assert kit.logged(again, "learning_rate") == kit.logged(whole, "learning_rate")
