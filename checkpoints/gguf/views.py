"""Where each of the source's tensors lies in a GGUF file, and what the converter did to it."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ...model.base.errors import CheckpointError
from ...model.config import AttentionConfig, DeltaNetConfig, ModelConfig
from ...model.weights.specs import Spec
from .container import Container, StoredTensor

_INTERLEAVED = ("llama", "smollm3", "granite", "granitemoe")  # their rotated pairs are neighbours
_SHIFTED = ("gemma3", "qwen35", "qwen35moe")  # their norms are stored as 1 + weight

_OUTSIDE_LAYERS = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
}
_DRAFT_HEAD = {
    "mtp.fc": "nextn.eh_proj",
    "mtp.pre_fc_norm_embedding": "nextn.enorm",
    "mtp.pre_fc_norm_hidden": "nextn.hnorm",
    "mtp.norm": "nextn.shared_head_norm",
}
_MODULES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",  # or `ffn_norm`, where no other norm has that name
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
    "self_attn.o_proj": "attn_output",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    **{f"mlp.shared_expert.{x}_proj": f"ffn_{x}_shexp" for x in ("gate", "up", "down")},
    **{f"mlp.experts.{x}_proj": f"ffn_{x}_exps" for x in ("gate", "up", "down")},
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}
_WHOLE_NAMES = {
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}
# By a spec's first module: the one that a file may have in place of all of the spec's.
_JOINED = {
    "attn_q": "attn_qkv",
    "attn_qkv": "attn_qkv_gate",
    "ssm_beta": "ssm_beta_alpha",
    "ffn_gate": "ffn_up",
    "ffn_gate_exps": "ffn_gate_up_exps",
}
_OTHER_SPELLINGS = {"post_attention_norm.weight": "ffn_norm.weight", "ssm_dt.bias": "ssm_dt"}


class TensorView(NamedTuple):
    """One of the source's tensors. A vector's *rows* are its values."""

    stored: StoredTensor
    shape: tuple[int, ...]
    first: int  # row
    rows: np.ndarray | None = None  # for each of its own, the one that has it, from `first`
    heads: np.ndarray | None = None  # the same for equal runs of its columns
    undo: Callable[[np.ndarray], np.ndarray] | None = None  # of float32 values


class Views:
    def __init__(self, container: Container, architecture: str, config: ModelConfig) -> None:
        self._container = container
        self._architecture = architecture
        self._config = config

    def of(self, spec: Spec) -> Iterator[tuple[str, TensorView]]:
        """Each has been held against the shape of the tensor that it lies in."""
        each = len(spec.tensors) // (spec.experts or 1)
        own = spec.tensors[:each]
        block, first_name = self._stored_name(spec.name)
        module, _, suffix = first_name.partition(".")
        joined = None
        if module in _JOINED and block + first_name not in self._container.tensors:
            joined = self._container.tensors.get(f"{block}{_JOINED[module]}.{suffix}")
        heights = [shape[0] for _, shape in own]
        if joined and each == 1:  # a layer that reads another's keys and values, with unused rows for its own
            heights.append(max(joined.shape[0] - heights[0], 0))
        for index, (name, shape) in enumerate(spec.tensors):
            expert, place = divmod(index, each)
            height = sum(heights) if joined else shape[0]
            stored_name = f"{_JOINED[module]}.{suffix}" if joined else self._stored_name(name)[1]
            stored = self._find(block, stored_name, (spec.experts or 1, height, *shape[1:]))
            first = expert * height + (sum(heights[:place]) if joined else 0)
            yield name, self._undone(name, TensorView(stored, shape, first))

    def _stored_name(self, name: str) -> tuple[str, str]:
        """Its block's prefix, and the rest."""
        module, _, suffix = name.rpartition(".")
        layers = len(self._config.layers)
        if module in _OUTSIDE_LAYERS:
            return "", f"{_OUTSIDE_LAYERS[module]}.{suffix}"
        if module in _DRAFT_HEAD:
            return f"blk.{layers}.", f"{_DRAFT_HEAD[module]}.{suffix}"
        found = re.fullmatch(r"(mtp\.)?layers\.(\d+)\.(.*)", name)
        assert found is not None
        rest = re.sub(r"experts\.\d+\.", "experts.", found[3])
        stored = _WHOLE_NAMES.get(rest) or f"{_MODULES[rest.rpartition('.')[0]]}.{suffix}"
        return f"blk.{layers if found[1] else found[2]}.", stored

    def _find(self, block: str, name: str, shape: tuple[int, ...]) -> StoredTensor:
        tensors = self._container.tensors
        stored = tensors.get(block + name)
        if stored is None and name in _OTHER_SPELLINGS and not self._architecture.startswith("gemma"):
            stored = tensors.get(block + _OTHER_SPELLINGS[name])
        if stored is None:
            raise CheckpointError(f"{self._container.path} lacks the tensor {block}{name}; download it again")
        wanted = [size for size in shape if size > 1]
        if [size for size in stored.shape if size > 1] != wanted or stored.shape[-1] != shape[-1]:
            raise CheckpointError(
                f"{stored} has the shape {list(stored.shape)}, where the file's keys imply {wanted}; download it again"
            )
        return stored

    def _undone(self, name: str, view: TensorView) -> TensorView:
        module = name.split(".")[-2]
        if name.endswith("norm.weight") or "pre_fc_norm" in name:
            shifted = self._architecture in _SHIFTED and ".linear_attn." not in name
            return view._replace(undo=_less_one) if shifted else view
        if module in ("q_proj", "k_proj") and self._architecture in _INTERLEAVED:
            return view._replace(rows=_pairs_apart(view.shape[0], self._config.attentions[0]))
        if ".linear_attn." not in name:
            return view
        d = self._config.deltanet
        assert d is not None
        if module == "out_proj":
            return view._replace(heads=_value_heads(d)) if d.value_heads > d.key_heads else view
        values = d.value_width if module in ("in_proj_qkv", "in_proj_z", "conv1d") else d.value_heads
        before = view.shape[0] - values  # the queries and keys
        reordered = np.arange(before, view.shape[0]).reshape(d.value_heads, -1)[_value_heads(d)]
        view = view._replace(rows=np.concatenate([np.arange(before), reordered.ravel()]))
        return view._replace(undo=_log_of_minus) if name.endswith("A_log") else view


def _pairs_apart(rows: int, a: AttentionConfig) -> np.ndarray:
    """In each head, the file's row 2i is the source's i, and its 2i + 1 is the source's i + half a head."""
    return np.arange(rows).reshape(-1, a.head_dim // 2, 2).swapaxes(1, 2).ravel()


def _value_heads(d: DeltaNetConfig) -> np.ndarray:
    """The source has all the value heads of one key head together. The file has the first of every key head's."""
    return np.arange(d.value_heads).reshape(-1, d.key_heads).T.ravel()


def _less_one(values: np.ndarray) -> np.ndarray:
    return values - 1


def _log_of_minus(values: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):  # a damaged value becomes NaN, and so fails each request
        return np.log(-values)
