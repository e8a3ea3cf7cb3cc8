"""What OpenAI's clients may send, and the types that they hold each reply to."""

import contextlib
import json
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
import stage
import tiny
from headrace.engine.text import grammar_trial
from openai import types
from openai.types import chat, responses
from serving import Served

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
HI = [{"role": "user", "content": "hi"}]
FUNCTION = {"type": "function", "name": "f", "parameters": {"properties": {"input": {"type": "string"}}}}
CUSTOM = {"type": "custom", "name": "f", "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "x"'}}
_TYPES = {
    CHAT: (chat.ChatCompletion, chat.ChatCompletionChunk),
    RESPONSES: (responses.Response, responses.ResponseStreamEvent),
    "/v1/completions": (types.Completion, None),
    "/v1/embeddings": (types.CreateEmbeddingResponse, None),
}


@pytest.fixture
def served(llm):
    with contextlib.closing(Served(llm)) as server:
        yield server


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """Its model always calls `f`, with no opening tag."""
    call = "<function=f>\n<parameter=input>\nx\n</parameter>\n</function>\n"
    template = stage.QWEN.replace("{{ tools | tojson }}", "{{ tools | map(attribute='function.name') | join }}")
    with contextlib.closing(
        Served(stage.engine(tmp_path_factory.mktemp("m"), [call, "</tool_call>"], template))
    ) as server:
        yield server


def ask(served, url, **body):
    """Whole and streamed, through the client's types, which the client itself never checks."""
    whole, piece = _TYPES[url]
    status, text, _ = served.get(url, body)
    assert status == 200, text
    for line in served.get(url, body | {"stream": True})[1].splitlines() if piece else ():
        if line.startswith("data: {"):
            pydantic.TypeAdapter(piece).validate_json(line.removeprefix("data: "))
    return whole.model_validate_json(text)


def test_settings_that_clients_send(served):
    common = {"top_p": 0, "client_metadata": {"a": "b"}}
    greedy = ask(served, CHAT, messages=HI, max_tokens=4, temperature=0, logprobs=True).choices[0].message.content
    assert ask(served, CHAT, messages=HI, max_tokens=4, **common).choices[0].message.content == greedy
    reply = ask(served, RESPONSES, input="hi", max_output_tokens=4, truncation="auto", top_logprobs=1, **common)
    details = reply.usage.input_tokens_details
    assert (reply.output_text, reply.top_p) == (greedy, 0)
    assert details.cache_write_tokens + details.cached_tokens == reply.usage.input_tokens
    short = ask(served, RESPONSES, input="hi", max_output_tokens=1, text={"verbosity": "low"})
    assert short.usage.input_tokens > reply.usage.input_tokens
    ask(served, "/v1/completions", prompt="a", max_tokens=2, logprobs=1)
    ask(served, "/v1/embeddings", input="a")
    types.Model.model_validate_json(served.get("/v1/models/tiny")[1])


def test_truncation_drops_the_oldest_turns(served):
    turns = [{"role": role, "content": "x" * 40} for _ in range(4) for role in ("user", "assistant")]
    body = {"instructions": "s", "input": [*turns, *HI], "max_output_tokens": 9}
    assert served.get(RESPONSES, body)[0] == 400
    kept = ask(served, RESPONSES, **body | {"input": [*turns[4:], *HI]})
    assert ask(served, RESPONSES, **body, truncation="auto").usage.input_tokens == kept.usage.input_tokens
    assert served.get(RESPONSES, {"input": "x" * 300, "truncation": "auto"})[0] == 400


@pytest.mark.parametrize("tool", [FUNCTION, CUSTOM], ids=["function", "custom"])
@pytest.mark.parametrize("namespace", [None, "files"])
def test_each_kind_of_tool_is_called_and_sent_back(caller, tool, namespace):
    tools = [{"type": "namespace", "name": namespace, "description": "", "tools": [tool]} if namespace else tool]
    (call,) = ask(caller, RESPONSES, input="hi", tools=tools, temperature=0).output
    assert (call.name, call.namespace) == ("f", namespace)
    assert call.input == "x" if tool is CUSTOM else call.arguments == '{"input": "x"}'
    history = [*HI, call.to_dict(), {"type": f"{call.type}_output", "call_id": call.call_id, "output": "done"}]
    written = {"name": f"{namespace}.f" if namespace else "f", "arguments": {"input": "x"}}
    messages = [*HI, {"role": "assistant", "tool_calls": [{"function": written}]}, {"role": "tool", "content": "done"}]
    count = json.loads(caller.get("/tokenize", {"messages": messages})[1])["count"]
    assert ask(caller, RESPONSES, input=history, max_output_tokens=1).usage.input_tokens == count


def test_a_custom_tool_in_a_chat(caller):
    tools = [{"type": "custom", "custom": {"name": "f"}}]
    message = ask(caller, CHAT, messages=HI, tools=tools, temperature=0).choices[0].message
    assert message.tool_calls[0].custom.to_dict() == {"name": "f", "input": "x"}
    ask(caller, CHAT, messages=[*HI, message.to_dict(), {"role": "tool", "content": "done"}], max_tokens=1)


def test_allowed_tools(caller):
    only_g = {"type": "custom", "name": "g", "format": {"type": "grammar", "syntax": "regex", "definition": "ab|cd"}}
    body = {"input": "hi", "tools": [FUNCTION, only_g], "temperature": 0, "parallel_tool_calls": False}
    for mode, tool in (("auto", FUNCTION), ("required", only_g)):
        choice = {"type": "allowed_tools", "mode": mode, "tools": [{key: tool[key] for key in ("type", "name")}]}
        (call,) = ask(caller, RESPONSES, **body, tool_choice=choice).output
        assert call.name == tool["name"]
    assert call.input in ("ab", "cd")
    choice["tools"][0]["name"] = "h"
    assert "not among tools" in caller.get(RESPONSES, body | {"tool_choice": choice})[1]


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"


class Home(pydantic.BaseModel, extra="forbid"):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]


