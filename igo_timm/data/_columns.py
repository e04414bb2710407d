"""Which column holds the images, and which the labels."""

import datasets
import pyarrow as pa

from igo_timm._errors import IGOError


def stores_images(storage: pa.DataType) -> bool:
    """Recognise an `Image` feature's storage, or plain encoded files as pandas and Spark write them."""
    if pa.types.is_struct(storage):
        return storage.get_field_index("bytes") >= 0
    return pa.types.is_binary(storage) or pa.types.is_large_binary(storage)


def image_column(split: datasets.Dataset, key: str | None) -> str:
    """Return the column of images: `key`, or else the only one."""
    found = [name for name, feature in split.features.items() if isinstance(feature, datasets.Image)]
    encoded = [column.name for column in split.features.arrow_schema if stores_images(column.type)]
    if key is not None:
        if key not in encoded:
            raise IGOError(f"--input-key must be one of the image columns {encoded}, not {key!r}.")
        return key
    found = found or encoded
    if not found:
        raise IGOError(
            f"None of the columns {split.column_names} holds images; cast one to datasets.Image()."
        )
    if len(found) > 1:
        raise IGOError(f"The columns {found} all hold images; choose one with --input-key.")
    return found[0]


def label_column(split: datasets.Dataset, key: str | None) -> str:
    """Return the column of labels: `key`, `label`, `fine_label`, or else the only candidate."""
    features = split.features
    classes = [name for name, feature in features.items() if isinstance(feature, datasets.ClassLabel)]
    scalars = [name for name, feature in features.items() if isinstance(feature, datasets.Value)]
    usable = classes + [name for name in scalars if not stores_images(features[name].pa_type)]
    if key is not None:
        if key not in usable:
            raise IGOError(f"--target-key must be one of the columns {usable}, not {key!r}.")
        return key
    for name in ("label", "fine_label"):
        if name in usable:
            return name
    # A lone column of any other name may be an id or a caption.
    found = classes or [name for name in usable if name.lower() in ("label", "labels", "class", "target")]
    if len(found) == 1:
        return found[0]
    if not usable:
        raise IGOError(f"None of the columns {split.column_names} holds one label per row.")
    raise IGOError(
        f"Cannot tell which of the columns {usable} holds the labels; choose one with --target-key."
    )
