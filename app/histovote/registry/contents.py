"""What a version's folder may hold: plain files with portable names, and graphs that read nothing outside it."""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from histovote.errors import ModelError
from histovote.registry.refs import is_windows_device

_PART = re.compile(r'[^\x00-\x1f\x7f\\/:*?"<>|]{1,255}(?<![. ])')


def check_relative(path: str) -> None:
    """Refuse a path that, on any platform, could mean something other than a file below its folder."""
    if not all(_PART.fullmatch(part) and not is_windows_device(part) for part in path.split("/")):
        raise ModelError("unsafe_path", f"{path[:200]!r} is not a plain path inside the version's folder.")


def plain_files(folder: Path) -> list[str]:
    """List the files below `folder`, refusing links, pipes and devices."""
    return sorted(_walk(folder, ""))


def _walk(folder: Path, prefix: str) -> Iterator[str]:
    for path in folder.iterdir():
        relative = prefix + path.name
        if path.is_symlink() or not (path.is_dir() or path.is_file()):
            raise ModelError("unsafe_path", f"{relative!r} is a link or a special file. A version holds plain files.")
        if path.is_dir():
            yield from _walk(path, f"{relative}/")
        else:
            yield relative


def copy_files(source: Path, target: Path) -> None:
    """Copy contents but not permissions: drafts lie in private folders, and a service may run as another user."""
    for relative in plain_files(source):
        check_relative(relative)
        (target / relative).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / relative, target / relative)
