"""Working through a cohort: naming its slides, skipping those that are done, and running the rest here or on Dask."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import ExitStack, closing
from copy import copy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from filelock import FileLock

from histovote.errors import HistovoteError, InputError, UsageError
from histovote.files import writing
from histovote.progress import Progress
from histovote.safe_paths import valid_utf8
from histovote.slides.annotations import annotation_files, read_areas
from histovote.slides.cluster import run_tasks
from histovote.slides.identity import SlideFile, name_slides, tagged_name
from histovote.slides.readers.find import Scene, StrPath, find_scenes, find_slides
from histovote.slides.scan import ScanTask

if TYPE_CHECKING:
    from distributed.deploy.cluster import Cluster

Outcome = TypeVar("Outcome")


@dataclass(frozen=True)
class SlideTask:
    """A scan whose files go into `out`, and start with `name`."""

    scan: ScanTask
    out: Path | None
    name: str
    force: bool

    @property
    def file(self) -> SlideFile:
        return self.scan.file


class Slides:
    """The scenes of one run. `earlier` are the slides that have a name in its output folder."""

    def __init__(self, places: StrPath | Iterable[StrPath], earlier: Mapping[str, SlideFile], region: StrPath | None):
        before = defaultdict[str, dict[str, int | None]](dict)
        for name, file in earlier.items():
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
        scenes, kept = list(self._errors), {name: earlier[name] for name in earlier.keys() - self.lost}
        self.names = dict(zip(scenes, name_slides(scenes, kept), strict=True))
        self.paths = {name: file.path for name, file in kept.items()}
        self.paths |= {name: valid_utf8(scene.path) for scene, name in self.names.items()}
        if region is not None and not Path(region).is_dir():
            read_areas(Path(region), (0, 0))  # One message for a bad file, not one for each slide.
        self.region_of = annotation_files(Path(region).absolute(), scenes) if region is not None else lambda _: None

    def run(
        self,
        plan: Callable[[Scene, str, Path | None], SlideTask],
        finished: Callable[[SlideTask], Outcome | None],
        work: Callable[[SlideTask, Progress], Outcome],
        scheduler: "str | Cluster | None",
        progress: Progress,
    ) -> Generator[tuple[Scene, Outcome | InputError, bool], None, None]:
        """Yield each scene as it ends, with its outcome and whether an earlier run had `finished` it.

        `plan` is given a scene's name and its file of annotations. For a cluster, `work` must be picklable.
        """
        waiting = list(self.names)
        while waiting:
            tasks = []
            for scene in waiting:
                try:
                    if error := self._errors[scene]:
                        raise error
                    task = plan(scene, self.names[scene], self.region_of(scene))
                    if scheduler and not task.out:
                        raise UsageError("no_out", "A cluster's workers need a folder to write in.", "out")
                    if task.force or (earlier := finished(task)) is None:
                        tasks.append(task)
                    else:
                        yield scene, earlier, True
                except InputError as error:
                    yield scene, error, False
            waiting = []
            if scheduler:
                progress.step("On the cluster", len(tasks), "slides")
            with closing(run_tasks(partial(_alone, work, None if scheduler else progress), tasks, scheduler)) as ended:
                for task, outcome in ended:
                    progress.advance(bool(scheduler))
                    scene = task.scan.scene
                    # A run beside this one may have had another slide of this name.
                    is_taken = isinstance(outcome, InputError) and outcome.code == "name_taken"
                    if is_taken and task.name != tagged_name(scene):
                        self.names[scene] = tagged_name(scene)
                        waiting.append(scene)
                    else:
                        yield scene, outcome, False


def _alone(work: Callable[[SlideTask, Progress], Outcome], progress: Progress | None, task: SlideTask) -> Outcome:
    """Runs that share a folder take turns at a slide."""
    with ExitStack() as stack:
        if task.out:
            with writing(task.out, HistovoteError):
                stack.enter_context(FileLock(task.out / ".locks" / task.name))
        return work(task, progress or Progress(quiet=True))
