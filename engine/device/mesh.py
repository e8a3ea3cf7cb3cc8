"""The devices that an engine runs on, and how arrays and programs are spread over them.

On a mesh, an array of the model or the cache is the devices' own arrays joined along its first axis, whatever that axis
means. Inside `shard_map` each device then sees the ordinary tree of its part. Everything else is replicated.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax.extend.backend import get_default_device

from ...model.base.errors import OptionError, brief
from ...model.weights.building import Places
from ...model.weights.parallel import AXIS

SPLIT = jax.P(AXIS)
SAME = jax.P()

Tree = TypeVar("Tree")


@dataclasses.dataclass(frozen=True)
class Mesh:
    grid: jax.sharding.Mesh | None = None  # [copies, tp_size]. None is one device alone
    device: jax.Device | None = None  # that one. Unset: the default

    @staticmethod
    def choose(size: int | None, mesh: object, axis: str | None) -> "Mesh":
        """From the options `tensor_parallel_size`, `mesh` and `mesh_axis`."""
        if mesh is None:
            if axis is not None:
                raise OptionError("mesh_axis names an axis of mesh; pass that too")
            if size in (None, 1):
                return Mesh(device=get_default_device())
            if (size or 0) > jax.local_device_count():
                raise OptionError(f"tensor_parallel_size={size} needs as many devices; JAX has {jax.local_devices()}")
            return Mesh(jax.sharding.Mesh(np.array([jax.local_devices()[:size]]), ("copy", AXIS)))
        if not isinstance(mesh, jax.sharding.Mesh) or mesh.empty or mesh.is_multi_process:
            raise OptionError(f"mesh must be a jax.sharding.Mesh of this process's devices, not {brief(mesh)}")
        names = mesh.axis_names
        axis = axis or (names[0] if len(names) == 1 else AXIS)
        if axis not in names:
            raise OptionError(f"the mesh has no axis {axis!r}; set mesh_axis to one of {', '.join(names)}")
        if size not in (None, mesh.shape[axis]):
            raise OptionError(f"tensor_parallel_size={size}, and the mesh's {axis!r} has {mesh.shape[axis]} devices")
        devices = np.moveaxis(mesh.devices, names.index(axis), -1).reshape(-1, mesh.shape[axis])
        return Mesh(jax.sharding.Mesh(devices, ("copy", AXIS)))

    @property
    def tp_size(self) -> int:
        return self.grid.shape[AXIS] if self.grid else 1

    @property
    def places(self) -> Places:
        if self.grid is None:
            return [(self.device or get_default_device(), 0)]
        return [(device, index) for (_, index), device in np.ndenumerate(self.grid.devices)]

    @property
    def devices(self) -> list[jax.Device]:
        return [device for device, _ in self.places]

    @staticmethod
    def scope() -> contextlib.AbstractContextManager[object]:
        """Sets aside a mesh that the caller has made current for its own work."""
        return jax.set_mesh(None) if not jax.sharding.get_abstract_mesh().empty else contextlib.nullcontext()

    @property
    def everywhere(self) -> jax.sharding.Sharding:
        """Read from an array, as JAX's versions have no one name for a single device's sharding."""
        return jax.device_put(0, self._target).sharding

    @property
    def _target(self) -> jax.sharding.Sharding | jax.Device:
        return jax.NamedSharding(self.grid, SAME) if self.grid else self.devices[0]

    def put(self, tree: Tree) -> Tree:
        """A copy on every device."""
        return jax.device_put(tree, self._target)

    def join(self, trees: Sequence[Tree], specs: object = SPLIT) -> Tree:
        """One tree from those of `places`, with no copy. `specs` is one for the whole tree, or for each part of it."""
        if (grid := self.grid) is None:
            return trees[0]

        def whole(spec: jax.P, *own: jax.Array) -> jax.Array:
            shape = self._whole_shape(own[0].shape, spec)
            return jax.make_array_from_single_device_arrays(shape, jax.NamedSharding(grid, spec), list(own))

        return jax.tree.map(whole, jax.tree.broadcast(specs, trees[0]), *trees)

    def _whole_shape(self, shape: tuple[int, ...], spec: jax.P) -> tuple[int, ...]:
        return (shape[0] * self.tp_size, *shape[1:]) if spec == SPLIT else shape

    def parts(self, tree: Tree) -> list[Tree]:
        """The reverse of `join`."""
        if self.grid is None:
            return [tree]

        def part(array: jax.Array, device: jax.Device) -> jax.Array:
            return next(shard.data for shard in array.addressable_shards if shard.device == device)

        return [jax.tree.map(functools.partial(part, device=device), tree) for device in self.devices]

    def shapes_on_each(self, tree: Tree) -> Tree:
        """What one device sees of a joined tree."""
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct((len(a) // self.tp_size, *a.shape[1:]), a.dtype), tree)

    def abstract(self, tree: Tree, specs: object, sharding: jax.sharding.Sharding | None) -> Tree:
        """The shapes of a program's arguments, from those that one device sees."""

        def whole(spec: jax.P, own: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            where = jax.NamedSharding(self.grid, spec) if self.grid else sharding
            return jax.ShapeDtypeStruct(self._whole_shape(own.shape, spec), own.dtype, sharding=where)

        return jax.tree.map(whole, jax.tree.broadcast(specs, tree), tree)

    def on_each(self, function: Callable[..., Tree], inputs: object, outputs: object) -> Callable[..., Tree]:
        if self.grid is None:
            return function
        return jax.shard_map(function, mesh=self.grid, in_specs=inputs, out_specs=outputs, check_vma=False)
