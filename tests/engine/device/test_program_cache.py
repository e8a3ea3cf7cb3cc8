"""A second start loads its programs without tracing them, and never one that was made for something else."""

import logging
import types

import jax
import numpy as np
import parity
import pytest
import tiny
from headrace.engine import Steering
from headrace.engine.device import executable_cache, program_cache
from headrace.model.backends.pallas import Pallas
from headrace.model.backends.xla import Xla
from headrace.model.kernels.pallas import Card
from oracle import Oracle


@pytest.fixture
def folder(tmp_path):
    """JAX's own cache, which is open by now, stays where it is."""
    jax.jit(lambda x: x + 1)(0)
    before = jax.config.values["jax_compilation_cache_dir"]
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    yield tmp_path / "headrace-lowered"
    jax.config.update("jax_compilation_cache_dir", before)


@pytest.fixture
def start(monkeypatch, folder):
    """Checks a new engine's reply, and returns how many programs it had to trace. Any device will do."""
    export, traced = program_cache._export, []
    monkeypatch.setattr(Xla, "slow_to_lower", True)
    monkeypatch.setattr(program_cache, "_export", lambda *args: traced.append(args) or export(*args))

    def run(model, **options):
        traced.clear()
        parity.check(tiny.engine(model, kernels="xla", **options), Oracle(model), tiny.prompts(5), parity.params(3))
        return len(traced)

    return run


def test_a_second_start_traces_nothing(start, checkpoint, folder, caplog):
    assert [start(checkpoint("qwen3_5")) for _ in range(2)] == [2, 0]  # the prefill and the decode
    file, _ = folder.iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    with caplog.at_level(logging.DEBUG, "headrace"):
        assert [start(checkpoint("qwen3_5")) for _ in range(2)] == [1, 0]
    assert caplog.text.count("it is damaged") == 1


def test_a_cache_that_cant_be_written_costs_only_time(start, checkpoint, folder):
    folder.touch()
    assert start(checkpoint("qwen3_5")) == 2


@pytest.mark.slow
def test_the_same_shapes_with_another_constant_are_another_program(start, tmp_path):
    assert [start(tiny.write(tmp_path / str(n), "llama", rope_theta=n)) for n in (100.0, 101.0)] == [2, 2]


@pytest.mark.slow
def test_a_program_that_may_run_the_users_function_is_not_kept(start, checkpoint, folder):
    llm = tiny.engine(checkpoint("llama"), kernels="xla")
    llm.generate("a", parity.params(3), steering=Steering(lambda x, layer, data: x))
    assert not folder.exists()


def test_only_the_programs_of_a_card_are_worth_keeping():
    interpreted = Pallas(kernels=(), card=Card(interpret=True))
    assert [backend.slow_to_lower for backend in (Pallas(kernels=()), interpreted, Xla())] == [True, False, False]


@pytest.mark.slow
def test_a_mesh(start, checkpoint):
    if jax.device_count() < 2:
        pytest.skip("it needs two devices")
    assert [start(checkpoint("qwen3_5"), tensor_parallel_size=2) for _ in range(2)] == [2, 0]


def test_what_a_programs_place_depends_on(folder, monkeypatch):
    def place(facts="a", card="H100"):
        return program_cache.place("lowered", facts, types.SimpleNamespace(device_kind=card))

    places = [place(), place(facts="b"), place(card="L4")]
    assert place() == places[0]
    with jax.default_matmul_precision("bfloat16"):
        places.append(place())
    for module, name in ((program_cache, "SOURCES"), (jax, "__version__")):
        monkeypatch.setattr(module, name, "other")
        places.append(place())
    assert len(set(places)) == 6
    with jax._src.config.enable_compilation_cache(False):
        assert place() is None


def test_a_first_request_compiles_its_programs_side_by_side(checkpoint, monkeypatch):
    def rounds(max_tokens):
        llm, seen = tiny.engine(checkpoint("qwen3_5")), []
        compiler = llm._engine.runner.compiler
        compile = compiler.compile
        monkeypatch.setattr(
            compiler,
            "compile",
            lambda shapes: seen.append(sorted(type(s).__name__.lower() for s in shapes)) or compile(shapes),
        )
        llm.generate(tiny.prompts(5), parity.params(max_tokens))
        return seen

    assert rounds(3) == [["admit", "decode", "prefill", "sample"]]
    assert rounds(1) == [["admit", "prefill", "sample"]]


def test_a_folder_that_the_user_chose_for_jax_is_left_alone(checkpoint, folder):
    (theirs := folder.with_name("notes-cache")).write_text("no compiled program")
    tiny.engine(checkpoint("llama"))
    assert theirs.read_text() == "no compiled program"


def test_a_program_that_has_run_compiles_again_after_its_file_has_gone(tmp_path):
    x = jax.device_put(np.array([2.0, 1.0]), jax.devices("cpu")[0])
    lowered = jax.jit(jax.numpy.sort).lower(x)
    for name in "ab":
        assert executable_cache.compile_and_keep(tmp_path / name, lowered, {})(x).tolist() == [1, 2]
