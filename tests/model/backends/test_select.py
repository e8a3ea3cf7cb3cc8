"""The choice of kernels for a card, and the check before their first use."""

import dataclasses
import functools
import logging
import types
import typing

import faults
import jax
import jax.numpy as jnp
import pytest
import qwen
import tiny
from headrace.engine import OptionError
from headrace.engine.common.engine_options import EngineOptions
from headrace.model.backends import card_checks, card_examples, cards
from headrace.model.backends.card_checks import Check
from headrace.model.backends.pallas import Pallas
from headrace.model.backends.select import select_backend
from headrace.model.backends.verdicts import Verdict
from headrace.model.backends.wishes import Host, Wishes
from headrace.model.backends.xla import Xla
from headrace.model.base import child
from headrace.model.config.families import REFERENCE_SETTINGS, parse_config
from headrace.model.kernels.pallas import Card, tilings
from headrace.model.kernels.pallas.tuning import Tuning
from headrace.model.weights.building import abstract_params
from headrace.model.weights.formats import WeightFormat

REFERENCE = parse_config(REFERENCE_SETTINGS)
SMALL = parse_config(
    tiny.CONFIGS["qwen3_5_moe"] | tiny.WIDE_HEADS | {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
)
INT4 = WeightFormat(jnp.bfloat16, int4=True)
EVERYTHING = tuple(cards.KERNELS)


@pytest.mark.slow
def test_the_first_use_checks_pass(pallas):
    checks = cards.checks(
        pallas, SMALL if pallas.card.interpret else parse_config(qwen.CONFIGS["Qwen3.5-35B-A3B"]), INT4
    )
    assert {check.kernel for check in checks} == {*EVERYTHING, cards.LOOPS}
    assert {check.name: problem for check in checks if (problem := card_checks.run(check).problem)} == {}


def test_the_checks_run_every_tiling_of_a_model(monkeypatch):
    """Traced, and not run. A step's rows may be any number, such as a `max_num_seqs` of 24."""
    backend, chosen = Pallas(kernels=("int4_matmul",), int8_head=True), set()
    config = dataclasses.replace(REFERENCE, vocab_size=1024, layers=REFERENCE.layers[2:4])

    def note(x, weight, card, gated=False):
        chosen.add(tilings.product_of(len(x), weight, gated))
        return jnp.zeros((len(x), weight.shape[0] // 2) if gated else (1, len(x), weight.shape[0]))

    monkeypatch.setattr("headrace.model.kernels.pallas.int4_matmul.partial_sums", note)
    monkeypatch.setattr("headrace.model.kernels.pallas.int4_matmul.swiglu", lambda *a: note(*a[:3], gated=True))
    for check in cards.checks(backend, config, INT4):
        function, inputs = check.example(check.backend, 0)
        jax.eval_shape(function, *inputs)
    checked = set(chosen)
    chosen.clear()

    def multiply(params, rows):
        for layer in params.layers:
            backend.swiglu(jnp.zeros((rows, 2560)), layer.gate_up.weight)
        weights = [layer.mixer.out.weight for layer in params.layers] + [params.layers[0].down.weight]
        for weight in [
            *weights,
            params.layers[0].mixer.qkvz.weight,
            params.layers[1].mixer.qkv.weight,
            params.embedding,
        ]:
            backend.partial_sums(jnp.zeros((rows, weight.shape[1]), jnp.bfloat16), weight, jnp.float32)

    for rows in (1, 9, 24, 33, 100, 129, 256, 300):
        jax.eval_shape(
            lambda params, rows=rows: multiply(params, rows), abstract_params(config, INT4, 1, backend.lay_out)
        )
    assert chosen == checked
    assert len(checked) == 5 * 6 + 3


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["attention", "delta_step", "delta_scan"])
def test_the_checks_reach_the_end_of_a_large_pool(kernel, monkeypatch):
    seen = []

    def mix(self, p, pool, partials, x, context):
        used = context.batch.pages if kernel == "attention" else context.batch.slots
        seen.append((len(jax.tree.leaves(pool)[0]), int(used.max())))
        return pool, x

    monkeypatch.setattr(Xla, "attention" if kernel == "attention" else "deltanet", mix)
    for _, example in getattr(card_examples, kernel)(abstract_params(SMALL, INT4), Card()):
        function, inputs = example(Xla(), 50 << 20)
        function(*inputs)
    assert seen
    assert all(entries > 1000 and last == entries - 1 for entries, last in seen)


@pytest.mark.parametrize(
    ("example", "problem"),
    [
        (faults.wrong, "differ from the reference's by 0.1"),
        (faults.not_a_number, "without bound"),
        (faults.raises, "ZeroDivisionError"),
    ],
)
def test_what_a_check_catches(example, problem):
    verdict = card_checks.run(Check("add_norm", "", example, Pallas(kernels=())))
    assert (problem in verdict.problem, verdict.lasting) == (True, True)


def test_the_check_of_loops_calls_each_kernel_of_a_decode_step(monkeypatch):
    """Traced, and not run."""
    launched = set()

    def note(name):
        operation = getattr(Xla, name)
        monkeypatch.setattr(Pallas, name, lambda *args, **more: launched.add(name) or operation(*args, **more))

    operations = {"partial_sums", "swiglu", "experts", "add_norm", "attention", "deltanet"}
    for name in operations:
        note(name)
    (check,) = cards.loop_checks(Pallas(kernels=EVERYTHING), SMALL, INT4)
    function, inputs = check.example(check.backend, 0)
    outside = {equation.primitive.name for equation in jax.make_jaxpr(function)(*inputs).eqns}
    assert (launched, check.backend.kernels) == (operations, EVERYTHING)
    assert "dot_general" not in outside


def test_checks_with_large_pools_do_not_crowd_the_card():
    (plain, many), (pooled, few) = card_checks.rounds(cards.checks(Pallas(kernels=EVERYTHING[:5]), REFERENCE, INT4), 8)
    assert ({check.kernel for check in plain}, many) == ({"int4_matmul", "add_norm", cards.LOOPS}, 8)
    assert ({check.kernel for check in pooled}, few) == ({"attention", "delta_step", "delta_scan"}, 2)


@pytest.mark.slow
def test_a_crash_and_a_hang_cost_one_warning_and_those_kernels_alone(pallas, monkeypatch, caplog, tmp_path):
    planted = {"add_norm": faults.right, "delta_step": faults.aborts, "delta_scan": faults.hangs}
    for name, example in planted.items():
        faults.plant(monkeypatch, name, example)
    job = card_checks.job
    monkeypatch.setenv(cards.INTERPRET, "1")

    def impatient(check, site):
        hang = 1 if "scan" in check.name else 0
        return job(check, site)._replace(call=functools.partial(card_checks.run, check, hang=hang))

    monkeypatch.setattr(card_checks, "job", impatient)

    def start(choice="auto"):
        wishes = Wishes(choice, disabled_kernels=["attention", "experts"], tuning=Tuning(loops="no_graphs"))
        return cards.select(wishes, jax.devices()[0], SMALL, WeightFormat(jnp.bfloat16), Host(3, 1, tmp_path))

    with caplog.at_level(logging.WARNING):
        assert start().kernels == ("add_norm",)
    (warning,) = caplog.messages
    assert "delta_step can't run: its check with planted crashed (Aborted)" in warning
    assert "delta_scan can't run: its check with planted hung" in warning

    monkeypatch.setattr(child, "_Child", None)  # the next start makes no check
    assert start().kernels == ("add_norm",)
    (remembered,) = tmp_path.glob("delta_step-*")
    with pytest.raises(OptionError, match=f"delete {remembered} to try again"):
        start("pallas")


def card(capability):
    client = types.SimpleNamespace(platform_version="1")
    sizes = {"core_count": 132, "shared_memory_per_block_optin": 232_448, "local_hardware_id": 0}
    return types.SimpleNamespace(
        platform="gpu", compute_capability=capability, device_kind=capability, client=client, **sizes
    )


@pytest.fixture
def choose(monkeypatch, tmp_path):
    """Its `checked` lists the checks that ran, and its `endings` says how they end, by the start of their names."""

    def run_all(jobs, at_once):
        for job in jobs:
            select.checked.append(job.name)
            planned = [ending for start, ending in select.endings.items() if job.name.startswith(start)]
            yield job, planned[0] if planned else child.Ending("returned", Verdict())

    def select(choice="auto", target="9.0", form=INT4, **wishes):
        target = card(target) if isinstance(target, str) else target
        return select_backend(Wishes(choice, **wishes), target, SMALL, form, Host(4, 1, tmp_path))

    select.checked, select.endings = [], {}
    monkeypatch.setattr(child, "run_all", run_all)
    monkeypatch.setattr(jax, "__version_info__", (0, 12, 1))
    return select


def test_selection(choose, caplog, monkeypatch):
    cpu = jax.devices("cpu")[0]
    with caplog.at_level(logging.WARNING):
        assert choose() == choose("pallas") == Pallas(kernels=EVERYTHING)
        assert len(choose.checked) == len(set(choose.checked))
        assert (choose("xla"), choose("xla", cpu)) == (Xla(gpu=True), Xla())
        features = {each: choose("pallas", each).card[:2] for each in ("8.6", "10.0", "12.0")}
        assert features == {"8.6": (False, False), "10.0": (True, False), "12.0": (True, False)}
        assert not caplog.records
        assert choose("auto", "7.5") == Xla(gpu=True)
        assert len(caplog.records) == 1
    for target in (cpu, "7.5"):
        with pytest.raises(OptionError, match="Hopper"):
            choose("pallas", target)
    with pytest.raises(OptionError, match="needs a CPU"):
        choose("native")
    with pytest.raises(OptionError, match="bfloat16"):
        choose("pallas", form=WeightFormat(jnp.float32))
    for version, capability, needed in (((0, 10, 2), "9.0", "0.11.2"), ((0, 11, 2), "12.0", "0.12.1")):
        monkeypatch.setattr(jax, "__version_info__", version)
        with pytest.raises(OptionError, match=f"need JAX {needed}"):
            choose("pallas", capability)


def test_each_kernel_can_be_turned_off(choose, caplog):
    (names,) = typing.get_args(EngineOptions.model_fields["disabled_kernels"].annotation)
    assert set(typing.get_args(names)) == set(EVERYTHING)
    with caplog.at_level(logging.WARNING):
        for name in EVERYTHING:
            assert set(EVERYTHING) - set(choose("pallas", disabled_kernels=[name]).kernels) == {name}
        assert choose(disabled_kernels=EVERYTHING) == Xla(gpu=True)
    assert not caplog.records


def test_when_the_head_has_8_bits(choose):
    dense, packed = WeightFormat(jnp.bfloat16), dataclasses.replace(INT4, quantize_head=True)
    assert choose(form=dense, int8_head=True).int8_head
    unwanted = {"int8_head": False}, {"disabled_kernels": ["int4_matmul"]}, {"tuning": Tuning(most_int8_head_rows=0)}
    measured = {"tuning": Tuning(int8_head=True)}
    assert (choose().int8_head, choose(**measured).int8_head) == (False, True)
    assert not any(choose(**measured | wishes).int8_head for wishes in ({"form": dense}, {"form": packed}, *unwanted))
    for wishes in unwanted[1:]:
        with pytest.raises(OptionError, match="int8_head needs the int4_matmul kernel"):
            choose(int8_head=True, **wishes)


@pytest.mark.parametrize("wishes", [{"disabled_kernels": ["attention"]}, {"tuning": Tuning()}])
def test_options_of_the_pallas_kernels_are_refused_elsewhere(choose, wishes):
    for choice, target in (("xla", "9.0"), ("auto", jax.devices("cpu")[0])):
        with pytest.raises(OptionError, match=f"{next(iter(wishes))} applies to a GPU's Pallas kernels"):
            choose(choice, target, **wishes)


def test_a_new_tuning_checks_only_what_it_changes(choose):
    choose()
    choose.checked.clear()
    assert choose(tuning=Tuning(loops="graph", attention_blocks=4)).loops == "graph"
    assert {name.split(":")[0] for name in choose.checked} == {"attention", cards.LOOPS}


def test_where_cuda_graphs_fail_they_are_turned_off(choose, caplog):
    choose.endings[cards.LOOPS] = child.Ending("crashed", problem="crashed (Aborted)")
    with caplog.at_level(logging.WARNING):
        assert choose("pallas") == Pallas(kernels=EVERYTHING, loops="no_graphs")
    (warning,) = caplog.messages
    assert "without CUDA graphs" in warning


def test_graphs_that_fail_are_turned_off_for_xlas_code_too(choose, caplog):
    choose.endings[""] = child.Ending("crashed", problem="crashed (Aborted)")
    with caplog.at_level(logging.WARNING):
        assert choose() == Xla(gpu=True, loops="no_graphs")
    assert "without CUDA graphs" in caplog.text


@pytest.mark.parametrize("how", ["lost", "timed out"])
def test_a_check_that_could_not_be_made_is_tried_alone_and_not_remembered(choose, how):
    choose.endings["add_norm"] = child.Ending(how, problem="did not end")
    assert "add_norm" not in choose().kernels
    assert choose.checked.count("add_norm: rows of 64") == 2
    choose.endings.clear()
    assert choose().kernels == EVERYTHING


def test_heads_that_the_attention_kernel_lacks_are_named(pallas, monkeypatch, caplog, tmp_path):
    monkeypatch.setenv(cards.INTERPRET, "1")
    monkeypatch.setattr(card_checks, "problems", lambda *_, **__: {})
    config = parse_config(tiny.CONFIGS["gemma4"] | {"head_dim": 256, "global_head_dim": 512})
    backend = cards.select(Wishes("auto"), jax.devices()[0], config, WeightFormat(jnp.bfloat16), Host(1, 1, tmp_path))
    assert "attention" in backend.kernels
    assert "attention with heads of 512 can't run" in caplog.text
