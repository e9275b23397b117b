"""A slide's files for other tools: its tiles for WSInfer and QuPath, and its fine map as outlines and a mask.

Each tile's line comes from a template for its class and verdict, which is ten times as fast as encoding its object.
A rejected tile has no label and no probabilities.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Literal

import numpy as np
import shapely
import tifffile

from histovote.arrays import Indices
from histovote.colours import REJECTED, Colour, class_colours
from histovote.runtime.threads import parallel_map
from histovote.slides.annotation_formats import rejected_class
from histovote.slides.fine_map import Codes, FineMap
from histovote.slides.outputs.measures import longest_diameter
from histovote.slides.outputs.summary import TileAnswers
from histovote.slides.polygons import repair, smooth, trace
from histovote.slides.stored_scan import Layout
from histovote.spreadsheet import csv_text

_VERDICTS = ("confident", "uncertain")
_CHUNK = 10_000


def write_tiles_csv(path: Path, classes: Sequence[str], boxes: Indices, answers: TileAnswers) -> None:
    def row(*cells: str) -> str:
        return csv_text([cells]).removesuffix("\r\n") + "\n"

    start = "%d,%d,%d,%d,"
    templates = [
        start + "%.6f," * len(classes) + row(name, verdict).replace("%", "%%")
        for name in classes
        for verdict in _VERDICTS
    ]
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(row("minx", "miny", "width", "height", *(f"prob_{name}" for name in classes), "label", "verdict"))
        file.writelines(_lines(templates, start + "," * len(classes) + ",rejected\n", boxes, answers))


def write_tiles_geojson(path: Path, classes: Sequence[str], boxes: Indices, answers: TileAnswers) -> None:
    def text(value: object) -> str:
        return json.dumps(value, separators=(",", ":")).replace("%", "%%")

    def feature(name: str, colour: Colour, verdict: str) -> str:
        probabilities = "".join(f"{text(f'prob_{each}')}:%.6f," for each in classes if verdict != "rejected")
        return (
            ',\n{"type":"Feature","geometry":{"type":"Polygon","coordinates":[[' + ",".join(["[%d,%d]"] * 5) + "]]},"
            f'"properties":{{"objectType":"tile","classification":{text({"name": name, "color": colour})},'
            f'"measurements":{{{probabilities}"confident":{int(verdict == "confident")}}},'
            f'"metadata":{text({"verdict": verdict, "predicted": name})}}}}}'
        )

    colours = zip(classes, class_colours(len(classes)), strict=True)
    templates = [feature(name, colour, verdict) for name, colour in colours for verdict in _VERDICTS]
    edges = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
    rings = edges[:, [0, 1, 2, 1, 2, 3, 0, 3, 0, 1]]
    lines = _lines(templates, feature(rejected_class(classes), REJECTED, "rejected"), rings, answers)
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write('{"type":"FeatureCollection","features":[' + next(lines, "")[1:])
        file.writelines(lines)
        file.write("\n]}\n")


def _lines(templates: Sequence[str], rejected: str, coordinates: Indices, answers: TileAnswers) -> Iterator[str]:
    for start in range(0, len(coordinates), _CHUNK):
        rows = slice(start, start + _CHUNK)
        kinds = (2 * answers.labels[rows] + answers.uncertain[rows]).tolist()
        for kind, place, probabilities in zip(
            kinds, coordinates[rows].tolist(), answers.probabilities[rows].tolist(), strict=True
        ):
            yield rejected % tuple(place) if kind < 0 else templates[kind] % (*place, *probabilities)


LISTED = 20
"""How many of a class's foci are annotations of their own. Thousands would make QuPath slow."""
_TIFF_TILE = 512

_Piece = tuple[int, shapely.Geometry, shapely.Geometry]
"""Its label, its outline on the slide, and its cells in mm."""


@dataclass(frozen=True)
class Outline:
    kind: Literal["class", "rejected", "uncertain", "zone", "hotspot"]
    name: str
    label: str
    """Its class in QuPath, where a star marks those that are no kind of tissue."""
    colour: Colour
    area: shapely.Geometry
    measurements: dict[str, float]


