"""An image that is known to be good, as a request holds it until the tower's turn comes."""

import hashlib
import math
from dataclasses import dataclass

from PIL import Image

from .decoding import Colour, decoded
from .processors import AnyProcessor, Cutting, Piece, Size


@dataclass(frozen=True, eq=False, repr=False)
class Picture:
    """Its patches take up to 40 MB, so it keeps the smallest of its file, its pixels and its reduced pixels."""

    digest: bytes  # of its pixels, its size and the processor's settings
    size: Size
    cutting: Cutting
    processor: AnyProcessor
    kept: bytes | Image.Image
    background: Colour | None

    @staticmethod
    def of(source: object, processor: AnyProcessor, background: Colour | None) -> "Picture":
        image = decoded(source, background)
        cutting = processor.cutting(image.size)
        digest = hashlib.sha256(repr((image.size, processor.settings)).encode())
        digest.update(image.tobytes())
        smallest = min(image.size, cutting.sizes[0], key=math.prod)
        if isinstance(source, bytes) and len(source) <= _bytes_of(smallest):
            kept: bytes | Image.Image = source
        else:
            kept = processor.resized(image, smallest)
        return Picture(digest.digest(), image.size, cutting, processor, kept, background)

    @property
    def held_bytes(self) -> int:
        return len(self.kept) if isinstance(self.kept, bytes) else _bytes_of(self.kept.size)

    def pieces(self) -> list[Piece]:
        image = decoded(self.kept, self.background) if isinstance(self.kept, bytes) else self.kept
        return self.processor.pieces(image, self.cutting)


def _bytes_of(size: Size) -> int:
    return 4 * math.prod(size)  # as Pillow holds RGB
