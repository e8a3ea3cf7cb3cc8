"""Takes new weights from arrays in memory: our own tree, or JAX, NumPy or torch arrays by Hugging Face's names."""

import dataclasses
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..model.base.errors import CheckpointError, brief
from ..model.config import ModelConfig
from ..model.weights import building, int4, matrices
from ..model.weights.building import Fetch
from ..model.weights.coded import Coded, Coding
from ..model.weights.formats import Packing, WeightFormat, exact_in_bfloat16
from ..model.weights.int4 import Int4Weight
from ..model.weights.matrices import OnHost, Packed, Rows
from ..model.weights.names import is_of_tower, is_unused, own_name
from ..model.weights.params import Params
from ..model.weights.specs import EMBEDDING, HEAD, Spec, arrays, describe, specs
from ..model.weights.turns import TurnKind

_FLAX_NAMES = {"kernel": "weight", "embedding": "weight", "scale": "weight"}
# What torch's wrappers for compiling, sharding and recomputing put into names.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


class WeightTree:
    """A tree whose every name and shape has been checked against the config."""

    def __init__(self, tree: object, config: ModelConfig, partial: bool = False) -> None:
        """A `partial` one may lack any of the tensors."""
        self._config = config
        self._where: dict[str, tuple[Spec, Any, bool]] = {}  # by tensor: what holds it, and whether as Flax does
        self._tower: dict[str, object] = {}
        self._given = isinstance(tree, Params)  # anything, even what the language model has no use for
        if isinstance(tree, Params):
            if config.tied_head and tree.config == dataclasses.replace(config, tied_head=False):
                raise CheckpointError(
                    "these parameters have a head of their own, as after merging an adapter of lm_head, and the "
                    "engine's is tied to its embedding; save them with save_params, and open that folder"
                )
            if tree.config != config:
                raise CheckpointError("these parameters are another model's: their config differs from the engine's")
            for spec, array in arrays(tree):
                self._add(spec, spec.name, array, False)
        else:
            self._add_by_name(tree)
        missing = [name for spec in specs(config) for name, _ in spec.tensors if name not in self._where]
        if missing and not partial:
            more = f" and {len(missing) - 1} more" if missing[1:] else ""
            raise CheckpointError(f"the new weights lack {missing[0]}{more}; give every weight, or set partial=True")
        if not self._given:
            raise CheckpointError("the new weights are empty; was their iterator used up?")
        if config.tied_head and HEAD in self._where:
            self._settle_tied_head()

    def _settle_tied_head(self) -> None:
        spec, head, transposed = self._where[HEAD]
        if isinstance(head, Packed):
            return
        if EMBEDDING not in self._where:
            self._where[EMBEDDING] = Spec(((EMBEDDING, spec.shape),), "matrix"), head, transposed
        elif head is not self._where[EMBEDDING][1] and not jnp.array_equal(self._dense(HEAD), self._dense(EMBEDDING)):
            raise CheckpointError(f"this model ties {HEAD} to {EMBEDDING}, and the new ones differ; leave it out")

    def _add_by_name(self, tree: Any) -> None:
        known = {_dotted(path): spec for path, spec in jax.tree.leaves_with_path(describe(self._config, True))}
        known |= {piece.name: piece for spec in specs(self._config, True) for piece in spec.split()}
        fused = {spec.fused[0]: spec for spec in specs(self._config) if spec.fused}
        for given, array in _named(tree):
            self._given = True
            name = own_name(_WRAPPERS.sub("", given))
            module, _, leaf = name.rpartition(".")
            if name == HEAD and self._config.headless:
                continue
            if spec := known.get(name) or known.get(f"{module}.{_FLAX_NAMES.get(leaf)}"):
                self._add(spec, given, _from_torch(given, array), leaf == "kernel")
            elif (spec := fused.get(name)) and spec.fused:
                array = _from_torch(given, array)
                _check_array(given, array, spec.fused[1])
                self._add(spec, given, array.reshape(spec.shape) if spec.experts else array, False)
            elif "lora_" in name or ".base_layer." in name:
                raise CheckpointError(f"{brief(given, 200)} is PEFT's; merge the adapter first, or use lora_request")
            elif is_of_tower(name):
                self._tower[name] = _from_torch(given, array)
            elif not is_unused(name, self._config):
                raise CheckpointError(f"this model has no weight {brief(given, 200)}; use Hugging Face's names")

    def tower_tensors(self) -> dict[str, np.ndarray]:
        """Copies on the host of any that it has of a vision tower. They are checked when an image comes."""
        return {name: np.array(array) for name, array in self._tower.items()}

    def has(self, name: str) -> bool:
        return name in self._where or (name == HEAD and self._config.tied_head and EMBEDDING in self._where)

    def touches(self, spec: Spec) -> bool:
        return any(self.has(name) for name, _ in spec.tensors)

    def _add(self, spec: Spec, given: str, array: Any, transposed: bool) -> None:
        _check_array(given, array, spec.shape[::-1] if transposed else spec.shape)
        for name, _ in spec.tensors:
            if name in self._where:
                raise CheckpointError(f"the new weights have {name} twice, once as {given}; keep one")
            self._where[name] = spec, array, transposed

    def fetcher(self, form: WeightFormat) -> Fetch:
        """Every array that it gives is a copy, since a trainer may go on to donate its own."""

        def copy(array: Any) -> Any:
            return jax.device_put(array, may_alias=False)

        def fetch(spec: Spec) -> Any:
            if spec.name not in self._where:  # a tied head
                # No recursion: a closure that named itself would keep the weights until the cycle collector ran.
                spec = Spec(((EMBEDDING, spec.shape),), "matrix")
            holder, array, transposed = self._where[spec.name]
            dtype = form.dtype_of(spec)
            whole = holder.tensors == spec.tensors and not transposed
            packing = form.packing_of(spec)
            if isinstance(array, Packed):
                if whole and packing and array.dtype == dtype and _is_packed_as(array, packing):
                    return copy(array)
            elif whole:
                return copy(_on_one_device(array)).astype(dtype)
            return jnp.concatenate([copy(self._dense(name)).astype(dtype) for name, _ in spec.tensors])

        return fetch

    def patcher(self, form: WeightFormat, current: Callable[[Spec], OnHost]) -> Fetch:
        """Like `fetcher`. The tensors that it lacks stay bit for bit as they are in a spec's `current` array."""
        fetch_whole = self.fetcher(form)

        def fetch(spec: Spec) -> Any:
            if all(self.has(name) for name, _ in spec.tensors):
                return fetch_whole(spec)
            dtype = form.dtype_of(spec)
            old = current(spec)
            patched: Any = old.select(np.array) if isinstance(old, Rows) else np.array(old, dtype)
            start = 0
            for name, (rows, *_) in spec.tensors:
                if self.has(name):
                    _put_rows(patched, slice(start, start + rows), name, self._dense(name).astype(dtype))
                start += rows
            return patched

        return fetch

    def fits_bfloat16(self, form: WeightFormat) -> bool:
        """Whether bfloat16 holds exactly every matrix of its own that `form` keeps dense."""
        fetch = self.fetcher(form)
        pieces = [piece for spec in specs(self._config, form.own_head) for piece in form.pieces(spec)]
        dense = [piece for piece in pieces if piece.kind != "vector" and not form.packing_of(piece)]
        given = [tensor for piece in dense for tensor in piece.split() if self.has(tensor.name)]
        return all(exact_in_bfloat16(np.asarray(fetch(tensor))) for tensor in given)

    def _dense(self, name: str) -> Any:
        spec, array, transposed = self._where[name]
        array = matrices.dequantize(array) if isinstance(array, Packed) else _on_one_device(array)
        array = array.T if transposed else array
        start = 0
        for other, (rows, *_) in spec.tensors:
            if other == name:
                break
            start += rows
        return array if len(spec.tensors) == 1 else array[start : start + rows]


