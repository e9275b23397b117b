"""The pixels of TIFF pages, read piece by piece. A piece is one of the file's own tiles or strips.

OpenSlide reads neither strips nor the pyramid of an OME-TIFF, and it is several times slower on JPEG tiles.
"""

import io
import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial

import imagecodecs
import numpy as np
import tifffile
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG, TiffPage

from histovote.arrays import Pixels
from histovote.imaging.formats.tiff import alpha, packed_bits
from histovote.imaging.to_rgb import Samples, find_transform, full_scale, to_rgb
from histovote.slides.readers.slide import CACHE_BYTES, Box, Level

Planes = Sequence[TiffPage]
"""One image: a colour page, or three grey pages for red, green and blue."""

APERIO_JPEG_2000 = (COMPRESSION.APERIO_JP2000_RGB, COMPRESSION.APERIO_JP2000_YCBC)

_YCBCR_CODECS = (COMPRESSION.JPEG, COMPRESSION.JPEG2000, COMPRESSION.JPEG_2000_LOSSY, *APERIO_JPEG_2000)
_RAW_ROWS = 16
_DEPTH_SAMPLE = 16
_JPEG_START, _JPEG_SCAN = b"\xff\xd8", b"\xff\xda"
_JPEG_IS_RGB = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
"""Adobe's marker. Without it, a decoder takes Aperio's RGB tiles for YCbCr."""


def is_streamable(planes: Planes) -> bool:
    """Whether an image is upright colour, stored in pieces small enough to keep several."""
    page = planes[0]
    if len(planes) == 3:
        colour = all((each.photometric, each.shape) == (PHOTOMETRIC.MINISBLACK, page.shape[:2]) for each in planes)
    else:
        # JPEG's decoder converts YCbCr. JPEG 2000's may not, which the pixels then show.
        ycbcr = page.compression in _YCBCR_CODECS and page.planarconfig == PLANARCONFIG.CONTIG
        models = (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR) if ycbcr else (PHOTOMETRIC.RGB,)
        colour = len(planes) == 1 and page.samplesperpixel in (3, 4) and page.photometric in models
    return (
        colour
        and page.dtype in (np.uint8, np.uint16, np.float32)
        and isinstance(page.bitspersample, int)
        and (page.imagedepth, page.tags.valueof("Orientation", 1)) == (1, 1)
        and _piece_bytes(page) <= CACHE_BYTES // 8
    )


def stored_bounds(page: TiffPage) -> Box | None:
    """The box round the tiles that a sparse page holds. OpenSlide reports the same, and QuPath counts from it."""
    if not page.is_tiled or all(page.databytecounts) or not any(page.databytecounts):
        return None
    across, down = math.ceil(page.imagewidth / page.tilewidth), math.ceil(page.imagelength / page.tilelength)
    rows, cols = np.divmod(np.flatnonzero(page.databytecounts[: across * down]), across)
    left, top = int(cols.min()) * page.tilewidth, int(rows.min()) * page.tilelength
    right, bottom = (int(cols.max()) + 1) * page.tilewidth, (int(rows.max()) + 1) * page.tilelength
    return left, top, min(right, page.imagewidth) - left, min(bottom, page.imagelength) - top


def _piece_shape(page: TiffPage) -> tuple[int, int]:
    if page.is_tiled:
        return page.tilelength, page.tilewidth
    # An uncompressed image is often one strip, but can be cut anywhere.
    return _RAW_ROWS if page.is_final and page.bitspersample % 8 == 0 else page.rowsperstrip, page.imagewidth


def _piece_bytes(page: TiffPage) -> int:
    return math.prod(_piece_shape(page)) * page.samplesperpixel * np.dtype(page.dtype).itemsize


class _Pieces:
    """How a page is divided. With `shrink`, JPEG tiles are decoded that many times smaller, which is quicker."""

    def __init__(self, page: TiffPage, shrink: int) -> None:
        self.page, self.shrink = page, shrink
        tall, wide = _piece_shape(page)
        self.tall, self.wide = tall // shrink, wide // shrink
        self.down, self.across = math.ceil(page.imagelength / tall), math.ceil(page.imagewidth / wide)
        self.planes, self.samples = page.shaped[0], page.shaped[-1]
        self.raw = page.is_final and not page.is_tiled and page.bitspersample % 8 == 0
        self.dtype = np.dtype(page.dtype)
        if len(page.databytecounts) < self.planes * self.down * self.across and not page.is_final:
            raise ValueError("it has too few tiles for its size")
        # These two read the file when first asked, which threads must not do.
        self._decode = page.decode
        is_rgb = page.photometric == PHOTOMETRIC.RGB and not page.is_jfif
        self._jpeg_head = _JPEG_START + (_JPEG_IS_RGB if is_rgb else b"") + (page.jpegtables or b"")[2:-2]

    def decode(self, data: bytes, index: int) -> Samples:
        if self.page.compression == COMPRESSION.PNG:  # tifffile's codec for it is unsafe on damaged data.
            return np.atleast_3d(imagecodecs.spng_decode(data))
        if self.shrink == 1:
            return np.asarray(np.asarray(self._decode(data, index, jpegtables=self.page.jpegtables)[0])[0])
        if not data.startswith(_JPEG_START):
            raise ValueError("a tile is no JPEG")
        # A page's tiles share a header, and parsing it each time would add a third to the cost of a 40x slide.
        data, mode = self._jpeg_head + data[2:], "RGB" if self.samples == 3 else "L"
        scan = data.rfind(_JPEG_SCAN) + 2
        header = data[: scan + int.from_bytes(data[scan : scan + 2])]
        try:
            if _jpeg_shape(header) != (mode, (self.page.tilewidth, self.page.tilelength)):
                raise ValueError("its shape is wrong")
            image = Image.frombytes(mode, (self.wide, self.tall), data, "jpeg", (mode, "", self.shrink, 0))
        except (SyntaxError, OSError, ValueError) as error:
            raise ValueError(f"a JPEG tile is damaged ({error})") from error
        return np.asarray(image).reshape(self.tall, self.wide, self.samples)


