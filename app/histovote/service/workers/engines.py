"""A worker's batches of tiles, run by the main process. Tiles go through shared memory, and outputs by socket."""

import asyncio
import logging
import mmap
import os
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

import numpy as np

from histovote.arrays import Pixels
from histovote.names import Device
from histovote.runtime.cpu import Outputs
from histovote.runtime.engine import Engine
from histovote.runtime.pipeline import pipeline
from histovote.runtime.tables import join
from histovote.runtime.threads import pool
from histovote.runtime.work import BatchSizer, Queue, Stage, Submission, TileRange
from histovote.service.monitoring.logs import log, traceback_fields
from histovote.service.settings import MB
from histovote.service.workers.channel import portable

_LINK_BYTES = 256 * MB
"""Only the pages that a batch has used take memory."""


def shared_memory(size: int) -> int:
    """The descriptor of zeroed memory that a child process can map. It is no file on any disk."""
    descriptor = os.memfd_create("histovote")
    os.ftruncate(descriptor, size)
    return descriptor


class Link:
    """One end of the way for one batch at a time. It takes over both descriptors."""

    def __init__(self, end: int, memory: int) -> None:
        self.connection = Connection(end)
        self.memory = mmap.mmap(memory, 0)
        os.close(memory)

    @classmethod
    def create(cls) -> tuple["Link", tuple[int, int]]:
        """The main process's end, and the descriptors for the worker's."""
        ours, theirs = socket.socketpair()
        memory = shared_memory(_LINK_BYTES)
        return cls(ours.detach(), os.dup(memory)), (theirs.detach(), memory)


FREE_LINKS: SimpleQueue[Link] = SimpleQueue()
"""In a worker, one for each of its threads."""


@dataclass(frozen=True)
class RemoteEngine:
    """The Engine in a worker, for the entry of this number."""

    number: int
    device: Device

    def run(
        self,
        tiles: Pixels,
        graphs: Sequence[int] | None = None,
        outputs: Sequence[str] = ("probabilities", "features"),
    ) -> list[Outputs]:
        if tiles.nbytes > _LINK_BYTES and len(tiles) > 1:
            return list(join([tuple(self.run(half, graphs, outputs)) for half in np.array_split(tiles, 2)]))
        link = FREE_LINKS.get()
        try:
            np.ndarray(tiles.shape, np.uint8, link.memory)[:] = tiles
            link.connection.send((self.number, tiles.shape, None if graphs is None else tuple(graphs), tuple(outputs)))
            reply: tuple[Outputs, ...] | Exception = link.connection.recv()
        finally:
            FREE_LINKS.put(link)
        if isinstance(reply, Exception):
            raise reply
        return list(reply)


def run_batch(link: Link, engine_of: Callable[[int], Engine]) -> None:
    """In the main process, start the batch that a link has announced."""
    try:
        number, shape, graphs, outputs = link.connection.recv()
    except (EOFError, OSError):
        asyncio.get_running_loop().remove_reader(link.connection)
        return
    engine, tiles = engine_of(number), np.ndarray(shape, np.uint8, link.memory)
    stage = Stage(lambda batch: tuple(engine.run(batch, graphs, outputs)), _gpu_sizer(number, graphs, outputs))

    def reply(future: Future[Any]) -> None:
        try:
            answer = future.result() if engine.device == "cpu" else future.result().only()
        except Exception as error:
            # An engine is never told a file's name, so its message can be logged.
            log("engine_failed", logging.ERROR, message=str(error)[:500], **traceback_fields(error))
            answer = portable(error)
        with suppress(OSError):  # The worker has died.
            link.connection.send(answer)

    if engine.device == "cpu":
        pool().submit(stage.run, tiles).add_done_callback(reply)
    else:  # A GPU is far quicker on large batches, and the pipeline joins those that wait.
        whole = [(None, TileRange(lambda start, stop: tiles[start:stop], 0, len(tiles)))]
        pipeline().submit(Submission(Queue(stage), whole, None, lambda _, rows: [rows])).add_done_callback(reply)


@lru_cache(maxsize=256)
def _gpu_sizer(*work: object) -> BatchSizer:
    """The same one for the same work, so that such batches are joined."""
    return BatchSizer("cuda")
