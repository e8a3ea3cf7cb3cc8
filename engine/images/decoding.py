"""Makes any image into what a viewer would show of it: upright, opaque and in 8-bit RGB."""

import contextlib
import io
import threading

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from ...model.base.errors import RequestError, brief

MAX_PIXELS = 89_478_485  # above this, Pillow itself warns of an attack
FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM"  # of Pillow's. Some others run programs

Colour = tuple[int, int, int]
_WHITE = 255, 255, 255

_TURNS = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

_at_once = threading.Semaphore(2)  # a small file may take a gigabyte while it is decoded


def decoded(source: object, background: Colour | None = None) -> Image.Image:
    """From a file's bytes, a Pillow image or an array. The result is a copy. Of an animation, it is the first frame."""
    try:
        image = _opened(source)
        if not 0 < image.width * image.height <= MAX_PIXELS:
            raise RequestError(f"it is {image.width} x {image.height}, and the limit is {MAX_PIXELS:,} pixels")
        with _at_once:
            return _opaque(_in_8_bits(_upright(image), image.format), background or _WHITE)
    except RequestError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise RequestError(f"it is over the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise RequestError(f"it is none of {', '.join(FORMATS)}; convert it to one of them") from None
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise RequestError(f"it is damaged ({error or type(error).__name__})") from None


def _opened(source: object) -> Image.Image:
    """Of a file, only the header is read."""
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, bytes):
        return Image.open(io.BytesIO(source), formats=FORMATS)
    if not hasattr(source, "__array__"):
        raise RequestError(f"it must be a PIL image, an array, a file's bytes, a Path or a URL, not {brief(source)}")
    array = np.asarray(source)
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4):  # torch has the channels first
        array = np.moveaxis(array, 0, 2)
    if array.dtype != np.uint8 or array.shape[2:] not in ((), (1,), (3,), (4,)) or array.ndim < 2:
        raise RequestError(f"an array must be uint8 [height, width, channels], not {array.dtype}{list(array.shape)}")
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` writes the other tags back, and so fails on a camera's sloppy ones."""
    image.load()  # which turns a TIFF itself
    turn = None
    with contextlib.suppress(Exception):  # a viewer too passes over EXIF that it can't read
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image.copy() if turn is None else image.transpose(turn)


def _in_8_bits(image: Image.Image, file_format: str | None) -> Image.Image:
    """Pillow's own conversion would clip 16-bit grey to white."""
    if not image.mode.startswith(("I", "F")):
        return image
    if image.mode == "F" or (image.mode == "I" and file_format not in ("PNG", "PPM")):  # those have 16 at most
        raise RequestError("it has 32 bits a pixel, whose range is unknown; save it with 8 or 16")
    values = np.asarray(image).astype(np.uint32)
    grey = Image.fromarray(((values + 128) // 257).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def _opaque(image: Image.Image, background: Colour) -> Image.Image:
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, background), image).convert("RGB")
