"""Answering for slides with a slide model: each one's summary, tiles' shares and map, and a cohort's tables."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from heapq import nlargest
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from histovote.arrays import Floats, Indices
from histovote.data.tables import TableSource
from histovote.embedding.encoders import Encoders, Tiles
from histovote.embedding.feature_files import is_features, read_features
from histovote.errors import InputError, UsageError
from histovote.imaging.files import find_files
from histovote.model.slide_model import Bag, SlideModel
from histovote.names import DeviceChoice
from histovote.progress import Progress
from histovote.slide_models.summary import SlideSummary, TopTile, answer_cells
from histovote.slides.cohort.run import Cohort, CohortRun
from histovote.slides.cohort.tables import Row, Study, Table, Tables, pair_slides
from histovote.slides.cohort.tasks import Run, SlideTask
from histovote.slides.outputs import folder
from histovote.slides.outputs.class_map import FAINT, INK, WARNING, draw_text, save_map
from histovote.slides.outputs.summary import SlideFailure
from histovote.slides.readers.find import StrPath, find_slides, is_slide, stem
from histovote.slides.readers.open import open_slide
from histovote.slides.scan import ScanTask
from histovote.slides.stored_scan import StoredScan
from histovote.slides.tissue import MIN_TISSUE

_TOP = 12
_FOR, _AGAINST = (200, 30, 30), (30, 90, 200)
_PANEL, _GAP, _HEAD, _THUMBNAIL = 900, 24, 164, 130


class Answered:
    """A slide's answer. Raises InputError for features that are not of the model's kind."""

    def __init__(self, model: SlideModel, tiles: Tiles, task: ScanTask) -> None:
        model.card.features.joined(tiles.kind, task.scene.path.name)
        self.tiles, self.task, self.stored = tiles, task, tiles.stored or StoredScan(None)
        self.pooled = model.graphs.pool(bag := Bag([(tiles.count, tiles.features)]))
        towards, self.shares = model.shares(bag, self.pooled)
        self.boxes, self._in_pixels = (tiles.boxes, True) if tiles.layout else _boxes_in_file(task.scene.path)
        top = [
            TopTile(tile=tile, box=None if self.boxes is None else self.boxes[tile].tolist(), share=round(share, 6))
            for tile, share in nlargest(_TOP, enumerate(self.shares.tolist()), key=lambda each: each[1])
        ]
        known = {"slide": task.file, "model": model.identity, "settings": task.settings, "target": model.card.target}
        origin = tiles.layout.geometry.origin if tiles.layout else (0, 0)
        found = {"tiles": tiles.count, "towards": towards, "top_tiles": top, "origin": origin}
        self.summary = SlideSummary.model_validate(dict(model.answer(self.pooled)) | known | found)

    def columns(self) -> dict[str, Indices | Floats]:
        """Those of `NAME.tiles.csv`."""
        boxes = [] if self.boxes is None else (self.boxes + np.array([*self.summary.origin, 0, 0])).T
        return dict(zip(("minx", "miny", "width", "height"), boxes, strict=False)) | {"share": self.shares}

    def features(self) -> Floats:
        return self.tiles.features(slice(None))

    def write(self, out: Path, name: str) -> SlideSummary:
        columns, boxes = self.columns(), self.boxes
        table, forms = np.column_stack([*columns.values()]), [*["%d"] * (len(columns) - 1), "%.6g"]
        writers: folder.Writers = {
            folder.POOLED: lambda path: np.save(path, self.pooled),
            folder.CSV: lambda path: np.savetxt(path, table, forms, ",", header=",".join(columns), comments=""),
        }
        if boxes is not None:
            writers[folder.MAP] = lambda path: save_map(self.map(name), path)
            if self._in_pixels:
                writers[folder.GEOJSON] = lambda path: path.write_text(self._geojson(boxes), encoding="utf-8")
        return folder.write_results(out, name, self.summary, writers)

    def map(self, title: str) -> Image.Image:
        """The slide beside its tiles' shares, and below them the tiles that counted most."""
        if (boxes := self.boxes) is None:
            raise InputError("no_coords", f"{self.task.scene.path} doesn't say where its tiles lie, so it has no map.")
        start, end, summary = boxes[:, :2].min(0), (boxes[:, :2] + boxes[:, 2:]).max(0), self.summary
        scale = _PANEL / (end - start).max()
        size = tuple(np.ceil((end - start) * scale).astype(int).tolist())
        plain, *pictures = self._pictures(start, end, size)
        painted = plain.convert("L").point(lambda level: 130 + level * 115 // 255).convert("RGB")
        corners = np.rint((np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]) - np.tile(start, 2)) * scale)
        corners[:, 2:] = np.maximum(corners[:, 2:] - 1, corners[:, :2])
        draw = ImageDraw.Draw(painted, "RGBA")
        opacities = 15 + 215 * np.sqrt(abs(self.shares) / abs(self.shares).max(initial=1e-9))
        for place, share, opacity in zip(corners.tolist(), self.shares, opacities.astype(int).tolist(), strict=True):
            draw.rectangle(place, (*(_FOR if share > 0 else _AGAINST), opacity))
        for rank, tile in enumerate(summary.top_tiles, 1):
            draw.rectangle(place := corners[tile.tile].tolist(), outline=INK, width=2)
            draw_text(draw, (place[0] + 4, place[1] + 17), str(rank), 16)

        panels = [plain, painted] if self.tiles.stored else [painted]
        width = max(len(panels) * (size[0] + _GAP), len(pictures) * (_THUMBNAIL + _GAP), _PANEL + _GAP) + _GAP
        bottom = _HEAD + size[1] + _GAP
        draw = ImageDraw.Draw(page := Image.new("RGB", (width, bottom + bool(pictures) * (_THUMBNAIL + 40)), "white"))
        for number, panel in enumerate(panels):
            page.paste(panel, (_GAP + number * (size[0] + _GAP), _HEAD))
        for number, (picture, tile) in enumerate(zip(pictures, summary.top_tiles, strict=False)):
            page.paste(picture, (left := _GAP + number * (_THUMBNAIL + _GAP), bottom))
            draw_text(draw, (left, bottom + _THUMBNAIL + 22), f"{number + 1}: {tile.share:.2%}", 18)
        draw_text(draw, (_GAP, 44), f"{title}: {summary}", 30, width=width - 2 * _GAP)
        key = f"Red tiles speak for {summary.towards}, and blue ones against. Numbered ones counted most."
        model = f"{summary.model.name}@{summary.model.version}. For research, not diagnosis."
        for line, (text, ink) in enumerate([(model, FAINT), (key, INK), (summary.reason or "", WARNING)]):
            draw_text(draw, (_GAP, 78 + 30 * line), text, 18, ink, width=width - 2 * _GAP)
        return page

    def _pictures(self, start: Indices, end: Indices, size: tuple[int, int]) -> list[Image.Image]:
        """This part of the slide, and then the top tiles. A feature file has no pixels, and a slide may have gone."""
        if not self.tiles.stored:
            return [Image.new("RGB", size, "white")]
        with self.tiles.stored as stored:
            whole = Image.fromarray((tissue := stored.tissue).overview)
        frame = np.minimum([start, end] / np.array(tissue.size), 1) * whole.size
        pictures, scene, settings = [whole.resize(size, box=tuple(frame.ravel()))], self.task.scene, self.task.settings
        with suppress(InputError), open_slide(scene.path, settings.mpp, settings.tile_mpp, scene.number) as slide:
            if np.ptp(frame, 0).max() < _PANEL / 2:  # The overview is too coarse.
                pictures[0] = Image.fromarray(slide.read(tuple(np.append(start, end - start).tolist()), size))
            for x, y, wide, high in filter(None, (each.box for each in self.summary.top_tiles)):
                pictures.append(Image.fromarray(slide.read((x, y, wide, high), (_THUMBNAIL, _THUMBNAIL))))
        return pictures

    def _geojson(self, boxes: Indices) -> str:
        """QuPath's measurement maps colour the tiles by `share`."""
        ranks = {each.tile: {"name": f"top {rank}"} for rank, each in enumerate(self.summary.top_tiles, 1)}
        sides = ((f"against {self.summary.towards}", _AGAINST), (f"for {self.summary.towards}", _FOR))
        classes, features = [{"name": name, "color": colour} for name, colour in sides], []
        for tile, ((x, y, wide, high), share) in enumerate(zip(boxes.tolist(), self.shares.tolist(), strict=True)):
            ring = [[x, y], [x + wide, y], [x + wide, y + high], [x, y + high], [x, y]]
            properties = {"objectType": "tile", "classification": classes[share > 0], "measurements": {"share": share}}
            geometry = {"type": "Polygon", "coordinates": [ring]}
            features.append({"type": "Feature", "geometry": geometry, "properties": properties | ranks.get(tile, {})})
        return json.dumps({"type": "FeatureCollection", "features": features}, separators=(",", ":"))


