"""Feeding a model from any number of images, in bounded memory, with decoding done ahead of it."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from itertools import islice

import numpy as np
from PIL import Image

from histovote.arrays import Pixels
from histovote.errors import InputError
from histovote.imaging.decode import Source
from histovote.imaging.windows import Windows
from histovote.model.describe import Prepared
from histovote.model.results import Result, failed
from histovote.model.threads import cpu_budget, pool

BATCH_IMAGES = 64
BATCH_BYTES = 16 * 2**20
"""A batch ends once its pixels pass this, so a folder of large regions is held a few at a time."""

MAX_AHEAD = 4

_Numbered = list[tuple[int, Source]]
_Batch = list[Prepared | Result]


def prepare_ahead(sources: Source | Iterable[Source], prepare: Callable[[Source], Windows]) -> Iterator[_Batch]:
    """Batches of prepared images, in order, with a failed result for each that can't be used."""
    numbered = enumerate(_each(sources))
    ahead: deque[tuple[_Numbered, Future[_Batch]]] = deque()
    try:
        while True:
            while len(ahead) < min(cpu_budget(), MAX_AHEAD) and (chunk := list(islice(numbered, BATCH_IMAGES))):
                ahead.append((chunk, pool().submit(_prepare_some, chunk, prepare)))
            if not ahead:
                return
            chunk, future = ahead.popleft()
            # Work that the pool has not started is done here, so a busy pool delays no one.
            batch = _prepare_some(chunk, prepare) if future.cancel() else future.result()
            if rest := chunk[len(batch) :]:
                ahead.appendleft((rest, pool().submit(_prepare_some, rest, prepare)))
            yield batch
    finally:
        for _, future in ahead:
            future.cancel()


def _each(sources: Source | Iterable[Source]) -> Iterable[Source]:
    if isinstance(sources, np.ndarray):
        return sources if sources.ndim == 4 else [sources]
    return [sources] if isinstance(sources, bytes | str | os.PathLike | Image.Image) else sources


def _prepare_some(chunk: _Numbered, prepare: Callable[[Source], Windows]) -> _Batch:
    batch: _Batch = []
    held = 0
    for number, source in chunk:
        try:
            windows = prepare(source)
        except InputError as error:
            batch.append(failed(number, _name(source), error))
            continue
        batch.append(Prepared(number, _name(source), windows))
        held += windows.pixels.nbytes
        if held >= BATCH_BYTES:
            break
    return batch


def _name(source: Source) -> str | None:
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
