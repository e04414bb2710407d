"""Estimates how long runs would take on this machine, from a few timed updates."""

import logging
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

import igo_timm
from igo_timm._errors import IGOError
from igo_timm.plan._config import PLAN_SETTING_NAMES
from igo_timm.report._tables import text_table
from igo_timm.trainer._folder import read_config
from igo_timm.trainer._settings import TrainSettings, gather_settings
from igo_timm.trainer.experiments._grid import EVALUATION_COST

_logger = logging.getLogger(__name__)
Settings = Mapping[str, Any]
_BATCH_SIZES = (8, 64, 512)
_UPDATES = 6
_LONG_SECONDS = 0.5  # From an update this long on, the time grows in proportion to the batch.
_SIZES = {"train_num_samples": "train_samples", "val_num_samples": "eval_samples"}
_LEFT_OUT = (*PLAN_SETTING_NAMES, *_SIZES, "sched", "sched_kwargs", "output", "resume", "log_with")


def hours_text(runs: Mapping[str, tuple[Settings, int]]) -> str:
    """Estimate the hours that each run still needs on this machine, and return a table with their total.

    `runs` maps a run's name to its settings and the number of epochs that it has saved.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise IGOError("--dry-run times one process; start it with python")
    defaults = {name: getattr(TrainSettings, name) for name in ("batch_size", "epochs")}
    filled = {name: defaults | dict(settings) for name, (settings, _) in runs.items()}
    by_batch_size = sorted(filled.values(), key=lambda settings: settings["batch_size"])
    largest_by_model = {settings.get("model"): settings for settings in by_batch_size}
    epoch_hours = {model: _time_epochs(settings) for model, settings in largest_by_model.items()}
    rows = []
    for name, (_, epochs_saved) in runs.items():
        settings = filled[name]
        epochs = settings["epochs"] - epochs_saved
        hours = epochs * epoch_hours[settings.get("model")](settings)
        bound = "at most" if settings.get("stop_grad_norm") else ""
        rows.append({"run": name, "epochs left": epochs, "": bound, "hours": hours})
    total = sum(row["hours"] for row in rows)
    bound = "At most" if any(row[""] for row in rows) else "About"
    table = text_table([row | {"hours": float(f"{row['hours']:.2g}")} for row in rows])
    return f"{table}\n\n{bound} {float(f'{total:.2g}'):,g} hours on this machine, one run at a time."


def _time_epochs(settings: Settings) -> Callable[[Settings], float]:
    """Time a few updates of a model, and return a function that estimates an epoch's hours from settings.

    The estimate holds for runs of that model with a batch up to that of `settings`.
    """
    _logger.info("Timing a few updates, in a temporary folder.")
    kept = {name: value for name, value in gather_settings(settings).items() if name not in _LEFT_OUT}
    kept |= {"method": "constant", "lr": 1e-6, "epochs": max(kept["epochs"], _UPDATES), "progress": False}
    seconds = {}  # Of one update, by its batch size. After the loop, `size` is the largest that was timed.
    for batch_size in sorted({min(size, settings["batch_size"]) for size in _BATCH_SIZES}):
        size, update_seconds, data = _time_update(kept | {"batch_size": batch_size})
        seconds[size] = update_seconds
        if update_seconds > _LONG_SECONDS:
            break

    def hours(run: Settings) -> float:
        trained, scored = (min(run.get(name) or data[key], data[key]) for name, key in _SIZES.items())
        batch = min(run["batch_size"], trained, size)
        per_sample = float(np.interp(batch, list(seconds), list(seconds.values()))) / batch
        return (trained * per_sample + scored * EVALUATION_COST * seconds[size] / size) / 3600

    return hours


def _time_update(settings: Settings) -> tuple[int, float, dict[str, Any]]:
    """Train for a few updates in a temporary folder, to time them.

    Return the batch size that ran, the median seconds of an update, and the run's description of its data.
    """
    times: list[float] = []

    def note_time(*_: object) -> bool:
        times.append(time.perf_counter())
        return len(times) == _UPDATES

    with (
        tempfile.TemporaryDirectory() as output,
        warnings.catch_warnings(action="ignore"),
        ExitStack() as stack,
    ):
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.INFO)  # The trainer would describe a run that nobody asked for.
        result = igo_timm.train(output=output, on_update=note_time, **settings)
        return result.plan[0].batch_size, float(np.median(np.diff(times))), read_config(output)["data"]
