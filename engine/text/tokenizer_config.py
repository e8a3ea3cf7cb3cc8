"""What transformers makes of the files beside a vocabulary: the tokens that they add, and the space before a text."""

import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any

from ...checkpoints.files import Source
from ...model.base.errors import CheckpointError, brief

Json = dict[str, Any]

_AS_WRITTEN = ("mistral", "mixtral", "phi3", "granite", "granitemoe")  # families whose tokenizer_class doesn't count
_BYTE_LEVEL_CLASSES = ("GPT2Tokenizer", "Qwen2Tokenizer", "Qwen3_5Tokenizer")
_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)


def read_settings(source: Source, legacy: bool) -> Json:
    """tokenizer_config.json. In a save from before it listed the added tokens, special_tokens_map.json comes first."""
    own = source.json("tokenizer_config.json")
    special = source.json("special_tokens_map.json")
    return special | own if legacy or "added_tokens_decoder" in own else own | special


def refuse_unimplemented(source: Source, settings: Json, family: str) -> None:
    keys = ["split_special_tokens", "fast_tokenizer_files"]
    if family in ("mistral", "mixtral") and source.has("tokenizer.json") and settings.get("fix_mistral_regex"):
        keys += [] if "p{Lu}" in source.text("tokenizer.json") else ["fix_mistral_regex"]
    for key in filter(settings.get, keys):
        raise CheckpointError(
            f"{source.folder / 'tokenizer_config.json'} has {key}={brief(settings[key])}, which is not implemented; "
            "remove it, or set tokenizer to another source"
        )


def content_of(token: object) -> str | None:
    """A config gives a token as its text, or as a mapping."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def named_tokens(settings: Json) -> dict[str, str]:
    """Such as `eos_token` and `image_token`, which are variables of the chat template."""
    more = settings.get("extra_special_tokens")
    given = settings | (more if isinstance(more, dict) else {})
    return {key: text for key, token in given.items() if key.endswith("_token") and (text := content_of(token))}


def listed_tokens(settings: Json) -> list[str]:
    listed = settings.get("additional_special_tokens") or settings.get("extra_special_tokens")
    return list(filter(None, map(content_of, listed if isinstance(listed, list) else ())))


def added_tokens(source: Source, settings: Json) -> dict[int, Json]:
    """By id."""
    older = {i: {"content": piece} for piece, i in source.json("added_tokens.json").items()}
    return older | _decoder(settings)


def _decoder(settings: Json) -> dict[int, Json]:
    return {int(i): token for i, token in (settings.get("added_tokens_decoder") or {}).items()}


def configured(source: Source, settings: Json, family: str, legacy: bool) -> Json:
    """tokenizer.json, with what the other files change in it."""
    spec = source.json("tokenizer.json")
    own = {token["id"]: token for token in spec.get("added_tokens") or []}
    if legacy:
        return _with_tokens(spec, _decoder(settings) | own)
    special = [*named_tokens(settings).values(), *listed_tokens(settings)]
    tokens = own | _decoder(settings)
    if "added_tokens_decoder" not in settings:
        older = added_tokens(source, settings).items()
        tokens = {i: token | {"special": token["content"] in special} for i, token in older} | own
    tokens |= dict(_only_named(special, tokens, spec["model"]["vocab"]))
    if family not in _AS_WRITTEN:
        _set_prefix_space(spec, settings, family)
    return _with_tokens(spec, tokens)


def _with_tokens(spec: Json, tokens: Mapping[int, Json]) -> Json:
    return spec | {"added_tokens": [_FLAGS | tokens[i] | {"id": i} for i in sorted(tokens)]}


def _only_named(special: list[str], added: Mapping[int, Json], vocabulary: object) -> Iterator[tuple[int, Json]]:
    """A special token that no file adds is still matched whole. One that the vocabulary lacks gets the next id."""
    known = {token["content"] for token in added.values()}
    if not isinstance(vocabulary, dict):  # a Unigram model's, which no family here has
        return
    free = itertools.count(max(len(vocabulary), max(added, default=0) + 1))
    for text in (text for text in dict.fromkeys(special) if text not in known):
        yield vocabulary[text] if text in vocabulary else next(free), {"content": text, "special": True}


def _set_prefix_space(spec: Json, settings: Json, family: str) -> None:
    kind = str(settings.get("tokenizer_class")).removesuffix("Fast")
    spaced = settings.get("add_prefix_space")
    splitter = spec.get("pre_tokenizer") or {}
    if '"ByteLevel"' in json.dumps(splitter):
        if isinstance(spaced, bool) and (kind in _BYTE_LEVEL_CLASSES or family.startswith(("qwen2", "qwen3_5"))):
            for step in splitter.get("pretokenizers", [splitter]):
                if step["type"] == "ByteLevel":
                    step["add_prefix_space"] = spaced
    elif kind == "LlamaTokenizer":
        scheme = "always" if settings.get("legacy") else "first"  # after a special token too, or only at the start
        spec["normalizer"] = None
        spec["pre_tokenizer"] = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
        if spaced is False:
            spec["pre_tokenizer"]["prepend_scheme"] = "never"
            decoder = spec.get("decoder") or {}
            if "decoders" in decoder:
                decoder["decoders"] = [step for step in decoder["decoders"] if step["type"] != "Strip"]
