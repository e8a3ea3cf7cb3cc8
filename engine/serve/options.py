"""The settings of a server, and the flags of the same names."""

from pydantic import Field

from .. import device
from ..options import EngineOptions, Float, Int, Options

MAX_BODY_BYTES = 16 << 20
MAX_CHOICES = 128  # prompts times n, in one request
# Running streams wait for a whole step, so it is smaller than an offline job's.
_GPU_STEP_TOKENS, _CPU_STEP_TOKENS = 2048, 128


class ServeOptions(Options):
    host: str = Field(default="127.0.0.1", min_length=1, description="The address to listen on.")
    port: Int = Field(default=8000, ge=0, le=65_535, description="0 takes any free one.")
    api_key: str | None = Field(
        default=None, min_length=1, description="Required on all but /health. Unset: $HEADRACE_API_KEY, or else none."
    )
    served_model_name: str | None = Field(default=None, min_length=1, description="Clients' name for the model.")
    max_queue: Int = Field(default=1024, ge=0, description="Sequences beyond max_num_seqs that wait; more get 429.")
    drain_seconds: Float = Field(default=120, ge=0, description="How long requests may go on after SIGTERM.")


def for_live_traffic(options: EngineOptions) -> EngineOptions:
    gpu = device.open_device(options.gpu_memory_utilization).platform != "cpu"
    if options.enable_chunked_prefill and not options.max_num_batched_tokens:
        tokens = _GPU_STEP_TOKENS if gpu else _CPU_STEP_TOKENS
        return options.clone(max_num_batched_tokens=max(tokens, 2 * (options.max_num_seqs or 0)))
    return options
