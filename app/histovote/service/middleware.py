"""What every request passes through: who may ask, its id, the last resort for errors, the log and the metrics."""

import asyncio
import hmac
import ipaddress
import logging
import random
import re
import socket
import time
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from histovote.service.errors import HttpError, error_response, to_http_error
from histovote.service.monitoring import Metrics, log, traceback_fields
from histovote.service.settings import Settings, parse_site

KEY_HEADER = "X-API-Key"
PROBES = frozenset({"/health/live", "/health/ready", "/v2/health/live", "/v2/health/ready"})
PAGES = frozenset({"/", "/docs", "/openapi.json", "/favicon.ico"})
STATIC = "/static/"

_PORTS = {"http": 80, "https": 443}


def is_public(path: str) -> bool:
    """Whether a path is open without the API key. Any route that is not listed here needs it."""
    return path in PROBES or path in PAGES or path.startswith(STATIC)


def check_access(settings: Settings, method: str, path: str, headers: dict[bytes, bytes]) -> None:
    """A web page can post to any address, and can point its own name at this machine (DNS rebinding) to read answers.

    The first shows in `Origin` and the second in `Host`. With a key, neither matters.
    """
    if settings.api_key is not None:
        if not is_public(path):
            _check_key(headers, settings.api_key.encode())
        return
    host = headers.get(b"host", b"localhost").decode("latin-1")
    if not _is_own_host(host, settings.host, settings.allow_host):
        rule = "answers only to its own name and to IP addresses. To use this name, start it with --allow-host NAME."
        raise HttpError(403, "host_not_allowed", f"The service has no API key, so it {rule}")
    if _is_from_other_site(method, host, headers, settings.allow_host):
        cause = "The service has no API key, so it refuses requests from other sites' pages."
        advice = "If this page came through your own proxy, start the service with --allow-host NAME."
        raise HttpError(403, "origin_not_allowed", f"{cause} {advice}")


def _check_key(headers: dict[bytes, bytes], key: bytes) -> None:
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    offers = [headers.get(KEY_HEADER.lower().encode(), b""), token.strip() if scheme.lower() == b"bearer" else b""]
    if not any(hmac.compare_digest(offer, key) for offer in offers):
        raise HttpError(401, "unauthorized", f"Send the API key as `{KEY_HEADER}` or `Authorization: Bearer`.")


@lru_cache(maxsize=16)
def _is_own_host(host: str, listening: str, allowed: tuple[str, ...]) -> bool:
    name = parse_site(host).name
    with suppress(ValueError):
        ipaddress.ip_address(name)
        return True  # No site can repoint an address.
    return _matches(name, ("localhost", "*.localhost", listening.lower(), socket.gethostname().lower(), *allowed))


def _is_from_other_site(method: str, host: str, headers: dict[bytes, bytes], allowed: tuple[str, ...]) -> bool:
    """A page with another scheme or port is another site's, though it has the same name."""
    # A browser knows best, but it says so only to a secure or local address.
    relation = headers.get(b"sec-fetch-site")
    foreign = relation not in (None, b"same-origin", b"none")
    if b"origin" not in headers:
        return foreign and method not in ("GET", "HEAD")  # Any site may link to the page.
    page, own = parse_site(headers[b"origin"].decode("latin-1")), parse_site(host)
    if foreign or not page.scheme:
        return True
    port = _PORTS[page.scheme] if page.port is None else page.port
    if _matches(page.name, allowed):
        # A proxy may have replaced `Host`, or dropped its port.
        return relation is None and page.name == own.name and own.port not in (None, port)
    if page.name != own.name or relation:
        return page.name != own.name
    # Another site's page can't add this header: the browser would ask first, and be refused.
    scheme = "https" if headers.get(b"x-forwarded-proto", b"").lower().startswith(b"https") else "http"
    return (page.scheme, port) != (scheme, _PORTS[scheme] if own.port is None else own.port)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


DISCARD_SECONDS = 10
"""How long the rest of a refused request is read and thrown away."""

_REQUEST_ID = re.compile(rb"[A-Za-z0-9_=-]{1,64}")


def route_path(scope: Scope) -> str:
    path: str = scope["path"]
    return path.removeprefix(scope.get("app_root_path", scope.get("root_path", "")))


def add_log_fields(scope: Scope, **fields: object) -> None:
    """Add fields to a request's line in the log."""
    scope["histovote.log"].update(fields)


async def handle_error(request: Request, error: Exception) -> Response:
    http_error = to_http_error(error, request.app.state.service.registry.root)
    add_log_fields(request.scope, error=http_error.code)
    if http_error.code == "internal_error":
        add_log_fields(request.scope, **traceback_fields(error))
    # A traceback's frames hold the uploads and often the error, and such a cycle could keep them for hours.
    link: BaseException | None = error
    while link:
        link.__traceback__, link = None, link.__context__
    headers = error.headers if isinstance(error, HTTPException) else None
    return error_response(route_path(request.scope), http_error, headers)


class RequestMiddleware:
    def __init__(self, app: ASGIApp, settings: Settings, metrics: Metrics) -> None:
        self._app, self._settings, self._metrics = app, settings, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, path, headers = time.perf_counter(), route_path(scope), dict(scope["headers"])
        fields = scope["histovote.log"] = {}
        offered = headers.get(b"x-request-id", b"")
        id = offered if _REQUEST_ID.fullmatch(offered) else b"%016x" % random.getrandbits(64)
        unread = headers.get(b"content-length", b"0") != b"0" or b"transfer-encoding" in headers
        status, early = 0, False  # An early answer is one that begins before the body has been read.

        async def read() -> Message:
            nonlocal unread
            unread = (message := await receive()).get("more_body", False)
            return message

        async def write(message: Message) -> None:
            nonlocal status, early
            if message["type"] == "http.response.start":
                status, early = message["status"], unread
                added = [(b"x-request-id", id), (b"x-content-type-options", b"nosniff")]
                message = {**message, "headers": [*message["headers"], *added, *[(b"connection", b"close")] * early]}
            await send({**message, "more_body": True} if early else message)

        try:
            check_access(self._settings, scope["method"], path, headers)
            await self._app(scope, read, write)
        except Exception as error:
            response = await handle_error(Request(scope), error)
            if not status:
                await response(scope, read, write)
        # The template, not the path: a client may put anything in a path.
        seconds, route = time.perf_counter() - started, getattr(scope.get("route"), "path", "other")
        self._metrics.count_request(route, status, seconds)
        routine = (path in PROBES or path in ("/metrics", "/api/v1/revision")) and status == 200
        level = logging.DEBUG if routine else logging.ERROR if status == 500 else logging.INFO
        asked = {"request_id": id.decode(), "method": scope["method"], "route": route}
        log("request", level, **asked, status=status, ms=round(seconds * 1000, 1), **fields)
        if early:  # To close on what is left of the body would reset the connection, and lose the answer.
            with suppress(TimeoutError):
                async with asyncio.timeout(0 if status == 408 else DISCARD_SECONDS):
                    while unread:
                        await read()
            await send({"type": "http.response.body"})
        return None
