"""A slide's summary and files, from its stored scan alone: neither the slide nor the model is needed."""

from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from PIL import Image
from shapely.affinity import scale, translate

from histovote.arrays import Floats
from histovote.colours import HOTSPOT, ZONES
from histovote.errors import InputError
from histovote.model.results import Identity
from histovote.slides.annotations import AnnotatedAreas, check_on_slide
from histovote.slides.fine_map import FineMap, make_fine_map
from histovote.slides.outputs import folder
from histovote.slides.outputs.class_map import draw_map, save_map
from histovote.slides.outputs.files import (
    Outline,
    outline_map,
    write_mask,
    write_outlines,
    write_tiles_csv,
    write_tiles_geojson,
)
from histovote.slides.outputs.measures import find_hotspot, measure
from histovote.slides.outputs.summary import Areas, ScanSettings, Summary
from histovote.slides.stored_scan import StoredScan, answers_key, detail_column
from histovote.slides.tiling import centres, inside
from histovote.slides.zones import MIN_TILES, find_bed


class Results:
    """One model's answers in a stored scan that it has finished. With `annotated`, only what is inside them counts."""

    def __init__(
        self, stored: StoredScan, model: Identity, settings: ScanSettings, annotated: AnnotatedAreas | None = None
    ) -> None:
        key = answers_key(model, settings)
        layout, finished, answers = stored.layout, stored.finished(key), stored.answers(key)
        if not (layout and finished and answers):
            cause = f"{stored.path} is missing, or lacks these answers."
            raise InputError("no_stored_scan", cause, "force", "Scan the slide again, with {}.")
        if annotated:
            check_on_slide(annotated.area, layout.geometry.size)
        self.stored, self.model, self.settings, self.annotated = stored, model, settings, annotated
        self.layout, self.finished, self.tissue, boxes = layout, finished, stored.tissue, stored.boxes
        self._area = annotated.area if annotated else None
        self.rows = np.flatnonzero(inside(self._area, centres(boxes)))
        """Which of the stored tiles count."""
        self.boxes, self.answers, self._all_boxes = boxes[self.rows], answers[self.rows], boxes
        self._detail = detail_column(key) if stored.rows(detail_column(key)) >= layout.tiles else None

    @cached_property
    def fine(self) -> FineMap:
        fine = make_fine_map(self.stored, self.rows, self.answers, self.finished.classes, self._detail)
        return fine.within(self._area)

    @cached_property
    def zones(self) -> dict[str, shapely.Geometry]:
        """Those of the settings whose class the model has, as far as they lie on the slide."""
        geometry, bed, zones = self.layout.geometry, cache(self._bed), {}
        for zone in self.settings.measures.zones:
            if zone.of in self.finished.classes:
                area = shapely.transform(zone.area(bed(zone.of)), lambda xy: xy / geometry.mpp)
                zones[zone.name] = area.intersection(shapely.box(0, 0, *geometry.size)).buffer(0)
        return zones

    def _bed(self, name: str) -> shapely.Geometry:
        """In µm, since pixels need not be square."""
        mpp, code = np.array(self.layout.geometry.mpp), self.finished.classes.index(name) + 1

        def confident(part: shapely.Geometry) -> float:
            fine = self.fine.within(shapely.transform(part, lambda xy: xy / mpp))
            return float(((fine.labels == code) & (fine.doubts == 0)).sum() * (fine.cell * mpp).prod())

        own = np.array([each.area for each in self._classes if each.kind == "class" and each.label == name], object)
        foci = shapely.transform(shapely.get_parts(own), lambda xy: xy * mpp)
        return find_bed(foci, MIN_TILES * (mpp * self.layout.geometry.tile).prod(), confident)

    @cached_property
    def _classes(self) -> list[Outline]:
        return list(outline_map(self.fine, self.layout.geometry.mpp, self.finished.classes))

    @cached_property
    def outlines(self) -> list[Outline]:
        found, summary = list(self._classes), self.summary
        for number, (name, area) in enumerate(self.zones.items()):
            if not area.is_empty:
                areas = {f"area_mm2_{each}": own.area_mm2 for each, own in summary.zones[name].classes.items()}
                areas["area_mm2"] = summary.zones[name].area_mm2
                found.append(Outline("zone", name, "Region*", ZONES[number % len(ZONES)], area, areas))
        for name, spot in summary.hotspots.items():
            radius = (self.settings.measures.hotspot or 0) / 2 / np.array(summary.geometry.mpp)
            field = translate(scale(shapely.Point(0, 0).buffer(1), *radius), spot.x, spot.y)
            found.append(Outline("hotspot", f"{name} hotspot", "Region*", HOTSPOT, field, {"ratio": spot.value}))
        return found

    @cached_property
    def summary(self) -> Summary:
        """It lists no files."""
        layout, named = self.layout, self.annotated.named if self.annotated else {}
        return Summary(
            **dict(self._measure(self.fine, [self._area], 2)),
            annotations={name: self._measure(self.fine.within(area), [area]) for name, area in named.items()},
            map="fine" if self._detail else "tiles",
            contrast_gain=layout.contrast_gain,
            wrong_scale=bool(2 * self.answers.wrong_scale.sum() > len(self.boxes)),
            warning=self.finished.warning,
            slide=layout.slide,
            model=self.model,
            settings=self.settings,
            device=layout.device,
            geometry=layout.geometry,
            files={},
        )

    def columns(self) -> dict[str, NDArray[Any]]:
        """Those of `NAME.tiles.csv`."""
        answers, classes, rejected = self.answers, self.finished.classes, self.answers.labels < 0
        boxes = self.boxes + np.array([*self.layout.geometry.origin, 0, 0])
        probabilities = np.where(rejected[:, None], np.nan, answers.probabilities)
        return (
            dict(zip(("minx", "miny", "width", "height"), boxes.T, strict=True))
            | {f"prob_{name}": column for name, column in zip(classes, probabilities.T, strict=True)}
            | {"label": np.array([*classes, None], object)[answers.labels]}
            | {"verdict": np.select([rejected, answers.uncertain], ["rejected", "uncertain"], "confident")}
        )

    def features(self) -> Floats:
        """`[N,D]`: the features of each of the model's networks, side by side."""
        names = self.finished.features
        if not len(self.boxes):
            return np.empty((0, 0), np.float32)
        if self.stored.rows(*names) < self.layout.tiles:
            cause = "This scan kept no features, as the cascade and keep_features=False don't."
            raise InputError("no_features", cause, "force", "Scan the slide again without them, and with {}.")
        return np.hstack(self.stored.take(names, self.rows), dtype=np.float32)

    def map(self, title: str) -> Image.Image:
        picture = self.stored.read(["picture"])["picture"] if self.stored.rows("picture") else None
        return draw_map(self.summary, self.tissue, picture, self._all_boxes, self.outlines, title)

    def write(self, out: Path, name: str) -> Summary:
        """Write the files, which start with `name`, and last the summary that lists them."""
        summary, classes, outlines = self.summary, self.finished.classes, self.outlines
        in_level_0 = self.boxes + np.array([*summary.geometry.origin, 0, 0])
        writers: folder.Writers = {
            folder.MAP: lambda path: save_map(self.map(name), path),
            folder.GEOJSON: lambda path: write_tiles_geojson(path, classes, self.boxes, self.answers),
            folder.OUTLINES: lambda path: write_outlines(path, outlines),
            folder.MASK: lambda path: write_mask(path, self.fine, self.layout, classes),
            folder.CSV: lambda path: write_tiles_csv(path, classes, in_level_0, self.answers),
        }
        return folder.write_results(out, name, summary, writers)

    def _measure(self, fine: FineMap, within: list[shapely.Geometry | None], nested: int = 1) -> Areas:
        """`fine` is the part of the map that lies in all of `within`. Zones are `nested` this deep in the result."""
        mpp, classes, wanted = self.layout.geometry.mpp, self.finished.classes, self.settings.measures
        ink, ink_mm2 = self._ink
        tiles, marks = (np.all([inside(area, xy) for area in within], 0) for xy in (centres(self.boxes), ink))
        areas = measure(fine, mpp, classes, self.answers.labels[tiles], float(marks.sum() * ink_mm2))
        if not nested:
            return areas
        parts = {name: fine.within(area) for name, area in self.zones.items()}
        zones = {name: self._measure(part, [*within, self.zones[name]], nested - 1) for name, part in parts.items()}
        areas, spots = areas.model_copy(update={"zones": zones}), {}
        for ratio in wanted.ratios:
            if wanted.hotspot and "_note" not in ratio.cells([areas], None):
                spots[ratio.name] = find_hotspot(
                    parts[ratio.zone.name] if ratio.zone else fine, mpp, classes, ratio, wanted.hotspot
                )
        return areas.model_copy(update={"hotspots": {name: spot for name, spot in spots.items() if spot}})

    @cached_property
    def _ink(self) -> tuple[NDArray[np.float64], float]:
        """Points spread evenly over the pen marks, and the area in mm² that each stands for."""
        geometry, ink = self.layout.geometry, self.tissue.ink
        step = max(1, int((np.count_nonzero(ink) / 50_000) ** 0.5))
        pixel = np.divide(geometry.size, ink.shape[::-1])
        points = (np.argwhere(ink[::step, ::step])[:, ::-1] * step + 0.5) * pixel
        return points, step**2 * np.prod(pixel * geometry.mpp) / 1e6
