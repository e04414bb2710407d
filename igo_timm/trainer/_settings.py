"""A run's settings. They are checked with the standard library alone, before anything is loaded."""

import json
import os
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from igo_timm._checks import check_choice, check_names, check_number, check_whole, setting
from igo_timm._errors import IGOError, quoted
from igo_timm.plan._config import (
    FOLLOWING_METHODS,
    MAX_STAGES,
    PLAN_SETTING_NAMES,
    IGOConfig,
    RunKind,
    with_settings,
)
from igo_timm.plan._make_plan import make_plan
from igo_timm.plan._noise import PLAN_SCHEDULERS, split_optimizer_name, trades_by_default
from igo_timm.trainer._defaults import default_rate, names_weights
from igo_timm.trainer.data._settings import HUB_SETTINGS, DataSettings

DEFAULT_MODEL = "resnet18_cifar"
PRECISIONS = ("auto", "fp32", "bf16", "fp16")
SCORING_DATA_SETTINGS = (*HUB_SETTINGS, "input_key", "target_key", "val_split", "val_num_samples", "workers")
MIXING_OPTIONS = ("mixup_prob", "mixup_switch_prob", "mixup_mode", "mixup_off_epoch")
FEW_SHAPES_GROWTH = 8  # Each doubling is one more shape, and late ones gain little.
# Without a plan these would do nothing. The other plan settings still shape the optimizer or the logged δ.
_NEED_A_PLAN = (
    "method",
    "power",
    "batch_power",
    "max_batch_size",
    "batch_boost",
    "stages",
    "target_shape",
    "batch_shape",
)
# Settings, the types that they take, and how an error names those types.
_KINDS: tuple[tuple[tuple[str, ...], Any, str], ...] = (
    (("opt",), str, "a timm name"),
    (("sched",), str | None, "a timm name"),
    (("model_kwargs", "opt_kwargs", "sched_kwargs"), dict, "a dictionary"),
    (("device",), str | None, "a name such as cpu or cuda:1"),
    (("log_with",), list | tuple, "a list of trackers"),
    (("cutmix_minmax",), list | tuple, "a list of two numbers"),
    (("init_from",), str | os.PathLike | None, "a run folder"),
)
_SHARE = {"at_least": 0, "below": 1}
# A check, its bounds, and the settings that must pass it.
_BOUNDS: tuple[tuple[Any, dict[str, int], tuple[str, ...]], ...] = (
    (check_number, {"above": 0}, ("lr", "clip_grad", "stop_grad_norm", "checkpoint_minutes")),
    (check_number, {"above": 0, "at_most": 1}, ("layer_decay",)),
    (check_number, {"at_least": 0}, ("weight_decay", "mixup", "cutmix", "save_minutes")),
    (check_number, _SHARE, ("momentum", "smoothing", "drop", "drop_path", "model_ema_decay")),
    (check_number, {"at_least": 0, "at_most": 1}, ("mixup_prob", "mixup_switch_prob")),
    (check_whole, {}, ("batch_size", "checkpoint_updates", "measure_every")),
    (check_whole, {"at_least": 0}, ("stop_after_epochs", "mixup_off_epoch")),
    (check_whole, {"at_most": MAX_STAGES}, ("epochs",)),
    (check_whole, {"at_least": 0, "at_most": 2**63 - 1}, ("seed",)),
)


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    """The settings of a run other than those of its data and its plan. Each field is also a flag."""

    pretrained: bool = setting(
        False,
        "Start from the model's trained weights and preprocessing. Default: on if --model names weights.",
    )
    init_from: str | None = setting(
        None, "Start a new run from this run's weights, with its settings as the defaults."
    )
    freeze_backbone: bool = setting(False, "Train the classifier alone.")
    drop: float = setting(0.0, "The model's dropout rate.")
    drop_path: float | None = setting(None, "The model's rate of stochastic depth.")
    model_kwargs: dict[str, Any] = setting({}, "More arguments for timm.create_model.")
    opt: str = setting(
        "igo_shb",
        "Any timm optimizer. igo_shb, igo_qhm and igo_nshb follow a plan; any other igo_NAME trades.",
    )
    opt_kwargs: dict[str, Any] = setting({}, "More arguments for timm's create_optimizer_v2.")
    sched: str | None = setting(None, "igo puts any optimizer under the plan; or a timm schedule.")
    sched_kwargs: dict[str, Any] = setting({}, "More arguments for timm's create_scheduler_v2.")
    lr: float = setting(
        None,
        "The starting learning rate. Default: 0.1 for the SGD family, 1e-3 for Adam's and 1e-4 for Lion; "
        "a tenth of that from trained weights.",
    )
    momentum: float = setting(0.9, "The starting momentum.")
    weight_decay: float = setting(0.0, "Weight decay; as in timm, not on biases and norms.")
    layer_decay: float | None = setting(None, "Each layer's rate is this times the next one's.")
    batch_size: int = setting(256, "The starting batch of one update, over all processes.")
    epochs: int = setting(200, "The run's length.")
    warmup_epochs: float = setting(0.0, "The length of a linear warm-up.")
    clip_grad: float | None = setting(None, "Clip each update's gradient to this norm.")
    smoothing: float = setting(0.0, "Label smoothing.")
    mixup: float = setting(0.0, "Mixup's alpha; 0 leaves it off.")
    cutmix: float = setting(0.0, "CutMix's alpha; 0 leaves it off.")
    cutmix_minmax: list[float] = setting([], "CutMix, with a patch whose sides lie between these two shares.")
    mixup_prob: float = setting(1.0, "The probability of mixing.")
    mixup_switch_prob: float = setting(0.5, "The probability of CutMix, where both are on.")
    mixup_mode: str = setting("batch", "What gets a mixture of its own: batch, pair or elem.")
    mixup_off_epoch: int = setting(0, "Stop mixing after this many epochs; 0 never stops.")
    model_ema: bool = setting(False, "Keep a moving average of the weights, and score and save that.")
    model_ema_decay: float = setting(0.9998, "The average's decay for each starting batch of samples.")
    model_ema_warmup: bool = setting(
        False, "Let that decay rise from 0, as timm does. Default: on, unless the decay is given."
    )
    seed: int = setting(0, "Decides the starting weights, the order, the augmentation and dropout.")
    precision: str = setting("auto", "fp32, bf16, fp16, or auto: bf16 where the device is fast at it.")
    stop_grad_norm: float | None = setting(
        None, "Stop once the running mean of the updates' gradient norms is at most this."
    )
    stop_after_epochs: int = setting(11, "Epochs during which stop_grad_norm is not tested.")
    micro_batch_size: int | str | None = setting(
        None,
        "The most samples that a process holds at a time, or auto. Default: its share of the starting batch.",
        changes_run=False,
    )
    max_micro_batch_size: int | str | None = setting(
        None,
        "Let the micro-batch grow with the batch, up to this size, or auto: what fits.",
        changes_run=False,
    )
    few_shapes: str | None = setting(
        None,
        "Round the batches and grow the micro-batch, for few and large passes: always, never, or auto: on a "
        "GPU. Default: auto under the trade, else never.",
    )
    device: str | None = setting(
        None, "cpu, cuda, cuda:1 and so on. Default: the accelerator, if there is one.", changes_run=False
    )
    channels_last: bool | None = setting(
        None, "The channels-last layout. Default: on for timm's models.", changes_run=False
    )
    compile: bool = setting(False, "Compile the model with torch.compile.", changes_run=False)
    cuda_graphs: bool = setting(False, "With compile, replay CUDA graphs.", changes_run=False)
    cudnn_benchmark: bool = setting(False, "Let cuDNN time its kernels for each shape.", changes_run=False)
    checkpoint_updates: int | None = setting(None, "Also save every N updates.", changes_run=False)
    checkpoint_minutes: float | None = setting(None, "Also save every N minutes.", changes_run=False)
    save_minutes: float = setting(
        0.0, "Save after an epoch only if N minutes have passed since one was saved.", changes_run=False
    )
    measure_every: int | None = setting(None, "Log the gradient noise every N epochs.", changes_run=False)
    log_with: list[str] = setting([], "Accelerate's trackers, such as tensorboard.", changes_run=False)
    progress: bool = setting(True, "Draw a progress bar.", changes_run=False)
    verbose: bool = setting(False, "Also log the plan's table, momentum and delta.", changes_run=False)

    def __post_init__(self) -> None:
        if isinstance(self.log_with, str):
            object.__setattr__(self, "log_with", [self.log_with])
        for names, kind, words in _KINDS:
            for name in names:
                if not isinstance(getattr(self, name), kind):
                    raise IGOError(f"{name} must be {words}, not {quoted(getattr(self, name))}")
        for field in fields(self):
            if field.type in (bool, bool | None) and isinstance(value := getattr(self, field.name), str):
                raise IGOError(f"{field.name} must be true or false, not the text {quoted(value)}")
        if self.init_from is not None:
            object.__setattr__(self, "init_from", str(Path(self.init_from).expanduser().resolve()))
        if self.lr is None:
            object.__setattr__(self, "lr", default_rate(vars(self)))
        for check, bounds, names in _BOUNDS:
            for name in names:
                is_optional = getattr(TrainSettings, name) is None
                if getattr(self, name) is not None or not is_optional:
                    check(name, getattr(self, name), **bounds)
        check_number("warmup_epochs", self.warmup_epochs, at_least=0, at_most=self.epochs)
        check_choice("precision", self.precision, PRECISIONS)
        self._check_regularisers()
        self._check_passes()
        if self.cuda_graphs and not self.compile:
            raise IGOError("cuda_graphs needs compile")
        if self.sched_kwargs and not self.follows_timm_schedule:
            raise IGOError("sched_kwargs are for timm's own schedules, such as --sched cosine")
        steps_on_epochs = self.follows_timm_schedule and self.sched_kwargs.get("step_on_epochs", True)
        if steps_on_epochs and self.warmup_epochs % 1:
            raise IGOError(
                f"warmup_epochs {self.warmup_epochs:g} is not whole, but {self.sched} steps once an epoch; "
                f"add --sched-kwargs step_on_epochs=False"
            )

    def _check_passes(self) -> None:
        """Refuse micro-batch sizes, and a `few_shapes`, that are invalid or contradict each other."""
        for name in ("micro_batch_size", "max_micro_batch_size"):
            if getattr(self, name) not in (None, "auto"):
                check_whole(f"{name}, unless it is auto,", getattr(self, name))
        size, limit = self.micro_batch_size, self.max_micro_batch_size
        if size and limit and "auto" not in (size, limit) and int(limit) < int(size):
            raise IGOError(f"max_micro_batch_size must be at least micro_batch_size, {size}, not {limit}")
        if self.few_shapes is not None:
            check_choice("few_shapes", self.few_shapes, ("auto", "always", "never"))

    def _check_regularisers(self) -> None:
        """Refuse invalid settings of mixup and CutMix, and a dropout or layer decay that is given twice."""
        check_choice("mixup_mode", self.mixup_mode, ("batch", "pair", "elem"))
        for share in self.cutmix_minmax:
            check_number("cutmix_minmax", share, at_least=0, at_most=1)
        if (shares := self.cutmix_minmax) and (len(shares) != 2 or shares[0] >= shares[1]):
            raise IGOError(f"cutmix_minmax must be two rising shares, such as 0.2 0.8, not {shares}")
        for name, key, kwargs in (
            ("drop", "drop_rate", "model_kwargs"),
            ("drop_path", "drop_path_rate", "model_kwargs"),
            ("layer_decay", "layer_decay", "opt_kwargs"),
        ):
            if getattr(self, name) and key in getattr(self, kwargs):
                raise IGOError(f"{name} is given twice: also in {kwargs}, as {key}")

    @property
    def mixes(self) -> bool:
        """Whether mixup or CutMix is on."""
        return bool(self.mixup or self.cutmix or self.cutmix_minmax)

    @property
    def model_arguments(self) -> dict[str, Any]:
        """The keywords for `timm.create_model`: `model_kwargs` and the dropout rates."""
        rates = {"drop_rate": self.drop or None, "drop_path_rate": self.drop_path}
        return {name: rate for name, rate in rates.items() if rate is not None} | self.model_kwargs

    @property
    def follows_plan(self) -> bool:
        """Whether one of the paper's plans sets the learning rate, by `sched` or by the optimizer's name."""
        return self.sched in PLAN_SCHEDULERS or (self.sched is None and split_optimizer_name(self.opt)[1])

    @property
    def follows_timm_schedule(self) -> bool:
        """Whether `sched` names one of timm's own schedules."""
        return self.sched not in (None, "none", *PLAN_SCHEDULERS)


