"""Changes to a registry's folder that survive other writers, a kill and a full disk."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from histovote.errors import ModelError


@contextmanager
def writing(place: Path) -> Iterator[None]:
    """Report a refusal by the file system, such as a full or read-only disk, as a `ModelError`."""
    try:
        yield
    except OSError as error:
        raise ModelError("write_failed", f"Can't write to {place}: {error.strerror or error}.") from error


@contextmanager
def reading(what: str) -> Iterator[None]:
    """The same for reading. `what` is no path, since the service passes these messages to its clients."""
    try:
        yield
    except OSError as error:
        raise ModelError("read_failed", f"Can't read {what}: {error.strerror or error}.") from error


@contextmanager
def index_lock(root: Path) -> Iterator[None]:
    """Hold the right to change any model's index. It is held for moments, so a rollback never waits for a copy."""
    with _lock(root, ".index.lock"):
        yield


@contextmanager
def staging(root: Path) -> Iterator[Path]:
    """Lend the registry's one scratch folder, empty, to one writer at a time."""
    folder = root / ".staging"
    with _lock(root, ".staging.lock"):
        if folder.exists():  # A killed writer left it.
            shutil.rmtree(folder)
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _lock(root: Path, name: str) -> Iterator[None]:
    from filelock import FileLock  # Readers take no lock, and start faster without it.

    with writing(root):
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / name):
            yield


def move_durably(source: Path, target: Path) -> None:
    """Rename a file or a folder once its contents are on the disk, so that a power cut can't leave it hollow."""
    for path in [*source.rglob("*"), source]:
        _flush(path)
    source.replace(target)
    _flush(target.parent)


def _flush(path: Path) -> None:
    windows = os.name == "nt"
    if windows and path.is_dir():  # Windows can't open a folder, and flushes only what is open for writing.
        return
    descriptor = os.open(path, os.O_RDWR if windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
