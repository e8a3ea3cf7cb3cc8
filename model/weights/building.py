"""Builds the parameter tree in a format, an array at a time."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ..base.errors import CheckpointError
from ..config import ModelConfig
from . import coded, int4, matrices, parallel
from .coded import Coded, Coding
from .formats import Packing, WeightFormat
from .int4 import Int4Weight, Rounded
from .matrices import Packed, Plain, Rows, Stack, Weight
from .params import DraftHead, Params
from .specs import EMBEDDING, HEAD, LAYER_EMBEDDING, Spec, describe
from .turns import Turn

Value = np.ndarray | Plain | Rounded
Fetch = Callable[[Spec], Value]  # gives a whole array: packed as the format says, or dense
Places = Sequence[tuple[jax.Device | None, int]]  # each device, and its rank in tensor parallelism
LayOut = Callable[[Plain, WeightFormat, bool], Weight]  # `Backend.lay_out`
InputScales = Callable[[Spec], jax.Array | None]  # for the turn of a matrix that is to be rounded. None is all ones
Tree = TypeVar("Tree", Params, DraftHead)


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
    input_scales: InputScales = lambda spec: None,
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
        if form.any_packed and (spec.name not in (EMBEDDING, LAYER_EMBEDDING) or spec.name == head):
            _refuse_not_finite(weight, value, spec)
        if isinstance(weight, Rounded):
            weight = matrices.in_slabs(lambda rows: int4.pack(*rows._replace(scales=rows.scales.astype(dtype))), weight)
        elif isinstance(weight, Coded):
            weight = weight.replace(dtype=jnp.dtype(dtype))
        elif packing and not isinstance(weight, Int4Weight):
            scales = input_scales(spec) if packing.turn else None
            if scales is not None:
                scales = jax.device_put(parallel.inputs_of(scales, spec, n, index), device)
            weight = rounded(weight, packing, dtype, scales)
            weight = (
                weight if isinstance(jax.tree.leaves(weight)[0], jax.core.Tracer) else jax.device_put(weight, device)
            )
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


def rounded(dense: jax.Array, packing: Packing | Coding, dtype: DTypeLike, scales: jax.Array | None = None) -> Packed:
    """`scales` are those of its turn, if the packing has one."""
    inputs = dense.shape[1]
    order, turn = _blank_order_and_turn(packing, inputs)
    if turn and scales is not None:
        turn = turn.replace(scales=scales)

    def of_rows(rows: jax.Array) -> Packed:
        rows = rows.astype(dtype)
        if isinstance(packing, Coding):
            return coded.quantize(rows, packing.bare.cut_at(inputs), turn)
        return int4.quantize_turned(rows, packing.group, turn) if turn else int4.quantize(rows, packing.group)

    return matrices.in_slabs(of_rows, dense).replace(order=order)


def _blank_order_and_turn(packing: Packing | Coding, inputs: int) -> tuple[jax.Array | None, Turn | None]:
    order = jnp.arange(inputs, dtype=jnp.int32) if packing.order else None
    return order, packing.turn and Turn(jnp.ones(inputs, jnp.float32), packing.turn.rotation)


def _refuse_not_finite(on_device: Any, whole: Value, spec: Spec) -> None:
    """Rounding would turn a NaN into an ordinary number. Without it, one reaches the logits and fails the request."""

    def floats(value: Any) -> Any:
        value = int4.unpack(value) if isinstance(value, Int4Weight) else value
        if isinstance(value, Coded):
            return coded.by_group(value, "scales") + (
                coded.by_group(value, "offsets") if value.coding.offset_dtype else 0
            )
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
    if isinstance(value, Coded) and parallel.split_by_input(spec):
        value = value.cut_at(spec.shape[1] // n)
    if isinstance(value, Rows) and value.turn:
        turn = value.turn.replace(scales=parallel.inputs_of(value.turn.scales, spec, n, index))
        value = matrices.changed(value, turn=turn)
    return matrices.selected(value, cut)


def abstract_params(config: ModelConfig, form: WeightFormat, tp_size: int = 1, lay_out: LayOut | None = None) -> Params:
    """The shapes on each of `tp_size` devices."""
    return abstract_described(describe(config, form.own_head), form, tp_size, lay_out)


def abstract_described(described: Tree, form: WeightFormat, tp_size: int, lay_out: LayOut | None) -> Tree:
    """Every start asks several times, so layers that are alike are traced once."""

    def zeros(spec: Spec) -> Value:
        if (packing := form.packing_of(spec)) and tp_size == 1:
            order, turn = _blank_order_and_turn(packing, spec.shape[1])
            if isinstance(packing, Coding):
                return coded.blank(spec.shape, packing, form.dtype_of(spec)).replace(order=order, turn=turn)
            return int4.blank(spec.shape, packing.group, form.dtype_of(spec)).replace(order=order, turn=turn)
        return jnp.zeros(spec.shape, form.dtype_of(spec))

    def likeness(spec: Spec) -> Hashable:
        shapes = tuple(shape for _, shape in spec.tensors)
        packing = form.packing_of(spec)
        if packing and packing.turn:
            packing = packing._replace(turn=packing.turn._replace(digest=""))
        return re.sub(r"layers\.\d+", "", spec.name), shapes, spec.kv_heads, packing

    places = [(None, tp_size - 1)]
    return jax.eval_shape(lambda: build_described(described, form, zeros, places, lay_out, likeness=likeness)[0])
