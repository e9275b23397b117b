"""Cutting annotated slides into a training set, and where in the annotations the tiles lie."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np
import shapely
from PIL import Image

from histovote.arrays import Indices
from histovote.errors import InputError, UsageError
from histovote.imaging.picture import INCH
from histovote.imaging.resample import check_mpp
from histovote.progress import Progress
from histovote.runtime.threads import parallel_map
from histovote.slides.annotations import Annotation, annotation_files, check_on_slide, class_areas, read_annotations
from histovote.slides.cohort.tasks import Run, SlideTask
from histovote.slides.outputs.folder import drafting
from histovote.slides.outputs.summary import ScanSettings
from histovote.slides.readers.find import Scene, StrPath
from histovote.slides.readers.open import open_slide
from histovote.slides.readers.slide import Slide
from histovote.slides.tiling import Tiling, grid
from histovote.slides.tissue import MIN_TISSUE, Tissue, find_tissue
from histovote.slides.training_tiles import training_set
from histovote.slides.training_tiles.outlined import save_outlined
from histovote.slides.training_tiles.training_set import Tile, class_folder

_A = TypeVar("_A")
_B = TypeVar("_B")


@dataclass(frozen=True)
class CutResult:
    path: Path
    counts: dict[str, int] = field(default_factory=dict)
    """The tiles that each class's annotations give. 0 means that they were too small."""
    error: InputError | None = None
    scene: int | None = None
    added: int = 0
    """The tiles that were written: all but those at places that the user had corrected."""
    corrections_kept: int = 0


def cut_tiles(
    slides: StrPath | Iterable[StrPath],
    annotations: StrPath,
    out: StrPath,
    *,
    tile_size: int,
    tile_mpp: float,
    mpp: float | None = None,
    group: str | None = None,
    min_cover: float = 0.8,
    max_per_class: int | None = None,
    all_tiles: bool = False,
    report: Callable[[CutResult], None] | None = None,
) -> list[CutResult]:
    """Add the tiles of classified annotations to the training set in `out`, as `histovote tiles` does.

    `annotations` is one slide's GeoJSON or XML, or a folder of them named after the slides. Of a scan's tiles in
    it, only the reclassified ones count, unless `all_tiles`. A slide that was cut before replaces its own tiles, but
    for those that the user corrected. A bad slide is a result with an error, not an exception.
    """
    settings = ScanSettings.checked(mpp, check_mpp(tile_mpp))
    if not 0 < min_cover <= 1:
        raise UsageError("bad_share", f"{min_cover:g} is no share.", "min_cover", "Give {} above 0 and up to 1.")
    run, out = Run(slides, None, report=report), Path(out)
    if len({scene.path for scene in run.names}) > 1 and not Path(annotations).is_dir():
        raise UsageError(
            "one_file", "There are several slides.", "annotations", "Give {} a folder of files named after them."
        )
    training_set.check_folder(out)

    files = annotation_files(Path(annotations), list(run.names))
    # Where a slide has several scenes, some may go without annotations. If all do, the first says so.
    annotated = {scene for scene, file in files.items() if isinstance(file, Path)}
    bare = {scene.path for scene in run.names} - {scene.path for scene in annotated}
    for scene in files.keys() - annotated:
        if scene.path not in bare or scene.number not in (None, 1):
            del run.names[scene]

    def cut(task: SlideTask, _: Progress) -> CutResult:
        scene, file = task.scene, files[task.scene]
        if isinstance(file, InputError):
            raise file
        with open_slide(scene.path, mpp, tile_mpp, scene.number) as slide:
            drawn = read_annotations(file, "all" if all_tiles else "reclassified", slide.origin)
            check_on_slide(shapely.GeometryCollection([each.area for each in drawn]).envelope, slide.size)
            side = slide.field(tile_size, tile_mpp)
            chosen = choose_tiles(drawn, tissue := find_tissue(slide), side, min_cover)
            chosen = {label: _sample(found, max_per_class) for label, found in sorted(chosen.items())}
            _check_found(chosen, file, side)
            tiling = Tiling(slide, tissue, grid(slide.size, side), tile_size, tile_mpp)
            tiles, name = [tile for found in chosen.values() for tile in found], training_set.claim_name(out, scene)
            # A slide's scenes are sections of one block, so they are one group.
            default_group = re.sub(r"-scene\d+(-[0-9a-f]{8})?$", "", name) if scene.number else name
            with drafting(out, name) as draft:
                _save(slide, {draft / tile.file(name): tile for tile in tiles}, tile_size, tile_mpp)
                added, kept = training_set.add_tiles(
                    out, draft, name, tiles, mpp=tile_mpp, group=(group or "").strip(), default_group=default_group
                )
                save_outlined(out, name, tiling, drawn, tiles)
        counts = {label: len(found) for label, found in chosen.items()}
        return CutResult(scene.path, counts, None, scene.number, added, kept)

    def result(scene: Scene, _: str, outcome: CutResult | InputError) -> CutResult:
        return CutResult(scene.path, error=outcome, scene=scene.number) if isinstance(outcome, InputError) else outcome

    return run.each(settings, cut, result)


