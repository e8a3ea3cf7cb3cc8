"""Rounds a checkpoint one block at a time, and measures what that loses.

Text flows through two copies of the model, the original and the rounded one, with its states kept on the host. Each
block is tuned to take the rounded model's states to the original's, so it also makes up for the blocks before it.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterator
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
from ...model.kernels.xla.norm import rms_norm
from ...model.layers.inputs import layer_inputs
from ...model.weights.formats import WeightFormat
from ...model.weights.int4 import Rounded
from ...model.weights.matrices import joined, to_dense
from ...model.weights.params import Layer, LayerInputs, Linear
from ...model.weights.specs import EMBEDDING, HEAD, describe
from ..tensors import Tensors
from . import rounding, tuning

TOKENS_A_STEP = 512
_ORIGINAL, _ROUNDED = range(2)
_HEAD_ROWS = 8192  # the head's rows don't interact, so it is tuned in blocks of this many

# Gives a block's saved result by its name, or else calls the function and saves what that returns.
Remember = Callable[[str, Callable[[], dict[str, Rounded]]], dict[str, Rounded]]
# By the tensors that share an input x, the sum of x x^T. Experts' down projections have none.
Moments = dict[tuple[str, ...], jax.Array]


@dataclass(frozen=True)
class Quality:
    """On held-out text. KL is from the original to the rounded model, in nats a token."""

    tokens: int
    kl: float
    original_perplexity: float
    perplexity: float
    top_token_agreement: float


class _States(NamedTuple):
    """A block's inputs and its target. Each leads with [sequences, tokens]."""

    original: np.ndarray  # float32 [..., hidden]
    rounded: np.ndarray
    shared: np.ndarray | None = None  # the rounded model's keys and values, in a layer that reads another's
    given: np.ndarray | None = None  # the layer's own input from each token

    def some(self, rows: Any) -> "_States":
        return jax.tree.map(lambda array: array[rows], self)


class _Text:
    """Some sequences on their way through both models, which begin alike."""

    def __init__(self, embedded: np.ndarray, layer_inputs: list[np.ndarray] | None) -> None:
        self.streams = embedded, embedded.copy()
        self._layer_inputs = layer_inputs
        self._shared: dict[tuple[int, int | None], np.ndarray] = {}  # by model, and the layer that made them

    def states(self, index: int, layer: LayerConfig) -> _States:
        given = self._layer_inputs[index] if self._layer_inputs else None
        return _States(*self.streams, self._shared.get((_ROUNDED, layer.kv_layer)), given)

    def advance(self, model: int, index: int, block: "_Block", weights: dict[str, jax.Array]) -> None:
        """Takes one model's stream through its layer of this index."""
        layer = block.config.layers[index]
        stream = self.streams[model]
        inputs = _States(stream, stream, self._shared.get((model, layer.kv_layer)), self.states(index, layer).given)
        is_read = any(other.kv_layer == index for other in block.config.layers)
        made = []
        for rows in _slices(stream):
            keys_and_values, stream[rows] = _run(block, weights, inputs.some(rows))
            if is_read:
                made.append(np.asarray(keys_and_values))
        if made:
            self._shared[model, index] = np.concatenate(made)


