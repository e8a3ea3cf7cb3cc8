"""Compiles the kernels, and Qwen3.5-4B's whole step, for an H100 on a machine with no GPU: `make check-h100`.

XLA's GPU pipeline, Mosaic GPU and ptxas all run. Only autotuning does not. A process can compile for only one card, so
HEADRACE_CARD names another.
"""

import dataclasses
import os
import re

import jax
import jax.numpy as jnp
import pytest
from headrace.engine.capacity import plan_capacity, working_bytes
from headrace.engine.device import GPU_DEFAULTS, Memory
from headrace.engine.lowering import Programs, Shape
from headrace.engine.options import EngineOptions
from headrace.engine.spread import Spread
from headrace.model.backends import cards
from headrace.model.backends.pallas import Pallas
from headrace.model.config.families import REFERENCE_SETTINGS, parse_config
from headrace.model.kernels.pallas import Card
from headrace.model.layers.linear import matmul
from headrace.model.weights import int4, parallel
from headrace.model.weights.formats import WeightFormat, abstract_params
from headrace.model.weights.params import size_in_bytes
from jax.experimental import topologies

CARD = os.environ.get("HEADRACE_CARD", "H100")
CAPABILITY, SHARED = {  # and the bytes of shared memory that a block may have
    "H100": ("major: 9 feature_extension: ACCELERATED_FEATURES", 232448),
    "A100": ("major: 8", 166912),
    "A10G": ("major: 8 minor: 6", 101376),
    "L4": ("major: 8 minor: 9", 101376),
}[CARD]
TARGET = f"""platform_name: "CUDA" device_description_str: "{CARD}" dnn_version_info {{ major: 9 minor: 10 }}
gpu_device_info {{
  name: "{CARD}" cuda_compute_capability {{ {CAPABILITY} }}
  core_count: 132 device_memory_size: {80 << 30}
  shared_memory_per_block: 49152 shared_memory_per_block_optin: {SHARED} shared_memory_per_core: {SHARED + 1024}
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048 fpus_per_core: 128
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98
  driver_version: "13.0.0" runtime_version: "12.9.0" compile_time_toolkit_version: "12.9.0"
}}"""
REFERENCE = parse_config(REFERENCE_SETTINGS)
PALLAS = Pallas(kernels=tuple(cards.KERNELS), card=Card(hopper=CARD == "H100"))


@pytest.fixture(scope="module")
def devices(tmp_path_factory):
    """Two imaginary cards."""
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("cache")))
    jax.devices()  # registers the CUDA plugin
    return topologies.get_topology_desc(platform="cuda", target_config=TARGET, topology="1x1x2").devices


@pytest.fixture(scope="module")
def card(devices):
    return jax.NamedSharding(jax.sharding.Mesh(devices[:1], ("device",)), jax.P())


@pytest.fixture
def compile_for(card, tmp_path_factory, monkeypatch):
    """Compiles what `lower()` gives, and fails if a Pallas kernel in it spills registers."""
    dumps = tmp_path_factory.getbasetemp()  # shared, because a process compiles and reports each kernel only once
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(dumps))
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")

    def run(lower):
        with jax.default_device(card.mesh.devices[0]):  # Mosaic reads the architecture from the default device
            compiled = lower().compile()
        reports = "".join(path.read_text() for path in dumps.glob("*ptxas*"))
        assert set(re.findall(r"(\d+) bytes spill", reports)) == {"0"}, re.findall(r".*spilled.*", reports)
        return compiled

    return run


@pytest.mark.parametrize("rows", [1, 48, 256])
@pytest.mark.parametrize(
    ("outputs", "inputs", "group"),
    [(960, 576, 64), (896, 4864, 32), (4096, 14336, 128), (72, 96, 32)],
    ids=["SmolLM2", "groups of 32", "Llama-3-8B", "ragged"],
)
def test_int4_products(card, compile_for, rows, outputs, inputs, group):
    weight = jax.eval_shape(lambda: int4.quantize(jnp.zeros((outputs, inputs), jnp.bfloat16), group))
    args = jax.ShapeDtypeStruct((rows, inputs), jnp.bfloat16), weight
    args = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=card), args)
    both = jax.jit(lambda *args: (matmul(*args, PALLAS), PALLAS.swiglu(*args)))
    assert "mosaic_gpu" in compile_for(lambda: both.lower(*args)).as_text()


