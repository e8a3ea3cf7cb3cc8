"""Tiny random checkpoints in Hugging Face's layout, written with no help from headrace's own description of them."""

import json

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
# Heads that the Pallas kernels accept.
WIDE_HEADS = {
    "head_dim": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


def shapes(c):
    hidden, width, family = c["hidden_size"], c["intermediate_size"], c["model_type"]
    dim = c.get("head_dim", hidden // c["num_attention_heads"])
    queries, keys, hybrid = c["num_attention_heads"] * dim, c["num_key_value_heads"] * dim, family == "qwen3_5_text"
    result = {"model.embed_tokens.weight": (c["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    if not c.get("tie_word_embeddings"):
        result["lm_head.weight"] = (c["vocab_size"], hidden)
    for i, kind in enumerate(c.get("layer_types") or ["full_attention"] * c["num_hidden_layers"]):
        layer = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
        matrices = {"mlp.gate_proj": (width, hidden), "mlp.up_proj": (width, hidden), "mlp.down_proj": (hidden, width)}
        if kind == "full_attention":
            matrices["self_attn.q_proj"] = (queries * (1 + hybrid), hidden)
            matrices["self_attn.k_proj"] = matrices["self_attn.v_proj"] = (keys, hidden)
            matrices["self_attn.o_proj"] = (hidden, queries)
            if family.startswith("qwen3"):
                layer["self_attn.q_norm.weight"] = layer["self_attn.k_norm.weight"] = (dim,)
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


def random_tensors(config):
    rng, result = np.random.default_rng(0), {}
    for name, shape in shapes(config).items():
        values = rng.normal(size=shape) * (shape[1] ** -0.5 if len(shape) == 2 else 0.3)
        if name.endswith("norm.weight") and (config["model_type"] != "qwen3_5_text" or "linear_attn" in name):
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

    return LLM(folder, **OPTIONS | options)


def prompts(*lengths, seed=0, vocab=256):
    rng = np.random.default_rng(seed)
    return [rng.integers(0, vocab, length).tolist() for length in lengths]
