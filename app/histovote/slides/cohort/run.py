"""Classifying a cohort of slides, and what its output folder keeps from run to run."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from histovote.data.tables import TableSource
from histovote.errors import InputError
from histovote.files import replacing
from histovote.model.model import Model
from histovote.model.results import Identity
from histovote.names import DEFAULT_MODEL, DeviceChoice, FusionRule
from histovote.progress import Progress
from histovote.registry import Registry
from histovote.slides.annotations import read_areas
from histovote.slides.cluster import load_model
from histovote.slides.cohort.results import Cohort, SlideResult
from histovote.slides.cohort.tables import ANNOTATIONS, PATIENTS, SLIDES, Study, Tables, make_tables
from histovote.slides.cohort.tasks import Slides, SlideTask
from histovote.slides.identity import SlideFile
from histovote.slides.outputs import folder
from histovote.slides.outputs.results import Results
from histovote.slides.outputs.summary import SlideFailure, Summary
from histovote.slides.readers.find import Scene, StrPath
from histovote.slides.scan import ScanTask, scan_settings, scan_slide
from histovote.slides.stored_scan import StoredScan, delete_scan
from histovote.slides.tissue import MIN_TISSUE

if TYPE_CHECKING:
    from distributed.deploy.cluster import Cluster

STUDY = "cohort.study.json"

_log = logging.getLogger(__name__)


def scan_slides(
    slides: StrPath | Iterable[StrPath],
    out: StrPath | None = None,
    *,
    model: str | Model = DEFAULT_MODEL,
    registry: StrPath | None = None,
    device: DeviceChoice = "auto",
    mpp: float | None = None,
    tile_mpp: float | None = None,
    region: StrPath | None = None,
    min_tissue: float = MIN_TISSUE,
    fusion: FusionRule | None = None,
    cascade: bool = False,
    patients: "TableSource | None" = None,
    ratios: str | Sequence[str] = (),
    min_ratio_area: float | None = None,
    zones: str | Sequence[str] = (),
    hotspot: float | None = None,
    keep_features: bool = True,
    scheduler: "str | Cluster | None" = None,
    force: bool = False,
    progress: bool | Progress = False,
    report: Callable[[SlideResult], None] | None = None,
) -> Cohort:
    """Classify the tissue of slides, or of folders of them, as `histovote slide` does. Each scene gets a result.

    `model` is a REF or a loaded model, and `scheduler` an address or a Dask cluster. `report` is given each result as
    it comes. A bad slide is a failed result, not an exception. With no `out`, the scans are held in memory.
    """
    with ExitStack() as stack:
        root = Registry(registry).root if isinstance(model, str) else model.folder.absolute().parents[1]
        # No network is loaded yet: a finished cohort needs none, and a cluster's client may have no GPU.
        opened = (
            stack.enter_context(Registry(registry).resolve(model).open(device, lazy=True))
            if isinstance(model, str)
            else model
        )
        settings = scan_settings(opened.card, mpp, tile_mpp, fusion, cascade, min_tissue)
        place = None if out is None else Path(out).absolute()
        found = Slides(slides, named_slides(place, Summary) if place and place.exists() else {}, region)
        ratios, zones = ([texts] if isinstance(texts, str) else texts for texts in (ratios, zones))
        earlier = folder.read_record(place / STUDY, Study) if place else None
        study = Study.of(patients, ratios, opened.classes, min_ratio_area, found.paths, zones, hotspot, earlier)
        results: dict[Scene, SlideResult] = {}
        if place:
            study = keep_study(place, study, found.lost)
            stack.callback(_tabulate, place, results if scheduler else {})
        settings = settings.model_copy(update={"measures": study.measures()})

        def plan(scene: Scene, name: str, region: Path | None) -> SlideTask:
            store = place and place / (name + folder.SCAN)
            return SlideTask(ScanTask.of(scene, settings, store, region, keep_features), place, name, force)

        work = partial(_classify, partial(load_model, root, opened.identity, device) if scheduler else lambda: opened)
        shown = progress if isinstance(progress, Progress) else stack.enter_context(Progress(quiet=not progress))
        outcomes = found.run(plan, partial(_finished, opened.identity), work, scheduler, shown)
        for scene, outcome, skipped in stack.enter_context(closing(outcomes)):
            name = found.names[scene]
            if isinstance(outcome, InputError):
                result = SlideResult(scene.path, name, "failed", None, outcome, scene.number)
                if place:
                    with folder.locked(place):
                        folder.write_record(place / (name + folder.ERROR), result.failure)
            else:
                status: Any = "skipped" if skipped else "scanned"
                drawn = found.region_of(scene)
                result = SlideResult(scene.path, name, status, outcome[0], None, scene.number, outcome[1], drawn)
            results[scene] = result
            if report:
                report(result)
    return Cohort([results[scene] for scene in found.names], study)


def _classify(model: Callable[[], Model], task: SlideTask, progress: Progress) -> tuple[Summary, StoredScan]:
    scan, held = task.scan, task.out and folder.read_record(task.out / (task.name + folder.SUMMARY), Summary)
    task.file.check_holds(task.name, held.slide if held else None)
    if task.force and scan.store and not task.file.is_gone:
        delete_scan(scan.store)
    with scan_slide(scan, model(), progress) as stored:
        assert stored.layout
        annotated = read_areas(scan.region, stored.layout.geometry.origin) if scan.region else None
        results = Results(stored, model().identity, scan.settings, annotated)
        return results.write(task.out, task.name) if task.out else results.summary, stored


def _finished(model: Identity, task: SlideTask) -> tuple[Summary, StoredScan] | None:
    """An earlier result, if it is whole and is what this task would give."""
    if not task.out or not (summary := folder.read_record(task.out / (task.name + folder.SUMMARY), Summary)):
        return None
    is_same = (summary.model, summary.settings, summary.slide.fingerprint) == (
        model,
        task.scan.settings,
        task.file.fingerprint,
    )
    if not (is_same and task.name + folder.MASK in summary.files and folder.is_whole(task.out, task.name, summary)):
        return None
    folder.publish(task.out, task.name, summary := summary.model_copy(update={"slide": task.file}))
    return summary, StoredScan(task.scan.store)


def named_slides(out: Path, kind: type[Any]) -> dict[str, SlideFile]:
    """The slides that have a name in the folder. One that failed, and is gone, is forgotten."""
    with folder.locked(out):
        earlier = {name: each.slide for name, each in folder.read_records(out, folder.SUMMARY, kind).items()}
        for name, failure in folder.read_records(out, folder.ERROR, SlideFailure).items():
            if name not in earlier and failure.slide.is_gone:
                (out / (name + folder.ERROR)).unlink()
            else:
                earlier.setdefault(name, failure.slide)
    return earlier


def keep_study(out: Path, given: Study, lost: Sequence[str]) -> Study:
    """Keep what was given in place of the folder's own, and remove lost scenes, whose tissue would count twice."""
    with folder.locked(out):
        for name in lost:
            folder.remove(out, name)
        study = folder.read_record(out / STUDY, Study) or Study()
        if changes := {name: getattr(given, name) for name in given.model_fields_set}:
            (study := study.model_copy(update=changes)).measures()  # Zones that clash are refused, and not kept.
            folder.write_record(out / STUDY, study)
    return study


def _tabulate(out: Path, from_workers: Mapping[Scene, SlideResult]) -> None:
    """A network file system may be slow to show the summaries that a cluster's workers wrote, so they are given too."""
    known = {result.name: result.summary for result in from_workers.values() if result.summary}
    with folder.locked(out):
        summaries = folder.read_records(out, folder.SUMMARY, Summary) | known
        failures = folder.read_records(out, folder.ERROR, SlideFailure)
        failures = {name: failure for name, failure in failures.items() if name not in known}
        write_tables(out, make_tables(summaries, failures, folder.read_record(out / STUDY, Study) or Study()))


def write_tables(out: Path, tables: Tables) -> None:
    """The caller holds the lock."""
    for name, table in ((SLIDES, tables.slides), (ANNOTATIONS, tables.annotations), (PATIENTS, tables.patients)):
        if table.rows or name == SLIDES:
            with replacing(out / name) as file:
                file.write_bytes(table.csv().encode())
        else:  # An earlier run's would be out of date.
            (out / name).unlink(missing_ok=True)
    for warning in tables.warnings:
        _log.warning(warning)
