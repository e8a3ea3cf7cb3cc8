"""Decodes one packed module of a 4- or 8-bit checkpoint. Every layout means weight = (q - zero) * scale."""

import hashlib
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..model.base.errors import CheckpointError
from ..model.weights import coded
from ..model.weights.coded import Coded, Coding
from ..model.weights.formats import Packing
from ..model.weights.int4 import GROUP_SIZES, Rounded
from .schemes import Scheme
from .stores import FLOATS, Entry, Read


class Suffixes(NamedTuple):
    """The last part of each tensor's name."""

    values: str
    scales: str
    zeros: str
    order: str
    shape: str = ""


SUFFIXES = {
    "awq": Suffixes("qweight", "scales", "qzeros", ""),
    "gptq": Suffixes("qweight", "scales", "qzeros", "g_idx"),
    "compressed-tensors": Suffixes(
        "weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx", "weight_shape"
    ),
    "native": Suffixes("q", "scales", "zeros", "order"),
}
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where a word keeps each of its eight elements


class PackedModule:
    """A matrix, or a stack with one for each expert. It can be held in our layout with no change to any value."""

    def __init__(self, scheme: Scheme, entries: Mapping[str, Entry], shape: tuple[int, ...], read: Read) -> None:
        """`entries` is by suffix, and `shape` is the dense tensor's."""
        self._scheme = scheme
        self._entries = entries
        self._stack = shape[:-2]
        self._shape = shape[-2:]
        self._read_entry = read
        self._names = names = SUFFIXES[scheme.layout]
        some = next(iter(entries.values()))
        module = some.name.rpartition(".")[0]
        self._where = f"{module} of {some.path}"
        needed = [names.values, names.scales]
        if scheme.needs_zeros(module):
            needed.append(names.zeros)
        if scheme.reordered:
            needed.append(names.order)
        for suffix in needed:
            if suffix not in entries:
                raise CheckpointError(f"{self._where} lacks its tensor {suffix}; download the checkpoint again")
        if self._stack and names.order in entries:
            raise CheckpointError(f"{self._where} has experts with {names.order}, which is not implemented")
        groups = self._count_groups()
        self._group = self._group_size(groups)
        self._bits = self._count_bits()
        self._check_shapes(groups)
        order = self._order()
        common = math.gcd(self._group, shape[-1])  # the last group may be shorter
        size = next((size for size in GROUP_SIZES if common % size == 0), None)
        if size is None:
            raise CheckpointError(
                f"{self._where} has groups of {self._group} over {shape[-1]} inputs; "
                "only multiples of 32 are implemented"
            )
        self.packing: Packing | Coding = Packing(size, digest_of(order))
        if self._bits == 8:
            offsets = "float32" if names.zeros in entries else None
            self.packing = Coding(8, size, "float32", 128, offset_dtype=offsets, order=digest_of(order))

    def _count_bits(self) -> int:
        """A release may have both widths. Values of any other shape fail the check of shapes."""
        count = math.prod(self._entries[self._names.values].shape[len(self._stack) :])
        outputs, inputs = self._shape
        widths = self._scheme.widths
        return next((bits for bits in widths if count == outputs * -(-inputs * bits // 32)), widths[0])

    def _count_groups(self) -> int:
        """Along the inputs, as the scales have them. Scales of the wrong rank fail the check of shapes."""
        shape = self._entries[self._names.scales].shape[len(self._stack) :]
        if len(shape) != 2:
            return 1
        axis = 0 if self._scheme.layout in ("awq", "gptq") else 1
        return max(shape[axis], 1)

    def _group_size(self, groups: int) -> int:
        """Shapes alone can't tell two groups of 96 from one of 128 and one of 64."""
        inputs = self._shape[1]
        stated = [size for size in self._scheme.group_sizes if math.ceil(inputs / size) == groups > 1]
        if len(stated) == 1:
            return stated[0]
        if stated or inputs % groups:
            raise CheckpointError(
                f"{self._where} has {groups} groups for {inputs} inputs, and quantization_config doesn't show how "
                "large they are; check its group_size"
            )
        return inputs // groups

    def _check_shapes(self, groups: int) -> None:
        outputs, inputs = self._shape
        layout = self._scheme.layout
        output_words = -(-outputs * self._bits // 32)
        input_words = -(-inputs * self._bits // 32)
        values, scales, zeros = {
            "awq": [(inputs, output_words), (groups, outputs), (groups, output_words)],
            "gptq": [(input_words, outputs), (groups, outputs), (groups, output_words)],
            "compressed-tensors": [(outputs, input_words), (outputs, groups), (output_words, groups)],
            "native": [(outputs, inputs // 2), (outputs, groups), (outputs, groups)],
        }[layout]
        words = ("U8",) if layout == "native" else ("I32",)
        names = self._names
        for suffix, shape, dtypes in (
            (names.values, (*self._stack, *values), words),
            (names.scales, (*self._stack, *scales), FLOATS),
            (names.zeros, (*self._stack, *zeros), words),
            (names.order, (inputs,), ("I32", "I64")),
            ("" if self._stack else names.shape, (2,), ("I32", "I64")),
        ):
            entry = self._entries.get(suffix)
            if entry and (entry.shape != shape or entry.dtype not in dtypes):
                raise CheckpointError(
                    f"tensor {entry.name} of {entry.path} is {entry.dtype}{list(entry.shape)}, "
                    f"where a {self._bits}-bit {layout} matrix of {outputs} x {inputs} has {dtypes[0]}{list(shape)}; "
                    "other widths and layouts are not implemented"
                )

    def _read(self, suffix: str, expert: int | None = None) -> np.ndarray:
        return self._read_entry(self._entries[suffix], expert)

    def _order(self) -> np.ndarray | None:
        """The inputs, group by group. None if that is their own order."""
        if self._names.order not in self._entries:
            return None
        stored = self._read(self._names.order)
        plain = np.arange(self._shape[1])
        native = self._scheme.layout == "native"
        if not np.array_equal(np.sort(stored), plain if native else plain // self._group):
            raise CheckpointError(f"the {self._names.order} of {self._where} doesn't give each group its inputs")
        order = (stored if native else np.argsort(stored, kind="stable")).astype(np.int32)
        return None if np.array_equal(order, plain) else order

    def decode(self, expert: int | None = None) -> Rounded | Coded:
        outputs, inputs = self._shape
        names = self._names
        layout = self._scheme.layout
        values = self._read(names.values, expert)
        scales = self._read(names.scales, expert)
        order = self._order()
        ones, split = (0x11111111, _nibbles) if self._bits == 4 else (0x01010101, _bytes)
        if names.zeros in self._entries:
            zeros = self._read(names.zeros, expert)
        else:  # symmetric: every zero point is in the middle
            zeros = np.full((-(-outputs * self._bits // 32), scales.shape[1]), ones << self._bits - 1, np.uint32)
        if self._scheme.zeros_minus_one:
            zeros = zeros.view(np.uint32) + np.uint32(ones)  # to the whole word: some writers borrow across it
        if layout == "awq":
            q = _awq_nibbles(values).T
            zeros = _awq_nibbles(zeros).T
            scales = scales.T
        elif layout == "gptq":
            q = split(values.T)
            zeros = split(zeros).T
            scales = scales.T
        elif layout == "compressed-tensors":
            q = split(values)
            zeros = split(zeros.T).T
        else:
            q = _nibbles(values)
        if not np.isfinite(scales).all() or int(zeros.max()) >> self._bits:
            raise CheckpointError(f"{self._where} has a scale or zero point out of range; download it again")
        q = q[:outputs, :inputs] if order is None or layout == "native" else q[:outputs, order]
        times = self._group // self.packing.group
        stored_group = np.arange(inputs // self.packing.group) // times  # of each of ours
        scales = scales.take(stored_group, axis=1)
        zeros = zeros[:outputs].take(stored_group, axis=1)
        if isinstance(self.packing, Packing):
            return Rounded(q, scales, zeros, order)
        fields = {"words": coded.pack(q, 8), "scales": scales.astype(np.float32)}
        if self.packing.offset_dtype:
            fields["offsets"] = (128 - zeros.astype(np.float32)) * fields["scales"]
        return Coded(fields, self.packing.bare, order=order)  # type: ignore[arg-type]


def digest_of(array: np.ndarray | None) -> str | None:
    return None if array is None else hashlib.sha256(np.ascontiguousarray(array).tobytes()).hexdigest()


def _bytes(words: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(words).view(np.uint8)


def _nibbles(words: np.ndarray) -> np.ndarray:
    """Splits the last axis's little-endian words into uint8 values, lowest nibble first."""
    pairs = np.ascontiguousarray(words).view(np.uint8)
    return np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(pairs), -1)


def _awq_nibbles(words: np.ndarray) -> np.ndarray:
    by_word = _nibbles(words).reshape(len(words), -1, 8)
    return by_word[..., _AWQ_NIBBLES].reshape(len(words), -1)


def encode_compressed(module: str, weight: Rounded) -> dict[str, np.ndarray]:
    """One module's tensors in compressed-tensors' `pack-quantized`, which has no place for an order or a turn."""
    names = SUFFIXES["compressed-tensors"]
    q = np.asarray(weight.q, np.uint8)
    arrays = {names.scales: np.asarray(weight.scales), names.shape: np.array(q.shape, np.int64)}
    arrays[names.values] = _words(q)
    arrays[names.zeros] = _words(np.asarray(weight.zeros, np.uint8).T).T
    return {f"{module}.{suffix}": array for suffix, array in arrays.items()}


def _words(nibbles: np.ndarray) -> np.ndarray:
    """The reverse of `_nibbles`, as int32."""
    padded = np.pad(nibbles, ((0, 0), (0, -nibbles.shape[1] % 8)))
    return np.ascontiguousarray(padded[:, 0::2] | padded[:, 1::2] << 4).view("<i4")
