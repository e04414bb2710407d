"""The paper's formulas, and the plan that follows from them. Nothing here loads torch."""

from igo_timm.theory._config import IGOConfig
from igo_timm.theory._make_plan import make_plan
from igo_timm.theory._noise import degree_of_smoothing
from igo_timm.theory._plan import Plan, Stage

__all__ = ["IGOConfig", "Plan", "Stage", "degree_of_smoothing", "make_plan"]
