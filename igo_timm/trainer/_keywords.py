"""Lists the settings of `train` in the forms that editors and `help` can show."""

import inspect
import os
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import Any, TypedDict, TypeVar

from igo_timm._checks import help_of
from igo_timm.plan._config import PLAN_SETTING_NAMES, IGOConfig
from igo_timm.trainer._settings import TrainSettings
from igo_timm.trainer.data._settings import DataSettings

_Function = TypeVar("_Function", bound=Callable[..., Any])


class TrainKeywords(TypedDict, total=False):
    """The names and types of `train`'s settings. `help(igo_timm.train)` says what each does."""

    # Training
    pretrained: bool
    init_from: str | os.PathLike[str] | None
    freeze_backbone: bool
    drop: float
    drop_path: float | None
    model_kwargs: dict[str, Any]
    opt: str
    opt_kwargs: dict[str, Any]
    sched: str | None
    sched_kwargs: dict[str, Any]
    lr: float | None
    momentum: float
    weight_decay: float
    layer_decay: float | None
    batch_size: int
    epochs: int
    warmup_epochs: float
    clip_grad: float | None
    smoothing: float
    mixup: float
    cutmix: float
    cutmix_minmax: list[float]
    mixup_prob: float
    mixup_switch_prob: float
    mixup_mode: str
    mixup_off_epoch: int
    model_ema: bool
    model_ema_decay: float
    model_ema_warmup: bool
    seed: int
    precision: str
    stop_grad_norm: float | None
    stop_after_epochs: int
    micro_batch_size: int | str | None
    max_micro_batch_size: int | str | None
    few_shapes: str | None
    device: str | None
    channels_last: bool | None
    compile: bool
    cuda_graphs: bool
    cudnn_benchmark: bool
    checkpoint_updates: int | None
    checkpoint_minutes: float | None
    save_minutes: float
    measure_every: int | None
    log_with: list[str] | str
    progress: bool
    verbose: bool

    # The plan
    method: str | None
    batch_schedule: Mapping[Any, Any] | str | None
    rescale: bool
    tokens_per_sample: float | None
    power: float
    batch_power: float
    variance: float | str | None
    grad_norm: float | None
    max_batch_size: int | str | None
    batch_boost: float
    batch_multiple: int | None
    stages: int | None
    nu: float | None
    variant: str
    noise_model: str | None
    target_shape: Sequence[float] | str | None
    batch_shape: Sequence[float] | str | None
    hold: float
    ramp: float

    # The data
    dataset_config: str | None
    dataset_revision: str | None
    input_key: str | None
    target_key: str | None
    train_split: str | None
    val_split: str | None
    holdout: float | None
    train_num_samples: int | None
    val_num_samples: int | None
    img_size: int | None
    augment: str | None
    crop_scale: float
    aa: str | None
    reprob: float
    remode: str
    recount: int
    data_path: str
    workers: int


def documents_settings(function: _Function) -> _Function:
    """Append every setting to the function's docstring, with the text that `--help` has for its flag."""
    plan = [field for field in fields(IGOConfig) if field.name in PLAN_SETTING_NAMES]
    entries = [
        textwrap.fill(
            f"{field.name}: {help_of(field)}", 100, initial_indent=" " * 4, subsequent_indent=" " * 8
        )
        for field in (*fields(TrainSettings), *plan, *fields(DataSettings))
    ]
    function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Keyword Args:", *entries])
    return function
