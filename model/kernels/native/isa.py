"""The instruction sets that kernels are compiled for, and which of them this processor can run."""

import functools
import os
from dataclasses import dataclass

import llvmlite.binding as llvm

from ...base.errors import OptionError, brief

VARIABLE = "HEADRACE_CPU_ISA"
_X86 = "x86_64"
_ARM = "aarch64"
_AVX2 = ("avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")


@dataclass(frozen=True)
class InstructionSet:
    name: str
    architecture: str
    features: tuple[str, ...]  # as LLVM names them
    accumulators: int  # vectors of 16 lanes that stay in registers beside a product's operands
    fused: bool  # it has a fused multiply-add

    def has(self, feature: str) -> bool:
        return feature in self.features


@functools.cache
def host_architecture() -> str:
    name = llvm.get_process_triple().partition("-")[0]
    return _ARM if name == "arm64" else name


@functools.cache
def host_features() -> frozenset[str]:
    try:
        return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    except RuntimeError:  # LLVM can't tell on some systems
        return frozenset()


def instruction_sets() -> list[InstructionSet]:
    """Fastest first. `plain` uses no instruction by name, and so runs on any processor that LLVM knows."""
    return [
        InstructionSet("avx512_bf16", _X86, (*_AVX512, "avx512bf16"), accumulators=24, fused=True),
        InstructionSet("avx512_vnni", _X86, _AVX512, accumulators=24, fused=True),
        InstructionSet("avx2", _X86, _AVX2, accumulators=6, fused=True),
        InstructionSet("neon", _ARM, (), accumulators=6, fused=True),
        InstructionSet("plain", host_architecture(), (), accumulators=2, fused=False),
    ]


def can_run(isa: InstructionSet) -> bool:
    return isa.architecture == host_architecture() and host_features() >= set(isa.features)


def choose() -> InstructionSet:
    """The fastest that runs here, unless the environment names another."""
    possible = {isa.name: isa for isa in instruction_sets() if can_run(isa)}
    name = os.environ.get(VARIABLE) or next(iter(possible))
    if name not in possible:
        raise OptionError(f"{VARIABLE}={brief(name)} can't run on this processor; use one of {', '.join(possible)}")
    return possible[name]
