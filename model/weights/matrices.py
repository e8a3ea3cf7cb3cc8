"""The forms that a matrix can take, and what works on any of them."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import DTypeLike

from . import coded, int4
from .coded import Coded, Coding
from .int4 import Int4Weight, Rounded

Packed = Int4Weight | Coded  # as a parameter tree has it
Plain = jax.Array | Packed
Rows = Rounded | Coded  # packed, with a row of each array for each output, so that it can be cut and joined
OnHost = np.ndarray | Rows
SLAB = 512 * int4.TILE_OUT  # rows


class LaidOut(struct.PyTreeNode):
    """A matrix in a layout that is one back end's own. Only an engine holds these."""

    shape: tuple[int, ...] = struct.field(pytree_node=False)
    dtype: DTypeLike = struct.field(pytree_node=False)  # that of the plain matrix, whatever its values are held in

    def plain(self) -> Plain:
        """The matrix that it was made from, bit for bit."""
        raise NotImplementedError


class Stack(struct.PyTreeNode):
    """Matrices that share an input and can't be one, because a checkpoint packs them in different ways."""

    pieces: tuple[Plain | LaidOut, ...]

    @property
    def dtype(self) -> DTypeLike:
        return self.pieces[0].dtype

    @property
    def shape(self) -> tuple[int, int]:
        return sum(piece.shape[0] for piece in self.pieces), self.pieces[0].shape[1]


Weight = Plain | LaidOut | Stack


def is_weight(node: object) -> bool:
    """For `is_leaf`."""
    return isinstance(node, Packed | LaidOut | Stack)


def values(weight: Packed) -> jax.Array:
    """The [out, in] matrix as it is stored, in its `dtype`: before any order or turn is undone."""
    return int4.values(weight) if isinstance(weight, Int4Weight) else coded.values(weight).astype(weight.dtype)


def dequantize(weight: Plain) -> jax.Array:
    """The [out, in] matrix that it stands for."""
    if not isinstance(weight, Packed):
        return weight
    return _undone(values(weight), weight).astype(weight.dtype)


def to_dense(weight: Rows) -> np.ndarray:
    """The same on the host, in float32."""
    if isinstance(weight, Coded):
        return np.asarray(_undone(coded.values(weight), weight))
    groups = weight.q.reshape(*weight.scales.shape, -1).astype(np.float32) - weight.zeros[..., None]
    dense = (groups * weight.scales[..., None].astype(np.float32)).reshape(weight.shape)
    return np.asarray(_undone(dense, weight))


def _undone(stored: Any, weight: Packed | Rounded) -> Any:
    if weight.turn:
        stored = weight.turn.original(stored)
    return stored if weight.order is None else stored[:, weight.order.argsort()]


def as_stored_takes(x: jax.Array, weight: Packed) -> tuple[jax.Array, Any]:
    """x: [rows, in], reordered and turned as the matrix's columns are, and the matrix without those."""
    if weight.order is not None:
        x = x[:, weight.order]
    if weight.turn:
        x = weight.turn.inputs(x)
    return x, weight.replace(order=None, turn=None)


def rows_of(weight: Plain, start: jax.Array, count: int) -> Plain:
    def cut(array: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(array, start, count)

    if isinstance(weight, Int4Weight):
        return int4.rows_of(weight, start, count)
    return weight.select(cut) if isinstance(weight, Coded) else cut(weight)


def selected(matrix: Any, cut: Callable[[Any], Any]) -> Any:
    """Some rows of a dense matrix, or of `Rows`."""
    return matrix.select(cut) if isinstance(matrix, Rows) else cut(matrix)


def joined(parts: Sequence[Any], join: Callable[[list[Any]], Any] = np.concatenate) -> Any:
    """One matrix from several that are dense, or are `Rows` of one kind. It has the first one's order and turn."""
    first = parts[0]
    if not isinstance(first, Rows):
        return join(list(parts))
    return first.with_arrays([join(list(each)) for each in zip(*(part.arrays for part in parts), strict=True)])


def fits_int4(coding: Coding) -> bool:
    return (
        coding.bits == 4
        and coding.group in int4.GROUP_SIZES
        and not (coding.table or coding.offset_dtype or coding.span)
    )


def as_int4(weight: Coded) -> Rounded:
    """Of a coding that `fits_int4`, on the host."""
    scales = weight.fields["scales"]
    zeros = np.full(scales.shape, weight.coding.zero, np.uint8)
    return Rounded(coded.unpack(weight.fields["words"], 4), scales, zeros, weight.order, weight.turn)


def changed(weight: Rows, **changes: Any) -> Rows:
    """With other fields."""
    return weight._replace(**changes) if isinstance(weight, Rounded) else weight.replace(**changes)


def in_slabs(make: Callable[[Any], Packed], source: jax.Array | Rounded) -> Packed:
    """`make(source)`, some rows at a time. At once, a layer's experts would take several times their size."""
    rows = source.shape[0]
    if rows <= SLAB or isinstance(jax.tree.leaves(source)[0], jax.core.Tracer):
        return make(source)
    slabs: list[Any] = []
    for start in range(0, rows, SLAB):
        slabs.append(jax.block_until_ready(make(selected(source, operator.itemgetter(slice(start, start + SLAB))))))
    return joined(slabs, jnp.concatenate) if isinstance(slabs[0], Coded) else int4.stacked(slabs)
