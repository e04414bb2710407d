"""`evaluate`: scoring a run's stored model again."""

import os
from dataclasses import fields
from pathlib import Path
from typing import Any

import timm
from torch import nn

from igo_timm._checks import check_choice, check_names, check_whole
from igo_timm._errors import IGOError
from igo_timm.data._info import DataInfo
from igo_timm.data._open import open_data
from igo_timm.data._settings import DataSettings
from igo_timm.data._sources import Source
from igo_timm.training._export import read_weights
from igo_timm.training._folder import read_config
from igo_timm.training._model import load_weights
from igo_timm.training._precision import Numerics
from igo_timm.training._processes import Processes
from igo_timm.training._score import score
from igo_timm.training._settings import PRECISIONS, SCORING_DATA_SETTINGS


def evaluate(
    run: str | os.PathLike[str],
    dataset: Source | None = None,
    *,
    model: nn.Module | None = None,
    best: bool = False,
    precision: str = "auto",
    micro_batch_size: int | None = None,
    **data_settings: Any,
) -> dict[str, Any]:
    """Score a run's stored model, and return `eval_top1` (in percent), `eval_loss` and `eval_samples`.

    Args:
        run: The run folder.
        dataset: The data, if it is not where the run found it. Classes are matched by name.
        model: A module to load the weights into, for a run that did not train a timm model.
        best: Score the best epoch's weights, not the last.
        precision: `"auto"` is the run's.
        micro_batch_size: The samples held at a time; by default the run's.
        **data_settings: `input_key`, `target_key`, `val_split`, `val_num_samples` or `workers`.
    """
    check_names(data_settings, SCORING_DATA_SETTINGS)
    check_choice("precision", precision, PRECISIONS)
    if micro_batch_size is not None:
        check_whole("micro_batch_size", micro_batch_size)
    config = read_config(run)
    folder = Path(run, "best" if best else "model")
    weights = read_weights(folder)
    if model is None:
        if not (folder / "config.json").exists():
            raise IGOError(
                f"{run} trained a model that timm cannot rebuild; "
                f"call igo_timm.evaluate(run, model=your_module)"
            )
        model = timm.create_model(f"local-dir:{folder}")
    load_weights(model, weights)
    if dataset is None and not config["dataset"]:
        raise IGOError(f"{run} was given its data as an object; name the data with --dataset")

    stored = {f.name: config["settings"].get(f.name, f.default) for f in fields(DataSettings)}
    if data_settings.get("val_split"):
        stored["holdout"] = None
    processes = Processes()
    data = open_data(
        config["dataset"] if dataset is None else dataset,
        DataSettings(**(stored | data_settings)),
        seed=0,
        device=processes.device,
        stored=DataInfo(**config["data"]),
        eval_only=True,
    )
    precision = config["precision"] if precision == "auto" else precision
    numerics = Numerics(processes.device, precision, config["channels_last"])
    numerics.place(model)
    return score(model, data.eval, numerics, processes, micro_batch_size or config["micro_batch_size"])
