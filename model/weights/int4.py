"""4-bit weights in memory: the packed layout, rounding to it, and unpacking from it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import DTypeLike

from .turns import Turn

GROUP_SIZES = (128, 64, 32)

# A packed matrix is padded to whole tiles. In a tile, nibble j of word i holds input j * QUARTER + i, so a shift and
# a mask turn a run of words into a run of inputs and no value has to move between a GPU's threads.
TILE_OUT = 64
TILE_IN = 256
QUARTER = TILE_IN // 4
_KEPT_SHARES = (1.0, 0.94, 0.88, 0.82)


class Int4Weight(struct.PyTreeNode):
    """An [out, in] matrix of (q - zero) * scale, with q in 0..15. Each group of inputs has its own zero and scale."""

    packed: jax.Array  # uint16 [padded out, padded in / 4]
    scales: jax.Array  # [padded in / group, padded out], in the activations' dtype; 0 in the padding
    zeros: jax.Array  # like scales; whole numbers
    shape: tuple[int, int] = struct.field(pytree_node=False)
    order: jax.Array | None = None  # int32 [in]: the input that each column takes, where groups were scattered
    turn: Turn | None = None

    @property
    def dtype(self) -> jnp.dtype:
        return self.scales.dtype

    @property
    def group_size(self) -> int:
        return self.packed.shape[1] * 4 // self.scales.shape[0]


class Rounded(NamedTuple):
    """An `Int4Weight` as plain arrays, on the host or the device."""

    q: Any  # uint8 [out, in], in 0..15
    scales: Any  # [out, in / group]
    zeros: Any  # uint8, like scales
    order: Any = None
    turn: Turn | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.q.shape

    @property
    def arrays(self) -> list[Any]:
        """Those that have a row for each output."""
        return [self.q, self.scales, self.zeros]

    def with_arrays(self, arrays: Sequence[Any]) -> "Rounded":
        q, scales, zeros = arrays
        return self._replace(q=q, scales=scales, zeros=zeros)

    def select(self, cut: Callable[[Any], Any]) -> "Rounded":
        """The same rows of each array."""
        return self.with_arrays([cut(array) for array in self.arrays])


@jax.jit
def pack(
    q: jax.Array, scales: jax.Array, zeros: jax.Array, order: jax.Array | None = None, turn: Turn | None = None
) -> Int4Weight:
    """Takes the fields of a `Rounded`."""
    outputs, inputs = q.shape
    group = inputs // scales.shape[1]
    more_out = -outputs % TILE_OUT
    more_in = -inputs % TILE_IN
    tiles = jnp.pad(q.astype(jnp.uint16), ((0, more_out), (0, more_in))).reshape(outputs + more_out, -1, 4, QUARTER)
    words = tiles[:, :, 0] | tiles[:, :, 1] << 4 | tiles[:, :, 2] << 8 | tiles[:, :, 3] << 12
    padding = ((0, more_in // group), (0, more_out))
    return Int4Weight(
        packed=words.reshape(len(words), -1),
        scales=jnp.pad(scales.T, padding),
        zeros=jnp.pad(zeros.T.astype(scales.dtype), padding),
        shape=(outputs, inputs),
        order=order,
        turn=turn,
    )


def blank(shape: tuple[int, ...], group: int, dtype: DTypeLike) -> Int4Weight:
    """With the arrays that `pack` would give, and far quicker to trace."""
    outputs, inputs = shape
    padded_out = outputs + -outputs % TILE_OUT
    padded_in = inputs + -inputs % TILE_IN
    scales = jnp.zeros((padded_in // group, padded_out), dtype)
    return Int4Weight(jnp.zeros((padded_out, padded_in // 4), jnp.uint16), scales, scales, (outputs, inputs))


@jax.jit
def unpack(weight: Int4Weight) -> Rounded:
    outputs, inputs = weight.shape
    groups = weight.shape[1] // weight.group_size
    q = _nibbles(weight).reshape(len(weight.packed), -1)[:outputs, :inputs].astype(jnp.uint8)
    zeros = weight.zeros.T[:outputs, :groups].astype(jnp.uint8)
    return Rounded(q, weight.scales.T[:outputs, :groups], zeros, weight.order, weight.turn)


def unpack_on_host(packed: np.ndarray) -> np.ndarray:
    """Some rows of `Int4Weight.packed` as uint8 [rows, padded in]."""
    words = packed.reshape(len(packed), -1, QUARTER)
    q = np.empty((*words.shape[:2], 4, QUARTER), np.uint8)
    for j in range(4):
        q[:, :, j] = words >> 4 * j & 15
    return q.reshape(len(q), -1)


def _nibbles(weight: Int4Weight) -> jax.Array:
    """uint16 [padded out, groups, group]."""
    rows = len(weight.packed)
    shifts = jnp.arange(0, 16, 4, dtype=jnp.uint16)[:, None]
    return (weight.packed.reshape(rows, -1, 1, QUARTER) >> shifts & 15).reshape(rows, -1, weight.group_size)


def as_stored(scales: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rounded to `dtype`, and still float32. A cast and its inverse would be optimised away."""
    info = jnp.finfo(dtype)
    return jax.lax.reduce_precision(scales, info.nexp, info.nmant)


