"""The table of LoRA adapters on a device, from which each row of a step takes its own.

It is a tree like `Params.layers`, with a `LowRank` in the place of each `Linear`. Its shapes don't depend on the
adapters in it, so loading one compiles nothing.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import DTypeLike

from ..config import ModelConfig
from . import parallel
from .params import Layer, Linear, LowRank
from .specs import Spec, describe

NO_ADAPTER = -1
RANK_TILE = 4  # a table's rank is a multiple of it


class Factors(NamedTuple):
    """An adapter adds b @ a to a matrix."""

    a: np.ndarray  # float32 [rank, in]
    b: np.ndarray  # float32 [out, rank], times the adapter's scale


Table = tuple[Layer, ...]  # with a `LowRank` for each `Linear`, and None for all else


class Adapters(struct.PyTreeNode):
    table: Table
    places: jax.Array  # int32 [slots]: that of each sequence's adapter, or NO_ADAPTER

    def attached_to(self, layers: tuple[Layer, ...]) -> tuple[Layer, ...]:
        def attach(weights: Linear, low_rank: LowRank | None) -> Linear:
            return weights if low_rank is None else weights.replace(low_rank=low_rank)

        return jax.tree.map(attach, layers, self.table, is_leaf=lambda node: isinstance(node, Linear))


def adaptable(config: ModelConfig) -> list[Spec]:
    """The matrices that an adapter may change: those of the layers, but for the routed experts."""
    return jax.tree.leaves(_for_each_matrix(config, lambda spec: spec))


def _for_each_matrix(config: ModelConfig, make: Callable[[Spec], object]) -> Table:
    def entry(node: object) -> object:
        spec: Any = node.weight if isinstance(node, Linear) else None
        return make(spec) if spec and not spec.experts else None

    return jax.tree.map(entry, describe(config).layers, is_leaf=lambda node: isinstance(node, Linear))


def _blank(spec: Spec, places: int, rank: int, dtype: DTypeLike, zeros: Callable[..., Any]) -> LowRank:
    rank += -rank % RANK_TILE
    outputs, inputs = spec.shape
    widths = tuple(shape[0] for _, shape in spec.tensors)
    a = zeros((places, len(widths), rank, inputs), dtype)
    return LowRank(a, zeros((places, rank, outputs), dtype), zeros((places, len(widths)), np.int32), widths)


def make_adapters(config: ModelConfig, dtype: DTypeLike, places: int, rank: int, slots: int) -> Adapters:
    table = _for_each_matrix(config, lambda spec: _blank(spec, places, rank, dtype, jnp.zeros))
    return Adapters(table, jnp.full(slots, NO_ADAPTER, jnp.int32))


def table_of(
    factors: Mapping[str, Factors], config: ModelConfig, dtype: DTypeLike, rank: int, n: int, index: int
) -> Table:
    """One adapter as a table with one place, on the host. It is the share of device `index` among n."""

    def entry(spec: Spec) -> LowRank:
        whole: Any = _blank(spec, 1, rank, dtype, np.zeros)
        start = 0
        for part, (name, (width, _)) in enumerate(spec.tensors):
            if name in factors:
                a, b = factors[name]
                whole.a[0, part, : len(a)] = a
                whole.b[0, : len(a), start : start + width] = b.T
                whole.ranks[0, part] = len(a)
            start += width
        if n == 1:
            return whole
        if parallel.split_by_input(spec):
            return whole.replace(a=np.split(whole.a, n, axis=-1)[index])
        rows = parallel.rows_of(spec, config, n, index)
        widths = tuple(len(parallel.rows_of(piece, config, n, index)) for piece in spec.split())
        return whole.replace(b=whole.b[..., rows], widths=widths)

    return _for_each_matrix(config, entry)