@lru_cache(16)
def _jpeg_shape(header: bytes) -> tuple[str, tuple[int, int]]:
    image = JpegImageFile(io.BytesIO(header))
    return image.mode, image.size


class TiffReader:
    """Makes levels of one file's pages. They share a cache of decoded pieces."""

    def __init__(self, tiff: tifffile.TiffFile, images: Sequence[Planes]) -> None:
        self._file, self._lock = tiff.filehandle, threading.Lock()
        self._piece = lru_cache(CACHE_BYTES // max(_piece_bytes(planes[0]) for planes in images))(self._read_piece)
        profile = None if tiff.is_svs else images[0][0].iccprofile
        self._profile = profile if profile and find_transform(profile, "RGB") else None
        self._bits = {planes[0]: self._find_bits(planes[0]) for planes in images}

    def _find_bits(self, page: TiffPage) -> int:
        """The depth that a page's samples fill, which 16 bits often don't. Floats from 0 to 1 have a depth of 1."""
        if page.dtype == np.uint8 or packed_bits(page):
            return page.bitspersample
        pieces = _Pieces(page, 1)

        def brightest() -> Iterator[Samples]:
            for number in np.random.default_rng(0).permutation(pieces.down * pieces.across).tolist():
                row, col = divmod(number, pieces.across)
                if (piece := self._read_piece(pieces, 0, row * pieces.tall, col * pieces.wide)) is not None:
                    yield piece[..., :3].max()

        sample = np.array([0, *itertools.islice(filter(None, brightest()), _DEPTH_SAMPLE)], page.dtype)
        return int(full_scale(sample, None)).bit_length()

    def level(self, planes: Planes, full_width: int) -> Level:
        page = planes[0]
        # A level's size is rounded, so the ratio of sizes is only near the whole number that its writer used.
        ratio = full_width / page.imagewidth
        downsample = round(ratio) if abs(full_width / round(ratio) - page.imagewidth) < 1 else ratio
        scalable = all(
            (each.compression, each.bitspersample, each.is_tiled) == (COMPRESSION.JPEG, 8, True)
            and each.tilewidth % 8 == each.tilelength % 8 == 0
            for each in planes
        )
        shrinks = [shrink for shrink in (2, 4, 8) if scalable and shrink < min(page.imagewidth, page.imagelength)]

        def shrunk(shrink: int, downsample: float, *reduced: Level) -> Level:
            read = partial(self._read, [_Pieces(each, shrink) for each in planes])
            return Level(page.imagewidth // shrink, page.imagelength // shrink, downsample, read, reduced)

        return shrunk(1, downsample, *(shrunk(shrink, shrink) for shrink in shrinks if page.shaped[-1] != 4))

    def _read(self, pages: list[_Pieces], box: Box) -> Pixels:
        x, y, width, height = box
        planes = [(page, plane) for page in pages for plane in range(page.planes)]
        pixels = np.empty((height, width, len(planes), pages[0].samples), pages[0].dtype)
        bits = self._bits[pages[0].page]
        for number, (page, plane) in enumerate(planes):
            tops = range(y - y % page.tall, y + height, page.tall)
            for top, left in itertools.product(tops, range(x - x % page.wide, x + width, page.wide)):
                place = pixels[max(top - y, 0) : top + page.tall - y, max(left - x, 0) : left + page.wide - x, number]
                if (piece := self._piece(page, plane, top, left)) is None:
                    place[:] = 2**bits - 1
                else:
                    place[:] = piece[max(y - top, 0) : y + height - top, max(x - left, 0) : x + width - left]
        return to_rgb(pixels.reshape(height, width, -1), alpha=alpha(pages[0].page), bits=bits, profile=self._profile)

    def _read_piece(self, pieces: _Pieces, plane: int, top: int, left: int) -> Samples | None:
        """One tile or strip, or None where a sparse file has none."""
        page = pieces.page
        if pieces.raw:
            rows, row_bytes = (
                min(pieces.tall, page.imagelength - top),
                pieces.wide * pieces.samples * pieces.dtype.itemsize,
            )
            data = self._bytes(page.dataoffsets[0] + (plane * page.imagelength + top) * row_bytes, rows * row_bytes)
            return np.frombuffer(data, pieces.dtype.newbyteorder(page.parent.byteorder)).reshape(rows, pieces.wide, -1)
        index = (plane * pieces.down + top // pieces.tall) * pieces.across + left // pieces.wide
        count = page.databytecounts[index]
        return pieces.decode(self._bytes(page.dataoffsets[index], count), index) if count else None

    def _bytes(self, offset: int, count: int) -> bytes:
        if offset + count > self._file.size:
            raise ValueError("the file ends early")
        with self._lock:
            self._file.seek(offset)
            return self._file.read(count)

    def close(self) -> None:
        self._piece.cache_clear()
