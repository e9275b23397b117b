"""The annotations that people draw on slides, and the areas that they mark."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Literal

import shapely
from shapely.affinity import translate

from histovote.errors import InputError
from histovote.slides import polygons
from histovote.slides.annotation_formats import (
    IGNORE,
    is_rejected,
    kind_of,
    qupath_class,
    read_objects,
    too_large,
    was_reclassified,
)
from histovote.slides.readers.find import Scene

MAX_ANNOTATIONS = 200_000
MAX_NAMES = 2_000

TileChoice = Literal["none", "reclassified", "all"]
"""Which of a file's tile objects count as annotations."""

_SUFFIXES = (".geojson", ".json", ".tiles.geojson", ".xml")
_NESTED = 0.95
"""An annotation with this share of its area in a larger one lies inside it."""
_none = partial(InputError, "no_annotations")
_EMPTY = shapely.Polygon()
_SHAPE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


@dataclass(frozen=True)
class Annotation:
    area: shapely.Geometry
    label: str | None
    name: str | None = None
    reclassified: bool = False
    """Whether it is a tile of `histovote slide` that someone gave another class."""
    layer: str | None = None
    """In XML, which of the file's layers it is in."""
    negative: bool = False
    """Whether it is cut out of its layer's other annotations."""

    @property
    def ignored(self) -> bool:
        return (self.label or "").casefold() == IGNORE

    @property
    def tissue_class(self) -> str | None:
        """QuPath marks with a star the classes, such as Region*, that are no kind of tissue."""
        return None if (self.label or "").endswith("*") else self.label


@dataclass(frozen=True)
class AnnotatedAreas:
    area: shapely.Geometry
    """All that the annotations cover, less those of the class Ignore*. With those alone, all the rest."""
    named: dict[str, shapely.Geometry]
    """The parts of it that have a name, or else a class, in the file's order. They may overlap."""


def annotation_files(place: Path, slides: Sequence[Scene]) -> dict[Scene, Path | InputError]:
    """Each slide's file, or why it has none. `place` is the one file for all, or a folder of files named after them."""

    def names(slide: Scene) -> list[str]:
        return [slide.stem] if slide.number else [slide.path.name, slide.path.stem, slide.stem]

    claims = Counter(name for slide in slides for name in set(names(slide)))

    def find(slide: Scene) -> Path | InputError:
        if not place.is_dir():
            if slide.number and place.name not in [slide.stem + suffix for suffix in _SUFFIXES]:
                return _none(f"Each scene has coordinates of its own. Name its annotations like {slide.stem}.geojson.")
            return place
        for name, suffix in product(names(slide), _SUFFIXES):
            if os.path.isfile(file := place / (name + suffix)):  # noqa: PTH113 - never raises
                return (
                    file
                    if claims[name] == 1
                    else _none(f"Several slides have the name of {file}. Give each by itself.")
                )
        return _none(f"There is no {slide.stem}.geojson or {slide.stem}.xml in {place}.")

    return {slide: find(slide) for slide in slides}


def read_annotations(file: Path, tiles: TileChoice = "none", origin: Sequence[int] = (0, 0)) -> list[Annotation]:
    """The areas that someone drew. Points, lines, TMA cores, cells and other detections are left out.

    `origin` is where the slide's scanned area starts. QuPath counts from there, and XML from the corner of the glass.
    """
    drawn: list[Annotation] = []
    left_out: set[str] = set()
    points = 0
    for number, feature in enumerate(read_objects(file), 1):
        try:
            found = _select(feature, tiles)
            if isinstance(found, str):
                left_out.add(found)
                continue
            annotation, parts = found
            if (points := points + sum(len(ring) for rings in parts for ring in rings)) > polygons.MAX_POINTS:
                raise too_large(file, f"over {polygons.MAX_POINTS:,} points")
            area = polygons.to_shape(parts)
            drawn.append(
                replace(annotation, area=area if annotation.layer is None else translate(area, -origin[0], -origin[1]))
            )
        except (*_SHAPE_ERRORS, shapely.errors.ShapelyError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)[:120].rstrip(".")
            raise InputError("bad_geojson", f"{file}: object {number} is not a valid shape: {cause}.") from error
        if len(drawn) > MAX_ANNOTATIONS:
            raise too_large(file, f"over {MAX_ANNOTATIONS:,} annotations")
    if drawn and polygons.cross_too_often([each.area for each in drawn]):
        raise too_large(file, f"outlines that cross or overlap over {polygons.MAX_CROSSINGS:,} times")
    repaired = [replace(each, area=polygons.repair(each.area)) for each in drawn]
    annotations = [each for each in _without_negatives(repaired) if each.area.area]
    if not annotations:
        raise _nothing_found(file, left_out | ({"shapes with no area"} if drawn else set()), tiles)
    return annotations


