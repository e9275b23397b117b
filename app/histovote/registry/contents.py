"""What a version's folder may hold: plain files with portable names."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from histovote.errors import ModelError
from histovote.model.paths import check_inside
from histovote.registry.refs import is_windows_device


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


def copy_files(source: Path, target: Path) -> None:
    """Copy contents but not permissions: drafts lie in private folders, and a service may run as another user."""
    for relative in plain_files(source):
        check_path(relative)
        (target / relative).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / relative, target / relative)
