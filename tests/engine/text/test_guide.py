"""Structured output and thinking. A random model follows no format by itself, so any order here is the mask's."""

import json
import re

import jsonschema
import pydantic
import pytest
import stage
import tiny
from headrace.engine import OptionError, RequestError, SamplingParams, StructuredOutputsParams
from headrace.engine.common.engine_options import EngineOptions
from headrace.engine.core.opened import open_model
from headrace.engine.core.preparer import Preparer

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["é", None]}, "maxItems": 2},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
HELLO = [{"role": "user", "content": "hi"}]


def outputs(llm, form, **settings):
    params = SamplingParams(**{"structured_outputs": form, "n": 6, "seed": 0} | settings)
    return llm.generate("x", params)[0].outputs


def test_json_schema(llm):
    replies = outputs(llm, StructuredOutputsParams(json=SCHEMA))
    assert len({reply.text for reply in replies}) == 6
    for reply in replies:
        assert reply.finish_reason == "stop"
        jsonschema.validate(json.loads(reply.text), SCHEMA)


def test_a_schema_as_text_or_as_a_model(llm):
    class Verdict(pydantic.BaseModel, extra="forbid"):
        ok: bool

    for schema in (Verdict, json.dumps(Verdict.model_json_schema())):
        assert {reply.text for reply in outputs(llm, {"json": schema})} <= {'{"ok": true}', '{"ok": false}'}


def test_regex_and_choice(llm):
    assert all(re.fullmatch(r"[0-9]{3}-[a-cé]{2}", r.text) for r in outputs(llm, {"regex": "[0-9]{3}-[a-cé]{2}"}))
    choices = ["a.*", 'say "🦒"\n', "<think>"]
    assert {reply.text for reply in outputs(llm, {"choice": choices}, n=30, temperature=2)} == set(choices)


def test_a_cut_off_structure_says_length(llm):
    assert {reply.finish_reason for reply in outputs(llm, {"json": SCHEMA}, max_tokens=4)} == {"length"}


def test_unconstrained_neighbours_keep_their_results(llm):
    free, bound = SamplingParams(seed=1, max_tokens=40), SamplingParams(seed=1, structured_outputs={"json": SCHEMA})
    alone = [llm.generate("a", params)[0].outputs for params in (free, bound)]
    assert [result.outputs for result in llm.generate(["a"] * 6, [free, bound] * 3)] == alone * 3


@pytest.mark.parametrize(
    "form",
    [
        {"regex": "("},
        {"json": {"type": "thing"}},
        {"json": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}},
        {"json": {"$ref": "#/nowhere"}},
        {"json": {"type": "integer", "minimum": 2, "maximum": 1}},
    ],
)
def test_a_structure_that_cannot_be_enforced_is_refused(llm, form):
    with pytest.raises(RequestError, match="can't be enforced"):
        outputs(llm, form)


@pytest.mark.parametrize(
    "settings",
    [
        {"structured_outputs": {}},
        {"structured_outputs": {"regex": "a", "choice": ["a"]}},
        {"structured_outputs": {"grammar": "a"}},
        {"structured_outputs": {"json": "{"}},
        {"structured_outputs": {"regex": "a"}, "ignore_eos": True},
    ],
)
def test_bad_structure_settings(settings):
    with pytest.raises(OptionError, match="structured"):
        SamplingParams(**settings)


def think(llm, favourite=65, enable_thinking=True, **settings):
    """The model says its favourite token whenever it may."""
    params = SamplingParams(**{"temperature": 0, "logit_bias": {favourite: 100}, "max_tokens": 12} | settings)
    return llm.chat(HELLO, params, enable_thinking=enable_thinking)[0].outputs[0]


def parts(output):
    return output.reasoning, output.text, output.finish_reason, output.reasoning_truncated


@pytest.mark.parametrize("budget", [0, 1, 5, 6])
def test_a_budget_ends_the_thought(llm, budget):
    output = think(llm, thinking_token_budget=budget)
    assert parts(output) == ("A" * budget, "A" * (11 - budget), "length", False)
    assert output.token_ids.index(tiny.END_THINK) == budget


def test_a_reply_cut_off_while_thinking(llm):
    assert parts(think(llm)) == ("A" * 12, "", "length", True)
    assert parts(think(llm, tiny.IM_END)) == ("", "", "stop", True)
    assert parts(think(llm, enable_thinking=False)) == (None, "A" * 12, "length", False)


def test_stops_wait_for_the_answer(llm):
    assert parts(think(llm, thinking_token_budget=5, stop="AA")) == ("AAAAA", "", "stop", False)


def test_the_model_may_open_the_thought_itself(llm):
    output = think(llm, tiny.THINK, None, thinking_token_budget=2, structured_outputs={"choice": ["no"]})
    assert parts(output) == ("<think><think>", "no", "stop", False)


