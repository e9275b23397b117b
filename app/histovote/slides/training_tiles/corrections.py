"""Keeping a user's corrections to a slide's tiles when the slide is cut again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

import numpy as np
import shapely

from histovote.data.class_names import normalise_name
from histovote.safe_paths import file_name

SAME_PLACE = 0.5
"""Tiles that share more than this of their area stand for one place. A scan's last row and column share up to half."""
MAX_OVERLAP = 0.2
"""A new tile that shares more than this with a corrected one would bring back part of the mistake."""


@dataclass(frozen=True)
class Tile:
    x: int
    y: int
    width: int
    height: int
    cut_as: str
    """The class folder that it was first written to."""
    path: str | None
    """Where it is below the set's folder. None until it is written, and once the user has deleted it."""
    reclassified: bool = False
    """Whether its class comes from a correction made in QuPath."""
    edited: bool = False
    """Whether the user moved, relabelled or deleted it in the set."""

    @property
    def is_correction(self) -> bool:
        return self.reclassified or self.edited

    def file(self, slide: str) -> str:
        return f"{slide}_x{self.x}_y{self.y}.png"


def class_folder(label: str) -> str:
    """Its label in the set too, so that the folder and the list agree. QuPath's "A: B" is "A - B"."""
    return file_name(label.replace(": ", " - "))


def folder_of(path: str) -> str:
    return PurePosixPath(path).parent.name


def find_edit(tile: Tile, copies: Sequence[str], label: str | None) -> tuple[Tile, str | None]:
    """The tile as the user left it, and which of the `copies` of its file is the one that counts.

    `label` is its label in `labels.csv`, which is empty if its line was deleted, and None if the list says nothing.
    """
    before = normalise_name(folder_of(tile.path or ""))
    moved = [path for path in copies if normalise_name(folder_of(path)) != before]
    found = next(iter(moved or [path for path in copies if path == tile.path] or copies), None)
    wanted = found
    if (
        found
        and label
        and normalise_name(label) != before
        and normalise_name(class_folder(label)) not in (before, normalise_name(folder_of(found)))
    ):
        wanted = f"{class_folder(label)}/{PurePosixPath(found).name}"
    elif label == "" and not moved:
        wanted = None
    return replace(tile, path=wanted, edited=tile.edited or normalise_name(folder_of(wanted or "")) != before), found


def merge(earlier: Sequence[Tile], new: Sequence[Tile]) -> tuple[list[Tile], list[Tile]]:
    """The earlier tiles that stay, and the new ones to add.

    Corrections stay until QuPath gives the place another class. Other tiles stay only if nothing but corrections came.
    """
    seen = {(tile.x, tile.y, tile.cut_as) for tile in earlier if tile.reclassified and tile.edited}
    reclassified = [tile for tile in new if tile.reclassified and (tile.x, tile.y, tile.cut_as) not in seen]
    kept = _apart([tile for tile in earlier if tile.is_correction], reclassified, SAME_PLACE)
    if drawn := [tile for tile in new if not tile.reclassified]:
        return kept, reclassified + _apart(drawn, kept + reclassified, MAX_OVERLAP)
    return kept + _apart([tile for tile in earlier if not tile.is_correction], reclassified, MAX_OVERLAP), reclassified


def _apart(tiles: list[Tile], others: Sequence[Tile], share: float) -> list[Tile]:
    """The tiles that have no more than `share` of the smaller one's area in common with any of the others."""
    ours, theirs = _squares(tiles), _squares(others)
    one, other = shapely.STRtree(theirs).query(ours)
    common = shapely.area(shapely.intersection(ours[one], theirs[other]))
    covered = set(one[common > share * np.minimum(shapely.area(ours[one]), shapely.area(theirs[other]))].tolist())
    return [tile for number, tile in enumerate(tiles) if number not in covered]


def _squares(tiles: Sequence[Tile]) -> np.ndarray:
    corners = np.array([(each.x, each.y, each.x + each.width, each.y + each.height) for each in tiles]).reshape(-1, 4)
    return np.asarray(shapely.box(*corners.T))
