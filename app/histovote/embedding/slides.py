"""Embed the tissue of whole slides, here or on a Dask cluster. Each scene gets a file for TRIDENT, STAMP and CLAM."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from histovote.arrays import Flags, Floats, Indices, Pixels
from histovote.embedding.embedder import Embedder
from histovote.embedding.feature_files import (
    MPP_AT_1X,
    PROVENANCE,
    EmbedSettings,
    FeatureFile,
    Provenance,
    read_features,
)
from histovote.embedding.hdf5 import feature_file
from histovote.errors import InputError, ModelError
from histovote.imaging.resample import check_mpp
from histovote.model.image_stats import BLANK_MARKS, image_stats
from histovote.model.members import resize_tiles
from histovote.model.ood import reject
from histovote.model.trust import Rejection
from histovote.names import DEFAULT_ENCODER, DeviceChoice, Precision
from histovote.progress import Progress
from histovote.registry import Registry
from histovote.slides.cluster import load_once
from histovote.slides.cohort.tasks import Slides, SlideTask
from histovote.slides.outputs import folder
from histovote.slides.outputs.summary import ScanSettings
from histovote.slides.readers.find import Scene, StrPath
from histovote.slides.scan import ScanTask, scan_slide
from histovote.slides.stored_scan import Columns, Layout, StoredScan, delete_scan
from histovote.slides.tissue import MIN_TISSUE, check_min_tissue

if TYPE_CHECKING:
    from distributed.deploy.cluster import Cluster

TILE_MPP = 0.5

QUALITY = Rejection(
    min_marks=BLANK_MARKS,
    min_colour=1,
    min_stain=0.15,
    max_brown=0.04,
    min_detail=0.02,
    max_grain=0.85,
    passes_faded=True,
)
"""An encoder has no calibration tiles, so its tiles get the limits that calibration starts from."""

_REJECTED = "quality/rejected"
_BLOCK = 2048


class Encoders:
    """Bare encoders, for `scan_slide`. A tile covers `tile_size` pixels at `tile_mpp`, and is read at their size."""

    def __init__(self, embedders: Sequence[Embedder], tile_mpp: float = TILE_MPP, tile_size: int | None = None) -> None:
        self._embedders = {f"{each.digest}/{each.precision}/embedding": each for each in embedders}
        self.tile_size, self.device = max(each.input_size for each in embedders), embedders[0].device
        self._tile_mpp = tile_mpp * (tile_size or self.tile_size) / self.tile_size
        self.needs = [*self._embedders, _REJECTED]

    def settings(self, mpp: float | None = None, min_tissue: float = MIN_TISSUE) -> ScanSettings:
        return ScanSettings(mpp=mpp, tile_mpp=self._tile_mpp, min_tissue=min_tissue)

    def encode(self, tiles: Pixels) -> Columns:
        found = {key: each.stage().run(resize_tiles(tiles, each.input_size)) for key, each in self._embedders.items()}
        return found | {_REJECTED: reject(image_stats(tiles), None, QUALITY) > 0}

    def rejects(self, tiles: Pixels) -> Flags:
        """An encoder has not learnt from pale slides as a model may have, so many pale tiles call for contrast too."""
        stats = image_stats(tiles)
        rejected: Flags = (reject(stats, None, QUALITY) > 0) | (stats.faded & (stats.faded.mean() > 1 / 3))
        return rejected

    def kept(
        self, stored: StoredScan, keep_rejected: bool = False, start: int = 0, stop: int | None = None
    ) -> tuple[Indices, list[Floats]]:
        """Among these rows of a scan, the boxes of the tiles that are not rejected, and each encoder's features."""
        if not len(boxes := stored.boxes[start:stop]):
            return boxes, [np.empty((0, each.embedding_size), np.float32) for each in self._embedders.values()]
        *features, rejected = stored.read(self.needs, start, stop).values()
        rows = ~rejected | keep_rejected
        return boxes[rows], [each[rows] for each in features]


