"""The commonest TIFF, one page of plain 8-bit RGB, decoded without the GIL.

The tags are parsed by hand because tifffile takes several times as long for a tile: see `benchmarks.decoders`.
"""

import struct

import imagecodecs

from histovote.imaging.formats.tiff_metadata import resolution_mpp
from histovote.imaging.picture import Header, check_size

_WIDTH, _HEIGHT, _DESCRIPTION, _OFFSETS, _COUNTS = 256, 257, 270, 273, 279
_X_RESOLUTION, _Y_RESOLUTION, _UNIT = 282, 283, 296
_REQUIRED = {258: (8, 8, 8), 262: (2,), 277: (3,)}
"""Bits per sample, RGB, samples per pixel."""
_ALLOWED = {254: {0}, 259: {1, 5, 8, 32773}, 266: {1}, 274: {1}, 284: {1}, 317: {1, 2}, 339: {1}}
"""No subfile; raw, LZW, Deflate or PackBits; usual bit order; upright; interleaved; predictor; unsigned."""
_IGNORED = {269, 271, 272, 278, 285, 297, 305, 306, 315, 316, 33432}
"""Names, dates, page number and rows per strip."""
_READ = {_WIDTH, _HEIGHT, _OFFSETS, _COUNTS, _X_RESOLUTION, _Y_RESOLUTION, _UNIT, *_REQUIRED, *_ALLOWED}
_TYPES = {3: ("H", 1, 2), 4: ("I", 1, 4), 5: ("I", 2, 8)}
"""Short, long and rational: the struct code, the numbers in a value, and its bytes."""

Tags = dict[int, tuple[int, ...]]


def read_header(data: bytes, max_pixels: int) -> Header | None:
    """The header of a baseline file, or None for any file that needs the full reader."""
    try:
        tags = _read_tags(data)
        if tags is None or not _is_plain(tags, len(data)):
            return None
        (height,), (width,), (unit,) = tags[_HEIGHT], tags[_WIDTH], tags.get(_UNIT, (2,))
        (x, x_per), (y, y_per) = tags.get(_X_RESOLUTION, (0, 1)), tags.get(_Y_RESOLUTION, (0, 1))
        resolution = x / x_per, y / y_per
    except (struct.error, KeyError, ValueError, ZeroDivisionError):
        return None
    check_size(height, width, max_pixels)
    return Header(height, width, lambda: imagecodecs.tiff_decode(data), resolution_mpp(resolution, unit), 1, "TIFF")


def _read_tags(data: bytes) -> Tags | None:
    order = "<" if data.startswith(b"II") else ">"
    version, start = struct.unpack_from(f"{order}HI", data, 2)
    if version != 42:
        return None
    (entries,) = struct.unpack_from(f"{order}H", data, start)
    end = start + 2 + 12 * entries
    if data[end : end + 4] != b"\0\0\0\0":
        return None
    tags: Tags = {}
    for number, (tag, kind, count, offset) in enumerate(struct.iter_unpack(f"{order}HHII", data[start + 2 : end])):
        if tag in _READ and tag not in tags:
            code, numbers, size = _TYPES[kind]
            place = offset if count * size > 4 else start + 10 + 12 * number
            tags[tag] = struct.unpack_from(f"{order}{count * numbers}{code}", data, place)
        elif tag not in _IGNORED and not (tag == _DESCRIPTION and data.startswith(b'{"shape"', offset)):
            return None
    return tags


def _is_plain(tags: Tags, size: int) -> bool:
    return (
        all(tags[tag] == value for tag, value in _REQUIRED.items())
        and all(allowed.issuperset(tags.get(tag, ())) for tag, allowed in _ALLOWED.items())
        and all(0 < count <= size - offset for offset, count in zip(tags[_OFFSETS], tags[_COUNTS], strict=True))
    )
