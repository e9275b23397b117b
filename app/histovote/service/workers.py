"""Serving from several processes, since one Python process can't decode tiles and write answers as fast as a GPU.

The main process is a whole service, which passes connections on to its workers. A worker holds each model without its
networks, and sends batches of tiles to the main process, so there is one copy of each network.
"""

import asyncio
import itertools
import logging
import math
import mmap
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import numpy as np
from fastapi import FastAPI
from prometheus_client import Metric

from histovote.model.model import Model
from histovote.runtime.threads import cpu_budget
from histovote.service.admission import Admission
from histovote.service.allocator import set_malloc_thresholds
from histovote.service.channel import FREE_LINKS, Channel, Link, RemoteEngine, shared_memory
from histovote.service.http_server import Connection, HttpServer
from histovote.service.model_cache import Entry, Key, ModelCache
from histovote.service.monitoring import json_logs, log, merge
from histovote.service.service import Service
from histovote.service.settings import MB

SUPPORTED = sys.platform == "linux"

_WORKER_TILES_PER_SECOND = 1000
"""What one process can be trusted to decode and answer, with one tile a request on an older core."""
_GPU_TILES = 128
_TIMING_SECONDS = 0.05
_METRICS_SECONDS = 2
_RESTART_SECONDS = 1
_FLUSH_SECONDS = 0.002
_PROGRAM = "from histovote.service import app, workers; workers.main(app.app_for)"


def default_workers(model: Model) -> int:
    """Enough to keep up with the model's networks, which are timed here, and no more than one for each core."""
    if not SUPPORTED or cpu_budget() == 1:
        return 1
    side = model.card.tile_size
    tiles = np.zeros((_GPU_TILES if model.device == "cuda" else cpu_budget(), side, side, 3), np.uint8)
    quickest, end = math.inf, time.perf_counter() + _TIMING_SECONDS
    while (start := time.perf_counter()) < end or quickest == math.inf:
        model.engine.run(tiles, outputs=["probabilities"])
        quickest = min(quickest, time.perf_counter() - start)
    return min(cpu_budget(), math.ceil(len(tiles) / quickest / _WORKER_TILES_PER_SECOND))


def _share(admission: Admission, memory: int, place: int) -> memoryview:
    """Have limits hold for all processes together. Gives the shared numbers, of which the first counts updates."""
    numbers = memoryview(mmap.mmap(memory, 0)).cast("q")
    admission.bytes.parts, admission.tiles.parts = numbers[1::2], numbers[2::2]
    admission.bytes.place = admission.tiles.place = place
    return numbers


class _RemoteModels(ModelCache):
    """A worker's copy of the main process's cache. There each entry stays open until this has closed it."""

    channel: Channel
    shared: memoryview
    _updates = 0

    async def update(self, count: int, refs: dict[Key, int], new: list[Any], state: tuple[Any, ...]) -> None:
        for number, target, kind, attributes in new:
            model = object.__new__(kind)
            vars(model).update(attributes)
            self._entries[number] = Entry(number, target, model, {})
        self._updates, self.refs = count, {ref: self._entries[number] for ref, number in refs.items()}
        self.stale, self.fault, self.default_ref = state
        for entry in list(self._entries.values()):
            self._close_if_unused(entry)

    async def load(self, ref: Key) -> None:
        # Once any process has answered with a new version, none begins a request on the old one.
        while ref not in self.refs or self._updates < self.shared[0]:
            await self.channel.call("load", ref)

    async def follow_promotion(self) -> None:
        await self.channel.call("follow_promotion")

    async def request_self_test(self) -> None:
        await self.channel.call("request_self_test")

    def _close(self, entry: Entry) -> None:
        self.channel.call("release", entry.number)


