"""Calls a kernel from JAX. It is compiled on first use, and registered as a target of XLA's foreign function interface.

The structs are read by offsets from `jaxlib/include/xla/ffi/api/c_api.h`. A test holds them against that header, and
the first-use check finds a release of JAX that has moved one.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jax
import llvmlite.binding as llvm
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.typing import DTypeLike
from llvmlite import ir

from ...base import sealed
from . import compiler, crew
from .buffers import STRAY, STRAY_BYTES, Buffer
from .code import Code, Kernel
from .isa import InstructionSet, fastest
from .values import I64, POINTER, VOID, Index, Value, ceil_div

OFFSETS = {
    "XLA_FFI_CallFrame.extension_start": 8,
    "XLA_FFI_CallFrame.args.args": 72,
    "XLA_FFI_CallFrame.rets.rets": 112,
    "XLA_FFI_CallFrame.attrs.attrs": 160,
    "XLA_FFI_Buffer.data": 24,
    "XLA_FFI_Buffer.dims": 40,
    "XLA_FFI_Scalar.value": 8,
    "XLA_FFI_Metadata_Extension.extension_base.type": 8,
    "XLA_FFI_Metadata_Extension.metadata": 24,
    "XLA_FFI_Metadata.api_version.major_version": 24,
    "XLA_FFI_Metadata.api_version.minor_version": 28,
    "XLA_FFI_Metadata.traits": 32,
}
_API_VERSION = (0, 3)
_METADATA = 1  # the type of extension with which XLA asks a handler for its version

Kinds = tuple[tuple[str, int] | None, ...]  # each array's dtype and rank

_lock = threading.Lock()


@dataclass(frozen=True)
class Cpu:
    """What kernels are compiled for and run on."""

    isa: InstructionSet
    threads: int = 1  # that share a call
    callers: int = 1  # devices that call at the same time, each with so many threads
    checked: bool = False  # every load and store is held against its buffer's bounds: see `strayed`
    folder: Path | None = field(default=None, compare=False, repr=False)  # where machine code is kept


class Signature(NamedTuple):
    """What a kernel's code depends on. Shapes are not part of it: the kernel reads them when it runs."""

    kernel: Callable[..., None]
    inputs: Kinds
    outputs: Kinds
    constants: tuple[tuple[str, Any], ...]


def call(
    kernel: Callable[..., None],
    cpu: Cpu,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    pools: Sequence[Any] = (),
    **constants: Any,
) -> list[jax.Array]:
    """Runs `kernel(k, *pools, *inputs, *outputs, **constants)`. Returns the pools, changed in place, and the outputs.

    An input may be None. `outputs` are shapes, and may include scratch memory that the threads share.
    """
    operands = [*pools, *inputs]
    signature = Signature(kernel, _kinds(operands), _kinds(outputs), tuple(constants.items()))
    with _lock:
        target = _register(signature, cpu.isa, cpu.checked, cpu.folder)
        hire(cpu)
    results = [jax.core.ShapedArray(a.shape, a.dtype) for a in (*outputs, *pools)]
    aliases = {i: len(outputs) + i for i in range(len(pools))}
    arrays = _primitive(kernel.__name__).bind(
        *(a for a in operands if a is not None),
        target=target,
        results=tuple(results),
        aliases=tuple(aliases.items()),
        threads=cpu.threads,
    )
    return [*arrays[len(outputs) :], *arrays[: len(outputs)]]


def _kinds(arrays: Sequence[Any]) -> Kinds:
    return tuple(None if a is None else (np.dtype(a.dtype).name, len(a.shape)) for a in arrays)


@functools.cache
def _primitive(name: str) -> Primitive:
    """`jax.ffi.ffi_call` under a kernel's own name, which is what a profile then shows."""

    def lower(context: Any, *operands: Any, target: str, results: Any, aliases: Any, threads: int) -> Any:
        rule = jax.ffi.ffi_lowering(target, operand_output_aliases=dict(aliases))
        return rule(context, *operands, threads=np.int64(threads))

    primitive = Primitive(f"native_{name}")
    primitive.multiple_results = True
    primitive.def_impl(lambda *operands, **settings: jax.jit(functools.partial(primitive.bind, **settings))(*operands))
    primitive.def_abstract_eval(lambda *_, results, **__: results)
    mlir.register_lowering(primitive, lower, platform="cpu")
    return primitive


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)


def ints(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.int32)


def hire(cpu: Cpu) -> None:
    """Starts as many helpers as `cpu` can keep busy."""
    runtime(cpu.folder).hire((min(cpu.threads, crew.MOST_THREADS) - 1) * cpu.callers)


def strayed() -> bool:
    """Whether a checked kernel has gone out of bounds since this was last asked."""
    stray = runtime().stray
    found, stray[0] = stray[0], 0
    return bool(found)


class Runtime(NamedTuple):
    shared: int  # the address of `crew.SHARED`
    hire: Callable[[int], None]
    stray: ctypes.Array[ctypes.c_uint8]


_runtimes: list[Runtime] = []  # a process has one


def runtime(folder: Path | None = None) -> Runtime:
    if not _runtimes:
        _runtimes.append(_load_runtime(folder))
    return _runtimes[0]


