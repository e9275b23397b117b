"""TIFFs, read piece by piece.

OpenSlide takes no strips, nor the pyramid of an OME-TIFF, and it is several times slower on JPEG tiles.
"""

import io
import itertools
import math
import threading
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
import tifffile
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from histovote.arrays import Pixels
from histovote.imaging.formats.tiff import MAX_PAGES
from histovote.imaging.profiles import find_transform
from histovote.slides.readers.sources import CACHE_BYTES, Box, Level, on_white

_RAW_ROWS = 16
_JPEG_START = b"\xff\xd8"
_JPEG_IS_RGB = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
"""Adobe's marker. Without it, a decoder takes Aperio's RGB tiles for YCbCr."""


def streams(tiff: tifffile.TiffFile) -> bool:
    """Whether the file is one upright 8-bit colour image, stored in pieces small enough to keep several."""
    first, *others = _pages(tiff.pages)
    return _is_plain(first) and all(other.imagewidth < first.imagewidth or other.is_mask for other in others)


def is_jpeg(page: tifffile.TiffPage) -> bool:
    return page.compression == tifffile.COMPRESSION.JPEG


def _pages(pages: Iterable[tifffile.TiffPage | tifffile.TiffFrame]) -> list[tifffile.TiffPage]:
    return [page.aspage() for page in itertools.islice(pages, MAX_PAGES)]


def _is_plain(page: tifffile.TiffPage) -> bool:
    jpeg = is_jpeg(page) and page.photometric == tifffile.PHOTOMETRIC.YCBCR
    return (
        (page.photometric == tifffile.PHOTOMETRIC.RGB or (jpeg and page.planarconfig == tifffile.PLANARCONFIG.CONTIG))
        and (page.bitspersample, page.sampleformat, page.imagedepth) == (8, tifffile.SAMPLEFORMAT.UINT, 1)
        and (page.samplesperpixel, *page.extrasamples) in ((3,), (4, tifffile.EXTRASAMPLE.UNASSALPHA))
        and page.compression != tifffile.COMPRESSION.PNG  # Its codec is unsafe on damaged data.
        and page.tags.valueof("Orientation", 1) == 1
        and math.prod(_piece_shape(page)) * page.samplesperpixel <= CACHE_BYTES // 8
    )


def pyramid(tiff: tifffile.TiffFile) -> list[tifffile.TiffPage]:
    """The first page and its reduced copies. A label or a photograph of the slide is untiled, or of another shape."""
    first, *others = _pages(tiff.pages)
    levels = _pages(first.pages or ()) + [page for page in others if page.is_tiled]

    def is_copy(page: tifffile.TiffPage) -> bool:
        scale = page.imagewidth / first.imagewidth
        slack = 1 + first.imagelength / first.imagewidth
        return scale < 1 and abs(page.imagelength - first.imagelength * scale) <= slack and _is_plain(page)

    return [first, *sorted(filter(is_copy, levels), key=lambda page: -page.imagewidth)]


def _downsample(first: tifffile.TiffPage, page: tifffile.TiffPage) -> float:
    """A level's size is rounded, so the ratio of sizes is only near the whole number that its writer used."""
    ratio = first.imagewidth / page.imagewidth
    return round(ratio) if abs(first.imagewidth / round(ratio) - page.imagewidth) < 1 else ratio


def _piece_shape(page: tifffile.TiffPage) -> tuple[int, int]:
    if page.is_tiled:
        return page.tilelength, page.tilewidth
    # An uncompressed image is often one strip, but can be cut anywhere.
    return _RAW_ROWS if page.is_final else page.rowsperstrip, page.imagewidth


