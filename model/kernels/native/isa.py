"""The instruction sets that kernels are compiled for, and which of them this processor can run."""

import contextlib
import ctypes
import functools
import os
import sys
from dataclasses import dataclass

import llvmlite.binding as llvm

from ...base import sysctl
from ...base.errors import OptionError, brief

VARIABLE = "HEADRACE_CPU_ISA"
_X86 = "x86_64"
_ARM = "aarch64"
_AVX2 = ("avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
_DOTPROD = ("neon", "lse", "dotprod")
# LLVM misses these on some systems. Each has its word and bit in Linux's auxiliary vector, and its name on macOS.
_HWCAP, _HWCAP2 = 16, 26
_ARM_FEATURES = {
    "lse": (_HWCAP, 8, "FEAT_LSE"),
    "dotprod": (_HWCAP, 20, "FEAT_DotProd"),
    "i8mm": (_HWCAP2, 13, "FEAT_I8MM"),
}


@dataclass(frozen=True)
class InstructionSet:
    name: str
    architecture: str
    features: tuple[str, ...]  # as LLVM names them
    accumulators: int  # vectors of 16 lanes that stay in registers beside a product's operands
    fused: bool = True  # it has a fused multiply-add

    def has(self, feature: str) -> bool:
        return feature in self.features


@functools.cache
def host_architecture() -> str:
    name = llvm.get_process_triple().partition("-")[0]
    return _ARM if name == "arm64" else name


@functools.cache
def host_features() -> frozenset[str]:
    features = set()
    with contextlib.suppress(RuntimeError):  # LLVM can't tell on some systems
        features = {name for name, present in llvm.get_host_cpu_features().items() if present}
    if host_architecture() == _ARM:
        features |= {"neon", *arm_features()}
    return frozenset(features)


def arm_features() -> set[str]:
    if sys.platform == "darwin":
        return {name for name, (_, _, key) in _ARM_FEATURES.items() if sysctl.number(f"hw.optional.arm.{key}")}
    return {name for name, (word, bit, _) in _ARM_FEATURES.items() if _auxiliary(word) >> bit & 1}


def _auxiliary(word: int) -> int:
    read = ctypes.CDLL(None).getauxval
    read.restype = ctypes.c_ulong
    return read(ctypes.c_ulong(word))


def instruction_sets() -> list[InstructionSet]:
    """Newest first. `plain` uses no instruction by name, and so runs on any processor that LLVM knows."""
    return [
        InstructionSet("avx512_bf16", _X86, (*_AVX512, "avx512bf16"), accumulators=24),
        InstructionSet("avx512_vnni", _X86, _AVX512, accumulators=24),
        InstructionSet("avx_vnni", _X86, (*_AVX2, "avxvnni"), accumulators=6),
        InstructionSet("avx2", _X86, _AVX2, accumulators=6),
        InstructionSet("neon_i8mm", _ARM, (*_DOTPROD, "i8mm"), accumulators=6),
        InstructionSet("neon_dotprod", _ARM, _DOTPROD, accumulators=6),
        InstructionSet("neon", _ARM, ("neon",), accumulators=6),
        InstructionSet("plain", host_architecture(), (), accumulators=2, fused=False),
    ]


def can_run(isa: InstructionSet) -> bool:
    return isa.architecture == host_architecture() and host_features() >= set(isa.features)


def fastest() -> InstructionSet:
    """Intel multiplies bfloat16 pairs more slowly than float32. Only AMD's processors have SSE4a."""
    amd = "sse4a" in host_features()
    return next(isa for isa in instruction_sets() if can_run(isa) and (amd or not isa.has("avx512bf16")))


def choose() -> InstructionSet:
    """The fastest, unless the environment names another."""
    possible = {isa.name: isa for isa in instruction_sets() if can_run(isa)}
    name = os.environ.get(VARIABLE) or fastest().name
    if name not in possible:
        raise OptionError(f"{VARIABLE}={brief(name)} can't run on this processor; use one of {', '.join(possible)}")
    return possible[name]
