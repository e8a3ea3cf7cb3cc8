"""The routes, and the key that guards them."""

import hmac
import time
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request, Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from ...model.errors import brief
from .. import openai
from .exchange import Exchange, Refusal, Service, json_response


def make_app(service: Service, api_key: str | None) -> ASGIApp:
    app = FastAPI(openapi_url=None)
    card = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "headrace"}
    card["max_model_len"] = service.max_len

    @app.post(openai.CHAT)
    async def chat() -> Response:
        return Exchange(service, openai.CHAT)

    @app.post(openai.COMPLETIONS)
    async def completions() -> Response:
        return Exchange(service, openai.COMPLETIONS)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if name != service.name:
            return Refusal(404, "model_not_found", f"there is no model {brief(name)} here").response()
        return json_response(card)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if service.worker.failure:
            return Refusal(503, "unavailable", "the engine has stopped").response()
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(service.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: Any) -> Response:
        message = f"{request.method} {brief(request.url.path)}: {error.detail}"
        return Refusal(error.status_code, "unknown_url", message, error.headers).response()

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        known = scheme.lower() == "bearer" and hmac.compare_digest(given.encode("latin-1"), (api_key or "").encode())
        if known or api_key is None or scope["path"] == "/health":
            await app(scope, receive, send)
        else:
            message, challenge = "send the server's key as Authorization: Bearer KEY", {"WWW-Authenticate": "Bearer"}
            await Refusal(401, "invalid_api_key", message, challenge).response()(scope, receive, send)

    return guarded
