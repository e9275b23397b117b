"""Cutting annotated slides into a training set."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import shapely
from PIL import Image

from histovote.arrays import Indices
from histovote.errors import InputError, UsageError
from histovote.imaging.resample import check_mpp
from histovote.imaging.resolution import INCH
from histovote.runtime.threads import spread
from histovote.slides.annotations import annotation_files, check_on_slide, read_annotations
from histovote.slides.outputs.folder import drafting
from histovote.slides.readers.find import Place, Scene, find_slides
from histovote.slides.readers.open import open_slide
from histovote.slides.readers.slide import Slide
from histovote.slides.tissue import find_tissue
from histovote.slides.training_tiles import training_set
from histovote.slides.training_tiles.labels import label_boxes
from histovote.slides.training_tiles.training_set import Tile


@dataclass(frozen=True)
class CutResult:
    path: Path
    counts: dict[str, int] = field(default_factory=dict)
    """Tiles of each class. 0 means that its annotations were too small."""
    error: InputError | None = None


def cut_tiles(
    slides: Place | Iterable[Place],
    annotations: Place,
    out: Place,
    *,
    tile_size: int,
    tile_mpp: float,
    mpp: float | None = None,
    group: str | None = None,
    min_cover: float = 0.8,
    max_per_class: int | None = None,
    report: Callable[[CutResult], None] | None = None,
) -> list[CutResult]:
    """Add the tiles of classified annotations to the training set in `out`, as `histovote tiles` does.

    `annotations` is a GeoJSON file for one slide, or a folder of them named after the slides. A slide that was cut
    before replaces its own tiles. A bad slide is a result with an error, not an exception.
    """
    for scale in (tile_mpp, mpp):
        if scale is not None:
            check_mpp(scale)
    if not 0 < min_cover <= 1:
        raise UsageError("bad_share", f"--min-cover is a share above 0 and up to 1, not {min_cover:g}.")
    paths, out = find_slides(slides), Path(out)
    if len(paths) > 1 and not Path(annotations).is_dir():
        raise UsageError(
            "one_file", "For several slides, --annotations is a folder of files that are named after them."
        )
    file_of = annotation_files(Path(annotations), [Scene(path) for path in paths])
    training_set.check(out)

    def cut(path: Path) -> dict[str, int]:
        file = file_of(Scene(path))
        drawn = read_annotations(file)
        with open_slide(path, mpp, tile_mpp) as slide:
            check_on_slide(shapely.union_all([each.area for each in drawn]), slide.size)
            boxes = label_boxes(drawn, find_tissue(slide), slide.field(tile_size, tile_mpp), min_cover)
            boxes = {label: _thin(found, max_per_class) for label, found in sorted(boxes.items())}
            _check_found(boxes, file, slide.field(tile_size, tile_mpp))
            name = training_set.claim_name(out, path)
            tiles = [Tile(name, label, x, y) for label, found in boxes.items() for x, y, _, _ in found.tolist()]
            with drafting(out, name) as draft:
                _save(slide, tiles, draft, tile_size, tile_mpp)
                training_set.replace_tiles(out, draft, name, tiles, (group or "").strip() or name, tile_mpp)
        return {label: len(found) for label, found in boxes.items()}

    results = []
    for path in paths:
        try:
            results.append(CutResult(path, cut(path)))
        except InputError as error:
            results.append(CutResult(path, error=InputError(error.code, error.message)))
        if report:
            report(results[-1])
    return results


def _thin(boxes: Indices, most: int | None) -> Indices:
    if most is None or len(boxes) <= most:
        return boxes
    return boxes[np.sort(np.random.default_rng(0).choice(len(boxes), most, replace=False))]


def _check_found(boxes: dict[str, Indices], file: Path, side: tuple[int, int]) -> None:
    if not boxes:
        raise InputError(
            "no_classes", f"No annotation in {file} has a class. In QuPath, select each and set its class."
        )
    if not any(map(len, boxes.values())):
        raise InputError(
            "no_tiles",
            f"No annotation in {file} has room for a tile, which is {side[0]} x {side[1]} pixels of this slide. "
            "Draw larger ones, or lower --min-cover.",
        )


def _save(slide: Slide, tiles: list[Tile], draft: Path, tile_size: int, tile_mpp: float) -> None:
    def save(tile: Tile) -> None:
        image = Image.fromarray(slide.tile(tile.x, tile.y, tile_size, tile_mpp))
        (draft / tile.path).parent.mkdir(exist_ok=True)
        image.save(draft / tile.path, compress_level=1, dpi=(INCH / tile_mpp,) * 2)

    spread(save, sorted(tiles, key=lambda tile: (tile.y, tile.x)))
