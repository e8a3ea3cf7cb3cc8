"""Lowered programs on disk, found by what they were made from.

JAX's cache finds a compiled program by its lowered form, so it doesn't spare the lowering, which is slow for Pallas.
"""

import hashlib
import importlib
import os
import pickle
from collections.abc import Callable
from pathlib import Path

import flax
import jax
from jax import export
from jax.tree_util import PyTreeDef

from ...model.base import sealed
from ...model.base.sources import SOURCES


def kept(
    function: Callable[..., object], args: tuple[object, ...], facts: object, device: jax.Device
) -> Callable[..., object]:
    """`function` for abstract `args`, from the disk if it is there. `facts` are all else that it depends on."""
    importlib.import_module("jax.experimental.pallas.mosaic_gpu")  # it registers settings, and what runs its kernels
    # Flattened, as a tree's own `repr` may leave things out. The structure has every static field.
    if (path := place("lowered", (facts, jax.tree.flatten(args)), device)) is None:
        return function
    loaded = sealed.unpickled(path, lambda program, results: (export.deserialize(program), results))
    program, results = loaded or _save(path, *_export(function, args, device))

    def call(*given: object) -> object:
        return jax.tree.unflatten(results, program.call(*jax.tree.leaves(given)))

    call.__name__ = function.__name__
    return call


def place(kind: str, facts: object, device: jax.Device) -> Path | None:
    """In the folder of JAX's cache. None if that is off."""
    settings = jax.config.values
    folder = settings["jax_compilation_cache_dir"]
    if not folder or "://" in folder or not settings["jax_enable_compilation_cache"]:
        return None
    versions = jax.__version__, jax.lib.__version__, flax.__version__
    variables = sorted(item for item in os.environ.items() if item[0].startswith(("MOSAIC_GPU_", "XLA_FLAGS")))
    everything = SOURCES, versions, device.device_kind, variables, sorted(settings.items()), facts
    return Path(folder, f"headrace-{kind}", hashlib.sha256(repr(everything).encode()).hexdigest())


def _export(
    function: Callable[..., object], args: tuple[object, ...], device: jax.Device
) -> tuple[export.Exported, PyTreeDef]:
    """Over flat lists, as JAX serialises only its own kinds of tree. Returns the results' structure too."""
    leaves, structure = jax.tree.flatten(args)
    structures = []

    def flat(*given: jax.Array) -> list[jax.Array]:
        results, shape = jax.tree.flatten(function(*jax.tree.unflatten(structure, given)))
        structures.append(shape)
        return results

    exported = export.export(jax.jit(flat), platforms=["cpu" if device.platform == "cpu" else "cuda"])(*leaves)
    return exported, structures[0]


def _save(path: Path, program: export.Exported, results: PyTreeDef) -> tuple[export.Exported, PyTreeDef]:
    """Returns it as it will be loaded, so that the next start finds the same program in JAX's cache."""
    serialised = program.serialize()
    sealed.write(path, pickle.dumps((serialised, results)))
    return export.deserialize(serialised), results
