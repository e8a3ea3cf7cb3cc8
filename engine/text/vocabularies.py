"""The two tokenizer formats, `tokenizer.json` and SentencePiece's `tokenizer.model`, behind one small interface."""

import functools
import itertools
import json
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import tokenizers

from ...checkpoints.files import Source
from ...model.base.errors import CheckpointError
from . import tokenizer_config
from .markup import NO_MARKUP, Markup, Quoted
from .tokenizer_config import Json

# Byte-level vocabularies spell printable Latin-1 bytes as themselves, and the others as U+0100 onwards.
_PRINTABLE = [b for b in range(256) if 33 <= b <= 126 or (b >= 161 and b != 173)]
_BYTE_OF = {chr(b): b for b in _PRINTABLE} | {
    chr(256 + i): b for i, b in enumerate(b for b in range(256) if b not in _PRINTABLE)
}


class Vocabulary(Protocol):
    ids: dict[str, int]  # by piece
    special_ids: frozenset[int]
    added: frozenset[str]  # the pieces that are matched whole, before the rest of a text is split
    base_size: int  # without the added tokens

    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    def encode_quoted(self, text: Quoted, markup: Markup) -> list[int]:
        """Markup that spans a break is spelled in ordinary pieces. No special tokens are added."""

    def piece_bytes(self, token: int, first: bool) -> bytes:
        """What a known token adds to a text. `first`: it begins the text, where a leading space may be dropped."""


class JsonVocabulary:
    def __init__(self, read_spec: Callable[[], Json]) -> None:
        spec = read_spec()
        listed = spec.get("added_tokens") or []
        self._tokenizer = _built(spec)
        self._key = secrets.token_hex(16)
        self._keyed = functools.cache(lambda markup: _built(self._renamed(read_spec(), markup)))
        self.ids = self._tokenizer.get_vocab()
        self.added = frozenset(token["content"] for token in listed)
        self.special_ids = frozenset(self.ids[token["content"]] for token in listed if token["special"])
        self.base_size = len(spec["model"]["vocab"])
        self._anchor = [self.ids.get("a", min(self.ids.values()))]
        self._anchor_length = len(self._decode(self._anchor))
        self._byte_level = '"ByteLevel"' in json.dumps(spec.get("decoder"))

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def encode_quoted(self, text: Quoted, markup: Markup) -> list[int]:
        """The library can't leave out some matches of a token. So a second tokenizer knows markup only by a key."""
        starts = [found.start() for found in text.matches(markup.pattern)]
        plain = str(text)
        keyed = self._key.join(plain[start:end] for start, end in itertools.pairwise((0, *starts, len(plain))))
        return self._keyed(markup).encode(keyed, add_special_tokens=False).ids

    def _renamed(self, spec: Json, markup: Markup) -> Json:
        def name(piece: str) -> str:
            return self._key + piece if piece in markup.tokens else piece

        def is_plain(merge: str | list[str]) -> bool:
            pair = merge.split(" ") if isinstance(merge, str) else merge
            return markup.tokens.isdisjoint((*pair, "".join(pair)))

        model = dict(spec["model"])
        if isinstance(model["vocab"], dict):
            model["vocab"] = {name(piece): i for piece, i in model["vocab"].items()}
        else:
            model["vocab"] = [[name(piece), score] for piece, score in model["vocab"]]
        if model.get("merges"):
            model["merges"] = list(filter(is_plain, model["merges"]))
        if model.get("unk_token"):
            model["unk_token"] = name(model["unk_token"])
        added = [token | {"content": name(token["content"])} for token in spec["added_tokens"]]
        return spec | {"model": model, "added_tokens": added, "post_processor": None}

    def piece_bytes(self, token: int, first: bool) -> bytes:
        text = self._decode([token]) if first else self._decode([*self._anchor, token])[self._anchor_length :]
        if "\ufffd" in text:  # part of a character: the library can only give text, so read the piece's own spelling
            piece = self._tokenizer.id_to_token(token)
            if re.fullmatch("<0x[0-9A-Fa-f]{2}>", piece):
                return bytes.fromhex(piece[3:5])
            if self._byte_level and all(letter in _BYTE_OF for letter in piece):
                return bytes(_BYTE_OF[letter] for letter in piece)
        return text.encode()

    def _decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False)


def _built(spec: Json) -> Any:
    """A prompt is never cut or padded, whatever the file was saved with."""
    tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(spec | {"truncation": None, "padding": None}))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # since tokenizers 1.0


