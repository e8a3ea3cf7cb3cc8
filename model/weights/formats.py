"""How each weight is held on the device, and building the parameter tree in that format."""

import fnmatch
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ..base.errors import CheckpointError, OptionError, brief
from ..config import ModelConfig
from . import int4, parallel
from .int4 import Int4Weight, Rounded, Stack, Weight
from .params import DraftHead, Params
from .specs import EMBEDDING, HEAD, LAYER_EMBEDDING, Spec, describe, specs

# Of tensors' names. Some trainers save it several times over.
PREFIX = re.compile(r"^((model|language_model)\.)+")


class Packing(NamedTuple):
    group: int
    order: str | None = None  # equal for matrices whose inputs are reordered in the same way


@dataclass(frozen=True)
class WeightFormat:
    dtype: DTypeLike
    int4: bool = False  # round the projections that come dense
    group_size: int | None = None  # None: for each matrix, the largest that divides its inputs
    int4_head: bool = False
    keep_dense: tuple[str, ...] = ()  # runs of a module name's dotted parts, with wildcards
    stored: Mapping[str, Packing] = field(default_factory=dict)  # the tensors that come packed, by name
    narrow: bool = False  # bfloat16 holds every dense matrix exactly, so a back end may keep them in it

    @property
    def any_int4(self) -> bool:
        return self.int4 or self.int4_head or bool(self.stored)

    @property
    def own_head(self) -> bool:
        """A tied head in int4 is an array of its own, so that the input embedding keeps its precision."""
        return self.int4_head or HEAD in self.stored

    def keeps_dense(self, name: str) -> bool:
        return any(_matches(name, pattern) for pattern in self.keep_dense)

    def dtype_of(self, spec: Spec) -> DTypeLike:
        return jnp.float32 if spec.kind == "vector" else self.dtype

    def pieces(self, spec: Spec) -> list[Spec]:
        """The arrays that hold a spec's tensors: one, unless they are packed in different ways."""
        ways = {(self.packing_of(piece), piece.name in self.stored) for piece in spec.split()}
        if len(ways) == 1:
            return [spec]
        if spec.experts:
            raise CheckpointError(
                f"{spec.name} and the other experts of its layer are not all packed in one way, which is not "
                "implemented; use a release without desc_act, and name all of a layer's experts in keep_dense or none"
            )
        return spec.split()

    def packing_of(self, piece: Spec) -> Packing | None:
        """None for an array that stays dense."""
        if piece.kind in ("matrix", "vector"):
            return None
        if piece.name in self.stored:
            return self.stored[piece.name]
        wanted = self.int4_head if piece.kind == "head" else self.int4
        if not wanted or self.keeps_dense(piece.name):
            return None
        inputs = piece.shape[1]
        fitting = [size for size in int4.GROUP_SIZES if inputs % size == 0]
        if not fitting:
            raise OptionError(
                f"int4 needs a multiple of 32 inputs, and {piece.name} has {inputs}; add it to keep_dense"
            )
        if self.group_size not in (None, *fitting):
            raise OptionError(
                f"group_size={self.group_size} does not divide the {inputs} inputs of {piece.name}; "
                f"use {fitting[0]}, or leave it unset"
            )
        return Packing(self.group_size or fitting[0])

    def check(self, config: ModelConfig) -> None:
        for spec in specs(config):
            if spec.experts:
                self.pieces(spec)
        names = [name for spec in specs(config, True) if spec.kind != "vector" for name, _ in spec.tensors]
        for pattern in self.keep_dense:
            if not (matched := [name for name in names if _matches(name, pattern)]):
                raise OptionError(f"keep_dense={brief(pattern)} names no module; they look like layers.0.mlp.down_proj")
            if packed := self.stored.keys() & matched:
                raise OptionError(
                    f"keep_dense={brief(pattern)} names {min(packed)}, which the checkpoint has in 4 bits"
                )


