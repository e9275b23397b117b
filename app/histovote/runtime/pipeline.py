"""The one batching pipeline: decode images, cut their windows, run a stage on batches of tiles, and finish each image.

Queues take turns, so a large request can't starve a small one. A batch is whatever is waiting when a thread of the
shared pool comes free: nothing waits on a timer. Large images are decoded on other threads, a few at a time.
"""

import math
import os
import threading
import time
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple, cast

import numpy as np

from histovote.arrays import Pixels
from histovote.errors import InputError
from histovote.imaging.decode import read_header
from histovote.imaging.windows import Windows
from histovote.runtime.tables import Table, join, take
from histovote.runtime.threads import cpu_budget, in_pool, parallel_map, pool
from histovote.runtime.work import Finished, Prepare, PreparedImage, Queue, Stage, Submission, TileRange

SMALL_PIXELS = 1024 * 1024
"""The largest image that is decoded as part of a batch. Any other waits its turn."""

MEDIUM_PIXELS = 8_000_000
"""Up to this, a few images are held decoded at once, and beyond it one. So a snapshot never waits for a region."""

_GPU_THREADS = 3
"""One batch on the GPU, one being decoded and one being finished. More would only make batches smaller."""

_FEW_WINDOWS = 4
"""An image with no more than this stays in the batch that decoded it."""

_READ_TILES = 8
"""How many neighbouring tiles, which often share a file's blocks, one thread reads in a row."""


@dataclass(eq=False, slots=True)
class _Run:
    """A submission's progress. It changes only under the pipeline's lock."""

    submission: Submission[Any]
    future: Future[Finished[Any]] | None
    unfinished: int
    running: int = 0
    stopped: bool = False
    error: BaseException | None = None
    parts: list[tuple[list[int], Any]] = field(default_factory=list)
    errors: dict[int, tuple[str | None, InputError]] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class _Image:
    run: _Run
    number: int
    name: str | None
    source: Any
    tiles: Windows | TileRange | None = None
    rows: dict[int, Any] | None = None
    """The stage's rows so far, by their first window, for an image that takes several batches."""
    scored: int = 0


class _Task(NamedTuple):
    """Some of an image's windows. The task of window 0 also decodes a small image."""

    image: _Image
    start: int
    stop: int


