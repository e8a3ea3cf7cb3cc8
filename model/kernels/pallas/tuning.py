"""The sizes that are tuned for a card, which are also the format of `tuning.json`."""

import collections
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, StrictBool, model_validator

from ...backend import Loops
from ...weights.int4 import TILE_IN, TILE_OUT

ROW_CLASSES = (8, 16, 32, 64, 128, 256, 512)  # a product's rows are rounded up to one of these to find its tiling

Size = Annotated[int, Field(strict=True, ge=1)]
RowLimit = Annotated[int, Field(strict=True, ge=0, le=ROW_CLASSES[-1])]


def row_class(rows: int) -> int:
    return next(size for size in ROW_CLASSES if size >= rows)


class Product(BaseModel, frozen=True, extra="forbid"):
    """An int4 product, by its matrix's padded sizes."""

    outputs: Size = Field(multiple_of=TILE_OUT)
    inputs: Size = Field(multiple_of=TILE_IN)
    group_size: Literal[32, 64, 128]
    gated: StrictBool = False  # SwiGLU is fused in
    rows: Literal[8, 16, 32, 64, 128, 256, 512]

    @property
    def input_tiles(self) -> int:
        return self.inputs // TILE_IN


class Tiling(BaseModel, frozen=True, extra="forbid"):
    """How a product is spread over the card. Each warpgroup sums an equal run of the inputs, for one output tile."""

    rows: Literal[8, 16, 32, 64, 128]  # of x, in a block
    splits: Size  # blocks that share an output tile. Each gives a partial sum
    warpgroups: Size = Field(le=4)  # in a block, which adds up their sums itself
    stages: Size = Field(le=8)  # input tiles in flight to a warpgroup

    def steps(self, product: Product) -> int:
        """The input tiles that a warpgroup takes."""
        return product.input_tiles // (self.splits * self.warpgroups)

    def obstacle(self, product: Product) -> str | None:
        if product.input_tiles % (self.splits * self.warpgroups):
            return f"splits x warpgroups must divide the {product.input_tiles} tiles of {product.inputs} inputs"
        if self.stages > self.steps(product):
            return f"stages must be at most the {self.steps(product)} tiles that a warpgroup takes"
        if product.gated and self.splits > 1:
            return "a gated product needs its whole sums in one block, so its splits must be 1"
        return None


class TunedProduct(BaseModel, frozen=True, extra="forbid"):
    product: Product
    tiling: Tiling

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if obstacle := self.tiling.obstacle(self.product):
            raise ValueError(obstacle)
        return self


class Tuning(BaseModel, frozen=True, extra="forbid"):
    """docs/gpu.md describes each field. The defaults are reasoned, and not measured."""

    format_version: Literal[1] = 1
    card: str | None = None  # as JAX names it. None suits any
    loops: Loops = "fixed"
    # The int4 kernel unpacks the weights anew for each tile of rows. With more rows than this, XLA unpacks them once.
    most_kernel_rows: RowLimit = 256
    int8_head: StrictBool = False  # an 8-bit head is the default beside int4, as its gain and its loss were measured
    most_int8_head_rows: RowLimit = 32  # with more, a product waits on arithmetic, and the exact head is faster
    attention_blocks: Size = Field(default=2, le=16)  # for each multiprocessor, when a decode step splits its contexts
    most_attention_splits: Size = Field(default=32, le=64)
    most_spread_delta_rows: RowLimit = 8  # up to here, DeltaNet's decode step has a block for each value head
    lazy_records: int = Field(default=4, strict=True, ge=0, le=16)  # steps in a row that don't write DeltaNet's state
    fewest_lazy_rows: Size = 16  # with fewer, a step waits on latency, and always writes it
    products: tuple[TunedProduct, ...] = ()  # the others get `tilings.default`

    @model_validator(mode="after")
    def _one_tiling_each(self) -> Self:
        for product, count in collections.Counter(entry.product for entry in self.products).items():
            if count > 1:
                raise ValueError(f"the product with {product} has two tilings; keep one")
        return self
