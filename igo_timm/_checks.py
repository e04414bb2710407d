"""Helpers that declare a setting, and check its value with a message that says what is allowed."""

import difflib
import math
import numbers
from collections.abc import Collection, Iterable
from dataclasses import Field, field
from typing import Any

from igo_timm._errors import IGOError, quoted


def setting(default: Any, help: str, *, changes_run: bool = True) -> Any:
    """Declare a dataclass field that is also a command-line flag, with its default and its help text.

    A resumed run may give another value to a setting that is declared with `changes_run=False`.
    """
    # HfArgumentParser hands all of IGOConfig's metadata to argparse, which knows only `help`.
    metadata = {"help": help} if changes_run else {"help": help, "changes_run": False}
    if isinstance(default, dict | list):
        return field(default_factory=type(default), metadata=metadata)
    return field(default=default, metadata=metadata)


def help_of(setting: Field[Any]) -> str:
    """Return a setting's help text, followed by its default in brackets if that is a number or a name."""
    default = setting.default
    if isinstance(default, str | int | float) and not isinstance(default, bool):
        return f"{setting.metadata['help']} [{default}]"
    return setting.metadata["help"]


def flag_of(name: str) -> str:
    """Spell a setting's name as its flag: `batch_size` is `--batch-size`."""
    return f"--{name.replace('_', '-')}"


def check_number(
    name: str,
    value: Any,
    *,
    above: float | None = None,
    at_least: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
) -> None:
    """Raise an `IGOError` unless the setting `name` is a finite number within the given bounds."""
    if (
        isinstance(value, numbers.Real)
        and not isinstance(value, bool)
        and _is_finite(value)
        and (above is None or float(value) > above)
        and (at_least is None or float(value) >= at_least)
        and (below is None or float(value) < below)
        and (at_most is None or float(value) <= at_most)
    ):
        return
    bounds = {"above": above, "at least": at_least, "below": below, "at most": at_most}
    allowed = " and ".join(f"{words} {bound:g}" for words, bound in bounds.items() if bound is not None)
    raise IGOError(f"{name} must be a finite number {allowed}, not {quoted(value)}")


def _is_finite(value: numbers.Real) -> bool:
    try:
        return math.isfinite(value)
    except OverflowError:  # An integer that no float can hold.
        return False


def check_whole(name: str, value: Any, *, at_least: int = 1, at_most: int | None = None) -> None:
    """Raise an `IGOError` unless the setting `name` is an integer within the given bounds."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < at_least:
        raise IGOError(f"{name} must be a whole number of at least {at_least}, not {quoted(value)}")
    if at_most is not None and int(value) > at_most:
        raise IGOError(f"{name} must be at most {at_most:,}, not {quoted(value)}")


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    """Raise an `IGOError` unless the setting `name` is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise IGOError(f"{name} must be one of {', '.join(choices)}, not {quoted(value)}")


def check_names(names: Iterable[str], known: Collection[str]) -> None:
    """Raise an `IGOError` if one of `names` is no known setting, and suggest the nearest that is."""
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean {close[0]}? " if close else ""
            raise IGOError(f"unknown setting {quoted(name)}; {hint}The settings are {', '.join(known)}")
