"""The folder in which a run keeps its work until it is done."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from histovote.errors import UsageError
from histovote.files import writing
from histovote.registry import Registry

RUNS_FOLDER = ".runs"


@contextmanager
def work_folder(registry: Registry, name: str) -> Iterator[Path]:
    """Gone once the run succeeds. After a failure it keeps the checkpoints, but no copy of the tiles."""
    registry.check_publishable(name)
    folder = registry.root / RUNS_FOLDER / name
    with writing(folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            lock = FileLock(folder.parent / f".{name}.lock").acquire(blocking=False)
        except Timeout as error:
            raise UsageError("busy", f"Another run is training {name}. Wait for it, or use another --name.") from error
        with lock:
            try:
                yield folder
            finally:
                for copy in folder.glob("*.npy"):
                    copy.unlink()
            shutil.rmtree(folder)
