"""Makes the files of a run's `model/` and `best/` folders, as timm and the Hub expect them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from safetensors import SafetensorError
from torch import nn

from igo_timm._errors import IGOError
from igo_timm.report._plan import plan_excerpt
from igo_timm.report._tables import markdown_table
from igo_timm.trainer._checkpoint import storable
from igo_timm.trainer._model_config import PREPROCESSING, timm_config
from igo_timm.trainer.data._settings import DataInfo

_PREPROCESSING = ("class_names", "in_chans", "input_size", *PREPROCESSING)
_SHOWN = (
    "model",
    "pretrained",
    "opt",
    "sched",
    "lr",
    "momentum",
    "weight_decay",
    "batch_size",
    "epochs",
    "seed",
)


def copy_weights(model: nn.Module) -> dict[str, torch.Tensor]:
    """Copy a model's state to the CPU, ready to be saved."""
    return {name: storable(tensor) for name, tensor in model.state_dict().items()}


def model_files(
    model: nn.Module,
    weights: dict[str, torch.Tensor],
    info: DataInfo,
    config: Mapping[str, Any],
    row: Mapping[str, Any],
) -> dict[str, bytes]:
    """Return the content of each file of `model/` or `best/`, by its name.

    `row` is the line of metrics that these weights earned.
    """
    architecture = config["architecture"]
    if architecture:
        file, description = "config.json", timm_config(model, info)
    else:
        file, description = "preprocessing.json", {name: config["data"][name] for name in _PREPROCESSING}
    return {
        file: f"{json.dumps(description, indent=1)}\n".encode(),
        "model.safetensors": safetensors.torch.save(weights),
        "README.md": _model_card(architecture, config, row).encode(),
    }


def read_weights(folder: Path) -> dict[str, torch.Tensor]:
    """Read the state dict in a run's `model/` or `best/` folder."""
    try:
        return safetensors.torch.load_file(folder / "model.safetensors")
    except FileNotFoundError:
        raise IGOError(f"{folder} holds no weights; a run writes them when it saves after an epoch") from None
    except (OSError, SafetensorError) as error:
        raise IGOError(f"the weights in {folder} are damaged: {error}") from error


def _model_card(architecture: str | None, config: Mapping[str, Any], row: Mapping[str, Any]) -> str:
    """Write the text of the model's README.md: its score, how to load it, and how it was trained."""
    settings, data = config["settings"], config["data"]
    shown = {name: settings[name] for name in _SHOWN if settings[name] is not None}
    # The folder is meant for upload, and a local path is no one else's business.
    if ":" in shown["model"] and not shown["model"].startswith(("hf-hub:", "hf_hub:", "module:")):
        shown["model"] = f"{architecture}, from a local folder"
    shown["dataset"] = Path(config["dataset"] or "given in Python").name
    shown |= {name: data[name] for name in ("train_samples", "augment", "input_size", "mean", "std")}
    shown["precision"] = config["precision"]
    result = {name: row[name] for name in ("eval_top1", "eval_samples", "train_loss")}
    parts = [
        f"---\nlibrary_name: {'timm' if architecture else 'pytorch'}\npipeline_tag: image-classification\n"
        "tags:\n- image-classification\n- igo_timm\n---",
        f"# {architecture or 'An image classifier'} for {len(data['class_names'])} classes",
        f"Trained with igo_timm. The weights after epoch {row['epoch'] + 1} of {settings['epochs']}.",
        markdown_table([result]),
        "## Use",
        _usage(architecture),
        "## Training",
        markdown_table([{"setting": name, "value": str(value)} for name, value in shown.items()]),
    ]
    if config["plan"]:
        parts += [
            "## Plan",
            f"Method `{settings['method'] or 'batch_schedule'}`.",
            markdown_table(plan_excerpt(config["plan"])),
        ]
    return "\n\n".join(part.strip() for part in parts) + "\n"


def _usage(architecture: str | None) -> str:
    """Write the part of the model card that shows how to load the model."""
    if not architecture:
        return (
            "timm cannot rebuild this model: build it yourself, and load `model.safetensors` as its state "
            "dict. `preprocessing.json` has its classes and input."
        )
    module = timm.models.model_entrypoint(architecture).__module__ if timm.is_model(architecture) else ""
    ours = module.startswith("igo_timm.")
    needs = "This architecture is not part of timm: it needs the igo_timm package.\n\n" if ours else ""
    imports = "import igo_timm\nimport timm" if ours else "import timm"
    return (
        f"{needs}```python\n{imports}\n\n"
        'model = timm.create_model("local-dir:FOLDER", pretrained=True).eval()  # or "hf-hub:REPOSITORY"\n'
        "transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))\n```"
    )
