"""Responses, embeddings, tokens and adapters, through the official client."""

import contextlib
import json

import lora
import numpy as np
import openai
import pytest
import stage
import tiny
from headrace.engine import run_batch
from oracle import Oracle
from serving import Served

TOOLS = [{"type": "function", "name": "f", "parameters": {"properties": {"s": {"type": "string"}}}}]
CALL = '{"name": "f", "arguments": {"s": "x"}}'
ASK = {"model": "tiny", "input": "hi", "temperature": 0, "max_output_tokens": 30}


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:
        yield lambda llm, **options: stack.enter_context(contextlib.closing(Served(llm, **options)))


def both_ways(client, **body):
    with client.responses.stream(**ASK | body) as stream:
        events = list(stream)
        streamed = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == streamed.output_text
    return streamed, client.responses.create(**ASK | body)


def test_a_thought_a_text_and_a_call_are_items_that_can_be_sent_back(serve, tmp_path):
    pieces = ["<think>", "Hm", ".", "</think>", "On it", "!", "<tool_call>", CALL, "</tool_call>"]
    served = serve(stage.engine(tmp_path, pieces, stage.QWEN))
    for reply in both_ways(served.client, tools=TOOLS, instructions="Be brief."):
        thought, _, call = reply.output
        assert (thought.content[0].text, reply.output_text, call.name, call.arguments) == (
            "Hm.",
            "On it!",
            "f",
            '{"s": "x"}',
        )
        assert (reply.status, reply.usage.output_tokens, reply.usage.output_tokens_details.reasoning_tokens) == (
            "completed",
            10,
            4,
        )
        assert (reply.instructions, reply.tools[0].name) == ("Be brief.", "f")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "42"}
    items = [{"role": "user", "content": [{"type": "input_text", "text": "hi"}]}, *reply.output, result]
    again = served.client.responses.create(**ASK | {"input": items, "tools": TOOLS})
    calls = [{"id": call.call_id, "type": "function", "function": {"name": "f", "arguments": call.arguments}}]
    messages = [
        {"role": "user", "content": "hi"},
        {"role": "assistant", "content": "On it!", "reasoning": "Hm.", "tool_calls": calls},
    ]
    messages.append({"role": "tool", "content": "42"})
    tools = [{"type": "function", "function": {"name": "f", "parameters": TOOLS[0]["parameters"]}}]
    assert (
        again.usage.input_tokens
        == json.loads(served.get("/tokenize", {"messages": messages, "tools": tools})[1])["count"]
    )


def test_a_response_is_the_chat_reply_and_runs_in_a_batch(serve, llm):
    client = serve(llm).client
    form = {"type": "json_schema", "name": "a", "schema": {"enum": ["one", "two"]}}
    assert client.responses.create(
        **ASK, text={"format": form}, extra_body={"thinking_token_budget": 0}
    ).output_text.strip() in ('"one"', '"two"')
    short = ASK | {"max_output_tokens": 4, "top_logprobs": 2}
    chat = client.chat.completions.create(
        model="tiny", messages=[{"role": "user", "content": "hi"}], temperature=0, max_tokens=4
    )
    reply = client.responses.create(**short)
    assert (reply.output_text, reply.usage.input_tokens) == (chat.choices[0].message.content, chat.usage.prompt_tokens)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [len(each.top_logprobs) for each in reply.output[0].content[0].logprobs] == [2] * 4
    *_, last = client.responses.create(**short, stream=True)
    assert (last.type, last.response.output[0].content) == ("response.incomplete", reply.output[0].content)

    bodies = {"/v1/responses": short, "/v1/embeddings": {"input": ["a", "b"]}}
    lines = [{"custom_id": url, "method": "POST", "url": url, "body": body} for url, body in bodies.items()]
    response, embeddings = (result["response"]["body"] for result in run_batch(llm, lines).results)
    assert response["output"][0]["content"][0]["text"] == reply.output_text
    assert [each["embedding"] for each in embeddings["data"]] == [
        each.outputs.embedding for each in llm.embed(["a", "b"])
    ]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"previous_response_id": "resp_1"}, "nothing is stored"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"truncation": "middle"}, "truncation"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "item 0"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "a"}]}]}, "takes no images"),
        ({"input": ""}, "not empty"),
        ({"extra_body": {"n": 2}}, "'n' is not a setting"),
    ],
)
def test_what_a_response_refuses(serve, llm, body, message):
    with pytest.raises(openai.BadRequestError, match=message):
        serve(llm).client.responses.create(**ASK | body)


