"""Every message reaches the model, in whichever way it is spelled, or is refused."""

import pytest
import stage
import tiny
from headrace.engine import RequestError
from headrace.engine.text.chat_template import ChatTemplate

TEMPLATES = [stage.QWEN, stage.LLAMA, stage.MISTRAL, tiny.TEMPLATE]
TOOL = {"type": "function", "function": {"name": "f"}}
PARTS = [{"type": "text", "text": "Summarise this"}, {"type": "text", "text": "It rained."}]


def render(template, *messages, **options):
    listed = [each if isinstance(each, dict) else {"role": each[0], "content": each[1]} for each in messages]
    return ChatTemplate({"default": template}, {}).render(listed, **options)


def calling(*ids):
    calls = [
        {"id": name, "type": "function", "function": {"name": "f", "arguments": f'{{"n": "call {i}"}}'}}
        for i, name in enumerate(ids)
    ]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def result(name, content):
    return {"role": "tool", "tool_call_id": name, "content": content}


@pytest.mark.parametrize("template", TEMPLATES)
def test_empty_fields_are_absent(template):
    expected = render(template, ("user", "a"), ("assistant", ""), ("user", "b"))
    past = {"role": "assistant", "content": None, "tool_calls": [], "reasoning_content": "", "annotations": []}
    variables = {"builtin_tools": [], "enable_thinking": None, "tools": None}
    assert render(template, ("user", "a"), past, ("user", "b"), tools=[], chat_template_kwargs=variables) == expected
    with pytest.raises(RequestError, match="message 1 has no content"):
        render(template, ("user", "a"), {"role": "assistant", "text": "misplaced"}, ("user", "b"))


def test_a_tools_null_fields_are_absent():
    nulls = {"type": "function", "function": {"name": "f", "description": None, "strict": None}}
    assert render(stage.QWEN, ("user", "a"), tools=[nulls]) == render(stage.QWEN, ("user", "a"), tools=[TOOL])


@pytest.mark.parametrize("template", TEMPLATES)
def test_other_names_for_roles(template):
    expected = render(template, ("system", "s\n\nd"), ("user", "a"), ("assistant", "b"), ("user", "c"))
    shared = [{"from": "gpt", "value": "b"}, {"from": "human", "value": "c"}]
    assert render(template, ("system", "s"), ("developer", "d"), ("human", "a"), *shared) == expected


def test_a_template_that_knows_a_role_gets_it():
    template = "{% for m in messages %}{{ m.role == 'human' }}{{ m.content }}{% endfor %}"
    assert render(template, ("human", "a")) == "Truea"


def test_a_role_that_the_template_would_drop_is_refused():
    assert "critic\nb" in render(tiny.TEMPLATE, ("user", "a"), ("critic", "b"))
    with pytest.raises(RequestError, match="no place for the role 'critic'"):
        render(stage.QWEN, ("user", "a"), ("critic", "a"))


def test_a_system_message_that_the_template_would_drop_joins_the_users():
    text = render(stage.MISTRAL, ("system", "Be brief."), ("user", "a"), calling("123456789"), result("123456789", "r"))
    assert text.startswith("[INST]Be brief.\n\na[/INST]")
    with pytest.raises(RequestError, match="would leave out a system message"):
        render(stage.MISTRAL, ("user", "a"), ("system", "late"))


@pytest.mark.parametrize("template", TEMPLATES)
def test_content_in_other_shapes(template):
    assert render(template, ("user", PARTS)) == render(template, ("user", "Summarise this\nIt rained."))
    for data, text in (({"é": None}, '{"é": null}'), ([{"type": "rain"}], '[{"type": "rain"}]'), (7, "7")):
        history = ("user", "a"), calling("x")
        assert render(template, *history, result("x", data)) == render(template, *history, result("x", text))


def test_a_template_that_takes_parts_gets_them():
    template = """{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}
        {%- for part in m.content %}<{{ part.text }}>{% endfor %}{% endif %}{% endfor %}"""
    assert render(template, ("user", PARTS)) == "<Summarise this><It rained.>"


@pytest.mark.parametrize("template", TEMPLATES)
def test_calls_and_their_results_go_back_under_every_template(template):
    ids = "call_0123456789abcdef01234567", "call_2"
    text = render(template, ("user", "a"), calling(*ids), result(ids[1], "second"), result(ids[0], "first"))
    assert all(text.count(part) == 1 for part in ("call 0", "call 1", "first", "second"))
    if template == stage.LLAMA:
        assert text.index("call 0") < text.index("first") < text.index("call 1") < text.index("second")
    if template == stage.MISTRAL:
        assert text[text.index("first") + 5 :] in text[text.index("call 0") : text.index("call 1")]


