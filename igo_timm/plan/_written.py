"""Parsing a batch schedule that the user wrote, such as "0:64 5%:128 2B:512", and placing it in a run."""

import itertools
import math
import re
import warnings
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

from igo_timm._errors import IGOError
from igo_timm.plan._sizes import parse_size, size_in_samples
from igo_timm.plan._timeline import BatchSchedule, Limits, Timeline

_COUNTS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_EPOCHS = ("ep", "epoch", "epochs")
_ENTRY = re.compile(
    r"(?P<amount>\d+(_\d+)*(\.\d+)?(e\+?\d\d?)?|\.\d+(?:e\+?\d\d?)?)(?P<unit>[a-z%]*)"
    r":(?P<ramp>\.\.)?(?P<size>.+)",
    re.ASCII | re.IGNORECASE,
)
_LONGEST_ENTRY = 60
_RAMP_STEPS = 1000


class Entry(NamedTuple):
    """One entry of a written schedule: from the position `amount` in `unit`, the batch is `size`.

    If it `ramps`, the batch moves there in a straight line from the entry before. `text` is for messages.
    """

    text: str
    amount: Fraction
    unit: str
    ramps: bool
    size: int | str


def normalise_schedule(value: Any) -> str:
    """Check a schedule that came as text, a mapping or a list of either, and return it as uniform text.

    >>> normalise_schedule("0: 64, 10 %:128,"), normalise_schedule({0: 64, 1e9: "..256"})
    ('0:64 10%:128', '0:64 1000000000:..256')
    """
    text = " ".join(_pieces(value))
    text = re.sub(r"(?<=\d)\s+(?=[%a-zA-Z]+\s*:)", "", text)  # Spaces between a position and its unit.
    text = re.sub(r"\s*:\s*", ":", text)
    text = " ".join(text.replace(",", " ").split())
    read_entries(text)
    return text


def _pieces(value: Any) -> Iterator[str]:
    """Yield the text of each entry, from any of the forms that Python or YAML can give a schedule."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        for position, size in value.items():
            if size is None:  # YAML's reading of {0:64}.
                yield from _pieces(position)
            else:
                whole = isinstance(position, float) and position.is_integer()
                yield f"{int(position) if whole else position}:{size}"
    elif isinstance(value, list | tuple):
        for item in value:
            is_pair = isinstance(item, list | tuple) and len(item) == 2
            yield from _pieces({item[0]: item[1]} if is_pair else item)
    else:
        raise IGOError(
            f'batch_schedule takes entries such as "0:64 10%:128", and {value!r} is none. In YAML, put the '
            f"schedule in quotes: without them, an entry such as 100:48 is read as a number"
        )


def read_entries(text: str) -> list[Entry]:
    """Parse a batch schedule's text into entries, and refuse mistakes that show without the run's length."""
    entries = []
    for word in text.split():
        match = len(word) <= _LONGEST_ENTRY and _ENTRY.fullmatch(word)
        size = parse_size(match["size"]) if match else None
        if not match or size is None:
            raise _refusal(
                word, "is not position:size with a size over 0, as in 1_000:64, 2ep:1.5x or 10%:..256"
            )
        unit = match["unit"].lower()
        if unit not in (*_COUNTS, *_EPOCHS, "%"):
            raise _refusal(word, f"has the unknown unit {match['unit']!r}; use K, M, B, T, % or ep, or none")
        if not unit and Fraction(match["amount"]).denominator != 1:
            raise _refusal(word, "is at no whole sample; a part of the run is written as 50%, or as 0.5ep")
        entries.append(Entry(word, Fraction(match["amount"]), unit, bool(match["ramp"]), size))
    if not entries:
        raise IGOError('batch_schedule is empty; give entries such as "0:64 10%:128"')
    if entries[0].amount or entries[0].ramps:
        raise _refusal(entries[0].text, "comes first, so it must give the size at position 0, as in 0:64")
    for before, entry in itertools.pairwise(entries):  # Other units need the run's length.
        if not entry.amount or (entry.unit == before.unit and entry.amount <= before.amount):
            raise _refusal(entry.text, f"must come later than {before.text!r}")
    return entries


def is_relative(text: str) -> bool:
    """Say whether every size of a schedule is a multiple of the baseline's batch, such as 4x."""
    return all(isinstance(entry.size, str) for entry in read_entries(text))


