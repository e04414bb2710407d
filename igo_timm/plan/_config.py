"""`IGOConfig`, which holds and checks the settings that decide a run's batch sizes."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from igo_timm._checks import check_choice, check_names, check_number, check_whole, setting
from igo_timm._errors import IGOError
from igo_timm.plan._noise import VARIANTS
from igo_timm.plan._shapes import read_shape
from igo_timm.plan._sizes import read_size_setting, size_in_samples
from igo_timm.plan._written import normalise_schedule

PAPER_METHODS = ("constant", "lr", "momentum", "lr_batch", "momentum_batch", "lr_momentum", "batch")
FOLLOWING_METHODS = ("trade",)  # These keep the user's learning-rate schedule, and follow it.
METHODS = (*PAPER_METHODS, *FOLLOWING_METHODS)
NOISE_MODELS = ("paper", "temperature")
DEFAULT_METHOD = "lr_batch"
DEFAULT_GROWTH = 4  # The trade's cap, in starting batches.
MAX_STAGES = 100_000
# Settings that only shape a plan. Under the user's own learning-rate schedule they are refused.
_PAPER_ONLY = ("power", "batch_power", "stages", "target_shape", "batch_shape", "hold", "ramp")


class RunKind(enum.Enum):
    """The three kinds of run, which differ in where their batch sizes and learning rates come from.

    Attributes:
        PLAN: One of the paper's methods decides both.
        TRADE: The rates are the user's, and the batch sizes follow from a forecast of them.
        WRITTEN: The rates are the user's, and the batch sizes are those of `batch_schedule`.
    """

    PLAN = enum.auto()
    TRADE = enum.auto()
    WRITTEN = enum.auto()


@dataclass(frozen=True, kw_only=True)
class IGOConfig:
    """The settings that choose a run's batch sizes.

    There are three kinds of run. Under `method="trade"` you keep your learning-rate schedule, and the batch
    grows where the rate falls. Under a `batch_schedule` you keep it too, and write the batch sizes yourself.
    Any other `method` is one of the paper's, whose plan of rates, momenta and batch sizes replaces your
    schedule. A setting that belongs to another kind of run is refused.

    Args:
        method: `"trade"`, or one of the paper's: `constant`, `lr`, `momentum`, `lr_batch` (the default),
            `momentum_batch`, `lr_momentum` or `batch`.
        batch_schedule: Your own batch sizes, such as `"0:64 2ep:128"` or `"0:1x 50%:..4x"`. `x` counts the
            baseline's batches, and `..` ramps to a size.
        rescale: Whether to rescale each step under a `batch_schedule`, as the trade does.
        tokens_per_sample: With this, a `batch_schedule`'s plain positions count tokens.
        power: p, where the paper's noise falls as r^p, and r is the part of the run that is left.
        batch_power: q, where the paper's batch grows as r^−q.
        variance: C², the variance of one sample's gradient. Default: the paper's, for ResNet18.
        grad_norm: K, the norm of the full gradient. Default: the paper's, for ResNet18.
        max_batch_size: The largest batch, in samples or as in `"8x"`. The trade's default is `"4x"`.
        batch_boost: Under the trade, a factor on the batch from the first sample on, under the same cap.
        batch_multiple: Batch sizes are multiples of this. Default: 1, or one micro-batch, by the loop.
        stages: The number of a plan's stages. Default: one per epoch, and ten or more in all.
        nu: QHM's ν. Default: 0.7.
        variant: Whose QHM it is: `"paper"` or `"ma_yarats"`.
        noise_model: The measure of noise: `"paper"` or `"temperature"`.
        target_shape: How a plan's noise falls: `polynomial`, `cosine`, `hold`, or a list of factors.
        batch_shape: How a plan's batch grows: one of those, or `ramp`.
        hold: The part of the run for which the shape `hold` stays flat.
        ramp: The part of the run over which the shape `ramp` reaches `max_batch_size`.
        batch_size: The starting batch, where no training loop gives it. Default: 256.
        num_samples: The data set's size, where no training loop gives it.
        optimizer: For Trainer: `shb`, `qhm` or `nshb`, in place of its own optimizer.
        momentum: That optimizer's starting momentum. Default: 0.9.
        max_per_device_train_batch_size: For Trainer: the micro-batch grows with the batch, up to this size.

    >>> IGOConfig(method="momentum_batch", max_batch_size=4096).power
    0.9
    """

    method: str | None = setting(
        None,
        f"What lowers the noise: {', '.join(METHODS)}. Default: lr_batch; trade under an `igo_` name that "
        f"trades.",
    )
    # HfArgumentParser reads this and the two shapes as text, given this order in the union.
    batch_schedule: Mapping[Any, Any] | str | None = setting(
        None,
        "Your own batch sizes in place of a method, such as '0:64 2ep:128 10M:..512' or '0:1x 2ep:4x'; "
        "x counts the baseline's batches, and .. ramps to a size.",
    )
    rescale: bool = setting(False, "Under a batch_schedule, rescale each step as the trade does.")
    tokens_per_sample: float | None = setting(
        None, "With this, a batch_schedule's plain positions count tokens."
    )
    power: float = setting(0.9, "p in the target's decay, delta_0 * r^p.")
    batch_power: float = setting(0.747, "q in the batch's growth, b_0 * r^-q.")
    variance: float | str | None = setting(
        None, "C^2, the variance of one sample's gradient, or auto to measure it. Default: the paper's."
    )
    grad_norm: float | None = setting(None, "K, the norm of the full gradient. Default: the paper's.")
    max_batch_size: int | str | None = setting(
        None, "The largest batch, in samples or in starting batches, such as 8x. The trade's default: 4x."
    )
    batch_boost: float = setting(
        1.0, "Under the trade, multiply the batch by this from the first sample on, up to max_batch_size."
    )
    batch_multiple: int | None = setting(
        None, "Batches are multiples of this. Default: 1, or one micro-batch, by the training loop."
    )
    stages: int | None = setting(None, "Number of stages. Default: one per epoch, and 10 or more in all.")
    nu: float | None = setting(None, "QHM's nu. Default: 0.7.")
    variant: str = setting("paper", f"Whose QHM: {', '.join(VARIANTS)}.")
    noise_model: str | None = setting(
        None,
        f"The measure of noise: {', '.join(NOISE_MODELS)}. Default: paper; temperature for a traded SGD.",
    )
    target_shape: Sequence[float] | str | None = setting(
        None, "The target's decay: polynomial (default), cosine, hold, or factors such as 1,0.5,0.1."
    )
    batch_shape: Sequence[float] | str | None = setting(
        None, "The batch's growth: polynomial (default), cosine, hold, ramp, or factors such as 1,2,4."
    )
    hold: float = setting(0.5, "The part of the run for which a hold shape stays flat.")
    ramp: float = setting(0.1, "The part of the run over which a ramp reaches max_batch_size.")
    batch_size: int | None = setting(
        None, "The starting batch, where no training loop gives it. Default: 256."
    )
    num_samples: int | None = setting(None, "The data set's size, where no training loop gives it.")
    optimizer: str | None = setting(None, "For Trainer: shb, qhm or nshb in place of its own optimizer.")
    momentum: float | None = setting(None, "The starting momentum of that optimizer. Default: 0.9.")
    max_per_device_train_batch_size: int | None = setting(
        None, "For Trainer: the micro-batch grows with the batch, up to this size."
    )

    def __post_init__(self) -> None:
        self._read_text()
        check_choice("variant", self.variant, VARIANTS)
        for name, choices in (("method", METHODS), ("noise_model", NOISE_MODELS)):
            if getattr(self, name) is not None:
                check_choice(name, getattr(self, name), choices)
        self._check_kind()
        check_number("batch_boost", self.batch_boost, at_least=1, at_most=1e6)
        if self.batch_boost != 1 and (self.method not in (None, "trade") or self.batch_schedule is not None):
            other = f"method={self.method}" if self.method else "a batch_schedule"
            raise IGOError(f"batch_boost needs method=trade, and this run has {other}")
        check_number("power", self.power, above=0)
        check_number("batch_power", self.batch_power, at_least=0)
        check_number("hold", self.hold, at_least=0, below=1)
        check_number("ramp", self.ramp, above=0, at_most=1)
        if self.variance == "auto":
            if self.grad_norm is not None:
                raise IGOError("variance=auto measures grad_norm too; leave grad_norm out")
        elif self.variance is not None:
            check_number("variance", self.variance, above=0, at_most=1e30)
        if self.grad_norm is not None:
            check_number("grad_norm", self.grad_norm, at_least=0, at_most=1e30)
        if self.nu is not None:
            check_number("nu", self.nu, at_least=0, at_most=1)
        if self.momentum is not None:
            check_number("momentum", self.momentum, at_least=0, below=1)
        if self.stages is not None:
            check_whole("stages", self.stages, at_most=MAX_STAGES)
        for name in ("batch_multiple", "batch_size", "num_samples", "max_per_device_train_batch_size"):
            if getattr(self, name) is not None:
                check_whole(name, getattr(self, name))
        if self.batch_shape is not None and self.method not in (None, "lr_batch", "momentum_batch"):
            raise IGOError(f"batch_shape needs the method lr_batch or momentum_batch, not {self.method}")
        if self.batch_shape == "ramp" and self.max_batch_size is None:
            raise IGOError("batch_shape=ramp needs max_batch_size, the batch at which the ramp ends")

    @property
    def kind(self) -> RunKind:
        """The kind of run that these settings ask for: one of the paper's plans, the trade or a schedule."""
        if self.batch_schedule is not None:
            return RunKind.WRITTEN
        return RunKind.TRADE if self.method == "trade" else RunKind.PLAN

    @property
    def sets_rates(self) -> bool:
        """Whether one of the paper's methods takes the place of the user's learning-rate schedule."""
        return self.kind is RunKind.PLAN

    @property
    def rescales(self) -> bool:
        """Whether each optimizer step is rescaled, so that a larger batch keeps the baseline's noise."""
        return self.rescale or self.kind is RunKind.TRADE

    def with_default_method(self, method: str) -> "IGOConfig":
        """Fill in the `method`, unless the config already names one or has a `batch_schedule`.

        Args:
            method: The method to fall back on.

        Returns:
            A config with that method, or else this one.
        """
        if self.method is not None or self.kind is RunKind.WRITTEN:
            return self
        return replace(self, method=method)

    def resolved(self) -> "IGOConfig":
        """Fill in the default `method` and `noise_model` of a config that asks for one of the paper's plans.

        Returns:
            The completed config. Under the trade or a `batch_schedule`, that is this one.
        """
        if not self.sets_rates:
            return self
        return replace(self.with_default_method(DEFAULT_METHOD), noise_model=self.noise_model or "paper")

    def require_paper_method(self, name: str) -> None:
        """Raise an `IGOError` if the config asks for the trade or a `batch_schedule`.

        Args:
            name: The caller that knows only the paper's methods, as the message names it.
        """
        if not self.sets_rates:
            asked = f"The {self.method}" if self.method else "A batch_schedule"
            raise IGOError(
                f"{name} is for the paper's methods. {asked} "
                f"follows a learning-rate schedule of your own: give that to IGOLoader as schedule=, or use "
                f"IGOTrainer"
            )

    def batch_cap(self, baseline_batch: int) -> int | None:
        """Convert `max_batch_size`, which may be relative as in `"4x"`, to samples.

        Args:
            baseline_batch: The starting batch size.

        Returns:
            The largest batch size, or None if `max_batch_size` was not given.
        """
        if self.max_batch_size is None:
            return None
        return size_in_samples(self.max_batch_size, baseline_batch)

    def refuse_trainer_settings(self) -> None:
        """Raise if the config holds a setting that only the integration with Trainer can follow.

        That integration takes the setting out before it plans, so no checkpoint stores it.
        """
        if self.max_per_device_train_batch_size is not None:
            raise IGOError(
                "max_per_device_train_batch_size is a setting of Transformers' Trainer only; leave it out"
            )

    def _given(self, *names: str) -> list[str]:
        """List those of the named settings whose values are not their defaults."""
        return [name for name in names if getattr(self, name) != getattr(IGOConfig, name)]

    def _check_kind(self) -> None:
        """Refuse settings that belong to another kind of run, and so would do nothing."""
        if self.kind is not RunKind.PLAN:
            # Without rescaling, the noise's constants still shape the δ that is logged.
            constants = ("variance", "grad_norm") if self.rescales else ()
            for name in self._given(*_PAPER_ONLY, *constants):
                raise IGOError(
                    f"{name} is a setting of the paper's methods, and this run follows your schedule"
                )
        if self.kind is RunKind.WRITTEN:
            for name in self._given("method", "max_batch_size"):
                raise IGOError(
                    f"{name}={getattr(self, name)} cannot go with batch_schedule={self.batch_schedule!r}; "
                    f"leave one of them out"
                )
        else:
            for name in self._given("rescale", "tokens_per_sample"):
                raise IGOError(f"{name}={getattr(self, name)} needs a batch_schedule; leave it out")
        if not isinstance(self.rescale, bool):
            raise IGOError(f"rescale must be True or False, not {self.rescale!r}")
        if self.tokens_per_sample is not None:
            check_number("tokens_per_sample", self.tokens_per_sample, at_least=1)

    def _read_text(self) -> None:
        """Parse the values that flags and YAML leave as text, such as the shapes and numbers like 1e-3."""
        if self.batch_schedule is not None:
            object.__setattr__(self, "batch_schedule", normalise_schedule(self.batch_schedule))
        if self.max_batch_size is not None:
            cap = read_size_setting("max_batch_size", self.max_batch_size)
            object.__setattr__(self, "max_batch_size", cap)
        numbers = ("power", "batch_power", "variance", "grad_norm", "nu", "hold", "ramp", "momentum")
        for name in (*numbers, "tokens_per_sample", "batch_boost"):
            value = getattr(self, name)
            if isinstance(value, str) and (name, value) != ("variance", "auto"):
                try:
                    object.__setattr__(self, name, float(value))
                except ValueError:
                    allowed = "a number or auto" if name == "variance" else "a number"
                    raise IGOError(f"{name} must be {allowed}, not {value!r}") from None
        for name, growing in (("target_shape", False), ("batch_shape", True)):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, read_shape(name, getattr(self, name), growing=growing))


SETTING_NAMES = tuple(field.name for field in fields(IGOConfig))
# A training loop supplies these. Our own trainer and commands have other flags for them, or none.
_LOOP_SETTINGS = ("batch_size", "num_samples", "optimizer", "momentum", "max_per_device_train_batch_size")
PLAN_SETTING_NAMES = tuple(name for name in SETTING_NAMES if name not in _LOOP_SETTINGS)


def with_settings(config: IGOConfig | None, /, **settings: Any) -> IGOConfig:
    """Return a copy of `config`, or of the defaults, in which `settings` replace the fields they name."""
    check_names(settings, SETTING_NAMES)
    if config is None:
        return IGOConfig(**settings)
    if not isinstance(config, IGOConfig):
        raise IGOError(f"the plan's settings must be an IGOConfig or keywords, not {config!r}")
    return replace(config, **settings)