def main(app_for: Callable[[Service], FastAPI]) -> None:
    """A worker is a service whose models hold no network, and whose connections come from the main process."""
    connections = socket.socket(fileno=sys.stdin.fileno())
    settings, place, memory, channel_end, link_ends = pickle.loads(connections.recv(MB))
    set_malloc_thresholds()
    for ends in link_ends:
        FREE_LINKS.put(Link(*ends))
    service = Service(settings, _RemoteModels)
    models = cast(_RemoteModels, service.models)
    models.shared = _share(service.admission, memory, place)
    server = HttpServer(app_for(service), started=lambda: models.channel.call("ready"))

    async def own_metrics() -> list[Metric]:
        return list(service.metrics.registry.collect())

    def take_connection(loop: asyncio.AbstractEventLoop) -> None:
        for descriptor in socket.recv_fds(connections, 1, 1)[1]:
            protocol = partial(Connection, server.config, server.server_state, {})
            models.channel.start(loop.connect_accepted_socket(protocol, socket.socket(fileno=descriptor)))

    async def work(loop: asyncio.AbstractEventLoop) -> None:
        models.channel = channel = Channel(*await asyncio.open_connection(sock=socket.socket(fileno=channel_end)))
        service.metrics.collect = partial(channel.call, "collect_metrics")
        loop.add_reader(connections, take_connection, loop)
        # Without the main process nothing can be classified, so there is no request to finish.
        listening = channel.start(channel.serve(models.update, own_metrics))
        listening.add_done_callback(lambda task: task.cancelled() or os._exit(1))
        await server.serve([])

    with json_logs(settings.log_level), asyncio.Runner(loop_factory=server.config.get_loop_factory()) as runner:
        runner.run(work(runner.get_loop()))


@dataclass(eq=False)
class _Worker:
    process: subprocess.Popen[bytes]
    channel: Channel
    connections: socket.socket
    is_ready: bool = False
    held: dict[int, Entry] = field(default_factory=dict)
    metrics: list[Metric] = field(default_factory=list)
    """As it last gave them."""

    def send_models(self, models: ModelCache, count: int) -> asyncio.Future[None]:
        """The whole state of the cache, with the models that it has not been sent before."""
        new = []
        for entry in models.refs.values():
            if entry.number not in self.held:
                self.held[entry.number], model = entry, entry.model
                entry.users += 1
                remote = RemoteEngine(entry.number, model.device)
                attributes = {name: remote if each is model.engine else each for name, each in vars(model).items()}
                new.append((entry.number, entry.target, type(model), attributes))
        refs = {ref: entry.number for ref, entry in models.refs.items()}
        return self.channel.call("update", count, refs, new, (models.stale, models.fault, models.default_ref))

    def engine(self, number: int) -> Any:
        self.held[number].last_used = time.monotonic()
        return self.held[number].model.engine

    async def refresh_metrics(self) -> None:
        with suppress(TimeoutError):
            self.metrics = await asyncio.wait_for(self.channel.call("own_metrics"), _METRICS_SECONDS)


