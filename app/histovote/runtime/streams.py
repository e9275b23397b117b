"""Feeding the pipeline any number of images or tiles, in order and in bounded memory."""

import io
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from histovote.arrays import Pixels
from histovote.errors import InputError, UsageError
from histovote.imaging.decode import Source, read_header
from histovote.imaging.files import find_images
from histovote.imaging.picture import Header, Picture
from histovote.runtime.pipeline import pipeline
from histovote.runtime.tables import Table
from histovote.runtime.threads import cpu_budget
from histovote.runtime.work import Finish, Finished, Input, Prepare, Queue, Stage, TileRange

SUBMISSION_TILES = 256
SUBMISSION_BYTES = 16 * 2**20
"""A submission ends once its files or arrays pass this, so large images are held, and answered, a few at a time."""

_AHEAD = 3


def stream_images(
    stage: Stage, sources: Source | Iterable[Source], prepare: Prepare, finish: Finish[Table], *, folders: bool = False
) -> Generator[Finished[Table], None, None]:
    """The outcome of every image, some at a time, numbered from 0. With `folders`, a folder is its images."""

    def submissions() -> Iterator[list[Input]]:
        inputs, held = list[Input](), 0
        for source in chain.from_iterable(map(_opened, _each(sources))) if folders else _each(sources):
            kept = _own_copy(source, reused=isinstance(sources, Iterator))
            inputs.append((source_name(source), kept))
            held += _size(kept)
            if held >= SUBMISSION_BYTES or len(inputs) >= _submission_size(stage):
                yield inputs
                inputs, held = [], 0
        if inputs:
            yield inputs

    # Closing doesn't wait, since the garbage collector may close a dropped stream on a thread that is working on it.
    return _in_order(Queue(stage, prepare, finish), submissions(), wait_on_close=False)


def stream_tiles(
    stage: Stage, count: int, read: Callable[[int, int], Pixels], *, background: bool = False
) -> Generator[Any, None, None]:
    """The stage's rows for `count` tiles, some at a time. Any thread may call `read(start, stop)` for a few of them.

    Close the generator before what `read` reads: that waits for the threads that are using it.
    """

    def submissions() -> Iterator[list[Input]]:
        first = 0
        while first < count:
            tiles = TileRange(read, first, min(count - first, _submission_size(stage)))
            yield [(None, tiles)]
            first += len(tiles)

    queue = Queue(stage, None, lambda _, rows: [rows], background)
    with closing(_in_order(queue, submissions(), wait_on_close=True)) as outcomes:
        yield from map(Finished.only, outcomes)


def source_name(source: Source) -> str | None:
    if not isinstance(source, str | os.PathLike):
        return None
    # A name need not be valid UTF-8, and JSON must be.
    return os.fsencode(source).decode(errors="backslashreplace")


def _in_order(
    queue: Queue[Table], submissions: Iterator[list[Input]], wait_on_close: bool
) -> Generator[Finished[Table], None, None]:
    futures = (pipeline().submit(queue, inputs) for inputs in submissions)
    ahead: deque[Future[Finished[Table]]] = deque()
    try:
        ahead.extend(islice(futures, _AHEAD))
        while ahead:
            yield ahead[0].result()
            ahead.popleft()
            ahead.extend(islice(futures, 1))
    finally:
        queue.abandon()
        if wait_on_close:
            wait(ahead)


def _submission_size(stage: Stage) -> int:
    """A few batches for each core, so that answers come steadily from slow networks too."""
    return min(SUBMISSION_TILES, 4 * cpu_budget() * stage.sizer.limit())


def _each(sources: Source | Iterable[Source]) -> Iterable[Source]:
    if isinstance(sources, np.ndarray):
        if sources.dtype.kind in "OU":
            return list(sources.ravel().tolist())
        return sources if sources.ndim == 4 else [sources]
    if hasattr(sources, "columns"):
        return _paths_of(sources)
    if isinstance(sources, bytearray | memoryview):
        return [bytes(sources)]
    if isinstance(sources, io.IOBase):
        raise TypeError("An open file is not an image. Give its path, or its bytes.")
    return sources if isinstance(sources, Iterable) and not isinstance(sources, bytes | str) else [sources]


def _paths_of(frame: Any) -> Iterable[Source]:
    """A data frame's column `path`, or its only one."""
    named = [name for name in frame.columns if str(name).lower() == "path"] or list(frame.columns)
    if len(named) != 1:
        raise UsageError("no_paths", "The data frame has no column `path`. Give the column that holds the images.")
    return list(frame[named[0]])


def _opened(source: Source) -> Iterable[Source]:
    """A folder that has no images, or can't be read, stays as it is and gets an error of its own."""
    if isinstance(source, str | os.PathLike) and os.path.isdir(source):  # noqa: PTH112 - never raises
        with suppress(InputError):
            return find_images(Path(source)) or [source]
    return [source]


def _own_copy(source: Source, *, reused: bool) -> Source | InputError:
    """A generator may refill its array, or close its Pillow image, as soon as the next is asked for."""
    if isinstance(source, np.ndarray) and reused:
        return source.copy()
    if not isinstance(source, Image.Image):
        return source
    try:
        header = read_header(source)
        # Any mpp will do here. The image's own scale is judged later, and only if the caller gives none.
        pixels = header.decode(mpp=1).pixels
    except InputError as error:
        return error
    return Header(len(pixels), pixels.shape[1], lambda: pixels, header.scale)


def _size(source: Source | InputError) -> int:
    if isinstance(source, str | os.PathLike):
        with suppress(OSError, ValueError):
            return os.path.getsize(source)  # noqa: PTH202 - making a Path costs more than the call
    if isinstance(source, Header):
        return 3 * source.pixel_count
    if isinstance(source, Picture):
        return source.pixels.nbytes
    return source.nbytes if isinstance(source, np.ndarray) else len(source) if isinstance(source, bytes) else 0
