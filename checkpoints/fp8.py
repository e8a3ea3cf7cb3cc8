"""Decodes the matrices of an FP8 or W8A8 release: 8-bit values, times one scale for each block, row or whole matrix."""

import math

import numpy as np

from ..model.base.errors import CheckpointError
from ..model.weights import coded
from ..model.weights.coded import Coded, Coding
from ..model.weights.int4 import GROUP_SIZES
from .stores import FLOATS, Entry, Read

DTYPES = ("F8_E4M3", "F8_E5M2")
SCALES = ("_scale_inv", "_scale")  # after the matrix's name. Both multiply
# For engines that round activations or the cache to 8 bits, which this one doesn't.
OTHER_SCALES = (
    ".input_scale",
    ".input_zero_point",
    ".activation_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".q_scale",
)
_EXPONENTS = ("U8", "F8_E8M0")  # a byte means 2^(byte - 127)


class Fp8Module:
    """A matrix, or a stack with one for each expert. Its scales' shape has been checked."""

    def __init__(self, values: Entry, scales: Entry, block: tuple[int, int] | None, read: Read) -> None:
        self._values = values
        self._scales = scales
        self._read = read
        *stack, outputs, inputs = values.shape
        blocks = {(): (outputs, inputs), (1,): (outputs, inputs), (1, 1): (outputs, inputs)}
        blocks |= {(outputs,): (1, inputs), (outputs, 1): (1, inputs)}
        if block:
            blocks = {(math.ceil(outputs / block[0]), math.ceil(inputs / block[1])): block}
        by_shape = {(*stack, *shape): size for shape, size in blocks.items()}
        if scales.shape not in by_shape or scales.dtype not in (*FLOATS, *_EXPONENTS):
            raise CheckpointError(
                f"tensor {scales.name} of {scales.path} is {scales.dtype}{list(scales.shape)}, "
                f"where an 8-bit matrix of {list(values.shape)} has floats of {list(list(by_shape)[-1])}; "
                "check quantization_config's block size"
            )
        self._block = by_shape[scales.shape]

    @property
    def shape(self) -> tuple[int, ...]:
        return self._values.shape

    def decode(self, index: int | None = None) -> np.ndarray:
        """As float32: all of it, or one matrix of a stack."""
        if index is None and len(self.shape) > 2:
            return np.stack([self.decode(i) for i in range(self.shape[0])])
        stored = self._read(self._values, index)
        every_value = np.arange(256, dtype=np.uint8).view(stored.dtype).astype(np.float32)
        matrix = every_value[stored.view(np.uint8)]
        rows = self.scales_by_row(index)
        width = self._block[1]
        for column in range(rows.shape[1]):
            matrix[:, column * width : (column + 1) * width] *= rows[:, column, None]
        return matrix

    def scales_by_row(self, index: int | None) -> np.ndarray:
        """float32 [out, blocks]."""
        outputs = self.shape[-2]
        scales = self._read(self._scales, index)
        if self._scales.dtype in _EXPONENTS:
            scales = np.exp2(np.asarray(scales).view(np.uint8) - 127.0)
        height = self._block[0]
        scales = np.asarray(scales, np.float32).reshape(math.ceil(outputs / height), -1)
        return scales.repeat(height, axis=0)[:outputs]


class Int8Module:
    """Whole numbers with a scale for each row, which stay as they are. It serves as a `PackedModule`."""

    def __init__(self, values: Entry, scales: Fp8Module, read: Read) -> None:
        self._values = values
        self._scales = scales
        self._read = read
        group = next((size for size in GROUP_SIZES if values.shape[-1] % size == 0), None)
        if group is None:
            raise CheckpointError(f"tensor {values.name} of {values.path} needs a multiple of 32 inputs")
        self.packing = Coding(8, group, "float32", zero=128)

    def decode(self, expert: int | None = None) -> Coded:
        codes = self._read(self._values, expert).view(np.uint8) ^ 128
        scales = self._scales.scales_by_row(expert).repeat(codes.shape[1] // self.packing.group, axis=1)
        return Coded({"words": coded.pack(codes, 8), "scales": scales}, self.packing)