class Supervisor:
    """Starts the workers, passes them connections, and answers their calls."""

    def __init__(self, service: Service, count: int) -> None:
        self._service, self._models, self._count = service, service.models, count
        self._memory = shared_memory((2 * count + 3) * 8)
        self._shared = _share(service.admission, self._memory, count)
        self._workers: list[_Worker] = []
        self._turns = itertools.count()
        self._tried = asyncio.Semaphore(0)
        """Released when a worker is ready or has failed, so that the start waits for no more than that."""
        self._ended_metrics: list[Metric] = []
        self._stopping = False
        service.models.on_change, service.metrics.collect = self._send_models, self.collect_metrics
        service.background.append(self._running())

    @asynccontextmanager
    async def _running(self) -> AsyncIterator[None]:
        """Keep the workers running. The block ends once `stop` has been called and they have finished."""
        tasks = [asyncio.create_task(self._keep_running(place)) for place in range(self._count)]
        try:
            for task in tasks:
                task.add_done_callback(lambda _: self._tried.release())
            for _ in tasks:
                await self._tried.acquire()
            yield
            await asyncio.gather(*tasks)
        finally:
            self.stop(signal.SIGKILL)

    def stop(self, number: int) -> None:
        self._stopping = True
        for worker in self._workers:
            worker.process.send_signal(number if worker.is_ready else signal.SIGKILL)

    def protocol(self) -> type[Connection]:
        """The main process serves a lone client itself, so that its tiles never cross to another process."""
        pass_on, workers_tiles = self._pass_on, self._service.admission.tiles.parts[: self._count]

        class Shared(Connection):
            def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
                super().connection_made(transport)
                if len(self.connections) > 1 or any(workers_tiles):
                    self._leave()

            def on_response_complete(self) -> None:
                super().on_response_complete()
                idle = self.cycle.response_complete and not (self.cycle.more_body or self._in_head)
                if idle and any(workers_tiles) and not self.transport.is_closing():
                    self.flow.pause_reading()
                    self._leave()

            def _leave(self) -> None:
                if self.transport.is_closing():
                    return
                if self.transport.get_write_buffer_size():
                    self.loop.call_later(_FLUSH_SECONDS, self._leave)
                elif pass_on(self.transport.get_extra_info("socket").fileno()):
                    self.connections.discard(self)
                    self.transport.abort()
                else:
                    self.flow.resume_reading()

        return Shared

    async def collect_metrics(self) -> list[Metric]:
        await asyncio.gather(*(worker.refresh_metrics() for worker in self._workers if worker.is_ready))
        own = self._service.metrics.registry.collect()
        return merge([own, self._ended_metrics, *(worker.metrics for worker in self._workers)])

    def _pass_on(self, descriptor: int) -> bool:
        """In turn. Workers that took connections for themselves would leave most of a client's with one of them."""
        if not self._stopping and (ready := [worker for worker in self._workers if worker.is_ready]):
            with suppress(OSError):  # It has ended, or has too many waiting.
                return bool(socket.send_fds(ready[next(self._turns) % len(ready)].connections, [b"c"], [descriptor]))
        return False

    def _send_models(self) -> None:
        self._shared[0] += 1
        for worker in self._workers:
            worker.send_models(self._models, self._shared[0])

    async def _keep_running(self, place: int) -> None:
        while not self._stopping:
            await self._attend(worker := await self._start(place))
            self._tried.release()
            status = await asyncio.to_thread(worker.process.wait)
            self._service.admission.bytes.parts[place] = self._service.admission.tiles.parts[place] = 0
            if not self._stopping:
                log("worker_ended", logging.ERROR, pid=worker.process.pid, status=status)
                await asyncio.sleep(0 if worker.is_ready else _RESTART_SECONDS)

    async def _start(self, place: int) -> _Worker:
        threads = max(1, (cpu_budget() + self._count - 1 - place) // self._count)
        links, link_ends = zip(*(Link.create() for _ in range(threads)), strict=True)
        (channel, channel_end), (connections, connections_end) = socket.socketpair(), socket.socketpair()
        connections.sendall(
            pickle.dumps((self._service.settings, place, self._memory, channel_end.fileno(), link_ends))
        )
        connections.setblocking(False)
        ends = [connections_end.detach(), channel_end.detach(), *itertools.chain(*link_ends)]
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM],
            stdin=ends[0],
            env=os.environ | {"HISTOVOTE_THREADS": str(threads), "PYTHONPATH": os.pathsep.join(sys.path)},
            pass_fds=[*ends[1:], self._memory],
            process_group=0,  # Ctrl+C reaches only the main process, which passes it on once.
        )
        for end in ends:
            os.close(end)
        worker = _Worker(process, Channel(*await asyncio.open_connection(sock=channel)), connections)
        for link in links:
            threading.Thread(target=link.serve, args=[worker.engine], name="histovote-link", daemon=True).start()
        return worker

    async def _attend(self, worker: _Worker) -> None:
        """Answer a worker's calls until it ends, and then free what it held."""
        models = self._models
        updated = worker.send_models(models, self._shared[0])

        async def ready() -> None:
            await updated
            worker.is_ready = True
            self._tried.release()

        async def release(number: int) -> None:
            if entry := worker.held.pop(number, None):
                models.release(entry)

        self._workers.append(worker)
        if self._stopping:
            worker.process.kill()
        handlers = models.load, models.follow_promotion, models.request_self_test, self.collect_metrics
        await worker.channel.serve(ready, release, *handlers)
        self._workers.remove(worker)
        # Its counts stay in the totals: Prometheus would read a drop as a restart of the whole service.
        self._ended_metrics = merge([self._ended_metrics, [each for each in worker.metrics if each.type != "gauge"]])
        worker.connections.close()
        for number in list(worker.held):
            await release(number)
