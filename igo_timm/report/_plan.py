"""A plan, shortened for a log or a model card."""

from collections.abc import Mapping, Sequence
from typing import Any

_COLUMNS = ("stage", "lr", "momentum", "batch_size", "delta")


def plan_excerpt(rows: Sequence[Mapping[str, Any]], most: int = 12) -> list[dict[str, Any]]:
    """Evenly spaced stages, the first and last among them, and the one at which lr takes over."""
    spaced = {round(step * (len(rows) - 1) / (most - 1)) for step in range(most)}
    marked = any(row["lr_takes_over"] for row in rows)
    return [
        {name: row[name] for name in _COLUMNS}
        | ({"note": "lr takes over" if row["lr_takes_over"] else ""} if marked else {})
        for row in rows
        if row["stage"] in spaced or row["lr_takes_over"]
    ]
