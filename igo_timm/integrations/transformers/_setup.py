"""Fitting an IGOConfig to Trainer: its optimizer, and what the user is told about the two together."""

from types import SimpleNamespace
from typing import Any

from torch.optim import Optimizer
from transformers import Trainer, TrainingArguments

from igo_timm._checks import check_choice
from igo_timm._errors import IGOError
from igo_timm.optim._link import innermost
from igo_timm.optim._qhm import QHM
from igo_timm.optim._shb import SHB
from igo_timm.plan._config import IGOConfig, with_settings
from igo_timm.plan._make_plan import DEFAULT_MOMENTUM
from igo_timm.plan._noise import DEFAULT_NU
from igo_timm.plan._run_schedule import RunSchedule
from igo_timm.report._plan import plan_summary

_OPTIMIZERS: dict[str, type[Optimizer]] = {"shb": SHB, "qhm": QHM, "nshb": QHM}


def check_config(igo: IGOConfig | None) -> IGOConfig:
    if not isinstance(igo, IGOConfig | None):
        raise IGOError(f"igo must be an IGOConfig, not {igo!r}")
    config = igo or IGOConfig()
    if config.batch_size is not None:
        raise IGOError(
            "leave batch_size out of IGOConfig: the starting batch is per_device_train_batch_size, "
            "times gradient_accumulation_steps, times the number of processes"
        )
    if config.num_samples is not None:
        raise IGOError(
            "leave num_samples out of IGOConfig: train_dataset or max_steps gives the run's length"
        )
    if config.optimizer is not None:
        config = with_settings(config, optimizer=str(config.optimizer).removeprefix("igo_"))
        check_choice("optimizer (leave it out to keep Trainer's own)", config.optimizer, _OPTIMIZERS)
    return config


def choose_optimizer(config: IGOConfig, trainer: Trainer) -> tuple[Any, dict[str, Any]] | None:
    """Return Trainer's `optimizer_cls_and_kwargs`. For a plan, `learning_rate` is filled in."""
    settings: dict[str, Any] = {"lr": trainer.args.learning_rate}
    if trainer.optimizer_cls_and_kwargs is not None:
        cls, given = trainer.optimizer_cls_and_kwargs
        return cls, settings | given if config.sets_rates else given
    if config.optimizer is None:
        return None
    settings["momentum"] = DEFAULT_MOMENTUM if config.momentum is None else config.momentum
    if config.optimizer == "qhm":
        settings |= {"nu": DEFAULT_NU if config.nu is None else config.nu, "variant": config.variant}
    elif config.optimizer == "nshb":
        settings["nu"] = 1.0
    return _OPTIMIZERS[config.optimizer], settings


def check_optimizer(config: IGOConfig, optimizer: Any) -> Optimizer:
    """Refuse an optimizer that is not the one that the config names."""
    inner = innermost(optimizer)
    if config.optimizer is not None and (
        not isinstance(inner, _OPTIMIZERS[config.optimizer])
        or (config.optimizer == "nshb" and inner.param_groups[0]["nu"] != 1)
    ):
        raise IGOError(
            f"IGOConfig names the optimizer {config.optimizer}, but optimizers=, optimizer_cls_and_kwargs= "
            f"or create_optimizer gives {type(inner).__name__}; name it in one place"
        )
    return optimizer


def remarks(args: TrainingArguments, run_schedule: RunSchedule) -> list[str]:
    """The settings that bear on the paper's method, which the user should hear of once."""
    if not run_schedule.sets_rates:
        return []
    plan, warmup = run_schedule.plan, ", and keeps its warm-up" if warmup_setting(args) else ""
    said = [
        f"The plan replaces lr_scheduler_type={scheduler_type(args)}{warmup}. It has {plan_summary(plan)}."
    ]
    if plan[0].lr != args.learning_rate:
        said.append(
            f"The plan starts from the optimizer's lr, not from learning_rate={args.learning_rate:g}."
        )
    if args.max_grad_norm > 0:
        said.append(
            f"Gradients are clipped at max_grad_norm={args.max_grad_norm:g}, which delta does not account "
            f"for. The paper's method has max_grad_norm=0."
        )
    if args.neftune_noise_alpha:
        said.append(
            "neftune_noise_alpha adds noise that delta does not account for, and the plan does not lower."
        )
    return said


def card_settings(
    config: IGOConfig, args: TrainingArguments, run_schedule: RunSchedule, lr: float
) -> dict[str, Any]:
    """The `TrainingArguments` that Trainer's model card prints, as they really were."""
    if run_schedule.sets_rates:
        ran = f"igo_timm, method {config.resolved().method} in {plan_summary(run_schedule.plan)}"
    else:
        how = f"with the batch schedule {config.batch_schedule}" if config.batch_schedule else "traded"
        ran = f"{scheduler_type(args)}, {how} by igo_timm: {run_schedule.headline}"
    return {
        "learning_rate": lr,
        "lr_scheduler_type": SimpleNamespace(value=ran),
        "optim": config.optimizer or args.optim,
    }


def warmup_setting(args: TrainingArguments) -> float:
    """Return the warm-up in steps or as a part of the run. Transformers 4 has an argument for each."""
    return args.warmup_steps or getattr(args, "warmup_ratio", None) or 0


def scheduler_type(args: TrainingArguments) -> str:
    return getattr(args.lr_scheduler_type, "value", args.lr_scheduler_type)
