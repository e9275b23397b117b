"""Embed the tissue of whole slides, here or on a Dask cluster. Each scene gets a file for TRIDENT, STAMP and CLAM."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from histovote.arrays import Floats
from histovote.embedding.encoders import TILE_MPP, Encoders
from histovote.embedding.feature_files import (
    MPP_AT_1X,
    PROVENANCE,
    EmbedSettings,
    FeatureFile,
    Provenance,
    feature_file,
    read_features,
)
from histovote.errors import InputError
from histovote.imaging.resample import check_mpp
from histovote.names import DEFAULT_ENCODER, DeviceChoice, Precision
from histovote.progress import Progress
from histovote.registry import Registry
from histovote.slides.cohort.tasks import Run, SlideTask
from histovote.slides.identity import SlideFile
from histovote.slides.outputs import folder
from histovote.slides.readers.find import Scene, StrPath
from histovote.slides.scan import scan_slide
from histovote.slides.stored_scan import Layout, delete_scan
from histovote.slides.tissue import MIN_TISSUE

_BLOCK = 2048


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
    min_tissue: float = MIN_TISSUE,
    keep_rejected: bool = False,
    coords_um: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> list[SlideEmbedding]:
    """Write `NAME.h5` into the folder `out` for each slide, as `histovote embed` does, or else hold it in memory.

    `options` are `region`, `scheduler`, `force` and `report`, as for `scan_slides`. A bad slide is a failed result.
    """
    stored = Registry(registry).encoders.get(encoder)
    tile_size = tile_size or stored.record.input_size
    encoders = Encoders([stored], check_mpp(tile_mpp) * tile_size, device, precision)
    scan = encoders.settings(mpp, min_tissue)
    settings = EmbedSettings(
        encoder=stored.name,
        digest=stored.digest,
        precision=precision,
        mpp=mpp,
        tile_mpp=tile_mpp,
        tile_size=tile_size,
        min_tissue=min_tissue,
        keep_rejected=keep_rejected,
        coords_um=coords_um,
    )
    run = Run(slides, out, _named_slides, progress=progress or True, **options)
    if run.out:
        with folder.locked(run.out):
            for name in run.lost:
                (run.out / f"{name}.h5").unlink()

    def result(scene: Scene, name: str, outcome: SlideEmbedding | InputError) -> SlideEmbedding:
        if isinstance(outcome, InputError):
            return SlideEmbedding(scene, run.out and run.out / f"{name}.h5", "failed", error=outcome)
        return outcome

    return run.each(scan, partial(_embed, encoders, settings), result, partial(_finished, settings), ".{}.scan")


def _named_slides(out: Path) -> dict[str, SlideFile]:
    return {path.stem: each.slide for path in sorted(out.glob("*.h5")) if (each := _provenance(path))}


def _provenance(path: Path) -> Provenance | None:
    with suppress(InputError):
        return read_features(path).provenance
    return None


def _wanted(settings: EmbedSettings, task: SlideTask) -> Provenance:
    return Provenance(
        slide=task.file, settings=settings.model_copy(update={"region_sha256": task.settings.region_sha256})
    )


def _finished(settings: EmbedSettings, task: SlideTask) -> SlideEmbedding | None:
    """Raises InputError where going on would destroy other embeddings, which may have taken hours."""
    if not task.out or not (path := task.out / f"{task.name}.h5").exists():
        return None
    if (earlier := _provenance(path)) is None or earlier.settings.digest != settings.digest:
        holds = f"holds embeddings by another encoder, {earlier.settings.encoder}" if earlier else "is not histovote's"
        raise InputError("file_exists", f"{path} {holds}.", "force", "Choose another folder, or replace it with {}.")
    is_same = (earlier.settings, earlier.slide.fingerprint) == (_wanted(settings, task).settings, task.file.fingerprint)
    return SlideEmbedding(task.scene, path, "skipped") if is_same else None


def _embed(encoders: Encoders, settings: EmbedSettings, task: SlideTask, progress: Progress) -> SlideEmbedding:
    """The stored scan lets a killed run go on. It is removed once the file has all that it held."""
    path = task.out and task.out / f"{task.name}.h5"
    if path and (held := _provenance(path)):
        task.file.check_holds(task.name, held.slide)
    if not task.force and (done := _finished(settings, task)):  # Another run may have been at it meanwhile.
        return done
    tiles = encoders.tiles_in(scan_slide(task, encoders, progress), settings.keep_rejected)
    assert tiles.layout and tiles.boxes is not None
    geometry, count, rejected = tiles.layout.geometry, tiles.count, tiles.layout.tiles - tiles.count
    coords = (tiles.boxes[:, :2] + geometry.origin) * (np.array(geometry.mpp) if settings.coords_um else 1)
    blocks = (tiles.features(slice(start, start + _BLOCK)) for start in range(0, count, _BLOCK))
    if not (path and task.store):
        features = np.concatenate([np.empty((0, tiles.kind.width), np.float32), *blocks])
        return SlideEmbedding(task.scene, None, "embedded", count, None, rejected, (features, coords))
    (embedder,) = encoders.embedders.values()
    with feature_file(path, embedder, name=task.name) as (file, append):
        for block in blocks:
            append(block)
        file["coords"] = coords
        _describe(file, _wanted(settings, task), task.name, tiles.layout)
    delete_scan(task.store)
    return SlideEmbedding(task.scene, path, "embedded", count, None, rejected)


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
