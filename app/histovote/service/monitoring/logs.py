"""Logs as JSON lines on standard error. Nothing that a client named, such as a file or a path, is ever logged."""

import json
import logging
import os
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any

_LOGGER = logging.getLogger("histovote.service")
_BACKLOG = 10_000
_FLUSH_SECONDS = 0.1
_PIPE_BYTES = 4096

_LINES: deque[tuple[float, int, str, dict[str, Any]]] = deque(maxlen=_BACKLOG)
"""Held for a thread to write, so that a log which nobody reads loses old lines and stalls no request."""


def log(event: str, level: int = logging.INFO, **fields: Any) -> None:
    if _LOGGER.isEnabledFor(level):
        _LINES.append((time.time(), level, event, fields))


def traceback_fields(error: BaseException) -> dict[str, Any]:
    """Where an unforeseen error arose. Its message is left out, since it might quote an upload's name."""
    frames = traceback.walk_tb(error.__traceback__)
    return {
        "exception": type(error).__name__,
        "traceback": [f"{frame.f_globals.get('__name__')}:{line} {frame.f_code.co_name}" for frame, line in frames],
    }


class _LibraryLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        fields = {"logger": record.name, "message": record.getMessage()}
        if record.exc_info and record.exc_info[1]:
            fields |= traceback_fields(record.exc_info[1])
        _LINES.append((record.created, record.levelno, "library", fields))


def _write_until(stopping: threading.Event) -> None:
    stopped = False
    while not stopped:
        stopped = stopping.wait(_FLUSH_SECONDS)
        text = b""
        for line in [_format(*_LINES.popleft()) for _ in range(len(_LINES))]:
            # No more than a pipe takes in one piece, so that the lines of several workers are never mixed.
            if len(text) + len(line) > _PIPE_BYTES:
                _write(text)
                text = b""
            text += line
        _write(text)


def _format(seconds: float, level: int, event: str, fields: dict[str, Any]) -> bytes:
    when = datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")
    line = {"time": when, "level": logging.getLevelName(level).lower(), "event": event, **fields}
    return json.dumps(line).encode() + b"\n"


def _write(text: bytes) -> None:
    # Unbuffered: a thread stuck inside sys.stderr would hold its lock, and the process could not exit.
    with suppress(OSError):
        while text:
            text = text[os.write(sys.stderr.fileno(), text) :]


@contextmanager
def json_logs(level: str) -> Iterator[None]:
    """Send the service's log, and the warnings of its web server, to standard error."""
    handler, stopping = _LibraryLog(), threading.Event()
    handler.addFilter(lambda record: record.name.startswith(("histovote", "uvicorn", "asyncio")))
    writer = threading.Thread(target=_write_until, args=[stopping], name="histovote-log", daemon=True)
    writer.start()
    # The image libraries' warnings are dropped: they quote metadata, which can name a patient.
    logging.captureWarnings(True)
    logging.getLogger().addHandler(handler)
    logging.getLogger("histovote").setLevel(level.upper())
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)
        logging.captureWarnings(False)
        stopping.set()
        writer.join(1)