_TRAIN_NAMES = tuple(field.name for field in fields(TrainSettings))
_DATA_NAMES = tuple(field.name for field in fields(DataSettings))
SETTING_NAMES = (*_TRAIN_NAMES, *_DATA_NAMES, *PLAN_SETTING_NAMES)
# A resumed run may differ in these. It checks the data itself, and keeps its data path.
FREE_SETTINGS = frozenset(
    {field.name for field in fields(TrainSettings) if not field.metadata.get("changes_run", True)}
    | {"workers", "data_path"}
)


@dataclass(frozen=True)
class RunSettings:
    """All the checked settings of a run of our trainer, in their groups.

    Attributes:
        model: A timm name, or `module:CLASS` for the caller's own module.
        train: The settings of the training itself.
        data: Those of the data.
        igo: Those that decide the batch sizes.
    """

    model: str
    train: TrainSettings
    data: DataSettings
    igo: IGOConfig

    @property
    def trades(self) -> bool:
        """Whether the run trades the decay of its learning rate for a growing batch."""
        return self.igo.kind is RunKind.TRADE

    def flat(self) -> dict[str, Any]:
        """Return every setting in one dictionary, with the values that JSON would give back."""
        plan = {name: getattr(self.igo, name) for name in PLAN_SETTING_NAMES}
        settings = {"model": self.model, **asdict(self.train), **asdict(self.data), **plan}
        return _as_json(settings)


