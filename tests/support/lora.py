"""Random LoRA adapters in PEFT's layout, and the weights that merging them gives."""

import re

import numpy as np
import tiny
from safetensors.numpy import save_file


def modules(folder):
    """What PEFT's `all-linear` would take, and any router."""
    tensors = tiny.load(folder)
    names = [name for name, value in tensors.items() if value.ndim == 2 and name.startswith("model.layers.")]
    return [name.removesuffix(".weight") for name in names if ".experts." not in name]


def write(folder, base, seed=0, only="", prefix="model.", ranks=None, scales=None, whole=False, **config):
    """Returns the merged tensors. `ranks` and `scales` are by a module's last name, if they differ.

    A `whole` adapter has the head too, and any routed experts as the checkpoint has them: stacked or apart.
    """
    config = {"peft_type": "LORA", "r": 3, "lora_alpha": 6, "bias": "none", "use_dora": False} | config
    rng, merged, tensors = np.random.default_rng(seed), tiny.load(base), {}
    chosen = [module for module in modules(base) if only in module]
    if whole:
        merged.setdefault("lm_head.weight", merged["model.embed_tokens.weight"])
        tensors["base_model.model.lm_head.base_layer.weight"] = merged["lm_head.weight"]
        chosen += ["lm_head", *(name.removesuffix(".weight") for name in merged if re.search(r"experts\.\d", name))]
        tensors |= _stacked_experts(merged, config, rng)
    for module in chosen:
        last = module.rpartition(".")[2]
        rank = (ranks or {}).get(last, config["r"])
        outputs, inputs = merged[f"{module}.weight"].shape
        a = (rng.normal(size=(rank, inputs)) * inputs**-0.5).astype(np.float32)
        b = (rng.normal(size=(outputs, rank)) * 0.1).astype(np.float32)
        scale = (scales or {}).get(last, (scales or {}).get("", 2))
        merged[f"{module}.weight"] = merged[f"{module}.weight"] + scale * b @ a
        stored = "base_model.model." + re.sub(r"^model\.", prefix, module)
        tensors |= {f"{stored}.lora_A.weight": a, f"{stored}.lora_B.weight": b}
    folder.mkdir(exist_ok=True)
    tiny.write_json(folder / "adapter_config.json", config)
    save_file(tensors, folder / "adapter_model.safetensors")
    return merged


def _stacked_experts(merged, config, rng):
    """Changes `merged` by PEFT's formula, which was another before 0.19."""
    tensors = {}
    for name in [name for name in merged if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        config.setdefault("peft_version", "0.22.0")
        config["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
        count, outputs, inputs = merged[name].shape
        old = config["peft_version"] < "0.19"
        outputs, inputs = (inputs, outputs) if old else (outputs, inputs)
        a = (rng.normal(size=(count * config["r"], inputs)) * inputs**-0.5).astype(np.float32)
        b = (rng.normal(size=(outputs, config["r"] * count)) * 0.1).astype(np.float32)
        formula = "ore,eri->eio" if old else "ore,eri->eoi"
        merged[name] = merged[name] + 2 * np.einsum(
            formula, b.reshape(outputs, -1, count), a.reshape(count, -1, inputs)
        )
        stored = "base_model.model." + name.replace("gate_up_proj", "base_layer").removesuffix(".down_proj")
        tensors |= {f"{stored}.lora_A.weight": a, f"{stored}.lora_B.weight": b}
    return tensors
