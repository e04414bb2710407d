"""Saves and loads checkpoints, each a safetensors file for the tensors and a JSON file for the rest."""

import json
import warnings
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from igo_timm._errors import IGOError
from igo_timm.trainer._folder import FORMAT_VERSION, check_format, write_bytes, write_json

_KEPT = 2  # One to fall back on.


def save_checkpoint(folder: Path, updates: int, state: dict[str, Any]) -> None:
    """Save a state as the checkpoint after `updates` updates, and delete all but the last two.

    The JSON file is written last and holds the checksum, so a checkpoint exists once that file does.
    """
    tensors: dict[str, torch.Tensor] = {}
    tree = _encode(state, "", tensors)
    content = safetensors.torch.save(tensors)
    path = folder / "checkpoints" / f"{updates:09d}.json"
    write_bytes(path.with_suffix(".safetensors"), content)
    write_json(path, {"format_version": FORMAT_VERSION, "crc32": _checksum(tree, content), "state": tree})

    # Later numbers are damaged checkpoints that this run has fallen back from.
    kept = [other.stem for other in _listed(folder) if other.stem <= path.stem][:_KEPT]
    for other in sorted(path.parent.glob("[0-9]*.*")):
        if other.stem not in kept and other.suffix in (".json", ".safetensors"):
            other.unlink()


def load_checkpoint(folder: Path) -> dict[str, Any] | None:
    """Return the state of the newest undamaged checkpoint, or None if the run never saved one."""
    paths = _listed(folder)
    for path in paths:
        try:
            return _read(path)
        except IGOError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            warnings.warn(f"Skipping the damaged checkpoint {path.with_suffix('')}: {error}", stacklevel=2)
    if paths:
        raise IGOError(f"every checkpoint in {paths[0].parent} is damaged; start anew with another --output")
    return None


def storable(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a tensor to the CPU in the form that safetensors needs: contiguous, and sharing no memory."""
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


def _listed(folder: Path) -> list[Path]:
    """Return the JSON files of a run's checkpoints, the newest first."""
    return sorted((folder / "checkpoints").glob("[0-9]*.json"), reverse=True)


def _read(path: Path) -> dict[str, Any]:
    record = json.loads(path.read_bytes())
    check_format(record["format_version"], path)
    content = path.with_suffix(".safetensors").read_bytes()
    if _checksum(record["state"], content) != record["crc32"]:
        raise ValueError("its checksum is wrong")
    return _decode(record["state"], safetensors.torch.load(content))


def _checksum(tree: Any, content: bytes) -> int:
    return zlib.crc32(content, zlib.crc32(json.dumps(tree).encode()))


def _encode(value: Any, name: str, tensors: dict[str, torch.Tensor]) -> Any:
    """Turn a state into a tree that JSON can hold, and move its tensors into `tensors`.

    Containers are tagged, since JSON alone would lose an optimizer's integer keys and tuples.
    """
    if isinstance(value, torch.Tensor):
        tensors[name] = storable(value)
        return {"tensor": name}
    if isinstance(value, dict):
        prefix = f"{name}/" if name else ""
        return {"dict": [[key, _encode(item, f"{prefix}{key}", tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_encode(item, f"{name}/{index}", tensors) for index, item in enumerate(value)]
        return {"tuple": items} if isinstance(value, tuple) else items
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    raise IGOError(
        f"cannot save {name}: a checkpoint holds no pickled objects, such as {type(value).__name__}"
    )


def _decode(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    """Rebuild the state that `_encode` turned into this tree and these tensors."""
    match value:
        case {"tensor": name}:
            return tensors[name].clone()
        case {"dict": items}:
            return {key: _decode(item, tensors) for key, item in items}
        case {"tuple": items}:
            return tuple(_decode(item, tensors) for item in items)
        case {"plan": stored}:  # Earlier releases stored a plan, which `upgrade_checkpoint` reads.
            return stored
        case {"dtype": name}:
            return getattr(torch, name)
        case list():
            return [_decode(item, tensors) for item in value]
    return value
