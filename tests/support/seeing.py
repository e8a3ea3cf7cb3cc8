"""Tiny checkpoints with vision towers, their mmproj files, and the towers in float64 NumPy.

It shares no code with headrace. tests/live holds it against transformers.
"""

import base64
import io
import json
import math

import gguf
import ggufs
import numpy as np
import parity
import tiny
from oracle import Oracle, gelu, log_softmax
from PIL import Image

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
START, PAD, END = 261, 262, 263  # SmolVLM's are the fence, the placeholder and <global-img>
MARKS = "<|vision_start|><|image_pad|><|vision_end|>"
QWEN_TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
TILE_TOKENS = ["<fake_token_around_image>", "<image>", "<global-img>"]
TILE_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_PARTS = "{% for p in m.content %}{% if p.type == 'image' %}MARKS{% else %}{{ p.text }}{% endif %}{% endfor %}"
_EITHER = "{% if m.content is string %}{{ m.content }}{% else %}" + _PARTS + "{% endif %}"

# Heads of 24 and an MLP of 100 fill no whole vectors, as the releases' 72 and 4304 don't.
QWEN_TOWER = {"depth": 3, "hidden_size": 48, "intermediate_size": 100, "num_heads": 2, "patch_size": 4}
QWEN_TOWER |= {"num_position_embeddings": 25, "out_hidden_size": 64}
QWEN_PROCESSOR = {"patch_size": 4, "merge_size": 2, "size": {"shortest_edge": 256, "longest_edge": 4096}}
TILE_TOWER = {"num_hidden_layers": 2, "hidden_size": 48, "intermediate_size": 100, "num_attention_heads": 2}
TILE_TOWER |= {"patch_size": 4, "image_size": 24}
TILE_PROCESSOR = {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 24}}
MEAN, DEVIATION = [0.5, 0.4, 0.3], [0.5, 0.25, 0.4]
SECTIONS = [4, 3, 1]  # of 8 pairs: w runs out before h does


