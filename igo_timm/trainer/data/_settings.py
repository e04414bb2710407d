"""Defines the settings for the data, and what a run records of its data. It imports nothing slow."""

from dataclasses import dataclass, field

from igo_timm._checks import check_choice, check_number, check_whole, flag_of, setting
from igo_timm._errors import IGOError, quoted

DEFAULT_DATASET = "uoft-cs/cifar100"
DEFAULT_HOLDOUT = 0.1
FOLDER_LABELS = "folders"  # The `target_key` that says that the class folders' names are the labels.
AUGMENTS = ("paper", "crop_flip", "none", "imagenet")
ERASING_MODES = ("pixel", "rand", "const")
DATA_PATHS = ("auto", "memory", "disk")
HUB_SETTINGS = ("dataset_config", "dataset_revision")
MAX_IMG_SIZE = 4096

# The versions of the rules for reading data. A run keeps its own, and so its classes and splits.
# Under version 0, tables beside the images are ignored, and doubtful data gets only a warning.
READS_TABLES = 1  # Tables count, but pandas guesses their types, and the names of columns must match exactly.
READS_AS_TYPED = 2  # Labels stay text, no row is dropped in doubt, and a column `Split` counts in any data.


@dataclass(frozen=True)
class DataSettings:
    """The user's settings for reading and augmenting a data set. A field left at `None` follows the data."""

    dataset_config: str | None = setting(None, "a Hub data set's config name (default: its default config)")
    dataset_revision: str | None = setting(None, "a Hub data set's branch, tag or commit (default: main)")
    input_key: str | None = setting(None, "column that holds the images (default: the only image column)")
    target_key: str | None = setting(
        None,
        f"column that holds the labels (default: label, then fine_label), or {FOLDER_LABELS} for the class "
        "folders' names whatever else the folder holds",
    )
    train_split: str | None = setting(None, "split to train on (default: train)")
    val_split: str | None = setting(None, "split to evaluate on (default: validation, then test)")
    holdout: float | None = setting(
        None,
        "evaluate on about this fraction of the training split, held out from training "
        f"(default: {DEFAULT_HOLDOUT} where there is no evaluation split)",
    )
    train_num_samples: int | None = setting(None, "train on a fixed subset of this size")
    val_num_samples: int | None = setting(None, "evaluate on a fixed subset of this size")
    img_size: int | None = setting(
        None, "side of the model's input (default: that of small images, or the model's)"
    )
    augment: str | None = setting(
        None, f"{', '.join(AUGMENTS)} (default: paper for small inputs, else imagenet)"
    )
    crop_scale: float = setting(0.08, "under imagenet, the least part of an image's area that a crop keeps")
    aa: str | None = setting(None, "timm's AutoAugment or RandAugment policy, such as rand-m9-mstd0.5-inc1")
    reprob: float = setting(0.0, "probability of random erasing")
    remode: str = setting("pixel", f"what fills an erased patch: {', '.join(ERASING_MODES)}")
    recount: int = setting(1, "the most patches that are erased in one image")
    data_path: str = setting("auto", "memory keeps decoded images on the device, disk reads them, auto picks")
    workers: int = setting(2, "loader processes that read images from disk, for each training process")

    def __post_init__(self) -> None:
        for name in (*HUB_SETTINGS, "input_key", "target_key", "train_split", "val_split", "aa"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, str) and value):
                raise IGOError(f"{flag_of(name)} must be a name, not {quoted(value)}")
        for name in ("train_num_samples", "val_num_samples", "img_size"):
            if getattr(self, name) is not None:
                check_whole(flag_of(name), getattr(self, name), at_most={"img_size": MAX_IMG_SIZE}.get(name))
                object.__setattr__(self, name, int(getattr(self, name)))  # A NumPy number is not JSON.
        check_whole("--workers", self.workers, at_least=0)
        object.__setattr__(self, "workers", int(self.workers))
        check_choice("--data-path", self.data_path, DATA_PATHS)
        if self.augment is not None:
            check_choice("--augment", self.augment, AUGMENTS)
        if self.data_path == "memory" and (self.aa or self.augment == "imagenet"):
            raise IGOError("--aa and --augment imagenet run in workers, so --data-path must be disk or auto.")
        check_number("--crop-scale", self.crop_scale, above=0, at_most=1)
        check_number("--reprob", self.reprob, at_least=0, at_most=1)
        check_choice("--remode", self.remode, ERASING_MODES)
        check_whole("--recount", self.recount, at_most=100)
        if self.holdout is not None:
            check_number("--holdout", self.holdout, above=0, below=1)
            object.__setattr__(self, "holdout", float(self.holdout))
            if self.val_split is not None:
                raise IGOError("--holdout and --val-split both choose the evaluation data; give only one.")


@dataclass(frozen=True)
class DataInfo:
    """The label map and preprocessing of a run. Every field is JSON, and a new one needs a default."""

    class_names: list[str]
    in_chans: int
    input_size: list[int]  # height, width
    mean: list[float]
    std: list[float]
    crop_pct: float
    interpolation: str
    augment: str
    data_path: str
    train_samples: int = 0
    eval_samples: int = 0
    fingerprint: str = ""  # Of the training images and labels, wherever they lie.
    crop_mode: str = "center"
    held_out: bool = False  # Whether the evaluation samples were taken from the training split.
    eval_fingerprint: str = ""
    # A new run sets the rest. The defaults are how earlier releases read data, so their runs stay the same.
    reading_version: int = 0  # See `READS_TABLES` and `READS_AS_TYPED`.
    holdout_limit: float | None = None  # Images whose `keys` are up to this are held out. None: by position.
    trained_keys: list[float] = field(default_factory=list)  # A few, by which to know the images again.
    earlier_keys: list[float] = field(default_factory=list)  # Those of the runs whose weights it began from.
    blend_alpha: bool = False  # Whether a transparent image is laid on a ground, or only loses its alpha.
    pixel_ranges: dict[str, list[float]] = field(  # Black and white, for Pillow's modes of over 8 bits.
        default_factory=lambda: {"I;16": [0, 65535], "I": [0, 255], "F": [0, 255]}
    )


def reading_version(stored: DataInfo | None) -> int:
    """Return the version of the rules by which to read data: a stored run's own, or else the newest."""
    return READS_AS_TYPED if stored is None else stored.reading_version
