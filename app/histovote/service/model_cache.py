"""Loading models on demand and within a memory limit, swapping them when an alias moves, and testing the device."""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from histovote.embedding.embedder import Embedder
from histovote.errors import HistovoteError, ModelError, NotFoundError
from histovote.model.card import CARD_FILE
from histovote.model.integrity import self_test
from histovote.model.model import Model
from histovote.registry import Version
from histovote.registry.disk import ENCODERS_IN_VERSION
from histovote.registry.encoder import StoredEncoder
from histovote.registry.version import parse_ref
from histovote.service.allocator import release_free_memory
from histovote.service.monitoring import Metrics, log, traceback_fields
from histovote.service.registry import ServedRegistry
from histovote.service.settings import MB, Settings

_RETRY_SECONDS = 30
_GPU_CHECK_SECONDS = 10
_HUNG_SECONDS = 60
_MEMBER_BYTES = 16 * MB
_BYTES_PER_STORED_BYTE = 3
_BYTES_PER_ENCODER_BYTE = 1.5
"""Less, since only one of an encoder's stored precisions is loaded."""


class EncoderName(NamedTuple):
    name: str

    def __str__(self) -> str:
        return f"encoder {self.name}"


Key = str | EncoderName
"""A model's ref, or an encoder's name."""
Sizes = dict[str, int]
"""The bytes of memory that each part of a model is expected to need. A part that models share has one name."""


@dataclass(frozen=True)
class Target:
    """What a ref points to."""

    title: str
    stamp: int | str
    """When the card was written, or an encoder's digest. It tells apart two of one title, if a registry is remade."""
    source: Version | StoredEncoder = field(compare=False)


@dataclass(eq=False)
class Entry:
    """A loaded version or encoder."""

    number: int
    target: Target
    model: Any
    sizes: Sizes
    users: int = 0
    last_used: float = field(default_factory=time.monotonic)


