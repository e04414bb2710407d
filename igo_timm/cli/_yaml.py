"""Reads a YAML file of settings: a recipe written by hand, or the `args.yaml` of a timm run."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from igo_timm._errors import IGOError

_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")
_MAX_SIZE = 1_000_000  # In characters. An args.yaml has about 3,000.


def read_yaml(path: str | Path) -> dict[str, Any]:
    """Read a YAML file that maps the names of settings to their values."""
    import yaml

    try:
        with Path(path).open("rb") as file:
            content = file.read(_MAX_SIZE + 1)
        too_large = len(content) > _MAX_SIZE or _size_without_aliases(content) > _MAX_SIZE
        settings = None if too_large else yaml.safe_load(content)
    except RecursionError:
        raise IGOError(f"cannot read {path}: a value contains itself, or is nested too deeply") from None
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise IGOError(f"cannot read {path}: {error}") from error
    if too_large:
        raise IGOError(
            f"{path} is too large for a file of settings: over {_MAX_SIZE:,} characters, "
            f"with its aliases written out"
        )
    if not isinstance(settings, dict) or not all(isinstance(key, str) for key in settings):
        raise IGOError(f"{path} must hold one `name: value` a line, as timm's args.yaml does")
    return with_exponents(settings)


def _size_without_aliases(content: bytes) -> int:
    """Count the characters that a YAML document would have if each alias were replaced by its value.

    A few nested aliases can stand for gigabytes, so this measures each value once and expands none.
    """
    import yaml

    @cache
    def size(node: yaml.Node | None) -> int:
        if isinstance(node, yaml.MappingNode):
            return 1 + sum(size(key) + size(value) for key, value in node.value)
        if isinstance(node, yaml.SequenceNode):
            return 1 + sum(size(item) for item in node.value)
        return 0 if node is None else 1 + len(node.value)

    return size(yaml.compose(content, yaml.SafeLoader))


def with_exponents(settings: dict[str, Any]) -> dict[str, Any]:
    """Turn values such as "1e-3", which PyYAML leaves as text, into numbers, as timm's script does."""
    return {
        key: float(value) if isinstance(value, str) and _EXPONENT.fullmatch(value) else value
        for key, value in settings.items()
    }
