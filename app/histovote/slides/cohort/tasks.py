"""Working through a cohort: naming its slides, skipping those that are done, and running the rest here or on Dask."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import ExitStack, closing, nullcontext
from copy import copy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from histovote.errors import HistovoteError, InputError, UsageError
from histovote.files import writing
from histovote.progress import Progress, ignore
from histovote.safe_paths import valid_utf8
from histovote.slides.annotations import annotation_files, read_areas
from histovote.slides.cluster import Scheduler, run_tasks
from histovote.slides.identity import SlideFile, name_slides, tagged_name
from histovote.slides.outputs.summary import ScanSettings
from histovote.slides.readers.find import Scene, StrPath, find_scenes, find_slides
from histovote.slides.scan import ScanTask

Outcome = TypeVar("Outcome")
Result = TypeVar("Result")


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
    ) -> None:
        self.out, self.scheduler = None if out is None else Path(out).absolute(), scheduler
        self._force, self._progress, self._report = force, progress, report
        named = earlier(self.out) if self.out and self.out.exists() else {}
        before = defaultdict[str, dict[str, int | None]](dict)
        for name, file in named.items():
            before[file.path][name] = file.scene
        self._errors: dict[Scene, InputError | None] = {}
        self.lost: list[str] = []
        """The names of scenes that their file no longer has."""
        for path in find_slides(places):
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
        self._region_of = annotation_files(Path(region).absolute(), scenes) if region is not None else lambda _: None
        self.results: dict[str, Any] = {}
        """Those so far, by name."""

    def each(
        self,
        settings: ScanSettings,
        work: Callable[[SlideTask, Progress], Outcome],
        result: Callable[[Scene, str, Outcome | InputError], Result],
        finished: Callable[[SlideTask], Outcome | None] = lambda _: None,
        store: str = "{}.scan",
    ) -> list[Result]:
        """The `result` of each scene, from its name and outcome: what an earlier run had `finished`, or else `work`'s.

        `store` makes the file name of a stored scan from the scene's. For a cluster, `work` must be picklable.
        """

        def plan(scene: Scene, name: str) -> SlideTask:
            if error := self._errors[scene]:
                raise error
            if self.scheduler and not self.out:
                raise UsageError("no_out", "A cluster's workers need a folder to write in.", "out")
            scan = ScanTask.of(scene, settings, self.out and self.out / store.format(name), self._region_of(scene))
            return SlideTask(**vars(scan), out=self.out, name=name, force=self._force)

        def outcomes(scenes: list[Scene]) -> Generator[tuple[Scene, Outcome | InputError], None, None]:
            tasks, renamed = [], []
            for scene in scenes:
                try:
                    if (task := plan(scene, self.names[scene])).force or (earlier := finished(task)) is None:
                        tasks.append(task)
                    else:
                        yield scene, earlier
                except InputError as error:
                    yield scene, error
            advance = progress.step("On the cluster", len(tasks), "slides") if self.scheduler else ignore
            alone = partial(_alone, work, None if self.scheduler else progress)
            with closing(run_tasks(alone, tasks, self.scheduler)) as ended:
                for task, outcome in ended:
                    advance(1)
                    # A run beside this one may have had another slide of this name.
                    is_taken = isinstance(outcome, InputError) and outcome.code == "name_taken"
                    if is_taken and task.name != tagged_name(task.scene):
                        self.names[task.scene] = tagged_name(task.scene)
                        renamed.append(task.scene)
                    else:
                        yield task.scene, outcome
            if renamed:
                yield from outcomes(renamed)

        given = self._progress
        shown = nullcontext(given) if isinstance(given, Progress) else Progress(quiet=not given)
        with shown as progress, closing(outcomes(list(self.names))) as found:
            for scene, outcome in found:
                name = self.names[scene]
                self.results[name] = result(scene, name, outcome)
                if self._report:
                    self._report(self.results[name])
        return [self.results[name] for name in self.names.values()]


def _alone(work: Callable[[SlideTask, Progress], Outcome], progress: Progress | None, task: SlideTask) -> Outcome:
    """Runs that share a folder take turns at a slide."""
    with ExitStack() as stack:
        if task.out:
            with writing(task.out, HistovoteError):
                stack.enter_context(FileLock(task.out / ".locks" / task.name))
        return work(task, progress or Progress(quiet=True))
