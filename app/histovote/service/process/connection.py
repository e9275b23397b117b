"""Checks each request on a connection before uvicorn sees it.

Uvicorn has no setting for any of this. It keeps headers of any size and waits for them for ever, answers bad HTTP in
plain text, closes without an answer when a body is cut short, and drops the body of a request that offers an upgrade
to HTTP/2, as Java's standard client does. Its protocol is used here only as an `asyncio.Protocol`.
"""

import asyncio
import sys
from http import HTTPStatus
from typing import Any

import httptools
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from histovote.service.errors import HttpError, error_response
from histovote.service.middleware import DISCARD_SECONDS
from histovote.service.process.transport import BatchingTransport
from histovote.service.uploads import STALL_SECONDS, ended_early

KEEP_ALIVE_SECONDS = 75
"""Longer than the 60 s for which load balancers usually keep an idle connection, so it never closes under them."""
MAX_HEADERS = 100
MAX_HEADER_BYTES = 64 * 1024
"""For all of a request that is not its body: the request line, headers, chunk extensions and trailers."""

_CHUNK_FRAME_BYTES = 16
_MAX_PIPELINED = 32

Headers = list[tuple[bytes, bytes]]


class Connection(asyncio.Protocol):
    """Parses requests, and passes them on without trailers, chunk extensions or an offer to upgrade."""

    _transport: BatchingTransport
    _deadline: asyncio.TimerHandle | None = None

    def __init__(self, **uvicorn_arguments: Any) -> None:
        self._uvicorn: asyncio.Protocol = AutoHTTPProtocol(**uvicorn_arguments)
        self._parser = self._new_parser()
        self._allowance = MAX_HEADER_BYTES
        self._url = b""
        self._headers: Headers = []
        self._pipelined = 0
        self._body_left = 0
        """Bytes of a body of stated length that have yet to come."""
        self._in_head = self._in_body = self._chunked = self._ended = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = BatchingTransport(transport)
        self._uvicorn.connection_made(self._transport)
        self._close_after(KEEP_ALIVE_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        self._close_after(None)
        if not self._ended:
            self._uvicorn.connection_lost(exc)
        del self._parser  # It refers back to this object.

    def pause_writing(self) -> None:
        self._uvicorn.pause_writing()

    def resume_writing(self) -> None:
        self._uvicorn.resume_writing()

    def eof_received(self) -> None:
        if self._in_body:
            self._refuse(ended_early())

    def data_received(self, data: bytes) -> None:
        self._transport.pause_if_wanted()
        rest = memoryview(data)
        while rest and not self._ended:
            if self._body_left:
                rest = self._pass_body(rest)
                continue
            # The parser is never given more than the allowance, and `on_body` gives back what was body.
            piece, rest = rest[: self._allowance], rest[self._allowance :]
            self._allowance -= len(piece)
            try:
                self._parser.feed_data(piece)
            except httptools.HttpParserUpgrade as upgrade:
                self._decline_upgrade(bytes(piece[upgrade.args[0] :]))
            except httptools.HttpParserError:
                self._refuse(_too_large() if len(self._headers) > MAX_HEADERS else _not_http())
            if not self._allowance and not self._body_left:
                self._refuse(_too_large())
        if self._in_head and not self._deadline:
            self._close_after(STALL_SECONDS)

    def on_message_begin(self) -> None:
        self._url, self._headers, self._in_head = b"", [], True
        self._close_after(None)

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name.lower(), value))
        if len(self._headers) > MAX_HEADERS:
            raise _too_large()

    def on_headers_complete(self) -> None:
        self._close_after(None)
        if self._parser.should_upgrade():
            return
        httptools.parse_url(self._url).path.decode("ascii")  # Raises where uvicorn would.
        self._in_head, self._in_body = False, True
        self._body_left = int((named := dict(self._headers)).get(b"content-length", 0))
        self._chunked = b"transfer-encoding" in named
        if self._pipelined == _MAX_PIPELINED:
            self._headers.append((b"connection", b"close"))
        self._uvicorn.data_received(self._head(self._headers))
        # Uvicorn pauses reading when a request must wait for an earlier one, but has no limit on how many wait.
        self._pipelined = 0 if self._transport.is_reading() else self._pipelined + 1

    def on_body(self, body: bytes) -> None:
        self._allowance = min(self._allowance + len(body) + _CHUNK_FRAME_BYTES, MAX_HEADER_BYTES)
        if self._chunked:
            self._uvicorn.data_received(b"%x\r\n%b\r\n" % (len(body), body))
        else:
            self._body_left -= len(body)
            self._uvicorn.data_received(body)

    def on_message_complete(self) -> None:
        if self._in_body and self._chunked:
            self._uvicorn.data_received(b"0\r\n\r\n")
        self._in_body, self._allowance = False, MAX_HEADER_BYTES

    def _pass_body(self, data: memoryview) -> memoryview:
        """Pass on a body of stated length without the parser, which would copy it. Returns what follows the body."""
        body = data[: self._body_left]
        self._body_left -= len(body)
        self._uvicorn.data_received(body)  # type: ignore[arg-type]
        if not self._body_left:
            self.on_message_complete()
            # After `Connection: close`, uvicorn ignores whatever follows.
            self._body_left = 0 if self._parser.should_keep_alive() else sys.maxsize
            self._parser = self._new_parser()
        return data[len(body) :]

    def _new_parser(self) -> httptools.HttpRequestParser:
        parser = httptools.HttpRequestParser(self)
        # What follows a request with `Connection: close` is ignored, so that this request still gets its answer.
        parser.set_dangerous_leniencies(lenient_data_after_close=True)
        return parser

    def _head(self, headers: Headers) -> bytes:
        method, version = self._parser.get_method(), self._parser.get_http_version().encode()
        return b"%b %b HTTP/%b\r\n%b" % (method, self._url, version, _header_lines(headers))

    def _decline_upgrade(self, rest: bytes) -> None:
        """Parse the request again, as if it had made no offer."""
        if self._parser.get_method() == b"CONNECT":
            return self._refuse(_not_http())
        head = self._head([header for header in self._headers if header[0] != b"upgrade"])
        self._parser = self._new_parser()
        return self.data_received(head + rest)

    def _close_after(self, seconds: float | None) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = asyncio.get_running_loop().call_later(seconds, self._transport.close) if seconds else None

    def _refuse(self, error: HttpError) -> None:
        """Answer, and discard what else comes. To close at once would reset the connection, and lose the answer."""
        if self._ended or self._transport.is_closing():
            return
        self._ended = True
        self._uvicorn.connection_lost(ConnectionAbortedError())
        response = error_response(self._url.partition(b"?")[0].decode("latin-1"), error, {"Connection": "close"})
        status = f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\n".encode()
        self._transport.write(status + _header_lines(response.raw_headers) + response.body)
        self._transport.write_eof()
        self._transport.resume_reading()
        self._close_after(DISCARD_SECONDS)


def _header_lines(headers: Headers) -> bytes:
    return b"".join([b"%b: %b\r\n" % header for header in headers]) + b"\r\n"


def _not_http() -> HttpError:
    return HttpError(400, "bad_request", "The request is not valid HTTP/1.1.")


def _too_large() -> HttpError:
    limits = f"{MAX_HEADERS} headers, and {MAX_HEADER_BYTES // 1024} kB for its URL and headers together"
    return HttpError(431, "headers_too_large", f"A request may have {limits}.")
