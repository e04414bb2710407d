"""Lists the column names that igo_timm records, to tell them from those that a user's callback adds."""

from collections.abc import Iterable, Mapping
from typing import Any

_TRAINING = ("epoch", "lr", "momentum", "batch_size", "delta", "updates", "samples", "skipped_updates")
_SCORES = ("train_loss", "eval_top1", "eval_top5", "eval_loss", "eval_samples", "raw_top1", "raw_loss")
_STOPPING = ("batch_grad_norm", "batch_grad_norm_max", "running_grad_norm", "updates_to_threshold")
_NOISE = (
    *("variance", "variance_se", "grad_norm", "grad_norm_se", "grad_norm_is_bound"),
    *("noise_scale", "noise_scale_se", "measured_samples"),
    *("realised_delta", "realised_delta_se", "realised_delta_is_bound"),
)
_TOTALS = ("seconds", "epochs", "epochs_done", "samples_done", "updates_done", "seconds_done")
_RUN_DESCRIPTION = ("run", "group", "label", "seed", "seeds", "state", "diverged")
_CRITICAL_BATCH = ("steps", "sfo", "too_early", "not_reached")
_OWN_COLUMNS = {*_TRAINING, *_SCORES, *_STOPPING, *_NOISE, *_TOTALS, *_RUN_DESCRIPTION, *_CRITICAL_BATCH}


def is_free_name(name: object) -> bool:
    """Tell whether a callback may store a number under this name, which no column of ours could have.

    Tables keep each column's standard deviation over seeds under its name with `_std`.

    >>> is_free_name("sharpness"), is_free_name("train_loss"), is_free_name("sharpness_std")
    (True, False, False)
    """
    return isinstance(name, str) and name not in _OWN_COLUMNS and not name.endswith("_std")


def added_columns(rows: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return the names of the numbers that a callback added to any of these rows of metrics.jsonl."""
    names = (name for row in rows for name, value in row.items() if isinstance(value, int | float))
    return [name for name in dict.fromkeys(names) if is_free_name(name)]
