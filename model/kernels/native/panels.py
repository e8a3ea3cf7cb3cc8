"""The layout in which native kernels read a matrix: one stream of bytes, in the order in which they use them.

A panel is 64 outputs, and holds their inputs a group at a time. A group is some lines, and then any scales and zero
points. A line has a 32-bit word for each of the 64 outputs, which holds:

| Encoding | A word | Weight |
|---|---|---|
| float32 | one input | |
| bfloat16 | two inputs | |
| int16 | two inputs, of 13 bits | q * scale |
| int8 | four inputs | q * scale |
| int4 | eight inputs: byte j has input j in its low half, and input j + 4 in its high half | (q - zero) * scale |
| coded | one of `Coded`'s words | as in `Coded`, with several of its groups or one of its spans in a group here |

Outputs are padded with zeros to whole panels, and inputs to whole groups.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import DTypeLike

from ...base import numa
from ...weights import int4
from ...weights.coded import RUN, Coded, Coding
from ...weights.int4 import Int4Weight
from ...weights.matrices import LaidOut, Plain
from ...weights.turns import Turn
from . import memory

PANEL = 64
SHORT_RUN = 128  # see `shorts.py`
SHORT_PEAK = 4095
_INPUTS_A_WORD = {"float32": 1, "bfloat16": 2, "int16": 2, "int8": 4, "int4": 8}
_SLAB = 1 << 20  # weights that are converted at once, which a cache holds


class Format(NamedTuple):
    encoding: str
    group: int  # inputs
    scale_dtype: str | None = None
    zero_dtype: str | None = None
    coding: Coding | None = None

    @property
    def inputs_a_word(self) -> int:
        return _INPUTS_A_WORD[self.encoding]

    @property
    def lines(self) -> int:
        return self.group // RUN * self.coding.bits if self.coding else self.group // self.inputs_a_word

    @property
    def record(self) -> np.dtype:
        """One group of one panel."""
        if self.coding:
            fields = self.coding.fields(self.group).items()
            return np.dtype([(name, jnp.dtype(dtype), (count, PANEL)) for name, (count, dtype) in fields])
        return self._uncoded_record()

    def _uncoded_record(self) -> np.dtype:
        fields: list[Any] = [("words", np.uint32, (self.lines, PANEL))]
        if self.scale_dtype:
            fields.append(("scales", jnp.dtype(self.scale_dtype), (1, PANEL)))
        if self.zero_dtype:
            fields.append(("zeros", jnp.dtype(self.zero_dtype), (1, PANEL)))
        return np.dtype(fields)


class Panels(LaidOut):
    data: jax.Array  # uint8 [panels, groups, bytes of a record]
    format: Format = struct.field(pytree_node=False)
    order: jax.Array | None = None  # as in `Int4Weight`
    int8: "Panels | None" = None  # of a head: a rounded copy that products may read instead
    turn: Turn | None = None

    def plain(self) -> Plain:
        outputs, inputs = self.shape
        records = np.asarray(self.data).view(self.format.record)[..., 0]
        (device,) = self.data.devices()
        if coding := self.format.coding:
            fields = {name: _by_output(records[name])[:outputs] for name in coding.fields(inputs)}
            return Coded(jax.device_put(fields, device), coding, self.dtype, self.order, self.turn)
        words = _by_output(records["words"])[:outputs]
        if self.format.encoding != "int4":
            values = words.view(jnp.dtype(self.format.encoding))[:, :inputs]
            return jax.device_put(values.astype(self.dtype), device)
        q = np.stack([words & 0x0F0F0F0F, words >> 4 & 0x0F0F0F0F], axis=-1).view(np.uint8).reshape(self.shape)
        scales, zeros = (_by_output(records[name])[:outputs] for name in ("scales", "zeros"))
        return int4.pack(*jax.device_put((q, scales, zeros), device), self.order, self.turn)


def of_dense(weight: jax.Array, held: Any, dtype: DTypeLike) -> Panels:
    """`held` is float32 or bfloat16, and holds the weight exactly. `dtype` is what `plain` gives."""
    encoding = jnp.dtype(held).name
    sizes = [lines * _INPUTS_A_WORD[encoding] for lines in (64, 48, 32, 16)]  # up to 16 kB, for the first-level cache
    layout = Format(encoding, _group_for(weight.shape[1], sizes))

    def fields(rows: slice) -> dict[str, np.ndarray]:
        return {"words": _padded(np.asarray(weight)[rows].astype(held, copy=False), layout.group).view(np.uint32)}

    return Panels(weight.shape, dtype, _write(weight, weight.shape, layout, fields), layout)


def rounded_to_int8(weight: jax.Array, dtype: DTypeLike) -> Panels:
    return _rounded(weight, dtype, Format("int8", _group_for(weight.shape[1], [128, 64, 32]), "float32"), 127)


def rounded_to_shorts(weight: jax.Array) -> Panels:
    return _rounded(weight, jnp.float32, Format("int16", SHORT_RUN, "float32"), SHORT_PEAK)


def _rounded(weight: jax.Array, dtype: DTypeLike, layout: Format, peak: int) -> Panels:
    """Each group's largest magnitude becomes `peak`."""

    def fields(rows: slice) -> dict[str, np.ndarray]:
        values = _padded(np.asarray(weight)[rows].astype(np.float32), layout.group)
        groups = values.reshape(len(values), -1, layout.group)
        scales = np.abs(groups).max(-1) / peak
        with np.errstate(invalid="ignore"):  # a weight that isn't finite shows in its scale
            q = np.rint(groups / np.where(scales > 0, scales, 1)[..., None]).astype(layout.encoding)
        return {"words": q.reshape(len(q), -1).view(np.uint32), "scales": scales}

    return Panels(weight.shape, dtype, _write(weight, weight.shape, layout, fields), layout)


