"""Working through slides: naming them, skipping those that are done, and running the rest here or on Dask."""

import logging
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, nullcontext
from copy import copy
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar, cast

from filelock import FileLock

from histovote.errors import HistovoteError, InputError, ModelError, UsageError, refuse_unknown
from histovote.files import writing
from histovote.model.model import Model
from histovote.model.results import Identity
from histovote.names import DeviceChoice
from histovote.progress import Progress, ignore
from histovote.registry import Registry
from histovote.safe_paths import valid_utf8
from histovote.slides.annotations import annotation_files, read_areas
from histovote.slides.identity import SlideFile, name_slides, tagged_name
from histovote.slides.outputs.summary import ScanSettings
from histovote.slides.readers.find import Scene, StrPath, find_scenes, find_slides
from histovote.slides.scan import ScanTask

if TYPE_CHECKING:
    from distributed.deploy.cluster import Cluster

Scheduler: TypeAlias = "str | Cluster | None"

_log = logging.getLogger(__name__)
_loading = threading.Lock()


class _Task(Protocol):
    @property
    def out(self) -> Path | None: ...
    @property
    def file(self) -> SlideFile: ...


Task = TypeVar("Task", bound=_Task)
Answer = TypeVar("Answer")
Result = TypeVar("Result")


def load_model(registry: Path, wanted: Identity, device: DeviceChoice) -> Model:
    """A model on a Dask worker, which must be the client's."""
    return load_once(_load_model, registry, f"{wanted.name}@{wanted.version}", wanted.digest, device)


def _load_model(registry: Path, ref: str, digest: str, device: DeviceChoice) -> Model:
    if (model := Registry(registry).load(ref, device)).digest != digest:
        raise ModelError("other_model", f"A worker has a different {ref}: {model.digest}.")
    return model


def load_once(load: Callable[..., Answer], *arguments: Hashable) -> Answer:
    """The tasks of one process, such as a Dask worker, share the last model or encoder that was loaded."""
    with _loading:
        return cast(Answer, _last_loaded(load, *arguments))


@lru_cache(maxsize=1)
def _last_loaded(load: Callable[..., Any], *arguments: Hashable) -> Any:
    return load(*arguments)


def run_tasks(
    work: Callable[[Task], Answer], tasks: Sequence[Task], scheduler: Scheduler = None
) -> Generator[tuple[Task, Answer | InputError], None, None]:
    """Yield each task as it ends, with its answer or its own error. For a cluster, `work` must be picklable."""
    if not scheduler or not tasks:
        yield from ((task, _run(work, task)) for task in tasks)
        return
    with _connect(scheduler) as client:
        if not client.nthreads():
            _log.warning("The scheduler has no workers yet. Waiting for them.")
        to_retry = []
        for task, outcome in _submit(client, work, tasks):
            if isinstance(outcome, InputError) and outcome.code == "killed_workers":
                to_retry.append(task)
            else:
                yield task, outcome
        # Dask also fails the slides that were waiting at a worker when it died, so each is tried again alone.
        for task in to_retry:
            yield from _submit(client, work, [task])


def _run(work: Callable[[Task], Answer], task: Task) -> Answer | InputError:
    # Otherwise a worker with no shared file system would write results where nobody will look.
    if task.out and not task.out.is_dir():
        raise HistovoteError(
            "not_shared", f"Can't see {task.out}. A cluster's workers need it on a shared file system."
        )
    try:
        return work(task)
    except InputError as error:
        # A fresh error, since a traceback would keep the slide's arrays alive for the whole run.
        return copy(error)
    except (HistovoteError, ImportError):
        raise
    except Exception as error:
        _log.debug("%s failed", task.file.path, exc_info=True)
        return InputError("unexpected", f"The slide gave an unexpected error: {error!r}.")


