"""Naming files after slides, so that no slide takes another's name, in this run or a later one."""

import hashlib
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from histovote.registry.refs import is_windows_device
from histovote.slides.outputs.summary import Origin, printable


def stem(path: Path) -> str:
    return re.sub(r"\.ome$", "", path.stem, flags=re.IGNORECASE)


def file_name(text: str) -> str:
    """A name that every file system takes, that isn't hidden, and that no spreadsheet reads as a formula."""
    name = re.sub(r'[\x00-\x1f\x7f\\/:*?"<>|]|^[.=+@\s-]|[.\s]$', _escape, printable(text))
    name = name.encode()[:180].decode(errors="ignore")
    return f"_{name}" if not name or is_windows_device(name) else name


def _escape(found: re.Match[str]) -> str:
    """Not one mark for all, which would make one class of +ve and -ve."""
    return f"%{ord(found[0]):02X}"


def name_slides(paths: Sequence[Path], earlier: Mapping[str, Origin]) -> list[str]:
    """A slide keeps its earlier name. A new one gets its stem, plus a tag from its path if another has that too."""
    by_path = {origin.path: name for name, origin in earlier.items()}
    orphans = {_trace(origin): name for name, origin in earlier.items() if not Path(origin.path).exists()}
    kept = {path: by_path.get(printable(path)) or _adopt(path, orphans) for path in paths}
    wanted = {path: file_name(stem(path)) for path in paths if not kept[path]}
    claims = Counter(name.casefold() for name in [*earlier, *wanted.values()])

    def new_name(path: Path) -> str:
        tag = hashlib.sha256(printable(path).encode()).hexdigest()[:8]
        return wanted[path] if claims[wanted[path].casefold()] == 1 else f"{wanted[path]}-{tag}"

    return [kept[path] or new_name(path) for path in paths]


def same_file(one: Origin, other: Origin) -> bool:
    """Whether a slide is unchanged, though it may have moved."""
    return _trace(one) == _trace(other)


def _trace(origin: Origin) -> tuple[str, int, int]:
    return Path(origin.path).name, origin.bytes, origin.modified_ns


def _adopt(path: Path, orphans: dict[tuple[str, int, int], str]) -> str | None:
    """The name that a slide had before it was moved."""
    with suppress(OSError):
        return orphans.pop(_trace(Origin.of(path)), None)
    return None