def _without_negatives(drawn: list[Annotation]) -> Iterator[Annotation]:
    """What is drawn inside a negative outline is an island, and stays."""
    negatives = [each for each in drawn if each.negative]
    tree = shapely.STRtree([each.area for each in negatives])
    for each in drawn:
        if not each.negative:
            near = (negatives[number] for number in tree.query(each.area))
            holes = [hole.area for hole in near if hole.layer == each.layer and not hole.area.covers(each.area)]
            yield replace(each, area=each.area.difference(shapely.union_all(holes))) if holes else each


def read_areas(file: Path, origin: Sequence[int]) -> AnnotatedAreas:
    annotations = read_annotations(file, origin=origin)
    wanted = [each for each in annotations if not each.ignored]
    ignored = shapely.STRtree([each.area for each in annotations if each.ignored])
    by_name = defaultdict(list)
    for each in wanted:
        if name := each.name or each.tissue_class:
            by_name[name].append(each.area)
    if len(by_name) > MAX_NAMES:
        raise too_large(file, f"over {MAX_NAMES:,} different names")

    def join(areas: list[shapely.Geometry]) -> shapely.Geometry:
        area = shapely.union_all(areas)
        return area.difference(shapely.union_all(ignored.geometries[ignored.query(area)]))

    whole = join([each.area for each in wanted] or [shapely.box(0, 0, 2**31, 2**31)])
    return AnnotatedAreas(whole, {name: join(areas) for name, areas in by_name.items()})


def class_areas(drawn: Sequence[Annotation]) -> dict[str, shapely.Geometry]:
    """What each class's annotations cover, less what they lose to others."""
    tree = shapely.STRtree([each.area for each in drawn])
    areas = defaultdict(list)
    for each in drawn:
        if each.label and each.tissue_class and not each.ignored:
            others = [
                drawn[near].area for near in tree.query(each.area, "intersects") if _loses_overlap(each, drawn[near])
            ]
            areas[each.label].append(each.area.difference(shapely.union_all(others)))
    return {label: shapely.union_all(pieces) for label, pieces in areas.items()}


def _loses_overlap(one: Annotation, other: Annotation) -> bool:
    """Whether `one` gives up what it shares with `other`. The inner of two wins, and a plain overlap is neither's."""
    if one.label == other.label:
        return False
    if other.ignored or one.area.area >= _NESTED * other.area.area:
        return True
    shapely.prepare(other.area)
    return not (other.area.covers(one.area) or one.area.intersection(other.area).area >= _NESTED * one.area.area)


def check_on_slide(area: shapely.Geometry, size: tuple[int, int]) -> None:
    if not area.intersection(shapely.box(0, 0, *size)).area:
        raise InputError(
            "off_slide",
            f"The annotations cover no part of the slide's {size[0]:,} x {size[1]:,} pixels. "
            "Were they drawn on another slide?",
        )


def _select(feature: Any, tiles: TileChoice) -> tuple[Annotation, list[Any]] | str:
    """An annotation with no area yet, and its polygons' coordinates. Or the words for an object that is left out."""
    if not isinstance(feature, dict):
        raise TypeError(f"it is {str(feature)[:40]!r}")
    kind, properties = kind_of(feature), feature.get("properties") or {}
    if kind not in ("annotation", "tile"):
        return f"{kind}s"
    label = qupath_class(properties.get("classification"))
    reclassified = was_reclassified(properties, label)
    # A model's answer stays one when a script turns its tile into an annotation.
    is_tile = kind == "tile" or (tiles != "none" and reclassified is not None)
    wanted = {"none": False, "reclassified": reclassified, "all": not is_rejected(properties, label)}
    if is_tile and not wanted[tiles]:
        return "tiles"
    if (properties.get("metadata") or {}).get("kind") == "rejected" and is_rejected(properties, label):
        return "rejected areas"
    geometry = feature if "coordinates" in feature or "geometries" in feature else feature["geometry"]
    parts = list(polygons.polygons_of(geometry)) if geometry else []
    name = qupath_class(properties.get("name"))
    layer, negative = properties.get("xml_layer"), bool(properties.get("xml_negative"))
    return (Annotation(_EMPTY, label, name, bool(reclassified), layer, negative), parts) if parts else "points or lines"


def _nothing_found(file: Path, left_out: set[str], tiles: TileChoice) -> InputError:
    if tiles == "reclassified" and "tiles" in left_out:
        cause = f"{file} has no annotation, and no tile whose class is known to differ from the model's answer."
        advice = "Set the class of wrong tiles in QuPath, and export them with their measurements."
        return _none(f"{cause} {advice}", "all_tiles", "If you have checked every tile, add {}.")
    kinds = sorted(left_out - {"roots"})
    found = f"only {', '.join(kinds)}" if kinds else "no objects"
    return _none(f"{file} has no annotation with an area: it holds {found}.")