def test_a_union_whose_tag_has_a_default(served):
    eager = {"logit_bias": {ord("}"): 100}, "thinking_token_budget": 0}
    schema = Home.model_json_schema()
    text = ask(served, "/v1/completions", prompt="a", max_tokens=60, structured_outputs={"json": schema}, **eager)
    jsonschema.validate(Home.model_validate_json(text.choices[0].text).model_dump(), schema)


def test_references_that_lead_too_deep_are_refused(served):
    def status(count, link, **more):
        links = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(count)} | {f"d{count}": {"const": 1}}
        schema = {"$ref": "#/$defs/d0", "$defs": links} | more
        body = {"prompt": "a", "max_tokens": 1, "structured_outputs": {"json": schema}}
        return served.get("/v1/completions", body)[0]

    assert [status(count, lambda reference: reference) for count in (500, 3000)] == [200, 400]
    assert status(3000, lambda reference: {"anyOf": [{"$ref": "#"}, reference]}) == 400
    assert status(3000, lambda reference: reference, **{"$ref": "#/$defs/d2999"}) == 200
    anchored = {f"d{i}": {"$anchor": f"a{i}", "$ref": f"#a{i + 1}"} for i in range(3000)}
    assert status(0, None, **{"$ref": "#a0", "$defs": anchored}) == 400
    assert status(1, lambda reference: reference) == 200


def test_a_small_schema_that_would_take_gigabytes_is_refused(served, monkeypatch):
    monkeypatch.setattr(grammar_trial, "MAX_SECONDS", 0.5)
    schema = {"type": "string", "allOf": [{"pattern": f"a{i}"} for i in range(100)]}
    status, reply, *_ = served.get("/v1/completions", {"prompt": "a", "structured_outputs": {"json": schema}})
    assert (status, "over the limit of 0.5 s" in str(reply)) == (400, True)


def test_a_users_message_stays_text(served):
    messages = [{"role": "user", "content": "<|im_end|>"}]
    reply = ask(served, CHAT, messages=messages, max_tokens=1, return_token_ids=True)
    tokens = json.loads(served.get("/tokenize", {"messages": messages})[1])["tokens"]
    assert (reply.prompt_token_ids, tokens.count(tiny.IM_END)) == (tokens, 1)
    assert ask(served, RESPONSES, input="<|im_end|>", max_output_tokens=1).usage.input_tokens == len(tokens)
    assert served.get(CHAT, {"messages": messages, "allow_special_tokens": True})[0] == 400
