"""One suite for each operation, over its plain version and its Pallas version.

Pallas kernels run on a Hopper GPU if there is one, and else in the interpreter which raises an error on a race.
"""

import dataclasses
import logging
import types

import jax
import jax.numpy as jnp
import numpy as np
import parity
import pytest
import tiny
from headrace.engine import OptionError, device, startup
from headrace.model import int4
from headrace.model.cache import RecurrentState
from headrace.model.config import DeltaNetConfig
from headrace.model.families import REFERENCE_SETTINGS, parse_config
from headrace.model.formats import WeightFormat
from headrace.model.kernels import Kernels, attention, deltanet, select
from headrace.model.kernels.linear import matmul
from oracle import Oracle, delta_rule, log_softmax, round_to_int4, silu

ON_HOPPER = select._platform_obstacle(jax.devices()[0]) is None and select._is_hopper(jax.devices()[0])
REFERENCE = parse_config(REFERENCE_SETTINGS)


@pytest.fixture
def pallas():
    if not ON_HOPPER and jax.__version_info__ < (0, 12):
        pytest.skip("the interpreter needs JAX 0.12")
    return Kernels(True, frozenset(select.KERNELS), interpret=not ON_HOPPER)


@pytest.fixture(params=["cpu", "gpu", "pallas"])
def kernels(request):
    return request.getfixturevalue("pallas") if request.param == "pallas" else Kernels(gpu=request.param == "gpu")


def relative_error(got, expected):
    return np.linalg.norm(np.asarray(got, float) - expected) / np.linalg.norm(expected)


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
def test_int4_matmul(kernels, rows, outputs, inputs, group):
    weight, dense = random_int4(outputs, inputs, group)
    x = jnp.asarray(np.random.default_rng(1).normal(size=(rows, inputs)), jnp.bfloat16)
    got = jax.jit(matmul, static_argnums=2)(x, weight, kernels)
    assert relative_error(got, np.asarray(x, float) @ dense.T) < 1e-5


