"""The KL divergence from the original's logprobs. Peers use it too, so it never imports JAX."""

from collections.abc import Callable, Sequence

import numpy as np


def mean_kl(reference: str, sequences: Sequence[Sequence[int]], logits: Callable[[list[int]], np.ndarray]) -> float:
    """`reference` is a .npy file. `logits` gives a row for each token of a sequence, or for all but its last."""
    values = []
    for expected, tokens in zip(np.load(reference, mmap_mode="r"), sequences, strict=True):
        found = logits(list(tokens))[: len(expected)].astype(np.float32)
        if found.shape != expected.shape:
            raise ValueError(f"the model has {found.shape[1]} ids, and the original {expected.shape[1]}")
        found -= found.max(1, keepdims=True)
        found -= np.log(np.exp(found).sum(1, keepdims=True))
        values.append((np.exp(expected) * (expected - found)).sum(1).mean())
    return max(float(np.mean(values)), 0)
