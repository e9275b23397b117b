"""A worker process. Its one argument is the descriptor of its channel to the main process."""

import asyncio
import os
import socket
import sys
from collections.abc import Iterable
from queue import SimpleQueue
from typing import Any

from prometheus_client import Metric

from histovote.service.app import build_app
from histovote.service.monitoring.logs import json_logs
from histovote.service.monitoring.metrics import Metrics
from histovote.service.process.allocator import set_malloc_thresholds
from histovote.service.process.http_server import HttpServer
from histovote.service.service import Service
from histovote.service.workers.channel import Channel
from histovote.service.workers.engines import Link
from histovote.service.workers.models import RemoteModels
from histovote.service.workers.shared import Counters, Setup


class _Listener(socket.socket):
    """Stands in for a listening socket. It accepts the connections that the main process passes to it."""

    def __init__(self, setup: Setup, counters: Counters) -> None:
        super().__init__(fileno=setup.connections)

        class Client(socket.socket):
            def close(self) -> None:
                counters.closed_connections[setup.place] += self.fileno() >= 0
                super().close()

        self._client = Client

    def listen(self, backlog: int = 0, /) -> None:
        pass

    def accept(self) -> tuple[socket.socket, Any]:
        descriptors = socket.recv_fds(self, 1, 1)[1]
        if not descriptors:
            raise ConnectionAbortedError
        return self._client(fileno=descriptors[0]), None


class _WorkerMetrics(Metrics):
    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    async def collect(self) -> Iterable[Metric]:
        metrics: list[Metric] = await self._channel.call("collect_metrics")
        return metrics

    async def own_metrics(self) -> list[Metric]:
        return list(await super().collect())


async def work(end: socket.socket) -> None:
    channel = await Channel.open(end)
    setup: Setup = (await channel.receive())[2][0]
    settings, counters = setup.settings, Counters(setup.counters, setup.workers)
    links: SimpleQueue[Link] = SimpleQueue()
    for descriptors in setup.links:
        links.put(Link(*descriptors))
    with json_logs(settings.log_level):
        set_malloc_thresholds()
        models = RemoteModels(settings.ref, channel, links, counters.latest_update)
        models.update(*(await channel.receive())[2])
        metrics = _WorkerMetrics(channel)
        service = Service(settings, models, metrics, counters.admission(settings, setup.place))
        server = HttpServer(build_app(service), started=lambda: channel.notify("ready"))
        listening = asyncio.create_task(channel.serve([models.update, metrics.own_metrics]))
        # Without the main process nothing can be classified, so there is no request to finish.
        listening.add_done_callback(lambda task: task.cancelled() or os._exit(1))
        await server.serve([_Listener(setup, counters)])


if __name__ == "__main__":
    asyncio.run(work(socket.socket(fileno=int(sys.argv[1]))))
