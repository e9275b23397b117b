"""One run of a slide job. It goes on from whatever is stored, so resuming and redrawing are the same work."""

from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from histovote.arrays import Flags, Pixels
from histovote.errors import HistovoteError, InputError
from histovote.heads.adaptation.rescore import Rescorer
from histovote.imaging.stain import normalise
from histovote.model.model import Model
from histovote.model.ood.image_stats import image_stats
from histovote.model.results import Identity
from histovote.names import Device, DeviceChoice
from histovote.runtime.streams import stream_tiles
from histovote.runtime.threads import parallel_map
from histovote.runtime.work import BatchSizer, Stage
from histovote.service.jobs.slides.records import Layout, SlideJob
from histovote.service.jobs.slides.row_file import Rows, as_rows
from histovote.service.jobs.slides.store import SlideJobs
from histovote.service.jobs.slides.tables import answer_rows, embedding_rows, from_embedding_rows, read_answers
from histovote.slides.cluster import run_tasks
from histovote.slides.cohort.run import load_on_worker
from histovote.slides.errors import reading
from histovote.slides.fading import restore_contrast
from histovote.slides.identity import SlideFile
from histovote.slides.readers.find import Scene
from histovote.slides.readers.open import open_slide
from histovote.slides.readers.slide import Slide
from histovote.slides.scan import ScanTask, write_results
from histovote.slides.tiling import Tiling, tile_slide
from histovote.slides.tissue import Tissue

UseModel = Callable[[Identity], AbstractContextManager[Model]]

_REDRAW_ROWS = 256
_REDRAW_PARTS = 16


