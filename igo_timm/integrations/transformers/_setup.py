"""Fitting an IGOConfig to Trainer: the settings that it may hold there, and the optimizer that it names."""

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

_OPTIMIZERS: dict[str, type[Optimizer]] = {"shb": SHB, "qhm": QHM, "nshb": QHM}


def check_config(igo: IGOConfig | None) -> IGOConfig:
    """Return the config that a trainer is to follow, and refuse settings that its arguments decide."""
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


def choose_optimizer(
    config: IGOConfig, trainer: Trainer, defaults: dict[str, Any]
) -> tuple[Any, dict[str, Any]] | None:
    """Return the optimizer's class and settings, or None to leave the choice to the trainer's arguments.

    The trainer's `optimizer_cls_and_kwargs`, laid over `defaults`, win over what `config` names.
    """
    if trainer.optimizer_cls_and_kwargs is not None:
        cls, given = trainer.optimizer_cls_and_kwargs
        return cls, defaults | given
    if config.optimizer is None:
        return None
    settings: dict[str, Any] = {"lr": trainer.args.learning_rate}
    settings["momentum"] = DEFAULT_MOMENTUM if config.momentum is None else config.momentum
    if config.optimizer == "qhm":
        settings |= {"nu": DEFAULT_NU if config.nu is None else config.nu, "variant": config.variant}
    elif config.optimizer == "nshb":
        settings["nu"] = 1.0
    return _OPTIMIZERS[config.optimizer], settings


def check_named_optimizer(config: IGOConfig, optimizer: Any) -> Optimizer:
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


def warmup_setting(args: TrainingArguments) -> float:
    """Return the warm-up in steps or as a part of the run. Transformers 4 has an argument for each."""
    return args.warmup_steps or getattr(args, "warmup_ratio", None) or 0


def scheduler_type(args: TrainingArguments) -> str:
    """Return the name of the learning-rate schedule that the arguments ask for."""
    return getattr(args.lr_scheduler_type, "value", args.lr_scheduler_type)
