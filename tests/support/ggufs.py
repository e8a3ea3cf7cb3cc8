"""Writes a tiny checkpoint as a GGUF file, as llama.cpp's converter does, with the `gguf` package's own names."""

import json
import re

import gguf
import numpy as np
import tiny
from oracle import rope_table

ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe", "qwen3_5_text": "qwen35"}
ARCHITECTURES |= {"qwen3_5_moe_text": "qwen35moe", "gemma3_text": "gemma3", "gemma4_text": "gemma4"}
# The settings that a GGUF file has no key for, at the values that it implies.
IMPLIED = {
    "mixtral": {"sliding_window": None},
    "qwen3_moe": {"norm_topk_prob": True, "mlp_only_layers": []},
    "gemma3": {"query_pre_attn_scalar": 16, "num_hidden_layers": 7, "sliding_window_pattern": 6},
}
SIX_VALUE_HEADS = {"linear_num_value_heads": 6, "linear_value_head_dim": 32}  # with 4, the order is its own inverse
IMPLIED |= {"qwen3_5": SIX_VALUE_HEADS, "qwen3_5_moe": SIX_VALUE_HEADS}


def source(folder, family, **changes):
    return tiny.write(folder, family, **IMPLIED.get(family, {}) | changes)


def keys_of(c):
    family, kinds = c["model_type"], tiny.layer_types(c)
    dim, _ = tiny.head_sizes(c, "full_attention")
    rope = c.get("rope_scaling") or c.get("rope_parameters") or {}
    theta = {"mixtral": 1e6, "smollm3": 2e6, "gemma4_text": 1e6}.get(family, 1e4)
    keys = {
        "block_count": c["num_hidden_layers"] + c.get("mtp_num_hidden_layers", 0),
        "nextn_predict_layers": c.get("mtp_num_hidden_layers"),
        "context_length": c["max_position_embeddings"],
        "embedding_length": c["hidden_size"],
        "feed_forward_length": c["intermediate_size"],
        "attention.head_count": c["num_attention_heads"],
        "attention.head_count_kv": c["num_key_value_heads"],
        "attention.key_length": dim,
        "attention.layer_norm_rms_epsilon": c["rms_norm_eps"],
        "rope.freq_base": rope.get("rope_theta", c.get("rope_theta", theta)),
        "rope.dimension_count": int(dim * rope.get("partial_rotary_factor", c.get("partial_rotary_factor", 1))),
        "expert_count": c.get("num_experts", c.get("num_local_experts")),
        "expert_used_count": c.get("num_experts_per_tok", c.get("top_k_experts")),
        "expert_feed_forward_length": c.get("moe_intermediate_size"),
        "expert_shared_feed_forward_length": c.get("shared_expert_intermediate_size"),
        "final_logit_softcapping": c.get("final_logit_softcapping"),
        "attention.rope_pattern": [bool(x) for x in c.get("no_rope_layers", ())] or None,
    }
    if (kind := rope.get("rope_type", rope.get("type"))) in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": rope["factor"]}
        keys["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    if family.startswith(("gemma", "phi3")):
        keys["attention.sliding_window"] = c["sliding_window"]
    if family == "phi3":
        keys["rope.scaling.original_context_length"] = c["original_max_position_embeddings"]
        keys["rope.scaling.attn_factor"] = float(rope_table(c, dim)[1])
    if family.startswith("granite"):
        names = {"embedding_scale": "embedding", "attention.scale": "attention", "residual_scale": "residual"}
        keys |= {key: float(c[f"{name}_multiplier"]) for key, name in names.items()}
        keys["logit_scale"] = c["logits_scaling"]
    if family.startswith("qwen3_5"):
        names = {"conv_kernel": "conv_kernel_dim", "state_size": "key_head_dim", "group_count": "num_key_heads"}
        keys |= {
            f"ssm.{key}": c[f"linear_{name}"] for key, name in (names | {"time_step_rank": "num_value_heads"}).items()
        }
        keys["ssm.inner_size"] = c["linear_num_value_heads"] * c["linear_value_head_dim"]
    if family == "gemma3_text":
        keys["rope.freq_base_swa"] = c["rope_local_base_freq"]
    if family == "gemma4_text":
        shared = c.get("num_kv_shared_layers", 0)
        keys |= {
            "attention.key_length_swa": c["head_dim"],
            "attention.head_count_kv": [tiny.head_sizes(c, kind)[1] for kind in kinds],
            "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in kinds],
            "attention.shared_kv_layers": shared,
            "embedding_length_per_layer_input": c["hidden_size_per_layer_input"],
            "feed_forward_length": [
                c["intermediate_size"] * (1 + (i >= len(kinds) - shared)) for i in range(len(kinds))
            ],
        }
    return {key: value for key, value in keys.items() if value is not None}


def _tiled(array, axis, c):
    """From all the value heads of one key head together, to the first of every key head's together."""
    heads, keys = c["linear_num_value_heads"], c["linear_num_key_heads"]
    moved = np.moveaxis(array, axis, 0)
    return np.moveaxis(moved.reshape(keys, heads // keys, -1).swapaxes(0, 1).reshape(moved.shape), 0, axis)


def _changed(name, value, c, architecture):
    if re.search(r"[qk]_proj", name) and architecture in ("llama", "smollm3", "granite", "granitemoe"):
        heads = c["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
        return value.reshape(heads, 2, -1, *value.shape[1:]).swapaxes(1, 2).reshape(value.shape)
    if "norm" in name and "linear_attn" not in name and architecture in ("gemma3", "qwen35", "qwen35moe"):
        return value + 1
    if "linear_attn" not in name or "norm" in name:
        return value
    if "qkv" in name or "conv1d" in name:
        before = 2 * c["linear_num_key_heads"] * c["linear_key_head_dim"]
        return np.concatenate([value[:before], _tiled(value[before:], 0, c)]).squeeze()
    value = _tiled(value, int("out_proj" in name), c)
    return -np.exp(value) if "A_log" in name else value


def tensors_of(folder, c, architecture):
    layers, source_tensors, found = c["num_hidden_layers"], tiny.load(folder), {}
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, layers + 1)
    draft = {
        "fc": "eh_proj",
        "pre_fc_norm_embedding": "enorm",
        "pre_fc_norm_hidden": "hnorm",
        "norm": "shared_head_norm",
    }
    for name, value in source_tensors.items():
        value, block = _changed(name, value, c, architecture), f"blk.{[*re.findall('[0-9]+', name), layers][0]}."
        if apart := re.fullmatch(r".*experts\.(\d+)\.(\w+)\.weight", name):
            stack = [
                source_tensors[name.replace(f"experts.{apart[1]}", f"experts.{i}")]
                for i in range(keys_of(c)["expert_count"])
            ]
            found[
                f"{block}ffn_{ {'w1': 'gate', 'w3': 'up', 'w2': 'down'}.get(apart[2], apart[2][:-5]) }_exps.weight"
            ] = np.stack(stack)
        elif name.endswith("input_linear.weight"):
            found[f"{block}ffn_gate_exps.weight"], found[f"{block}ffn_up_exps.weight"] = np.split(value, 2, axis=1)
        elif ending := re.search(r"router\.(per_expert_)?scale$", name):
            found[block + ("ffn_down_exps.scale" if ending[1] else "ffn_gate_inp.scale")] = value
        elif name.startswith("mtp.") and "layers" not in name:
            found[f"{block}nextn.{draft[name.split('.')[1]]}.weight"] = value
        else:
            name = name.replace("mtp.layers.0", f"model.layers.{layers}").replace("dt_bias", "dt_proj.bias")
            name += ".weight" * name.endswith(("_proj", "layer_scalar"))
            found[names.get_name(name, (".weight", ".bias"))] = value[0] if "shared_expert_gate" in name else value
    dim, _ = tiny.head_sizes(c, "full_attention")
    rope = c.get("rope_scaling") or {}
    if rope.get("rope_type") == "llama3":
        found["rope_freqs.weight"] = rope_table(c | {"rope_scaling": None}, dim)[0] / rope_table(c, dim)[0]
    if architecture == "gemma4":
        found["rope_freqs.weight"] = np.where(np.arange(dim // 2) < dim // 8, 1, 1e30)
    if "long_factor" in rope:
        found |= {f"rope_factors_{each}.weight": np.array(rope[f"{each}_factor"]) for each in ("long", "short")}
    return {name: value.astype(np.float32) for name, value in found.items()}


def tokenizer_keys():
    added = tiny.tokenizer_spec()["added_tokens"]
    unused = [f"[PAD{i}]" for i in range(tiny.KNOWN, tiny.VOCAB)]
    keys = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": tiny.byte_pieces() + [token["content"] for token in added] + unused,
        "token_type": [1] * 256 + [3 if token["special"] else 4 for token in added] + [5] * len(unused),
        "eos_token_id": tiny.IM_END,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"tokenizer.chat_template": tiny.TEMPLATE}


def contents(folder):
    """Its keys and its tensors."""
    c = json.loads((folder / "config.json").read_text())
    architecture = ARCHITECTURES.get(c["model_type"], c["model_type"])
    keys = {"general.architecture": architecture} | {
        f"{architecture}.{key}": value for key, value in keys_of(c).items()
    }
    return keys | tokenizer_keys(), tensors_of(folder, c, architecture)


def random_blocks(kind, shape, seed=0):
    """Any bytes but for the scales, which give weights of a sane size. The package can't quantise to every type."""
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    rng = np.random.default_rng([seed, *shape])
    blocks = rng.integers(0, 256, (np.prod(shape) // weights, size), np.uint8)
    places = {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "TQ2_0": (64,), "MXFP4": ()}
    for place in places.get(kind, (0, 2) if kind in ("Q4_1", "Q5_1", "Q4_K", "Q5_K") else (0,)):
        scales = rng.uniform(-1, 1, (len(blocks), 1)) * (1e-4 if weights > 32 else 2e-3)
        blocks[:, place : place + 2] = scales.astype(np.float16).view(np.uint8)
    if kind == "MXFP4":
        blocks[:, 0] = 118 + blocks[:, 0] % 4
    return kind, blocks.reshape(*shape[:-1], -1)


def decoded(tensor):
    return (
        gguf.quants.dequantize(tensor[1], gguf.GGMLQuantizationType[tensor[0]]) if isinstance(tensor, tuple) else tensor
    )


def write(path, keys, tensors, **options):
    """A tensor is an array, or a type's name and its bytes."""
    writer = gguf.GGUFWriter(path, keys["general.architecture"], **options)
    for key, value in keys.items():
        if key != "general.architecture" and value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[1], raw_dtype=gguf.GGMLQuantizationType[tensor[0]])
        elif tensor is not None:
            writer.add_tensor(name, np.ascontiguousarray(tensor))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
