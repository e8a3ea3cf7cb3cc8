"""Runs native kernels for Arm under QEMU, from tests that run on any processor.

Each kernel is linked with the crew and `emulator.c` into a program. JAX calls back here, and that runs the program.
"""

import functools
import subprocess
import tempfile
import types
from pathlib import Path

import jax
import numpy as np
from headrace.model.kernels.native import buffers, compiler, crew, ffi

FOLDER = Path(__file__).parents[2] / "build" / "arm"
# Each set gets a processor that lacks the next set's instructions.
PROCESSORS = {"neon": "cortex-a72", "neon_dotprod": "neoverse-n1", "neon_i8mm": "max"}
COMPILER = "aarch64-linux-gnu-gcc"
HEADER_BYTES = 4096


def install(monkeypatch):
    monkeypatch.setattr(ffi, "_register", lambda signature, isa, checked, _: (program(signature, isa, checked), isa))
    monkeypatch.setattr(ffi, "_primitive", lambda _: types.SimpleNamespace(bind=bind))


@functools.cache
def runtime(isa):
    """The objects that every program has."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    main, shared = FOLDER / f"main-{isa.name}.o", FOLDER / f"crew-{isa.name}.o"
    sizes = f"-DSHARED_WORDS={crew.SHARED_WORDS}", f"-DSTRAY_BYTES={buffers.STRAY_BYTES}"
    source = Path(__file__).with_suffix(".c")
    subprocess.run([COMPILER, "-c", *sizes, "-I", jax.ffi.include_dir(), source, "-o", main], check=True)
    shared.write_bytes(compiler.machine_code(crew.build(isa), isa))
    return main, shared


@functools.cache
def program(signature, isa, checked):
    objects = runtime(isa)
    path = FOLDER / f"{isa.name}-{signature.kernel.__name__}-{program.cache_info().misses}"
    path.with_suffix(".o").write_bytes(compiler.machine_code(ffi.build(signature, isa, checked), isa))
    subprocess.run([COMPILER, "-static", path.with_suffix(".o"), *objects, "-lm", "-o", path], check=True)
    return path


def bind(*operands, target, results, aliases, threads):
    shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in results]
    return jax.pure_callback(functools.partial(run, *target, shapes, aliases, threads), shapes, *operands)


def run(path, isa, results, aliases, threads, *operands):
    data = bytearray(HEADER_BYTES)
    places = []
    for array in [*operands, *(np.zeros(each.shape, each.dtype) for each in results)]:
        data += bytes(-len(data) % 64)
        places.append([len(data), array.ndim, *array.shape, *[0] * (6 - array.ndim)])
        data += np.asarray(array).tobytes()
    for operand, result in aliases:
        places[len(operands) + result] = places[operand]
    header = np.append([threads, len(operands), len(results)], places).astype(np.int64).tobytes()
    data[: len(header)] = header
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(data)
        command = ["qemu-aarch64", "-cpu", PROCESSORS[isa.name], path, file.name]
        subprocess.run(command, check=True, timeout=300)  # it fails with 1 if the kernel left its buffers
        data = Path(file.name).read_bytes()
    starts = [place[0] for place in places[len(operands) :]]
    return [np.frombuffer(data, r.dtype, r.size, at).reshape(r.shape) for r, at in zip(results, starts, strict=True)]
