"""A worker process: a service whose models hold no network, and whose connections come from the main process."""

import asyncio
import mmap
import os
import socket
import sys
from functools import partial
from typing import Any, NamedTuple

from prometheus_client import Metric
from uvicorn.loops.auto import auto_loop_factory

from histovote.service.admission import Admission
from histovote.service.app import build_app
from histovote.service.models.loaded import Entry, LoadedModels
from histovote.service.models.loader import Key, Target
from histovote.service.monitoring.logs import json_logs
from histovote.service.monitoring.metrics import Metrics
from histovote.service.process.allocator import set_malloc_thresholds
from histovote.service.process.http_server import Connection, HttpServer
from histovote.service.service import Service
from histovote.service.settings import MB, Settings
from histovote.service.workers.channel import Channel
from histovote.service.workers.engines import FREE_LINKS, Link


class Counters:
    """Rows of integers in shared memory, with a place for each process. Each has one writer, so none needs a lock."""

    BYTES_A_PROCESS = 3 * 8

    def __init__(self, memory: int) -> None:
        numbers = memoryview(mmap.mmap(memory, 0)).cast("q")
        self.queue_bytes, self.queue_tiles, self.latest_update = (numbers[row::3] for row in range(3))

    def admission(self, settings: Settings, place: int) -> Admission:
        """Limits that hold for all processes together."""
        return Admission(settings.queue_mb * MB, settings.queue_tiles, (self.queue_bytes, self.queue_tiles), place)


class Update(NamedTuple):
    """The whole state of the main process's cache, which a worker is sent after each change."""

    number: int
    refs: dict[Key, int]
    """The number of the entry that serves each."""
    new_entries: dict[int, tuple[Target, type, dict[str, Any]]]
    """Those that this worker has not been sent before, each with its model's class and attributes."""
    stale: dict[str, str]
    fault: str | None
    default_ref: str


class RemoteModels(LoadedModels):
    """The main process keeps each entry that it has sent here open, until this releases it."""

    def __init__(self, default_ref: str, channel: Channel, counters: Counters) -> None:
        super().__init__(default_ref)
        self._channel = channel
        self._counters = counters
        self._applied = -1
        self._updated = asyncio.Event()

    def update(self, update: Update) -> None:
        for number, (target, kind, attributes) in update.new_entries.items():
            model: Any = object.__new__(kind)
            model.__dict__.update(attributes)
            self._entries[number] = Entry(number, target, model, {})
        self._refs = {ref: self._entries[number] for ref, number in update.refs.items()}
        self.stale, self.fault, self.default_ref = update.stale, update.fault, update.default_ref
        for entry in list(self._entries.values()):
            self._close_if_unused(entry)
        self._applied = update.number
        self._updated.set()

    def request_self_test(self) -> None:
        self._channel.notify("request_self_test")

    async def _entry(self, ref: Key) -> Entry:
        # Once any process has answered with a new version, none begins a request on the old one.
        while self._applied < self._counters.latest_update[0]:
            self._updated.clear()
            await self._updated.wait()
        while ref not in self._refs:
            await self._channel.call("load", ref)
        return self._refs[ref]

    def _close(self, entry: Entry) -> None:
        self._channel.notify("release", entry.number)


async def _work(channel_end: int, connections_end: int, memory: int) -> None:
    channel, counters = await Channel.open(socket.socket(fileno=channel_end)), Counters(memory)
    loop, connections = asyncio.get_running_loop(), socket.socket(fileno=connections_end)
    settings, place, links = (await channel.receive())[2]
    for descriptors in links:
        FREE_LINKS.put(Link(*descriptors))
    models, metrics = RemoteModels(settings.ref, channel, counters), Metrics()
    models.update(*(await channel.receive())[2])
    metrics.collect = partial(channel.call, "collect_metrics")
    app = build_app(Service(settings, models, metrics, counters.admission(settings, place)))
    server = HttpServer(app, started=lambda: channel.notify("ready"))

    async def own_metrics() -> list[Metric]:
        return list(metrics.registry.collect())

    def take_connection() -> None:
        for descriptor in socket.recv_fds(connections, 1, 1)[1]:
            protocol = partial(Connection, server.config, server.server_state, {})
            channel.start(loop.connect_accepted_socket(protocol, socket.socket(fileno=descriptor)))

    with json_logs(settings.log_level):
        loop.add_reader(connections, take_connection)
        # Without the main process nothing can be classified, so there is no request to finish.
        listening = channel.start(channel.serve([models.update, own_metrics]))
        listening.add_done_callback(lambda task: task.cancelled() or os._exit(1))
        await server.serve([])


def main() -> None:
    """The arguments are file descriptors."""
    set_malloc_thresholds()
    with asyncio.Runner(loop_factory=auto_loop_factory()) as runner:
        runner.run(_work(*map(int, sys.argv[1:])))
