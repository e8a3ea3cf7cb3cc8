"""4-bit weights in memory: the packed layout, rounding to it, and unpacking from it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

GROUP_SIZES = (128, 64, 32)

# A packed matrix is padded to whole tiles. In a tile, nibble j of word i holds input j * QUARTER + i, so a shift and
# a mask turn a run of words into a run of inputs and no value has to move between a GPU's threads.
TILE_OUT, TILE_IN = 64, 256
QUARTER = TILE_IN // 4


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
    more_out, more_in = -outputs % TILE_OUT, -inputs % TILE_IN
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


@jax.jit
def unpack(weight: Int4Weight) -> Rounded:
    (outputs, inputs), groups = weight.shape, weight.shape[1] // weight.group_size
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
    rows, shifts = len(weight.packed), jnp.arange(0, 16, 4, dtype=jnp.uint16)[:, None]
    return (weight.packed.reshape(rows, -1, 1, QUARTER) >> shifts & 15).reshape(rows, -1, weight.group_size)


@functools.partial(jax.jit, static_argnames="group_size")
def quantize(weight: jax.Array, group_size: int) -> Int4Weight:
    """Rounds weight: [out, in] to the nearest of 16 even steps that span each group's range and hold 0 exactly."""
    groups = weight.astype(jnp.float32).reshape(len(weight), -1, group_size)
    low, high = jnp.minimum(groups.min(-1), 0), jnp.maximum(groups.max(-1), 0)
    # The weights are rounded against the scale as it is stored. A cast and its inverse would be optimised away.
    info = jnp.finfo(weight.dtype)
    scales = jax.lax.reduce_precision((high - low) / 15, info.nexp, info.nmant)
    step = jnp.where(scales > 0, scales, 1)
    zeros = jnp.clip(jnp.round(-low / step), 0, 15)
    q = jnp.clip(jnp.round(groups / step[..., None]) + zeros[..., None], 0, 15)
    return pack(q.reshape(weight.shape), scales.astype(weight.dtype), zeros)


def dequantize(weight: Int4Weight) -> jax.Array:
    """Returns the [out, in] matrix, in the scales' dtype and the inputs' own order."""
    dense = (_nibbles(weight).astype(weight.dtype) - weight.zeros.T[..., None]) * weight.scales.T[..., None]
    dense = dense.reshape(len(dense), -1)[: weight.shape[0], : weight.shape[1]]
    return dense if weight.order is None else dense[:, jnp.argsort(weight.order)]


class LaidOut(struct.PyTreeNode):
    """A dense or int4 matrix in a layout that is one back end's own. Only an engine holds these."""

    shape: tuple[int, ...] = struct.field(pytree_node=False)
    dtype: Any = struct.field(pytree_node=False)  # that of the plain matrix, whatever its values are held in

    def plain(self) -> jax.Array | Int4Weight:
        """The matrix that it was made from, bit for bit."""
        raise NotImplementedError


class Stack(struct.PyTreeNode):
    """Matrices that share an input and can't be one, because a checkpoint packs them in different ways."""

    pieces: tuple[jax.Array | Int4Weight | LaidOut, ...]

    @property
    def dtype(self) -> jnp.dtype:
        return self.pieces[0].dtype

    @property
    def shape(self) -> tuple[int, int]:
        return sum(piece.shape[0] for piece in self.pieces), self.pieces[0].shape[1]


Weight = jax.Array | Int4Weight | LaidOut | Stack