def gather_settings(settings: Mapping[str, Any], igo: IGOConfig | None = None) -> dict[str, Any]:
    """Return `train`'s keywords, with any plan settings in `opt_kwargs` or `igo` moved up among them.

    A setting that is given twice with different values is an error.
    """
    gathered = dict(settings)

    def add(name: str, value: Any, source: str) -> None:
        if gathered.get(name) is not None and _as_json(gathered[name]) != _as_json(value):
            raise IGOError(
                f"{name} is given twice, as {quoted(gathered[name])} and, in {source}, as {quoted(value)}"
            )
        gathered[name] = value

    if isinstance(settings.get("opt_kwargs"), dict):
        opt_kwargs = gathered["opt_kwargs"] = dict(settings["opt_kwargs"])
        for name in PLAN_SETTING_NAMES:
            if name in opt_kwargs:  # That is where timm's script takes them.
                add(name, opt_kwargs.pop(name), "opt_kwargs")
    if igo is not None:
        igo = with_settings(igo)
        igo.refuse_trainer_settings()
        if igo.optimizer is not None or igo.num_samples is not None:
            raise IGOError(
                "train takes the optimizer as opt, and counts the samples itself; leave both out of igo"
            )
        for name, value in asdict(igo).items():
            if value != getattr(IGOConfig, name):
                add(name, value, "igo")
    return gathered


