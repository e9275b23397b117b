"""Tells tiles from what is often given in their place: segmentation masks, and whole slides."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import tifffile

from histovote.arrays import evenly
from histovote.errors import InputError, spelled
from histovote.imaging.decode import read_image
from histovote.imaging.files import FEATURE_SUFFIXES, SCANNER_SUFFIXES

_WORD = r"(?:masks?|labels?|lbls?|gts?|ground.?truths?|ann|anno|annotations?|seg|segmentations?)"
_FOLDER = re.compile(rf"(?:.*[^a-z])?{_WORD}(?:[^a-z].*)?", re.IGNORECASE)
_ENDING = re.compile(rf"[-_. ]{_WORD}$", re.IGNORECASE)
_SAMPLE = 5
_MOSTLY = 0.7
_MAIN_COLOURS = 8
_SLIDE_SAMPLE = 64
_MOST_STORED_TILES = 4


def slide_advice() -> str:
    return (
        f"To predict for a slide or a patient, train on a table with {spelled('slides')} and {spelled('target')}. "
        "To cut labelled tiles from annotations, use `histovote tiles`."
    )


def check_no_slides(images: Sequence[Path]) -> None:
    """Raise InputError if a sample of the images holds a slide, which would be shrunk or cropped to one tile."""
    for place in evenly(len(images), _SLIDE_SAMPLE):
        if _is_slide(images[place]):
            raise InputError("slides_not_tiles", f"{images[place]} is a whole slide, not a tile. {slide_advice()}")


def _is_slide(path: Path) -> bool:
    """A TIFF is a slide if it is stored as one: in many pieces, or as a pyramid."""
    # A file that is no TIFF, or is damaged, is left to the decoder.
    with suppress(Exception), tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        pieces = page.imagewidth * page.imagelength / (page.tilewidth * page.tilelength) if page.is_tiled else 0
        if pieces > _MOST_STORED_TILES or tiff.series[0].is_pyramidal:
            return True
    return path.suffix.lower() in SCANNER_SUFFIXES | FEATURE_SUFFIXES


def check_no_masks(root: Path, images: Sequence[Path]) -> None:
    """Raise InputError if some images are named as masks are, and a sample of them shows no tissue."""
    by_glob = defaultdict(list)
    for image in images:
        if glob := _mask_glob(image, root):
            by_glob[glob].append(image)
    masks = {
        glob: paths
        for glob, paths in by_glob.items()
        if np.mean([_is_mask(paths[place]) for place in evenly(len(paths), _SAMPLE)]) > _MOSTLY
    }
    if masks:
        globs = [glob.replace("{", "{{").replace("}", "}}") for glob in list(masks)[:_SAMPLE]]
        raise InputError(
            "masks",
            f"{sum(map(len, masks.values())):,} of {len(images):,} images look like masks, not tiles, such as "
            f"{next(iter(masks.values()))[0]}.",
            "exclude",
            "Leave them out with " + " ".join(f"{{0}} '{glob}'" for glob in globs),
        )


def _mask_glob(image: Path, root: Path) -> str | None:
    folders = image.relative_to(root).parts[:-1] if image.is_relative_to(root) else ()
    if folder := next(filter(_FOLDER.fullmatch, reversed(folders)), None):
        return f"*/{re.sub(r'[0-9]+', '*', folder)}/*"
    return f"*{ending[0]}.*" if (ending := _ENDING.search(image.stem)) else None


def _is_mask(path: Path) -> bool:
    """A mask is grey, or nearly all of it has one of a few colours."""
    try:
        pixels = read_image(path).pixels
    except InputError as error:
        return error.code == "greyscale"
    step = max(1, len(pixels) // 128)
    colours = pixels[::step, ::step].reshape(-1, 3)
    counts = np.sort(np.unique(colours @ np.array([1 << 16, 1 << 8, 1]), return_counts=True)[1])
    return bool(counts[-_MAIN_COLOURS:].sum() > _MOSTLY * len(colours) or not np.ptp(colours, axis=1).any())
