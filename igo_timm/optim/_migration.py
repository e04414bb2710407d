"""Reading what a checkpoint holds of a run, whichever release stored it.

Each training loop has one function here, which returns today's `ResumeState`. All loops now store the same
thing, in format 2. In format 1, each had a layout of its own.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from igo_timm.optim._link import innermost
from igo_timm.plan._noise import with_igo
from igo_timm.plan._plan import Plan, reading
from igo_timm.plan._resume_state import STATE_KEY, ResumeState
from igo_timm.plan._timeline import BatchSchedule, Timeline

_DEFAULT_GROWTH = 8
_RESCALED_KEYS = ("weight_decay", "betas", "alpha", "rho")
_BETA2_HISTORY = "igo_beta2"
_RENAMED = {
    "learning_rate": "lr",
    "the run's length in samples": "total_samples",
    "the warm-up in samples": "warmup_samples",
    "the data's length": "dataset_length",
    "the optimizer": "opt",
    "the starting batch (--batch-size x --grad-accum-steps x processes)": "batch_size",
}


def read_loader_state(state: Mapping[str, Any], dropped_samples: int) -> ResumeState:
    """Read the resume state from an `IGOLoader`'s `state_dict`.

    `dropped_samples` is the number of samples that today's loader drops from each epoch. Format 1 stored
    only the epoch's length, so the data set's length is worked out from that.
    """
    with reading():
        if state["format_version"] != 1:
            return ResumeState.from_dict(state)
        settings = dict(state["settings"])
        settings["dataset_length"] = settings["epoch_samples"] + dropped_samples
        if settings.pop("traded"):
            return _upgrade_traded(state, settings)
        return _upgrade_planned(settings, state["plan"])


def read_trainer_state(saved: Mapping[str, Any]) -> ResumeState | None:
    """Read the resume state from the content of Trainer's scheduler.pt. Plain Trainer's gives None."""
    if STATE_KEY not in saved:
        return None
    with reading():
        stored = saved[STATE_KEY]
        if "format_version" in stored:
            return ResumeState.from_dict(stored)
        if "trade" in saved:
            return _upgrade_traded(saved["trade"], stored, saved["groups"])
        return _upgrade_planned(stored, saved.get("plan"))


def take_script_state(optimizer: Optimizer) -> tuple[ResumeState | None, list[dict[str, int]]]:
    """Remove our state from the first group of an optimizer that timm's train.py has restored.

    Returns:
        The resume state, or None if the checkpoint has none, and each past epoch's counts.
    """
    group = optimizer.param_groups[0]
    stored, planned, traded = (group.pop(key, None) for key in (STATE_KEY, "igo_plan", "igo_trade"))
    with reading():
        if stored:
            return ResumeState.from_dict(stored), stored["epochs"]
        if planned:  # Its nu and variant are not comparable: today's are read from the optimizer.
            settings = {name: value for name, value in planned.items() if name not in ("nu", "variant")}
            return _upgrade_planned(settings, planned.get("plan")), []
        if traded:
            settings = traded["inputs"] | {"the optimizer": with_igo(traded["inputs"]["the optimizer"])}
            return _upgrade_traded(traded, settings), []
    return None, []


def read_run_folder_state(checkpoint: Mapping[str, Any], config: Mapping[str, Any]) -> ResumeState:
    """Read the resume state from a checkpoint of our own trainer, given its run folder's config.json."""
    if STATE_KEY in checkpoint:
        return ResumeState.from_dict(checkpoint[STATE_KEY])
    settings, samples = config["settings"], config["data"]["train_samples"]
    total = settings["epochs"] * samples
    with reading():
        if checkpoint.get("trade"):
            return _upgrade_traded(checkpoint["trade"], {})
        if config["plan"]:  # The first release kept its plan in config.json alone.
            plan = checkpoint.get("plan") or _plan_of_rows(config["plan"], total)
            return _upgrade_planned({"method": settings["method"]}, plan)

        # The run had a fixed batch size.
        history, unfinished = checkpoint["history"], checkpoint["unfinished_epoch"]
        if "plan" in checkpoint:
            batch = checkpoint["plan"]["stages"][0]["values"]["batch_size"]
        else:
            batch = (history[0] if history else settings)["batch_size"]
        batch = min(batch, samples)
        position = len(history) * samples + (unfinished["done"] * batch if unfinished else 0)
        baseline = Timeline.fixed(batch, samples, total, joins=True)
        known = {"batch_schedule": f"0:{batch}", "total_samples": total}
        return ResumeState.of_baseline(baseline, position, settings=known)


