"""Tiles from concurrent requests, in shared batches on the shared pool.

Requests take turns, a tile at a time, so a large one can't starve a small one. A batch is whatever is waiting when
a thread comes free: nothing waits on a timer. That thread decodes, scores and describes the batch and then takes the
next, so a request crosses to the pool once and back once.
"""

import asyncio
import logging
import math
import threading
import time
from collections import defaultdict, deque

import numpy as np

from histovote.arrays import Pixels
from histovote.errors import InputError
from histovote.imaging.decode import read_image
from histovote.model.describe import Prepared
from histovote.model.model import Model
from histovote.model.results import Result, failed
from histovote.model.scores import Scores
from histovote.names import Device, FusionRule
from histovote.runtime.threads import cpu_budget, pool, spread
from histovote.service.errors import HttpError
from histovote.service.images import Item, Job, Turn
from histovote.service.monitoring.logs import log, traceback_fields
from histovote.service.monitoring.metrics import Metrics

TILE_PIXELS = 1024 * 1024
"""The largest file that a batch decodes. A larger one comes back `too_large`, for the caller to decode."""

MAX_BATCH: dict[Device, int] = {"cpu": 16, "cuda": 128}
_GPU_LANES = 3
"""One batch on the GPU, one being decoded and one being described. More would only make batches smaller."""
_GRID_BYTES = 2000
"""About what one window of a grid holds until the answer is sent."""


class Batcher:
    def __init__(self, device: Device, metrics: Metrics) -> None:
        self.faults = 0
        """How many batches have failed."""
        self._metrics = metrics
        self._device = device
        self._max_lanes = cpu_budget() if device == "cpu" else min(cpu_budget(), _GPU_LANES)
        self._lock = threading.Lock()
        # Jobs share a batch if they agree on the model and the cascade. A job is listed while it has turns waiting.
        self._queues: dict[tuple[Model, bool], deque[Job]] = {}
        self._lanes = 0
        self._waiting = 0
        self._running = 0

    async def run(self, job: Job) -> list[Result]:
        """The job's results, in any order. If this is cancelled, the work that has not begun is dropped."""
        with self._lock:
            self._enqueue(job, len(job.waiting))
        try:
            await job.done.wait()
        except asyncio.CancelledError:
            with self._lock:
                self._abandon(job, HttpError(503, "cancelled", "The request was cancelled."))
            # The caller must hold the model, and its place in the queue, until no thread is using them.
            await job.done.wait()
            raise
        if job.error:
            raise job.error
        return job.results

    def _enqueue(self, job: Job, added: int) -> None:
        if len(job.waiting) == added:
            self._queues.setdefault((job.model, job.options.cascade), deque()).append(job)
        self._waiting += added
        # A lone tile gets one lane, which leaves the other threads free to run its members side by side.
        for _ in range(min(added, self._max_lanes - self._lanes)):
            self._lanes += 1
            pool().submit(self._step)

    def _abandon(self, job: Job, error: Exception) -> None:
        job.error = job.error or error
        if job.waiting:
            key = job.model, job.options.cascade
            self._queues[key].remove(job)
            if not self._queues[key]:
                del self._queues[key]
            self._waiting -= len(job.waiting)
            job.waiting.clear()
            self._settle(job)

    def _settle(self, job: Job) -> None:
        if not job.running and not job.waiting:
            job.loop.call_soon_threadsafe(job.done.set)

    def _step(self) -> None:
        with self._lock:
            turns = self._take()
        try:
            if turns:
                self._compute(turns)
        except Exception as error:
            self._fail(turns, error)
        with self._lock:
            self._running -= len(turns)
            if self._waiting:
                # Not a loop: whatever else was given to the pool gets its turn in between.
                pool().submit(self._step)
            else:
                self._lanes -= 1
            for item, _ in turns:
                item.job.running -= 1
                self._settle(item.job)

    def _take(self) -> list[Turn]:
        if not self._queues:
            return []
        size = self._batch_size()
        key = next(iter(self._queues))
        queue = self._queues.pop(key)
        turns: list[Turn] = []
        while queue and len(turns) < size:
            job = queue.popleft()
            turns.append(job.waiting.popleft())
            job.running += 1
            if job.waiting:
                queue.append(job)
            if job.queued_at is not None:
                self._metrics.queue_seconds.observe(time.perf_counter() - job.queued_at)
                job.queued_at = None
        if queue:
            self._queues[key] = queue
        self._waiting -= len(turns)
        self._running += len(turns)
        return turns

    def _batch_size(self) -> int:
        """A GPU takes all that it can. Cores take equal shares, in a whole number of rounds, to finish together."""
        if self._device == "cuda":
            return MAX_BATCH["cuda"]
        total = self._waiting + self._running
        rounds = math.ceil(total / (self._max_lanes * MAX_BATCH["cpu"]))
        return math.ceil(total / (self._max_lanes * rounds))

    def _compute(self, turns: list[Turn]) -> None:
        first = turns[0][0].job
        tiles = spread(self._cut, turns)
        turns = [turn for turn, tile in zip(turns, tiles, strict=True) if tile is not None]
        if not turns:
            return
        started = time.perf_counter()
        scores = first.model.score(np.concatenate([tile for tile in tiles if tile is not None]), first.options.cascade)
        self._metrics.count_batch(first.model.card, len(turns), time.perf_counter() - started)

        finished: dict[tuple[FusionRule | None, bool], list[tuple[Item, Prepared]]] = defaultdict(list)
        with self._lock:
            for row, (item, number) in enumerate(turns):
                item.scores[number] = scores[row : row + 1]
                if item.windows and len(item.scores) == len(item.windows):
                    options = item.job.options
                    finished[options.fusion, options.grid].append((item, Prepared(item.index, item.name, item.windows)))
        for (fusion, grid), group in finished.items():
            joined = Scores.join([item.scores[number] for item, _ in group for number in range(len(item.scores))])
            results = first.model.describe([image for _, image in group], joined, fusion=fusion, grid=grid)
            for (item, _), result in zip(group, results, strict=True):
                item.job.results.append(result)

    def _cut(self, turn: Turn) -> Pixels | None:
        item, number = turn
        if item.windows is None:
            try:
                source = read_image(item.source, TILE_PIXELS) if isinstance(item.source, bytes) else item.source
                item.windows = item.job.model.prepare(source, item.job.options.mpp)
            except InputError as error:
                item.job.results.append(failed(item.index, item.name, error))
                return None
            if len(item.windows) > 1:
                self._add_windows(item, len(item.windows) - 1)
        return None if item.job.error else item.windows.tiles(number, number + 1)

    def _add_windows(self, item: Item, count: int) -> None:
        """Queue an image's other windows before its job's other images, so that few are decoded at any one time."""
        job = item.job
        with self._lock:
            try:
                job.reservation.add_windows(count)
                if job.options.grid:
                    job.reservation.add_bytes(count * _GRID_BYTES)
            except HttpError as error:
                self._abandon(job, error)
            if not job.error:
                job.waiting.extendleft((item, number) for number in range(count, 0, -1))
                self._enqueue(job, count)

    def _fail(self, turns: list[Turn], error: Exception) -> None:
        # The runtime's own errors say what ails the device, and it is never told a file's name.
        detail = {"message": str(error)[:500]} if type(error).__module__.startswith("onnxruntime") else {}
        log("batch_failed", logging.ERROR, tiles=len(turns), **detail, **traceback_fields(error))
        with self._lock:
            self.faults += 1
            for item, _ in turns:
                self._abandon(item.job, HttpError(500, "inference_failed", "Inference failed. The log has the cause."))
