"""What libraries and file systems raise, as histovote's errors."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from openslide import OpenSlideError

from histovote.errors import HistovoteError, InputError


def corrupt(cause: object) -> InputError:
    return InputError("corrupt_slide", f"The slide is corrupt, incomplete or of an unsupported kind: {cause}.")


@contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError("unreadable", f"The file can't be read: {error.strerror or error}.") from error
    # All but the first are how tifffile and its codecs report damage.
    except (OpenSlideError, ValueError, RuntimeError, LookupError, ArithmeticError, TypeError, struct.error) as error:
        raise corrupt(error) from error


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """A full or read-only disk is no fault of one slide, so it ends the run."""
    try:
        yield
    except OSError as error:
        raise HistovoteError("write_failed", f"Can't write to {folder}: {error.strerror or error}.") from error
