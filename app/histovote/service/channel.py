"""What passes between the main process and a worker: calls, and batches of tiles. No other has its sockets."""

import asyncio
import itertools
import logging
import mmap
import os
import pickle
import socket
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from concurrent.futures import Future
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
from histovote.runtime.threads import pool
from histovote.runtime.work import BatchSizer, Queue, Stage, Submission, TileRange
from histovote.service.monitoring import log, traceback_fields
from histovote.service.settings import MB

_LENGTH_BYTES = 8


class Channel:
    """Each side calls the other's handlers by name. Messages are handled in the order in which they were sent."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._numbers = itertools.count()
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def notify(self, name: str, *arguments: object) -> None:
        """Call a plain function on the other side, and don't wait."""
        self._send(name, None, arguments)

    async def call(self, name: str, *arguments: object) -> Any:
        """Call a coroutine function on the other side."""
        number = next(self._numbers)
        reply = self._replies[number] = asyncio.get_running_loop().create_future()
        self._send(name, number, arguments)
        try:
            return await reply
        finally:
            del self._replies[number]

    async def receive(self) -> tuple[str | None, int | None, Any]:
        """The next message: a handler's name (None in a reply), a call's number, and the arguments or the outcome."""
        length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
        return pickle.loads(await self._reader.readexactly(length))  # type: ignore[no-any-return]

    async def serve(self, handlers: Iterable[Callable[..., Any]]) -> None:
        """Handle messages until the other process ends."""
        by_name = {handler.__name__: handler for handler in handlers}
        with suppress(EOFError, ConnectionError):
            while True:
                name, number, content = await self.receive()
                if name is None:
                    self._resolve(number, content)
                    await asyncio.sleep(0)  # The caller resumes before any later message is handled.
                elif number is None:
                    by_name[name](*content)
                else:
                    self.start(self._answer(number, by_name[name](*content)))
        self._writer.close()
        for number in self._replies:
            self._resolve(number, ConnectionResetError())

    def start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """A task that is held until it ends, since the event loop holds none."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _answer(self, number: int, work: Awaitable[object]) -> None:
        try:
            outcome = await work
        except Exception as error:
            outcome = _portable(error)
        self._send(None, number, outcome)

    def _resolve(self, number: Any, outcome: object) -> None:
        if (reply := self._replies.get(number)) and not reply.done():
            reply.set_exception(outcome) if isinstance(outcome, Exception) else reply.set_result(outcome)

    def _send(self, *message: object) -> None:
        if not self._writer.is_closing():
            data = pickle.dumps(message)
            self._writer.write(len(data).to_bytes(_LENGTH_BYTES) + data)


def _portable(error: Exception) -> Exception:
    """An error that can be pickled."""
    return error if isinstance(error, HistovoteError) else RuntimeError(type(error).__name__)


_LINK_BYTES = 256 * MB
"""Only the pages that a batch has used take memory."""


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
            answer = _portable(error)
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
