"""One suite for each operation, over every back end and instruction set that runs here, against NumPy in float64."""

import dataclasses
import functools

import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import lora
import numpy as np
import parity
import pools
import pytest
import tiny
from headrace.checkpoints.checkpoint import open_checkpoint
from headrace.checkpoints.tensors import Tensors
from headrace.engine.device import hardware
from headrace.engine.device.speculation.drafter import batch_of_runs
from headrace.engine.device.state import State
from headrace.model import decoder
from headrace.model.backend import Context
from headrace.model.backends.examples import example_batch
from headrace.model.backends.pallas import Pallas
from headrace.model.cache import NO_SLOT, Batch, Blocks, RecurrentState, make_cache
from headrace.model.config import AttentionConfig, DeltaNetConfig, ExpertsConfig, LayerConfig
from headrace.model.config.families import REFERENCE_SETTINGS, parse_config
from headrace.model.kernels.native import ffi
from headrace.model.kernels.native.runs import find_chains
from headrace.model.kernels.pallas import Card, tilings
from headrace.model.kernels.pallas.tuning import ROW_CLASSES, Product, Tiling, TunedProduct, Tuning
from headrace.model.kernels.xla import deltanet
from headrace.model.layers.linear import matmul
from headrace.model.weights import int4, matrices
from headrace.model.weights.building import build_for_devices
from headrace.model.weights.formats import WeightFormat
from headrace.model.weights.params import Attention, DeltaNet, Experts, Linear, LowRank
from hypothesis import given
from oracle import Oracle, delta_rule, gelu, log_softmax, round_to_int4, silu

REFERENCE = parse_config(REFERENCE_SETTINGS)
BFLOAT16 = 2e-3  # the error of one rounding


def relative_error(got, expected):
    return np.linalg.norm(np.asarray(got, float) - expected) / np.linalg.norm(expected)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def laid_out(weight, backend):
    weight = jnp.asarray(weight) if isinstance(weight, np.ndarray) else weight
    return backend.lay_out(weight, WeightFormat(weight.dtype), False)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 131, 576), (13, 64, 41), (203, 128, 384)])
def test_dense_matmul(backend, dtype, rows, outputs, inputs):
    """The rows from `live` on hold NaN, which must stay in them."""
    x, weight = normal(rows + 2, inputs).astype(dtype), normal(outputs, inputs, seed=1).astype(dtype)
    x[rows:] = np.nan
    got = jax.jit(matmul, static_argnums=2)(x, laid_out(weight, backend), backend, np.int32(rows))
    assert relative_error(got[:rows], x[:rows].astype(float) @ weight.astype(float).T) < 1e-6


@pytest.mark.parametrize("width", [128, 21])
def test_dense_swiglu(any_size, width):
    x, weight = normal(7, 96) * 3, normal(2 * width, 96)  # so that the gates reach both ends of exp's range
    gate, up = np.split(x.astype(float) @ weight.T, 2, axis=1)
    assert relative_error(jax.jit(any_size.swiglu)(x, laid_out(weight, any_size)), silu(gate) * up) < 1e-6


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_embedding(any_size, dtype):
    table, split = normal(70, 41).astype(dtype), dataclasses.replace(any_size, split=True)
    got = jax.jit(split.embed)(laid_out(table, split), np.array([69, 0, 64, 70, -1, 128], np.int32))
    np.testing.assert_array_equal(got, np.pad(table[[69, 0, 64]].astype(float), ((0, 3), (0, 0))))


@pytest.mark.parametrize("size", [5, 64, 9003])
def test_reductions(any_size, size):
    x = normal(4, size) * 5
    x[0, [2, -1]], x[1, ::2], x[2] = 50, -np.inf, -np.abs(x[2]) - 1  # a tie, banned tokens, and nothing above 0
    np.testing.assert_array_equal(any_size.argmax(x), x.argmax(1))
    np.testing.assert_allclose(any_size.logsumexp(x), np.logaddexp.reduce(x.astype(float), axis=1), rtol=1e-6)
    x[3, -1] = np.nan
    assert any_size.all_finite(x).tolist() == [True, False, True, False]
    assert 0 <= any_size.argmax(np.full_like(x, np.nan))[0] < size
    allowed = np.arange(size) != x[2].argmax()
    tokens, finite = any_size.greedy(x, allowed)
    assert finite.tolist() == [True, False, True, False]
    np.testing.assert_array_equal(tokens[::2], np.where(allowed, x, -np.inf).argmax(1)[::2])
    assert 0 <= tokens.min() <= tokens.max() < size


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "inputs", "widths"), [(1, 41, (3, 3)), (37, 128, (1100, 64, 512))])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_low_rank(any_size, rows, inputs, widths, dtype):
    """A row with no adapter is left as it is, whatever its input holds."""
    ranks = np.array([[8, 1, 0], [0, 5, 4]], np.int32)[:, : len(widths)]
    part_of, used = np.repeat(range(len(widths)), widths), np.arange(8) < ranks[..., None]
    a = (normal(2, len(widths), 8, inputs) * used[..., None]).astype(dtype)
    b = (normal(2, 8, sum(widths)) * used[:, part_of].swapaxes(1, 2)).astype(dtype)
    x, y, places = normal(rows, inputs).astype(dtype), normal(rows, sum(widths)), (np.arange(rows) + 1) % 3 - 1
    expected = y.astype(float)
    for row in np.flatnonzero(places >= 0):
        reduced = a[places[row]].astype(float) @ x[row].astype(float)
        expected[row] += (reduced[part_of].T * b[places[row]].astype(float)).sum(0)
    x[places < 0] = np.nan
    got = jax.jit(any_size.add_low_rank)(y, x, LowRank(a, b, ranks, widths), places.astype(np.int32))
    assert relative_error(got, expected) < (1e-6 if dtype == np.float32 else 2 * BFLOAT16)
    np.testing.assert_array_equal(got[places < 0], y[places < 0])


