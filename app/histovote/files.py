"""Writing files so that a kill or a full disk never leaves half of one, and hashing them."""

import errno
import glob
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from histovote.errors import HistovoteError, ModelError


@contextmanager
def writing(place: Path, kind: type[HistovoteError] = ModelError) -> Iterator[None]:
    """Report a refusal by the file system, such as a full or read-only disk, as an error of this `kind`."""
    try:
        yield
    except OSError as error:
        # Someone else's file, left by a run as root, is worth naming. A full disk is no one file's fault.
        where = error.filename if isinstance(error, PermissionError) and error.filename else place
        raise kind("write_failed", f"Can't write to {where}: {error.strerror or error}.") from error


@contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    """Lend a hidden folder beside `path`, which no other writer has, and remove any that a killed writer of it left.

    A writer holds a lock for as long as its folder exists, so a folder whose lock is free has been left behind.
    """
    from filelock import FileLock  # It is slow to import, and `predict` writes nothing.

    def remove(folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            folder.with_suffix(".lock").unlink()

    start = f".{path.name[:50]}."
    for other in path.parent.glob(f"{glob.escape(start)}{'[0-9a-f]' * 12}.lock"):
        with suppress(OSError):
            if other.with_suffix(".part").exists():  # Or its writer may be just about to take the lock.
                FileLock(other, blocking=False).acquire().lock.release()
                remove(other.with_suffix(".part"))
    path.parent.stat()  # The lock would make a missing folder again.
    folder = path.with_name(f"{start}{secrets.token_hex(6)}.part")
    try:
        with FileLock(folder.with_suffix(".lock")):
            folder.mkdir()
            yield folder
    finally:
        remove(folder)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Lend a path to write a file at. It then becomes `path`, whole or not at all. The last writer to finish wins."""
    with scratch_folder(path) as folder:
        yield folder / path.name
        move_durably(folder / path.name, path)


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


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
