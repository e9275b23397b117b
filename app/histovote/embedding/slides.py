"""Embed the tissue of whole slides, here or on a Dask cluster. Each scene gets one file in TRIDENT's layout."""

import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import h5py
import numpy as np

from histovote.embedding.embedder import Embedder
from histovote.embedding.hdf5 import append, create_file
from histovote.errors import InputError, ModelError, UsageError
from histovote.files import hash_file, move_durably
from histovote.imaging.resample import check_mpp
from histovote.names import DEFAULT_ENCODER, DeviceChoice, Precision
from histovote.progress import Progress
from histovote.records import Record
from histovote.registry import Registry
from histovote.runtime.streams import stream_tiles
from histovote.slides.annotations import annotation_files, read_regions
from histovote.slides.cluster import run_jobs
from histovote.slides.errors import reading
from histovote.slides.identity import SlideFile, name_slides
from histovote.slides.outputs import folder
from histovote.slides.readers.find import Scene, StrPath, find_scenes, find_slides
from histovote.slides.readers.open import open_slide
from histovote.slides.tiling import Tiling, tile_slide
from histovote.slides.tissue import MIN_TISSUE

if TYPE_CHECKING:
    from distributed.deploy.cluster import Cluster

TILE_MPP = 0.5

_MPP_AT_1X = 10
_PROVENANCE = "histovote"
_loading = threading.Lock()


class EmbedSettings(Record):
    """All that decides a slide's embeddings, but for the slide."""

    encoder: str
    digest: str
    precision: Precision | None
    mpp: float | None
    tile_mpp: float
    tile_size: int
    min_tissue: float
    region_sha256: str | None = None


class Provenance(Record):
    """Kept in each file, so that a rerun knows what is finished."""

    slide: SlideFile
    settings: EmbedSettings


@dataclass(frozen=True)
class SlideEmbedding:
    scene: Scene
    file: Path
    status: Literal["embedded", "skipped", "failed"]
    tiles: int | None = None
    """How many were embedded in this run."""
    error: InputError | None = None


@dataclass(frozen=True)
class _Job:
    scene: Scene
    file: SlideFile
    out: Path
    name: str
    settings: EmbedSettings
    region: Path | None


def embed_slides(
    slides: StrPath | Iterable[StrPath],
    out: StrPath,
    *,
    encoder: str = DEFAULT_ENCODER,
    registry: StrPath | None = None,
    device: DeviceChoice = "auto",
    precision: Precision | None = None,
    mpp: float | None = None,
    tile_mpp: float = TILE_MPP,
    tile_size: int | None = None,
    region: StrPath | None = None,
    min_tissue: float = MIN_TISSUE,
    scheduler: "str | Cluster | None" = None,
    force: bool = False,
    progress: Progress | None = None,
    report: Callable[[SlideEmbedding], None] | None = None,
) -> list[SlideEmbedding]:
    """Write `NAME.h5` into the folder `out` for each slide, as `histovote embed` does.

    `report` is given each result as it comes. A bad slide is a failed result, not an exception.
    """
    if not 0 <= min_tissue <= 1:
        raise UsageError("bad_share", f"--min-tissue is a share from 0 to 1, not {min_tissue:g}.")
    models, out, shown = Registry(registry), Path(out).absolute(), progress or Progress()
    stored = models.encoders.get(encoder)
    settings = EmbedSettings(
        encoder=stored.name,
        digest=stored.digest,
        precision=precision,
        mpp=None if mpp is None else check_mpp(mpp),
        tile_mpp=check_mpp(tile_mpp),
        tile_size=tile_size or stored.record.input_size,
        min_tissue=min_tissue,
    )
    scenes = _list_scenes(find_slides(slides))
    region_of = annotation_files(Path(region).absolute(), list(scenes)) if region is not None else lambda _: None
    with folder.locked(out):
        earlier = {path.stem: each for path in sorted(out.glob("*.h5")) if (each := _read_provenance(path))}
    names = dict(zip(scenes, name_slides(list(scenes), {n: each.slide for n, each in earlier.items()}), strict=True))
    results: dict[Scene, SlideEmbedding] = {}

    def record(scene: Scene, outcome: int | InputError | None) -> None:
        file = out / f"{names[scene]}.h5"
        if isinstance(outcome, InputError):
            results[scene] = SlideEmbedding(scene, file, "failed", error=outcome)
        else:
            results[scene] = SlideEmbedding(scene, file, "skipped" if outcome is None else "embedded", outcome)
        if report:
            report(results[scene])

    jobs = []
    for scene, problem in scenes.items():
        try:
            if problem:
                raise problem
            job = _plan(scene, out, names[scene], settings, region_of(scene))
            if force or not _is_finished(job, earlier.get(job.name)):
                jobs.append(job)
            else:
                record(scene, None)
        except InputError as error:
            record(scene, error)

    with ExitStack() as stack:
        if scheduler:
            task = partial(_embed_in_worker, models.root, device)
            shown.step("Embedding", len(jobs), "slides")
        else:
            load = cache(lambda: stack.enter_context(Embedder(stored, device, precision)))
            task = partial(_embed_slide, load, shown)
            shown.plan = {job.name: job.file.bytes for job in jobs}
        for job, outcome in stack.enter_context(closing(run_jobs(task, jobs, scheduler))):
            shown.advance(bool(scheduler))
            record(job.scene, outcome)
    return [results[scene] for scene in scenes]


