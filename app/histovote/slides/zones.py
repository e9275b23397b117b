"""Zones: the bed of a class, such as the tumour bed, and bands along its edge."""

import re
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from histovote.errors import UsageError
from histovote.records import Record

MIN_TILES = 10
"""The least area of a bed's class, and by default of a ratio's denominator. One tile in fewer is over a tenth."""
GAP_UM = 500
"""A bed takes in narrower gaps between the foci of its class."""
MAX_UM = 100_000


class Zone(Record):
    name: str
    of: str
    """The class whose bed it is, or follows."""
    band: tuple[float, float] | None = None
    """From and to how many µm outside the bed's edge. Inside is negative."""

    def area(self, bed: shapely.Geometry) -> shapely.Geometry:
        """Both are in µm."""
        return bed.buffer(self.band[1]).difference(bed.buffer(self.band[0])) if self.band else bed


def parse_zone(text: str, classes: Collection[str]) -> Zone:
    """Read `NAME=CLASS:FROM..TO`. The name and the band may be left out, and "bed" may follow the class."""
    known, number = "|".join(map(re.escape, classes)), r"\s*([-+]?\d+(?:\.\d+)?)\s*(?:[uµμ]m)?\s*"
    pattern = rf"(?:([^=]+)=)?\s*({known})(?:\s+bed)?\s*(?::{number}\.\.{number})?"
    found = re.fullmatch(pattern, text.replace("\N{MINUS SIGN}", "-"), re.IGNORECASE)
    band = (float(found[3]), float(found[4])) if found and found[3] else None
    if not found or (band and not -MAX_UM <= band[0] < band[1] <= MAX_UM):
        raise UsageError(
            "bad_zone",
            f"Can't read the zone {text!r}. Write CLASS for its bed, or NAME=CLASS:-500..500 for a band from 500 um "
            f"inside the bed's edge to 500 um outside. The classes are {', '.join(classes)}.",
        )
    of = found[2] if found[2] in classes else {name.casefold(): name for name in classes}[found[2].casefold()]
    usual = f"{of} {band[0]:g} to {band[1]:g} um" if band else f"{of} bed"
    return Zone(name=(found[1] or "").strip() or usual, of=of, band=band)


def find_bed(foci: NDArray[Any], least: float, confident: Callable[[shapely.Geometry], float]) -> shapely.Geometry:
    """Foci, in µm, with the gaps between them and all that they enclose.

    A model's scattered mistakes make no bed: each part holds one focus of the area `least`, or else that much of the
    class that is `confident`.
    """
    grown = shapely.union_all(shapely.buffer(_filled(foci), GAP_UM / 2, quad_segs=6))
    # Shrinking by a little less keeps the chords of the round corners from cutting into the foci.
    parts = _filled(shapely.get_parts(grown.buffer(-0.99 * GAP_UM / 2)))
    parts = shapely.get_parts(shapely.union_all(parts))
    part, focus = shapely.STRtree(shapely.point_on_surface(foci)).query(parts, "contains")
    areas = shapely.area(foci)[focus]
    enough = np.flatnonzero(np.bincount(part, areas, len(parts)) >= least)
    kept = [number for number in enough if areas[part == number].max() >= least or confident(parts[number]) >= least]
    return shapely.MultiPolygon(list(parts[kept])).simplify(1)


def _filled(polygons: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(shapely.polygons(shapely.get_exterior_ring(polygons[~shapely.is_empty(polygons)])))
