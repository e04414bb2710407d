"""The paper's formulas, and the plan that follows from them. Importing this loads no torch."""

import sys

from igo_timm.plan._config import IGOConfig
from igo_timm.plan._make_plan import make_plan
from igo_timm.plan._noise import degree_of_smoothing
from igo_timm.plan._plan import Plan, Stage
from igo_timm.theory._bounds import (
    Setup,
    convergence_bound,
    critical_batch_bound,
    critical_batch_size,
    sfo_complexity,
    steps_needed,
    variance_from_critical_batch,
)
from igo_timm.theory._decay import decay_rate_bound, first_decay_violation
from igo_timm.theory._graduated import GraduatedStage, graduated_descent, graduated_stages
from igo_timm.theory._smoothed import Smoothed, gradient_descent

__all__ = [
    "GraduatedStage",
    "IGOConfig",
    "Plan",
    "Setup",
    "Smoothed",
    "Stage",
    "convergence_bound",
    "critical_batch_bound",
    "critical_batch_size",
    "decay_rate_bound",
    "degree_of_smoothing",
    "first_decay_violation",
    "gradient_descent",
    "graduated_descent",
    "graduated_stages",
    "make_plan",
    "sfo_complexity",
    "steps_needed",
    "variance_from_critical_batch",
]

# A Plan, Stage or IGOConfig that was pickled by version 0.1.0 names these modules.
sys.modules[f"{__name__}._config"] = sys.modules[IGOConfig.__module__]
sys.modules[f"{__name__}._plan"] = sys.modules[Plan.__module__]
