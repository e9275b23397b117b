"""Reading a slide into its stored scan. The commands, Python, the service and Dask all call `scan_slide`."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self

import numpy as np

from histovote.arrays import Flags, Pixels
from histovote.errors import InputError, UsageError
from histovote.files import hash_file
from histovote.imaging.resample import check_mpp
from histovote.model.card import Card
from histovote.model.fusion import check_rule
from histovote.model.model import Model
from histovote.model.scores import Scores
from histovote.names import Device, FusionRule
from histovote.progress import Progress
from histovote.runtime.streams import stream_tiles
from histovote.runtime.tables import join, take
from histovote.runtime.threads import parallel_map
from histovote.runtime.work import SLIDE_SECONDS, BatchSizer, Stage
from histovote.slides.annotations import read_areas
from histovote.slides.errors import reading
from histovote.slides.fine_map import tile_detail
from histovote.slides.identity import SlideFile
from histovote.slides.outputs.class_map import close_up
from histovote.slides.outputs.summary import Geometry, ScanSettings, TileAnswers
from histovote.slides.readers.find import Scene
from histovote.slides.readers.open import open_slide
from histovote.slides.readers.slide import Slide
from histovote.slides.stored_scan import (
    Columns,
    Finished,
    Layout,
    StoredScan,
    answers_key,
    delete_scan,
    detail_column,
    named,
)
from histovote.slides.tiling import Tiling, restore_contrast, tile_slide
from histovote.slides.tissue import MIN_TISSUE

_HALF = float(np.finfo(np.float16).max)
_BLOCK, _PART = 2048, 256
"""How many tiles' stored features are read at once, and how many of those one thread scores."""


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
        cause = f"{card.name} takes tiles at {card.mpp:g} mpp."
        raise UsageError("bad_mpp", cause, "mpp", "{} gives the slide's scale.")
    if (scale := card.mpp or tile_mpp) is None:
        cause = f"{card.name} was trained on tiles of unknown scale, so it can't tell how much of a slide a tile is."
        advice = f"Give the micrometres per pixel of its {card.tile_size} px tiles with {{}}."
        raise UsageError("no_model_mpp", cause, "tile_mpp", advice)
    rule = check_rule(fusion or card.fusion)
    return ScanSettings.checked(mpp, check_mpp(scale), min_tissue, fusion=rule, cascade=cascade)


@dataclass(frozen=True)
class ScanTask:
    scene: Scene
    file: SlideFile
    settings: ScanSettings
    store: Path | None
    """Where the stored scan is kept. None holds it in memory."""
    region: Path | None = None
    keep_features: bool = True

    @classmethod
    def of(cls, scene: Scene, settings: ScanSettings, store: Path | None, region: Path | None = None) -> Self:
        """A slide that has gone is taken to be the one in its stored scan."""
        with reading():
            settings = settings.model_copy(update={"region_sha256": hash_file(region) if region else None})
            if (file := SlideFile.named(scene)).is_gone:
                with StoredScan(store) as stored:
                    if stored.layout and stored.layout.slide.path == file.path:
                        return cls(scene, stored.layout.slide, settings, store, region)
            return cls(scene, SlideFile.of(scene), settings, store, region)


class Networks(Protocol):
    """What a slide's pixels are read for."""

    @property
    def tile_size(self) -> int: ...
    @property
    def device(self) -> Device: ...
    @property
    def needs(self) -> list[str]:
        """The columns that a tile has once it is done."""

    def encode(self, tiles: Pixels) -> Columns: ...
    def rejects(self, tiles: Pixels) -> Flags:
        """Which of a sample of a pale slide's tiles can't be used as they are. See `restore_contrast`."""


