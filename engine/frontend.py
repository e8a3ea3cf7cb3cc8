"""Checks a request and turns it into token ids. It needs no weights and no device."""

import contextlib
import logging
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias

from ..checkpoints.checkpoint import Checkpoint, open_checkpoint, reference_shape
from ..checkpoints.files import locate
from ..model.config.families import REFERENCE_MODEL
from ..model.errors import CheckpointError, OptionError, RequestError, brief
from .grammar import Grammar, Grammars
from .guide import Phase, first_phase
from .options import MAX_STOPS, EngineOptions, SamplingParams, checkpoint_defaults, suggest
from .steering import Steering
from .tokenizer import Tokenizer, load_tokenizer, synthetic_tokenizer

log = logging.getLogger("headrace")

# Text, token ids, or a mapping with one of the keys of _PROMPT_KEYS.
Prompt: TypeAlias = str | Sequence[int] | Mapping[str, Any]

CHAT_KEYS = ("add_generation_prompt", "continue_final_message", "tools", "chat_template_kwargs", "enable_thinking")
_PROMPT_KEYS = {"prompt": ("add_special_tokens",), "prompt_token_ids": (), "messages": (*CHAT_KEYS, "chat_template")}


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
    steering: Steering | None
    scored_from: int = 1  # the first position that `prompt_logprobs` covers


