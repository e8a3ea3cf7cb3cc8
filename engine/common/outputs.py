"""What the engine gives back. Where vLLM has the same name, it has the same meaning."""

import enum
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

FinishReason = Literal["stop", "length", "abort", "error"]


class RequestOutputKind(enum.Enum):
    CUMULATIVE = 0  # everything so far, whenever there is more
    DELTA = 1  # what is new, whenever there is any
    FINAL_ONLY = 2  # one output, when the request has finished


@dataclass(frozen=True)
class Logprob:
    """Of the distribution that the request's `logprobs_mode` names. The likeliest token has rank 1."""

    logprob: float
    rank: int
    decoded_token: str | None


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]  # with the token that ended it
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None  # for each token: itself first, then the top tokens
    finish_reason: FinishReason | None
    stop_reason: str | int | None  # the stop string or id, or an error's cause. None for the model's main end token
    reasoning: str | None = None  # what the model thought before `text`, if it did
    reasoning_truncated: bool = False  # the output ended while it was thinking, so there is no answer
    # Once finished, by layer: float32 [positions, hidden], for the prompt and all the output but its last token.
    hidden_states: dict[int, np.ndarray] | None = None
    raw_text: str = ""  # the whole output: the thought with its tags, the answer, and the marks of tool calls


@dataclass(frozen=True)
class RequestMetrics:
    """Seconds since the request was added, leaving out compilation. None until it happens."""

    first_token_latency: float | None
    latency: float | None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None  # as rendered, for a conversation. None for a prompt of ids
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    finished: bool
    metrics: RequestMetrics
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None  # for each token; None for the first
    num_cached_tokens: int = 0  # of the prompt, that were reused and not computed
    embedding: np.ndarray | None = field(default=None, repr=False)  # internal: `embed` hands it on


@dataclass(frozen=True)
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)

    def __repr__(self) -> str:
        return f"EmbeddingOutput(hidden_size={self.hidden_size})"


@dataclass(frozen=True)
class EmbeddingRequestOutput:
    request_id: str
    outputs: EmbeddingOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True


@dataclass(frozen=True)
class Score:
    """How likely a continuation is after its context."""

    logprob: float  # the sum of `token_logprobs`
    token_logprobs: list[float]
    is_greedy: bool  # each token was the likeliest
    token_ids: list[int]
    num_cached_tokens: int  # of the context


@dataclass(frozen=True)
class Stats:
    running: int  # sequences that hold a slot
    waiting: int  # sequences in the queue, preempted ones included
    cache_usage: float  # the share of KV pages that running sequences hold, from 0 to 1
    preemptions: int
    recomputed_tokens: int  # cached tokens that were dropped, to be computed again
    compiles: int  # programs compiled, or loaded from the disk cache
    drafts: int = 0  # runs of drafted tokens that were checked
    draft_tokens: int = 0  # the tokens in them
    accepted_tokens: int = 0  # those that became output
    accepted_tokens_per_position: tuple[int, ...] = ()  # by their place in the run
    images_encoded: int = 0  # by the vision tower. One that comes again is not