def test_a_tall_matrix_is_the_same_in_slabs():
    weight = jnp.asarray(normal(70_001, 64), jnp.bfloat16)
    whole = int4.quantize(weight, 32)
    for make, source in (
        (lambda rows: int4.quantize(rows, 32), weight),
        (lambda rows: int4.pack(*rows), int4.unpack(whole)),
    ):
        jax.tree.map(np.testing.assert_array_equal, matrices.in_slabs(make, source), whole)


def random_int4(outputs, inputs, group, zero_step=1):
    """Scales of few bits, so that the weights are exact in bfloat16 and only the order of the sums differs."""
    rng = np.random.default_rng(0)
    q, zeros = rng.integers(0, 16, (outputs, inputs)), rng.integers(0, 16, (outputs, inputs // group))
    scales = rng.integers(-8, 9, zeros.shape) / 64
    zeros = zeros * zero_step
    dense = (q - zeros.repeat(group, 1)) * scales.repeat(group, 1)
    return int4.pack(jnp.asarray(q), jnp.asarray(scales, jnp.bfloat16), jnp.asarray(zeros)), dense


@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "group"),
    [(1, 128, 576, 64), (8, 64, 1024, 128), (13, 72, 96, 32), (3, 64, 1792, 128), (130, 64, 1280, 32)],
)
def test_int4_matmul(backend, rows, outputs, inputs, group):
    weight, dense = random_int4(outputs, inputs, group)
    x = normal(rows, inputs).astype(jnp.bfloat16)
    got = jax.jit(matmul, static_argnums=2)(x, laid_out(weight, backend), backend)
    assert relative_error(got, x.astype(float) @ dense.T) < 1e-5


def test_zero_points_need_not_be_whole(backend):
    weight, dense = random_int4(64, 256, 64, zero_step=0.75)
    x = normal(3, 256).astype(jnp.bfloat16)
    got = jax.jit(matmul, static_argnums=2)(x, laid_out(weight, backend), backend)
    assert relative_error(got, x.astype(float) @ dense.T) < 2e-3  # a weight is rounded to bfloat16


@pytest.mark.parametrize(("rows", "width", "inputs", "group"), [(3, 96, 1280, 64), (24, 64, 320, 32), (2, 40, 64, 64)])
def test_int4_swiglu(backend, rows, width, inputs, group):
    weight, dense = random_int4(2 * width, inputs, group)
    x = (normal(rows, inputs) / 8).astype(jnp.bfloat16)
    gate, up = both = np.array(np.split(x.astype(float) @ dense.T, 2, axis=1))
    rounded_gate, rounded_up = both.astype(jnp.bfloat16).astype(float)  # as in any bfloat16 model
    got = jax.jit(backend.swiglu)(x, laid_out(weight, backend))
    limit = relative_error(silu(rounded_gate) * rounded_up, silu(gate) * up) + BFLOAT16
    assert relative_error(got[:rows], silu(gate) * up) < limit


def test_int4_with_mma(with_mma):
    test_int4_matmul(with_mma, 70, 128, 576, 32)
    test_int4_swiglu(with_mma, 3, 64, 1792, 128)


def tuned(backend, **fields):
    return dataclasses.replace(backend, card=backend.card._replace(tuning=Tuning(**fields)))


@pytest.mark.parametrize(("gated", "splits", "warpgroups"), [(False, 2, 2), (False, 1, 4), (True, 1, 3)])
def test_a_tuned_tiling_with_several_warpgroups(pallas, gated, splits, warpgroups):
    """Each warpgroup has three tiles and two stages, so it refills one."""
    inputs = 256 * 3 * splits * warpgroups
    product = Product(outputs=64, inputs=inputs, group_size=128, gated=gated, rows=16)
    tiling = Tiling(rows=8, splits=splits, warpgroups=warpgroups, stages=2)
    backend = tuned(pallas, products=[TunedProduct(product=product, tiling=tiling)])
    assert tilings.choose(product, backend.card) == tiling != tilings.choose(product, pallas.card)
    if gated:
        test_int4_swiglu(backend, 11, 32, inputs, 128)
    else:
        test_int4_matmul(backend, 11, 64, inputs, 128)


