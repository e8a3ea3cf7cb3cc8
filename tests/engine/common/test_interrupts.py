"""Signals, forks, and scripts that reach for vLLM's internals."""

import multiprocessing
import signal

import pytest
import tiny
from headrace.engine import AsyncLLM, HeadraceError, SamplingParams
from headrace.engine.device.runner import Runner
from headrace.engine.text import grammar


@pytest.fixture
def exits_on_sigterm():
    def leave(*_):
        raise SystemExit(143)

    before = signal.signal(signal.SIGTERM, leave)
    yield
    signal.signal(signal.SIGTERM, before)


@pytest.mark.usefixtures("exits_on_sigterm")
@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
@pytest.mark.parametrize("call", [0, 1], ids=["compiling", "masking"])
def test_a_signal_in_a_grammars_callback_stops_the_call_and_loses_nothing(llm, monkeypatch, number, error, call):
    pattern = f"one {number} {call}[ab] two"
    params = SamplingParams(temperature=0, structured_outputs={"regex": pattern})
    llm.generate("a", SamplingParams(max_tokens=1, structured_outputs={"regex": "a"}))
    spell = grammar._Pieces.__call__
    signals = [number]

    def interrupted(pieces, data):
        if signals and (b"one", b"two")[call] in data:
            signal.raise_signal(signals.pop())
        return spell(pieces, data)

    monkeypatch.setattr(grammar._Pieces, "__call__", interrupted)
    outputs = []

    def finish():
        if not llm.has_unfinished_requests():
            llm.add_request("r", "a", params)
        while llm.has_unfinished_requests():
            outputs.extend(llm.step())

    with pytest.raises(error):
        finish()
    finish()
    assert (outputs[-1].outputs[0].finish_reason, outputs[-1].outputs[0].text[-4:]) == ("stop", " two")


def test_ctrl_c_is_never_another_error(llm, monkeypatch):
    def as_jax_does(*_):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise ValueError("Exception raised while checking equality of metadata fields of pytree") from None

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Runner, "launch", as_jax_does)
        llm.generate("a", SamplingParams(max_tokens=2))
    assert llm.generate("a", SamplingParams(max_tokens=2))[0].finished


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_to_use_spawn(llm, checkpoint):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def child():
        for call in (
            lambda: llm.generate("a"),
            lambda: llm.score("a", "b"),
            lambda: tiny.engine(checkpoint("qwen3_5")),
        ):
            try:
                call()
            except HeadraceError as error:
                theirs.send(str(error))

    process = context.Process(target=child)
    process.start()
    try:
        assert all(ours.poll(30) and "spawn" in ours.recv() for _ in range(3))
    finally:
        process.kill()
    assert llm.generate("a", SamplingParams(max_tokens=1))[0].finished


def test_reaching_for_vllms_engine_is_logged(llm, caplog):
    served = AsyncLLM.from_llm(llm)
    assert not any((hasattr(llm, "llm_engine"), hasattr(served, "collective_rpc"), hasattr(llm, "other")))
    assert ["update_weights" in record.message for record in caplog.records] == [True, True]
    served.close()
