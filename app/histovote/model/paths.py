"""Paths in a card, which can't leave the version's folder."""

import re
from typing import Annotated

from pydantic import AfterValidator

# What makes a path absolute, a drive or a stream on some system, or can't be in a name there.
_UNPORTABLE = re.compile(r'[\\:*?"<>|\x00-\x1f]')


def check_inside(path: str) -> str:
    """Raise ValueError unless `path` names a file below its folder on every system."""
    # Windows drops a name's trailing dots and spaces, so ".. " would be "..".
    if _UNPORTABLE.search(path) or any(not part or part[-1] in ". " for part in path.split("/")):
        raise ValueError(f"{path!r} is not a plain path inside the version's folder")
    return path


InnerPath = Annotated[str, AfterValidator(check_inside)]