def upgrade_scheduler_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return an `IGOScheduler`'s state with all of today's keys. Version 0.1.0's has None as its plan."""
    return {"plan": None, **state, "settings": {"rescale": False} | state.get("settings", {})}


def _upgrade_planned(settings: Mapping[str, Any], plan: Mapping[str, Any] | None) -> ResumeState:
    """Convert a checkpoint of format 1 that was made under one of the paper's methods.

    Its position and updates stay 0: the loop works them out from today's plan, which must be the same.
    """
    return ResumeState(
        position=0,
        updates=0,
        batches=BatchSchedule((0,), (1,)),
        settings=_renamed(settings),
        plan=Plan.from_dict(plan) if plan else None,
        migrated=True,
    )


def _upgrade_traded(
    trade: Mapping[str, Any], settings: Mapping[str, Any], groups: Sequence[dict[str, Any]] = ()
) -> ResumeState:
    """Convert a traded checkpoint of format 1. It keeps its batch sizes, and its cap of eight batches."""
    plan, done = Plan.from_dict(trade["plan"]), trade["past"]
    known = {
        "method": "trade",
        "batch_size": done["the starting batch"],
        "total_samples": plan.total_samples,
        "epoch_samples": done["an epoch's samples"],
    }
    return ResumeState(
        position=trade["position"],
        updates=done["the updates so far"],
        batches=BatchSchedule.of(zip(plan.starts, (stage.batch_size for stage in plan), strict=True)),
        settings=known | _renamed(settings),
        default_growth=_DEFAULT_GROWTH,
        migrated=True,
        rescaled_groups=list(groups),
    )


def _renamed(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Give format 1's settings today's names, and drop those that follow from the others."""
    named = {
        _RENAMED.get(name, name.removeprefix("--").replace("-", "_")): value
        for name, value in settings.items()
    }
    return {name: value for name, value in named.items() if name not in ("num_samples", "plan")}


def _plan_of_rows(rows: Sequence[Mapping[str, Any]], total_samples: int) -> dict[str, Any]:
    """Convert config.json's table of equally long stages to the form that `Plan.from_dict` reads."""
    stages = [
        {"start": -(-index * total_samples // len(rows)), "values": row} for index, row in enumerate(rows)
    ]
    return {"total_samples": total_samples, "lr_takes_over": None, "notes": [], "stages": stages}


def upgrade_optimizer(
    optimizer: Optimizer, resume_state: ResumeState, built_groups: Sequence[dict[str, Any]]
) -> None:
    """Undo what a trade of format 1 left in a loaded optimizer. Any other run's is left alone.

    That trade kept a rescaled weight decay and β₂ in the groups, and corrected Adam's bias to match.

    Args:
        optimizer: The optimizer, with the checkpoint's state loaded.
        resume_state: The same checkpoint's resume state.
        built_groups: The parameter groups as they were before loading. A sharded checkpoint gives back only
            the keys that a new optimizer has, so the others come from these and from `resume_state`.
    """
    stored_groups = resume_state.rescaled_groups
    if stored_groups is None:
        return
    state = innermost(optimizer).state
    for index, group in enumerate(optimizer.param_groups):
        for key in group.keys() & _RESCALED_KEYS:
            group[key] = group.pop(f"initial_{key}", built_groups[index].get(key, group[key]))
        history = group.pop(_BETA2_HISTORY, None)
        if not history and stored_groups:
            history = stored_groups[index].get(_BETA2_HISTORY)
        steps, product_of_betas = history or (0, 1)
        if not steps:
            continue
        for parameter in group["params"]:
            for name in state.get(parameter, {}).keys() & {"exp_avg_sq", "max_exp_avg_sq"}:
                state[parameter][name].mul_((1 - group["betas"][1] ** steps) / (1 - product_of_betas))
