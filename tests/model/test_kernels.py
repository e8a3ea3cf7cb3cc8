"""One suite for each operation, over its plain version and its Pallas version.

Pallas kernels run on a Hopper GPU if there is one, and else in the interpreter which raises an error on a race.
"""

import logging
import types

import jax
import jax.numpy as jnp
import numpy as np
import parity
import pytest
import tiny
from headrace.engine import OptionError, startup
from headrace.model import int4
from headrace.model.families import REFERENCE_SETTINGS, parse_config
from headrace.model.formats import WeightFormat
from headrace.model.kernels import Kernels, deltanet, select
from headrace.model.kernels.linear import matmul
from oracle import Oracle, delta_rule, round_to_int4

ON_HOPPER = select._platform_obstacle(jax.devices()[0]) is None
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
    return types.SimpleNamespace(platform="gpu", compute_capability=capability, device_kind=f"sm {capability}")


def test_selection(monkeypatch, caplog):
    monkeypatch.setattr(select, "check", lambda *_: None)
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    form, cpu = WeightFormat(jnp.bfloat16, int4=True), jax.devices("cpu")[0]
    with caplog.at_level(logging.WARNING):
        assert select.select_kernels("auto", card("9.0"), REFERENCE, form).pallas == {"int4_matmul", "delta_step"}
        assert select.select_kernels("xla", card("9.0"), REFERENCE, form) == Kernels(gpu=True)
        assert select.select_kernels("auto", cpu, REFERENCE, form) == Kernels()
        assert not caplog.records
        assert select.select_kernels("auto", card("8.6"), REFERENCE, form) == Kernels(gpu=True)
        assert len(caplog.records) == 1
    for device in (cpu, card("8.6")):
        with pytest.raises(OptionError, match="Hopper"):
            select.select_kernels("pallas", device, REFERENCE, form)
    with pytest.raises(OptionError, match="bfloat16"):
        select.select_kernels("pallas", card("9.0"), REFERENCE, WeightFormat(jnp.float32, int4=True))
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    with pytest.raises(OptionError, match="need JAX"):
        select.select_kernels("pallas", card("9.0"), REFERENCE, form)
