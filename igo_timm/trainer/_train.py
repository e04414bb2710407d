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
from typing import Any, Unpack

import torch
from torch import nn

from igo_timm._errors import IGOError, OutOfMemory, quoted
from igo_timm._seeding import generators_kept
from igo_timm.plan._config import DEFAULT_METHOD, IGOConfig
from igo_timm.plan._plan import Plan
from igo_timm.report._plan import schedule_text
from igo_timm.trainer._advice import check_new_settings
from igo_timm.trainer._folder import earlier_config, lock_folder, read_config
from igo_timm.trainer._hooks import Callback, Hooks, Loss
from igo_timm.trainer._keywords import TrainKeywords, documents_settings
from igo_timm.trainer._layers import Request, over_stored_run
from igo_timm.trainer._loop import TrainingLoop, stop_requests
from igo_timm.trainer._model import load_weights, model_config
from igo_timm.trainer._processes import Processes
from igo_timm.trainer._run import TrainingRun
from igo_timm.trainer._schedule import scheduling_of
from igo_timm.trainer._settings import (
    RunSettings,
    check_run,
    gather_settings,
    keeps_schedule,
)
from igo_timm.trainer._trial import is_out_of_memory
from igo_timm.trainer.data._regularisers import check_auto_augment
from igo_timm.trainer.data._sources import DatasetSource

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunResult:
    """The result of `train`: where the run is stored, and how it went.

    Attributes:
        output: The run folder.
        metrics: One row for each epoch, as in the folder's `metrics.jsonl`.
        plan: The batch size and learning rate of each stage of the run.
        finished: False if a callback stopped the run, which can then be resumed.
    """

    output: Path
    metrics: list[dict[str, Any]]
    plan: Plan
    finished: bool = True


@documents_settings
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
    **settings: Unpack[TrainKeywords],
) -> RunResult:
    """Train an image classifier, and save it in a run folder.

    Under `accelerate launch`, every process calls this.

    Args:
        model: A timm name, or your own module, which is trained in place. Default: `resnet18_cifar`.
        dataset: A Hub name, a local path, or a loaded `datasets` object. Default: `uoft-cs/cifar100`.
        output: The run folder. Default: a new one under `runs/`.
        resume: The folder of a run to continue, or `"auto"` to continue the run in `output` if there is one.
            What you do not give again is taken from that run.
        igo: The plan's settings, if you would rather not pass them as keywords.
        loss: `loss(logits, targets)` gives a value per sample, or their mean, in place of cross-entropy.
            The targets are class numbers, or under mixup each class's probability.
        on_update: `on_update(values, model)` is called on the main process after each update, with its
            `epoch`, `updates`, `samples`, `batch_size`, `lr` and `loss`. Return True to save and stop.
        on_epoch: The same after each epoch, with its row of `metrics.jsonl` and the run's `epochs`. Numbers
            that it adds to the row are stored there.
        **settings: The other flags of `igo-timm train`, with underscores.

    Returns:
        The run's folder, its metrics for each epoch, its plan, and whether it finished.

    Raises:
        IGOError: A setting or the data cannot be used, the run diverged, or a signal stopped it.

    Example::

        result = igo_timm.train("convnet_cifar", "photos", output="runs/photos", epochs=12, opt="igo_adamw")
        print(result.metrics[-1]["eval_top1"])
    """
    request = Request(model, dataset, gather_settings(settings, igo))
    output = _named_folder(output, resume)
    resumed = _resumed_config(output, resume, request.settings.get("device"))
    request = over_stored_run(request, output, resumed, has_loss=loss is not None)
    if igo is not None and not keeps_schedule(request.settings):
        request.settings.setdefault("method", DEFAULT_METHOD)  # Even an empty IGOConfig asks for a plan.
    run_settings = check_run(request.model, **request.settings)
    hooks = Hooks(loss, on_update, on_epoch)
    hooks.check(run_settings.train)
    check_auto_augment(run_settings.data.aa)
    processes = Processes(run_settings.train.log_with, run_settings.train.device)

    with ExitStack() as stack:
        stack.enter_context(generators_kept(processes.device))
        model_cfg = model_config(request.model, run_settings.train)
        if isinstance(model, nn.Module):
            for parameter in model.parameters():  # A freeze lasts for one run.
                stack.callback(parameter.requires_grad_, parameter.requires_grad)
        scheduling_of(run_settings).try_out()

        def claim_folder() -> tuple[Path, dict[str, Any] | None]:
            folder = _new_folder(run_settings) if output is None else Path(output)
            stack.callback(lock_folder(folder).release)
            return folder, earlier_config(folder, resume=resume is not None)

        folder, earlier = processes.on_main(claim_folder)
        if not earlier:
            check_new_settings(run_settings, loss)
        run = TrainingRun(
            request.model, model_cfg, request.dataset, run_settings, folder, earlier, processes, hooks
        )
        if not run.finished:
            _train_to_the_end(run)
            if run.average and run.finished:  # The caller's module ends as `model/` does.
                load_weights(run.model, run.average.module.state_dict())
    if processes.is_main:
        _conclude(run)
    return RunResult(folder, run.history, run.driver.run_schedule.plan, run.finished)


