"""An engine on the native kernels: its programs, its weights, its precision and its threads."""

import concurrent.futures
import ctypes
import json
import re
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import parity
import pytest
import tiny
from headrace.checkpoints import load_params
from headrace.engine import LLM, BatchError, NotEnoughMemoryError, OptionError, SamplingParams, run_batch
from headrace.engine.device import hardware, precision
from headrace.engine.device.programs.decode import Decode
from headrace.engine.device.programs.prefill import Prefill
from headrace.engine.device.programs.sample import Sample
from headrace.engine.device.programs.score import ScorePrompt
from headrace.model import forward
from headrace.model.kernels.native import crew, ffi
from headrace.model.weights.formats import WeightFormat
from headrace.model.weights.params import size_in_bytes
from headrace.scripts.main import main
from oracle import Oracle

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs the CPU as JAX's default device")

PROMPTS = tiny.prompts(9)
INT4 = {"dtype": "auto", "quantization": "int4"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The tiny hybrid in bfloat16, as real checkpoints are."""
    made = tiny.write(tmp_path_factory.mktemp("bfloat16"), "qwen3_5", tie_word_embeddings=True)
    tiny.save(made, {name: weight.astype(jnp.bfloat16) for name, weight in tiny.load(made).items()})
    return made


def tensors_of(folder, factor=1.0):
    return {name: weight.astype(np.float32) * np.float32(factor) for name, weight in tiny.load(folder).items()}


def held(llm):
    return size_in_bytes(llm._engine.weights.models.params)


def assert_same_tree(got, expected):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), got, expected)


def logprobs(llm):
    return llm.generate(PROMPTS, parity.params())[0].outputs[0].logprobs


@pytest.mark.slow
@pytest.mark.parametrize("options", [INT4, {"dtype": "bfloat16", "tensor_parallel_size": 2}], ids=str)
def test_a_step_has_no_dot_and_xla_never_touches_the_cache(folder, options):
    if options.get("tensor_parallel_size", 1) > jax.device_count():
        pytest.skip("it needs two devices")
    runner = tiny.engine(folder, kernels="native", **options)._engine.runner
    shapes = [Prefill(32), Decode(2), Sample(), ScorePrompt()]
    runner.compiler.compile(shapes)
    pools = jax.tree.leaves(runner.layout.state_shapes.cache.layers)
    dimensions = "|".join(re.escape(str(list(pool.shape)).replace(" ", "")) for pool in pools)
    for shape in shapes:
        text = runner.compiler.compiled[shape].as_text()
        assert not re.search(r" (dot|convolution)\(|onednn", text), shape
        # Whatever reads a pool in a fusion has it as a parameter, and so shows in the fusion's signature.
        assert not re.search(rf"^%fused\S* \(.*({dimensions})", text, re.MULTILINE), shape
        operations = set(re.findall(rf"= \w+(?:{dimensions})\S* ([\w-]+)\(", text))
        assert operations == ({"parameter", "get-tuple-element"} if shape.runs_layers else set()), shape


def test_auto_holds_bfloat16_and_computes_as_float32_does(folder):
    narrow, wide = tiny.engine(folder, dtype="auto"), tiny.engine(folder)
    assert held(narrow) == narrow._engine.layout.weight_bytes < 0.55 * held(wide)
    assert narrow._engine.layout.page_bytes == wide._engine.layout.page_bytes
    parity.check(narrow, Oracle(folder, tensors_of(folder)), tiny.prompts(5, 120))
    assert_same_tree(narrow.params, load_params(folder))


def test_params_can_be_read_inside_a_callers_trace_and_mesh(folder):
    llm, expected = tiny.engine(folder, **INT4, rounding="nearest"), load_params(folder, quantization="int4")
    kept = []
    jax.jit(lambda: kept.append(llm.params))()
    assert_same_tree(kept.pop(), expected)
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("data",))):
        kept.append(llm.params)
    assert_same_tree(kept.pop(), expected)


def test_auto_keeps_a_float32_checkpoint_whole(checkpoint):
    assert_same_tree(tiny.engine(checkpoint("qwen3_5"), dtype="auto").params, load_params(checkpoint("qwen3_5")))


@pytest.mark.slow
def test_the_first_swap_that_needs_float32_widens_the_weights_for_good(folder):
    llm = tiny.engine(folder, dtype="auto")
    logprobs(llm)
    compiles, size = llm.stats().compiles, held(llm)
    for factor, widened in ((0.5, False), (1.001, True), (0.5, True), (1.002, True)):
        llm.update_weights(tensors_of(folder, factor))
        parity.check(llm, Oracle(folder, tensors_of(folder, factor)), PROMPTS)
        np.testing.assert_array_equal(llm.params.embedding, tensors_of(folder, factor)["model.embed_tokens.weight"])
        assert (llm.stats().compiles, held(llm) > size) == (compiles * (1 + widened), widened)


def test_the_room_to_widen_is_planned(folder, monkeypatch):
    monkeypatch.setattr(hardware, "measure_memory", lambda *_: hardware.Memory(10**9, 10**9))
    refusals = []
    for dtype in ("auto", "float32"):
        with pytest.raises(NotEnoughMemoryError) as refusal:
            tiny.engine(folder, dtype=dtype, kv_cache_memory_bytes=10**9)
        refusals.append(str(refusal.value))
    assert refusals[0] == refusals[1]


@pytest.mark.slow
def test_the_8_bit_head_is_a_derived_copy(folder, tmp_path):
    llm, plain = (tiny.engine(folder, **INT4, rounding="nearest", int8_head=head) for head in (None, False))
    before = logprobs(llm)
    assert before != logprobs(plain)
    assert llm._engine.layout.weights_read(1) < plain._engine.layout.weights_read(1)
    assert_same_tree(llm.params, load_params(folder, quantization="int4"))
    llm.save(tmp_path / "saved")
    assert_same_tree(load_params(tmp_path / "saved"), llm.params)
    llm.sleep()
    llm.wake_up()
    assert logprobs(llm) == before
    llm.update_weights(tensors_of(folder, 0.5))
    assert logprobs(llm) != before
    llm.update_weights(plain.params)
    assert logprobs(llm) == before


@pytest.mark.parametrize(
    ("options", "head", "activations"),
    [
        (INT4, True, True),
        (INT4 | {"dtype": "bfloat16"}, True, True),
        (INT4 | {"dtype": "float32"}, False, False),
        (INT4 | {"quantize_head": True}, False, True),
        (INT4 | {"keep_dense": "lm_head"}, False, True),
        (INT4 | {"int8_activations": False}, True, False),
        ({"dtype": "auto"}, False, False),
        ({"int8_head": True}, True, False),
    ],
    ids=str,
)
def test_what_is_rounded_to_8_bits(folder, options, head, activations):
    backend = tiny.engine(folder, **options)._engine.backend
    assert (backend.int8_head, backend.int8_activations) == (head, activations)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernels": "xla", "num_threads": 2}, "num_threads applies to the CPU's native kernels"),
        ({"kernels": "xla", "int8_head": True}, "int8_head applies"),
        ({"int8_activations": True}, "applies to rounded weights"),
        (INT4 | {"quantize_head": True, "int8_head": True}, "rounded already"),
        ({"num_threads": 0}, "num_threads=0"),
    ],
)
def test_an_option_that_could_not_work_is_refused(folder, options, message):
    with pytest.raises(OptionError, match=message):
        tiny.engine(folder, **options)


@pytest.mark.sweep
@pytest.mark.parametrize("way", ["library", "command"])
def test_a_job_of_release_0_1_0_resumes_with_nothing_rounded_to_8_bits(folder, tmp_path, way):
    source, output, state = (tmp_path / name for name in ("in.jsonl", "out.jsonl", "out.jsonl.state"))
    source.write_text('{"prompt": "one"}\n{"prompt": "two"}\n')
    params = SamplingParams(seed=1, max_tokens=5, logprobs=0)

    def run(llm, **options):
        run_batch(llm, source, output, params, ordered=True, **options)
        return output.read_text().splitlines(keepends=True)

    llm = tiny.engine(folder, **INT4)
    usual = run(llm)
    exact = run(
        tiny.engine(folder, **INT4, rounding="nearest", int8_head=False, int8_activations=False), overwrite=True
    )
    assert usual[1] != exact[1]
    tiny.write_json(state, {"format_version": 1, "job": json.loads(state.read_text())["job"]})
    output.write_text(exact[0])
    if way == "library":
        with pytest.raises(BatchError, match="rounding was 'nearest' and is now 'rotated'; set rounding='nearest'"):
            run(llm)
        with pytest.raises(BatchError, match="int8_activations was False and is now True; set int8_activations=False"):
            run(tiny.engine(folder, **INT4, rounding="nearest"))
        assert output.read_text() == exact[0]
        run(tiny.engine(folder, **INT4, rounding="nearest", int8_head=False, int8_activations=False))
    else:
        flags = [f"--{name}={value}" for name, value in (tiny.OPTIONS | INT4 | params.settings()).items()]
        assert main(["batch", f"--model={folder}", f"--input={source}", f"--output={output}", *flags]) == 0
    assert output.read_text() == "".join(exact)
    assert run(llm, overwrite=True) == usual
    with pytest.raises(BatchError, match="int8_head was True and is now False"):
        run(tiny.engine(folder, **INT4, int8_head=False))


@pytest.mark.slow
def test_a_job_that_began_on_other_kernels_goes_on_unrounded(folder, tmp_path):
    source, output, params = tmp_path / "in.jsonl", tmp_path / "out.jsonl", parity.params(3)
    source.write_text('{"prompt": "one"}\n')
    run_batch(tiny.engine(folder, **INT4, kernels="xla"), source, output, params)
    source.write_text('{"prompt": "one"}\n' * 2)
    flags = [f"--{name}={value}" for name, value in (tiny.OPTIONS | INT4 | params.settings()).items()]
    assert main(["batch", f"--model={folder}", f"--input={source}", f"--output={output}", *flags]) == 0
    first, second = ([e["logprob"] for e in json.loads(line)["logprobs"]] for line in output.read_text().splitlines())
    assert second == pytest.approx(first, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "token_bytes"), [(4096, 512), (3000, 256)])
def test_weights_too_large_for_float32_keep_their_whole_context(folder, monkeypatch, tokens, token_bytes):
    """The cache has room for so many tokens in float32."""
    monkeypatch.setattr(precision, "choose_format", lambda *_: WeightFormat(jnp.bfloat16))
    llm = LLM(folder, max_num_seqs=1, kv_cache_memory_bytes=tokens * 512 + 30_000, enable_drafts=False)
    assert (llm.max_model_len, llm._engine.layout.page_bytes, llm.params.dtype) == (
        4096,
        16 * token_bytes,
        jnp.bfloat16,
    )
    rounded = {name: weight.astype(np.float32) for name, weight in tiny.load(folder).items()}
    (result,) = llm.generate(PROMPTS, parity.params())
    assert parity.worst_gap(result, Oracle(folder, rounded)) < (parity.TOLERANCE if token_bytes == 512 else 0.1)


@pytest.mark.slow
def test_a_swap_to_fractional_zero_points(folder):
    params = load_params(folder, quantization="int4")
    params = jax.tree.map_with_path(lambda path, a: a + 0.25 if path[-1].name == "zeros" else a, params)
    llm = tiny.engine(folder, quantization="int4", rounding="nearest")
    logprobs(llm)
    llm.update_weights(params)
    parity.check(llm, lambda tokens: jax.nn.log_softmax(forward(params, np.array(tokens))), PROMPTS)


@pytest.mark.slow
def test_two_engines_share_the_helpers_which_then_sleep(folder):
    engines = [tiny.engine(folder, dtype="auto", num_threads=threads) for threads in (2, 5)]
    expected = logprobs(engines[0])
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert list(pool.map(logprobs, engines * 10)) == [expected] * 20
    shared = (ctypes.c_int64 * crew.SHARED_WORDS).from_address(ffi.runtime().shared)

    def sleepers():
        return sum(shared[crew._BEDS : crew._FIRST_BOARD : crew.Bed.WORDS])

    deadline = time.monotonic() + 60
    while sleepers() < shared[crew._HELPERS] and time.monotonic() < deadline:
        time.sleep(0.01)
    assert sleepers() == shared[crew._HELPERS] >= 4


def run_script(script, *arguments):
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_a_process_ends_cleanly_with_a_call_in_flight():
    run_script("""
import jax, jax.numpy as jnp
from headrace.model.backends.native import Cpu, Native
from headrace.model import forward
from headrace.model.weights.formats import WeightFormat
from headrace.model.kernels.native import isa
backend = Native(cpu=Cpu(isa.choose(), threads=3))
add_sums = lambda _, x: jnp.sin(x) + backend.logsumexp(x)[1]
result = jax.jit(lambda x: jax.lax.fori_loop(0, 1000, add_sums, x))(jnp.ones((64, 4096)))
assert not result.is_ready()
""")


def test_only_the_native_back_end_imports_llvmlite(folder):
    script = """
import sys
from headrace.engine import LLM
LLM(sys.argv[1], kernels="xla")
assert "llvmlite" not in sys.modules
"""
    run_script(script, folder)
