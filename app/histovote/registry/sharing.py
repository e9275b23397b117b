"""Keep one copy of an encoder's files on the disk, however many versions hold them."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from histovote.errors import HistovoteError
from histovote.files import hash_file
from histovote.registry.contents import is_encoder_file

if TYPE_CHECKING:
    from histovote.registry.registry import Registry


class SharedFiles:
    """The encoder files that the user's registry holds, by their SHA-256."""

    def __init__(self, registry: "Registry") -> None:
        self._registry = registry

    def link(self, sha256: str, target: Path) -> bool:
        """Make `target` a hard link to a file that has this hash, and say whether that could be done."""
        tried = set()
        for path in self._paths[sha256]:
            with suppress(OSError):  # It was removed meanwhile, or this disk has no hard links.
                if (inode := path.stat().st_ino) not in tried:
                    tried.add(inode)
                    target.hardlink_to(path)
                    if hash_file(target) == sha256:
                        return True
                    target.unlink()
        return False

    @cached_property
    def _paths(self) -> dict[str, list[Path]]:
        paths = defaultdict(list)
        for sha256, path in self._files():
            paths[sha256].append(path)
        return paths

    def _files(self) -> Iterator[tuple[str, Path]]:
        """What can't be read is passed over: it must not stop another version from being published."""
        registry = self._registry
        for name in registry.encoders.names():
            with suppress(HistovoteError):
                if not (encoder := registry.encoders.get(name)).bundled:
                    yield from ((encoder.record.files[file], path) for file, path in encoder.paths.items())
        for name in registry.names():
            with suppress(HistovoteError):
                for version in [] if registry.is_bundled(name) else registry.versions(name):
                    with suppress(HistovoteError):
                        files = version.card().files
                        yield from ((files[file], version.folder / file) for file in files if is_encoder_file(file))
