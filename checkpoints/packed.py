"""Decodes one packed module of a 4-bit checkpoint. Every layout means weight = (q - zero) * scale."""

import hashlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ..model.errors import CheckpointError
from ..model.weights.formats import Packing
from ..model.weights.int4 import GROUP_SIZES, Rounded
from .schemes import Scheme
from .stores import FLOATS, Entry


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
    """Its tensors' shapes have been checked. It can be held in our layout with no change to any 4-bit value."""

    def __init__(
        self, scheme: Scheme, entries: Mapping[str, Entry], shape: tuple[int, ...], read: Callable[[Entry], np.ndarray]
    ) -> None:
        """`entries` is by suffix, and `shape` is the dense matrix's."""
        self._scheme, self._entries, self._shape, self._read_entry = scheme, entries, shape, read
        self._names = names = SUFFIXES[scheme.layout]
        some = next(iter(entries.values()))
        module = some.name.rpartition(".")[0]
        self._where = f"{module} of {some.path}"
        needed = [names.values, names.scales, *[names.zeros] * scheme.needs_zeros(module)]
        for suffix in needed + [names.order] * scheme.reordered:
            if suffix not in entries:
                raise CheckpointError(f"{self._where} lacks its tensor {suffix}; download the checkpoint again")
        self._check_shapes()
        order = self._order()
        size = next((size for size in GROUP_SIZES if self._group % size == 0), None)
        if size is None:
            raise CheckpointError(f"{self._where} has groups of {self._group}; only multiples of 32 are implemented")
        self.packing = Packing(size, None if order is None else hashlib.sha256(order.tobytes()).hexdigest())

    def _check_shapes(self) -> None:
        (n, k), names, layout = self._shape, self._names, self._scheme.layout
        scales = self._entries[names.scales].shape
        groups = max(scales[layout in ("compressed-tensors", "native")] if len(scales) == 2 else 1, 1)
        if k % groups:
            raise CheckpointError(
                f"{self._where} has {groups} groups for {k} inputs; uneven groups are not implemented"
            )
        self._group, n8, k8 = k // groups, -(-n // 8), -(-k // 8)
        shapes = {
            "awq": [(k, n8), (groups, n), (groups, n8)],
            "gptq": [(k8, n), (groups, n), (groups, n8)],
            "compressed-tensors": [(n, k8), (n, groups), (n8, groups)],
            "native": [(n, k // 2), (n, groups), (n, groups)],
        }[layout]
        words = ("U8",) if layout == "native" else ("I32",)
        dtypes = words, FLOATS, words, ("I32", "I64"), ("I32", "I64")
        for suffix, shape, allowed in zip(names, [*shapes, (k,), (2,)], dtypes, strict=True):
            if (entry := self._entries.get(suffix)) and (entry.shape != shape or entry.dtype not in allowed):
                raise CheckpointError(
                    f"tensor {entry.name} of {entry.path} is {entry.dtype}{list(entry.shape)}, where a 4-bit {layout} "
                    f"matrix of {n} x {k} has {allowed[0]}{list(shape)}; other widths and layouts are not implemented"
                )

    def _read(self, suffix: str) -> np.ndarray:
        return self._read_entry(self._entries[suffix])

    def _order(self) -> np.ndarray | None:
        """The inputs, group by group. None if that is their own order."""
        if self._names.order not in self._entries:
            return None
        stored, plain = self._read(self._names.order), np.arange(self._shape[1])
        native = self._scheme.layout == "native"
        if not np.array_equal(np.sort(stored), plain if native else plain // self._group):
            raise CheckpointError(f"the {self._names.order} of {self._where} doesn't give each group its inputs")
        order = (stored if native else np.argsort(stored, kind="stable")).astype(np.int32)
        return None if np.array_equal(order, plain) else order

    def decode(self) -> Rounded:
        (n, k), names, layout = self._shape, self._names, self._scheme.layout
        values, scales, order = self._read(names.values), self._read(names.scales), self._order()
        symmetric = np.full((-(-n // 8), k // self._group), 0x88888888, np.uint32)
        zeros = self._read(names.zeros) if names.zeros in self._entries else symmetric
        if self._scheme.zeros_minus_one:
            zeros = zeros.view(np.uint32) + np.uint32(0x11111111)  # to the whole word: some writers borrow across it
        if layout == "awq":
            q, zeros = (
                _nibbles(a).reshape(len(a), -1, 8)[..., _AWQ_NIBBLES].reshape(len(a), -1).T for a in (values, zeros)
            )
            scales = scales.T
        elif layout == "gptq":
            q, zeros, scales = _nibbles(values.T), _nibbles(zeros).T, scales.T
        elif layout == "compressed-tensors":
            q, zeros = _nibbles(values), _nibbles(zeros.T).T
        else:
            q = _nibbles(values)
        if not np.isfinite(scales).all() or zeros.max() > 15:
            raise CheckpointError(f"{self._where} has a scale or zero point out of range; download it again")
        q = q[:n, :k] if order is None or layout == "native" else q[:n, order]
        times = self._group // self.packing.group
        return Rounded(q, scales.repeat(times, axis=1), zeros[:n].repeat(times, axis=1), order)


def _nibbles(words: np.ndarray) -> np.ndarray:
    """Splits the last axis's little-endian words into uint8 values, lowest nibble first."""
    pairs = np.ascontiguousarray(words).view(np.uint8)
    return np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(pairs), -1)


def encode(module: str, weight: Rounded) -> dict[str, np.ndarray]:
    """The native layout's tensors for one module."""
    q, names = np.asarray(weight.q, np.uint8), SUFFIXES["native"]
    arrays = q[:, 0::2] | q[:, 1::2] << 4, weight.scales, np.asarray(weight.zeros, np.uint8), weight.order
    return {f"{module}.{suffix}": np.asarray(a) for suffix, a in zip(names, arrays, strict=False) if a is not None}


def to_dense(weight: Rounded) -> np.ndarray:
    """float32 [out, in]."""
    groups = weight.q.reshape(*weight.scales.shape, -1).astype(np.float32) - weight.zeros[..., None]
    dense = (groups * weight.scales[..., None].astype(np.float32)).reshape(weight.q.shape)
    return dense if weight.order is None else dense[:, np.argsort(weight.order)]