@given(
    st.builds(
        Product,
        outputs=st.integers(1, 600).map(lambda n: 64 * n),
        inputs=st.integers(1, 60).map(lambda n: 256 * n),
        group_size=st.sampled_from([32, 64, 128]),
        gated=st.booleans(),
        rows=st.sampled_from(ROW_CLASSES),
    ),
    st.sampled_from([Card(), Card(False, False, 80, 101_376), Card(True, False, 170, 101_376)]),
)
def test_every_tiling_covers_its_product_and_fits_its_card(product, card):
    for tiling in (tilings.default(product, card), *tilings.possible(product, card)):
        assert tiling.steps(product) * tiling.splits * tiling.warpgroups * 256 == product.inputs
        assert tiling.stages <= tiling.steps(product)
        assert tilings.shared_bytes(product, tiling, card) <= card.shared_memory


def test_a_kernel_that_needs_too_much_shared_memory_is_refused(pallas):
    small = dataclasses.replace(pallas, card=pallas.card._replace(shared_memory=20_000))
    with pytest.raises(ValueError, match="needs 24,576 bytes of shared memory, and this card has 20,000"):
        test_attention(small, 4, 2, 64)


def test_the_8_bit_head(pallas):
    backend = dataclasses.replace(pallas, int8_head=True)
    weight, x = normal(70, 192).astype(jnp.bfloat16), normal(33, 192, seed=1).astype(jnp.bfloat16)
    head = backend.lay_out(jnp.asarray(weight), WeightFormat(jnp.bfloat16), True)
    groups = np.pad(weight.astype(float), ((0, 0), (0, 64))).reshape(70, 2, 128)
    scales = (np.abs(groups).max(-1, keepdims=True) / 127).astype(jnp.bfloat16).astype(float)
    rounded = (np.round(groups / scales).clip(-127, 127) * scales).reshape(70, -1)[:, :192]
    exact, product = x.astype(float) @ weight.astype(float).T, jax.jit(matmul, static_argnums=2)
    assert relative_error(product(x[:3], head, backend), x[:3].astype(float) @ rounded.T) < BFLOAT16
    assert relative_error(product(x, head, backend), exact) < 1e-6  # too many rows to gain from it
    assert relative_error(product(x[:3], head, dataclasses.replace(backend, int8_head=False)), exact[:3]) < 1e-6
    np.testing.assert_array_equal(backend.embed(head, np.array([69, 0])), weight[[69, 0]].astype(float))
    np.testing.assert_array_equal(head.plain(), weight)
    damaged = backend.lay_out(jnp.asarray(weight).at[5, 7].set(jnp.nan), WeightFormat(jnp.bfloat16), True)
    assert np.isnan(product(x[:3], damaged, backend)[:, 5]).all()


def test_many_rows_are_left_to_xla(pallas):
    weight, _ = random_int4(64, 256, 64)
    traced = [jax.make_jaxpr(matmul, 2)(jnp.zeros((n, 256), jnp.bfloat16), weight, pallas) for n in (256, 257)]
    assert ["int4_matmul" in str(each) for each in traced] == [True, False]


def test_a_tile_lies_in_registers_as_mma_wants_its_left_operand(pallas):
    """`mosaic._relabel` relies on it, and the interpreter knows no layouts."""
    from headrace.model.kernels.pallas.mosaic import WGMMA, plgpu
    from jax._src.interpreters import mlir

    def places(layout):
        """The warp, lane, register and place in that of each element."""
        shape = layout.tiling.tile_shape((64, 64))
        index = np.array([layout.tiling.tile_indices(at) for at in np.ndindex(64, 64)]).T
        spread = layout.partitioned_warp_dims, layout.partitioned_lane_dims, [layout.vector_dim]
        rest = [dim for dim in range(-len(shape), 0) if not any(dim in dims for dims in spread)]
        return [np.ravel_multi_index(index[list(dims)], [shape[dim] for dim in dims]) for dims in (*spread, rest)]

    with mlir.make_ir_context():
        np.testing.assert_array_equal(places(WGMMA.to_mgpu()), places(plgpu.Layout.MMA_LHS(jnp.bfloat16).to_mgpu()))


def unit_rms(x):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + REFERENCE.norm_eps)


def as_parts(values):
    """Two partials with spare rows, which must not matter."""
    first = normal(*values.shape, seed=1).round()
    return np.pad([first, values - first], ((0, 0), (0, -len(values) % 8), (0, 0)), constant_values=np.nan)


@pytest.mark.parametrize(("size", "added"), [(576, True), (1024, True), (128, False)])
def test_add_norm(backend, size, added):
    x, more, weight = normal(3, size), normal(3, size, seed=2) * added, normal(size)
    inputs = x, as_parts(more) if added else None, weight, jnp.float32, REFERENCE
    total, normed = jax.jit(backend.add_norm, static_argnums=(3, 4))(*inputs)
    assert relative_error(total, x + more) < 1e-6
    assert relative_error(normed[:3], unit_rms(x + more) * (1 + weight)) < 1e-6