class Scan:
    def __init__(self, jobs: SlideJobs, job: SlideJob) -> None:
        """`job` has been claimed."""
        self._jobs, self._job, self._plan, self._files = jobs, job, job.plan, jobs.files(job)
        version = jobs.workspace.registry.find(job.plan.model)
        self._card, self._rescorer = version.card(), Rescorer(version, job.plan.base.digest)
        self._cascade = job.plan.settings.cascade

    def run(self, use_model: UseModel | None) -> bool:
        """Whether the job is done. With no way to a model, it is only if every tile's embeddings were stored."""
        self._redraw()
        job, plan, settings = self._job, self._plan, self._plan.settings
        whole = job.layout is not None and self._done() == job.layout.tiles
        if not whole and not use_model:
            return False
        scene = self._jobs.scene(job)
        with open_slide(scene.path, settings.mpp, settings.tile_mpp, scene.number) as slide:
            if use_model and not whole:
                with use_model(plan.model if self._cascade else plan.base) as model:
                    if not job.layout:
                        self._job = self._find_tiles(scene, slide, model)
                    self._classify(self._stored_tiling(slide), model)
            tiling, layout = self._stored_tiling(slide), self._job.layout
            with self._jobs.writing(job):
                answers = read_answers(self._files.answers, len(plan.classes))
            assert layout
            results = ScanTask(scene, self._files.results, job.stem, layout.file, plan.model, settings, None)
            write_results(results, tiling, None, plan.classes, answers, layout.device)
        return True

    def _done(self) -> int:
        answered = len(self._files.answers)
        return answered if self._cascade else min(answered, len(self._files.embeddings))

    def _redraw(self) -> None:
        def rescore(start: int) -> Rows:
            scores = self._rescorer.score(*from_embedding_rows(self._files.embeddings.read(start, _REDRAW_ROWS)))
            return answer_rows(scores, self._card, self._plan.settings.fusion)

        starts = range(self._done(), 0 if self._cascade else len(self._files.embeddings), _REDRAW_ROWS)
        for first in range(0, len(starts), _REDRAW_PARTS):
            answers = np.concatenate(parallel_map(rescore, starts[first : first + _REDRAW_PARTS]))
            with self._jobs.writing(self._job):
                self._files.answers.write(starts[first], answers)

    def _score(self, model: Model, tiles: Pixels) -> tuple[Rows, Rows | None]:
        """Answers and embeddings. The cascade has no embeddings, since it spares most members."""
        fusion = self._plan.settings.fusion
        if self._cascade:
            return answer_rows(model.score(tiles, cascade=True), self._card, fusion), None
        outputs, stats = model.engine.run(normalise(tiles, self._card.stain)), image_stats(tiles)
        return answer_rows(self._rescorer.score(outputs, stats), self._card, fusion), embedding_rows(outputs, stats)

    def _find_tiles(self, scene: Scene, slide: Slide, model: Model) -> SlideJob:
        """This happens once, so answers and labels keep their tiles, whatever a later release would find."""

        def rejects(tiles: Pixels) -> Flags:
            rejected: Flags = self._score(model, tiles)[0]["rejections"] > 0
            return rejected

        with reading():
            file = SlideFile.of(scene).model_copy(update={"path": self._job.name})
        settings = self._plan.settings
        tiling = tile_slide(slide, self._plan.tile_size, settings.tile_mpp, settings.min_tissue)
        tiling, tissue = restore_contrast(tiling, rejects), tiling.tissue
        self._jobs.workspace.check_room(tissue.overview.nbytes)
        with self._jobs.writing(self._job):
            self._files.corners.replace(as_rows({"x": tiling.boxes[:, 0], "y": tiling.boxes[:, 1]}))
            self._files.overview.replace(as_rows({"pixels": tissue.overview}))
            self._files.masks.replace(as_rows({"tissue": tissue.mask, "ink": tissue.ink}))
        return self._jobs.update(self._job, layout=_layout(tiling, file, model.device))

    def _stored_tiling(self, slide: Slide) -> Tiling:
        layout, plan = self._job.layout, self._plan
        assert layout
        with self._jobs.writing(self._job):
            corners = self._files.corners.read_whole(layout.tiles)
            overview = self._files.overview.read_whole(layout.overview_height)
            masks = self._files.masks.read_whole(layout.overview_height)
        tissue = Tissue(overview["pixels"], masks["tissue"], masks["ink"], layout.size)
        boxes = np.column_stack([corners["x"], corners["y"], np.broadcast_to(layout.tile, (len(corners), 2))])
        return Tiling(slide, tissue, boxes, plan.tile_size, plan.settings.tile_mpp, layout.contrast_gain)

    def _classify(self, tiling: Tiling, model: Model) -> None:
        done = first = self._done()

        def read(start: int, stop: int) -> Pixels:
            return tiling.read(slice(first + start, first + stop))

        stage = Stage(partial(self._score, model), BatchSizer(model.device))
        with closing(stream_tiles(stage, len(tiling) - first, read, background=True)) as batches:
            for answers, embeddings in batches:
                if done == first and embeddings is not None:
                    self._jobs.workspace.check_room((len(tiling) - done) * embeddings.itemsize)
                with self._jobs.writing(self._job):
                    if embeddings is not None:
                        self._files.embeddings.write(done, embeddings)
                    self._files.answers.write(done, answers)
                done += len(answers)


def _layout(tiling: Tiling, file: SlideFile, device: Device) -> Layout:
    return Layout(
        file=file,
        size=tiling.slide.size,
        mpp=tiling.slide.mpp,
        tile=tiling.field,
        tiles=len(tiling),
        overview_height=len(tiling.tissue.overview),
        contrast_gain=tiling.contrast_gain,
        glass_colour=tuple(tiling.tissue.glass_colour.tolist()),
        device=device,
    )


@dataclass(frozen=True)
class _ClusterTask:
    jobs: SlideJobs
    job: SlideJob
    device: DeviceChoice
    out: Path
    file: SlideFile


def scan_on_cluster(jobs: SlideJobs, job: SlideJob, device: DeviceChoice, scheduler: str) -> None:
    """A worker does the whole run, in the workspace. So progress and cancelling work as they do here."""
    task = _ClusterTask(jobs, job, device, jobs.files(job).folder, SlideFile(path=job.id))
    for _, outcome in run_tasks(_scan_on_worker, [task], scheduler):
        if isinstance(outcome, InputError):
            raise outcome


def _scan_on_worker(task: _ClusterTask) -> None:
    def use_model(wanted: Identity) -> AbstractContextManager[Model]:
        root = task.jobs.workspace.registry.find(wanted).folder.parents[1]
        return nullcontext(load_on_worker(root, wanted, task.device))

    try:
        Scan(task.jobs, task.job).run(use_model)
    except HistovoteError as error:
        raise InputError(error.code, error.message) from None
