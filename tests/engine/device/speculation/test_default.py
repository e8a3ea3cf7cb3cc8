"""The drafts that an engine has without being asked."""

import logging
import threading

import jax
import parity
import pytest
import tiny
from headrace.engine import LLM, OptionError, SamplingParams
from headrace.engine.device import compiler
from headrace.engine.device.speculation import tuner
from headrace.engine.device.speculation.mtp import Mtp
from headrace.engine.device.speculation.ngram import Ngram, look_up
from headrace.engine.device.speculation.speculate import Speculate

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="drafts are the default on a CPU alone")


def drafter_of(folder, **options):
    return type(LLM(folder, **tiny.OPTIONS | options)._engine.layout.models.drafter)


def test_the_draft_head_if_there_is_one_and_else_lookup(checkpoint, tmp_path):
    headed = tiny.write(tmp_path, "qwen3_5", mtp_num_hidden_layers=1)
    assert (drafter_of(headed), drafter_of(checkpoint("llama"))) == (Mtp, Ngram)
    assert drafter_of(headed, random_weights=True) is Ngram
    assert drafter_of(headed, kernels="xla", enable_drafts=True) is Mtp
    for options in ({"enable_drafts": False}, {"kernels": "xla"}):
        assert drafter_of(headed, **options) is type(None)
    with pytest.raises(OptionError, match="needs enable_drafts"):
        drafter_of(headed, enable_drafts=False, speculative_config={"method": "ngram"})


def test_a_damaged_draft_head_is_left_out(tmp_path, caplog):
    folder = tiny.write(tmp_path, "qwen3_5", mtp_num_hidden_layers=1)
    tiny.save(folder, {name: value for name, value in tiny.load(folder).items() if name != "mtp.fc.weight"})
    with caplog.at_level(logging.WARNING):
        assert drafter_of(folder) is Ngram
    assert "mtp.fc.weight" in caplog.text


def test_a_draft_head_never_widens_the_models_weights(tmp_path):
    folder = tiny.write(tmp_path, "qwen3_5", mtp_num_hidden_layers=1)
    narrow = {name: value.astype(jax.numpy.bfloat16) for name, value in tiny.load(folder).items()}
    tiny.save(folder, narrow | {"mtp.fc.weight": narrow["mtp.fc.weight"].astype("float32")})
    assert LLM(folder, **tiny.OPTIONS | {"dtype": "auto"})._engine.weights.form.narrow


def test_drafts_cost_no_context(checkpoint):
    folder = checkpoint("llama")
    size = 16 * tiny.engine(folder)._engine.layout.page_bytes
    for max_len in (256, None):
        llm = LLM(folder, **tiny.OPTIONS | {"kv_cache_memory_bytes": size, "max_model_len": max_len})
        assert (llm.max_model_len, llm._engine.layout.models.drafter) == (256, None)
    assert drafter_of(folder, kv_cache_memory_bytes=size, max_model_len=None, enable_drafts=True) is Ngram


@pytest.mark.slow
def test_no_reply_waits_for_the_program_that_checks_drafts(checkpoint, monkeypatch):
    folder, build = checkpoint("llama"), compiler.Compiler._build
    begun, may_end = threading.Event(), threading.Event()
    monkeypatch.setattr(compiler.Compiler, "_build", lambda *args: (begun.set(), may_end.wait(), build(*args))[-1])
    monkeypatch.setattr(tuner, "_CLEAR_GAIN", 0)  # so that no time decides
    llm = LLM(folder, **tiny.OPTIONS)
    repeating = SamplingParams(temperature=0, max_tokens=60, logit_bias={7: 100}, logprobs=1)
    try:
        llm.generate([[1, 2]], parity.params(60, temperature=2, seed=0))
        assert not begun.is_set()  # nothing has repeated
        (first,) = llm.generate([[1, 2]], repeating)
        assert begun.wait(60)
        assert llm.stats().draft_tokens == 0
        assert not any(isinstance(program, Speculate) for program in llm._engine.runner.compiler.compiled)
    finally:
        may_end.set()
    llm._engine.runner.compiler.rest(wait=True)
    (second,) = llm.generate([[1, 2]], repeating)
    assert second.outputs == first.outputs
    assert llm.stats().accepted_tokens > 30


@pytest.mark.parametrize(
    ("text", "shortest", "found"),
    [
        ("abXcabYab", 2, "X"),
        ("abXcabYcab", 2, "Y"),
        ("abXb", 2, None),
        ("abXb", 1, "X"),
        ("a", 1, None),
        ("aaa", 2, "a"),
        ("123456789X0123456789Y0123456789", 6, "X"),
    ],
)
def test_lookup_on_the_host(text, shortest, found):
    assert look_up(list(text.encode()), shortest) == (found and ord(found))
