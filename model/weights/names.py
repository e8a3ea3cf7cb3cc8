"""The one name that headrace has for each tensor, whatever a family's files call it."""

import re

from ..config import ModelConfig
from .formats import PREFIX

_RENAMED = [
    (re.compile(pattern), name)
    for pattern, name in (
        # Granite, on disk and in transformers' memory
        (r"\.block_sparse_moe\.router\.(layer\.)?", ".mlp.gate."),
        (r"\.block_sparse_moe\.input_linear\.weight", ".mlp.experts.gate_up_proj"),
        (r"\.block_sparse_moe\.output_linear\.weight", ".mlp.experts.down_proj"),
        # Mixtral
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"(?<=\d)\.w1\.", ".gate_proj."),
        (r"(?<=\d)\.w2\.", ".down_proj."),
        (r"(?<=\d)\.w3\.", ".up_proj."),
        # Gemma 4
        (r"(?<=\d)\.experts\.", ".mlp.experts."),
        (r"(?<=\d)\.router\.proj\.", ".mlp.gate."),
    )
]
_STORED = {
    "granitemoe": (
        (r"\.mlp\.gate\.", ".block_sparse_moe.router.layer."),
        (r"\.mlp\.experts\.gate_up_proj", ".block_sparse_moe.input_linear.weight"),
        (r"\.mlp\.experts\.down_proj", ".block_sparse_moe.output_linear.weight"),
    ),
    "mixtral": (
        (r"\.mlp\.", ".block_sparse_moe."),
        (r"\.gate_proj\.", ".w1."),
        (r"\.down_proj\.", ".w2."),
        (r"\.up_proj\.", ".w3."),
    ),
    "gemma4": ((r"\.mlp\.experts\.", ".experts."), (r"\.mlp\.gate\.", ".router.proj.")),
}
_IN_MEMORY = {
    "granitemoe": ((r"\.mlp\.gate\.", ".block_sparse_moe.router."), (r"\.mlp\.", ".block_sparse_moe.")),
    "gemma4": _STORED["gemma4"],
}
_TOWER = re.compile(r"(visual|vision_model|connector)\.")
# The towers for images and sound, and the draft head. They are no part of the language model, and a save keeps them.
_SPARE = re.compile(r"(mtp|(vision|audio)_tower|multi_modal_projector|vision_embedder|embed_(vision|audio))\.")
_ROPE_TABLE = re.compile(r"layers\.\d+\.self_attn\.rotary_emb\.inv_freq$")  # of old Llama saves
_KEYS_OR_VALUES = re.compile(r"layers\.(\d{1,4})\.self_attn\.[kv]_(proj|norm)\.")


def own_name(stored: str) -> str:
    name = PREFIX.sub("", stored)
    for pattern, replacement in _RENAMED if name.startswith("layers.") else ():
        name = pattern.sub(replacement, name)
    return name


def stored_name(name: str, family: str, multimodal: bool) -> str:
    """The reverse of `own_name`, as the releases of a `model_type` have it."""
    for pattern, replacement in _STORED.get(family.removesuffix("_text"), ()):
        name = re.sub(pattern, replacement, name)
    if family == "gemma3":
        return name if is_spare(name) else f"language_model.{'' if name.startswith('lm_head.') else 'model.'}{name}"
    if name.startswith(("lm_head.", "mtp.")):
        return name
    return f"model.{_scope(family)}.{name}" if multimodal and not is_spare(name) else f"model.{name}"


def module_name(name: str, config: ModelConfig) -> str:
    """A matrix's module, as transformers has it in memory."""
    for pattern, replacement in _IN_MEMORY.get(config.family, ()):
        name = re.sub(pattern, replacement, name)
    name = name.removesuffix(".weight")
    if name == "lm_head":
        return name
    return f"model.{_scope(config.family)}.{name}" if config.multimodal else f"model.{name}"


def _scope(family: str) -> str:
    return "text_model" if family in ("idefics3", "smolvlm") else "language_model"


def is_spare(name: str) -> bool:
    return is_of_tower(name) or bool(_SPARE.match(name))


def is_of_tower(name: str) -> bool:
    """Of a vision tower that headrace runs."""
    return bool(_TOWER.match(name))


def is_unused(name: str, config: ModelConfig) -> bool:
    """A layer that reads another's keys and values may still come with projections for its own."""
    if (found := _KEYS_OR_VALUES.match(name)) and int(found[1]) < len(config.layers):
        return config.layers[int(found[1])].kv_layer is not None
    return is_spare(name) or bool(_ROPE_TABLE.match(name))
