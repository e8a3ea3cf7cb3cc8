"""headrace's public interface. The modules below this package are internal."""

from ..model.errors import BatchError, CheckpointError, HeadraceError, NotEnoughMemoryError, OptionError, RequestError
from .batch.job import BatchSummary, check_batch, run_batch
from .batch.predictor import BatchPredictor
from .llm import LLM
from .options import SamplingParams, StructuredOutputsParams
from .outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput, Score, Stats
from .steering import Steering

__all__ = [
    "LLM",
    "BatchError",
    "BatchPredictor",
    "BatchSummary",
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
    "Score",
    "Stats",
    "Steering",
    "StructuredOutputsParams",
    "check_batch",
    "run_batch",
]
