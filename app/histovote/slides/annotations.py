"""Reading the annotations that QuPath exports as GeoJSON."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import shapely
from shapely.geometry import shape

from histovote.errors import InputError
from histovote.slides.outputs.file_names import stem

IGNORE = "ignore*"
"""QuPath's class for what no analysis should see."""

_NOT_DRAWN = {"tile", "cell", "detection", "root"}
# QuPath 0.2 kept the kind of object in "id".
_OLD_KINDS = {"PathTileObject": "tile", "PathCellObject": "cell", "PathDetectionObject": "detection"}


@dataclass(frozen=True)
class Annotation:
    area: shapely.Geometry
    label: str | None

    @property
    def ignored(self) -> bool:
        return (self.label or "").casefold() == IGNORE


def annotation_files(place: Path, slides: Sequence[Path]) -> Callable[[Path], Path]:
    """How to find a slide's annotations: `place` is the one file for all, or a folder of files named after slides."""
    claims = Counter(name for slide in slides for name in {slide.name, slide.stem, stem(slide)})

    def find(slide: Path) -> Path:
        if not place.is_dir():
            return place
        for name in (slide.name, slide.stem, stem(slide)):
            for file in (place / f"{name}.geojson", place / f"{name}.json"):
                if not file.is_file():
                    continue
                if claims[name] > 1:
                    raise InputError("no_annotations", f"Several slides have the name of {file}. Give each by itself.")
                return file
        raise InputError("no_annotations", f"There is no {stem(slide)}.geojson in {place}.")

    return find


def read_annotations(file: Path) -> list[Annotation]:
    """The areas that someone drew. Points, lines, and the tiles and cells that a program found are left out."""
    try:
        document = json.loads(file.read_bytes())
    except OSError as error:
        raise InputError("bad_geojson", f"Can't read {file}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(
            "bad_geojson",
            f"{file} is not JSON ({error}). In QuPath, use File > Export objects as GeoJSON, with no compression.",
        ) from error
    annotations, number = [], 0
    for number, feature in enumerate(_features(document), 1):
        try:
            annotation = _annotation(feature)
        except (ValueError, TypeError, LookupError, AttributeError, shapely.errors.ShapelyError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise InputError(
                "bad_geojson", f"{file}: object {number} is not a valid GeoJSON shape: {cause}."
            ) from error
        if annotation:
            annotations.append(annotation)
    if not annotations:
        found = "only points, lines, tiles or detections" if number else "no objects"
        raise InputError("no_annotations", f"{file} has no annotation with an area: it holds {found}.")
    return annotations


def read_region(file: Path) -> shapely.Geometry:
    """All that a file's annotations cover, less those of the class Ignore*. With those alone, all the rest."""
    annotations = read_annotations(file)
    wanted = [each.area for each in annotations if not each.ignored] or [shapely.box(0, 0, 2**31, 2**31)]
    return shapely.union_all(wanted).difference(shapely.union_all([each.area for each in annotations if each.ignored]))


def check_on_slide(area: shapely.Geometry, size: tuple[int, int]) -> None:
    if not area.intersection(shapely.box(0, 0, *size)).area:
        raise InputError(
            "off_slide",
            f"The annotations cover no part of the slide's {size[0]:,} x {size[1]:,} pixels. "
            "Were they drawn on another slide?",
        )


def _features(document: Any) -> Iterator[Any]:
    """The objects of a FeatureCollection, a list or one Feature, with those that a hierarchy nests in them."""
    waiting = [document]
    while waiting:
        item = waiting.pop()
        if isinstance(item, list):
            waiting += reversed(item)
        elif isinstance(item, dict) and "features" in item:
            waiting.append(item["features"])
        else:
            yield item
            if isinstance(item, dict) and isinstance(item.get("properties"), dict):
                waiting.append(item["properties"].get("childObjects") or [])


def _annotation(feature: Any) -> Annotation | None:
    if not isinstance(feature, dict):
        raise TypeError(f"it is {json.dumps(feature)[:40]}")
    properties = feature.get("properties") or {}
    kind = properties.get("objectType") or properties.get("object_type") or _OLD_KINDS.get(str(feature.get("id")))
    geometry = feature if "coordinates" in feature or "geometries" in feature else feature["geometry"]
    if kind in _NOT_DRAWN or geometry is None:
        return None
    if "type" not in geometry:
        raise KeyError("type")
    drawn = shapely.force_2d(shape(geometry))
    if not (abs(shapely.get_coordinates(drawn)) < 2**31).all():
        raise ValueError("a coordinate is not a number of pixels")
    # A freehand outline often crosses itself.
    parts = shapely.get_parts(shapely.make_valid(drawn, method="structure", keep_collapsed=False))
    area = shapely.union_all(parts[shapely.area(parts) > 0])
    return Annotation(area, _label(properties.get("classification"))) if area.area else None


def _label(classification: Any) -> str | None:
    """A class as QuPath shows it. A derived class is a list of names from 0.4 on, and a chain of parents before."""
    if isinstance(classification, dict):
        names = classification.get("names") or [_label(classification.get("parentClass")), classification.get("name")]
    else:
        names = classification if isinstance(classification, list) else [classification]
    return ": ".join(text for name in names if name is not None and (text := " ".join(str(name).split()))) or None