def scan_slide(
    task: ScanTask, networks: Model | Networks, progress: Progress | None = None, background: bool = False
) -> StoredScan:
    """Make a slide's stored scan whole for a model, or for bare encoders, going on from whatever it holds.

    The slide is opened only if pixels are needed. The callback of `progress` may raise to stop, and `background` lets
    other work in this process go first. A fault of the slide or its region is an InputError.
    """
    progress = progress or Progress(quiet=True)
    try:
        return _scan(task, networks, progress, background)
    except InputError as error:
        # With the slide gone, what is left of its scan is all that there is.
        if error.code != "damaged_scan" or not task.store or not task.scene.path.exists():
            raise
    delete_scan(task.store)
    return _scan(task, networks, progress, background)


def _scan(task: ScanTask, given: Model | Networks, progress: Progress, background: bool) -> StoredScan:
    networks = _Classifier(given, task) if isinstance(given, Model) else given
    settings, name = task.settings, task.scene.stem
    with StoredScan(task.store) as stored:
        if layout := usable_layout(stored, task, networks.tile_size):
            if isinstance(networks, _Classifier):
                networks.catch_up(stored, progress)
            if layout.slide != task.file:
                stored.set_layout(layout.model_copy(update={"slide": task.file}))
        if not layout or stored.rows(*networks.needs) < layout.tiles:
            progress.step(name)
            with open_slide(task.scene.path, settings.mpp, settings.tile_mpp, task.scene.number) as slide:
                tiling = _tiling(stored, layout, slide, task, networks)
                done = first = stored.rows(*networks.needs)
                progress.step(name, len(tiling))(done)

                def read(start: int, stop: int) -> Pixels:
                    return tiling.read(slice(first + start, first + stop))

                stage = Stage(networks.encode, BatchSizer(networks.device, SLIDE_SECONDS / 4, SLIDE_SECONDS))
                with closing(stream_tiles(stage, len(tiling) - first, read, background=background)) as batches:
                    for columns in batches:
                        stored.append(done, columns)
                        done += (count := len(columns[networks.needs[0]]))
                        progress.advance(count)
        if isinstance(networks, _Classifier):
            networks.finish(stored)
    return stored


def usable_layout(stored: StoredScan, task: ScanTask, tile_size: int) -> Layout | None:
    """The stored layout, if it has the tiles that this task would find."""

    def decisive(file: SlideFile, settings: ScanSettings, size: int) -> object:
        return file.fingerprint, settings.model_dump(exclude={"fusion", "cascade", "measures"}), size

    layout, wanted = stored.layout, decisive(task.file, task.settings, tile_size)
    return layout if layout and decisive(layout.slide, layout.settings, layout.tile_size) == wanted else None


def _tiling(stored: StoredScan, layout: Layout | None, slide: Slide, task: ScanTask, networks: Networks) -> Tiling:
    """Tiles are found once, so that they keep their numbers. Each model decides if a pale slide needs more contrast."""
    settings, size = task.settings, networks.tile_size
    if layout:
        tiling = Tiling(slide, stored.tissue, stored.boxes, size, settings.tile_mpp)
    else:
        area = read_areas(task.region, slide.origin).area if task.region else None
        tiling = tile_slide(slide, size, settings.tile_mpp, settings.min_tissue, area)
    tiling = restore_contrast(tiling, networks.rejects)
    geometry = Geometry(
        size=slide.size,
        origin=slide.origin,
        mpp=slide.mpp,
        tile=slide.field(size, settings.tile_mpp),
        downsample=slide.level_for(settings.tile_mpp).downsample,
        mismatched_levels=slide.mismatched_levels,
    )
    found = Layout(
        slide=task.file,
        settings=settings,
        tile_size=size,
        geometry=geometry,
        level_0=(slide.levels[0].width, slide.levels[0].height),
        tiles=len(tiling),
        contrast_gain=tiling.contrast_gain,
        glass_colour=tuple(tiling.tissue.glass_colour.tolist()),
        device=networks.device,
    )
    if not layout or layout.contrast_gain != found.contrast_gain:
        stored.begin(found, tiling.boxes, tiling.tissue, close_up(slide, tiling.tissue, tiling.boxes))
    elif layout != found:
        stored.set_layout(found)
    return tiling