def _list_scenes(paths: list[Path]) -> dict[Scene, InputError | None]:
    """Each scene, with the error of a slide that can't be opened."""
    scenes: dict[Scene, InputError | None] = {}
    for path in paths:
        try:
            scenes |= dict.fromkeys(find_scenes(path))
        except InputError as error:
            scenes[Scene(path)] = InputError(error.code, error.message)
    return scenes


def _plan(scene: Scene, out: Path, name: str, settings: EmbedSettings, region: Path | None) -> _Job:
    with reading():
        settings = settings.model_copy(update={"region_sha256": hash_file(region) if region else None})
        return _Job(scene, SlideFile.of(scene), out, name, settings, region)


def _read_provenance(path: Path) -> Provenance | None:
    with suppress(OSError, KeyError, ValueError), h5py.File(path, locking=False) as file:
        return Provenance.model_validate_json(file.attrs[_PROVENANCE])
    return None


def _is_finished(job: _Job, earlier: Provenance | None) -> bool:
    """Raises InputError where going on would destroy other embeddings, which may have taken hours."""
    if not (path := job.out / f"{job.name}.h5").exists():
        return False
    if earlier is None or earlier.settings.digest != job.settings.digest:
        holds = f"holds embeddings by another encoder, {earlier.settings.encoder}" if earlier else "is not histovote's"
        raise InputError("file_exists", f"{path} {holds}. Choose another --out, or add --force to replace it.")
    return (earlier.settings, earlier.slide.fingerprint) == (job.settings, job.file.fingerprint)


def _embed_slide(load: Callable[[], Embedder], progress: Progress, job: _Job) -> int:
    """Write a slide's file, and return how many tiles it has."""
    progress.step(job.name)
    embedder, settings = load(), job.settings
    area = read_regions(job.region).area if job.region else None
    # A tile covers `tile_size` pixels at `tile_mpp`, and is read at the encoder's size.
    input_mpp = settings.tile_mpp * settings.tile_size / embedder.input_size
    with open_slide(job.scene.path, settings.mpp, input_mpp, job.scene.number) as slide:
        tiling = tile_slide(slide, embedder.input_size, input_mpp, settings.min_tissue, area)
        advance = progress.step(job.name, len(tiling))
        batches = stream_tiles(embedder.stage(), len(tiling), lambda start, stop: tiling.read(slice(start, stop)))
        with folder.drafting(job.out, job.name) as drafts, closing(batches):
            with create_file(draft := drafts / "draft.h5", embedder, {"name": job.name}) as file:
                file.attrs[_PROVENANCE] = Provenance(slide=job.file, settings=settings).model_dump_json()
                file["coords"] = (tiling.boxes[:, :2] + slide.origin).astype(np.int64)
                file["coords"].attrs.update(_trident_attributes(tiling, job))
                for embeddings in batches:
                    append(file["features"], embeddings)
                    advance(len(embeddings))
            _publish(draft, job)
        return len(tiling)


def _trident_attributes(tiling: Tiling, job: _Job) -> dict[str, Any]:
    """The slide's magnification is given as the tiles imply it, so that readers cut the same tiles again."""
    size, level_0 = job.settings.tile_size, tiling.slide.levels[0]
    target = round(_MPP_AT_1X / job.settings.tile_mpp, 4)
    source = target * tiling.field[0] / size
    return {
        "name": job.name,
        "patch_size": size,
        "patch_size_level0": tiling.field[0],
        "level0_magnification": int(source) if source.is_integer() else source,
        "target_magnification": int(target) if target.is_integer() else target,
        "overlap": 0,
        "level0_width": level_0.width,
        "level0_height": level_0.height,
    }


def _publish(draft: Path, job: _Job) -> None:
    with folder.locked(job.out):
        held = _read_provenance(path := job.out / f"{job.name}.h5")
        if held and held.slide.path != job.file.path and held.slide.fingerprint != job.file.fingerprint:
            raise InputError("name_taken", f"Another run has just written {path} for {held.slide.path}. Run again.")
        move_durably(draft, path)


def _embed_in_worker(registry: Path, device: DeviceChoice, job: _Job) -> int:
    settings = job.settings
    with _loading:
        embedder = _load_once(registry, settings.encoder, settings.digest, device, settings.precision)
    return _embed_slide(lambda: embedder, Progress(), job)


@lru_cache(maxsize=1)
def _load_once(registry: Path, name: str, digest: str, device: DeviceChoice, precision: Precision | None) -> Embedder:
    if (stored := Registry(registry).encoders.get(name)).digest != digest:
        raise ModelError("other_encoder", f"A worker has a different encoder {name}: {stored.digest}.")
    return Embedder(stored, device, precision)
