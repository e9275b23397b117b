"""Answering for a cohort with a model of either kind: its results, and what its folder keeps from run to run."""

import base64
import html
import io
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

from PIL import Image
from pydantic import BaseModel

from histovote.arrays import Floats
from histovote.data.tables import TableSource, typed
from histovote.errors import InputError, UsageError
from histovote.files import replacing
from histovote.model.model import Model
from histovote.model.results import Identity
from histovote.names import DEFAULT_MODEL, DeviceChoice, FusionRule
from histovote.progress import Progress
from histovote.registry import Registry
from histovote.safe_paths import valid_utf8
from histovote.slides.annotations import read_areas
from histovote.slides.cohort.tables import ANNOTATIONS, PATIENTS, SLIDES, MakeTables, Study, make_tables
from histovote.slides.cohort.tasks import Run, SlideTask, load_model
from histovote.slides.identity import SlideFile
from histovote.slides.outputs import folder
from histovote.slides.outputs.results import Results
from histovote.slides.outputs.summary import ScanSettings, SlideFailure, Summary
from histovote.slides.readers.find import Scene, StrPath
from histovote.slides.scan import scan_settings, scan_slide, usable_layout
from histovote.slides.stored_scan import StoredScan, delete_scan
from histovote.slides.tissue import MIN_TISSUE

if TYPE_CHECKING:
    import pandas as pd


class Details(Protocol):
    """All that a model of either kind says of a slide."""

    @property
    def stored(self) -> StoredScan: ...
    @property
    def summary(self) -> Any: ...
    def columns(self) -> dict[str, Any]: ...
    def features(self) -> Floats: ...
    def map(self, title: str) -> Image.Image: ...
    def write(self, out: Path, name: str) -> Any: ...


Read = Callable[[SlideTask, Progress], Details]
"""Scans a slide, on a worker if there is a cluster."""
Reopen = Callable[[SlideTask, StoredScan], Details]
"""Gives the same from its stored scan."""


@dataclass(frozen=True)
class SlideResult:
    path: Path
    name: str
    """What its files in the output folder start with."""
    status: Literal["scanned", "skipped", "failed"]
    summary: Summary | Any = field(default=None, repr=False)
    """None if it failed. A slide model's is its answer."""
    error: InputError | None = None
    scene: int | None = None
    """Its number, where the slide has several."""
    stored: StoredScan | None = field(default=None, repr=False, compare=False)
    _task: SlideTask | None = field(default=None, repr=False, compare=False)
    _reopen: Reopen | None = field(default=None, repr=False, compare=False)

    @cached_property
    def tiles(self) -> "pd.DataFrame":
        """A row for each tile, in the columns of `NAME.tiles.csv`."""
        import pandas as pd

        with self.details() as details:
            return pd.DataFrame(details.columns())

    @cached_property
    def features(self) -> Floats:
        """`[N,D]`, with a row for each of `tiles`: the features of the model's networks, side by side."""
        with self.details() as details:
            return details.features()

    def map(self) -> Image.Image:
        """The picture of `NAME.map.png`."""
        with self.details() as details:
            return details.map(self.name)

    def to_anndata(self) -> Any:
        """For scanpy and LazySlide: `X` is `features`, `obs` is `tiles`, and `obsm["spatial"]` holds their centres."""
        try:
            import anndata
        except ImportError as error:
            raise UsageError("no_anndata", 'This needs the `anndata` extra: pip install ".[anndata]".') from error
        if not {"minx", "label"} <= set(tiles := self.tiles):
            raise UsageError("slide_model", "Only a scan by a model for tiles converts to AnnData.")
        centres = tiles[["minx", "miny"]].to_numpy() + tiles[["width", "height"]].to_numpy() / 2
        about = {"slide": self.name, "mpp": self.summary.geometry.mpp[0], "summary": self.summary.model_dump_json()}
        obs = tiles.astype({"label": "category", "verdict": "category"}).rename(index=str)
        return anndata.AnnData(self.features, obs, obsm={"spatial": centres}, uns=about)

    @property
    def failure(self) -> SlideFailure:
        assert self.error
        file = SlideFile(path=valid_utf8(self.path), scene=self.scene)
        return SlideFailure(slide=file, code=self.error.code, message=valid_utf8(self.error.message))

    def __str__(self) -> str:
        if (summary := self.summary) is None:
            return f"{self.path}{f', scene {self.scene}' if self.scene else ''}: {self.error}"
        line = "finished earlier" if self.status == "skipped" and isinstance(summary, Summary) else summary
        return "; ".join([f"{self.name}: {line}", *summary.warnings])

    def _repr_html_(self) -> str:
        try:
            self.map().save(picture := io.BytesIO(), "JPEG", quality=85)
        except InputError:
            return f"<p>{html.escape(str(self))}</p>"
        source = f"data:image/jpeg;base64,{base64.b64encode(picture.getvalue()).decode()}"
        return f'<p>{html.escape(str(self))}</p><img src="{source}" alt="The map of classes" style="max-width:100%">'

    @contextmanager
    def details(self) -> Iterator[Details]:
        if not (self._reopen and self._task and self.stored):
            raise self.error or ValueError("The result has no scan.")
        with self.stored as stored:
            if stored.layout and not usable_layout(stored, self._task, stored.layout.tile_size):
                cause = f"A later scan of {self.name} into the same folder has replaced this one's tiles."
                raise InputError("scan_replaced", cause, "out", "To keep both, give each its own {}.")
        with (details := self._reopen(self._task, self.stored)).stored:
            yield details


