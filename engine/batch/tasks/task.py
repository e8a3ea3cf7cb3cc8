"""What every kind of job supplies."""

import abc
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, NamedTuple

from ....checkpoints.adapters import Adapter
from ...common.outputs import RequestOutput
from ...common.request_options import SamplingParams
from ...core.preparer import Prepared, Preparer
from ...core.prompts import Prompt
from ...openai.requests import ApiRequest
from ...openai.responses import Json
from ..kinds import Kind

# The fields of a result. An input's field with one of these names is renamed.
RESULT_KEYS = frozenset(
    (
        *("id", "text", "reasoning", "reasoning_truncated", "finish_reason", "stop_reason", "token_ids", "logprobs"),
        *("choices", "usage", "error", "line", "input_digest", "custom_id", "response"),
        *("tool_calls", "prompt_logprobs"),
    )
)


class Section(enum.IntEnum):
    """Of a sample's columns, in order."""

    ANSWER = enum.auto()
    DETAILS = enum.auto()
    ENDING = enum.auto()


class Heading(NamedTuple):
    """A column that results add to a table."""

    name: str
    section: Section = Section.ANSWER
    sample: int = 1


ANSWER = Heading("answer")


class BatchTask(abc.ABC):
    result_keys: ClassVar[frozenset[str]] = RESULT_KEYS
    name: ClassVar[str | None] = None  # for a message. A task that has one takes no OpenAI lines

    @abc.abstractmethod
    def prepare(
        self, request: ApiRequest, preparer: Preparer, prompt: Prompt, params: SamplingParams, adapter: Adapter | None
    ) -> list[Prepared]:
        """The engine's requests for one of a line's prompts."""

    @abc.abstractmethod
    def answer(self, outputs: Sequence[RequestOutput], plain: Callable[[RequestOutput], Json]) -> Json:
        """The fields of a line's result. `plain` gives those of generated text. Raises `RequestError`."""

    @abc.abstractmethod
    def columns(self) -> dict[Heading, Kind]:
        """Those that a table has whatever the results."""

    @abc.abstractmethod
    def cells(self, result: Json) -> Mapping[Heading, object]:
        """Of a result that has no error."""

    def prompt_tokens(self, prompts: Sequence[list[int]]) -> int:
        """Of one line's requests."""
        return sum(map(len, prompts))
