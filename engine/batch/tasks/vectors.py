"""The job of `headrace embed`: each line's answer is its embedding."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ....checkpoints.adapters import Adapter
from ...common.outputs import RequestOutput
from ...common.request_options import PoolingParams, SamplingParams
from ...core import embedding
from ...core.preparer import Prepared, Preparer
from ...core.prompts import Prompt
from ...openai.requests import ApiRequest
from ...openai.responses import Json
from ..kinds import VECTOR, Kind
from .task import RESULT_KEYS, BatchTask, Heading

# The options of a job that make replies, and so have no meaning here.
NOT_FOR_VECTORS = (
    *("chat", "system", "enable_thinking", "chat_template_kwargs", "drop_final_reply"),
    *("image_column", "setting_columns", "json_schema", "choices"),
)
_EMBEDDING = Heading("embedding")


class Vectors(BatchTask):
    result_keys = RESULT_KEYS - {"text"} | {"embedding"}
    name = "embedding"

    def __init__(self, pooling: PoolingParams) -> None:
        self.pooling = pooling

    def prepare(
        self, request: ApiRequest, preparer: Preparer, prompt: Prompt, params: SamplingParams, adapter: Adapter | None
    ) -> list[Prepared]:
        return [embedding.prepare(preparer, prompt, self.pooling, adapter)]

    def answer(self, outputs: Sequence[RequestOutput], plain: Callable[[RequestOutput], Json]) -> Json:
        """With only the digits that float32 needs, which halves the file."""
        return {"embedding": [float(str(number)) for number in embedding.vector_of(outputs[0]).astype(np.float32)]}

    def columns(self) -> dict[Heading, Kind]:
        return {_EMBEDDING: VECTOR}

    def cells(self, result: Json) -> Mapping[Heading, object]:
        return {_EMBEDDING: np.array(result["embedding"], np.float32)}
