"""Uvicorn, set up for the service."""

import asyncio
import gc
import signal
import socket
from collections.abc import Callable
from types import FrameType

import httptools
import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from histovote.service.errors import HttpError, error_response
from histovote.service.middleware import DISCARD_SECONDS
from histovote.service.service import CLIENT_GONE, Service
from histovote.service.uploads import STALL_SECONDS, ended_early

KEEP_ALIVE_SECONDS = 75
"""Longer than the 60 s for which load balancers usually keep an idle connection, so it never closes under them."""
MAX_HEADERS = 100
MAX_HEADER_BYTES = 64 * 1024
"""For all of a request that is not its body: the request line, headers, chunk extensions and trailers."""

_CHUNK_FRAME_BYTES = 16
_MAX_PIPELINED = 32
_HELD_BYTES = 512 * 1024


class Connection(HttpToolsProtocol):
    """Adds what uvicorn has no setting for: a limit and a deadline for headers, and errors in JSON."""

    url = b""
    _allowance = MAX_HEADER_BYTES
    _timer: asyncio.TimerHandle | None = None
    _in_head = _ended = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._close_after(KEEP_ALIVE_SECONDS)
        self.app_state = {CLIENT_GONE: self.loop.create_future()}

    def connection_lost(self, exc: Exception | None) -> None:
        self._close_after(None)
        super().connection_lost(exc)
        self.app_state[CLIENT_GONE].set_result(None)

    def data_received(self, data: bytes | memoryview) -> None:
        self._unset_keepalive_if_required()
        rest = memoryview(data)
        while rest and not self._ended:
            # The parser is never given more than the allowance, and `on_body` gives back what was body.
            piece = rest[: self._allowance]
            self._allowance -= len(piece)
            try:
                self.parser.feed_data(piece)
                rest = rest[len(piece) :]
            except httptools.HttpParserUpgrade as offer:
                rest = memoryview(self._head_without_upgrade() + rest[offer.args[0] :])
            except httptools.HttpParserError:
                self._refuse(_too_large() if len(self.headers or ()) > MAX_HEADERS else _not_http())
            if not self._allowance:
                self._refuse(_too_large())
        if self._in_head and not self._timer:
            self._close_after(STALL_SECONDS)

    def eof_received(self) -> None:
        if self.cycle and self.cycle.more_body and not self.cycle.response_started:
            self._refuse(ended_early())

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._in_head = True
        self._close_after(None)

    def on_header(self, name: bytes, value: bytes) -> None:
        super().on_header(name, value)
        if len(self.headers) > MAX_HEADERS:
            raise _too_large()

    def on_headers_complete(self) -> None:
        self._close_after(None)
        if self.parser.get_method() == b"CONNECT":
            raise _not_http()
        if not self.parser.should_upgrade():
            self._in_head, self.scope["headers"] = False, self.headers.copy()  # Trailers are left out.
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._allowance = min(self._allowance + len(body) + _CHUNK_FRAME_BYTES, MAX_HEADER_BYTES)
        if len(self.cycle.body) > _HELD_BYTES:
            return super().on_body(body)
        # Uvicorn would stop reading, and start again, for each 64 kB: which is less than one tile.
        self.cycle.body += body
        return self.cycle.message_event.set()

    def on_message_complete(self) -> None:
        self._allowance = MAX_HEADER_BYTES
        if not self._in_head:
            super().on_message_complete()
        if not self.pipeline:
            self.flow.resume_reading()  # Or the client could leave unnoticed.
        if len(self.pipeline) == _MAX_PIPELINED:
            self.cycle.keep_alive, self._ended = False, True

    def _head_without_upgrade(self) -> bytes:
        """Java's standard client offers HTTP/2 with its request, whose body uvicorn would drop."""
        lines = b"".join(b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade")
        head = b"%b %b HTTP/1.1\r\n%b\r\n" % (self.parser.get_method(), self.url, lines)
        self.parser = httptools.HttpRequestParser(self)
        return head

    def _close_after(self, seconds: float | None) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self.loop.call_later(seconds, self.transport.close) if seconds else None

    def _refuse(self, error: HttpError) -> None:
        """Answer, and discard what else comes. To close at once would reset the connection, and lose the answer."""
        if self._ended:
            return
        self._ended = True
        if self.cycle:
            self.cycle.disconnected, self.cycle.waiting_for_100_continue = True, False
            self.cycle.message_event.set()
        response = error_response(self.url.partition(b"?")[0].decode("latin-1"), error, {"Connection": "close"})
        lines = b"".join(b"%b: %b\r\n" % header for header in response.raw_headers)
        self.transport.write(b"%b%b\r\n%b" % (STATUS_LINE[error.status], lines, bytes(response.body)))
        self.transport.write_eof()
        self.flow.resume_reading()
        self._close_after(DISCARD_SECONDS)


def _not_http() -> HttpError:
    return HttpError(400, "bad_request", "The request is not valid HTTP/1.1.")


def _too_large() -> HttpError:
    limits = f"{MAX_HEADERS} headers, and {MAX_HEADER_BYTES // 1024} kB for its URL and headers together"
    return HttpError(431, "headers_too_large", f"A request may have {limits}.")


class HttpServer(uvicorn.Server):
    def __init__(self, app: FastAPI, started: Callable[[], object], protocol: type[Connection] = Connection) -> None:
        """`started` is called once it takes connections and handles signals."""
        self._service: Service = app.state.service
        self._on_started = started
        self.on_signal: Callable[[int], None] = lambda _: None
        settings = self._service.settings
        config = uvicorn.Config(
            app,
            http=protocol,
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            root_path=settings.root_path.rstrip("/"),
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_lame_duck=settings.shutdown_delay,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        # Collections would otherwise walk every imported object, again and again, with all requests waiting.
        gc.freeze()
        self._on_started()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Finish the requests in flight, and then exit with 0. A second Ctrl+C doesn't wait."""
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = self._service.stopping = True
        self.on_signal(sig)
        # From Python 3.12, uvicorn would still wait for each connection to close.
        for connection in list(self.server_state.connections) if self.force_exit else ():
            connection.loop.call_soon_threadsafe(connection.transport.abort)
