"""Bringing what earlier releases stored in a run folder up to date, so that no other file knows of it."""

from typing import Any

from igo_timm.trainer.data._settings import READS_TABLES


def upgrade_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return a run's `config.json` as this release would have written it for the same run."""
    return config | {"data": upgrade_data(config["data"])}


def upgrade_data(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a run's `DataInfo`. Those that it lacks get the class's defaults."""
    data = dict(stored)
    if data.pop("reads_tables", False):
        data["reading_version"] = READS_TABLES
    return data
