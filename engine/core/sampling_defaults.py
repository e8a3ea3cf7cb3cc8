"""The sampling settings that a checkpoint recommends, for requests that bring none."""

from collections.abc import Mapping
from typing import Any

from ...checkpoints.checkpoint import Checkpoint
from ...model.errors import OptionError, brief
from ..common.options import generation_settings
from ..common.porting import asks_for_nothing

_BANNED = -1e9
# What transformers would act on and `SamplingParams` lacks, each with any value beside 0 that asks for nothing.
_UNIMPLEMENTED: dict[str, tuple[int, ...]]
_UNIMPLEMENTED = dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), (1,))
_UNIMPLEMENTED |= dict.fromkeys(
    (
        *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length", "min_new_tokens", "top_h"),
        *("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "dola_layers", "exponential_decay_length_penalty"),
        *("sequence_bias", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id", "force_words_ids"),
        *("token_healing", "watermarking_config"),
    ),
    (),
)


def checkpoint_defaults(checkpoint: Checkpoint, legacy: bool) -> dict[str, Any]:
    """As keywords of `SamplingParams`. Older saves have them in config.json. Raises `OptionError`."""
    if legacy:
        return generation_settings(checkpoint.generation)
    has_file = checkpoint.source is not None and checkpoint.source.has("generation_config.json")
    generation = checkpoint.generation if has_file else checkpoint.settings
    for key, neutral in _UNIMPLEMENTED.items():
        if not asks_for_nothing(generation.get(key), neutral):
            raise OptionError(f"{key}={brief(generation[key])}, which is not implemented")
    settings = generation_settings(generation)
    if generation.get("do_sample") is False:
        settings["temperature"] = 0
    if stops := generation.get("stop_strings"):
        settings["stop"] = stops
    if banned := _banned(generation):
        settings["logit_bias"] = dict.fromkeys(banned, _BANNED)
    return settings


def _banned(generation: Mapping[str, Any]) -> list[int]:
    try:
        words = [token for (token,) in generation.get("bad_words_ids") or ()]
        return [int(token) for token in (*(generation.get("suppress_tokens") or ()), *words)]
    except (TypeError, ValueError):
        raise OptionError("suppress_tokens or bad_words_ids other than single ids, which is not implemented") from None