def outline_map(fine: FineMap, mpp: Sequence[float], classes: Sequence[str]) -> Iterator[Outline]:
    """The classes, then what is rejected, then what is uncertain. Measurements are of the cells, before smoothing."""
    cell_mm = fine.cell * mpp / 1000

    def traced(labels: Codes) -> list[_Piece]:
        """The largest come first."""
        pieces, codes = trace(labels)
        outlines = shapely.transform(smooth(pieces, labels), lambda points: (points + fine.corner) * fine.cell)
        in_mm = shapely.transform(pieces, lambda points: points * cell_mm)
        return [(codes[n], outlines[n], in_mm[n]) for n in np.argsort(-shapely.area(pieces), kind="stable")]

    def joined(pieces: Sequence[_Piece]) -> tuple[shapely.Geometry, dict[str, float]]:
        _, outlines, in_mm = zip(*pieces, strict=True)
        more = {"foci": len(pieces)} if len(pieces) > 1 else {"diameter_mm": longest_diameter(in_mm[0])}
        area = shapely.multipolygons(outlines) if len(pieces) > 1 else outlines[0]
        return repair(area), {"area_mm2": round(shapely.area(in_mm).sum(), 6), **more}

    found, doubted = parallel_map(traced, [fine.labels, (fine.doubts > 0).view(np.uint8)])
    for code, (name, colour) in enumerate(zip(classes, class_colours(len(classes)), strict=True), 1):
        foci = [each for each in found if each[0] == code]
        for number, focus in enumerate(foci[:LISTED], 1):
            yield Outline("class", f"{name} {number}", name, colour, *joined([focus]))
        if foci[LISTED:]:
            yield Outline("class", f"{name}, smaller foci", name, colour, *joined(foci[LISTED:]))
    if rejected := [each for each in found if each[0] > len(classes)]:
        yield Outline("rejected", "rejected", rejected_class(classes), REJECTED, *joined(rejected))
    if uncertain := [each for each in doubted if each[0]]:
        yield Outline("uncertain", "uncertain", "Uncertain*", (255, 255, 255), *joined(uncertain))


def write_outlines(path: Path, outlines: Sequence[Outline]) -> None:
    def feature(each: Outline) -> str:
        properties = {
            "objectType": "annotation",
            "name": each.name,
            "classification": {"name": each.label, "color": each.colour},
            "color": each.colour,
            "measurements": each.measurements,
            "metadata": {"kind": each.kind},
        }
        area = repair(shapely.transform(each.area, lambda points: points.round(2)))
        return f'{{"type":"Feature","geometry":{shapely.to_geojson(area)},"properties":{json.dumps(properties)}}}'

    features = ",\n".join(map(feature, outlines))
    path.write_bytes(f'{{"type":"FeatureCollection","features":[\n{features}\n]}}\n'.encode())


def write_mask(path: Path, fine: FineMap, layout: Layout, classes: Sequence[str]) -> None:
    """It spans the whole image, which is no whole number of cells. So it is resampled, finely where it is small."""
    origin, size = np.array(layout.geometry.origin), np.array(layout.level_0)
    size = np.maximum(size, origin + layout.geometry.size)
    times = int(np.clip((4e6 / np.prod(size / fine.cell)) ** 0.5, 1, 8))
    extent = np.minimum(np.ceil(size / fine.cell * times), size).astype(int)
    labels = np.pad(fine.labels * (fine.labels <= len(classes)), 1)

    def cells(axis: int, start: int) -> Codes:
        pixels = (np.arange(start, start + _TIFF_TILE) + 0.5) * size[axis] / extent[axis] - origin[axis]
        return np.asarray((pixels // fine.cell[axis] - fine.corner[axis] + 1).clip(0, labels.shape[1 - axis] - 1), "u4")

    corners = product(*(range(0, side, _TIFF_TILE) for side in extent[::-1]))
    tifffile.imwrite(
        path,
        (labels[cells(1, top)][:, cells(0, left)] for top, left in corners),
        shape=tuple(extent[::-1].tolist()),
        dtype=labels.dtype,
        tile=(_TIFF_TILE, _TIFF_TILE),
        compression="zlib",
        resolution=tuple((1e4 * extent / size / layout.geometry.mpp).tolist()),
        resolutionunit="centimeter",
        metadata={"classes": list(classes)},
    )
