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
import qwen
import thunks
from headrace.engine.common.engine_options import EngineOptions
from headrace.engine.device import lowering
from headrace.engine.device.costs import working_bytes
from headrace.engine.device.hardware import Memory
from headrace.engine.device.mesh import Mesh
from headrace.engine.device.planner import Planner
from headrace.engine.device.programs.decode import Decode
from headrace.engine.device.programs.encode import tower_programs
from headrace.engine.device.programs.prefill import Prefill
from headrace.engine.device.programs.sample import Sample
from headrace.engine.device.speculation.draft_model import DraftModel
from headrace.engine.device.speculation.mtp import Mtp
from headrace.engine.device.speculation.ngram import Ngram
from headrace.engine.device.speculation.speculate import Speculate
from headrace.engine.device.tower_plan import TowerForm
from headrace.model.backends import card_checks, card_examples, cards
from headrace.model.backends.pallas import Pallas
from headrace.model.backends.xla import Xla
from headrace.model.config import LayerConfig
from headrace.model.config.families import REFERENCE_SETTINGS, parse_config
from headrace.model.config.vision import REFERENCE_TOWER, parse_vision
from headrace.model.kernels.pallas import Card, tilings
from headrace.model.kernels.pallas.tuning import Tiling, TunedProduct, Tuning
from headrace.model.layers.linear import matmul
from headrace.model.weights import int4, parallel
from headrace.model.weights.building import abstract_described, abstract_params
from headrace.model.weights.formats import WeightFormat
from headrace.model.weights.params import size_in_bytes
from headrace.model.weights.specs import describe_draft_head
from jax.experimental import topologies
from jax.experimental.mosaic.gpu.core import artificial_shared_memory_limit

CARD = os.environ.get("HEADRACE_CARD", "H100")
CAPABILITY, SHARED = {  # and the bytes of shared memory that a block may have
    "H100": ("major: 9 feature_extension: ACCELERATED_FEATURES", 232448),
    "A100": ("major: 8", 166912),
    "A10G": ("major: 8 minor: 6", 101376),
    "B200": ("major: 10 feature_extension: ACCELERATED_FEATURES", 232448),
    "RTX5090": ("major: 12 feature_extension: ACCELERATED_FEATURES", 101376),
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
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
}}"""
REFERENCE = parse_config(REFERENCE_SETTINGS)
MIXTURE = parse_config(qwen.CONFIGS["Qwen3.5-35B-A3B"])
# The sizes of Gemma 4 26B-A4B, with the shared keys and layer inputs of its smaller siblings.
GEMMA = parse_config(
    {"model_type": "gemma4_text", "hidden_size": 2816, "intermediate_size": 2112, "num_attention_heads": 16}
    | {"num_key_value_heads": 8, "sliding_window": 1024, "num_hidden_layers": 4, "num_kv_shared_layers": 2}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2, "final_logit_softcapping": 30.0}
    | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
)
INT4 = WeightFormat(jnp.bfloat16, int4=True)
GENERATION = int(CAPABILITY.split()[1])
PALLAS = Pallas(kernels=tuple(cards.KERNELS), card=Card(GENERATION >= 9, GENERATION == 9, 132, SHARED))
WITH_INT8 = dataclasses.replace(PALLAS, int8_head=True)


@pytest.fixture(scope="module")
def devices(tmp_path_factory):
    """Two imaginary cards."""
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("cache")))
    jax.devices()  # registers the CUDA plugin
    devices = topologies.get_topology_desc(platform="cuda", target_config=TARGET, topology="1x1x2").devices
    if obstacle := cards.platform_obstacle(devices[0]):
        pytest.skip(obstacle)
    assert cards.describe(devices[0]) == PALLAS.card
    return devices


@pytest.fixture(scope="module")
def card(devices):
    return jax.NamedSharding(jax.sharding.Mesh(devices[:1], ("device",)), jax.P())


@pytest.fixture(scope="module")
def reported():
    """The sizes of spills that ptxas has reported. A process compiles, and so reports, each kernel only once."""
    return set()


@pytest.fixture
def compile_for(card, reported, capfd, monkeypatch):
    """Compiles what `lower()` gives, and fails if a Pallas kernel in it spills or takes too much shared memory."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")

    def run(lower, options=None):
        # Mosaic reads the architecture from the default device. It would take the limit from the CPU.
        with jax.default_device(card.mesh.devices[0]), artificial_shared_memory_limit(SHARED):
            compiled = lower().compile(options)
        reports = "".join(capfd.readouterr())
        spills = set(re.findall(r"(\d+) bytes spill", reports))
        reported.update(spills)
        assert reported
        assert spills <= {"0"}, re.findall(r".*spilled.*", reports)
        return compiled

    return run


