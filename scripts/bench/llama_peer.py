"""llama.cpp as a peer on the CPU, through the `llama-cpp-python` and `gguf` packages. It never imports JAX.

The model is converted for each run. The GGUF file keeps the checkpoint's order of rotary pairs,
so it costs the same work as a real one, and is good for timing only.
"""

import ctypes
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

_FAMILIES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "granite": gguf.MODEL_ARCH.GRANITE,
    "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE,
}
_QUIET = llama_cpp.llama_log_callback(lambda *_: None)


def run(job: dict[str, Any]) -> list[list[float]] | str:
    """For each load: seconds to the first tokens, and to the last. With `convert_into`, only the GGUF file's path.

    Prefill and decoding each count with flash attention on or off, whichever is faster.
    """
    llama_cpp.llama_log_set(_QUIET, ctypes.c_void_p())
    llama_cpp.llama_backend_init()
    if "convert_into" in job:
        return str(_convert(job, Path(job["convert_into"])))
    with tempfile.TemporaryDirectory() as folder:
        path = _convert(job, Path(folder))
        model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        if not model:
            raise RuntimeError("llama.cpp could not load the converted model")
        results = []
        for runs in job["loads"]:
            prefills, decodes = zip(*(_time(model, runs, job, flash) for flash in (0, 1)), strict=True)
            results.append([min(prefills), min(prefills) + min(decodes)])
        return results


def _convert(job: dict[str, Any], folder: Path) -> Path:
    """BF16, or F32 for dtype float32. For int4, llama.cpp's own quantiser makes Q4_0 of that."""
    config = {} if job["random_weights"] else json.loads(Path(job["folder"], "config.json").read_text())
    family = config.get("model_type")
    if family not in _FAMILIES or not job["shards"] or config.get("quantization_config"):
        raise ValueError(f"this peer runs only 16- or 32-bit safetensors weights of {', '.join(_FAMILIES)}")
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
        if tensor.ndim == 1 or job["dtype"] == "float32" or "ffn_gate_inp" in name:  # a router must be float32
            writer.add_tensor(name, tensor.astype(np.float32))
        else:
            bits = tensor.astype(ml_dtypes.bfloat16).view(np.uint8)
            writer.add_tensor(name, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    if not job["int4"]:
        return dense
    packed = folder / "q4_0.gguf"
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
    if llama_cpp.llama_model_quantize(bytes(dense), bytes(packed), ctypes.byref(options)):
        raise RuntimeError("llama.cpp could not quantise the model")
    return packed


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
        count = len(tokens[0])
        batch.n_tokens = requests * count
        for row in range(batch.n_tokens):
            request, offset = divmod(row, count)
            batch.token[row] = tokens[request][offset]
            batch.pos[row] = start + offset
            batch.n_seq_id[row] = 1
            batch.seq_id[row][0] = request
            batch.logits[row] = offset == count - 1
        if llama_cpp.llama_decode(context, batch):
            raise RuntimeError("a step of llama.cpp failed")
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (requests, vocabulary))
        return logits.argmax(1, keepdims=True).tolist()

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
