"""A worker's copy of the main process's model cache. Its models hold no network."""

import asyncio
import io
import pickle
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from histovote.runtime.engine import Engine
from histovote.service.models.loaded import Entry, LoadedModels
from histovote.service.models.loader import Key
from histovote.service.workers.channel import Channel
from histovote.service.workers.engines import Link, RemoteEngine


@dataclass(frozen=True)
class Update:
    """The whole state of the main process's cache, which a worker is sent after each change."""

    number: int
    refs: dict[Key, int]
    """The number of the entry that serves each."""
    new_entries: list[bytes]
    """Those that this worker has not been sent before."""
    stale: dict[str, str]
    fault: str | None
    default_ref: str


def pickle_entry(entry: Entry) -> bytes:
    """All of an entry but its engine."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> object:
            return (entry.number, entry.model.device) if value is entry.model.engine else None

    Pickler(file := io.BytesIO()).dump(Entry(entry.number, entry.target, entry.model, {}))
    return file.getvalue()


class RemoteModels(LoadedModels):
    """The main process keeps each entry that it has sent here open, until this releases it."""

    def __init__(self, default_ref: str, channel: Channel, links: SimpleQueue[Link], latest: memoryview) -> None:
        """`latest[0]` is the number of the last update that the main process has sent."""
        super().__init__(default_ref)
        self._channel = channel
        self._links = links
        self._latest = latest
        self._applied = -1
        self._updated = asyncio.Event()

    def update(self, update: Update) -> None:
        self._entries |= {entry.number: entry for entry in map(self._unpickle, update.new_entries)}
        self._refs = {ref: self._entries[number] for ref, number in update.refs.items()}
        self.stale, self.fault, self._applied = update.stale, update.fault, update.number
        self.default_ref = update.default_ref
        for entry in list(self._entries.values()):
            self._close_if_unused(entry)
        self._updated.set()

    def request_self_test(self) -> None:
        self._channel.notify("request_self_test")

    async def _entry(self, ref: Key) -> Entry:
        # Once any worker has answered with a new version, none begins a request on the old one.
        while self._applied < self._latest[0]:
            self._updated.clear()
            await self._updated.wait()
        while ref not in self._refs:
            await self._channel.call("load", ref)
        return self._refs[ref]

    def _close(self, entry: Entry) -> None:
        self._channel.notify("release", entry.number)

    def _unpickle(self, data: bytes) -> Entry:
        links = self._links

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, name: Any) -> Engine:
                return RemoteEngine(links, *name)

        entry: Entry = Unpickler(io.BytesIO(data)).load()
        return entry
