"""GGUF's types of block as `Coded`, with every value unchanged."""

from collections.abc import Callable
from typing import NamedTuple

import gguf
import jax.numpy as jnp
import numpy as np

from ...model.weights import coded
from ...model.weights.coded import Coded, Coding

FLOATS: dict[str, np.dtype] = {"F32": np.dtype("<f4"), "F16": np.dtype("<f2"), "BF16": jnp.dtype(jnp.bfloat16)}

_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

Fields = dict[str, np.ndarray]  # those of a `Coded`, by block, with `codes` in place of the words


class _Type(NamedTuple):
    coding: Coding
    split: Callable[[np.ndarray], Fields]  # takes uint8 [blocks, bytes]


def _half(blocks: np.ndarray, at: int) -> np.ndarray:
    return np.ascontiguousarray(blocks[:, at : at + 2]).view("<f2")


def _pieces(data: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Of each run of bytes: the lowest bits of all of them, and then the next bits of all, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return (data.reshape(len(data), -1, 1, run) >> shifts & (1 << bits) - 1).reshape(len(data), -1)


def _of_32(offset: bool, fifth_bits: bool) -> Callable[[np.ndarray], Fields]:
    def split(blocks: np.ndarray) -> Fields:
        codes = _pieces(blocks[:, -16:], 4, 16)
        if fifth_bits:
            codes |= _pieces(blocks[:, -20:-16], 1, 1) << 4
        return {"codes": codes, "scales": _half(blocks, 0)} | ({"offsets": _half(blocks, 2)} if offset else {})

    return split


def _q8_0(blocks: np.ndarray) -> Fields:
    return {"codes": blocks[:, 2:] ^ 128, "scales": _half(blocks, 0)}


def _mxfp4(blocks: np.ndarray) -> Fields:
    return {"codes": _pieces(blocks[:, 1:], 4, 16), "scales": np.ldexp(np.float32(1), blocks[:, :1].astype(int) - 128)}


def _q2_k(blocks: np.ndarray) -> Fields:
    fields = {"codes": _pieces(blocks[:, 16:80], 2, 32), "scales": blocks[:, :16] & 15, "offsets": blocks[:, :16] >> 4}
    return fields | {"units": _half(blocks, 80), "offset_units": -_half(blocks, 82)}


def _q3_k(blocks: np.ndarray) -> Fields:
    codes = _pieces(blocks[:, 32:96], 2, 32) | _pieces(blocks[:, :32], 1, 32) << 2
    scales = _pieces(blocks[:, 96:104], 4, 8) | _pieces(blocks[:, 104:108], 2, 4) << 4
    return {"codes": codes, "scales": scales.view(np.int8) - 32, "units": _half(blocks, 108)}


def _q4_k(blocks: np.ndarray) -> Fields:
    scales, minima, rest = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    return {
        "codes": _pieces(blocks[:, -128:], 4, 32),
        "scales": np.concatenate([scales & 63, rest & 15 | scales >> 6 << 4], axis=1).view(np.int8),
        "offsets": np.concatenate([minima & 63, rest >> 4 | minima >> 6 << 4], axis=1).view(np.int8),
        "units": _half(blocks, 0),
        "offset_units": -_half(blocks, 2),
    }


def _q5_k(blocks: np.ndarray) -> Fields:
    fields = _q4_k(blocks)
    return fields | {"codes": fields["codes"] | _pieces(blocks[:, 16:48], 1, 32) << 4}


def _q6_k(blocks: np.ndarray) -> Fields:
    codes = _pieces(blocks[:, :128], 4, 64) | _pieces(blocks[:, 128:192], 2, 32) << 4
    return {"codes": codes, "scales": blocks[:, 192:208].view(np.int8), "units": _half(blocks, 208)}


def _iq4_xs(blocks: np.ndarray) -> Fields:
    scales = _pieces(blocks[:, 4:8], 4, 1) | _pieces(blocks[:, 2:4], 2, 1) << 4
    return {"codes": _pieces(blocks[:, 8:], 4, 16), "scales": scales.view(np.int8) - 32, "units": _half(blocks, 0)}


_TYPES = {
    "Q4_0": _Type(Coding(4, 32, "float16", zero=8), _of_32(offset=False, fifth_bits=False)),
    "Q4_1": _Type(Coding(4, 32, "float16", offset_dtype="float16"), _of_32(offset=True, fifth_bits=False)),
    "Q5_0": _Type(Coding(5, 32, "float16", zero=16), _of_32(offset=False, fifth_bits=True)),
    "Q5_1": _Type(Coding(5, 32, "float16", offset_dtype="float16"), _of_32(offset=True, fifth_bits=True)),
    "Q8_0": _Type(Coding(8, 32, "float16", zero=128), _q8_0),
    "Q2_K": _Type(Coding(4, 16, "int8", offset_dtype="int8", span=256), _q2_k),
    "Q3_K": _Type(Coding(4, 16, "int8", zero=4, span=256), _q3_k),
    "Q4_K": _Type(Coding(4, 32, "int8", offset_dtype="int8", span=256), _q4_k),
    "Q5_K": _Type(Coding(5, 32, "int8", offset_dtype="int8", span=256), _q5_k),
    "Q6_K": _Type(Coding(6, 16, "int8", zero=32, span=256), _q6_k),
    "IQ4_NL": _Type(Coding(4, 32, "float16", table=_IQ4), _of_32(offset=False, fifth_bits=False)),
    "IQ4_XS": _Type(Coding(4, 32, "int8", table=_IQ4, span=256), _iq4_xs),
    "MXFP4": _Type(Coding(4, 32, "float32", table=_FP4), _mxfp4),
}
CODINGS = {name: kind.coding for name, kind in _TYPES.items()}


def is_decodable(name: str) -> bool:
    kind = gguf.GGMLQuantizationType[name]
    try:
        gguf.quants.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def as_coded(rows: np.ndarray, name: str) -> Coded:
    """rows: uint8 [out, bytes], of a type in `CODINGS`."""
    coding, split = _TYPES[name]
    _, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    fields = {key: values.reshape(len(rows), -1) for key, values in split(rows.reshape(-1, size)).items()}
    fields["words"] = coded.pack(fields.pop("codes"), coding.bits)
    dtypes = coding.fields(coded.RUN)
    return Coded({key: values.astype(dtypes[key][1], copy=False) for key, values in fields.items()}, coding)


def as_floats(rows: np.ndarray, name: str) -> np.ndarray:
    """Of any type."""
    if name in FLOATS:
        return rows.view(FLOATS[name])
    return gguf.quants.dequantize(rows, gguf.GGMLQuantizationType[name])