@dataclass(frozen=True)
class SlideEmbedding:
    scene: Scene
    file: Path | None
    status: Literal["embedded", "skipped", "failed"]
    tiles: int | None = None
    """How many were embedded in this run."""
    error: InputError | None = None
    rejected: int = 0
    """How many more were left out."""
    _held: tuple[Floats, NDArray[Any]] | None = field(default=None, repr=False, compare=False)

    @property
    def features(self) -> Floats:
        """`[N,D]`."""
        return self._held[0] if self._held else self._read().features()

    @property
    def coords(self) -> NDArray[Any] | None:
        """`[N,2]`: each tile's left and top."""
        return self._held[1] if self._held else self._read().coords()

    def __str__(self) -> str:
        if self.error:
            return f"{self.scene.path}: {self.error}"
        outcome = "finished earlier" if self.tiles is None else f"{self.tiles:,} tiles"
        left_out = f", and {self.rejected:,} left out as blank, blurred or unlike H&E" if self.rejected else ""
        return f"{self.file.name if self.file else self.scene.stem}: {outcome}{left_out}"

    def _read(self) -> FeatureFile:
        if self.error or not self.file:
            raise self.error or ValueError("The result has no file.")
        return read_features(self.file)


def embed_slides(
    slides: StrPath | Iterable[StrPath],
    out: StrPath | None = None,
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
    keep_rejected: bool = False,
    coords_um: bool = False,
    scheduler: "str | Cluster | None" = None,
    force: bool = False,
    progress: Progress | None = None,
    report: Callable[[SlideEmbedding], None] | None = None,
) -> list[SlideEmbedding]:
    """Write `NAME.h5` into the folder `out` for each slide, as `histovote embed` does, or else hold it in memory.

    `report` is given each result as it comes. A bad slide is a failed result, not an exception.
    """
    models, place = Registry(registry), None if out is None else Path(out).absolute()
    stored = models.encoders.get(encoder)
    settings = EmbedSettings(
        encoder=stored.name,
        digest=stored.digest,
        precision=precision,
        mpp=None if mpp is None else check_mpp(mpp),
        tile_mpp=check_mpp(tile_mpp),
        tile_size=tile_size or stored.record.input_size,
        min_tissue=check_min_tissue(min_tissue),
        keep_rejected=keep_rejected,
        coords_um=coords_um,
    )
    input_mpp = settings.tile_mpp * settings.tile_size / stored.record.input_size
    scan = ScanSettings(mpp=settings.mpp, tile_mpp=input_mpp, min_tissue=settings.min_tissue)
    earlier = (
        {path.stem: each.slide for path in sorted(place.glob("*.h5")) if (each := _provenance(path))} if place else {}
    )
    found, results = Slides(slides, earlier, region), {}
    if place:
        with folder.locked(place):
            for name in found.lost:
                (place / f"{name}.h5").unlink()

    def plan(scene: Scene, name: str, region: Path | None) -> SlideTask:
        return SlideTask(
            ScanTask.of(scene, scan, place and place / f".{name}{folder.SCAN}", region), place, name, force
        )

    load = partial(load_once, _load) if scheduler else cache(_load)
    work = partial(_embed, partial(load, models.root, stored.name, stored.digest, device, precision), settings)
    with (
        Progress() as own,
        closing(found.run(plan, partial(_finished, settings), work, scheduler, progress or own)) as outcomes,
    ):
        for scene, outcome, _ in outcomes:
            if isinstance(outcome, InputError):
                outcome = SlideEmbedding(scene, place and place / f"{found.names[scene]}.h5", "failed", error=outcome)
            results[scene] = outcome
            if report:
                report(outcome)
    return [results[scene] for scene in found.names]


def _load(registry: Path, name: str, digest: str, device: DeviceChoice, precision: Precision | None) -> Embedder:
    if (stored := Registry(registry).encoders.get(name)).digest != digest:
        raise ModelError("other_encoder", f"A worker has a different encoder {name}: {stored.digest}.")
    return Embedder(stored, device, precision)


def _provenance(path: Path) -> Provenance | None:
    with suppress(InputError):
        return read_features(path).provenance
    return None


