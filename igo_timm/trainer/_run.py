"""`TrainingRun`, which puts a run's parts together, new or from its folder, and saves them safely."""

from dataclasses import asdict, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

import igo_timm
from igo_timm._errors import Diverged, IGOError
from igo_timm.optim._link import innermost
from igo_timm.plan._resume_state import ResumeState
from igo_timm.trainer._advice import check_new_run
from igo_timm.trainer._checkpoint import load_checkpoint, save_checkpoint
from igo_timm.trainer._export import copy_weights, model_files, read_weights
from igo_timm.trainer._folder import (
    check_same_run,
    is_finished,
    read_metrics,
    replacing,
    write_bytes,
    write_config,
    write_metrics,
)
from igo_timm.trainer._hooks import Hooks
from igo_timm.trainer._layers import dataset_name
from igo_timm.trainer._measuring import Prober
from igo_timm.trainer._model import Numerics, build_model, load_weights
from igo_timm.trainer._model_config import preprocessing_config, timm_rebuilds
from igo_timm.trainer._passes import PassChooser, few_shapes_multiple, with_multiple
from igo_timm.trainer._processes import Processes
from igo_timm.trainer._schedule import report_epochs, scheduling_of
from igo_timm.trainer._settings import RunSettings
from igo_timm.trainer._step import Stepper, WeightAverage, is_library_code
from igo_timm.trainer._transfer import freeze_backbone, load_source, starting_info
from igo_timm.trainer._trial import Trial, place_model
from igo_timm.trainer._upgrade import upgrade_checkpoint
from igo_timm.trainer.data._open import ImageData, open_data
from igo_timm.trainer.data._settings import DataInfo
from igo_timm.trainer.data._sources import DatasetSource


