"""Combines a run's settings from their sources, and decides which source wins.

Each source overrides those listed before it:

1. The defaults, which `check_run` fills in last, since some follow from the other settings.
2. A stored run: the one that is resumed, or else the one that `init_from` names (`over_stored_run`).
3. A recipe (`over_recipe`).
4. The file that `-c` names (`overlay`). If that is a run (`settings_of_run`), it takes the recipe's place.
5. The flags, or the keywords of `train`.

A command combines 3 to 5 and passes the result to `train`, which adds the rest.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from igo_timm._errors import IGOError
from igo_timm.plan._config import DEFAULT_METHOD, FOLLOWING_METHODS, PLAN_SETTING_NAMES, IGOConfig
from igo_timm.plan._noise import PLAN_SCHEDULERS, trades_by_default
from igo_timm.trainer._defaults import check_borrowed_rate, has_default_rate, names_weights
from igo_timm.trainer._folder import read_config, source_folders
from igo_timm.trainer._settings import DEFAULT_MODEL, TrainSettings, check_run
from igo_timm.trainer.data._settings import DEFAULT_DATASET, HUB_SETTINGS

_OF_ONE_DATA_SET = (
    *HUB_SETTINGS,
    *("input_key", "target_key", "train_split", "val_split"),
    *("holdout", "train_num_samples", "val_num_samples"),
)
_OF_A_METHOD = {"method", "max_batch_size", "batch_boost", "noise_model"}
_OF_A_WRITTEN_SCHEDULE = {"batch_schedule", "rescale", "tokens_per_sample"}


class Request(NamedTuple):
    """The model, data set and settings that a call of `train` was given. The first two may be None."""

    model: Any
    dataset: Any
    settings: dict[str, Any]


def over_stored_run(
    request: Request, folder: Path | None, resumed: Mapping[str, Any] | None, has_loss: bool
) -> Request:
    """Complete a request from the run that it resumes or starts from, if there is one.

    `resumed` is the config of the run to continue in `folder`. The result names a model and a data set.
    """
    if folder is not None and resumed is not None:
        return _over_resumed(request, folder, resumed)
    if request.settings.get("init_from") is not None:
        return _over_source(request, has_loss)
    model = DEFAULT_MODEL if request.model is None else request.model
    dataset = DEFAULT_DATASET if request.dataset is None else request.dataset
    return Request(model, dataset, request.settings)


def _over_resumed(request: Request, folder: Path, config: Mapping[str, Any]) -> Request:
    """Complete a request with the stored model, data and settings of the run that it resumes.

    `check_same_run` later judges whether the settings that were given may differ from the stored ones.
    """
    stored = {name: value for name, value in config["settings"].items() if name != "model"}
    opt = request.settings.get("opt", stored["opt"])
    if stored["method"] == "trade" and trades_by_default(stored["opt"]) and not trades_by_default(str(opt)):
        del stored["method"], stored["noise_model"]  # It was the old optimizer's name that asked to trade.
    return Request(*_model_and_data(request, folder, config), _merge(stored, request.settings))


def _over_source(request: Request, has_loss: bool) -> Request:
    """Complete a request with the model, data and chosen settings of the run that `init_from` names."""
    model, dataset, given = request
    folder, _ = source_folders(str(TrainSettings(init_from=given["init_from"]).init_from))
    config = read_config(folder)
    same_data = dataset is None or dataset_name(dataset) == config["dataset"]
    inherited = inherited_settings(config["settings"], given, same_data)
    if has_default_rate(config["settings"]):  # The default from trained weights is another.
        del inherited["lr"]

    other_weights = model != config["settings"]["model"] and names_weights({"model": model})
    if other_weights and given.get("pretrained", True):
        raise IGOError(f"--model {model} and --init-from {folder} both name weights; leave one of them out")
    if config["loss"] and not has_loss:
        raise IGOError(
            f"{folder} trained with the loss {config['loss']}; pass that or another to igo_timm.train as loss"
        )
    # Of data given as an object, we cannot tell whether it is the same, and so whether these still apply.
    doubtful = [name for name in _OF_ONE_DATA_SET if name not in given and inherited.get(name) is not None]
    if doubtful and not config["dataset"]:
        listed = ", ".join(f"{name}={inherited[name]!r}" for name in doubtful)
        raise IGOError(
            f"{folder} was given its data as an object, with {listed}; give each again, or as None"
        )
    return Request(*_model_and_data(request, folder, config), overlay(inherited, given))


def _model_and_data(request: Request, folder: Path, config: Mapping[str, Any]) -> tuple[Any, Any]:
    """Return the request's model and data set, or for one that is not given, the stored run's."""
    stored_model = config["settings"]["model"]
    lacks_model = request.model is None and stored_model.startswith("module:")
    lacks_data = request.dataset is None and not config["dataset"]
    if lacks_model or lacks_data:
        raise IGOError(
            f"the run in {folder} was given its model or data as objects; pass them to train again"
        )
    model = stored_model if request.model is None else request.model
    dataset = config["dataset"] if request.dataset is None else request.dataset
    return model, dataset


def over_recipe(recipe: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return a recipe's settings, overridden by those that were `given` in a file or as flags."""
    if given.get("init_from"):  # That run's weights decide the model.
        recipe = _without(recipe, {"model", "pretrained"})
    return overlay(recipe, given)


