"""A checkpoint's tokenizer: its vocabulary, special tokens and chat template."""

import functools
import re
from collections.abc import Iterable, Mapping

from ...checkpoints.files import Source
from ...model.base.errors import RequestError
from . import tokenizer_config
from .chat_template import ChatTemplate, find_templates
from .markup import NO_MARKUP, Markup, Quoted
from .vocabularies import Vocabulary, load_vocabulary, synthetic_vocabulary

_PLAIN_CHAT = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
# The tags round a thought, with the label that follows the opening one. The second kind is Gemma 4's.
THOUGHTS = {("<think>", "</think>"): "", ("<|channel>", "<channel|>"): "thought\n"}
THINK_TAGS = tuple(tag for tags in THOUGHTS for tag in tags)
# What models write around a tool call. Some tokenizers have these as special tokens, and others as text.
CALL_MARKS = (
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    "[CALL_ID]",
    "[ARGS]",
    "<|python_tag|>",
    "<|tool_call|>",
    "<|tool_call>",
    "<tool_call|>",
    '<|"|>',
)
_TAGS = (*THINK_TAGS, *CALL_MARKS, "<tool_response>", "</tool_response>")


class Tokenizer:
    """What the engine uses. `interface.py` has what users get."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        named: Mapping[str, str],
        templates: Mapping[str, str],
        settings: tokenizer_config.Json | None = None,
        *,
        needs_start: bool = False,
        quotes: bool = True,
        legacy: bool = False,
    ) -> None:
        """`named` are special tokens such as `eos_token`, and `settings` is tokenizer_config.json.

        A model that `needs_start` gets its start token whatever its files say. With `quotes`, users' text stays text.
        """
        self.vocabulary = vocabulary
        self.named = named
        self.settings = settings or {}
        self.extra = tokenizer_config.listed_tokens(self.settings)
        self._needs_start = needs_start
        self._legacy = legacy
        self._pieces: dict[tuple[int, bool], bytes] = {}
        self.known_ids = frozenset(vocabulary.ids.values())
        self.longest_piece = max(64, *map(len, vocabulary.ids))  # in characters; generous, as normalising may shorten
        self.bos_token_id = vocabulary.ids.get(named.get("bos_token", ""))
        self.eos_token_id = vocabulary.ids.get(named.get("eos_token", ""))
        tags = next((tags for tags in THOUGHTS if all(tag in vocabulary.ids for tag in tags)), None)
        self.think_ids = (vocabulary.ids[tags[0]], vocabulary.ids[tags[1]]) if tags else None
        self.thought_label = THOUGHTS[tags] if tags else ""
        self.call_ids = frozenset(vocabulary.ids[mark] for mark in CALL_MARKS if mark in vocabulary.ids)
        self.mark_ids = self.call_ids.union(self.think_ids or ())
        self.special_ids = vocabulary.special_ids | {vocabulary.ids[t] for t in named.values() if t in vocabulary.ids}
        self.markup = Markup(self._markup(templates)) if quotes else NO_MARKUP
        variables = ({} if legacy else tokenizer_config.named_tokens(self.settings)) | dict(named)
        self.chat_template = ChatTemplate(templates, variables, self.markup, legacy=legacy)

    def _markup(self, templates: Mapping[str, str]) -> list[str]:
        """Some vocabularies also add ordinary text, such as runs of spaces and HTML's tags."""

        def is_tag(piece: str) -> bool:
            in_a_template = piece.startswith(("<", "[")) and any(piece in source for source in templates.values())
            return in_a_template or piece in _TAGS or bool(re.fullmatch(r"<[|\uff5c].+>|<.+\|>", piece))

        ids = self.vocabulary.ids
        return [piece for piece in self.vocabulary.added if ids[piece] in self.special_ids or is_tag(piece)]

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A text that begins with the start token gets no second one."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"character {error.start} is half of a surrogate pair, so the text is damaged") from None
        if isinstance(text, Quoted):
            tokens = self.vocabulary.encode_quoted(text, self.markup)
        else:
            tokens = self.vocabulary.encode(text, add_special_tokens=False)
        if not add_special_tokens:
            return tokens
        before, after = self._frame
        if before == tokens[:1] == [self.bos_token_id] and not self._legacy:
            before = []
        return before + tokens + after

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        """An id that the vocabulary lacks decodes to nothing."""
        skipped = self.special_ids if skip_special_tokens else frozenset()
        kept = [token for token in map(int, token_ids) if token in self.known_ids and token not in skipped]
        return b"".join(self.piece_bytes(token, i == 0) for i, token in enumerate(kept)).decode(errors="replace")

    def cut(self, tokens: list[int], length: int, *, keep_end: bool, framed: bool) -> list[int]:
        """At most `length` of them. If they are `framed`, the tokens that `encode` put round the text are kept."""
        if len(tokens) <= length:
            return tokens
        before, after = map(len, self._frame) if framed else (0, 0)
        if before + after >= length:
            raise RequestError(f"a prompt that is cut to {length} tokens has only its special tokens left; allow more")
        cut = before if keep_end else length - after
        return tokens[:cut] + tokens[cut + len(tokens) - length :]

    @functools.cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """The tokens that `encode` adds before a text, and those after."""
        plain = self.vocabulary.encode("a", add_special_tokens=False)
        framed = self.vocabulary.encode("a", add_special_tokens=True)
        start = framed.index(plain[0]) if plain else len(framed)
        before = framed[:start]
        if self._needs_start and not before and self.bos_token_id is not None:
            before = [self.bos_token_id]
        return before, framed[start + len(plain) :]

    def piece_bytes(self, token: int, first: bool = False) -> bytes:
        """What a token adds to a text. It may be part of a character."""
        piece = self._pieces.get((token, first))
        if piece is None:
            piece = self.vocabulary.piece_bytes(token, first) if token in self.known_ids else b""
            self._pieces[token, first] = piece
        return piece


def load_tokenizer(
    source: Source, family: str = "", *, needs_start: bool = False, quotes: bool = True, legacy: bool = False
) -> Tokenizer | None:
    """None if the source has no tokenizer."""
    settings = tokenizer_config.read_settings(source, legacy)
    if not legacy:
        tokenizer_config.refuse_unimplemented(source, settings, family)
    vocabulary = load_vocabulary(source, settings, family, legacy)
    if vocabulary is None:
        return None
    usual = {"bos_token": "<bos>" if needs_start else "<s>", "eos_token": "</s>"}
    named = {key: piece for key, piece in usual.items() if vocabulary.ids.get(piece) in vocabulary.special_ids}
    for key in ("bos_token", "eos_token", "pad_token", "unk_token"):
        if piece := tokenizer_config.content_of(settings.get(key, named.pop(key, None))):
            named[key] = piece
    templates = find_templates(source, settings)
    return Tokenizer(vocabulary, named, templates, settings, needs_start=needs_start, quotes=quotes, legacy=legacy)


def synthetic_tokenizer(size: int) -> Tokenizer:
    return Tokenizer(synthetic_vocabulary(size), {}, {"default": _PLAIN_CHAT})
