"""`train`, the trainer's entry point."""

import json
import logging
import os
import re
import secrets
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from torch import nn

from igo_timm._errors import IGOError, OutOfMemory
from igo_timm._seeding import generators_kept
from igo_timm.plan._config import DEFAULT_METHOD, IGOConfig
from igo_timm.plan._plan import Plan
from igo_timm.report._plan import course_text, plan_summary
from igo_timm.trainer._advice import check_new_settings
from igo_timm.trainer._defaults import has_default_rate, names_weights
from igo_timm.trainer._folder import earlier_config, former_defaults, lock_folder, read_config
from igo_timm.trainer._hooks import Callback, Hooks, Loss
from igo_timm.trainer._layers import OF_ONE_DATA_SET, inherited_settings, overlay, without_other_source
from igo_timm.trainer._loop import TrainingLoop, stop_requests
from igo_timm.trainer._model import load_weights, model_config
from igo_timm.trainer._processes import Processes
from igo_timm.trainer._run import TrainingRun, dataset_name
from igo_timm.trainer._schedule import try_schedule
from igo_timm.trainer._settings import (
    DEFAULT_MODEL,
    RunSettings,
    TrainSettings,
    check_run,
    gather_settings,
    keeps_schedule,
)
from igo_timm.trainer._transfer import source_folders
from igo_timm.trainer._trial import is_out_of_memory
from igo_timm.trainer.data._regularisers import check_auto_augment
from igo_timm.trainer.data._settings import DEFAULT_DATASET
from igo_timm.trainer.data._sources import DatasetSource

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunResult:
    """A run's folder, the rows of its `metrics.jsonl`, and the plan that cut its batches.

    It is `finished` unless a callback stopped it.
    """

    output: Path
    metrics: list[dict[str, Any]]
    plan: Plan
    finished: bool = True


def train(
    model: str | nn.Module | None = None,
    dataset: DatasetSource | None = None,
    *,
    output: str | os.PathLike[str] | None = None,
    resume: str | os.PathLike[str] | None = None,
    igo: IGOConfig | None = None,
    loss: Loss | None = None,
    on_update: Callback | None = None,
    on_epoch: Callback | None = None,
    **settings: Any,
) -> RunResult:
    """Train an image classifier. Under `accelerate launch`, every process calls this.

    Args:
        model: A timm name, or your own module, which is trained in place.
        dataset: A Hub name, a local path, or a loaded `datasets` object.
        igo: The plan's settings, if you would rather not pass them as keywords.
        loss: `loss(logits, targets)` gives a value per sample, or their mean, in place of cross-entropy.
            The targets are class numbers, or under mixup each class's probability.
        on_update: `on_update(values, model)` is called on the main process after each update, with its
            `epoch`, `updates`, `samples`, `batch_size`, `lr` and `loss`. Return True to save and stop.
        on_epoch: The same after each epoch, with its row of `metrics.jsonl`. Numbers that it adds to the row
            are stored there.
        **settings: Like `output` and `resume`, the flags of `igo-timm train`: `epochs=12, method="lr"`.

    Raises:
        IGOError: A setting or the data cannot be used, the run diverged, or a signal stopped it.
    """
    settings = gather_settings(settings, igo)
    if not isinstance(resume, str | os.PathLike | None):
        raise IGOError(f'resume must be "auto" or a run folder, not {resume!r}')
    output = None if output is None else Path(output).expanduser()
    if resume == "auto" and output is None:
        raise IGOError("--resume auto needs --output, the folder in which to look for the run")
    if resume is not None and resume != "auto":
        resume = Path(resume).expanduser()
        if output is not None and output.resolve() != resume.resolve():
            raise IGOError(f"a resumed run stays in its folder, {resume}; leave --output out")
        output = resume
        config = read_config(resume)
        model, dataset = _model_and_data(resume, config, model, dataset)
        stored = {name: value for name, value in config["settings"].items() if name != "model"}
        settings = without_other_source(stored, settings) | settings
    else:
        begun = earlier_config(output, resume=True) if resume and output else None
        if settings.get("init_from") is not None:
            model, dataset, settings = _complete_from_source(model, dataset, settings, loss, begun)
        settings = former_defaults(begun) | settings if begun else settings
    if igo is not None and not keeps_schedule(settings):
        settings.setdefault("method", DEFAULT_METHOD)  # Even so, it asks for a plan.
    model = DEFAULT_MODEL if model is None else model
    dataset = DEFAULT_DATASET if dataset is None else dataset
    run_settings = check_run(model, **settings)
    hooks = Hooks(loss, on_update, on_epoch)
    hooks.check(run_settings.train)
    check_auto_augment(run_settings.data.aa)
    processes = Processes(run_settings.train.log_with, run_settings.train.device)

    with ExitStack() as stack:
        stack.enter_context(generators_kept(processes.device))
        model_cfg = model_config(model, run_settings.train)
        for parameter in model.parameters() if isinstance(model, nn.Module) else ():
            stack.callback(parameter.requires_grad_, parameter.requires_grad)  # A freeze lasts for one run.
        try_schedule(run_settings)

        def claim_folder() -> tuple[Path, dict[str, Any] | None]:
            folder = _new_folder(run_settings) if output is None else Path(output)
            stack.callback(lock_folder(folder).release)
            return folder, earlier_config(folder, resume=resume is not None)

        folder, earlier = processes.on_main(claim_folder)
        if not earlier:
            check_new_settings(run_settings, loss)
        run = TrainingRun(model, model_cfg, dataset, run_settings, folder, earlier, processes, hooks)
        if not run.finished:
            _train_to_the_end(run)
            if run.average and run.finished:  # The caller's module ends as `model/` does.
                load_weights(run.model, run.average.module.state_dict())
    if processes.is_main:
        _conclude(run)
    return RunResult(folder, run.history, run.driver.course.plan, run.finished)


