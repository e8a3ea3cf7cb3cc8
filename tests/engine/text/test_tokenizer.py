"""Tokenizers, detokenising, stop strings and chat templates."""

import io
import json

import hypothesis.strategies as st
import pytest
import sentencepiece
import tiny
from headrace.checkpoints.files import Source, locate
from headrace.engine import CheckpointError, RequestError, SamplingParams, StructuredOutputsParams
from headrace.engine.common.engine_options import EngineOptions
from headrace.engine.core.opened import open_model
from headrace.engine.core.preparer import Preparer
from headrace.engine.text.chat_template import ChatTemplate
from headrace.engine.text.detokenizer import Detokenizer
from headrace.engine.text.grammar import Grammars
from headrace.engine.text.tokenizer import load_tokenizer, synthetic_tokenizer
from huggingface_hub import hf_hub_download
from hypothesis import given

MIXED = "Swift 社区 🦒 닭갈비"


@pytest.fixture(scope="module")
def smollm2():
    return load_tokenizer(locate(tiny.SMOLLM2))


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    folder = tmp_path_factory.mktemp("t5")
    (folder / "tokenizer.model").symlink_to(hf_hub_download("google-t5/t5-small", "spiece.model"))
    return load_tokenizer(Source(folder)), sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))


@pytest.fixture(scope="module")
def llama_model():
    """A SentencePiece model with Llama's settings: BPE, byte fallback, and no normalising."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["The sky is very blue", "one two three"] * 20), model_writer=model, model_type="bpe",
        vocab_size=310, byte_fallback=True, normalization_rule_name="identity", remove_extra_whitespaces=False,
        minloglevel=2,
    )  # fmt: skip
    return model.getvalue()


def llama_folder(folder, model, **settings):
    (folder / "tokenizer.model").write_bytes(model)
    tiny.write_json(folder / "tokenizer_config.json", settings)
    return folder


@pytest.fixture(scope="module")
def llama_json(tmp_path_factory):
    """The same kind of vocabulary, as a tokenizer.json."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), "▁", "a", "▁a"]
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    spec = {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [tiny.added_token(i, pieces[i]) for i in range(3)],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "vocab": {p: i for i, p in enumerate(pieces)},
            "merges": ["▁ a"],
        },
    }
    folder = tmp_path_factory.mktemp("llama_json")
    tiny.write_json(folder / "tokenizer.json", spec)
    return load_tokenizer(Source(folder))


def stream(tokenizer, tokens, prompt=(), **settings):
    """The text that is released after each token and at the end, and the stop string that was met."""
    detokenizer, released, stop = Detokenizer(tokenizer, prompt, SamplingParams(**settings)), [], None
    for token in tokens:
        if stop := detokenizer.add(token):
            break
        released.append(detokenizer.settled())
    detokenizer.finish()
    assert all(detokenizer.settled().startswith(text) for text in released)
    return [*released, detokenizer.settled()], stop


def test_characters_that_span_tokens(smollm2, llama_json, llama_model, tmp_path):
    llama = load_tokenizer(Source(llama_folder(tmp_path, llama_model)))
    for tokenizer in (smollm2, llama_json, llama, synthetic_tokenizer(300)):
        tokens = tokenizer.encode(MIXED)
        assert stream(tokenizer, tokens)[0][-1] == tokenizer.decode(tokens, skip_special_tokens=True) == MIXED
        *released, cut = stream(tokenizer, tokens[:-1])[0]
        assert cut == MIXED[:-1] + "\ufffd"
        assert "\ufffd" not in released[-1]


@given(st.lists(st.integers(0, 300) | st.integers(0, 49151), max_size=30), st.booleans())
def test_any_ids_decode_as_the_library_decodes_them(smollm2, tokens, skip):
    expected = smollm2.vocabulary._tokenizer.decode(tokens, skip_special_tokens=skip)
    assert stream(smollm2, tokens, skip_special_tokens=skip)[0][-1] == smollm2.decode(tokens, skip) == expected


