"""Which code reads the body of each of OpenAI's routes, and which writes its reply."""

from typing import Any

from ...model.base.errors import RequestError, brief
from ..common.request_options import SamplingParams
from ..core.opened import OpenedModel
from .embeddings import EmbeddingsReplier, parse_embeddings
from .item_replies import ItemsReplier
from .item_requests import parse_items
from .requests import CHAT, COMPLETIONS, EMBEDDINGS, RESPONSES, ApiRequest, parse_completion
from .responses import Replier

URLS = CHAT, COMPLETIONS, RESPONSES, EMBEDDINGS


def parse_body(url: Any, body: Any, defaults: SamplingParams, *, live: bool = False) -> ApiRequest:
    """Only a `live` request may stream."""
    if isinstance(url, str):  # Azure's batch files leave out the version
        url = "/v1/" + url.strip("/").removeprefix("v1/")
    if url not in URLS:
        raise RequestError(f"url={brief(url)} is not implemented; use one of {', '.join(URLS)}")
    if not isinstance(body, dict):
        raise RequestError(f"body must be a JSON object, not {brief(body)}")
    if url == EMBEDDINGS:
        return parse_embeddings(body)
    if url == RESPONSES:
        return parse_items(body, defaults, live=live)
    return parse_completion(url, body, defaults, live=live)


def replier_for(
    request: ApiRequest, name: str, model: str, opened: OpenedModel
) -> Replier | ItemsReplier | EmbeddingsReplier:
    if request.url == EMBEDDINGS:
        return EmbeddingsReplier(request, name, model)
    return (ItemsReplier if request.url == RESPONSES else Replier)(request, name, model, opened)
