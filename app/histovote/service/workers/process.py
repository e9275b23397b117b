"""One worker, as the main process sees it."""

import asyncio
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from typing import Self

from prometheus_client import Metric

from histovote.runtime.engine import Engine
from histovote.runtime.threads import cpu_budget
from histovote.service.models.cache import ModelCache
from histovote.service.models.loaded import Entry
from histovote.service.settings import Settings
from histovote.service.workers.channel import Channel
from histovote.service.workers.engines import Link
from histovote.service.workers.models import Update, pickle_entry
from histovote.service.workers.shared import Setup

_METRICS_SECONDS = 2


class WorkerProcess:
    process: subprocess.Popen[bytes]
    channel: Channel

    def __init__(self, models: ModelCache, connections: socket.socket, links: list[Link]) -> None:
        self.links = links
        self.is_ready = False
        self.connections_given = 0
        self.metrics: list[Metric] = []
        """As it last gave them."""
        self._models = models
        self._connections = connections
        self._held: dict[int, Entry] = {}

    @classmethod
    async def start(cls, settings: Settings, models: ModelCache, workers: int, place: int, counters: int) -> Self:
        threads = max(1, (cpu_budget() + workers - 1 - place) // workers)
        links, link_ends = zip(*(Link.create() for _ in range(threads)), strict=True)
        (channel, channel_end), (connections, connections_end) = socket.socketpair(), socket.socketpair()
        connections.setblocking(False)
        setup = Setup(settings, workers, place, counters, connections_end.detach(), list(link_ends))
        ends = [channel_end.detach(), setup.connections, *(each for pair in link_ends for each in pair)]
        worker = cls(models, connections, list(links))
        try:
            worker.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "histovote.service.workers.worker", str(ends[0])],
                env=os.environ | {"HISTOVOTE_THREADS": str(threads), "PYTHONPATH": os.pathsep.join(sys.path)},
                pass_fds=[*ends, counters],
                process_group=0,  # Ctrl+C reaches only the main process, which passes it on once.
            )
        finally:
            for end in ends:
                os.close(end)
        worker.channel = await Channel.open(channel)
        worker.channel.notify("setup", setup)
        return worker

    def send_models(self, number: int) -> None:
        refs = self._models.entries()
        new = {entry.number: entry for entry in refs.values() if entry.number not in self._held}
        for entry in new.values():
            entry.users += 1
        self._held |= new
        numbers = {ref: entry.number for ref, entry in refs.items()}
        pickled = [pickle_entry(entry) for entry in new.values()]
        models = self._models
        self.channel.notify("update", Update(number, numbers, pickled, models.stale, models.fault, models.default_ref))

    def engine(self, number: int) -> Engine:
        entry = self._held[number]
        entry.last_used = time.monotonic()
        engine: Engine = entry.model.engine
        return engine

    def release(self, number: int) -> None:
        self._models.release(self._held.pop(number))

    def give(self, connection: socket.socket) -> bool:
        """Pass it a client's connection. False if it has ended, or has too many waiting."""
        try:
            socket.send_fds(self._connections, [b"c"], [connection.fileno()])
        except OSError:
            return False
        self.connections_given += 1
        return True

    async def refresh_metrics(self) -> None:
        with suppress(TimeoutError, ConnectionError):
            self.metrics = await asyncio.wait_for(self.channel.call("own_metrics"), _METRICS_SECONDS)

    def close(self) -> None:
        """Free what it held, once it has ended."""
        self._connections.close()
        for link in self.links:
            asyncio.get_running_loop().remove_reader(link.connection)
        for number in list(self._held):
            self.release(number)
