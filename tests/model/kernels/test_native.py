"""What only the native back end has: its rounding, layout, compiler and first-use check."""

import dataclasses
import logging
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from headrace.engine import OptionError
from headrace.model import backends
from headrace.model.backends import first_use
from headrace.model.backends.native import Cpu, Native
from headrace.model.backends.select import select_backend
from headrace.model.backends.wishes import Host, Wishes
from headrace.model.backends.xla import Xla
from headrace.model.kernels.native import compiler, crew, ffi, isa
from headrace.model.layers.linear import matmul
from headrace.model.weights import int4, matrices
from headrace.model.weights.formats import WeightFormat

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs the CPU as JAX's default device")

NARROW = WeightFormat(jnp.float32, narrow=True)
EMULATED = "neon_i8mm", "neon_dotprod"  # `make test-arm` runs these
ROUNDING = {"bfloat16": True, "int8_activations": True, "int8_head": True}


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def weights(outputs, inputs):
    return jnp.asarray(normal(outputs, inputs).astype(jnp.bfloat16).astype(np.float32))


def product(x, matrix, backend):
    return np.asarray(jax.jit(matmul, static_argnums=2)(x, matrix, backend))


def in_8_bits(values, group):
    groups = np.asarray(values, float).reshape(len(values), -1, group)
    steps = np.abs(groups).max(-1, keepdims=True) / 127
    return (np.round(groups / np.where(steps > 0, steps, 1)) * steps).reshape(values.shape)


@pytest.mark.parametrize("group", int4.GROUP_SIZES)
def test_int4_with_8_bit_activations(native, group):
    """The first output and row have the largest terms that there can be, which must not overflow."""
    backend, x = dataclasses.replace(native, int8_activations=True), normal(13, 256)
    x[0], x[1, :128] = 5, 0
    packed = int4.quantize(weights(70, 256).at[0].set(1), group)
    expected = in_8_bits(x, 32) @ np.asarray(matrices.dequantize(packed), float).T
    np.testing.assert_allclose(product(x, backend.lay_out(packed, NARROW, False), backend), expected, atol=2e-4)


def test_an_8_bit_head(native):
    backend, x, head = dataclasses.replace(native, int8_head=True), normal(5, 192), weights(131, 192).at[3].set(0)
    matrix = backend.lay_out(head, NARROW, True)
    # A weight that lies just between two steps may go either way.
    steps = np.abs(head).reshape(131, -1, 64).max(-1).repeat(64, 1) / 127
    read = product(np.eye(192, dtype="f"), matrix, backend).T
    assert (np.abs(read - head) <= steps * 0.5001).all()
    assert np.isclose(read, in_8_bits(head, 64), atol=1e-6).mean() > 0.99
    np.testing.assert_allclose(product(x, matrix, backend), x.astype(float) @ read.T, atol=1e-4)
    np.testing.assert_allclose(product(x, matrix, native), x.astype(float) @ np.asarray(head).T, atol=1e-4)


def test_an_8_bit_head_multiplies_whole_numbers(native):
    """The first outputs and row have the largest terms that there can be, which must not overflow."""
    backend = dataclasses.replace(native, int8_head=True, int8_activations=True)
    x, head = normal(7, 256), weights(70, 256).at[0].set(1).at[1].set(-1)
    x[0] = -5
    matrix = backend.lay_out(head, NARROW, True)
    read = product(np.eye(256, dtype="f"), matrix, dataclasses.replace(native, int8_head=True))
    np.testing.assert_allclose(product(x, matrix, backend), in_8_bits(x, 32) @ read, atol=2e-4, rtol=1e-6)


def test_pairs_round_the_activations_to_bfloat16(native):
    backend, x, weight = dataclasses.replace(native, bfloat16=True), normal(13, 256), weights(70, 256)
    seen = x.astype(jnp.bfloat16) if native.cpu.isa.has("avx512bf16") else x
    expected = seen.astype(float) @ np.asarray(weight).T
    np.testing.assert_allclose(product(x, backend.lay_out(weight, NARROW, False), backend), expected, atol=1e-4)


def laid_out(backend):
    dense = weights(320, 256)
    yield backend.lay_out(dense, NARROW, False)
    yield backend.lay_out(dense, NARROW, True)
    yield backend.lay_out(int4.quantize(dense, 64), NARROW, False)


def test_a_value_that_is_not_finite_survives_rounding(native):
    backend, x = dataclasses.replace(native, **ROUNDING), normal(4, 256)
    x[0, 3], x[1, 200], x.view(np.uint32)[2, 70] = np.nan, -np.inf, 0xFFFFFFFF
    for matrix in laid_out(backend):
        assert np.isfinite(product(x, matrix, backend)).any(1).tolist() == [False, False, False, True]


