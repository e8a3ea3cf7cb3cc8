"""Compiles a JSON schema, a regex or a list of choices with llguidance, which then says what may come next."""

import functools
import json
import threading
from collections.abc import Mapping
from typing import Any, TypeAlias

from ...model.base.errors import RequestError
from ..common.interrupts import uninterrupted
from ..common.request_options import StructuredOutputsParams
from . import grammar_trial, schemas
from .tokenizer import Tokenizer

Grammar: TypeAlias = Any  # an `llguidance.LLMatcher` that has read nothing. Each output takes a copy

MAX_GRAMMAR_CHARACTERS = 1 << 20
_MAX_CALL_GRAMMAR = 1 << 22
_KEPT = 32  # compiled grammars, as a job's lines mostly share one
_LARGE = 10_000  # characters, from which a grammar is tried out before it is accepted
_TRIAL_TOKENS = 64

# One line, with fixed spacing: where any whitespace is allowed, models lose themselves in it. A keyword that llguidance
# can't enforce is an error, whatever the schema's own "x-guidance" says.
_JSON_OPTIONS: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": False,
    "coerce_one_of": False,
}


def json_rule(schema: Any, **options: Any) -> str:
    """JSON that fits a schema, as the right side of a rule in llguidance's Lark syntax."""
    plain = json.loads(_as_json({**schema, "x-guidance": _JSON_OPTIONS | options}))
    try:
        return "%json " + json.dumps(schemas.with_required_tags(plain))
    except RecursionError:
        raise RequestError("a schema is nested too deep") from None


def _as_json(value: Any) -> str:
    try:
        return json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"a schema is not JSON: {error}") from None


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def answer_rules(form: StructuredOutputsParams) -> dict[str, str]:
    """The rule `answer`, and those that it needs."""
    if len(_as_json(dict(form))) > MAX_GRAMMAR_CHARACTERS:
        raise RequestError(f"structured_outputs is over the limit of {MAX_GRAMMAR_CHARACTERS:,} characters")
    if form.choice is not None:  # as one terminal, since the parser takes only 2,000 alternatives
        return {"answer": "CHOICE", "CHOICE": " | ".join(map(literal, form.choice))}
    if form.regex is not None:
        try:
            (spec,) = json.loads(_library().LLMatcher.grammar_from_regex(form.regex))["grammars"]
        except ValueError as error:
            raise RequestError(f"structured_outputs can't be enforced: {error}") from None
        return {"answer": spec["lark_grammar"].removeprefix("start: ")}
    return {"answer": json_rule({"type": "object"} if form.json is None else form.json)}


class Grammars:
    """Threads may share it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_ids = end_ids
        self._lock = threading.Lock()  # a large grammar takes much memory while it compiles
        self._vocabularies: dict[frozenset[int], Any] = {}
        self._cached = functools.lru_cache(_KEPT)(self._compile)

    def compile(self, form: StructuredOutputsParams) -> Grammar:
        return self._cached(_lark({"start": "answer"} | answer_rules(form)), False)

    def compile_calls(self, rules: Mapping[str, str]) -> Grammar:
        """For a reply with tool calls, whose marks count as text even where they are special tokens."""
        source = _lark(rules)
        if len(source) > _MAX_CALL_GRAMMAR:
            raise RequestError(f"the tools' schemas make a grammar over the limit of {_MAX_CALL_GRAMMAR:,} characters")
        return self._cached(source, True)

    def _compile(self, source: str, with_calls: bool) -> Grammar:
        shown = self._tokenizer.call_ids & self._tokenizer.special_ids if with_calls else frozenset()
        what = "a tool's schema or the response format" if with_calls else "structured_outputs"
        with self._lock, uninterrupted():  # llguidance would swallow what a handler raises in its calls of `_Pieces`
            vocabulary = self._vocabulary(shown)
            if not grammar_trial.compiles_within_limits(source):
                raise RequestError(
                    f"{what} is too deep to compile, or takes over the limit of {grammar_trial.MAX_SECONDS} s or "
                    f"{grammar_trial.MAX_BYTES >> 30} GiB; simplify its references and patterns"
                )
            try:
                grammar = _library().LLMatcher(vocabulary, source, log_level=0)
            except UnicodeError:
                raise RequestError("a structure has half of a surrogate pair, so its text is damaged") from None
            grammar.compute_bitmask()
            tried = grammar if grammar.is_error() or len(source) < _LARGE else self._tried_out(grammar)
        if tried.is_error():
            raise RequestError(f"{what} can't be enforced: {error_of(tried)}")
        return grammar

    def _tried_out(self, grammar: Grammar) -> Grammar:
        """A copy that has read the start of an answer. llguidance meets some of its limits only while it reads."""
        matcher = grammar.deep_copy()
        quote = self._tokenizer.encode('"', False)[-1]  # it leaves a string, and so gets further
        for _ in range(_TRIAL_TOKENS):
            bias = matcher.compute_logit_bias()
            if matcher.is_stopped():
                break
            matcher.consume_token(quote if bias[quote] else len(bias.rstrip(b"\0")) - 1)
        return matcher

    def _vocabulary(self, shown: frozenset[int]) -> Any:
        """llguidance works on each id's bytes, so both tokenizer formats reach it in the same way."""
        if not self._end_ids:
            raise RequestError("structured_outputs needs a model with an end token, and this one names none")
        if shown not in self._vocabularies:
            library = _library()
            pieces = library.TokenizerWrapper(_Pieces(self._tokenizer, self._vocab_size, self._end_ids, shown))
            self._vocabularies[shown] = library.LLTokenizer(pieces, eos_token=sorted(self._end_ids))
        return self._vocabularies[shown]


def _lark(rules: Mapping[str, str]) -> str:
    return "".join(f"{name}: {rule}\n" for name, rule in rules.items())


class _Pieces:
    """A tokenizer as llguidance asks for it: each id's bytes, and a call that spells a stretch of fixed text."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: frozenset[int], shown: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = min(end_ids)
        reserved = (tokenizer.special_ids - shown) | end_ids | set(tokenizer.think_ids or ())
        self._text = {i: piece for i in range(vocab_size) if i not in reserved and (piece := tokenizer.piece_bytes(i))}
        self._ids = {piece: i for i, piece in self._text.items()}
        # To llguidance, a piece that begins with 0xFF is a special token, which never matches a grammar's text.
        self.tokens = [self._text.get(i, b"\xff<%d>" % i) for i in range(vocab_size)]

    def __call__(self, data: bytes) -> list[int]:
        usual = self._tokenizer.encode(data.decode(errors="replace"), add_special_tokens=False)
        if b"".join(self._text.get(token, b"\xff") for token in usual) == data:
            return usual
        # The tokenizer added a space, normalised, or saw a special token. The longest pieces give the exact bytes.
        tokens = []
        at = 0
        while at < len(data):
            sizes = range(min(len(data) - at, self._tokenizer.longest_piece), 0, -1)
            if not (size := next((n for n in sizes if data[at : at + n] in self._ids), 0)):
                break  # no token has this byte, and llguidance will report a dead end
            tokens.append(self._ids[data[at : at + size]])
            at += size
        return tokens


def error_of(matcher: Grammar) -> str:
    return " ".join(matcher.get_error().partition("<state>")[0].split())[:300]


def _library() -> Any:
    try:
        import llguidance
    except ImportError:
        raise RequestError("structured output needs the extra `structured`: pip install llguidance") from None
    return llguidance
