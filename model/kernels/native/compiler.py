"""Turns LLVM modules into machine code, keeps that on disk, and loads it into this process."""

import ctypes
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

from ...base import sealed
from ...base.sources import SOURCES
from .isa import InstructionSet, host_architecture


def digest(facts: object) -> str:
    """Names machine code by all that it depends on. `facts` include the instruction set."""
    return hashlib.sha256(repr((SOURCES, llvmlite.__version__, llvm.get_process_triple(), facts)).encode()).hexdigest()


def machine_code(module: ir.Module, isa: InstructionSet) -> bytes:
    """An object file. It uses the set's features and no others, whichever processor this is."""
    machine = _machine(isa)
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    # The kernels say what is a vector and what is unrolled, to fit the registers.
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(parsed, passes)
    return machine.emit_object(parsed)


def kept(build: Callable[[], ir.Module], isa: InstructionSet, path: Path | None) -> bytes:
    """The machine code at `path`. If there is none, it is compiled and kept there."""
    code = sealed.read(path) if path else None
    if code is None:
        code = machine_code(build(), isa)
        if path:
            sealed.write(path, code)
    return code


def load(code: bytes, isa: InstructionSet) -> Callable[[str], int]:
    """Returns what gives a function's address."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(isa))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    # The code is never freed, not even at exit, when a call may still be in flight.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine.get_function_address


def _machine(isa: InstructionSet) -> Any:
    _initialise()
    own = isa.architecture == host_architecture()
    triple = llvm.get_process_triple() if own else f"{isa.architecture}-unknown-linux-gnu"
    features = ",".join(f"+{name}" for name in isa.features)
    return llvm.Target.from_triple(triple).create_target_machine(features=features, opt=3, jit=True)


@functools.cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
