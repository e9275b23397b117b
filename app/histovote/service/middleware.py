"""What every request passes through: its id, the API key, the last resort for errors, the log and the metrics."""

import asyncio
import logging
import random
import re
import time
from contextlib import suppress

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from histovote.service.access import PROBES, check_access
from histovote.service.errors import error_response, to_http_error
from histovote.service.monitoring.logs import log, traceback_fields
from histovote.service.monitoring.metrics import Metrics
from histovote.service.settings import Settings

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
    return error_response(
        route_path(request.scope), http_error, error.headers if isinstance(error, HTTPException) else None
    )


class RequestMiddleware:
    """Plain ASGI middleware."""

    def __init__(self, app: ASGIApp, settings: Settings, metrics: Metrics) -> None:
        self._app = app
        self._settings = settings
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started = time.perf_counter()
        path = route_path(scope)
        exchange = _Exchange(dict(scope["headers"]), receive, send)
        fields = scope["histovote.log"] = {}
        try:
            check_access(self._settings, scope["method"], path, exchange.headers)
            await self._app(scope, exchange.receive, exchange.send)
        except Exception as error:
            if not exchange.status:
                response = await handle_error(Request(scope), error)
                await response(scope, exchange.receive, exchange.send)
        seconds = time.perf_counter() - started
        # The template, not the path: a client may put anything in a path.
        route = getattr(scope.get("route"), "path", "other")
        self._metrics.count_request(route, exchange.status, seconds)
        routine = (path in PROBES or path == "/metrics") and exchange.status == 200
        log(
            "request",
            logging.DEBUG if routine else logging.ERROR if exchange.status == 500 else logging.INFO,
            request_id=exchange.id.decode(),
            method=scope["method"],
            route=route,
            status=exchange.status,
            ms=round(seconds * 1000, 1),
            **fields,
        )
        return await exchange.linger()


class _Exchange:
    """One request's messages, watched for the status and for a body that was answered before it was read."""

    def __init__(self, headers: dict[bytes, bytes], receive: Receive, send: Send) -> None:
        self.headers = headers
        offered = headers.get(b"x-request-id", b"")
        self.id = offered if _REQUEST_ID.fullmatch(offered) else b"%016x" % random.getrandbits(64)
        self.status = 0
        self._unread = headers.get(b"content-length", b"0") != b"0" or b"transfer-encoding" in headers
        self._lingering = False
        self._receive = receive
        self._send = send

    async def receive(self) -> Message:
        message = await self._receive()
        self._unread = message.get("more_body", False)
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            self._lingering = self._unread
            added = [(b"x-request-id", self.id), (b"x-content-type-options", b"nosniff")]
            if self._lingering:
                added.append((b"connection", b"close"))
            message = {**message, "headers": [*message["headers"], *added]}
        elif self._lingering:
            message = {**message, "more_body": True}
        await self._send(message)

    async def linger(self) -> None:
        """Discard what is left of a refused body. Closing on it would reset the connection, and lose the answer."""
        if self._lingering:
            with suppress(TimeoutError):
                async with asyncio.timeout(0 if self.status == 408 else DISCARD_SECONDS):
                    while self._unread:
                        await self.receive()
            await self._send({"type": "http.response.body"})
