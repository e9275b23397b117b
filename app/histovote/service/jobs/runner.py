"""Doing the work that is queued in the workspace. There is one runner, in the process that holds the models."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial

from filelock import FileLock, Timeout

from histovote.errors import HistovoteError, UsageError
from histovote.files import writing
from histovote.model.model import Model
from histovote.model.results import Identity
from histovote.safe_paths import valid_utf8
from histovote.service.errors import Cause
from histovote.service.jobs.corrections.labels import Labels
from histovote.service.jobs.corrections.rounds import INTERRUPTED, Round, Rounds
from histovote.service.jobs.slides.records import SlideJob
from histovote.service.jobs.slides.scanning import Scan, UseModel, scan_on_cluster
from histovote.service.jobs.slides.store import SlideJobs
from histovote.service.jobs.workspace import Workspace
from histovote.service.models.loaded import LoadedModels
from histovote.service.models.registry import ref_of
from histovote.service.monitoring.logs import log, traceback_fields
from histovote.service.process.allocator import release_free_memory
from histovote.service.settings import Settings

_POLL_SECONDS = 0.05
_RECHECK_SECONDS = 30
"""The workspace is looked through this often even with no notice, as for the upload of a worker that was killed."""
_LOCK_SECONDS = 3
_STOP_SECONDS = 10
_ON_CLUSTER = 16
"""How many slides are at a Dask scheduler at once."""


class Runner:
    """One scan, one redrawing and one round of training may run at once, so that neither of these waits for a scan."""

    def __init__(self, settings: Settings, models: LoadedModels) -> None:
        """Take the workspace, or raise why it can't be used."""
        self._settings, self._models = settings, models
        self._workspace = workspace = Workspace.of(settings)
        self._jobs, self._rounds = SlideJobs(workspace), Rounds(workspace)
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
            self._jobs.requeue_running(killed=False)
        deadline = time.monotonic() + _STOP_SECONDS
        for thread in self._threads:
            thread.join(deadline - time.monotonic())
        self._lock.release()

    def _recover(self) -> None:
        """Settle the work that was running when the last service ended."""
        self._jobs.requeue_running(killed=True)
        if (round := self._rounds.latest()) and round.state == "running":
            self._rounds.update(state="failed", error=INTERRUPTED)

    def _watch(self) -> None:
        for id in self._jobs.unreadable():
            log("slide_failed", logging.WARNING, slide=id, error="damaged_job")
        # On a full disk this waits, while the service answers, so that slides can be deleted to make room.
        self._record(self._recover)
        seen, checked = None, 0.0
        while not self._stopping.wait(_POLL_SECONDS):
            self._threads = [thread for thread in self._threads if thread.is_alive()]
            now = self._workspace.last_notice(), len(self._threads)
            if now != seen or time.monotonic() - checked > _RECHECK_SECONDS:
                try:
                    self._start_work()
                except Exception as error:
                    self._cause("workspace_failed", error)
                seen, checked = (now[0], len(self._threads)), time.monotonic()

    def _start_work(self) -> None:
        if (round := self._rounds.latest()) and round.state == "queued" and not self._count("train"):
            self._rounds.update(state="running")
            self._start("train", partial(self._train, round))
        for job in (each for each in self._jobs.all() if each.state == "queued"):
            files = self._jobs.files(job)
            redraw = not job.plan.settings.cascade and len(files.answers) < len(files.embeddings)
            kind, most = ("redraw", 1) if redraw else ("scan", _ON_CLUSTER if self._settings.scheduler else 1)
            if self._count(kind) < most and (claimed := self._jobs.claim(job)):
                self._start(kind, partial(self._scan, claimed, redraw))
        self._jobs.remove_unused()
        if not self._prepared and (Labels(self._jobs).of_images() or Labels(self._jobs).of_slides(skip_damaged=True)):
            # Training's libraries take seconds to import, which can pass while someone is labelling.
            self._prepared = True
            self._start("prepare", _import_training)

    def _count(self, kind: str) -> int:
        return sum(thread.name == kind for thread in self._threads)

    def _start(self, kind: str, work: Callable[[], object]) -> None:
        self._threads.append(threading.Thread(target=work, name=kind, daemon=True))
        self._threads[-1].start()

    def _scan(self, job: SlideJob, redraw: bool) -> None:
        started, done, cause = time.monotonic(), True, None
        try:
            if self._settings.scheduler and not redraw:
                scan_on_cluster(self._jobs, job, self._settings.device, self._settings.scheduler)
            else:
                done = Scan(self._jobs, job).run(None if redraw else self._use_model)
        except Exception as error:
            cause = self._cause("slide_failed", error, slide=job.id)
        state = "failed" if cause else "done" if done else "queued"
        self._record(partial(self._jobs.update, job, state=state, error=cause))
        if state == "done":
            log("slide_done", slide=job.id, seconds=round(time.monotonic() - started, 1))
        release_free_memory()

    def _train(self, round: Round) -> None:
        try:
            _import_training()(self._jobs, round, self._use_model, self._stopping)
            log("trained", base=round.base)
        except Exception as error:
            self._record(partial(self._rounds.update, state="failed", error=self._cause("training_failed", error)))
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
        using = self._models.use(ref_of(wanted))
        model = asyncio.run_coroutine_threadsafe(using.__aenter__(), self._loop).result()
        try:
            yield model
        finally:
            self._loop.call_soon_threadsafe(lambda: self._loop.create_task(using.__aexit__(None, None, None)))

    def _cause(self, event: str, error: Exception, **fields: str) -> Cause:
        """Log an error, but not its message, which may name a slide. Returns what a client is told."""
        if not isinstance(error, HistovoteError):
            log(event, logging.ERROR, **fields, **traceback_fields(error))
            return Cause(code="internal_error", message="The service failed. Its log has the details.")
        if error.code != "stopped":
            log(event, logging.WARNING, **fields, error=error.code)
        return Cause(code=error.code, message=valid_utf8(self._workspace.for_client(error.message)))


def _import_training() -> Callable[[SlideJobs, Round, UseModel, threading.Event], None]:
    from histovote.service.jobs.corrections.training import train

    return train
