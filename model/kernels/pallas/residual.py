"""The Pallas version of `norm.add_norm`: one warpgroup holds a row in registers."""

from typing import Any

import jax
from jax import lax
from jax.typing import DTypeLike

from ...config import ModelConfig
from . import Card, mosaic


def add_norm(
    x: jax.Array, partials: jax.Array | None, weight: jax.Array, dtype: DTypeLike, config: ModelConfig, card: Card
) -> tuple[jax.Array, jax.Array]:
    layout = mosaic.flat_layout(x.shape[1], widest=4)

    def kernel(x_gmem: Any, partials_gmem: Any, weight_gmem: Any, sum_gmem: Any, normed_gmem: Any) -> None:
        row = lax.axis_index("row")
        vector = mosaic.load(x_gmem.at[row], layout)
        if partials_gmem is not None:
            vector += mosaic.load_total(partials_gmem, row, slice(None), layout)
        scale = mosaic.load(weight_gmem, layout) + config.norm_offset
        mosaic.store(normed_gmem.at[row], vector * mosaic.inverse_rms(vector, config.norm_eps) * scale)
        mosaic.store(sum_gmem.at[row], vector)

    out = jax.ShapeDtypeStruct(x.shape, x.dtype), mosaic.with_spare_rows(len(x), x.shape[1], dtype)
    return mosaic.launch(kernel, card, name="add_norm", grid={"row": len(x)}, out=out)(x, partials, weight)
