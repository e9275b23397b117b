"""Feeding a model from any number of images, in bounded memory, with decoding done ahead of it."""

import io
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from concurrent.futures import Future
from functools import cache, partial
from itertools import islice
from typing import TypeVar

import numpy as np
from PIL import Image

from histovote.arrays import Pixels
from histovote.errors import InputError
from histovote.imaging.decode import Source
from histovote.imaging.picture import Picture
from histovote.imaging.windows import Windows
from histovote.model.describe import Prepared
from histovote.model.results import Result, failed
from histovote.runtime.threads import cpu_budget, pool

BATCH_IMAGES = 128
BATCH_BYTES = 16 * 2**20
"""A batch ends once its pixels pass this, so a folder of large regions is held a few at a time."""

MAX_AHEAD = 6

_Answer = TypeVar("_Answer")
_Batch = list[Prepared | Result]
_Chunk = list[Callable[[], Prepared | Result]]


def prepare_ahead(sources: Source | Iterable[Source], prepare: Callable[[Source], Windows]) -> Iterator[_Batch]:
    """Batches of prepared images, in order, with a failed result for each that can't be used."""
    return answer_ahead(sources, prepare, list)


def answer_ahead(
    sources: Source | Iterable[Source], prepare: Callable[[Source], Windows], answer: Callable[[_Batch], _Answer]
) -> Iterator[_Answer]:
    """`answer` for each such batch. Batches overlap, so the members never wait for one to be decoded or described."""

    def work(chunk: _Chunk) -> tuple[_Chunk, Callable[[], _Answer]]:
        batch = _prepare_some(chunk)
        answered = cache(partial(answer, batch))
        # A chunk of large images is answered by the caller, while the next of them is decoded.
        if len(batch) == len(chunk):
            answered()
        return chunk[len(batch) :], answered

    chunks = _chunks(_each(sources), prepare)
    ahead: deque[tuple[_Chunk, Future[tuple[_Chunk, Callable[[], _Answer]]]]] = deque()
    try:
        while True:
            for chunk in islice(chunks, min(cpu_budget(), MAX_AHEAD) - len(ahead)):
                ahead.append((chunk, pool().submit(work, chunk)))
            if not ahead:
                return
            chunk, future = ahead.popleft()
            # Work that the pool has not started is done here, so a busy pool delays no one.
            rest, answered = work(chunk) if future.cancel() else future.result()
            if rest:
                ahead.appendleft((rest, pool().submit(work, rest)))
            yield answered()
    finally:
        for _, future in ahead:
            future.cancel()


def _each(sources: Source | Iterable[Source]) -> Iterable[Source]:
    if isinstance(sources, np.ndarray):
        return sources if sources.ndim == 4 else [sources]
    if isinstance(sources, bytearray | memoryview):
        return [bytes(sources)]
    if isinstance(sources, bytes | str | os.PathLike | Image.Image | Picture):
        return [sources]
    if isinstance(sources, io.IOBase):
        raise TypeError("An open file is not an image. Give its path, or its bytes.")
    return sources


def _chunks(sources: Iterable[Source], prepare: Callable[[Source], Windows]) -> Iterator[_Chunk]:
    """The work of preparing each image, in lists that hold only so many images and so many bytes."""
    chunk: _Chunk = []
    held = 0
    for number, source in enumerate(sources):
        # A generator may refill its array, or close its Pillow image, as soon as the next is asked for.
        if isinstance(source, np.ndarray) and isinstance(sources, Iterator):
            source = source.copy()
        work = cache(partial(_prepare_one, number, source, prepare))
        if isinstance(source, Image.Image | np.ndarray | Picture):
            held += _size(work())
        elif isinstance(source, Sized) and not isinstance(source, str):
            held += len(source)
        chunk.append(work)
        if len(chunk) == BATCH_IMAGES or held >= BATCH_BYTES:
            yield chunk
            chunk, held = [], 0
    if chunk:
        yield chunk


def _prepare_some(chunk: _Chunk) -> _Batch:
    batch: _Batch = []
    held = 0
    for work in chunk:
        batch.append(work())
        if (held := held + _size(batch[-1])) >= BATCH_BYTES:
            break
    return batch


def _prepare_one(number: int, source: Source, prepare: Callable[[Source], Windows]) -> Prepared | Result:
    try:
        return Prepared(number, source_name(source), prepare(source))
    except InputError as error:
        return failed(number, source_name(source), error)


def _size(item: Prepared | Result) -> int:
    return item.windows.pixels.nbytes if isinstance(item, Prepared) else 0


def source_name(source: Source) -> str | None:
    if not isinstance(source, str | os.PathLike):
        return None
    # A name need not be valid UTF-8, and JSON must be.
    return os.fsencode(source).decode(errors="backslashreplace")


def tile_batches(images: Sequence[Windows]) -> Iterator[Pixels]:
    """Every window of these images, in order, a batch at a time."""
    size = max(1, BATCH_BYTES // (3 * images[0].tile_size ** 2))
    parts: list[Pixels] = []
    room = size
    for windows in images:
        start = 0
        while start < len(windows):
            parts.append(windows.tiles(start, start + room))
            start, room = start + len(parts[-1]), room - len(parts[-1])
            if not room:
                yield np.concatenate(parts)
                parts, room = [], size
    if parts:
        yield np.concatenate(parts)
