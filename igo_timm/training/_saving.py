"""Writing a run to its folder, in an order that a kill at any moment cannot spoil."""

import torch

from igo_timm.training._checkpoint import save_checkpoint
from igo_timm.training._errors import Diverged
from igo_timm.training._export import export_model
from igo_timm.training._files import replacing
from igo_timm.training._folder import write_metrics
from igo_timm.training._run import Run


def save(run: Run) -> None:
    """All processes call this, and the main one writes."""

    def write() -> None:
        _check_weights(run)
        save_checkpoint(run.folder, run.updates, run.state_dict())

    run.processes.on_main(write)
    publish(run)


def publish(run: Run) -> None:
    """Write all that follows from the checkpoint. A resumed run does it again, in case of a kill between."""

    def write() -> None:
        if run.history and run.unfinished_epoch is None:
            last = run.history[-1]
            is_best = last is max(run.history, key=lambda row: row["eval_top1"])
            for name in ("model", "best") if is_best else ("model",):
                export_model(run.folder / name, run.model, run.data.info, run.config, last)
        if run.finished:
            draw_curves(run)
        write_metrics(run.folder, run.history)  # Last, since whole metrics mark a finished run.

    run.processes.on_main(write)


def draw_curves(run: Run) -> None:
    from igo_timm.report._figures import plot_curves  # matplotlib would delay the first update.

    if run.history:
        with replacing(run.folder / "curves.png") as scratch:
            plot_curves({run.folder.resolve().name: run.history}, scratch)


def _check_weights(run: Run) -> None:
    """The last update's loss was computed before its step, so it cannot vouch for the weights."""
    sound = [parameter.isfinite().all() for parameter in run.model.parameters()]
    sound += [~buffer.isnan().any() for buffer in run.model.buffers()]  # A mask may hold infinities.
    if not torch.stack(sound).all():
        raise Diverged(
            f"the weights are not finite after update {run.updates}, and were not saved. Try a lower --lr"
        )