def _boxes_in_file(path: Path) -> tuple[Indices | None, bool]:
    """None if the file does not place its tiles. And whether they are in the pixels of level 0, not in micrometres."""
    file = read_features(path)
    if (corners := file.coords()) is None or not file.tile_side or not np.isfinite(corners).all():
        return None, False
    boxes = np.column_stack([corners, np.full((len(corners), 2), file.tile_side)])
    return boxes.round().astype(np.intp), not file.in_um


def answer_slides(
    slides: StrPath | Iterable[StrPath],
    out: StrPath | None,
    model: SlideModel,
    *,
    device: DeviceChoice = "auto",
    mpp: float | None = None,
    min_tissue: float = MIN_TISSUE,
    patients: "TableSource | None" = None,
    keep_features: bool = True,
    **options: Any,
) -> Cohort:
    """As `scan_slides`, for slides or feature files. The options for tiles' classes and areas don't apply."""
    common = {name: options.pop(name) for name in options.keys() & Run.OPTIONS}
    refuse_tile_options(model, options | {"registry": None, "no_features": not keep_features})
    encoders = Encoders.of(model.folder, model.card, device)
    run = CohortRun(find_inputs(slides), out, model.identity, SlideSummary, **common)
    run.keep(Study.of(patients, paths=run.paths))

    def pooled(name: str) -> Any:
        if run.out:
            return np.load(run.out / (name + folder.POOLED))
        with run.results[name].details() as answered:
            return answered.pooled

    read, reopen = partial(_answer, model, encoders), partial(_reopen, model, encoders)
    return run.scan(encoders.settings(mpp, min_tissue), read, reopen, partial(make_tables, model=model, pooled=pooled))


