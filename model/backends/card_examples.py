"""What the check of each Pallas kernel runs: a model's own sizes, with the tilings that its steps will use.

An example takes a back end and the bytes that it may give to a pool. It returns a function to jit, and its inputs.
The interpreter is too slow for all of them, and gets the smallest.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..backend import Backend, Context
from ..cache import FOLD, GPU_BLOCK_SIZE, NO_SLOT, Batch, Records, RecurrentState, Replay
from ..config import Activation, AttentionConfig, DeltaNetConfig, LayerConfig, ModelConfig
from ..kernels.pallas import Card
from ..kernels.pallas.tuning import ROW_CLASSES, row_class
from ..layers.linear import matmul
from ..weights.int4 import TILE_IN, TILE_OUT, Int4Weight
from ..weights.int8 import WithInt8
from ..weights.params import Experts, Linear, LowRank, Params, size_in_bytes
from ..weights.specs import describe
from .examples import example_batch, example_runs, normal
from .pallas import Pallas, takes_heads

Program = tuple[Callable[..., list[jax.Array]], tuple[Any, ...]]
Example = Callable[[Backend, int], Program]
Named = Iterator[tuple[str, Example]]

_ACTIVATIONS = jnp.bfloat16
_RECORDS = 4
_NO_MIXER = DeltaNetConfig(0, 0, 0, 0, 0)
_MOST_COMPARED = 32_768  # of a head's outputs, as its reference unpacks all that it reads


class Matrix(NamedTuple):
    """The sizes of an `Int4Weight`."""

    shape: tuple[int, int]
    padded: tuple[int, int]
    group_size: int
    gated: bool
    int8: bool  # it is the 8-bit copy of a head
    most_rows: int  # that the kernel multiplies it with
    activation: Activation = "silu"

    def __str__(self) -> str:
        return f"{self.shape[0]}x{self.shape[1]} in groups of {self.group_size}{', gated' * self.gated}"

    def random(self, seed: int = 0) -> Int4Weight:
        rng = np.random.default_rng(seed)
        outputs, inputs = self.padded
        groups = inputs // self.group_size, outputs
        packed: Any = rng.integers(0, 1 << 16, (outputs, inputs // 4), np.uint16)
        scales: Any = (rng.uniform(0.1, 0.2, groups) / inputs**0.5).astype(_ACTIVATIONS)
        zeros: Any = (rng.integers(0, 61, groups) / 4).astype(_ACTIVATIONS)  # a checkpoint's need not be whole
        return Int4Weight(packed, scales, zeros, self.shape)


def matrices(params: Params, card: Card) -> list[Matrix]:
    """Each kind of int4 matrix in a tree of shapes, but for the experts'."""
    most = card.tuning.most_kernel_rows
    fused = {
        id(layer.gate_up.weight): config.activation
        for layer, config in zip(params.layers, params.config.layers, strict=True)
        if layer.gate_up and layer.gate_up.bias is None
    }
    found: dict[Matrix, None] = {}
    for weight in jax.tree.leaves(params, is_leaf=lambda node: isinstance(node, Int4Weight | WithInt8 | Experts)):
        rows = most
        if int8 := isinstance(weight, WithInt8):
            weight = weight.int8
            rows = min(most, card.tuning.most_int8_head_rows)
        if isinstance(weight, Int4Weight) and rows:
            padded = weight.packed.shape[0], 4 * weight.packed.shape[1]
            gated = id(weight) in fused and weight.shape[0] % TILE_OUT == 0
            found[Matrix(weight.shape, padded, weight.group_size, gated, int8, rows, fused.get(id(weight), "silu"))] = (
                None
            )
    return list(found)


def products(params: Params, card: Card) -> Named:
    listed = matrices(params, card)
    for matrix in {each.gated: each for each in listed}.values() if card.interpret else listed:
        counts = [min(rows, matrix.most_rows) for rows in ROW_CLASSES if rows <= row_class(matrix.most_rows)]
        yield str(matrix), functools.partial(_products, matrix, counts[:1] if card.interpret else counts)