def test_a_call_in_the_older_form_reaches_the_model():
    (call,) = calling("a")["tool_calls"]
    for content in ("", None):
        older = {"role": "assistant", "content": content, "function_call": call["function"]}
        assert "call 0" in render(stage.LLAMA, ("user", "a"), older, ("user", "b"))


def test_reasoning_effort():
    hello = ("user", "a")
    efforts = [render(stage.QWEN, hello, reasoning_effort=effort) for effort in ("none", "low")]
    assert efforts == [render(stage.QWEN, hello, enable_thinking=on) for on in (False, True)]
    assert render(stage.LLAMA, hello, reasoning_effort="high") == render(stage.LLAMA, hello)
    assert render("{{ reasoning_effort }}", hello, reasoning_effort="high") == "high"
    with pytest.raises(RequestError, match="reasoning_effort='most'"):
        render(stage.QWEN, hello, reasoning_effort="most")


def test_qwens_own_template_takes_every_shape(qwen_files):
    template = (qwen_files / "Qwen3.5-4B.chat_template.jinja").read_text()
    text = render(template, ("system", "s"), ("developer", "d"), ("human", PARTS), calling("x"), result("x", {"a": 1}))
    assert all(part in text for part in ("system\ns\n\nd", "Summarise thisIt rained.", '\n{"a": 1}\n'))


def test_a_template_that_has_tools_only_in_a_message_refuses_them():
    """As Phi-4's does."""
    template = "{% for m in messages %}{{ m.content }}{% if 'tools' in m %}{{ m.tools }}{% endif %}{% endfor %}"
    with pytest.raises(RequestError, match="no place for tools"):
        render(template, ("user", "hi"), tools=[TOOL])


@pytest.mark.parametrize(
    ("asked", "written"),
    [
        ("<tool_call>", '<tool_call>\n{"name": "f", "arguments": {"n": "call 0"}}\n</tool_call>'),
        ("<|tool_call|>", '<|tool_call|>[{"name": "f", "arguments": {"n": "call 0"}}]'),
    ],
    ids=["SmolLM3", "Granite"],
)
def test_earlier_calls_are_written_as_the_template_asks_for_them(asked, written):
    template = f"Call with {asked}" + "{% for m in messages %}|{{ m.content }}{% endfor %}"
    assert render(template, ("user", "a"), calling("x")) == f"Call with {asked}|a|{written}"


def test_a_template_with_few_levels_of_effort_gets_the_nearest():
    template = "{{ reasoning_effort if reasoning_effort in ('xhigh', 'medium', 'low') else raise_exception('no') }}"
    efforts = [render(template, ("user", "a"), reasoning_effort=each) for each in ("minimal", "medium", "high", "max")]
    assert efforts == ["low", "medium", "xhigh", "xhigh"]


def test_a_template_that_takes_one_system_message_gets_them_all():
    check = "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('first') }}{% endfor %}"
    expected = render(stage.QWEN, ("system", "s\n\nt"), ("user", "a"))
    assert render(check + stage.QWEN, ("system", "s"), ("system", "t"), ("user", "a")) == expected
    assert render(check + stage.QWEN, ("system", "s"), ("user", "a"), ("developer", "t")) == expected


def test_verbosity():
    hello = ("user", "a")
    assert render("{{ verbosity }}", hello, verbosity="low") == "low"
    assert render(stage.QWEN, hello, verbosity="medium") == render(stage.QWEN, hello)
    assert render(stage.QWEN, ("system", "s"), hello, verbosity="low").startswith("<|im_start|>system\ns\n\nKeep your")
    with pytest.raises(RequestError, match="verbosity='terse'"):
        render(stage.QWEN, hello, verbosity="terse")


def test_every_released_template_takes_what_clients_send(release_files):
    for path in (release_files / "templates").iterdir():
        messages = [("system", "one"), ("system", "two"), ("user", "three")]
        tokens = {"bos_token": "<s>", "eos_token": "</s>"}
        text = render(path.read_text(), *messages, reasoning_effort="high", chat_template_kwargs=tokens)
        assert all(word in text for word in ("one", "two", "three")), path.name


def test_a_call_keeps_its_namespace():
    function = {"function": {"name": "f", "namespace": "crm", "arguments": "{}"}}
    custom = {"custom": {"name": "g", "namespace": "crm", "input": "a"}}
    template = "{% for call in messages[0].tool_calls %}{{ call.function.name }};{% endfor %}"
    assert render(template, {"role": "assistant", "tool_calls": [function, custom]}) == "crm.f;crm.g;"
