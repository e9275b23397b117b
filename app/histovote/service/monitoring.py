"""Logs as JSON lines on standard error, and metrics for Prometheus. Neither holds anything that a client named."""

import copy
import itertools
import json
import logging
import os
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import prometheus_client as prometheus
from prometheus_client import Metric
from prometheus_client.samples import Sample

from histovote.model.card import Card
from histovote.names import VERDICTS

_LOGGER = logging.getLogger("histovote.service")
_BACKLOG = 10_000
_FLUSH_SECONDS = 0.1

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
        while _LINES:
            seconds, level, event, fields = _LINES.popleft()
            when = datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")
            line = {"time": when, "level": logging.getLevelName(level).lower(), "event": event, **fields}
            # One write for each line, so that the lines of several workers are never mixed. And unbuffered: a thread
            # that is stuck inside sys.stderr would hold its lock, and the process could not exit.
            with suppress(OSError):
                os.write(sys.stderr.fileno(), json.dumps(line).encode() + b"\n")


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


_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_TILES = (1, 2, 4, 8, 16, 32, 64)
_VERSION = ["model", "version"]
_PROCESS_GAUGES: dict[str, Any] = {f"process_{name}": sum for name in ("resident_memory_bytes", "virtual_memory_bytes")}
_PROCESS_GAUGES |= {"process_open_fds": sum, "process_start_time_seconds": min}


def merge(processes: Iterable[Iterable[Metric]]) -> list[Metric]:
    """Several processes' metrics as one. Counts are added. A gauge is the whole service's, so the greatest is taken."""
    merged: dict[str, tuple[Metric, dict[object, Sample]]] = {}
    for metric in itertools.chain(*processes):
        _, samples = merged.setdefault(metric.name, (copy.copy(metric), {}))
        combine = _PROCESS_GAUGES.get(metric.name, max if metric.type == "gauge" else sum)
        for sample in metric.samples:
            earlier = samples.get(key := (sample.name, *sample.labels.items()))
            samples[key] = sample._replace(value=combine([earlier.value, sample.value])) if earlier else sample
    for metric, samples in merged.values():
        metric.samples = list(samples.values())
    return [metric for metric, _ in merged.values()]


class Metrics:
    """What the service counts. Any thread may use them. No label takes its value from a client."""

    def __init__(self) -> None:
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = prometheus.CollectorRegistry()
        self.collect: Callable[[], Awaitable[Iterable[Metric]]] | None = None
        """With workers, gives the metrics of all processes."""
        prometheus.ProcessCollector(registry=self.registry)
        self._series: Callable[..., Any] = cache(lambda metric, *labels: metric.labels(*labels))
        """`labels` takes longer than the counting."""
        counter = partial(prometheus.Counter, namespace="histovote", registry=self.registry)
        gauge = partial(prometheus.Gauge, namespace="histovote", registry=self.registry)
        histogram = partial(prometheus.Histogram, namespace="histovote", registry=self.registry, buckets=_SECONDS)
        self._requests = counter("requests", "Requests answered.", ["route", "status"])
        self._request_seconds = histogram("request_seconds", "From a request's headers to its answer.", ["route"])
        self.queue_seconds = histogram("queue_seconds", "How long requests waited for their first batch.")
        self._compute_seconds = histogram("compute_seconds", "How long the members took on a batch.", _VERSION)
        self._batch_size = histogram("batch_size", "Tiles in a batch.", _VERSION, buckets=_TILES)
        self._verdicts = counter("verdicts", "Images classified, by verdict.", [*_VERSION, "verdict"])
        self._classes = counter("classes", "Images given a label, by class.", [*_VERSION, "class"])
        self._image_errors = counter("image_errors", "Images that could not be used.", ["code"])
        self.loads = counter("model_loads", "Attempts to load a version.", ["outcome"])
        self.loaded = gauge("model_bytes", "The estimated memory of each loaded version.", _VERSION)
        self.stale = gauge("stale_refs", "Refs that still serve an old version, as the new one was refused.")
        self.queue_tiles = gauge("queue_tiles", "Tiles charged to the queue.")
        self.queue_bytes = gauge("queue_bytes", "Bytes of uploads held.")
        self.ready = gauge("ready", "1 while the service is ready.")

    async def text(self) -> bytes:
        """In Prometheus's format."""
        collected = await self.collect() if self.collect else self.registry.collect()
        return prometheus.generate_latest(SimpleNamespace(collect=lambda: collected))

    def start_counters(self, card: Card) -> None:
        """Start a version's counters at 0: a rate can't see the first count of a series that begins at 1."""
        for verdict in VERDICTS:
            self._verdicts.labels(card.name, card.version, verdict)
        for name in card.classes:
            self._classes.labels(card.name, card.version, name)

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._series(self._requests, route, status).inc()
        self._series(self._request_seconds, route).observe(seconds)

    def count_batch(self, card: Card, tiles: int, seconds: float) -> None:
        self._series(self._batch_size, card.name, card.version).observe(tiles)
        self._series(self._compute_seconds, card.name, card.version).observe(seconds)

    def count_answers(self, card: Card, verdicts: list[str | None], labels: list[str | None]) -> None:
        for counter, values in ((self._verdicts, verdicts), (self._classes, labels)):
            for value in filter(None, set(values)):
                self._series(counter, card.name, card.version, value).inc(values.count(value))

    def count_image_errors(self, codes: Iterable[str]) -> None:
        for code in codes:
            self._series(self._image_errors, code).inc()
