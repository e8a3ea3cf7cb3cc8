"""Images as people really have them."""

import io
import struct
import zlib

import numpy as np
import pytest
from headrace.engine import RequestError
from headrace.engine.images.decoding import decoded
from PIL import Image, ImageFile
from seeing import image, saved

PICTURE = image(24, 16)
PIXELS = np.asarray(PICTURE)
TURNS = {2: np.fliplr, 3: lambda a: np.rot90(a, 2), 4: np.flipud, 5: lambda a: a.swapaxes(0, 1)}
TURNS |= {6: lambda a: np.rot90(a, -1), 7: lambda a: np.rot90(a, 2).swapaxes(0, 1), 8: np.rot90}


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", TURNS)
def test_exif_rotation(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(PICTURE, kind, exif=exif)
    expected = TURNS[orientation](np.asarray(decoded(saved(PICTURE, kind))))
    np.testing.assert_array_equal(decoded(data), expected)
    np.testing.assert_array_equal(decoded(Image.open(io.BytesIO(data))), expected)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "L", "RGB"])
def test_what_is_transparent_is_laid_on_white(mode):
    picture = Image.new(mode, (2, 1))
    options = {} if "A" in mode else {"transparency": (0, 0, 0) if mode == "RGB" else 0}
    if mode == "P":
        picture.putpalette([0, 0, 0, 9, 9, 9])
    picture.putpixel((1, 0), {"RGBA": (9, 9, 9, 255), "LA": (9, 255), "P": 1, "L": 9, "RGB": (9, 9, 9)}[mode])
    assert np.asarray(decoded(saved(picture, **options))).tolist() == [[[255] * 3, [9] * 3]]
    assert np.asarray(decoded(saved(picture, **options), (1, 2, 3))).tolist() == [[[1, 2, 3], [9] * 3]]


def test_half_transparent():
    assert decoded(Image.new("RGBA", (1, 1), (0, 100, 255, 128))).getpixel((0, 0)) == (127, 177, 255)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_16_bit_grey_is_scaled(kind):
    grey = Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257)
    np.testing.assert_array_equal(decoded(saved(grey, kind)), PIXELS[..., [0, 0, 0]])


def test_16_bit_grey_with_a_transparent_level():
    grey = Image.fromarray(np.array([[0, 1, 25_700]], np.uint16))
    assert np.asarray(decoded(saved(grey, transparency=0)))[0, :, 0].tolist() == [255, 0, 100]


def test_other_forms_give_the_same_pixels():
    few = PICTURE.quantize(16)
    animation = saved(few, "GIF", save_all=True, append_images=[image(24, 16, seed=1)])
    for data in (saved(few), animation):
        np.testing.assert_array_equal(decoded(data), few.convert("RGB"))
    inks = Image.fromarray(np.dstack([255 - PIXELS, np.zeros((16, 24), np.uint8)]), "CMYK")
    for source in (saved(PICTURE, "WEBP", lossless=True), saved(PICTURE, "BMP"), saved(inks, "TIFF"), PIXELS):
        np.testing.assert_array_equal(decoded(source), PIXELS)
    np.testing.assert_array_equal(decoded(PIXELS.transpose(2, 0, 1)), PIXELS)
    red = saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG")  # which stores its inks inverted
    np.testing.assert_allclose(decoded(red).getpixel((0, 0)), (255, 0, 0), atol=2)


def header_of_a_png(side):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">IIB4x", side, side, 8)) + chunk(b"IDAT", b"")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("pillows_limit", [Image.MAX_IMAGE_PIXELS, None])
@pytest.mark.parametrize("side", [10_000, 40_000])
def test_a_huge_one_is_refused_from_its_header(side, pillows_limit, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillows_limit)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(RequestError, match=r"limit (is|of) 89,478,485 pixels"):
        decoded(header_of_a_png(side))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "it is none of JPEG, PNG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "it is none of"),
        (saved(PICTURE)[:600], "it is damaged"),
        (saved(PICTURE, "JPEG")[:-100], "it is damaged"),
        (Image.new("F", (2, 2)), "32 bits a pixel"),
        (PIXELS / 255, "must be uint8"),
        (7, "must be a PIL image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_one_is_told_why(source, message):
    with pytest.raises(RequestError, match=message):
        decoded(source)


def test_exif_rotation_beside_a_sloppy_tag():
    """The resolution is text here, which Pillow reads and can't write back."""
    tags = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    np.testing.assert_array_equal(decoded(saved(PICTURE, exif=exif)), TURNS[6](PIXELS))
    np.testing.assert_array_equal(decoded(saved(PICTURE, exif=b"Exif\0\0junk")), PIXELS)