def _train_to_the_end(run: TrainingRun) -> None:
    accelerator, benchmark = run.processes.accelerator, torch.backends.cudnn.benchmark
    accelerator.project_configuration.logging_dir = str(run.folder / "logs")
    flat = {
        name: value if isinstance(value, str | int | float) else json.dumps(value)
        for name, value in run.config["settings"].items()
    }
    try:
        torch.backends.cudnn.benchmark = benchmark or run.settings.cudnn_benchmark
        with stop_requests() as signals:
            accelerator.init_trackers("igo_timm", flat)
            if run.processes.is_main:
                _announce(run)
            TrainingLoop(run, signals).train()
    except (RuntimeError, MemoryError, ValueError) as error:
        if "more than 1 value per channel" in str(error):
            raise IGOError(
                "a micro-batch of one sample reached a BatchNorm that needs two; raise --micro-batch-size or "
                "--batch-size"
            ) from error
        if not is_out_of_memory(error):
            raise
        size, limit = run.passes
        remedy = "--max-micro-batch-size" if limit > size else "--micro-batch-size or set it to auto"
        raise OutOfMemory(
            f"out of memory with up to {limit} samples at a time; lower {remedy}, "
            f"and continue with --resume {run.folder}"
        ) from error
    finally:
        torch.backends.cudnn.benchmark = benchmark
        for tracker in accelerator.trackers:  # `end_training` would also end the group that a next run needs.
            tracker.finish()


def _complete_from_source(
    model: str | nn.Module | None,
    dataset: DatasetSource | None,
    settings: dict[str, Any],
    loss: Loss | None,
    begun: dict[str, Any] | None,
) -> tuple[str | nn.Module, DatasetSource, dict[str, Any]]:
    folder, _ = source_folders(str(TrainSettings(init_from=settings["init_from"]).init_from))
    config = read_config(folder)
    same_data = dataset is None or dataset_name(dataset) == config["dataset"]
    inherited = inherited_settings(config["settings"], settings, same_data)
    if has_default_rate(config["settings"]):  # The default from trained weights is another.
        del inherited["lr"]
    other_weights = model != config["settings"]["model"] and names_weights({"model": model})
    unsaid = [name for name in OF_ONE_DATA_SET if name not in settings]
    taken = [f"{name}={inherited[name]!r}" for name in unsaid if inherited.get(name) is not None]
    if begun and "defaults_version" not in begun:  # It began before these refusals.
        settings = {"lr": begun["settings"]["lr"]} | settings
    elif other_weights and settings.get("pretrained", True):
        raise IGOError(f"--model {model} and --init-from {folder} both name weights; leave one of them out")
    elif config.get("loss") and loss is None:
        raise IGOError(
            f"{folder} trained with the loss {config['loss']}; pass that or another to igo_timm.train as loss"
        )
    elif taken and not config["dataset"]:
        raise IGOError(
            f"{folder} was given its data as an object, with {', '.join(taken)}; give each again, or as None"
        )
    return *_model_and_data(folder, config, model, dataset), overlay(inherited, settings)


def _model_and_data(
    folder: Path, config: dict[str, Any], model: str | nn.Module | None, dataset: DatasetSource | None
) -> tuple[str | nn.Module, DatasetSource]:
    stored_model = config["settings"]["model"]
    if (model is None and stored_model.startswith("module:")) or (dataset is None and not config["dataset"]):
        raise IGOError(
            f"the run in {folder} was given its model or data as objects; pass them to train again"
        )
    return stored_model if model is None else model, config["dataset"] if dataset is None else dataset


def _new_folder(settings: RunSettings) -> Path:
    """The random end keeps apart the jobs that start within one second."""
    model = re.sub(r"\W+", "_", settings.model.rpartition(":")[2])
    return Path("runs", f"{datetime.now():%Y%m%d-%H%M%S}-{model}-{settings.train.opt}-{secrets.token_hex(2)}")


def _announce(run: TrainingRun) -> None:
    settings, course = run.settings, run.driver.course
    plan = course.plan
    if settings.verbose:
        _logger.info("%s", course_text(course))
    elif course.sets_rates:
        _logger.info("Method %s in %s.", run.config["settings"]["method"], plan_summary(plan))
    elif run.config["plan"]:
        _logger.info("%s.", course.headline)
    _logger.info(
        "Training in %s: %s, lr %g, %d epochs, %d updates, %s on %d × %s, micro-batch %s.",
        run.folder,
        f"{settings.opt} on the classifier alone" if settings.freeze_backbone else settings.opt,
        settings.lr,
        settings.epochs,
        course.timeline.total_updates,
        run.numerics.precision,
        run.processes.count,
        run.processes.device_name,
        " to ".join(map(str, dict.fromkeys(run.passes))),
    )
    for note in () if settings.verbose else plan.notes:
        if not note.startswith(("delta", "The paper has no delta")):  # Only --verbose shows δ.
            _logger.info(note)
    if not run.config["plan"] and plan[0].batch_size != settings.batch_size and not run.updates:
        _logger.info("The batch is %d, not %d.", plan[0].batch_size, settings.batch_size)
    if run.updates:
        _logger.info("Resuming after update %d.", run.updates)


def _conclude(run: TrainingRun) -> None:
    if not run.finished:
        _logger.info(
            "A callback stopped the run in %s after update %d. It can be resumed.", run.folder, run.updates
        )
        return
    _logger.info("The run in %s is finished: top-1 %.2f%%.", run.folder, run.history[-1]["eval_top1"])
