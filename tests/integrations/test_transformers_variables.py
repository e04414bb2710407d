"""The IGO_TIMM_* variables, for a script that never imports igo_timm."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import Trainer

from igo_timm import IGOConfig, IGOError, IGOTrainer, _autoload, attach
from igo_timm.integrations.transformers import _dry_run
from igo_timm.integrations.transformers._variables import config_from_variables
from tests.integrations import transformers_kit as kit

SCRIPT = """
import runpy, sys
runpy.run_path(sys.argv[1])["register"]()  # As the start-up hook does.
import torch, transformers

class Model(torch.nn.Linear):
    def forward(self, x):
        return (super().forward(x).sum(),)

args = transformers.TrainingArguments("out", use_cpu=True, report_to=[], num_train_epochs=1)
trainer = transformers.Trainer(Model(1, 1), args, train_dataset=[{"x": [1.0]}] * 64)
print("updates", trainer.train().global_step)
"""


@pytest.fixture
def variables(monkeypatch):
    """Sets variables, and registers as the start-up hook would have."""
    for name in ("__init__", "train"):
        monkeypatch.setattr(Trainer, name, getattr(Trainer, name))

    def register(**values):
        for name, value in values.items():
            monkeypatch.setenv(f"IGO_TIMM_{name}", value)
        _autoload.register()

    return register


def test_a_script_that_never_imports_us_logs_that_it_follows_the_variables(tmp_path):
    environment = {"IGO_TIMM_BATCH_SCHEDULE": "0:1x 50%:4x", "IGO_TIMM_AUTOLOAD": "0"}
    environment["PYTHONPATH"] = str(Path(_autoload.__file__).parents[1])
    command = [sys.executable, "-c", SCRIPT, _autoload.__file__]
    run = subprocess.run(command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True)
    assert "updates 5" in run.stdout, run.stderr
    assert (
        'changes this run, as asked by IGO_TIMM_BATCH_SCHEDULE="0:1x 50%:4x"\n8 updates become 5'
        in run.stderr
    )


def test_without_a_setting_trainer_is_not_touched(variables):
    before = Trainer.__init__
    variables(METHOD="", AUTOLOAD="1")
    assert Trainer.__init__ is before


def test_each_kind_of_setting_is_read_from_its_text(variables):
    variables(METHOD="trade", MAX_BATCH_SIZE="8x", BATCH_BOOST="1.5", MAX_PER_DEVICE_TRAIN_BATCH_SIZE="16")
    wanted = {"max_batch_size": "8x", "batch_boost": 1.5, "max_per_device_train_batch_size": 16}
    assert config_from_variables() == IGOConfig(method="trade", **wanted)


@pytest.mark.parametrize(("text", "value"), [("1", True), ("True", True), ("false", False)])
def test_truth_values(variables, text, value):
    variables(BATCH_SCHEDULE="0:16", RESCALE=text)
    assert config_from_variables().rescale is value


def test_a_config_in_code_wins(tmp_path, variables):
    variables(BATCH_SCHEDULE="0:2x")
    own = IGOConfig(batch_schedule="0:3x")
    trainers = [
        kit.make_stock(tmp_path),
        kit.make_stock(tmp_path, cls=IGOTrainer),
        kit.make_trainer(tmp_path, igo=own),
        attach(kit.make_stock(tmp_path), own),
    ]
    assert [trainer.plan[0].batch_size for trainer in trainers] == [16, 16, 24, 24]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"METHOD": "trades"}, "cannot follow IGO_TIMM_METHOD=trades"),
        ({"METHODS": "trade"}, "did you mean IGO_TIMM_METHOD?"),
        ({"DRY_RUN": "1"}, "IGO_TIMM_DRY_RUN needs IGO_TIMM_METHOD"),
        ({"DRYRUN": "1", "METHOD": "trade"}, "did you mean IGO_TIMM_DRY_RUN?"),
        ({"SCHEDULE": "0:2x"}, "did you mean IGO_TIMM_BATCH_SCHEDULE?"),
        ({"TRADE": "1"}, "IGO_TIMM_TRADE is not a setting"),
        ({"MAX_BATCH_SIZE": "64"}, "needs IGO_TIMM_METHOD"),
        ({"BATCH_SCHEDULE": "0:8", "RESCALE": "maybe"}, "rescale must be True or False"),
    ],
)
def test_a_mistake_stops_the_script(tmp_path, variables, values, message):
    def script():
        variables(**values)
        kit.make_stock(tmp_path).train()

    with pytest.raises(IGOError, match=message):
        script()


@pytest.fixture
def dry_runs_report(tmp_path, variables, monkeypatch, capsys, request):
    """On a made-up clock a pass takes one second, whatever its size, and a step six."""
    clock = [1e6]

    def advance(seconds):
        return lambda *_: clock.__setitem__(0, clock[0] + seconds)

    monkeypatch.setattr(_dry_run, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    variables(DRY_RUN="1", BATCH_SCHEDULE="0:1x 50%:4x")
    trainer = kit.make_stock(tmp_path, data=kit.points(3200), save_strategy="steps", save_steps=1)
    trainer.model.register_forward_hook(advance(1))
    trainer.accelerator.free_memory = advance(getattr(request, "param", 0))  # Trainer calls it as it sets up.
    with register_optimizer_step_post_hook(advance(6)), pytest.raises(SystemExit, match="0"):
        trainer.train()
    return capsys.readouterr().out


def test_a_dry_run_predicts_both_times(dry_runs_report):
    assert "baseline: 1.8 hours" in dry_runs_report  # 1,600 passes and 800 steps.
    assert "this run: 1.3 hours" in dry_runs_report  # 1,600 passes and 500 steps.


@pytest.mark.parametrize("dry_runs_report", [3600], indirect=True)
def test_a_dry_run_counts_the_set_up_once_in_each_time(dry_runs_report):
    assert "baseline: 2.8 hours" in dry_runs_report
    assert "this run: 2.3 hours" in dry_runs_report


def test_a_dry_run_says_what_a_larger_micro_batch_would_save(dry_runs_report):
    assert "max_per_device_train_batch_size=16, a sample's passes take 25% of the time" in dry_runs_report


@pytest.mark.usefixtures("dry_runs_report")
def test_a_dry_run_saves_nothing(tmp_path):
    assert not list(tmp_path.iterdir())