@pytest.mark.parametrize("settings", [{}, ROUNDING], ids=["exact", "rounding"])
def test_a_row_has_the_same_bits_among_any_rows_and_threads(native, settings):
    backend, x = dataclasses.replace(native, **settings), normal(110, 256)
    x[7] *= 1e-39  # every thread must treat denormals alike
    alone = dataclasses.replace(backend, cpu=dataclasses.replace(backend.cpu, threads=1))
    crowd = dataclasses.replace(backend, cpu=dataclasses.replace(backend.cpu, threads=11))  # they share panels
    for matrix in laid_out(backend):
        together = product(x, matrix, crowd)
        for count in (1, 13):
            np.testing.assert_array_equal(product(x[7 : 7 + count], matrix, alone), together[7 : 7 + count])


@pytest.fixture
def fastest():
    return Native(cpu=Cpu(isa.choose(), threads=2))


@pytest.mark.parametrize(
    ("architecture", "features", "name"),
    [
        ("x86_64", "avx512f avx512bw avx512dq avx512vl avx512vnni avx512bf16 sse4a", "avx512_bf16"),  # Zen 4
        ("x86_64", "avx512f avx512bw avx512dq avx512vl avx512vnni avx512bf16 avxvnni", "avx512_vnni"),  # a Xeon
        ("x86_64", "avxvnni", "avx_vnni"),
        ("x86_64", "sse4a", "avx2"),
        ("aarch64", "neon lse dotprod i8mm", "neon_i8mm"),
        ("aarch64", "neon lse dotprod", "neon_dotprod"),
        ("aarch64", "neon lse", "neon"),
    ],
)
def test_the_instruction_set_follows_the_processor(monkeypatch, architecture, features, name):
    monkeypatch.setattr(isa, "host_architecture", lambda: architecture)
    monkeypatch.setattr(isa, "host_features", lambda: {*features.split(), *isa._AVX2})
    assert isa.fastest().name == name


def test_every_turn_runs_once_among_many_threads_and_callers(fastest):
    """There are more threads than cores, so helpers are late, asleep and displaced."""

    def count_turns(k, counts):
        for divisor in (1, 7, 100, 3):
            for i in k.parallel(counts.shape[0] // divisor):
                counts[i] += 1

    def repeat(threads):
        cpu = dataclasses.replace(fastest.cpu, threads=threads)
        counts = jnp.zeros(500, jnp.int32)
        step = jax.jit(lambda counts: ffi.call(count_turns, cpu, [], [], [counts])[0])
        for _ in range(200):
            counts = step(counts)
        return counts

    expected = 200 * sum(np.arange(500) < 500 // divisor for divisor in (1, 7, 100, 3))
    with ThreadPoolExecutor() as pool:
        for counts in pool.map(repeat, (2, 9, 16)):
            np.testing.assert_array_equal(counts, expected)


def test_the_layout_gives_back_what_it_was_given(fastest):
    dense, order = weights(1100, 1056), jnp.asarray(np.random.default_rng(0).permutation(1056), jnp.int32)
    for weight, form in (
        (dense, NARROW),
        (dense[:3, :41] / 3, WeightFormat(jnp.float32)),
        (dense.astype(jnp.bfloat16), WeightFormat(jnp.bfloat16)),
        (int4.quantize(dense, 32).replace(order=order), NARROW),
        (int4.quantize(dense[:, :384].astype(jnp.bfloat16), 128), WeightFormat(jnp.bfloat16)),
    ):
        again = fastest.lay_out(weight, form, False).plain()
        jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), again, weight)


@pytest.mark.parametrize("rounded", [False, True])
def test_zero_points_that_a_trainer_has_moved(fastest, rounded):
    backend, packed, x = (
        dataclasses.replace(fastest, int8_activations=rounded),
        int4.quantize(weights(64, 256), 32),
        normal(3, 256),
    )
    packed = packed.replace(zeros=packed.zeros - 8.25)
    matrix = backend.lay_out(packed, NARROW, False)
    jax.tree.map(np.testing.assert_array_equal, matrix.plain(), packed)
    expected = (in_8_bits(x, 32) if rounded else x) @ np.asarray(matrices.dequantize(packed), float).T
    np.testing.assert_allclose(product(x, matrix, backend), expected, atol=2e-4)


def test_the_bounds_check_sees_one_element_too_many(fastest):
    def shifted(k, x, out, *, shift):
        for i in k.parallel(x.shape[0]):
            out[i] = x[i + shift]

    x, cpu = normal(8), dataclasses.replace(fastest.cpu, checked=True)
    for shift in (0, 1, -1):
        jax.block_until_ready(ffi.call(shifted, cpu, [x], [x], shift=shift))
        assert ffi.strayed() == bool(shift)