def check_run(model: object = DEFAULT_MODEL, **settings: Any) -> RunSettings:
    """Sort `train`'s keywords into groups, fill in defaults, and refuse what cannot work with any data."""
    check_names(settings, SETTING_NAMES)
    settings = gather_settings(settings)
    train = {name: settings[name] for name in _TRAIN_NAMES if name in settings}
    data = {name: settings[name] for name in _DATA_NAMES if name in settings}
    plan = {name: settings[name] for name in PLAN_SETTING_NAMES if name in settings}
    name = model if isinstance(model, str) else f"module:{type(model).__name__}"
    train.setdefault("pretrained", names_weights(train | {"model": name}))
    train.setdefault("model_ema_warmup", bool(train.get("model_ema")) and "model_ema_decay" not in train)
    settle = _run_under_own_schedule if keeps_schedule(settings) else _run_under_a_method
    run = settle(name, train, data, plan)
    run.flat()  # This refuses a setting that JSON cannot hold.
    return run


def _run_under_own_schedule(
    model: str, train: dict[str, Any], data: dict[str, Any], plan: dict[str, Any]
) -> RunSettings:
    """Complete and check the three groups of settings of a run under the trade or a batch schedule."""
    if plan.get("batch_schedule") is None:
        plan["method"] = plan.get("method") or "trade"
    if (
        plan.get("method") in FOLLOWING_METHODS
        or split_optimizer_name(train.get("opt", TrainSettings.opt))[1]
    ):
        train["sched"] = train.get("sched") or "cosine"  # timm's own default.
    train_settings = TrainSettings(**train)
    _check_own_schedule(train_settings, plan)
    return RunSettings(model, train_settings, DataSettings(**data), IGOConfig(**plan))


