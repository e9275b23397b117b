"""TIFFs of no scanner's own format, read piece by piece. OpenSlide takes no strips, nor the pyramid of an OME-TIFF."""

import itertools
import math
import threading
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
import tifffile
from PIL import Image

from histovote.arrays import Pixels
from histovote.imaging.formats.tiff import MAX_PAGES
from histovote.slides.sources import CACHE_BYTES, Box, Level, on_white

_RAW_ROWS = 16


def streams(tiff: tifffile.TiffFile) -> bool:
    """Whether the file is one upright 8-bit colour image, stored in pieces small enough to keep several."""
    first, *others = _pages(tiff.pages)
    return _is_plain(first) and all(other.imagewidth < first.imagewidth or other.is_mask for other in others)


def _pages(pages: Iterable[tifffile.TiffPage | tifffile.TiffFrame]) -> list[tifffile.TiffPage]:
    return [page.aspage() for page in itertools.islice(pages, MAX_PAGES)]


def _is_plain(page: tifffile.TiffPage) -> bool:
    jpeg = page.compression == tifffile.COMPRESSION.JPEG and page.photometric == tifffile.PHOTOMETRIC.YCBCR
    return (
        (page.photometric == tifffile.PHOTOMETRIC.RGB or (jpeg and page.planarconfig == tifffile.PLANARCONFIG.CONTIG))
        and (page.bitspersample, page.dtype, page.imagedepth) == (8, np.uint8, 1)
        and (page.samplesperpixel, *page.extrasamples) in ((3,), (4, tifffile.EXTRASAMPLE.UNASSALPHA))
        and page.tags.valueof("Orientation", 1) == 1
        and math.prod(_piece_shape(page)) * page.samplesperpixel <= CACHE_BYTES // 8
    )


def _pyramid(tiff: tifffile.TiffFile) -> list[tifffile.TiffPage]:
    """The first page and its reduced copies. A label or a photograph of the slide is untiled, or of another shape."""
    first, *others = _pages(tiff.pages)
    levels = _pages(first.pages or ()) + [page for page in others if page.is_tiled]

    def is_copy(page: tifffile.TiffPage) -> bool:
        scale = page.imagewidth / first.imagewidth
        slack = 1 + first.imagelength / first.imagewidth
        return scale < 1 and abs(page.imagelength - first.imagelength * scale) <= slack and _is_plain(page)

    return [first, *filter(is_copy, levels)]


def _downsample(first: tifffile.TiffPage, page: tifffile.TiffPage) -> float:
    """A level's size is rounded, so the ratio of sizes is only near the whole number that its writer used."""
    ratio = first.imagewidth / page.imagewidth
    return round(ratio) if abs(first.imagewidth / round(ratio) - page.imagewidth) < 1 else ratio


def _piece_shape(page: tifffile.TiffPage) -> tuple[int, int]:
    if page.is_tiled:
        return page.tilelength, page.tilewidth
    # An uncompressed image is often one strip, but can be cut anywhere.
    return _RAW_ROWS if page.is_final else page.rowsperstrip, page.imagewidth


class TiffSource:
    def __init__(self, tiff: tifffile.TiffFile) -> None:
        self._tiff = tiff
        self._pages = _pyramid(tiff)
        first = self._pages[0]
        self.levels = [Level(page.imagewidth, page.imagelength, _downsample(first, page)) for page in self._pages]
        self.bounds: Box = (0, 0, first.imagewidth, first.imagelength)
        self._lock = threading.Lock()
        self._piece = lru_cache(CACHE_BYTES // (math.prod(_piece_shape(first)) * first.shaped[-1]))(self._decode)

    def read(self, level: int, box: Box) -> Pixels:
        x, y, width, height = box
        page = self._pages[level]
        tall, wide = _piece_shape(page)
        planes, samples = page.shaped[0], page.shaped[-1]
        pixels = np.full((height, width, planes, samples), 255, np.uint8)
        tops, lefts = range(y - y % tall, y + height, tall), range(x - x % wide, x + width, wide)
        for plane, top, left in itertools.product(range(planes), tops, lefts):
            piece = self._piece(level, plane, top, left)
            if piece is not None:
                part = piece[max(y - top, 0) : y + height - top, max(x - left, 0) : x + width - left]
                pixels[max(top - y, 0) :, max(left - x, 0) :, plane][: len(part), : part.shape[1]] = part
        flat = pixels.reshape(height, width, -1)
        return on_white(Image.fromarray(flat)) if page.extrasamples else flat

    def _decode(self, level: int, plane: int, top: int, left: int) -> Pixels | None:
        """One tile or strip, or None where a sparse file has none."""
        page = self._pages[level]
        tall, wide = _piece_shape(page)
        if page.is_final and not page.is_tiled:
            rows, row_bytes = min(tall, page.imagelength - top), wide * page.shaped[-1]
            data = self._bytes(page.dataoffsets[0] + (plane * page.imagelength + top) * row_bytes, rows * row_bytes)
            return np.frombuffer(data, np.uint8).reshape(rows, wide, -1)
        down, across = math.ceil(page.imagelength / tall), math.ceil(page.imagewidth / wide)
        index = (plane * down + top // tall) * across + left // wide
        if not page.databytecounts[index]:
            return None
        data = self._bytes(page.dataoffsets[index], page.databytecounts[index])
        piece = page.decode(data, index, jpegtables=page.jpegtables)[0]
        return None if piece is None else piece[0]

    def _bytes(self, offset: int, count: int) -> bytes:
        with self._lock:
            self._tiff.filehandle.seek(offset)
            data = self._tiff.filehandle.read(count)
        if len(data) < count:
            raise ValueError("the file ends early")
        return data

    def close(self) -> None:
        self._piece.cache_clear()
        self._tiff.close()