def exact_in_bfloat16(array: np.ndarray) -> bool:
    if array.dtype != np.float32:
        return array.dtype == jnp.bfloat16
    return not (np.ascontiguousarray(array).view(np.uint32) & 0xFFFF).any()


def narrowed(array: np.ndarray) -> np.ndarray:
    """A float32 engine mostly holds weights that came in bfloat16, and they go back to it with no loss."""
    return array.astype(jnp.bfloat16, copy=False) if exact_in_bfloat16(array) else array


def _matches(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(f".{name}.", f"*.{PREFIX.sub('', pattern).strip('.')}.*")


Value = np.ndarray | jax.Array | Rounded | Int4Weight
Fetch = Callable[[Spec], Value]  # gives a whole array: packed as the format says, or dense
Places = Sequence[tuple[jax.Device | None, int]]  # each device, and its rank in tensor parallelism
LayOut = Callable[[jax.Array | Int4Weight, WeightFormat, bool], Weight]  # `Backend.lay_out`
Tree = TypeVar("Tree", Params, DraftHead)


def check_split(config: ModelConfig, form: WeightFormat, n: int) -> None:
    pieces = [piece for spec in specs(config) if parallel.split_by_input(spec) for piece in form.pieces(spec)]
    packed = [(piece, packing) for piece in pieces if (packing := form.packing_of(piece))]

    def obstacle(n: int) -> str | None:
        if not parallel.divides(config, n):
            return "it must divide this model's heads, MLP widths and vocabulary"
        for piece, packing in packed if n > 1 else []:
            if packing.order:
                return f"the inputs of {piece.name} are reordered (desc_act), so its groups span the devices"
            if piece.shape[1] // n % packing.group:
                fix = "" if piece.name in form.stored else ", which a smaller group_size may mend"
                return f"it would cut a group of {packing.group} inputs of {piece.name}{fix}"
        return None

    if why := obstacle(n):
        most = max((a.heads for a in config.attentions), default=1)
        sizes = [str(size) for size in range(1, most + 1) if not obstacle(size)]
        raise OptionError(
            f"tensor_parallel_size={n} is not possible: {why}. The sizes that work are {', '.join(sizes)}"
        )


def build_for_devices(
    config: ModelConfig, form: WeightFormat, fetch: Fetch, places: Places, lay_out: LayOut | None = None
) -> list[Params]:
    return build_described(describe(config, form.own_head), form, fetch, places, lay_out)


def build_described(
    described: Tree,
    form: WeightFormat,
    fetch: Fetch,
    places: Places,
    lay_out: LayOut | None,
    kept: Mapping[str, Sequence[Any]] | None = None,
    likeness: Callable[[Spec], Hashable] = lambda spec: spec.name,
) -> list[Tree]:
    """Builds each device's tree from one of `Spec`s, an array at a time. A device is sent only what it keeps.

    `kept` has the arrays that are on their devices already, by their specs' names.
    Specs of one `likeness` share an array.
    """
    config = described.config
    n = max(index for _, index in places) + 1
    head = HEAD if form.own_head or not config.tied_head else EMBEDDING
    built: dict[Hashable, list[object]] = {}

    def place(spec: Spec, value: Value, device: jax.Device, index: int) -> Any:
        packing = form.packing_of(spec)
        dtype = form.dtype_of(spec)
        weight = jax.device_put(value if n == 1 else _cut(value, spec, config, n, index), device)
        if form.any_int4 and (spec.name not in (EMBEDDING, LAYER_EMBEDDING) or spec.name == head):
            _refuse_not_finite(weight, value, spec)
        if isinstance(weight, Rounded):
            weight = int4.in_slabs(lambda rows: int4.pack(*rows._replace(scales=rows.scales.astype(dtype))), weight)
        elif packing and not isinstance(weight, Int4Weight):
            order = jax.device_put(np.arange(spec.shape[1], dtype=np.int32), device) if packing.order else None
            weight = int4.in_slabs(lambda rows: int4.quantize(rows.astype(dtype), packing.group), weight)
            weight = weight.replace(order=order)
        if lay_out and spec.kind != "vector":
            weight = lay_out(weight, form, spec.name in (head, HEAD))
        # Waiting lets go of this array's unpacked and host copies before the next is read.
        return weight if isinstance(jax.tree.leaves(weight)[0], jax.core.Tracer) else jax.block_until_ready(weight)

    def build(spec: Spec) -> list[Weight]:
        pieces: list[Sequence[Any]] = []
        for piece in form.pieces(spec):
            if kept and piece.name in kept:
                pieces.append(kept[piece.name])
                continue
            if (key := likeness(piece)) not in built:
                value = fetch(piece)
                built[key] = [place(piece, value, *where) for where in places]
            pieces.append(built[key])
        return [own[0] if len(own) == 1 else Stack(own) for own in zip(*pieces, strict=True)]

    listed, structure = jax.tree.flatten(described)
    trees = [jax.tree.unflatten(structure, leaves) for leaves in zip(*map(build, listed), strict=True)]
    return [tree.replace(config=parallel.config_on_each(config, n)) for tree in trees]


def _refuse_not_finite(on_device: Any, whole: Value, spec: Spec) -> None:
    """Rounding would turn a NaN into an ordinary number. Without it, one reaches the logits and fails the request."""

    def floats(value: Any) -> Any:
        value = int4.unpack(value) if isinstance(value, Int4Weight) else value
        return value.scales if isinstance(value, Rounded) else value

    if isinstance(jax.tree.leaves(on_device)[0], jax.core.Tracer) or _all_finite(floats(on_device)):
        return
    values = np.asarray(floats(whole))
    row = np.isfinite(values).reshape(len(values), -1).all(1).argmin()
    ends = np.cumsum([shape[0] for _, shape in spec.tensors])
    name, _ = spec.tensors[np.searchsorted(ends, row, side="right")]
    raise CheckpointError(f"tensor {name} holds NaN or infinity, so the weights are damaged; use another checkpoint")


@jax.jit
def _all_finite(array: jax.Array) -> jax.Array:
    return jnp.isfinite(array).all()


def build_params(config: ModelConfig, form: WeightFormat, fetch: Fetch) -> Params:
    """The whole tree, on the default device."""
    return build_for_devices(config, form, fetch, [(None, 0)])[0]


def _cut(value: Value, spec: Spec, config: ModelConfig, n: int, index: int) -> Value:
    def cut(array: Any) -> Any:
        if parallel.split_by_input(spec):
            return array.reshape(len(array), n, -1)[:, index]
        return array[parallel.rows_of(spec, config, n, index)]

    value = int4.unpack(value) if isinstance(value, Int4Weight) else value
    return value.select(cut) if isinstance(value, Rounded) else cut(value)


def abstract_params(config: ModelConfig, form: WeightFormat, tp_size: int = 1, lay_out: LayOut | None = None) -> Params:
    """The shapes on each of `tp_size` devices."""
    return abstract_described(describe(config, form.own_head), form, tp_size, lay_out)


def abstract_described(described: Tree, form: WeightFormat, tp_size: int, lay_out: LayOut | None) -> Tree:
    """Every start asks several times, so layers that are alike are traced once."""

    def zeros(spec: Spec) -> Value:
        if (packing := form.packing_of(spec)) and tp_size == 1:
            return int4.blank(spec.shape, packing.group, form.dtype_of(spec), bool(packing.order))
        return jnp.zeros(spec.shape, form.dtype_of(spec))

    def likeness(spec: Spec) -> Hashable:
        shapes = tuple(shape for _, shape in spec.tensors)
        return re.sub(r"layers\.\d+", "", spec.name), shapes, spec.kv_heads, form.packing_of(spec)

    places = [(None, tp_size - 1)]
    return jax.eval_shape(lambda: build_described(described, form, zeros, places, lay_out, likeness=likeness)[0])
