"""What 8-bit activations and the 8-bit head add to int4's KL: `python tests/support/kl.py TEXT [MODEL [TOKENS]]`.

It runs the native kernels over sequences of 256 tokens, as `headrace quantize` does for its report.
"""

import dataclasses
import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from headrace.engine import LLM
from headrace.engine.quantize import calibration
from headrace.model import decoder
from headrace.model.cache import NO_SLOT, Batch, Blocks, make_cache

LENGTH, BLOCK = 256, 16


@jax.jit(static_argnums=2)
def logprobs(params, tokens, backend):
    rows, starts = jnp.arange(LENGTH), jnp.arange(0, LENGTH, BLOCK)
    sources = jnp.where(starts == 0, NO_SLOT, 0)
    blocks = Blocks(jnp.int32(len(starts)), starts, starts * 0 + BLOCK, sources, starts * 0 + NO_SLOT)
    batch = Batch(tokens, rows, rows * 0, rows // BLOCK, jnp.int32(0), blocks)
    sizes = {"pages": len(starts), "slots": 1, "block_size": BLOCK, "max_len": LENGTH}
    _, hidden, _ = decoder.step(params, make_cache(params.config, jnp.float32, **sizes, on_cpu=True), batch, backend)
    return jax.nn.log_softmax(decoder.logits(params, hidden, backend))[:-1]


def divergences(original, rounded, sequences):
    """By whether activations and head are rounded: the mean KL from the original, and from int4 with neither."""
    original, rounded = original._engine.weights.models, rounded._engine.weights.models
    found = {both: [] for both in itertools.product((False, True), repeat=2)}
    for ids in sequences:
        references = [logprobs(original.params, ids, original.backend)]
        for (activations, head), values in found.items():
            backend = dataclasses.replace(rounded.backend, int8_activations=activations, int8_head=head)
            references.append(got := logprobs(rounded.params, ids, backend))
            values.append([float((jnp.exp(each) * (each - got)).sum(-1).mean()) for each in references[:2]])
    return {both: np.mean(values, axis=0) for both, values in found.items()}


def main(text, model="HuggingFaceTB/SmolLM2-135M-Instruct", tokens=16_384):
    small = {"kernels": "native", "max_num_seqs": 1, "max_model_len": LENGTH}
    original, rounded = LLM(model, **small), LLM(model, quantization="int4", **small)
    sequences = calibration.read_sequences(original._opened, text, int(tokens) // LENGTH, LENGTH, 1)
    for (activations, head), (from_original, from_int4) in divergences(original, rounded, sequences).items():
        print(f"int8_activations={activations} int8_head={head}: KL {from_original:.4f}, from int4 {from_int4:.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