class Cohort(list[SlideResult]):
    """A result for each slide of a run. Its data frames have the columns of an output folder's tables."""

    def __init__(self, results: Iterable[SlideResult], study: Study, tabulate: MakeTables) -> None:
        super().__init__(results)
        self.study, self._tabulate = study, tabulate

    def to_frame(self, by: Literal["slide", "annotation", "patient"] = "slide") -> "pd.DataFrame":
        """Slides are in the order of the results. A patient's other columns are numbers or flags where they can be."""
        if by not in ("slide", "annotation", "patient"):
            raise UsageError("bad_option", f"There is no table by {by!r}. Choose 'slide', 'annotation' or 'patient'.")
        summaries = {each.name: each.summary for each in self if each.summary}
        tables = self._tabulate(summaries, {each.name: each.failure for each in self if each.error}, self.study)
        if by == "slide":
            rows = {row["slide"]: row for row in tables.slides.rows}
            return replace(tables.slides, rows=[rows[each.name] for each in self]).to_frame()
        if by == "annotation":
            return tables.annotations.to_frame()
        frame = tables.patients.to_frame()
        theirs = frame.columns[len(frame.columns) - len(self.study.headings) :]
        return frame.assign(**{name: typed(frame[name]) for name in theirs})

    def _repr_html_(self) -> str:
        return str(self.to_frame().to_html(max_rows=60, na_rep=""))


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
    min_tissue: float = MIN_TISSUE,
    fusion: FusionRule | None = None,
    cascade: bool = False,
    patients: "TableSource | None" = None,
    ratios: str | Sequence[str] = (),
    min_ratio_area: float | None = None,
    zones: str | Sequence[str] = (),
    hotspot: float | None = None,
    keep_features: bool = True,
    **options: Any,
) -> Cohort:
    """Classify the tissue of slides, or of folders of them, as `histovote slide` does. Each scene gets a result.

    `model` is a REF or a loaded model. `options` are `region`, `force`, `progress`, `scheduler`, which is an address or
    a Dask cluster, and `report`, which is given each result as it comes. A bad slide is a failed result, not an
    exception. With no `out`, the scans are held in memory.
    """
    root = Registry(registry).root if isinstance(model, str) else model.folder.absolute().parents[1]
    # No network is loaded yet: a finished cohort needs none, and a cluster's client may have no GPU.
    opened = Registry(registry).resolve(model).open(device, lazy=True) if isinstance(model, str) else model
    with opened if isinstance(model, str) else nullcontext():
        settings = scan_settings(opened.card, mpp, tile_mpp, fusion, cascade, min_tissue)
        run = CohortRun(slides, out, opened.identity, Summary, **options)
        ratios, zones = ([texts] if isinstance(texts, str) else texts for texts in (ratios, zones))
        run.keep(Study.of(patients, ratios, opened.classes, min_ratio_area, run.paths, zones, hotspot, run.study))
        settings = settings.model_copy(update={"measures": run.study.measures()})
        load = partial(load_model, root, opened.identity, device) if run.scheduler else lambda: opened
        return run.scan(settings, partial(_classify, load, keep_features), partial(_open, opened.identity), make_tables)


def _classify(model: Callable[[], Model], keep_features: bool, task: SlideTask, progress: Progress) -> Results:
    return _open(model().identity, task, scan_slide(replace(task, keep_features=keep_features), model(), progress))


def _open(model: Identity, task: SlideTask, stored: StoredScan) -> Results:
    with stored:
        annotated = read_areas(task.region, stored.layout.geometry.origin) if task.region and stored.layout else None
        return Results(stored, model, task.settings, annotated)


class _Named(BaseModel):
    """What a failure and both kinds of summary have in common."""

    slide: SlideFile
    kind: str = "tiles"