def settings_of_run(path: Path, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that repeat the run whose `config.json` is at `path`, for `flags` to override."""
    config = read_config(path.parent, path.name)
    model, dataset = config["settings"]["model"], config["dataset"]
    lacks_model = model.startswith("module:") and "model" not in flags
    lacks_data = not dataset and "dataset" not in flags
    if lacks_model or lacks_data:
        raise IGOError(f"the run of {path} was given objects from Python; name --model and --dataset")
    if config["loss"]:
        raise IGOError(f"the run of {path} has a loss of its own, which only Python can give")
    same_data = "dataset" not in flags or dataset in (flags["dataset"], dataset_name(flags["dataset"]))
    return {"model": model, "dataset": dataset} | inherited_settings(config["settings"], flags, same_data)


def overlay(settings: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` overridden by `given`, and refuse a learning rate that no longer suits the result.

    >>> overlay({"lr": 1, "opt_kwargs": {"eps": 0.1}}, {"lr": 2, "opt_kwargs": {"caution": True}})
    {'lr': 2, 'opt_kwargs': {'eps': 0.1, 'caution': True}}
    """
    is_about_another_model = names_weights(given) and not settings.get("pretrained")
    merged = _merge(_without(settings, {"pretrained"}) if is_about_another_model else settings, given)
    if "lr" in settings and "lr" not in given:
        check_borrowed_rate(settings, merged)
    return merged


def _merge(settings: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Let `given` override `settings`. Dictionaries such as `opt_kwargs` merge key by key."""
    merged = _without(settings, _replaced_names(settings, given))
    for name, value in given.items():
        if isinstance(value, dict) and isinstance(merged.get(name), dict):
            value = merged[name] | value
        merged[name] = value
    return merged


def _replaced_names(settings: Mapping[str, Any], given: Mapping[str, Any]) -> set[str]:
    """Return the names of the `settings` to drop because `given` picks another schedule or batch method."""
    names = {"sched_kwargs"} if given.get("sched") in ("none", *PLAN_SCHEDULERS) else set()
    was_written = settings.get("batch_schedule") is not None
    method = given.get("method") or ("trade" if trades_by_default(str(given.get("opt"))) else None)
    if given.get("batch_schedule") is not None and not was_written:
        names |= _OF_A_METHOD
    elif given.get("method") is not None and was_written:
        names |= _OF_A_WRITTEN_SCHEDULE
    elif method in FOLLOWING_METHODS and settings.get("method") == "constant":
        names |= {"method", "noise_model"}
    return names


def _without(settings: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in names}


def inherited_settings(
    stored: Mapping[str, Any], given: Mapping[str, Any], same_data: bool
) -> dict[str, Any]:
    """Choose the settings that a new run takes from a stored one, other than the model.

    What that run left to a default is left out, since a default may follow the new run's other choices.
    """
    defaults = _defaults_of(stored)
    chosen = ["opt", "lr", *(name for name, value in stored.items() if value != defaults.get(name))]
    if stored["init_from"] and "init_from" not in given:  # That source would fill in what is left out.
        changes_plan = given.keys() & {"opt", "sched", "method", "batch_schedule"}
        chosen += [name for name in stored if not (changes_plan and name in PLAN_SETTING_NAMES)]
    if names_weights(stored) and "model" not in given:  # Even a False was chosen.
        chosen.append("pretrained")

    dropped = {"model"}
    if not same_data:
        dropped.update(_OF_ONE_DATA_SET)
    if given.keys() & {"holdout", "val_split"}:  # Either replaces the other.
        dropped |= {"holdout", "val_split"}
    return {name: stored[name] for name in chosen if name not in dropped}


def _defaults_of(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the value that each of a stored run's settings would have had if it had not been given."""
    if stored["batch_schedule"]:
        method = None
    elif trades_by_default(stored["opt"]):
        method = "trade"
    elif TrainSettings(opt=stored["opt"], sched=stored["sched"], lr=stored["lr"]).follows_plan:
        method = DEFAULT_METHOD
    else:
        method = "constant"
    noise_model = IGOConfig(method=stored["method"]).resolved().noise_model if stored["method"] else None
    defaults = check_run().flat() | {"method": method, "noise_model": noise_model}
    if stored["model_ema"]:
        defaults["model_ema_warmup"] = stored["model_ema_decay"] == TrainSettings.model_ema_decay
    return defaults


def dataset_name(dataset: object) -> str | None:
    """Return the name or absolute path under which a run stores its data set, or None for an object."""
    if not isinstance(dataset, str | os.PathLike):
        return None
    path = Path(dataset).expanduser()
    return str(path.resolve()) if path.exists() or "*" in str(path) else os.fspath(dataset)
