"""The one folder that the service may write to: its lock, and its limit."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from filelock import FileLock

from histovote.service.errors import HttpError
from histovote.service.models.registry import ServedRegistry
from histovote.service.settings import MB, Settings

_KEPT_FREE = 64 * MB
"""Of the disk, so that labels and the states of jobs can still be saved."""


class DamagedJobError(HttpError):
    """A job's file is missing or can't be read, as after a partial copy of the workspace."""

    def __init__(self, file: Path, advice: str = "Delete the job, and send the slide again.") -> None:
        super().__init__(409, "damaged_job", f"Job {file.parent.name} has lost all or part of {file.name}. {advice}")


@dataclass(frozen=True)
class Workspace:
    """It is sent to Dask's workers, so it holds none of the other settings, such as the key."""

    root: Path
    limit_mb: int
    slide_folder: Path | None
    registry: ServedRegistry

    @classmethod
    def of(cls, settings: Settings) -> Self:
        assert settings.workspace
        slide_folder = settings.slides.resolve() if settings.slides else None
        return cls(settings.workspace.resolve(), settings.workspace_mb, slide_folder, ServedRegistry(settings))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the right to change any record, against every other thread and process. It can't be nested."""
        with self.writing(), FileLock(self.root / ".lock").acquire(poll_interval=0.005):
            yield

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise HttpError(507, "write_failed", f"Can't write to the workspace: {error.strerror}.") from error

    def notify(self) -> None:
        """Have the runner look for work."""
        with suppress(OSError):
            (self.root / ".changed").write_bytes(os.urandom(8))

    def last_notice(self) -> bytes:
        """Differs after each `notify`."""
        try:
            return (self.root / ".changed").read_bytes()
        except OSError:
            return b""

    def used_bytes(self) -> int:
        total = 0
        for folder, _, names in os.walk(self.root):
            for name in names:
                with suppress(FileNotFoundError):
                    total += Path(folder, name).lstat().st_size
        return total

    def check_room(self, needed: int) -> int:
        """Refuse this many more bytes unless they fit. Returns how many would fit beyond them."""
        left, free = self.limit_mb * MB - self.used_bytes(), shutil.disk_usage(self.root).free - _KEPT_FREE
        if needed > min(left, free):
            limit = f"its limit of {self.limit_mb:,} MB (--workspace-mb)" if needed > left else "its disk"
            raise HttpError(
                507,
                "workspace_full",
                f"The workspace is full: this needs {needed / MB:,.1f} MB, and {max(min(left, free), 0) / MB:,.1f} MB "
                f"of {limit} is left. Delete some slides.",
            )
        return min(left, free) - needed

    def for_client(self, message: str) -> str:
        """An error's message without the service's folders, and with a slide's options as a request names them."""
        for root in filter(None, (self.root, self.slide_folder, self.registry.root)):
            message = message.replace(f"{root}{os.sep}", "")
        return query_names(message)


def query_names(message: str) -> str:
    return message.replace("--mpp", "`mpp`").replace("--tile-mpp", "`tile_mpp`")
