"""A run: putting its parts together, new or from its folder, and saving them safely."""

import os
from dataclasses import asdict, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

import igo_timm
from igo_timm._errors import Diverged, IGOError
from igo_timm.integrations.timm._model_config import preprocessing_config, timm_rebuilds
from igo_timm.optim._link import innermost
from igo_timm.optim._migration import run_folder_past
from igo_timm.plan._plan import stage_rows
from igo_timm.plan._resume_state import ResumeState
from igo_timm.trainer._advice import check_new_run
from igo_timm.trainer._checkpoint import load_checkpoint, save_checkpoint
from igo_timm.trainer._export import copy_weights, model_files, read_weights
from igo_timm.trainer._folder import (
    DEFAULTS_VERSION,
    check_same_run,
    is_finished,
    read_metrics,
    replacing,
    write_bytes,
    write_config,
    write_metrics,
)
from igo_timm.trainer._hooks import Hooks
from igo_timm.trainer._measuring import Prober
from igo_timm.trainer._model import build_model, load_weights
from igo_timm.trainer._passes import PassChooser, few_shapes_multiple, with_multiple
from igo_timm.trainer._processes import Processes
from igo_timm.trainer._schedule import create_driver, create_optimizer, first_batch, report_epochs
from igo_timm.trainer._settings import RunSettings
from igo_timm.trainer._step import Stepper, WeightAverage, is_library_code
from igo_timm.trainer._transfer import freeze_backbone, load_source, starting_info
from igo_timm.trainer._trial import Trial, place_model
from igo_timm.trainer.data._open import open_data
from igo_timm.trainer.data._settings import DataInfo
from igo_timm.trainer.data._sources import DatasetSource


