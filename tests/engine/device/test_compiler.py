"""Compiling beside a job, which a GPU's engine does."""

import threading

import parity
import pytest
import tiny
from headrace.engine.device.compiler import Compiler
from headrace.engine.device.programs.decode import Decode
from oracle import Oracle


@pytest.fixture
def ahead(checkpoint):
    llm = tiny.engine(checkpoint("qwen3_5"))
    llm._engine.loop.compiles_ahead = True
    return llm


@pytest.mark.parametrize("background_fails", [False, True])
def test_a_job_that_drains_compiles_its_smaller_steps_in_the_background(
    ahead, checkpoint, monkeypatch, background_fails
):
    prepare, foreground = Compiler._prepare, []

    def noted(self, shape):
        if threading.current_thread() is threading.main_thread():
            foreground.append(shape)
        elif background_fails:
            raise MemoryError
        return prepare(self, shape)

    monkeypatch.setattr(Compiler, "_prepare", noted)
    for index, (prompt, length) in enumerate(zip(tiny.prompts(3, 3, 3), (30, 20, 14), strict=True)):
        ahead.add_request(str(index), prompt, parity.params(length))
    outputs = ahead.step()
    first = list(foreground)
    for future in ahead._engine.runner.compiler._foreseen.values():
        future.exception()  # as if the job were long
    while ahead.has_unfinished_requests():
        outputs += ahead.step()
    assert Decode(4) in first
    assert foreground[len(first) :] == [Decode(2), Decode(1)] * background_fails
    gaps = [parity.worst_gap(output, Oracle(checkpoint("qwen3_5"))) for output in outputs if output.finished]
    assert [gap < parity.TOLERANCE for gap in gaps] == [True] * 3


def test_what_has_not_begun_is_dropped_when_the_job_ends(ahead, monkeypatch):
    built, release = [], threading.Event()
    monkeypatch.setattr(Compiler, "_build", lambda self, shape: built.append(shape) or release.wait())
    try:
        for index, prompt in enumerate(tiny.prompts(*[30] * 20)):
            ahead.add_request(str(index), prompt, parity.params(50))
        ahead.step()
        assert len(ahead._engine.runner.compiler._foreseen) > 2
        ahead.abort(map(str, range(20)))
    finally:
        release.set()
    ahead.close()
    assert len(built) <= 2
