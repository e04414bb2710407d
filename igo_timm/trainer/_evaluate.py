"""Scores a model, during a run or for `evaluate`, and opens a run's stored model and data for that."""

import os
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor, nn

from igo_timm._checks import check_choice, check_names, check_whole
from igo_timm._errors import IGOError
from igo_timm._outputs import logits_of
from igo_timm.plan._cutting import process_share
from igo_timm.trainer._export import read_weights
from igo_timm.trainer._folder import read_config
from igo_timm.trainer._model import Numerics, load_weights
from igo_timm.trainer._processes import Processes
from igo_timm.trainer._settings import PRECISIONS, SCORING_DATA_SETTINGS
from igo_timm.trainer.data._batches import Split
from igo_timm.trainer.data._open import ImageData, open_data
from igo_timm.trainer.data._settings import HUB_SETTINGS, DataInfo, DataSettings
from igo_timm.trainer.data._sources import DatasetSource


def evaluate(
    run: str | os.PathLike[str],
    dataset: DatasetSource | None = None,
    *,
    model: nn.Module | None = None,
    best: bool = False,
    precision: str = "auto",
    device: str | None = None,
    micro_batch_size: int | None = None,
    per_class: bool = False,
    confusion: str | os.PathLike[str] | None = None,
    **data_settings: Any,
) -> dict[str, Any]:
    """Score a run's stored model on its own evaluation data, or on other data.

    Args:
        run: The run folder.
        dataset: A Hub name, a local path, or a loaded `datasets` object. Default: the run's.
        model: A module to load the weights into, for a run whose model timm cannot rebuild.
        best: Use the best epoch's weights, and not the last.
        precision: `fp32`, `bf16`, `fp16`, or `auto` for the run's.
        device: A name such as `cpu` or `cuda:1`. Default: the accelerator, if there is one.
        micro_batch_size: The number of images to score at a time. Default: the run's.
        per_class: Also return each class's accuracy.
        confusion: A file to draw the confusion matrix in, such as `matrix.png`.
        **data_settings: `dataset_config`, `dataset_revision`, `input_key`, `target_key`, `val_split`,
            `val_num_samples` and `workers`, as for `train`. Default: the run's.

    Returns:
        A dictionary of `eval_top1` and `eval_top5` in percent, `eval_loss` and `eval_samples`. With
        `per_class`, that key holds a row of `label`, `samples`, `correct` and `top1` for each class.

    Raises:
        IGOError: The folder holds no trained model, or the data cannot be used with it.

    Example::

        print(igo_timm.evaluate("runs/photos", "more_photos", best=True)["eval_top1"])
    """
    check_names(data_settings, SCORING_DATA_SETTINGS)
    if confusion is not None:
        from igo_timm.report._confusion import check_picture, plot_confusion

        check_picture(Path(confusion))
    config = read_config(run)
    batch_size = stored_batch_size(config, micro_batch_size)
    stored = {field.name: config["settings"][field.name] for field in fields(DataSettings)}
    if dataset not in (None, config["dataset"]):
        stored |= dict.fromkeys(HUB_SETTINGS)
    if data_settings.get("val_split"):
        stored["holdout"] = None
    processes = Processes(device=device)
    instead = "igo_timm.evaluate(run, model=your_module)"
    model, numerics = stored_model(run, model, best, precision, processes.device, instead)
    settings = DataSettings(**(stored | data_settings))
    data = stored_data(run, config, dataset, settings, seed=0, device=processes.device, eval_only=True)
    scores, truth, predicted = score(model, data.eval, numerics, processes, batch_size)
    names = data.info.class_names
    if per_class:
        scores["per_class"] = _class_rows(names, truth, predicted)
    if confusion is not None:
        processes.on_main(lambda: plot_confusion(names, truth, predicted, Path(confusion)))
    return scores


