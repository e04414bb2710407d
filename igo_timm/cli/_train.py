"""Implements `igo-timm train`, whose `-c` reads settings from a YAML of ours or of timm's, or from a run."""

import argparse
import logging
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args

import igo_timm
from igo_timm._checks import check_names
from igo_timm._errors import IGOError, quoted
from igo_timm.cli._support import add_training_flags
from igo_timm.cli._yaml import read_yaml, with_exponents
from igo_timm.plan._config import IGOConfig
from igo_timm.trainer._layers import overlay, settings_of_run
from igo_timm.trainer._settings import SETTING_NAMES, TrainSettings, check_run, gather_settings
from igo_timm.trainer.data._settings import DataSettings

_logger = logging.getLogger(__name__)
_NOT_SETTINGS = ("dataset", "output", "resume")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-c",
        "--config",
        metavar="FILE",
        default=argparse.SUPPRESS,
        help="Read settings from a YAML, ours or timm's, or from a run's config.json. Flags override them.",
    )
    add_training_flags(parser)


def run(args: argparse.Namespace) -> None:
    train_by_flags(with_config_file(vars(args)))


def train_by_flags(flags: dict[str, Any]) -> None:
    """Train one run with the command line's flags, and then log the command that predicts with its model."""
    if "resume" not in flags and not flags.get("init_from"):
        check_flags(flags)  # Before torch takes seconds to load.
    result = igo_timm.train(**flags)
    if result.finished:
        _logger.info("Next: igo-timm predict %s IMAGES", shlex.quote(str(result.output)))


def check_flags(flags: Mapping[str, Any]) -> None:
    """Refuse flags that cannot work with any data, without loading torch."""
    check_run(**{name: value for name, value in flags.items() if name not in _NOT_SETTINGS})


def with_config_file(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of the file that `-c` names, if any, with the other flags overriding them."""
    flags = gather_settings(flags)
    if "config" not in flags:
        return flags
    path = Path(flags.pop("config")).expanduser()
    if names_a_run(path):
        settings = settings_of_run(path / "config.json" if path.is_dir() else path, flags)
    else:
        from igo_timm.cli._timm_config import SCRIPT_KEYS, from_script

        settings = _by_name(read_yaml(path), path)
        ours = ("model", *_NOT_SETTINGS, *SETTING_NAMES)
        if own := sorted(settings.keys() & (SCRIPT_KEYS - {*ours})):
            _logger.info("%s has the key %s, so it is read as timm's, with timm's defaults.", path, own[0])
            return from_script(settings, flags, str(path))
        check_names(settings, ours)
        _logger.info("%s has no key that only train.py has, so it is read as ours, with our defaults.", path)
        settings = {name: _unquoted(name, value) for name, value in settings.items() if value is not None}
        for name in {"model", *_NOT_SETTINGS} & settings.keys():
            if not isinstance(settings[name], str):
                raise IGOError(
                    f"{name} in {path} must be text, not {quoted(settings[name])}; put it in quotes"
                )
    return overlay(gather_settings(settings), flags)


def names_a_run(config: str | Path) -> bool:
    """Tell whether the value of `-c` is a run folder or its `config.json`, and not a YAML file."""
    path = Path(config).expanduser()
    return path.is_dir() or path.suffix == ".json"


def _by_name(settings: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Respell a file's keys as the names of settings: `--batch-size` becomes `batch_size`."""
    named = {key.removeprefix("--").replace("-", "_"): value for key, value in settings.items()}
    if len(named) < len(settings):
        raise IGOError(f"{path} gives one setting twice, with hyphens and with underscores")
    return named


def _unquoted(name: str, value: Any) -> Any:
    """Turn a number in quotes into a number if the setting takes one, as timm's script does."""
    if isinstance(value, dict):
        return with_exponents(value)
    kinds = {
        field.name: field.type
        for group in (TrainSettings, DataSettings, IGOConfig)
        for field in fields(group)
    }
    numbers = {int, float} & {kinds.get(name), *get_args(kinds.get(name))}
    if isinstance(value, str) and numbers:
        with suppress(ValueError):  # The setting's own check says what it takes.
            return numbers.pop()(value)
    return value
