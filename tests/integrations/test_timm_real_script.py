"""timm's own train.py, unchanged. These tests run when IGO_TIMM_TRAIN_SCRIPT names a copy of it."""

import argparse
import os
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import yaml
from timm.utils import ModelEmaV3

from igo_timm import IGOError, make_plan

pytestmark = pytest.mark.filterwarnings("ignore:The plan of .* replaces")
SHAPE = {"epochs": 6, "stages": 6, "batch_size": 8, "batch_multiple": 4, "num_samples": 92}
UNDER_THE_SPLIT = {"max_batch_size": 28}  # At 32 the script would split an update, so a plan takes 28.
IMAGENET_RECIPE = {
    "opt": "igo_shb",
    "opt_kwargs": {"method": "momentum_batch"},
    "opt_eps": 1e-8,
    "mixup": 0.2,
    "cutmix": 1.0,
    "smoothing": 0.1,
    "aa": "rand-m7-mstd0.5-inc1",
    "reprob": 0.25,
    "amp": True,
    "amp_dtype": "bfloat16",
    "clip_grad": 1.0,
    "layer_decay": 0.8,
    "sched": "cosine",
    "sched_on_updates": True,
    "model_ema": True,
    "model_ema_decay": 0.99,
}


def weights(path):
    with torch.serialization.safe_globals([argparse.Namespace]):
        return torch.load(path / "run/last.pth.tar", weights_only=True)["state_dict"]


@pytest.mark.parametrize(
    ("opt", "flags", "settings"),
    [
        ("igo_shb", "", {"method": "momentum_batch"}),
        ("lookahead_igo_qhm", "--sched-on-updates", {"nu": 0.5}),
        ("momentum", "--sched igo", {"target_shape": "cosine", "batch_shape": "1,2,4"}),
        ("adamw", "--sched igo", {"noise_model": "temperature", "method": "batch"}),
    ],
)
def test_the_script_follows_the_plan(train_script, opt, flags, settings):
    typed = " ".join(f"{name}={value}" for name, value in settings.items())
    updates = train_script(f"--opt {opt} --lr 0.01 --warmup-epochs 0 {flags} --opt-kwargs {typed}")
    cap = {} if opt == "adamw" else UNDER_THE_SPLIT  # That plan skips 32.
    for stage in make_plan(optimizer=opt, lr=0.01, **SHAPE | settings | cap):
        _, rates, momenta, sizes = zip(
            *(update for update in updates if update[0] == stage.stage), strict=True
        )
        assert list(rates) == pytest.approx([stage.lr] * len(rates))
        assert set(momenta) <= {None, stage.momentum}
        full = 92 // stage.batch_size
        assert list(sizes[:full]) == [stage.batch_size] * full
        assert len(sizes) <= full + 1
    assert max(update[3] for update in updates) >= 28


@pytest.fixture(scope="module")
def imagenet_run(train_script_in, tmp_path_factory):
    """A whole run of the recipe: its plan, its updates, its EMA's decays, and flags that resume it."""
    folder, decays, apply_update = tmp_path_factory.mktemp("recipe"), [], ModelEmaV3.apply_update_

    def record(ema, model, decay):
        decays.append(decay)
        apply_update(ema, model, decay)

    (folder / "recipe.yaml").write_text(yaml.safe_dump(IMAGENET_RECIPE))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ModelEmaV3, "apply_update_", record)
        updates = train_script_in(folder, f"-c {folder / 'recipe.yaml'}")
    return SimpleNamespace(
        plan=make_plan(lr=0.1 * 8 / 256, method="momentum_batch", **SHAPE | UNDER_THE_SPLIT),
        updates=updates,
        decays=decays,
        resume=f"-c {folder / 'run/args.yaml'} --resume {folder / 'run/checkpoint-2.pth.tar'}",
    )


def test_an_imagenet_recipe_warms_up_into_its_plan(imagenet_run):
    updates, plan = imagenet_run.updates, imagenet_run.plan
    assert updates[0][1] == pytest.approx(1e-5)
    assert updates[-1][1:3] == pytest.approx((plan[-1].lr, plan[-1].momentum))


def test_an_imagenet_recipes_average_decays_by_the_batch(imagenet_run):
    whole, decays = imagenet_run.updates, imagenet_run.decays
    assert decays[0] == 0
    for decay, (epoch, *_), following in zip(decays[1:], whole[1:], [*whole[2:], [None]], strict=True):
        full = 0.99 ** (imagenet_run.plan[epoch].batch_size / 8)
        # An epoch's last update may be short, and then stands for fewer of the baseline's.
        assert decay == pytest.approx(full) if following[0] == epoch else full - 1e-9 < decay < 1


def test_an_imagenet_recipe_resumes(imagenet_run, train_script):
    rest = [update[1:] for update in imagenet_run.updates if update[0] > 2]
    assert [update[1:] for update in train_script(imagenet_run.resume)] == rest


def test_an_imagenet_recipe_refuses_to_resume_for_longer(imagenet_run, train_script):
    with pytest.raises(IGOError, match=r"epochs was 6, now 8\. To go on, give --epochs 6"):
        train_script(f"{imagenet_run.resume} --epochs 8")


def test_a_plain_optimizer_keeps_its_batch_under_timms_schedule(train_script):
    updates = train_script("--opt shb --lr 0.01 --sched step --decay-epochs 3 --warmup-epochs 0")
    assert Counter(round(update[1], 9) for update in updates) == {0.01: 36, 0.001: 36}


def launch(script_command, output, autoload, flags):
    done = subprocess.run(
        [sys.executable, *script_command, "--output", str(output), "--lr", "0.01", *flags.split()],
        env=os.environ | {"IGO_TIMM_AUTOLOAD": autoload},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_the_hook_and_device_modules_give_the_same_run(script_command, tmp_path):
    for autoload, flags in (("1", ""), ("0", "--device-modules igo_timm")):
        log = launch(script_command, tmp_path / autoload, autoload, f"--opt igo_shb {flags}")
        assert "replaces timm's default cosine" in log
        assert "Warm-up scales the plan's lr for 5 epochs" in log
        assert "From epoch 5 the batch is" in log
    torch.testing.assert_close(weights(tmp_path / "0"), weights(tmp_path / "1"), rtol=0, atol=0)


def test_a_run_without_our_names_is_unchanged(script_command, tmp_path):
    for autoload in "01":
        launch(
            script_command,
            tmp_path / autoload,
            autoload,
            "--model test_resnet --epochs 2 --model-ema --mixup 0.2",
        )
    torch.testing.assert_close(weights(tmp_path / "0"), weights(tmp_path / "1"), rtol=0, atol=0)