class Quantizer:
    def __init__(self, tensors: Tensors, form: WeightFormat, steps: int, seed: int) -> None:
        self._tensors = tensors
        self._config = tensors.config
        self._steps = steps
        self._seed = seed
        self._tree = describe(tensors.config, form.own_head)
        pieces = [piece for spec in jax.tree.leaves(self._tree) for piece in spec.split()]
        self._sizes = {piece.name: packing.group for piece in pieces if (packing := form.packing_of(piece))}
        self.rounded: dict[str, Rounded] = {}

    @property
    def blocks(self) -> int:
        return len(self._tree.layers) + (-(-self._config.vocab_size // _HEAD_ROWS) if HEAD in self._sizes else 0)

    def run(self, calibration: np.ndarray, held_out: np.ndarray, remember: Remember) -> Quality:
        """calibration, held_out: [sequences, tokens]."""
        texts = self._embed(calibration), self._embed(held_out)
        for index, described in enumerate(self._tree.layers):
            self._round_layer(index, described, texts, remember)
        taught, tested = (_States(*text.streams) for text in texts)
        norm = jnp.asarray(self._read("norm.weight"), jnp.float32)
        for states in (*texts[0].streams, *texts[1].streams):
            _advance(states, lambda x: rms_norm(x, norm, self._config))
        head = self._read(HEAD)
        if HEAD in self._sizes:
            self.rounded[HEAD] = self._round_head(head, taught, remember)
        return _compare(head, self.rounded.get(HEAD), tested, held_out, self._config)

    def tensors(self) -> Iterator[tuple[str, np.ndarray | Rounded]]:
        yield from self.rounded.items()
        yield from ((name, self._read(name)) for name in self._tensors.names if name not in self.rounded)
        yield from self._tensors.spare()

    def _read(self, name: str) -> np.ndarray:
        tensor = self._tensors.read(name)
        assert isinstance(tensor, np.ndarray)
        if not np.isfinite(tensor).all():
            raise CheckpointError(f"the tensor {name} holds NaN or infinity; download the model again")
        return tensor

    def _embed(self, ids: np.ndarray) -> _Text:
        config = self._config
        embedded = self._read(EMBEDDING)[ids].astype(np.float32) * np.float32(config.embedding_scale)
        if self._tree.layer_inputs is None or not ids.size:
            return _Text(embedded, None)
        table, *rest = (self._read(name) for name in _names(self._tree.layer_inputs))
        projection, norm = (jnp.asarray(each, jnp.float32) for each in rest)

        def of_sequence(tokens: np.ndarray, x: np.ndarray) -> np.ndarray:
            own = LayerInputs(jnp.asarray(table[tokens], jnp.float32), projection, norm)
            return np.stack(layer_inputs(own, jnp.arange(len(x)), jnp.asarray(x), config, for_default_device()))

        return _Text(embedded, list(np.stack(list(map(of_sequence, ids, embedded)), axis=1)))

    def _round_layer(self, index: int, described: Layer, texts: tuple[_Text, _Text], remember: Remember) -> None:
        # Under the names of the first layer of its kind, so that all of that kind share their compiled programs.
        layer = self._config.layers[index]
        first = self._config.layers.index(layer)
        names = dict(zip(_names(self._tree.layers[first]), _names(described), strict=True))  # by alias
        block = _Block(self._config, first)
        weights = {alias: jnp.asarray(self._read(name), jnp.float32) for alias, name in names.items()}
        sizes = {alias: self._sizes[name] for alias, name in names.items() if name in self._sizes}
        for text in texts:
            text.advance(_ORIGINAL, index, block, weights)

        def tune() -> dict[str, Rounded]:
            taught = texts[0].states(index, layer)
            moments = self._total(functools.partial(_moments, block, weights), taught)
            matrices = {alias: weights.pop(alias) for alias in sizes}
            return self._round(matrices, sizes, moments, block, weights, self._batches(taught, index))

        for alias, rounded in remember(f"layer-{index}", tune).items():
            self.rounded[names[alias]] = rounded
            weights[alias] = jnp.asarray(to_dense(rounded))
        for text in texts:
            text.advance(_ROUNDED, index, block, weights)

    def _round_head(self, head: np.ndarray, taught: _States, remember: Remember) -> Rounded:
        moments = self._total(lambda batch: {(HEAD,): _outer(batch.rounded)}, taught)

        def tune(start: int) -> dict[str, Rounded]:
            rows = jnp.asarray(head[start : start + _HEAD_ROWS], jnp.float32)
            sizes = {HEAD: self._sizes[HEAD]}
            return self._round({HEAD: rows}, sizes, moments, _head_loss, rows, self._batches(taught, start))

        starts = range(0, len(head), _HEAD_ROWS)
        pieces = [remember(f"head-{start}", functools.partial(tune, start))[HEAD] for start in starts]
        return joined(pieces)

    def _round(
        self,
        matrices: dict[str, jax.Array],
        sizes: dict[str, int],
        moments: Moments,
        loss: tuning.Loss,
        fixed: Any,
        batches: Iterator[_States],
    ) -> dict[str, Rounded]:
        by_name = {name: total for names, total in moments.items() for name in names}
        drafts = {}
        for name, matrix in matrices.items():
            groups = matrix.reshape(len(matrix), -1, sizes[name])
            drafts[name] = rounding.compensated(groups, by_name[name]) if name in by_name else rounding.nearest(groups)
        if self._steps and drafts:
            drafts = tuning.tune(drafts, loss, fixed, batches, self._steps)
        return {name: jax.device_get(draft.finish()) for name, draft in drafts.items()}

    @staticmethod
    def _total(function: Callable[[_States], Moments], states: _States) -> Moments:
        total: Moments = {}
        for rows in _slices(states.original):
            part = function(states.some(rows))
            total = jax.block_until_ready(jax.tree.map(jnp.add, total, part) if total else part)
        return total

    def _batches(self, states: _States, key: int) -> Iterator[_States]:
        """They depend on the seed and the block alone, so a resumed run ends as an undisturbed one does."""
        count, length, _ = states.original.shape
        rng = np.random.default_rng([self._seed, key])
        size = max(TOKENS_A_STEP // length, 1)
        order = np.concatenate([rng.permutation(count) for _ in range(self._steps * size // count + 1)])
        for rows in order[: self._steps * size].reshape(self._steps, size):
            yield states.some(rows)


def _names(described: Any) -> list[str]:
    return [name for spec in jax.tree.leaves(described) for name, _ in spec.tensors]


@dataclass(frozen=True)
class _Block:
    """One layer as a function of its tensors. Calling it gives the loss to tune against."""

    config: ModelConfig
    index: int

    def _prepared(self, tensors: dict[str, jax.Array], length: int) -> tuple[Layer, Context]:
        described = describe(self.config).layers[self.index]
        backend = for_default_device()
        weights = jax.tree.map(lambda spec: jnp.concatenate([tensors[name] for name, _ in spec.tensors]), described)
        return weights, Context.of_sequence(self.config, length, backend, self.config.layers[self.index])

    def run(self, tensors: dict[str, jax.Array], batch: _States) -> tuple[Any, jax.Array]:
        """As `decoder.layer`, on the rounded model's states."""
        weights, context = self._prepared(tensors, batch.rounded.shape[1])
        return jax.vmap(lambda one: decoder.layer(weights, one.rounded, context, one.shared, one.given))(batch)

    def moments(self, tensors: dict[str, jax.Array], batch: _States) -> Moments:
        weights, context = self._prepared(tensors, batch.rounded.shape[1])

        def inputs(one: _States) -> dict[tuple[str, ...], jax.Array]:
            seen: dict[tuple[str, ...], jax.Array] = {}

            def tapped(node: Any, described: Any) -> Any:
                if not isinstance(node, Linear):
                    return node
                return node.replace(tap=functools.partial(seen.__setitem__, tuple(_names(described.weight))))

            described = describe(self.config).layers[self.index]
            layer = jax.tree.map(tapped, weights, described, is_leaf=lambda node: isinstance(node, Linear))
            # An input could not leave a jit of its own.
            inspect.unwrap(decoder.layer)(layer, one.rounded, context, one.shared, one.given)
            return seen

        return {names: _outer(x) for names, x in jax.vmap(inputs)(batch).items()}

    def __call__(self, matrices: dict[str, jax.Array], rest: dict[str, jax.Array], batch: _States) -> jax.Array:
        """Later layers see each token's state normalised. A plain error would heed only the few that are huge."""
        error = self.run(matrices | rest, batch)[1] - batch.original
        return (_squared_norms(error) / _squared_norms(batch.original)).mean()


_run = jax.jit(_Block.run, static_argnums=0)
_moments = jax.jit(_Block.moments, static_argnums=0)


def _squared_norms(x: Any) -> jax.Array:
    return jnp.square(x).sum(-1) + 1e-12


def _outer(x: Any) -> jax.Array:
    columns = x.reshape(-1, x.shape[-1]).T
    return contract("it,jt->ij", columns, columns)


def _head_loss(matrices: dict[str, jax.Array], original: jax.Array, batch: _States) -> jax.Array:
    """Both heads read the rounded model's states."""
    return jnp.square(contract("sti,oi->sto", jnp.asarray(batch.rounded), matrices[HEAD] - original)).mean()


def _slices(states: np.ndarray) -> list[slice]:
    size = max(4 * TOKENS_A_STEP // states.shape[1], 1)
    return [slice(start, start + size) for start in range(0, len(states), size)]


def _advance(states: np.ndarray, function: Callable[[Any], jax.Array]) -> None:
    for rows in _slices(states):
        states[rows] = function(states[rows])


def _compare(
    head: np.ndarray, rounded: Rounded | None, states: _States, ids: np.ndarray, config: ModelConfig
) -> Quality:
    heads = [jnp.asarray(head, jnp.float32)] * 2
    heads[1] = heads[0] if rounded is None else jnp.asarray(to_dense(rounded))
    rows = [each[:, :-1].reshape(-1, each.shape[-1]) for each in (states.original, states.rounded)]
    targets = ids[:, 1:].ravel()
    sums = np.zeros(4)
    for start in range(0, len(targets), 128):
        part = slice(start, start + 128)
        sums += np.asarray(_sums(heads, [each[part] for each in rows], targets[part], config))
    kl, before, after, agreement = (sums / len(targets)).tolist()
    if not math.isfinite(kl + before + after):
        raise CheckpointError("the model's logits are not finite on the held-out text; its weights may be damaged")
    return Quality(len(targets), kl, math.exp(min(before, 700)), math.exp(min(after, 700)), agreement)


@functools.partial(jax.jit, static_argnames="config")
def _sums(heads: list[jax.Array], rows: list[jax.Array], targets: jax.Array, config: ModelConfig) -> list[jax.Array]:
    def logprobs(x: jax.Array, head: jax.Array) -> jax.Array:
        logits = contract("ri,oi->ro", x, head)
        return jax.nn.log_softmax(for_default_device().scale_logits(logits, config.logit_scale, config.logit_cap))

    p, q = map(logprobs, rows, heads)
    losses = [-jnp.take_along_axis(each, targets[:, None], axis=1).sum() for each in (p, q)]
    return [(jnp.exp(p) * (p - q)).sum(), *losses, (p.argmax(-1) == q.argmax(-1)).sum()]