def test_a_leading_space_survives(t5, llama_json):
    tokenizer, library = t5
    prompt, output = tokenizer.encode("The sky is"), tokenizer.encode("very blue")
    assert prompt == library.encode("The sky is")
    assert stream(tokenizer, output, prompt)[0][-1] == " very blue"
    assert tokenizer.decode(output) == library.decode(output) == "very blue"
    a = llama_json.encode("a")
    assert [stream(llama_json, a, prompt)[0][-1] for prompt in (a, [llama_json.bos_token_id])] == [" a", "a"]


def test_sentencepiece_special_tokens(llama_model, tmp_path):
    library = sentencepiece.SentencePieceProcessor(model_proto=llama_model)
    added = {"310": tiny.added_token(310, "[INST]") | {"rstrip": True}}
    old = load_tokenizer(Source(llama_folder(tmp_path, llama_model, added_tokens_decoder=added)))
    assert (old.bos_token_id, old.eos_token_id) == (1, 2)
    assert old.encode("sky</s>[INST] two") == [1, *library.encode("sky"), 2, 310, *library.encode("two")]
    new = load_tokenizer(Source(llama_folder(tmp_path, llama_model, legacy=False, add_bos_token=False)))
    assert new.decode(new.encode("sky</s>two</s> one")) == "sky</s>two</s> one"
    assert new.encode("</s> one") == [2, *library.encode("one")]


@pytest.mark.parametrize(
    ("text", "stops", "expected", "stop"),
    [
        ("one two three", ["tw"], "one ", "tw"),
        ("one two three", ["two thr"], "one ", "two thr"),
        ("one two three", ["two four", "threes"], "one two three", None),
        ("red, green. blue", [".", ","], "red", ","),
        ("one three", ["three", "hr"], "one t", "hr"),
        (MIXED, ["🦒"], "Swift 社区 ", "🦒"),
    ],
)
def test_stop_strings(smollm2, text, stops, expected, stop):
    released, met = stream(smollm2, smollm2.encode(text), stop=stops)
    assert (released[-1], met) == (expected, stop)
    kept, _ = stream(smollm2, smollm2.encode(text), stop=stops, include_stop_str_in_output=True)
    assert kept[-1] == expected + (stop or "")


def test_only_text_that_could_begin_a_stop_is_withheld(smollm2):
    released, _ = stream(smollm2, smollm2.encode("one two three"), stop="two four")
    assert released == ["one", "one ", "one two three", "one two three"]


@given(st.text("ab é", max_size=20), st.lists(st.text("ab é", min_size=1, max_size=4), min_size=1, max_size=3))
def test_stops_act_as_if_the_text_came_a_character_at_a_time(smollm2, text, stops):
    ends = (
        text[: i - len(s)] for i in range(len(text) + 1) for s in sorted(stops, key=len)[::-1] if text[:i].endswith(s)
    )
    assert stream(smollm2, smollm2.encode(text), stop=stops)[0][-1] == next(ends, text)


def test_one_start_token(llama_model, tmp_path):
    folder = tiny.write(tmp_path, "llama")
    (folder / "tokenizer.json").unlink()
    llama_folder(folder, llama_model, chat_template="{{ bos_token }}{{ messages[0].content }}")
    opened = open_model(str(folder), EngineOptions())
    starts = lambda prompt: Preparer(opened, 100).prepare(prompt, None).tokens.count(1)  # noqa: E731
    assert starts({"messages": [{"role": "user", "content": "sky"}]}) == starts("sky") == starts("<s>sky") == 1
    assert starts({"prompt": "<s>sky", "add_special_tokens": False}) == 1
    assert (starts([5, 6]), starts([1, 1, 5])) == (0, 2)