def _named(tree: Any) -> Iterator[tuple[str, Any]]:
    nnx = sys.modules.get("flax.nnx")  # whoever has a State has imported it
    if nnx and isinstance(tree, nnx.State):
        tree = nnx.to_pure_dict(tree)
    if isinstance(tree, Mapping):
        yield from ((_dotted(path), array) for path, array in jax.tree.leaves_with_path(dict(tree)))
        return
    forms = "new weights are a Params, an nnx.State, a mapping by name such as a state_dict(), or (name, array) pairs"
    if not isinstance(tree, Iterable):
        raise CheckpointError(f"{forms}, not {brief(tree)}")
    for pair in tree:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise CheckpointError(f"{forms}, not {brief(tree)} with the item {brief(pair)}")
        name, array = pair
        array = _from_torch(name, array) if _is_torch(array) and array.is_floating_point() else array
        # A trainer that gathers its shards one at a time may fill the same buffer again.
        yield name, array.copy() if isinstance(tree, Iterator) and isinstance(array, np.ndarray) else array


def _is_torch(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))  # whoever has a tensor has imported it


def _from_torch(given: str, array: Any) -> Any:
    """A tensor as a NumPy array, which shares its memory if that is the host's."""
    if not _is_torch(array):
        return array
    if hasattr(array, "full_tensor"):  # every rank must call that, so it can't be called from here
        raise CheckpointError(f"{given} is sharded over processes; pass its full_tensor()")
    torch = sys.modules["torch"]
    try:
        tensor = array.detach().cpu()
        return tensor.view(torch.int16).numpy().view(jnp.bfloat16) if tensor.dtype == torch.bfloat16 else tensor.numpy()
    except (TypeError, RuntimeError) as error:
        raise CheckpointError(f"{given} can't be read as floats on the host: {error}") from None


