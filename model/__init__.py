"""The model as pure functions: see docs/training.md. The modules below this package are internal."""

from .pure import Cache, decode, forward, logits, make_cache, prefill, token_logprobs
from .steering import Steering
from .weights.lora import Lora, LoraFactors, init_lora, merge_lora
from .weights.params import Params

__all__ = [
    "Cache",
    "Lora",
    "LoraFactors",
    "Params",
    "Steering",
    "decode",
    "forward",
    "init_lora",
    "logits",
    "make_cache",
    "merge_lora",
    "prefill",
    "token_logprobs",
]