class _Layer:
    """A page, or a page of JPEG tiles decoded at a half, a quarter or an eighth, which costs less than decoding it."""

    def __init__(self, page: tifffile.TiffPage, downsample: float, shrink: int = 1) -> None:
        self.page, self.shrink = page, shrink
        self.level = Level(page.imagewidth // shrink, page.imagelength // shrink, downsample * shrink)
        tall, wide = _piece_shape(page)
        self.tall, self.wide = tall // shrink, wide // shrink
        self.down, self.across = math.ceil(page.imagelength / tall), math.ceil(page.imagewidth / wide)
        self.planes, self.samples = page.shaped[0], page.shaped[-1]
        if len(page.databytecounts) < self.planes * self.down * self.across and not page.is_final:
            raise ValueError("it has too few tiles for its size")
        self.raw = page.is_final and not page.is_tiled
        # These two read the file when first asked, which threads must not do.
        self._decode = page.decode
        is_rgb = page.photometric == tifffile.PHOTOMETRIC.RGB and not page.is_jfif
        tables = (page.jpegtables or b"")[2:-2]
        self._jpeg_head = _JPEG_START + (_JPEG_IS_RGB if is_rgb else b"") + tables

    def decode(self, data: bytes, index: int) -> Pixels:
        if self.shrink == 1:
            piece: Pixels = np.asarray(self._decode(data, index, jpegtables=self.page.jpegtables)[0])[0]
            return piece
        if not data.startswith(_JPEG_START):
            raise ValueError("a tile is no JPEG")
        try:
            image = JpegImageFile(io.BytesIO(self._jpeg_head + data[2:]))
            image.draft(None, (self.wide, self.tall))
            if (image.mode, image.size) != ("RGB", (self.wide, self.tall)):
                raise ValueError("a JPEG tile has the wrong shape")
            return np.asarray(image)
        except (SyntaxError, OSError) as error:
            raise ValueError(f"a JPEG tile is damaged ({error})") from error


def _layers(tiff: tifffile.TiffFile) -> list[_Layer]:
    pages = pyramid(tiff)
    stored = [_Layer(page, _downsample(pages[0], page)) for page in pages]
    layers = []
    for layer, coarser in zip(stored, [*(each.level.downsample for each in stored[1:]), math.inf], strict=True):
        page, downsample = layer.page, layer.level.downsample
        layers.append(layer)
        if is_jpeg(page) and page.is_tiled and layer.samples == 3 and layer.tall % 8 == layer.wide % 8 == 0:
            most = min(0.9 * coarser / downsample, page.imagewidth, page.imagelength)
            layers += [_Layer(page, downsample, shrink) for shrink in (2, 4, 8) if shrink < most]
    return layers


class TiffSource:
    def __init__(self, tiff: tifffile.TiffFile) -> None:
        self._tiff = tiff
        self._layers = _layers(tiff)
        self.levels = [layer.level for layer in self._layers]
        self.bounds: Box = (0, 0, self.levels[0].width, self.levels[0].height)
        self._lock = threading.Lock()
        profile = None if tiff.is_svs else tiff.pages.first.iccprofile
        self._to_srgb = find_transform(profile, "RGB") if profile else None
        largest = max(layer.tall * layer.wide * layer.samples for layer in self._layers)
        self._piece = lru_cache(CACHE_BYTES // largest)(self._read_piece)

    def read(self, level: int, box: Box) -> Pixels:
        x, y, width, height = box
        layer = self._layers[level]
        pixels = np.full((height, width, layer.planes, layer.samples), 255, np.uint8)
        tops = range(y - y % layer.tall, y + height, layer.tall)
        lefts = range(x - x % layer.wide, x + width, layer.wide)
        for plane, top, left in itertools.product(range(layer.planes), tops, lefts):
            if (piece := self._piece(layer, plane, top, left)) is not None:
                part = piece[max(y - top, 0) : y + height - top, max(x - left, 0) : x + width - left]
                pixels[max(top - y, 0) :, max(left - x, 0) :, plane][: len(part), : part.shape[1]] = part
        flat = pixels.reshape(height, width, -1)
        rgb = on_white(Image.fromarray(flat)) if flat.shape[2] == 4 else flat
        return np.asarray(self._to_srgb.apply(Image.fromarray(rgb))) if self._to_srgb else rgb

    def _read_piece(self, layer: _Layer, plane: int, top: int, left: int) -> Pixels | None:
        """One tile or strip, or None where a sparse file has none."""
        page = layer.page
        if layer.raw:
            rows, row_bytes = min(layer.tall, page.imagelength - top), layer.wide * layer.samples
            data = self._bytes(page.dataoffsets[0] + (plane * page.imagelength + top) * row_bytes, rows * row_bytes)
            return np.frombuffer(data, np.uint8).reshape(rows, layer.wide, -1)
        index = (plane * layer.down + top // layer.tall) * layer.across + left // layer.wide
        count = page.databytecounts[index]
        return layer.decode(self._bytes(page.dataoffsets[index], count), index) if count else None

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