def tower_shapes(v, hidden, merge=2):
    width, wide, patch = v["hidden_size"], v["intermediate_size"], v["patch_size"]
    if "depth" in v:
        modules = {"patch_embed.proj": (width, 3, 2, patch, patch), "merger.norm": (width,)}
        modules |= {"merger.linear_fc1": (4 * width, 4 * width), "merger.linear_fc2": (hidden, 4 * width)}
        layer = {"norm1": (width,), "norm2": (width,), "attn.qkv": (3 * width, width), "attn.proj": (width, width)}
        layer |= {"mlp.linear_fc1": (wide, width), "mlp.linear_fc2": (width, wide)}
        modules |= {f"blocks.{i}.{name}": shape for i in range(v["depth"]) for name, shape in layer.items()}
        scope, shapes = "visual", {"model.visual.pos_embed.weight": (v["num_position_embeddings"], width)}
    else:
        modules = {"embeddings.patch_embedding": (width, 3, patch, patch), "post_layernorm": (width,)}
        layer = {f"self_attn.{x}_proj": (width, width) for x in ("q", "k", "v", "out")}
        layer |= {"layer_norm1": (width,), "layer_norm2": (width,), "mlp.fc1": (wide, width), "mlp.fc2": (width, wide)}
        for i in range(v["num_hidden_layers"]):
            modules |= {f"encoder.layers.{i}.{name}": shape for name, shape in layer.items()}
        scope, shapes = "vision_model", {"model.connector.modality_projection.proj.weight": (hidden, merge**2 * width)}
        shapes["model.vision_model.embeddings.position_embedding.weight"] = ((v["image_size"] // patch) ** 2, width)
    for name, shape in modules.items():
        shapes |= {f"model.{scope}.{name}.weight": shape, f"model.{scope}.{name}.bias": shape[:1]}
    return shapes


def write(folder, family, **changes):
    """`family` is qwen3_5, qwen3_5_moe or idefics3. The language model is also in `text`, alone."""
    folder.mkdir(exist_ok=True)
    qwen = family != "idefics3"
    if qwen:
        rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": SECTIONS}
        text = tiny.write(folder / "text", family, rope_parameters=rope, **changes)
        config = {"vision_config": QWEN_TOWER, "vision_start_token_id": START, "vision_end_token_id": END}
    else:
        text = tiny.write(folder / "text", "llama", attention_bias=False, mlp_bias=False, **changes)
        config = {"vision_config": TILE_TOWER, "scale_factor": 2}
    config |= {"model_type": family, "image_token_id": PAD, "tie_word_embeddings": False}
    tiny.write_json(folder / "config.json", config | {"text_config": json.loads((text / "config.json").read_text())})
    processor = (QWEN_PROCESSOR if qwen else TILE_PROCESSOR) | {"image_mean": MEAN, "image_std": DEVIATION}
    tiny.write_json(folder / "preprocessor_config.json", processor)
    spec = tiny.tokenizer_spec()
    spec["added_tokens"] += [tiny.added_token(*each) for each in enumerate(QWEN_TOKENS if qwen else TILE_TOKENS, START)]
    tiny.write_json(folder / "tokenizer.json", spec)
    # Like some of SmolVLM's own templates, that one writes nothing of a content that is text.
    content = _EITHER.replace("MARKS", MARKS) if qwen else _PARTS.replace("MARKS", "<image>")
    template = tiny.TEMPLATE.replace("{{ m.content }}", content)
    tiny.write_json(folder / "tokenizer_config.json", {"eos_token": "<|im_end|>", "chat_template": template})

    scope = "model.language_model." if qwen else "model.text_model."
    tensors = {name.replace("model.", scope, 1): value for name, value in tiny.load(text).items()}
    rng = np.random.default_rng(1)
    for name, shape in tower_shapes(config["vision_config"], 64).items():
        values = rng.normal(size=shape) * (math.prod(shape[1:]) ** -0.5 if shape[1:] else 0.3)
        tensors[name] = (values + ("norm" in name and name.endswith("weight"))).astype(np.float32)
    tiny.save(folder, tensors)
    return folder


def image(width, height, seed=0):
    return Image.fromarray(np.random.default_rng([seed, width, height]).integers(0, 256, (height, width, 3), np.uint8))


def saved(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def url(picture):
    return f"data:image/png;base64,{base64.b64encode(picture if type(picture) is bytes else saved(picture)).decode()}"


def prompt(*pieces):
    """Of texts and images, for Qwen3.5."""
    text = "".join(piece if isinstance(piece, str) else MARKS for piece in pieces)
    return {"prompt": text, "multi_modal_data": {"image": [piece for piece in pieces if not isinstance(piece, str)]}}


def asking(*pieces):
    parts = [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image_pil", "image_pil": p} for p in pieces
    ]
    return [{"role": "user", "content": parts}]


def small_engine(folder, **options):
    """With a pool of about 400 tokens."""
    probe = tiny.engine(folder, **options)._engine.layout
    return tiny.engine(
        folder,
        kv_cache_memory_bytes=400 // probe.limits.block_size * probe.page_bytes + 6 * probe.slot_bytes,
        **options,
    )


def check(llm, reference, prompts, max_tokens=9):
    """`reference(*images)` is one for `parity`."""
    results = llm.generate(prompts, parity.params(max_tokens, logit_bias={PAD: -100, START: -100}))
    for given, result in zip(prompts, results, strict=True):
        assert len(result.outputs[0].token_ids) == max_tokens
        assert parity.worst_gap(result, reference(*given["multi_modal_data"]["image"])) < parity.TOLERANCE
    return results


def check_every_schedule(llm, reference):
    """Alone, batched, chunked, after preemption and from a prefix that ends inside an image, on a `small_engine`."""
    wide, tall, large = image(40, 16), image(24, 56), image(64, 56)
    check(llm, reference, [prompt("Compare ", wide, " with ", tall, ".")], 20)
    check(llm, reference, [prompt(tall), prompt("no image"), prompt("a", wide, wide), prompt(large, "b"), prompt("c")])
    check(llm, reference, [prompt("d" * 100, large, tall, "e" * 30), prompt(wide)])  # a chunk ends inside the first
    check(llm, reference, [prompt("f" * 140, wide)])  # and one before it
    before = llm.stats().preemptions
    check(llm, reference, [prompt(letter * 10, tall, wide) for letter in "ghij"], 100)
    assert llm.stats().preemptions > before
    cached = [check(llm, reference, [prompt("k" * 28, large, ending)])[0].num_cached_tokens for ending in "lmn"]
    assert cached[-1] == 80  # of the image's 29 to 85


def _layer_norm(x, w, at):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6) * w[f"{at}.weight"] + w[
        f"{at}.bias"
    ]


def full_attention(q, k, v):
    """Each is [patches, heads, dim]."""
    scores = np.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[-1])
    return np.einsum("hqk,khd->qhd", np.exp(log_softmax(scores)), v).reshape(len(q), -1)


class Seer:
    """It takes images whose sides Qwen3.5 keeps, which are multiples of 8, and those that fill SmolVLM's tiles."""

    def __init__(self, folder, text_tensors=None, tower_tensors=None):
        self.text = Oracle(folder / "text", text_tensors)
        self.w = {name: np.asarray(value, float) for name, value in (tiny.load(folder) | (tower_tensors or {})).items()}
        self.qwen = self.text.hybrid

    def of(self, *images):
        """A reference for `parity`, of prompts that have these."""
        rows = np.concatenate([np.zeros((0, 64)), *(self.rows(part) for each in images for part in self.parts(each))])

        def logprobs(tokens):
            at = np.flatnonzero(np.array(tokens) == PAD)[: len(rows)]
            self.text.replaced = at, rows
            self.text.positions = self.positions(len(tokens), at, images) if self.qwen else None
            return self.text(tokens)

        return logprobs

    def parts(self, picture):
        if self.qwen:
            return [picture]
        corners = [(x, y) for y in range(0, picture.height, 24) for x in range(0, picture.width, 24)]
        return [*(picture.crop((x, y, x + 24, y + 24)) for x, y in corners), picture.resize((24, 24), Image.LANCZOS)]

    def positions(self, length, at, images):
        """[tokens, pairs]."""
        listed, images = [], iter(images)
        while len(listed) < length:
            following = np.max(listed) + 1 if listed else 0
            if len(listed) in at:
                width, height = next(images).size
                listed += [
                    following + np.array([0, row, column]) for row, column in np.ndindex(height // 8, width // 8)
                ]
            else:
                listed.append(np.full(3, following))
        return np.array(listed)[:, [0, 1, 2, 0, 1, 0, 0, 1]]

    def linear(self, x, at):
        return x @ self.w[f"{at}.weight"].T + self.w.get(f"{at}.bias", 0)

    def rows(self, picture):
        pixels = (np.asarray(picture) / 255 - MEAN) / DEVIATION
        high, wide = picture.height // 4, picture.width // 4
        patches = pixels.reshape(high, 4, wide, 4, 3)
        x = (self.qwen_tower if self.qwen else self.siglip)(patches, high, wide)
        x = x.reshape(high // 2, 2, wide // 2, 2, -1).swapaxes(1, 2).reshape(high * wide // 4, -1)
        if not self.qwen:
            return self.linear(x, "model.connector.modality_projection.proj")
        x = self.linear(x, "model.visual.merger.linear_fc1")
        return self.linear(x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2, "model.visual.merger.linear_fc2")

    def qwen_tower(self, patches, high, wide):
        w, at = self.w, "model.visual"
        x = (
            np.einsum("rycxk,oktyx->rco", patches, w[f"{at}.patch_embed.proj.weight"])
            + w[f"{at}.patch_embed.proj.bias"]
        )
        down, across = (np.maximum(1 - abs(np.linspace(0, 4, n)[:, None] - np.arange(5)), 0) for n in (high, wide))
        x += np.einsum("ri,cj,ijo->rco", down, across, w[f"{at}.pos_embed.weight"].reshape(5, 5, -1))
        x = x.reshape(high * wide, -1)
        speeds = 1e4 ** -(np.arange(6) / 6)
        turn = np.exp(1j * np.array([[*row * speeds, *column * speeds] for row, column in np.ndindex(high, wide)]))
        for layer in (f"{at}.blocks.{i}" for i in range(QWEN_TOWER["depth"])):
            q, k, v = (
                self.linear(_layer_norm(x, w, f"{layer}.norm1"), f"{layer}.attn.qkv")
                .reshape(-1, 3, 2, 24)
                .swapaxes(0, 1)
            )
            q, k = ((y[..., :12] + 1j * y[..., 12:]) * turn[:, None] for y in (q, k))
            q, k = (np.concatenate([y.real, y.imag], -1) for y in (q, k))
            x = x + self.linear(full_attention(q, k, v), f"{layer}.attn.proj")
            hidden = gelu(self.linear(_layer_norm(x, w, f"{layer}.norm2"), f"{layer}.mlp.linear_fc1"))
            x = x + self.linear(hidden, f"{layer}.mlp.linear_fc2")
        return _layer_norm(x, w, f"{at}.merger.norm")

    def siglip(self, patches, high, wide):
        w, at = self.w, "model.vision_model"
        x = np.einsum("rycxk,okyx->rco", patches, w[f"{at}.embeddings.patch_embedding.weight"]).reshape(high * wide, -1)
        x += w[f"{at}.embeddings.patch_embedding.bias"] + w[f"{at}.embeddings.position_embedding.weight"]
        for layer in (f"{at}.encoder.layers.{i}" for i in range(TILE_TOWER["num_hidden_layers"])):
            normed = _layer_norm(x, w, f"{layer}.layer_norm1")
            qkv = (self.linear(normed, f"{layer}.self_attn.{name}_proj").reshape(-1, 2, 24) for name in "qkv")
            x = x + self.linear(full_attention(*qkv), f"{layer}.self_attn.out_proj")
            hidden = gelu(self.linear(_layer_norm(x, w, f"{layer}.layer_norm2"), f"{layer}.mlp.fc1"))
            x = x + self.linear(hidden, f"{layer}.mlp.fc2")
        return _layer_norm(x, w, f"{at}.post_layernorm")


def projector(config, processor, tensors):
    """The keys and tensors of an mmproj file, by the `gguf` package's names where llama.cpp's converter uses those."""
    v, qwen = config["vision_config"], config["model_type"] != "idefics3"
    keys = {
        "embedding_length": v["hidden_size"],
        "feed_forward_length": v["intermediate_size"],
        "block_count": v.get("depth") or v["num_hidden_layers"],
        "attention.head_count": v.get("num_heads") or v["num_attention_heads"],
        "attention.layer_norm_epsilon": 1e-6,
        "patch_size": v["patch_size"],
        "image_size": v.get("image_size") or math.isqrt(v["num_position_embeddings"]) * v["patch_size"],
        "projection_dim": config["text_config"]["hidden_size"],
        "image_mean": processor["image_mean"],
        "image_std": processor["image_std"],
    }
    if qwen:
        keys |= {"spatial_merge_size": 2, "image_min_pixels": processor["size"]["shortest_edge"]}
    else:
        keys |= {
            "projector.scale_factor": config["scale_factor"],
            "preproc_image_size": processor["size"]["longest_edge"],
        }
    keys = {f"clip.vision.{key}": value for key, value in keys.items()}
    kind = gguf.VisionProjectorType.QWEN3VL if qwen else gguf.VisionProjectorType.IDEFICS3
    keys |= {"general.architecture": "clip", "clip.projector_type": kind, "clip.use_gelu": True}
    names, found = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 99), {}
    merger = {"norm": "v.post_ln", "linear_fc1": "mm.0", "linear_fc2": "mm.2"}
    for name, value in tensors.items():
        if name == "model.visual.patch_embed.proj.weight":
            found |= {"v.patch_embd.weight": value[:, :, 0], "v.patch_embd.weight.1": value[:, :, 1]}
        elif ".merger." in name:
            found[f"{merger[name.split('.')[-2]]}.{name.split('.')[-1]}"] = value
        elif name.split(".")[1] in ("visual", "vision_model", "connector"):
            found[names.get_name(name.replace("model.visual", "visual"), (".weight", ".bias"))] = value
    return keys | {"clip.has_vision_encoder": True}, found


def gguf_contents(folder):
    """Of the model's file, and of its mmproj."""
    config, processor = (json.loads((folder / f"{name}config.json").read_text()) for name in ("", "preprocessor_"))
    keys, tensors = ggufs.contents(folder / "text")
    marks = TILE_TOKENS if config["model_type"] == "idefics3" else QWEN_TOKENS
    keys["tokenizer.ggml.tokens"][START : START + len(marks)] = marks
    keys["tokenizer.ggml.token_type"][START : START + len(marks)] = [3] * len(marks)
    keys["tokenizer.chat_template"] = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    if config["model_type"] == "qwen3_5":
        keys["qwen35.rope.dimension_sections"] = [*SECTIONS, 0]
    return (keys, tensors), projector(config, processor, tiny.load(folder))