class ModelCache:
    """An entry is closed once no ref points to it and nothing is using it.

    It is used from the event loop alone, which leaves all that reads the disk to other threads.
    """

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self.default_ref, self.registry = settings.ref, ServedRegistry(settings)
        self.refs: dict[Key, Entry] = {}
        self.stale: dict[str, str] = {}
        """Why each ref that lags behind the registry does so."""
        self.fault: str | None = None
        """Why the default model fails its self-test, while it does."""
        self.on_change: Callable[[], None] = lambda: None
        """Called when one of these has changed."""
        self._settings, self._metrics = settings, metrics
        self._entries: dict[int, Entry] = {}
        self._refused: dict[Target, tuple[object, float, HistovoteError]] = {}
        self._numbers, self._loading, self._promoting = itertools.count(), asyncio.Lock(), asyncio.Lock()
        self._needs_self_test = False

    @property
    def default(self) -> Model:
        model: Model = self.refs[self.default_ref].model
        return model

    def serving(self) -> dict[str, Version]:
        """The version behind each ref that has been asked for, and is still loaded."""
        sources = {ref: entry.target.source for ref, entry in self.refs.items()}
        return {str(ref): source for ref, source in sources.items() if isinstance(source, Version)}

    def load_default(self) -> None:
        """Or raise why it can't be. A broken promotion is passed over, or it could never be taken back."""
        for ref in filter(None, (self.registry.promoted(), self._settings.ref)):
            try:
                sizes = self._measure(target := self._find(ref))
                self.refs[ref], self.default_ref = self._add(target, self._open(target), sizes), ref
                return
            except HistovoteError as error:
                if ref == self._settings.ref:
                    raise
                log("promotion_failed", logging.ERROR, model=ref, message=error.message)

    async def follow_promotion(self) -> None:
        """Make the default what the workspace now says."""
        async with self._promoting:
            await self.load(ref := await asyncio.to_thread(self.registry.promoted) or self._settings.ref)
            self.default_ref = ref
            self.on_change()

    async def load(self, ref: Key) -> None:
        if ref not in self.refs:
            await self._point(ref, await asyncio.to_thread(self._find, ref))

    async def acquire(self, ref: Key) -> Entry:
        """Its Model or Embedder stays open until `release`, whatever else changes."""
        await self.load(ref)
        entry = self.refs[ref]
        entry.users += 1
        entry.last_used = time.monotonic()
        return entry

    def release(self, entry: Entry) -> None:
        entry.users -= 1
        self._close_if_unused(entry)

    async def request_self_test(self) -> None:
        """Have the device tested, since inference has failed."""
        self._needs_self_test = True

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(self._follow_registry()), asyncio.create_task(self._watch_device())]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()

    def _find(self, ref: Key) -> Target:
        if isinstance(ref, EncoderName):
            encoder = self.registry.encoders.get(ref.name)
            return Target(str(ref), encoder.digest, encoder)
        version = self.registry.resolve(ref)
        try:
            return Target(str(version), (version.folder / CARD_FILE).stat().st_mtime_ns, version)
        except OSError as error:
            raise ModelError("bad_card", f"The card of {version} can't be read: {error.strerror}.") from error

    def _is_withdrawn(self, ref: Key) -> bool:
        """Whether a ref that can't be found was removed, as against pointing to a version that has yet to arrive."""
        if isinstance(ref, EncoderName):
            return True
        name, selector = parse_ref(ref)
        try:
            return selector not in self.registry.aliases(name)
        except HistovoteError as error:
            return isinstance(error, NotFoundError)

    def _measure(self, target: Target) -> Sizes:
        """The memory that a target should need. One that was refused lately, and is unchanged, is refused again."""
        source, files = target.source, _list_files(target.source.folder)
        if target in self._refused:
            seen, when, error = self._refused[target]
            if seen == files and time.monotonic() - when < _RETRY_SECONDS:
                raise copy(error)
        if isinstance(source, StoredEncoder):
            stored = {source.record.files[name]: path for name, path in source.paths.items() if path.exists()}
            return {digest: int(path.stat().st_size * _BYTES_PER_ENCODER_BYTE) for digest, path in stored.items()}
        card = source.card()
        sizes = {target.title: len(card.members) * _MEMBER_BYTES}
        for name, size, _ in files:
            if name in card.files and name.startswith(f"{ENCODERS_IN_VERSION}/"):
                sizes[card.files[name]] = int(size * _BYTES_PER_ENCODER_BYTE)
            elif name in card.files and not name.startswith("report/"):
                sizes[target.title] += size * _BYTES_PER_STORED_BYTE
        return sizes

    def _open(self, target: Target) -> Model | Embedder:
        """Check, load and warm a version or an encoder."""
        source, device = target.source, self._settings.device
        files, started = _list_files(source.folder), time.monotonic()
        try:
            model = source.open(device) if isinstance(source, Version) else Embedder(source, device)
            if model.engine:
                model.engine.warm()
        except HistovoteError as error:
            self._refused[target] = files, time.monotonic(), copy(error)
            self._metrics.loads.labels("refused").inc()
            log("model_refused", logging.ERROR, model=target.title, error=error.code, message=error.message)
            raise
        release_free_memory()
        self._metrics.loads.labels("loaded").inc()
        if isinstance(model, Model):
            self._metrics.start_counters(model.card)
        log("model_loaded", model=target.title, device=model.device, seconds=round(time.monotonic() - started, 2))
        return model

    async def _follow_registry(self) -> None:
        while True:
            await asyncio.sleep(self._settings.poll_interval)
            for ref in list(self.refs):
                try:
                    await self._refresh(ref)
                except Exception as error:
                    self._keep_old(ref, error)

    async def _refresh(self, ref: Key) -> None:
        try:
            target = await asyncio.to_thread(self._find, ref)
        except NotFoundError:
            if ref == self.default_ref or not await asyncio.to_thread(self._is_withdrawn, ref):
                raise
            self._forget(ref)
            return
        if ref in self.refs and target != self.refs[ref].target:
            await self._point(ref, target)
            log("model_swapped", ref=str(ref), model=target.title)
        if self.stale.pop(str(ref), None):
            self.on_change()

    def _keep_old(self, ref: Key, error: Exception) -> None:
        foreseen = isinstance(error, HistovoteError)
        message = str(error) if foreseen else f"Following the registry failed with {type(error).__name__}."
        if ref in self.refs and self.stale.get(str(ref)) != message:
            self.stale[str(ref)] = message
            self.on_change()
            details = {} if foreseen else traceback_fields(error)
            title = self.refs[ref].target.title
            log("model_kept", logging.ERROR, ref=str(ref), model=title, message=message, **details)

    async def _point(self, ref: Key, target: Target) -> None:
        """Make a ref serve a target. The old version answers until the new one is warm."""
        if not (entry := self._serving(target)):
            sizes = await asyncio.to_thread(self._measure, target)
            async with self._loading:
                if not (entry := self._serving(target)):
                    await self._make_room(ref, target, sizes)
                    entry = self._add(target, await asyncio.to_thread(self._open, target), sizes)
        old, self.refs[ref] = self.refs.get(ref), entry
        self.on_change()
        if old:
            self._close_if_unused(old)

    async def _make_room(self, ref: Key, target: Target, sizes: Sizes) -> None:
        # The version that is being replaced is not counted: it closes as soon as its requests end.
        default, outgoing = self.refs[self.default_ref], self.refs.get(ref)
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
            if evicted is not self.refs[self.default_ref]:
                for name in [name for name, each in self.refs.items() if each is evicted]:
                    self._forget(name)
                while evicted.number in self._entries:
                    await asyncio.sleep(0.02)

    def _serving(self, target: Target) -> Entry | None:
        return next((each for each in self.refs.values() if each.target == target), None)

    def _add(self, target: Target, model: Any, sizes: Sizes) -> Entry:
        entry = Entry(next(self._numbers), target, model, sizes)
        self._entries[entry.number] = entry
        self._publish_sizes()
        return entry

    def _forget(self, ref: Key) -> None:
        self.stale.pop(str(ref), None)
        if entry := self.refs.pop(ref, None):
            self.on_change()
            self._close_if_unused(entry)

    def _close_if_unused(self, entry: Entry) -> None:
        if not entry.users and entry not in self.refs.values():
            self._close(self._entries.pop(entry.number))

    def _close(self, entry: Entry) -> None:
        entry.model.close()
        release_free_memory()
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
                await self._test_device(self.default)
                checked = time.monotonic()

    async def _test_device(self, model: Model) -> None:
        test = asyncio.get_running_loop().run_in_executor(None, self_test, model.engine, model.card)
        if not (await asyncio.wait([test], timeout=_HUNG_SECONDS))[0]:
            self._set_fault(f"The {model.device} device does not answer.")
        try:
            await test
            self._set_fault(None)
        except Exception as error:
            self._set_fault(f"The model fails its self-test on the {model.device} device.", cause=str(error)[:500])

    def _set_fault(self, fault: str | None, **details: str) -> None:
        if fault != self.fault:
            log("device_lost", logging.ERROR, message=fault, **details) if fault else log("device_recovered")
            self.fault = fault
            self.on_change()


def _list_files(folder: Path) -> set[tuple[str, int, int]]:
    files = set()
    # A copy that is under way renames and deletes files as we look.
    with suppress(OSError):
        for path in folder.rglob("*"):
            status = path.stat()
            files.add((path.relative_to(folder).as_posix(), status.st_size, status.st_mtime_ns))
    return files


def _total(all_sizes: Iterable[Sizes]) -> int:
    """What several models share, such as an encoder, counts once."""
    return sum({part: size for sizes in all_sizes for part, size in sizes.items()}.values())