def round_to_nearest(
    groups: jax.Array, scale_dtype: DTypeLike, low_share: jax.Array | float = 1, high_share: jax.Array | float = 1
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """groups: float32 [out, groups, group]. Returns q, which is not yet clipped, and each group's scale and zero.

    The 16 even steps span these shares of a group's range below and above 0, and hold 0 exactly.
    """
    low = jnp.minimum(groups.min(-1, keepdims=True), 0) * low_share
    high = jnp.maximum(groups.max(-1, keepdims=True), 0) * high_share
    scales = as_stored((high - low) / 15, scale_dtype)
    step = jnp.where(scales > 0, scales, 1)
    zeros = jnp.round(-low / step).clip(0, 15)
    return jnp.round(groups / step) + zeros, scales, zeros


@functools.partial(jax.jit, static_argnames="group_size")
def quantize(weight: jax.Array, group_size: int) -> Int4Weight:
    """Rounds weight: [out, in] to nearest."""
    groups = weight.astype(jnp.float32).reshape(len(weight), -1, group_size)
    q, scales, zeros = round_to_nearest(groups, weight.dtype)
    return pack(q.clip(0, 15).reshape(weight.shape), scales[..., 0].astype(weight.dtype), zeros[..., 0])


@functools.partial(jax.jit, static_argnames="group_size")
def quantize_turned(weight: jax.Array, group_size: int, turn: Turn) -> Int4Weight:
    """Each group's steps span whichever share of its range loses least."""
    groups = turn.stored(weight).reshape(len(weight), -1, group_size)
    groups = jax.lax.optimization_barrier(groups)  # or else each share would compute it anew
    # An input's strength after scaling. A rotation evens that out.
    importance = turn.scales.reshape(-1, group_size) ** -2 if turn.rotation == 1 else 1

    def loss(share: jax.Array) -> jax.Array:
        q, scales, zeros = round_to_nearest(groups, weight.dtype, share, share)
        return (jnp.square((q.clip(0, 15) - zeros) * scales - groups) * importance).sum(-1, keepdims=True)

    shares = jnp.asarray(_KEPT_SHARES)
    best = shares[jax.lax.map(loss, shares).argmin(0)]
    q, scales, zeros = round_to_nearest(groups, weight.dtype, best, best)
    return pack(q.clip(0, 15).reshape(weight.shape), scales[..., 0].astype(weight.dtype), zeros[..., 0], None, turn)


def values(weight: Int4Weight) -> jax.Array:
    """The [out, in] matrix as it is stored, before any order or turn is undone, in the scales' dtype."""
    dense = (_nibbles(weight).astype(weight.dtype) - weight.zeros.T[..., None]) * weight.scales.T[..., None]
    return dense.reshape(len(dense), -1)[: weight.shape[0], : weight.shape[1]]


def rows_of(weight: Int4Weight, start: jax.Array, count: int) -> Int4Weight:
    packed = jax.lax.dynamic_slice_in_dim(weight.packed, start, count)
    scales, zeros = (jax.lax.dynamic_slice_in_dim(each, start, count, axis=1) for each in (weight.scales, weight.zeros))
    return weight.replace(packed=packed, scales=scales, zeros=zeros, shape=(count, weight.shape[1]))


def stacked(slabs: Sequence[Int4Weight]) -> Int4Weight:
    """One above another. All but the last are whole tiles."""
    return slabs[0].replace(
        packed=jnp.concatenate([slab.packed for slab in slabs]),
        scales=jnp.concatenate([slab.scales for slab in slabs], axis=1),
        zeros=jnp.concatenate([slab.zeros for slab in slabs], axis=1),
        shape=(sum(slab.shape[0] for slab in slabs), slabs[0].shape[1]),
    )
