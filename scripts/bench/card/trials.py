"""Times kernels under several tunings. Each function runs in a child process, and returns a list of trials."""

import functools
import math
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from ....model.backend import total
from ....model.backends.card_examples import Matrix
from ....model.backends.examples import normal
from ....model.backends.pallas import Pallas
from ....model.base import child
from ....model.config import ModelConfig
from ....model.kernels.pallas import Card, tilings
from ....model.kernels.pallas.tuning import ROW_CLASSES, Product, Tiling, TunedProduct, Tuning
from ....model.weights import int8
from ....model.weights.params import size_in_bytes
from .. import kernels
from ..floors import best_seconds
from . import turns
from .loads import Loads

_COMPILE_SECONDS = 45  # after which no more trials are begun
_BEYOND_CACHE = 256 << 20  # bytes of weights that a trial goes through, so that none is found in the card's cache
_ATTENTION = ((1, 16), (1, 32), (2, 32), (2, 64), (4, 64))  # blocks for each multiprocessor, and most splits
_LAZY_RECORDS = (0, 4, 2, 8)
HEAD_ROWS = (8, 16, 32, 64)
MANY_ROWS = (256, 512)
HEAD_LOSS = "loss of the 8-bit head"
_LOGIT_SPREAD = 4  # the standard deviation of the random head's logits. A wider one loses more

Trial = tuple[dict[str, Any], Callable[[], tuple[Callable[[], Any], int]]]  # what it is, and a maker of n runs of it


def products(
    matrix: Matrix, with_norm: bool, config: ModelConfig, card: Card, loads: Loads, lock: Path
) -> list[dict[str, Any]]:
    """A matrix's tilings, and what the kernel competes with: XLA's unpacking, or for an 8-bit head the exact one."""
    card = card._replace(tuning=card.tuning.model_copy(update={"most_kernel_rows": ROW_CLASSES[-1]}))
    weight = matrix.random()
    norm = ("add_norm",) * with_norm

    @functools.cache
    def copies(dense: bool) -> list[Any]:
        one: Any = jnp.ones((matrix.shape[0], config.hidden_size), jnp.bfloat16) if dense else jax.device_put(weight)
        count = 1 if card.interpret else min(math.ceil(_BEYOND_CACHE / size_in_bytes(one)), 32)
        return [one, *(jax.tree.map(jnp.copy, one) for _ in range(count - 1))]

    def with_tiling(product: Product, tiling: Tiling) -> Trial:
        entry = TunedProduct(product=product, tiling=tiling)
        tuned = card._replace(tuning=card.tuning.model_copy(update={"products": (entry,)}))
        backend = Pallas(kernels=("int4_matmul", *norm), card=tuned)
        what = {"rows": product.rows, "entry": entry.model_dump(), "in_use": tiling == tilings.choose(product, card)}
        return what, lambda: _product_runs(matrix, copies(False), product.rows, config, backend)

    def rival(rows: int) -> Trial:
        backend = Pallas(kernels=norm, card=card)
        return {"rows": rows}, lambda: _product_runs(matrix, copies(matrix.int8), rows, config, backend)

    contested = (HEAD_ROWS if matrix.int8 else MANY_ROWS) if not card.interpret else loads.tuned_rows
    tuned_rows = [rows for rows in loads.tuned_rows if rows <= matrix.most_rows]
    ranked = []  # by how likely each is to matter, as the time may not reach for all
    for rows in dict.fromkeys([*tuned_rows, *contested]):
        product = tilings.product_of(rows, weight, matrix.gated)
        candidates = _nearest(product, card)[: loads.tilings if rows in tuned_rows else 1]
        ranked += [(rank, with_tiling(product, tiling)) for rank, tiling in enumerate(candidates)]
    ranked += [(0, rival(rows)) for rows in contested]
    return _time([trial for _, trial in sorted(ranked, key=lambda pair: pair[0])], loads, lock)


def head_loss(config: ModelConfig, card: Card, loads: Loads, lock: Path) -> list[dict[str, float]]:
    """The mean KL divergence of the 8-bit head's distributions from the exact one's, for a random head."""
    rows = HEAD_ROWS[0]
    backend = Pallas(kernels=("int4_matmul",), card=card._replace(tuning=Tuning()), int8_head=True)

    @jax.jit
    def divergence(x: jax.Array, head: int8.WithInt8) -> jax.Array:
        exact = jax.nn.log_softmax(total(backend.partial_sums(x, head.exact, x.dtype), rows))
        rounded = jax.nn.log_softmax(total(backend.partial_sums(x, head, x.dtype), rows))
        return (jnp.exp(exact) * (exact - rounded)).sum(-1).mean()

    with turns.preparing(lock):
        weight = jax.random.normal(jax.random.key(0), (config.vocab_size, config.hidden_size), jnp.bfloat16)
        head = int8.with_copy(weight * (_LOGIT_SPREAD / config.hidden_size**0.5))
        batches = normal(1 if card.interpret else 32, rows, config.hidden_size, dtype=jnp.bfloat16)
        return [{"kl": float(divergence(x, head))} for x in batches]


