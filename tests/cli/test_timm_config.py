"""`igo-timm train -c`, on the args.yaml of a train.py that is later than 1.0.29."""

from pathlib import Path

import pytest
import yaml

from igo_timm import IGOError
from igo_timm.cli._timm_config import from_script

ARGS = Path(__file__).parents[1] / "released/0.1.0/timm_script/adamw/args.yaml"
SCRIPT = yaml.safe_load(ARGS.read_text()) | {"sched": "cosine", "opt_kwargs": {}}
LATER_DEFAULTS = {
    **dict.fromkeys(["eval_metric", "loss", "stop_epoch", "target_format", "class_stats", "decay_epochs"]),
    **dict.fromkeys(["loss_pos_weight", "loss_class_weight", "loss_weight_max", "poly_alpha"]),
    "task": "classification",
    "save_epochs": [],
    "pretrained_cfg_overlay": {},
    "persistent_workers": True,
    "model_ema_force_fp32": False,
    "multilabel_threshold": 0.5,
    "loss_weight_power": 1.0,
    "asl_reduction": "batchmean",
    "poly_epsilon": 2.0,
    "twoway_tp": 4.0,
    "db_neg_scale": 2.0,
}


@pytest.mark.parametrize("typed", [{}, {"loss": "ce", "eval_metric": "top1"}])
def test_a_later_scripts_defaults_give_the_same_run(typed):
    older, later = (from_script(keys, {}, "args.yaml") for keys in (SCRIPT, SCRIPT | LATER_DEFAULTS | typed))
    for settings in (older, later):
        settings["sched_kwargs"].pop("decay_epochs", None)  # A cosine does not read it.
    assert later == older


def test_an_empty_decay_epochs_leaves_a_step_schedule_at_timms_default():
    settings = from_script(SCRIPT | LATER_DEFAULTS | {"sched": "step"}, {}, "args.yaml")
    assert "decay_epochs" not in settings["sched_kwargs"]


@pytest.mark.parametrize(
    ("name", "value"), [("task", "multilabel"), ("loss", "asl"), ("eval_metric", "top5"), ("stop_epoch", 3)]
)
def test_a_later_scripts_feature_that_we_lack_is_refused_by_name(name, value):
    with pytest.raises(IGOError, match=f"delete them: {name}: {value}$"):
        from_script(SCRIPT | LATER_DEFAULTS | {name: value}, {}, "args.yaml")
