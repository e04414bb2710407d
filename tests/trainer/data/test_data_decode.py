import struct
import zlib

import datasets
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile, features

from igo_timm._errors import IGOError
from igo_timm.trainer.data._images import decode_image


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("mode", "kind", "result"),
    [("1", "PNG", "L"), ("LA", "PNG", "L"), ("I", "TIFF", "L"), ("P", "GIF", "RGB"), ("CMYK", "TIFF", "RGB")],
)
def test_any_mode_becomes_grey_or_colour(picture, encode, mode, kind, result):
    image = picture(0, mode=mode)
    decoded = decode_image(encode(image, kind), "x")
    assert (decoded.mode, decoded.tobytes()) == (result, image.convert(result).tobytes())


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_16_bit_pixels_are_scaled_not_clipped(picture, encode, kind):
    grey = picture(0, mode="L")
    wide = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    assert decode_image(encode(wide, kind), "x").tobytes() == grey.tobytes()


def test_a_photo_is_turned_upright(picture, encode):
    image, exif = picture(0, size=(6, 9)), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    stored = encode(image.transpose(Image.Transpose.ROTATE_90), exif=exif)
    assert decode_image(stored, "x").tobytes() == image.tobytes()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("size", "message"),
    [
        ((9000, 9000), "80,000,000"),
        ((10**4, 10**4), "80,000,000"),
        ((10**5, 10**5), "80,000,000"),
        ((1, 2000), "1000"),
    ],
)
def test_an_image_past_a_limit_is_refused_before_decoding(picture, encode, monkeypatch, size, message):
    file = bytearray(encode(picture(0)))
    file[16:24] = struct.pack(">II", *size)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("decoded"))
    with pytest.raises(IGOError, match=f"huge.png.*{message}"):
        decode_image(bytes(file), "huge.png")


@pytest.mark.parametrize("cell", [b"", b"not an image", None])
def test_a_bad_row_is_named_by_its_number_in_the_split(picture, encode, load, cell):
    cells = [encode(picture(row)) if row != 5 else cell for row in range(10)]
    split = datasets.Dataset.from_dict({"image": cells, "label": [0, 1] * 5})
    with pytest.raises(IGOError, match="row 5 of the split 'train'"):
        load(split.cast_column("image", datasets.Image()), holdout=0.5)


def test_the_mode_of_the_image_feature_is_honoured(pets, load):
    assert load(pets().cast_column("image", datasets.Image(mode="L"))).info.in_chans == 1


def exif_block(*entries):
    """Orientation 6, then entries of (tag, type, count, value or offset)."""
    entries = [(0x112, 3, 1, 6), *entries]
    table = b"".join(struct.pack("<HHII", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + table + bytes(4)


def segment(marker, content):
    return struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content


def chunk(kind, content, checksum=None):
    checksum = zlib.crc32(kind + content) if checksum is None else checksum
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", checksum)


def turned(encoded):
    return decode_image(encoded, "x").transpose(Image.Transpose.ROTATE_270)


BAD_EXIF = {
    "text for a resolution": exif_block((0x11A, 2, 2, ord("7")), (0x128, 3, 1, 2)),
    "a byte for a resolution": exif_block((0x11A, 7, 1, 7), (0x128, 3, 1, 2)),
    "a float for a name": exif_block((0x131, 11, 1, 7)),
    "text for a directory": exif_block((0x8769, 2, 2, ord("x"))),
    "a value past the end": exif_block((0x131, 2, 99, 10**6)),
    "cut within a tag": exif_block((0x131, 2, 2, 65))[:-9],
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("fault", BAD_EXIF)
def test_a_malformed_tag_costs_neither_the_pixels_nor_the_orientation(picture, encode, kind, fault):
    image = picture(0, size=(6, 9))
    decoded = decode_image(encode(image, kind, exif=BAD_EXIF[fault]), "x")
    assert decoded.tobytes() == turned(encode(image, kind)).tobytes()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_exif_may_be_cut_anywhere(picture, encode, kind):
    image, block = picture(0, size=(6, 9)), exif_block((0x131, 2, 2, 65))
    clean = encode(image, kind)
    for end in range(7, len(block)):
        expected = turned(clean) if end >= len(exif_block()) - 4 else decode_image(clean, "x")
        assert decode_image(encode(image, kind, exif=block[:end]), "x").tobytes() == expected.tobytes()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
@pytest.mark.parametrize(
    "bad",
    [
        segment(0xE0, b"JFIF"),
        segment(0xE2, b"ICC_PROFILE\0"),
        segment(0xE2, b"MPF\0junk"),
        segment(0xED, b"Photoshop 3.0\08BIM\x04\x04"),
        segment(0xEE, b"Adobe"),
    ],
)
def test_other_broken_jpeg_metadata_is_passed_over(picture, encode, bad, mode):
    clean = encode(picture(0, size=(6, 9), mode=mode), "JPEG", exif=exif_block())
    assert decode_image(clean[:2] + bad + clean[2:], "x").tobytes() == decode_image(clean, "x").tobytes()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("place", [33, -12], ids=["before the pixels", "after them"])
@pytest.mark.parametrize(
    "bad",
    [
        chunk(b"tEXt", b"Title\0x", checksum=0),
        chunk(b"zTXt", b"Title\0\0" + zlib.compress(bytes(2**21))),
        chunk(b"iCCP", b"name\0\x07junk"),
        chunk(b"pHYs", b"\0"),
        chunk(b"gAMA", b""),
    ],
    ids=lambda bad: bad[4:8].decode(),
)
def test_broken_png_metadata_is_passed_over(picture, encode, bad, place):
    clean = encode(picture(0, size=(6, 9), mode="P"), exif=exif_block(), transparency=0)
    broken = clean[:place] + bad + clean[place:]
    assert decode_image(broken, "x").tobytes() == decode_image(clean, "x").tobytes()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
@pytest.mark.parametrize(
    "entry", [(271, 2, 99, 10**6), (700, 3, 1, 5), (40965, 4, 1, 8), (34665, 9, 1, 2**31)]
)
def test_broken_tiff_metadata_is_passed_over(picture, encode, entry, compression):
    image = picture(0)
    clean = encode(image, "TIFF", compression=compression, tiffinfo={271: "abc"})
    broken = clean.replace(struct.pack("<HHI4s", 271, 2, 4, b"abc"), struct.pack("<HHII", *entry))
    assert broken != clean
    assert decode_image(broken, "x").tobytes() == image.tobytes()


@pytest.mark.skipif(not features.check("avif"), reason="this Pillow reads no AVIF")
def test_broken_avif_metadata_is_passed_over(picture, encode):
    clean = encode(picture(0, size=(6, 9)), "AVIF", exif=exif_block((0x131, 2, 2, 65)))
    broken = clean.replace(b"II*\0", b"junk")
    assert broken != clean
    assert decode_image(broken, "x").tobytes() == decode_image(clean, "x").tobytes()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_missing_pixels_still_stop_the_run(picture, encode, kind):
    whole = encode(picture(0, size=(64, 64)), kind)
    with pytest.raises(IGOError, match=r"cut\.img cannot be decoded"):
        decode_image(whole[: len(whole) // 2], "cut.img")
