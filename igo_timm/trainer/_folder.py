"""Locks a run's folder, and reads and writes its config and metrics so that a kill cannot spoil them."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from igo_timm._errors import IGOError
from igo_timm.plan._plan import setting_differences
from igo_timm.trainer._settings import FREE_SETTINGS, RunSettings, TrainSettings
from igo_timm.trainer._upgrade import upgrade_config

FORMAT_VERSION = 1
# Under one of timm's schedules these decide only what lies ahead, so a run may go on with others.
_AHEAD = {
    *("epochs", "batch_size", "sched", "sched_kwargs", "warmup_epochs", "method", "noise_model"),
    *("batch_schedule", "rescale", "tokens_per_sample", "max_batch_size", "batch_boost", "batch_multiple"),
}
_CONTENTS = ("config.json", "metrics.jsonl", "checkpoints", "model", "best", "curves.png")
_CONFIG_KEYS = {
    "settings",
    "dataset",
    "data",
    "precision",
    "micro_batch_size",
    "channels_last",
    "plan",
    "architecture",
}


def lock_folder(folder: Path) -> BaseFileLock:
    """Create the run folder and lock it against other runs.

    The system releases the lock when its process dies, unless the file system lacks `flock`.
    """
    lock = FileLock(folder / ".lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        raise IGOError(
            f"another process is training in {folder}; wait for it or change --output. On a file system "
            f"without flock a killed run's lock stays: once sure that it is dead, delete {lock.lock_file}"
        ) from None
    except OSError as error:
        raise IGOError(f"cannot use {folder} as the run folder: {error.strerror}") from error
    return lock


def earlier_config(folder: Path, resume: bool) -> dict[str, Any] | None:
    """Return the config of the run to continue in `folder`, or None if it is free for a new run."""
    taken = [name for name in _CONTENTS if (folder / name).exists()]
    if not taken:
        return None
    if taken == ["config.json"]:
        read_config(folder)  # If it is ours, its run ended before it had anything to lose.
        return None
    if not resume:
        raise IGOError(f"{folder} already holds {taken[0]}; change --output, or continue with --resume auto")
    return read_config(folder)


def source_folders(path: str) -> tuple[Path, Path]:
    """Return the run folder that an `init_from` path names, and the folder of the weights to load from it.

    That is `model/`, unless the path names `best/`.
    """
    folder = Path(path)
    if folder.name in ("model", "best") and (folder / "model.safetensors").exists():
        return folder.parent, folder
    return folder, folder / "model"


def write_config(folder: Path, config: Mapping[str, Any]) -> None:
    write_json(folder / "config.json", {"format_version": FORMAT_VERSION, **config})


def read_config(folder: str | os.PathLike[str], name: str = "config.json") -> dict[str, Any]:
    """Read and check a run's `config.json`, and bring it up to date."""
    path = Path(folder) / name
    try:
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise IGOError(f"{folder} is not a run folder: {name}: {error.strerror}") from None
    except ValueError as error:
        raise IGOError(f"{path} is damaged: {error}") from None
    if not isinstance(config, dict) or "format_version" not in config:
        if Path(folder).name in ("model", "best") and (Path(folder).parent / "config.json").exists():
            raise IGOError(f"{folder} holds only weights; name its run, {Path(folder).parent}")
        raise IGOError(f"{folder} is not a run folder: its {name} has no format_version")
    check_format(config["format_version"], path)
    if missing := _CONFIG_KEYS - config.keys():
        raise IGOError(f"{path} is damaged: it lacks {', '.join(sorted(missing))}")
    return upgrade_config(config)


def check_format(version: Any, path: Path) -> None:
    """Refuse a file whose format this release does not know."""
    if version != FORMAT_VERSION:
        raise IGOError(f"{path} has format {version}, and this igo_timm reads {FORMAT_VERSION}; upgrade it")


def write_metrics(folder: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    write_bytes(folder / "metrics.jsonl", "".join(f"{json.dumps(row)}\n" for row in rows).encode())


def read_metrics(folder: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """Read a run's `metrics.jsonl`, which has one row for each finished epoch."""
    path = Path(folder) / "metrics.jsonl"
    if not path.exists():
        return []
    try:
        return [json.loads(line) for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    except (OSError, ValueError) as error:
        raise IGOError(f"{path} is damaged: {error}") from None


def is_finished(metrics: Sequence[Mapping[str, Any]], epochs: int) -> bool:
    """Tell whether a run has trained all its epochs, or has stopped at `stop_grad_norm`."""
    return len(metrics) == epochs or any("updates_to_threshold" in row for row in metrics[-1:])


def check_same_run(
    folder: Path, config: Mapping[str, Any], settings: RunSettings, loss: str | None, *, goes_on: bool = False
) -> None:
    """Refuse to continue a run with settings, or the name of a loss, that would make it another run.

    A run that `goes_on` training under one of timm's schedules may change what still lies ahead of it.
    """
    old = config["settings"] | {"loss": config["loss"]}
    new: dict[str, Any] = settings.flat() | {"loss": loss}
    # What `auto` chose holds for the whole run, whatever the hardware is now.
    old["precision"] = config["precision"]
    old["few_shapes"] = "always" if config["few_shapes_multiple"] else "never"
    for name in ("precision", "few_shapes"):
        if new[name] in (None, "auto"):
            new[name] = old[name]

    free = set(FREE_SETTINGS)
    followed_plan = TrainSettings(opt=old["opt"], sched=old["sched"], lr=old["lr"]).follows_plan
    if goes_on and not followed_plan and not settings.train.follows_plan:
        free |= _AHEAD
        for each in (old, new):  # The prefix only asks for the trade, which may start or stop here.
            each["opt"] = each["opt"].replace("igo_", "")
    if changes := [change for change in setting_differences(old, new) if change.name not in free]:
        named = "; ".join(f"{name} was {before!r} and is now {now!r}" for name, before, now in changes)
        raise IGOError(
            f"cannot resume {folder}: {named}. To go on, give --resume {folder} without "
            f"{', '.join(change.name for change in changes)}; --init-from {folder} starts a new run from "
            f"its weights"
        )


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write to, which then takes the place of `path` in one step."""
    scratch = path.with_name(f".partial-{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        raise IGOError(
            f"cannot write {path}: {error.strerror or error}. What was saved before is whole; "
            f"mend the cause and continue with --resume auto"
        ) from error
    finally:
        if scratch.exists():
            scratch.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    """Write a file so that a kill leaves either the old content or the new."""
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, f"{json.dumps(value, indent=1)}\n".encode())