def _sample(tiles: list[Tile], most: int | None) -> list[Tile]:
    if most is None or len(tiles) <= most:
        return tiles
    return [tiles[number] for number in np.sort(np.random.default_rng(0).choice(len(tiles), most, replace=False))]


def _check_found(tiles: dict[str, list[Tile]], file: Path, side: tuple[int, int]) -> None:
    if not tiles:
        cause = f"No annotation in {file} has a class, and no tile was reclassified."
        raise InputError("no_classes", f"{cause} In QuPath, select each and set its class.")
    if not any(tiles.values()):
        cause = f"No annotation in {file} has room for a tile, which is {side[0]} x {side[1]} pixels of this slide."
        raise InputError("no_tiles", cause, "min_cover", "Draw larger ones, or lower {}.")


def _save(slide: Slide, tiles: dict[Path, Tile], tile_size: int, tile_mpp: float) -> None:
    def save(file: Path) -> None:
        (pixels,) = slide.tiles([(tiles[file].x, tiles[file].y)], tile_size, tile_mpp)
        Image.fromarray(pixels).save(file, compress_level=1, dpi=(INCH / tile_mpp,) * 2)

    parallel_map(save, sorted(tiles, key=lambda file: (tiles[file].y, tiles[file].x)))


def choose_tiles(
    annotations: Sequence[Annotation], tissue: Tissue, field: tuple[int, int], min_cover: float
) -> dict[str, list[Tile]]:
    """Each class's tiles, of the size `field`. A reclassified tile of that size is cut just as it lies."""
    places: dict[str, set[tuple[int, int, bool]]] = defaultdict(set)
    outlines: dict[bool, list[Annotation]] = {False: [], True: []}
    for each in annotations:
        left, top, right, bottom = map(round, each.area.bounds)
        on_slide = min(left, top, tissue.size[0] - right, tissue.size[1] - bottom) >= 0
        if each.reclassified and each.tissue_class and on_slide and (right - left, bottom - top) == field:
            places[each.tissue_class].add((left, top, True))
        elif each.ignored or each.tissue_class:
            outlines[each.reclassified and not each.ignored].append(each)
    for reclassified, drawn in outlines.items():
        for label, boxes in _fill_classes(drawn, tissue, field, min_cover).items():
            places[label].update((x, y, reclassified) for x, y, _, _ in boxes.tolist())
    claims = Counter(place for found in places.values() for place in found)
    return {
        label: [
            Tile(x, y, *field, class_folder(label), None, reclassified)
            for x, y, reclassified in sorted(found)
            if claims[x, y, reclassified] == 1
        ]
        for label, found in places.items()
    }


def _fill_classes(
    drawn: Sequence[Annotation], tissue: Tissue, field: tuple[int, int], min_cover: float
) -> dict[str, Indices]:
    found = {}
    for label, area in class_areas(drawn).items():
        parts = shapely.get_parts(area.intersection(shapely.box(0, 0, *tissue.size)))
        filled = [_fill(part, field, tissue.size, min_cover) for part in parts if part.area]
        boxes = np.concatenate([np.empty((0, 4), np.intp), *filled])
        stained = tissue.fills(boxes, MIN_TISSUE)
        # A loose outline takes in glass. But a class that is nearly all glass, such as "empty", is meant to be.
        found[label] = boxes[stained] if stained.sum() > 0.1 * len(boxes) else boxes
    return found


def _fill(part: shapely.Geometry, field: tuple[int, int], size: tuple[int, int], min_cover: float) -> Indices:
    """Tiles on a grid that is centred on the shape, so that a shape of just one tile's size gives one."""
    starts = []
    for low, high, side, length in zip(part.bounds[:2], part.bounds[2:], field, size, strict=True):
        count = min(int((high - low) / side + 1 - min_cover + 1e-9), length // side)
        first = min(max(round((low + high - count * side) / 2), 0), length - count * side)
        starts.append(first + side * np.arange(count))
    corners = np.stack(np.meshgrid(*starts), -1).reshape(-1, 2)
    squares = shapely.box(*corners.T, *(corners + field).T)
    shapely.prepare(part)
    kept = shapely.covers(part, squares)
    edge = ~kept & shapely.intersects(part, squares)
    # An outline can have many thousands of points, and one row of tiles meets few of them.
    for top in np.unique(corners[edge, 1]):
        row = edge & (corners[:, 1] == top)
        strip = part.intersection(shapely.box(0, top, size[0], top + field[1]))
        kept[row] = shapely.area(shapely.intersection(squares[row], strip)) >= min_cover * field[0] * field[1]
    return np.hstack([corners[kept], np.tile(field, (kept.sum(), 1))])
