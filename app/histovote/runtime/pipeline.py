"""The one batching pipeline: decode images, cut their windows, run a stage on batches of tiles, and finish each image.

Queues take turns, so a large request can't starve a small one. A batch is whatever is waiting when a thread of the
shared pool comes free: nothing waits on a timer. Large images are decoded on other threads, a few at a time.
"""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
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
from histovote.runtime.threads import cpu_budget, parallel_map, pool
from histovote.runtime.work import Finished, Input, Prepare, PreparedImage, Queue, Stage, TileRange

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


@dataclass(eq=False)
class _Submission:
    """Some of a queue's images, whose outcome one future gives."""

    queue: Queue[Any]
    future: Future[Finished[Any]]
    images_left: int
    error: BaseException | None = None
    parts: list[tuple[list[int], Any]] = field(default_factory=list)
    errors: dict[int, tuple[str | None, InputError]] = field(default_factory=dict)

    @property
    def is_dropped(self) -> bool:
        return self.queue.abandoned or self.error is not None

    def end(self) -> None:
        future, error = self.future, self.error
        del self.future, self.error  # An error's traceback holds the submission, which must not hold the error.
        if error:
            future.set_exception(error)
            return
        numbers = [number for own, _ in self.parts for number in own]
        rows = join([rows for _, rows in self.parts]) if self.parts else None
        if numbers != (ordered := sorted(numbers)):
            rows = take(rows, np.argsort(numbers))
        future.set_result(Finished(ordered, rows, self.errors))


@dataclass(eq=False, slots=True)
class _Image:
    submission: _Submission
    number: int
    name: str | None
    source: Any
    """As it was given, then its Header, and once it is decoded its Windows."""
    windows_left: int = 0
    """Of its tasks that have not ended."""
    rows: dict[int, Any] = field(default_factory=dict)
    """The stage's rows so far, by their first window, for an image that takes several batches."""
    scored: int = 0

    @property
    def is_decoded(self) -> bool:
        return isinstance(self.source, Windows | TileRange)


class _Task(NamedTuple):
    """Some of an image's windows. The task of window 0 also decodes the image."""

    image: _Image
    start: int = 0
    size: int = 1


_Turns = dict[Queue[Any], deque[_Task]]
"""The queues that have tasks waiting. The first has the next turn."""