def resized(size):
    attention = dataclasses.replace(REFERENCE.attention, head_dim=size)
    deltanet = dataclasses.replace(REFERENCE.deltanet, key_dim=size, value_dim=size)
    return dataclasses.replace(REFERENCE, attention=attention, deltanet=deltanet)


EXAMPLES = {
    **{f"{name} of the reference": (name, REFERENCE) for name in cards.KERNELS},
    **{f"{name} with heads of 64": (name, resized(64)) for name in ("attention", "delta_step", "delta_scan")},
    "attention with heads of 128": ("attention", resized(128)),
    **{f"add_norm of {n}": ("add_norm", dataclasses.replace(REFERENCE, hidden_size=n)) for n in (1984, 8064, 8192)},
}


@pytest.mark.parametrize(("name", "config"), EXAMPLES.values(), ids=EXAMPLES)
def test_each_kernel(card, compile_for, name, config):
    example = jax.jit(lambda x: (x, cards.KERNELS[name].example(config, PALLAS)))
    assert "mosaic_gpu" in compile_for(lambda: example.lower(jax.ShapeDtypeStruct((), "f", sharding=card))).as_text()


def kernels_of_a_greedy_step(text):
    """Those in the decode loop's body and condition. Greedy rows take the shorter branch of each conditional."""
    computations = {re.match(r"\s*(?:ENTRY )?(\S+)", part)[1]: part for part in text.strip().split("\n\n")}

    def count(name):
        branches = re.findall(r"true_computation=(%[\w.]+), false_computation=(%[\w.]+)", computations[name])
        assert len(branches) == computations[name].count(" conditional(")
        own = len(re.findall(r" (?:fusion|custom-call|copy|sort|while)\(", computations[name]))
        return own + sum(min(map(count, pair)) for pair in branches)

    (loop,) = re.findall(r"condition=(%[\w.]+), body=(%[\w.]+)", text[text.index("\nENTRY ") :])
    return sum(map(count, loop))


@pytest.mark.parametrize(
    ("quantized", "shape", "layers"),
    [(True, Shape("decode", 1), 32), (True, Shape("prefill", 8192), 4), (False, Shape("decode", 256), 4)],
    ids=str,
)
def test_whole_step(card, compile_for, quantized, shape, layers):
    config = dataclasses.replace(REFERENCE, mixers=REFERENCE.mixers[:layers])
    form, memory = WeightFormat(jnp.bfloat16, quantized), 2 * 10**9 * max(layers, 8)
    capacity = plan_capacity(config, form, PALLAS, EngineOptions(), GPU_DEFAULTS, Memory(memory, memory))
    programs = Programs(abstract_params(config, form), capacity.limits, capacity.max_len, PALLAS)
    compiled = compile_for(lambda: programs.lower(shape, card))
    text, memory, cache = compiled.as_text(), compiled.memory_analysis(), jax.eval_shape(programs.new_cache)
    assert memory.alias_size_in_bytes >= size_in_bytes(cache)
    assert memory.temp_size_in_bytes < working_bytes(config, form, PALLAS, 256, 8192)
    for pool in {a.shape for a in jax.tree.leaves(cache.layers) if a.ndim > 3}:
        assert not re.search(rf"\[{','.join(map(str, pool))}\]\S* copy\(", text)
    if shape == Shape("decode", 1):
        assert text.count('custom_call_target="mosaic_gpu') == 1 + 24 * 7 + 8 * 9
        print(count := kernels_of_a_greedy_step(text), "kernels")
        assert 241 < count <= 300
        assert memory.temp_size_in_bytes < 50e6


def test_a_step_split_over_two_cards(devices, compile_for):
    config, form = dataclasses.replace(REFERENCE, mixers=REFERENCE.mixers[2:4]), WeightFormat(jnp.bfloat16, True)
    kernels, memory = dataclasses.replace(PALLAS, split=True), Memory(16 * 10**9, 16 * 10**9)
    capacity = plan_capacity(config, form, kernels, EngineOptions(), GPU_DEFAULTS, memory, 2)
    spread = Spread(jax.sharding.Mesh([devices], ("copy", parallel.AXIS)))
    programs = Programs(abstract_params(config, form, 2), capacity.limits, capacity.max_len, kernels, spread)
    text = compile_for(lambda: programs.lower(Shape("decode", 4), jax.NamedSharding(spread.mesh, jax.P()))).as_text()
    assert text.count('custom_call_target="mosaic_gpu') == 1 + 7 + 9
    assert len(re.findall(r" all-reduce(-start)?\(", text)) == 1 + 2 * 2
