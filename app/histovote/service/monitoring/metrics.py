"""What the service counts, for Prometheus. No label takes its value from a client."""

import copy
import itertools
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.exposition import generate_latest
from prometheus_client.samples import Sample

from histovote.model.card import Card
from histovote.model.result_dicts import ResultDict
from histovote.names import VERDICTS

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_TILES = (1, 2, 4, 8, 16, 32, 64)
_VERSION = ["model", "version"]
_SUMMED_GAUGES = {"process_resident_memory_bytes", "process_virtual_memory_bytes", "process_open_fds"}


def merge(processes: Iterable[Iterable[Metric]]) -> list[Metric]:
    """Several processes' metrics as one. Counts are added. A gauge is the whole service's, so the greatest is taken."""
    merged: dict[str, tuple[Metric, dict[object, Sample]]] = {}
    for metric in itertools.chain(*processes):
        _, samples = merged.setdefault(metric.name, (copy.copy(metric), {}))
        for sample in metric.samples:
            if earlier := samples.get(key := (sample.name, *sample.labels.items())):
                sample = sample._replace(value=_combine(metric, earlier.value, sample.value))
            samples[key] = sample
    for metric, samples in merged.values():
        metric.samples = list(samples.values())
    return [metric for metric, _ in merged.values()]


def _combine(metric: Metric, first: float, second: float) -> float:
    if metric.type != "gauge" or metric.name in _SUMMED_GAUGES:
        return first + second
    return min(first, second) if metric.name == "process_start_time_seconds" else max(first, second)


class Metrics:
    """One service's metrics. Any thread may use them."""

    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self.collect: Callable[[], Awaitable[Iterable[Metric]]] | None = None
        """With workers, gives the metrics of all processes."""
        ProcessCollector(registry=self.registry)
        self._series: Callable[..., Any] = cache(lambda metric, *labels: metric.labels(*labels))
        """`labels` takes longer than the counting."""

        def counter(name: str, text: str, labels: Sequence[str]) -> Counter:
            return Counter(name, text, labels, "histovote", registry=self.registry)

        def gauge(name: str, text: str, labels: Sequence[str] = ()) -> Gauge:
            return Gauge(name, text, labels, "histovote", registry=self.registry)

        def histogram(name: str, text: str, labels: Sequence[str], buckets: Sequence[float] = _SECONDS) -> Histogram:
            return Histogram(name, text, labels, "histovote", registry=self.registry, buckets=buckets)

        self._requests = counter("requests", "Requests answered.", ["route", "status"])
        self._request_seconds = histogram("request_seconds", "From a request's headers to its answer.", ["route"])
        self.queue_seconds = histogram("queue_seconds", "How long requests waited for their first batch.", [])
        self._compute_seconds = histogram("compute_seconds", "How long the members took on a batch.", _VERSION)
        self._batch_size = histogram("batch_size", "Tiles in a batch.", _VERSION, _TILES)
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
        return generate_latest(SimpleNamespace(collect=lambda: collected))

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

    def count_results(self, card: Card, results: Sequence[ResultDict]) -> None:
        self.count_answers(card, [each["verdict"] for each in results], [each["label"] for each in results])
        self.count_image_errors([each["error"]["code"] for each in results if each["error"]])

    def count_answers(self, card: Card, verdicts: list[str | None], labels: list[str | None]) -> None:
        for counter, values in ((self._verdicts, verdicts), (self._classes, labels)):
            for value in filter(None, set(values)):
                self._series(counter, card.name, card.version, value).inc(values.count(value))

    def count_image_errors(self, codes: Iterable[str]) -> None:
        for code in codes:
            self._series(self._image_errors, code).inc()