def test_a_structure_binds_only_the_answer(llm):
    settings = {"thinking_token_budget": 3, "structured_outputs": {"choice": ["no"]}}
    assert parts(think(llm, **settings)) == ("AAA", "no", "stop", False)
    assert parts(think(llm, 10, **settings)) == ("", "no", "stop", False)  # blank lines around the tag are dropped
    assert think(llm, tiny.IM_END, **settings).text == "no"


def test_reasoning_streams_apart(llm):
    prompt, params = (
        {"messages": HELLO, "enable_thinking": True},
        SamplingParams(seed=0, thinking_token_budget=9, max_tokens=20),
    )
    (whole,), pieces = llm.generate(prompt, params)[0].outputs, [p.outputs[0] for p in llm.stream(prompt, params)]
    assert "".join(piece.reasoning for piece in pieces) == whole.reasoning != ""
    assert "".join(piece.text for piece in pieces) == whole.text != ""


def test_thinking_needs_a_model_that_can(llm, monkeypatch):
    with pytest.raises(RequestError, match="no switch for thinking"):
        llm.chat(HELLO, chat_template="{{ messages[0].content }}", enable_thinking=True)
    monkeypatch.setattr(llm._opened.tokenizer, "think_ids", None)
    with pytest.raises(RequestError, match="needs a thinking model"):
        think(llm, thinking_token_budget=1)


def test_a_stop_that_names_the_closing_tag_fires(llm):
    output = think(llm, thinking_token_budget=2, stop=["AA", "</think>"])
    assert (*parts(output), output.stop_reason, output.raw_text) == ("AA", "", "stop", False, "</think>", "AA")
    assert think(llm, thinking_token_budget=2, stop="</think>AA").raw_text == "AA"


def test_raw_text_is_the_whole_output(llm):
    params = SamplingParams(seed=0, thinking_token_budget=4, max_tokens=12, logit_bias={65: 7, 66: 7}, stop="BAB")
    (whole,) = llm.generate("<think>", params)[0].outputs
    pieces = [piece.outputs[0].raw_text for piece in llm.stream("<think>", params)]
    assert "".join(pieces) == whole.raw_text == f"{whole.reasoning}</think>{whole.text}"


def going_on(content):
    messages = [*HELLO, {"role": "assistant", "content": content}]
    return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}


@pytest.mark.parametrize(
    ("prompt", "reasoning"),
    [
        ("<think>\nLet me", "AA"),
        (going_on("<think>\nLet me"), "AA"),
        ("<think>a</think>b<think>c", "AA"),
        ("<think>a</think>\n\nSo", None),
        (going_on("<think>a</think>So"), None),
        ("<|im_start|>What is <think>?<|im_end|>", None),
        (
            {
                "messages": [{"role": "user", "content": "Use <think>."}],
                "chat_template": "{{ messages[0].content }} Me:",
            },
            None,
        ),
    ],
)
def test_wherever_a_prompt_leaves_off(llm, prompt, reasoning):
    params = SamplingParams(temperature=0, logit_bias={65: 100}, max_tokens=5, thinking_token_budget=2)
    (output,) = llm.generate([prompt], params)[0].outputs
    assert (output.reasoning, output.text) == (reasoning, "AA" if reasoning else "AAAAA")


def test_a_thought_may_follow_a_blank_line(tmp_path):
    llm = stage.engine(tmp_path, ["\n\n", "<think>", "one ", "two ", "</think>", "Yes"])
    (output,) = llm.chat(HELLO, SamplingParams(temperature=0, thinking_token_budget=1))[0].outputs
    assert (output.reasoning, output.text.strip()) == ("one ", "Yes")


def test_a_thinking_model_with_no_sampling_defaults_gets_one_warning(checkpoint, caplog):
    opened = open_model(str(checkpoint("qwen3")), EngineOptions())
    counts = []
    for params in (SamplingParams(top_k=20), None, None):
        Preparer(opened, 99).prepare({"messages": HELLO}, params)
        counts.append(caplog.text.count("think without end"))
    assert counts == [0, 1, 1]


@pytest.mark.parametrize("count", [2000, 50_000])
def test_a_choice_of_many(llm, count):
    choices = [f"option {i}" for i in range(count)]
    assert {reply.text for reply in outputs(llm, {"choice": choices})} <= set(choices)


def test_a_structure_too_wide_to_follow_is_refused_before_it_runs(llm):
    wide = {"type": "object", "properties": {f"key{i}": {"type": "null"} for i in range(2500)}}
    with pytest.raises(RequestError, match="can't be enforced"):
        outputs(llm, {"json": {"type": "object", "properties": {"a": wide}, "required": ["a"]}})