def stored_model(
    run: str | os.PathLike[str],
    model: nn.Module | None,
    best: bool,
    precision: str,
    device: torch.device,
    instead: str,
) -> tuple[nn.Module, Numerics]:
    """Load a run's weights on `device`, into `model` or else into the one that timm rebuilds.

    `instead` is the call that an error recommends where timm cannot rebuild the model.
    """
    check_choice("precision", precision, PRECISIONS)
    config, folder = read_config(run), Path(run, "best" if best else "model")
    weights = read_weights(folder)
    if model is None:
        if not (folder / "config.json").exists():
            raise IGOError(f"{run} trained a model that timm cannot rebuild; call {instead}")
        model = timm.create_model(f"local-dir:{folder}")
    load_weights(model, weights)
    precision = config["precision"] if precision == "auto" else precision
    numerics = Numerics(device, precision, config["channels_last"])
    numerics.place(model)
    return model, numerics


def stored_batch_size(config: dict[str, Any], asked: int | None) -> int:
    """Return the number of images to score at a time: `asked`, or else the run's micro-batch size."""
    size = config["micro_batch_size"] if asked is None else asked
    check_whole("micro_batch_size", size)
    return size


def stored_data(
    run: object, config: dict[str, Any], dataset: DatasetSource | None, settings: DataSettings, **options: Any
) -> ImageData:
    """Open the run's data, or `dataset`, with the run's classes and preprocessing."""
    if dataset is None and not config["dataset"]:
        raise IGOError(f"{run} was given its data as an object; name the data with --dataset")
    source = config["dataset"] if dataset is None else dataset
    return open_data(source, settings, stored=DataInfo(**config["data"]), **options)


def batch_logits(
    model: nn.Module, split: Split, rows: range, numerics: Numerics, batch_size: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the logits and labels of a split's rows, batch by batch, in evaluation mode."""
    index_batches = [np.arange(start, min(start + batch_size, rows.stop)) for start in rows[::batch_size]]
    model.eval()
    for images, labels in split.batches(index_batches, epoch=None, **numerics.batch_format(model)):
        with torch.no_grad(), numerics.autocast():
            logits = logits_of(model(images))
        yield logits.to(torch.promote_types(logits.dtype, torch.float32)), labels


def ranked(logits: Tensor, count: int) -> Tensor:
    """Return each row's `count` likeliest classes. Ties, common in bf16, go to the first, as in `argmax`."""
    return logits.sort(dim=1, descending=True, stable=True).indices[:, :count]


def score(
    model: nn.Module, split: Split, numerics: Numerics, processes: Processes, batch_size: int
) -> tuple[dict[str, Any], np.ndarray, np.ndarray]:
    """Score a model on a split, and return the metrics, each sample's label and its predicted class.

    Every process must call this, and scores its own share.
    """
    share = process_share(0, len(split), processes.rank, processes.count)
    outcomes = torch.zeros((3, len(split)), dtype=torch.int64, device=numerics.device)
    loss = torch.zeros((), device=numerics.device)
    start = share.start
    for logits, labels in batch_logits(model, split, share, numerics, batch_size):
        top = ranked(logits, 5)
        in_top = (top == labels[:, None]).any(1)
        outcomes[:, start : start + len(labels)] = torch.stack([labels, top[:, 0], in_top.long()])
        loss += nn.functional.cross_entropy(logits, labels, reduction="sum")
        start += len(labels)
    truth, predicted, hits = processes.sum(outcomes).cpu().numpy()
    samples = len(split)
    mean_loss = processes.sum(loss) / samples
    scores = {
        "eval_top1": 100 * int((truth == predicted).sum()) / samples,
        "eval_top5": 100 * int(hits.sum()) / samples,
        "eval_loss": mean_loss.item() if mean_loss.isfinite() else None,  # JSON has no NaN.
        "eval_samples": samples,
    }
    return scores, truth, predicted


def _class_rows(names: list[str], truth: np.ndarray, predicted: np.ndarray) -> list[dict[str, Any]]:
    """Return a row for each class, with its number of samples and its accuracy."""
    samples = np.bincount(truth, minlength=len(names)).tolist()
    correct = np.bincount(truth[truth == predicted], minlength=len(names)).tolist()
    return [
        {"label": name, "samples": count, "correct": right, "top1": 100 * right / count if count else None}
        for name, count, right in zip(names, samples, correct, strict=True)
    ]
