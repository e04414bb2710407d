"""Chooses the rows to train on and those to evaluate on, and holds some out where need be."""

import logging
import warnings
from collections.abc import Mapping
from typing import NamedTuple

import datasets
import numpy as np

from igo_timm._errors import IGOError
from igo_timm._order import Purpose, sample_draws
from igo_timm.trainer.data._samples import (
    NO_LABEL,
    Samples,
    image_column,
    label_column,
    read_labels,
    refuse_minus_one,
)
from igo_timm.trainer.data._settings import (
    DEFAULT_HOLDOUT,
    READS_AS_TYPED,
    DataInfo,
    DataSettings,
    reading_version,
)
from igo_timm.trainer.data._split_names import find_split, named_split, split_role

_logger = logging.getLogger(__name__)
_SELECTION_SEED = 0  # Not the run's, so that runs of different seeds train and score on the same samples.


class Selection(NamedTuple):
    """The samples to train on and to evaluate on.

    If the latter were `held_out` of the training split, they are those whose keys are up to `holdout_limit`.
    """

    train: Samples
    eval: Samples
    held_out: bool = False
    holdout_limit: float | None = None


def select_for_training(
    splits: Mapping[str, datasets.Dataset],
    settings: DataSettings,
    stored: DataInfo | None = None,
    source: DataInfo | None = None,
) -> Selection:
    """Choose the training and evaluation samples. Without an evaluation split, hold some out."""
    name = _train_name(splits, settings)
    if name is None:
        raise IGOError(f"None of the splits {list(splits)} is named for training; give --train-split.")
    reader = _Reader(splits, settings, name, stored)
    train = reader.require(name)
    evaluation = None if settings.holdout else reader.evaluation(besides=name)
    if evaluation is not None:
        if source is not None and (
            _trained_on_some(source, evaluation, train) or _ignored_split_column(source, splits[name], train)
        ):
            _object_to_scoring(evaluation.split, settings)
        return _limited(train, evaluation, settings)
    if len(train) < 2:
        raise IGOError(f"The split {name!r} has one labelled row, too few to hold any out for evaluation.")
    if stored is not None:
        return _hold_out(train, settings, stored.holdout_limit)
    limit = max(settings.holdout or DEFAULT_HOLDOUT, float(train.keys.min()))  # At least one image.
    if limit >= train.keys.max():
        raise IGOError(f"Holding out leaves nothing of the split {name!r}; add images or lower --holdout.")
    if source is not None and _may_have_trained_on(source, train, limit):
        # It is safe to hold out the very part that the source held out.
        sources_own = _hold_out(train, settings, None)
        if source.held_out and sources_own.eval.fingerprint() == source.eval_fingerprint:
            return sources_own
        raise IGOError(
            "The starting weights may have trained on images that this run would hold out, which would "
            "inflate the score. Keep their run's data and --holdout, or put images that they never saw in "
            "an evaluation split, such as a folder val/."
        )
    return _hold_out(train, settings, limit)


def _may_have_trained_on(run: DataInfo, samples: Samples, limit: float) -> bool:
    """Tell whether `run` may have trained on any of the samples that a holdout up to `limit` would take.

    A sample is held out if its key, a hash of its file from 0 to 1, is at most `limit`.
    """
    if np.isin([key for key in run.earlier_keys if key <= limit], samples.keys).any():
        return True
    if not run.trained_keys:  # An earlier release kept nothing to know its images by.
        return not set(run.class_names).isdisjoint(samples.labels.present())
    return limit > (run.holdout_limit or 0) and bool(np.isin(run.trained_keys, samples.keys).any())


def _trained_on_some(run: DataInfo, evaluation: Samples, train: Samples | None) -> bool:
    """Tell whether an image that `run` remembers training on is now in the evaluation split.

    One that is in the training split too does not count: many public data sets have a few duplicates.
    """
    remembered = [*run.trained_keys, *run.earlier_keys]
    found = set(remembered).intersection(evaluation.keys.tolist()) if remembered else set()
    if found and train is not None:
        found -= set(train.keys.tolist())
    return bool(found)


