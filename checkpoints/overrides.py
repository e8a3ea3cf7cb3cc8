"""Applies `hf_overrides` to a config.json."""

from collections.abc import Mapping
from typing import Any

from ..model.base.errors import CheckpointError, brief
from ..model.config.settings import ROPE_NUMBERS

_ROPE_MAPPINGS = "rope_scaling", "rope_parameters"  # the older spelling and the newer. If both are set, the first wins


def overridden(raw: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Of a multimodal config, only `text_config` is read, so the language model's keys go there."""
    inner = raw.get("text_config")
    changes = {key: value for key, value in overrides.items() if key != "text_config"}
    deeper = overrides.get("text_config") or {}
    if not isinstance(deeper, Mapping):
        raise CheckpointError(f"the text_config of hf_overrides must be a mapping, not {brief(deeper)}")
    family = str(raw.get("model_type"))
    if not isinstance(inner, dict):
        return _changed(raw, changes | dict(deeper), family)
    outer = {key: value for key, value in changes.items() if key in raw}
    own = {key: value for key, value in changes.items() if key not in raw or key in inner}
    return raw | outer | {"text_config": _changed(inner, own | dict(deeper), family)}


def _changed(settings: dict[str, Any], changes: dict[str, Any], family: str) -> dict[str, Any]:
    """RoPE's settings go into the spelling that the config has, whichever they come in."""
    if not changes.keys() & {*_ROPE_MAPPINGS, *ROPE_NUMBERS}:
        return settings | changes
    if family.startswith("gemma"):
        raise CheckpointError(
            "this family's RoPE differs by layer type, so hf_overrides can't set it; edit config.json"
        )
    key = next((key for key in _ROPE_MAPPINGS if settings.get(key)), "rope_scaling")
    rope = settings.get(key) or {}
    if key == "rope_scaling" and isinstance(newer := settings.get("rope_parameters"), dict):  # which is dropped below
        settings = {name: newer[name] for name in ROPE_NUMBERS if name in newer} | settings
    for given in (changes[name] or {"rope_type": "default"} for name in _ROPE_MAPPINGS if name in changes):
        if not isinstance(given, Mapping) or not isinstance(rope, dict):
            raise CheckpointError(f"rope_scaling and rope_parameters must be mappings, not {brief(given)}")
        if given.keys() & {"rope_type", "type"}:  # another kind of scaling has none of the old one's settings
            rope = {name: rope[name] for name in ROPE_NUMBERS if name in rope}
        rope = rope | dict(given)
    numbers = {name: changes[name] for name in ROPE_NUMBERS if name in changes and name in rope}
    return settings | changes | dict.fromkeys(_ROPE_MAPPINGS) | {key: rope | numbers or None}
