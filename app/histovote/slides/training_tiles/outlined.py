"""Tiles with masks of their annotations. Unlike a training set's own, they lie across the borders between classes.

`histovote tiles` keeps some of each slide in the set's `.outlines` folder, and `train` fits class maps on them.
"""

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import shapely
from numpy.typing import NDArray

from histovote.arrays import Pixels, evenly
from histovote.data.class_names import class_name
from histovote.data.labelled import LabelledTiles
from histovote.errors import InputError
from histovote.files import replacing
from histovote.slides.annotations import Annotation, class_areas
from histovote.slides.tiling import Tiling
from histovote.slides.tissue import MIN_TISSUE
from histovote.slides.training_tiles.training_set import Tile, class_folder

FOLDER = ".outlines"
SIDE = 16
"""A mask's cells along a tile's side."""
PER_SLIDE, MOST = 200, 1200


def save_outlined(out: Path, name: str, tiling: Tiling, drawn: Sequence[Annotation], cut: Sequence[Tile]) -> None:
    """`tiling` covers the slide. The tiles that were `cut` are listed, so that later changes to them can be told."""
    areas, file = class_areas([each for each in drawn if not each.reclassified]), out / FOLDER / f"{name}.npz"
    boxes, rng = tiling.boxes, np.random.default_rng(0)
    squares, near = shapely.box(*boxes[:, :2].T, *(boxes[:, :2] + boxes[:, 2:]).T), np.zeros(len(boxes), np.intp)
    for area in areas.values():
        shapely.prepare(area)
        near += shapely.intersects(area, squares)
    rows = rng.permutation(np.flatnonzero((near > 0) & tiling.tissue.fills(boxes, MIN_TISSUE / 2)))
    # Up to half are chosen for holding two classes or more.
    rows = np.union1d(
        rows[near[rows] > 1][: PER_SLIDE // 2], rows[: PER_SLIDE // 2 + max(0, PER_SLIDE // 2 - (near[rows] > 1).sum())]
    )
    if not len(rows):
        file.unlink(missing_ok=True)
        return
    masks, cell = np.zeros((len(rows), SIDE, SIDE), np.uint16), boxes[0, 2:] / SIDE
    for code, area in enumerate(areas.values(), 1):
        shapely.prepare(in_cells := shapely.transform(area, lambda points: points / cell))
        for mask, (x, y) in zip(masks, boxes[rows, :2] / cell, strict=True):
            mask[shapely.contains_xy(in_cells, x + np.arange(SIDE) + 0.5, y + np.arange(SIDE)[:, None] + 0.5)] = code
    file.parent.mkdir(exist_ok=True)
    with replacing(file) as draft, draft.open("wb") as stream:
        np.savez(
            stream,
            tiles=tiling.read(rows),
            masks=masks,
            boxes=boxes[rows],
            mpp=tiling.tile_mpp,
            classes=[class_folder(label) for label in areas],
            cut=[(tile.file(name), "" if tile.reclassified else tile.cut_as) for tile in cut],
            corners=[(tile.x, tile.y) for tile in cut],
        )


@dataclass(frozen=True, eq=False)
class OutlinedTiles:
    tiles: Pixels
    masks: NDArray[np.uint16]
    """0 where nothing was drawn, and otherwise 1 plus the class's number."""

    @classmethod
    def read(cls, data: LabelledTiles, tile_size: int, mpp: float | None) -> Self | None:
        """A sample from the slides of `data`, in random order.

        Where a tile that was cut has since been left out or given another class, the outlines are not believed.
        """
        labels = {path.name: data.classes[label] for path, label in zip(data.paths, data.labels, strict=True)}
        slides = dict.fromkeys(
            path.parent.parent / FOLDER / f"{path.name.rpartition('_x')[0]}.npz" for path in data.paths
        )
        files = [file for file in slides if file.exists()]
        found: list[tuple[Pixels, NDArray[np.uint16]]] = []
        for file in files:
            try:
                with np.load(file) as stored:
                    own = dict(stored)
            except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
                raise InputError("not_a_set", f"{file} is damaged. Delete it, or cut its slide again.") from error
            changed = own["corners"][[labels.get(name) != class_name(label) for name, label in own["cut"].tolist()]]
            kept = np.flatnonzero([not (abs(changed - box[:2]) < box[2:]).all(1).any() for box in own["boxes"]])
            kept = kept[evenly(len(kept), -(-2 * MOST // len(files)))]
            codes = [
                data.classes.index(name) + 1 if name in data.classes else 0 for name in map(class_name, own["classes"])
            ]
            if own["tiles"].shape[1] == tile_size and abs(own["mpp"] / (mpp or own["mpp"]) - 1) < 0.03:
                found += zip(own["tiles"][kept], np.array([0, *codes], np.uint16)[own["masks"][kept]], strict=True)
        chosen = [found[number] for number in np.random.default_rng(0).permutation(len(found))[:MOST]]
        return cls(*map(np.stack, zip(*chosen, strict=True))) if chosen else None
