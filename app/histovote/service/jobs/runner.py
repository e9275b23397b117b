"""Doing the work that is queued in the workspace. There is one runner, in the process that holds the models.

A result is computed here or on a Dask worker. Its stored scan decides how much of the work is left.
"""

import asyncio
import logging
import shutil
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module

import numpy as np
from filelock import FileLock, Timeout

from histovote.errors import HistovoteError, InputError, NotFoundError, UsageError
from histovote.files import writing
from histovote.model.model import Model
from histovote.model.results import Identity
from histovote.model.slide_model import SlideModel
from histovote.names import DeviceChoice
from histovote.progress import Progress
from histovote.registry import Version
from histovote.service.allocator import release_free_memory
from histovote.service.errors import Cause
from histovote.service.jobs.labels import keep_pixels
from histovote.service.jobs.migration import migrate
from histovote.service.jobs.records import Label, Plan, Result, Round
from histovote.service.jobs.training import UseModel, train, update_round
from histovote.service.jobs.upload import remove_abandoned_uploads
from histovote.service.jobs.workspace import SCRATCH, Workspace
from histovote.service.model_cache import ModelCache
from histovote.service.monitoring import log, traceback_fields
from histovote.service.registry import ref_of
from histovote.service.settings import Settings
from histovote.slides.annotations import read_areas
from histovote.slides.cohort.tasks import SlideTask, load_model, load_once, run_tasks
from histovote.slides.errors import reading
from histovote.slides.identity import SlideFile
from histovote.slides.outputs.results import Results
from histovote.slides.readers.find import Scene
from histovote.slides.scan import scan_slide
from histovote.slides.stored_scan import StoredScan, delete_scan

_POLL_SECONDS = 0.05
_RECHECK_SECONDS = 30
"""The workspace is looked through this often even with no change, as for the upload of a worker that was killed."""
_LOCK_SECONDS = 3
_STOP_SECONDS = 10
_ON_CLUSTER = 16
"""How many slides are at a Dask scheduler at once."""
_MOST_KILLS = 5
_ROOM_SECONDS = 5
_INTERRUPTED = "The service stopped during training. The labels are kept: train again."
_READY = "state = 'queued' AND lane = ? AND slide NOT IN (SELECT slide FROM results WHERE state = 'running')"


