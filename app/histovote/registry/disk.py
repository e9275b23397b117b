"""Changes to a registry's folder that survive other writers, a kill and a full disk."""

import errno
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from histovote.errors import ModelError


@contextmanager
def writing(place: Path) -> Iterator[None]:
    """Report a refusal by the file system, such as a full or read-only disk, as a `ModelError`."""
    try:
        yield
    except OSError as error:
        # Someone else's file, left by a run as root, is worth naming. A full disk is no one file's fault.
        where = error.filename if isinstance(error, PermissionError) and error.filename else place
        raise ModelError("write_failed", f"Can't write to {where}: {error.strerror or error}.") from error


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
    """Lend one writer at a time a free, hidden path in the registry, and delete what is put there."""
    place = root / ".staging"
    with _lock(root, ".staging.lock"):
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


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Lend a hidden path to write a file at. It then becomes `path`, whole or not at all."""
    draft = path.with_name(f".{path.name}.part")
    draft.unlink(missing_ok=True)  # A killed writer may have left it, under another owner.
    try:
        yield draft
        move_durably(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def move_durably(source: Path, target: Path) -> None:
    """Rename a file or a folder once its contents are on the disk, so that a power cut can't leave it hollow."""
    for path in [*source.rglob("*"), source]:
        flush(path)
    source.replace(target)
    flush(target.parent)


def flush(path: Path) -> None:
    """Wait until a file's bytes, or a folder's names, are on the disk."""
    windows = os.name == "nt"
    if windows and path.is_dir():  # Windows can't open a folder, and flushes only what is open for writing.
        return
    descriptor = os.open(path, os.O_RDWR if windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network shares can't flush a folder.
            raise
    finally:
        os.close(descriptor)