class SentencePieceVocabulary:
    """Follows transformers' SentencePiece tokenizer for Llama: `add_bos_token`, `add_eos_token` and `legacy`."""

    def __init__(self, content: bytes, added: Mapping[int, Json], settings: Json) -> None:
        import sentencepiece

        self._model = model = sentencepiece.SentencePieceProcessor()
        model.load_from_serialized_proto(content)
        own = range(model.get_piece_size())
        self.base_size = len(own)
        controls = {i: model.id_to_piece(i) for i in own if model.is_control(i) or model.is_unknown(i)}
        self._literals = controls | {i: token["content"] for i, token in added.items()}
        self.ids = {model.id_to_piece(i): i for i in own} | {piece: i for i, piece in self._literals.items()}
        self.added = frozenset(self._literals.values())
        self.special_ids = frozenset(controls) | {i for i, token in added.items() if token.get("special")}

        def pattern(i: int) -> str:
            left, right = (r"\s*" if added.get(i, {}).get(side) else "" for side in ("lstrip", "rstrip"))
            return left + re.escape(self._literals[i]) + right

        longest_first = sorted(self._literals, key=lambda i: -len(self._literals[i]))
        self._literal_pattern = re.compile("|".join(map(pattern, longest_first)))
        self._legacy = settings.get("legacy", True)
        self._prefix_space = settings.get("add_prefix_space") is not False
        self._adds_space = model.normalize("a") != "a"
        self._before = [model.bos_id()] if settings.get("add_bos_token", True) and model.bos_id() >= 0 else []
        self._after = [model.eos_id()] if settings.get("add_eos_token") and model.eos_id() >= 0 else []

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        tokens = self._encode(text, self._literal_pattern.finditer(text), NO_MARKUP)
        return self._before + tokens + self._after if add_special_tokens else tokens

    def encode_quoted(self, text: Quoted, markup: Markup) -> list[int]:
        return self._encode(str(text), text.matches(self._literal_pattern), markup)

    def _encode(self, text: str, literals: Iterable[re.Match[str]], quoted: Markup) -> list[int]:
        tokens = []
        at = 0
        for found in literals:
            tokens += self._encode_plain(text[at : found.start()], at == 0, quoted)
            tokens.append(self.ids[found[0]] if found[0] in self.ids else self.ids[found[0].strip()])
            at = found.end()
        return tokens + self._encode_plain(text[at:], at == 0, quoted)

    def _encode_plain(self, text: str, first: bool, quoted: Markup) -> list[int]:
        """The library itself matches a model's user-defined pieces, so `quoted` ones are spelled letter by letter."""
        if not text:
            return []
        spaced = self._prefix_space and (self._legacy or first)
        tokens = []
        for token in self._model.encode(text) if spaced else self._encode_unspaced(text):
            if self._literals.get(token) in quoted.tokens and not self._model.is_unknown(token):
                tokens += [each for letter in self._literals[token] for each in self._encode_unspaced(letter)]
            else:
                tokens.append(token)
        return tokens

    def _encode_unspaced(self, text: str) -> list[int]:
        """SentencePiece puts a space before any text. A lead-in that no piece spans takes that space instead."""
        lead_in = "\U0010fffd"
        tokens = self._model.encode(lead_in + text)[len(self._model.encode(lead_in)) :]
        return tokens or self._model.encode(text)[-1:]  # unknown characters merge into the lead-in's <unk>

    def piece_bytes(self, token: int, first: bool) -> bytes:
        if token in self._literals:
            return self._literals[token].encode()
        piece = self._model.id_to_piece(token)
        if self._model.is_byte(token):
            return bytes.fromhex(piece[3:5])
        text = piece.replace("▁", " ")
        return (text.removeprefix(" ") if first and self._adds_space and self._prefix_space else text).encode()


def load_vocabulary(source: Source, settings: Json, family: str, legacy: bool) -> Vocabulary | None:
    """`settings` is tokenizer_config.json. None if the source has no tokenizer."""
    name = next(filter(source.has, ("tokenizer.json", "tokenizer.model")), None)
    if name is None:
        return None
    try:
        if name == "tokenizer.json":
            return JsonVocabulary(lambda: tokenizer_config.configured(source, settings, family, legacy))
        added = tokenizer_config.added_tokens(source, settings)
        return SentencePieceVocabulary(source.small_files(name)[name], added, settings)
    except CheckpointError:
        raise
    except Exception as error:  # both libraries raise bare exceptions
        reason = str(error).strip()[:200]
        raise CheckpointError(f"{source.folder / name} is damaged ({reason}); download it again") from None


def synthetic_vocabulary(size: int) -> Vocabulary:
    """For random weights: one id a byte, then made-up words, so that detokenising does its usual work."""
    pieces = sorted(_BYTE_OF, key=_BYTE_OF.__getitem__) + [f"Ġw{i}" for i in range(256, size)]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    model = {"type": "BPE", "vocab": {piece: i for i, piece in enumerate(pieces)}, "merges": []}
    spec = {"version": "1.0", "model": model, "pre_tokenizer": byte_level, "decoder": byte_level}
    return JsonVocabulary(lambda: spec)
