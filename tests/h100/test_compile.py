"""Compiles the kernels, and Qwen3.5-4B's whole step, for an H100 on a machine with no GPU: `make check-h100`.

XLA's GPU pipeline, Mosaic GPU and ptxas all run. Only autotuning does not. A process can compile for only one card, so
HEADRACE_CARD names another.
"""

import dataclasses
import functools
import os
import re

import jax
import jax.numpy as jnp
import pytest
from headrace.engine.capacity import plan_capacity, working_bytes
from headrace.engine.device import GPU_DEFAULTS, Memory
from headrace.engine.lowering import Programs, Shape
from headrace.engine.options import EngineOptions
from headrace.model import int4
from headrace.model.families import REFERENCE_SETTINGS, parse_config
from headrace.model.formats import WeightFormat, abstract_params
from headrace.model.kernels import Kernels, select
from headrace.model.kernels.linear import matmul
from headrace.model.params import size_in_bytes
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
HOPPER = CARD == "H100"
PALLAS = Kernels(True, frozenset(n for n, k in select.KERNELS.items() if HOPPER or not k.needs_hopper), hopper=HOPPER)


@pytest.fixture(scope="module")
def h100():
    """A sharding on an imaginary card."""
    jax.config.update("jax_enable_compilation_cache", False)
    jax.devices()  # registers the CUDA plugin
    (device,) = topologies.get_topology_desc(platform="cuda", target_config=TARGET, topology="1x1x1").devices
    return jax.NamedSharding(jax.sharding.Mesh([device], ("device",)), jax.P())


@pytest.fixture
def compile_for(h100, tmp_path_factory, monkeypatch):
    """Compiles what `lower()` gives, and fails if a Pallas kernel in it spills registers."""
    dumps = tmp_path_factory.getbasetemp()  # shared, because a process compiles and reports each kernel only once
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(dumps))
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")

    def run(lower):
        with jax.default_device(h100.mesh.devices[0]):  # Mosaic reads the architecture from the default device
            compiled = lower().compile()
        reports = "".join(path.read_text() for path in dumps.glob("*ptxas*"))
        assert set(re.findall(r"(\d+) bytes spill", reports)) == {"0"}, reports
        return compiled

    return run


@pytest.mark.parametrize("rows", [1, 48, 512])
@pytest.mark.parametrize(
    ("outputs", "inputs", "group"),
    [(960, 576, 64), (1152, 896, 128), (896, 4864, 32), (4096, 14336, 128), (72, 96, 32)],
    ids=["SmolLM2", "Qwen2.5-0.5B", "groups of 32", "Llama-3-8B", "ragged"],
)
def test_int4_matmul(h100, compile_for, rows, outputs, inputs, group):
    weight = jax.eval_shape(lambda: int4.quantize(jnp.zeros((outputs, inputs), jnp.bfloat16), group))
    args = jax.ShapeDtypeStruct((rows, inputs), jnp.bfloat16), weight
    args = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=h100), args)
    compiled = compile_for(lambda: jax.jit(functools.partial(matmul, kernels=PALLAS)).lower(*args))
    assert "mosaic_gpu" in compiled.as_text()


@pytest.mark.parametrize(
    ("name", "dim"), [(name, 256) for name in sorted(PALLAS.pallas)] + [("attention", 64), ("attention", 128)] * HOPPER
)
def test_each_kernel(h100, compile_for, name, dim):
    config = parse_config(REFERENCE_SETTINGS)
    config = dataclasses.replace(config, attention=dataclasses.replace(config.attention, head_dim=dim))
    example = jax.jit(lambda x: (x, select.KERNELS[name].example(config, PALLAS)))
    assert "mosaic_gpu" in compile_for(lambda: example.lower(jax.ShapeDtypeStruct((), "f", sharding=h100))).as_text()


@pytest.mark.parametrize(
    ("quantized", "shape"),
    [(True, Shape("decode", 1)), (True, Shape("prefill", 8192)), (False, Shape("decode", 256))],
    ids=str,
)
def test_whole_step(h100, compile_for, quantized, shape):
    config, form = parse_config(REFERENCE_SETTINGS), WeightFormat(jnp.bfloat16, quantized)
    capacity = plan_capacity(config, form, PALLAS, EngineOptions(), GPU_DEFAULTS, Memory(64 * 10**9, 64 * 10**9))
    programs = Programs(abstract_params(config, form), capacity.limits, capacity.max_len, PALLAS)
    compiled = compile_for(lambda: programs.lower(shape, h100))
    assert (
        compiled.as_text().count('custom_call_target="mosaic_gpu')
        == (24 + 8 * HOPPER) * (1 + (shape.kind == "prefill")) + 128 * quantized
    )

    memory, cache = compiled.memory_analysis(), jax.eval_shape(programs.new_cache)
    assert memory.alias_size_in_bytes >= size_in_bytes(cache)
    assert memory.temp_size_in_bytes < working_bytes(config, form, PALLAS, 256, 8192)
    for pool in {a.shape for a in jax.tree.leaves(cache.layers) if a.ndim > 3}:
        assert not re.search(rf"\[{','.join(map(str, pool))}\]\S* copy\(", compiled.as_text())
    if shape == Shape("decode", 1):
        assert memory.temp_size_in_bytes < 50e6