def refuse_tile_options(model: object, options: Mapping[str, object]) -> None:
    """Those for tiles' classes and areas."""
    if option := next((name for name, value in options.items() if value), None):
        raise UsageError("slide_model", f"{model} is a slide model.", option, "Leave out {}.")


def find_inputs(places: StrPath | Iterable[StrPath]) -> list[Path]:
    """Slides and feature files. In a folder, an HDF5 file stands for a slide or a .pt file of the same name."""
    found: list[Path] = []
    for place in map(Path, [places] if isinstance(places, str | os.PathLike) else places):
        paths = find_files(place, lambda path: is_features(path) or is_slide(path)) if place.is_dir() else []
        files = {path for path in paths if is_features(path) and path.suffix.lower() != ".pt"}
        taken = {stem(path) for path in files}
        found += [path for path in paths if path in files or stem(path) not in taken] or [place]
    return find_slides(found)


def make_tables(
    summaries: Mapping[str, SlideSummary],
    failures: Mapping[str, SlideFailure],
    study: Study,
    model: SlideModel,
    pooled: Callable[[str], Floats],
) -> Tables:
    """A patient's answer is that for all the tiles of those of their slides that `model` has answered for."""
    paths = {name: (failures.get(name) or summaries[name]).slide.path for name in sorted({*summaries, *failures})}
    paired, slides, patients = pair_slides(study.patients, paths), list[Row](), list[Row]()
    names_of, listed = defaultdict(list), Counter(study.patients.values())
    for name, path in paths.items():
        row: Row = {"slide": name} | ({"patient": paired.values.get(name)} if study.patients else {})
        if name in failures:
            slides.append(row | {"status": "error", "path": path, "error": failures[name].message})
            continue
        own = summaries[name]
        about = {"tiles": own.tiles, "model": f"{own.model.name}@{own.model.version}", "path": path, "error": None}
        slides.append(row | {"status": "ok"} | answer_cells(own) | about)
        if own.model == model.identity:
            names_of[paired.values.get(name)].append(name)
    for patient, count in sorted(listed.items()):
        names, row = names_of[patient], {"patient": patient, "status": "no_slides"}
        if sizes := [summaries[name].tiles for name in names]:
            answer = model.answer(np.average([*map(pooled, names)], 0, sizes).astype(np.float32))
            row |= {"status": "ok" if len({paths[name] for name in names}) >= count else "incomplete"}
            row |= answer_cells(answer) | {"slides": len(names), "tiles": sum(sizes), "model": str(model)}
        patients.append(row)
    if study.patients and paired.unlisted:
        paired.problems.append(f"The table of patients lacks these slides: {', '.join(paired.unlisted)}")
    return Tables(_table(slides), Table([], []), _table(patients).with_users_columns(study), paired.problems)


def _table(rows: list[Row]) -> Table:
    return Table([*dict.fromkeys(key for row in sorted(rows, key=len, reverse=True) for key in row)], rows)


def _answer(model: SlideModel, encoders: Encoders, task: SlideTask, progress: Progress) -> Answered:
    return Answered(model, encoders.read(task, progress), task)


def _reopen(model: SlideModel, encoders: Encoders, task: SlideTask, stored: StoredScan) -> Answered:
    if stored.path or not stored.layout:  # It is on disk, or else the features have a file of their own.
        return _answer(model, encoders, task, Progress(quiet=True))
    return Answered(model, encoders.tiles_in(stored), task)
