"""Follows one output through its thinking and its answer, and says which tokens may not come next."""

import copy
import enum
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np

from .grammar import Grammar, error_of
from .tokenizer import Tokenizer


class Phase(enum.Enum):
    UNDECIDED = enum.auto()  # the first token that isn't blank may open a thought
    THINKING = enum.auto()
    BETWEEN = enum.auto()  # the thought has just closed; a token of blank lines may follow
    ANSWERING = enum.auto()


def first_phase(tokenizer: Tokenizer, turn: Sequence[int], may_open: bool) -> Phase:
    """Where a prompt leaves off: in a thought, after one, or where the model may open one.

    `turn` is the prompt, or the reply's part of it. A tag before the last special token belongs to an earlier turn.
    """
    if tokenizer.think_ids is None:
        return Phase.ANSWERING
    opening, closing = tokenizer.think_ids
    for token in reversed(turn):
        if token == opening:
            return Phase.THINKING
        if token == closing:
            return Phase.BETWEEN if turn[-1] == closing else Phase.ANSWERING
        if token in tokenizer.special_ids:
            break
    return Phase.UNDECIDED if may_open else Phase.ANSWERING


class Guide:
    """A grammar binds the answer alone. A budget forces the closing tag."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        stop_ids: frozenset[int],
        phase: Phase,
        grammar: Grammar | None,
        budget: int | None,
        position: int,
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._stop_ids = stop_ids
        self._opening, self._closing = tokenizer.think_ids or (-1, -1)
        self._grammar = grammar
        self._matcher = None
        self._position = position  # of the next token
        self._deadline = None if budget is None else position + budget + (phase is Phase.UNDECIDED)
        self.phase = phase
        self.thought = phase is Phase.THINKING
        self.failure: str | None = None

    def masked_from(self) -> int | None:
        """With a grammar, that is now: any token may close the thought, and the next must then fit the grammar."""
        if self._grammar is not None:
            return self._position
        return self._deadline if self.phase in (Phase.UNDECIDED, Phase.THINKING) else None

    def banned(self) -> np.ndarray | None:
        """A bit for each id that may not come next, lowest bit first."""
        if self.phase is Phase.THINKING:
            if self._deadline is not None and self._position >= self._deadline:
                return ~self._bits([self._closing])
            return None if self._grammar is None else self._bits(self._stop_ids)  # to stop, there must be an answer
        if self._grammar is None:
            return None
        allowed = np.frombuffer(self._started().compute_bitmask(), np.uint8)[: -(-self._vocab_size // 8)]
        if self.phase is Phase.UNDECIDED:
            allowed = allowed | self._bits([self._opening])
        if self.phase is Phase.BETWEEN:
            allowed = allowed | self._bits(filter(self._is_gap, self._tokenizer.encode("\n\n", False)))
        return ~allowed

    def advance(self, token: int) -> Literal["reasoning", "answer"] | None:
        """Returns the part that the token's text belongs to. The tags, and the gap after them, belong to neither."""
        self._position += 1
        if self.phase is Phase.THINKING:
            if token == self._closing:
                self.phase = Phase.BETWEEN
            return None if token == self._closing else "reasoning"
        if self.phase is Phase.UNDECIDED and token == self._opening:
            self.phase = Phase.THINKING
            self.thought = True
            return None
        if self.phase is Phase.BETWEEN and self._is_gap(token):
            self.phase = Phase.BETWEEN if self._grammar is None else Phase.ANSWERING
            return None
        if self.phase is Phase.UNDECIDED and self._grammar is None and self._tokenizer.piece_bytes(token).isspace():
            if self._deadline is not None:
                self._deadline += 1
            return "answer"
        self.phase = Phase.ANSWERING
        if self._grammar is not None and (not self._started().consume_token(token) or self._started().is_error()):
            self.failure = f"the answer could not be kept to its structure: {error_of(self._started())}"
        return "answer"

    def forced(self) -> list[int]:
        """The next tokens, as far as the grammar leaves no choice."""
        if self._grammar is None or self.phase is not Phase.ANSWERING:
            return []
        return self._started().compute_ff_tokens()

    def fork(self) -> "Guide":
        """A copy that can go ahead, and leave this one where it is."""
        other = copy.copy(self)
        other._matcher = self._matcher and self._matcher.deep_copy()
        return other

    def release(self) -> None:
        self._matcher = None

    def _started(self) -> Grammar:
        """A matcher takes memory, so only outputs that are running have one."""
        if self._matcher is None:
            assert self._grammar is not None
            self._matcher = self._grammar.deep_copy()
        return self._matcher

    def _is_gap(self, token: int) -> bool:
        return set(self._tokenizer.piece_bytes(token)) == {ord("\n")}

    def _bits(self, tokens: Iterable[int]) -> np.ndarray:
        return as_bits(tokens, self._vocab_size)


def as_bits(tokens: Iterable[int], vocab_size: int) -> np.ndarray:
    chosen = np.zeros(vocab_size, bool)
    chosen[list(tokens)] = True
    return np.packbits(chosen, bitorder="little")
