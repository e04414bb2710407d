"""Makes flags from the fields of the settings, so that Python and the command cannot drift apart."""

import argparse
import ast
import typing
from collections.abc import Collection
from dataclasses import Field, fields
from typing import Any

from igo_timm._checks import flag_of, help_of


def add_flags(
    parser: argparse.ArgumentParser, title: str, settings: Any, names: Collection[str] | None = None
) -> None:
    """Add a flag for each field of a dataclass. Only the flags that were typed reach the namespace."""
    group = parser.add_argument_group(title)
    for field in fields(settings):
        if names is None or field.name in names:
            help = help_of(field).replace("%", "%%")
            group.add_argument(flag_of(field.name), default=argparse.SUPPRESS, help=help, **_reading(field))


def _reading(field: Field[Any]) -> dict[str, Any]:
    """Return the options of `add_argument` that parse a value of the field's type."""
    container = typing.get_origin(field.type)
    if container is dict:
        return {"nargs": "+", "action": _Keywords, "metavar": "KEY=VALUE"}
    if container is list:
        (item,) = typing.get_args(field.type)
        return {"nargs": "+", "type": item, "metavar": "NAME" if item is str else "N"}
    types = set(typing.get_args(field.type) or [field.type]) - {type(None)}
    if types == {bool}:
        return {"action": argparse.BooleanOptionalAction}
    if types in ({int}, {float}):
        return {"type": types.pop(), "metavar": "N"}
    return {"type": _literal if int in types else str, "metavar": "VALUE"}


def _literal(text: str) -> Any:
    """Read a value as timm's script reads a keyword's: as a Python literal, or else as text."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


class _Keywords(argparse.Action):
    """An argparse action that collects KEY=VALUE words into a dictionary."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: Any, values: Any, flag: Any = None
    ) -> None:
        keywords = getattr(namespace, self.dest, {})
        for item in values:
            key, equals, value = item.partition("=")
            if not equals:
                parser.error(f"{flag} takes KEY=VALUE, not {item!r}")
            keywords[key] = _literal(value)
        setattr(namespace, self.dest, keywords)
