"""Bringing what earlier releases stored in a run folder up to date, so that no other file knows of it."""

from copy import deepcopy
from functools import cache
from typing import Any

from igo_timm.trainer._settings import check_run
from igo_timm.trainer.data._settings import READS_TABLES


def upgrade_config(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a run's `config.json` as this release would have written it for the same run."""
    config = dict(stored)
    config.pop("defaults_version", None)
    for name in ("measured", "few_shapes_multiple", "loss"):
        config.setdefault(name, None)
    config.setdefault("max_micro_batch_size", config["micro_batch_size"])
    # A setting that is newer than the run had its default.
    config["settings"] = deepcopy(_default_settings()) | config["settings"]
    config["data"] = upgrade_data(config["data"] or {})
    return config


@cache
def _default_settings() -> dict[str, Any]:
    return check_run().flat()


def upgrade_data(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a run's `DataInfo`. Those that it lacks get the class's defaults."""
    data = dict(stored)
    if data.pop("reads_tables", False):
        data["reading_version"] = READS_TABLES
    return data


def upgrade_checkpoint(stored: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's state with all of today's keys, and with a `ResumeState` under `igo`."""
    from igo_timm.optim._migration import read_run_folder_state  # Reading a config must not load torch.

    return {"held": {}, **stored, "igo": read_run_folder_state(stored, config)}
