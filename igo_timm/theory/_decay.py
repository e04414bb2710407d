"""The paper's condition on how fast the noise may fall: inequality 18."""

import itertools
import math
from collections.abc import Iterable

from igo_timm._checks import check_number, check_whole
from igo_timm._errors import IGOError
from igo_timm.plan._plan import Stage


def decay_rate_bound(stage: int, stages: int) -> float:
    """Compute how far the noise may fall in one stage, by inequality 18.

    Args:
        stage: The paper's m, from 1 to M − 1. Stages count from 0, as in a plan.
        stages: M, the number of stages.

    Returns:
        The least allowed γ_m = δ_m/δ_(m−1), which is (sqrt(a² − 1) − 1)/a with a = M − m + √2.

    Example:
        >>> round(decay_rate_bound(199, 200), 4)
        0.496
    """
    check_whole("stages", stages, at_least=2)
    check_whole("stage", stage, at_most=stages - 1)
    a = stages - stage + math.sqrt(2)
    return (math.sqrt(a * a - 1) - 1) / a


def first_decay_violation(schedule: Iterable[float | Stage]) -> int | None:
    """Find the first stage at which a schedule's noise does not fall, or falls faster than the paper allows.

    Args:
        schedule: A plan, or one number per stage that δ is proportional to, such as the learning rate.

    Returns:
        The first stage m, from 0, that breaks `decay_rate_bound(m, M)` ≤ γ_m < 1, or None if none does.

    Example:
        >>> first_decay_violation([(200 - m) ** 0.9 for m in range(200)]) is None
        True
        >>> first_decay_violation([0.9**m for m in range(200)])
        1
    """
    values = [value.delta if isinstance(value, Stage) else value for value in schedule]
    if len(values) < 2:
        raise IGOError(f"a schedule needs at least 2 stages to have a decay rate, not {len(values)}")
    check_number("a schedule's first value", values[0], above=0)
    for value in values:
        check_number("each value of a schedule", value, at_least=0)
    for stage, (before, after) in enumerate(itertools.pairwise(values), start=1):
        if not decay_rate_bound(stage, len(values)) <= after / before < 1:
            return stage
    return None
