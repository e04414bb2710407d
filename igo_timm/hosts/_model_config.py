"""timm's `config.json` for a model, with the preprocessing that it was really trained with."""

from pathlib import Path

from timm.models._hub import save_config_for_hf
from torch import nn

from igo_timm.data._info import DataInfo


def save_timm_config(model: nn.Module, info: DataInfo, path: Path) -> None:
    preprocessing = {
        name: getattr(info, name) for name in ("mean", "std", "crop_pct", "crop_mode", "interpolation")
    }
    preprocessing["input_size"] = (info.in_chans, *info.input_size)
    save_config_for_hf(model, str(path), {"label_names": info.class_names}, data_config=preprocessing)
