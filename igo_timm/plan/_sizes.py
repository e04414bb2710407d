"""Batch sizes as users write them: a number of samples, or a multiple of the baseline's batch."""

import math
import re
from fractions import Fraction
from typing import Any

from igo_timm._checks import check_whole
from igo_timm._errors import IGOError

_RELATIVE = re.compile(r"(\d{1,12}(\.\d{1,12})?|\.\d{1,12})x", re.ASCII | re.IGNORECASE)
_ABSOLUTE = re.compile(r"\d{1,12}(_\d{3})*", re.ASCII)


def parse_size(text: str) -> int | str | None:
    """Parse a batch size. A relative one stays text, and anything that is no size over 0 gives None.

    >>> parse_size("1_024"), parse_size("1.5X"), parse_size("1.5"), parse_size("0x")
    (1024, '1.5x', None, None)
    """
    if _ABSOLUTE.fullmatch(text):
        return int(text) or None
    if _RELATIVE.fullmatch(text) and Fraction(text[:-1]):
        return text.lower()
    return None


def read_size_setting(name: str, value: Any) -> int | str:
    """Check the value of a setting that holds a batch size, and parse it if it came as text."""
    if not isinstance(value, str):
        check_whole(name, value)
        return value
    size = parse_size(value.strip())
    if size is None:
        raise IGOError(
            f"{name} must be a whole number of at least 1, or a multiple of the starting batch such as 4x, "
            f"not {value[:60]!r}"
        )
    return size


def size_in_samples(size: int | str, baseline_batch: int) -> int:
    """Convert a batch size to samples. A relative one is rounded to the nearest whole sample, at least 1.

    >>> size_in_samples(48, 10), size_in_samples("4x", 10), size_in_samples("1.25x", 10)
    (48, 40, 13)
    """
    if not isinstance(size, str):
        return size
    return max(1, math.floor(Fraction(size[:-1]) * baseline_batch + Fraction(1, 2)))
