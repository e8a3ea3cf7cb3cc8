"""Checks a request and turns it into token ids. It needs no weights and no device."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...checkpoints.adapters import Adapter
from ...checkpoints.pooling import Pooling
from ...model.base.errors import ContextLengthError, OptionError, RequestError, brief
from ...model.steering import Steering, check_steering, layer_indices, prefix_salt
from ...model.weights.adapters import Ranks
from ..common.request_options import SamplingParams
from ..images.placing import PromptImages
from ..text.bad_words import BadWords
from ..text.grammar import Grammar
from ..text.guide import Phase, first_phase
from ..text.tokenizer import THINK_TAGS
from .image_reader import ImageReader
from .opened import OpenedModel
from .prompts import BESIDE_ANY, Prompt, PromptReader, Truncation, given


class Extras(NamedTuple):
    """What a request may bring beside its prompt and its `SamplingParams`."""

    hidden_states: Sequence[int] | None = None
    steering: Steering | None = None
    adapter: Adapter | None = None
    pooling: Pooling | None = None  # of a request for an embedding
    max_model_len: int | None = None  # a context that is shorter than the engine's
    grammar: Grammar | None = None  # in place of one from `structured_outputs`
    salt: bytes | None = None  # that it has in common with the requests that came with it
    scored_from: int = 1  # the first position that `prompt_logprobs` covers. Below 0, it counts from the end
    shows_calls: bool = False  # the text keeps the special tokens that mark a tool call
    stops_anywhere: bool = False  # stop strings apply to a thought too


@dataclass(frozen=True)
class Prepared:
    """A request that is known to be runnable."""

    text: str | None
    tokens: list[int]
    params: SamplingParams
    max_len: int  # of prompt and output together
    stop_ids: frozenset[int]
    phase: Phase  # in which the output begins
    grammar: Grammar | None
    salt: bytes | None  # requests with equal salts share prefixes
    likely_branch: int  # where the conversation's next prompt will part from this one
    layers: dict[int, int]  # whose hidden states are wanted: from the caller's number to the index
    bad_words: BadWords | None
    extras: Extras
    images: PromptImages | None = None


class Preparer:
    """It takes no lock, so it never waits for a step."""

    def __init__(
        self,
        opened: OpenedModel,
        max_len: int,
        headless: bool = False,
        images: ImageReader | None = None,
        adapter_ranks: Ranks | None = None,
    ) -> None:
        """Only the weights show that a model is `headless`, and only the memory plan has the `adapter_ranks`."""
        self._adapter_ranks = adapter_ranks
        self.opened = opened
        self.max_len = max_len
        self.headless = headless
        self.images = images or ImageReader(opened)
        self.read = PromptReader(opened.tokenizer, self.images).read

    def tokenize(self, prompt: Prompt, max_model_len: int) -> tuple[str | None, list[int]]:
        """Returns its whole text, if it has one, and its tokens."""
        text, tokens, pictures = self.read(prompt, max_model_len)
        return text, self.images.place(tokens, pictures, is_text=False)[0]

    def prepare(self, prompt: Prompt, params: SamplingParams | None, extras: Extras | None = None) -> Prepared:
        extras = extras or Extras()
        max_model_len = extras.max_model_len or self.max_len
        if not isinstance(params, SamplingParams | None):
            raise RequestError(f"sampling_params must be a SamplingParams, not {brief(params)}")
        params = self._own_copy(params or self.opened.default_params)
        if (
            (suppressed := self.opened.defaults.params.logit_bias)
            and params.max_tokens != 0
            and not params.allowed_token_ids
        ):
            params = params.clone(logit_bias=suppressed | (params.logit_bias or {}))
        if self.headless and (params.max_tokens != 0 or params.prompt_logprobs is not None):
            raise RequestError(
                f"{self.opened.name} is an embedding model, whose checkpoint has no output head; use embed"
            )
        room = max_model_len - (0 if params.max_tokens == 0 else max(params.min_tokens, 1))
        cut = truncation(params.truncate_prompt_tokens, max(room, 1), keep_end=extras.pooling is None)
        cache_salt = prompt.get("cache_salt") if isinstance(prompt, Mapping) else None
        text, tokens, pictures = self.read(prompt, max_model_len, cut)
        tokens, images = self.images.place(tokens, pictures, text is not None, cache_salt)
        if images and cut and len(tokens) > cut.length:
            raise RequestError(f"a prompt with images can't be truncated, and this one has {len(tokens)} tokens")
        if images and extras.adapter and extras.adapter.adapts_tower:
            raise RequestError("this adapter changes the vision tower too, which is not implemented; merge it first")
        if extras.adapter and self._adapter_ranks and extras.adapter.ranks.experts > self._adapter_ranks.experts:
            raise RequestError(
                f"this adapter has the rank {extras.adapter.ranks.experts} on the routed experts, above "
                f"max_expert_lora_rank={self._adapter_ranks.experts}; raise that"
            )
        if not tokens:
            raise RequestError("the prompt is empty")
        layers = layer_indices(extras.hidden_states, self.opened.checkpoint.config)
        if params.max_tokens == 0 and params.prompt_logprobs is None and not (layers or extras.pooling):
            raise RequestError("max_tokens=0 would give nothing; raise it, or ask for prompt_logprobs")
        if extras.steering is not None:
            check_steering(extras.steering, self.opened.checkpoint.config)
        max_len = _max_len(len(tokens), params, max_model_len)
        self.check_ids("the prompt", tokens)
        stop_ids = frozenset(params.stop_token_ids)
        if not params.ignore_eos:
            stop_ids |= self.opened.end_ids
        bad_words = (
            BadWords(params.bad_words, self.opened.tokenizer, self.opened.vocab_size) if params.bad_words else None
        )
        self._check_params(params, stop_ids, bad_words.ever if bad_words else frozenset())

        chat = prompt if isinstance(prompt, Mapping) and prompt.get("messages") is not None else None
        if chat:
            phase = self._phase_of_reply(chat, text or "", tokens)
        else:
            phase = first_phase(self.opened.tokenizer, tokens, may_open=params.thinking_token_budget is not None)
        if phase in (Phase.UNDECIDED, Phase.THINKING) and params.max_tokens != 0:
            self.opened.warn_of_plain_sampling(params)
        grammar = extras.grammar
        if grammar is None and params.structured_outputs:
            grammar = self.opened.grammars.compile(params.structured_outputs)
        return Prepared(
            text=text,
            tokens=tokens,
            params=params,
            max_len=max_len,
            stop_ids=stop_ids,
            phase=phase,
            grammar=grammar,
            salt=extras.salt or self.salt(extras.steering, extras.adapter, cache_salt, shared=params.n > 1),
            likely_branch=self._likely_branch(chat, text, tokens) if chat and text else 0,
            layers=layers,
            bad_words=bad_words,
            extras=extras,
            images=images,
        )

    def _own_copy(self, params: SamplingParams) -> SamplingParams:
        """The caller may change its own later. The copy has what the engine's options add."""
        options = self.opened.options
        settings: dict[str, Any] = {"logprobs_mode": options.logprobs_mode} | params.settings()
        for name in ("logprobs", "prompt_logprobs"):
            if settings.get(name) == -1:
                settings[name] = self.opened.vocab_size
            if 0 <= options.max_logprobs < (settings.get(name) or 0):
                raise OptionError(
                    f"{name}={getattr(params, name)} is above the engine's max_logprobs={options.max_logprobs}; "
                    "lower it, or raise that"
                )
        return SamplingParams(**settings)

    def _phase_of_reply(self, conversation: Mapping[str, Any], text: str, tokens: list[int]) -> Phase:
        """A tag that a message only mentions opens and closes nothing."""
        if conversation.get("continue_final_message"):
            begun = conversation["messages"][-1].get("content")
            return first_phase(self.opened.tokenizer, tokens, may_open=not begun)
        phase = first_phase(self.opened.tokenizer, tokens, may_open=True)
        if phase is Phase.UNDECIDED or not self.opened.tokenizer.think_ids or text.rstrip().endswith(THINK_TAGS):
            return phase
        return first_phase(
            self.opened.tokenizer, tokens[self._header_start(conversation, text, tokens) :], may_open=True
        )

    def _check_params(self, params: SamplingParams, stop_ids: frozenset[int], banned: frozenset[int]) -> None:
        """What depends on the model. `SamplingParams` has checked the rest."""
        for name in ("stop_token_ids", "logit_bias", "allowed_token_ids"):
            self.check_ids(name, list(getattr(params, name) or ()))
        if params.allowed_token_ids:
            usable = self.opened.tokenizer.known_ids.intersection(params.allowed_token_ids) - banned
            if params.min_tokens:
                usable -= stop_ids
            if not usable:
                raise RequestError(
                    "allowed_token_ids leaves nothing to sample: each has no text, ends too early or ends a bad word"
                )
        if params.thinking_token_budget is not None and not self.opened.tokenizer.think_ids:
            raise RequestError("thinking_token_budget needs a thinking model, and this one has no <think> token")
        if params.thinking_token_budget is not None and banned.intersection(self.opened.tokenizer.think_ids or ()):
            raise RequestError("bad_words could ban the token that thinking_token_budget forces; set only one")

    def salt(
        self, steering: Steering | None, adapter: Adapter | None, cache_salt: object, *, shared: bool
    ) -> bytes | None:
        """With caching off, sequences that are `shared` still reuse each other's prompt, and no one else's."""
        if not isinstance(cache_salt, str | None):
            raise RequestError(f"cache_salt must be text, not {brief(cache_salt)}")
        if not self.opened.caching:
            return os.urandom(16) if shared else None
        if not (adapter or cache_salt):
            return prefix_salt(steering)
        return hashlib.sha256(ascii((prefix_salt(steering), adapter and adapter.digest, cache_salt)).encode()).digest()

    def _likely_branch(self, conversation: Mapping[str, Any], text: str, tokens: list[int]) -> int:
        """A template may write the reply's header otherwise once the reply is in the past."""
        if not (
            self.opened.caching and self.opened.checkpoint.config.deltanet
        ):  # only recurrent state needs a snapshot there
            return 0
        return self._header_start(conversation, text, tokens)

    def _header_start(self, conversation: Mapping[str, Any], text: str, tokens: list[int]) -> int:
        """The position where the template's opening of the reply begins."""
        settings = {key: value for key, value in given(conversation).items() if key not in BESIDE_ANY}
        settings["add_generation_prompt"] = False
        try:
            past = self.opened.tokenizer.chat_template.render(**settings)
            header = text[len(os.path.commonprefix([past, text])) :]  # noqa: RUF071
            return max(len(tokens) - len(self.opened.tokenizer.encode(header, False)), 0)
        except RequestError:
            return len(tokens)

    def check_ids(self, name: str, ids: list[int]) -> None:
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < self.opened.vocab_size:
                raise RequestError(
                    f"{name} has the id {token}, and this model's run from 0 to {self.opened.vocab_size - 1}"
                )


def _max_len(prompt_len: int, params: SamplingParams, max_model_len: int) -> int:
    """Of the prompt and the output together."""
    room = max_model_len - prompt_len
    if params.max_tokens == 0:
        if room < 0:
            raise ContextLengthError(
                f"there are {prompt_len} tokens for a context of {max_model_len}; cut them or raise max_model_len",
                max_model_len,
            )
    elif room < max(params.min_tokens, 1):
        wanted = f"min_tokens={params.min_tokens}" if room > 0 else "an output"
        raise ContextLengthError(
            f"the prompt has {prompt_len} tokens, which leaves no room for {wanted} in a context of "
            f"{max_model_len}; shorten it or raise max_model_len",
            max_model_len,
        )
    if params.max_tokens is None:
        return max_model_len
    return min(prompt_len + params.max_tokens, max_model_len)


def truncation(length: int | None, room: int, *, keep_end: bool) -> Truncation | None:
    """For `truncate_prompt_tokens`. `room` is the most that fit."""
    return None if length is None else Truncation(room if length == -1 else min(length, room), keep_end)
