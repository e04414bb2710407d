"""The trade with one rule changed. Those that are no setting are patched in for the length of a run."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Mapping
from typing import Any
from unittest import mock

import xxhash
from torch import nn

from igo_timm.optim._applier import Applier, starting_value
from igo_timm.optim._traits import Traits
from igo_timm.plan import _trade
from igo_timm.training._schedule import Schedule, create_optimizer
from igo_timm.training._settings import check_run

CAPS = {"cap 2": 2, "cap 4": 4}
SHARED = (*CAPS, "slow growth", "beta1^k")
ADAM = ("fixed beta2", "fixed decay")
GROWN = "grown micro-batch"
_SLOW_POWER = 0.7


def trade_settings(arm: str, batch_size: int) -> dict[str, Any]:
    """Empty for an arm that does not trade."""
    if arm in ("stock", "control"):
        return {}
    return {"method": "trade"} | ({"max_batch_size": CAPS[arm] * batch_size} if arm in CAPS else {})


@functools.cache
def digest_of_rules() -> str:
    """Of all that the trade sets in two small runs, so that no run is reused under other rules."""
    values = []
    for opt in ("shb", "adamw"):
        cosine = {"sched": "cosine", "sched_kwargs": {"step_on_epochs": False}}
        run = check_run(opt=opt, method="trade", weight_decay=0.1, batch_size=8, epochs=1, **cosine)
        with warnings.catch_warnings(action="ignore"):  # Of these settings, which nobody trains with.
            optimizer = create_optimizer(nn.Linear(1, 1), run)
        schedule = Schedule(optimizer, run, 8_000)
        for update in schedule.timeline.updates():
            schedule.apply(update)
            group = optimizer.param_groups[-1]
            momenta = group.get("betas") or [group["momentum"]]
            values += [update.size, group["lr"], group["weight_decay"], *momenta]
    return xxhash.xxh32_hexdigest(" ".join(f"{value:.4g}" for value in values).encode())


def rules_of(arm: str) -> contextlib.AbstractContextManager[Any]:
    allowed_batches, set_values = _trade._allowed_batches, Applier._trade

    def slowly(stock: _trade.StockRun, *others: Any) -> dict[int, int]:
        return allowed_batches(dataclasses.replace(stock, rates=abs(stock.rates) ** _SLOW_POWER), *others)

    def with_momentum(applier: Applier, number: int, values: Mapping[str, Any]) -> None:
        """The momentum remembers as many samples as in the stock run."""
        set_values(applier, number, values)
        growth = values["growth"]
        for group in applier._optimizer.param_groups:
            if "betas" in group:
                group["betas"] = (starting_value(group, "betas")[0] ** growth, group["betas"][1])
            else:  # Heavy ball sums where Adam averages, so its rate must make up for the shorter sum.
                stock = starting_value(group, "momentum")
                group["momentum"] = stock**growth
                group["lr"] *= (1 - stock**growth) / (1 - stock)

    patches: dict[str, contextlib.AbstractContextManager[Any]] = {
        "slow growth": mock.patch.object(_trade, "_allowed_batches", slowly),
        "beta1^k": mock.patch.object(Applier, "_trade", with_momentum),
        "fixed beta2": mock.patch.object(Traits, "second_moment", return_value=None),
        "fixed decay": mock.patch.object(Traits, "decay_power", return_value=None),
    }
    return patches.get(arm, contextlib.nullcontext())
