"""Results kept in the `datasets` cache, under the hash of all that they depend on."""

import contextlib
import logging
import zipfile
from collections.abc import Callable
from pathlib import Path

import datasets
import numpy as np
import xxhash
from filelock import FileLock

_logger = logging.getLogger(__name__)


def cache_entry(kind: str, key: object) -> Path:
    """Return the place for the result that `key`, made of plain values, describes."""
    name = xxhash.xxh3_128_hexdigest(ascii(key).encode())
    return Path(datasets.config.HF_DATASETS_CACHE).expanduser() / "igo_timm" / kind / name


def cached_arrays(entry: Path, compute: Callable[[], dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Return the stored arrays, or compute and store them. Of several processes, one computes."""
    file, partial = entry.with_suffix(".npz"), entry.with_suffix(".partial.npz")
    if arrays := _load(file):
        return arrays
    with contextlib.ExitStack() as held:
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(entry.with_suffix(".lock")))
        except OSError as error:
            _logger.warning("Cannot cache the decoded images: %s", error)
            return compute()
        if arrays := _load(file):
            return arrays
        arrays = compute()
        try:
            np.savez(partial, **arrays)  # type: ignore[arg-type]  # No array is named allow_pickle.
            partial.replace(file)
        except OSError as error:
            _logger.warning("Cannot cache the decoded images: %s", error)
            partial.unlink(missing_ok=True)
        return arrays


def _load(file: Path) -> dict[str, np.ndarray] | None:
    try:
        with file.open("rb") as stream, np.load(stream) as archive:
            return dict(archive)  # The archive's checksums catch a damaged file.
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        return None
