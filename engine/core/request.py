"""A request in progress: its completions, their text, and when each ends."""

import hashlib
from typing import Any, NamedTuple

import numpy as np

from ... import sched
from ..common.outputs import CompletionOutput, FinishReason, Logprob, RequestMetrics, RequestOutput
from ..device.programs.admit import Admission
from ..device.programs.call import Guess, Scored
from ..device.sampler import NOT_FINITE, SampledTokens, SamplerSettings, logprobs_code, token_counts
from ..text.detokenizer import Detokenizer
from ..text.guide import Guide, Phase, as_bits
from ..text.tokenizer import THINK_TAGS
from .guesses import guesses
from .opened import OpenedModel
from .preparer import Prepared
from .readings import Readings, logprob_entries

_NOT_FINITE = "the model's logits were not finite; its weights may be damaged"
_LOWEST_TEMPERATURE = 0.01


class Request:
    def __init__(
        self,
        request_id: str,
        prepared: Prepared,
        seed: int,
        opened: OpenedModel,
        changed: "dict[Request, None]",
        now: float,
    ) -> None:
        self.id = request_id
        self.prepared = prepared
        self.seed = seed
        self.completions = [Completion(self, index, opened) for index in range(prepared.params.n)]
        self.unfinished = len(self.completions)
        self._changed = changed
        self._arrival = now
        self._first_token_latency: float | None = None
        self._latency: float | None = None
        self._sent_prompt = False

    @property
    def finished(self) -> bool:
        return not self.unfinished

    def post(self, now: float) -> None:
        """Tells its inbox that there are new tokens, or that a completion has ended."""
        self._changed[self] = None
        if self._first_token_latency is None and any(completion.generated for completion in self.completions):
            self._first_token_latency = now - self._arrival
        if self.finished:
            self._latency = now - self._arrival

    def output(self, *, delta: bool = False) -> RequestOutput:
        """Everything so far or, with `delta`, what has come since the last delta."""
        first = self.completions[0]  # it alone scores the prompt
        prompt_logprobs = None
        if first.readings.scored_all and not (delta and self._sent_prompt):
            prompt_logprobs = first.readings.logprobs
            self._sent_prompt = delta
        return RequestOutput(
            request_id=self.id,
            prompt=self.prepared.text,
            prompt_token_ids=self.prepared.tokens,
            outputs=[each.output(delta) for each in self.completions if not delta or each.has_news()],
            finished=self.finished,
            metrics=RequestMetrics(self._first_token_latency, self._latency),
            prompt_logprobs=prompt_logprobs,
            num_cached_tokens=first.cached or 0,
            embedding=first.readings.embedding() if first.finish_reason == "length" else None,
        )


class _Sent(NamedTuple):
    """How much of a completion its deltas have given so far."""

    reasoning: int = 0  # characters
    text: int = 0
    raw_text: int = 0
    tokens: int = 0
    ending: FinishReason | None = None


