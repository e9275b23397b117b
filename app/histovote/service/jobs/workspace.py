"""The one folder that the service may write to, and its limit."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from histovote.errors import HistovoteError
from histovote.safe_paths import valid_utf8
from histovote.service.errors import Cause, HttpError, cause_of, without_folders
from histovote.service.jobs.database import FILE, Database
from histovote.service.registry import ServedRegistry
from histovote.service.settings import MB, Settings

SCRATCH = ".scratch"

_KEPT_FREE = 64 * MB
"""Of the disk, so that labels and the states of jobs can still be saved."""


def new_id() -> str:
    return secrets.token_hex(8)


@dataclass(frozen=True)
class Workspace:
    """It is sent to Dask's workers, so it holds none of the other settings, such as the key."""

    root: Path
    db: Database
    limit_mb: int
    slide_folder: Path | None
    registry: ServedRegistry

    @classmethod
    def of(cls, settings: Settings) -> Self:
        assert settings.workspace
        root, slide_folder = settings.workspace.resolve(), settings.slides.resolve() if settings.slides else None
        return cls(root, Database(root / FILE), settings.workspace_mb, slide_folder, ServedRegistry(settings))

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise HttpError(507, "write_failed", f"Can't write to the workspace: {error.strerror}.") from error

    def scratch(self) -> Path:
        """A folder for files that last only as long as a request."""
        with self.writing():
            (self.root / SCRATCH).mkdir(exist_ok=True)
        return self.root / SCRATCH

    def used_bytes(self) -> int:
        """Weights that versions share, as hard links, count once."""
        sizes = {}
        for folder, _, names in os.walk(self.root):
            for name in names:
                with suppress(FileNotFoundError):
                    status = Path(folder, name).lstat()
                    sizes[status.st_ino or (folder, name)] = status.st_size
        return sum(sizes.values())

    def check_room(self, needed: int) -> int:
        """Refuse this many more bytes unless they fit. Returns how many would fit beyond them."""
        left, free = self.limit_mb * MB - self.used_bytes(), shutil.disk_usage(self.root).free - _KEPT_FREE
        if needed > min(left, free):
            limit = f"its limit of {self.limit_mb:,} MB" if needed > left else "its disk"
            raise HttpError(
                507,
                "workspace_full",
                f"The workspace is full: this needs {needed / MB:,.1f} MB, and {max(min(left, free), 0) / MB:,.1f} MB "
                f"of {limit} is left. Delete some slides, or versions that were trained here.",
            )
        return min(left, free) - needed

    def cause(self, error: HistovoteError) -> Cause:
        """An error as a client is told it, without the service's folders."""
        message = without_folders(valid_utf8(cause_of(error).message), self.root, self.slide_folder, self.registry.root)
        return Cause(code=error.code, message=message, option=error.option)
