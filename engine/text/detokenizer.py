"""Turns one output's tokens into text as they arrive, and watches it for stop strings."""

import codecs
from collections.abc import Sequence

from ..common.request_options import SamplingParams
from .tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], params: SamplingParams, shown: frozenset[int] = frozenset()
    ) -> None:
        """The special tokens in `shown` are never skipped."""
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if params.skip_special_tokens else frozenset()
        self._shown = shown
        self._stops = params.stop
        self._keep_stop = params.include_stop_str_in_output
        self._utf8 = _Utf8Decoder("replace")  # holds back the bytes of an unfinished character
        # SentencePiece drops a text's leading space. After a prompt with any text, the output's first space stays.
        self._first = self._skipped.issuperset(prompt)
        self.text = ""

    def add(self, token: int, stops: Sequence[str] | None = None) -> str | None:
        """Returns the stop string that this token completes, if any, having cut the text there.

        `stops` are those of the request's that apply to this token. None is all.
        """
        if token in self._skipped and token not in self._shown:
            return None
        known = len(self.text)
        self.text += self._utf8.decode(self._tokenizer.piece_bytes(token, self._first))
        self._first = False
        # The stop that is complete soonest wins, wherever it stands in the list; of two that end together, the longer.
        found = []
        for stop in self._stops if stops is None else stops:
            start = self.text.find(stop, max(known - len(stop) + 1, 0))  # it must end in the new text
            if start >= 0:
                found.append((start + len(stop), start, stop))
        if not found:
            return None
        end, start, stop = min(found)
        self.text = self.text[: end if self._keep_stop else start]
        self._utf8.reset()
        return stop

    def finish(self) -> None:
        """Bytes that never made a character become a replacement mark."""
        self.text += self._utf8.decode(b"", final=True)
        self._stops = []

    def settled(self) -> str:
        """The text that no later token can take back: all but an ending that could begin a stop string."""
        if self._keep_stop:
            return self.text
        end = len(self.text)
        for stop in self._stops:
            start = self.text.find(stop[0], max(len(self.text) - len(stop) + 1, 0))
            while 0 <= start < end:
                if stop.startswith(self.text[start:]):
                    end = start
                start = self.text.find(stop[0], start + 1)
        return self.text[:end]