def test_add_norm_of_an_odd_size(any_size):
    test_add_norm(any_size, 37, True)


def paged_history(batch, table, kv_heads, dim, dtype):
    """A pool that holds NaN wherever no sequence has been, and each live row's pages and places in them."""
    pool, seen = np.full((12, 64, 2, kv_heads, dim), np.nan, dtype), {}
    for row, slot in enumerate(batch.slots):
        if slot >= 0:
            pages, places = np.divmod(np.arange(batch.positions[row] + 1), 64)
            seen[row] = table[slot, pages], places
            pool[seen[row]] = normal(len(places), *pool.shape[2:], seed=row)
    return pool, seen


def attend(q, kv):
    """q: [heads, dim]. kv: [tokens, 2, KV heads, dim]."""
    k, v = kv.astype(float).repeat(len(q) // kv.shape[2], 2).swapaxes(0, 1)
    return np.einsum("hs,shd->hd", np.exp(log_softmax(np.einsum("hd,shd->hs", q, k) / q.shape[1] ** 0.5)), v)


def with_layer(mixer, **fields):
    return dataclasses.replace(REFERENCE, layers=(LayerConfig(mixer, 0, **fields),))


def mix(mixer, p, pool, projected, x, config, batch, table, backend):
    context = Context.of_batch(config, batch, table, backend, 64)
    pool, out = jax.jit(mixer)(p, pools.imported(backend, pool), as_parts(projected), x, context)
    return jax.device_get((pools.exported(backend, pool), out[: len(x)]))


def check_attention(backend, prompts, heads, kv_heads, dim, pairs, qwen, dtype, rounding):
    frequencies, (batch, table) = (0.7 ** np.arange(pairs)).astype("f"), example_batch(prompts)
    a = AttentionConfig(heads, kv_heads, dim, tuple(frequencies.tolist()), rope_scale=1.1, qk_norm=qwen, gated=qwen)
    rows, config = len(batch.slots), with_layer(a)
    projected, norms = normal(rows, a.query_width + 2 * a.kv_width), normal(2, dim) / 4
    (pool, seen), expected = paged_history(batch, table, kv_heads, dim, dtype), np.zeros((rows, heads, dim))
    p, x = Attention(None, None, *(norms if qwen else (None, None))), np.zeros((rows, 64), dtype)
    got_pool, got = mix(backend.attention, p, pool, projected, x, config, batch, table, backend)
    for row, (pages, places) in seen.items():
        q, kv = np.split(projected[row].astype(float), [a.query_width])
        q, (k, v) = q.reshape(heads, -1), kv.reshape(2, kv_heads, dim)
        q, gate = q[:, :dim], 1 / (1 + np.exp(-q[:, dim:])) if qwen else 1
        q, k = (unit_rms(q) * (1 + norms[0]), unit_rms(k) * (1 + norms[1])) if qwen else (q, k)
        angles = (np.float32(batch.positions[row]) * frequencies).astype(float)
        for y in (q, k):
            z = (y[:, :pairs] + 1j * y[:, pairs : 2 * pairs]) * 1.1 * np.exp(1j * angles)
            y[:, :pairs], y[:, pairs : 2 * pairs] = z.real, z.imag
        assert relative_error(got_pool[pages[-1], places[-1]], np.array([k, v])) < rounding
        pool[pages[-1], places[-1]] = got_pool[pages[-1], places[-1]]
        q = q.astype(backend.activation_dtype(dtype)).astype(float)
        expected[row] = attend(q, pool[pages, places]) * gate
    np.testing.assert_array_equal(got_pool.astype(float), pool.astype(float))
    for some in (np.s_[:3], np.s_[3:67], np.s_[67:])[: 3 if prompts else 1]:
        assert relative_error(got[some], expected.reshape(rows, -1)[some]) < 2 * rounding


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(4, 2, 64), (3, 1, 256)])
def test_attention(backend, heads, kv_heads, dim):
    check_attention(backend, True, heads, kv_heads, dim, 32, False, jnp.bfloat16, BFLOAT16)


@pytest.mark.parametrize(("dim", "pairs", "qwen"), [(128, 16, True), (64, 32, False)])
def test_a_decode_step_of_attention(backend, dim, pairs, qwen):
    check_attention(backend, False, 4, 2, dim, pairs, qwen, jnp.bfloat16, BFLOAT16)


def test_attention_of_odd_sizes_in_float32(any_size):
    check_attention(any_size, True, 21, 3, 70, 19, True, np.float32, 1e-6)


