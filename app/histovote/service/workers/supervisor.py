"""The main process of a service with workers: it starts them, gives them connections, and runs their batches."""

import asyncio
import logging
import signal
import socket
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress

from prometheus_client import Metric

from histovote.errors import HistovoteError
from histovote.service.models.cache import ModelCache
from histovote.service.monitoring.logs import log
from histovote.service.monitoring.metrics import Metrics, merge
from histovote.service.settings import Settings
from histovote.service.workers.engines import EngineServer, shared_memory
from histovote.service.workers.process import WorkerProcess
from histovote.service.workers.shared import Counters

_RESTART_SECONDS = 1
_RETRY_SECONDS = 0.02


class Supervisor:
    def __init__(self, settings: Settings, models: ModelCache, metrics: Metrics, workers: int) -> None:
        self._settings = settings
        self._models = models
        self._metrics = metrics
        self._count = workers
        self._memory = shared_memory(Counters.size(workers))
        self._counters = Counters(self._memory, workers)
        self._engines = EngineServer()
        self._workers: dict[int, WorkerProcess] = {}
        self._ended_metrics: list[Metric] = []
        self._has_started = False
        self._stopping = asyncio.Event()

    async def serve(
        self, listener: socket.socket, started: Callable[[], None], jobs: AbstractAsyncContextManager[None]
    ) -> None:
        """Serve until SIGTERM or Ctrl+C, and then until every worker has finished its requests."""
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stop, number)
        self._models.on_change = self._send_models
        async with self._models.running(), jobs:
            accepting = asyncio.create_task(self._accept_until_stopped(listener, started))
            try:
                await asyncio.gather(*(self._keep_running(place) for place in range(self._count)))
            finally:
                accepting.cancel()
                for worker in self._workers.values():
                    worker.process.kill()

    async def collect_metrics(self) -> list[Metric]:
        await asyncio.gather(*(worker.refresh_metrics() for worker in self._workers.values() if worker.is_ready))
        own = await self._metrics.collect()
        return merge([own, self._ended_metrics, *(worker.metrics for worker in self._workers.values())])

    def _stop(self, number: int) -> None:
        self._stopping.set()
        for worker in self._workers.values():
            worker.process.send_signal(number if worker.is_ready else signal.SIGKILL)

    def _send_models(self) -> None:
        self._counters.latest_update[0] += 1
        for worker in self._workers.values():
            worker.send_models(self._counters.latest_update[0])

    async def _keep_running(self, place: int) -> None:
        while not self._stopping.is_set():
            worker = await WorkerProcess.start(self._settings, self._models, self._count, place, self._memory)
            status = await self._attend(worker, place)
            if self._stopping.is_set():
                return
            if not self._has_started:
                raise HistovoteError("worker_failed", f"A worker ended with status {status} as the service started.")
            log("worker_ended", logging.ERROR, pid=worker.process.pid, status=status)
            if not worker.is_ready:
                await asyncio.sleep(_RESTART_SECONDS)

    async def _attend(self, worker: WorkerProcess, place: int) -> int:
        """Answer a worker's calls until it ends, and return its exit status."""

        def ready() -> None:
            worker.is_ready = True

        self._workers[place] = worker
        if self._stopping.is_set():
            worker.process.kill()
        worker.send_models(self._counters.latest_update[0])
        for link in worker.links:
            asyncio.get_running_loop().add_reader(link.connection, self._engines.receive, link, worker.engine)
        models = self._models
        await worker.channel.serve([ready, worker.release, models.load, models.request_self_test, self.collect_metrics])
        del self._workers[place]
        # Its counts stay in the totals: Prometheus would read a drop as a restart of the whole service.
        counts = [metric for metric in worker.metrics if metric.type != "gauge"]
        self._ended_metrics = merge([self._ended_metrics, counts])
        worker.close()
        status = await asyncio.to_thread(worker.process.wait)
        self._counters.clear(place)
        return status

    async def _accept_until_stopped(self, listener: socket.socket, started: Callable[[], None]) -> None:
        while sum(worker.is_ready for worker in self._workers.values()) < self._count:
            await asyncio.sleep(_RETRY_SECONDS)
        self._has_started = True
        started()
        accepting = asyncio.create_task(self._accept(listener))
        try:
            await self._stopping.wait()
            await asyncio.sleep(self._settings.shutdown_delay)
        finally:
            accepting.cancel()
            await asyncio.wait([accepting])
            listener.close()

    async def _accept(self, listener: socket.socket) -> None:
        """Workers that took connections for themselves would leave most of a client's with one of them."""
        listener.setblocking(False)
        while True:
            with suppress(OSError):  # Such as too many open files.
                with (await asyncio.get_running_loop().sock_accept(listener))[0] as connection:
                    while not any(worker.give(connection) for worker in self._least_busy_first()):
                        await asyncio.sleep(_RETRY_SECONDS)
                await asyncio.sleep(0)
                continue
            await asyncio.sleep(_RETRY_SECONDS)

    def _least_busy_first(self) -> list[WorkerProcess]:
        closed = self._counters.closed_connections
        loads = [
            (worker.connections_given - closed[place], worker.connections_given, place)
            for place, worker in self._workers.items()
            if worker.is_ready
        ]
        return [self._workers[place] for *_, place in sorted(loads)]
