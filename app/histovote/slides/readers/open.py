"""Finding slides, choosing the reader for each, and settling its scale."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import openslide
import tifffile

from histovote.errors import InputError
from histovote.imaging.decode import MAX_PIXELS, read_image
from histovote.imaging.files import find_images
from histovote.imaging.formats.tiff import find_mpp
from histovote.imaging.resample import MAX_MPP, MIN_MPP
from histovote.imaging.windows import MAX_ENLARGEMENT
from histovote.slides.errors import corrupt, reading
from histovote.slides.readers.slide import Slide
from histovote.slides.readers.sources import OpenSlideSource, PictureSource, Source, open_with_openslide
from histovote.slides.readers.tiff import TiffSource, is_jpeg, pyramid, streams

SCANNER_SUFFIXES = frozenset({".svs", ".ndpi", ".mrxs", ".dcm", ".scn", ".bif", ".vms", ".vmu", ".svslide", ".czi"})
SLIDE_SUFFIXES = SCANNER_SUFFIXES | {".tif", ".tiff", ".btf", ".tf8"}

MAX_LENGTH_MM = 250
"""Longer than the glass of any whole mount."""
MAX_PLAIN_PIXELS = 400_000_000
"""For images that must be decoded whole."""

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_GIVE_MPP = "Give its micrometres per pixel with --mpp: about 0.5 for a 20x scan, and 0.25 for 40x."

Place = str | os.PathLike[str]
Mpp = tuple[float, float] | None


def find_slides(places: Place | Iterable[Place]) -> list[Path]:
    """The slides that were named or lie in the named folders, each once, by absolute path."""
    found: dict[object, Path] = {}
    for place in [places] if isinstance(places, str | os.PathLike) else places:
        # Not resolved: a link's name is often the only readable one that a slide has.
        place = Path(os.path.abspath(place))  # noqa: PTH100
        paths = find_images(place, suffixes=SLIDE_SUFFIXES) if place.is_dir() else [place]
        if not paths:
            raise InputError(
                "no_slides",
                f"{place} holds no slides ({', '.join(sorted(SLIDE_SUFFIXES))}). Name any other image by itself.",
            )
        for path in paths:
            found.setdefault(_dicom_series(path) or os.path.realpath(path), path)
    return list(found.values())


def _dicom_series(path: Path) -> str | None:
    """A DICOM slide is several files, and each of them opens all of it."""
    if path.suffix.lower() == ".dcm":
        with suppress(openslide.OpenSlideError), open_with_openslide(path) as slide:
            return slide.properties.get("dicom.SeriesInstanceUID")
    return None


@contextmanager
def open_slide(path: Path, mpp: float | None, tile_mpp: float) -> Iterator[Slide]:
    """Open a slide to take tiles at `tile_mpp` from. `mpp` overrides the file's own."""
    with reading():
        source, stated = _open_source(path)
    with closing(source):
        scale = (mpp, mpp) if mpp else _believe(stated)
        if max(scale) > tile_mpp * MAX_ENLARGEMENT:
            raise InputError(
                "too_coarse",
                f"The slide is too coarse: it has {max(scale):.3g} mpp, and tiles need {tile_mpp:.3g}, or at worst "
                f"{tile_mpp * MAX_ENLARGEMENT:.3g}. If that scale is wrong, give the right one with --mpp.",
            )
        if (length := max(source.bounds[2:]) * max(scale) / 1000) > MAX_LENGTH_MM:
            raise InputError(
                "too_large",
                f"At {max(scale):.3g} mpp the slide would be {length:,.0f} mm long, and the limit is {MAX_LENGTH_MM}. "
                "If that scale is wrong, give the right one with --mpp.",
            )
        yield Slide(source, scale)


def _believe(stated: Mpp) -> tuple[float, float]:
    if stated is None:
        raise InputError("no_mpp", f"The slide states no scale that a microscope could have. {_GIVE_MPP}")
    if not all(MIN_MPP <= mpp <= MAX_MPP for mpp in stated) or max(stated) > 2 * min(stated):
        raise InputError(
            "no_mpp", f"The slide claims {stated[0]:.4g} x {stated[1]:.4g} mpp, which no scanner has. {_GIVE_MPP}"
        )
    return stated


def _open_source(path: Path) -> tuple[Source, Mpp]:
    with path.open("rb") as file:
        is_tiff = file.read(4) in _TIFF_STARTS
    vendor = openslide.OpenSlide.detect_format(path)
    if vendor is None and path.suffix.lower() in SCANNER_SUFFIXES:
        beside = " (it needs the folder of the same name beside it)" if path.suffix.lower() == ".mrxs" else ""
        raise corrupt(f"OpenSlide doesn't recognise this {path.suffix} file{beside}")
    if is_tiff and vendor in (None, "generic-tiff", "aperio") and (opened := _open_tiff(path, vendor)):
        return opened
    if vendor in (None, "generic-tiff"):
        return _open_plain(path)
    scanned = OpenSlideSource(open_with_openslide(path))
    return scanned, scanned.mpp


def _open_tiff(path: Path, vendor: str | None) -> tuple[Source, Mpp] | None:
    """None leaves an Aperio slide to OpenSlide, and any other file to the decoder, which explains what it refuses."""
    with ExitStack() as stack:
        tiff = stack.enter_context(tifffile.TiffFile(path))
        mpp, page = find_mpp(tiff), tiff.pages.first
        # Aperio's JPEG 2000 and its missing tiles have meanings of their own.
        if vendor == "aperio" and not all(is_jpeg(each) and all(each.databytecounts) for each in pyramid(tiff)):
            return None
        source: Source
        if streams(tiff):
            source = TiffSource(tiff)
            stack.pop_all()
        elif vendor and page.samplesperpixel >= 3 and page.imagewidth * page.imagelength > MAX_PIXELS:
            source = OpenSlideSource(open_with_openslide(path))
        else:
            return None
        return source, (mpp, mpp) if mpp else None


def _open_plain(path: Path) -> tuple[Source, Mpp]:
    try:
        picture = read_image(path, max_pixels=MAX_PLAIN_PIXELS)
    except InputError as error:
        if error.code != "too_large":
            raise
        raise InputError(
            "too_large",
            f"An image of this kind is decoded whole, and this one is over the limit of {MAX_PLAIN_PIXELS // 10**6} "
            "megapixels. Save it as a tiled 8-bit TIFF, which has no limit: vips tiffsave IN OUT.tif --tile --pyramid",
        ) from error
    return PictureSource(picture), (picture.mpp, picture.mpp) if picture.mpp else None