@pytest.mark.parametrize("window", [None, 3000])
def test_threads_that_share_a_long_context_give_the_bits_of_one(native, window):
    """The first rows get a thread for each segment. For the last, no spare rows are left."""
    a = AttentionConfig(2, 1, 16, (0.0,), window=window, kv_layer=0)
    pool, table = normal(80, 64, 2, 1, 16), np.arange(80, dtype=np.int32)[None]
    positions = np.int32([127, 128, 2047, 2048, *range(5080, 5120)])
    batch = Batch(positions, positions, positions * 0, positions // 64, np.int32(len(positions)))
    queries, x = normal(len(positions), 32) * 3, np.zeros((len(positions), 64), np.float32)
    results = []
    for threads in (1, 3):
        backend = dataclasses.replace(native, cpu=dataclasses.replace(native.cpu, threads=threads))
        p = Attention(None, None, None, None)
        results.append(mix(backend.attention, p, pool, queries, x, with_layer(a), batch, table, backend)[1])
    np.testing.assert_array_equal(*results)
    for query, position, got in zip(queries, positions, results[0], strict=True):
        seen = pool.reshape(-1, 2, 1, 16)[: position + 1][-(window or 5120) :]
        assert relative_error(got, attend(query.reshape(2, 16).astype(float), seen).ravel()) < 1e-5


def test_prompts_are_chained_only_where_they_share_a_slot(native):
    def chained(k, runs, counts, chains):
        for _ in k.parallel(1):
            find_chains(k, runs, counts, chains)

    decoding = [(8, -1, -1), (9, -1, -1)]  # each has a slot, a source and a copy
    blocks = [(0, -1, 5), (0, 0, -1), (1, -1, -1), (2, 5, -1), (3, 6, -1), (4, 6, -1), (7, 10, -1), (10, -1, -1)]
    runs = np.int32([(0, 1, *run) for run in decoding + blocks])
    (chains,) = ffi.call(chained, native.cpu, [runs, np.int32([2, 10])], [np.zeros(12, np.int32)])
    assert chains[: 2 + chains[0]].tolist() == [6, 0, 1, 2, 6, 7, 8, 10]


def test_attention_with_mma(with_mma):
    test_attention(with_mma, 2, 1, 128)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prompts", "window", "shares_kv"), [(True, 20, False), (False, 150, False), (False, 70, True)]
)
def test_a_window(backend, prompts, window, shares_kv):
    """All that has expired is NaN, also within the window's first page. Values are normed, as in Gemma 4."""
    (batch, table), dim = example_batch(prompts), 64
    a = AttentionConfig(2, 1, dim, (0.0,) * 8, window=window, scale=0.2, v_norm=True, kv_layer=0 if shares_kv else None)
    rows, (pool, seen) = len(batch.slots), paged_history(batch, table, 1, dim, jnp.bfloat16)
    pool[seen[0][0][:-window], seen[0][1][:-window]] = np.nan
    projected = normal(rows, 4 * dim).astype(jnp.bfloat16).astype(np.float32)[:, : (2 if shares_kv else 4) * dim]
    p, x = Attention(None, None, None, None), np.zeros((rows, 64), jnp.bfloat16)
    after, got = mix(backend.attention, p, pool, projected, x, with_layer(a), batch, table, backend)
    for row, (pages, places) in seen.items():
        q, kv = projected[row, : 2 * dim].reshape(2, dim), after[pages[-window:], places[-window:]]
        assert relative_error(got[row], attend(q * 0.2 * dim**0.5, kv).ravel()) < 3 * BFLOAT16
        if not shares_kv:
            assert relative_error(kv[-1, 1, 0], unit_rms(projected[row, 3 * dim :])) < 1.5 * BFLOAT16
    if shares_kv:
        np.testing.assert_array_equal(after.astype(float), pool.astype(float))


