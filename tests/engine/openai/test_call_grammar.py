"""Whatever the grammar of strict tools lets a model write is read back as calls that fit their schemas."""

import dataclasses
import enum
import json
import random

import jsonschema
import openai
import pydantic
import pytest
import tiny
from headrace.checkpoints.files import Source
from headrace.engine import StructuredOutputsParams
from headrace.engine.openai.call_grammar import reply_rules
from headrace.engine.openai.calls import CallFinder
from headrace.engine.openai.tools import ToolUse
from headrace.engine.text.grammar import Grammars
from headrace.engine.text.tokenizer import load_tokenizer


class Unit(enum.StrEnum):
    C = "c"
    F = "1"


class Place(pydantic.BaseModel):
    x: int = pydantic.Field(ge=0, le=9)


class Weather(pydantic.BaseModel):
    city: str
    unit: Unit
    code: str = pydantic.Field(pattern="^[0-9]{2}$")
    note: str | None
    soon: bool
    place: Place | None


STRICT = openai.pydantic_function_tool(Weather)
TOOLS = [STRICT, {"type": "function", "function": {"name": "loose"}}]
ARGUMENTS = {"city": "Oslo\n<b>", "unit": "1", "code": "07", "note": None, "soon": True, "place": {"x": 3}}
CALL = json.dumps({"name": "Weather", "arguments": ARGUMENTS})
WRITTEN = ARGUMENTS | {"code": '"07"', "place": '{"x": 3}'}
TAGS = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in WRITTEN.items())
FORM = StructuredOutputsParams(
    json={"properties": {"a": {"const": 1}}, "required": ["a"], "type": "object", "additionalProperties": False}
)
REPLIES = [
    f"<tool_call>\n{CALL}\n</tool_call>",
    f"<tool_call>\n<function=Weather>\n{TAGS}</function>\n</tool_call>",
    CALL.replace("arguments", "parameters"),
    f"<|python_tag|>{CALL}",
    f"[TOOL_CALLS] [{CALL}]",
    f"[TOOL_CALLS]Weather[ARGS]{json.dumps(ARGUMENTS)}",
    f"<|tool_call>call:Weather{json.dumps(ARGUMENTS)}<tool_call|>",
]


@pytest.fixture(scope="module")
def matcher(checkpoint):
    grammars = Grammars(load_tokenizer(Source(checkpoint("llama"))), tiny.VOCAB, frozenset([tiny.IM_END]))
    return lambda use, form=None: grammars.compile_calls(reply_rules(use, form)).deep_copy()


def accepts(matcher, text):
    return matcher.try_consume_tokens(list(text.encode())) == len(text.encode()) and matcher.is_accepting()


def read(use, text):
    content, calls = CallFinder(use).feed(text, last=True)
    return content, [(call.name, json.loads(call.arguments)) for call in calls]


@pytest.mark.parametrize("reply", REPLIES)
def test_each_familys_own_way_is_allowed_and_bound(matcher, reply):
    use = ToolUse.of({"tools": TOOLS})
    for before in ("", "Let me see.\n"):
        assert accepts(matcher(use), before + reply)
        assert read(use, before + reply) == (before.strip(), [("Weather", ARGUMENTS)])
        assert not accepts(matcher(use), before + reply.replace("07", "7"))
    formatted = dataclasses.replace(use, formatted=True)
    assert accepts(matcher(formatted, FORM), reply)
    assert read(formatted, reply) == ("", [("Weather", ARGUMENTS)])


def test_text_and_tools_that_are_not_strict_stay_free(matcher):
    use = ToolUse.of({"tools": TOOLS})
    loose = '<tool_call>\n{"name": "loose", "arguments": {"any": [1]}}\n</tool_call>'
    for text in ("It is <b>cold</b>.", '{"name": "Ann"}', loose, f"{loose}\n{REPLIES[1]}"):
        assert accepts(matcher(use), text)


def test_a_response_format_binds_the_content(matcher):
    auto, required = (ToolUse.of({"tools": TOOLS, "tool_choice": choice}, True) for choice in ("auto", "required"))
    assert [accepts(matcher(auto, FORM), text) for text in ('{"a": 1}', '{"a": 2}', "Hello")] == [True, False, False]
    named = StructuredOutputsParams(json={"type": "object", "properties": {"name": {"type": "string"}}})
    for text in ('{"name": "Ann"}', '{"name": "Weather"}', '{"name": "Weatherby", "age": 3}'):
        assert accepts(matcher(auto, named), text)
        assert read(auto, text) == (text, [])
    texts = f"[{CALL}]", f'{{"a": 1}}\n[{CALL}]', f'{{"a": 2}}\n[{CALL}]', '{"a": 1}'
    assert [accepts(matcher(required, FORM), text) for text in texts] == [True, True, False, False]
    assert read(required, texts[1]) == ('{"a": 1}', [("Weather", ARGUMENTS)])


@pytest.mark.parametrize("reply", REPLIES)
def test_a_model_that_loses_its_way_still_makes_a_fitting_call(matcher, reply):
    """It begins a good call, and then draws among the allowed bytes, leaning to those that end things."""
    use = ToolUse.of({"tools": [STRICT]})
    rng = random.Random(0)
    for _ in range(12):
        text = bytearray(reply[: rng.randrange(reply.index("Weather") + 9, len(reply))].encode())
        state = matcher(use)
        assert state.consume_tokens(list(text))
        while not state.is_accepting():
            allowed = state.compute_logit_bias()
            for piece in rng.choices([b"\n</parameter>", b'"', b"}", b"]", b"null", None], k=3):
                if piece and state.validate_tokens(list(piece)) == len(piece):
                    break
            else:
                piece = bytes([rng.choice([byte for byte in range(128) if allowed[byte]] or [allowed.index(200)])])
            assert state.consume_tokens(list(piece))
            text += piece
        content, calls = read(use, text.decode())
        assert (content, {name for name, _ in calls}) == ("", {"Weather"}), text
        for _, arguments in calls:
            jsonschema.validate(arguments, STRICT["function"]["parameters"])