@pytest.mark.parametrize("rows", [1, 48, 256])
@pytest.mark.parametrize(
    ("outputs", "inputs", "group"),
    [(960, 576, 64), (896, 4864, 32), (4096, 14336, 128), (72, 96, 32)],
    ids=["SmolLM2", "groups of 32", "Llama-3-8B", "ragged"],
)
def test_int4_products_of_other_models(card, compile_for, rows, outputs, inputs, group):
    weight = jax.eval_shape(lambda: int4.quantize(jnp.zeros((outputs, inputs), jnp.bfloat16), group))
    args = abstract((jax.ShapeDtypeStruct((rows, inputs), jnp.bfloat16), weight), card)
    both = jax.jit(lambda *args: (matmul(*args, PALLAS), PALLAS.swiglu(*args)))
    assert "mosaic_gpu" in compile_for(lambda: both.lower(*args)).as_text()


def resized(size):
    attention = dataclasses.replace(REFERENCE.attentions[0], head_dim=size)
    deltanet = dataclasses.replace(REFERENCE.deltanet, key_dim=size, value_dim=size)
    return dataclasses.replace(REFERENCE, layers=(LayerConfig(attention, 64), LayerConfig(deltanet, 64)))


def checks(config, names, backend=PALLAS, form=INT4):
    return cards.checks(dataclasses.replace(backend, kernels=names), config, form)


def without_loops(name, listed):
    return {f"{name}, {check.name}": check for check in listed[:-1]}


MIXERS = "attention", "delta_step", "delta_scan"
CHECKS = {
    **{f"reference, {check.name}": check for check in checks(REFERENCE, PALLAS.kernels, WITH_INT8)},
    **without_loops("reference mixture", checks(MIXTURE, ("experts",))),
    **without_loops("reference mixture", checks(MIXTURE, ("experts",), form=WeightFormat(jnp.bfloat16))),
    **without_loops("reference window", checks(GEMMA, ("attention",))[:2]),
    **without_loops("other_models, Gemma", checks(GEMMA, ("attention", "experts", "int4_matmul"))),
    **{f"other_models, heads of 64, {check.name}": check for check in checks(resized(64), MIXERS)[:-1]},
    **{f"other_models, heads of 128, {check.name}": check for check in checks(resized(128), ("attention",))[:-1]},
    **{
        f"other_models, add_norm of {size}": checks(dataclasses.replace(REFERENCE, hidden_size=size), ("add_norm",))[0]
        for size in (1984, 8064, 8192)
    },
}


def abstract(arrays, card):
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=card), arrays)


@pytest.mark.parametrize("check", CHECKS.values(), ids=CHECKS)
def test_each_first_use_check(card, compile_for, check):
    """They have every tiling that the model's steps use, and pools of more than 2^31 values."""
    function, inputs = check.example(check.backend, 6 << 30)
    options = card_checks.compiler_options(check.backend)
    compiled = compile_for(lambda: jax.jit(function).lower(*abstract(inputs, card)), options)
    assert "mosaic_gpu" in compiled.as_text()
    assert check.kernel != cards.LOOPS or "__cublas" in compiled.as_text()


def test_a_tiling_that_needs_too_much_shared_memory_is_refused(card, compile_for):
    matrix = card_examples.Matrix((64, 4096), (64, 4096), 128, gated=False, int8=False, most_rows=128)
    weight = matrix.random()
    tiling = Tiling(rows=64, splits=1, warpgroups=2, stages=4)
    tuning = Tuning(products=[TunedProduct(product=tilings.product_of(64, weight, False), tiling=tiling)])
    backend = dataclasses.replace(PALLAS, card=PALLAS.card._replace(tuning=tuning))
    inputs = abstract((jnp.zeros((64, 4096), jnp.bfloat16), weight), card)
    with pytest.raises(ValueError, match=f"bytes of shared memory, and this card has {SHARED:,}"):
        compile_for(lambda: jax.jit(lambda *inputs: matmul(*inputs, backend)).lower(*inputs))


def layout_of(layers, form, backend, method=None, model=REFERENCE, **options):
    config = dataclasses.replace(model, layers=model.layers[layers])
    drafter, draft = drafter_of(method, config, form, backend) if method else (None, None)
    if method:
        options["speculative_config"] = {"method": method, "model": "any" if method == "draft_model" else None}
    memory = 2 * 10**9 * max(len(config.mixers), 8)
    return Planner(config, form, backend, EngineOptions(**options), Memory(memory, memory), None, drafter, draft).plan()


