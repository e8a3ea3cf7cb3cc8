"""Checks a request and turns it into token ids. It needs no weights and no device."""

import contextlib
import copy
import functools
import hashlib
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...checkpoints.adapters import Adapter
from ...checkpoints.checkpoint import Checkpoint, open_checkpoint, reference_shape
from ...checkpoints.files import ADAPTER_CONFIG, Hub, Source, locate, read_text
from ...checkpoints.pooling import Embedder, Pooling, read_embedder
from ...model.base.errors import CheckpointError, ContextLengthError, OptionError, RequestError, brief
from ...model.config.families import REFERENCE_MODEL
from ..common.engine_options import MAX_STOPS, RELEASES, EngineOptions, SamplingParams
from ..common.steering import Steering, check_steering, prefix_salt
from ..text.bad_words import BadWords
from ..text.grammar import Grammar, Grammars
from ..text.guide import Phase, first_phase
from ..text.interface import TokenizerInterface
from ..text.tokenizer import THINK_TAGS, Tokenizer, load_tokenizer, synthetic_tokenizer
from .adapters import AdapterShelf
from .legacy import legacy_checkpoint
from .prompts import Prompt, PromptReader, Truncation, given, token_ids
from .sampling_defaults import read_defaults

log = logging.getLogger("headrace")

# Under none of these, a thinking model may think without end.
_CURBS = ("top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")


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
    adapter: Adapter | None = None
    bad_words: BadWords | None = None
    pooling: Pooling | None = None  # of a request for an embedding
    scored_from: int = 1  # the first position that `prompt_logprobs` covers
    shows_calls: bool = False  # the text keeps the special tokens that mark a tool call
    stops_anywhere: bool = False  # stop strings apply to a thought too


