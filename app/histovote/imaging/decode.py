"""Reading an image from a file, bytes, an array or a PIL image, in the format that its first bytes show."""

import io
import logging
import os
import re
import weakref
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image

from histovote.errors import InputError
from histovote.imaging.errors import decoding
from histovote.imaging.formats import common, in_memory, tiff_baseline
from histovote.imaging.picture import MAX_PIXELS, Header, Picture, check_bytes, max_bytes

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
        return _read_path(Path(source), max_pixels)
    if isinstance(source, Image.Image):
        return _read_pillow(source, max_pixels)
    kind = type(source).__name__
    raise InputError("not_an_image", f"Expected a path, bytes, a PIL image or a NumPy array, not {kind}.")


def _read_path(path: Path, max_pixels: int) -> Header:
    try:
        file = path.open("rb")
        if (size := os.fstat(file.fileno()).st_size) > _SMALL_FILE_BYTES:
            return _read_own_file(file, max_pixels)
        with file:  # It may be a pipe.
            data = file.read() if size and file.seekable() else file.read(max_bytes(MAX_PIXELS) + 1)
    except FileNotFoundError as error:
        raise InputError("file_not_found", "There is no such file.") from error
    except (OSError, ValueError) as error:
        raise InputError("unreadable", f"The file can't be read: {getattr(error, 'strerror', error)}.") from error
    check_bytes(len(data), MAX_PIXELS)
    return _read_bytes(data, max_pixels)


def _read_bytes(data: bytes, max_pixels: int) -> Header:
    may_be_baseline = len(data) <= _SMALL_FILE_BYTES and READABLE["TIFF"].match(data)
    header = tiff_baseline.read_header(data, max_pixels) if may_be_baseline else None
    return header or _read_own_file(io.BytesIO(data), max_pixels)


def _read_own_file(file: BinaryIO, max_pixels: int) -> Header:
    """Close the file with its Header. tifffile's objects form a cycle, which would keep it until a full collection."""
    try:
        header = _read_file(file, max_pixels)
    except BaseException:
        file.close()
        raise
    weakref.finalize(header, file.close)
    return header


def _read_file(file: BinaryIO, max_pixels: int) -> Header:
    kind = find_format(file.read(SIGNATURE_BYTES))
    with decoding(kind, file):
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        if kind == "TIFF":
            from histovote.imaging.formats import tiff  # Importing tifffile would slow every start.

            return tiff.read_header(file, size, max_pixels)
        return common.read_header(file, kind, size, max_pixels)


def _read_pillow(image: Image.Image, max_pixels: int) -> Header:
    # Pillow misreads planar and part-filled TIFFs of over 8 bits, so those are read from their file.
    deep = max(getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (8,))) > 8
    with decoding("image"):
        if deep and image.tell() == 0 and getattr(image, "tile", None) and (file := getattr(image, "fp", None)):
            file.seek(0)
            return _read_file(file, max_pixels)
        return in_memory.pillow_header(image, max_pixels)


SIGNATURE_BYTES = 132

READABLE = {
    "TIFF": re.compile(rb"II[*+]\0|MM\0[*+]"),
    "PNG": re.compile(rb"\x89PNG"),
    "JPEG": re.compile(rb"\xff\xd8\xff"),
    "WebP": re.compile(rb"RIFF....WEBP", re.DOTALL),
    "BMP": re.compile(rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0", re.DOTALL),
    "JPEG 2000": re.compile(rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51"),
}
_EXPORT = "Export it as PNG or TIFF."
OTHER_FORMATS = {
    rb"GIF8[79]a": f"a GIF, with 256 colours at most. {_EXPORT}",
    rb"....ftyp(avi[fs]|hei[cx]|mif1)": f"a HEIC or AVIF image. {_EXPORT}",
    rb"\xff\x0a|\0\0\0\x0cJXL ": f"a JPEG XL image. {_EXPORT}",
    rb"8BPS": f"a Photoshop document. {_EXPORT}",
    rb"ZISRAWFILE": f"a Zeiss CZI image. {_EXPORT}",
    rb"\xda\xce\xbe\x0a": f"a Nikon ND2 image. {_EXPORT}",
    rb".{128}DICM": "DICOM. If it is a whole slide, use `histovote slide`.",
}
_NO_IMAGE = {
    rb"%PDF-": "a PDF document",
    rb"PK\x03\x04": "a ZIP archive",
    rb"\x1f\x8b": "a gzip archive",
    rb"version https://git-lfs": "a Git LFS pointer, whose image was never fetched",
    rb"\0\x05\x16\x07": "macOS metadata about another file",
    rb"(?i)\s*<(!doctype )?html": "a web page",
}


def find_format(start: bytes) -> str:
    """The name of a readable format, from a file's first `SIGNATURE_BYTES`. Any other file is an InputError."""
    for name, signature in READABLE.items():
        if signature.match(start):
            return name
    if not start:
        raise InputError("empty", "The file is empty: it has 0 bytes.")
    for pattern, other in OTHER_FORMATS.items():
        if re.match(pattern, start, re.DOTALL):
            raise InputError("unsupported_format", f"The file is {other}")
    for pattern, other in _NO_IMAGE.items():
        if re.match(pattern, start, re.DOTALL):
            raise InputError("not_an_image", f"The file is not an image: it is {other}.")
    raise InputError("not_an_image", f"The file is not an image in a format that can be read: {', '.join(READABLE)}.")
