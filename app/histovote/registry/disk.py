"""Changes to a registry's folder that survive other writers, a kill and a full disk."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from histovote.errors import ModelError
from histovote.files import writing


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Report a failed read as a `ModelError`. `what` is no path, since the service shows it to its clients."""
    try:
        yield
    except OSError as error:
        raise ModelError("read_failed", f"Can't read {what}: {error.strerror or error}.") from error


def subfolders(folder: Path) -> list[str]:
    with reading(f"the registry's folder {folder.name!r}"):
        try:
            with os.scandir(folder) as entries:
                return [entry.name for entry in entries if entry.is_dir()]
        except (FileNotFoundError, NotADirectoryError):
            return []


@contextmanager
def index_lock(root: Path) -> Iterator[None]:
    """Lock every model's index. It is held for moments, so a rollback never waits for a copy."""
    with _lock(root, ".index.lock"):
        yield


@contextmanager
def staging(root: Path, name: str = ".staging") -> Iterator[Path]:
    """A hidden path in the registry, for one writer at a time. Whatever is left there is deleted afterwards."""
    place = root / name
    with _lock(root, f"{name}.lock"):
        _delete(place)  # A killed writer may have left it.
        try:
            yield place
        finally:
            with suppress(OSError):
                _delete(place)


def discard(folder: Path, trash: Path) -> None:
    """Delete a folder so that it is never seen half gone. This needs no free space."""
    folder.rename(trash)
    _delete(trash)


def _delete(path: Path) -> None:
    if path.is_symlink():
        path.unlink()
    elif path.exists():
        shutil.rmtree(path)


@contextmanager
def _lock(root: Path, name: str) -> Iterator[None]:
    from filelock import FileLock, Timeout  # Readers take no lock, and start faster without it.

    with writing(root):
        root.mkdir(parents=True, exist_ok=True)
        lock = FileLock(root / name)
        try:
            held = lock.acquire(timeout=3)
        except Timeout:
            logging.getLogger(__name__).warning("Waiting for another process that is changing %s.", root)
            held = lock.acquire()
        with held:
            yield
