"""Finding tool calls in a reply."""

import dataclasses
import json

import hypothesis.strategies as st
import pytest
from headrace.engine.openai.calls import OPEN, CallFinder, ThoughtFilter
from headrace.engine.openai.tools import ToolUse
from hypothesis import given, settings

TYPES = {"s": {"type": "string"}, "n": {"type": "integer"}, "b": {"type": "boolean"}, "o": {"type": "object"}}
SCHEMA = {"properties": TYPES | {"e": {"$ref": "#/$defs/e"}}, "$defs": {"e": {"enum": ["1"], "$ref": "#/$defs/e"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
JSON = '<tool_call>\n{"name": "f", "arguments": {"s": "é"}}\n</tool_call>'
BARE = '{"name": "f", "parameters": {"n": 1}}'


def tags(**arguments):
    inner = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function=f>\n{inner}</function>\n</tool_call>"


def gemma(arguments):
    return f"<|tool_call>call:f{{{arguments}}}<tool_call|>".replace("~", '<|"|>')


def find(pieces, **fields):
    finder = CallFinder(ToolUse.of({"tools": TOOLS, **fields}))
    texts, calls = zip(*(finder.feed(piece, i == len(pieces) - 1) for i, piece in enumerate(pieces)), strict=True)
    return "".join(texts), [json.loads(call.arguments) for each in calls for call in each]


@pytest.mark.parametrize(
    ("text", "content", "arguments"),
    [
        (f"Sure.\n\n{JSON}\n{tags()}\n", "Sure.", [{"s": "é"}, {}]),
        (tags(s=42, n=42, b=True, o='{"a": [1]}'), "", [{"s": "42", "n": 42, "b": True, "o": {"a": [1]}}]),
        (tags(s="  a\n\n</parameter> b\n"), "", [{"s": "  a\n\n</parameter> b\n"}]),
        (tags(n="NaN", e=1), "", [{"n": "NaN", "e": "1"}]),
        (JSON.replace("é", "a </tool_call> b"), "", [{"s": "a </tool_call> b"}]),
        (tags(s="</function>\n</tool_call> <tool_call>"), "", [{"s": "</function>\n</tool_call> <tool_call>"}]),
        (JSON.replace("é", "a\nb"), "", [{"s": "a\nb"}]),
        (JSON.removesuffix("</tool_call>"), "", [{"s": "é"}]),
        (f"Write <tool_call> first.\n{JSON}", "Write <tool_call> first.", [{"s": "é"}]),
        (BARE, "", [{"n": 1}]),
        (f"<|python_tag|>{BARE}; {BARE}", "", [{"n": 1}] * 2),
        (f"Let me see.\n\n{BARE}", "Let me see.", [{"n": 1}]),
        (BARE.replace("{", '{"type": "function", ', 1), "", [{"n": 1}]),
        ('[TOOL_CALLS] [{"name": "f", "arguments": {"n": 1}, "id": "abc"}, {"name": "f"}]', "", [{"n": 1}, {}]),
        ('Ok[TOOL_CALLS]f[ARGS]{"n": 1}[TOOL_CALLS]f[CALL_ID]a1[ARGS]{}', "Ok", [{"n": 1}, {}]),
        (f"<|tool_call|>[{BARE}]", "", [{"n": 1}]),
        (f"Ok.{gemma('n:-1.5e2,b:true')}{gemma('')}", "Ok.", [{"n": -150, "b": True}, {}]),
        (gemma('s:~a, \\n\n"b": }<tool_call|>~'), "", [{"s": 'a, \\n\n"b": }<tool_call|>'}]),
        (gemma("o:{my key:[~~,None,{1:null}], ~a:b~: 2}"), "", [{"o": {"my key": ["", None, {"1": None}], "a:b": 2}}]),
        (gemma('"s": "\\u00e9 \\" }"'), "", [{"s": 'é " }'}]),
        (BARE.replace('"n": 1', '"s": "```"') + f"\n{BARE}", "", [{"s": "```"}, {"n": 1}]),
    ],
)
def test_calls(text, content, arguments):
    assert find([text]) == find(list(text)) == (content, arguments)


@pytest.mark.parametrize(
    "text",
    [
        "a < b \n",
        JSON[:-3],
        JSON.replace('"f"', '"g"'),
        tags(s=1).replace("</par", "<"),
        tags(s="x").removesuffix("</parameter>\n</function>\n</tool_call>"),
        f"```\n{tags(s=1).removeprefix(OPEN)}\n```",
        "Write `<function=f></function>`",
        "A call looks like <function=f></function> and I won't make one.",
        f"{OPEN}\n<function=f>\n<parameter=s>\nx = '</tool_call>' and so on",
        tags(s="a\n</function>\nb", n=1).replace("1\n</parameter>", "1"),
        JSON.replace('"f"', '"prod.f"'),
        "<function=g>\n</function>\n</tool_call>",
        JSON.replace('"arguments"', '"args"'),
        '<tool_call>{"name": "f", "s": "x"}</tool_call>',
        '{"name": "Ann", "parameters": {}}',
        '{"name": "f", "age": 3}',
        f"```json\n{BARE}\n```",
        f"Send {BARE} to it",
        "[TOOL_CALLS] []",
        "[1] {",
        gemma("s:~Paris"),
        gemma("n:1").replace(":f", ":g"),
    ],
)
def test_what_is_no_call_stays_content(text):
    assert find([text]) == find(list(text)) == (text, [])


@pytest.mark.parametrize(
    ("text", "content", "arguments"),
    [
        ("I'll look.\n\n" + tags(s=7, n=7).removeprefix(OPEN), "I'll look.", [{"s": "7", "n": 7}]),
        ("<function=f><parameter=n>1</parameter></function></tool_call>", "", [{"n": 1}]),
        ("<function=f>\n</function>\n<function=f>\n</function>\nDone", "\nDone", [{}, {}]),
        (tags(s="x", n=1).replace("</parameter>\n", "", 1), "", [{"s": "x", "n": 1}]),
        (tags(s="x").replace("</parameter>\n", "") + tags(s="y"), "", [{"s": "x"}, {"s": "y"}]),
        (tags(s="x\n<parameter=n>3"), "", [{"s": "x", "n": 3}]),
        (tags(s="x").replace("</parameter>", "</parameter/>"), "", [{"s": "x"}]),
        (tags(n=1).replace("</function>\n", ""), "", [{"n": 1}]),
        (tags(n=1).removesuffix("</tool_call>") + tags(n=2).removeprefix(OPEN), "", [{"n": 1}, {"n": 2}]),
        (tags(o="{'a': None}", b="TRUE"), "", [{"o": {"a": None}, "b": True}]),
        (JSON.replace("}}", "}"), "", [{"s": "é"}]),
        (JSON.replace("}}", "}}}"), "", [{"s": "é"}]),
        (JSON.replace("}}", "}}}").replace('{"name', '{{"name'), "", [{"s": "é"}]),
        (JSON.replace('"', "'"), "", [{"s": "é"}]),
        (f"<tool_call>\n```json\n{BARE}\n{BARE}\n```\n</tool_call>", "", [{"n": 1}] * 2),
        (JSON.removesuffix("</tool_call>") + JSON, "", [{"s": "é"}] * 2),
        (JSON.replace('"f"', '"functions.f"'), "", [{"s": "é"}]),
        ('<function=f>{"n": "5"}</function>', "", [{"n": 5}]),
        (
            BARE.replace('"n": 1', '"n": "5", "b": "false", "s": 42, "o": "{\\"a\\": \\"1\\"}", "e": "1"'),
            "",
            [{"n": 5, "b": False, "s": "42", "o": {"a": "1"}, "e": "1"}],
        ),
        (BARE.replace("1", '"five"'), "", [{"n": "five"}]),
        (gemma("s:Paris"), "", [{"s": "Paris"}]),
        (gemma("s:Paris, France~,n:5"), "", [{"s": "Paris, France", "n": 5}]),
        (gemma("n:5,s:in Tokyo~"), "", [{"n": 5, "s": "in Tokyo"}]),
        (gemma("s:'a, b: c',o:{k:[x,2]}"), "", [{"s": "a, b: c", "o": {"k": ["x", 2]}}]),
        (gemma("s:~look~n:90"), "", [{"s": "look", "n": 90}]),
        (gemma("n:~3~"), "", [{"n": 3}]),
        ('<|tool_call>call:mcp:f(s="x", b=True)<tool_call|>', "", [{"s": "x", "b": True}]),
    ],
)
def test_each_familys_slips(text, content, arguments):
    assert find([text]) == find(list(text)) == (content, arguments)


@pytest.mark.parametrize(
    ("schema", "written", "meant"),
    [
        ({"enum": [1, 2, "auto"]}, 2, 2),
        ({"enum": [1, 2, "auto"]}, "2", 2),
        ({"enum": [True, "auto"]}, True, True),
        ({"anyOf": [TYPES["s"], {}]}, 2, 2),
        ({"type": "array", "prefixItems": [TYPES["n"]], "items": TYPES["s"]}, [1, "a"], [1, "a"]),
        ({"anyOf": [{"type": "array", "items": TYPES["n"]}, {"type": "null"}]}, ["1"], [1]),
        ({"anyOf": [{"type": "object", "properties": TYPES}, {"type": "object"}]}, {"s": 1}, {"s": 1}),
        (TYPES["s"], 3.10, 3.10),
        ({"type": "array"}, "1,000", "1,000"),
    ],
)
def test_only_an_argument_that_breaks_its_schema_changes_type(schema, written, meant):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": schema}}}}]
    _, found = find([json.dumps({"name": "f", "arguments": {"a": written}})], tools=tools)
    assert json.dumps(found) == json.dumps([{"a": meant}])


def test_a_tool_that_is_not_allowed_never_becomes_another():
    tools = [{"type": "namespace", "name": name, "tools": TOOLS} for name in ("prod", "staging")]
    allowed = {"mode": "auto", "tools": [{"type": "namespace", "name": "prod"}]}
    fields = {"tools": tools, "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
    counts = [len(find([JSON.replace('"f"', f'"{name}"')], **fields)[1]) for name in ("prod.f", "f", "staging.f")]
    assert counts == [1, 1, 0]


def test_json_with_only_its_closing_tag_is_a_call_where_the_template_asks_for_tags():
    use = dataclasses.replace(ToolUse.of({"tools": TOOLS}), bare=False)
    assert CallFinder(use).feed(JSON.removeprefix(OPEN), last=True) == ("", [("f", '{"s": "é"}')])
    assert CallFinder(use).feed(BARE, last=True) == (BARE, [])


def test_a_required_call_before_the_end_token():
    assert find(['[{"name": "f", "arguments": {}}]<|im_end|>'], tool_choice="required") == ("", [{}])


def test_only_the_first_call_counts_when_parallel_calls_are_off():
    assert find([JSON + tags()], parallel_tool_calls=False) == ("", [{"s": "é"}])


MARKS = ["<tool_call>", "</tool_call>", "<tool", "[TOOL_CALLS]", "<|python_tag|>", "[", "]", "{", ";", "```"]


@settings(max_examples=500)
@given(
    st.lists(
        st.sampled_from([JSON, BARE, tags(n=1), "<function=f>", "</function>", *MARKS, "\n", " ", "x"]), min_size=1
    )
)
def test_streaming_changes_nothing(pieces):
    assert find(["".join(pieces)]) == find(pieces) == find(list("".join(pieces)))


@pytest.mark.parametrize(
    ("thought", "unclosed", "expected"),
    [
        (f"Hm.\n{tags(n=1)}", True, ("Hm.", tags(n=1))),
        (f"Say <tool_call>? {JSON} No.\n{JSON}\n{JSON}", True, (f"Say <tool_call>? {JSON} No.", f"{JSON}\n{JSON}")),
        (f"Hm. {JSON}", False, (f"Hm. {JSON}", "")),
        (f"{JSON} or not", True, (f"{JSON} or not", "")),
    ],
)
def test_only_calls_that_end_an_unclosed_thought_were_made(thought, unclosed, expected):
    for pieces in ([], thought):
        thoughts = ThoughtFilter(ToolUse.of({"tools": TOOLS}))
        early = "".join(thoughts.feed(piece, over=False, unclosed=False)[0] for piece in pieces)
        rest, calls = thoughts.feed("" if pieces else thought, over=True, unclosed=unclosed)
        assert (early + rest, calls) == expected
