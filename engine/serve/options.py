"""The settings of a server, and the flags of the same names."""

import json
import re
from typing import Any, Literal

from pydantic import Field, field_validator

from ..common.checked import Float, Int, Options
from ..common.engine_options import EngineOptions
from ..device import hardware

MAX_BODY_BYTES = 16 << 20
MAX_BODY_ITEMS = 1 << 19  # strings, lists and objects. A logit_bias of a whole vocabulary is half of that
BODY_BUDGET_BYTES = 64 << 20  # for all the bodies that are arriving or being read
SMALL_BODY_BYTES = 64 << 10  # these stay outside it, so that stalled uploads can't keep ordinary requests out
IMAGE_BUDGET_BYTES = 1 << 30  # for the images of all unfinished requests
BODY_SECONDS = 60
HEADER_SECONDS = 20  # from connecting to the first whole header
STALL_SECONDS = 75  # between requests, or reading nothing. Longer than clients keep a connection for reuse
MAX_OPEN_FILES = 65_536  # that the command asks the system for
SPARE_FILES = 64  # of the limit, which connections leave to the engine
MAX_CHOICES = 128  # prompts times n, in one request
MAX_EMBEDDINGS = 2048  # in one request, as with OpenAI
# Running streams wait for a whole step, so it is smaller than an offline job's.
_GPU_STEP_TOKENS = 2048
_CPU_STEP_TOKENS = 128


class ServeOptions(Options):
    host: str = Field(default="127.0.0.1", min_length=1, description="The address to listen on.")
    port: Int = Field(default=8000, ge=0, le=65_535, description="0 takes any free one.")
    api_key: str | None = Field(
        default=None,
        min_length=1,
        description="Required on all but /health. Unset: $HEADRACE_API_KEY or $VLLM_API_KEY.",
    )
    allow_unauthenticated: bool = Field(default=False, description="Listen on a public address with no api_key.")
    share_prefixes: Literal["caller", "user", "all"] = Field(
        default="caller",
        description="Among requests with the same key, address and user; with the same key and user; or among all.",
    )
    served_model_name: str | None = Field(default=None, min_length=1, description="Clients' name for the model.")
    max_queue: Int = Field(default=1024, ge=0, description="Sequences beyond max_num_seqs that wait; more get 429.")
    drain_seconds: Float = Field(default=120, ge=0, description="How long requests may go on after SIGTERM.")
    allowed_origins: list[str] = Field(
        default=[], description="Web sites whose pages may use the server, such as https://app.example, or *."
    )
    default_chat_template_kwargs: dict[str, Any] | None = Field(
        default=None, description="Variables for the chat template, where a request doesn't give them."
    )

    @field_validator("allowed_origins")
    @classmethod
    def _as_browsers_send_them(cls, given: list[str]) -> list[str]:
        """Each may also be several with commas between, or a JSON list as vLLM takes."""
        listed: list[Any] = []
        for text in given:
            listed += json.loads(text) if text.startswith("[") else text.split(",")
        origins = [str(origin).strip().rstrip("/").lower() for origin in listed if origin]
        for origin in origins:
            if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
                raise ValueError("an origin is a scheme and a host with no path, such as https://app.example, or *")
        return [re.sub(r"^(http://.+):80$|^(https://.+):443$", r"\1\2", origin) for origin in origins]


def for_live_traffic(options: EngineOptions) -> EngineOptions:
    gpu = hardware.open_device(options.gpu_memory_utilization).platform != "cpu"
    if options.enable_chunked_prefill and not options.max_num_batched_tokens:
        tokens = _GPU_STEP_TOKENS if gpu else _CPU_STEP_TOKENS
        return options.clone(max_num_batched_tokens=max(tokens, 2 * (options.max_num_seqs or 0)))
    return options