class _Classifier:
    """A model as `Networks`. Its scores are stored exactly, so another fusion rule needs no features."""

    def __init__(self, model: Model, task: ScanTask) -> None:
        self._model, self._settings, self._slide = model, task.settings, task.scene.path
        # A corrected model's class maps follow from its parent's and the features.
        self._keep_features = task.keep_features or bool(model.card.corrections)
        self._key = answers_key(model.identity, task.settings)
        self._scores = f"{self._key.rpartition('/')[0]}/scores"
        self.tile_size, self.needs = model.card.tile_size, [f"{self._scores}/members"]

    @property
    def device(self) -> Device:
        return self._model.device

    def rejects(self, tiles: Pixels) -> Flags:
        rejected: Flags = self._model.score(tiles, self._settings.cascade).rejections > 0
        return rejected

    def encode(self, tiles: Pixels) -> Columns:
        """The cascade spares most members, so it leaves no features or class maps."""
        model = self._model
        if self._settings.cascade:
            return self._columns(model.score(tiles, cascade=True))
        encoded = model.encode(tiles, maps=True)
        columns = self._columns(model.score_encoded(encoded))
        # These are most of the file, and half precision changes them by less than a JPEG does.
        large = [*model.map_needs, *(model.feature_keys if self._keep_features else ())]
        halved = {key: encoded[key].clip(-_HALF, _HALF).astype(np.float16) for key in large}
        return (encoded if self._keep_features else {}) | halved | columns

    def catch_up(self, stored: StoredScan, progress: Progress) -> None:
        """Answer for all the tiles that need no pixels: from this model's scores, then from any model's features."""
        model, done = self._model, stored.rows(*self.needs)
        if stored.answered(self._key) < done:
            stored.append(0, self._columns(self._stored_scores(stored)))
        # Another head on the same encoders has other class maps. With the slide gone, it does without.
        if not (self._settings.cascade or stored.finished(self._key)) and self._slide.exists():
            self.needs += model.map_needs
        if self._settings.cascade or done >= (encoded := stored.rows(*model.needs)):
            return
        progress.step("From the stored scan", encoded)(done)
        for start in range(done, encoded, _BLOCK):
            block = stored.read(model.needs, start, stop := min(start + _BLOCK, encoded))
            parts = [take(block, slice(row, row + _PART)) for row in range(0, stop - start, _PART)]
            stored.append(start, self._columns(join(parallel_map(model.score_encoded, parts))))
            progress.advance(stop - start)

    def finish(self, stored: StoredScan) -> None:
        if stored.finished(self._key):
            return
        model, answers, warning = self._model, TileAnswers.empty(0, len(self._model.classes)), None
        if stored.rows(*self.needs):
            judged = model.judge_slide(scores := self._stored_scores(stored), self._settings.fusion)
            answers, warning = TileAnswers.of(scores, judged.tiles), judged.reason
        corrected, name = bool(model.card.corrections), detail_column(self._key)
        keys = [*model.map_needs, *(model.needs if corrected else ())]
        tiles = 0 if self._settings.cascade or stored.rows(*keys) < len(answers.labels) else len(answers.labels)
        for start in range(stored.rows(name), tiles, _BLOCK):
            encoded = stored.read([*keys, members := f"{self._scores}/members"], start, start + _BLOCK)
            maps = model.class_maps(encoded).values() if corrected else [encoded[key] for key in model.map_needs]
            if (detail := tile_detail(model.card, maps, encoded[members])) is None:
                break
            stored.append(start, {name: detail})
        stored.finish(self._key, answers, Finished(classes=model.classes, features=model.feature_keys, warning=warning))

    def _columns(self, scores: Scores) -> Columns:
        answers = TileAnswers.of(scores, self._model.judge(scores, self._settings.fusion))
        return named(self._scores, scores) | named(self._key, answers)

    def _stored_scores(self, stored: StoredScan) -> Scores:
        columns = stored.read(stored.names(self._scores), 0, stored.rows(*self.needs))
        return Scores(**{name.rpartition("/")[2]: column for name, column in columns.items()})