def _named_folder(output: str | os.PathLike[str] | None, resume: object) -> Path | None:
    """Return the run folder that `output` or `resume` names, or None if neither does."""
    if not isinstance(resume, str | os.PathLike | None):
        raise IGOError(f'resume must be "auto" or a run folder, not {quoted(resume)}')
    folder = None if output is None else Path(output).expanduser()
    if resume == "auto" and folder is None:
        raise IGOError("--resume auto needs --output, the folder in which to look for the run")
    if resume is None or resume == "auto":
        return folder
    resumed = Path(resume).expanduser()
    if folder is not None and folder.resolve() != resumed.resolve():
        raise IGOError(f"a resumed run stays in its folder, {resumed}; leave --output out")
    return resumed


def _resumed_config(folder: Path | None, resume: object, device: str | None) -> dict[str, Any] | None:
    """Return the config of the run whose settings this one inherits, or None for a new run."""
    if folder is None or resume is None:
        return None
    if resume != "auto":
        return read_config(folder)
    # Only the main process need see the folder. To hear from it, the others must have their devices already.
    config = Processes(device=device).on_main(lambda: earlier_config(folder, resume=True))
    if config is not None:
        config["settings"]["device"] = device
    return config


def _train_to_the_end(run: TrainingRun) -> None:
    """Run the training loop with its trackers and signal handlers, and add advice to errors of memory."""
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


def _new_folder(settings: RunSettings) -> Path:
    """Name a new run folder. The random end keeps apart the jobs that start within one second."""
    model = re.sub(r"\W+", "_", settings.model.rpartition(":")[2])
    return Path("runs", f"{datetime.now():%Y%m%d-%H%M%S}-{model}-{settings.train.opt}-{secrets.token_hex(2)}")


def _announce(run: TrainingRun) -> None:
    """Log what the run is about to do: its plan, its settings, and where it resumes."""
    settings, run_schedule = run.settings, run.driver.run_schedule
    plan = run_schedule.plan
    if settings.verbose:
        _logger.info("%s", schedule_text(run_schedule))
    elif summary := run.scheduling.summary(run_schedule):
        _logger.info("%s", summary)
    _logger.info(
        "Training in %s: %s, lr %g, %d epochs, %d updates, %s on %d × %s, micro-batch %s.",
        run.folder,
        f"{settings.opt} on the classifier alone" if settings.freeze_backbone else settings.opt,
        settings.lr,
        settings.epochs,
        run_schedule.timeline.total_updates,
        run.numerics.precision,
        run.processes.count,
        run.processes.device_name,
        " to ".join(map(str, dict.fromkeys(run.passes))),
    )
    if not settings.verbose:  # Its table has the notes, and it alone shows δ.
        for note in plan.notes:
            if not note.startswith(("delta", "The paper has no delta")):
                _logger.info(note)
    if not run.config["plan"] and plan[0].batch_size != settings.batch_size and not run.updates:
        _logger.info("The batch is %d, not %d.", plan[0].batch_size, settings.batch_size)
    if run.updates:
        _logger.info("Resuming after update %d.", run.updates)


def _conclude(run: TrainingRun) -> None:
    """Log that the run is finished, with its accuracy, or that a callback has stopped it."""
    if not run.finished:
        _logger.info(
            "A callback stopped the run in %s after update %d. It can be resumed.", run.folder, run.updates
        )
        return
    _logger.info("The run in %s is finished: top-1 %.2f%%.", run.folder, run.history[-1]["eval_top1"])
