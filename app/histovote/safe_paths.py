"""Paths and file names that are safe on every system, made from text that users or other programs gave."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

# What makes a path absolute, a drive or a stream on some system, or can't be in a name there.
_UNPORTABLE = re.compile(r'[\\:*?"<>|\x00-\x1f]')
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com[0-9]|lpt[0-9])(\..*)?", re.IGNORECASE)


def check_inside(path: str) -> str:
    """Raise ValueError unless `path` names a file below its folder on every system."""
    # Windows drops a name's trailing dots and spaces, so ".. " would be "..".
    if _UNPORTABLE.search(path) or any(not part or part[-1] in ". " for part in path.split("/")):
        raise ValueError(f"{path!r} is not a plain path inside the version's folder")
    return path


InnerPath = Annotated[str, AfterValidator(check_inside)]


def is_windows_device(text: str) -> bool:
    return bool(_WINDOWS_DEVICE.fullmatch(text))


def valid_utf8(path: Path | str) -> str:
    """A file's name need not be UTF-8, and what is written about it must be."""
    return str(path).encode(errors="backslashreplace").decode()


def file_name(text: str) -> str:
    """A name that every file system takes, that isn't hidden, and that no spreadsheet reads as a formula."""
    name = re.sub(r'[\x00-\x1f\x7f\\/:*?"<>|]|^[.=+@\s-]|[.\s]$', _escape, valid_utf8(text))
    name = name.encode()[:180].decode(errors="ignore")
    return f"_{name}" if not name or is_windows_device(name) else name


def _escape(found: re.Match[str]) -> str:
    """Not one mark for all, which would make one class of +ve and -ve."""
    return f"%{ord(found[0]):02X}"