def _connect(scheduler: "str | Cluster") -> Any:
    try:
        import distributed
    except ImportError as error:
        advice = 'pip install ".[cluster]" in a clone, or "FILE.whl[cluster]" for a wheel'
        raise UsageError("no_dask", f"A scheduler needs the `cluster` extra: {advice}.") from error
    address = scheduler if isinstance(scheduler, str) else scheduler.scheduler_address
    try:
        distributed.comm.addressing.get_address_host_port(address)
    except ValueError as error:
        raise UsageError("bad_scheduler", f"{address!r} is no scheduler's address, such as tcp://HOST:8786.") from error
    try:
        return distributed.Client(scheduler, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, RuntimeError, TypeError) as error:
        raise HistovoteError("no_scheduler", f"Can't reach a Dask scheduler at {address}: {error}") from error


def _submit(
    client: Any, work: Callable[[Task], Answer], tasks: Sequence[Task]
) -> Iterator[tuple[Task, Answer | InputError]]:
    import distributed

    # Large files go first, so that no long slide is left to run alone at the end.
    futures = {client.submit(_run, work, task, pure=False, priority=task.file.bytes): task for task in tasks}
    for future in distributed.as_completed(futures, loop=client.loop):  # type: ignore[no-untyped-call]
        try:
            outcome = future.result()
        except distributed.KilledWorker:
            message = "Every worker that tried this slide died. They may need more memory, or more time."
            outcome = InputError("killed_workers", message)
        except ImportError as error:
            raise HistovoteError("bad_worker", f"Every worker needs this release of histovote: {error}.") from error
        except CancelledError as error:
            message = "The Dask scheduler has gone, or cancelled the run. A rerun keeps the finished slides."
            raise HistovoteError("no_scheduler", message) from error
        task = futures.pop(future)
        future.release()  # Or Dask would run the task again if its worker died later.
        yield task, outcome


@dataclass(frozen=True, kw_only=True)
class SlideTask(ScanTask):
    """A scan whose files go into `out`, and start with `name`."""

    out: Path | None
    name: str
    force: bool


