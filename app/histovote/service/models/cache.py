"""Loading versions on demand and within a memory limit, swapping them when an alias moves, and testing the device."""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any

from histovote.errors import HistovoteError, ModelError, NotFoundError
from histovote.model.integrity import self_test
from histovote.service.models.loaded import Entry, LoadedModels
from histovote.service.models.loader import Key, ModelLoader, Sizes, Target
from histovote.service.models.registry import ServedRegistry
from histovote.service.monitoring.logs import log, traceback_fields
from histovote.service.monitoring.metrics import Metrics
from histovote.service.process.allocator import release_free_memory
from histovote.service.settings import MB, Settings

_GPU_CHECK_SECONDS = 10
_HUNG_SECONDS = 60


class ModelCache(LoadedModels):
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        """Load the default model, or raise why it can't be."""
        super().__init__(settings.ref)
        self.on_change: Callable[[], None] = lambda: None
        """Called when `entries()`, `default_ref`, `stale` or `fault` has changed."""
        self._settings = settings
        self._metrics = metrics
        self._registry = ServedRegistry(settings)
        self._loader = ModelLoader(self._registry, settings.device, metrics)
        self._numbers = itertools.count()
        self._loading = asyncio.Lock()
        self._closed = asyncio.Event()
        self._needs_self_test = False
        self._promotion_error = ""
        metrics.stale.set_function(lambda: len(self.stale))
        if promoted := self._registry.promoted():
            # The service must start even so, or the promotion could not be taken back.
            with suppress(HistovoteError):
                self._load_default(promoted)
                return
        self._load_default(settings.ref)

    def _load_default(self, ref: str) -> None:
        target = self._loader.find(ref)
        sizes = self._loader.measure(target)
        self._refs[ref], self.default_ref = self._add(target, self._loader.open(target), sizes), ref

    def entries(self) -> dict[Key, Entry]:
        return self._refs

    def request_self_test(self) -> None:
        self._needs_self_test = True

    async def load(self, ref: Key) -> None:
        await self._entry(ref)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(self._follow_registry()), asyncio.create_task(self._watch_device())]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()

    async def _entry(self, ref: Key) -> Entry:
        if ref not in self._refs:
            await self._point(ref, await asyncio.to_thread(self._loader.find, ref))
        return self._refs[ref]

    async def _follow_registry(self) -> None:
        while True:
            await asyncio.sleep(self._settings.poll_interval)
            if self._settings.workspace:
                await self._follow_promotion()
            for ref in list(self._refs):
                try:
                    await self._refresh(ref)
                except Exception as error:
                    self._keep_old(ref, error)

    async def _follow_promotion(self) -> None:
        try:
            if (ref := await asyncio.to_thread(self._registry.promoted) or self._settings.ref) != self.default_ref:
                await self._entry(ref)
                self.default_ref, self._promotion_error = ref, ""
                self.on_change()
        except Exception as error:
            if self._promotion_error != (message := str(error)):
                self._promotion_error = message
                log("promotion_failed", logging.ERROR, model=self.default_ref, message=message)

    async def _refresh(self, ref: Key) -> None:
        try:
            target = await asyncio.to_thread(self._loader.find, ref)
        except NotFoundError:
            if ref == self.default_ref or not await asyncio.to_thread(self._loader.is_withdrawn, ref):
                raise
            self._forget(ref)
            return
        if ref in self._refs and target != self._refs[ref].target:
            await self._point(ref, target)
            log("model_swapped", ref=str(ref), model=target.title)
        if self.stale.pop(str(ref), None):
            self.on_change()

    def _keep_old(self, ref: Key, error: Exception) -> None:
        foreseen = isinstance(error, HistovoteError)
        message = str(error) if foreseen else f"Following the registry failed with {type(error).__name__}."
        if ref in self._refs and self.stale.get(str(ref)) != message:
            self.stale[str(ref)] = message
            self.on_change()
            details = {} if foreseen else traceback_fields(error)
            log(
                "model_kept",
                logging.ERROR,
                ref=str(ref),
                model=self._refs[ref].target.title,
                message=message,
                **details,
            )

    async def _point(self, ref: Key, target: Target) -> None:
        """Make a ref serve a target. The old version answers until the new one is warm."""
        entry = self._find(target)
        if entry is None:
            sizes = await asyncio.to_thread(self._loader.measure, target)
            async with self._loading:
                entry = self._find(target)
                if entry is None:
                    await self._make_room(ref, target, sizes)
                    entry = self._add(target, await asyncio.to_thread(self._loader.open, target), sizes)
        old, self._refs[ref] = self._refs.get(ref), entry
        self.on_change()
        if old:
            self._close_if_unused(old)

    async def _make_room(self, ref: Key, target: Target, sizes: Sizes) -> None:
        # The version that is being replaced is not counted: it closes as soon as its requests end.
        default, outgoing = self._refs[self.default_ref], self._refs.get(ref)
        limit, kept = self._settings.model_memory_mb * MB, sizes
        if ref != self.default_ref and _total([kept := sizes | default.sizes]) > limit:
            raise ModelError(
                "no_room",
                f"{target.title} needs about {_total([sizes]) // MB:,} MB, which doesn't fit beside the default model "
                f"in {limit // MB:,} MB. Raise --model-memory-mb.",
            )
        others = [each for each in self._entries.values() if each not in (default, outgoing)]
        others.sort(key=lambda each: (each.users > 0, each.last_used))
        while others and _total([kept, *(each.sizes for each in others)]) > limit:
            evicted = others.pop(0)
            if evicted is not self._refs[self.default_ref]:
                for name in [name for name, each in self._refs.items() if each is evicted]:
                    self._forget(name)
                while evicted.number in self._entries:
                    self._closed.clear()
                    await self._closed.wait()

    def _find(self, target: Target) -> Entry | None:
        return next((each for each in self._refs.values() if each.target == target), None)

    def _add(self, target: Target, model: Any, sizes: Sizes) -> Entry:
        entry = Entry(next(self._numbers), target, model, sizes)
        self._entries[entry.number] = entry
        self._publish_sizes()
        return entry

    def _forget(self, ref: Key) -> None:
        self.stale.pop(str(ref), None)
        if entry := self._refs.pop(ref, None):
            self.on_change()
            self._close_if_unused(entry)

    def _close(self, entry: Entry) -> None:
        entry.model.close()
        release_free_memory()
        self._closed.set()
        self._publish_sizes()
        log("model_unloaded", model=entry.target.title)

    def _publish_sizes(self) -> None:
        self._metrics.loaded.clear()
        for entry in self._entries.values():
            name, _, version = entry.target.title.partition("@")
            self._metrics.loaded.labels(name, version).inc(_total([entry.sizes]))

    async def _watch_device(self) -> None:
        """Test the default model after any fault, while it fails, and now and then on a GPU, which can go when idle."""
        checked = time.monotonic()
        while True:
            await asyncio.sleep(0.25)
            due = self.default.device == "cuda" and time.monotonic() - checked > _GPU_CHECK_SECONDS
            if due or self.fault or self._needs_self_test:
                self._needs_self_test = False
                await self._test_device()
                checked = time.monotonic()

    async def _test_device(self) -> None:
        async with self.use(self.default_ref) as model:
            test = asyncio.get_running_loop().run_in_executor(None, self_test, model.engine, model.card)
            if not (await asyncio.wait([test], timeout=_HUNG_SECONDS))[0]:
                self._set_fault(f"The {model.device} device does not answer.")
            try:
                await test
            except Exception as error:
                self._set_fault(f"The model fails its self-test on the {model.device} device.", cause=str(error)[:500])
            else:
                self._set_fault(None)

    def _set_fault(self, fault: str | None, **details: str) -> None:
        if fault != self.fault:
            log("device_lost", logging.ERROR, message=fault, **details) if fault else log("device_recovered")
            self.fault = fault
            self.on_change()


def _total(all_sizes: Iterable[Sizes]) -> int:
    """What several models share, such as an encoder, counts once."""
    return sum({part: size for sizes in all_sizes for part, size in sizes.items()}.values())
