"""Reading an image, whatever form it comes in."""

import io
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image

from histovote.errors import InputError
from histovote.imaging import errors
from histovote.imaging.formats import array, pillow, plain, tiff_baseline
from histovote.imaging.formats.signatures import SIGNATURE_BYTES, find_format
from histovote.imaging.orientation import is_transposed, upright
from histovote.imaging.picture import MAX_PIXELS, Header, Picture, check_bytes, max_bytes

__all__ = ["MAX_PIXELS", "Picture", "Source", "peek_size", "read_image"]

Source = bytes | str | os.PathLike[str] | Image.Image | np.ndarray | Picture

# These log a file's oddities, which either do no harm or end in an InputError.
for _library in ("tifffile", "imagecodecs"):
    logging.getLogger(_library).addHandler(logging.NullHandler())
    logging.getLogger(_library).propagate = False


def read_image(source: Source, max_pixels: int = MAX_PIXELS) -> Picture:
    """Decode a source to upright 8-bit RGB, or raise an InputError that names the cause."""
    if isinstance(source, Picture):
        return source
    with _open(source, max_pixels) as header:
        return Picture(upright(header.load(), header.orientation), header.mpp)


def peek_size(data: bytes) -> tuple[int, int]:
    """The height and width that `read_image` would give. It raises the errors that the header alone reveals."""
    with _open(data, MAX_PIXELS) as header:
        return (header.width, header.height) if is_transposed(header.orientation) else (header.height, header.width)


@contextmanager
def _open(source: Source, max_pixels: int) -> Iterator[Header]:
    if isinstance(source, bytes | bytearray | memoryview):
        # Closed, since tifffile's objects form a cycle, which would keep the bytes until the next full collection.
        with io.BytesIO(source) as memory:
            yield from _open_file(memory, max_pixels)
    elif isinstance(source, str | os.PathLike):
        with _open_path(Path(source)) as file:
            yield from _open_file(file, max_pixels)
    elif isinstance(source, np.ndarray):
        yield array.read_header(source, max_pixels)
    elif isinstance(source, Image.Image):
        yield from _open_pillow(source, max_pixels)
    else:
        kind = type(source).__name__
        raise InputError("not_an_image", f"Expected a path, bytes, a PIL image or a NumPy array, not {kind}.")


def _open_path(path: Path) -> BinaryIO:
    try:
        file = path.open("rb")
        if file.seekable():
            return file
        with file:
            data = file.read(max_bytes(MAX_PIXELS) + 1)
    except FileNotFoundError as error:
        raise InputError("file_not_found", "There is no such file.") from error
    except (OSError, ValueError) as error:
        raise InputError("unreadable", f"The file can't be read: {getattr(error, 'strerror', error)}.") from error
    check_bytes(len(data), MAX_PIXELS)
    return io.BytesIO(data)


def _open_file(file: BinaryIO, max_pixels: int) -> Iterator[Header]:
    kind, size = "image", 0
    try:
        kind = find_format(file.read(SIGNATURE_BYTES))
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        yield _read_tiff(file, size, max_pixels) if kind == "TIFF" else plain.read_header(file, kind, size, max_pixels)
    except InputError:
        raise
    except Exception as error:  # Decoders raise every type there is.
        if kind in plain.PARSERS and plain.ends_early(file, kind, size):
            raise errors.truncated(kind) from error
        raise _corrupt(f"{kind} file", error) from error


def _read_tiff(file: BinaryIO, size: int, max_pixels: int) -> Header:
    if size <= tiff_baseline.MAX_FILE_BYTES and (header := tiff_baseline.read_header(file.read(), max_pixels)):
        return header
    from histovote.imaging.formats import tiff  # Importing tifffile would slow every start.

    file.seek(0)
    return tiff.read_header(file, size, max_pixels)


def _open_pillow(image: Image.Image, max_pixels: int) -> Iterator[Header]:
    # Pillow misreads planar and part-filled TIFFs of over 8 bits, so those are read from their file.
    deep = max(getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (8,))) > 8
    if deep and image.tell() == 0 and getattr(image, "tile", None) and (file := getattr(image, "fp", None)):
        file.seek(0)
        yield from _open_file(file, max_pixels)
        return
    try:
        yield pillow.read_header(image, max_pixels)
    except InputError:
        raise
    except Exception as error:
        raise _corrupt("PIL image", error) from error


def _corrupt(what: str, error: Exception) -> InputError:
    detail = repr(str(error)[:120]) if str(error) else type(error).__name__
    return InputError("corrupt", f"The {what} is corrupt or truncated, and can't be decoded: {detail}.")
