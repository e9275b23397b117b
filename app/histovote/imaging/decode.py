"""Reading an image from a file, bytes, an array or a PIL image."""

import io
import logging
import os
import weakref
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image

from histovote.errors import InputError
from histovote.imaging.errors import decoding_error
from histovote.imaging.formats import common, in_memory, tiff_baseline
from histovote.imaging.formats.signatures import SIGNATURE_BYTES, find_format
from histovote.imaging.picture import MAX_PIXELS, Header, Picture, check_bytes, max_bytes

__all__ = ["MAX_PIXELS", "Header", "Picture", "Source", "read_header", "read_image"]

Source = bytes | str | os.PathLike[str] | Image.Image | np.ndarray | Picture | Header

_SMALL_FILE_BYTES = 2**21
"""A file up to this size is read in one call and closed."""

# These log a file's oddities, which either do no harm or end in an InputError.
for _library in ("tifffile", "imagecodecs"):
    logging.getLogger(_library).addHandler(logging.NullHandler())
    logging.getLogger(_library).propagate = False


def read_image(source: Source, max_pixels: int = MAX_PIXELS, mpp: float | None = None) -> Picture:
    """Decode a source to upright 8-bit RGB, or raise an InputError that names the cause.

    `mpp` replaces the file's own scale, even one that is corrupt or not square.
    """
    return read_header(source, max_pixels).decode(mpp)


def read_header(source: Source, max_pixels: int = MAX_PIXELS) -> Header:
    """Find an image's size and scale without decoding it. Raises an InputError for any fault that the header shows.

    A file of over 2 MB stays open until its Header is dropped.
    """
    if isinstance(source, (bytes, bytearray, memoryview)):
        return _read_bytes(bytes(source), max_pixels)
    if isinstance(source, Header):
        return source
    if isinstance(source, Picture):
        pixels = source.pixels
        return Header(pixels.shape[0], pixels.shape[1], lambda: pixels, (source.mpp,) * 2 if source.mpp else None)
    if isinstance(source, np.ndarray):
        return in_memory.array_header(source, max_pixels)
    if isinstance(source, str | os.PathLike):
        content = _open_path(Path(source))
        return _read_bytes(content, max_pixels) if isinstance(content, bytes) else _read_own_file(content, max_pixels)
    if isinstance(source, Image.Image):
        return _read_pillow(source, max_pixels)
    kind = type(source).__name__
    raise InputError("not_an_image", f"Expected a path, bytes, a PIL image or a NumPy array, not {kind}.")


def _open_path(path: Path) -> bytes | BinaryIO:
    """The bytes of a small file or a pipe, or else the open file."""
    try:
        file = path.open("rb")
        if (size := os.fstat(file.fileno()).st_size) > _SMALL_FILE_BYTES:
            return file
        with file:
            data = file.read() if size and file.seekable() else file.read(max_bytes(MAX_PIXELS) + 1)
    except FileNotFoundError as error:
        raise InputError("file_not_found", "There is no such file.") from error
    except (OSError, ValueError) as error:
        raise InputError("unreadable", f"The file can't be read: {getattr(error, 'strerror', error)}.") from error
    check_bytes(len(data), MAX_PIXELS)
    return data


def _read_bytes(data: bytes, max_pixels: int) -> Header:
    kind = find_format(data[:SIGNATURE_BYTES])
    if kind != "TIFF":
        return _read_file(io.BytesIO(data), max_pixels, kind)
    if len(data) <= _SMALL_FILE_BYTES and (header := tiff_baseline.read_header(data, max_pixels)):
        return header
    return _read_own_file(io.BytesIO(data), max_pixels)


def _read_own_file(file: BinaryIO, max_pixels: int) -> Header:
    """Close the file with its Header. tifffile's objects form a cycle, which would keep it until a full collection."""
    try:
        header = _read_file(file, max_pixels)
    except BaseException:
        file.close()
        raise
    weakref.finalize(header, file.close)
    return header


def _read_file(file: BinaryIO, max_pixels: int, kind: str | None = None) -> Header:
    size = 0
    try:
        kind = kind or find_format(file.read(SIGNATURE_BYTES))
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        if kind == "TIFF":
            from histovote.imaging.formats import tiff  # Importing tifffile would slow every start.

            return tiff.read_header(file, size, max_pixels)
        return common.read_header(file, kind, size, max_pixels)
    except InputError:
        raise
    except Exception as error:  # Decoders raise every type there is.
        raise decoding_error(kind or "image", error, file) from error


def _read_pillow(image: Image.Image, max_pixels: int) -> Header:
    # Pillow misreads planar and part-filled TIFFs of over 8 bits, so those are read from their file.
    deep = max(getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (8,))) > 8
    if deep and image.tell() == 0 and getattr(image, "tile", None) and (file := getattr(image, "fp", None)):
        file.seek(0)
        return _read_file(file, max_pixels)
    try:
        return in_memory.pillow_header(image, max_pixels)
    except InputError:
        raise
    except Exception as error:
        raise decoding_error("image", error) from error