class TrainingRun:
    def __init__(
        self,
        model: str | nn.Module,
        model_cfg: dict[str, Any] | None,
        dataset: DatasetSource,
        run_settings: RunSettings,
        folder: Path,
        earlier: dict[str, Any] | None,
        processes: Processes,
        hooks: Hooks,
    ) -> None:
        """`earlier` is the config of the run to continue. Only the main process needs to see the folder."""
        settings = run_settings.train
        history = processes.on_main(lambda: read_metrics(folder))
        finished = is_finished(history, settings.epochs)
        if earlier:
            check_same_run(folder, earlier, run_settings, hooks.loss_name, goes_on=not finished)
        stored = DataInfo(**earlier["data"]) if earlier else None
        source = None if earlier else processes.on_main(partial(starting_info, run_settings.model, settings))
        data = open_data(
            dataset,
            run_settings.data,
            seed=settings.seed,
            device=processes.device,
            model_cfg=preprocessing_config(source) if source else model_cfg,
            pretrained=settings.pretrained or bool(source),
            stored=stored,
            source=source,
        )
        _check_same_data(folder, data.info, processes.on_main(lambda: stored or data.info))
        checkpoint = None if finished else processes.on_main(lambda: load_checkpoint(folder))
        if history and not finished and checkpoint is None:
            raise IGOError(
                f"cannot resume {folder}: its checkpoints are gone. Start anew with another --output"
            )

        named, is_new = isinstance(model, str), checkpoint is None and not finished
        channels_last = named if settings.channels_last is None else settings.channels_last
        if isinstance(model, str):
            loads = is_new and not settings.init_from  # Otherwise a named file of weights may be gone.
            keywords = settings.model_kwargs | ({} if loads else {"checkpoint_path": None})
            building = replace(settings, model_kwargs=keywords)
            model = build_model(model, model_cfg, data.info, building, settings.pretrained and loads)
        if is_new and settings.init_from:  # The other processes copy the main one's weights.
            processes.on_main(partial(load_source, model, settings.init_from, data.info))
        if settings.freeze_backbone:
            freeze_backbone(model, len(data.info.class_names))
        asked = earlier["precision"] if earlier else settings.precision
        numerics = place_model(model, data.info, asked, channels_last, processes)

        optimizer = create_optimizer(model, run_settings)
        first = first_batch(run_settings, len(data.train))
        trial = Trial(model, data.info, numerics)
        chooser = PassChooser(settings, trial, processes, earlier)
        micro_batch_size = chooser.size(first)
        prober = Prober(model, data.train, settings, numerics, processes, micro_batch_size, hooks.loss)
        prober.check_watching(optimizer)
        measured = prober.starting_constants(first, earlier) if run_settings.plan.variance == "auto" else None
        multiple = few_shapes_multiple(run_settings, first, processes.device.type, earlier)
        past = None
        if checkpoint is not None and earlier:
            past = (
                ResumeState.from_dict(checkpoint["igo"])
                if "igo" in checkpoint
                else run_folder_past(checkpoint, earlier)
            )
        driver = create_driver(
            optimizer, with_multiple(run_settings, multiple), len(data.train), measured, past
        )
        course = driver.course
        passes = chooser.passes(micro_batch_size, course.plan, few_shapes=multiple is not None)
        if not finished:
            chooser.check_growth(passes, course.plan)
        if not earlier:
            processes.on_main(lambda: check_new_run(settings, course, passes.limit))
        is_timms = not earlier and (named or timm_rebuilds(model, data.info))
        config = earlier or {
            "igo_timm_version": igo_timm.__version__,
            "defaults_version": DEFAULTS_VERSION,
            "architecture": getattr(model, "pretrained_cfg", {}).get("architecture") if is_timms else None,
            "precision": numerics.precision,
            "data": asdict(data.info),
            "measured": measured,
            "few_shapes_multiple": multiple,
            "loss": hooks.loss_name,
        }
        config |= {  # What a resumed run may change.
            "plan": stage_rows(course.plan)
            if settings.follows_plan or not run_settings.plan.sets_rates
            else None,
            "dataset": dataset_name(dataset),
            "settings": run_settings.flat(),
            "micro_batch_size": micro_batch_size,
            "max_micro_batch_size": passes.limit,
            "channels_last": channels_last,
        }
        overlaps = processes.count > 1 and is_library_code(model) and trial.training_pass()
        self.stepper = Stepper(
            model, optimizer, settings, numerics, processes, micro_batch_size, hooks.loss, overlaps
        )
        self.average = WeightAverage(model, settings, course) if settings.model_ema and not finished else None
        self.folder, self.config, self.settings, self.hooks = folder, config, settings, hooks
        self.processes, self.numerics, self.data, self.model = processes, numerics, data, model
        self.driver, self.passes, self.prober = driver, passes, prober
        self.history = history if finished else []
        self.unfinished_epoch: dict[str, Any] | None = None
        # The weights due to `model/` and `best/` from epochs that ended without a save, on the main process.
        self.held: dict[str, dict[str, torch.Tensor]] = {}
        if finished:
            load_weights(model, processes.on_main(lambda: read_weights(folder / "model")))
            model.eval()  # As after the last epoch's scoring.
            return
        processes.on_main(lambda: _try_export(self))
        if checkpoint is not None:
            self.load_state_dict(checkpoint)
            processes.on_main(self._publish)
        processes.on_main(lambda: write_config(folder, config))

    @property
    def result(self) -> nn.Module:
        """The model that is scored and exported."""
        return self.average.module if self.average else self.model

    @property
    def finished(self) -> bool:
        return is_finished(self.history, self.settings.epochs)

    @property
    def best_row(self) -> dict[str, Any]:
        return max(self.history, key=lambda row: row["eval_top1"])

    @property
    def last_epochs_folders(self) -> tuple[str, ...]:
        return ("model", "best") if self.history[-1] is self.best_row else ("model",)

    @property
    def updates(self) -> int:
        """Up to the last save."""
        within_epoch = self.unfinished_epoch["done"] if self.unfinished_epoch else 0
        return sum(row["updates"] for row in self.history) + within_epoch

    def hold(self) -> None:
        """In place of the save after an epoch: keep its weights in memory, for the next save to export."""
        self._check_weights()
        self.held |= dict.fromkeys(self.last_epochs_folders, copy_weights(self.result))

    def save(self) -> None:
        """On the main process, in an order that a kill cannot spoil."""
        self._check_weights()
        for name in self.last_epochs_folders if self.unfinished_epoch is None else ():
            self.held.pop(name, None)
        save_checkpoint(self.folder, self.updates, self.state_dict())
        self._publish()

    def _publish(self) -> None:
        """Write all that follows from the checkpoint. A resumed run does it again, in case of a kill."""
        due, self.held = self.held, {}
        if self.history and self.unfinished_epoch is None:
            due = due | dict.fromkeys(self.last_epochs_folders, copy_weights(self.result))
        for name, weights in due.items():
            row = self.best_row if name == "best" else self.history[-1]
            for file, content in model_files(self.result, weights, self.data.info, self.config, row).items():
                write_bytes(self.folder / name / file, content)
        if self.finished:
            draw_curves(self)
        write_metrics(self.folder, self.history)  # Last, since whole metrics mark a finished run.

    def _check_weights(self) -> None:
        """The last update's loss was computed before its step, so it cannot vouch for the weights."""
        sound = [parameter.isfinite().all() for parameter in self.model.parameters()]
        sound += [~buffer.isnan().any() for buffer in self.model.buffers()]  # A mask may hold infinities.
        if not torch.stack(sound).all():
            raise Diverged(f"the weights are not finite after update {self.updates}; try a lower --lr")

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "average": self.average and self.average.module.state_dict(),
            "optimizer": self.stepper.optimizer.state_dict(),
            "scaler": self.stepper.scaler.state_dict(),
            "igo": self.driver.state_dict(self.driver.course.timeline.start_of(self.updates)),
            "history": self.history,
            "unfinished_epoch": self.unfinished_epoch,
            "held": self.held,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history, self.unfinished_epoch = state["history"], state["unfinished_epoch"]
        self.held = state.get("held", {}) if self.processes.is_main else {}
        load_weights(self.model, state["model"])
        if self.average:
            load_weights(self.average.module, state["average"])
        report_epochs(self.driver, self.history)
        self.stepper.scaler.load_state_dict(state["scaler"])
        self.stepper.optimizer.load_state_dict(state["optimizer"])
        # Files are contiguous, but kernels round differently unless a buffer has its parameter's layout.
        for parameter, entries in innermost(self.stepper.optimizer).state.items():
            if isinstance(parameter, torch.Tensor):
                for name, value in entries.items():
                    if isinstance(value, torch.Tensor) and value.ndim > 1 and value.shape == parameter.shape:
                        entries[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def _try_export(run: TrainingRun) -> None:
    """What would fail once the training is done must fail before it."""
    import_module("igo_timm.report._figures")
    row = dict.fromkeys(("epoch", "eval_top1", "eval_samples", "train_loss"), 0)
    try:
        model_files(run.result, copy_weights(run.result), run.data.info, run.config, row)
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise IGOError(f"this model could be trained, but not saved: {error}") from error


def _check_same_data(folder: Path, info: DataInfo, expected: DataInfo) -> None:
    """Against the stored run's data, or else the main process's: each machine reads its own copy."""
    for name in ("train_samples", "eval_samples", "fingerprint", "eval_fingerprint"):
        old, new = getattr(expected, name), getattr(info, name)
        if old != new:
            raise IGOError(
                f"this is not the data set of the run in {folder}: {name} was {old} and is now {new}"
            )


def dataset_name(dataset: DatasetSource) -> str | None:
    """What `evaluate` opens again, from whichever directory it is run."""
    if not isinstance(dataset, str | os.PathLike):
        return None
    path = Path(dataset).expanduser()
    return str(path.resolve()) if path.exists() or "*" in str(path) else os.fspath(dataset)


def draw_curves(run: TrainingRun) -> None:
    from igo_timm.report._figures import plot_curves  # Only a run that trains needs matplotlib.

    if run.history:
        with replacing(run.folder / "curves.png") as scratch:
            plot_curves({run.folder.resolve().name: run.history}, scratch)
