"""Answering for a cohort with a slide model, as `histovote slide` does: a result for each slide, and the tables."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from histovote.arrays import Floats
from histovote.data.tables import TableSource
from histovote.embedding.encoders import Encoders
from histovote.embedding.feature_files import is_features
from histovote.errors import UsageError
from histovote.imaging.files import find_files
from histovote.model.slide_model import SlideModel
from histovote.names import DeviceChoice
from histovote.progress import Progress
from histovote.slide_models.answers import Answered
from histovote.slide_models.summary import SlideSummary, answer_cells
from histovote.slides.cohort.patients import pair_slides
from histovote.slides.cohort.run import Cohort, CohortRun
from histovote.slides.cohort.tables import Row, Study, Table, Tables
from histovote.slides.cohort.tasks import Run, SlideTask
from histovote.slides.outputs import folder
from histovote.slides.outputs.summary import SlideFailure
from histovote.slides.readers.find import StrPath, find_slides, is_slide, stem
from histovote.slides.stored_scan import StoredScan
from histovote.slides.tissue import MIN_TISSUE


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
        raise UsageError("slide_model", f"{model} is a slide model.", option.removesuffix("s"), "Leave out {}.")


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
        patients.append(row | {f"table_{name}": cell for name, cell in study.columns.get(patient, {}).items()})
    if study.patients and paired.unlisted:
        paired.problems.append(f"The table of patients lacks these slides: {', '.join(paired.unlisted)}")
    return Tables(_table(slides), Table([], []), _table(patients), paired.problems)


def _table(rows: list[Row]) -> Table:
    return Table([*dict.fromkeys(key for row in sorted(rows, key=len, reverse=True) for key in row)], rows)


def _answer(model: SlideModel, encoders: Encoders, task: SlideTask, progress: Progress) -> Answered:
    return Answered(model, encoders.read(task, progress), task)


def _reopen(model: SlideModel, encoders: Encoders, task: SlideTask, stored: StoredScan) -> Answered:
    if stored.path or not stored.layout:  # It is on disk, or else the features have a file of their own.
        return _answer(model, encoders, task, Progress(quiet=True))
    return Answered(model, encoders.tiles_in(stored), task)
