"""Chosen rows of one split: their labels, and their images on demand."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import datasets
import numpy as np
import xxhash
from datasets.utils.file_utils import xopen
from PIL import Image

from igo_timm._errors import IGOError
from igo_timm.data._decode import decode_image
from igo_timm.data._labels import Labels

_ROWS_PER_READ = 64
_PROBES = 256
_FULL_HASH_BYTES = 2**29


@dataclass(frozen=True)
class Samples:
    """Sample `i` is row `rows[i]` of `images`, a one-column data set in Arrow format."""

    split: str
    images: datasets.Dataset
    rows: np.ndarray
    labels: Labels

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: np.ndarray) -> "Samples":
        return replace(self, rows=self.rows[indices], labels=self.labels[indices])

    def spread(self, count: int) -> "Samples":
        """Return up to `count` samples, evenly spaced."""
        count = min(count, len(self))
        return self[np.arange(count) * len(self) // max(count, 1)]

    def encoded(self) -> Iterator[tuple[bytes, str]]:
        """Yield each sample's file, and how to name it in an error."""
        for start in range(0, len(self), _ROWS_PER_READ):
            rows = self.rows[start : start + _ROWS_PER_READ].tolist()
            is_run = rows == list(range(rows[0], rows[0] + len(rows)))
            table = self.images[slice(rows[0], rows[-1] + 1) if is_run else rows]
            yield from itertools.starmap(self._file, zip(rows, table.column(0).to_pylist(), strict=True))

    def decoded(self) -> Iterator[Image.Image]:
        """Yield each sample's image, in mode L or RGB."""
        for encoded, name in self.encoded():
            image = decode_image(encoded, name)
            yield image.convert(self.forced_mode) if self.forced_mode in ("L", "RGB") else image

    @cached_property
    def forced_mode(self) -> str | None:
        """The mode that the data set's `Image` feature asks for."""
        (feature,) = self.images.features.values()
        return getattr(feature, "mode", None)

    @cached_property
    def content_hash(self) -> str:
        """A hash of every byte of every image, in order."""
        digest = xxhash.xxh3_128()
        for encoded, _ in self.encoded():
            digest.update(xxhash.xxh3_128_digest(encoded))
        return digest.hexdigest()

    def fingerprint(self) -> str:
        """Hash all labels and all images, or a spread of the images where reading all would take long."""
        probes = self.spread(_PROBES)
        probed_bytes = sum(len(encoded) for encoded, _ in probes.encoded())
        is_small = probed_bytes * len(self) <= _FULL_HASH_BYTES * len(probes)
        classes = self.labels.present()
        digest = xxhash.xxh3_128(ascii(((self if is_small else probes).content_hash, classes)).encode())
        digest.update(self.labels.targets(classes).astype("<i8").tobytes())
        return digest.hexdigest()

    def _file(self, row: int, cell: dict[str, bytes | str | None] | bytes | None) -> tuple[bytes, str]:
        content, path = (cell.get("bytes"), cell.get("path")) if isinstance(cell, dict) else (cell, None)
        place = f"in row {row} of the split {self.split!r}"
        if isinstance(content, bytes):
            return content, f"{path!r} {place}" if path else place
        if not path:
            raise IGOError(f"There is no image {place}; remove the row.")
        try:
            with xopen(path, "rb") as file:  # As `datasets` does, since a path may lead into an archive.
                return file.read(), repr(path)
        except OSError as error:
            raise IGOError(f"The image {path!r} cannot be read: {error.strerror or error}.") from error