def check_experts(backend, rows, hidden, width, group, activation="silu", normalised=True, adapted=False):
    """Padding is NaN, and so is the expert that no live row chooses."""
    count, e = 5, ExpertsConfig(5, 2, width, normalised)
    slots, scales = np.where(np.arange(rows) % 8 < 3, 0, NO_SLOT).astype(np.int32), normal(count) + 2
    slots[8:] = 0
    x, scores = (normal(rows, hidden) / 8).astype(jnp.bfloat16), normal(rows, count)
    scores[:, 3], scores[:, 0] = -9, scores[:, 0] + 2
    x[slots < 0], scores[slots < 0] = np.nan, np.nan

    def matrix(outputs, inputs):
        weight, dense = random_int4(count * outputs, inputs, group or 32)
        if group:
            weight = weight.replace(scales=weight.scales.at[:, 3 * outputs : 4 * outputs].set(np.nan))
        else:
            weight = jnp.asarray(dense, jnp.bfloat16).at[3 * outputs : 4 * outputs].set(np.nan)
        layer, by_place = (
            Linear(laid_out(weight, backend)),
            np.tile(dense.reshape(count, outputs, inputs), (3, 1, 1, 1)),
        )
        if adapted:
            a, b = (
                normal(2 * count, 4, size).astype(jnp.bfloat16) / np.array(8, jnp.bfloat16)
                for size in (inputs, outputs)
            )
            layer = layer.replace(low_rank=LowRank(a[:, None], b, np.full((2 * count, 1), 4, np.int32), (outputs,)))
            by_place[:2] += np.einsum("pro,pri->poi", b.astype(float), a.astype(float)).reshape(2, count, outputs, -1)
        return layer, by_place

    (gate_up, dense_gate_up), (down, dense_down) = matrix(2 * width, hidden), matrix(hidden, width)
    config = with_layer(REFERENCE.deltanet, experts=e, activation=activation)
    context = Context.of_batch(config, Batch(slots, slots, slots, slots, slots[0]), slots, backend, 64)
    places = np.arange(rows, dtype=np.int32) % 3 - 1
    context = context.replace(adapter_places=places if adapted else None)
    got = jax.jit(backend.experts)(Experts(None, gate_up, down, scales), scores, x, context)
    expected = np.zeros((rows, hidden))
    for row in np.flatnonzero(slots == 0):
        chosen, mass = np.argsort(-scores[row])[:2], np.exp(scores[row].astype(float))
        for expert in chosen:
            gate, up = np.split(dense_gate_up[places[row], expert] @ x[row].astype(float), 2)
            share = scales[expert] * mass[expert] / mass[chosen if normalised else ...].sum()
            expected[row] += (
                share * dense_down[places[row], expert] @ ({"silu": silu, "gelu": gelu}[activation](gate) * up)
            )
    assert relative_error(got, expected) < (1e-5 if backend.activation_dtype(x.dtype) == jnp.float32 else 2 * BFLOAT16)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        (8, 576, 64, 64),
        (8, 192, 64, None, "gelu", False),
        (110, 64, 64, None),
        (20, 64, 64, 32, "gelu"),
        (12, 64, 64, 32, "silu", True, True),
    ],
    ids=str,
)
def test_experts(backend, case):
    check_experts(backend, *case)


@pytest.mark.slow
@pytest.mark.parametrize("group", [None, 32])
def test_experts_with_mma(with_mma, group):
    check_experts(with_mma, 8, 384, 64, group)


@pytest.mark.slow
def test_experts_that_fill_no_whole_panels(any_size):
    check_experts(any_size, 9, 96, 160, 32)


@pytest.mark.parametrize("cap", [None, 2.0])
def test_scaled_logits(any_size, cap):
    x = normal(2, 37) * 30
    x[1, -1] = np.inf
    got = np.asarray(any_size.scale_logits(x, 0.25, cap))
    np.testing.assert_allclose(got[0], cap * np.tanh(x[0] / 4 / cap) if cap else x[0] / 4, atol=1e-6)
    assert not np.isfinite(got[1, -1])


