"""How memory is shared out, and how much of it a step takes."""

import concurrent.futures
import logging
import math

import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import pytest
import tiny
from headrace.engine import NotEnoughMemoryError, OptionError
from headrace.engine.common.engine_options import EngineOptions
from headrace.engine.common.speculative_config import SpeculativeConfig
from headrace.engine.device import catalog, hardware, lowering
from headrace.engine.device.costs import working_bytes
from headrace.engine.device.hardware import Memory
from headrace.engine.device.layout import Layout
from headrace.engine.device.planner import Planner
from headrace.engine.device.precision import choose_format
from headrace.engine.device.programs.decode import Decode
from headrace.engine.device.programs.prefill import Prefill
from headrace.engine.device.speculation import speculator
from headrace.engine.device.speculation.draft_model import DraftModel
from headrace.engine.device.speculation.speculate import Speculate
from headrace.engine.device.state import Models
from headrace.model.backends.xla import Xla
from headrace.model.config.families import REFERENCE_SETTINGS, parse_config
from headrace.model.weights.building import abstract_params
from headrace.model.weights.formats import WeightFormat
from headrace.model.weights.params import size_in_bytes
from headrace.sched import Limits
from hypothesis import given, settings

REFERENCE, TINY = parse_config(REFERENCE_SETTINGS), parse_config(tiny.CONFIGS["qwen3_5"])
_ONE_HEAD = {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
LARGE_STATES = parse_config(
    tiny.CONFIGS["qwen3_5"] | _ONE_HEAD | {"linear_key_head_dim": 512, "linear_value_head_dim": 512}
)
BF16, GB = WeightFormat(jnp.bfloat16), 10**9


def plan(memory, config=REFERENCE, gpu=True, **options):
    return Planner(config, BF16, Xla(gpu=gpu), EngineOptions(**options), Memory(memory, memory)).plan()


def test_the_reference_model_on_a_large_card(caplog):
    layout = plan(76 * GB)
    assert (layout.page_bytes, layout.slot_bytes) == (64 * 32_768, 51_511_296)
    assert (layout.max_len, layout.limits.slots, layout.limits.token_budget) == (262_144, 256, 8192)
    assert round(layout.decode_bytes([0]) / GB, 2) == 8.52
    assert len(catalog.every_program(layout)) <= 20
    assert not caplog.records


def test_a_context_that_does_not_fit_is_shortened_and_said(caplog):
    with caplog.at_level(logging.WARNING):
        layout = plan(16 * GB)
    assert 20_000 < layout.max_len == layout.limits.pages * 64 < 262_144
    assert layout.limits.slots > 8
    assert f"max_model_len is {layout.max_len}, the longest that fits" in caplog.text


@pytest.mark.parametrize(
    ("memory", "options", "message"),
    [
        (8 * GB, {}, "8.41 GB of weights.*int4"),
        (16 * GB, {"max_model_len": 262_144}, "a lower max_model_len"),
        (76 * GB, {"kv_cache_memory_bytes": 1000}, "can't hold one sequence"),
        (76 * GB, {"kv_cache_memory_bytes": 100 * GB}, "a lower kv_cache_memory_bytes"),
    ],
)
def test_too_little_memory(memory, options, message):
    with pytest.raises(NotEnoughMemoryError, match=message):
        plan(memory, **options)


def must_be_refused(gpu, options):
    """The rules of docs/options.md, for a tiny model with memory to spare."""
    block = 64 if gpu else 16
    budget = options.get("max_num_batched_tokens", math.inf)
    chunked = options["enable_chunked_prefill"]
    if budget < max(options.get("max_num_seqs", 1) + (block - 1 if chunked else 0), 2):
        return True
    if not chunked and budget < options.get("max_model_len", 0):
        return True
    sizes = plan(4 * GB, TINY, gpu)
    one_sequence = sizes.slot_bytes + math.ceil(options.get("max_model_len", 2) / block) * sizes.page_bytes
    return options.get("kv_cache_memory_bytes", math.inf) < one_sequence


@settings(max_examples=60)
@given(
    st.booleans(),
    st.fixed_dictionaries(
        {"enable_chunked_prefill": st.booleans()},
        optional={
            "max_model_len": st.integers(2, 4096),
            "max_num_seqs": st.integers(1, 300),
            "max_num_batched_tokens": st.integers(1, 5000),
            "kv_cache_memory_bytes": st.integers(1, 3_000_000),
        },
    ),
)
def test_any_options_are_honoured_or_refused(gpu, options):
    if must_be_refused(gpu, options):
        with pytest.raises((OptionError, NotEnoughMemoryError)):
            plan(4 * GB, TINY, gpu, **options)
        return
    layout = plan(4 * GB, TINY, gpu, **options)
    limits = layout.limits
    assert layout.max_len == options.get("max_model_len", layout.max_len) <= limits.pages * limits.block_size
    assert 1 <= limits.slots <= options.get("max_num_seqs", 256)
    if "kv_cache_memory_bytes" not in options:  # only a small cache may lower it
        assert limits.slots == options.get("max_num_seqs", limits.slots)
    least = limits.slots - 1 + limits.block_size if limits.chunked_prefill else max(layout.max_len, limits.slots)
    assert least <= limits.token_budget <= options.get("max_num_batched_tokens", 8192)
    size = limits.pages * layout.page_bytes + limits.all_slots * layout.slot_bytes
    assert size <= options.get("kv_cache_memory_bytes", 4 * GB)


def test_a_wobble_in_a_cpus_free_memory_keeps_the_shapes():
    assert plan(14_000_000_000, gpu=False).limits == plan(14_050_000_000, gpu=False).limits


def test_auto_dtype():
    choose = lambda gpu, size: choose_format(REFERENCE, EngineOptions(), gpu, Memory(size, size), {}).dtype  # noqa: E731
    assert [choose(True, 76 * GB), choose(False, 76 * GB), choose(False, 20 * GB)] == [
        jnp.bfloat16,
        jnp.float32,
        jnp.bfloat16,
    ]


@pytest.mark.parametrize(("config", "snapshots"), [(REFERENCE, 7), (parse_config(tiny.CONFIGS["llama"]), None)])
def test_a_cpu_keeps_750_mb_for_reuse_unless_an_option_sizes_the_cache(config, snapshots):
    def planned(backend, **options):
        memory = Memory(10**11, 10**11)
        return Planner(config, WeightFormat(jnp.bfloat16), backend, EngineOptions(**options), memory).plan()

    own = planned(Xla())
    kept = own.limits.kept_pages * own.page_bytes + (snapshots or 0) * own.slot_bytes
    assert (749e6 < kept <= 750e6, own.limits.kept_snapshots) == (True, snapshots)
    sized = planned(Xla(), kv_cache_memory_bytes=10**10), planned(Xla(), gpu_memory_utilization=0.5)
    for layout in (*sized, planned(Xla(gpu=True))):
        assert (layout.limits.kept_pages, layout.limits.kept_snapshots) == (None, None)


def test_a_window_lets_a_longer_context_fit():
    config = parse_config(tiny.CONFIGS["gemma3"])
    page = 16 * 2 * 2 * 16 * 2  # of one layer. Two of the three slide
    small = {"gpu": False, "kv_cache_memory_bytes": (256 + 2 * 4) * page}
    layout = plan(GB, config, max_model_len=4096, **small)
    assert (layout.limits.pages, layout.limits.window_pages) == (256, 4)
    assert layout.cache_bytes([1000]) == (1000 + 2 * 20) * page // 16
    for size in (3, 7, 12, 30, 100):
        layout = plan(GB, config, **small | {"kv_cache_memory_bytes": size * page})
        assert layout.pool_bytes <= size * page
        assert layout.limits.window_pages >= min(4, layout.max_len // 16)
    assert plan(GB, config, max_model_len=64, **small).limits.window is None


def compile_all(layout, shapes):
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        return [
            c.memory_analysis()
            for c in pool.map(lambda lowered: lowered.compile(), (lowering.lower(shape, layout) for shape in shapes))
        ]


def backend_for(kernels, config, form):
    options = EngineOptions(kernels=kernels, dtype=form.dtype)
    return hardware.choose_backend(options, jax.devices()[:1], config, form)


@pytest.mark.sweep
@pytest.mark.parametrize("kernels", ["auto", "xla"])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_no_bucket_copies_a_pool(dtype, kernels):
    """Each pool is made far larger than the scratch memory that a step needs, so a copy of any would show."""
    config = LARGE_STATES
    form = WeightFormat(dtype)
    backend = backend_for(kernels, config, form)
    limits = Limits(slots=4096, pages=100_000, block_size=16, token_budget=64, chunked_prefill=True, decode_steps=4)
    layout = Layout(Models(abstract_params(config, form, 1, backend.lay_out), backend), limits, 4096)
    state = layout.state_shapes
    shapes = [shape for shape in catalog.every_program(layout) if getattr(shape, "size", 0) in range(1, 65)]
    assert {Decode(1), Decode(64), Prefill(16), Prefill(64)} <= {*shapes}
    for shape, memory in zip(shapes, compile_all(layout, shapes), strict=True):
        assert memory.alias_size_in_bytes >= size_in_bytes(state), shape
        assert memory.temp_size_in_bytes < min(map(size_in_bytes, jax.tree.leaves(state.cache.layers))), shape


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_no_step_with_drafts_copies_a_pool(kernels):
    """With a draft model, as it has every kind of pool twice."""
    config = LARGE_STATES
    backend = backend_for(kernels, config, BF16)
    params = abstract_params(config, BF16, 1, backend.lay_out)
    drafter = DraftModel(config=config, backend=backend, max_len=4096)
    limits = Limits(slots=4096, pages=100_000, block_size=16, token_budget=8192, chunked_prefill=True, decode_steps=4)
    most_drafts = speculator.most_drafts(SpeculativeConfig(model="any"), limits.slots, limits.token_budget)
    layout = Layout(Models(params, backend, params, drafter), limits, 4096, most_drafts=most_drafts)
    state = layout.state_shapes
    shapes = [Speculate(4, drafts=7), Decode(1), *drafter.programs(layout)]
    assert {*shapes} < {*catalog.every_program(layout)}
    assert [
        shape.drafts for shape in catalog.every_program(layout) if isinstance(shape, Speculate) and shape.size == 16
    ] == [3, 7]
    smallest = min(
        size_in_bytes(pool)
        for pool in jax.tree.leaves((state.cache, state.tokens, state.drafter))
        if pool.size > 4096 * 512
    )
    for shape, memory in zip(shapes, compile_all(layout, shapes), strict=True):
        assert memory.alias_size_in_bytes >= size_in_bytes(state), shape
        assert memory.temp_size_in_bytes < smallest, shape


@pytest.mark.slow
@pytest.mark.parametrize("form", [BF16, WeightFormat(jnp.float32, int4=True)], ids=["bfloat16", "int4"])
@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_no_step_holds_a_widened_copy_of_the_weights(form, kernels):
    sizes = {"hidden_size": 1024, "intermediate_size": 1024, "num_hidden_layers": 16, "head_dim": 32}
    config = parse_config(tiny.CONFIGS["qwen3"] | sizes)
    backend = backend_for(kernels, config, form)
    limits = Limits(slots=2, pages=64, block_size=16, token_budget=32, chunked_prefill=True, decode_steps=4)
    layout = Layout(Models(abstract_params(config, form, 1, backend.lay_out), backend), limits, 512)
    for memory in compile_all(layout, [Decode(1), Prefill(32)]):
        assert memory.temp_size_in_bytes < working_bytes(config, form, backend, 2, 32) < 16 * 3 * 1024**2 * 4