def _wanted(settings: EmbedSettings, task: SlideTask) -> Provenance:
    return Provenance(
        slide=task.file, settings=settings.model_copy(update={"region_sha256": task.scan.settings.region_sha256})
    )


def _finished(settings: EmbedSettings, task: SlideTask) -> SlideEmbedding | None:
    """Raises InputError where going on would destroy other embeddings, which may have taken hours."""
    if not task.out or not (path := task.out / f"{task.name}.h5").exists():
        return None
    if (earlier := _provenance(path)) is None or earlier.settings.digest != settings.digest:
        holds = f"holds embeddings by another encoder, {earlier.settings.encoder}" if earlier else "is not histovote's"
        raise InputError("file_exists", f"{path} {holds}.", "force", "Choose another folder, or replace it with {}.")
    is_same = (earlier.settings, earlier.slide.fingerprint) == (_wanted(settings, task).settings, task.file.fingerprint)
    return SlideEmbedding(task.scan.scene, path, "skipped") if is_same else None


def _embed(
    load: Callable[[], Embedder], settings: EmbedSettings, task: SlideTask, progress: Progress
) -> SlideEmbedding:
    """The stored scan lets a killed run go on. It is removed once the file has all that it held."""
    path, scene = task.out and task.out / f"{task.name}.h5", task.scan.scene
    if path and (held := _provenance(path)):
        task.file.check_holds(task.name, held.slide)
    if not task.force and (done := _finished(settings, task)):  # Another run may have been at it meanwhile.
        return done
    encoders = Encoders([embedder := load()])
    with scan_slide(task.scan, encoders, progress) as stored:
        layout = stored.layout
        assert layout
        geometry, corners = layout.geometry, []
        unit = np.array(geometry.mpp) if settings.coords_um else 1
        if not path or not task.scan.store:
            boxes, (features,) = encoders.kept(stored, settings.keep_rejected)
            held_here = features, (boxes[:, :2] + geometry.origin) * unit
            return SlideEmbedding(scene, None, "embedded", len(boxes), None, layout.tiles - len(boxes), held_here)
        with feature_file(path, embedder, {"name": task.name}) as (file, append):
            for start in range(0, layout.tiles or 1, _BLOCK):
                boxes, (features,) = encoders.kept(stored, settings.keep_rejected, start, start + _BLOCK)
                append(file["features"], features)
                corners.append(boxes[:, :2] + geometry.origin)
            file["coords"] = coords = np.concatenate(corners).astype(np.int64) * unit
            _describe(file, _wanted(settings, task), task.name, layout)
    delete_scan(task.scan.store)
    return SlideEmbedding(scene, path, "embedded", len(coords), None, layout.tiles - len(coords))


def _describe(file: Any, provenance: Provenance, name: str, layout: Layout) -> None:
    """Add what each tool looks for."""
    settings = provenance.settings
    file.attrs[PROVENANCE] = provenance.model_dump_json()
    # STAMP. It would take a root attribute called `encoder` to mean one vector for the whole slide.
    file["feats"] = file["features"]
    file.attrs.update(extractor=settings.encoder, feat_type="tile", unit="um" if settings.coords_um else "px")
    file.attrs.update(tile_size_um=settings.tile_size * settings.tile_mpp, tile_size_px=settings.tile_size)
    if settings.coords_um:
        return
    # CLAM cuts `patch_size` pixels from a level, and TRIDENT that many at the target magnification. Stated at level 0,
    # and with the magnification that the tiles imply, both cut our very tiles.
    side = layout.geometry.tile[0]
    power = round(MPP_AT_1X / settings.tile_mpp, 4) * side / settings.tile_size
    power = int(power) if power.is_integer() else power
    file["coords"].attrs.update(name=name, patch_level=0, patch_size=side, patch_size_level0=side, overlap=0)
    file["coords"].attrs.update(level0_magnification=power, target_magnification=power)
    file["coords"].attrs.update(level0_width=layout.level_0[0], level0_height=layout.level_0[1])
