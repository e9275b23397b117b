"""Choosing the reader for a slide, with OpenSlide for vendors' own formats, and finding its scale."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from copy import copy
from pathlib import Path

import numpy as np
import openslide
import tifffile
from PIL import Image

from histovote.arrays import Pixels
from histovote.errors import InputError
from histovote.imaging.decode import read_header
from histovote.imaging.files import FEATURE_SUFFIXES, SCANNER_SUFFIXES
from histovote.imaging.picture import MAX_PIXELS, Scale, is_transposed
from histovote.imaging.resample import MAX_MPP, MIN_MPP
from histovote.imaging.windows import MAX_ENLARGEMENT, WRONG_MPP
from histovote.slides.errors import corrupt, reading, unclear_layout
from histovote.slides.readers.level_check import check_colours, check_levels, detailed_windows
from histovote.slides.readers.slide import CACHE_BYTES, Box, Level, Pyramid, Slide, pixel_level
from histovote.slides.readers.tiff import APERIO_JPEG_2000, TiffReader, is_streamable, stored_bounds
from histovote.slides.readers.tiff_scenes import list_scenes, scene_levels

MAX_LENGTH_MM = 250
"""Longer than the glass of any whole mount."""
MAX_PLAIN_PIXELS = 400_000_000
"""For images that must be decoded whole."""

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_GIVE_MPP = "mpp", "Give its micrometres per pixel with {}: about 0.5 for a 20x scan, and 0.25 for 40x."
_MAX_OBLONG = 5
"""How many times as tall as wide a pixel may be, or as wide as tall."""
_SQUARE = 0.05
"""Sides that differ by no more than this share are a scanner's tolerance."""


@contextmanager
def open_slide(path: Path, mpp: float | None, tile_mpp: float, scene: int | None = None) -> Iterator[Slide]:
    """Open a slide to take tiles at `tile_mpp` from. `mpp` replaces the file's own across. Raises InputError.

    Threads may share the slide, but all must have finished with it before it is closed.
    """
    with ExitStack() as opened:
        with reading():
            source = _open_source(path, scene, opened)
        scale = _scale(source.mpp, mpp)
        bounds = source.bounds or (0, 0, source.levels[0].width, source.levels[0].height)
        if max(scale) > tile_mpp * MAX_ENLARGEMENT:
            raise InputError(
                "too_coarse",
                f"The slide is too coarse: it has {max(scale):.3g} mpp, and tiles need {tile_mpp:.3g}, or at worst "
                f"{tile_mpp * MAX_ENLARGEMENT:.3g}.",
                *WRONG_MPP,
            )
        if (length := max(bounds[2:]) * max(scale) / 1000) > MAX_LENGTH_MM:
            raise InputError(
                "too_large",
                f"At {max(scale):.3g} mpp the slide would be {length:,.0f} mm long, and the limit is {MAX_LENGTH_MM}.",
                *WRONG_MPP,
            )
        with reading():
            levels = check_levels(source.levels)
            mismatched = sum(len(detailed_windows(level)) > 0 for level in source.levels[len(levels) :])
            levels = check_colours(levels, source.separate)
        yield Slide(levels, bounds, scale, mismatched)


def count_scenes(path: Path) -> int:
    if _detect(path) not in ("tiff", "generic-tiff"):
        return 1
    with tifffile.TiffFile(path) as tiff:
        return len(list_scenes(tiff)) or 1


def _scale(stated: Scale, given: float | None) -> tuple[float, float]:
    """A given mpp says how wide a pixel is. One that the file plausibly calls oblong keeps its shape."""
    if isinstance(stated, tuple):
        across, down = stated
        if min(stated) >= MIN_MPP and max(stated) <= min(MAX_MPP, _MAX_OBLONG * min(stated)):
            is_oblong = abs(across / down - 1) > _SQUARE
            return (given, given * down / across if is_oblong else given) if given else stated
        stated = InputError(
            "no_mpp", f"The slide claims {across:.4g} x {down:.4g} mpp, which no scanner has.", *_GIVE_MPP
        )
    if given:
        return given, given
    raise copy(stated or InputError("no_mpp", "The slide states no scale that a microscope could have.", *_GIVE_MPP))


