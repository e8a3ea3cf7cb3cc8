"""Weights as codes of 4 to 8 bits with scales. It holds int8, and GGUF's blocks, exactly.

    weight = unit * scale * level(code) + offset_unit * offset

A group of inputs shares a scale and an offset, and a span of groups shares the two units. Only the scale is required.

Each run of 32 inputs takes `bits` 32-bit words. Call inputs 4f to 4f + 3 its *four* number f. They lie in the four
bytes of a word: with 8 bits in word f, and else with their low nibbles in word f // 2, the even f lowest. Any higher
bits follow in one or two more words, in the order of f from each byte's lowest bit up.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import DTypeLike

from .turns import Turn, TurnKind

RUN = 32
FOURS = RUN // 4
EACH_BYTE = 0x01010101
UNIT_DTYPE = "float16"

Word = TypeVar("Word", bound=Any)  # whatever shifts and masks: an array, or a kernel's vector


class Coding(NamedTuple):
    bits: int  # 4, 5, 6 or 8
    group: int  # 16, 32, 64 or 128
    scale_dtype: str
    zero: int = 0  # the level is the code less this. With 8 bits it is 128
    table: tuple[int, ...] = ()  # or else each 4-bit code's level, from -127 to 127
    offset_dtype: str | None = None
    span: int | None = None
    order: str | None = None  # as in `Packing`
    turn: TurnKind | None = None

    @property
    def bare(self) -> "Coding":
        """As a `Coded` has it, which holds any order and turn as arrays."""
        return self._replace(order=None, turn=None)

    def fields(self, inputs: int) -> dict[str, tuple[int, str]]:
        """The arrays of a `Coded` that have a row for each output: their widths and dtypes."""
        found = {"words": (inputs // RUN * self.bits, "uint32"), "scales": (inputs // self.group, self.scale_dtype)}
        if self.offset_dtype:
            found["offsets"] = inputs // self.group, self.offset_dtype
        if self.span:
            found["units"] = inputs // self.span, UNIT_DTYPE
        if self.span and self.offset_dtype:
            found["offset_units"] = found["units"]
        return found

    def cut_at(self, inputs: int) -> "Coding":
        """With a span that lets its rows be cut at every multiple of so many inputs."""
        return self._replace(span=math.gcd(self.span, inputs)) if self.span else self


def symmetric(bits: int, group: int) -> Coding:
    """What headrace itself rounds to."""
    return Coding(bits, group, "bfloat16", zero=1 << bits - 1)


class Coded(struct.PyTreeNode):
    """An [out, in] matrix, on the host or a device."""

    fields: dict[str, Any]  # see `Coding.fields`
    coding: Coding = struct.field(pytree_node=False)
    dtype: DTypeLike = struct.field(pytree_node=False, default=np.dtype(np.float32))  # that it is unpacked to
    order: jax.Array | None = None  # as in `Int4Weight`
    turn: Turn | None = None

    @property
    def shape(self) -> tuple[int, int]:
        outputs, groups = self.fields["scales"].shape
        return outputs, groups * self.coding.group

    @property
    def arrays(self) -> list[Any]:
        return [self.fields[name] for name in sorted(self.fields)]

    def with_arrays(self, arrays: Sequence[Any]) -> "Coded":
        return self.replace(fields=dict(zip(sorted(self.fields), arrays, strict=True)))

    def select(self, cut: Callable[[Any], Any]) -> "Coded":
        """The same rows of each array."""
        return self.with_arrays([cut(array) for array in self.arrays])

    def cut_at(self, inputs: int) -> "Coded":
        """See `Coding.cut_at`."""
        coding = self.coding.cut_at(inputs)
        if not self.coding.span or not coding.span:
            return self
        times = self.coding.span // coding.span
        units = {name: array.repeat(times, axis=1) for name, array in self.fields.items() if name.endswith("units")}
        return self.replace(fields=self.fields | units, coding=coding)


def blank(shape: tuple[int, ...], coding: Coding, dtype: DTypeLike) -> Coded:
    outputs, inputs = shape
    fields = {name: jnp.zeros((outputs, width), kind) for name, (width, kind) in coding.fields(inputs).items()}
    return Coded(fields, coding.bare, jnp.dtype(dtype))


def pack(codes: Any, bits: int) -> Any:
    """codes: uint8 [out, in], on the host or a device. Returns the words."""
    arrays = np if isinstance(codes, np.ndarray) else jnp
    fours = arrays.reshape(codes, -1).view(np.uint32).reshape(-1, FOURS)
    if bits == 8:
        return fours.reshape(len(codes), -1)
    low = fours & 15 * EACH_BYTE
    words = [low[:, 0::2] | low[:, 1::2] << 4]
    if more := bits - 4:
        shifts = np.arange(0, 8, more, dtype=np.uint32)
        high = (fours >> 4 & ((1 << more) - 1) * EACH_BYTE).reshape(len(fours), more, -1)
        words.append((high << shifts).sum(-1, dtype=np.uint32))
    return arrays.concatenate(words, axis=1).reshape(len(codes), -1)


def four(words: Callable[[int], Word], index: int, bits: int) -> Word:
    """The codes of one four, a byte each. `words(i)` is word i of its run."""
    if bits == 8:
        return words(index)
    low = words(index // 2) >> 4 * (index % 2) & 15 * EACH_BYTE
    if not (more := bits - 4):
        return low
    word, place = divmod(index * more, 8)
    high = words(4 + word)
    high = high << 4 - place if place < 4 else high >> place - 4
    return low | high & (((1 << more) - 1) << 4) * EACH_BYTE


def unpack(words: Any, bits: int) -> Any:
    """The reverse of `pack`."""
    arrays = np if isinstance(words, np.ndarray) else jnp
    runs = words.reshape(-1, bits)
    fours = arrays.stack([four(lambda i: runs[:, i], index, bits) for index in range(FOURS)], axis=1)
    return fours.view(np.uint8).reshape(len(words), -1)


def by_group(weight: Coded, name: str) -> Any:
    """The scales or the offsets, times any units: float32 [out, groups]."""
    values = weight.fields[name].astype(np.float32)
    if not (span := weight.coding.span):
        return values
    units = weight.fields["units" if name == "scales" else "offset_units"]
    return values * units.astype(np.float32).repeat(span // weight.coding.group, axis=1)


def levels(weight: Coded) -> Any:
    """int8 [out, in]."""
    coding = weight.coding
    codes = unpack(weight.fields["words"], coding.bits)
    if coding.table:
        arrays = np if isinstance(codes, np.ndarray) else jnp
        return arrays.asarray(coding.table, np.int8)[codes]
    return (codes - np.uint8(coding.zero)).view(np.int8)


def values(weight: Coded) -> Any:
    """float32 [out, in], as it is stored: before any order or turn is undone."""
    groups = levels(weight).reshape(weight.shape[0], -1, weight.coding.group)
    dense = groups * by_group(weight, "scales")[..., None]
    if weight.coding.offset_dtype:
        dense += by_group(weight, "offsets")[..., None]
    return dense.reshape(weight.shape)


GENERAL = Coding(8, 16, "float32", zero=128, offset_dtype="float32")


def generalised(weight: Coded) -> Coded:
    """The same values in the one coding that holds any other's. It takes 12 bits a weight."""
    scales = by_group(weight, "scales")
    offsets = by_group(weight, "offsets") if weight.coding.offset_dtype else np.zeros_like(scales)
    times = weight.coding.group // GENERAL.group
    fields = {"scales": scales.repeat(times, axis=1), "offsets": offsets.repeat(times, axis=1)}
    fields["words"] = pack(levels(weight).view(np.uint8) ^ 128, 8)
    return weight.replace(fields=fields, coding=GENERAL)


