"""Uvicorn's HTTP connection, mended where a fault lies below any ASGI app.

Left to itself it hangs up on a body that is cut short, answers bad HTTP in plain text, waits for headers for ever,
and drops the body of a request that offers an upgrade to HTTP/2, as Java's standard client does by default.
"""

import asyncio

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from histovote.service.errors import HttpError, error_response
from histovote.service.middleware import route_path
from histovote.service.uploads import STALL_SECONDS, ended_early

_BAD_HTTP = "The request is not valid HTTP/1.1."


class Connection(HttpToolsProtocol):
    _headers_due: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_headers(self.timeout_keep_alive)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_expecting()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self._refuse(HttpError(400, "bad_request", _BAD_HTTP))
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])

    def eof_received(self) -> None:
        if self.cycle and self.cycle.more_body and not self.cycle.response_started:
            self._refuse(ended_early())

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._expect_headers(STALL_SECONDS)

    def on_headers_complete(self) -> None:
        self._stop_expecting()
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def _decline_upgrade(self, rest: bytes) -> None:
        """Parse the request again, as if it had made no offer."""
        headers = [header for header in self.headers if header[0] != b"upgrade"]
        if len(headers) == len(self.headers):  # The method CONNECT.
            return self._refuse(HttpError(400, "bad_request", _BAD_HTTP))
        line = b"%s %s HTTP/1.1\r\n" % (self.parser.get_method(), self.url)
        self.parser = httptools.HttpRequestParser(self)
        return self.data_received(line + _head(headers) + rest)

    def _expect_headers(self, seconds: float) -> None:
        self._stop_expecting()
        self._headers_due = self.loop.call_later(seconds, self.transport.close)

    def _stop_expecting(self) -> None:
        if self._headers_due:
            self._headers_due.cancel()

    def _refuse(self, error: HttpError) -> None:
        path = route_path(dict(self.scope)) if self.scope and "path" in self.scope else ""
        response = error_response(path, error, {"Connection": "close"})
        self.transport.write(STATUS_LINE[error.status] + _head(response.raw_headers) + response.body)
        self.transport.close()


def _head(headers: list[tuple[bytes, bytes]]) -> bytes:
    return b"".join(b"%s: %s\r\n" % header for header in headers) + b"\r\n"