def _products(matrix: Matrix, counts: Sequence[int], backend: Backend, _: int) -> Program:
    weight = matrix.random()
    skipped = 0 if matrix.gated else max(matrix.shape[0] - _MOST_COMPARED, 0) // TILE_OUT * TILE_OUT
    if not isinstance(backend, Pallas):
        shape = matrix.shape[0] - skipped, matrix.shape[1]
        weight = Int4Weight(weight.packed[skipped:], weight.scales[:, skipped:], weight.zeros[:, skipped:], shape)
        skipped = 0

    def product(x: jax.Array, weight: Int4Weight) -> jax.Array:
        if not matrix.gated:
            return matmul(x, weight, backend)[:, skipped:]
        if isinstance(backend, Pallas):
            return backend.swiglu(x, weight, None, matrix.activation)[: len(x)]
        return backend.gate(matmul(x, weight, backend), matrix.activation)  # not rounded first, as in the kernel

    def run(x: jax.Array, weight: Int4Weight) -> list[jax.Array]:
        if isinstance(backend, Pallas):
            return [product(x[:rows], weight) for rows in counts]
        whole = product(x, weight)
        return [whole[:rows] for rows in counts]

    return run, (normal(max(counts), matrix.shape[1], dtype=_ACTIVATIONS), weight)


def experts(params: Params, card: Card) -> Named:
    """With each height of tile."""
    for groups, kind in _expert_kinds(params).items():
        name = " and ".join(f"groups of {group}" if group else "dense" for group in dict.fromkeys(groups))
        counts = (3,) if card.interpret else (3, 16, 32, 130)
        yield name, functools.partial(_experts, kind, groups, counts)


def _expert_kinds(params: Params) -> dict[tuple[int, ...], ModelConfig]:
    """A layer with three experts of the model's sizes, for each pair of group sizes. A dense matrix has 0."""
    kinds = {}
    for layer, config in zip(params.layers, params.config.layers, strict=True):
        if layer.experts and config.experts:
            weights = layer.experts.gate_up.weight, layer.experts.down.weight
            groups = tuple(weight.group_size if isinstance(weight, Int4Weight) else 0 for weight in weights)
            few = dataclasses.replace(config.experts, count=3, chosen=2)
            kind = LayerConfig(_NO_MIXER, 0, activation=config.activation, experts=few)
            kinds[groups] = dataclasses.replace(params.config, layers=(kind,))
    return kinds


def _experts(config: ModelConfig, groups: tuple[int, ...], counts: Sequence[int], backend: Backend, _: int) -> Program:
    assert config.experts is not None
    hidden = config.hidden_size
    count = config.experts.count
    width = config.experts.width

    def matrix(outputs: int, inputs: int, group: int) -> Linear:
        shape = count * outputs, inputs
        if not group:
            return Linear((normal(*shape) / inputs**0.5).astype(_ACTIVATIONS))
        return Linear(Matrix(shape, (shape[0], inputs + -inputs % TILE_IN), group, False, False, 0).random())

    def run(p: Experts, scores: jax.Array, x: jax.Array) -> list[jax.Array]:
        results = []
        for rows in counts:
            slots = jnp.arange(rows).at[1].set(NO_SLOT)
            context = Context.of_batch(config, Batch(slots, slots, slots, slots, slots[0]), slots, backend, 0)
            results.append(backend.experts(p, scores[:rows], x[:rows], context))
        return results

    p = Experts(Linear(normal(1)), matrix(2 * width, hidden, groups[0]), matrix(hidden, width, groups[1]))
    return run, (p, normal(max(counts), count), normal(max(counts), hidden, dtype=_ACTIVATIONS))


def add_norm(params: Params, card: Card) -> Named:
    yield f"rows of {params.config.hidden_size}", functools.partial(_add_norm, _without_layers(params.config))


