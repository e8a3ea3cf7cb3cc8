"""The tokenizer's files and generation_config.json that a GGUF file's keys amount to."""

import enum
import json
from typing import Any, NamedTuple

from ...model.base.errors import CheckpointError, brief
from .container import Container
from .keys import Keys

Json = dict[str, Any]


class _TokenType(enum.IntEnum):
    """SentencePiece has the same numbers."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class _Splitter(NamedTuple):
    """What a name of `tokenizer.ggml.pre` stands for."""

    pattern: str | None  # None is GPT-2's
    digits_apart: bool = False
    nfc: bool = False
    whole_words: bool = False  # a piece that is in the vocabulary is taken whole
    adds_bos: bool = False


_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _by_word(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_ENDINGS}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str = "") -> str:
    upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
    lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_ONE = r"\p{N}"
_THREE = r"\p{N}{1,3}"
_SPLITTERS = {
    name: splitter
    for names, splitter in (
        ("qwen35", _Splitter(_by_word(_ONE, r"\p{L}\p{M}"), nfc=True)),
        ("qwen2 deepseek-r1-qwen", _Splitter(_by_word(_ONE), nfc=True)),
        ("llama-bpe llama3 llama-v3", _Splitter(_by_word(_THREE), whole_words=True, adds_bos=True)),
        ("dbrx smaug-bpe", _Splitter(_by_word(_THREE))),
        ("smollm starcoder refact", _Splitter(None, digits_apart=True)),
        ("gpt-2", _Splitter(None)),
        ("gpt-4o", _Splitter(_by_case(_THREE, f"{_ENDINGS}?"))),
        ("tekken pixtral", _Splitter(_by_case(_ONE), whole_words=True, adds_bos=True)),
    )
    for name in names.split()
}
_NAMED = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}
# A file names one end token, and a model may end its turn with any of these that it has as a control token.
_ENDS = {
    *("<|endoftext|>", "<|im_end|>", "<|end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
    *("<end_of_turn>", "<eos>", "<turn|>", "</s>"),
}
_GEMMA4_END = "<|tool_response>"  # it is user-defined
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SAMPLING |= {"penalty_repeat": "repetition_penalty", "mirostat": "mirostat", "xtc_probability": "xtc_probability"}


class StoredVocabulary:
    def __init__(self, container: Container) -> None:
        self._values = container.keys
        self._keys = keys = Keys(container.keys, "tokenizer.ggml.")
        self._architecture = str(container.keys.get("general.architecture"))
        self._model = keys.get("model", str) or "none"
        self._tokens = keys.get("tokens", list[str]) or []
        self._types = keys.get("token_type", list[_TokenType]) or [_TokenType.NORMAL] * len(self._tokens)
        if len(self._types) != len(self._tokens):
            raise CheckpointError("its tokens and their types differ in number; download it again")

    def files(self) -> dict[str, bytes]:
        """Empty if it has no tokenizer."""
        keys = self._keys
        if self._model in ("none", "no_vocab"):
            return {}
        for key in ("normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces"):
            keys.expect(key, False)
        settings: Json = {key: self._tokens[i] for key, name in _NAMED.items() if (i := self._id(name)) is not None}
        settings["chat_template"] = self._templates()
        if self._model == "llama":
            settings |= self._sentencepiece_settings()
            files = {"tokenizer.model": self._sentencepiece_model()}
        elif self._model in ("gpt2", "gemma4"):
            settings["tokenizer_class"] = "PreTrainedTokenizerFast"
            files = {"tokenizer.json": json.dumps(self._bpe()).encode()}
        else:
            raise CheckpointError(f"the tokenizer {brief(self._model)} is not implemented")
        return files | {"tokenizer_config.json": json.dumps(settings).encode()}

    def generation(self) -> Json:
        keys = Keys(self._values, "general.sampling.")
        found: Json = {ours: keys.get(key, int if key == "top_k" else float) for key, ours in _SAMPLING.items()}
        found["suppress_tokens"] = self._keys.get("suppress_tokens", list[int])
        ends = {self._id(name) for name in ("eos", "eot", "eom")}
        for token, (piece, kind) in enumerate(zip(self._tokens, self._types, strict=True)):
            if (kind == _TokenType.CONTROL and piece in _ENDS) or (piece == _GEMMA4_END and self._model == "gemma4"):
                ends.add(token)
        found["eos_token_id"] = sorted(token for token in ends if token is not None)
        return {key: value for key, value in found.items() if value is not None}

    def _id(self, name: str) -> int | None:
        """Some converters write -1, as an unsigned number, for none."""
        token = self._keys.get(f"{name}_token_id", int)
        return token if token is not None and 0 <= token < len(self._tokens) else None

    def _flag(self, key: str, usual: bool) -> bool:
        stated = self._keys.get(key, bool)
        return usual if stated is None else stated

    def _templates(self) -> list[Json]:
        keys = Keys(self._values, "tokenizer.")
        names = {name: f"chat_template.{name}" for name in keys.get("chat_templates", list[str]) or ()}
        found = {name: keys.get(key, str) for name, key in (names | {"default": "chat_template"}).items()}
        return [{"name": name, "template": template} for name, template in found.items() if template]

    def _added(self) -> dict[int, Json]:
        """The tokens that are matched whole. Only control tokens are hidden in output."""
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        return {
            token: flags | {"content": piece, "special": kind != _TokenType.USER_DEFINED}
            for token, (piece, kind) in enumerate(zip(self._tokens, self._types, strict=True))
            if kind in (_TokenType.CONTROL, _TokenType.USER_DEFINED, _TokenType.UNKNOWN)
        }

    def _bpe(self) -> Json:
        pieces = zip(self._tokens, self._types, strict=True)
        known = [(piece, token) for token, (piece, kind) in enumerate(pieces) if kind != _TokenType.UNUSED]
        model = {"type": "BPE", "vocab": dict(reversed(known)), "merges": self._keys.get("merges", list[str]) or []}
        spec: Json = {"version": "1.0", "added_tokens": [each | {"id": i} for i, each in self._added().items()]}
        if self._model == "gemma4":
            spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
            spec["normalizer"] = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
            spec["decoder"] = {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}]}
            return spec | {"model": model | {"byte_fallback": True}, "post_processor": self._frame(adds_bos=True)}

        splitter = self._splitter()
        bytewise = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
        steps: list[Json] = [bytewise | {"use_regex": splitter.pattern is None}]
        if splitter.pattern:
            steps.insert(
                0, {"type": "Split", "pattern": {"Regex": splitter.pattern}, "behavior": "Isolated", "invert": False}
            )
        if splitter.digits_apart:
            steps.insert(0, {"type": "Digits", "individual_digits": True})
        return spec | {
            "normalizer": {"type": "NFC"} if self._flag("normalizer.nfc", splitter.nfc) else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "model": model | {"ignore_merges": splitter.whole_words},
            "post_processor": self._frame(splitter.adds_bos),
            "decoder": steps[-1],
        }

    def _splitter(self) -> _Splitter:
        name = self._keys.get("pre", str)
        if name == "refact" and self._architecture.startswith("granite"):
            return _SPLITTERS["gpt-2"]  # as Granite's own tokenizer does. The converter can't tell the two apart
        if name not in _SPLITTERS:
            problem = f"the pre-tokenizer {brief(name)} is not implemented" if name else "it names no pre-tokenizer"
            raise CheckpointError(problem)
        return _SPLITTERS[name]

    def _frame(self, adds_bos: bool) -> Json:
        """The post-processor that adds the start and end tokens."""
        wanted = {"bos": self._flag("add_bos_token", adds_bos), "eos": self._flag("add_eos_token", False)}
        ids = {name: token for name in wanted if wanted[name] and (token := self._id(name)) is not None}
        marks = {name: [{"SpecialToken": {"id": name, "type_id": 0}}] * (name in ids) for name in wanted}
        first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        return {
            "type": "TemplateProcessing",
            "single": [*marks["bos"], first, *marks["eos"]],
            "pair": [*marks["bos"], first, second, *marks["eos"]],
            "special_tokens": {name: {"id": name, "ids": [i], "tokens": [self._tokens[i]]} for name, i in ids.items()},
        }

    def _sentencepiece_settings(self) -> Json:
        added = {token: each for token, each in self._added().items() if each["content"].strip(" \t\n▁")}
        if self._architecture == "phi3":  # its tokens take the spaces after them, which no key says
            for each in added.values():
                each["rstrip"] = each["content"] not in ("<unk>", "<s>", "<|endoftext|>")
        return {
            "tokenizer_class": "LlamaTokenizer",
            "legacy": True,
            "add_bos_token": self._flag("add_bos_token", True),
            "add_eos_token": self._flag("add_eos_token", False),
            "add_prefix_space": self._flag("add_space_prefix", True),
            "added_tokens_decoder": added,
        }

    def _sentencepiece_model(self) -> bytes:
        from sentencepiece import sentencepiece_model_pb2

        proto = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
        scores = self._keys.get("scores", list[float]) or [0.0] * len(self._tokens)
        if len(scores) != len(self._tokens):
            raise CheckpointError("its tokens and their scores differ in number; download it again")
        unknown = self._id("unknown")
        if unknown is None:
            unknown = next((i for i, piece in enumerate(self._tokens) if piece == "<unk>"), 0)
        for token, (piece, score, kind) in enumerate(zip(self._tokens, scores, self._types, strict=True)):
            if token == unknown:  # the library wants exactly one
                kind = _TokenType.UNKNOWN
            elif kind == _TokenType.UNKNOWN:
                kind = _TokenType.UNUSED
            proto.pieces.add(piece=piece.replace(" ", "▁"), score=score, type=int(kind))
        proto.trainer_spec.model_type = proto.trainer_spec.BPE
        proto.trainer_spec.byte_fallback = _TokenType.BYTE in self._types
        proto.trainer_spec.unk_piece = self._tokens[unknown]
        for name in ("bos", "eos"):
            if (named := self._id(name)) is not None:
                setattr(proto.trainer_spec, f"{name}_piece", self._tokens[named])
        proto.normalizer_spec.name = "identity"
        proto.normalizer_spec.add_dummy_prefix = self._flag("add_space_prefix", True)
        proto.normalizer_spec.remove_extra_whitespaces = False
        return proto.SerializeToString()