class TrainingRun:
    """A run of our trainer: it builds or restores the data, model and optimizer, and saves them.

    `earlier` is the config of the run to continue in `folder`, or None for a new run. Every process builds
    its own `TrainingRun`, but only the main one needs to see the folder.
    """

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
        self.folder, self.processes, self.hooks = folder, processes, hooks
        self.settings, self.scheduling = run_settings.train, scheduling_of(run_settings)
        self._run_settings, self._earlier = run_settings, earlier
        self.history: list[dict[str, Any]] = processes.on_main(lambda: read_metrics(folder))
        self.unfinished_epoch: dict[str, Any] | None = None
        # The weights due to `model/` and `best/` from epochs that ended without a save, on the main process.
        self.held: dict[str, dict[str, torch.Tensor]] = {}

        # See what the folder holds, and that it is this run's.
        if earlier:
            check_same_run(folder, earlier, run_settings, hooks.loss_name, goes_on=not self.finished)
        self.data = self._open_data(dataset, model_cfg)
        checkpoint = None if self.finished else self._read_checkpoint()

        # Build the parts, as for a new run.
        is_named = isinstance(model, str)
        self.model = self._build_model(model, model_cfg, starts=checkpoint is None and not self.finished)
        self.numerics = self._place_model(is_named)
        optimizer = self.scheduling.create_optimizer(self.model)
        choices = self._plan_updates(optimizer, checkpoint["igo"] if checkpoint else None)
        self.config = self._describe(dataset, is_named, choices)
        self.stepper = self._create_stepper(optimizer)
        self.average = None
        if self.settings.model_ema and not self.finished:
            self.average = WeightAverage(self.model, self.settings, self.driver.run_schedule)

        # Bring them to where the run stopped.
        if self.finished:
            load_weights(self.model, processes.on_main(lambda: read_weights(folder / "model")))
            self.model.eval()  # As after the last epoch's scoring.
            return
        processes.on_main(lambda: _try_export(self))
        if checkpoint is not None:
            self.load_state_dict(checkpoint)
            processes.on_main(self._publish)
        processes.on_main(lambda: write_config(folder, self.config))

    def _open_data(self, dataset: DatasetSource, model_cfg: dict[str, Any] | None) -> ImageData:
        """Open the data, with the preprocessing of the stored run or the starting weights, if any."""
        stored = source = None
        if self._earlier:
            stored = DataInfo(**self._earlier["data"])
        else:
            source = self.processes.on_main(partial(starting_info, self._run_settings.model, self.settings))
        data = open_data(
            dataset,
            self._run_settings.data,
            seed=self.settings.seed,
            device=self.processes.device,
            model_cfg=preprocessing_config(source) if source else model_cfg,
            pretrained=self.settings.pretrained or bool(source),
            stored=stored,
            source=source,
        )
        _check_same_data(self.folder, data.info, self.processes.on_main(lambda: stored or data.info))
        return data

    def _read_checkpoint(self) -> dict[str, Any] | None:
        """Return the state of the newest checkpoint, or None if the run has not saved yet."""
        checkpoint = self.processes.on_main(lambda: load_checkpoint(self.folder))
        if checkpoint is not None and self._earlier:
            return upgrade_checkpoint(checkpoint, self._earlier)
        if self.history:
            raise IGOError(
                f"cannot resume {self.folder}: its checkpoints are gone. Start anew with another --output"
            )
        return None

    def _build_model(
        self, model: str | nn.Module, model_cfg: dict[str, Any] | None, starts: bool
    ) -> nn.Module:
        """Create a named model, and freeze what is asked. Only a run that `starts` loads starting weights."""
        settings, info = self.settings, self.data.info
        if isinstance(model, str):
            loads_named_weights = starts and not settings.init_from
            if not loads_named_weights:  # Their file may be gone.
                no_file = settings.model_kwargs | {"checkpoint_path": None}
                settings = replace(settings, model_kwargs=no_file)
            model = build_model(model, model_cfg, info, settings, settings.pretrained and loads_named_weights)
        if starts and settings.init_from:  # The other processes copy the main one's weights.
            self.processes.on_main(partial(load_source, model, settings.init_from, info))
        if settings.freeze_backbone:
            freeze_backbone(model, len(info.class_names))
        return model

    def _place_model(self, is_named: bool) -> Numerics:
        """Move the model to the device, and settle its precision and memory layout."""
        precision = self._earlier["precision"] if self._earlier else self.settings.precision
        channels_last = is_named if self.settings.channels_last is None else self.settings.channels_last
        return place_model(self.model, self.data.info, precision, channels_last, self.processes)

    def _plan_updates(self, optimizer: Optimizer, resume_state: ResumeState | None) -> dict[str, Any]:
        """Decide the run's batch and micro-batch sizes, and store `driver`, `passes` and `prober`.

        Returns what was measured or chosen on this machine, which a resumed run takes from its config.
        """
        run_settings, processes, earlier = self._run_settings, self.processes, self._earlier
        split = self.data.train
        batch_size = self.scheduling.first_batch(len(split))
        trial = Trial(self.model, self.data.info, self.numerics)
        chooser = PassChooser(self.settings, trial, processes, earlier)
        micro_batch_size = chooser.size(batch_size)

        self.prober = Prober(
            self.model, split, self.settings, self.numerics, processes, micro_batch_size, self.hooks.loss
        )
        self.prober.check_watching(optimizer)
        measured = None
        if run_settings.igo.variance == "auto":
            measured = self.prober.starting_constants(batch_size, earlier)

        multiple = few_shapes_multiple(run_settings, batch_size, processes.device.type, earlier)
        rounded = replace(self.scheduling, run=with_multiple(run_settings, multiple))
        self.driver = rounded.create_driver(optimizer, len(split), measured, resume_state)
        schedule = self.driver.run_schedule
        self.passes = chooser.passes(micro_batch_size, schedule.plan, few_shapes=multiple is not None)
        if not self.finished:
            chooser.check_growth(self.passes, schedule.plan)
        if not earlier:
            processes.on_main(lambda: check_new_run(self.settings, schedule, self.passes.limit))
        return {"measured": measured, "few_shapes_multiple": multiple}

    def _describe(self, dataset: DatasetSource, is_named: bool, choices: dict[str, Any]) -> dict[str, Any]:
        """Return the content of `config.json`."""
        fixed = self._earlier
        if not fixed:
            architecture = None
            if is_named or timm_rebuilds(self.model, self.data.info):
                architecture = getattr(self.model, "pretrained_cfg", {}).get("architecture")
            fixed = {
                "igo_timm_version": igo_timm.__version__,
                "architecture": architecture,
                "precision": self.numerics.precision,
                "data": asdict(self.data.info),
                **choices,
                "loss": self.hooks.loss_name,
            }
        return fixed | {  # What a resumed run may change.
            "plan": self.scheduling.plan_rows(self.driver.run_schedule),
            "dataset": dataset_name(dataset),
            "settings": self._run_settings.flat(),
            "micro_batch_size": self.passes.size,
            "max_micro_batch_size": self.passes.limit,
            "channels_last": self.numerics.channels_last,
        }

    def _create_stepper(self, optimizer: Optimizer) -> Stepper:
        """Create the object that runs each update's passes and its optimizer step."""
        model, numerics, processes = self.model, self.numerics, self.processes
        # Exchanging gradients during the backward pass needs every parameter to get one in every pass.
        overlaps = False
        if processes.count > 1 and is_library_code(model):
            overlaps = Trial(model, self.data.info, numerics).training_pass()
        return Stepper(
            model, optimizer, self.settings, numerics, processes, self.passes.size, self.hooks.loss, overlaps
        )

    @property
    def result(self) -> nn.Module:
        """The model that is scored and exported: the weights' moving average if there is one."""
        return self.average.module if self.average else self.model

    @property
    def finished(self) -> bool:
        """Whether the run has trained all its epochs, or has stopped at `stop_grad_norm`."""
        return is_finished(self.history, self.settings.epochs)

    @property
    def best_row(self) -> dict[str, Any]:
        """The metrics of the first epoch that had the highest top-1."""
        return max(self.history, key=lambda row: row["eval_top1"])

    @property
    def last_epochs_folders(self) -> tuple[str, ...]:
        """The folders that get the last epoch's weights: `model`, and `best` if no epoch scored better."""
        return ("model", "best") if self.history[-1] is self.best_row else ("model",)

    @property
    def updates(self) -> int:
        """The number of updates that the run had made at its last save or epoch's end."""
        within_epoch = self.unfinished_epoch["done"] if self.unfinished_epoch else 0
        return sum(row["updates"] for row in self.history) + within_epoch

    def hold(self) -> None:
        """Keep the weights of an epoch that ends without a save in memory, for the next save to export."""
        self._check_weights()
        self.held |= dict.fromkeys(self.last_epochs_folders, copy_weights(self.result))

    def save(self) -> None:
        """Write a checkpoint, and then the files that follow from it. Call this on the main process."""
        self._check_weights()
        if self.unfinished_epoch is None:  # The model's own weights are newer than any held for these.
            for name in self.last_epochs_folders:
                self.held.pop(name, None)
        save_checkpoint(self.folder, self.updates, self.state_dict())
        self._publish()

    def _publish(self) -> None:
        """Export `model/` and `best/`, and write the metrics, to match the checkpoint that was just saved.

        A resumed run does it again, since the run may have been killed in between.
        """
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
        """Raise `Diverged` if a weight is not finite.

        The last loss cannot tell, since it was computed before the last step.
        """
        sound = [parameter.isfinite().all() for parameter in self.model.parameters()]
        sound += [~buffer.isnan().any() for buffer in self.model.buffers()]  # A mask may hold infinities.
        if not torch.stack(sound).all():
            raise Diverged(f"the weights are not finite after update {self.updates}; try a lower --lr")

    def state_dict(self) -> dict[str, Any]:
        """Return everything that a checkpoint stores of the run."""
        return {
            "model": self.model.state_dict(),
            "average": self.average and self.average.module.state_dict(),
            "optimizer": self.stepper.optimizer.state_dict(),
            "scaler": self.stepper.scaler.state_dict(),
            "igo": self.driver.state_dict(self.driver.run_schedule.timeline.start_of(self.updates)),
            "history": self.history,
            "unfinished_epoch": self.unfinished_epoch,
            "held": self.held,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the model, the optimizer and the run's progress from a checkpoint.

        The driver has already planned the run from the checkpoint's entry `igo`.
        """
        self.history, self.unfinished_epoch = state["history"], state["unfinished_epoch"]
        self.held = state["held"] if self.processes.is_main else {}
        load_weights(self.model, state["model"])
        if self.average:
            load_weights(self.average.module, state["average"])
        report_epochs(self.driver, self.history)
        self.stepper.scaler.load_state_dict(state["scaler"])
        self.stepper.optimizer.load_state_dict(state["optimizer"])
        _restore_memory_layout(self.stepper.optimizer)
        self.driver.restore()


def _restore_memory_layout(optimizer: Optimizer) -> None:
    """Give each loaded buffer its parameter's memory layout, without which kernels round differently."""
    for parameter, entries in innermost(optimizer).state.items():
        if not isinstance(parameter, torch.Tensor):
            continue
        for name, value in entries.items():
            if isinstance(value, torch.Tensor) and value.ndim > 1 and value.shape == parameter.shape:
                entries[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def _try_export(run: TrainingRun) -> None:
    """Export the model in memory, so that what would fail after the training fails before it."""
    import_module("igo_timm.report._figures")
    row = dict.fromkeys(("epoch", "eval_top1", "eval_samples", "train_loss"), 0)
    try:
        model_files(run.result, copy_weights(run.result), run.data.info, run.config, row)
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise IGOError(f"this model could be trained, but not saved: {error}") from error


def _check_same_data(folder: Path, info: DataInfo, expected: DataInfo) -> None:
    """Refuse data that differs from `expected`: the stored run's, or else the main process's copy."""
    for name in ("train_samples", "eval_samples", "fingerprint", "eval_fingerprint"):
        old, new = getattr(expected, name), getattr(info, name)
        if old != new:
            raise IGOError(
                f"this is not the data set of the run in {folder}: {name} was {old} and is now {new}"
            )


def draw_curves(run: TrainingRun) -> None:
    """Draw the run's `curves.png`, if an epoch has ended."""
    from igo_timm.report._figures import plot_curves  # Only a run that trains needs matplotlib.

    if run.history:
        with replacing(run.folder / "curves.png") as scratch:
            plot_curves({run.folder.resolve().name: run.history}, scratch)