def _add_norm(config: ModelConfig, backend: Backend, _: int) -> Program:
    def run(x: jax.Array, partials: jax.Array, weight: jax.Array) -> list[jax.Array]:
        results = []
        for added in (None, partials[:1].astype(_ACTIVATIONS), partials):
            total, normed = backend.add_norm(x, added, weight, _ACTIVATIONS, config)
            results += [total, normed[: len(x)]]
        return results

    return run, tuple(normal(*shape, config.hidden_size) for shape in ((3,), (6, 8), ()))


def loops(params: Params, card: Card, kernels: Collection[str]) -> Example:
    """With a decode step's call of each kernel, and a dense product."""
    config = params.config
    calls: list[Example] = [functools.partial(_dense_product, config.hidden_size)]
    if "int4_matmul" in kernels:
        kinds = {matrix.gated: matrix for matrix in matrices(params, card) if not matrix.int8}
        calls += [functools.partial(_products, matrix, [min(8, matrix.most_rows)]) for matrix in kinds.values()]
    if "experts" in kernels:
        calls += [functools.partial(_experts, kind, groups, (3,)) for groups, kind in _expert_kinds(params).items()]
    if "attention" in kernels:
        a = next(filter(takes_heads, config.attentions))
        calls.append(functools.partial(_attention, _only(config, a), functools.partial(_decoding, 1, 2047)))
    if "delta_step" in kernels:
        step = functools.partial(_deltanet, _only(config, config.deltanet))
        many = card.tuning.most_spread_delta_rows + 2
        calls.append(functools.partial(step, functools.partial(_decoding, 1, 130)))
        calls.append(functools.partial(step, functools.partial(_decoding, many, 130), records=_RECORDS))
    return functools.partial(_loops, _without_layers(config), calls)


def _dense_product(size: int, backend: Backend, _: int) -> Program:
    inputs = normal(8, size, dtype=_ACTIVATIONS), normal(512, size, dtype=_ACTIVATIONS)
    return lambda x, weight: [matmul(x, weight, backend)], inputs


def _loops(config: ModelConfig, calls: Sequence[Example], backend: Backend, _: int) -> Program:
    """A decode call in outline: a loop that ends early, round kernels, a sort and conditionals within conditionals."""
    functions, arguments = zip(*(call(backend, 0) for call in calls), strict=True)

    def call_all(arguments: Sequence[Sequence[jax.Array]]) -> list[jax.Array]:
        return [result for function, own in zip(functions, arguments, strict=True) for result in function(*own)]

    def sharpen(x: jax.Array) -> jax.Array:
        return jax.lax.cond(x.max() > 0, lambda: x + jax.lax.top_k(x, 64)[0].mean(-1, keepdims=True), lambda: x)

    def run(x: jax.Array, weight: jax.Array, turns: jax.Array, *arguments: Sequence[jax.Array]) -> list[jax.Array]:
        def turn(i: jax.Array, carry: list[jax.Array]) -> list[jax.Array]:
            x = carry[0]
            x += backend.add_norm(x, None, weight, jnp.float32, config)[1][: len(x)]
            x, held = jax.lax.optimization_barrier((x, arguments))  # so that no call moves out of the loop
            return [jax.lax.cond(i % 2 == 0, sharpen, lambda x: x, x), *call_all(held)]

        results = [jnp.zeros(result.shape, result.dtype) for result in jax.eval_shape(call_all, arguments)]
        return backend.repeat(turn, lambda i, _: i < turns, [x, *results], 8)

    return run, (normal(3, config.hidden_size), normal(config.hidden_size), np.int32(3), *arguments)


def attention(params: Params, card: Card) -> Named:
    """Decoding with the most splits and with the fewest, and prompts."""
    steps = {"prompts": _prompts}
    if not card.interpret:
        steps["one long context"] = functools.partial(_decoding, 1, 8191)
    steps["many rows"] = functools.partial(_decoding, 2 if card.interpret else 256, 130)
    for index, a in enumerate(filter(takes_heads, params.config.attentions)):
        for name, step in steps.items():
            case = f"{name}, in layers of kind {index + 1}" if index else name
            yield case, functools.partial(_attention, _only(params.config, a), step)


