"""The table of LoRA adapters on a device, from which each row of a step takes its own.

Its layers are a tree like `Params.layers`, with a `LowRank` in the place of each `Linear`. In an engine its shapes
don't depend on the adapters in it, so loading one compiles nothing.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import DTypeLike

from ..config import ModelConfig
from . import parallel
from .lora import LoraFactors, head_spec, parts_of
from .params import Layer, Linear, LowRank, Params
from .specs import Spec, describe

NO_ADAPTER = -1
RANK_TILE = 4  # a table's rank is a multiple of it

Factors = Mapping[str, LoraFactors]  # as `by_part` gives them


class Ranks(NamedTuple):
    """The highest that a table has room for."""

    usual: int = 0
    experts: int = 0  # of each projection of a routed expert. With 0 they have no room

    def of(self, spec: Spec) -> int:
        """An expert's gate and up projections share their factors, which so have twice the rank."""
        return self.experts * len(spec.tensors) // spec.experts if spec.experts else self.usual


class AdapterTable(NamedTuple):
    layers: tuple[Layer, ...]  # with a `LowRank` for each `Linear` that has room, and None for all else
    head: LowRank | None

    def attached_to(self, params: Params) -> Params:
        def attach(weights: Linear, low_rank: LowRank | None) -> Linear:
            return weights if low_rank is None else weights.replace(low_rank=low_rank)

        return params.replace(layers=jax.tree.map(attach, params.layers, self.layers, is_leaf=_is_linear))


class Adapters(struct.PyTreeNode):
    table: AdapterTable
    places: jax.Array  # int32 [slots]: that of each sequence's adapter, or NO_ADAPTER

    def places_of(self, slots: jax.Array) -> jax.Array:
        return jnp.where(slots < 0, NO_ADAPTER, self.places[slots])

    def with_layers(self, layers: tuple[Layer, ...]) -> "Adapters":
        return self.replace(table=self.table._replace(layers=layers))


def _is_linear(node: object) -> bool:
    return isinstance(node, Linear)


def _for_each_matrix(config: ModelConfig, make: Callable[[Spec], LowRank | None]) -> AdapterTable:
    def entry(node: object) -> LowRank | None:
        return make(node.weight) if isinstance(node, Linear) else None  # type: ignore[arg-type]

    return AdapterTable(jax.tree.map(entry, describe(config).layers, is_leaf=_is_linear), make(head_spec(config)))


def _blank(spec: Spec, places: int, rank: int, dtype: DTypeLike, xp: ModuleType) -> LowRank:
    places *= spec.experts or 1
    widths = tuple(part.shape[-2] for part in parts_of(spec))
    a = xp.zeros((places, len(widths), rank, spec.shape[1]), dtype)
    return LowRank(a, xp.zeros((places, rank, sum(widths)), dtype), xp.zeros((places, len(widths)), np.int32), widths)


def _one_place(spec: Spec, factors: Factors, rank: int, dtype: DTypeLike, xp: ModuleType) -> LowRank:
    """`xp` is NumPy or JAX's."""
    blank = _blank(spec, 1, rank, dtype, xp)
    parts = parts_of(spec)
    if not any(part.name in factors for part in parts):
        return blank
    count = len(blank.a)
    a, b, ranks = [], [], []
    for part in parts:
        outputs, inputs = part.shape[-2:]
        own = factors.get(part.name) or LoraFactors(xp.zeros((0, inputs), dtype), xp.zeros((outputs, 0), dtype))
        padding = (0, 0), (0, rank - own.rank), (0, 0)
        a.append(xp.pad(own.a.reshape(count, own.rank, inputs), padding))
        b.append(xp.pad((own.b * own.scale).reshape(count, outputs, own.rank).swapaxes(1, 2), padding))
        ranks.append(own.rank)
    return blank.replace(
        a=xp.stack(a, axis=1).astype(dtype),
        b=xp.concatenate(b, axis=2).astype(dtype),
        ranks=xp.tile(np.array(ranks, np.int32), (count, 1)),
    )


def _in_tiles(rank: int) -> int:
    return rank + -rank % RANK_TILE


def make_adapters(config: ModelConfig, dtype: DTypeLike, places: int, ranks: Ranks, slots: int) -> Adapters:
    def entry(spec: Spec) -> LowRank | None:
        return _blank(spec, places, _in_tiles(ranks.of(spec)), dtype, jnp) if ranks.of(spec) else None

    return Adapters(_for_each_matrix(config, entry), jnp.full(slots, NO_ADAPTER, jnp.int32))


def table_of(factors: Factors, config: ModelConfig, dtype: DTypeLike, ranks: Ranks, n: int, index: int) -> AdapterTable:
    """One adapter as an engine's table with one place, on the host. It is the share of device `index` among n."""

    def entry(spec: Spec) -> LowRank | None:
        if not ranks.of(spec):
            return None
        whole = _one_place(spec, factors, _in_tiles(ranks.of(spec)), dtype, np)
        if n == 1:
            return whole
        if parallel.split_by_input(spec):
            return whole.replace(a=np.split(whole.a, n, axis=-1)[index])
        if spec.experts:
            one_expert = replace(spec, tensors=spec.tensors[: len(spec.tensors) // spec.experts])
            rows = parallel.rows_of(one_expert, config, n, index)
            return whole.replace(b=whole.b[..., rows], widths=(len(rows),))
        widths = tuple(len(parallel.rows_of(piece, config, n, index)) for piece in spec.split())
        return whole.replace(b=whole.b[..., parallel.rows_of(spec, config, n, index)], widths=widths)

    return _for_each_matrix(config, entry)


def own_table(factors: Factors, config: ModelConfig) -> AdapterTable:
    """A float32 table with one place, and with no room beyond what the adapter needs. It has a gradient."""

    def entry(spec: Spec) -> LowRank | None:
        ranks = [factors[part.name].rank for part in parts_of(spec) if part.name in factors]
        return _one_place(spec, factors, max(ranks), jnp.float32, jnp) if ranks else None

    return _for_each_matrix(config, entry)
