import asyncio
import contextlib
import gc

import pytest
import tiny
from headrace.engine import AsyncLLM, HeadraceError, RequestError, RequestOutputKind, SamplingParams
from serving import wait_until

SHORT = SamplingParams(seed=0, max_tokens=20, ignore_eos=True)
LONG = SHORT.clone(max_tokens=250, bad_words=["xy"])  # which makes it take one token a call


@pytest.fixture
def engine(llm):
    with contextlib.closing(AsyncLLM.from_llm(llm)) as engine:
        yield engine


async def collect(outputs):
    return [output async for output in outputs]


def test_every_kind_of_output_joins_up_to_generates(engine, llm):
    expected = llm.generate("ab", SHORT)[0].outputs[0].token_ids

    async def run():
        requests = (engine.generate("ab", SHORT.clone(output_kind=kind), kind.name) for kind in RequestOutputKind)
        return await asyncio.gather(*map(collect, requests))

    for _ in range(2):  # each with an event loop of its own
        cumulative, pieces, (final,) = asyncio.run(run())
        assert cumulative[-1].outputs[0].token_ids == final.outputs[0].token_ids == expected
        assert [token for piece in pieces for token in piece.outputs[0].token_ids] == expected
        assert len(pieces) > 1
        assert (final.request_id, final.finished) == ("FINAL_ONLY", True)


@pytest.mark.parametrize("how", ["cancel", "close", "drop", "abort"])
def test_a_request_that_is_given_up_frees_its_pages(engine, llm, how):
    async def run():
        before = llm._engine.loop.generated_tokens
        outputs = engine.generate("ab", LONG, "id")
        await anext(outputs)
        assert engine.stats().cache_usage > 0
        if how == "cancel":
            task = asyncio.ensure_future(collect(outputs))
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
        elif how == "close":
            await outputs.aclose()
        elif how == "drop":
            del outputs
        else:
            await engine.abort(["id", "unknown"])
            assert (await collect(outputs))[-1].outputs[0].finish_reason == "abort"
        await asyncio.to_thread(wait_until, lambda: engine.stats().cache_usage == 0)
        assert llm._engine.loop.generated_tokens - before < 250
        assert await collect(engine.generate("ab", SHORT, "id"))

    asyncio.run(run())


def test_refusals_and_a_failed_step_leave_it_working(engine, llm, monkeypatch):
    async def run():
        with pytest.raises(RequestError, match="empty"):
            await collect(engine.generate(""))
        first = engine.generate("a", LONG, "same")
        await anext(first)
        with pytest.raises(RequestError, match="request_id"):
            await collect(engine.generate("a", SHORT, "same"))
        with monkeypatch.context() as patch:
            patch.setattr(llm._engine.runner, "launch", lambda call: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                await collect(first)
        return await collect(engine.generate("a", SHORT)), await engine.embed(["a", "b"])

    outputs, embeddings = asyncio.run(run())
    assert outputs[-1].finished
    assert [each.outputs for each in embeddings] == [each.outputs for each in llm.embed(["a", "b"])]


def test_a_swap_and_closing_reach_the_requests_that_run(checkpoint):
    async def run():
        async with AsyncLLM(checkpoint("qwen3_5"), **tiny.OPTIONS) as engine:
            outputs = engine.generate("a", LONG)
            await anext(outputs)
            await engine.update_weights(
                {"norm.weight": tiny.load(checkpoint("qwen3_5"))["model.norm.weight"]}, partial=True
            )
            assert engine.stats().recomputed_tokens or engine.stats().waiting
            with pytest.raises(HeadraceError, match="no weight"):
                await engine.update_weights({"a": 1})
        for unfinished in (outputs, engine.generate("a")):
            with pytest.raises(HeadraceError, match="closed"):
                await collect(unfinished)

    asyncio.run(run())


def test_an_id_is_free_once_its_request_has_ended(engine):
    async def run():
        final = SHORT.clone(output_kind=RequestOutputKind.FINAL_ONLY)
        finished, aborted, last = (engine.generate("a", params, "id") for params in (final, LONG, final))
        await anext(finished)
        await anext(aborted)
        await engine.abort("id")
        return await anext(last)

    assert asyncio.run(run()).outputs[0].finish_reason == "length"


def test_dropping_it_ends_its_thread(llm):
    thread = AsyncLLM.from_llm(llm)._worker._thread
    gc.collect()
    thread.join(60)
    assert not thread.is_alive()