def drafter_of(method, config, form, backend):
    if method == "ngram":
        return Ngram(shortest=3, longest=8), None
    if method == "mtp":
        return Mtp(), abstract_described(describe_draft_head(config, 65_536), form, 1, backend.lay_out)
    return DraftModel(config=config, backend=backend, max_len=8192), abstract_params(config, form, 1, backend.lay_out)


@pytest.fixture
def compile_step(card, compile_for, tmp_path):
    """As the engine does. Returns the program and its thunks."""

    def run(layout, shape, sharding=card):
        options = layout.backend.compiler_options | {"xla_dump_to": str(tmp_path)}
        return compile_for(lambda: lowering.lower(shape, layout, sharding), options), thunks.read(tmp_path)

    return run


@pytest.mark.skipif(CARD != "H100", reason="it has no kernel of ours")
def test_the_vision_tower_at_its_largest(card, compile_step):
    form = TowerForm(parse_vision("qwen3_5", {"vision_config": REFERENCE_TOWER}, REFERENCE), PALLAS, jnp.bfloat16)
    layout = layout_of(slice(3, 4), WeightFormat(jnp.bfloat16), PALLAS)
    layout = dataclasses.replace(layout, shifts_positions=True)
    for program in tower_programs(form, 65_536):
        lowered = lowering.lower(program, layout, card)
        used = lowered.compile({"xla_gpu_autotune_level": 0}).memory_analysis().temp_size_in_bytes
        assert used + 2 * 4 * 65_536 * form.config.width < form.working_bytes(65_536) < 3 * 10**9
    compiled, launched = compile_step(layout, Prefill(512, None, form.config.position_axes))
    assert not waits_for_the_host(compiled, launched)


def waits_for_the_host(compiled, launched):
    """The host has to read a value for each turn of a loop of unknown length, and for each conditional that it runs."""
    loops = [line for line in compiled.as_text().splitlines() if " while(" in line]
    assert len(loops) == len(thunks.find(launched, "kWhile"))
    on_the_host = thunks.outside_graphs(launched)
    unknown = sum("known_trip_count" not in loop for loop in loops) if "kWhile" in on_the_host else 0
    return unknown + on_the_host.count("kConditional")


@pytest.mark.parametrize(
    ("quantized", "shape", "layers"),
    [
        (True, Decode(1), 32),
        (True, Prefill(8192), 4),
        (False, Decode(256), 4),
        (True, Sample(), 0),
    ],
    ids=str,
)
def test_whole_step(compile_step, quantized, shape, layers):
    form = WeightFormat(jnp.bfloat16, quantized)
    backend = WITH_INT8 if quantized else PALLAS
    layout = layout_of(slice(layers or 4), form, backend)
    compiled, launched = compile_step(layout, shape)
    text = compiled.as_text()
    memory = compiled.memory_analysis()
    state = layout.state_shapes
    assert waits_for_the_host(compiled, launched) == 0
    assert memory.temp_size_in_bytes < working_bytes(layout.models.params.config, form, backend, 256, 8192)
    if not isinstance(shape, Prefill):
        assert thunks.find(launched, "kConditional")
    if shape.runs_layers:
        assert memory.alias_size_in_bytes >= size_in_bytes(state)
    for pool in {a.shape for a in jax.tree.leaves(state.cache.layers) if a.ndim > 3}:
        assert not re.search(rf"\[{','.join(map(str, pool))}\]\S* copy\(", text)
    if shape == Decode(1):
        assert text.count('custom_call_target="mosaic_gpu') == 2 + 24 * 7 + 8 * 9
        # A turn that is needed, in which greedy rows take the shortest branch of the sampler.
        (body,) = thunks.find(launched, "body")
        turn = thunks.find(body, "kConditional")[0]
        count = thunks.fewest_launches(body) + max(map(thunks.fewest_launches, turn.children))
        print(count, "kernels")
        assert 242 < count <= 300
        assert memory.temp_size_in_bytes < 50e6


@pytest.mark.parametrize("shape", [Decode(1), Prefill(8192)], ids=str)
def test_a_step_of_a_mixture(compile_step, shape):
    """Its first four layers have every kind."""
    layout = layout_of(slice(4), INT4, WITH_INT8, model=MIXTURE)
    compiled, launched = compile_step(layout, shape)
    assert waits_for_the_host(compiled, launched) == 0
    assert compiled.as_text().count("experts_gate_up") >= 4
    assert compiled.memory_analysis().temp_size_in_bytes < working_bytes(MIXTURE, INT4, WITH_INT8, 256, 8192)
    if isinstance(shape, Decode):
        assert compiled.memory_analysis().temp_size_in_bytes < 50e6  # so no expert is copied or unpacked


