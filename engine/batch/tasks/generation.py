"""The usual job: the model writes each line's answer."""

from collections.abc import Callable, Mapping, Sequence

from ....checkpoints.adapters import Adapter
from ...common.outputs import RequestOutput
from ...common.request_options import SamplingParams
from ...core.preparer import Prepared, Preparer
from ...core.prompts import Prompt
from ...openai.requests import ApiRequest
from ...openai.responses import Json
from ..kinds import TEXT, Kind
from .task import ANSWER, BatchTask, Heading, Section

FINISH_REASON = Heading("finish_reason", Section.ENDING)
_DETAILS = "reasoning", "tool_calls", "token_ids", "logprobs"


class Generation(BatchTask):
    def prepare(
        self, request: ApiRequest, preparer: Preparer, prompt: Prompt, params: SamplingParams, adapter: Adapter | None
    ) -> list[Prepared]:
        return [request.prepare(preparer, prompt, params, adapter)]

    def answer(self, outputs: Sequence[RequestOutput], plain: Callable[[RequestOutput], Json]) -> Json:
        return plain(outputs[0])

    def columns(self) -> dict[Heading, Kind]:
        return {ANSWER: TEXT, FINISH_REASON: TEXT}

    def cells(self, result: Json) -> Mapping[Heading, object]:
        cells: dict[Heading, object] = {}
        for number, sample in enumerate(_samples(result), start=1):
            own = self._answer_cells(sample)
            own |= {Heading(name, Section.DETAILS): sample[name] for name in _DETAILS if sample.get(name)}
            own[FINISH_REASON] = sample.get("finish_reason")
            cells |= {heading._replace(sample=number): value for heading, value in own.items()}
        if "prompt_logprobs" in result:
            cells[Heading("prompt_logprobs", Section.DETAILS)] = result["prompt_logprobs"]
        if "response" in result:
            cells[Heading("response", Section.DETAILS)] = result["response"]["body"]
        return cells

    def _answer_cells(self, sample: Json) -> dict[Heading, object]:
        return {ANSWER: sample.get("text")}


def _samples(result: Json) -> list[Json]:
    """Each as a plain line has it."""
    if "response" not in result:
        return result.get("choices", [result])
    body = result["response"]["body"]
    if "output" in body:  # of /v1/responses
        parts = [part for item in body["output"] if item["type"] == "message" for part in item["content"]]
        return [{"text": "".join(part["text"] for part in parts)}]
    samples = []
    for choice in body.get("choices", []):
        message = choice.get("message", {})
        samples.append({"text": message.get("content")} | message | choice)
    return samples
