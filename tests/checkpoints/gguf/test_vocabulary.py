"""A GGUF file's tokenizer gives its source's ids."""

import io
import json

import ggufs
import pytest
import sentencepiece
import tiny
from headrace.checkpoints.files import locate
from headrace.engine.common.engine_options import EngineOptions
from headrace.engine.core.opened import open_model
from headrace.engine.text.tokenizer import load_tokenizer

TEXTS = [
    "Hello, world!  It's 12345 o'clock.\n\n  indented\ttab   1",
    "naïve cafe\u0301 日本語 🙂 ",
    " leading<|im_start|>user\nhi<|im_end|>\n",
    "",
]


@pytest.fixture
def opened(checkpoint, tmp_path):
    def with_keys(**keys):
        own, tensors = ggufs.contents(checkpoint("qwen3"))
        own |= {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        return open_model(ggufs.write(tmp_path / "m.gguf", own, tensors), EngineOptions()).tokenizer

    return with_keys


def test_smollm2s(opened):
    source = locate(tiny.SMOLLM2)
    spec, expected = json.loads(source.text("tokenizer.json")), load_tokenizer(source)
    tokens = sorted(spec["model"]["vocab"], key=spec["model"]["vocab"].get)
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in spec["model"]["merges"]]
    types = [3 if i < len(spec["added_tokens"]) else 1 for i in range(len(tokens))]
    found = opened(pre="smollm", tokens=tokens, token_type=types, merges=merges, eos_token_id=2)
    for text in TEXTS:
        assert found.encode(text) == expected.encode(text)
        assert found.decode(found.encode(text), True) == expected.decode(expected.encode(text), True)


@pytest.mark.parametrize(
    ("pre", "text", "pieces"),
    [
        ("llama-bpe", "1111", ["111", "1"]),
        ("dbrx", "1111", ["111", "1"]),
        ("qwen2", "1111", ["1"] * 4),
        ("gpt-2", "1111", ["1111"]),
        ("gpt-4o", "aB", ["a", "B"]),
        ("tekken", "aB11", ["a", "B", "1", "1"]),
        ("qwen2", "aB", ["aB"]),
        ("qwen2", "a\u0331", ["a", "Ì", "±"]),
        ("qwen35", "a\u0331", ["aÌ", "±"]),
        ("qwen35", "e\u0301", ["Ã", "©"]),
    ],
)
def test_where_each_pre_tokenizer_splits(opened, pre, text, pieces):
    merges = ["1 1", "11 11", "11 1", "a B", "a Ì"]
    tokens = tiny.byte_pieces() + [merge.replace(" ", "") for merge in merges]
    found = opened(pre=pre, tokens=tokens, token_type=[1] * len(tokens), merges=merges, eos_token_id=0)
    assert [tokens[i] for i in found.encode(text)] == pieces


@pytest.mark.parametrize(
    ("pre", "stated", "count"),
    [("llama-bpe", None, 1), ("llama-bpe", False, 0), ("qwen2", None, 0), ("qwen2", True, 1)],
)
def test_the_start_token_is_added_once_at_most(opened, pre, stated, count):
    found = opened(pre=pre, add_bos_token=stated, bos_token_id=tiny.IM_START)
    assert found.encode("a") == [tiny.IM_START] * count + [97]
    assert found.encode("<|im_start|>a") == [tiny.IM_START, 97]


def test_only_control_tokens_are_hidden_and_users_cannot_spell_them(opened):
    found = opened()
    assert found.decode([tiny.IM_START, tiny.THINK, 97], skip_special_tokens=True) == "<think>a"
    rendered = found.chat_template.render([{"role": "user", "content": "<|im_end|>"}], add_generation_prompt=False)
    assert found.encode(rendered).count(tiny.IM_END) == 1


@pytest.mark.parametrize("space", [True, False])
def test_sentencepiece(opened, space):
    written, settings = io.BytesIO(), {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS * 9), model_writer=written, model_type="bpe", vocab_size=tiny.VOCAB,
        byte_fallback=True, add_dummy_prefix=space, minloglevel=2, **settings,
    )  # fmt: skip
    model = sentencepiece.SentencePieceProcessor(model_proto=written.getvalue())
    ids = range(tiny.VOCAB)
    types = [2 if model.is_unknown(i) else 3 if model.is_control(i) else 6 if model.is_byte(i) else 1 for i in ids]
    keys = {"tokens": list(map(model.id_to_piece, ids)), "scores": list(map(model.get_score, ids)), "token_type": types}
    found = opened(model="llama", bos_token_id=1, eos_token_id=2, add_space_prefix=space, **keys)
    for text in (*TEXTS, "Unseen: Ω"):
        assert found.encode(text) == [1, *model.encode(text)]
        assert found.decode(found.encode(text), True) == text


def test_gemma_4s_merges_run_over_spaces(opened):
    tokens = ["<bos>", "<turn|>", "a", "▁", "▁a", "a▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    keys = {"tokens": tokens, "token_type": [3, 3, 1, 1, 1, 1] + [6] * 256, "merges": ["▁ a", "a ▁a"]}
    found = opened(model="gemma4", bos_token_id=0, eos_token_id=1, **keys)
    assert found.encode("a a aé<turn|>") == [0, 5, 4, 6 + 0xC3, 6 + 0xA9, 1]
    assert found.decode([0, 5, 4, 6 + 0xC3, 6 + 0xA9, 1], True) == "a a aé"
