"""The files that llama.cpp and its forks run. It never imports JAX.

A GGUF model runs as it is. Any other is converted for each run, and rounded by the peer's own quantiser.
"""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import numpy as np
from safetensors import safe_open

_FAMILIES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "granite": gguf.MODEL_ARCH.GRANITE,
    "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE,
}


def files(job: dict[str, Any], folder: Path, quantize: Callable[[Path, Path, str], None]) -> Iterator[tuple[str, Path]]:
    """Each with its type. `quantize` takes a dense file, the one to write, and a type."""
    if job["gguf"]:
        yield "", Path(job["gguf"])
        return
    dense = _convert(job, folder)
    for kind in job["llama_types"]:
        packed = folder / "packed.gguf"
        quantize(dense, packed, kind)
        yield kind, packed
        packed.unlink()
    if not job["llama_types"]:
        yield "F32" if job["dtype"] == "float32" else "BF16", dense


def _convert(job: dict[str, Any], folder: Path) -> Path:
    """BF16, or F32 for dtype float32."""
    config = {} if job["random_weights"] else json.loads(Path(job["folder"], "config.json").read_text())
    family = config.get("model_type")
    if family not in _FAMILIES or not job["shards"] or config.get("quantization_config"):
        raise ValueError(f"this peer runs only 16- or 32-bit safetensors weights of {', '.join(_FAMILIES)}")
    scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if job["reference"] and scaling.get("rope_type", scaling.get("type", "default")) != "default":
        raise ValueError("this peer's converter leaves out RoPE's scaling; give a GGUF file, or --text_tokens=0")
    dense = folder / "dense.gguf"
    writer = gguf.GGUFWriter(dense, family, use_temp_file=True)
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.get("num_key_value_heads") or heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    rope = config.get("rope_parameters") or config
    writer.add_rope_freq_base(rope.get("rope_theta", 10_000))
    writer.add_vocab_size(config["vocab_size"])
    if "convert_into" in job:
        _add_tokenizer(writer, Path(job["folder"]), config["vocab_size"])
    else:
        writer.add_tokenizer_model("none")
    if family != "llama":
        writer.add_embedding_scale(config.get("embedding_multiplier", 1))
        writer.add_attention_scale(config.get("attention_multiplier", 1))
        writer.add_residual_scale(config.get("residual_multiplier", 1))
        writer.add_logit_scale(config.get("logits_scaling", 1))
    if family == "granitemoe":
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
    for name, tensor in _tensors(
        job["shards"], gguf.get_tensor_name_map(_FAMILIES[family], config["num_hidden_layers"])
    ):
        if re.search(r"\.attn_[qk]\.", name):  # llama.cpp rotates neighbours, and the checkpoint two halves of a head
            tensor = tensor.reshape(-1, 2, head_dim // 2, *tensor.shape[1:]).swapaxes(1, 2).reshape(tensor.shape)
        if tensor.ndim == 1 or job["dtype"] == "float32" or "ffn_gate_inp" in name:  # a router must be float32
            writer.add_tensor(name, tensor.astype(np.float32))
        else:
            bits = tensor.astype(ml_dtypes.bfloat16).view(np.uint8)
            writer.add_tensor(name, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return dense


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    """A byte-level BPE with its chat template, as loading those is part of a start."""
    spec = json.loads((folder / "tokenizer.json").read_text())
    added = {token["id"]: token["content"] for token in spec["added_tokens"]}
    pieces = {index: piece for piece, index in spec["model"]["vocab"].items()} | added
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([pieces.get(index, f"[PAD{index}]") for index in range(size)])
    writer.add_token_types([gguf.TokenType.CONTROL if i in added else gguf.TokenType.NORMAL for i in range(size)])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in spec["model"]["merges"]])
    writer.add_chat_template(json.loads((folder / "tokenizer_config.json").read_text())["chat_template"])


def _tensors(shards: list[str], names: Any) -> Iterator[tuple[str, np.ndarray]]:
    """By GGUF's names."""
    for shard in shards:
        with safe_open(shard, "numpy") as tensors:
            for stored in tensors.keys():  # noqa: SIM118 (it is no mapping)
                tensor = tensors.get_tensor(stored)
                if fused := re.fullmatch(r"model\.layers\.(\d+)\.block_sparse_moe\.input_linear\.weight", stored):
                    for half, values in zip(("gate", "up"), np.split(tensor, 2, axis=1), strict=True):
                        yield f"blk.{fused[1]}.ffn_{half}_exps.weight", values
                elif name := names.get_name(stored, try_suffixes=(".weight", ".bias")):
                    yield name, tensor
