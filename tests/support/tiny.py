"""Tiny random checkpoints in Hugging Face's layout, written with no help from headrace's own description of them."""

import json
import re

import numpy as np
from safetensors.numpy import load_file, save_file

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 320  # ids from KNOWN up have no text, like the padding of a real vocabulary
END_OF_TEXT, IM_START, IM_END, THINK, END_THINK, KNOWN = 256, 257, 258, 259, 260, 261
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% if enable_thinking %}<think>\n{% endif %}{% endif %}"
)

_BASE = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "eos_token_id": END_OF_TEXT,
}
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
CONFIGS = {
    "llama": _BASE | {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "llama3": _BASE
    | {"model_type": "llama", "rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3", "factor": 8.0, **_LLAMA3}},
    "linear": _BASE | {"model_type": "llama", "rope_scaling": {"type": "linear", "factor": 4.0}},
    "mistral": _BASE | {"model_type": "mistral", "head_dim": 32, "sliding_window": None, "num_key_value_heads": 1},
    "qwen2": _BASE | {"model_type": "qwen2", "tie_word_embeddings": True, "sliding_window": 8, "rope_theta": 1e6},
    "qwen3": _BASE | {"model_type": "qwen3", "head_dim": 32},
    "yarn": _BASE
    | {
        "model_type": "qwen3",
        "head_dim": 32,
        "rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 512},
    },
    "qwen3_5": _BASE
    | {
        "model_type": "qwen3_5_text",
        "head_dim": 32,
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 8,
        "linear_conv_kernel_dim": 4,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
    },
}
_MOE = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
_GRANITE = {"embedding_multiplier": 3, "attention_multiplier": 0.1, "residual_multiplier": 0.6, "logits_scaling": 6.0}
_GEMMA = _BASE | {"head_dim": 16, "sliding_window": 20, "final_logit_softcapping": 2.0, "tie_word_embeddings": True}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [1.5, 4.0, 8.0, 9.0]}
NEWER = {
    "mixtral": _BASE
    | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 20},
    "granite": _BASE | _GRANITE | {"model_type": "granite"},
    "granitemoe": _BASE
    | _GRANITE
    | {"model_type": "granitemoe", "num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 96},
    "qwen3_moe": _BASE | _MOE | {"model_type": "qwen3_moe", "head_dim": 32, "mlp_only_layers": [0]},
    "qwen3_5_moe": CONFIGS["qwen3_5"]
    | _MOE
    | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 128},
    "gemma3": _GEMMA
    | {
        "model_type": "gemma3_text",
        "num_hidden_layers": 3,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 24,
        "rope_theta": 500.0,
        "rope_local_base_freq": 50.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma4": _GEMMA
    | {
        "model_type": "gemma4_text",
        "num_hidden_layers": 4,
        "layer_types": [_SLIDING, _FULL, _SLIDING, _FULL],
        "global_head_dim": 32,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": VOCAB,
    },
    "gemma4_moe": _GEMMA
    | {
        "model_type": "gemma4_text",
        "layer_types": [_SLIDING, _FULL],
        "global_head_dim": 32,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
    },
    "phi3": _BASE
    | {
        "model_type": "phi3",
        "sliding_window": 33,
        "partial_rotary_factor": 0.5,
        "original_max_position_embeddings": 512,
        "rope_scaling": _LONGROPE,
        "pad_token_id": None,
    },
    "smollm3": _BASE
    | {"model_type": "smollm3", "no_rope_layers": [1, 0], "tie_word_embeddings": True, "pad_token_id": None},
}
CONFIGS |= NEWER
# Heads that the Pallas kernels accept.
WIDE_HEADS = {
    "head_dim": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


def layer_types(c):
    count = c["num_hidden_layers"]
    if c["model_type"] == "gemma3_text" and "layer_types" not in c:
        return [_SLIDING if (i + 1) % c["sliding_window_pattern"] else _FULL for i in range(count)]
    slides = c["model_type"] in ("mistral", "mixtral", "phi3") and c.get("sliding_window")
    return c.get("layer_types") or [_SLIDING if slides else _FULL] * count


def head_sizes(c, kind):
    """The size of a head, and the number of KV heads."""
    if c["model_type"] == "gemma4_text" and kind == _FULL:
        return c["global_head_dim"], c.get("num_global_key_value_heads", c["num_key_value_heads"])
    return c.get("head_dim", c["hidden_size"] // c["num_attention_heads"]), c["num_key_value_heads"]


def _swiglu(scope, width, hidden, names=("gate_proj", "up_proj", "down_proj")):
    return {f"{scope}.{name}": (hidden, width) if name == names[2] else (width, hidden) for name in names}


def mlp_shapes(c, index, shares_kv):
    """Those of matrices by their modules' names, and the rest by their own."""
    hidden, width, family = c["hidden_size"], c["intermediate_size"], c["model_type"]
    count, narrow = c.get("num_experts", c.get("num_local_experts")), c.get("moe_intermediate_size", width)
    fused = (count, 2 * narrow, hidden), (count, hidden, narrow)
    dense = _swiglu("mlp", width * (2 if shares_kv and c.get("use_double_wide_mlp") else 1), hidden)
    if family == "phi3":
        return {"mlp.gate_up_proj": (2 * width, hidden), "mlp.down_proj": (hidden, width)}, {}
    if not count or index in c.get("mlp_only_layers", ()):
        return dense, {}
    if family == "granitemoe":
        names = "block_sparse_moe.input_linear", "block_sparse_moe.output_linear"
        return dict(zip(names, fused, strict=True)) | {"block_sparse_moe.router.layer": (count, hidden)}, {}
    if family == "qwen3_5_moe_text":
        shared = _swiglu("mlp.shared_expert", c["shared_expert_intermediate_size"], hidden)
        shared |= {"mlp.gate": (count, hidden), "mlp.shared_expert_gate": (1, hidden)}
        return shared, {"mlp.experts.gate_up_proj": fused[0], "mlp.experts.down_proj": fused[1]}
    if family == "gemma4_text":
        rest = {"experts.gate_up_proj": fused[0], "experts.down_proj": fused[1], "router.scale": (hidden,)}
        for name in ("pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2"):
            rest[f"{name}.weight"] = (hidden,)
        return dense | {"router.proj": (count, hidden)}, rest | {"router.per_expert_scale": (count,)}
    scope, *names = ("block_sparse_moe", ("w1", "w3", "w2")) if family == "mixtral" else ("mlp",)
    matrices = {f"{scope}.gate": (count, hidden)}
    for expert in range(count):
        matrices |= _swiglu(f"{scope}.experts.{expert}", narrow, hidden, *names)
    return matrices, {}


def shapes(c):
    hidden, family, kinds = c["hidden_size"], c["model_type"], layer_types(c)
    result = {"model.embed_tokens.weight": (c["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    if not c.get("tie_word_embeddings"):
        result["lm_head.weight"] = (c["vocab_size"], hidden)
    if inputs := c.get("hidden_size_per_layer_input"):
        result["model.embed_tokens_per_layer.weight"] = (c["vocab_size"], len(kinds) * inputs)
        result["model.per_layer_model_projection.weight"] = (len(kinds) * inputs, hidden)
        result["model.per_layer_projection_norm.weight"] = (inputs,)
    for i, kind in enumerate(kinds):
        shares_kv = i >= len(kinds) - c.get("num_kv_shared_layers", 0)
        layer = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
        matrices, rest = mlp_shapes(c, i, shares_kv)
        layer |= rest
        if family.startswith("gemma"):
            layer["pre_feedforward_layernorm.weight"] = layer["post_feedforward_layernorm.weight"] = (hidden,)
        if family == "gemma4_text":
            layer["layer_scalar"] = (1,)
        if inputs:
            matrices |= {"per_layer_input_gate": (inputs, hidden), "per_layer_projection": (hidden, inputs)}
            layer["post_per_layer_input_norm.weight"] = (hidden,)
        if kind != "linear_attention":
            dim, kv_heads = head_sizes(c, kind)
            queries, keys = c["num_attention_heads"] * dim, kv_heads * dim
            made = "q" if shares_kv else "qk" if c.get("attention_k_eq_v") and kind == _FULL else "qkv"
            sizes = {"q": queries * (1 + family.startswith("qwen3_5")), "k": keys, "v": keys, "qkv": queries + 2 * keys}
            matrices |= {f"self_attn.{x}_proj": (sizes[x], hidden) for x in ([made] if family == "phi3" else made)}
            matrices["self_attn.o_proj"] = (hidden, queries)
            if family.startswith(("qwen3", "gemma")):
                layer |= {f"self_attn.{x}_norm.weight": (dim,) for x in made[:2]}
        else:
            heads = c["linear_num_value_heads"]
            values = heads * c["linear_value_head_dim"]
            channels = 2 * c["linear_num_key_heads"] * c["linear_key_head_dim"] + values
            for name, size in {"qkv": channels, "z": values, "a": heads, "b": heads}.items():
                matrices[f"linear_attn.in_proj_{name}"] = (size, hidden)
            matrices["linear_attn.out_proj"] = (hidden, values)
            layer["linear_attn.conv1d.weight"] = (channels, 1, c["linear_conv_kernel_dim"])
            layer["linear_attn.A_log"] = layer["linear_attn.dt_bias"] = (heads,)
            layer["linear_attn.norm.weight"] = (c["linear_value_head_dim"],)
        for name, shape in matrices.items():
            layer[f"{name}.weight"] = shape
            qwen2_bias = family == "qwen2" and name[-6:] in ("q_proj", "k_proj", "v_proj")
            if qwen2_bias or c.get("mlp_bias" if name.startswith("mlp") else "attention_bias"):
                layer[f"{name}.bias"] = shape[:1]
        result |= {f"model.layers.{i}.{name}": shape for name, shape in layer.items()}
    return result


def draft_head_shapes(c):
    hidden, one_layer = c["hidden_size"], shapes(c | {"layer_types": ["full_attention"]})
    result = {name.replace("model.", "mtp."): shape for name, shape in one_layer.items() if ".layers." in name}
    result |= {f"mtp.{name}.weight": (hidden,) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    return result | {"mtp.fc.weight": (hidden, 2 * hidden)}


def random_tensors(config):
    rng, result = np.random.default_rng(0), {}
    for name, shape in (
        shapes(config) | (draft_head_shapes(config) if "mtp_num_hidden_layers" in config else {})
    ).items():
        is_matrix = len(shape) > 1 and "conv1d" not in name
        values = rng.normal(size=shape) * (shape[-1] ** -0.5 if is_matrix else 0.3)
        offset = config["model_type"].startswith(("qwen3_5", "gemma3")) and "linear_attn" not in name
        if re.search(r"(norm(_\d)?.weight|scale|scalar)$", name) and not offset:
            values += 1
        if name.endswith("A_log"):
            values += np.linspace(-6, 1, len(values))  # from heads that remember for long to heads that forget at once
        result[name] = values.astype(np.float32)
    return result


def byte_pieces():
    """GPT-2's spelling of each byte."""
    pieces, spare = [], iter(range(256, 512))
    for byte in range(256):
        pieces.append(chr(byte if chr(byte).isprintable() and byte != 32 else next(spare)))
    return pieces


def added_token(i, content, special=True):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": i, "content": content, "special": special, **flags}


def tokenizer_spec():
    """Each byte is its own id."""
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    names = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
    return {
        "version": "1.0",
        "added_tokens": [added_token(256 + i, name, "think" not in name) for i, name in enumerate(names)],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": {piece: i for i, piece in enumerate(byte_pieces())}, "merges": []},
    }


def write(folder, family, **changes):
    config = CONFIGS[family] | changes
    folder.mkdir(exist_ok=True)
    write_json(folder / "config.json", config)
    write_json(folder / "tokenizer.json", tokenizer_spec())
    write_json(folder / "tokenizer_config.json", {"eos_token": "<|im_end|>", "chat_template": TEMPLATE})
    save(folder, random_tensors(config))
    return folder


def write_json(path, content):
    path.write_text(json.dumps(content))


def load(folder):
    return load_file(folder / "model.safetensors")


def save(folder, tensors):
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


OPTIONS = {"dtype": "float32", "max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 128}


def engine(folder, **options):
    """Engines share their limits where they can, and so their compiled programs."""
    from headrace.engine import LLM

    plain = {} if "speculative_config" in options else {"enable_drafts": False}  # else they compile in the background
    return LLM(folder, **OPTIONS | plain | options)


def prompts(*lengths, seed=0, vocab=256):
    rng = np.random.default_rng(seed)
    return [rng.integers(0, vocab, length).tolist() for length in lengths]
