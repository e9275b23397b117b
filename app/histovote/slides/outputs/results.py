"""A slide's summary and files, from its stored scan alone: neither the slide nor the model is needed."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import numpy as np
import shapely
from PIL import Image

from histovote.arrays import Floats
from histovote.errors import InputError
from histovote.files import hash_file
from histovote.model.results import Identity
from histovote.runtime.threads import parallel_map
from histovote.slides.annotations import AnnotatedAreas, check_on_slide
from histovote.slides.outputs import folder
from histovote.slides.outputs.areas import Areas, sum_areas
from histovote.slides.outputs.class_map import draw_map
from histovote.slides.outputs.summary import ScanSettings, Summary
from histovote.slides.outputs.tile_files import write_tiles_csv, write_tiles_geojson
from histovote.slides.stored_scan import StoredScan, answers_key
from histovote.slides.tiling import centres, inside, without_overlap


class Results:
    """One model's answers in a stored scan that it has finished. With `annotated`, only the tiles inside them count."""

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
        self.rows = inside(annotated.area if annotated else None, centres(boxes))
        """Which of the stored tiles count."""
        self.boxes, self.answers, self._all_boxes = boxes[self.rows], answers[self.rows], boxes

    @cached_property
    def summary(self) -> Summary:
        """It lists no files."""
        layout, named = self.layout, self.annotated.named if self.annotated else {}
        whole, *parts = self._areas([self.annotated.area if self.annotated else None, *named.values()])
        return Summary(
            **dict(whole),
            annotations=dict(zip(named, parts, strict=True)),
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

    def features(self) -> Floats:
        """`[N,D]`: the features of each of the model's networks, side by side."""
        names = self.finished.features
        if not len(self.boxes):
            return np.empty((0, 0), np.float32)
        if self.stored.rows(*names) < self.layout.tiles:
            cause = "This scan kept no features, as the cascade and keep_features=False don't."
            raise InputError("no_features", cause, "force", "Scan the slide again without them, and with {}.")
        return np.concatenate([each[self.rows] for each in self.stored.read(names).values()], 1, dtype=np.float32)

    def map(self, title: str) -> Image.Image:
        picture = self.stored.read(["picture"])["picture"] if self.stored.rows("picture") else None
        return draw_map(self.summary, self.tissue, picture, self._all_boxes, self.boxes, self.answers, title)

    def write(self, out: Path, name: str) -> Summary:
        """Write the files, which start with `name`, and last the summary that lists them."""
        summary, classes = self.summary, self.finished.classes
        in_level_0 = self.boxes + np.array([*summary.geometry.origin, 0, 0])
        writers: dict[str, Callable[[Path], None]] = {
            folder.MAP: lambda path: self.map(name).save(path, compress_level=1),
            folder.GEOJSON: lambda path: write_tiles_geojson(path, classes, self.boxes, self.answers),
            folder.CSV: lambda path: write_tiles_csv(path, classes, in_level_0, self.answers),
        }
        with folder.drafting(out, name) as draft:
            parallel_map(lambda kind: writers[kind](draft / (name + kind)), writers)
            files = {name + kind: hash_file(draft / (name + kind)) for kind in folder.RESULTS}
            folder.publish(out, name, summary := summary.model_copy(update={"files": files}), draft)
        return summary

    def _areas(self, outlines: list[shapely.Geometry | None]) -> list[Areas]:
        geometry, ink, classes = self.layout.geometry, self.tissue.ink, self.finished.classes
        pixel_mm2 = geometry.mpp[0] * geometry.mpp[1] / 1e6
        tile_mm2, tile_centres = without_overlap(self.boxes)[:, 2:].prod(1) * pixel_mm2, centres(self.boxes)
        step = max(1, int((np.count_nonzero(ink) / 50_000) ** 0.5))
        scale = np.divide(geometry.size, ink.shape[::-1])
        ink_points = (np.argwhere(ink[::step, ::step])[:, ::-1] * step + 0.5) * scale
        areas = []
        for outline in outlines:
            chosen = inside(outline, tile_centres)
            ink_mm2 = inside(outline, ink_points).sum() * step**2 * scale.prod() * pixel_mm2
            areas.append(sum_areas(classes, self.answers[chosen], tile_mm2[chosen], float(ink_mm2)))
        return areas
