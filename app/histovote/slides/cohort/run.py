"""A cohort: naming its slides, skipping those that are done, scanning the rest, and the tables of them all."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from histovote.errors import InputError, ModelError
from histovote.model.card import Card
from histovote.model.model import Model
from histovote.model.results import Identity
from histovote.names import DEFAULT_MODEL, DeviceChoice, FusionRule
from histovote.progress import Progress
from histovote.registry import Registry, Version
from histovote.safe_paths import valid_utf8
from histovote.slides.annotations import annotation_files, read_regions
from histovote.slides.cluster import load_once, run_with_model
from histovote.slides.cohort.state import named_slides, refresh_tables, scenes_to_scan, update_study
from histovote.slides.identity import SlideFile, name_slides
from histovote.slides.outputs import folder
from histovote.slides.outputs.summary import SlideFailure, Summary
from histovote.slides.readers.find import Scene, StrPath, find_slides
from histovote.slides.scan import ScanTask, scan, scan_settings
from histovote.slides.tissue import MIN_TISSUE

if TYPE_CHECKING:
    from distributed.deploy.cluster import Cluster


@dataclass(frozen=True)
class SlideResult:
    path: Path
    name: str
    """What its files in the output folder start with."""
    status: Literal["scanned", "skipped", "failed"]
    summary: Summary | None = None
    error: InputError | None = None
    scene: int | None = None
    """Its number, where the slide has several."""


def scan_slides(
    slides: StrPath | Iterable[StrPath],
    out: StrPath,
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
    patients: StrPath | None = None,
    ratios: str | Sequence[str] = (),
    scheduler: "str | Cluster | None" = None,
    force: bool = False,
    progress: bool | Progress = False,
    report: Callable[[SlideResult], None] | None = None,
) -> list[SlideResult]:
    """Classify the tissue of slides, or of folders of them, as `histovote slide` does. Each scene gets a result.

    `model` is a REF or a loaded model, and `scheduler` an address or a Dask cluster. `report` is given each result as
    it comes. A bad slide is a failed result, not an exception.
    """
    version, card, identity = _identify(model, registry)
    settings = scan_settings(card, mpp, tile_mpp, fusion, cascade, min_tissue)
    paths, out = find_slides(slides), Path(out).absolute()
    if region is not None and not Path(region).is_dir():
        read_regions(Path(region))  # One message for a bad file, not one for each slide.
    scenes, earlier = scenes_to_scan(paths, out)
    region_of = annotation_files(Path(region).absolute(), list(scenes)) if region is not None else lambda _: None
    names = dict(zip(scenes, name_slides(list(scenes), earlier), strict=True))
    known = {name: file.path for name, file in earlier.items()} | {
        names[each]: valid_utf8(each.path) for each in scenes
    }
    update_study(out, patients, [ratios] if isinstance(ratios, str) else ratios, card.classes, known)
    results: dict[Scene, SlideResult] = {}
    from_workers: dict[str, Summary] = {}

    def record(scene: Scene, outcome: Summary | InputError, status: Literal["scanned", "skipped"] = "scanned") -> None:
        if isinstance(outcome, InputError):
            file = SlideFile(path=valid_utf8(scene.path), scene=scene.number)
            failure = SlideFailure(slide=file, code=outcome.code, message=valid_utf8(outcome.message))
            folder.record_failure(out, names[scene], failure)
            results[scene] = SlideResult(scene.path, names[scene], "failed", None, outcome, scene.number)
        else:
            results[scene] = SlideResult(scene.path, names[scene], status, outcome, None, scene.number)
            if scheduler:
                from_workers[names[scene]] = outcome
        if report:
            report(results[scene])

    def plan(scene: Scene) -> list[ScanTask]:
        try:
            if error := scenes[scene]:
                raise error
            task = ScanTask.of(scene, out, names[scene], identity, settings, region_of(scene))
            if force or not (summary := _reuse(task)):
                return [task]
            record(scene, summary, "skipped")
        except InputError as error:
            record(scene, error)
        return []

    def open_here() -> AbstractContextManager[Model]:
        return version.open(device) if isinstance(model, str) else nullcontext(model)

    with ExitStack() as stack:
        stack.callback(refresh_tables, out, from_workers)
        shown = progress if isinstance(progress, Progress) else stack.enter_context(Progress(quiet=not progress))
        tasks = [task for scene in scenes for task in plan(scene)]
        root = Registry(registry).root if isinstance(model, str) else version.folder.absolute().parents[1]
        on_worker = partial(load_on_worker, root, identity, device)
        while tasks:
            renamed = []
            for task, outcome in stack.enter_context(
                closing(run_with_model(scan, tasks, open_here, on_worker, scheduler, shown))
            ):
                if isinstance(outcome, InputError) and outcome.code == "name_taken":
                    # A run beside this one had another slide of this name.
                    (names[task.scene],) = name_slides(
                        [task.scene], named_slides(out) | {task.name: SlideFile(path="")}
                    )
                    renamed += plan(task.scene)
                else:
                    record(task.scene, outcome)
            tasks = renamed
    return [results[scene] for scene in scenes]


def _identify(model: str | Model, registry: StrPath | None) -> tuple[Version, Card, Identity]:
    """No model is loaded yet: a finished cohort needs none, and a cluster's client may have no GPU."""
    if isinstance(model, str):
        version = Registry(registry).resolve(model)
        card, digest = version.card(), version.digest()
    else:
        card, digest = model.card, model.digest
        version = Version(card.name, card.version, model.folder)
    return version, card, Identity(name=card.name, version=card.version, digest=digest)


def _reuse(task: ScanTask) -> Summary | None:
    """An earlier result, if it is whole and is what this task would give."""
    summary = folder.read_record(task.out / (task.name + folder.SUMMARY), Summary)
    wanted = task.model, task.settings, task.file.fingerprint
    if not summary or (summary.model, summary.settings, summary.slide.fingerprint) != wanted:
        return None
    if not folder.is_whole(task.out, task.name, summary):
        return None
    summary = summary.model_copy(update={"slide": task.file})
    folder.publish(task.out, task.name, summary)
    return summary


def load_on_worker(registry: Path, wanted: Identity, device: DeviceChoice) -> Model:
    return load_once(_load, registry, wanted, device)


def _load(registry: Path, wanted: Identity, device: DeviceChoice) -> Model:
    model = Registry(registry).load(f"{wanted.name}@{wanted.version}", device)
    if model.digest != wanted.digest:
        raise ModelError("other_model", f"A worker has a different {wanted.name}@{wanted.version}: {model.digest}.")
    return model
