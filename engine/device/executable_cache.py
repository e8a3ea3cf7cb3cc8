"""A CPU's compiled programs on disk, found by what they were made from.

JAX's own cache finds a program by its lowered form, and on a CPU tracing and lowering take most of a warm start.
"""

import contextlib
import math
import pickle
import re
from collections.abc import Mapping
from pathlib import Path

import jax
from jax._src.config import persistent_cache_min_compile_time_secs  # the public way would set it for all threads
from jax.experimental import serialize_executable
from jax.tree_util import PyTreeDef

from ...model.backend import Backend
from ...model.base import sealed


def load(path: Path, backend: Backend, device: jax.Device) -> jax.stages.Compiled | None:
    """None if it, or one of the kernels that it calls, is missing or damaged."""

    def revive(kernels: list[str], program: bytes, inputs: PyTreeDef, outputs: PyTreeDef) -> jax.stages.Compiled | None:
        if not backend.load_kernels(kernels):
            return None
        return serialize_executable.deserialize_and_load(program, inputs, outputs, execution_devices=[device])

    return sealed.unpickled(path, revive)


def compile_and_keep(path: Path, lowered: jax.stages.Lowered, options: Mapping[str, int | str]) -> jax.stages.Compiled:
    """Past JAX's cache, as a program that comes from there loses its machine code when it is serialised again.

    None is written to it, and none is found: an option that changes nothing gives these programs keys of their own.
    """
    with persistent_cache_min_compile_time_secs(math.inf):
        compiled = lowered.compile({**options, "xla_embed_ir_in_executable": False})
    kernels = sorted(set(re.findall(r"custom_call @(headrace_\w+)", lowered.as_text())))
    # If its file has gone, JAX gives the program that this process has run. A sort that has run can't be serialised.
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        sealed.write(path, pickle.dumps((kernels, *serialize_executable.serialize(compiled))))
    return compiled