def delta_step(params: Params, card: Card) -> Named:
    """With a block for each value head and with one for each key head, and then with records."""
    config = _only(params.config, params.config.deltanet)
    for rows in (2,) if card.interpret else sorted({1, card.tuning.most_spread_delta_rows + 1}):
        step = functools.partial(_decoding, rows, 130)
        yield f"{rows} rows", functools.partial(_deltanet, config, step)
    if not card.interpret:
        many = functools.partial(_decoding, card.tuning.most_spread_delta_rows + 2, 130)
        yield "records", functools.partial(_deltanet, config, many, records=_RECORDS)
        yield "adapters", functools.partial(_deltanet, config, functools.partial(_decoding, 3, 130), adapted=True)
    yield "drafts", functools.partial(_deltanet, config, example_runs, records=_RECORDS)


def delta_scan(params: Params, card: Card) -> Named:
    yield "prompts", functools.partial(_deltanet, _only(params.config, params.config.deltanet), _prompts)


def _without_layers(config: ModelConfig) -> ModelConfig:
    """So that a verdict holds for a model of any depth."""
    return dataclasses.replace(config, layers=())


def _only(config: ModelConfig, mixer: AttentionConfig | DeltaNetConfig | None) -> ModelConfig:
    assert mixer is not None
    return dataclasses.replace(config, layers=(LayerConfig(mixer, 0),))


