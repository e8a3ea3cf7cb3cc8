"""The routes."""

import time
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from ...model.base.errors import brief
from ..openai import routes
from . import tokens
from .exchange import HttpExchange, release_frames
from .refusals import Refusal, as_refusal, json_response
from .service import Service


def make_app(service: Service) -> ASGIApp:
    app = FastAPI(openapi_url=None)
    card = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "headrace"}
    card["max_model_len"] = service.max_len
    cards = {name: card | {"id": name, "parent": service.name} for name in service.models} | {service.name: card}

    async def run_model(request: Request) -> Response:
        return HttpExchange(service, request.scope["route"].path)

    async def convert_tokens(request: Request) -> Response:
        url = request.scope["route"].path
        try:
            async with service.bodies.receive(request) as data:
                return await service.in_background(lambda: json_response(service.convert_tokens(url, data)), data)
        except ClientDisconnect:
            return Response()
        except Exception as error:
            refusal = as_refusal(error)
            release_frames(error)
            return refusal.response()

    for url in routes.URLS:
        app.post(url)(run_model)
    for url in (tokens.TOKENIZE, tokens.DETOKENIZE):
        app.post(url)(convert_tokens)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": list(cards.values())})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if name not in cards:
            return Refusal(404, "model_not_found", f"there is no model {brief(name)} here").response()
        return json_response(cards[name])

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

    return app
