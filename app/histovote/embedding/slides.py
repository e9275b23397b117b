"""Embed the tissue of whole slides, here or on a Dask cluster. Each scene gets one file in TRIDENT's layout."""

from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import h5py
import numpy as np

from histovote.embedding.embedder import Embedder
from histovote.embedding.hdf5 import append, create_file
from histovote.errors import InputError, ModelError
from histovote.files import hash_file, move_durably
from histovote.imaging.resample import check_mpp
from histovote.names import DEFAULT_ENCODER, DeviceChoice, Precision
from histovote.progress import Progress
from histovote.records import Record
from histovote.registry import Registry
from histovote.slides.annotations import annotation_files, read_regions
from histovote.slides.cluster import load_once, run_with_model
from histovote.slides.errors import reading
from histovote.slides.identity import SlideFile, name_slides
from histovote.slides.outputs import folder
from histovote.slides.readers.find import Scene, StrPath, find_scenes, find_slides
from histovote.slides.readers.open import open_slide
from histovote.slides.tiling import Tiling, tile_slide
from histovote.slides.tissue import MIN_TISSUE, check_min_tissue

if TYPE_CHECKING:
    from distributed.deploy.cluster import Cluster

TILE_MPP = 0.5

_MPP_AT_1X = 10
_PROVENANCE = "histovote"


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
class _EmbedTask:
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
    models, out, shown = Registry(registry), Path(out).absolute(), progress or Progress()
    stored = models.encoders.get(encoder)
    settings = EmbedSettings(
        encoder=stored.name,
        digest=stored.digest,
        precision=precision,
        mpp=None if mpp is None else check_mpp(mpp),
        tile_mpp=check_mpp(tile_mpp),
        tile_size=tile_size or stored.record.input_size,
        min_tissue=check_min_tissue(min_tissue),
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

    tasks = []
    for scene, problem in scenes.items():
        try:
            if problem:
                raise problem
            task = _plan(scene, out, names[scene], settings, region_of(scene))
            if force or not _is_finished(task, earlier.get(task.name)):
                tasks.append(task)
            else:
                record(scene, None)
        except InputError as error:
            record(scene, error)

    here = partial(Embedder, stored, device, precision)
    on_worker = partial(load_once, _load, models.root, stored.name, stored.digest, device, precision)
    with closing(run_with_model(_embed_slide, tasks, here, on_worker, scheduler, shown)) as outcomes:
        for task, outcome in outcomes:
            record(task.scene, outcome)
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


def _plan(scene: Scene, out: Path, name: str, settings: EmbedSettings, region: Path | None) -> _EmbedTask:
    with reading():
        settings = settings.model_copy(update={"region_sha256": hash_file(region) if region else None})
        return _EmbedTask(scene, SlideFile.of(scene), out, name, settings, region)


def _read_provenance(path: Path) -> Provenance | None:
    with suppress(OSError, KeyError, ValueError), h5py.File(path, locking=False) as file:
        return Provenance.model_validate_json(file.attrs[_PROVENANCE])
    return None


def _is_finished(task: _EmbedTask, earlier: Provenance | None) -> bool:
    """Raises InputError where going on would destroy other embeddings, which may have taken hours."""
    if not (path := task.out / f"{task.name}.h5").exists():
        return False
    if earlier is None or earlier.settings.digest != task.settings.digest:
        holds = f"holds embeddings by another encoder, {earlier.settings.encoder}" if earlier else "is not histovote's"
        raise InputError("file_exists", f"{path} {holds}. Choose another --out, or add --force to replace it.")
    return (earlier.settings, earlier.slide.fingerprint) == (task.settings, task.file.fingerprint)


def _embed_slide(embedder: Embedder, task: _EmbedTask, progress: Progress) -> int:
    """Write a slide's file, and return how many tiles it has."""
    settings = task.settings
    area = read_regions(task.region).area if task.region else None
    # A tile covers `tile_size` pixels at `tile_mpp`, and is read at the encoder's size.
    input_mpp = settings.tile_mpp * settings.tile_size / embedder.input_size
    with open_slide(task.scene.path, settings.mpp, input_mpp, task.scene.number) as slide:
        tiling = tile_slide(slide, embedder.input_size, input_mpp, settings.min_tissue, area)
        advance = progress.step(task.name, len(tiling))
        batches = tiling.stream(embedder.stage())
        with folder.drafting(task.out, task.name) as drafts, closing(batches):
            with create_file(draft := drafts / "draft.h5", embedder, {"name": task.name}) as file:
                file.attrs[_PROVENANCE] = Provenance(slide=task.file, settings=settings).model_dump_json()
                file["coords"] = (tiling.boxes[:, :2] + slide.origin).astype(np.int64)
                file["coords"].attrs.update(_trident_attributes(tiling, task))
                for embeddings in batches:
                    append(file["features"], embeddings)
                    advance(len(embeddings))
            _publish(draft, task)
        return len(tiling)


def _trident_attributes(tiling: Tiling, task: _EmbedTask) -> dict[str, Any]:
    """The slide's magnification is given as the tiles imply it, so that readers cut the same tiles again."""
    size, level_0 = task.settings.tile_size, tiling.slide.levels[0]
    target = round(_MPP_AT_1X / task.settings.tile_mpp, 4)
    source = target * tiling.field[0] / size
    return {
        "name": task.name,
        "patch_size": size,
        "patch_size_level0": tiling.field[0],
        "level0_magnification": int(source) if source.is_integer() else source,
        "target_magnification": int(target) if target.is_integer() else target,
        "overlap": 0,
        "level0_width": level_0.width,
        "level0_height": level_0.height,
    }


def _publish(draft: Path, task: _EmbedTask) -> None:
    with folder.locked(task.out):
        held = _read_provenance(path := task.out / f"{task.name}.h5")
        if held and held.slide.path != task.file.path and held.slide.fingerprint != task.file.fingerprint:
            raise InputError("name_taken", f"Another run has just written {path} for {held.slide.path}. Run again.")
        move_durably(draft, path)


def _load(registry: Path, name: str, digest: str, device: DeviceChoice, precision: Precision | None) -> Embedder:
    if (stored := Registry(registry).encoders.get(name)).digest != digest:
        raise ModelError("other_encoder", f"A worker has a different encoder {name}: {stored.digest}.")
    return Embedder(stored, device, precision)
