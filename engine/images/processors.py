"""How each family resizes an image, cuts it into patches, and lays its tokens out in a prompt."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, Self, TypeVar

import numpy as np
from PIL import Image

from ...model.base.errors import RequestError
from ...model.config.vision import VisionConfig
from .settings import AreaSettings, Json, ProcessorSettings, TileSettings

_MOST_RATIO = 200
_LONGEST_SIDE = 4096

Size = tuple[int, int]  # width and height, as Pillow has them
Settings = TypeVar("Settings", bound=ProcessorSettings)


class Cutting(NamedTuple):
    """What becomes of an image of some size."""

    sizes: tuple[Size, ...]  # that it is resized to, one after the other
    rows: int  # of its tokens, or of its tiles
    columns: int
    reduced: bool  # a limit has made it smaller


class Piece(NamedTuple):
    """What the tower takes at once: an image, or one of its tiles. The fields are as in `Patches`."""

    pixels: np.ndarray  # float32 [patches, patch size]
    places: np.ndarray
    in_table: np.ndarray


@dataclass(frozen=True)
class Processor(ABC, Generic[Settings]):
    config: VisionConfig
    settings: Settings

    def changed(self, changes: Json) -> Self:
        return replace(self, settings=self.settings.changed(changes))

    @property
    @abstractmethod
    def most_patches(self) -> int:
        """Of one piece."""

    @property
    @abstractmethod
    def limit(self) -> str:
        """The setting that reduces a large image."""

    @abstractmethod
    def cutting(self, size: Size) -> Cutting: ...

    def patches(self, cutting: Cutting) -> int:
        """Of each piece."""
        return self.most_patches

    @abstractmethod
    def tokens(self, cutting: Cutting, placeholder: int, encode: Callable[[str], list[int]]) -> list[int]:
        """What one placeholder becomes. Each placeholder among them stands for a row from the tower, in order."""

    def pieces(self, image: Image.Image, cutting: Cutting) -> list[Piece]:
        for size in cutting.sizes:
            image = self.resized(image, size)
        return [self._piece(np.asarray(part)) for part in self._parts(image, cutting)]

    def resized(self, image: Image.Image, size: Size) -> Image.Image:
        return image.resize(size, Image.Resampling(self.settings.resample))

    def _parts(self, image: Image.Image, cutting: Cutting) -> list[Image.Image]:
        return [image]

    def _piece(self, pixels: np.ndarray) -> Piece:
        """pixels: uint8 [height, width, 3]. An edge that fills no patch is left out, as by a convolution."""
        patch = self.config.patch
        merge = self.config.merge
        rows, columns = (side // patch for side in pixels.shape[:2])
        blocks = rows // merge, merge, columns // merge, merge
        places = np.indices((rows, columns), np.int32).reshape(2, *blocks).transpose(1, 3, 2, 4, 0).reshape(-1, 2)
        grid = pixels[: rows * patch, : columns * patch].reshape(rows, patch, columns, patch, 3)
        values = self._normalised(grid.transpose(0, 2, 4, 1, 3)[places[:, 0], places[:, 1]])
        in_table = places * (self.config.table_side - 1) / np.maximum([rows - 1, columns - 1], 1)  # corner to corner
        return Piece(values.reshape(len(places), -1), places, in_table.astype(np.float32))

    def _normalised(self, patches: np.ndarray) -> np.ndarray:
        """patches: uint8 [count, 3, side, side]. It rounds where transformers does."""
        s = self.settings
        levels = (np.arange(256) * (s.rescale_factor if s.do_rescale else 1)).astype(np.float32)
        values = np.empty(patches.shape, np.float32)
        for channel, (mean, deviation) in enumerate(zip(s.image_mean, s.image_std, strict=True)):
            own = (levels - np.float32(mean)) / np.float32(deviation) if s.do_normalize else levels
            values[:, channel] = own[patches[:, channel]]
        return values


@dataclass(frozen=True)
class ByArea(Processor[AreaSettings]):
    """Qwen3.5: an image keeps its shape, in whole tokens, between a least and a most area."""

    def __post_init__(self) -> None:
        s = self.settings
        if (s.patch_size, s.merge_size) != (self.config.patch, self.config.merge):
            raise RequestError(
                f"the processor has patch_size={s.patch_size} and merge_size={s.merge_size}, where the tower has "
                f"{self.config.patch} and {self.config.merge}; use the model's own preprocessor_config.json"
            )

    @property
    def most_patches(self) -> int:
        """Rounding up may take an image well beyond the least area."""
        return max(self.settings.max_pixels, 2 * self.settings.min_pixels) // self.config.patch**2

    @property
    def limit(self) -> str:
        return f"max_pixels={self.settings.max_pixels}"

    def cutting(self, size: Size) -> Cutting:
        if max(size) > _MOST_RATIO * min(size):
            raise RequestError(
                f"it is {size[0]} x {size[1]}, and one side may be at most {_MOST_RATIO} times the other"
            )
        s = self.settings
        unit = s.patch_size * s.merge_size
        columns, rows = (round(side / unit) for side in size)
        reduced = rows * columns * unit**2 > s.max_pixels
        if reduced:
            shrink = math.sqrt(math.prod(size) / s.max_pixels)
            columns, rows = (max(math.floor(side / shrink / unit), 1) for side in size)
        elif rows * columns * unit**2 < s.min_pixels:
            growth = math.sqrt(s.min_pixels / math.prod(size))
            columns, rows = (math.ceil(side * growth / unit) for side in size)
        return Cutting(((columns * unit, rows * unit),), rows, columns, reduced)

    def patches(self, cutting: Cutting) -> int:
        return cutting.rows * cutting.columns * self.config.merge**2

    def tokens(self, cutting: Cutting, placeholder: int, encode: Callable[[str], list[int]]) -> list[int]:
        return [placeholder] * (cutting.rows * cutting.columns)


@dataclass(frozen=True)
class InTiles(Processor[TileSettings]):
    """SmolVLM: an image is stretched over whole square tiles, which are followed by all of it squashed into one."""

    def __post_init__(self) -> None:
        config = self.config
        if self._tile // config.patch != config.table_side or config.table_side % config.merge:
            raise RequestError(
                f"tiles of {self._tile} pixels don't suit a tower for {config.table_side * config.patch} with "
                f"scale_factor={config.merge}; use the model's own max_image_size"
            )

    @property
    def _tile(self) -> int:
        return self.settings.max_image_size.longest_edge

    @property
    def most_patches(self) -> int:
        return self.config.table_side**2

    @property
    def limit(self) -> str:
        if not self.settings.do_image_splitting:
            return "do_image_splitting=False"
        return f"size.longest_edge={self.settings.size.longest_edge}"

    def cutting(self, size: Size) -> Cutting:
        tile = self._tile
        scaled = _with_longer_side(size, self.settings.size.longest_edge, lambda side: max(side + side % 2, 1))
        if max(scaled) > _LONGEST_SIDE:
            scaled = _with_longer_side(scaled, _LONGEST_SIDE, lambda side: max(side, 1))

        def whole_tiles(side: int) -> int:
            return max(math.ceil(side / tile), 1) * tile

        tiled = tile, tile
        if self.settings.do_image_splitting:
            tiled = _with_longer_side(scaled, whole_tiles(max(scaled)), whole_tiles)
        columns, rows = (0, 0) if tiled == (tile, tile) else (side // tile for side in tiled)
        return Cutting((scaled, tiled), rows, columns, reduced=max(size) > min(max(scaled), max(tiled)))

    def _parts(self, image: Image.Image, cutting: Cutting) -> list[Image.Image]:
        tile = self._tile
        corners = ((column * tile, row * tile) for row in range(cutting.rows) for column in range(cutting.columns))
        return [*(image.crop((x, y, x + tile, y + tile)) for x, y in corners), self.resized(image, (tile, tile))]

    def tokens(self, cutting: Cutting, placeholder: int, encode: Callable[[str], list[int]]) -> list[int]:
        fence = "<fake_token_around_image>"
        run = [placeholder] * (self.config.table_side // self.config.merge) ** 2
        tokens = []
        for row in range(cutting.rows):
            for column in range(cutting.columns):
                line_break = "\n" if row and not column else ""
                tokens += encode(f"{line_break}{fence}<row_{row + 1}_col_{column + 1}>") + run
        line_breaks = "\n\n" if tokens else ""
        return tokens + encode(f"{line_breaks}{fence}<global-img>") + run + encode(fence)


def _with_longer_side(size: Size, longer: int, rounded: Callable[[int], int]) -> Size:
    """The other side keeps the proportion. It is truncated, and then `rounded`."""
    ratio = size[0] / size[1]
    if ratio >= 1:
        return longer, rounded(int(longer / ratio))
    return rounded(int(longer * ratio)), longer


AnyProcessor = ByArea | InTiles


def make_processor(config: VisionConfig, given: Json, most_pixels: int) -> AnyProcessor:
    """From a checkpoint's settings, and the device's default limit."""
    name = "preprocessor_config.json"
    if config.kind == "siglip":
        return InTiles(config, TileSettings.read(given, name))
    settings = AreaSettings.read(given, name)
    return ByArea(
        config, settings.changed({"max_pixels": min(settings.max_pixels, max(most_pixels, settings.min_pixels))})
    )