def _decoding(rows: int, longest: int) -> tuple[Batch, np.ndarray]:
    """The first row has the longest context, and writes the last page and the last slot."""
    positions: Any = np.linspace(longest, 0, rows).astype(np.int32)
    slots: Any = np.arange(rows, dtype=np.int32)[::-1]
    held = np.arange(longest // GPU_BLOCK_SIZE + 1) <= positions[::-1, None] // GPU_BLOCK_SIZE
    table = np.where(held, np.cumsum(held).reshape(held.shape) - 1, 0).astype(np.int32)
    decodes: Any = np.int32(rows)
    return Batch(slots * 0, positions, slots, table[slots, positions // GPU_BLOCK_SIZE], decodes), table


def _prompts() -> tuple[Batch, np.ndarray]:
    """`example_batch`, with its padding turned into one more prompt, which depends on no other."""
    batch, table = example_batch()
    assert batch.blocks is not None
    start = 74
    fields: Any = np.array([batch.positions, batch.slots, batch.pages])
    fields[:, start:] = np.arange(6), [5] * 6, [12] * 6
    blocks = jax.tree.map(np.array, batch.blocks).replace(count=np.int32(4))
    blocks.starts[3], blocks.lengths[3], blocks.sources[3], blocks.copies[3] = start, 6, NO_SLOT, NO_SLOT
    table = np.vstack([table, np.full_like(table[:1], 12)])
    return batch.replace(positions=fields[0], slots=fields[1], pages=fields[2], blocks=blocks), table


def _attention(config: ModelConfig, step: Callable[[], Any], backend: Backend, pool_bytes: int) -> Program:
    a = config.attentions[0]
    batch, table = step()
    pool = normal(table.max() + 1, GPU_BLOCK_SIZE, 2, a.kv_heads, a.head_dim, dtype=_ACTIVATIONS)
    before = _entries_before(pool, pool_bytes)
    live = np.flatnonzero(batch.slots != NO_SLOT)

    def run(batch: Batch, table: jax.Array, p: Any, pool: jax.Array, *inputs: jax.Array) -> list[jax.Array]:
        batch = batch.replace(pages=batch.pages + before)
        context = Context.of_batch(config, batch, table + before, backend, GPU_BLOCK_SIZE)
        after, out = backend.attention(p, _after_zeros(pool, before), inputs[0], inputs[1], context)
        assert after is not None
        written = after[batch.pages[live], batch.positions[live] % GPU_BLOCK_SIZE]
        return [written, *_apart(out, live)]

    width = a.query_width + (2 * a.kv_width if a.kv_layer is None else 0)
    return run, (batch, table, _mixer(config), pool, *_inputs(config, batch, width))


def _deltanet(
    config: ModelConfig,
    step: Callable[[], Any],
    backend: Backend,
    pool_bytes: int,
    records: int = 0,
    adapted: bool = False,
) -> Program:
    d = config.deltanet
    assert d is not None
    batch, table = step()
    pool = RecurrentState(
        state=normal(len(table), d.value_heads, d.value_dim, d.key_dim),
        conv_state=normal(len(table), d.conv_taps - 1 + records, d.conv_width, dtype=_ACTIVATIONS),
    )
    if records:
        shape = len(table), records, d.value_heads
        decays: Any = np.exp(-np.abs(normal(*shape)))
        pool = pool.replace(records=Records(normal(*shape, d.key_dim) / 8, normal(*shape, d.value_dim), decays))
    before = _entries_before(pool, pool_bytes)
    live = np.flatnonzero(batch.slots != NO_SLOT)

    def moved(slots: jax.Array) -> jax.Array:
        return jnp.where(slots == NO_SLOT, NO_SLOT, slots + before)

    def run(batch: Batch, table: jax.Array, p: Any, pool: RecurrentState, *inputs: jax.Array) -> list[jax.Array]:
        batch = batch.replace(slots=moved(batch.slots))
        if runs := batch.runs:
            batch = batch.replace(runs=runs.replace(slots=moved(runs.slots)))
        if blocks := batch.blocks:
            batch = batch.replace(blocks=blocks.replace(sources=moved(blocks.sources), copies=moved(blocks.copies)))
        context = Context.of_batch(config, batch, table, backend, GPU_BLOCK_SIZE)
        if adapted:
            context = context.replace(adapter_places=jnp.arange(len(batch.slots)) % 3 - 1)
        if records:
            order = jnp.arange(len(batch.decoding(len(table)).slots))
            pending = (order + 2) % 3
            context = context.replace(replay=Replay(pending, jnp.where(order % 4 < 2, FOLD, pending)))
        after, out = backend.deltanet(p, _after_zeros(pool, before), inputs[0], inputs[1], context)
        return [*(array[before:] for array in jax.tree.leaves(after)), *_apart(out, live)]

    mixer = _mixer(config)
    if adapted:
        a = (normal(2, 2, 4, config.hidden_size) / 64).astype(_ACTIVATIONS)
        ranks: Any = np.full((2, 2), 4, np.int32)
        low_rank = LowRank(a, normal(2, 4, 2 * d.value_heads, dtype=_ACTIVATIONS), ranks, (d.value_heads,) * 2)
        mixer = mixer.replace(gates=mixer.gates.replace(low_rank=low_rank))
    return run, (batch, table, mixer, pool, *_inputs(config, batch, d.conv_width + d.value_width))


def _entries_before(pool: Any, pool_bytes: int) -> int:
    """The empty pages or slots to put first, so that the example's own are the last of a pool of that size."""
    entries = len(jax.tree.leaves(pool)[0])
    return max(pool_bytes * entries // size_in_bytes(pool) - entries, 0)


def _after_zeros(pool: Any, entries: int) -> Any:
    return jax.tree.map(lambda array: jnp.pad(array, [(entries, 0)] + [(0, 0)] * (array.ndim - 1)), pool)


def _apart(out: jax.Array, live: np.ndarray) -> list[jax.Array]:
    """The first rows, the last and the rest apart, so that a few wrong ones are not lost among many."""
    return [out[rows] for rows in (live[:2], live[2:-6], live[-6:]) if len(rows)]


def _mixer(config: ModelConfig) -> Any:
    def weights(spec: Any) -> Any:
        if spec.kind == "projection":
            return None
        return normal(*spec.shape) / 2 if spec.kind == "vector" else (normal(*spec.shape) / 64).astype(_ACTIVATIONS)

    return jax.tree.map(weights, describe(config).layers[0].mixer)


def _inputs(config: ModelConfig, batch: Batch, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The partials of a mixer's first projection, and that projection's input."""
    rows = len(batch.slots)
    return normal(2, rows, width), normal(rows, config.hidden_size, dtype=_ACTIVATIONS)
