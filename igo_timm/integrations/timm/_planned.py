"""What `timm.optim.get_optimizer_class` gives for the `igo_*` names: optimizers that expect a plan."""

from typing import Any

from igo_timm.optim._link import PlanRequest, request_plan
from igo_timm.optim._qhm import QHM
from igo_timm.optim._shb import SHB


class _Planned:
    timm_name: str

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        request_plan(self, PlanRequest(self.timm_name, {}))


class PlannedSHB(_Planned, SHB):
    timm_name = "igo_shb"


class PlannedQHM(_Planned, QHM):
    timm_name = "igo_qhm"


class PlannedNSHB(_Planned, QHM):
    timm_name = "igo_nshb"
