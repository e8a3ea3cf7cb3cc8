"""headrace's public interface. The modules below this package are internal."""

from ..model.errors import CheckpointError, HeadraceError, NotEnoughMemoryError, OptionError, RequestError
from .llm import LLM
from .options import SamplingParams
from .outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput, Stats

__all__ = [
    "LLM",
    "CheckpointError",
    "CompletionOutput",
    "HeadraceError",
    "Logprob",
    "NotEnoughMemoryError",
    "OptionError",
    "RequestError",
    "RequestMetrics",
    "RequestOutput",
    "SamplingParams",
    "Stats",
]
