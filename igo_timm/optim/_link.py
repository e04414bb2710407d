"""Helpers that look inside an optimizer's wrappers, and keep plan settings and checks on an optimizer."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from igo_timm._errors import IGOError
from igo_timm.optim._qhm import QHM
from igo_timm.optim._shb import SHB
from igo_timm.plan._config import IGOConfig, with_settings
from igo_timm.plan._noise import trades_by_default

_ADAM_SIZED_LR = 1e-3
_ADAM_SIZED_DECAY = 1e-2
_HOW_TO_ATTACH = "Call timm.scheduler.create_scheduler_v2(optimizer, sched='igo', num_epochs=...) and step it"


@dataclass
class PlanRequest:
    """The name and the plan settings that an optimizer was created with, kept on it for its scheduler.

    timm's factory leaves one on an optimizer that has an `igo_*` name or plan settings. It is also a hook
    on each step, which stops a run that would otherwise ignore them.

    Attributes:
        name: The optimizer's name in timm.
        settings: The fields of `IGOConfig` that the factory was given.
        refusal: An error that each step raises, until the scheduler of timm's script clears it.
        settled: Whether a scheduler has taken the request up, or the user was told that none has.
    """

    name: str
    settings: dict[str, Any]
    refusal: str | None = None
    settled: bool = False

    def config(self, **settings: Any) -> IGOConfig:
        """Build the config from the optimizer's settings, with `settings` laid over them."""
        config = with_settings(None, **self.settings | settings)
        return config.with_default_method("trade") if trades_by_default(self.name) else config

    def __call__(self, *_: Any) -> None:
        """Before each optimizer step, raise or warn if no scheduler has taken the request up."""
        if not self.settled:
            self._report_missing_scheduler()
        if self.refusal is not None:
            raise IGOError(self.refusal)

    def _report_missing_scheduler(self) -> None:
        """Raise if the user asked for more than the paper's default plan, and otherwise warn once."""
        if not self.config().sets_rates:
            raise IGOError(
                self.refusal
                or f"the optimizer {self.name} is stepping on its own, so the batch would never change. "
                f"Take the batches from igo_timm.IGOLoader, or run timm's train.py"
            )
        if self.settings:
            raise IGOError(
                self.refusal
                or f"the optimizer {self.name} was given {', '.join(self.settings)}, but is stepping without "
                f"its plan. {_HOW_TO_ATTACH}, or take the batches from igo_timm.IGOLoader"
            )
        self.settled = True
        warnings.warn(  # No error, since timm's own tests step every registered optimizer like this.
            f"The optimizer {self.name} is stepping without its plan, so nothing is graduated. "
            f"{_HOW_TO_ATTACH}.",
            stacklevel=3,
        )


def innermost(optimizer: Any) -> Optimizer:
    """Return the optimizer inside Accelerate's wrapper, ZeRO's or timm's Lookahead."""
    for wrapped in ("optimizer", "optimizer", "_base_optimizer"):
        optimizer = getattr(optimizer, wrapped, optimizer)
    return optimizer


def stepping_optimizers(optimizer: Any) -> list[Optimizer]:
    """Return the optimizers whose `step` moves the weights, and which therefore take our hooks.

    That is the optimizer itself, unless it only forwards to several others, as a wrapper of Muon and AdamW
    does. Such a wrapper often skips `Optimizer.__init__`, and so has no hooks of its own.
    """
    inner = innermost(optimizer)
    parts: dict[int, Optimizer] = {}
    for value in vars(inner).values():
        held = list(value.values()) if isinstance(value, dict) else value
        for item in held if isinstance(held, list | tuple) else [held]:
            if isinstance(item, Optimizer):
                parts[id(item)] = item

    has_hooks = hasattr(inner, "_optimizer_step_pre_hooks")
    if has_hooks and len(parts) < 2:
        return [inner]
    if parts and _parameter_ids(*parts.values()) == _parameter_ids(inner):
        return [each for part in parts.values() for each in stepping_optimizers(part)]
    if has_hooks:
        return [inner]
    raise IGOError(
        f"{type(inner).__name__} must call Optimizer.__init__, or keep the optimizers that it steps as "
        f"attributes, with all of their groups in its param_groups"
    )


def _parameter_ids(*optimizers: Optimizer) -> set[int]:
    return {id(each) for part in optimizers for group in part.param_groups for each in group["params"]}


def watch_steps(optimizer: Optimizer, check: Callable[..., None] | None) -> None:
    """Run `check` before each of the optimizer's steps, in place of any earlier one. None only removes."""
    inner = innermost(optimizer)
    if (earlier := vars(inner).pop("_igo_step_check", None)) is not None:
        earlier.remove()
    if check is not None:
        vars(inner)["_igo_step_check"] = stepping_optimizers(inner)[0].register_step_pre_hook(check)


def request_plan(optimizer: Optimizer, request: PlanRequest) -> None:
    """Keep `request` on the optimizer, where its scheduler finds it, and run its check before each step."""
    inner = innermost(optimizer)
    vars(inner)["_igo_request"] = request
    inner.register_step_pre_hook(request)


def plan_request(optimizer: Optimizer) -> PlanRequest | None:
    """Return the request that timm's factory left on the optimizer, or None."""
    return getattr(innermost(optimizer), "_igo_request", None)


def optimizer_fields(optimizer: Optimizer) -> dict[str, Any]:
    """Return the `IGOConfig` fields that the optimizer decides: its name and QHM's ν and variant."""
    inner = innermost(optimizer)
    if isinstance(inner, SHB):
        return {"optimizer": "shb"}
    if isinstance(inner, QHM):
        kinds = {(group["nu"], group["variant"]) for group in inner.param_groups}
        if len(kinds) > 1:
            raise IGOError("a plan needs one nu and one variant in all parameter groups")
        ((nu, variant),) = kinds
        return {"optimizer": "nshb"} if nu == 1 else {"optimizer": "qhm", "nu": nu, "variant": variant}
    if isinstance(inner, torch.optim.SGD):
        plain = not any(group["nesterov"] or group["dampening"] for group in inner.param_groups)
        return {"optimizer": "momentum" if plain else "sgd"}
    # A foreign class may share a name with one of the paper's optimizers, and still differ from it.
    name = type(inner).__name__.lower().replace("_", "")
    return {"optimizer": f"{name} (foreign)" if name in ("sgd", "momentum", "shb", "qhm", "nshb") else name}


def warn_of_adam_settings(optimizer: Optimizer, keep_adamw: str) -> None:
    """Warn if SHB or QHM has a learning rate or weight decay that suits Adam.

    `keep_adamw` is the advice on how to put AdamW under the plan in the caller's loop.
    """
    inner = innermost(optimizer)
    if not isinstance(inner, SHB | QHM):
        return
    lr = max(group.get("initial_lr", group["lr"]) for group in inner.param_groups)
    weight_decay = max(group["weight_decay"] for group in inner.param_groups)
    faults = []
    if lr <= _ADAM_SIZED_LR:
        faults.append(f"lr {lr:g} (it needs about 0.01 to 0.1)")
    if weight_decay >= _ADAM_SIZED_DECAY:
        faults.append(f"weight decay {weight_decay:g} (it needs about 1e-4 to 1e-3)")
    if faults:
        warnings.warn(
            f"{type(inner).__name__} was given an Adam-sized {' and '.join(faults)}. "
            f"To keep AdamW under the plan, {keep_adamw}.",
            stacklevel=2,
        )
