"""The body and the reply of /v1/embeddings."""

import base64
import time
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field

from ...model.base.errors import RequestError
from ..common.outputs import RequestOutput
from ..common.request_options import PoolingParams, SamplingParams
from ..core.embedding import vector_of
from ..core.prompts import given
from .requests import EMBEDDINGS, LABELS, ApiRequest, checked, completion_prompts, refuse_unimplemented, refuse_unknown
from .responses import Json, usage

_UNIMPLEMENTED = {"priority": (0,), "embed_dtype": ("float32",), "endianness": ("native", "little"), "stream": (False,)}


class _Body(BaseModel):
    input: Any  # the preparer checks it
    encoding_format: Literal["float", "base64"] = "float"
    request_id: str | None = Field(default=None, max_length=256)
    cache_salt: str | None = None


_KEYS = frozenset((*_Body.model_fields, *PoolingParams.model_fields, "add_special_tokens", *LABELS, *_UNIMPLEMENTED))


def parse_embeddings(raw: Mapping[str, Any]) -> ApiRequest:
    fields = given(raw)
    refuse_unknown(fields, _KEYS, EMBEDDINGS)
    refuse_unimplemented(fields, _UNIMPLEMENTED)
    body = checked(_Body, fields)
    if not body.input or not isinstance(body.input, str | list):
        raise RequestError("input must be a text, a list of token ids, or a list of either, and not empty")
    return ApiRequest(
        EMBEDDINGS,
        completion_prompts(body.input, fields),
        SamplingParams(),
        token_ids=False,
        request_id=body.request_id,
        cache_salt=body.cache_salt,
        pooling=PoolingParams(**{key: fields[key] for key in PoolingParams.model_fields if key in fields}),
        base64=body.encoding_format == "base64",
    )


class EmbeddingsReplier:
    def __init__(self, request: ApiRequest, name: str, model: str) -> None:
        self._base64 = request.base64
        self._head = {"id": f"embd-{request.request_id or name}", "created": int(time.time()), "model": model}

    def body(self, results: Sequence[RequestOutput]) -> Json:
        data = []
        for index, vector in enumerate(map(vector_of, results)):
            listed = base64.b64encode(vector.astype("<f4").tobytes()).decode() if self._base64 else vector.tolist()
            data.append({"object": "embedding", "index": index, "embedding": listed})
        return self._head | {"object": "list", "data": data, "usage": usage(results)}