class Runner:
    """One scan, one redrawing and one round of training may run at once, so that neither of these waits for a scan."""

    def __init__(self, settings: Settings, models: ModelCache) -> None:
        """Take the workspace, or raise why it can't be used."""
        self._settings, self._models = settings, models
        self._workspace = workspace = Workspace.of(settings)
        self._db = workspace.db
        self._threads: list[threading.Thread] = []
        self._stopping = threading.Event()
        self._lock = FileLock(workspace.root / ".service.lock", thread_local=False)
        self._prepared = False
        with writing(workspace.root, HistovoteError):
            workspace.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            try:
                self._lock.acquire(timeout=_LOCK_SECONDS)
            except Timeout:
                raise UsageError("workspace_busy", f"Another service is using {workspace.root}.") from None
            # A kill may have left pixels in these. Runs of other names are the command line's.
            for pattern in (SCRATCH, "registry/.runs/*-corrected*", "registry/.staging"):
                for folder in workspace.root.glob(pattern):
                    shutil.rmtree(folder, ignore_errors=True)
            migrate(workspace)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._loop = asyncio.get_running_loop()
        watcher = threading.Thread(target=self._watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            await asyncio.to_thread(self._stop, watcher)

    def _stop(self, watcher: threading.Thread) -> None:
        """Scans end at their next batch. One that doesn't end in time can be left, since a kill loses nothing."""
        self._stopping.set()
        watcher.join()
        with suppress(HistovoteError):
            self._settle(killed=False)
        deadline = time.monotonic() + _STOP_SECONDS
        for thread in self._threads:
            thread.join(deadline - time.monotonic())
        self._lock.release()

    def _settle(self, *, killed: bool) -> None:
        """Queue what was running again. A slide that keeps ending the service is given up."""
        with self._db.changing():
            for round in self._db.select(Round, "state = 'running'"):
                self._db.save(round, state="failed", error=Cause(code="interrupted", message=_INTERRUPTED))
            for result in self._db.select(Result, "state = 'running'"):
                done = self._workspace.progress(result)[1]
                kills = (*(at for at in result.killed_at if at == done), done) if killed else ()
                if len(kills) < _MOST_KILLS:
                    self._db.save(result, state="queued", killed_at=kills)
                else:
                    message = f"The service ended {len(kills)} times at this point of the slide. It may lack memory."
                    self._db.save(result, state="failed", error=Cause(code="killed", message=message))

    def _watch(self) -> None:
        # On a full disk this waits, while the service answers, so that slides can be deleted to make room.
        self._record(partial(self._settle, killed=True))
        seen, checked = None, 0.0
        while not self._stopping.wait(0 if self._threads else _POLL_SECONDS):
            for thread in self._threads[-1:]:  # The next slide starts as soon as this one ends.
                thread.join(_POLL_SECONDS)
            self._threads = [thread for thread in self._threads if thread.is_alive()]
            try:
                if time.monotonic() - checked > _RECHECK_SECONDS:
                    seen, checked = None, time.monotonic()
                    remove_abandoned_uploads(self._workspace)
                if (now := (self._db.revision(), len(self._threads))) != seen:
                    self._start_work()
                    seen = now[0], len(self._threads)
            except Exception as error:
                self._cause("workspace_failed", error)
                self._stopping.wait(1)

    def _start_work(self) -> None:
        most = {"train": 1, "redraw": 1, "scan": _ON_CLUSTER if self._settings.scheduler else 1}
        for lane in (lane for lane in most if sum(thread.name == lane for thread in self._threads) < most[lane]):
            with self._db.changing():
                rounds = self._db.select(Round, "state = 'queued'") if lane == "train" else []
                work = [partial(self._train, self._db.save(each, state="running")) for each in rounds]
                results = self._db.select(Result, _READY, lane, limit=1)
                work += [partial(self._compute, self._db.save(each, state="running")) for each in results]
            for each in work:
                self._start(lane, each)
        if not self._prepared and self._db.count(Label):
            self._prepared = True
            self._start("prepare", self._prepare)

    def _prepare(self) -> None:
        """Migrated labels lack their pixels. And training's libraries take seconds to import."""
        keep_pixels(self._workspace)
        import_module("histovote.heads.adaptation.adapt")

    def _start(self, lane: str, work: Callable[[], object]) -> None:
        self._threads.append(threading.Thread(target=work, name=lane, daemon=True))
        self._threads[-1].start()

    def _compute(self, result: Result) -> None:
        started, cause, changed = time.monotonic(), None, 0
        try:
            compute(self._workspace, result, self._use_model, self._settings)
            changed = len(changed_tiles(self._workspace, result, result.before)) if result.before else 0
        except Exception as error:
            cause = self._cause("slide_failed", error, slide=result.slide)

        def finish() -> None:
            with self._db.changing():
                if self._workspace.finish(result, cause) and not cause:
                    log("slide_done", slide=result.slide, seconds=round(time.monotonic() - started, 1))
                    for asker in self._db.select(Round, "id = ?", result.round):
                        self._db.save(asker, changed=asker.changed | {result.slide: changed})
            self._workspace.remove_unused(result.slide)

        self._record(finish)
        release_free_memory()

    def _train(self, round: Round) -> None:
        try:
            train(self._workspace, round, self._use_model)
            log("trained", base=round.base)
        except Exception as error:
            cause = self._cause("training_failed", error)
            self._record(partial(update_round, self._db, round.id, state="failed", error=cause))
        release_free_memory()

    def _record(self, outcome: Callable[[], object]) -> None:
        """Keep trying while the disk is full, or the work would seem to run for ever."""
        while True:
            try:
                outcome()
                return
            except HistovoteError as error:
                if error.code != "write_failed" or self._stopping.wait(1):
                    return

    @contextmanager
    def _use_model(self, wanted: Identity) -> Iterator[Model]:
        """The model cache belongs to the event loop."""
        self._workspace.registry.find(wanted)
        entry = asyncio.run_coroutine_threadsafe(self._models.acquire(ref_of(wanted)), self._loop).result()
        try:
            yield entry.model
        finally:
            self._loop.call_soon_threadsafe(self._models.release, entry)

    def _cause(self, event: str, error: Exception, **fields: str) -> Cause:
        """Log an error, but not its message, which may name a slide. Returns what a client is told."""
        if not isinstance(error, HistovoteError):
            log(event, logging.ERROR, **fields, **traceback_fields(error))
            return Cause(code="internal_error", message="The service failed. Its log has the details.")
        if error.code != "stopped":
            log(event, logging.WARNING, **fields, error=error.code)
        return self._workspace.cause(error)


def compute(workspace: Workspace, result: Result, use_model: UseModel, settings: Settings) -> None:
    slide, layout = workspace.find(result.slide)[0], workspace.progress(result)[0]
    out, gone = workspace.folder(result.id), None
    try:
        scene = workspace.scene(slide, layout)
    except NotFoundError as error:  # The stored scan may be enough.
        if not layout:
            raise
        scene, gone = Scene(out / "gone"), error
    with reading():
        file = layout.slide if layout else SlideFile.of(scene).model_copy(update={"path": slide.name})
    with workspace.writing():
        out.mkdir(parents=True, exist_ok=True)
    task = SlideTask(
        scene, file, result.plan.settings, workspace.scan_path(result), out=out, name=slide.stem, force=False
    )
    work = partial(_work, workspace, result, settings.device)
    try:
        if result.lane == "redraw":
            work(lambda wanted: workspace.registry.find(wanted).open(settings.device, lazy=True), task)
        elif settings.scheduler:
            on_worker = partial(work, partial(_load_on_worker, workspace, settings.device))
            for _, outcome in run_tasks(on_worker, [task], settings.scheduler):
                if isinstance(outcome, InputError):
                    raise outcome
        else:
            work(use_model, task)
    except InputError as error:
        raise gone or error from None


def _load_on_worker(workspace: Workspace, device: DeviceChoice, wanted: Identity) -> nullcontext[Model]:
    return nullcontext(load_model(workspace.registry.find(wanted).folder.parents[1], wanted, device))


def _open_slide_model(version: Version, _digest: str) -> SlideModel:
    """The digest tells it from an earlier model of that name and number."""
    return version.open_slide_model()


def _work(workspace: Workspace, result: Result, device: DeviceChoice, use_model: UseModel, task: SlideTask) -> None:
    plan, out, store, checked = result.plan, workspace.folder(result.id), workspace.scan_path(result), 0.0
    region = workspace.annotations_path(result.slide, sha256) if (sha256 := plan.settings.region_sha256) else None

    def go_on(_: object) -> None:
        nonlocal checked
        if not workspace.is_running(result):
            raise InputError("stopped", "The scan was stopped.")
        if result.lane == "scan" and time.monotonic() - checked > _ROOM_SECONDS:
            workspace.check_room(0)
            checked = time.monotonic()

    def write(stored: StoredScan) -> None:
        areas = read_areas(region, stored.layout.geometry.origin) if region and stored.layout else None
        Results(stored, plan.model, plan.settings, areas).write(out, task.name)

    # The whole slide is scanned, so that other annotations need no new scan.
    whole = replace(task, settings=plan.settings.model_copy(update={"region_sha256": None}))
    progress = Progress(callback=go_on)
    if plan.kind == "slide":  # Its encoders are loaded for the one slide, outside the cache of models.
        from histovote.embedding.encoders import Encoders
        from histovote.slide_models.answers import Answered

        slide_model = load_once(_open_slide_model, workspace.registry.find(plan.model), plan.model.digest)
        encoders = Encoders.of(slide_model.folder, slide_model.card, device)
        tiles = encoders.read(whole, progress, background=True, within=region)
        Answered(slide_model, tiles, task).write(out, task.name)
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
    with use_model(plan.model) as model, scan_slide(whole, model, progress, background=True) as stored:
        write(stored)


def changed_tiles(workspace: Workspace, result: Result, before: Plan) -> list[int]:
    """The tiles that have another class than under an earlier plan, as far as both have answers."""
    if before.scan_file != result.plan.scan_file:
        raise InputError("other_tiles", "Those two models cut the slide into different tiles.")
    names = []
    with StoredScan(workspace.scan_path(result)) as stored:
        for plan in (before, result.plan):
            # A class that a correction added may have another number in each version.
            answers = stored.answers(plan.key)
            names.append(np.array([*plan.classes, ""])[answers.labels if answers else []])
    count = min(map(len, names))
    return np.flatnonzero(names[0][:count] != names[1][:count]).tolist()
