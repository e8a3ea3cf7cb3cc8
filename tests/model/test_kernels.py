"""One suite for each operation, over every back end and instruction set that runs here, against NumPy in float64."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import parity
import pytest
import tiny
from headrace.engine import device
from headrace.model.backends.examples import example_batch
from headrace.model.cache import RecurrentState
from headrace.model.config import AttentionConfig, DeltaNetConfig
from headrace.model.config.families import REFERENCE_SETTINGS, parse_config
from headrace.model.context import Context
from headrace.model.kernels.xla import deltanet
from headrace.model.layers.linear import matmul
from headrace.model.weights import int4
from headrace.model.weights.formats import WeightFormat
from headrace.model.weights.params import Attention, DeltaNet, Linear
from oracle import Oracle, delta_rule, log_softmax, round_to_int4, silu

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


@pytest.mark.parametrize("size", [5, 64, 1003])
def test_reductions(any_size, size):
    x = normal(4, size) * 5
    x[0, [2, -1]], x[1, ::2], x[2] = 50, -np.inf, -np.abs(x[2]) - 1  # a tie, banned tokens, and nothing above 0
    np.testing.assert_array_equal(any_size.argmax(x), x.argmax(1))
    np.testing.assert_allclose(any_size.logsumexp(x), np.logaddexp.reduce(x.astype(float), axis=1), rtol=1e-6)
    masses = np.exp(x / 10)
    np.testing.assert_allclose(any_size.sum(masses), masses.sum(1, float), rtol=1e-6)
    np.testing.assert_allclose(any_size.cumsum(masses[:, :64]), masses[:, :64].cumsum(1, float), rtol=1e-6)
    x[3, -1] = np.nan
    assert any_size.all_finite(x).tolist() == [True, False, True, False]
    assert 0 <= any_size.argmax(np.full_like(x, np.nan))[0] < size


def random_int4(outputs, inputs, group):
    """Scales of few bits, so that the weights are exact in bfloat16 and only the order of the sums differs."""
    rng = np.random.default_rng(0)
    q, zeros = rng.integers(0, 16, (outputs, inputs)), rng.integers(0, 16, (outputs, inputs // group))
    scales = rng.integers(-8, 9, zeros.shape) / 64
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


@pytest.mark.parametrize(("rows", "width", "inputs", "group"), [(3, 96, 1280, 64), (24, 64, 320, 32), (2, 40, 64, 64)])
def test_int4_swiglu(backend, rows, width, inputs, group):
    weight, dense = random_int4(2 * width, inputs, group)
    x = (normal(rows, inputs) / 8).astype(jnp.bfloat16)
    gate, up = both = np.array(np.split(x.astype(float) @ dense.T, 2, axis=1))
    rounded_gate, rounded_up = both.astype(jnp.bfloat16).astype(float)  # as in any bfloat16 model
    got = jax.jit(backend.swiglu)(x, laid_out(weight, backend))
    limit = relative_error(silu(rounded_gate) * rounded_up, silu(gate) * up) + BFLOAT16
    assert relative_error(got[:rows], silu(gate) * up) < limit


def test_int4_for_ampere(ampere):
    test_int4_matmul(ampere, 70, 128, 576, 32)
    test_int4_swiglu(ampere, 3, 64, 1792, 128)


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
    """Two parts with spare rows, which must not matter."""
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


def mix(mixer, p, pool, projected, x, config, batch, table, backend):
    context = Context.of_batch(config, batch, table, backend, 64)
    pool, out = jax.jit(mixer)(p, backend.import_pool(pool), as_parts(projected), x, context)
    return jax.device_get((backend.export_pool(pool), out[: len(x)]))


def check_attention(backend, prompts, heads, kv_heads, dim, pairs, qwen, dtype, rounding):
    frequencies, (batch, table) = (0.7 ** np.arange(pairs)).astype("f"), example_batch(prompts)
    a = AttentionConfig(heads, kv_heads, dim, tuple(frequencies.tolist()), rope_scale=1.1, qk_norm=qwen, gated=qwen)
    rows, config = len(batch.slots), dataclasses.replace(REFERENCE, attention=a)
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


def test_attention_for_ampere(ampere):
    test_attention(ampere, 2, 1, 128)


@pytest.mark.parametrize(
    ("case", "key_heads", "heads", "key_dim", "value_dim"),
    [("decode", 2, 4, 128, 128), ("decode", 1, 3, 64, 128), ("prompts", 2, 2, 128, 64), ("one key", 1, 2, 64, 128)],
)
def test_deltanet(backend, case, key_heads, heads, key_dim, value_dim):
    """In float32, so that no rounding hides an error."""
    (batch, table), d = example_batch(case != "decode"), DeltaNetConfig(key_heads, heads, key_dim, value_dim, 4)
    rows, width, config = len(batch.slots), key_heads * key_dim, dataclasses.replace(REFERENCE, deltanet=d)
    state, window, taps = normal(5, heads, value_dim, key_dim), normal(5, 3, d.conv_width), normal(4, d.conv_width)
    projected, x = normal(rows, d.conv_width + d.value_width).round(2), normal(rows, 128)
    gates, a_log, dt_bias = normal(2 * heads, 128) / 4, normal(heads) - 1, normal(heads, seed=1) - 3
    if case == "one key":  # with no decay and beta near 1, where a power series for the inverse would lose every digit
        projected[:, width : 2 * width], x[:], a_log[:] = projected[0, width : 2 * width], gates[:heads].sum(0), -20
    projected[batch.slots < 0] = np.nan if case == "decode" else 0
    p = DeltaNet(None, Linear(laid_out(gates, backend)), taps.T[:, None], a_log, dt_bias, normal(value_dim), None)
    pool, got = mix(backend.deltanet, p, RecurrentState(state, window), projected, x, config, batch, table, backend)

    b, a = np.split(x.astype(float) @ gates.T, 2, axis=1)
    decay, beta = np.exp(-np.exp(a_log) * np.logaddexp(0, a + dt_bias)), 1 / (1 + np.exp(-b))
    live, expected = np.flatnonzero(batch.slots >= 0), np.zeros(got.shape)
    for row, slot in zip(live, batch.slots[live], strict=True):
        if row == 3:
            state[0], window[0] = 0, 0
        inputs, z = np.vstack([window[slot], projected[row, : d.conv_width]]), projected[row, d.conv_width :]
        q, k, v = np.split(silu((inputs * taps).sum(0, dtype=float)), [width, 2 * width])
        q, k = (y.reshape(1, key_heads, -1).repeat(heads // key_heads, 1) for y in (q, k))
        q, k = (y / np.sqrt((y**2).sum(-1, keepdims=True) + 1e-6) for y in (q, k))
        vectors = q / key_dim**0.5, k, v.reshape(1, heads, -1), decay[row, None], beta[row, None]
        state[slot], out = delta_rule(state[slot], *vectors)
        window[slot], expected[row] = inputs[1:], (unit_rms(out) * p.norm).ravel() * silu(z)
        if row == 66:
            state[[2, 4]], window[[2, 4]] = state[0], window[0]
    limit = 1e-5 if case == "decode" else 1e-4
    assert max(relative_error(got, expected), relative_error(pool.state, state)) < limit
    np.testing.assert_allclose(pool.window, window, atol=1e-6)  # the parts' sum is rounded


def test_deltanet_of_odd_sizes(any_size):
    test_deltanet(any_size, "prompts", 2, 6, 19, 37)


def test_deltanet_for_ampere(ampere):
    test_deltanet(ampere, "prompts", 1, 1, 64, 64)


@pytest.mark.parametrize("group", int4.GROUP_SIZES)
def test_rounding(group):
    weight = np.random.default_rng(0).normal(size=(70, 384)).astype(np.float32)
    weight[0] = np.abs(weight[0]) + 1  # a range that leaves out 0
    packed = int4.quantize(jnp.asarray(weight), group)
    np.testing.assert_allclose(int4.dequantize(packed), round_to_int4(weight, group), atol=1e-6)
    assert not np.asarray(int4.dequantize(int4.quantize(jnp.zeros((2, 128)), group))).any()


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


def test_an_engine_generates_through_the_kernels(pallas, tmp_path, monkeypatch):
    folder = tiny.write(tmp_path, "qwen3_5", **tiny.WIDE_HEADS)
    tensors = {name: w.astype(jnp.bfloat16).astype(np.float32) for name, w in tiny.load(folder).items()}
    tiny.save(folder, tensors)
    for name, weight in tensors.items():
        if "proj" in name and not name.endswith(("_a.weight", "_b.weight")):
            packed = int4.quantize(jnp.asarray(weight, jnp.bfloat16), 32)
            tensors[name] = np.asarray(int4.dequantize(packed), float)
    monkeypatch.setattr(device, "choose_backend", lambda *_: pallas)
    monkeypatch.setattr(device, "CPU_DEFAULTS", device.GPU_DEFAULTS)
    llm = tiny.engine(folder, dtype="bfloat16", quantization="int4", group_size=32, max_num_seqs=1)
    (result,) = llm.generate(tiny.prompts(5), parity.params(3))
    assert parity.worst_gap(result, Oracle(folder, tensors)) < 0.1  # as for dense bfloat16
