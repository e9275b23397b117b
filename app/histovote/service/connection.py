"""Uvicorn's HTTP connection, with answers for three faults that never reach an ASGI app."""

import asyncio

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from histovote.service.gateway import route_path
from histovote.service.refusals import Refusal, respond
from histovote.service.uploads import STALL_SECONDS, ended_early


class Connection(HttpToolsProtocol):
    """Uvicorn would hang up on a body cut short, answer bad HTTP in plain text, and wait for headers for ever."""

    _headers_due: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_headers(self.timeout_keep_alive)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_expecting()
        super().connection_lost(exc)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._expect_headers(STALL_SECONDS)

    def on_headers_complete(self) -> None:
        self._stop_expecting()
        super().on_headers_complete()

    def eof_received(self) -> None:
        if self.cycle and self.cycle.more_body and not self.cycle.response_started:
            self._refuse(ended_early())

    def send_400_response(self, msg: str) -> None:
        self._refuse(Refusal(400, "bad_request", "The request is not valid HTTP/1.1."))

    def _expect_headers(self, seconds: float) -> None:
        self._stop_expecting()
        self._headers_due = self.loop.call_later(seconds, self.transport.close)

    def _stop_expecting(self) -> None:
        if self._headers_due:
            self._headers_due.cancel()

    def _refuse(self, refusal: Refusal) -> None:
        path = route_path(dict(self.scope)) if self.scope and "path" in self.scope else ""
        response = respond(path, refusal, {"Connection": "close"})
        head = b"".join(b"%s: %s\r\n" % header for header in response.raw_headers)
        self.transport.write(STATUS_LINE[refusal.status] + head + b"\r\n" + response.body)
        self.transport.close()
