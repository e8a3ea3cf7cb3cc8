"""Rounds a checkpoint one block at a time, and measures what that loses.

Text flows through two copies of the model, the original and the rounded one, with its states kept on the host. Each
block is tuned to take the rounded model's states to the original's, so it also makes up for the blocks before it.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...model.backends.xla import for_default_device
from ...model.base.errors import CheckpointError
from ...model.config import ModelConfig
from ...model.kernels.xla.linear import contract
from ...model.kernels.xla.norm import rms_norm
from ...model.weights.formats import Packing, WeightFormat
from ...model.weights.int4 import Rounded
from ...model.weights.matrices import OnHost, Rows, joined, to_dense
from ...model.weights.specs import EMBEDDING, HEAD, specs
from ..tensors import Tensors
from . import rounding, tuning
from .budget import Budget
from .layers import (
    ORIGINAL,
    ROUNDED,
    TOKENS_A_STEP,
    BlockStates,
    Original,
    Streams,
    layer_moments,
    outer,
    slices,
    total_moments,
)
from .rounding import Draft

_HEAD_ROWS = 8192  # the head's rows don't interact, so it is tuned in blocks of this many

# Gives a block's saved result by its name, or else calls the function and saves what that returns.
Remember = Callable[[str, Callable[[], dict[str, Rounded]]], dict[str, Rounded]]


@dataclass(frozen=True)
class Quality:
    """On held-out text. KL is from the original to the rounded model, in nats a token."""

    tokens: int
    kl: float
    original_perplexity: float
    perplexity: float
    top_token_agreement: float


class Quantizer:
    def __init__(
        self, tensors: Tensors, form: WeightFormat, steps: int, seed: int, most_bytes: int | None = None
    ) -> None:
        """With `most_bytes`, the embeddings are in 8 bits, and what is left gives some matrices more than 4."""
        self._original = Original(tensors)
        self._config = tensors.config
        self._steps = steps
        self._seed = seed
        pieces = [piece for spec in specs(tensors.config, form.own_head) for piece in spec.split()]
        self._packings = {piece.name: each for piece in pieces if isinstance(each := form.packing_of(piece), Packing)}
        self._budget = Budget(self._original, form, self._packings, most_bytes) if most_bytes else None
        self._bits: dict[str, int] = {}  # of the tensors that have more than 4
        self._rounded: dict[str, Rows] = {}

    @property
    def blocks(self) -> int:
        return len(self._config.layers) + (-(-self._config.vocab_size // _HEAD_ROWS) if HEAD in self._packings else 0)

    def choose_bits(self, calibration: np.ndarray, on_layer: Callable[[], None]) -> dict[str, int]:
        return self._budget.bits(calibration, self._seed, on_layer) if self._budget else {}

    def run(self, calibration: np.ndarray, held_out: np.ndarray, bits: dict[str, int], remember: Remember) -> Quality:
        """calibration, held_out: [sequences, tokens]. `bits` are those of `choose_bits`."""
        original = self._original
        self._bits = bits
        self._rounded = dict(self._budget.tables()) if self._budget else {}
        tables = {name: to_dense(table) for name, table in self._rounded.items()}
        texts = original.embed(calibration, tables), original.embed(held_out, tables)
        for index in range(len(self._config.layers)):
            self._round_layer(index, texts, remember)
        taught, tested = (BlockStates(*text.streams) for text in texts)
        norm = jnp.asarray(original.read("norm.weight"), jnp.float32)
        for states in (*texts[0].streams, *texts[1].streams):
            _advance(states, lambda x: rms_norm(x, norm, self._config))
        head = original.read(HEAD)
        rounded_head = tables.get(EMBEDDING if self._config.tied_head else HEAD, head)
        if HEAD in self._packings:
            self._rounded[HEAD] = self._round_head(head, taught, remember)
            rounded_head = to_dense(self._rounded[HEAD])
        return _compare(head, rounded_head, tested, held_out, self._config)

    def tensors(self) -> Iterator[tuple[str, OnHost]]:
        original = self._original
        yield from self._rounded.items()
        yield from ((name, original.read(name)) for name in original.tensors.names if name not in self._rounded)
        yield from original.tensors.spare()

    def _round_layer(self, index: int, texts: tuple[Streams, Streams], remember: Remember) -> None:
        block, names, weights = self._original.layer(index)
        for text in texts:
            text.advance(ORIGINAL, index, block, weights)

        def tune() -> dict[str, Rounded]:
            taught = texts[0].states(index, self._config.layers[index])
            moments = total_moments(functools.partial(layer_moments, block, weights), taught)
            aliases = [alias for alias, name in names.items() if name in self._packings]
            drafts = {alias: self._draft(names[alias], weights.pop(alias), moments.get(alias)) for alias in aliases}
            return self._tuned(drafts, block, weights, self._batches(taught, index))

        for alias, finished in remember(f"layer-{index}", tune).items():
            self._rounded[names[alias]] = rounding.in_bits(finished, self._bits.get(names[alias], 4))
            weights[alias] = jnp.asarray(to_dense(finished))
        for text in texts:
            text.advance(ROUNDED, index, block, weights)

    def _round_head(self, head: np.ndarray, taught: BlockStates, remember: Remember) -> Rounded:
        moments = total_moments(lambda batch: {(HEAD,): outer(batch.rounded)}, taught)

        def tune(start: int) -> dict[str, Rounded]:
            rows = jnp.asarray(head[start : start + _HEAD_ROWS], jnp.float32)
            drafts = {HEAD: self._draft(HEAD, rows, moments.get(HEAD))}
            return self._tuned(drafts, _head_loss, rows, self._batches(taught, start))

        starts = range(0, len(head), _HEAD_ROWS)
        return joined([remember(f"head-{start}", functools.partial(tune, start))[HEAD] for start in starts])

    def _draft(self, name: str, matrix: jax.Array, moments: jax.Array | None) -> Draft:
        return rounding.drafted(matrix, self._packings[name], self._bits.get(name, 4), moments)

    def _tuned(
        self, drafts: dict[str, Draft], loss: tuning.Loss, fixed: Any, batches: Iterator[BlockStates]
    ) -> dict[str, Rounded]:
        if self._steps and drafts:
            drafts = tuning.tune(drafts, loss, fixed, batches, self._steps)
        return {name: jax.device_get(draft.finish()) for name, draft in drafts.items()}

    def _batches(self, states: BlockStates, key: int) -> Iterator[BlockStates]:
        """They depend on the seed and the block alone, so a resumed run ends as an undisturbed one does."""
        count, length, _ = states.original.shape
        rng = np.random.default_rng([self._seed, key])
        size = max(TOKENS_A_STEP // length, 1)
        order = np.concatenate([rng.permutation(count) for _ in range(self._steps * size // count + 1)])
        for rows in order[: self._steps * size].reshape(self._steps, size):
            yield states.some(rows)


def _head_loss(matrices: dict[str, jax.Array], original: jax.Array, batch: BlockStates) -> jax.Array:
    """Both heads read the rounded model's states."""
    return jnp.square(contract("sti,oi->sto", jnp.asarray(batch.rounded), matrices[HEAD] - original)).mean()


def _advance(states: np.ndarray, function: Callable[[Any], jax.Array]) -> None:
    for rows in slices(states):
        states[rows] = function(states[rows])


def _compare(
    head: np.ndarray, rounded: np.ndarray, states: BlockStates, ids: np.ndarray, config: ModelConfig
) -> Quality:
    heads = [jnp.asarray(head, jnp.float32)]
    heads.append(heads[0] if rounded is head else jnp.asarray(rounded))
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
