"""A connection's transport, with fewer system calls than uvicorn would make. Each one lets another thread cut in."""

import asyncio
from typing import Any

_SMALL_BYTES = 1024


class BatchingTransport(asyncio.Transport):
    """Sends a response's headers with its body, and pauses reading only once more data has come."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._held = b""
        self._pause_wanted = False

    def write(self, data: Any) -> None:
        if not self._held and len(data) < _SMALL_BYTES:
            self._held = data
            asyncio.get_running_loop().call_soon(self._flush)
        else:
            data, self._held = self._held + data, b""
            self._transport.write(data)

    def write_eof(self) -> None:
        self._flush()
        self._transport.write_eof()

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def pause_reading(self) -> None:
        self._pause_wanted = True

    def pause_if_wanted(self) -> None:
        """Call this as data arrives. Most pauses are over by then."""
        if self._pause_wanted:
            self._transport.pause_reading()

    def resume_reading(self) -> None:
        self._pause_wanted = False
        self._transport.resume_reading()

    def is_reading(self) -> bool:
        return not self._pause_wanted

    def is_closing(self) -> bool:
        return self._transport.is_closing()

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._transport.get_extra_info(name, default)

    def _flush(self) -> None:
        if self._held:
            data, self._held = self._held, b""
            self._transport.write(data)