@functools.partial(jax.jit, static_argnames="coding")
def quantize(weight: jax.Array, coding: Coding, turn: Turn | None = None) -> Coded:
    """Rounds weight: [out, in] to nearest. Without offsets, a group's levels are even about 0."""
    groups = (turn.stored(weight) if turn else weight.astype(jnp.float32)).reshape(len(weight), -1, coding.group)
    table = np.array(coding.table or range(-coding.zero, (1 << coding.bits) - coding.zero), np.float32)
    fields: dict[str, jax.Array] = {}

    def keep(name: str, units_name: str, wanted: jax.Array, dtype: str, up: bool) -> jax.Array:
        """Stores scales or offsets as nearly as the coding can, and returns what it has stored."""
        if coding.span:
            spans = wanted.reshape(len(wanted), -1, coding.span // coding.group)
            units = _rounded_to(jnp.abs(spans).max(-1) / 126 + 2**-24, UNIT_DTYPE)
            steps = spans / units[..., None]
            stored = (jnp.ceil(steps) if up else jnp.round(steps)).clip(-127, 127)
            fields[units_name] = units.astype(UNIT_DTYPE)
            fields[name] = stored.reshape(wanted.shape).astype(dtype)
            return (stored * units[..., None]).reshape(wanted.shape)
        stored = _rounded_to(wanted, dtype)
        fields[name] = stored.astype(dtype)
        return stored

    low, high = groups.min(-1), groups.max(-1)
    if coding.offset_dtype:
        lowest = low - table.min() * (high - low) / np.ptp(table)
        offsets = keep("offsets", "offset_units", lowest, coding.offset_dtype, up=False)
        groups -= offsets[..., None]
        wanted = (high - low) / np.ptp(table)
    else:
        wanted = jnp.maximum(high, -low) / min(table.max(), -table.min())
    scales = keep("scales", "units", wanted, coding.scale_dtype, up=True)
    steps = groups / jnp.where(scales > 0, scales, 1)[..., None]
    if coding.table:
        codes = jnp.abs(steps[..., None] - table).argmin(-1)
    else:
        codes = jnp.round(steps).clip(table[0], table[-1]) + coding.zero
    fields["words"] = pack(codes.astype(jnp.uint8).reshape(weight.shape), coding.bits)
    return Coded(fields, coding, weight.dtype, None, turn)


def _rounded_to(values: jax.Array, dtype: str) -> jax.Array:
    """Still float32. Without the barrier, a cast and its inverse would be optimised away."""
    return jax.lax.optimization_barrier(values.astype(dtype)).astype(jnp.float32)
