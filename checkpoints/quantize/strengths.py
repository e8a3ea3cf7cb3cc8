"""How strong each input of each projection is, from one pass of a short text through the model, a layer at a time."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...model import decoder
from ...model.backend import Context
from ...model.backends.xla import for_default_device
from ...model.cache import Pool
from ...model.config import LayerConfig, ModelConfig
from ...model.layers.inputs import layer_inputs
from ...model.weights import matrices, turns
from ...model.weights.params import Layer, LayerInputs, Linear
from ...model.weights.specs import Spec, describe

Read = Callable[[Spec], Any]  # an array of the original model, in any dtype, or packed


class Calibration:
    """An `InputScales`. The text runs when it is first asked."""

    def __init__(
        self, config: ModelConfig, read: Read, ids: np.ndarray, on_layer: Callable[[], None] | None = None
    ) -> None:
        """ids: [sequences, tokens]."""
        self._config = config
        self._read = read
        self._ids = ids
        self._on_layer = on_layer

    def __call__(self, spec: Spec) -> jax.Array | None:
        """None for a matrix whose inputs can't be seen: the head, a draft head's, and the experts' down projections."""
        return self.scales.get(spec.name) if spec.name.startswith("layers.") else None

    @functools.cached_property
    def scales(self) -> dict[str, jax.Array]:
        """By tensor."""
        config = self._config
        described = describe(config)
        x = self._rows(described.embedding) * np.float32(config.embedding_scale)
        given = self._layer_inputs(described.layer_inputs, x)
        read_later = {layer.kv_layer for layer in config.layers}
        keys_and_values: dict[int | None, Pool] = {}
        found: dict[str, jax.Array] = {}
        for index, (specs, kind) in enumerate(zip(described.layers, config.layers, strict=True)):
            shared = keys_and_values.get(kind.kv_layer)
            made, x, scales = _run_layer(jax.tree.map(self._dense, specs), x, shared, given[index], config, kind)
            if index in read_later:
                keys_and_values[index] = made
            for linear, own in zip(linears(specs), jax.block_until_ready(scales), strict=True):
                spec: Any = linear.weight
                found |= {name: own for name, _ in spec.tensors if own is not None}
            if self._on_layer:
                self._on_layer()
        return found

    def _dense(self, spec: Spec) -> jax.Array:
        return _dense(self._read(spec))

    def _rows(self, table: Any) -> jax.Array:
        whole = self._read(table)
        rows = _dense(matrices.selected(whole, lambda array: array[self._ids.ravel()]))
        return rows.astype(jnp.float32).reshape(*self._ids.shape, -1)

    def _layer_inputs(self, specs: Any, x: jax.Array) -> list[Any]:
        if specs is None:
            return [None] * len(self._config.layers)
        projection, norm = (self._dense(spec).astype(jnp.float32) for spec in (specs.projection, specs.norm))

        def of_sequence(rows: jax.Array, x: jax.Array) -> list[jax.Array]:
            own = LayerInputs(rows, projection, norm)
            return layer_inputs(own, jnp.arange(len(x)), x, self._config, for_default_device())

        return jax.vmap(of_sequence)(self._rows(specs.embedding), x)


def _dense(matrix: Any) -> jax.Array:
    if isinstance(matrix, matrices.Rows):
        return jnp.asarray(matrices.to_dense(matrix))
    return jnp.asarray(matrices.dequantize(matrix))


def _is_linear(node: object) -> bool:
    return isinstance(node, Linear)


def linears(layer: Layer) -> list[Linear]:
    return [node for node in jax.tree.leaves(layer, is_leaf=_is_linear) if isinstance(node, Linear)]


def with_inputs(
    layer: Layer, x: jax.Array, context: Context, shared: Pool, given: jax.Array | None
) -> tuple[Pool, jax.Array, list[jax.Array | None]]:
    """`decoder.layer`, and the input of each of its `linears`. Experts show all tokens, whichever chose them."""
    nodes, structure = jax.tree.flatten(layer, is_leaf=_is_linear)
    places = [place for place, node in enumerate(nodes) if _is_linear(node)]
    seen: dict[int, jax.Array] = {}
    for place in places:
        nodes[place] = nodes[place].replace(tap=functools.partial(seen.__setitem__, place))
    # An input could not leave a jit of its own.
    made, x = inspect.unwrap(decoder.layer)(jax.tree.unflatten(structure, nodes), x, context, shared, given)
    return made, x, [seen.get(place) for place in places]


@functools.partial(jax.jit, static_argnames=("config", "kind"))
def _run_layer(
    layer: Layer, x: jax.Array, shared: Pool, given: jax.Array | None, config: ModelConfig, kind: LayerConfig
) -> tuple[Pool, jax.Array, list[jax.Array | None]]:
    layer = jax.tree.map(lambda array: array.astype(jnp.float32), layer)
    context = Context.of_sequence(config, x.shape[1], for_default_device(), kind)
    made, x, inputs = jax.vmap(with_inputs, (None, 0, None, 0, 0))(layer, x, context, shared, given)
    return made, x, jax.tree.map(lambda seen: turns.input_scales(jnp.square(seen).mean((0, 1))), inputs)
