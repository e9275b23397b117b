"""One slide, from its file to its results."""

from collections.abc import Callable, Generator
from concurrent.futures import wait
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from histovote.arrays import Indices, Pixels
from histovote.files import hash_file
from histovote.model.model import Model
from histovote.model.results import Identity
from histovote.runtime.threads import cpu_budget, pool, spread
from histovote.slides.annotations import read_region
from histovote.slides.outputs import folder
from histovote.slides.outputs.class_map import Labels, draw_map
from histovote.slides.outputs.summary import Geometry, Origin, Settings, Summary, measure
from histovote.slides.outputs.tile_files import TileWriter, write_tiles
from histovote.slides.readers.open import open_slide
from histovote.slides.readers.slide import Slide
from histovote.slides.tiling import Grid, lay_grid
from histovote.slides.tissue import find_tissue

BATCH_BYTES = 24 * 2**20
"""Enough to fill a GPU and keep cores from idling, and little enough for progress to show."""

Progress = Callable[[int, int], None]
"""Told how many tiles are done, and how many there are."""


@dataclass(frozen=True)
class Job:
    path: Path
    out: Path
    name: str
    origin: Origin
    model: Identity
    settings: Settings
    region: Path | None


def scan(model: Model, job: Job, progress: Progress | None = None) -> Summary:
    """Classify a slide's tissue and write its files. A fault of the slide or its region is an InputError."""
    settings, name, classes = job.settings, job.name, list(model.card.classes)
    region = read_region(job.region) if job.region else None
    with open_slide(job.path, settings.mpp, settings.tile_mpp) as slide, folder.drafting(job.out, name) as draft:
        tissue = find_tissue(slide)
        grid = lay_grid(tissue, slide.field(model.card.tile_size, settings.tile_mpp), settings.min_tissue, region)
        table, shapes, picture = (draft / (name + kind) for kind in (folder.CSV, folder.GEOJSON, folder.MAP))
        with write_tiles(table, shapes, classes, slide.origin) as writer:
            tiles = _classify(model, slide, grid, settings, writer, progress)
        findings = measure(classes, tiles.labels, tiles.uncertain, tiles.boxes, slide.mpp)
        caption = f"{job.model.name}@{job.model.version}, {settings.fusion} rule"
        draw_map(slide, tissue, tiles, findings, name, caption).save(picture, compress_level=1)
        level = slide.source.levels[slide.level_for(settings.tile_mpp)]
        summary = Summary(
            **dict(findings),
            slide=job.origin,
            model=job.model,
            settings=settings,
            device=model.device,
            geometry=Geometry(
                size=slide.size, origin=slide.origin, mpp=slide.mpp, tile=grid.field, downsample=level.downsample
            ),
            files={file.name: hash_file(file) for file in (table, shapes, picture)},
        )
        folder.publish(draft, job.out, name, summary)
    return summary


def _classify(
    model: Model, slide: Slide, grid: Grid, settings: Settings, writer: TileWriter, progress: Progress | None
) -> Labels:
    labels, uncertain, done = np.empty(len(grid), np.intp), np.empty(len(grid), bool), 0
    with closing(read_ahead(slide, grid.boxes, model.card.tile_size, settings.tile_mpp)) as batches:
        for tiles in batches:
            judged = model.judge(model.score(tiles, cascade=settings.cascade), settings.fusion)
            verdicts = judged.verdicts
            part = slice(done, done := done + len(tiles))
            labels[part], uncertain[part] = np.where(verdicts == "rejected", -1, judged.labels), verdicts == "uncertain"
            writer.add(grid.boxes[part], judged.probabilities, labels[part], verdicts.tolist())
            if progress:
                progress(done, len(grid))
    return Labels(grid.own_boxes, labels, uncertain)


def batch_size(tile_size: int) -> int:
    return max(BATCH_BYTES // (3 * tile_size**2), 8 * cpu_budget())


def read_ahead(slide: Slide, boxes: Indices, tile_size: int, tile_mpp: float) -> Generator[Pixels, None, None]:
    """Batches of tiles. The next is read while the caller works on this one."""
    size = batch_size(tile_size)

    def read(start: int) -> Pixels:
        corners = boxes[start : start + size, :2].tolist()
        # Neighbours share the file's own tiles, so each thread takes a run of them.
        runs = [corners[first : first + 16] for first in range(0, len(corners), 16)]
        parts = spread(lambda run: [slide.tile(x, y, tile_size, tile_mpp) for x, y in run], runs)
        return np.stack([tile for part in parts for tile in part])

    if not len(boxes):
        return
    coming = pool().submit(read, 0)
    try:
        for start in range(size, len(boxes), size):
            tiles = coming.result()
            coming = pool().submit(read, start)
            yield tiles
        yield coming.result()
    finally:
        wait([coming])  # The slide must not be closed under a reader.
