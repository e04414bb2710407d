"""What a run folder records about its data."""

from dataclasses import dataclass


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
    train_samples: int
    eval_samples: int
    fingerprint: str  # Of the training images and labels, wherever they lie.
    crop_mode: str = "center"
    held_out: bool = False  # Whether the evaluation samples were taken from the training split.
    eval_fingerprint: str = ""
