"""4-bit weights in memory: the packed layout, rounding to it, and unpacking from it."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import DTypeLike

GROUP_SIZES = (128, 64, 32)

# A packed matrix is padded to whole tiles. In a tile, nibble j of word i holds input j * QUARTER + i, so a shift and
# a mask turn a run of words into a run of inputs and no value has to move between a GPU's threads.
TILE_OUT = 64
TILE_IN = 256
QUARTER = TILE_IN // 4
_SLAB = 512 * TILE_OUT  # rows


class Int4Weight(struct.PyTreeNode):
    """An [out, in] matrix of (q - zero) * scale, with q in 0..15. Each group of inputs has its own zero and scale."""

    packed: jax.Array  # uint16 [padded out, padded in / 4]
    scales: jax.Array  # [padded in / group, padded out], in the activations' dtype; 0 in the padding
    zeros: jax.Array  # like scales; whole numbers
    shape: tuple[int, int] = struct.field(pytree_node=False)
    order: jax.Array | None = None  # int32 [in]: the input that each column takes, where groups were scattered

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

    def select(self, cut: Callable[[Any], Any]) -> "Rounded":
        """The same rows, or the same whole groups, of each array."""
        return Rounded(cut(self.q), cut(self.scales), cut(self.zeros), self.order)


@jax.jit
def pack(q: jax.Array, scales: jax.Array, zeros: jax.Array, order: jax.Array | None = None) -> Int4Weight:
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
    )


def blank(shape: tuple[int, ...], group: int, dtype: DTypeLike, reordered: bool) -> Int4Weight:
    """With the arrays that `pack` would give, and far quicker to trace."""
    outputs, inputs = shape
    padded_out = outputs + -outputs % TILE_OUT
    padded_in = inputs + -inputs % TILE_IN
    scales = jnp.zeros((padded_in // group, padded_out), dtype)
    order = jnp.zeros(inputs, jnp.int32) if reordered else None
    return Int4Weight(jnp.zeros((padded_out, padded_in // 4), jnp.uint16), scales, scales, (outputs, inputs), order)


@jax.jit
def unpack(weight: Int4Weight) -> Rounded:
    outputs, inputs = weight.shape
    groups = weight.shape[1] // weight.group_size
    q = _nibbles(weight).reshape(len(weight.packed), -1)[:outputs, :inputs].astype(jnp.uint8)
    return Rounded(
        q, weight.scales.T[:outputs, :groups], weight.zeros.T[:outputs, :groups].astype(jnp.uint8), weight.order
    )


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


def in_slabs(make: Callable[[Any], Int4Weight], source: jax.Array | Rounded) -> Int4Weight:
    """`make(source)`, some rows at a time. At once, a layer's experts would take several times their size."""
    values = source.q if isinstance(source, Rounded) else source
    if len(values) <= _SLAB or isinstance(values, jax.core.Tracer):
        return make(source)
    slabs = []
    for start in range(0, len(values), _SLAB):
        cut = operator.itemgetter(slice(start, start + _SLAB))
        slabs.append(jax.block_until_ready(make(source.select(cut) if isinstance(source, Rounded) else cut(source))))
    return slabs[0].replace(
        packed=jnp.concatenate([slab.packed for slab in slabs]),
        scales=jnp.concatenate([slab.scales for slab in slabs], axis=1),
        zeros=jnp.concatenate([slab.zeros for slab in slabs], axis=1),
        shape=values.shape,
    )


def dequantize(weight: Int4Weight) -> jax.Array:
    """Returns the [out, in] matrix, in the scales' dtype and the inputs' own order."""
    dense = (_nibbles(weight).astype(weight.dtype) - weight.zeros.T[..., None]) * weight.scales.T[..., None]
    dense = dense.reshape(len(dense), -1)[: weight.shape[0], : weight.shape[1]]
    return dense if weight.order is None else dense[:, jnp.argsort(weight.order)]


def rows_of(weight: jax.Array | Int4Weight, start: jax.Array, count: int) -> jax.Array | Int4Weight:
    """Of a dense or int4 matrix."""
    if not isinstance(weight, Int4Weight):
        return jax.lax.dynamic_slice_in_dim(weight, start, count)
    packed = jax.lax.dynamic_slice_in_dim(weight.packed, start, count)
    scales, zeros = (jax.lax.dynamic_slice_in_dim(each, start, count, axis=1) for each in (weight.scales, weight.zeros))
    return Int4Weight(packed, scales, zeros, (count, weight.shape[1]), weight.order)


class LaidOut(struct.PyTreeNode):
    """A dense or int4 matrix in a layout that is one back end's own. Only an engine holds these."""

    shape: tuple[int, ...] = struct.field(pytree_node=False)
    dtype: DTypeLike = struct.field(pytree_node=False)  # that of the plain matrix, whatever its values are held in

    def plain(self) -> jax.Array | Int4Weight:
        """The matrix that it was made from, bit for bit."""
        raise NotImplementedError


class Stack(struct.PyTreeNode):
    """Matrices that share an input and can't be one, because a checkpoint packs them in different ways."""

    pieces: tuple[jax.Array | Int4Weight | LaidOut, ...]

    @property
    def dtype(self) -> DTypeLike:
        return self.pieces[0].dtype

    @property
    def shape(self) -> tuple[int, int]:
        return sum(piece.shape[0] for piece in self.pieces), self.pieces[0].shape[1]


Weight = jax.Array | Int4Weight | LaidOut | Stack
