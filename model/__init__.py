"""The model as pure functions: see docs/training.md. The modules below this package are internal."""

from .pure import Cache, decode, forward, logits, make_cache, prefill, token_logprobs
from .weights.params import Params

__all__ = ["Cache", "Params", "decode", "forward", "logits", "make_cache", "prefill", "token_logprobs"]
