"""One slide, from its file to its results: find the tiles, classify them, and write the files."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import shapely

from histovote.errors import UsageError
from histovote.files import hash_file
from histovote.imaging.resample import check_mpp
from histovote.model.card import Card
from histovote.model.fusion import check_rule
from histovote.model.model import Model
from histovote.model.results import Identity
from histovote.names import Device, FusionRule
from histovote.progress import Advance, Progress
from histovote.runtime.threads import parallel_map
from histovote.slides.annotations import Regions, read_regions
from histovote.slides.errors import reading
from histovote.slides.fading import restore_contrast
from histovote.slides.identity import SlideFile
from histovote.slides.outputs import folder
from histovote.slides.outputs.areas import Areas, TileAnswers, sum_areas
from histovote.slides.outputs.class_map import draw_map
from histovote.slides.outputs.summary import Geometry, ScanSettings, Summary
from histovote.slides.outputs.tile_files import write_tiles_csv, write_tiles_geojson
from histovote.slides.readers.find import Scene
from histovote.slides.readers.open import open_slide
from histovote.slides.tiling import Tiling, centres, inside, tile_slide, without_overlap
from histovote.slides.tissue import MIN_TISSUE, check_min_tissue


def scan_settings(
    card: Card,
    mpp: float | None = None,
    tile_mpp: float | None = None,
    fusion: FusionRule | None = None,
    cascade: bool = False,
    min_tissue: float = MIN_TISSUE,
) -> ScanSettings:
    """Check a user's options, and fill in the model's defaults."""
    if card.mpp and tile_mpp not in (None, card.mpp):
        raise UsageError("bad_mpp", f"{card.name} takes tiles at {card.mpp:g} mpp. --mpp gives the slide's scale.")
    scale = card.mpp or tile_mpp
    if scale is None:
        raise UsageError(
            "no_model_mpp",
            f"{card.name} was trained on tiles of unknown scale, so it can't tell how much of a slide a tile is. "
            f"Give the micrometres per pixel of its {card.tile_size} px tiles with --tile-mpp.",
        )
    return ScanSettings(
        mpp=None if mpp is None else check_mpp(mpp),
        tile_mpp=check_mpp(scale),
        fusion=check_rule(fusion or card.fusion),
        cascade=cascade,
        min_tissue=check_min_tissue(min_tissue),
    )


@dataclass(frozen=True)
class ScanTask:
    """One scene to scan. Its files go into `out`, and start with `name`."""

    scene: Scene
    out: Path
    name: str
    file: SlideFile
    model: Identity
    settings: ScanSettings
    region: Path | None

    @classmethod
    def of(
        cls, scene: Scene, out: Path, name: str, model: Identity, settings: ScanSettings, region: Path | None = None
    ) -> Self:
        with reading():
            settings = settings.model_copy(update={"region_sha256": hash_file(region) if region else None})
            return cls(scene, out, name, SlideFile.of(scene), model, settings, region)


def scan(model: Model, task: ScanTask, progress: Progress) -> Summary:
    """Classify a slide's tissue and write its files. A fault of the slide or its region is an InputError."""
    settings, regions = task.settings, read_regions(task.region) if task.region else None
    with open_slide(task.scene.path, settings.mpp, settings.tile_mpp, task.scene.number) as slide:
        area = regions.area if regions else None
        tiling = tile_slide(slide, model.card.tile_size, settings.tile_mpp, settings.min_tissue, area)
        tiling = restore_contrast(tiling, lambda tiles: model.score(tiles, settings.cascade).rejections > 0)
        answers = _classify(model, tiling, settings, progress.step(task.name, len(tiling)))
        return write_results(task, tiling, regions, model.classes, answers, model.device)


def _classify(model: Model, tiling: Tiling, settings: ScanSettings, advance: Advance) -> TileAnswers:
    answers, rows = TileAnswers.empty(len(tiling), len(model.classes)), slice(0, 0)
    with closing(tiling.stream(model.stage(settings.cascade))) as batches:
        for scores in batches:
            rows = slice(rows.stop, rows.stop + len(scores))
            answers[rows] = TileAnswers.of(scores, model.judge(scores, settings.fusion))
            advance(len(scores))
    return answers


def write_results(
    task: ScanTask,
    tiling: Tiling,
    regions: Regions | None,
    classes: Sequence[str],
    answers: TileAnswers,
    device: Device,
) -> Summary:
    """Write a slide's files from its answers, which need not come from a scan: no tile is read."""
    slide, name = tiling.slide, task.name
    whole, *named = _areas(tiling, classes, answers, [regions.area, *regions.named.values()] if regions else [None])
    caption = f"{task.model.name}@{task.model.version}, {task.settings.fusion} rule"
    with folder.drafting(task.out, name) as draft:
        files = table, shapes, picture = [draft / (name + kind) for kind in (folder.CSV, folder.GEOJSON, folder.MAP)]
        writers: list[Callable[[], None]] = [
            lambda: draw_map(tiling, answers, whole, name, caption).save(picture, compress_level=1),
            lambda: write_tiles_geojson(shapes, classes, tiling.boxes, answers),
            lambda: write_tiles_csv(table, classes, tiling.boxes + np.array([*slide.origin, 0, 0]), answers),
        ]
        parallel_map(lambda write: write(), writers)
        summary = Summary(
            **dict(whole),
            annotations=dict(zip(regions.named if regions else (), named, strict=True)),
            contrast_gain=tiling.contrast_gain,
            wrong_scale=bool(2 * answers.wrong_scale.sum() > len(tiling)),
            slide=task.file,
            model=task.model,
            settings=task.settings,
            device=device,
            geometry=Geometry(
                size=slide.size,
                origin=slide.origin,
                mpp=slide.mpp,
                tile=tiling.field,
                downsample=slide.level_for(tiling.tile_mpp).downsample,
                mismatched_levels=slide.mismatched_levels,
            ),
            files={file.name: hash_file(file) for file in files},
        )
        folder.publish(task.out, name, summary, draft)
    return summary


def _areas(
    tiling: Tiling, classes: Sequence[str], answers: TileAnswers, regions: Sequence[shapely.Geometry | None]
) -> Iterator[Areas]:
    pixel_mm2, ink = tiling.slide.mean_mpp**2 / 1e6, tiling.tissue.ink
    tile_mm2, tile_centres = without_overlap(tiling.boxes)[:, 2:].prod(1) * pixel_mm2, centres(tiling.boxes)
    step = max(1, int((np.count_nonzero(ink) / 50_000) ** 0.5))
    scale = np.divide(tiling.slide.size, ink.shape[::-1])
    ink_points = (np.argwhere(ink[::step, ::step])[:, ::-1] * step + 0.5) * scale
    for region in regions:
        chosen = inside(region, tile_centres)
        ink_mm2 = inside(region, ink_points).sum() * step**2 * scale.prod() * pixel_mm2
        yield sum_areas(classes, answers[chosen], tile_mm2[chosen], float(ink_mm2))
