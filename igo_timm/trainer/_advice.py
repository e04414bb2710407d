"""Refuses, or warns of, settings under which a run would finish but not do what its user meant.

Only a new run is checked. A stored one goes on as it began.
"""

import warnings

from timm.optim import get_optimizer_info
from torch import nn

from igo_timm._checks import flag_of
from igo_timm._errors import IGOError
from igo_timm.plan._noise import split_optimizer_name
from igo_timm.plan._run_schedule import RunSchedule
from igo_timm.trainer._hooks import Loss
from igo_timm.trainer._settings import MIXING_OPTIONS, RunSettings, TrainSettings

_FEW_UPDATES = 100
_STALE_AVERAGE = 0.1


def check_new_settings(run: RunSettings, loss: Loss | None) -> None:
    """Refuse settings that would be misread, and warn of those that have no effect in this run."""
    settings, data = run.train, run.data
    for keywords in (settings.model_kwargs, settings.opt_kwargs, settings.sched_kwargs):
        for name, value in keywords.items():
            if isinstance(value, str) and value.lower() in ("false", "no", "off"):
                raise IGOError(f"{name}={value} is text, which counts as true; write False")
    weighted = isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) and loss.weight is not None
    if weighted and getattr(loss, "reduction", None) == "mean":
        raise IGOError(
            "a mean under class weights is normalised within each micro-batch, so the gradient would "
            'depend on the split; use reduction="none"'
        )
    takes_momentum = get_optimizer_info(split_optimizer_name(settings.opt)[0]).has_momentum
    for group, names, is_on, switch in (
        (settings, MIXING_OPTIONS, settings.mixes, "without --mixup or --cutmix"),
        (settings, ("model_ema_decay", "model_ema_warmup"), settings.model_ema, "without --model-ema"),
        (settings, ("stop_after_epochs",), settings.stop_grad_norm, "without --stop-grad-norm"),
        (data, ("remode", "recount"), data.reprob, "without --reprob"),
        (settings, ("momentum",), takes_momentum, f"on {settings.opt}, which takes --opt-kwargs betas=…"),
    ):
        if is_on:
            continue
        for name in names:
            if getattr(group, name) != getattr(type(group), name):
                warnings.warn(f"{flag_of(name)} has no effect {switch}.", stacklevel=3)


def check_new_run(settings: TrainSettings, run_schedule: RunSchedule, micro_batch_size: int) -> None:
    """Check a new run against its planned batches, and warn if it makes too few updates.

    Refuse mixup on micro-batches of one image, and a weight average that would stay near the starting
    weights.
    """
    if settings.mixes and min(micro_batch_size, max(run_schedule.timeline.batches.sizes)) < 2:
        raise IGOError(
            "--mixup and --cutmix cannot mix micro-batches of one image; raise --micro-batch-size or "
            "--batch-size"
        )
    updates, baseline_updates = run_schedule.timeline.total_updates, run_schedule.baseline.total_updates
    stale = settings.model_ema_decay ** (baseline_updates - 1)
    if settings.model_ema and not settings.model_ema_warmup and stale > _STALE_AVERAGE:
        raise IGOError(
            f"the average that is scored and saved would end as {stale:.0%} the starting weights; lower "
            f"--model-ema-decay, or add --model-ema-warmup"
        )
    trade_warns_itself = bool(run_schedule.peaks) and updates < baseline_updates
    if updates < _FEW_UPDATES and not trade_warns_itself:
        growth = ", cap the batch with --max-batch-size" if updates < baseline_updates else ""
        warnings.warn(
            f"This run makes only {updates} update{'s' * (updates > 1)}, and few models learn much in under "
            f"{_FEW_UPDATES}. Lower --batch-size{growth}, or raise --epochs.",
            stacklevel=3,
        )