class Run:
    """The scenes of one run, and the options that every kind of run has.

    `earlier` gives the slides that have a name in `out`. `scheduler` is an address or a Dask cluster, and `report` is
    given each result as it comes.
    """

    OPTIONS = frozenset({"region", "scheduler", "force", "progress", "report"})

    def __init__(
        self,
        places: StrPath | Iterable[StrPath],
        out: StrPath | None,
        earlier: Callable[[Path], Mapping[str, SlideFile]] = lambda _: {},
        *,
        region: StrPath | None = None,
        scheduler: Scheduler = None,
        force: bool = False,
        progress: bool | Progress = False,
        report: Callable[[Any], None] | None = None,
        **unknown: object,
    ) -> None:
        refuse_unknown(unknown)
        self.out, self.scheduler = None if out is None else Path(out).absolute(), scheduler
        self._force, self._progress, self._report = force, progress, report or (lambda _: None)
        named = earlier(self.out) if self.out and self.out.exists() else {}
        before = defaultdict[str, dict[str, int | None]](dict)
        for name, file in named.items():
            before[file.path][name] = file.scene
        self._errors: dict[Scene, InputError | None] = {}
        self.lost: list[str] = []
        """The names of scenes that their file no longer has."""
        for path in find_slides(_with_gone(places, before)):
            known = {name: Scene(path, number) for name, number in before[valid_utf8(path)].items()}
            try:
                self._errors |= dict.fromkeys(find_scenes(path))
            except InputError as error:
                # A slide that has gone may have left a stored scan.
                is_gone = known and SlideFile.named(Scene(path)).is_gone
                self._errors |= dict.fromkeys(known.values() or [Scene(path)], None if is_gone else copy(error))
            self.lost += [name for name, scene in known.items() if scene not in self._errors]
        scenes, kept = list(self._errors), {name: named[name] for name in named.keys() - self.lost}
        self.names = dict(zip(scenes, name_slides(scenes, kept), strict=True))
        self.paths = {name: file.path for name, file in kept.items()}
        self.paths |= {name: valid_utf8(scene.path) for scene, name in self.names.items()}
        if region is not None and not Path(region).is_dir():
            read_areas(Path(region), (0, 0))  # One message for a bad file, not one for each slide.
        self._regions = {} if region is None else annotation_files(Path(region).absolute(), scenes)
        self.results: dict[str, Any] = {}
        """Those so far, by name."""

    def each(
        self,
        settings: ScanSettings,
        work: Callable[[SlideTask, Progress], Answer],
        result: Callable[[Scene, str, Answer | InputError], Result],
        finished: Callable[[SlideTask], Answer | None] = lambda _: None,
        store: str = "{}.scan",
    ) -> list[Result]:
        """The `result` of each scene, from its name and outcome: what an earlier run had `finished`, or else `work`'s.

        `store` makes the file name of a stored scan from the scene's. For a cluster, `work` must be picklable.
        """
        if self.scheduler and not self.out:
            raise UsageError("no_out", "A cluster's workers need a folder to write in.", "out")

        def finish(scene: Scene, outcome: Answer | InputError) -> None:
            name = self.names[scene]
            self.results[name] = result(scene, name, outcome)
            self._report(self.results[name])

        def attempt(scenes: list[Scene], progress: Progress) -> None:
            tasks = []
            for scene in scenes:
                try:
                    task = self._task(scene, settings, store)
                    earlier: Answer | InputError | None = None if task.force else finished(task)
                except InputError as error:
                    earlier = error
                if earlier is None:
                    tasks.append(task)
                else:
                    finish(scene, earlier)
            advance = progress.step("On the cluster", len(tasks), "slides") if self.scheduler else ignore
            alone = partial(_alone, work, None if self.scheduler else progress)
            with closing(run_tasks(alone, tasks, self.scheduler)) as ended:
                for task, outcome in ended:
                    advance(1)
                    # A run beside this one may have had another slide of this name.
                    is_taken = isinstance(outcome, InputError) and outcome.code == "name_taken"
                    if is_taken and task.name != tagged_name(task.scene):
                        self.names[task.scene] = tagged_name(task.scene)
                    else:
                        finish(task.scene, outcome)

        given = self._progress
        with nullcontext(given) if isinstance(given, Progress) else Progress(quiet=not given) as progress:
            while waiting := [scene for scene, name in self.names.items() if name not in self.results]:
                attempt(waiting, progress)
        return [self.results[name] for name in self.names.values()]

    def _task(self, scene: Scene, settings: ScanSettings, store: str) -> SlideTask:
        if error := self._errors[scene]:
            raise error
        name, region = self.names[scene], self._regions.get(scene)
        if isinstance(region, InputError):
            raise region
        scan = ScanTask.of(scene, settings, self.out and self.out / store.format(name), region)
        return SlideTask(**vars(scan), out=self.out, name=name, force=self._force)


def _with_gone(places: StrPath | Iterable[StrPath], known: Collection[str]) -> Iterator[StrPath]:
    """A folder that has gone stands for the slides that it had, which may have left stored scans."""
    for place in [places] if isinstance(places, str | os.PathLike) else places:
        path = os.path.abspath(place)  # noqa: PTH100 - as `find_slides` gives them
        is_gone = path not in known and not os.path.exists(path)  # noqa: PTH110 - never raises
        had: list[StrPath] = [each for each in known if is_gone and each.startswith(path + os.sep)]
        yield from had or [place]


def _alone(work: Callable[[SlideTask, Progress], Answer], progress: Progress | None, task: SlideTask) -> Answer:
    """Runs that share a folder take turns at a slide."""
    with ExitStack() as stack:
        if task.out:
            with writing(task.out, HistovoteError):
                stack.enter_context(FileLock(task.out / ".locks" / task.name))
        return work(task, progress or Progress(quiet=True))