@pytest.mark.parametrize(
    ("case", "key_heads", "heads", "key_dim", "value_dim"),
    [("decode", 2, 4, 128, 128), ("decode", 1, 3, 64, 128), ("prompts", 2, 2, 128, 64), ("one key", 1, 2, 64, 128)],
)
def test_deltanet(backend, case, key_heads, heads, key_dim, value_dim):
    """In float32, so that no rounding hides an error."""
    (batch, table), d = example_batch(case != "decode"), DeltaNetConfig(key_heads, heads, key_dim, value_dim, 4)
    rows, width, config = len(batch.slots), key_heads * key_dim, with_layer(d)
    state, conv_state, taps = normal(5, heads, value_dim, key_dim), normal(5, 3, d.conv_width), normal(4, d.conv_width)
    projected, x = normal(rows, d.conv_width + d.value_width).round(2), normal(rows, 128)
    gates, a_log, dt_bias = normal(2 * heads, 128) / 4, normal(heads) - 1, normal(heads, seed=1) - 3
    if case == "one key":  # with no decay and beta near 1, where a power series for the inverse would lose every digit
        projected[:, width : 2 * width], x[:], a_log[:] = projected[0, width : 2 * width], gates[:heads].sum(0), -20
    projected[batch.slots < 0] = np.nan if case == "decode" else 0
    p = DeltaNet(None, Linear(laid_out(gates, backend)), taps.T[:, None], a_log, dt_bias, normal(value_dim), None)
    pool, got = mix(backend.deltanet, p, RecurrentState(state, conv_state), projected, x, config, batch, table, backend)

    b, a = np.split(x.astype(float) @ gates.T, 2, axis=1)
    decay, beta = np.exp(-np.exp(a_log) * np.logaddexp(0, a + dt_bias)), 1 / (1 + np.exp(-b))
    live, expected = np.flatnonzero(batch.slots >= 0), np.zeros(got.shape)
    for row, slot in zip(live, batch.slots[live], strict=True):
        if row == 3:
            state[0], conv_state[0] = 0, 0
        inputs, z = np.vstack([conv_state[slot], projected[row, : d.conv_width]]), projected[row, d.conv_width :]
        q, k, v = np.split(silu((inputs * taps).sum(0, dtype=float)), [width, 2 * width])
        q, k = (y.reshape(1, key_heads, -1).repeat(heads // key_heads, 1) for y in (q, k))
        q, k = (y / np.sqrt((y**2).sum(-1, keepdims=True) + 1e-6) for y in (q, k))
        vectors = q / key_dim**0.5, k, v.reshape(1, heads, -1), decay[row, None], beta[row, None]
        state[slot], out = delta_rule(state[slot], *vectors)
        conv_state[slot], expected[row] = inputs[1:], (unit_rms(out) * p.norm).ravel() * silu(z)
        if row == 66:
            state[[2, 4]], conv_state[[2, 4]] = state[0], conv_state[0]
    limit = 1e-5 if case == "decode" else 1e-4
    assert max(relative_error(got, expected), relative_error(pool.state, state)) < limit
    np.testing.assert_allclose(pool.conv_state, conv_state, atol=1e-6)  # the partials' sum is rounded


def test_a_decode_step_of_deltanet_with_a_block_for_each_key_head(pallas):
    test_deltanet(tuned(pallas, most_spread_delta_rows=0), "decode", 2, 4, 64, 64)


@pytest.mark.slow
@pytest.mark.parametrize("lazy", [0, 3])
def test_runs_and_records(backend, lazy, tmp_path, monkeypatch):
    """Steps of one token and of several, with some taken back, against the oracle's one pass over what is kept."""
    if lazy and not isinstance(backend, Pallas):  # the others never put a write off, but must be able to
        monkeypatch.setattr(type(backend), "lazy_records", lambda *_: lazy)
    if isinstance(backend, Pallas):  # in float32, which only this kernel takes
        backend = tuned(backend, lazy_records=lazy, fewest_lazy_rows=1, most_spread_delta_rows=lazy)
        backend = dataclasses.replace(backend, kernels=("delta_step",))
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    folder = tiny.write(tmp_path, "qwen3_5", **tiny.WIDE_HEADS | layers | {"linear_value_head_dim": 64})
    tensors, form = Tensors(open_checkpoint(str(folder))), WeightFormat(jnp.float32)
    (params,) = build_for_devices(tensors.config, form, tensors.fetcher(form), [(None, 0)], backend.lay_out)
    cache = make_cache(params.config, jnp.float32, pages=3, slots=3, block_size=64, max_len=64, on_cpu=True, records=3)
    cache = cache.replace(page_table=jnp.array([[1], [0], [2]]))
    first, second = cache.layers
    cache = cache.replace(layers=(first.replace(records=jax.tree.map(lambda a: a + np.nan, first.records)), second))

    @functools.partial(jax.jit, static_argnums=5)
    def step(cache, tokens, slots, positions, lengths, width):
        batch = batch_of_runs(State(cache, None, tokens), slots, positions, lengths, width)
        batch = batch if width > 1 else batch.replace(runs=None)
        cache, hidden, _ = decoder.step(params, cache, batch, backend)
        return cache, decoder.logits(params, hidden, backend)

    slots, positions, oracle = np.array([2, 0], np.int32), np.zeros(2, np.int32), Oracle(folder)
    tokens, rng = np.zeros((3, 64), np.int32), np.random.default_rng(0)
    steps = [((4, 2), (3, 1)), ((1, 1), (1, 1)), ((0, 4), (0, 4)), ((1, 1), (1, 1)), ((3, 2), (1, 2)), ((1, 1), (1, 1))]
    for lengths, kept in np.array(steps, np.int32):
        for page, position in zip((2, 1), positions, strict=True):
            tokens[page, position:] = rng.integers(0, 256, 64 - position)
        cache, got = step(cache, tokens.copy(), slots, positions, lengths, 4 if lengths.max() > 1 else 1)
        expected = [
            oracle.logits(tokens[i, : at + n + 1])[at:-1] for i, at, n in zip((2, 1), positions, lengths, strict=True)
        ]
        assert relative_error(got[: lengths.sum()], np.concatenate(expected)) < 2e-5
        cache, positions = cache.without_last(slots, lengths - kept), positions + kept
    assert cache.pending.tolist() == ([3, 0, 2] if lazy else [0, 0, 0])


slot_numbers = st.integers(NO_SLOT, 7)


@given(st.lists(st.tuples(st.integers(0, 7), slot_numbers, slot_numbers), max_size=10))
def test_blocks_that_share_a_slot_stay_in_one_lane(listed):
    from headrace.model.kernels.pallas.delta_scan import lane_bounds

    slots, sources, copies = np.array(listed + [(0, 0, 0)] * (10 - len(listed)), np.int32).T
    bounds = jax.jit(lane_bounds, static_argnums=2)(Blocks(len(listed), None, None, sources, copies), slots, 3).tolist()
    assert (bounds[0], bounds[-1], sorted(bounds)) == (0, len(listed), bounds)
    lanes = np.searchsorted(bounds, range(len(listed)), side="right")
    for lane, (slot, _, copy) in zip(lanes, listed, strict=True):
        for other_lane, touched in zip(lanes, listed, strict=True):
            assert lane == other_lane or not ({slot, copy} - {NO_SLOT}) & {*touched}


def test_prompts_that_share_nothing_run_side_by_side():
    from headrace.model.kernels.pallas.delta_scan import lane_bounds

    slots = np.repeat(np.arange(8), 4)
    sources = np.where(np.arange(32) % 4, slots, 9)  # all begin from one snapshot, which they only read
    assert lane_bounds(Blocks(32, None, None, sources, slots * 0 - 1), slots, 4).tolist() == [0, 8, 16, 24, 32]


def test_deltanet_of_odd_sizes(any_size):
    test_deltanet(any_size, "prompts", 2, 6, 19, 37)


@pytest.mark.slow
def test_deltanet_with_mma(with_mma):
    test_deltanet(with_mma, "prompts", 1, 1, 64, 64)


@pytest.mark.parametrize("group", int4.GROUP_SIZES)
def test_rounding(group):
    weight = np.random.default_rng(0).normal(size=(70, 384)).astype(np.float32)
    weight[0] = np.abs(weight[0]) + 1  # a range that leaves out 0
    packed = int4.quantize(jnp.asarray(weight), group)
    np.testing.assert_allclose(matrices.dequantize(packed), round_to_int4(weight, group), atol=1e-6)
    assert not np.asarray(matrices.dequantize(int4.quantize(jnp.zeros((2, 128)), group))).any()


@pytest.mark.parametrize("case", ["random", "one key", "fast decay"])
def test_delta_chunk(case):
    (q, k), v = normal(2, 64, 2, 128) / 128**0.5, normal(64, 2, 128)
    decay, beta = np.random.default_rng(0).uniform(size=(2, 64, 2)).astype(np.float32)
    if case == "one key":  # where a power series for the inverse would lose every digit
        k[:], decay[:], beta[:] = k[0] / np.linalg.norm(k[0], axis=-1, keepdims=True), 1, 0.99
    if case == "fast decay":
        decay[::2] = 1e-9
    state = np.random.default_rng(1).normal(size=(2, 128, 128)).astype(np.float32)
    got = jax.jit(deltanet.delta_chunk)(state, q, k, v, np.log(decay), beta)
    for mine, expected in zip(got, delta_rule(state, q, k, v, decay, beta), strict=True):
        assert relative_error(mine, expected) < 1e-4


@pytest.mark.slow
def test_an_engine_generates_through_the_kernels(pallas, tmp_path, monkeypatch):
    folder = tiny.write(tmp_path, "qwen3_5", **tiny.WIDE_HEADS)
    tensors = {name: w.astype(jnp.bfloat16).astype(np.float32) for name, w in tiny.load(folder).items()}
    tiny.save(folder, tensors)
    for name, weight in tensors.items():
        if "proj" in name and not name.endswith(("_a.weight", "_b.weight")):
            packed = int4.quantize(jnp.asarray(weight, jnp.bfloat16), 32)
            tensors[name] = np.asarray(matrices.dequantize(packed), float)
    monkeypatch.setattr(hardware, "choose_backend", lambda *_: dataclasses.replace(pallas, int8_head=True))
    llm = tiny.engine(folder, dtype="bfloat16", quantization="int4", rounding="nearest", group_size=32, max_num_seqs=1)
    (result,) = llm.generate(tiny.prompts(5), parity.params(3))
    assert parity.worst_gap(result, Oracle(folder, tensors)) < 0.1  # as for dense bfloat16


@pytest.mark.slow
def test_an_adapter_reaches_the_gates_inside_the_delta_kernel(pallas, tmp_path, monkeypatch):
    sizes = tiny.WIDE_HEADS | {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
    folder = tiny.write(tmp_path / "model", "qwen3_5", **sizes)
    merged = lora.write(tmp_path / "adapter", folder, only="linear_attn.in_proj_", lora_alpha=30, scales={"": 10})
    monkeypatch.setattr(hardware, "choose_backend", lambda *_: dataclasses.replace(pallas, kernels=("delta_step",)))
    llm = tiny.engine(folder, dtype="bfloat16", max_num_seqs=1, lora_modules={"a": tmp_path / "adapter"})
    (result,) = llm.generate(tiny.prompts(1), parity.params(4), lora_request="a")
    gateless = merged | {name: w for name, w in tiny.load(folder).items() if name.endswith(("_a.weight", "_b.weight"))}
    assert parity.worst_gap(result, Oracle(folder, merged)) < 0.1 < parity.worst_gap(result, Oracle(folder, gateless))


@pytest.mark.parametrize(("shape", "group"), [((72, 96), 32), ((64, 512), 128)])
def test_a_blank_int4_matrix_has_the_arrays_of_a_real_one(shape, group):
    real = jax.eval_shape(lambda: int4.quantize(jnp.zeros(shape, jnp.bfloat16), group))
    assert jax.eval_shape(lambda: int4.blank(shape, group, jnp.bfloat16)) == real
