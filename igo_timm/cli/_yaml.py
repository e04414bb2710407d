"""Reading a timm YAML: a recipe written by hand, or the `args.yaml` of a run."""

import re
from pathlib import Path
from typing import Any

from igo_timm._errors import IGOError

_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")


def read_yaml(path: str | Path) -> dict[str, Any]:
    """The file's settings, under the names of train.py's `args`."""
    import yaml

    try:
        settings = yaml.safe_load(Path(path).read_bytes())
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise IGOError(f"cannot read {path}: {error}") from error
    if not isinstance(settings, dict) or not all(isinstance(key, str) for key in settings):
        raise IGOError(f"{path} must hold one `name: value` a line, as timm's args.yaml does")
    return with_exponents(settings)


def with_exponents(settings: dict[str, Any]) -> dict[str, Any]:
    """PyYAML leaves 1e-3 as text, and the script's argparse then makes a number of it."""
    return {
        key: float(value) if isinstance(value, str) and _EXPONENT.fullmatch(value) else value
        for key, value in settings.items()
    }