def _is_packed_as(weight: Packed, packing: Packing | Coding) -> bool:
    rotations = [each and each.rotation for each in (weight.turn, packing.turn)]
    if (weight.order is not None) != bool(packing.order) or rotations[0] != rotations[1]:
        return False
    if isinstance(weight, Coded):
        return isinstance(packing, Coding) and weight.coding == packing.bare
    return isinstance(packing, Packing) and weight.group_size == packing.group


def _put_rows(whole: OnHost, rows: slice, name: str, new: jax.Array) -> None:
    if not isinstance(whole, Rows):
        whole[rows] = new
        return
    if not jnp.isfinite(new).all():
        raise CheckpointError(f"tensor {name} holds NaN or infinity, so the weights are damaged")
    turn = TurnKind(whole.turn.rotation) if whole.turn else None
    packing: Packing | Coding
    if isinstance(whole, Coded):
        packing = whole.coding._replace(turn=turn)
    else:
        packing = Packing(whole.shape[1] // whole.scales.shape[1], None, turn)
    ordered = new if whole.order is None else new[:, whole.order]
    made = building.rounded(ordered, packing, new.dtype, whole.turn.scales if whole.turn else None)
    for field, values in zip(
        whole.arrays, (int4.unpack(made) if isinstance(made, Int4Weight) else made).arrays, strict=True
    ):
        field[rows] = values


def _check_array(given: str, array: Any, shape: tuple[int, ...]) -> None:
    if not isinstance(array, jax.Array | np.ndarray | Packed) or not jnp.issubdtype(array.dtype, jnp.floating):
        kind = getattr(array, "dtype", type(array).__name__)
        raise CheckpointError(f"{given} must be a JAX, NumPy or torch array of floats, not {kind}")
    if isinstance(array, jax.Array) and array.is_deleted():
        raise CheckpointError(f"{given} has been deleted or donated; pass the arrays that replaced it")
    if array.shape != shape:
        raise CheckpointError(f"{given} has shape {list(array.shape)}, and this model's is {list(shape)}")


def _on_one_device(array: Any) -> Any:
    """A trainer's arrays may each be sharded in their own way."""
    if isinstance(array, jax.Array) and isinstance(array.sharding, jax.NamedSharding):
        # A plain move would leave an explicit mesh in the array's type.
        array = jax.device_put(array, jax.NamedSharding(array.sharding.mesh, jax.P())).addressable_data(0)
    return jax.device_put(array, jax.local_devices()[0])


def _dotted(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