def of_int4(weight: Int4Weight) -> Panels:
    """Zero points take a byte each, unless a trainer has made them fractions."""
    zero_dtype = "uint8" if _are_bytes(weight.zeros) else weight.zeros.dtype.name
    layout = Format("int4", weight.group_size, weight.dtype.name, zero_dtype)
    groups = weight.shape[1] // layout.group

    def fields(rows: slice) -> dict[str, np.ndarray]:
        q = int4.unpack_on_host(np.asarray(weight.packed)[rows])[:, : weight.shape[1]]
        halves = np.ascontiguousarray(q).view(np.uint32)
        zeros = np.asarray(weight.zeros)[:groups, rows].T.astype(jnp.dtype(zero_dtype))
        scales = np.asarray(weight.scales)[:groups, rows].T
        return {"words": halves[:, ::2] | halves[:, 1::2] << 4, "scales": scales, "zeros": zeros}

    data = _write(weight.packed, weight.shape, layout, fields)
    return Panels(weight.shape, weight.dtype, data, layout, weight.order, turn=weight.turn)


def of_coded(weight: Coded) -> Panels:
    coding = weight.coding
    layout = Format("coded", coding.span or _group_for(weight.shape[1], [256, 128, 64, RUN]), coding=coding)

    def fields(rows: slice) -> dict[str, np.ndarray]:
        return {name: np.asarray(array)[rows] for name, array in weight.fields.items()}

    data = _write(weight.fields["words"], weight.shape, layout, fields)
    return Panels(weight.shape, weight.dtype, data, layout, weight.order, turn=weight.turn)


def _are_bytes(zeros: jax.Array) -> bool:
    if isinstance(zeros, jax.core.Tracer):
        return True
    values = np.asarray(zeros, np.float32)
    return bool((values == np.clip(np.rint(values), 0, 255)).all())


def _group_for(inputs: int, sizes: list[int]) -> int:
    """The largest that needs no padding, or else the smallest."""
    return next((size for size in sizes if inputs % size == 0), sizes[-1])


def _padded(values: np.ndarray, group: int) -> np.ndarray:
    more = -values.shape[1] % group
    return np.pad(values, ((0, 0), (0, more))) if more else np.ascontiguousarray(values)


def _by_output(field: np.ndarray) -> np.ndarray:
    """[panels, ..., PANEL] as [outputs, the rest]."""
    return np.ascontiguousarray(np.moveaxis(field, -1, 1)).reshape(len(field) * PANEL, -1)


def _write(
    source: jax.Array, shape: tuple[int, ...], layout: Format, fields: Callable[[slice], dict[str, np.ndarray]]
) -> jax.Array:
    """`fields` gives each field of the records for some outputs, as [outputs, all of its values]."""
    outputs, inputs = shape
    size = -(-outputs // PANEL), -(-inputs // layout.group), layout.record.itemsize
    if isinstance(source, jax.core.Tracer):  # only the shapes are wanted
        return jnp.zeros(size, jnp.uint8)
    data = memory.zeros(*size)
    records = data.view(layout.record)[..., 0]
    with numa.interleaved():
        for rows in _slabs(outputs, inputs):
            for name, values in fields(rows).items():
                target = np.moveaxis(records[name][rows.start // PANEL : -(-rows.stop // PANEL)], -1, 1)
                if more := -len(values) % PANEL:
                    values = np.pad(values, ((0, more), (0, 0)))
                target[...] = values.reshape(target.shape)
    (device,) = source.devices()
    return jax.device_put(data, device)  # a CPU device takes the pages over with no copy


def _slabs(outputs: int, inputs: int) -> Iterator[slice]:
    step = max(_SLAB // inputs // PANEL, 1) * PANEL
    for start in range(0, outputs, step):
        yield slice(start, min(start + step, outputs))
