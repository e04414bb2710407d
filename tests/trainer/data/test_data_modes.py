"""Whatever its mode, an image gives the batches of the plain 8-bit file of the same picture."""

import dataclasses

import datasets
import numpy as np
import pytest
import torch
from PIL import Image

from igo_timm.trainer.data import _cache
from igo_timm.trainer.data._images import decode_image
from igo_timm.trainer.data._settings import DataInfo

pytestmark = pytest.mark.filterwarnings("error:.*flat colour")
PATHS = {
    "memory": {},
    "cached": {},
    "disk": {"data_path": "disk"},
    "workers": {"data_path": "disk", "workers": 1},
}
STROKES = np.random.default_rng(0).random((8, 6, 6)) < 0.3
LEVELS = np.random.default_rng(1).integers(0, 256, (8, 6, 6), dtype=np.uint8)
LEVELS[0, 0, :2] = 0, 255
LEVELS[1] //= 8  # A dark image among the others must stay dark.


@pytest.fixture(params=PATHS)
def path(request, monkeypatch):
    if request.param == "cached":
        monkeypatch.setattr(_cache, "_MIN_CACHED_SAMPLES", 0)
    return PATHS[request.param]


def splits(files):
    split = datasets.Dataset.from_dict({"image": list(files), "label": [0, 1] * (len(files) // 2)})
    return {"train": split, "test": split}


def drawn(strokes, mode, ink, ground):
    image = Image.new(mode, strokes.shape, ground)
    image.paste(ink, mask=Image.fromarray(strokes))
    return image


def transparent(strokes, kind, ink):
    """The hidden ground has the ink's colour or the next, so that dropping alpha leaves no picture."""
    if kind in ("RGBA", "LA"):
        return drawn(strokes, kind, (ink,) * (len(kind) - 1) + (255,), (ink,) * (len(kind) - 1) + (0,)), {}
    if kind in ("P", "PA"):
        image = drawn(strokes, "P", 1, 0)
        image.putpalette([ink] * 6)
        if kind == "P":
            return image, {"transparency": 0}
        image.putalpha(Image.fromarray(strokes))
        return image, {}
    if kind == "I;16":
        return Image.fromarray(np.where(strokes, ink * 257, 30_000).astype(np.uint16)), {
            "transparency": 30_000
        }
    colours = [(level,) * 3 if kind == "RGB" else level for level in (ink, ink ^ 1)]
    return drawn(strokes, kind, *colours), {"transparency": colours[1]}


@pytest.mark.parametrize(("ink", "ground"), [(0, 255), (128, 255), (255, 0)])
@pytest.mark.parametrize(
    "file", ["RGBA.png", "RGBA.tiff", "RGBA.webp", "LA.png", "P.png", "P.gif", "PA.tiff", "RGB.png", "L.png"]
)
def test_strokes_on_a_transparent_ground_survive(encode, file, ink, ground):
    kind, container = file.split(".")
    image, options = transparent(STROKES[0], kind, ink)
    decoded = decode_image(encode(image, container, lossless=True, **options), "x")
    assert decoded.mode == ("L" if kind in ("L", "LA") else "RGB")
    assert decoded.tobytes() == drawn(STROKES[0], "L", ink, ground).convert(decoded.mode).tobytes()


@pytest.mark.parametrize("ink", [0, 255])
def test_a_16_bit_colour_key_is_transparent(encode, ink):
    image, options = transparent(STROKES[0], "I;16", ink)
    expected = drawn(STROKES[0], "L", ink, 255 - ink)
    assert decode_image(encode(image, **options), "x").tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("grey", "alpha", "expected"),
    [
        ([0, 255, 0], [255, 255, 0], [0, 255, 128]),  # Black and white strokes both show on grey.
        ([0, 0, 0], [255, 100, 0], [0, 155, 255]),
        ([0, 255, 255, 255, 255], [255, 1, 1, 1, 0], [0, 255, 255, 255, 255]),  # A faint halo is no stroke.
        ([0, 90, 255], [0, 0, 0], [0, 90, 255]),  # An alpha channel that was left empty.
        ([0, 90, 255], [255, 255, 255], [0, 90, 255]),
    ],
)
def test_the_ground_suits_what_is_visible(encode, grey, alpha, expected):
    image = Image.fromarray(np.dstack([grey, alpha]).astype(np.uint8))
    assert list(decode_image(encode(image), "x").tobytes()) == expected


@pytest.mark.parametrize(
    ("kind", "dtype", "scale", "offset"),
    [
        ("PNG", np.uint16, 257, 0),
        ("TIFF", ">u2", 257, 0),
        ("PNG", np.uint16, 16, 0),
        ("PNG", np.uint16, 4, 0),
        ("PNG", np.uint16, 1, 0),
        ("PNG", np.uint16, 3, 29_000),
        ("TIFF", np.int32, 10, -1024),
        ("TIFF", np.int32, 2**20, 0),
        ("TIFF", np.float32, 1 / 255, 0),
        ("TIFF", np.float32, 1, 0),
        ("TIFF", np.float32, 2 / 255, -1),
        ("TIFF", np.float32, 1e-7, 0),
    ],
)
def test_wide_pixels_share_one_range(encode, load, whole, kind, dtype, scale, offset):
    wide = (LEVELS.astype(float) * scale + offset).astype(dtype)
    data, plain = (load(splits([encode(Image.fromarray(x), kind) for x in xs])) for xs in (wide, LEVELS))
    torch.testing.assert_close(whole(data.eval), whole(plain.eval), rtol=0, atol=0)


def test_an_image_past_the_range_is_not_clipped(encode):
    file = encode(Image.fromarray(np.array([[0, 1, 2]], np.float32)), "TIFF")
    assert list(decode_image(file, "x", {"F": [0, 1]}).tobytes()) == [0, 128, 255]


def test_values_that_are_not_finite_leave_the_others_alone(encode):
    file = encode(Image.fromarray(np.array([[0, 1, 2, np.nan, np.inf, -np.inf]], np.float32)), "TIFF")
    assert list(decode_image(file, "x", {"F": [0, 1]}).tobytes()) == [0, 128, 255, 0, 255, 0]


@pytest.mark.parametrize(
    ("mode", "kind"), [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("LAB", "TIFF"), ("YCbCr", "TIFF")]
)
def test_other_colour_spaces_keep_their_colours(encode, mode, kind):
    image = Image.new("RGB", (8, 8), (200, 90, 40))
    options = {"compression": "tiff_lzw"} if kind == "TIFF" else {}
    decoded = decode_image(encode(image.convert(mode), kind, **options), "x")
    np.testing.assert_allclose(np.asarray(decoded, float), np.asarray(image, float), atol=3)


@pytest.mark.parametrize("pretrained", [False, True])
def test_every_path_keeps_the_picture(encode, load, whole, path, pretrained):
    files = [encode(transparent(strokes, "RGBA", 0)[0]) for strokes in STROKES]
    files += [encode(Image.fromarray(levels.astype(np.uint16) * 16)) for levels in LEVELS]
    plain = [encode(drawn(strokes, "RGB", "black", "white")) for strokes in STROKES]
    plain += [encode(Image.fromarray(levels)) for levels in LEVELS]
    cfg = {"input_size": (3, 6, 6), "mean": (0.5,), "std": (0.5,), "crop_pct": 1.0}
    data, expected = (load(splits(x), model_cfg=cfg, pretrained=pretrained, **path) for x in (files, plain))
    torch.testing.assert_close(
        whole(data.train, 0, size=16), whole(expected.train, 0, size=16), rtol=0, atol=0
    )


def test_flat_images_are_reported_once_by_every_path(encode, load, whole, path):
    files = [encode(Image.fromarray(levels * (row not in (2, 5)))) for row, levels in enumerate(LEVELS)]
    for _ in range(2):  # The second time from the cache, if there is one.
        with pytest.warns(UserWarning, match="flat colour") as caught:  # noqa: PT031
            split = load(splits(files), **path).train
            whole(split, 0, size=8), whole(split, 1, size=8)
        (message,) = {str(each.message) for each in caught if "'train' decode" in str(each.message)}
        assert message.startswith("2 of ")
        assert "row 2 of the split 'train'" in message
        assert sum(str(each.message) == message for each in caught) == 1


def test_a_released_run_keeps_its_decoding_after_a_new_run_has_filled_the_cache(encode, load, whole, path):
    colour = [Image.merge("LA", [Image.fromarray(x), Image.fromarray(x[::-1])]) for x in LEVELS]
    wide = [x.astype(np.uint16) * 16 for x in LEVELS[2:]]
    source = splits([encode(image) for image in [*colour, *map(Image.fromarray, wide)]])
    then = splits([encode(Image.fromarray(x.astype(np.uint8))) for x in [*LEVELS, *(x >> 8 for x in wide)]])
    new = load(source, **path)
    record = dataclasses.asdict(new.info)
    released = DataInfo(**{key: record[key] for key in record.keys() - {"blend_alpha", "pixel_ranges"}})
    old, expected = (whole(load(data, stored=released, **path).eval, size=14)[0] for data in (source, then))
    torch.testing.assert_close(old, expected, rtol=0, atol=0)
    assert (old != whole(new.eval, size=14)[0]).flatten(1).any(1).all()
