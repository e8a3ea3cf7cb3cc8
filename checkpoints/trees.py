"""Takes new weights from arrays in memory: our own tree, Hugging Face's names, or an `nnx.State` of either."""

import sys
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..model.config import ModelConfig
from ..model.errors import CheckpointError, brief
from ..model.weights import int4
from ..model.weights.formats import PREFIX, Fetch, WeightFormat, exact_in_bfloat16
from ..model.weights.int4 import Int4Weight
from ..model.weights.params import EMBEDDING, HEAD, Params, Spec, arrays, describe, specs
from .tensors import UNUSED

_FLAX_NAMES = {"kernel": "weight", "embedding": "weight", "scale": "weight"}


class WeightTree:
    """A tree whose every name and shape has been checked against the config."""

    def __init__(self, tree: Any, config: ModelConfig) -> None:
        self._config = config
        self._where: dict[str, tuple[Spec, Any, bool]] = {}  # by tensor: what holds it, and whether as Flax does
        if isinstance(tree, Params):
            if tree.config != config:
                raise CheckpointError("these parameters are another model's: their config differs from the engine's")
            for spec, array in arrays(tree):
                self._add(spec, spec.name, array, False)
        else:
            self._add_by_name(tree)
        if missing := [name for spec in specs(config) for name, _ in spec.parts if name not in self._where]:
            more = f" and {len(missing) - 1} more" if missing[1:] else ""
            raise CheckpointError(f"the new weights lack {missing[0]}{more}; give every weight of the model")
        if config.tied_head and HEAD in self._where:
            head, embedding = self._where[HEAD][1], self._where[EMBEDDING][1]
            dense = not isinstance(head, Int4Weight)
            if dense and head is not embedding and not jnp.array_equal(self._dense(HEAD), self._dense(EMBEDDING)):
                raise CheckpointError(f"this model ties {HEAD} to {EMBEDDING}, and the new ones differ; leave it out")

    def _add_by_name(self, tree: Any) -> None:
        nnx = sys.modules.get("flax.nnx")  # whoever has a State has imported it
        if nnx and isinstance(tree, nnx.State):
            tree = nnx.to_pure_dict(tree)
        if not isinstance(tree, Mapping):
            raise CheckpointError(f"new weights are a Params, a mapping by name or an nnx.State, not {brief(tree)}")
        known = {_dotted(path): spec for path, spec in jax.tree.leaves_with_path(describe(self._config, True))}
        known |= {part.name: part for spec in specs(self._config, True) for part in spec.split()}
        for path, array in jax.tree.leaves_with_path(dict(tree)):
            given = _dotted(path)
            name = PREFIX.sub("", given)
            module, _, leaf = name.rpartition(".")
            if spec := known.get(name) or known.get(f"{module}.{_FLAX_NAMES.get(leaf)}"):
                self._add(spec, given, array, leaf == "kernel")
            elif not UNUSED.match(name):
                raise CheckpointError(f"this model has no weight {brief(given, 200)}; use Hugging Face's names")

    def _add(self, spec: Spec, given: str, array: Any, transposed: bool) -> None:
        if not isinstance(array, jax.Array | np.ndarray | Int4Weight) or not jnp.issubdtype(array.dtype, jnp.floating):
            kind = getattr(array, "dtype", type(array).__name__)
            raise CheckpointError(f"{given} must be a JAX or NumPy array of floats, not {kind}")
        if isinstance(array, jax.Array) and array.is_deleted():
            raise CheckpointError(f"{given} has been deleted or donated; pass the arrays that replaced it")
        if array.shape != (expected := spec.shape[::-1] if transposed else spec.shape):
            raise CheckpointError(f"{given} has shape {list(array.shape)}, and this model's is {list(expected)}")
        for name, _ in spec.parts:
            if name in self._where:
                raise CheckpointError(f"the new weights have {name} twice, once as {given}; keep one")
            self._where[name] = spec, array, transposed

    def fetcher(self, form: WeightFormat) -> Fetch:
        """Every array that it gives is a copy, since a trainer may go on to donate its own."""

        def copy(array: Any) -> Any:
            return jax.device_put(array, may_alias=False)

        def fetch(spec: Spec) -> Any:
            if spec.name not in self._where:  # a tied head
                return fetch(Spec(((EMBEDDING, spec.shape),), "matrix"))
            (holder, array, transposed), dtype = self._where[spec.name], form.dtype_of(spec)
            whole, packing = holder.parts == spec.parts and not transposed, form.packing_of(spec)
            if isinstance(array, Int4Weight):
                layout = array.group_size, array.order is not None, array.dtype
                if whole and packing and layout == (packing.group, bool(packing.order), dtype):
                    return copy(array)
            elif whole:
                return copy(_on_one_device(array)).astype(dtype)
            return jnp.concatenate([copy(self._dense(name)).astype(dtype) for name, _ in spec.parts])

        return fetch

    def fits_bfloat16(self, form: WeightFormat) -> bool:
        """Whether bfloat16 holds exactly every matrix that `form` keeps dense."""
        fetch = self.fetcher(form)
        pieces = [piece for spec in specs(self._config, form.own_head) for piece in form.pieces(spec)]
        dense = [piece for piece in pieces if piece.kind != "vector" and not form.packing_of(piece)]
        return all(exact_in_bfloat16(np.asarray(fetch(piece))) for piece in dense)

    def _dense(self, name: str) -> Any:
        spec, array, transposed = self._where[name]
        array = int4.dequantize(array) if isinstance(array, Int4Weight) else _on_one_device(array)
        array = array.T if transposed else array
        start = 0
        for other, (rows, *_) in spec.parts:
            if other == name:
                break
            start += rows
        return array if len(spec.parts) == 1 else array[start : start + rows]


def _on_one_device(array: Any) -> Any:
    """A trainer's arrays may each be sharded in their own way."""
    if isinstance(array, jax.Array) and isinstance(array.sharding, jax.NamedSharding):
        # A plain move would leave an explicit mesh in the array's type.
        array = jax.device_put(array, jax.NamedSharding(array.sharding.mesh, jax.P())).addressable_data(0)
    return jax.device_put(array, jax.local_devices()[0])


def _dotted(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