def _detect(path: Path) -> str | None:
    """OpenSlide's name for the format, or "tiff" for a TIFF that it doesn't read."""
    if path.exists() and not path.is_file():
        raise InputError("unreadable", "It is not an ordinary file.")
    with path.open("rb") as file:
        is_tiff = file.read(4) in _TIFF_STARTS
    if path.suffix.lower() in FEATURE_SUFFIXES:
        raise InputError("unsupported_format", "It holds features, not pixels. Only a slide model can answer for it.")
    vendor = openslide.OpenSlide.detect_format(path)
    if vendor is None and path.suffix.lower() in SCANNER_SUFFIXES:
        beside = " (it needs the folder of the same name beside it)" if path.suffix.lower() == ".mrxs" else ""
        raise corrupt(f"OpenSlide doesn't recognise this {path.suffix} file{beside}")
    return vendor or ("tiff" if is_tiff else None)


def _open_source(path: Path, scene: int | None, opened: ExitStack) -> Pyramid:
    kind = _detect(path)
    if kind in ("tiff", "generic-tiff", "aperio") and (source := _open_tiff(path, kind, scene, opened)):
        return source
    if kind in (None, "tiff", "generic-tiff"):
        return _open_plain(path)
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
    if kind == "aperio" and any(
        each.compression in APERIO_JPEG_2000 or not all(each.databytecounts) for each, *_ in images
    ):
        return None
    if is_streamable(scene.planes):
        reader = opened.enter_context(closing(TiffReader(tiff, images)))
        levels = [reader.level(planes, page.imagewidth) for planes in images]
        # QuPath reads an OME-TIFF with Bio-Formats, which crops nothing.
        cropped = kind == "generic-tiff" and page.index == 0 and not tiff.is_ome
        return Pyramid(levels, scene.mpp, stored_bounds(page) if cropped else None, len(scene.planes) == 3)
    if any(other.shape[:2] != page.shape[:2] and other.size > page.size for other in tiff.pages):
        raise unclear_layout("The scan is not plain RGB, and the file holds a larger image beside it")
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


def _open_plain(path: Path) -> Pyramid:
    try:
        header = read_header(path, MAX_PLAIN_PIXELS)
        pixels = header.decode(mpp=1).pixels  # Its own scale is judged later.
    except InputError as error:
        if error.code != "too_large":
            raise
        raise InputError(
            "too_large",
            f"An image of this kind is decoded whole, and this one is over the limit of {MAX_PLAIN_PIXELS // 10**6} "
            "megapixels. A tiled RGB TIFF has no limit: export it as one, as QuPath can.",
        ) from error
    scale = header.scale
    if isinstance(scale, tuple) and is_transposed(header.orientation):
        scale = scale[::-1]
    return Pyramid([pixel_level(pixels, 1.0)], scale)


def open_with_openslide(path: Path) -> openslide.OpenSlide:
    """OpenSlide crashes on some damaged headers, which would end a cohort's run. So a child process tries first."""
    trial = "import os, sys, openslide_bin; openslide_bin.libopenslide1.openslide_open(os.fsencode(sys.argv[1]))"
    child = subprocess.run([sys.executable, "-P", "-c", trial, path], capture_output=True, check=False)
    if child.returncode not in (0, 1):
        raise openslide.OpenSlideError("opening it crashes OpenSlide")
    return openslide.OpenSlide(path)


def openslide_pyramid(slide: openslide.OpenSlide) -> Pyramid:
    slide.set_cache(openslide.OpenSlideCache(CACHE_BYTES))
    properties = dict(slide.properties)
    stated = [float(properties[name]) for name in ("openslide.mpp-x", "openslide.mpp-y") if name in properties]
    bounds = None
    # QuPath crops to the bounds only when it is given all four.
    names = [f"openslide.bounds-{name}" for name in ("x", "y", "width", "height")]
    if all(name in properties for name in names):
        x, y, width, height = (int(properties[name]) for name in names)
        bounds = (x, y, width, height)
    levels = [_level(slide, number) for number in range(slide.level_count)]
    return Pyramid(levels, (stated[0], stated[-1]) if stated else None, bounds)


def _level(slide: openslide.OpenSlide, number: int) -> Level:
    downsample = slide.level_downsamples[number]

    def read(box: Box) -> Pixels:
        # OpenSlide wants the corner in level 0, and blurs unless that falls on a whole pixel of the level.
        image = slide.read_region((round(box[0] * downsample), round(box[1] * downsample)), number, box[2:])
        # What a scanner left out is transparent, and stands for glass.
        if image.getchannel("A").getextrema()[0] != 255:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        return np.frombuffer(image.tobytes("raw", "RGB"), np.uint8).reshape(image.height, image.width, 3)

    return Level(*slide.level_dimensions[number], downsample, read)