class Pipeline:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queues: dict[Stage, deque[Queue]] = {}
        """A queue is listed while it has tasks."""
        self._threads = self._waiting = self._running = 0
        self._large: tuple[dict[Queue, deque[_Image]], ...] = {}, {}
        self._held: tuple[set[_Image], ...] = set(), set()
        """The large images that wait, and those that are held decoded: of medium size, and beyond it."""

    def submit(self, submission: Submission[Table]) -> Future[Finished[Table]]:
        """Start a submission. Its future ends only once no thread is working on it, even after an error."""
        future: Future[Finished[Table]] = Future()
        run = _Run(submission, future, len(submission.inputs))
        tasks = []
        for number, (name, source) in enumerate(submission.inputs, submission.first):
            tiles = source if isinstance(source, TileRange) else None
            tasks.append(_Task(_Image(run, number, name, source, tiles), 0, len(tiles) if tiles else 1))
        with self._lock:
            self._enqueue(submission.queue, tasks)
        if not tasks:
            self._settle(run)
        return future

    def wait(self, future: Future[Finished[Table]]) -> Finished[Table]:
        """A submission's outcome. A thread of the pool runs batches meanwhile, since it may be the only one."""
        while in_pool() and not future.done():
            if not self._run_batch():
                time.sleep(0.001)
        return future.result()

    def _enqueue(self, queue: Queue, tasks: list[_Task], *, first: bool = False) -> None:
        if tasks and not queue.tasks:
            self._queues.setdefault(queue.stage, deque()).append(queue)
        (queue.tasks.extendleft if first else queue.tasks.extend)(tasks)
        added = sum(task.stop - task.start for task in tasks)
        self._waiting += added
        # A lone tile gets one thread, which leaves the others free to run its members side by side.
        most = cpu_budget() if queue.stage.sizer.device == "cpu" else min(cpu_budget(), _GPU_THREADS)
        for _ in range(min(added, most - self._threads)):
            pool().submit(self._work)
            self._threads += 1

    def _work(self) -> None:
        while True:
            self._run_batch()
            with self._lock:
                if not self._waiting:
                    self._threads -= 1
                    return
            # Whatever else was given to the pool gets its turn. Once Python is exiting, the pool takes no more.
            with suppress(RuntimeError):
                pool().submit(self._work)
                return

    def _run_batch(self) -> bool:
        with self._lock:
            if not self._queues:
                return False
            tasks, size = self._take_batch()
        runs = {task.image.run for task in tasks}
        try:
            self._compute(tasks, size)
        except BaseException as error:
            with self._lock:
                for run in runs:
                    self._stop(run, error)
        with self._lock:
            self._running -= size
            for task in tasks:
                task.image.run.running -= 1
        for run in runs:
            self._settle(run)
        return True

    def _take_batch(self) -> tuple[list[_Task], int]:
        stage = next(iter(self._queues))
        queues = self._queues.pop(stage)
        room = size = self._batch_size(stage, all(queue.background for queue in queues))
        tasks, now = [], time.perf_counter()
        while queues and room:
            queue = queues.popleft()
            share = max(1, room // (len(queues) + 1))
            while queue.tasks and share:
                image, start, stop = task = queue.tasks.popleft()
                if stop - start > (count := min(stop - start, share, _READ_TILES)):
                    queue.tasks.appendleft(_Task(image, start + count, stop))
                    task = _Task(image, start, start + count)
                tasks.append(task)
                image.run.running += 1
                image.run.submission.started = image.run.submission.started or now
                share, room = share - count, room - count
            if queue.tasks:
                queues.append(queue)
        if queues:
            self._queues[stage] = queues
        self._waiting -= size - room
        self._running += size - room
        return tasks, size - room

    def _batch_size(self, stage: Stage, background: bool) -> int:
        """A GPU takes all that it can. Cores take equal shares, in a whole number of rounds, to finish together."""
        limit = stage.sizer.limit(background)
        if stage.sizer.device == "cuda":
            return limit
        total, threads = self._waiting + self._running, cpu_budget()
        return math.ceil(total / (threads * math.ceil(total / (threads * limit))))

    def _compute(self, tasks: list[_Task], size: int) -> None:
        queue, began = tasks[0].image.run.submission.queue, time.perf_counter()
        pairs = zip(tasks, parallel_map(self._read, tasks), strict=True)
        if not (read := [(task, tiles) for task, tiles in pairs if tiles is not None]):
            return
        batch = np.concatenate([tiles for _, tiles in read])
        started = time.perf_counter()
        rows = queue.stage.run(batch)
        if queue.on_batch:
            queue.on_batch(len(batch), time.perf_counter() - started)
        self._finish([(task, len(tiles)) for task, tiles in read], rows)
        queue.stage.sizer.record((time.perf_counter() - began) / size)

    def _read(self, task: _Task) -> Pixels | None:
        """A task's tiles. None for an image that failed, or that is too large to decode here."""
        image, start, stop = task
        try:
            image.run.submission.check_wanted()
            if image.tiles is None:
                if isinstance(image.source, InputError):
                    raise image.source
                image.source = read_header(image.source)
                if image.source.pixel_count > SMALL_PIXELS:
                    self._defer(image)
                    return None
                if (count := len(self._decode(image))) <= _FEW_WINDOWS:
                    stop = count
                else:  # Before its submission's other images, so that few are held decoded at any one time.
                    self._add_windows(_Task(image, 1, count), first=True)
            return None if image.run.stopped else cast(Windows, image.tiles).tiles(start, stop)
        except Exception as error:
            self._fail(image, error)
            return None

    def _decode(self, image: _Image) -> Windows:
        header, image.source = image.source, None
        image.tiles = windows = cast(Prepare, image.run.submission.prepare)(image.number, header)
        return windows

    def _add_windows(self, task: _Task, *, first: bool) -> None:
        with self._lock:
            if not task.image.run.stopped:
                self._enqueue(task.image.run.submission.queue, [task], first=first)

    def _defer(self, image: _Image) -> None:
        submission, pixels = image.run.submission, image.source.pixel_count
        submission.on_large(pixels)
        with self._lock:
            if not image.run.stopped:
                self._large[pixels > MEDIUM_PIXELS].setdefault(submission.queue, deque()).append(image)
                self._release([])

    def _release(self, images: list[_Image]) -> None:
        """These are no longer held. Start to decode the large images that there is room for, each queue's in turn."""
        for waiting, held, most in zip(self._large, self._held, (max(2, min(cpu_budget(), 6)), 1), strict=True):
            held.difference_update(images)
            while waiting and len(held) < most:
                own = waiting.pop(queue := next(iter(waiting)))
                held.add(image := own.popleft())
                if own:
                    waiting[queue] = own
                threading.Thread(target=self._decode_large, args=[image], name="histovote-decode", daemon=False).start()
                image.run.running += 1

    def _decode_large(self, image: _Image) -> None:
        try:
            image.run.submission.check_wanted()
            self._add_windows(_Task(image, 0, len(self._decode(image))), first=False)
        except Exception as error:
            self._fail(image, error)
        with self._lock:
            image.run.running -= 1
        self._settle(image.run)

    def _finish(self, counts: list[tuple[_Task, int]], rows: Any) -> None:
        """Hand the images whose last window was in this batch to their submissions' `finish`."""
        whole: dict[object, tuple[list[_Image], list[int]]] = {}
        place = 0
        for (image, start, _), count in counts:
            places = range(place, place := place + count)
            if count == len(image.tiles or ()):
                images, chosen = whole.setdefault(image.run.submission.finish, ([], []))
                images.append(image)
                chosen.extend(places)
                continue
            with self._lock:
                image.rows = parts = image.rows or {}
                parts[start] = take(rows, slice(places.start, places.stop))
                image.scored += count
                complete = image.scored == len(image.tiles or ())
            if complete:
                self._answer([image], join([parts[start] for start in sorted(parts)]))
        for images, chosen in whole.values():
            self._answer(images, rows if len(chosen) == place else take(rows, np.array(chosen)))

    def _answer(self, images: list[_Image], rows: Any) -> None:
        prepared = [PreparedImage(image.number, image.name, cast(Windows, image.tiles)) for image in images]
        try:
            answers, place = images[0].run.submission.finish(prepared, rows), 0
        except Exception as error:  # The batch's other submissions go on.
            for image in images:
                self._fail(image, error)
            return
        with self._lock:
            for run, own in groupby(images, key=lambda image: image.run):
                numbers = [image.number for image in own]
                part = slice(place, place := place + len(numbers))
                run.parts.append((numbers, answers if len(numbers) == len(images) else take(answers, part)))
                run.unfinished -= len(numbers)
            self._release(images)

    def _fail(self, image: _Image, error: Exception) -> None:
        with self._lock:
            if isinstance(error, InputError) and image.tiles is None:
                # A new error, since this one's traceback holds the image.
                image.run.errors[image.number] = image.name, copy(error)
                image.run.unfinished -= 1
                self._release([image])
            else:
                self._stop(image.run, error)

    def _stop(self, run: _Run, error: BaseException) -> None:
        if run.stopped or run.future is None:
            return
        run.stopped, run.error, queue = True, error, run.submission.queue
        if dropped := sum(stop - start for image, start, stop in queue.tasks if image.run is run):
            self._waiting -= dropped
            queue.tasks = deque(task for task in queue.tasks if task.image.run is not run)
            if not queue.tasks:
                self._queues[queue.stage].remove(queue)
                if not self._queues[queue.stage]:
                    del self._queues[queue.stage]
        for waiting in self._large:
            if kept := deque(image for image in waiting.pop(queue, ()) if image.run is not run):
                waiting[queue] = kept

    def _settle(self, run: _Run) -> None:
        """End its future, if it is over."""
        with self._lock:
            if run.running or (run.unfinished and not run.stopped) or (future := run.future) is None:
                return
            # An error's traceback holds the run, so the run must not hold the error.
            error, run.error, run.future = run.error, None, None
            self._release([image for held in self._held for image in held if image.run is run])
        future.set_exception(error) if error else future.set_result(_in_order(run))
        del error, future


def _in_order(run: _Run) -> Finished[Any]:
    parts = sorted(run.parts, key=lambda part: part[0][0])
    numbers = [number for own, _ in parts for number in own]
    rows = join([rows for _, rows in parts]) if parts else None
    if numbers != (ordered := sorted(numbers)):
        rows = take(rows, np.argsort(numbers))
    return Finished(ordered, rows, run.errors)


@cache
def pipeline() -> Pipeline:
    """The one that every caller in this process shares."""
    return Pipeline()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pipeline.cache_clear)
