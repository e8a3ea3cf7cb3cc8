"""The Gated DeltaNet token mixer: a short causal convolution, the gated delta rule in float32, and a gated norm.

For each token, a head's state S [value, key] decays, is corrected towards giving v for k, and is read with q:

    S = exp(g) S;    S = S + beta (v - S k) k^T;    out = S q
"""

import jax

from ..backend import Context
from ..cache import RecurrentState
from ..weights.params import DeltaNet
from .linear import project


@jax.named_scope("deltanet")
def deltanet(
    p: DeltaNet, pool: RecurrentState | None, x: jax.Array, context: Context
) -> tuple[RecurrentState | None, jax.Array]:
    """x: the normed residual stream. Returns the pool, and the partials to add to the stream."""
    qkvz = project(x, p.qkvz, context)
    pool, mixed = context.backend.deltanet(p, pool, qkvz, x, context)
    return pool, project(mixed, p.out, context, merge=True)