def _load_runtime(folder: Path | None) -> Runtime:
    """Loads the crew's code, which kernels then find by its symbols."""
    isa = fastest()
    calloc = ctypes.CDLL(None).calloc
    calloc.restype = ctypes.c_void_p
    shared = ceil_div(calloc(crew.SHARED_WORDS + 16, 8), 128) * 128  # never freed
    stray = (ctypes.c_uint8 * STRAY_BYTES)()
    llvm.add_symbol(crew.SHARED, shared)
    llvm.add_symbol(STRAY, ctypes.addressof(stray))
    path = folder and folder / f"headrace_crew_{compiler.digest(isa)[:24]}"
    find = compiler.load(compiler.kept(lambda: crew.build(isa), isa, path), isa)
    llvm.add_symbol(crew.RUN, find(crew.RUN))
    return Runtime(shared, ctypes.CFUNCTYPE(None, ctypes.c_int64)(find(crew.HIRE)), stray)


_targets: dict[str, int] = {}  # the address of each one's body


def kernel_at(body: int) -> str:
    """The name of the kernel whose body has that address."""
    target = next(target for target, address in _targets.items() if address == body)
    return target.removeprefix("headrace_").rpartition("_")[0]


def _register(signature: Signature, isa: InstructionSet, checked: bool, folder: Path | None) -> str:
    kernel = signature.kernel
    digest = compiler.digest((kernel.__module__, kernel.__name__, signature[1:], isa, checked))
    target = f"headrace_{kernel.__name__}_{digest[:24]}"
    if target not in _targets:
        runtime(folder)
        _add_target(target, compiler.kept(lambda: build(signature, isa, checked), isa, folder and folder / target), isa)
    return target


def load(target: str, cpu: Cpu) -> bool:
    """A kernel that an earlier process has compiled. False if its machine code is gone."""
    with _lock:
        hire(cpu)
        if target not in _targets and cpu.folder and (code := sealed.read(cpu.folder / target)):
            _add_target(target, code, cpu.isa)
        return target in _targets


def _add_target(target: str, code: bytes, isa: InstructionSet) -> None:
    find = compiler.load(code, isa)
    handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(find("handler"))
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(handler), platform="cpu")
    _targets[target] = find("body")


def build(signature: Signature, isa: InstructionSet, checked: bool = False) -> ir.Module:
    module = ir.Module()
    k = Kernel(module, isa, checked)
    inputs = _buffers(k, "XLA_FFI_CallFrame.args.args", signature.inputs)
    outputs = _buffers(k, "XLA_FFI_CallFrame.rets.rets", signature.outputs)
    signature.kernel(k, *inputs, *outputs, **dict(signature.constants))
    k.leave(-1)
    _handler(Code(module, "handler", I64, [POINTER], isa), k.function)
    return module


def _field(struct: Value, name: str, dtype: DTypeLike) -> Buffer:
    return Buffer(struct, np.dtype(np.uint8), (0,)).at(OFFSETS[name]).view(dtype=dtype)


def _pointer(address: Value) -> Value:
    return address.new(address.builder.inttoptr(address.raw, POINTER))


def _follow(struct: Value, name: str) -> Value:
    return _pointer(_field(struct, name, np.int64)[()])


def _element(array: Value, index: Index) -> Value:
    return Buffer(array, np.dtype(np.int64), (0,))[index]


def _buffers(k: Kernel, side: str, kinds: Kinds) -> list[Buffer | None]:
    listed = _follow(k.arguments[0], side)
    buffers: list[Buffer | None] = []
    given = 0
    for kind in kinds:
        if kind is None:
            buffers.append(None)
            continue
        dtype, rank = kind
        struct = _pointer(_element(listed, given))
        shape = [_element(_follow(struct, "XLA_FFI_Buffer.dims"), axis) for axis in range(rank)]
        buffers.append(k.buffer(_follow(struct, "XLA_FFI_Buffer.data"), dtype, *shape))
        given += 1
    return buffers


def _handler(k: Code, body: ir.Function) -> None:
    """Returns a null pointer, which means success."""
    (frame,) = k.arguments
    extension = _field(frame, "XLA_FFI_CallFrame.extension_start", np.int64)[()]
    with k.when(~extension.equals(0)):
        kind = _field(_pointer(extension), "XLA_FFI_Metadata_Extension.extension_base.type", np.int32)[()]
        with k.when(kind.equals(_METADATA)):
            metadata = _follow(_pointer(extension), "XLA_FFI_Metadata_Extension.metadata")
            _field(metadata, "XLA_FFI_Metadata.api_version.major_version", np.int32)[()] = _API_VERSION[0]
            _field(metadata, "XLA_FFI_Metadata.api_version.minor_version", np.int32)[()] = _API_VERSION[1]
            _field(metadata, "XLA_FFI_Metadata.traits", np.int32)[()] = 0
            k.leave(0)
    attribute = _pointer(_element(_follow(frame, "XLA_FFI_CallFrame.attrs.attrs"), 0))
    threads = _element(_follow(attribute, "XLA_FFI_Scalar.value"), 0)
    k.call(crew.RUN, VOID, k.builder.ptrtoint(body, I64), frame, threads)
    k.leave(0)
