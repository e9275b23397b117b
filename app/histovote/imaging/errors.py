"""The errors that several formats share, so that one cause always reads the same."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from histovote.errors import InputError

_ENDINGS = {"PNG": b"IEND", "JPEG": b"\xff\xd9", "JPEG 2000": b"\xff\xd9"}


def greyscale() -> InputError:
    return InputError("greyscale", "The image is greyscale, and H&E can only be read in colour. Export it as RGB.")


def multi_channel(found: str) -> InputError:
    return InputError(
        "multi_channel",
        f"The image has {found}, as a multi-channel or fluorescence image does. Only brightfield RGB can be read.",
    )


def z_stack(found: str) -> InputError:
    return InputError("z_stack", f"The image is a z-stack or a series: it has {found}. Export one plane as RGB.")


def truncated(kind: str) -> InputError:
    return InputError("truncated", f"The {kind} file is truncated: it ends too early. Copy or export it again.")


@contextmanager
def decoding(kind: str, file: BinaryIO | None = None) -> Iterator[None]:
    """Reports a library's failure on a file of this format as an InputError."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Decoders raise every type there is.
        if file and _ends_early(file, kind):
            raise truncated(kind) from error
        detail = repr(str(error)[:120]) if str(error) else type(error).__name__
        cause = f"The {kind} file is corrupt or truncated, and can't be decoded: {detail}."
        raise InputError("corrupt", cause) from error


def _ends_early(file: BinaryIO, kind: str) -> bool:
    """Whether a file lacks the ending that its format or its own header calls for."""
    if kind in ("WebP", "BMP"):
        file.seek(4 if kind == "WebP" else 2)
        stated = int.from_bytes(file.read(4), "little") + (8 if kind == "WebP" else 0)
        return file.seek(0, os.SEEK_END) < stated
    if kind in _ENDINGS:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 16))
        return _ENDINGS[kind] not in file.read()
    return False


def check_channels(count: int) -> None:
    """Allow three colours, with or without a fourth sample for alpha or black ink."""
    if count in (1, 2):
        raise greyscale()
    if count not in (3, 4):
        raise multi_channel(f"{count} channels")
