"""A worker's batches of tiles, run by the main process. Tiles go through shared memory, and outputs by socket."""

import asyncio
import logging
import mmap
import os
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from histovote.arrays import Pixels
from histovote.names import Device
from histovote.runtime.cpu import Outputs
from histovote.runtime.engine import Engine
from histovote.runtime.threads import pool
from histovote.runtime.work import MAX_BATCH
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
        self._memory = mmap.mmap(memory, 0)
        os.close(memory)

    @classmethod
    def create(cls) -> tuple["Link", tuple[int, int]]:
        """The main process's end, and the descriptors for the worker's."""
        ours, theirs = socket.socketpair()
        memory = shared_memory(_LINK_BYTES)
        return cls(ours.detach(), os.dup(memory)), (theirs.detach(), memory)

    def tiles(self, shape: tuple[int, ...]) -> Pixels:
        return np.ndarray(shape, np.uint8, self._memory)


class RemoteEngine:
    """The Engine in a worker."""

    def __init__(self, links: SimpleQueue[Link], number: int, device: Device) -> None:
        self.device = device
        self._links = links
        self._number = number

    def run(
        self,
        tiles: Pixels,
        graphs: Sequence[int] | None = None,
        outputs: Sequence[str] = ("probabilities", "features"),
    ) -> list[Outputs]:
        if tiles.nbytes > _LINK_BYTES and len(tiles) > 1:
            halves = [self.run(half, graphs, outputs) for half in np.array_split(tiles, 2)]
            return [{name: np.concatenate([a[name], b[name]]) for name in a} for a, b in zip(*halves, strict=True)]
        link = self._links.get()
        try:
            link.tiles(tiles.shape)[:] = tiles
            link.connection.send((self._number, tiles.shape, None if graphs is None else tuple(graphs), tuple(outputs)))
            reply: list[Outputs] | Exception = link.connection.recv()
        finally:
            self._links.put(link)
        if isinstance(reply, Exception):
            raise reply
        return reply

    def warm(self) -> None:
        """The main process has done this."""


class _Work(NamedTuple):
    """What batches must agree on, to run as one."""

    engine: Engine
    graphs: tuple[int, ...] | None
    outputs: tuple[str, ...]


class _Batch(NamedTuple):
    work: _Work
    tiles: Pixels
    link: Link


class EngineServer:
    """Runs the workers' batches. Those that wait for a GPU are joined, since it is far quicker on large ones."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: list[_Batch] = []
        # One batch is on the GPU while the next is put together.
        self._gpu_threads = ThreadPoolExecutor(2, "histovote-batches")

    def receive(self, link: Link, engine_of: Callable[[int], Engine]) -> None:
        """Take the batch that a link has announced."""
        try:
            number, shape, graphs, outputs = link.connection.recv()
            batch = _Batch(_Work(engine_of(number), graphs, outputs), link.tiles(shape), link)
        except (EOFError, OSError):
            asyncio.get_running_loop().remove_reader(link.connection)
            return
        if batch.work.engine.device == "cpu":
            pool().submit(_run, [batch])
        else:
            with self._lock:
                self._waiting.append(batch)
            self._gpu_threads.submit(self._run_joined)

    def _run_joined(self) -> None:
        taken: list[_Batch] = []
        with self._lock:
            others, room = [], MAX_BATCH
            for batch in self._waiting:
                if not taken or (batch.work == taken[0].work and len(batch.tiles) <= room):
                    taken.append(batch)
                    room -= len(batch.tiles)
                else:
                    others.append(batch)
            self._waiting = others
        if taken:
            _run(taken)


def _run(batches: list[_Batch]) -> None:
    engine, graphs, outputs = batches[0].work
    tiles = batches[0].tiles if len(batches) == 1 else np.concatenate([batch.tiles for batch in batches])
    replies: list[list[Outputs] | Exception] = []
    try:
        found, stop = engine.run(tiles, graphs, outputs), 0
        for batch in batches:
            rows = slice(stop, stop := stop + len(batch.tiles))
            replies.append([{name: values[rows] for name, values in each.items()} for each in found])
    except Exception as error:
        # An engine is never told a file's name, so its message can be logged.
        log("engine_failed", logging.ERROR, message=str(error)[:500], **traceback_fields(error))
        replies = [portable(error)] * len(batches)
    for batch, reply in zip(batches, replies, strict=True):
        with suppress(OSError):  # The worker has died.
            batch.link.connection.send(reply)