def _ignored_split_column(run: DataInfo, rows: datasets.Dataset, train: Samples) -> bool:
    """Tell whether `run` trained on this data's evaluation rows, as its release ignored the column `split`.

    The few images that a run remembers may all miss a small evaluation split, so this goes by the counts.
    """
    if run.reading_version >= READS_AS_TYPED or not run.held_out:
        return False
    has_column = any(name.strip().casefold() == "split" for name in rows.column_names)
    had_more_rows = run.train_samples + run.eval_samples > len(train)
    return has_column and had_more_rows and _may_have_trained_on(run, train, 1)


def _object_to_scoring(name: str, settings: DataSettings) -> None:
    """Refuse to score a split that the weights trained on, or only warn if the user has asked for it."""
    problem = f"The weights have trained on images of the split {name!r}, which inflates its score."
    if settings.val_split is None:
        raise IGOError(
            f"{problem} Use weights that never saw them, or to score them all the same, give "
            f"--val-split {name}."
        )
    warnings.warn(problem, stacklevel=2)


def select_for_scoring(
    splits: Mapping[str, datasets.Dataset], settings: DataSettings, stored: DataInfo
) -> Selection:
    """Choose what to score a run on: its held-out part, or else the evaluation split, or the only split."""
    try:
        name = _train_name(splits, settings)
    except IGOError:  # Other data than the run's need not have its training split.
        name = None
    reader = _Reader(splits, settings, name or next(iter(splits)), stored)
    train = None if name is None else reader.read(name)
    scores_own_holdout = stored.held_out and settings.val_split is None
    if scores_own_holdout and train is not None and len(train) > 1:
        selection = _hold_out(train, settings, stored.holdout_limit)
        if selection.eval and selection.train.fingerprint() == stored.fingerprint:
            return selection
    evaluation = reader.evaluation(besides=name)
    if evaluation is None:
        if len(splits) > 1:
            raise IGOError(f"No labelled split in {list(splits)} is for evaluation; give --val-split.")
        evaluation = train or reader.require(*splits)
        can_tell = settings.val_split is None and (stored.held_out or stored.trained_keys)
        if can_tell and _may_have_trained_on(stored, evaluation, 1):
            evaluation = _never_trained_on(stored, evaluation)
    selection = _limited(train or evaluation[np.arange(0)], evaluation, settings)
    is_other_data = selection.eval.fingerprint() != stored.eval_fingerprint
    if is_other_data and settings.val_split is None and _trained_on_some(stored, evaluation, train):
        _object_to_scoring(evaluation.split, settings)
    return selection


def _never_trained_on(run: DataInfo, samples: Samples) -> Samples:
    """Return those of the samples that the run cannot have trained on, as it would have held them out.

    This is for the run's own data, after images were added or removed. A run that stored no hashes gets all
    the samples, with a warning.
    """
    if not run.trained_keys:
        _logger.warning(
            "This is not the data that the run held a part out of, so all of the split %r is scored. "
            "Any image in it that the run trained on inflates the score.",
            samples.split,
        )
        return samples
    unseen = samples[samples.keys <= (run.holdout_limit or 0)]
    if not unseen or _may_have_trained_on(run, unseen, run.holdout_limit or 0):
        raise IGOError(
            f"The run trained on images of the split {samples.split!r}; to score them all the same, "
            f"give --val-split {samples.split}."
        )
    _logger.info("The run trained on some of these images, so only the held-out part is scored.")
    return unseen


def _train_name(splits: Mapping[str, datasets.Dataset], settings: DataSettings) -> str | None:
    """Return the name of the split to train on, or None if no split is named for that."""
    if settings.train_split is not None:
        return named_split(splits, settings.train_split, "--train-split")
    first = next(iter(splits))
    if len(splits) == 1 and split_role(first) is None:
        return first
    return find_split(splits, "train", "--train-split")


