"""What a user can say about the data. Needs the standard library only, so that `--help` stays quick."""

from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from igo_timm._errors import IGOError

DEFAULT_DATASET = "uoft-cs/cifar100"
DEFAULT_HOLDOUT = 0.1
AUGMENTS = ("paper", "crop_flip", "none", "imagenet")
DATA_PATHS = ("auto", "memory", "disk")
MAX_IMG_SIZE = 4096


def _setting(text: str, default: Any = None) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass(frozen=True)
class DataSettings:
    """How to read a data set. A field left at `None` follows the data.

    >>> DataSettings(holdout=1.5)
    Traceback (most recent call last):
    igo_timm._errors.IGOError: --holdout must be a fraction above 0 and below 1, not 1.5.
    """

    input_key: str | None = _setting("column that holds the images (default: the only image column)")
    target_key: str | None = _setting("column that holds the labels (default: label, then fine_label)")
    train_split: str | None = _setting("split to train on (default: train)")
    val_split: str | None = _setting("split to evaluate on (default: validation, then test)")
    holdout: float | None = _setting(
        "evaluate on this fraction of the training split, held out from training "
        f"(default: {DEFAULT_HOLDOUT} where there is no evaluation split)"
    )
    train_num_samples: int | None = _setting("train on a fixed subset of this size")
    val_num_samples: int | None = _setting("evaluate on a fixed subset of this size")
    img_size: int | None = _setting(
        "side of the model's input (default: that of small images, or the model's)"
    )
    augment: str | None = _setting(f"{', '.join(AUGMENTS)} (default: paper for small inputs, else imagenet)")
    data_path: str = _setting(
        "memory keeps decoded images on the device, disk reads them, auto picks", "auto"
    )
    workers: int = _setting("loader processes that read images from disk, for each training process", 2)

    def __post_init__(self) -> None:
        for name in ("input_key", "target_key", "train_split", "val_split"):
            value = getattr(self, name)
            self._require(name, value is None or (isinstance(value, str) and value != ""), "a name")
        for name in ("train_num_samples", "val_num_samples", "img_size"):
            if getattr(self, name) is not None:
                self._require_whole(name, minimum=1)
        self._require_whole("workers", minimum=0)
        self._require("img_size", (self.img_size or 0) <= MAX_IMG_SIZE, f"at most {MAX_IMG_SIZE}")
        self._require("augment", self.augment in (None, *AUGMENTS), f"one of {', '.join(AUGMENTS)}")
        self._require("data_path", self.data_path in DATA_PATHS, f"one of {', '.join(DATA_PATHS)}")
        if self.holdout is not None:
            is_fraction = isinstance(self.holdout, Real) and 0 < float(self.holdout) < 1
            self._require("holdout", is_fraction, "a fraction above 0 and below 1")
            object.__setattr__(self, "holdout", float(self.holdout))
            if self.val_split is not None:
                raise IGOError("--holdout and --val-split both choose the evaluation data; give only one.")
        if self.augment == "imagenet" and self.data_path == "memory":
            raise IGOError(
                "--augment imagenet crops the original images, so --data-path must be disk or auto."
            )

    def _require(self, name: str, holds: bool, allowed: str) -> None:
        if not holds:
            raise IGOError(f"--{name.replace('_', '-')} must be {allowed}, not {getattr(self, name)!r}.")

    def _require_whole(self, name: str, minimum: int) -> None:
        value = getattr(self, name)
        is_whole = isinstance(value, Integral) and not isinstance(value, bool)
        self._require(name, is_whole and value >= minimum, f"a whole number of at least {minimum}")
        object.__setattr__(self, name, int(value))  # A NumPy integer is not JSON.