def test_embeddings(serve, llm):
    client = serve(llm).client
    expected = [result.outputs.embedding for result in llm.embed(["ab", "c"])]
    for given in ({"input": ["ab", "c"]}, {"input": [[97, 98], [99]], "encoding_format": "float"}):
        reply = client.embeddings.create(model="tiny", **given)
        assert [each.embedding for each in reply.data] == expected
        assert reply.usage.prompt_tokens == reply.usage.total_tokens == 3
    (short,) = client.embeddings.create(model="tiny", input="ab", dimensions=8).data
    np.testing.assert_allclose(short.embedding, expected[0][:8] / np.linalg.norm(expected[0][:8]), atol=1e-6)
    for given, message in (([], "not empty"), ("a" * 257, "maximum context length"), (["a"] * 2049, "limit of 2048")):
        with pytest.raises(openai.BadRequestError, match=message):
            client.embeddings.create(model="tiny", input=given)


def test_tokens_both_ways(serve, llm):
    served = serve(llm, default_chat_template_kwargs={"enable_thinking": True})
    client = served.client.with_options(base_url=f"http://127.0.0.1:{served.port}")

    def post(path, **body):
        return client.post(path, body=body, cast_to=object)

    reply = post("/tokenize", prompt="a b", return_token_strs=True)
    assert reply == {"count": 3, "max_model_len": 256, "tokens": [97, 32, 98], "token_strs": ["a", "Ġ", "b"]}
    assert post("/tokenize", prompt="a" * 1000)["count"] == 1000
    for own, ending in (({}, "<think>\n"), ({"enable_thinking": False}, "assistant\n")):
        tokens = post("/tokenize", messages=[{"role": "user", "content": "é"}], **own)["tokens"]
        assert post("/detokenize", tokens=tokens)["prompt"].startswith("<|im_start|>user\né")
        assert post("/detokenize", tokens=tokens)["prompt"].endswith(ending)
    for path, body in (
        ("/tokenize", {"prompt": "a" * 200_000}),
        ("/tokenize", {"messages": [{"role": "user", "content": "a"}], "chat_template": "x"}),
        ("/tokenize", {}),
        ("/detokenize", {"tokens": [tiny.VOCAB]}),
        ("/detokenize", {"tokens": "a"}),
    ):
        with pytest.raises(openai.BadRequestError):
            post(path, **body)
    assert served.get("/tokenize", {"prompt": "a"}, key="wrong")[0] == 401


def test_a_request_picks_an_adapter_by_its_model(serve, checkpoint, tmp_path):
    base = checkpoint("qwen3_5")
    merged = lora.write(tmp_path, base)
    client = serve(tiny.engine(base, lora_modules=[f"tuned={tmp_path}"], max_loras=2)).client
    assert [model.id for model in client.models.list()] == ["tiny", "tuned"]
    for name, tensors in (("tuned", merged), ("tiny", None)):
        reply = client.completions.create(model=name, prompt=[1, 2], temperature=0, max_tokens=1, logprobs=0)
        expected = Oracle(base, tensors)([1, 2])[-1, : tiny.KNOWN].max()
        assert (reply.model, reply.choices[0].logprobs.token_logprobs) == (name, [pytest.approx(expected, abs=1e-3)])
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model=str(tmp_path), prompt="a")


def test_an_echo_has_the_prompt_as_it_was_cut(serve, llm):
    cut = {"truncate_prompt_tokens": 3}
    reply = serve(llm).client.completions.create(
        model="tiny", prompt="abcdefgh", max_tokens=0, echo=True, logprobs=0, extra_body=cut
    )
    assert (reply.choices[0].text, reply.choices[0].logprobs.text_offset) == ("fgh", [0, 1, 2])
