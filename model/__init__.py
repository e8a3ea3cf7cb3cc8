"""The model as pure functions: see docs/research.md. The modules below this package are internal."""

from .params import Params
from .pure import Cache, decode, forward, logits, make_cache, prefill

__all__ = ["Cache", "Params", "decode", "forward", "logits", "make_cache", "prefill"]
