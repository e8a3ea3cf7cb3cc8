"""Swapping weights, sleeping and closing."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import parity
import pytest
import tiny
from headrace.checkpoints import load_params
from headrace.engine import CheckpointError, HeadraceError
from oracle import Oracle

PROMPTS = tiny.prompts(70) * 2  # the second would reuse a stale prefix


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """The tiny hybrid with other weights."""
    folder, rng = tiny.write(tmp_path_factory.mktemp("other"), "qwen3_5"), np.random.default_rng(1)
    tiny.save(folder, {n: w + rng.normal(0, 0.05, w.shape).astype("f") for n, w in tiny.load(folder).items()})
    return folder


def as_nnx_state(folder):
    """As Flax modules hold them: kernels are [in, out]."""
    reason = "Flax's nnx uses JAX's internals, and so can lag behind the newest JAX"
    nnx, tree = pytest.importorskip("flax.nnx", reason=reason, exc_type=ImportError), {}
    for name, weight in tiny.load(folder).items():
        *path, leaf = (int(part) if part.isdigit() else part for part in name.split("."))
        if weight.ndim == 2:
            leaf, weight = ("embedding", weight) if "embed" in name else ("kernel", weight.T)
        node = tree
        for key in path:
            node = node.setdefault(key, {})
        node[leaf] = nnx.Param(jnp.asarray(weight))
    return nnx.State(tree)


@pytest.mark.parametrize("tree_of", [load_params, tiny.load, as_nnx_state])
def test_new_weights_take_effect_with_no_compile_and_stay_the_callers(checkpoint, other, tree_of):
    tree, llm = tree_of(other), tiny.engine(checkpoint("qwen3_5"))
    llm.generate(PROMPTS, parity.params())
    compiles = llm.stats().compiles
    llm.update_weights(tree)
    for array in jax.tree.leaves(tree):  # as a trainer's next step would
        array.fill(np.nan) if isinstance(array, np.ndarray) else array.delete()
    assert parity.check(llm, Oracle(other), PROMPTS)[0].num_cached_tokens == 0
    assert llm.stats().compiles == compiles


def test_an_int4_engine_rounds_its_new_weights(checkpoint, other):
    llm, params = tiny.engine(checkpoint("qwen3_5"), quantization="int4", rounding="nearest"), load_params(other)
    llm.update_weights(params)
    jax.tree.map(np.testing.assert_array_equal, llm.params, load_params(other, quantization="int4"))
    assert not any(array.is_deleted() for array in jax.tree.leaves(params))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.norm.weight": None}, "lack norm.weight"),
        ({"model.norm.weight": np.ones(3, "f")}, r"model.norm.weight has shape \[3\]"),
        ({"model.norm.weight": np.ones(64, "i")}, "floats"),
        ({"model.norm.bias": np.ones(64, "f")}, "no weight 'model.norm.bias'"),
    ],
)
def test_a_refused_tree_changes_nothing(llm, other, change, message):
    before = llm.params
    with pytest.raises(CheckpointError, match=message):
        llm.update_weights({name: w for name, w in (tiny.load(other) | change).items() if w is not None})
    assert llm.params is before


def live_bytes():
    return sum(array.nbytes for array in jax.live_arrays())


def test_closing_three_times_gives_all_memory_back(checkpoint):
    gc.collect()
    before, kept = live_bytes(), []
    for _ in range(3):
        with tiny.engine(checkpoint("qwen3_5")) as llm:
            kept += [llm, llm.generate(PROMPTS, parity.params())]
            assert live_bytes() > before + 500_000
        assert live_bytes() == before
    with pytest.raises(HeadraceError, match="closed"):
        llm.generate([1])


def test_sleeping(checkpoint, other):
    gc.collect()
    before, llm = live_bytes(), tiny.engine(checkpoint("qwen3_5"))
    llm.add_request("open", PROMPTS[0], parity.params())
    llm.step()
    llm.sleep()
    assert live_bytes() == before
    with pytest.raises(HeadraceError, match="wake_up"):
        llm.generate([1])
    llm.wake_up()
    while llm.has_unfinished_requests():
        results = llm.step()
    assert parity.worst_gap(results[0], Oracle(checkpoint("qwen3_5"))) < parity.TOLERANCE

    llm.sleep(level=2)
    llm.wake_up()
    with pytest.raises(HeadraceError, match="update_weights"):
        llm.generate([1])
    llm.update_weights(tiny.load(other))
    parity.check(llm, Oracle(other), PROMPTS)


@pytest.mark.parametrize("options", [{}, {"kernels": "xla"}, {"quantization": "int4"}])
def test_swaps_free_the_old_weights_with_no_cycle_collector(checkpoint, options):
    llm = tiny.engine(checkpoint("qwen3_5"), **options)
    sizes = []
    gc.collect()
    gc.disable()
    try:
        for _ in range(3):
            llm.update_weights(llm.params)
            sizes.append(sum(array.nbytes for array in jax.live_arrays()))
    finally:
        gc.enable()
    assert len(set(sizes)) == 1