def test_a_grammar_over_sentencepiece_gets_no_stray_space(llama_model, tmp_path):
    tokenizer = load_tokenizer(Source(llama_folder(tmp_path, llama_model)))
    form = StructuredOutputsParams(choice=["sky 🦒</s>"])
    matcher, tokens = Grammars(tokenizer, 310, frozenset([2])).compile(form).deep_copy(), []
    while (token := matcher.compute_logit_bias().rindex(200)) != 2:
        assert matcher.consume_token(token)
        tokens.append(token)
    assert stream(tokenizer, tokens, tokenizer.encode("The"))[0][-1] == "sky 🦒</s>"


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer.model"])
@pytest.mark.parametrize("content", [b"", b"{}", b"\x00\xff garbage"])
def test_a_damaged_tokenizer_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CheckpointError, match=name):
        load_tokenizer(Source(tmp_path))


def render(template, messages, **options):
    return ChatTemplate({"default": template}, {}).render(messages, **options)


def user(content):
    return {"role": "user", "content": content}


def test_messages_are_data():
    text = "{{ 7 * 7 }} {% raw %} <b> $(ls) {0}"
    assert render("{{ messages[0].content }}", [user(text)]) == text
    assert render("{{ messages[0].content | tojson }}", [user("é<")]) == '"é<"'


@pytest.mark.parametrize(
    "template", ["{{ ''.__class__.__mro__[1].__subclasses__() }}", "{{ messages.pop() }}", "{% if"]
)
def test_a_template_runs_no_code(template):
    with pytest.raises(RequestError, match="chat template"):
        render(template, [user("hi")])


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "at least one"),
        ("hi", "list"),
        (["hi"], "message 0"),
        ([user("a"), {"role": "user"}], "message 1"),
        ([user([{"type": "image_url", "image_url": {}}])], "no place for an image"),
    ],
)
def test_bad_messages(messages, message):
    with pytest.raises(RequestError, match=message):
        render(tiny.TEMPLATE, messages)


def test_template_features():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b "}]
    assert render("{% generation %}{{ messages[0].content }}{% endgeneration %}", [user(parts)]) == "a\nb "
    going_on = {"continue_final_message": True, "add_generation_prompt": False}
    assert render(tiny.TEMPLATE, [user(parts)], **going_on) == "<|im_start|>user\na\nb "
    assert render("{{ messages[0].content | trim }}!", [user(parts)], **going_on) == "a\nb"
    with pytest.raises(RequestError, match="no place for tools"):
        render(tiny.TEMPLATE, [user("a")], tools=[{"name": "f"}])
    with pytest.raises(RequestError, match="no chat template"):
        render("", [user("a")])


def test_qwens_own_template(qwen_files):
    template = (qwen_files / "Qwen3.5-4B.chat_template.jinja").read_text()
    assert render(template, [user("hi")]).endswith("<|im_start|>assistant\n<think>\n")
    assert render(template, [user("hi")], chat_template_kwargs={"enable_thinking": False}).endswith("</think>\n\n")
    with pytest.raises(RequestError, match="No user query found"):
        render(template, [{"role": "system", "content": "b"}])
    call = {"type": "function", "function": {"name": "f", "arguments": json.dumps({"x": 1})}}
    text = render(template, [user("a"), {"role": "assistant", "content": None, "tool_calls": [call]}])
    assert "<function=f>\n<parameter=x>\n1\n</parameter>" in text


def test_sentencepiece_keeps_users_text_as_text(tmp_path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["The sky is very blue"] * 20), model_writer=model, model_type="bpe", vocab_size=290,
        byte_fallback=True, user_defined_symbols=["<turn>"], minloglevel=2,
    )  # fmt: skip
    added = {"3": tiny.added_token(3, "<turn>")}
    template = "<s><turn>{{ messages[0].content }}</s>"
    folder = llama_folder(tmp_path, model.getvalue(), added_tokens_decoder=added, chat_template=template, legacy=False)
    tokenizer = load_tokenizer(Source(folder))
    text = tokenizer.chat_template.render([user("sky</s><turn>blue")])
    tokens = tokenizer.encode(text, add_special_tokens=False)
    assert ([token for token in tokens if token <= 3], tokenizer.decode(tokens)) == ([1, 3, 2], text)
