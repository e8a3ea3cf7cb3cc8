"""The models in float64 NumPy: one unpadded pass, no cache, DeltaNet token by token.

It shares no code with headrace and needs no torch. tests/live holds it against transformers.
"""

import json

import numpy as np
import tiny


def silu(x):
    return x / (1 + np.exp(-x))


def log_softmax(x):
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def rope_table(c, dim):
    rope = c.get("rope_scaling") or c.get("rope_parameters") or {}
    theta, dim = rope.get("rope_theta", c.get("rope_theta", 1e4)), int(dim * rope.get("partial_rotary_factor", 1))
    kind, factor = rope.get("rope_type", rope.get("type")), rope.get("factor")
    context, result = rope.get("original_max_position_embeddings"), []
    for i in range(dim // 2):
        frequency, slowed = theta ** (-2 * i / dim), 0
        if kind == "linear":
            slowed = 1
        elif kind == "llama3":
            slowed = np.interp(context * frequency / (2 * np.pi), [1, 4], [1, 0])
        elif kind == "yarn":
            fast, slow = (dim * np.log(context / (turns * 2 * np.pi)) / (2 * np.log(theta)) for turns in (32, 1))
            slowed = np.interp(i, [max(np.floor(fast), 0), np.ceil(slow)], [0, 1])
        result.append(frequency * (1 - slowed) + (frequency / factor * slowed if slowed else 0))
    return np.array(result), 1 + 0.1 * np.log(factor) if kind == "yarn" else 1


class Oracle:
    def __init__(self, folder, tensors=None):
        self.c = json.loads((folder / "config.json").read_text())
        self.w = {name: np.asarray(value, float) for name, value in (tensors or tiny.load(folder)).items()}
        self.hybrid = self.c["model_type"] == "qwen3_5_text"

    def __call__(self, tokens):
        """The logprobs [tokens, vocab] of what follows each token."""
        return log_softmax(self.logits(tokens))

    def logits(self, tokens, after_layer=lambda x, layer: x):
        x = self.w["model.embed_tokens.weight"][tokens]
        for i in range(self.c["num_hidden_layers"]):
            at = f"model.layers.{i}"
            h = self.norm(x, f"{at}.input_layernorm")
            recurrent = f"{at}.linear_attn.A_log" in self.w
            x = x + (self.deltanet(h, f"{at}.linear_attn") if recurrent else self.attention(h, f"{at}.self_attn"))
            h = self.norm(x, f"{at}.post_attention_layernorm")
            h = silu(self.linear(h, f"{at}.mlp.gate_proj")) * self.linear(h, f"{at}.mlp.up_proj")
            x = after_layer(x + self.linear(h, f"{at}.mlp.down_proj"), i)
        head = self.w.get("lm_head.weight", self.w["model.embed_tokens.weight"])
        return self.norm(x, "model.norm") @ head.T

    def linear(self, x, name):
        return x @ self.w[f"{name}.weight"].T + self.w.get(f"{name}.bias", 0)

    def norm(self, x, name):
        scale = self.w[f"{name}.weight"] + (self.hybrid and "linear_attn" not in name)
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + self.c["rms_norm_eps"]) * scale

    def attention(self, x, at):
        n, heads, kv_heads = len(x), self.c["num_attention_heads"], self.c["num_key_value_heads"]
        q = self.linear(x, f"{at}.q_proj").reshape(n, heads, -1)
        k, v = (self.linear(x, f"{at}.{name}_proj").reshape(n, kv_heads, -1) for name in "kv")
        dim = k.shape[-1]
        q, gate = q[..., :dim], q[..., dim:]
        if f"{at}.q_norm.weight" in self.w:
            q, k = self.norm(q, f"{at}.q_norm"), self.norm(k, f"{at}.k_norm")
        frequencies, scale = rope_table(self.c, dim)
        turn, half = scale * np.exp(1j * np.arange(n)[:, None, None] * frequencies), len(frequencies)
        for y in (q, k):
            z = (y[..., :half] + 1j * y[..., half : 2 * half]) * turn
            y[..., :half], y[..., half : 2 * half] = z.real, z.imag
        out = np.zeros_like(q)
        for head in range(heads):
            shared = head // (heads // kv_heads)
            scores = np.where(np.tri(n), q[:, head] @ k[:, shared].T / np.sqrt(dim), -np.inf)
            out[:, head] = np.exp(log_softmax(scores)) @ v[:, shared]
        return self.linear((out / (1 + np.exp(-gate)) if self.hybrid else out).reshape(n, -1), f"{at}.o_proj")

    def deltanet(self, x, at):
        n, heads, dim = len(x), self.c["linear_num_value_heads"], self.c["linear_key_head_dim"]
        key_heads = self.c["linear_num_key_heads"]
        mixed, taps = self.linear(x, f"{at}.in_proj_qkv"), self.w[f"{at}.conv1d.weight"][:, 0]
        mixed = silu(np.stack([np.convolve(a, b[::-1])[:n] for a, b in zip(mixed.T, taps, strict=True)], axis=1))
        q, k, v = np.split(mixed, [key_heads * dim, 2 * key_heads * dim], axis=1)
        q, k = (a.reshape(n, key_heads, dim)[:, np.arange(heads) // (heads // key_heads)] for a in (q, k))
        q, k = (a / np.sqrt((a**2).sum(-1, keepdims=True) + 1e-6) for a in (q, k))
        beta = 1 / (1 + np.exp(-self.linear(x, f"{at}.in_proj_b")))
        g = -np.exp(self.w[f"{at}.A_log"]) * np.logaddexp(
            0, self.linear(x, f"{at}.in_proj_a") + self.w[f"{at}.dt_bias"]
        )
        v = v.reshape(n, heads, -1)
        _, out = delta_rule(np.zeros((heads, v.shape[-1], dim)), q / np.sqrt(dim), k, v, np.exp(g), beta)
        out = self.norm(out, f"{at}.norm").reshape(n, -1) * silu(self.linear(x, f"{at}.in_proj_z"))
        return self.linear(out, f"{at}.out_proj")


def delta_rule(state, q, k, v, decay, beta):
    """state: [heads, value, key]. The rest lead with [tokens, heads]."""
    state, out = np.array(state, float), np.zeros(v.shape)
    for t, head in np.ndindex(beta.shape):
        s = state[head]
        s *= decay[t, head]
        s += np.outer(beta[t, head] * (v[t, head] - s @ k[t, head]), k[t, head])
        out[t, head] = s @ q[t, head]
    return state, out


def round_to_int4(weight, group):
    """Asymmetric round-to-nearest, as dense values."""
    groups = weight.reshape(-1, group)
    low, high = groups.min(1, keepdims=True).clip(None, 0), groups.max(1, keepdims=True).clip(0, None)
    scale = (high - low) / 15
    zero = np.rint(-low / scale)
    return ((np.clip(np.rint(groups / scale) + zero, 0, 15) - zero) * scale).reshape(weight.shape)
