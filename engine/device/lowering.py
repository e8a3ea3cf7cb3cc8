"""Traces a program from a layout's shapes, and names the places where it is kept on disk."""

import functools
from collections.abc import Callable
from pathlib import Path

import jax

from . import program_cache
from .layout import Layout
from .mesh import SAME, SPLIT, Mesh
from .programs.program import AnyProgram
from .state import STATE_SHARDING, Models, State

_STATE = 1  # the argument that is donated, which lets XLA update it in place


def lower(program: AnyProgram, layout: Layout, sharding: jax.sharding.Sharding | None = None) -> jax.stages.Lowered:
    mesh = layout.mesh
    arguments = mesh.abstract(_arguments(program, layout), _sharding_of(program), sharding)
    function = _traceable(program, mesh)
    if sharding and layout.backend.slow_to_lower and program.runs_layers and not program.probe:
        function = program_cache.kept(function, arguments, program, next(iter(sharding.device_set)))
    return jax.jit(function, donate_argnums=_STATE).lower(*arguments)


def executable_place(program: AnyProgram, layout: Layout, device: jax.Device) -> Path | None:
    """Where the compiled program is kept, if it is."""
    machine = layout.backend.machine
    if program.probe or layout.mesh.grid or machine is None:
        return None
    facts = machine, device.id, program, jax.tree.flatten(_arguments(program, layout))
    return program_cache.place("compiled", facts, device)


def _arguments(program: AnyProgram, layout: Layout) -> tuple[Models, State, object]:
    """Their shapes on one device."""
    inputs = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), program.example(layout))
    if program.runs_layers:
        return layout.models, layout.state_shapes, inputs
    return layout.models.without_layers(), layout.state_shapes.without_layers(), inputs


def _sharding_of(program: AnyProgram) -> tuple[object, ...]:
    return SPLIT, STATE_SHARDING, program.input_sharding


@functools.lru_cache(maxsize=256)
def _traceable(program: AnyProgram, mesh: Mesh) -> Callable[..., object]:
    """Engines of the same shape share it, and so what JAX has traced."""
    function = functools.partial(program.run)
    function.__name__ = type(program).__name__.lower()  # type: ignore[attr-defined]
    return mesh.on_each(function, _sharding_of(program), (STATE_SHARDING, SAME))