def written_batches(
    text: str, baseline: Timeline, limits: Limits, batch_multiple: int | None, tokens_per_sample: float | None
) -> tuple[BatchSchedule, list[str]]:
    """Convert a written schedule to samples, and return it with notes on where the run departs from it.

    >>> batches, _ = written_batches("0:2 50%:..8 3ep:4", Timeline.fixed(4, 30, 120), Limits(), 2, None)
    >>> batches.entries
    [(0, 2), (20, 4), (40, 6), (60, 8), (90, 4)]
    """
    epoch, total = baseline.epoch_samples, baseline.total_samples
    units = {name: count / Fraction(tokens_per_sample or 1) for name, count in _COUNTS.items()}
    units |= dict.fromkeys(_EPOCHS, Fraction(epoch)) | {"%": Fraction(total, 100)}
    placed = [(entry.amount * units[entry.unit], entry) for entry in read_entries(text)]
    changes: list[tuple[Fraction, int]] = []
    notes = []
    for (begin, before), (start, entry) in zip([placed[0], *placed], placed, strict=False):
        if changes and start <= begin:
            where = f"at sample {math.ceil(start):,}, must come later than {before.text!r}"
            raise _refusal(entry.text, f"{where}, at {math.ceil(begin):,}")
        target = size_in_samples(entry.size, baseline.first_batch)
        if entry.ramps:
            origin = size_in_samples(before.size, baseline.first_batch)
            sizes = _ramp_sizes(origin, target, limits, batch_multiple, arrives=start < total)
            for size in sizes:  # Each from where a straight line reaches it.
                changes.append((begin + (start - begin) * Fraction(size - origin, target - origin), size))
            if not sizes and origin != target and start == total:
                notes.append(
                    f"The ramp {entry.text!r} never moves: there is no batch size between {origin:,} and "
                    f"{target:,} that batch_multiple and the training loop allow."
                )
                warnings.warn(notes[-1], stacklevel=2)
        changes.append((start, target))
        moved = limits.first_chance(math.ceil(start), epoch)
        if moved >= total:
            if start != total or not entry.ramps:
                notes.append(f"The run ends at sample {total:,}, before batch_schedule's {entry.text!r}.")
                warnings.warn(notes[-1], stacklevel=2)
            continue
        _check_size(entry, min(target, epoch), limits, epoch)
        if moved > math.ceil(start):
            notes.append(
                f"The batch changes only between epochs, so {entry.text!r} moves to {moved // epoch}ep."
            )
        if target > epoch:
            notes.append(f"An update is no longer than an epoch, so {entry.text!r} gives {epoch:,} samples.")
    starts = ((limits.first_chance(math.ceil(start), epoch), min(size, epoch)) for start, size in changes)
    return BatchSchedule.of(entry for entry in starts if entry[0] < total), notes


def _ramp_sizes(
    first: int, last: int, limits: Limits, batch_multiple: int | None, *, arrives: bool
) -> list[int]:
    """List the batch sizes that a ramp passes between its two ends, in the order in which it passes them.

    They are multiples of `batch_multiple`, if the user gave one. Otherwise they are whole micro-batches,
    with finer steps where those would leave the ramp standing: under one micro-batch, and all the way if it
    passes no whole one and never `arrives` at `last` within the run.

    >>> _ramp_sizes(16, 1, Limits(4), None, arrives=True)
    [12, 8, 4, 3, 2]
    """

    def multiples(step: int, low: int, high: int) -> list[int]:
        sizes = range((low // step + 1) * step, high, step)
        return list(sizes[:: len(sizes) // _RAMP_STEPS + 1])

    low, high = sorted((first, last))
    sizes = multiples(batch_multiple or limits.multiple, low, high)
    if batch_multiple is None:
        fine_below = min(high, limits.multiple) if sizes or arrives else high
        sizes += multiples(limits.finest or 1, low, fine_below)
    return sorted(filter(limits.can_make, sizes), reverse=last < first)


def _check_size(entry: Entry, size: int, limits: Limits, epoch_samples: int) -> None:
    """Refuse a batch size that the loop cannot make, and name the nearest that it can."""
    step = limits.multiple
    if not limits.can_make(size):
        below = range(size // step * step, 0, -step)
        above = range(-(-size // step) * step, epoch_samples + 1, step)
        neighbours = (next(filter(limits.can_make, side), None) for side in (below, above))
        nearest = [str(each) for each in neighbours if each is not None]
        reason = (
            f"a multiple of the micro-batch, {step}"
            if size % step
            else "one that ends an epoch in one update"
        )
        raise _refusal(
            entry.text,
            f"has a size that this loop cannot make: it needs {reason}. Use {' or '.join(nearest)}",
        )


def _refusal(entry: str, fault: str) -> IGOError:
    return IGOError(f"batch_schedule's entry {entry[:_LONGEST_ENTRY]!r} {fault}")