@pytest.mark.slow
@pytest.mark.parametrize(
    "target",
    [each for each in isa.instruction_sets() if not isa.can_run(each) and each.name not in EMULATED],
    ids=lambda each: each.name,
)
def test_every_kernel_compiles_for_the_other_processors(target, monkeypatch):
    signatures = {}
    monkeypatch.setattr(ffi, "_register", lambda signature, *_: signatures.setdefault(signature, "unused"))
    monkeypatch.setattr(jax, "jit", lambda f, static_argnums=(): jax.make_jaxpr(f, static_argnums))
    for settings in ({}, ROUNDING | {"rounds_tower": True}):
        first_use.examples(Native(cpu=Cpu(target), **settings))
    assert len({signature.kernel for signature in signatures}) == 20
    machine = {"x86_64": 62, "aarch64": 183}[target.architecture]  # as ELF numbers them
    for module in (crew.build(target), *(ffi.build(signature, target) for signature in signatures)):
        assert compiler.machine_code(module, target)[18] == machine


def test_the_offsets_are_those_of_xlas_header(tmp_path):
    if not (c_compiler := shutil.which("cc")):
        pytest.skip("it needs a C compiler")
    lines = ["#include <stddef.h>", '#include "xla/ffi/api/c_api.h"']
    for name, offset in ffi.OFFSETS.items():
        struct, field = name.split(".", 1)
        lines.append(f'_Static_assert(offsetof(struct {struct}, {field}) == {offset}, "{name}");')
    (tmp_path / "offsets.c").write_text("\n".join(lines))
    command = [c_compiler, "-fsyntax-only", "-I", jax.ffi.include_dir(), tmp_path / "offsets.c"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_machine_code_is_kept_and_damage_is_mended(tmp_path, caplog):
    plain, built = isa.instruction_sets()[-1], []

    def load():
        code = compiler.kept(lambda: built.append(1) or crew.build(plain), plain, tmp_path / "code")
        return compiler.load(code, plain)(crew.RUN)

    ffi.hire(Cpu(plain))
    assert (bool(load()), bool(load()), len(built)) == (True, True, 1)
    (tmp_path / "code").write_bytes((tmp_path / "code").read_bytes()[:-9])
    with caplog.at_level(logging.DEBUG, "headrace"):
        assert (bool(load()), bool(load()), len(built)) == (True, True, 2)
    assert caplog.text.count("it is damaged") == 1


def choose(folder, **wishes):
    form = WeightFormat(jnp.float32)
    return select_backend(Wishes(**wishes), jax.devices()[0], first_use._HYBRID, form, Host(4, 1, folder))


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("kill -ILL $$", "crashed .Illegal instruction"),
        ("echo no >&2; exit 1", "status 1: no"),
        ("exec sleep 9", "not end"),
    ],
)
def test_a_check_that_fails_leads_to_xla_with_one_warning(tmp_path, monkeypatch, caplog, script, message):
    child = tmp_path / "python"
    child.write_text(f"#!/bin/sh\n{script}\n")
    child.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(child))
    monkeypatch.setattr(first_use, "DEADLINE", 0.5 if "sleep" in script else 60)
    with caplog.at_level(logging.WARNING):
        assert choose(tmp_path) == Xla()
    assert len(caplog.records) == 1
    with pytest.raises(OptionError, match=message):
        choose(tmp_path, kernels="native")


def test_without_llvmlite(tmp_path, monkeypatch):
    monkeypatch.delattr(backends, "first_use")
    monkeypatch.setitem(sys.modules, first_use.__name__, None)
    assert choose(tmp_path) == Xla()
    with pytest.raises(OptionError, match="llvmlite"):
        choose(tmp_path, kernels="native")


def test_a_pass_is_remembered_for_one_instruction_set(tmp_path, monkeypatch):
    checks = []
    monkeypatch.setattr(first_use, "_check_in_child", lambda: checks.append(1))
    assert choose(tmp_path).cpu == choose(tmp_path, kernels="native").cpu == Cpu(isa.choose(), threads=4)
    monkeypatch.setenv(isa.VARIABLE, "plain")
    assert (choose(tmp_path, num_threads=3).cpu, len(checks)) == (Cpu(isa.instruction_sets()[-1], threads=3), 2)
    monkeypatch.setenv(isa.VARIABLE, "amx")
    with pytest.raises(OptionError, match="use one of"):
        choose(tmp_path)


@pytest.mark.slow
def test_the_check_catches_a_wrong_kernel(fastest, monkeypatch):
    right = Native.logsumexp
    monkeypatch.setattr(Native, "logsumexp", lambda self, x: right(self, x) + 0.01)
    assert "differ" in first_use.check(fastest.cpu)
