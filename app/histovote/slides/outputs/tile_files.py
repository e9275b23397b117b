"""A slide's tiles as WSInfer's CSV and as QuPath's GeoJSON, written batch by batch."""

import csv
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from histovote.arrays import Floats, Indices
from histovote.colours import REJECTED, class_colours
from histovote.names import Verdict
from histovote.spreadsheet import cell


class TileWriter:
    def __init__(self, table: TextIO, shapes: TextIO, classes: list[str], origin: tuple[int, int]) -> None:
        self._table, self._shapes, self._origin = csv.writer(table, lineterminator="\n"), shapes, origin
        self._columns = [f"prob_{name}" for name in classes]
        # The label -1, for a rejected tile, takes the last of each.
        self._cells = [*map(cell, classes), ""]
        self._classifications = [
            {"name": name, "color": colour}
            for name, colour in zip([*classes, "rejected"], [*class_colours(len(classes)), REJECTED], strict=True)
        ]
        self._separator = "\n"
        self._table.writerow(["minx", "miny", "width", "height", *self._columns, "label", "verdict"])

    def add(self, boxes: Indices, probabilities: Floats, labels: Indices, verdicts: list[Verdict]) -> None:
        rounded = probabilities.astype(float).round(6).tolist()
        for box, shares, label, verdict in zip(boxes.tolist(), rounded, labels.tolist(), verdicts, strict=True):
            corner = (box[0] + self._origin[0], box[1] + self._origin[1])
            self._table.writerow(
                [*corner, *box[2:], *(f"{share:.6f}" for share in shares), self._cells[label], verdict]
            )
            self._shapes.write(
                self._separator + json.dumps(self._feature(box, shares, label, verdict), separators=(",", ":"))
            )
            self._separator = ",\n"

    def _feature(self, box: list[int], shares: list[float], label: int, verdict: Verdict) -> dict[str, Any]:
        left, top, right, bottom = box[0], box[1], box[0] + box[2], box[1] + box[3]
        ring = [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
        measurements = dict(zip(self._columns, shares, strict=True)) | {"confident": int(verdict == "confident")}
        return {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [ring]},
            "properties": {
                "objectType": "tile",
                "classification": self._classifications[label],
                "measurements": measurements,
                "metadata": {"verdict": verdict},
            },
        }


@contextmanager
def write_tiles(table: Path, shapes: Path, classes: list[str], origin: tuple[int, int]) -> Iterator[TileWriter]:
    with (
        table.open("w", encoding="utf-8", newline="") as table_file,
        shapes.open("w", encoding="utf-8", newline="") as shapes_file,
    ):
        shapes_file.write('{"type":"FeatureCollection","features":[')
        yield TileWriter(table_file, shapes_file, classes, origin)
        shapes_file.write("\n]}\n")
