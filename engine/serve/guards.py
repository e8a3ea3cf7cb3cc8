"""Who may use the server: those with its key or, if it has none, all but other sites' web pages."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from ...model.base.errors import brief
from .options import ServeOptions
from .refusals import Refusal


def guarded(app: ASGIApp, options: ServeOptions) -> ASGIApp:
    """A browser's preflight has no key, so CORS comes before the check of that."""
    if options.api_key:
        app = _requiring_key(app, options.api_key)
    if options.allowed_origins:
        app = CORSMiddleware(
            app, options.allowed_origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["Retry-After"]
        )
    if options.api_key or "*" in options.allowed_origins:
        return app
    return _refusing_pages(app, options.allowed_origins)


def _requiring_key(app: ASGIApp, key: str) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        known = scheme.lower() == "bearer" and hmac.compare_digest(given.encode("latin-1"), key.encode())
        if known or scope["path"] == "/health":
            await app(scope, receive, send)
        else:
            message = "send the server's key as Authorization: Bearer KEY"
            challenge = {"WWW-Authenticate": "Bearer"}
            await Refusal(401, "invalid_api_key", message, challenge).response()(scope, receive, send)

    return guard


def _refusing_pages(app: ASGIApp, allowed: list[str]) -> ASGIApp:
    """A browser sends any page's plain POST, to loopback too, and only hides the reply. It always names the origin."""

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        origin = Headers(scope=scope).get("origin", "").lower()
        if origin in allowed or not _is_another_site(origin):
            await app(scope, receive, send)
        else:
            message = f"pages of {brief(origin)} may not use this server; add it to allowed_origins, or set api_key"
            await Refusal(403, "origin_not_allowed", message).response()(scope, receive, send)

    return guard


def _is_another_site(origin: str) -> bool:
    """Any page can send `null`, from a sandboxed frame. Desktop programs and extensions have schemes of their own."""
    if not origin.startswith(("http:", "https:")):
        return origin == "null"
    try:
        host = urlsplit(origin).hostname or ""
        return not (host == "localhost" or host.endswith(".localhost") or ipaddress.ip_address(host).is_loopback)
    except ValueError:
        return True
