"""A checkpoint's layers one at a time, as functions of their tensors, and the text that flows through them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...model import decoder
from ...model.backend import Context
from ...model.backends.xla import for_default_device
from ...model.base.errors import CheckpointError
from ...model.config import LayerConfig, ModelConfig
from ...model.kernels.xla.linear import contract
from ...model.layers.inputs import layer_inputs
from ...model.weights.params import Layer, LayerInputs
from ...model.weights.specs import EMBEDDING, describe
from ..tensors import Tensors
from .strengths import linears, with_inputs

TOKENS_A_STEP = 512
ORIGINAL, ROUNDED = range(2)

# By the tensors that share an input x, the sum of x x^T. Experts' down projections have none.
Moments = dict[tuple[str, ...], jax.Array]
Embedded = tuple[np.ndarray, list[np.ndarray] | None]  # the stream, and any input of each layer's own


class BlockStates(NamedTuple):
    """A block's inputs and its target. Each leads with [sequences, tokens]."""

    original: np.ndarray  # float32 [..., hidden]
    rounded: np.ndarray
    shared: np.ndarray | None = None  # the rounded model's keys and values, in a layer that reads another's
    given: np.ndarray | None = None  # the layer's own input from each token

    def some(self, rows: Any) -> "BlockStates":
        return jax.tree.map(lambda array: array[rows], self)


class Streams:
    """Some sequences on their way through both models."""

    def __init__(self, original: Embedded, rounded: Embedded) -> None:
        self.streams = original[0], rounded[0].copy()
        self._layer_inputs = original[1], rounded[1]
        self._shared: dict[tuple[int, int | None], np.ndarray] = {}  # by model, and the layer that made them

    def states(self, index: int, layer: LayerConfig, model: int = ROUNDED) -> BlockStates:
        """With that model's states as the inputs."""
        given = self._layer_inputs[model]
        shared = self._shared.get((model, layer.kv_layer))
        return BlockStates(self.streams[ORIGINAL], self.streams[model], shared, given[index] if given else None)

    def advance(self, model: int, index: int, block: "LayerFunction", weights: dict[str, jax.Array]) -> None:
        """Takes one model's stream through its layer of this index."""
        stream = self.streams[model]
        inputs = self.states(index, block.config.layers[index], model)
        is_read = any(other.kv_layer == index for other in block.config.layers)
        made = []
        for rows in slices(stream):
            keys_and_values, stream[rows] = run_layer(block, weights, inputs.some(rows))
            if is_read:
                made.append(np.asarray(keys_and_values))
        if made:
            self._shared[model, index] = np.concatenate(made)


def tensor_names(described: Any) -> list[str]:
    return [name for spec in jax.tree.leaves(described) for name, _ in spec.tensors]


@dataclass(frozen=True)
class LayerFunction:
    """One layer as a function of its tensors. Calling it gives the loss to tune against."""

    config: ModelConfig
    index: int

    def _prepared(self, tensors: dict[str, jax.Array], length: int) -> tuple[Layer, Context]:
        described = describe(self.config).layers[self.index]
        backend = for_default_device()
        weights = jax.tree.map(lambda spec: jnp.concatenate([tensors[name] for name, _ in spec.tensors]), described)
        return weights, Context.of_sequence(self.config, length, backend, self.config.layers[self.index])

    def run(self, tensors: dict[str, jax.Array], batch: BlockStates) -> tuple[Any, jax.Array]:
        """As `decoder.layer`, on the rounded model's states."""
        weights, context = self._prepared(tensors, batch.rounded.shape[1])
        return jax.vmap(lambda one: decoder.layer(weights, one.rounded, context, one.shared, one.given))(batch)

    def moments(self, tensors: dict[str, jax.Array], batch: BlockStates) -> Moments:
        weights, context = self._prepared(tensors, batch.rounded.shape[1])

        def inputs(one: Any) -> list[jax.Array | None]:
            return with_inputs(weights, one.rounded, context, one.shared, one.given)[2]

        described = linears(describe(self.config).layers[self.index])
        seen = zip(described, jax.vmap(inputs)(batch), strict=True)
        return {tuple(tensor_names(linear.weight)): outer(x) for linear, x in seen if x is not None}

    def __call__(self, matrices: dict[str, jax.Array], rest: dict[str, jax.Array], batch: BlockStates) -> jax.Array:
        """Later layers see each token's state normalised. A plain error would heed only the few that are huge."""
        error = self.run(matrices | rest, batch)[1] - batch.original
        return (_squared_norms(error) / _squared_norms(batch.original)).mean()


