"""A registry's folder: what it may hold, and changes that survive other writers, a kill and a full disk."""

import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from histovote.errors import ModelError
from histovote.files import writing
from histovote.safe_paths import check_inside, is_windows_device

ENCODERS_IN_VERSION = "encoders"


def check_path(path: str) -> None:
    """Refuse a path that, on any platform, could mean something other than a file below its folder."""
    try:
        check_inside(path)
    except ValueError as error:
        raise ModelError("bad_path", f"{error}.") from error
    if any(map(is_windows_device, path.split("/"))):
        raise ModelError("bad_path", f"{path!r} is not a plain path: Windows takes that name for a device.")


def plain_files(folder: Path, prefix: str = "") -> Iterator[str]:
    """The files below `folder`, relative to it. Links, pipes and devices are refused."""
    for path in sorted(folder.iterdir()):
        relative = prefix + path.name
        if path.is_symlink() or not (path.is_dir() or path.is_file()):
            raise ModelError("bad_path", f"{relative!r} is a link or a special file. A version holds plain files.")
        if path.is_dir():
            yield from plain_files(path, f"{relative}/")
        else:
            yield relative


def version_files(folder: Path) -> dict[str, Path]:
    """Where each of a version's files lies: in its folder or, for a bundled one, perhaps in an earlier version's."""
    from histovote.runtime.graph_file import BORROWED_FILE, borrowed_files  # Listing needs no runtime.

    return borrowed_files(folder) | {name: folder / name for name in plain_files(folder) if name != BORROWED_FILE}


def is_weights_file(path: str) -> bool:
    """Whether this file of a version belongs to an encoder or holds weights, so that versions may share it."""
    return path.startswith(f"{ENCODERS_IN_VERSION}/") or path.endswith(".weights")


def try_link(source: Path, target: Path) -> bool:
    """Make a hard link, and say whether that could be done."""
    try:
        target.hardlink_to(source)
    except OSError:  # They are on two disks, or on one that has no hard links.
        return False
    return True


def copy_files(source: Path, target: Path, link: Callable[[Path, Path], bool] = try_link) -> None:
    """Copy a version's files, but for those of its weights that `link` can supply.

    Permissions are not copied: drafts lie in private folders, and a service may run as another user.
    """
    for relative, path in version_files(source).items():
        check_path(relative)
        (target / relative).parent.mkdir(parents=True, exist_ok=True)
        if not (is_weights_file(relative) and link(path, target / relative)):
            shutil.copyfile(path, target / relative)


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


def index_lock(root: Path) -> AbstractContextManager[None]:
    """Lock every model's index. It is held for moments, so a rollback never waits for a copy."""
    return _lock(root, ".index.lock")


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
