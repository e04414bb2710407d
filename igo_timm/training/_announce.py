"""What a run says about itself before its first update."""

import logging

import torch

from igo_timm.report._plan import plan_excerpt
from igo_timm.report._tables import text_table
from igo_timm.training._run import Run
from igo_timm.training._trial import Trial

_logger = logging.getLogger(__name__)
_LONG_RUN_SAMPLES = 1_000_000


def announce(run: Run) -> None:
    settings, plan = run.settings, run.schedule.plan
    _logger.info(
        "Training in %s: %s, %d epochs, %d updates, %s on %d × %s, micro-batch %d.",
        run.folder,
        settings.opt,
        settings.epochs,
        run.schedule.total_updates,
        run.numerics.precision,
        run.processes.count,
        run.numerics.device.type,
        run.micro_batch_size,
    )
    if run.numerics.device.type == "cpu":  # `accelerate launch` allows one thread, and does not say so.
        _logger.info("Threads per process: %d. OMP_NUM_THREADS sets that.", torch.get_num_threads())
    for note in plan.notes:
        _logger.info(note)
    if run.config["plan"]:
        _logger.info("%s", text_table(plan_excerpt(run.config["plan"])).rstrip())
    if run.updates:
        _logger.info("Resuming after update %d.", run.updates)
    samples = (settings.epochs - len(run.history)) * len(run.data.train)
    if run.numerics.device.type == "cpu" and samples >= _LONG_RUN_SAMPLES:
        rate = Trial(run.model, run.data.info, run.numerics).seconds_per_sample(run.micro_batch_size)
        _logger.info(
            "On this CPU the run will take about %s.", _duration(samples * rate / run.processes.count)
        )


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3_600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} seconds"
