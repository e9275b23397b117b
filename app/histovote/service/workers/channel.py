"""Calls between the main process and one worker, over a pair of sockets that no other process holds."""

import asyncio
import itertools
import pickle
import socket
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from typing import Any, Self

from histovote.errors import HistovoteError

_LENGTH_BYTES = 8


class Channel:
    """Each side calls the other's handlers by name. Messages are handled in the order in which they were sent."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._numbers = itertools.count()
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @classmethod
    async def open(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_connection(sock=end))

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
            outcome = portable(error)
        self._send(None, number, outcome)

    def _resolve(self, number: Any, outcome: object) -> None:
        if (reply := self._replies.get(number)) and not reply.done():
            reply.set_exception(outcome) if isinstance(outcome, Exception) else reply.set_result(outcome)

    def _send(self, *message: object) -> None:
        if not self._writer.is_closing():
            data = pickle.dumps(message)
            self._writer.write(len(data).to_bytes(_LENGTH_BYTES) + data)


def portable(error: Exception) -> Exception:
    """An error that can be pickled."""
    return error if isinstance(error, HistovoteError) else RuntimeError(type(error).__name__)