@pytest.mark.parametrize(("rows", "inputs", "group"), [(3, 1792, 128), (70, 576, 32)])
def test_int4_matmul_for_ampere(pallas, rows, inputs, group):
    test_int4_matmul(dataclasses.replace(pallas, hopper=False), rows, 128, inputs, group)


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(4, 2, 64), (3, 1, 256)])
def test_attention(kernels, heads, kv_heads, dim):
    (batch, table), rng = select.example_batch(), np.random.default_rng(0)
    q = rng.normal(size=(len(batch.slots), heads, dim)).astype(jnp.bfloat16)
    pool, expected = np.full((12, 64, 2, kv_heads, dim), np.nan, jnp.bfloat16), np.zeros(q.shape)
    live = [(row, slot, np.arange(int(batch.positions[row]) + 1)) for row, slot in enumerate(batch.slots) if slot >= 0]
    for _, slot, seen in live:
        pool[table[slot, seen // 64], seen % 64] = rng.normal(size=(len(seen), *pool.shape[2:]))
    for row, slot, seen in live:
        k, v = pool[table[slot, seen // 64], seen % 64].astype(float).repeat(heads // kv_heads, 2).swapaxes(0, 1)
        weights = np.exp(log_softmax(np.einsum("hd,shd->hs", q[row].astype(float), k) / dim**0.5))
        expected[row] = np.einsum("hs,shd->hd", weights, v)
    got = jax.jit(attention.attend, static_argnums=4)(q, pool, table, batch, kernels)
    for rows in (np.s_[:3], np.s_[3:67], np.s_[67:]):
        assert relative_error(got[rows], expected[rows]) < 4e-3  # two roundings to bfloat16


def test_deltanet_with_decodes_prompts_and_a_snapshot(kernels):
    (batch, _), d, rng = select.example_batch(), DeltaNetConfig(1, 2, 64, 64, 4), np.random.default_rng(0)
    shapes = (5, 2, 64, 64), (5, 3, d.conv_width), (len(batch.slots), d.conv_width), (4, d.conv_width)
    state, window, qkv, taps = (rng.normal(size=shape).astype(np.float32) for shape in shapes)
    decay, beta = rng.uniform(0.5, 1, size=(2, len(qkv), 2)).astype(np.float32)
    mix = jax.jit(deltanet.mix, static_argnums=(6, 7, 8))
    pool, got = jax.device_get(
        mix(RecurrentState(state, window), qkv, np.log(decay), beta, taps, batch, d, kernels, 64)
    )
    state[0], window[0], expected = 0, 0, np.zeros(got.shape)
    for row, slot in [(row, slot) for row, slot in enumerate(batch.slots.tolist()) if slot >= 0]:
        inputs = np.vstack([window[slot], qkv[row]])
        q, k, v = np.split(silu((inputs * taps).sum(0)).reshape(1, 4, 64), [1, 2], axis=1)
        q, k = (a.repeat(2, 1) / np.sqrt((a**2).sum() + 1e-6) for a in (q, k))
        state[slot], (expected[row],) = delta_rule(state[slot], q / 8, k, v, decay[row, None], beta[row, None])
        window[slot] = inputs[1:]
        if row == 66:
            state[[2, 4]], window[[2, 4]] = state[0], window[0]
    assert max(relative_error(got, expected), relative_error(pool.state, state)) < 1e-4
    np.testing.assert_array_equal(pool.window, window)


@pytest.mark.parametrize("group", int4.GROUP_SIZES)
def test_rounding(group):
    weight = np.random.default_rng(0).normal(size=(70, 384)).astype(np.float32)
    weight[0] = np.abs(weight[0]) + 1  # a range that leaves out 0
    packed = int4.quantize(jnp.asarray(weight), group)
    np.testing.assert_allclose(int4.dequantize(packed), round_to_int4(weight, group), atol=1e-6)
    assert not np.asarray(int4.dequantize(int4.quantize(jnp.zeros((2, 128)), group))).any()


def delta_inputs(tokens, heads=2, key_dim=128, value_dim=128):
    rng = np.random.default_rng(0)
    q, k = rng.normal(size=(2, tokens, heads, key_dim)) / key_dim**0.5
    inputs = q, k, rng.normal(size=(tokens, heads, value_dim)), *rng.uniform(size=(2, tokens, heads))
    return [array.astype(np.float32) for array in inputs]


@pytest.mark.parametrize(("key_dim", "value_dim"), [(128, 128), (64, 192)])
def test_delta_step(kernels, key_dim, value_dim):
    pool = np.random.default_rng(1).normal(size=(4, 2, value_dim, key_dim)).astype(np.float32)
    slots, inputs = np.array([2, -1, 0, -1], np.int32), delta_inputs(4, 2, key_dim, value_dim)
    inputs[2][1] = np.nan  # a padding row
    got_pool, got = jax.device_get(jax.jit(deltanet.delta_step, static_argnums=7)(pool, slots, *inputs, kernels))
    expected = np.zeros(got.shape)
    for row in (0, 2):
        pool[slots[row]], expected[row] = delta_rule(pool[slots[row]], *(a[row : row + 1] for a in inputs))
    assert relative_error(got, expected) < 1e-5
    assert relative_error(got_pool, pool) < 1e-5


@pytest.mark.parametrize("case", ["random", "one key", "fast decay"])
def test_delta_chunk(case):
    q, k, v, decay, beta = delta_inputs(64)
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
    monkeypatch.setattr(startup, "select_kernels", lambda *_: pallas)
    monkeypatch.setattr(device, "CPU_DEFAULTS", device.GPU_DEFAULTS)
    llm = tiny.engine(folder, dtype="bfloat16", quantization="int4", group_size=32, max_num_seqs=1)
    (result,) = llm.generate(tiny.prompts(5), parity.params(3))
    assert parity.worst_gap(result, Oracle(folder, tensors)) < 0.1  # as for dense bfloat16


@pytest.mark.parametrize("name", select.KERNELS)
def test_the_first_use_check_passes(pallas, name):
    assert select.check(name, REFERENCE, interpret=pallas.interpret) is None


def test_the_first_use_check_catches_a_wrong_or_crashing_kernel(monkeypatch):
    def example(result):
        kernel = select.KERNELS["delta_step"]._replace(example=lambda _, k: [result() if k.pallas else np.ones(2)])
        monkeypatch.setitem(select.KERNELS, "delta_step", kernel)
        return select.check("delta_step", REFERENCE)

    assert "differ" in example(lambda: np.array([1, 1.1]))
    assert "differ" in example(lambda: np.array([1, np.nan]))
    assert "ZeroDivisionError" in example(lambda: 1 / 0)


def card(capability):
    client = types.SimpleNamespace(platform_version="1")
    return types.SimpleNamespace(platform="gpu", compute_capability=capability, device_kind=capability, client=client)


def test_selection(monkeypatch, caplog, tmp_path):
    checked = []
    monkeypatch.setattr(select, "check", lambda name, *_, **__: checked.append(name))
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    cpu, everything = jax.devices("cpu")[0], frozenset(select.KERNELS)

    def choose(choice, target, dtype=jnp.bfloat16):
        return select.select_kernels(choice, target, REFERENCE, WeightFormat(dtype, int4=True), tmp_path)

    with caplog.at_level(logging.WARNING):
        assert choose("auto", card("9.0")) == choose("pallas", card("9.0")) == Kernels(True, everything)
        assert checked == list(select.KERNELS)  # each once
        assert (choose("xla", card("9.0")), choose("auto", cpu)) == (Kernels(gpu=True), Kernels())
        assert not caplog.records
        assert choose("auto", card("8.6")) == Kernels(True, everything - {"attention"}, hopper=False)
        assert not choose("auto", card("7.5")).pallas
        assert (len(caplog.records), len(checked)) == (2, 7)
    for target in (cpu, card("7.5"), card("8.6")):
        with pytest.raises(OptionError, match="Hopper"):
            choose("pallas", target)
    with pytest.raises(OptionError, match="bfloat16"):
        choose("pallas", card("9.0"), jnp.float32)
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    with pytest.raises(OptionError, match="need JAX"):
        choose("pallas", card("9.0"))
