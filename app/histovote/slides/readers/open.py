"""Choosing the reader for a slide, and finding its scale."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import openslide
import tifffile

from histovote.errors import InputError
from histovote.imaging.decode import MAX_PIXELS, read_image
from histovote.imaging.files import SCANNER_SUFFIXES
from histovote.imaging.resample import MAX_MPP, MIN_MPP
from histovote.imaging.windows import MAX_ENLARGEMENT
from histovote.slides.errors import corrupt, reading, unclear_layout
from histovote.slides.readers.level_check import check_levels, detailed_windows
from histovote.slides.readers.pyramid import Pyramid, StatedMpp, pixel_level
from histovote.slides.readers.slide import Slide
from histovote.slides.readers.tiff import TiffReader, is_jpeg, is_streamable, stored_bounds
from histovote.slides.readers.tiff_scenes import check_brightfield, list_scenes, scene_levels
from histovote.slides.readers.vendor_formats import open_with_openslide, openslide_pyramid

MAX_LENGTH_MM = 250
"""Longer than the glass of any whole mount."""
MAX_PLAIN_PIXELS = 400_000_000
"""For images that must be decoded whole."""

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_GIVE_MPP = "Give its micrometres per pixel with --mpp: about 0.5 for a 20x scan, and 0.25 for 40x."


@contextmanager
def open_slide(path: Path, mpp: float | None, tile_mpp: float, scene: int | None = None) -> Iterator[Slide]:
    """Open a slide to take tiles at `tile_mpp` from. `mpp` replaces the file's own. Raises InputError.

    Threads may share the slide, but all must have finished with it before it is closed.
    """
    with ExitStack() as opened:
        with reading():
            source = _open_source(path, scene, mpp, opened)
        scale = (mpp, mpp) if mpp else _checked_mpp(source.mpp)
        bounds = source.bounds or (0, 0, source.levels[0].width, source.levels[0].height)
        if max(scale) > tile_mpp * MAX_ENLARGEMENT:
            raise InputError(
                "too_coarse",
                f"The slide is too coarse: it has {max(scale):.3g} mpp, and tiles need {tile_mpp:.3g}, or at worst "
                f"{tile_mpp * MAX_ENLARGEMENT:.3g}. If that scale is wrong, give the right one with --mpp.",
            )
        if (length := max(bounds[2:]) * max(scale) / 1000) > MAX_LENGTH_MM:
            raise InputError(
                "too_large",
                f"At {max(scale):.3g} mpp the slide would be {length:,.0f} mm long, and the limit is {MAX_LENGTH_MM}. "
                "If that scale is wrong, give the right one with --mpp.",
            )
        with reading():
            levels = check_levels(source.levels)
            mismatched = sum(len(detailed_windows(level)) > 0 for level in source.levels[len(levels) :])
        yield Slide(levels, bounds, scale, mismatched)


def count_scenes(path: Path) -> int:
    if _detect(path) not in ("tiff", "generic-tiff"):
        return 1
    with tifffile.TiffFile(path) as tiff:
        return len(list_scenes(tiff)) or 1


def _checked_mpp(stated: StatedMpp) -> tuple[float, float]:
    if stated is None:
        raise InputError("no_mpp", f"The slide states no scale that a microscope could have. {_GIVE_MPP}")
    if isinstance(stated, InputError):
        raise InputError(stated.code, f"{stated.message.split('. ')[0].rstrip('.')}. {_GIVE_MPP}")
    if not all(MIN_MPP <= mpp <= MAX_MPP for mpp in stated) or max(stated) > 2 * min(stated):
        raise InputError(
            "no_mpp", f"The slide claims {stated[0]:.4g} x {stated[1]:.4g} mpp, which no scanner has. {_GIVE_MPP}"
        )
    return stated


def _detect(path: Path) -> str | None:
    """OpenSlide's name for the format, or "tiff" for a TIFF that it doesn't read."""
    if path.exists() and not path.is_file():
        raise InputError("unreadable", "It is not an ordinary file.")
    with path.open("rb") as file:
        is_tiff = file.read(4) in _TIFF_STARTS
    vendor = openslide.OpenSlide.detect_format(path)
    if vendor is None and path.suffix.lower() in SCANNER_SUFFIXES:
        beside = " (it needs the folder of the same name beside it)" if path.suffix.lower() == ".mrxs" else ""
        raise corrupt(f"OpenSlide doesn't recognise this {path.suffix} file{beside}")
    return vendor or ("tiff" if is_tiff else None)


def _open_source(path: Path, scene: int | None, mpp: float | None, opened: ExitStack) -> Pyramid:
    kind = _detect(path)
    if kind in ("tiff", "generic-tiff", "aperio") and (source := _open_tiff(path, kind, scene, opened)):
        return source
    if kind in (None, "tiff", "generic-tiff"):
        return _open_plain(path, mpp)
    return openslide_pyramid(opened.enter_context(open_with_openslide(path)))


def _open_tiff(path: Path, kind: str, number: int | None, opened: ExitStack) -> Pyramid | None:
    """None leaves an Aperio slide to OpenSlide, and any other file to the decoder, which explains what it refuses."""
    tiff = opened.enter_context(tifffile.TiffFile(path))
    scenes = list_scenes(tiff)
    if len(scenes) > 1 and not number:
        raise InputError("several_scenes", f"The slide has {len(scenes)} scenes. Choose one by its number.")
    if not scenes:
        return None
    scene = scenes[(number or 1) - 1]
    page, images = scene.page, scene_levels(scene)
    # Aperio's JPEG 2000 and its missing tiles have meanings of their own.
    if kind == "aperio" and not all(is_jpeg(each) and all(each.databytecounts) for each, *_ in images):
        return None
    if is_streamable(scene.planes):
        reader = opened.enter_context(closing(TiffReader(tiff, images)))
        levels = [reader.level(planes, page.imagewidth) for planes in images]
        if len(scene.planes) == 3:
            check_brightfield(levels[-1])
        # QuPath reads an OME-TIFF with Bio-Formats, which crops nothing.
        cropped = kind == "generic-tiff" and page.index == 0 and not tiff.is_ome
        return Pyramid(levels, scene.mpp, stored_bounds(page) if cropped else None)
    if any(other.shape[:2] != page.shape[:2] and other.size > page.size for other in tiff.pages):
        raise unclear_layout("The scan is not 8-bit colour, and the file holds a larger image beside it")
    if (
        kind != "tiff"
        and page.index == 0
        and len(scene.planes) == 1
        and page.samplesperpixel >= 3
        and scene.area > MAX_PIXELS
    ):
        source = openslide_pyramid(opened.enter_context(open_with_openslide(path)))
        return Pyramid(source.levels, scene.mpp, source.bounds)
    return None


def _open_plain(path: Path, mpp: float | None) -> Pyramid:
    try:
        picture = read_image(path, MAX_PLAIN_PIXELS, mpp)
    except InputError as error:
        if error.code != "too_large":
            raise
        raise InputError(
            "too_large",
            f"An image of this kind is decoded whole, and this one is over the limit of {MAX_PLAIN_PIXELS // 10**6} "
            "megapixels. A tiled 8-bit RGB TIFF has no limit: export it as one, as QuPath can.",
        ) from error
    return Pyramid([pixel_level(picture.pixels, 1.0)], (picture.mpp, picture.mpp) if picture.mpp else None)
