"""llama.cpp as a peer on the CPU, through `llama-cpp-python`. It never imports JAX.

A GGUF model runs as it is. Any other is converted for each run, and rounded by llama.cpp's own quantiser.
"""

import ctypes
import functools
import json
import re
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import ml_dtypes
import numpy as np
from safetensors import safe_open

from .divergence import mean_kl

_FAMILIES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "granite": gguf.MODEL_ARCH.GRANITE,
    "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE,
}
_QUIET = llama_cpp.llama_log_callback(lambda *_: None)


def run(job: dict[str, Any]) -> dict[str, Any]:
    """A result for each of its types of file. With `convert_into`, only the first file's path."""
    llama_cpp.llama_log_set(_QUIET, ctypes.c_void_p())
    llama_cpp.llama_backend_init()
    if "convert_into" in job:
        return {"path": str(next(_files(job, Path(job["convert_into"])))[1])}
    with tempfile.TemporaryDirectory() as folder:
        return {f"llama.cpp {kind}".strip(): _measure(path, job) for kind, path in _files(job, Path(folder))}


def _measure(path: Path, job: dict[str, Any]) -> dict[str, Any]:
    """Prefill and decoding each count with flash attention on or off, whichever is faster."""
    model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    if not model:
        raise RuntimeError("llama.cpp could not load the model")
    result: dict[str, Any] = {"times": [], "bytes": llama_cpp.llama_model_size(model)}
    for runs in job["loads"]:
        prefills, decodes = zip(*(_time(model, runs, job, flash) for flash in (0, 1)), strict=True)
        result["times"].append([min(prefills), min(prefills) + min(decodes)])
    if job["reference"]:
        result["kl"] = mean_kl(job["reference"], job["text"], functools.partial(logits, model, job["threads"]))
    llama_cpp.llama_model_free(model)
    return result


def _files(job: dict[str, Any], folder: Path) -> Iterator[tuple[str, Path]]:
    if job["gguf"]:
        yield "", Path(job["gguf"])
        return
    dense = _convert(job, folder)
    for kind in job["llama_types"]:
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        packed = folder / "packed.gguf"
        if llama_cpp.llama_model_quantize(bytes(dense), bytes(packed), ctypes.byref(options)):
            raise RuntimeError(f"llama.cpp could not make {kind} of the model")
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


def logits(model: Any, threads: int, tokens: list[int]) -> np.ndarray:
    """[tokens, vocab], for one sequence."""
    options = llama_cpp.llama_context_default_params()
    options.n_ctx = options.n_batch = len(tokens)
    options.n_threads = options.n_threads_batch = threads
    context = llama_cpp.llama_init_from_model(model, options)
    batch = llama_cpp.llama_batch_init(len(tokens), 0, 1)
    _fill(batch, [tokens], 0, every_logit=True)
    if not context or llama_cpp.llama_decode(context, batch):
        raise RuntimeError("a step of llama.cpp failed")
    vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
    found = np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (len(tokens), vocabulary)).copy()
    llama_cpp.llama_batch_free(batch)
    llama_cpp.llama_free(context)
    return found


def _fill(batch: Any, tokens: list[list[int]], start: int, every_logit: bool = False) -> None:
    """With as many tokens for each request, from the position `start`."""
    count = len(tokens[0])
    batch.n_tokens = len(tokens) * count
    for row in range(batch.n_tokens):
        request, offset = divmod(row, count)
        batch.token[row] = tokens[request][offset]
        batch.pos[row] = start + offset
        batch.n_seq_id[row] = 1
        batch.seq_id[row][0] = request
        batch.logits[row] = every_logit or offset == count - 1


def _time(model: Any, runs: list[list[list[int]]], job: dict[str, Any], flash: int) -> tuple[float, float]:
    """The median seconds of prefill and of greedy decoding. The first run warms up."""
    requests = len(runs[0])
    length = len(runs[0][0])
    vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
    options = llama_cpp.llama_context_default_params()
    options.n_ctx = requests * (length + job["output_len"])
    options.n_batch = requests * length
    options.n_seq_max = requests
    options.n_threads = options.n_threads_batch = job["threads"]
    options.flash_attn_type = flash
    context = llama_cpp.llama_init_from_model(model, options)
    if not context:
        raise RuntimeError(f"llama.cpp can't run {requests} requests at once")
    batch = llama_cpp.llama_batch_init(requests * length, 0, 1)

    def step(tokens: list[list[int]], start: int) -> list[list[int]]:
        """Appends each request's tokens, and returns its next one."""
        _fill(batch, tokens, start)
        if llama_cpp.llama_decode(context, batch):
            raise RuntimeError("a step of llama.cpp failed")
        scores = np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (requests, vocabulary))
        return scores.argmax(1, keepdims=True).tolist()

    prefills = []
    decodes = []
    for prompts in runs:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
        start = time.perf_counter()
        tokens = step(prompts, 0)
        first = time.perf_counter()
        for position in range(length, length + job["output_len"] - 1):
            tokens = step(tokens, position)
        prefills.append(first - start)
        decodes.append(time.perf_counter() - first)
    llama_cpp.llama_batch_free(batch)
    llama_cpp.llama_free(context)
    return statistics.median(prefills[1:]), statistics.median(decodes[1:])