class CohortRun(Run):
    """`kind` is the record of the model's summaries. A folder holds those of one kind."""

    def __init__(
        self, slides: StrPath | Iterable[StrPath], out: StrPath | None, model: Identity, kind: type[Any], **options: Any
    ) -> None:
        self._model, self._kind = model, kind
        super().__init__(slides, out, self._named_slides, **options)
        self.study = self._kept_study()

    def keep(self, given: Study) -> None:
        """Keep what was given in place of the folder's own, and remove lost scenes, whose tissue would count twice."""
        with folder.locked(self.out) if self.out else nullcontext():
            changes = {name: getattr(given, name) for name in given.model_fields_set}
            self.study = self._kept_study().model_copy(update=changes)
            self.study.measures()  # Zones that clash are refused, and not kept.
            if self.out:
                for name in self.lost:
                    folder.remove(self.out, name)
                if changes:
                    folder.write_record(self.out / STUDY, self.study)

    def scan(self, settings: ScanSettings, read: Read, reopen: Reopen, tabulate: MakeTables) -> Cohort:
        def result(scene: Scene, name: str, outcome: SlideResult | InputError) -> SlideResult:
            if isinstance(outcome, SlideResult):
                return replace(outcome, _reopen=reopen)
            failed = SlideResult(scene.path, name, "failed", None, outcome, scene.number)
            if self.out:
                with folder.locked(self.out):
                    folder.write_record(self.out / (name + folder.ERROR), failed.failure)
            return failed

        try:
            return Cohort(self.each(settings, partial(_scan, read), result, self._finished), self.study, tabulate)
        finally:
            if self.out:
                self._write_tables(self.out, tabulate)

    def _kept_study(self) -> Study:
        return (self.out and folder.read_record(self.out / STUDY, Study)) or Study()

    def _named_slides(self, out: Path) -> dict[str, SlideFile]:
        """A slide that failed, and is gone, is forgotten."""
        with folder.locked(out):
            summaries = folder.read_records(out, folder.SUMMARY, _Named)
            if any((each.kind == "tiles") != (self._kind is Summary) for each in summaries.values()):
                other = "a slide model" if self._kind is Summary else "a model for tiles"
                raise UsageError("folder_in_use", f"{out} holds the results of {other}.", "out", "Choose another {}.")
            failures = folder.read_records(out, folder.ERROR, _Named)
            for name in failures.keys() - summaries.keys():
                if failures[name].slide.is_gone:
                    (out / (name + folder.ERROR)).unlink()
                    del failures[name]
        return {name: each.slide for name, each in (failures | summaries).items()}

    def _finished(self, task: SlideTask) -> SlideResult | None:
        """An earlier result, if it is whole and is what this task would give."""
        if not task.out or not (summary := folder.read_record(task.out / (task.name + folder.SUMMARY), self._kind)):
            return None
        wanted = self._model, task.settings, task.file.fingerprint
        if (summary.model, summary.settings, summary.slide.fingerprint) != wanted:
            return None
        lacks_mask = self._kind is Summary and task.name + folder.MASK not in summary.files  # An earlier release's.
        if lacks_mask or not folder.is_whole(task.out, summary.files):
            return None
        with folder.locked(task.out):
            folder.publish(task.out, task.name, summary := summary.model_copy(update={"slide": task.file}))
        return _result(task, "skipped", summary, StoredScan(task.store))

    def _write_tables(self, out: Path, tabulate: MakeTables) -> None:
        """A network file system may be slow to show the summaries that workers wrote, so theirs are used as given."""
        known = {name: each.summary for name, each in self.results.items() if each.summary and self.scheduler}
        with folder.locked(out):
            summaries = folder.read_records(out, folder.SUMMARY, self._kind) | known
            failures = folder.read_records(out, folder.ERROR, SlideFailure)
            tables = tabulate(summaries, {name: failures[name] for name in failures.keys() - known}, self._kept_study())
            files = {SLIDES: tables.slides, ANNOTATIONS: tables.annotations, PATIENTS: tables.patients}
            for name, table in files.items():
                if table.rows or name == SLIDES:
                    with replacing(out / name) as file:
                        file.write_bytes(table.csv().encode())
                else:  # An earlier run's would be out of date.
                    (out / name).unlink(missing_ok=True)
        for warning in tables.warnings:
            _log.warning(warning)


def _scan(read: Read, task: SlideTask, progress: Progress) -> SlideResult:
    if task.out and (holder := folder.read_record(task.out / (task.name + folder.SUMMARY), _Named)):
        task.file.check_holds(task.name, holder.slide)
    if task.force and task.store and not task.file.is_gone:
        delete_scan(task.store)
    with (details := read(task, progress)).stored as stored:
        return _result(task, "scanned", details.write(task.out, task.name) if task.out else details.summary, stored)


def _result(task: SlideTask, status: Literal["scanned", "skipped"], summary: Any, stored: StoredScan) -> SlideResult:
    return SlideResult(task.scene.path, task.name, status, summary, scene=task.scene.number, stored=stored, _task=task)
