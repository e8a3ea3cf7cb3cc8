"""A model's small files, read and checked under an engine's options. It needs no weights and no device."""

import dataclasses
import functools
import logging
import os
from pathlib import Path

import numpy as np

from ...checkpoints.checkpoint import Checkpoint, locate_model, open_checkpoint, reference_shape
from ...checkpoints.files import ADAPTER_CONFIG, Hub, Source, read_text
from ...checkpoints.pooling import Embedder, read_embedder
from ...checkpoints.vision import Vision, open_vision
from ...model.base.errors import CheckpointError, OptionError, brief
from ...model.config.families import REFERENCE_MODEL
from ..common.engine_options import RELEASES, EngineOptions
from ..common.request_options import MAX_STOPS, SamplingParams
from ..text.grammar import Grammars
from ..text.sample import sample_ids
from ..text.tokenizer import Tokenizer, load_tokenizer, synthetic_tokenizer
from .adapters import AdapterShelf
from .legacy import legacy_checkpoint
from .sampling_defaults import SamplingDefaults, read_defaults

log = logging.getLogger("headrace")

# Under none of these, a thinking model may think without end.
_CURBS = ("top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")


@dataclasses.dataclass(frozen=True, eq=False)
class OpenedModel:
    name: str  # a Hub name or a folder
    options: EngineOptions  # with what the files decide
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    tokenizer_source: Source | None
    adapters: AdapterShelf
    defaults: SamplingDefaults
    draft_checkpoint: Checkpoint | None
    legacy: bool  # it is for a batch job that release 0.1.0 began: see `legacy.py`
    _warned: set[str] = dataclasses.field(default_factory=set)

    @property
    def vocab_size(self) -> int:
        return self.checkpoint.config.vocab_size

    @property
    def caching(self) -> bool:
        return self.options.enable_prefix_caching is not False

    @functools.cached_property
    def end_ids(self) -> frozenset[int]:
        eos = self.tokenizer.eos_token_id
        return self.checkpoint.end_ids | ({eos} if eos is not None and eos < self.vocab_size else set())

    @property
    def main_end_id(self) -> int | None:
        eos = self.tokenizer.eos_token_id
        return eos if eos in self.end_ids else min(self.end_ids, default=None)

    @functools.cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.tokenizer, self.vocab_size, self.end_ids)

    @functools.cached_property
    def embedder(self) -> Embedder:
        """Read on first use, so that a fault in it keeps no one from generating."""
        if self.checkpoint.settings.get("auto_map") and not self.legacy:
            raise CheckpointError(
                f"{self.name} has code of its own (auto_map), which isn't run and may give other embeddings; "
                "if it is the usual causal model, set hf_overrides={'auto_map': None}"
            )
        return read_embedder(self.checkpoint.source, self.legacy)

    @functools.cached_property
    def vision(self) -> Vision:
        """Likewise."""
        return open_vision(self.checkpoint, self.name)

    @property
    def default_params(self) -> SamplingParams:
        if setting := self.defaults.unimplemented:
            raise CheckpointError(
                f"{self.name} recommends {setting}, which is not implemented; "
                "set generation_config='vllm' to leave out its sampling defaults"
            )
        return self.defaults.params

    def sample(self) -> np.ndarray:
        """The ids on which rounding calibrates itself."""
        return sample_ids(self.tokenizer, self.vocab_size)

    def tokens_with_text(self) -> np.ndarray:
        """bool [vocab]. A head may have more rows than the tokenizer has pieces."""
        known = np.zeros(self.vocab_size, bool)
        known[[token for token in self.tokenizer.known_ids if token < self.vocab_size]] = True
        return known

    def warn_of_plain_sampling(self, params: SamplingParams) -> None:
        """Once, for a thinking model whose checkpoint recommends no sampling settings."""
        has_defaults = self.defaults.params.model_fields_set - {"max_tokens", "stop", "logit_bias"}
        curbed = params.model_fields_set.intersection(_CURBS) or params.thinking_token_budget is not None
        if self.tokenizer.think_ids and not (has_defaults or curbed or "sampling" in self._warned):
            self._warned.add("sampling")
            log.warning(
                "%s is a thinking model with no sampling defaults in generation_config.json, and under plain sampling "
                "it may think without end. Set those of its model card; Qwen3.5's are temperature=1.0, top_p=0.95, "
                "top_k=20 and presence_penalty=1.5",
                self.name,
            )

    def as_legacy(self) -> "OpenedModel":
        """For such a job on an engine that is already running."""
        tokenizer = _open_tokenizer(self.tokenizer_source, self.checkpoint, self.options, legacy=True)
        if (template := self.tokenizer.chat_template).replaced:
            tokenizer.chat_template.replace(template.source(with_tools=False))
        checkpoint = legacy_checkpoint(self.checkpoint)
        defaults = read_defaults(checkpoint, self.options, legacy=True)
        return dataclasses.replace(self, checkpoint=checkpoint, tokenizer=tokenizer, defaults=defaults, legacy=True)