def _nearest(product: Product, card: Card) -> list[Tiling]:
    """The tiling in use, and then the others by how little they differ from it. So a second run searches further."""
    current = tilings.choose(product, card)

    def distance(other: Tiling) -> float:
        runs = abs(math.log2(other.steps(product) / current.steps(product)))
        stages = abs(other.stages - current.stages)
        return runs + stages + (other.warpgroups != current.warpgroups) + (other.rows != current.rows) / 2

    return [current, *sorted((each for each in tilings.possible(product, card) if each != current), key=distance)]


def _product_runs(
    matrix: Matrix, weights: list[Any], rows: int, config: ModelConfig, backend: Pallas
) -> tuple[Callable[[], Any], int]:
    """With the operation that adds up its partials, since more splits make that slower."""

    @jax.jit
    def with_consumer(x: jax.Array, weight: Any, stream: jax.Array, scale: jax.Array) -> Any:
        if matrix.gated:
            return backend.swiglu(x, weight, None, matrix.activation)
        partials = backend.partial_sums(x, weight, x.dtype)
        if matrix.shape[0] == config.hidden_size:
            return backend.add_norm(stream, partials, scale, x.dtype, config)
        return total(partials, rows)

    def turn(i: jax.Array, _: Any, x: jax.Array, weights: list[Any], *rest: jax.Array) -> list[Any]:
        x += i.astype(x.dtype)
        return [with_consumer(x, weight, *rest) for weight in weights]

    x = normal(rows, weights[0].shape[1], dtype=jnp.bfloat16)
    inputs = jax.device_put((x, weights, normal(rows, config.hidden_size), normal(config.hidden_size)))
    outputs = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), jax.eval_shape(turn, jnp.int32(0), None, *inputs))
    count = 1 if backend.card.interpret else 16
    return kernels.repeated(count, turn, outputs, *inputs), count * len(weights)


def attention(config: ModelConfig, card: Card, loads: Loads, lock: Path) -> list[dict[str, Any]]:
    current = card.tuning.attention_blocks, card.tuning.most_attention_splits
    trials = []
    for blocks, splits in list(dict.fromkeys([current, *_ATTENTION]))[: loads.tilings]:
        fields = {"attention_blocks": blocks, "most_attention_splits": splits}
        trials += [_mixer(config, "attention", card, fields, *context) for context in loads.contexts]
    return _time(trials, loads, lock)


def delta_step(config: ModelConfig, card: Card, loads: Loads, lock: Path) -> list[dict[str, Any]]:
    trials = [
        _mixer(config, "delta_step", card, {"most_spread_delta_rows": most}, rows, 64)
        for rows in sorted({rows for rows, _ in loads.contexts})
        for most in (0, rows)
    ]
    return _time(trials, loads, lock)


def records(config: ModelConfig, card: Card, loads: Loads, lock: Path) -> list[dict[str, Any]]:
    trials = [
        _mixer(config, "delta_step", card, {"lazy_records": count, "fewest_lazy_rows": 1}, rows, 64)
        for rows in loads.lazy_rows
        for count in _LAZY_RECORDS[: loads.tilings]
    ]
    return _time(trials, loads, lock)


def _mixer(config: ModelConfig, kernel: str, card: Card, fields: dict[str, Any], rows: int, tokens: int) -> Trial:
    one_layer = config.one_layer("attention" if kernel == "attention" else "deltanet")
    backend = Pallas(kernels=(kernel,), card=card._replace(tuning=Tuning(**fields)))
    count = 1 if card.interpret else 64

    def make() -> tuple[Callable[[], Any], int]:
        return kernels.mixer_step(one_layer, backend, count, rows, 1, tokens).call, count

    return {"rows": rows, "tokens": tokens, "fields": fields}, make


def _time(trials: Iterable[Trial], loads: Loads, lock: Path) -> list[dict[str, Any]]:
    """Each that there was time for, with its `microseconds` or its `problem`."""
    results = []
    ready = []
    with turns.preparing(lock):
        end = time.monotonic() + _COMPILE_SECONDS * loads.patience
        for what, make in trials:
            if time.monotonic() > end:
                break
            print("Trying", what, flush=True)  # so that the log names one that crashes
            try:
                with child.at_most(40 * loads.patience):
                    call, runs = make()
                    jax.block_until_ready(call())
                ready.append((what, call, runs))
            except Exception as error:
                results.append(what | {"problem": child.describe(error)})
    with turns.timing(lock), child.at_most(20 * loads.patience):
        for what, call, runs in ready:
            results.append(what | {"microseconds": 1e6 * best_seconds(call, repeats=3) / runs})
    return results
