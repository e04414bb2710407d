"""The classes that `timm.optim.get_optimizer_class` returns for the `igo_` names."""

import functools
from collections.abc import Callable
from typing import Any

from igo_timm.optim._link import PlanRequest, request_plan
from igo_timm.optim._qhm import QHM
from igo_timm.optim._shb import SHB


def _expecting_a_plan(timm_name: str, initialise: Callable[..., None]) -> Callable[..., None]:
    """Wrap an optimizer's `__init__`. Its signature stays visible, since timm reads the options from it."""

    @functools.wraps(initialise)
    def initialise_with_request(self: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        request_plan(self, PlanRequest(timm_name, {}))

    return initialise_with_request


class PlannedSHB(SHB):
    """An SHB optimizer that warns if it steps without a plan."""

    __init__ = _expecting_a_plan("igo_shb", SHB.__init__)


class PlannedQHM(QHM):
    """A QHM optimizer that warns if it steps without a plan."""

    __init__ = _expecting_a_plan("igo_qhm", QHM.__init__)


class PlannedNSHB(QHM):
    """An NSHB optimizer that warns if it steps without a plan. timm gives it `nu=1`."""

    __init__ = _expecting_a_plan("igo_nshb", QHM.__init__)