class Completion(sched.Sequence):
    """One of a request's `n` outputs. To the scheduler it is a sequence."""

    def __init__(self, request: Request, index: int, opened: OpenedModel) -> None:
        prepared = request.prepared
        self.request = request
        self.index = index
        self.params = prepared.params
        self.prompt_len = len(prepared.tokens)
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None
        self._opened = opened
        self._stop_ids = prepared.stop_ids
        self._bad_words = prepared.bad_words
        tokenizer = opened.tokenizer
        calls = tokenizer.call_ids if prepared.extras.shows_calls else frozenset()
        self._answer = Detokenizer(tokenizer, prepared.tokens, self.params, calls)
        self._reasoning = Detokenizer(tokenizer, prepared.tokens, self.params, calls)
        self._raw = Detokenizer(tokenizer, prepared.tokens, self.params, tokenizer.mark_ids)
        self._raw_stops = [stop for stop in self.params.stop if prepared.extras.stops_anywhere or _names_a_tag(stop)]
        self._guide = Guide(
            opened.tokenizer,
            opened.vocab_size,
            prepared.stop_ids,
            prepared.phase,
            prepared.grammar,
            budget=self.params.thinking_token_budget,
            position=self.prompt_len,
        )
        self._tokenizer = opened.tokenizer if self.params.detokenize else None
        self.start_readings()
        self._logprobs: list[dict[int, Logprob]] = []
        self._total_logprob = 0.0
        self._sent = _Sent()
        self._guesses: list[Guess] = []
        super().__init__(
            tokens=list(prepared.tokens),
            max_len=prepared.max_len,
            masked_from=self._first_masked(),
            salt=prepared.salt,
            reusable=self.readings.reusable,
            likely_branch=prepared.likely_branch,
            marks=prepared.images.marks if prepared.images else {},
            group=prepared.extras.steering,
            adapter=prepared.extras.adapter.digest if prepared.extras.adapter else None,
            probed=bool(prepared.extras.steering or prepared.layers),
        )

    def start_readings(self) -> None:
        """Again after a change of weights, so that no score, state or embedding mixes two models."""
        scores_prompt = self.index == 0 and self.params.prompt_logprobs is not None
        self.readings = Readings(self.request.prepared, scores_prompt, self._tokenizer)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_len

    # What a call needs

    def admission(self) -> Admission:
        """What its slot starts with."""
        settings = self._settings()
        seen = None
        if settings.penalised():
            prompt = self.tokens[: self.prompt_len]
            seen = token_counts(prompt, self.tokens[self.prompt_len :], self._opened.vocab_size)
        bias = self._bias() if settings.biased else None
        images = self.request.prepared.images
        return Admission(settings.pack(), seen, bias, images.shift if images else 0)

    def _settings(self) -> SamplerSettings:
        params = self.params
        # Hashed, so that seeds 1 and 2 share no stream among their completions.
        key = hashlib.blake2b(f"{self.request.seed} {self.index}".encode(), digest_size=8).digest()
        # One candidate is greedy sampling, unless the logprobs are to show the temperature.
        only_the_best = params.top_k == 1 and params.logprobs_mode == "raw_logprobs"
        return SamplerSettings[Any](
            temperature=0 if only_the_best else self._temperature(),
            top_p=max(params.top_p, 1e-30),  # still above 0 in float32
            min_p=params.min_p,
            repetition_penalty=params.repetition_penalty,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            top_k=params.top_k if 0 < params.top_k < self._opened.vocab_size else 0,
            first_stop=self.prompt_len + params.min_tokens,
            biased=bool(params.logit_bias or params.allowed_token_ids or self._bad_words),
            logprobs=logprobs_code(None if params.logprobs is None else params.logprobs_mode),
            key=np.frombuffer(key, "<i4"),
            stop_ids=self._stop_ids,
        )

    def _temperature(self) -> float:
        if self.params.temperature == 0:
            return 0
        return max(self.params.temperature, _LOWEST_TEMPERATURE)

    def _bias(self) -> np.ndarray:
        params = self.params
        bias = np.zeros(self._opened.vocab_size, np.float32)
        if params.allowed_token_ids:
            bias[:] = -np.inf
            bias[params.allowed_token_ids] = 0
        if params.logit_bias:
            bias[list(params.logit_bias)] += list(params.logit_bias.values())
        if self._bad_words:
            bias[self._bad_words.always] = -np.inf
        return bias

    def scored(self, row: sched.Row, offset: int) -> list[Scored[int]]:
        """The prompt's tokens to score in a chunk that begins at `offset` in its batch."""
        temperature = 1.0
        if self.params.logprobs_mode == "temperature_logprobs" and self.params.temperature:
            temperature = self._temperature()
        # The batch's row for the position before a token predicts it.
        shift = offset - row.start - 1
        bits = int(np.float32(temperature).view(np.int32))
        positions = self.readings.scored(row)
        return [Scored(position + shift, self.tokens[position], bits, row.slot) for position in positions]

    def banned(self, row: sched.Row) -> np.ndarray | None:
        """The mask for a row that is about to run, if the row's token is one that the guide masks."""
        first_new_position = row.end - row.new_tokens + 1
        if self.finished or self.masked_from is None or first_new_position < self.masked_from:
            return None
        return self._mask(self._guide, self.tokens)

    def _mask(self, guide: Guide, tokens: list[int]) -> np.ndarray | None:
        mask = guide.banned()
        if self._bad_words and (ending := self._bad_words.banned_after(tokens, self.prompt_len)):
            bits = as_bits(ending, self._opened.vocab_size)
            return bits if mask is None else mask | bits
        return mask

    def forced(self) -> list[int]:
        return self._guide.forced()

    def guess(self, looked_up: int, most: int) -> int:
        self._guesses = guesses(self._guide, self.tokens, self._mask, looked_up, most)
        return len(self._guesses)

    def take_guesses(self, row: sched.Row) -> list[Guess]:
        """Those that were made for this row, as far as it has room."""
        taken = self._guesses[: row.count - 1]
        self._guesses = []
        return taken

    def _first_masked(self) -> int | None:
        if self._bad_words and self._bad_words.depend_on_the_output:
            return self.prompt_len
        return self._guide.masked_from()

    # What a call gives

    def accept_scores(self, positions: range, scores: SampledTokens, column: int) -> None:
        if not self.readings.add_scores(positions, scores, column):
            self.end("error", _NOT_FINITE)

    def accept_final_states(self, start: int, states: np.ndarray) -> None:
        if not self.readings.add_final_states(start, states):
            self.end("error", "the model's final states were not finite; its weights may be damaged")

    def accept(self, tokens: list[int], sampled: SampledTokens, column: int) -> list[int]:
        """Reads a call's tokens one by one, so that no result depends on how many came. Returns those up to a stop."""
        if self.finish_reason:  # scoring its prompt failed in the same call
            return []
        for step, token in enumerate(tokens):
            if token == NOT_FINITE:
                self.end("error", _NOT_FINITE)
                return tokens[:step]
            if self.params.logprobs is not None:
                self._add_logprobs(token, sampled, (step, column))
            self._read(token, count=self.generated + step + 1)
            if self.finish_reason:
                return tokens[: step + 1]
        return tokens

    def _read(self, token: int, count: int) -> None:
        """Adds the output's `count`th token to the text, and ends the completion if that is its last."""
        params = self.params
        is_stop_token = token in self._stop_ids
        section = self._guide.advance(token)
        self.masked_from = self._first_masked()
        stop_string = None
        if params.detokenize and (not is_stop_token or params.include_stop_str_in_output):
            stop_string = self._write(token, section, may_stop=count > params.min_tokens)

        if self._guide.failure:
            self.end("error", self._guide.failure)
        elif stop_string is not None:
            self.end("stop", stop_string)
        elif is_stop_token:
            is_usual_end = token == self._opened.main_end_id and not params.ignore_eos
            self.end("stop", None if is_usual_end else token)
        elif self.prompt_len + count == self.max_len:
            self.end("length")

    def _write(self, token: int, section: str | None, may_stop: bool) -> str | None:
        """Adds a token to its section's text and to the whole. Returns the stop string that it completes, if any."""
        stop = None
        if section == "answer":
            stop = self._answer.add(token, None if may_stop else ())
        elif section == "reasoning":
            self._reasoning.add(token, ())
        raw_stops = [stop] if stop else self._raw_stops
        return self._raw.add(token, raw_stops if may_stop else ()) or stop

    def _add_logprobs(self, token: int, sampled: SampledTokens, at: tuple[int, int]) -> None:
        entries = logprob_entries(sampled, at, self.params.logprobs or 0, self._tokenizer)
        self._logprobs.append(entries)
        self._total_logprob += entries[token].logprob

    def end(self, reason: FinishReason, detail: str | int | None = None) -> None:
        self.finish_reason = reason
        self.stop_reason = detail
        self._answer.finish()
        self._reasoning.finish()
        self._raw.finish()
        self._guide.release()
        self.request.unfinished -= 1

    # Its output

    def has_news(self) -> bool:
        return self.generated != self._sent.tokens or self.finish_reason != self._sent.ending

    def output(self, delta: bool) -> CompletionOutput:
        text = self._answer.settled()
        reasoning = _without_label(self._reasoning.text, self._opened.tokenizer.thought_label).strip("\n")
        raw_text = self._raw.settled()
        since = _Sent()
        if delta:
            since = self._sent
            self._sent = _Sent(len(reasoning), len(text), len(raw_text), self.generated, self.finish_reason)
        has_logprobs = self.params.logprobs is not None
        hidden_states = None
        if self.finish_reason:  # the last token was sampled and never run
            hidden_states = self.readings.states(self.prompt_len + max(self.generated - 1, 0))
        return CompletionOutput(
            index=self.index,
            text=text[since.text :],
            token_ids=self.tokens[self.prompt_len + since.tokens :],
            cumulative_logprob=self._total_logprob if has_logprobs else None,
            logprobs=self._logprobs[since.tokens :] if has_logprobs else None,
            finish_reason=self.finish_reason,
            stop_reason=self.stop_reason,
            reasoning=reasoning[since.reasoning :] if self._guide.thought else None,
            reasoning_truncated=self.finish_reason is not None and self._guide.phase is Phase.THINKING,
            hidden_states=hidden_states,
            raw_text=raw_text[since.raw_text :],
        )


def _without_label(thought: str, label: str) -> str:
    """What may yet become the label is held back."""
    return "" if label.startswith(thought) else thought.removeprefix(label)


def _names_a_tag(stop: str) -> bool:
    """Other stop strings wait for the answer."""
    return any(tag.removesuffix(">") in stop for tag in THINK_TAGS)