run_layer = jax.jit(LayerFunction.run, static_argnums=0)
layer_moments = jax.jit(LayerFunction.moments, static_argnums=0)


def _squared_norms(x: Any) -> jax.Array:
    return jnp.square(x).sum(-1) + 1e-12


def outer(x: Any) -> jax.Array:
    columns = x.reshape(-1, x.shape[-1]).T
    return contract("it,jt->ij", columns, columns)


def slices(states: np.ndarray) -> list[slice]:
    size = max(4 * TOKENS_A_STEP // states.shape[1], 1)
    return [slice(start, start + size) for start in range(0, len(states), size)]


def total_moments(function: Callable[[BlockStates], Moments], states: BlockStates) -> dict[str, jax.Array]:
    """By tensor."""
    total: Moments = {}
    for rows in slices(states.original):
        part = function(states.some(rows))
        total = jax.block_until_ready(jax.tree.map(jnp.add, total, part) if total else part)
    return {name: moments for names, moments in total.items() for name in names}


class Original:
    """The model that is being rounded."""

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors
        self.config = tensors.config
        self._tree = describe(tensors.config)

    def layer(self, index: int) -> tuple[LayerFunction, dict[str, str], dict[str, jax.Array]]:
        """Under the names of the first layer of its kind, so that all of that kind share their compiled programs.

        Returns it, its tensors' own names by those aliases, and its weights by them.
        """
        first = self.config.layers.index(self.config.layers[index])
        aliases, names = (tensor_names(self._tree.layers[each]) for each in (first, index))
        own = dict(zip(aliases, names, strict=True))
        weights = {alias: jnp.asarray(self.read(name), jnp.float32) for alias, name in own.items()}
        return LayerFunction(self.config, first), own, weights

    def read(self, name: str) -> np.ndarray:
        tensor = self.tensors.read(name)
        assert isinstance(tensor, np.ndarray)
        if not np.isfinite(tensor).all():
            raise CheckpointError(f"the tensor {name} holds NaN or infinity; download the model again")
        return tensor

    def embed(self, ids: np.ndarray, tables: Mapping[str, np.ndarray]) -> Streams:
        """`tables` are any embeddings that the rounded model has in place of the original's."""
        original = self._embedded(ids, {})
        return Streams(original, self._embedded(ids, tables) if tables else original)

    def _embedded(self, ids: np.ndarray, tables: Mapping[str, np.ndarray]) -> Embedded:
        config = self.config

        def read(name: str) -> np.ndarray:
            return tables[name] if name in tables else self.read(name)

        embedded = read(EMBEDDING)[ids].astype(np.float32) * np.float32(config.embedding_scale)
        if self._tree.layer_inputs is None or not ids.size:
            return embedded, None
        table, *rest = map(read, tensor_names(self._tree.layer_inputs))
        projection, norm = (jnp.asarray(each, jnp.float32) for each in rest)

        def of_sequence(tokens: np.ndarray, x: np.ndarray) -> np.ndarray:
            own = LayerInputs(jnp.asarray(table[tokens], jnp.float32), projection, norm)
            return np.stack(layer_inputs(own, jnp.arange(len(x)), jnp.asarray(x), config, for_default_device()))

        return embedded, list(np.stack(list(map(of_sequence, ids, embedded)), axis=1))
