"""Laying a run's settings over those of a file, a recipe or an earlier run."""

from collections.abc import Mapping
from typing import Any

from igo_timm.plan._config import DEFAULT_METHOD, PLAN_SETTING_NAMES, IGOConfig
from igo_timm.plan._noise import PLAN_SCHEDULERS, trades_by_default
from igo_timm.trainer._defaults import check_borrowed_rate, names_weights
from igo_timm.trainer._settings import TrainSettings, check_run
from igo_timm.trainer.data._settings import HUB_SETTINGS

OF_ONE_DATA_SET = (
    *(*HUB_SETTINGS, "input_key", "target_key", "train_split", "val_split"),
    *("holdout", "train_num_samples", "val_num_samples"),
)


def overlay(settings: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` over `settings`. Keywords merge one by one, but leave with the kind of schedule they were for.

    A rate that does not suit the result is refused.

    >>> overlay({"lr": 1, "opt_kwargs": {"eps": 0.1}}, {"lr": 2, "opt_kwargs": {"caution": True}})
    {'lr': 2, 'opt_kwargs': {'eps': 0.1, 'caution': True}}
    """
    merged = without_other_source(settings, given)
    if given.get("sched") in ("none", *PLAN_SCHEDULERS):
        merged.pop("sched_kwargs", None)
    if names_weights(given) and not merged.get("pretrained"):  # That was said of another model.
        merged.pop("pretrained", None)
    for name, value in given.items():
        both = isinstance(value, dict) and isinstance(merged.get(name), dict)
        merged[name] = merged[name] | value if both else value
    if "lr" in settings and "lr" not in given:
        check_borrowed_rate(settings, merged)
    return merged


def without_other_source(settings: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`settings`, less those of a source of batch sizes that `given` replaces."""
    written = {"batch_schedule", "rescale", "tokens_per_sample"}
    method = given.get("method") or ("trade" if trades_by_default(str(given.get("opt"))) else None)
    dropped: set[str] = set()
    if given.get("batch_schedule") is not None and settings.get("batch_schedule") is None:
        dropped = {"method", "max_batch_size", "noise_model"}
    elif given.get("method") is not None and settings.get("batch_schedule") is not None:
        dropped = written
    elif method == "trade" and settings.get("method") == "constant":
        dropped = {"method", "noise_model"}
    return {name: value for name, value in settings.items() if name not in dropped}


def inherited_settings(
    stored: Mapping[str, Any], given: Mapping[str, Any], same_data: bool
) -> dict[str, Any]:
    """What a new run takes from a stored one, the model aside, where `given` does not say otherwise.

    What that run left to a default is left out, since a default may follow the new run's other choices.
    """
    optimizer = {name: stored[name] for name in ("opt", "sched", "lr")}
    if stored.get("batch_schedule"):
        method = None
    elif trades_by_default(stored["opt"]):
        method = "trade"
    else:
        method = DEFAULT_METHOD if TrainSettings(**optimizer).follows_plan else "constant"
    noise_model = IGOConfig(method=stored["method"]).resolved().noise_model if stored["method"] else None
    defaults = check_run().flat() | {"method": method, "noise_model": noise_model}
    if stored.get("model_ema"):
        defaults["model_ema_warmup"] = stored["model_ema_decay"] == TrainSettings.model_ema_decay
    dropped = {"model", *(() if same_data else OF_ONE_DATA_SET)}
    if given.keys() & {"holdout", "val_split"}:  # Either replaces the other.
        dropped |= {"holdout", "val_split"}
    chosen = [name for name, value in stored.items() if value != defaults.get(name)]
    if stored.get("init_from") and "init_from" not in given:  # That source would fill in what is left out.
        changes_plan = given.keys() & {"opt", "sched", "method", "batch_schedule"}
        chosen += [name for name in stored if not (changes_plan and name in PLAN_SETTING_NAMES)]
    if names_weights(stored) and "model" not in given:  # Even a False was chosen.
        chosen.append("pretrained")
    return {name: stored[name] for name in ("opt", "lr", *chosen) if name not in dropped}
