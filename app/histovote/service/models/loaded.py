"""The loaded models, as requests use them. Used from the event loop alone."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from histovote.embedding.embedder import Embedder
from histovote.model.model import Model
from histovote.registry import Version
from histovote.service.models.loader import EncoderName, Key, Sizes, Target


@dataclass(eq=False)
class Entry:
    """A loaded version or encoder."""

    number: int
    target: Target
    model: Any
    sizes: Sizes
    users: int = 0
    last_used: float = field(default_factory=time.monotonic)


class LoadedModels(ABC):
    """An entry is closed once no ref points to it and nothing is using it."""

    def __init__(self, default_ref: str) -> None:
        self.default_ref = default_ref
        self.stale: dict[str, str] = {}
        """Why each ref that lags behind the registry does so."""
        self.fault: str | None = None
        """Why the default model fails its self-test, while it does."""
        self._refs: dict[Key, Entry] = {}
        self._entries: dict[int, Entry] = {}

    @property
    def default(self) -> Model:
        model: Model = self._refs[self.default_ref].model
        return model

    def serving(self) -> dict[str, Version]:
        """The version behind each ref that has been asked for, and is still loaded."""
        sources = {ref: entry.target.source for ref, entry in self._refs.items()}
        return {str(ref): source for ref, source in sources.items() if isinstance(source, Version)}

    def use(self, ref: str) -> AbstractAsyncContextManager[Model]:
        """The model for a ref, loaded if need be. It stays open for the block, whatever the registry does."""
        return self._use(ref)

    def use_encoder(self, name: str) -> AbstractAsyncContextManager[Embedder]:
        return self._use(EncoderName(name))

    @asynccontextmanager
    async def _use(self, ref: Key) -> AsyncIterator[Any]:
        entry = await self._entry(ref)
        entry.users += 1
        entry.last_used = time.monotonic()
        try:
            yield entry.model
        finally:
            self.release(entry)

    def release(self, entry: Entry) -> None:
        entry.users -= 1
        self._close_if_unused(entry)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Do any work that goes on between requests, for the block."""
        yield

    @abstractmethod
    def request_self_test(self) -> None:
        """Have the device tested, since inference has failed."""

    @abstractmethod
    async def _entry(self, ref: Key) -> Entry: ...

    @abstractmethod
    def _close(self, entry: Entry) -> None: ...

    def _close_if_unused(self, entry: Entry) -> None:
        if not entry.users and entry not in self._refs.values():
            del self._entries[entry.number]
            self._close(entry)
