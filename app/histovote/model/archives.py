"""Reading the NumPy archives that a version holds."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from histovote.errors import ModelError


@contextmanager
def open_archive(path: Path) -> Iterator[Mapping[str, NDArray[Any]]]:
    """A damaged file, or an array that is missing or wrongly named, is a ModelError."""
    try:
        with np.load(path, allow_pickle=False) as archive:
            yield archive
    except (OSError, KeyError, ValueError, BadZipFile) as error:
        raise ModelError("corrupt_file", f"Can't read {path}: {error}.") from error
