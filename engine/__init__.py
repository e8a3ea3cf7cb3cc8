"""headrace's public interface. The modules below this package are internal."""

from importlib import metadata

from ..model.base.errors import (
    BatchError,
    CheckpointError,
    HeadraceError,
    NotEnoughMemoryError,
    OptionError,
    RequestError,
)
from ..model.steering import Steering
from .async_llm import AsyncLLM
from .batch.library import check_batch, run_batch
from .batch.predictor import BatchPredictor
from .batch.summary import BatchSummary
from .common.inputs import EngineArgs, LoRARequest, TextPrompt, TokensPrompt
from .common.outputs import (
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    RequestMetrics,
    RequestOutput,
    RequestOutputKind,
    Score,
    Stats,
)
from .common.request_options import PoolingParams, SamplingParams, StructuredOutputsParams
from .llm import LLM

# vLLM's other names for the same things.
AsyncEngineArgs = EngineArgs
AsyncLLMEngine = AsyncLLM
GuidedDecodingParams = StructuredOutputsParams

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "BatchError",
    "BatchPredictor",
    "BatchSummary",
    "CheckpointError",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "GuidedDecodingParams",
    "HeadraceError",
    "LoRARequest",
    "Logprob",
    "NotEnoughMemoryError",
    "OptionError",
    "PoolingParams",
    "RequestError",
    "RequestMetrics",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "Score",
    "Stats",
    "Steering",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "check_batch",
    "run_batch",
]


def __getattr__(name: str) -> str:
    """`__version__` is looked up when it is asked for, so that a copy that isn't installed can be imported."""
    if name == "__version__":
        return metadata.version("headrace")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