class Pipeline:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stages: dict[Stage, _Turns] = {}
        self._threads = 0
        self._windows = 0
        """How many are waiting for a batch, or are in one."""
        self._large: tuple[_Turns, ...] = {}, {}
        self._held: tuple[set[_Image], ...] = set(), set()
        """The large images that wait, and those that are held decoded: of medium size, and beyond it."""

    def submit(self, queue: Queue[Table], inputs: Sequence[Input]) -> Future[Finished[Table]]:
        """The future ends only once no thread is working on these images, even after an error."""
        future: Future[Finished[Table]] = Future()
        submission = _Submission(queue, future, len(inputs))
        images = (_Image(submission, number, *each) for number, each in enumerate(inputs, queue.submitted))
        self._enqueue(queue, [_Task(image, 0, len(image.source) if image.is_decoded else 1) for image in images])
        queue.submitted += len(inputs)
        if not inputs:
            submission.end()
        return future

    def _enqueue(self, queue: Queue[Any], tasks: Sequence[_Task], *, first: bool = False) -> None:
        if not tasks:
            return
        # A lone tile gets one thread, which leaves the others free to run its members side by side.
        most = cpu_budget() if queue.stage.sizer.device == "cpu" else min(cpu_budget(), _GPU_THREADS)
        added = sum(task.size for task in tasks)
        with self._lock:
            waiting = self._stages.setdefault(queue.stage, {}).setdefault(queue, deque())
            (waiting.extendleft if first else waiting.extend)(tasks)
            for task in tasks:
                task.image.windows_left += task.size
            self._windows += added
            threads = max(0, min(added, most - self._threads))
            self._threads += threads
        for _ in range(threads):
            if not self._work_in_pool():
                self._work()

    def _work_in_pool(self) -> bool:
        """False once Python is exiting, when the pool takes no more."""
        with suppress(RuntimeError):
            return bool(pool().submit(self._work))
        return False

    def _work(self) -> None:
        while True:
            self._run_batch()
            with self._lock:
                if not self._stages:
                    self._threads -= 1
                    return
            if self._work_in_pool():  # Whatever else was given to the pool gets its turn.
                return

    def _run_batch(self) -> None:
        with self._lock:
            tasks = self._take_batch() if self._stages else []
        try:
            self._compute(tasks)
        except BaseException as error:
            for task in tasks:
                self._stop(task.image.submission, error)
        with self._lock:
            self._windows -= sum(task.size for task in tasks)
        self._end(tasks)

    def _take_batch(self) -> list[_Task]:
        turns = self._stages.pop(stage := next(iter(self._stages)))
        room, tasks = self._batch_size(stage, all(queue.background for queue in turns)), []
        while turns and room:
            waiting = turns.pop(queue := next(iter(turns)))
            queue.started = queue.started or time.perf_counter()
            share = max(1, room // (len(turns) + 1))
            while waiting and share:
                image, start, size = waiting.popleft()
                if not image.submission.is_dropped:  # Otherwise it only has to end, which takes no room.
                    if size > (most := min(share, _READ_TILES)):
                        waiting.appendleft(_Task(image, start + most, size - most))
                        size = most
                    share, room = share - size, room - size
                tasks.append(_Task(image, start, size))
            if waiting:
                turns[queue] = waiting
        if turns:
            self._stages[stage] = turns
        return tasks

    def _batch_size(self, stage: Stage, background: bool) -> int:
        """A GPU takes all that it can. Cores take equal shares, in a whole number of rounds, to finish together."""
        limit, threads = stage.sizer.limit(background), cpu_budget()
        if stage.sizer.device == "cuda":
            return limit
        return math.ceil(self._windows / (threads * math.ceil(self._windows / (threads * limit))))

    def _compute(self, tasks: list[_Task]) -> None:
        began, pairs = time.perf_counter(), zip(tasks, parallel_map(self._read, tasks), strict=True)
        if not (read := {task: tiles for task, tiles in pairs if tiles is not None}):
            return
        queue = next(iter(read)).image.submission.queue
        batch, started = join(list(read.values())), time.perf_counter()
        rows = queue.stage.run(batch)
        if queue.on_batch:
            queue.on_batch(len(batch), time.perf_counter() - started)
        self._finish(read, rows)
        queue.stage.sizer.record((time.perf_counter() - began) / sum(task.size for task in read))

    def _read(self, task: _Task) -> Pixels | None:
        """A task's tiles. None for an image that failed, or that is too large to decode here."""
        image, start, size = task
        with self._failing(image):
            _check_wanted(image)
            if not image.is_decoded:
                if isinstance(image.source, InputError):
                    raise image.source
                image.source = read_header(image.source)
                if image.source.pixel_count > SMALL_PIXELS:
                    self._defer(image)
                    return None
                if (count := _decode(image)) <= _FEW_WINDOWS:
                    size = count
                else:  # Before its submission's other images, so that few are held decoded at any one time.
                    self._enqueue(image.submission.queue, [_Task(image, 1, count - 1)], first=True)
            return cast(Windows, image.source).tiles(start, start + size)
        return None

    def _defer(self, image: _Image) -> None:
        queue, pixels = image.submission.queue, image.source.pixel_count
        queue.on_large(pixels)
        with self._lock:
            image.windows_left += 1
            self._large[pixels > MEDIUM_PIXELS].setdefault(queue, deque()).append(_Task(image))
            self._start_large()

    def _start_large(self) -> None:
        """Start to decode the large images that there is room for, each queue's in turn."""
        for turns, held, most in zip(self._large, self._held, (max(2, min(cpu_budget(), 6)), 1), strict=True):
            while turns and len(held) < most:
                waiting = turns.pop(queue := next(iter(turns)))
                held.add((task := waiting.popleft()).image)
                if waiting:
                    turns[queue] = waiting
                threading.Thread(target=self._decode_large, args=[task], name="histovote-decode", daemon=False).start()

    def _decode_large(self, task: _Task) -> None:
        with self._failing(image := task.image):
            _check_wanted(image)
            self._enqueue(image.submission.queue, [_Task(image, 0, _decode(image))])
        self._end([task])

    def _finish(self, read: dict[_Task, Pixels], rows: Any) -> None:
        """Hand the images whose last window was in this batch to their queues' `finish`."""
        whole: dict[object, tuple[list[_Image], list[int]]] = {}
        place = 0
        for (image, start, _), tiles in read.items():
            places = range(place, place := place + len(tiles))
            if len(tiles) == len(image.source):
                images, chosen = whole.setdefault(image.submission.queue.finish, ([], []))
                images.append(image)
                chosen.extend(places)
                continue
            with self._lock:
                image.rows[start] = take(rows, slice(places.start, places.stop))
                image.scored += len(tiles)
                complete = image.scored == len(image.source)
            if complete:
                self._answer([image], join([image.rows[start] for start in sorted(image.rows)]))
        for images, chosen in whole.values():
            self._answer(images, rows if len(chosen) == place else take(rows, np.array(chosen)))

    def _answer(self, images: list[_Image], rows: Any) -> None:
        with self._failing(*images):  # The batch's other submissions go on.
            prepared = [PreparedImage(image.number, image.name, image.source) for image in images]
            answers, place = images[0].submission.queue.finish(prepared, rows), 0
            for submission, own in groupby(images, key=lambda image: image.submission):
                numbers = [image.number for image in own]
                part = slice(place, place := place + len(numbers))
                submission.parts.append((numbers, answers if len(numbers) == len(images) else take(answers, part)))

    @contextmanager
    def _failing(self, *images: _Image) -> Iterator[None]:
        """An image that can't be decoded fails alone. Any other error stops its submission."""
        try:
            yield
        except Exception as error:
            for image in images:
                if isinstance(error, InputError) and not image.is_decoded:
                    # A new error, since this one's traceback holds the image.
                    image.submission.errors[image.number] = image.name, copy(error)
                else:
                    self._stop(image.submission, error)

    def _stop(self, submission: _Submission, error: BaseException) -> None:
        """Its queue's large images go back into line, so that its own are dropped without waiting for room."""
        with self._lock:
            submission.error = submission.error or error
            large = [task for turns in self._large for task in turns.pop(submission.queue, ())]
        self._enqueue(submission.queue, large)
        self._end(large)

    def _end(self, tasks: list[_Task]) -> None:
        """An image ends with its last task, whatever became of it, and a submission with its last image."""
        ended = []
        with self._lock:
            for image, _, size in tasks:
                image.windows_left -= size
                if not image.windows_left:
                    image.source = None
                    for held in self._held:
                        held.discard(image)
                    image.submission.images_left -= 1
                    if not image.submission.images_left:
                        ended.append(image.submission)
            self._start_large()
        for submission in ended:
            submission.end()


def _check_wanted(image: _Image) -> None:
    if image.submission.is_dropped:
        raise InterruptedError("The submission was abandoned.")


def _decode(image: _Image) -> int:
    """How many windows it has."""
    image.source = cast(Prepare, image.submission.queue.prepare)(image.number, image.source)
    return len(image.source)


@cache
def pipeline() -> Pipeline:
    """The one that every caller in this process shares."""
    return Pipeline()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pipeline.cache_clear)
