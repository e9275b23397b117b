"""Logs as JSON lines on standard error. Nothing that a client named, such as a file or a path, is ever logged."""

import json
import logging
import os
import sys
import threading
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


def log(event: str, level: int = logging.INFO, **fields: Any) -> None:
    _LOGGER.log(level, event, extra={"fields": fields})


def traceback_fields(error: BaseException) -> dict[str, Any]:
    """Where an unforeseen error arose. Its message is left out, since it might quote an upload's name."""
    frames = traceback.walk_tb(error.__traceback__)
    return {
        "exception": type(error).__name__,
        "traceback": [f"{frame.f_globals.get('__name__')}:{line} {frame.f_code.co_name}" for frame, line in frames],
    }


class _JsonLines(logging.Handler):
    """Holds lines for a thread to write, so that a log which nobody reads loses old lines and stalls no request."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: deque[str] = deque(maxlen=_BACKLOG)
        self.stopping = threading.Event()

    def emit(self, record: logging.LogRecord) -> None:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
        }
        if record.name == _LOGGER.name:
            line |= {"event": record.msg, **record.__dict__["fields"]}
        else:
            line |= {"event": "library", "logger": record.name, "message": record.getMessage()}
        if record.exc_info and record.exc_info[1]:
            line |= traceback_fields(record.exc_info[1])
        self._lines.append(json.dumps(line) + "\n")

    def write_until_stopped(self) -> None:
        stopped = False
        while not stopped:
            stopped = self.stopping.wait(_FLUSH_SECONDS)
            # Unbuffered: a thread stuck inside sys.stderr would hold its lock, and the process could not exit.
            with suppress(OSError):
                while text := self._take_lines():
                    while text:
                        text = text[os.write(sys.stderr.fileno(), text) :]

    def _take_lines(self) -> bytes:
        """No more than a pipe takes in one piece, so that the lines of several workers are never mixed."""
        text = ""
        while self._lines and (not text or len(text) + len(self._lines[0]) <= _PIPE_BYTES):
            text += self._lines.popleft()
        return text.encode()


@contextmanager
def json_logs(level: str) -> Iterator[None]:
    """Send the service's log, and the warnings of its web server, to standard error."""
    handler = _JsonLines()
    handler.addFilter(lambda record: record.name.startswith(("histovote", "uvicorn", "asyncio")))
    writer = threading.Thread(target=handler.write_until_stopped, name="histovote-log", daemon=True)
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
        handler.stopping.set()
        writer.join(1)
