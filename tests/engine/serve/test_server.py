"""A real server on loopback, through the official client."""

import concurrent.futures
import contextlib
import gc
import json
import random
import socket
import threading
import time

import openai
import pydantic
import pytest
import tiny
from headrace.engine import SamplingParams
from headrace.engine.core.request import Request
from headrace.engine.core.worker import Ticket, Worker
from headrace.scripts.main import main
from prometheus_client.parser import text_string_to_metric_families
from serving import Served, wait_until

HI = [{"role": "user", "content": "hi"}]
CHAT = {"model": "tiny", "messages": HI, "temperature": 0, "max_tokens": 9}
LONG = {"prompt": "a", "max_tokens": 250, "ignore_eos": True, "stream": True}
CITY = {"$defs": {"city": {"enum": ["Oslo"]}}, "properties": {"city": {"$ref": "#/$defs/city"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": CITY | {"additionalProperties": False}}}]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tiny.write(tmp_path_factory.mktemp("served"), "qwen3_5")
    template = "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}" + tiny.TEMPLATE
    (folder / "chat_template.jinja").write_text(template)
    return tiny.engine(folder)


@pytest.fixture
def served(engine):
    with contextlib.closing(Served(engine, max_queue=4)) as served:
        yield served
        wait_until(served.idle)


@pytest.fixture
def gate(engine, monkeypatch):
    """The engine takes a step only when one is released, or once the gate is open."""
    steps, step = threading.Semaphore(0), engine._engine.loop.step
    steps.open = lambda: steps.release(10**6)
    monkeypatch.setattr(engine._engine.loop, "step", lambda: steps.acquire(timeout=60) and step())
    yield steps
    steps.open()


def test_chat_whole_and_streamed(served, engine):
    settings = {"n": 2, "seed": 1, "temperature": 1, "logprobs": True, "top_logprobs": 2}
    (expected,) = engine.chat(HI, SamplingParams(n=2, seed=1, max_tokens=9, logprobs=2))
    whole = served.client.chat.completions.create(**CHAT | settings)
    *chunks, last = served.client.chat.completions.create(
        **CHAT | settings, stream=True, stream_options={"include_usage": True}
    )
    for output, choice in zip(expected.outputs, whole.choices, strict=True):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == output.index]
        assert choice.message.content == "".join(piece.delta.content for piece in own) == output.text
        assert (own[0].delta.role, own[-1].finish_reason, choice.finish_reason) == (
            "assistant",
            *[output.finish_reason] * 2,
        )
        for entries in (choice.logprobs.content, [entry for piece in own[1:] for entry in piece.logprobs.content]):
            assert sum(entry.logprob for entry in entries) == pytest.approx(output.cumulative_logprob, abs=1e-3)
            assert {len(entry.top_logprobs) for entry in entries} == {2}
    counts = len(expected.prompt_token_ids), sum(len(output.token_ids) for output in expected.outputs)
    assert [(u.prompt_tokens, u.completion_tokens) for u in (whole.usage, last.usage)] == [counts] * 2


def test_completions_whole_streamed_and_echoed(served, engine):
    body = {"model": "tiny", "prompt": ["ab", "cde"], "temperature": 0, "logprobs": 1}
    expected = [
        r.outputs[0].text for r in engine.generate(body["prompt"], SamplingParams(temperature=0, max_tokens=16))
    ]
    whole, chunks = (
        served.client.completions.create(**body),
        list(served.client.completions.create(**body, stream=True)),
    )
    for index, choice in enumerate(whole.choices):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert choice.text == "".join(piece.text for piece in own) == expected[index]
        assert [offset for piece in own for offset in piece.logprobs.text_offset] == choice.logprobs.text_offset
    (echoed,) = served.client.completions.create(**body | {"prompt": "abc"}, echo=True, max_tokens=0).choices
    assert (echoed.text, echoed.logprobs.token_logprobs[0]) == ("abc", None)
    assert echoed.logprobs.token_logprobs[1:] == pytest.approx(engine.score("a", "bc")[0].token_logprobs, abs=1e-3)


def test_reasoning_and_a_response_format(served):
    class Answer(pydantic.BaseModel):
        sure: bool

    thinking = {"enable_thinking": True, "thinking_token_budget": 3}
    body = CHAT | {"max_tokens": 40, "logit_bias": {"65": 100}, "extra_body": thinking, "response_format": Answer}
    message = served.client.chat.completions.parse(**body).choices[0].message
    assert (message.reasoning, type(message.parsed)) == ("AAA", Answer)
    with served.client.chat.completions.stream(**body) as stream:
        streamed = stream.get_final_completion().choices[0].message
    assert (streamed.reasoning, streamed.parsed) == ("AAA", message.parsed)


@pytest.mark.parametrize(
    ("choice", "script"),
    [
        ("auto", '<tool_call>\n{"name": "f", "arguments": {"city": "Oslo"}}\n</tool_call>'),
        ("auto", "<tool_call>\n<function=f>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"),
        ("required", None),
        ({"type": "function", "function": {"name": "f"}}, None),
    ],
)
def test_tool_calls(served, engine, monkeypatch, choice, script):
    if script:  # random weights call no tool unless they are made to say so
        prepare = engine._engine.preparer.prepare

        def scripted(prompt, params, *rest, **more):
            return prepare(prompt, params.clone(structured_outputs={"choice": [script]}), *rest, **more)

        monkeypatch.setattr(engine._engine.preparer, "prepare", scripted)
    body = CHAT | {"max_tokens": 99, "tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
    body["logit_bias"] = {str(tiny.THINK): -100}
    with served.client.chat.completions.stream(**body) as stream:
        replies = stream.get_final_completion(), served.client.chat.completions.create(**body)
    for reply in replies:
        (call,), ending = reply.choices[0].message.tool_calls, reply.choices[0].finish_reason
        assert (call.function.name, json.loads(call.function.arguments), ending) == (
            "f",
            {"city": "Oslo"},
            "tool_calls",
        )
        assert not reply.choices[0].message.content
    history = [*HI, reply.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "cold"}]
    assert served.client.chat.completions.create(**CHAT | {"messages": history}).choices


def test_models_health_metrics_and_the_key(served):
    assert [model.id for model in served.client.models.list()] == [served.client.models.retrieve("tiny").id] == ["tiny"]
    paths = ("/health", "/metrics", "/v1/models", "/v1/completions", "/docs", "/health/../metrics")
    assert [served.get(path, key="kéy")[0] for path in paths] == [200, 401, 401, 401, 401, 401]
    with pytest.raises(openai.AuthenticationError):
        served.client.with_options(api_key="other").chat.completions.create(**CHAT)

    def metrics():
        return {s.name: s.value for f in text_string_to_metric_families(served.get("/metrics")[1]) for s in f.samples}

    before, usage, after = metrics(), served.client.chat.completions.create(**CHAT).usage, metrics()
    names = ("prompt_tokens_total", "generation_tokens_total", "time_to_first_token_seconds_count")
    assert [after[f"headrace:{n}"] - before[f"headrace:{n}"] for n in names] == [
        usage.prompt_tokens,
        usage.completion_tokens,
        1,
    ]


BAD = [
    (b"{", 400, "not valid JSON"),
    (b"\xff\xfe\xfd", 400, "can't read the body"),
    (b"[" * 100_000, 400, "nested deeper"),
    (b"[]", 400, "JSON object"),
    (CHAT | {"model": "/etc"}, 404, "no model '/etc'"),
    (CHAT | {"chat_template": "{{ 1 }}"}, 400, "chat_template"),
    (CHAT | {"n": 129, "temperature": 1}, 400, "limit of 128"),
    (CHAT | {"stop": ["x"] * 65}, 400, "at most 64"),
    (CHAT | {"stream": "yes"}, 400, "true or false"),
    (CHAT | {"stream_options": {"include_usage": True}}, 400, "needs stream"),
    (CHAT | {"tool_choice": "required"}, 400, "tool_choice"),
    (CHAT | {"tools": [1]}, 400, "a tool is"),
    (CHAT | {"messages": [{"role": "user", "content": "\ud800"}]}, 400, "surrogate"),
    (CHAT | {"messages": [{"role": "user", "content": "x" * 300}], "stream": True}, 400, "no room"),
]


def test_errors_have_openais_shape(served):
    cases = [(served.get("/v1/chat/completions", body), status, message) for body, status, message in BAD]
    cases.append((served.get("/v1/completions", b"", **{"Content-Length": str(1 << 30)}), 413, "16 MiB"))
    cases += [(served.get("/v1/rerank", b"{}"), 404, "rerank"), (served.get("/v1/completions"), 405, "GET")]
    for (status, text, _), expected, message in cases:
        error = json.loads(text)["error"]
        assert (status, set(error)) == (expected, {"message", "type", "param", "code"})
        assert message in error["message"]


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_frees_its_memory_at_once(served, engine, gate, stream):
    tokens, connection = engine._engine.loop.generated_tokens, served.send("/v1/completions", LONG | {"stream": stream})
    gate.release(2)
    wait_until(lambda: engine._engine.loop.generated_tokens > tokens)
    connection.close()
    wait_until(lambda: served.server._service.room == 8)
    gate.open()
    wait_until(served.idle)
    assert engine._engine.loop.generated_tokens - tokens < 30


def test_a_full_queue_gives_429(served, gate):
    held = served.send("/v1/completions", LONG | {"n": 8, "max_tokens": 2})
    wait_until(lambda: served.server._service.room == 0)
    status, _, headers = served.get("/v1/completions", LONG)
    assert (status, headers["Retry-After"], served.get("/health")[0]) == (429, "1", 200)
    with pytest.raises(openai.RateLimitError):
        served.client.chat.completions.create(**CHAT)
    gate.open()
    assert held.getresponse().read().endswith(b"data: [DONE]\n\n")
    assert served.client.chat.completions.create(**CHAT).choices


def test_a_client_that_reads_nothing_holds_nobody_up(served, engine):
    tokens, slow = engine._engine.loop.generated_tokens, served.send("/v1/completions", LONG | {"n": 4, "logprobs": 20})
    slow.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    wait_until(lambda: engine._engine.loop.generated_tokens == tokens + 1000 and served.idle())
    assert served.client.chat.completions.create(**CHAT).choices
    slow.close()


@pytest.mark.parametrize(("seconds", "status"), [(60, 200), (0, 503)])
def test_shutting_down_drains(engine, gate, seconds, status):
    with contextlib.closing(Served(engine, drain_seconds=seconds)) as served:
        connection = served.send("/v1/completions", LONG | {"stream": False})
        wait_until(lambda: engine.stats().waiting)
        served.server.handle_exit(15, None)
        wait_until(lambda: served.server._admitting.done())
        wait_until(lambda: seconds or not served.server._service.worker._commands.empty())
        gate.open()
        assert connection.getresponse().status == status
    assert not served.server.failed


def test_a_second_signal_stops_at_once(engine, gate):
    with contextlib.closing(Served(engine)) as served:
        connection = served.send("/v1/completions", LONG | {"stream": False})
        wait_until(lambda: engine.stats().waiting)
        for _ in range(2):
            served.server.handle_exit(2, None)
        with pytest.raises(ConnectionError):
            connection.getresponse()
        gate.open()
    assert not engine.has_unfinished_requests()


def test_closing_a_worker_frees_the_requests_that_nobody_cancelled(engine, gate):
    worker = Worker(engine._engine)
    prepared = engine._engine.preparer.prepare("a", SamplingParams(max_tokens=250, ignore_eos=True))
    worker.submit(Ticket([prepared], lambda news: None))
    wait_until(lambda: engine.stats().waiting)
    closing = threading.Thread(target=worker.close)
    closing.start()
    wait_until(lambda: not worker._commands.empty() or not closing.is_alive())
    gate.open()
    closing.join()
    stats = engine.stats()
    assert (stats.running, stats.waiting, stats.cache_usage) == (0, 0, 0)


def test_when_the_engine_dies_every_request_hears_of_it(engine, gate, monkeypatch):
    with contextlib.closing(Served(engine, drain_seconds=0)) as served:
        whole = served.send("/v1/completions", LONG | {"stream": False})
        stream = served.client.chat.completions.create(**CHAT, stream=True)
        wait_until(lambda: served.server._service.room == 1026)
        monkeypatch.setattr(engine._engine.runner, "launch", lambda call: 1 / 0)
        gate.open()
        assert whole.getresponse().status == 500
        with pytest.raises(openai.APIError, match="the engine failed: division by zero"):
            list(stream)
        served.thread.join(60)
        assert served.server.failed


@pytest.mark.slow
def test_a_soak_beyond_saturation(served, engine):
    """Twice as many clients as the server has room for, with no pause."""

    def visit(seed):
        rng = random.Random(seed)
        kind, body = rng.random(), LONG | {"prompt": "ab" * rng.randint(1, 40), "max_tokens": rng.randint(1, 40)}
        body["stream"] = rng.random() < 0.5
        if kind < 0.2:
            with contextlib.closing(served.send("/v1/completions", body)):
                return time.sleep(rng.random() / 50)
        if kind < 0.35:
            bad, expected, _ = rng.choice(BAD)
            assert served.get("/v1/chat/completions", bad)[0] in (expected, 429)
            return None
        status, text, _ = served.get("/v1/completions", body)
        assert status == 429 or '"finish_reason": "length"' in text
        return status

    objects = []
    for start in range(0, 900, 300):
        with concurrent.futures.ThreadPoolExecutor(16) as pool:
            assert set(pool.map(visit, range(start, start + 300))) == {None, 200, 429}
        wait_until(served.idle)
        served.get("/v1/completions", LONG | {"max_tokens": 1})
        gc.collect()
        objects.append(sum(isinstance(each, Request) for each in gc.get_objects()))
    assert max(objects) <= 8  # those of the last calls


def test_bench_serve_at_a_url(served, capsys):
    load = ["--num_prompts=5", "--input_len=9", "--output_len=7", "--request_rate=50", "--goodput=ttft:1e9"]
    command = ["bench", "serve", f"--url=http://127.0.0.1:{served.port}", "--vocab_size=256", *load]
    assert main([*command, "--api_key=key", "--output_format=json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert [figures[key] for key in ("completed", "total_input_tokens", "total_output_tokens")] == [5, 45, 35]
    assert figures["request_goodput"] == figures["request_throughput"]
    assert main(command) == 2
    assert "401" in capsys.readouterr().err
