"""Answering for a cohort with a slide model, as `histovote slide` does: a result for each slide, and the tables."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
from PIL import Image

from histovote.arrays import Floats
from histovote.data.tables import TableSource
from histovote.embedding.slides import Encoders
from histovote.errors import InputError, UsageError
from histovote.model.slide_model import SlideModel
from histovote.names import DeviceChoice
from histovote.progress import Progress
from histovote.slide_models.answers import Answered
from histovote.slide_models.sources import Reader, find_inputs, refuse_tile_options
from histovote.slide_models.summary import POOLED, SlideSummary, answer_cells
from histovote.slides.cohort.patients import pair_slides
from histovote.slides.cohort.results import Cohort, SlideResult
from histovote.slides.cohort.run import keep_study, named_slides, write_tables
from histovote.slides.cohort.tables import Row, Study, Table, Tables
from histovote.slides.cohort.tasks import Slides, SlideTask
from histovote.slides.outputs import folder
from histovote.slides.outputs.summary import SlideFailure, Summary
from histovote.slides.readers.find import Scene, StrPath
from histovote.slides.scan import ScanTask
from histovote.slides.stored_scan import delete_scan
from histovote.slides.tissue import MIN_TISSUE

if TYPE_CHECKING:
    import pandas as pd
    from distributed.deploy.cluster import Cluster


@dataclass(frozen=True)
class SlideAnswer(SlideResult):
    """A slide model's result. Its `tiles` have each tile's `share`, and its `features` are what the model read."""

    summary: SlideSummary | None = field(default=None, repr=False)  # type: ignore[assignment]
    answered: Callable[[], Answered] | None = field(default=None, repr=False, compare=False)

    @cached_property
    def tiles(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.details.columns)

    @cached_property
    def features(self) -> Floats:
        return self.details.tiles.bag.sample(len(self.details.shares))

    def map(self) -> Image.Image:
        return self.details.map(self.name)

    @cached_property
    def details(self) -> Answered:
        if not self.answered:
            raise self.error or ValueError("The result has no answer.")
        return self.answered()

    def __str__(self) -> str:
        return "; ".join([f"{self.name}: {own}", *own.warnings]) if (own := self.summary) else super().__str__()


class _Answers(Cohort):
    def __init__(self, results: Iterable[SlideAnswer], study: Study, model: SlideModel) -> None:
        super().__init__(results := list(results), study)
        self._model, self._named = model, {each.name: each for each in results}

    def _tables(self) -> Tables:
        summaries = {name: each.summary for name, each in self._named.items() if each.summary}
        failures = {name: each.failure for name, each in self._named.items() if each.error}
        return make_tables(summaries, failures, self.study, self._model, lambda name: self._named[name].details.pooled)


def answer_slides(
    slides: StrPath | Iterable[StrPath],
    out: StrPath | None,
    model: SlideModel,
    *,
    registry: StrPath | None = None,
    device: DeviceChoice = "auto",
    mpp: float | None = None,
    region: StrPath | None = None,
    min_tissue: float = MIN_TISSUE,
    patients: "TableSource | None" = None,
    scheduler: "str | Cluster | None" = None,
    force: bool = False,
    progress: bool | Progress = False,
    report: Callable[[SlideResult], None] | None = None,
    keep_features: bool = True,
    **others: object,
) -> Cohort:
    """As `scan_slides`, for slides or feature files. The options for tiles' classes and areas don't apply."""
    refuse_tile_options(model, others | {"no_features": not keep_features})
    place = None if out is None else Path(out).absolute()
    if place and folder.read_records(place, folder.SUMMARY, Summary):
        raise UsageError(
            "folder_in_use", f"{place} holds the results of a model for tiles.", "out", "Choose another {}."
        )
    reader = Reader.of(model.folder, model.card, device)
    found = Slides(find_inputs(slides), named_slides(place, SlideSummary) if place and place.exists() else {}, region)
    study, settings, load = Study.of(patients, paths=found.paths), reader.settings(mpp, min_tissue), reader.loader()
    results: dict[Scene, SlideAnswer] = {}

    def plan(scene: Scene, name: str, region: Path | None) -> SlideTask:
        return SlideTask(
            ScanTask.of(scene, settings, place and place / (name + folder.SCAN), region), place, name, force
        )

    def finished(task: SlideTask) -> tuple[SlideSummary, None] | None:
        own = place and folder.read_record(place / (task.name + folder.SUMMARY), SlideSummary)
        if not (place and own) or (own.model, own.settings, own.slide) != (
            model.identity,
            task.scan.settings,
            task.file,
        ):
            return None
        return (own, None) if folder.is_whole(place, task.name, own) else None

    def again(scene: Scene) -> Answered:
        task = ScanTask.of(
            scene, settings, place and place / (found.names[scene] + folder.SCAN), found.region_of(scene)
        )
        return Answered.of(model, reader.read(load, task, Progress(quiet=True)), task)

    def tabulate(place: Path) -> None:
        with folder.locked(place):
            summaries = folder.read_records(place, folder.SUMMARY, SlideSummary)
            failures = folder.read_records(place, folder.ERROR, SlideFailure)
            summaries |= {each.name: each.summary for each in results.values() if each.summary}
            write_tables(place, make_tables(summaries, failures, study, model, lambda n: np.load(place / (n + POOLED))))

    with ExitStack() as stack:
        if place:
            study = keep_study(place, study, found.lost)
            stack.callback(tabulate, place)
        shown = progress if isinstance(progress, Progress) else stack.enter_context(Progress(quiet=not progress))
        work = partial(_answer, model, reader, reader.loader(True) if scheduler else load)
        for scene, outcome, skipped in stack.enter_context(closing(found.run(plan, finished, work, scheduler, shown))):
            name = found.names[scene]
            if isinstance(outcome, InputError):
                results[scene] = SlideAnswer(scene.path, name, "failed", None, outcome, scene.number)
                if place:
                    with folder.locked(place):
                        folder.write_record(place / (name + folder.ERROR), results[scene].failure)
            else:
                details = partial(lambda held, scene: held or again(scene), outcome[1], scene)
                status: Literal["skipped", "scanned"] = "skipped" if skipped else "scanned"
                results[scene] = SlideAnswer(scene.path, name, status, outcome[0], None, scene.number, None, details)
            if report:
                report(results[scene])
    return _Answers((results[scene] for scene in found.names), study, model)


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


def _answer(
    model: SlideModel, reader: Reader, load: Callable[[], Encoders], task: SlideTask, progress: Progress
) -> tuple[SlideSummary, Answered | None]:
    """With a folder to write in, only the summary is kept."""
    if task.force and task.scan.store and not task.file.is_gone:
        delete_scan(task.scan.store)
    answered = Answered.of(model, reader.read(load, task.scan, progress), task.scan)
    return (answered.write(task.out, task.name), None) if task.out else (answered.summary, answered)