class _Reader:
    """Reads the labelled rows of any split, from the columns that it finds in the split `columns_from`."""

    def __init__(
        self,
        splits: Mapping[str, datasets.Dataset],
        settings: DataSettings,
        columns_from: str,
        stored: DataInfo | None,
    ) -> None:
        self._splits = splits
        self._reading = reading_version(stored)
        self._val_split = settings.val_split
        self._input_key = image_column(splits[columns_from], settings.input_key)
        self._target_key = label_column(splits[columns_from], settings.target_key)

    def read(self, name: str) -> Samples:
        """Return a split's labelled rows, and warn of the others."""
        split = self._splits[name]
        if self._reading >= READS_AS_TYPED:
            refuse_minus_one(split, self._target_key, name)
        labels = read_labels(split, self._target_key)
        images = split.select_columns([image_column(split, self._input_key)]).with_format("arrow")
        labelled = labels.codes != NO_LABEL
        if not labelled.all():
            row = int(labelled.argmin())
            cell = images[row].column(0)[0].as_py()
            first = repr(cell["path"]) if isinstance(cell, dict) and cell.get("path") else f"row {row}"
            warnings.warn(
                f"Leaving out {(~labelled).sum()} of the {len(split)} rows of the split {name!r}: "
                f"they have no label. The first is {first}.",
                stacklevel=2,
            )
        return Samples(name, images, np.arange(len(split)), labels)[labelled]

    def require(self, name: str) -> Samples:
        """Return a split's labelled rows, and refuse a split that has none."""
        samples = self.read(name)
        if not samples:
            raise IGOError(f"No row of the split {name!r} has a label in the column {self._target_key!r}.")
        return samples

    def evaluation(self, besides: str | None) -> Samples | None:
        """Return the rows of `--val-split`, or else of a labelled validation or test split, or None."""
        if self._val_split is not None:
            name = named_split(self._splits, self._val_split, "--val-split")
            if name == besides:
                warnings.warn(f"The split {name!r} serves both training and evaluation.", stacklevel=2)
            return self.require(name)
        others = [name for name in self._splits if name != besides]
        for role in ("validation", "test"):
            found = find_split(others, role, "--val-split")
            if found is not None and (samples := self.read(found)):  # Test labels are often withheld.
                return samples
        return None


def _hold_out(samples: Samples, settings: DataSettings, limit: float | None) -> Selection:
    """Hold out for evaluation the samples whose keys are up to `limit`.

    A run that was stored without a limit chose them by their positions, and still does.
    """
    if limit is None:
        count = min(max(round(len(samples) * (settings.holdout or DEFAULT_HOLDOUT)), 1), len(samples) - 1)
        chosen = _stratified(samples, count)
    else:
        chosen = samples.keys <= limit
    return _limited(samples[~chosen], samples[chosen], settings)._replace(held_out=True, holdout_limit=limit)


def _limited(train: Samples, evaluation: Samples, settings: DataSettings) -> Selection:
    """Cut both parts down to `--train-num-samples` and `--val-num-samples`."""

    def limit(samples: Samples, count: int | None) -> Samples:
        return samples if count is None else samples[_stratified(samples, count)]

    return Selection(limit(train, settings.train_num_samples), limit(evaluation, settings.val_num_samples))


def _stratified(samples: Samples, count: int) -> np.ndarray:
    """Return a mask of `count` random samples, in which each class has about its share."""
    codes = samples.labels.codes
    draws = sample_draws(len(codes), _SELECTION_SEED, 0, Purpose.SELECTION)
    by_class = np.lexsort((draws, codes))
    sizes = np.bincount(codes)
    sorted_codes = codes[by_class]
    rank_in_class = np.arange(len(codes)) - (sizes.cumsum() - sizes)[sorted_codes]
    quantile = (rank_in_class + 0.5) / sizes[sorted_codes]
    chosen = np.zeros(len(codes), dtype=bool)
    chosen[by_class[np.lexsort((draws[by_class], quantile))[:count]]] = True
    return chosen
