"""Converting what earlier releases stored of a run, in format 1, to today's resume state."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from igo_timm.optim._link import innermost
from igo_timm.plan._plan import Plan, reading
from igo_timm.plan._resume_state import ResumeState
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


def renamed(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Give format 1's settings today's names, and drop those that follow from the others."""
    named = {
        _RENAMED.get(name, name.removeprefix("--").replace("-", "_")): value
        for name, value in settings.items()
    }
    return {name: value for name, value in named.items() if name not in ("num_samples", "plan")}


def upgrade_planned(settings: Mapping[str, Any], plan: Mapping[str, Any] | None) -> ResumeState:
    """Convert a checkpoint of format 1 that was made under one of the paper's methods.

    Its position and updates stay 0: the loop works them out from today's plan, which must be the same.
    """
    return ResumeState(
        0,
        0,
        BatchSchedule((0,), (1,)),
        renamed(settings),
        Plan.from_dict(plan) if plan else None,
        migrated=True,
    )


def upgrade_traded(
    trade: Mapping[str, Any], settings: Mapping[str, Any], groups: Sequence[dict[str, Any]] = ()
) -> ResumeState:
    """Convert a traded checkpoint of format 1. It keeps its batch sizes, and its cap of eight batches."""
    plan, done = Plan.from_dict(trade["plan"]), trade["past"]
    batches = BatchSchedule.of(zip(plan.starts, (stage.batch_size for stage in plan), strict=True))
    known = {"method": "trade", "batch_size": done["the starting batch"], "total_samples": plan.total_samples}
    known["epoch_samples"] = done["an epoch's samples"]
    return ResumeState(
        trade["position"],
        done["the updates so far"],
        batches,
        known | renamed(settings),
        default_growth=_DEFAULT_GROWTH,
        migrated=True,
        rescaled_groups=list(groups),
    )


def upgrade_run_folder(checkpoint: Mapping[str, Any], config: Mapping[str, Any]) -> ResumeState:
    """Convert a checkpoint of format 1 from a run folder of our trainer, given that folder's config.json.

    The first release kept its plan in config.json alone.
    """
    settings, samples = config["settings"], config["data"]["train_samples"]
    total = settings["epochs"] * samples
    with reading():
        if checkpoint.get("trade"):
            return upgrade_traded(checkpoint["trade"], {})
        if config["plan"]:
            rows = [
                {"start": -(-index * total // len(config["plan"])), "values": row}
                for index, row in enumerate(config["plan"])
            ]
            kept = {"total_samples": total, "lr_takes_over": None, "notes": [], "stages": rows}
            return upgrade_planned({"method": settings["method"]}, checkpoint.get("plan") or kept)
        history, within = checkpoint["history"], (checkpoint["unfinished_epoch"] or {"done": 0})["done"]
        first = (
            checkpoint["plan"]["stages"][0]["values"] if "plan" in checkpoint else (history or [settings])[0]
        )
        batch = min(first["batch_size"], samples)
        known = {"batch_schedule": f"0:{batch}", "total_samples": total}
        baseline = Timeline.fixed(batch, samples, total, joins=True)
        return ResumeState.of_baseline(baseline, len(history) * samples + within * batch, settings=known)


def restore_groups(
    optimizer: Optimizer, stored: Sequence[dict[str, Any]], built: Sequence[dict[str, Any]]
) -> None:
    """Undo what the trade of format 1 left in a loaded optimizer.

    It rescaled the groups' weight decay and β₂, and corrected Adam's bias to match.

    A sharded checkpoint gives back only the keys that a new optimizer has, so the others come from `stored`,
    and from the groups as they were `built`.
    """
    state = innermost(optimizer).state
    for index, group in enumerate(optimizer.param_groups):
        for key in group.keys() & _RESCALED_KEYS:
            group[key] = group.pop(f"initial_{key}", built[index].get(key, group[key]))
        history = group.pop(_BETA2_HISTORY, None) or (stored[index].get(_BETA2_HISTORY) if stored else None)
        steps, product = history or (0, 1)
        for parameter in group["params"] if steps else ():
            for name in state.get(parameter, {}).keys() & {"exp_avg_sq", "max_exp_avg_sq"}:
                state[parameter][name].mul_((1 - group["betas"][1] ** steps) / (1 - product))