class Frontend:
    def __init__(self, model: str | os.PathLike[str], options: EngineOptions, *, legacy: bool = False) -> None:
        """`legacy` is for a batch job that release 0.1.0 began: see `legacy.py`."""
        if not isinstance(model, str | os.PathLike) or not model:
            raise CheckpointError(f"model must be a Hub name or a folder, not {brief(model)}")
        model = model if isinstance(model, str) else os.path.abspath(model)
        self.model = model
        self._hub = Hub(options.download_dir, options.hf_token)
        self.legacy = legacy
        checkpoint = self._open_checkpoint(options)
        self.checkpoint = legacy_checkpoint(checkpoint) if legacy else checkpoint
        self.vocab_size = self.checkpoint.config.vocab_size
        self.adapters = AdapterShelf(options, self.checkpoint.config, self._hub)
        self.options = self._settled(options)
        if not legacy:
            self._refuse_other_weights()
        self.tokenizer_source = self._locate_tokenizer()
        self.tokenizer = self._open_tokenizer()
        if template := options.chat_template:
            self.tokenizer.chat_template.replace(
                template if "{" in template else read_text(Path(template).expanduser())
            )
        self.tokenize = PromptReader(self.tokenizer).tokenize
        self.headless = False  # only the tensors show that, so the engine sets it
        eos = self.tokenizer.eos_token_id
        self.end_ids = self.checkpoint.end_ids
        if eos is not None and eos < self.vocab_size:
            self.end_ids = self.end_ids | {eos}
        self.main_end_id = eos if eos in self.end_ids else min(self.end_ids, default=None)
        if len(self.end_ids) > MAX_STOPS:
            raise CheckpointError(f"{model} names {len(self.end_ids)} end tokens, and the limit is {MAX_STOPS}")
        try:
            self._defaults = read_defaults(self.checkpoint, options, legacy)
        except OptionError as error:
            raise CheckpointError(f"{model}: generation_config.json has {error}") from None
        self.draft_checkpoint = self._open_draft_model()
        self.grammars = Grammars(self.tokenizer, self.vocab_size, self.end_ids)
        self.caching = options.enable_prefix_caching is not False
        self._warned_of_sampling = False

    def as_legacy(self) -> "Frontend":
        """For such a job on an engine that is already running."""
        other = copy.copy(self)
        other.legacy = True
        other.checkpoint = legacy_checkpoint(self.checkpoint)
        other.tokenizer = other._open_tokenizer()
        if (template := self.tokenizer.chat_template).replaced:
            other.tokenizer.chat_template.replace(template.source(with_tools=False))
        other.tokenize = PromptReader(other.tokenizer).tokenize
        other._defaults = read_defaults(self.checkpoint, self.options, legacy=True)
        vars(other).pop("embedder", None)
        return other

    def _refuse_other_weights(self) -> None:
        """Where transformers would run something else than the model's usual files."""
        source = self.checkpoint.source
        if source and source.has(ADAPTER_CONFIG) and self.options.enable_lora is None:
            raise CheckpointError(
                f"{self.model} has a LoRA adapter beside its weights; set enable_lora=False if it is merged into "
                "them, or else name the folder in lora_modules or a lora_request"
            )
        if named := self.checkpoint.settings.get("transformers_weights"):
            raise CheckpointError(f"{self.model} has transformers_weights={brief(named)}, which is not implemented")

    def _open_checkpoint(self, options: EngineOptions) -> Checkpoint:
        built_in = self.model == REFERENCE_MODEL and options.revision is None and not options.hf_overrides
        if options.random_weights and built_in:
            return reference_shape()
        return open_checkpoint(self.model, options.revision, self._hub, options.hf_overrides)

    def _settled(self, options: EngineOptions) -> EngineOptions:
        """With what the files decide."""
        if options.quantization in RELEASES:
            scheme = self.checkpoint.scheme
            if not scheme or scheme.layout not in RELEASES[options.quantization]:
                raise OptionError(
                    f"quantization={options.quantization!r} names a release in that format, and {self.model} is none; "
                    "leave it unset, or set it to 'int4' to round the weights"
                )
            options = options.clone(quantization=None)
        if self.adapters.enabled:
            options = options.clone(enable_lora=True, max_lora_rank=self.adapters.most_rank)
        return options

    def _locate_tokenizer(self) -> Source | None:
        options = self.options
        if not options.tokenizer and options.tokenizer_revision in (None, options.revision):
            return self.checkpoint.source
        return locate(options.tokenizer or self.model, options.tokenizer_revision, self._hub)

    @functools.cached_property
    def embedder(self) -> Embedder:
        """Read on first use, so that a fault in it keeps no one from generating."""
        if self.checkpoint.settings.get("auto_map") and not self.legacy:
            raise CheckpointError(
                f"{self.model} has code of its own (auto_map), which isn't run and may give other embeddings; "
                "if it is the usual causal model, set hf_overrides={'auto_map': None}"
            )
        return read_embedder(self.checkpoint.source, self.legacy)

    @property
    def default_params(self) -> SamplingParams:
        if setting := self._defaults.unimplemented:
            raise CheckpointError(
                f"{self.model} recommends {setting}, which is not implemented; "
                "set generation_config='vllm' to leave out its sampling defaults"
            )
        return self._defaults.params

    def tokenizer_interface(self, max_len: int) -> TokenizerInterface:
        return TokenizerInterface(self.tokenizer, self.options.tokenizer or self.model, max_len)

    def _open_tokenizer(self) -> Tokenizer:
        source = self.tokenizer_source
        options = self.options
        family = self.checkpoint.family
        # Gemma can't do without its start token, which some of its releases leave to the chat template.
        needs_start = family.startswith("gemma") and not (self.checkpoint.embeds or self.legacy)
        quotes = not (options.allow_special_tokens or self.legacy)
        tokenizer = source and load_tokenizer(
            source, family, needs_start=needs_start, quotes=quotes, legacy=self.legacy
        )
        if tokenizer:
            return tokenizer
        if source is None or (options.random_weights and not options.tokenizer):
            return synthetic_tokenizer(self.vocab_size)
        raise CheckpointError(
            f"{source.folder} has no tokenizer.json or tokenizer.model; add one, or set tokenizer to a model that has"
        )

    def _open_draft_model(self) -> Checkpoint | None:
        """Its vocabulary may be padded to another size, and may leave out the text of ids that it has rows for."""
        speculative = self.options.speculative_config
        if not speculative or not speculative.model:
            return None
        draft = open_checkpoint(speculative.model, speculative.revision, self._hub)
        assert draft.source is not None
        size = draft.config.vocab_size
        own_ids = sorted(token for token in self.tokenizer.known_ids if token < self.vocab_size)
        tokenizer = load_tokenizer(draft.source, draft.family, legacy=self.legacy)
        difference = None
        if own_ids[-1] >= size or (tokenizer is None and size != self.vocab_size):
            difference = f"it has {size} ids, and the model {self.vocab_size}"
        elif tokenizer and self.tokenizer_source:
            for token in filter(tokenizer.known_ids.__contains__, own_ids):
                ours, theirs = (each.piece_bytes(token) for each in (self.tokenizer, tokenizer))
                if ours != theirs:
                    difference = f"its id {token} is {brief(theirs)}, and the model's is {brief(ours)}"
                    break
        if difference:
            raise CheckpointError(
                f"the draft model {speculative.model} has another vocabulary: {difference}; use one of the same family"
            )
        return draft

    def tokens_with_text(self) -> np.ndarray:
        """bool [vocab]. A head may have more rows than the tokenizer has pieces."""
        known = np.zeros(self.vocab_size, bool)
        known[[token for token in self.tokenizer.known_ids if token < self.vocab_size]] = True
        return known

    def prepare(
        self,
        prompt: Prompt,
        params: SamplingParams | None,
        max_model_len: int,
        hidden_states: Sequence[int] | None = None,
        steering: Steering | None = None,
        adapter: Adapter | None = None,
        pooling: Pooling | None = None,
    ) -> Prepared:
        if not isinstance(params, SamplingParams | None):
            raise RequestError(f"sampling_params must be a SamplingParams, not {brief(params)}")
        params = self._own_copy(params or self.default_params)
        if (suppressed := self._defaults.params.logit_bias) and params.max_tokens != 0 and not params.allowed_token_ids:
            params = params.clone(logit_bias=suppressed | (params.logit_bias or {}))
        if self.headless and (params.max_tokens != 0 or params.prompt_logprobs is not None):
            raise RequestError(f"{self.model} is an embedding model, whose checkpoint has no output head; use embed")
        room = max_model_len - (0 if params.max_tokens == 0 else max(params.min_tokens, 1))
        cut = truncation(params.truncate_prompt_tokens, max(room, 1), keep_end=pooling is None)
        text, tokens = self.tokenize(prompt, max_model_len, cut)
        if not tokens:
            raise RequestError("the prompt is empty")
        layers = self._layers(hidden_states)
        if params.max_tokens == 0 and params.prompt_logprobs is None and not (layers or pooling):
            raise RequestError("max_tokens=0 would give nothing; raise it, or ask for prompt_logprobs")
        if steering is not None:
            check_steering(steering, self.checkpoint.config)
        max_len = _max_len(len(tokens), params, max_model_len)
        self.check_ids("the prompt", tokens)
        stop_ids = frozenset(params.stop_token_ids)
        if not params.ignore_eos:
            stop_ids |= self.end_ids
        bad_words = BadWords(params.bad_words, self.tokenizer, self.vocab_size) if params.bad_words else None
        self._check_params(params, stop_ids, bad_words.ever if bad_words else frozenset())
        cache_salt = prompt.get("cache_salt") if isinstance(prompt, Mapping) else None

        is_chat = isinstance(prompt, Mapping) and prompt.get("messages") is not None
        if is_chat:
            phase = self._phase_of_reply(prompt, text or "", tokens)
        else:
            phase = first_phase(self.tokenizer, tokens, may_open=params.thinking_token_budget is not None)
        if phase in (Phase.UNDECIDED, Phase.THINKING) and params.max_tokens != 0:
            self.warn_of_plain_sampling(params)
        return Prepared(
            text=text,
            tokens=tokens,
            params=params,
            max_len=max_len,
            stop_ids=stop_ids,
            phase=phase,
            grammar=self.grammars.compile(params.structured_outputs) if params.structured_outputs else None,
            salt=self.salt(steering, adapter, cache_salt, shared=params.n > 1),
            likely_branch=self._likely_branch(prompt, text, tokens) if is_chat and text else 0,
            layers=layers,
            steering=steering,
            adapter=adapter,
            bad_words=bad_words,
            pooling=pooling,
        )

    def _own_copy(self, params: SamplingParams) -> SamplingParams:
        """The caller may change its own later. The copy has what the engine's options add."""
        options = self.options
        settings: dict[str, Any] = {"logprobs_mode": options.logprobs_mode} | params.settings()
        for name in ("logprobs", "prompt_logprobs"):
            if settings.get(name) == -1:
                settings[name] = self.vocab_size
            if 0 <= options.max_logprobs < (settings.get(name) or 0):
                raise OptionError(
                    f"{name}={getattr(params, name)} is above the engine's max_logprobs={options.max_logprobs}; "
                    "lower it, or raise that"
                )
        return SamplingParams(**settings)

    def _phase_of_reply(self, conversation: Any, text: str, tokens: list[int]) -> Phase:
        """A tag that a message only mentions opens and closes nothing."""
        if conversation.get("continue_final_message"):
            begun = conversation["messages"][-1].get("content")
            return first_phase(self.tokenizer, tokens, may_open=not begun)
        phase = first_phase(self.tokenizer, tokens, may_open=True)
        if phase is Phase.UNDECIDED or not self.tokenizer.think_ids or text.rstrip().endswith(THINK_TAGS):
            return phase
        return first_phase(self.tokenizer, tokens[self._header_start(conversation, text, tokens) :], may_open=True)

    def warn_of_plain_sampling(self, params: SamplingParams) -> None:
        """Once, for a thinking model whose checkpoint recommends no sampling settings."""
        has_defaults = self._defaults.params.model_fields_set - {"max_tokens", "stop", "logit_bias"}
        curbed = params.model_fields_set.intersection(_CURBS) or params.thinking_token_budget is not None
        if self.tokenizer.think_ids and not (has_defaults or curbed or self._warned_of_sampling):
            self._warned_of_sampling = True
            log.warning(
                "%s is a thinking model with no sampling defaults in generation_config.json, and under plain sampling "
                "it may think without end. Set those of its model card; Qwen3.5's are temperature=1.0, top_p=0.95, "
                "top_k=20 and presence_penalty=1.5",
                self.model,
            )

    def _check_params(self, params: SamplingParams, stop_ids: frozenset[int], banned: frozenset[int]) -> None:
        """What depends on the model. `SamplingParams` has checked the rest."""
        for name in ("stop_token_ids", "logit_bias", "allowed_token_ids"):
            self.check_ids(name, list(getattr(params, name) or ()))
        if params.allowed_token_ids:
            usable = self.tokenizer.known_ids.intersection(params.allowed_token_ids) - banned
            if params.min_tokens:
                usable -= stop_ids
            if not usable:
                raise RequestError(
                    "allowed_token_ids leaves nothing to sample: each has no text, ends too early or ends a bad word"
                )
        if params.thinking_token_budget is not None and not self.tokenizer.think_ids:
            raise RequestError("thinking_token_budget needs a thinking model, and this one has no <think> token")
        if params.thinking_token_budget is not None and banned.intersection(self.tokenizer.think_ids or ()):
            raise RequestError("bad_words could ban the token that thinking_token_budget forces; set only one")

    def salt(
        self, steering: Steering | None, adapter: Adapter | None, cache_salt: Any, *, shared: bool
    ) -> bytes | None:
        """With caching off, sequences that are `shared` still reuse each other's prompt, and no one else's."""
        if not isinstance(cache_salt, str | None):
            raise RequestError(f"cache_salt must be text, not {brief(cache_salt)}")
        if not self.caching:
            return os.urandom(16) if shared else None
        if not (adapter or cache_salt):
            return prefix_salt(steering)
        return hashlib.sha256(ascii((prefix_salt(steering), adapter and adapter.digest, cache_salt)).encode()).digest()

    def _likely_branch(self, conversation: Any, text: str, tokens: list[int]) -> int:
        """A template may write the reply's header otherwise once the reply is in the past."""
        if not (self.caching and self.checkpoint.config.deltanet):  # only recurrent state needs a snapshot there
            return 0
        return self._header_start(conversation, text, tokens)

    def _header_start(self, conversation: Any, text: str, tokens: list[int]) -> int:
        """The position where the template's opening of the reply begins."""
        settings: dict[str, Any] = given(conversation) | {"add_generation_prompt": False}
        settings.pop("cache_salt", None)
        try:
            past = self.tokenizer.chat_template.render(**settings)
            header = text[len(os.path.commonprefix([past, text])) :]  # noqa: RUF071
            return max(len(tokens) - len(self.tokenizer.encode(header, False)), 0)
        except RequestError:
            return len(tokens)

    def _layers(self, wanted: Any) -> dict[int, int]:
        count = len(self.checkpoint.config.mixers)
        with contextlib.suppress(RequestError):
            layers = [] if wanted is None else token_ids(wanted)
            if all(-count <= layer < count for layer in layers):
                return {layer: layer % count for layer in layers}
        raise RequestError(f"hidden_states is a list of layers from {-count} to {count - 1}, not {brief(wanted)}")

    def check_ids(self, name: str, ids: list[int]) -> None:
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < self.vocab_size:
                raise RequestError(f"{name} has the id {token}, and this model's run from 0 to {self.vocab_size - 1}")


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
