"""A slide's tiles as WSInfer's CSV and as QuPath's GeoJSON. A rejected tile has no label and no probabilities.

Each line comes from a template for its class and verdict, which is ten times as fast as encoding each tile's object.
"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from histovote.arrays import Indices
from histovote.colours import REJECTED, Colour, class_colours
from histovote.slides.annotation_formats import rejected_class
from histovote.slides.outputs.areas import TileAnswers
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
