"""Finding and opening versions for the service. All of this reads the disk, so it runs off the event loop."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass

from histovote.errors import HistovoteError, ModelError, NotFoundError
from histovote.model.card import CARD_FILE
from histovote.model.model import Model
from histovote.names import DeviceChoice
from histovote.registry import Registry, Version
from histovote.registry.contents import ENCODERS_IN_VERSION
from histovote.registry.refs import parse_ref
from histovote.service.monitoring.logs import log
from histovote.service.monitoring.metrics import Metrics
from histovote.service.process.allocator import release_free_memory
from histovote.service.settings import MB

_RETRY_SECONDS = 30
_MEMBER_BYTES = 16 * MB
_BYTES_PER_STORED_BYTE = 3

Key = str
Listing = frozenset[tuple[str, int, int]]
Sizes = dict[str, int]
"""The bytes of memory that each part of a model is expected to need. A part that models share has one name."""


@dataclass(frozen=True)
class Target:
    """What a ref points to."""

    source: Version
    stamp: int
    """When the card was written. It tells apart two versions of one number, if a registry is deleted and made anew."""

    @property
    def title(self) -> str:
        return str(self.source)


class ModelLoader:
    def __init__(self, registry: Registry, device: DeviceChoice, metrics: Metrics) -> None:
        self._registry = registry
        self._device = device
        self._metrics = metrics
        self._refused: dict[Version, tuple[Listing, float, str, str]] = {}

    def find(self, ref: str) -> Target:
        version = self._registry.resolve(ref)
        try:
            return Target(version, (version.folder / CARD_FILE).stat().st_mtime_ns)
        except OSError as error:
            raise ModelError("bad_card", f"The card of {version} can't be read: {error.strerror}.") from error

    def is_withdrawn(self, ref: str) -> bool:
        """Whether a ref that can't be found was removed, as against pointing to a version that has yet to arrive."""
        name, selector = parse_ref(ref)
        try:
            return selector not in self._registry.aliases(name)
        except HistovoteError as error:
            return isinstance(error, NotFoundError)

    def measure(self, target: Target) -> Sizes:
        """The memory that a version is expected to need. A version refused lately, and unchanged, is refused again."""
        version = target.source
        listing = _list_files(version)
        if version in self._refused:
            seen, when, code, message = self._refused[version]
            if seen == listing and time.monotonic() - when < _RETRY_SECONDS:
                raise ModelError(code, message)
        card = version.card()
        sizes = {f"{version} members": len(card.members) * _MEMBER_BYTES}
        for name, size, _ in listing:
            if name in card.files and not name.startswith("report/"):
                shared = name.startswith(f"{ENCODERS_IN_VERSION}/")
                sizes[card.files[name] if shared else f"{version} {name}"] = size * _BYTES_PER_STORED_BYTE
        return sizes

    def open(self, target: Target) -> Model:
        """Check, load and warm a version."""
        version = target.source
        listing, started = _list_files(version), time.monotonic()
        try:
            model = version.open(self._device)
            model.engine.warm()
        except HistovoteError as error:
            self._refused[version] = listing, time.monotonic(), error.code, error.message
            self._metrics.loads.labels("refused").inc()
            log("model_refused", logging.ERROR, model=str(version), error=error.code, message=error.message)
            raise
        release_free_memory()
        self._refused.pop(version, None)
        self._metrics.loads.labels("loaded").inc()
        self._metrics.start_counters(model.card)
        log("model_loaded", model=str(version), device=model.device, seconds=round(time.monotonic() - started, 2))
        return model


def _list_files(version: Version) -> Listing:
    files = set()
    # A copy that is under way renames and deletes files as we look.
    with suppress(OSError):
        for path in version.folder.rglob("*"):
            status = path.stat()
            files.add((path.relative_to(version.folder).as_posix(), status.st_size, status.st_mtime_ns))
    return frozenset(files)
