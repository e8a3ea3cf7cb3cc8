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


def gelu(x):
    return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2


def rope_table(c, dim, slides=False, long=False):
    family, rope = c["model_type"], c.get("rope_scaling") or c.get("rope_parameters") or {}
    if family == "gemma4_text":
        pairs = np.arange(dim // 2)
        return 1e4 ** (-2 * pairs / dim) if slides else 1e6 ** (-2 * pairs / dim) * (pairs < dim // 8), 1
    if family == "gemma3_text" and slides:
        rope = {"rope_theta": c["rope_local_base_freq"]}
    theta = rope.get("rope_theta", c.get("rope_theta", {"mixtral": 1e6, "smollm3": 2e6}.get(family, 1e4)))
    dim = int(dim * rope.get("partial_rotary_factor", c.get("partial_rotary_factor", 1)))
    if "long_factor" in rope:
        original = c["original_max_position_embeddings"]
        scale = np.sqrt(1 + np.log(c["max_position_embeddings"] / original) / np.log(original))
        return theta ** -(np.arange(0, dim, 2) / dim) / rope["long_factor" if long else "short_factor"], scale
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
    def __init__(self, folder, tensors=None, long_rope=False):
        self.c = json.loads((folder / "config.json").read_text())
        self.w = {name: np.asarray(value, float) for name, value in (tensors or tiny.load(folder)).items()}
        self.hybrid = self.c["model_type"].startswith("qwen3_5")
        self.gemma = int(self.c["model_type"][5]) if self.c["model_type"].startswith("gemma") else 0
        self.activation, self.long_rope = gelu if self.gemma else silu, long_rope
        self.replaced, self.positions = None, None  # by images: some embeddings, and [tokens, pairs]

    def __call__(self, tokens):
        """The logprobs [tokens, vocab] of what follows each token."""
        return log_softmax(self.logits(tokens))

    def logits(self, tokens, after_layer=lambda x, layer: x):
        return self.head(self.hidden(tokens, after_layer))

    def hidden(self, tokens, after_layer=lambda x, layer: x):
        size = self.c["hidden_size"]
        x = self.w["model.embed_tokens.weight"][tokens] * (
            size**0.5 if self.gemma else self.c.get("embedding_multiplier", 1)
        )
        if self.replaced:
            x[self.replaced[0]] = self.replaced[1]
        given, self.latest_kv = [None] * self.c["num_hidden_layers"], {}
        if width := self.c.get("hidden_size_per_layer_input"):
            projected = self.linear(x, "model.per_layer_model_projection").reshape(len(x), -1, width) / size**0.5
            own = self.w["model.embed_tokens_per_layer.weight"][tokens].reshape(projected.shape) * width**0.5
            given = (own + self.norm(projected, "model.per_layer_projection_norm")).swapaxes(0, 1) / 2**0.5
        for i, kind in enumerate(tiny.layer_types(self.c)):
            rotates = self.c.get("no_rope_layers", [1] * (i + 1))[i]
            x = after_layer(self.layer(x, f"model.layers.{i}", kind, rotates, given[i]), i)
        return self.norm(x, "model.norm")

    def head(self, x):
        logits = x @ self.w.get("lm_head.weight", self.w["model.embed_tokens.weight"]).T
        cap = self.c.get("final_logit_softcapping")
        return cap * np.tanh(logits / cap) if cap else logits / self.c.get("logits_scaling", 1)

    def layer(self, x, at, kind="full_attention", rotates=True, given=None):
        h = self.norm(x, f"{at}.input_layernorm")
        recurrent = kind == "linear_attention"
        h = self.deltanet(h, f"{at}.linear_attn") if recurrent else self.attention(h, f"{at}.self_attn", kind, rotates)
        if not self.gemma:
            x = x + h * self.c.get("residual_multiplier", 1)
            h = self.mlp(self.norm(x, f"{at}.post_attention_layernorm"), at)
            return x + h * self.c.get("residual_multiplier", 1)
        x = x + self.norm(h, f"{at}.post_attention_layernorm")
        h = self.swiglu(self.norm(x, f"{at}.pre_feedforward_layernorm"), f"{at}.mlp")
        if self.c.get("enable_moe_block"):
            scores = self.linear(self.unit(x) * self.w[f"{at}.router.scale"] / x.shape[1] ** 0.5, f"{at}.router.proj")
            shares = self.shares(scores) * self.w[f"{at}.router.per_expert_scale"]
            routed = self.experts(self.norm(x, f"{at}.pre_feedforward_layernorm_2"), shares, f"{at}.experts")
            h = self.norm(h, f"{at}.post_feedforward_layernorm_1") + self.norm(
                routed, f"{at}.post_feedforward_layernorm_2"
            )
        x = x + self.norm(h, f"{at}.post_feedforward_layernorm")
        if given is not None:
            h = self.linear(gelu(self.linear(x, f"{at}.per_layer_input_gate")) * given, f"{at}.per_layer_projection")
            x = x + self.norm(h, f"{at}.post_per_layer_input_norm")
        return x * self.w.get(f"{at}.layer_scalar", 1)

    def mlp(self, x, at):
        routers = [
            name
            for name in ("mlp.gate", "block_sparse_moe.gate", "block_sparse_moe.router.layer")
            if f"{at}.{name}.weight" in self.w
        ]
        if not routers:
            return self.swiglu(x, f"{at}.mlp")
        out = self.experts(
            x, self.shares(self.linear(x, f"{at}.{routers[0]}")), f"{at}.{routers[0].split('.')[0]}.experts"
        )
        if self.hybrid:
            out += self.swiglu(x, f"{at}.mlp.shared_expert") / (
                1 + np.exp(-self.linear(x, f"{at}.mlp.shared_expert_gate"))
            )
        return out

    def swiglu(self, x, at):
        if f"{at}.gate_up_proj.weight" in self.w:
            gate, up = np.split(self.linear(x, f"{at}.gate_up_proj"), 2, axis=1)
            return self.linear(silu(gate) * up, f"{at}.down_proj")
        gate, up, down = (
            f"{at}.{name}"
            for name in (("w1", "w3", "w2") if f"{at}.w1.weight" in self.w else ("gate_proj", "up_proj", "down_proj"))
        )
        return self.linear(self.activation(self.linear(x, gate)) * self.linear(x, up), down)

    def shares(self, scores):
        chosen = self.c.get("num_experts_per_tok") or self.c["top_k_experts"]
        shares = np.exp(log_softmax(scores)) * (scores >= np.sort(scores)[:, -chosen, None])
        return (
            shares / shares.sum(1, keepdims=True)
            if self.c.get("norm_topk_prob", self.c["model_type"] != "qwen3_moe")
            else shares
        )

    def experts(self, x, shares, at):
        granite = at.removesuffix("experts")
        gate_up = self.w.get(f"{at}.gate_up_proj", self.w.get(f"{granite}input_linear.weight"))
        down = self.w.get(f"{at}.down_proj", self.w.get(f"{granite}output_linear.weight"))
        out = np.zeros_like(x)
        for i, share in enumerate(shares.T):
            if gate_up is None:
                out += share[:, None] * self.swiglu(x, f"{at}.{i}")
            else:
                gate, up = np.split(x @ gate_up[i].T, 2, axis=1)
                out += share[:, None] * ((self.activation(gate) * up) @ down[i].T)
        return out

    def draft_logits(self, tokens, drafts):
        """The draft head's logits for the token after `tokens`, and then for that after each of `drafts`."""
        states, following, result = self.hidden(tokens[:-1]), list(tokens[1:]), []
        for draft in [*drafts, None]:
            embedded = self.norm(self.w["model.embed_tokens.weight"][following], "mtp.pre_fc_norm_embedding")
            x = self.linear(np.hstack([embedded, self.norm(states, "mtp.pre_fc_norm_hidden")]), "mtp.fc")
            last = self.norm(self.layer(x, "mtp.layers.0"), "mtp.norm")[-1]
            states, following = np.vstack([states, last]), [*following, draft]
            result.append(self.head(last))
        return np.array(result)

    def linear(self, x, name):
        return x @ self.w[f"{name}.weight"].T + self.w.get(f"{name}.bias", 0)

    def unit(self, x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + self.c["rms_norm_eps"])

    def norm(self, x, name):
        return self.unit(x) * (
            self.w[f"{name}.weight"] + (self.gemma == 3 or (self.hybrid and "linear_attn" not in name))
        )

    def attention(self, x, at, kind, rotates):
        n, heads, (dim, kv_heads) = len(x), self.c["num_attention_heads"], tiny.head_sizes(self.c, kind)
        window = self.c["sliding_window"] if kind == "sliding_attention" else n
        frequencies, scale = rope_table(self.c, dim, kind == "sliding_attention", self.long_rope)
        positions = np.arange(n)[:, None] if self.positions is None else self.positions
        turn, half = scale * np.exp(1j * positions[:, None] * frequencies), len(frequencies)

        def rotated(y, name):
            y = self.norm(y, f"{at}.{name}") if f"{at}.{name}.weight" in self.w else y.copy()
            z = (y[..., :half] + 1j * y[..., half : 2 * half]) * (turn if rotates else 1)
            y[..., :half], y[..., half : 2 * half] = z.real, z.imag
            return y

        if f"{at}.qkv_proj.weight" in self.w:
            q, *kv = np.split(self.linear(x, f"{at}.qkv_proj"), [heads * dim, (heads + kv_heads) * dim], axis=1)
        else:
            q, *kv = (self.linear(x, f"{at}.{name}_proj") for name in "qkv" if f"{at}.{name}_proj.weight" in self.w)
        if kv:
            k, v = kv[0].reshape(n, kv_heads, dim), kv[-1].reshape(n, kv_heads, dim)
            self.latest_kv[kind] = rotated(k, "k_norm"), self.unit(v) if self.gemma == 4 else v
        q, (k, v) = q.reshape(n, heads, -1), self.latest_kv[kind]
        q, gate = rotated(q[..., :dim], "q_norm"), q[..., dim:]
        factor = self.c.get(
            "attention_multiplier", 1 if self.gemma == 4 else self.c.get("query_pre_attn_scalar", dim) ** -0.5
        )
        out = np.zeros_like(q)
        for head in range(heads):
            shared = head // (heads // kv_heads)
            scores = np.where(np.tri(n) - np.tri(n, k=-window), q[:, head] @ k[:, shared].T * factor, -np.inf)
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


def kept_by_sorting(scores, top_k, top_p, min_p):
    probabilities = np.exp(scores.astype(float))
    kept = probabilities >= min_p * probabilities.max()
    if top_k:
        kept &= scores >= np.sort(scores)[-top_k]
    ranked = np.sort(probabilities[kept])[::-1]
    inside = np.cumsum(ranked) - ranked < top_p * ranked.sum()
    return kept & (probabilities >= ranked[inside].min()) if top_p < 1 else kept