class Frontend:
    def __init__(self, model: str | os.PathLike[str], options: EngineOptions) -> None:
        if not isinstance(model, str | os.PathLike) or not model:
            raise CheckpointError(f"model must be a Hub name or a folder, not {brief(model)}")
        model = model if isinstance(model, str) else os.path.abspath(model)
        self.model, self.options = model, options
        built_in = options.random_weights and model == REFERENCE_MODEL and options.revision is None
        self.checkpoint: Checkpoint = reference_shape() if built_in else open_checkpoint(model, options.revision)
        self.vocab_size = self.checkpoint.config.vocab_size
        self.tokenizer_source = locate(options.tokenizer) if options.tokenizer else self.checkpoint.source
        self.tokenizer = self._open_tokenizer()
        eos = self.tokenizer.eos_token_id
        self.end_ids = self.checkpoint.end_ids | ({eos} if eos is not None and eos < self.vocab_size else set())
        self.main_end_id = eos if eos in self.end_ids else min(self.end_ids, default=None)
        if len(self.end_ids) > MAX_STOPS:
            raise CheckpointError(f"{model} names {len(self.end_ids)} end tokens, and the limit is {MAX_STOPS}")
        try:
            self.default_params = checkpoint_defaults(self.checkpoint.generation)
        except OptionError as error:
            raise CheckpointError(f"{model}: generation_config.json has {error}") from None
        self._grammars = Grammars(self.tokenizer, self.vocab_size, self.end_ids)
        self.caching = options.enable_prefix_caching is not False
        self._warned_of_bos = False

    def _open_tokenizer(self) -> Tokenizer:
        source, options = self.tokenizer_source, self.options
        if source and (tokenizer := load_tokenizer(source.folder)):
            return tokenizer
        if source is None or (options.random_weights and not options.tokenizer):
            return synthetic_tokenizer(self.vocab_size)
        raise CheckpointError(
            f"{source.folder} has no tokenizer.json or tokenizer.model; add one, or set tokenizer to a model that has"
        )

    def prepare(
        self,
        prompt: Prompt,
        params: SamplingParams | None,
        max_model_len: int,
        hidden_states: Sequence[int] | None = None,
        steering: Steering | None = None,
    ) -> Prepared:
        if not isinstance(params, SamplingParams | None):
            raise RequestError(f"sampling_params must be a SamplingParams, not {brief(params)}")
        params = (params or self.default_params).clone()  # the caller may change its own later
        text, tokens = self.tokenize(prompt, max_model_len)
        if not tokens:
            raise RequestError("the prompt is empty")
        room = max_model_len - len(tokens)
        layers = self._layers(hidden_states)
        if params.max_tokens == 0 and params.prompt_logprobs is None and not layers:
            raise RequestError("max_tokens=0 would give nothing; raise it, or ask for prompt_logprobs")
        if not isinstance(steering, Steering | None):
            raise RequestError(f"steering must be a Steering, not {brief(steering)}")
        if steering:
            steering._check(self.checkpoint.config)
        if room < 0 and params.max_tokens == 0:
            raise RequestError(
                f"there are {len(tokens)} tokens for a context of {max_model_len}; cut them or raise max_model_len"
            )
        if room < max(params.min_tokens, params.max_tokens != 0):
            wanted = f"min_tokens={params.min_tokens}" if room > 0 else "an output"
            raise RequestError(
                f"the prompt has {len(tokens)} tokens, which leaves no room for {wanted} in a context of "
                f"{max_model_len}; shorten it or raise max_model_len"
            )
        self._check_ids("the prompt", tokens)
        for name in ("stop_token_ids", "logit_bias", "allowed_token_ids"):
            self._check_ids(name, list(getattr(params, name) or ()))
        stop_ids = frozenset(params.stop_token_ids) | (frozenset() if params.ignore_eos else self.end_ids)
        if params.allowed_token_ids:
            usable = self.tokenizer.known_ids.intersection(params.allowed_token_ids)
            if not (usable - stop_ids if params.min_tokens else usable):
                raise RequestError("allowed_token_ids leaves nothing to sample: each has no text or ends too early")
        if params.thinking_token_budget is not None and not self.tokenizer.think_ids:
            raise RequestError("thinking_token_budget needs a thinking model, and this one has no <think> token")
        chat = isinstance(prompt, Mapping) and "messages" in prompt
        phase = first_phase(self.tokenizer, tokens, may_open=chat or params.thinking_token_budget is not None)
        grammar = self._grammars.compile(params.structured_outputs) if params.structured_outputs else None
        max_len = len(tokens) + (room if params.max_tokens is None else min(params.max_tokens, room))
        salt, branch = self.salt(steering, shared=params.n > 1), 0
        if text and isinstance(prompt, Mapping) and chat and self.caching and self.checkpoint.config.deltanet:
            branch = max(len(tokens) - self._header_length(prompt, text), 0)
        return Prepared(text, tokens, params, max_len, stop_ids, phase, grammar, salt, branch, layers, steering)

    def salt(self, steering: Steering | None, *, shared: bool) -> bytes | None:
        """With caching off, sequences that are `shared` still reuse each other's prompt, and no one else's."""
        if self.caching:
            return steering._salt if steering else b""
        return os.urandom(16) if shared else None

    def _header_length(self, prompt: Mapping[str, Any], text: str) -> int:
        """The tokens that open the reply. A template may write them otherwise once the reply is in the past."""
        settings: dict[str, Any] = {**prompt, "add_generation_prompt": False}
        with contextlib.suppress(RequestError):
            past = self.tokenizer.chat_template.render(**settings)
            return len(self.tokenizer.encode(text[len(os.path.commonprefix([past, text])) :], False))  # noqa: RUF071
        return 0

    def _layers(self, wanted: Any) -> dict[int, int]:
        count = len(self.checkpoint.config.mixers)
        with contextlib.suppress(RequestError):
            layers = [] if wanted is None else token_ids(wanted)
            if all(-count <= layer < count for layer in layers):
                return {layer: layer % count for layer in layers}
        raise RequestError(f"hidden_states is a list of layers from {-count} to {count - 1}, not {brief(wanted)}")

    def _check_ids(self, name: str, ids: list[int]) -> None:
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < self.vocab_size:
                raise RequestError(f"{name} has the id {token}, and this model's run from 0 to {self.vocab_size - 1}")

    def tokenize(self, prompt: Prompt, max_model_len: int) -> tuple[str | None, list[int]]:
        if not isinstance(prompt, Mapping):
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        kinds = [key for key in _PROMPT_KEYS if key in prompt]
        if len(kinds) != 1:
            raise RequestError(f"a prompt needs exactly one of {', '.join(_PROMPT_KEYS)}; got {brief(list(prompt))}")
        kind, extras = kinds[0], {key: value for key, value in prompt.items() if key != kinds[0]}
        for key in extras:
            if key not in _PROMPT_KEYS[kind]:
                raise RequestError(f"{brief(key)} does not go with {kind}{suggest(str(key), _PROMPT_KEYS[kind])}")

        if kind == "prompt_token_ids":
            return None, token_ids(prompt[kind])
        if kind == "messages":  # the template writes its own special tokens
            text, add_special = self.tokenizer.chat_template.render(prompt[kind], **extras), False
        else:
            text, add_special = prompt[kind], extras.get("add_special_tokens", True)
        if not isinstance(text, str) or not isinstance(add_special, bool):
            raise RequestError(f"prompt must be text, and add_special_tokens true or false; got {brief(prompt)}")
        if len(text) > max_model_len * self.tokenizer.longest_piece:  # spares tokenising what can't fit
            raise RequestError(
                f"the prompt has {len(text)} characters, more than a context of {max_model_len} tokens can hold; "
                "shorten it or raise max_model_len"
            )
        tokens = self.tokenizer.encode(text, add_special) if text else []
        if add_special and tokens[:2] == [self.tokenizer.bos_token_id] * 2 and not self._warned_of_bos:
            self._warned_of_bos = True
            log.warning(
                "A prompt begins with the start token and the tokenizer added another, which harms answers. "
                "Send the conversation as messages, or set add_special_tokens to false."
            )
        return text, tokens


def token_ids(values: Any) -> list[int]:
    try:
        listed = values.tolist() if hasattr(values, "tolist") else values
        if isinstance(listed, list | tuple | range) and not any(isinstance(value, bool) for value in listed):
            return list(map(operator.index, listed))
    except TypeError:
        pass
    raise RequestError(f"a prompt is text or a list of token ids, not {brief(values)}; conversations go to chat()")


def as_list(prompts: Any) -> list[Any]:
    """One prompt or many, as a list."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    listed = list(prompts.tolist() if hasattr(prompts, "tolist") else prompts)
    return [listed] if listed and isinstance(listed[0], Integral) else listed