def open_model(model: str | os.PathLike[str], options: EngineOptions, *, legacy: bool = False) -> OpenedModel:
    if not isinstance(model, str | os.PathLike) or not model:
        raise CheckpointError(f"model must be a Hub name, a folder or a GGUF file, not {brief(model)}")
    name = model if isinstance(model, str) else os.path.abspath(model)
    hub = Hub(options.download_dir, options.hf_token)
    if options.random_weights and name == REFERENCE_MODEL and options.revision is None and not options.hf_overrides:
        checkpoint = reference_shape()
    else:
        checkpoint = open_checkpoint(name, options.revision, hub, options.hf_overrides, not options.tokenizer)
    checkpoint = legacy_checkpoint(checkpoint) if legacy else checkpoint
    adapters = AdapterShelf(options, checkpoint, hub)
    options = _settled(name, options, checkpoint, adapters)
    if not legacy:
        _refuse_other_weights(name, options, checkpoint)

    source = checkpoint.source
    if options.tokenizer or options.tokenizer_revision not in (None, options.revision):
        source = locate_model(options.tokenizer or name, options.tokenizer_revision, hub)
    tokenizer = _open_tokenizer(source, checkpoint, options, legacy)
    if template := options.chat_template:
        tokenizer.chat_template.replace(template if "{" in template else read_text(Path(template).expanduser()))
    try:
        defaults = read_defaults(checkpoint, options, legacy)
    except OptionError as error:
        raise CheckpointError(f"{name}: generation_config.json has {error}") from None
    speculative = options.speculative_config
    draft = open_checkpoint(speculative.model, speculative.revision, hub) if speculative and speculative.model else None

    opened = OpenedModel(name, options, checkpoint, tokenizer, source, adapters, defaults, draft, legacy)
    if len(opened.end_ids) > MAX_STOPS:
        raise CheckpointError(f"{name} names {len(opened.end_ids)} end tokens, and the limit is {MAX_STOPS}")
    if speculative and draft and (difference := _other_vocabulary(draft, opened)):
        raise CheckpointError(
            f"the draft model {speculative.model} has another vocabulary: {difference}; use one of the same family"
        )
    return opened


def _settled(name: str, options: EngineOptions, checkpoint: Checkpoint, adapters: AdapterShelf) -> EngineOptions:
    if options.quantization in RELEASES:
        if not checkpoint.scheme or checkpoint.scheme.layout not in RELEASES[options.quantization]:
            raise OptionError(
                f"quantization={options.quantization!r} names a release in that format, and {name} is none; "
                "leave it unset, or set it to 'int4' to round the weights"
            )
        options = options.clone(quantization=None)
    if not adapters.enabled:
        return options
    return options.clone(enable_lora=True, max_lora_rank=adapters.most_rank, max_expert_lora_rank=adapters.expert_rank)


def _refuse_other_weights(name: str, options: EngineOptions, checkpoint: Checkpoint) -> None:
    """Where transformers would run something else than the model's usual files."""
    if checkpoint.source and checkpoint.source.has(ADAPTER_CONFIG) and options.enable_lora is None:
        raise CheckpointError(
            f"{name} has a LoRA adapter beside its weights; set enable_lora=False if it is merged into "
            "them, or else name the folder in lora_modules or a lora_request"
        )
    if named := checkpoint.settings.get("transformers_weights"):
        raise CheckpointError(f"{name} has transformers_weights={brief(named)}, which is not implemented")


def _open_tokenizer(source: Source | None, checkpoint: Checkpoint, options: EngineOptions, legacy: bool) -> Tokenizer:
    # Gemma can't do without its start token, which some of its releases leave to the chat template.
    needs_start = checkpoint.family.startswith("gemma") and not (checkpoint.embeds or legacy)
    quotes = not (options.allow_special_tokens or legacy)
    if source and (
        found := load_tokenizer(source, checkpoint.family, needs_start=needs_start, quotes=quotes, legacy=legacy)
    ):
        return found
    if source is None or (options.random_weights and not options.tokenizer):
        return synthetic_tokenizer(checkpoint.config.vocab_size)
    if source.weights:
        raise CheckpointError(f"{source.folder} has no tokenizer; set tokenizer to the model that it was made from")
    raise CheckpointError(
        f"{source.folder} has no tokenizer.json or tokenizer.model; add one, or set tokenizer to a model that has"
    )


def _other_vocabulary(draft: Checkpoint, opened: OpenedModel) -> str | None:
    """A draft model's may be padded to another size, and may leave out the text of ids that it has rows for."""
    assert draft.source is not None
    size = draft.config.vocab_size
    own_ids = sorted(token for token in opened.tokenizer.known_ids if token < opened.vocab_size)
    tokenizer = load_tokenizer(draft.source, draft.family, legacy=opened.legacy)
    if own_ids[-1] >= size or (tokenizer is None and size != opened.vocab_size):
        return f"it has {size} ids, and the model {opened.vocab_size}"
    if tokenizer and opened.tokenizer_source:
        for token in filter(tokenizer.known_ids.__contains__, own_ids):
            ours, theirs = (each.piece_bytes(token) for each in (opened.tokenizer, tokenizer))
            if ours != theirs:
                return f"its id {token} is {brief(theirs)}, and the model's is {brief(ours)}"
    return None
