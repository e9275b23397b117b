"""Computing a result, here or on a Dask worker. The stored scan decides how much of the work is left."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from histovote.errors import InputError, NotFoundError
from histovote.model.model import Model
from histovote.model.results import Identity
from histovote.names import DeviceChoice
from histovote.progress import Progress
from histovote.service.errors import HttpError
from histovote.service.jobs.records import Plan, Result
from histovote.service.jobs.slides import Slides
from histovote.service.settings import Settings
from histovote.slides.annotations import read_areas
from histovote.slides.cluster import load_model, run_tasks
from histovote.slides.errors import reading
from histovote.slides.identity import SlideFile
from histovote.slides.outputs.results import Results
from histovote.slides.readers.find import Scene
from histovote.slides.scan import ScanTask, scan_slide
from histovote.slides.stored_scan import StoredScan, delete_scan

UseModel = Callable[[Identity], AbstractContextManager[Model]]

_ROOM_SECONDS = 5


@dataclass(frozen=True)
class _Task:
    slides: Slides
    result: Result
    name: str
    scene: Scene
    file: SlideFile
    out: Path
    device: DeviceChoice


def compute(slides: Slides, result: Result, use_model: UseModel, settings: Settings) -> None:
    slide, layout, out, gone = slides.find(result.slide)[0], slides.progress(result)[0], slides.folder(result.id), None
    try:
        scene = slides.scene(slide, layout)
    except NotFoundError as error:  # The stored scan may be enough.
        if not layout:
            raise
        scene, gone = Scene(out / "gone"), error
    with reading():
        file = layout.slide if layout else SlideFile.of(scene).model_copy(update={"path": slide.name})
    with slides.workspace.writing():
        out.mkdir(parents=True, exist_ok=True)
    task, registry = _Task(slides, result, slide.stem, scene, file, out, settings.device), slides.workspace.registry
    try:
        if result.lane == "redraw":
            _work(lambda wanted: Model.open(registry.find(wanted).folder, settings.device, lazy=True), task)
        elif settings.scheduler:
            for _, outcome in run_tasks(_on_worker, [task], settings.scheduler):
                if isinstance(outcome, InputError):
                    raise outcome
        else:
            _work(use_model, task)
    except InputError as error:
        raise gone or error from None


def _on_worker(task: _Task) -> None:
    root = task.slides.workspace.registry.find(task.result.plan.model).folder.parents[1]
    try:
        _work(lambda wanted: nullcontext(load_model(root, wanted, task.device)), task)
    except HttpError as error:  # It can't be pickled.
        raise InputError(error.code, error.message) from None


def _work(use_model: UseModel, task: _Task) -> None:
    slides, plan, store, checked = task.slides, task.result.plan, task.slides.scan_path(task.result), 0.0

    def go_on(_: object) -> None:
        nonlocal checked
        if not slides.is_running(task.result):
            raise InputError("stopped", "The scan was stopped.")
        if task.result.lane == "scan" and time.monotonic() - checked > _ROOM_SECONDS:
            slides.workspace.check_room(0)
            checked = time.monotonic()

    def write(stored: StoredScan) -> None:
        areas = None
        if (sha256 := plan.settings.region_sha256) and stored.layout:
            areas = read_areas(slides.annotations_path(task.result.slide, sha256), stored.layout.geometry.origin)
        Results(stored, plan.model, plan.settings, areas).write(task.out, task.name)

    # The whole slide is scanned, so that other annotations need no new scan.
    whole = ScanTask(task.scene, task.file, plan.settings.model_copy(update={"region_sha256": None}), store)
    if plan.kind == "slide":
        _answer(task, whole, Progress(callback=go_on))
        return
    try:
        with StoredScan(store) as stored:
            if stored.finished(plan.key):
                write(stored)
                return
    except InputError as error:
        if error.code != "damaged_scan" or not task.scene.path.exists():
            raise
        delete_scan(store)
    with use_model(plan.model) as model, scan_slide(whole, model, Progress(callback=go_on), background=True) as stored:
        write(stored)


def _answer(task: _Task, whole: ScanTask, progress: Progress) -> None:
    """With a slide model. Its encoders are loaded for the one slide, outside the cache of models."""
    from histovote.slide_models.answers import Answered
    from histovote.slide_models.sources import Reader

    slides, plan = task.slides, task.result.plan
    model = slides.workspace.registry.find(plan.model).open_slide_model()
    reader, sha256 = Reader.of(model.folder, model.card, task.device), plan.settings.region_sha256
    within = slides.annotations_path(task.result.slide, sha256) if sha256 else None
    tiles = reader.read(reader.loader(), whole, progress, background=True, within=within)
    Answered.of(model, tiles, replace(whole, settings=plan.settings)).write(task.out, task.name)


def changed_tiles(slides: Slides, result: Result, before: Plan) -> list[int]:
    """The tiles that have another class than under an earlier plan, as far as both have answers."""
    if before.scan_file != result.plan.scan_file:
        raise InputError("other_tiles", "Those two models cut the slide into different tiles.")
    names = []
    with StoredScan(slides.scan_path(result)) as stored:
        for plan in (before, result.plan):
            # A class that a correction added may have another number in each version.
            answers = stored.answers(plan.key)
            names.append(np.array([*plan.classes, ""])[answers.labels if answers else []])
    count = min(map(len, names))
    return np.flatnonzero(names[0][:count] != names[1][:count]).tolist()