def test_a_step_with_adapters(compile_step):
    layout = layout_of(slice(2, 4), INT4, WITH_INT8, enable_lora=True)
    compiled, launched = compile_step(layout, Decode(4))
    assert waits_for_the_host(compiled, launched) == 0
    assert compiled.memory_analysis().alias_size_in_bytes >= size_in_bytes(layout.state_shapes)
    assert compiled.memory_analysis().temp_size_in_bytes < 50e6


def test_other_models_a_step_with_adapters_of_experts(compile_step):
    layout = layout_of(slice(3, 4), INT4, WITH_INT8, model=MIXTURE, enable_lora=True, max_expert_lora_rank=16)
    compiled, launched = compile_step(layout, Decode(4))
    assert waits_for_the_host(compiled, launched) == 0
    assert compiled.memory_analysis().alias_size_in_bytes >= size_in_bytes(layout.state_shapes)
    assert compiled.memory_analysis().temp_size_in_bytes < 50e6  # so no table is copied


def test_other_models_a_step_with_heads_that_the_kernel_lacks(compile_step):
    layout = layout_of(slice(4), INT4, WITH_INT8, model=GEMMA)
    compiled, _ = compile_step(layout, Decode(4))
    assert compiled.memory_analysis().alias_size_in_bytes >= size_in_bytes(layout.state_shapes)
    assert compiled.memory_analysis().temp_size_in_bytes < 200e6


@pytest.mark.parametrize(("method", "rows"), [("mtp", 1), ("ngram", 32), ("draft_model", 4)])
def test_a_step_that_checks_drafts(compile_step, method, rows):
    layout = layout_of(slice(2, 4), INT4, WITH_INT8, method)
    compiled, launched = compile_step(layout, Speculate(rows, drafts=7))
    assert waits_for_the_host(compiled, launched) == 0
    state = layout.state_shapes
    assert compiled.memory_analysis().alias_size_in_bytes >= size_in_bytes(state)
    for pool in {a.shape for a in jax.tree.leaves(state) if a.ndim > 3}:
        assert not re.search(rf"\[{','.join(map(str, pool))}\]\S* copy\(", compiled.as_text())


@pytest.mark.parametrize(("loops", "waits"), [("graph", False), ("host", True)])
def test_the_other_loops(compile_step, loops, waits):
    """`host` also shows that the count of waits can be more than 0."""
    backend = dataclasses.replace(PALLAS, loops=loops)
    compiled, launched = compile_step(layout_of(slice(2, 4), INT4, backend), Decode(4))
    assert ("kWhile" in thunks.outside_graphs(launched)) == waits
    assert bool(waits_for_the_host(compiled, launched)) == waits


def test_xlas_deltanet_has_no_loop_that_waits_for_the_host(card):
    for case, example in card_examples.delta_step(abstract_params(REFERENCE, INT4), PALLAS.card):
        function, inputs = example(Xla(gpu=True), 0)
        text = jax.jit(function).lower(*abstract(inputs, card)).compile().as_text()
        assert all("known_trip_count" in line for line in text.splitlines() if " while(" in line), case


def test_greedy_sampling_reads_the_logits_once(card):
    logits, allowed = abstract(jax.eval_shape(lambda: (jnp.ones((256, 248_320)), jnp.ones(248_320, bool))), card)
    with jax.default_device(card.mesh.devices[0]):
        text = jax.jit(PALLAS.greedy).lower(logits, allowed).compile().as_text()
    entry = text[text.index("\nENTRY ") :]
    (name,) = re.findall(r"(%\S+) = f32\[256,248320\]\S* parameter", entry)
    assert len(re.findall(rf"{re.escape(name)}[,)]", entry)) == 1


def test_a_step_split_over_two_cards(devices, compile_step):
    config = dataclasses.replace(REFERENCE, layers=REFERENCE.layers[2:4])
    backend = dataclasses.replace(PALLAS, split=True)
    memory = Memory(16 * 10**9, 16 * 10**9)
    mesh = Mesh(jax.sharding.Mesh([devices], ("copy", parallel.AXIS)))
    layout = Planner(config, INT4, backend, EngineOptions(), memory, mesh).plan()
    compiled, launched = compile_step(layout, Decode(4), jax.NamedSharding(mesh.grid, jax.P()))
    text = compiled.as_text()
    assert text.count('custom_call_target="mosaic_gpu') == 1 + 7 + 9
    assert len(re.findall(r" all-reduce(-start)?\(", text)) == 1 + 2 * 2
    assert waits_for_the_host(compiled, launched) == 1  # collectives keep the conditional round a step out of a graph