def _run_under_a_method(
    model: str, train: dict[str, Any], data: dict[str, Any], plan: dict[str, Any]
) -> RunSettings:
    """Complete and check the three groups of settings of a run under one of the paper's methods.

    An ordinary run at one batch size counts as one under the method `constant`.
    """
    train_settings = TrainSettings(**train)
    if not train_settings.follows_plan:
        _check_unplanned(train_settings, plan)
        plan["method"] = "constant"
    run = RunSettings(model, train_settings, DataSettings(**data), IGOConfig(**plan).resolved())
    _try_plan(run)
    return run


def _try_plan(run: RunSettings) -> None:
    """Make the run's plan without its data, to refuse early the settings that can give none."""
    train = run.train
    config = with_settings(run.igo, optimizer=train.opt, momentum=train.momentum, batch_size=train.batch_size)
    with warnings.catch_warnings(action="ignore"):  # The real plan warns, once the data's size is known.
        make_plan(with_constants(config), lr=train.lr, epochs=train.epochs)


def keeps_schedule(settings: Mapping[str, Any]) -> bool:
    """Tell whether these settings ask for the trade or a written batch schedule, beside timm's schedule."""
    method = settings.get("method") or ("trade" if trades_by_default(str(settings.get("opt"))) else None)
    return method in FOLLOWING_METHODS or settings.get("batch_schedule") is not None


def _check_own_schedule(settings: TrainSettings, plan: Mapping[str, Any]) -> None:
    """Refuse the trade or a written batch schedule where `sched` gives it no schedule to follow."""
    if settings.follows_plan or (
        plan.get("method") in FOLLOWING_METHODS and not settings.follows_timm_schedule
    ):
        raise IGOError(
            f"{'a batch_schedule' if plan.get('batch_schedule') else 'the trade'} follows one of timm's "
            f"schedules, such as --sched cosine, not --sched {settings.sched}; for one of the paper's "
            f"plans, give its --method"
        )


def _check_unplanned(settings: TrainSettings, plan: Mapping[str, Any]) -> None:
    """Refuse, in a run at a fixed batch size, the settings that only a plan would follow."""
    if split_optimizer_name(settings.opt)[1]:
        raise IGOError(
            f"{settings.opt} brings its own schedule and cannot follow --sched {settings.sched}; give "
            f"--sched igo, add --method trade to keep that schedule in fewer updates, "
            f"or use --opt {settings.opt.replace('igo_', '')}"
        )
    unplanned = IGOConfig(method="constant")
    for key in _NEED_A_PLAN:
        if key in plan and plan[key] not in (None, getattr(unplanned, key)):
            raise IGOError(f"{key} needs a plan: add --sched igo or --method trade, or use an igo_ optimizer")


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=_to_json))


def _to_json(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # NumPy's numbers, as a sweep yields them.
        return value.tolist()
    raise IGOError(f"a run's settings are stored as JSON, which cannot hold {quoted(value)}")


def with_constants(config: IGOConfig, measured: Mapping[str, Any] | None = None) -> IGOConfig:
    """Replace `variance="auto"` by the measured C² and K.

    Until they are measured, the paper's constants stand in, so that the other settings can be checked.
    """
    if config.variance != "auto":
        return config
    if config.noise_model not in (None, "paper"):
        raise IGOError(
            f"variance=auto measures constants that noise_model={config.noise_model} does not use; "
            f"leave it out, or watch the noise with --measure-every"
        )
    if not measured:
        return with_settings(config, variance=None, grad_norm=None)
    return with_settings(config, variance=measured["variance"], grad_norm=measured["grad_norm"])
