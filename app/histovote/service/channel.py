"""What passes between the main process and a worker: calls, and batches of tiles. No other has its sockets."""

import asyncio
import logging
import mmap
import os
import pickle
import socket
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

import numpy as np

from histovote.arrays import Pixels
from histovote.errors import HistovoteError
from histovote.names import Device
from histovote.runtime.cpu import USUAL, Outputs
from histovote.runtime.engine import Engine
from histovote.runtime.pipeline import pipeline
from histovote.runtime.tables import join
from histovote.runtime.work import BatchSizer, Queue, Stage, TileRange
from histovote.service.monitoring import log, traceback_fields
from histovote.service.settings import MB

_LENGTH_BYTES = 8
_LINK_BYTES = 256 * MB
"""Only the pages that a batch has used take memory."""


class Channel:
    """Each side calls the other's handlers by name. Calls and replies take effect in the order of sending."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def call(self, name: str, *arguments: object) -> asyncio.Future[Any]:
        """The call is made whether or not its reply is awaited. None comes once the other process has ended."""
        reply = asyncio.get_running_loop().create_future()
        self._replies[id(reply)] = reply
        self._send(name, id(reply), arguments)
        return reply

    async def serve(self, *handlers: Callable[..., Coroutine[Any, Any, object]]) -> None:
        """Answer calls until the other process ends."""
        by_name = {handler.__name__: handler for handler in handlers}
        with suppress(EOFError, ConnectionError):
            while True:
                length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
                name, number, content = pickle.loads(await self._reader.readexactly(length))
                if name:
                    self.start(self._answer(number, by_name[name](*content)))
                elif not (reply := self._replies.pop(number)).cancelled():
                    reply.set_exception(content) if isinstance(content, Exception) else reply.set_result(content)
        self._writer.close()

    def start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """A task that is held until it ends, since the event loop holds none."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _answer(self, number: int, work: Coroutine[Any, Any, object]) -> None:
        try:
            self._send(None, number, await work)
        except Exception as error:
            self._send(None, number, _portable(error))

    def _send(self, name: str | None, number: int, content: object) -> None:
        """A call with its arguments, or with no name a reply with its outcome."""
        if not self._writer.is_closing():
            data = pickle.dumps((name, number, content))
            self._writer.write(len(data).to_bytes(_LENGTH_BYTES) + data)


def _portable(error: Exception) -> Exception:
    """An error that can be pickled."""
    return error if isinstance(error, HistovoteError) else RuntimeError(type(error).__name__)


def shared_memory(size: int) -> int:
    """The descriptor of zeroed memory that a child process can map. It is no file on any disk."""
    descriptor = os.memfd_create("histovote")
    os.ftruncate(descriptor, size)
    return descriptor


class Link:
    """One end of the way for one batch at a time: tiles go through shared memory, and outputs by socket."""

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

    def serve(self, engine_of: Callable[[int], Engine]) -> None:
        """On a thread of the main process, run a worker's batches until it ends."""
        with suppress(EOFError, OSError), self.connection:
            while True:
                self.connection.send(self._run(engine_of, *self.connection.recv()))

    def _run(self, engine_of: Callable[[int], Engine], number: int, shape: Sequence[int], *wanted: Any) -> object:
        tiles = np.ndarray(shape, np.uint8, self.memory)
        try:
            if (engine := engine_of(number)).device == "cpu":
                return engine.run(tiles, *wanted)
            # A GPU is far quicker on large batches, and the pipeline joins those that wait.
            stage = Stage(lambda batch: tuple(engine.run(batch, *wanted)), _gpu_sizer(number, *wanted))
            whole = [(None, TileRange(lambda start, stop: tiles[start:stop], 0, len(tiles)))]
            return pipeline().submit(Queue(stage, None, lambda _, rows: [rows]), whole).result().only()
        except Exception as error:
            # An engine is never told a file's name, so its message can be logged.
            log("engine_failed", logging.ERROR, message=str(error)[:500], **traceback_fields(error))
            return _portable(error)


@lru_cache(maxsize=256)
def _gpu_sizer(*work: object) -> BatchSizer:
    """The same one for the same work, so that such batches are joined."""
    return BatchSizer("cuda")


FREE_LINKS: SimpleQueue[Link] = SimpleQueue()
"""In a worker, one for each of its threads."""


@dataclass(frozen=True)
class RemoteEngine:
    """The Engine in a worker, for the entry of this number."""

    number: int
    device: Device

    def run(self, tiles: Pixels, graphs: Sequence[int] | None = None, outputs: Sequence[str] = USUAL) -> list[Outputs]:
        if tiles.nbytes > _LINK_BYTES and len(tiles) > 1:
            return list(join([tuple(self.run(half, graphs, outputs)) for half in np.array_split(tiles, 2)]))
        link = FREE_LINKS.get()
        try:
            np.ndarray(tiles.shape, np.uint8, link.memory)[:] = tiles
            link.connection.send((self.number, tiles.shape, None if graphs is None else tuple(graphs), tuple(outputs)))
            reply: Sequence[Outputs] | Exception = link.connection.recv()
        finally:
            FREE_LINKS.put(link)
        if isinstance(reply, Exception):
            raise reply
        return list(reply)
