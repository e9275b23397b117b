"""Finding and opening versions and encoders. All of this reads the disk, so it runs off the event loop."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from histovote.embedding.embedder import Embedder
from histovote.errors import HistovoteError, ModelError, NotFoundError
from histovote.model.card import CARD_FILE
from histovote.model.model import Model
from histovote.names import DeviceChoice
from histovote.registry import Registry, Version
from histovote.registry.contents import ENCODERS_IN_VERSION
from histovote.registry.encoder import StoredEncoder
from histovote.registry.refs import parse_ref
from histovote.service.monitoring.logs import log
from histovote.service.monitoring.metrics import Metrics
from histovote.service.process.allocator import release_free_memory
from histovote.service.settings import MB

_RETRY_SECONDS = 30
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
Listing = frozenset[tuple[str, int, int]]
Sizes = dict[str, int]
"""The bytes of memory that each part of a model is expected to need. A part that models share has one name."""


@dataclass(frozen=True)
class Target:
    """What a ref points to."""

    title: str
    stamp: int | str
    """When the card was written, or an encoder's digest. It tells apart two of one title, if a registry is remade."""
    source: Version | StoredEncoder = field(compare=False)


class ModelLoader:
    def __init__(self, registry: Registry, device: DeviceChoice, metrics: Metrics) -> None:
        self._registry = registry
        self._device = device
        self._metrics = metrics
        self._refused: dict[Target, tuple[Listing, float, str, str]] = {}

    def find(self, ref: Key) -> Target:
        if isinstance(ref, EncoderName):
            encoder = self._registry.encoders.get(ref.name)
            return Target(str(ref), encoder.digest, encoder)
        version = self._registry.resolve(ref)
        try:
            return Target(str(version), (version.folder / CARD_FILE).stat().st_mtime_ns, version)
        except OSError as error:
            raise ModelError("bad_card", f"The card of {version} can't be read: {error.strerror}.") from error

    def is_withdrawn(self, ref: Key) -> bool:
        """Whether a ref that can't be found was removed, as against pointing to a version that has yet to arrive."""
        if isinstance(ref, EncoderName):
            return True
        name, selector = parse_ref(ref)
        try:
            return selector not in self._registry.aliases(name)
        except HistovoteError as error:
            return isinstance(error, NotFoundError)

    def measure(self, target: Target) -> Sizes:
        """The memory that a target should need. One that was refused lately, and is unchanged, is refused again."""
        source = target.source
        listing = _list_files(source.folder)
        if target in self._refused:
            seen, when, code, message = self._refused[target]
            if seen == listing and time.monotonic() - when < _RETRY_SECONDS:
                raise ModelError(code, message)
        if isinstance(source, StoredEncoder):
            stored = {
                source.record.files[name]: path.stat().st_size for name, path in source.paths.items() if path.exists()
            }
            return {digest: int(size * _BYTES_PER_ENCODER_BYTE) for digest, size in stored.items()}
        card = source.card()
        sizes = {target.title: len(card.members) * _MEMBER_BYTES}
        for name, size, _ in listing:
            if name in card.files and name.startswith(f"{ENCODERS_IN_VERSION}/"):
                sizes[card.files[name]] = int(size * _BYTES_PER_ENCODER_BYTE)
            elif name in card.files and not name.startswith("report/"):
                sizes[target.title] += size * _BYTES_PER_STORED_BYTE
        return sizes

    def open(self, target: Target) -> Model | Embedder:
        """Check, load and warm a version or an encoder."""
        source = target.source
        listing, started = _list_files(source.folder), time.monotonic()
        try:
            model = source.open(self._device) if isinstance(source, Version) else Embedder(source, self._device)
            if model.engine:
                model.engine.warm()
        except HistovoteError as error:
            self._refused[target] = listing, time.monotonic(), error.code, error.message
            self._metrics.loads.labels("refused").inc()
            log("model_refused", logging.ERROR, model=target.title, error=error.code, message=error.message)
            raise
        release_free_memory()
        self._refused.pop(target, None)
        self._metrics.loads.labels("loaded").inc()
        if isinstance(model, Model):
            self._metrics.start_counters(model.card)
        log("model_loaded", model=target.title, device=model.device, seconds=round(time.monotonic() - started, 2))
        return model


def _list_files(folder: Path) -> Listing:
    files = set()
    # A copy that is under way renames and deletes files as we look.
    with suppress(OSError):
        for path in folder.rglob("*"):
            status = path.stat()
            files.add((path.relative_to(folder).as_posix(), status.st_size, status.st_mtime_ns))
    return frozenset(files)
