"""The loaded versions: which one each ref is served by, hot swaps, and room for others on demand."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from histovote.errors import HistovoteError, ModelError, NotFoundError
from histovote.model.model import Model
from histovote.registry import Version
from histovote.service.model_loader import ModelLoader, Target
from histovote.service.monitoring.logs import log, traceback_fields
from histovote.service.monitoring.metrics import Metrics
from histovote.service.process.allocator import release_free_memory
from histovote.service.settings import MB


@dataclass(eq=False)
class _Entry:
    target: Target
    model: Model
    size: int
    users: int = 0
    last_used: float = field(default_factory=time.monotonic)
    closed: asyncio.Event = field(default_factory=asyncio.Event)


class ModelCache:
    """Used from the event loop alone. A version closes once no ref points to it and no request is using it."""

    def __init__(self, loader: ModelLoader, default_ref: str, max_bytes: int, metrics: Metrics) -> None:
        """Load the default model, or raise why it can't be."""
        self.default_ref = default_ref
        self.stale: dict[str, str] = {}
        """Why each ref that lags behind the registry does so."""
        self._loader = loader
        self._max_bytes = max_bytes
        self._metrics = metrics
        self._loading = asyncio.Lock()
        self._open: list[_Entry] = []
        target = loader.find(default_ref)
        size = loader.measure(target.version)
        self._refs = {default_ref: self._admit(target, loader.open(target.version), size)}
        metrics.stale.set_function(lambda: len(self.stale))

    @property
    def default(self) -> Model:
        return self._refs[self.default_ref].model

    def serving(self) -> dict[str, Version]:
        """The version behind each ref that has been asked for, and is still loaded."""
        return {ref: entry.target.version for ref, entry in self._refs.items()}

    @asynccontextmanager
    async def use(self, ref: str) -> AsyncIterator[Model]:
        """The model for a ref, loaded if need be. It stays open for the block, whatever the registry does."""
        if ref not in self._refs:
            await self._point(ref, await asyncio.to_thread(self._loader.find, ref))
        entry = self._refs[ref]
        entry.users += 1
        entry.last_used = time.monotonic()
        try:
            yield entry.model
        finally:
            entry.users -= 1
            self._close_if_unused(entry)

    async def follow(self, seconds: float) -> None:
        """Keep every ref in step with the registry, for ever."""
        while True:
            await asyncio.sleep(seconds)
            for ref in list(self._refs):
                try:
                    await self._refresh(ref)
                    self.stale.pop(ref, None)
                except Exception as error:
                    self._keep_old(ref, error)

    async def _refresh(self, ref: str) -> None:
        try:
            target = await asyncio.to_thread(self._loader.find, ref)
        except NotFoundError:
            if ref == self.default_ref or not await asyncio.to_thread(self._loader.is_withdrawn, ref):
                raise
            self._forget(ref)
            return
        if ref in self._refs and target != self._refs[ref].target:
            await self._point(ref, target)
            log("model_swapped", ref=ref, model=str(target.version))

    def _keep_old(self, ref: str, error: Exception) -> None:
        foreseen = isinstance(error, HistovoteError)
        message = str(error) if foreseen else f"Following the registry failed with {type(error).__name__}."
        if ref in self._refs and self.stale.get(ref) != message:
            self.stale[ref] = message
            model = str(self._refs[ref].target.version)
            log(
                "model_kept",
                logging.ERROR,
                ref=ref,
                model=model,
                message=message,
                **{} if foreseen else traceback_fields(error),
            )

    async def _point(self, ref: str, target: Target) -> None:
        """Make a ref serve a target. The old version answers until the new one is warm."""
        entry = self._find(target)
        if entry is None:
            size = await asyncio.to_thread(self._loader.measure, target.version)
            async with self._loading:
                entry = self._find(target)
                if entry is None:
                    await self._make_room(ref, target.version, size)
                    entry = self._admit(target, await asyncio.to_thread(self._loader.open, target.version), size)
        old, self._refs[ref] = self._refs.get(ref), entry
        if old:
            self._close_if_unused(old)

    async def _make_room(self, ref: str, version: Version, size: int) -> None:
        # The version that is being replaced is not counted: it closes as soon as its requests end.
        default, outgoing = self._refs[self.default_ref], self._refs.get(ref)
        room = self._max_bytes - size
        if ref != self.default_ref:
            room -= default.size
            if room < 0:
                raise ModelError(
                    "no_room",
                    f"{version} needs about {size // MB:,} MB, which doesn't fit beside the default model in "
                    f"{self._max_bytes // MB:,} MB. Raise --model-memory-mb.",
                )
        others = [each for each in self._open if each not in (default, outgoing)]
        others.sort(key=lambda each: (each.users > 0, each.last_used))
        while others and sum(each.size for each in others) > room:
            evicted = others.pop(0)
            if evicted is not self._refs[self.default_ref]:
                for name in [name for name, each in self._refs.items() if each is evicted]:
                    self._forget(name)
                await evicted.closed.wait()

    def _find(self, target: Target) -> _Entry | None:
        return next((each for each in self._refs.values() if each.target == target), None)

    def _admit(self, target: Target, model: Model, size: int) -> _Entry:
        self._open.append(entry := _Entry(target, model, size))
        self._publish_sizes()
        return entry

    def _forget(self, ref: str) -> None:
        self.stale.pop(ref, None)
        if entry := self._refs.pop(ref, None):
            self._close_if_unused(entry)

    def _close_if_unused(self, entry: _Entry) -> None:
        if not entry.users and entry not in self._refs.values():
            self._open.remove(entry)
            entry.model.close()
            release_free_memory()
            entry.closed.set()
            self._publish_sizes()
            log("model_unloaded", model=str(entry.target.version))

    def _publish_sizes(self) -> None:
        self._metrics.loaded.clear()
        for each in self._open:
            self._metrics.loaded.labels(each.target.version.name, each.target.version.number).inc(each.size)
