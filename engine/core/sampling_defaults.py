"""The sampling settings that a checkpoint recommends, for requests that bring none."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ...checkpoints.checkpoint import Checkpoint
from ...model.base.errors import OptionError, brief
from ..common.engine_options import EngineOptions
from ..common.porting import asks_for_nothing
from ..common.request_options import SamplingParams, generation_settings

_BANNED = -1e9
# What transformers would act on and `SamplingParams` lacks, each with any value beside 0 that asks for nothing.
_UNIMPLEMENTED: dict[str, tuple[int, ...]]
_UNIMPLEMENTED = dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), (1,))
_UNIMPLEMENTED |= dict.fromkeys(
    (
        *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length", "min_new_tokens", "top_h"),
        *("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "dola_layers", "exponential_decay_length_penalty"),
        *("sequence_bias", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id", "force_words_ids"),
        *("token_healing", "watermarking_config", "mirostat", "xtc_probability"),
    ),
    (),
)


class SamplingDefaults(NamedTuple):
    params: SamplingParams
    unimplemented: str | None = None  # a setting that they lack, so that only a caller's own may be used


def read_defaults(checkpoint: Checkpoint, options: EngineOptions, legacy: bool) -> SamplingDefaults:
    """Older saves have them in config.json. Raises `OptionError` for a value that is out of range."""
    has_file = checkpoint.source is not None and checkpoint.source.has("generation_config.json")
    generation = checkpoint.generation if has_file or legacy else checkpoint.settings
    if options.generation_config != "auto":
        generation = {}
    settings = generation_settings(generation)
    unimplemented = None
    if not legacy:
        settings |= _translated(generation, checkpoint.config.vocab_size)
        unimplemented = next((f"{key}={brief(generation[key])}" for key in _unimplemented(generation)), None)
    settings |= generation_settings(options.override_generation_config or {})
    return SamplingDefaults(SamplingParams(**settings), unimplemented)


def _translated(generation: Mapping[str, Any], vocab_size: int) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if generation.get("do_sample") is False:
        settings["temperature"] = 0
    if stops := generation.get("stop_strings"):
        settings["stop"] = stops
    try:
        words = [word[0] for word in generation.get("bad_words_ids") or () if len(word) == 1]
        suppressed = [*(generation.get("suppress_tokens") or ()), *words]
        if banned := {token: _BANNED for token in suppressed if token < vocab_size}:
            settings["logit_bias"] = banned
    except (TypeError, LookupError):
        raise OptionError("suppress_tokens or bad_words_ids with something else than ids") from None
    return settings


def _unimplemented(generation: Mapping[str, Any]) -> Iterator[str]:
    yield from (key for key, neutral in _UNIMPLEMENTED.items() if not asks_for_nothing(generation.get(key), neutral))
    if any(len(word) > 1 for word in generation.get("bad_words_ids") or ()):
        yield "bad_words_ids"
