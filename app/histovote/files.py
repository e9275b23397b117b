"""Writing files so that a kill or a full disk never leaves half of one, and hashing them."""

import errno
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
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


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
