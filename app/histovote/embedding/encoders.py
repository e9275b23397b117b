"""Where a slide's features come from: a file of them, or a stored scan that encoders fill from the slide's pixels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from histovote.arrays import Flags, Floats, Indices, Pixels
from histovote.embedding.embedder import Embedder
from histovote.embedding.feature_files import is_features, read_features
from histovote.errors import InputError, ModelError
from histovote.model.card import FeatureKind, SlideCard
from histovote.model.image_stats import BLANK_MARKS, image_stats
from histovote.model.members import resize_tiles
from histovote.model.ood import reject
from histovote.model.trust import Rejection
from histovote.names import Device, DeviceChoice, Precision
from histovote.progress import Progress
from histovote.registry import BUNDLED
from histovote.registry.disk import ENCODERS_IN_VERSION
from histovote.registry.encoder import StoredEncoder, read_encoder
from histovote.slides.annotations import read_areas
from histovote.slides.cohort.tasks import load_once
from histovote.slides.outputs.summary import ScanSettings
from histovote.slides.scan import ScanTask, scan_slide
from histovote.slides.stored_scan import Columns, Layout, StoredScan
from histovote.slides.tiling import centres, inside
from histovote.slides.tissue import MIN_TISSUE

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


@dataclass(frozen=True, eq=False)
class Tiles:
    """A slide's tiles, less those that were rejected. It can be sent from a Dask worker."""

    kind: FeatureKind
    count: int
    features: Callable[[slice], Floats]
    stored: StoredScan | None = None
    """This and the next two are None for a feature file."""
    layout: Layout | None = None
    boxes: Indices | None = None


@dataclass(frozen=True, eq=False)
class Encoders:
    """Bare encoders, for `scan_slide`, which are loaded when first needed. With none, only feature files are read."""

    stored: Sequence[StoredEncoder]
    tile_um: float | None = None
    choice: DeviceChoice = "auto"
    precision: Precision | None = None
    on_worker: bool = False

    @classmethod
    def of(cls, folder: Path, card: SlideCard, device: DeviceChoice) -> Self:
        encoders = [read_encoder(folder / ENCODERS_IN_VERSION / each.name) for each in card.encoders]
        return cls(encoders, card.features.tile_um, device)

    def __reduce__(self) -> tuple[Any, ...]:
        return Encoders, (self.stored, self.tile_um, self.choice, self.precision, True)

    @cached_property
    def embedders(self) -> dict[str, Embedder]:
        """By the names of their columns in a stored scan."""
        if not self.stored:
            raise InputError(
                "no_encoder",
                "This model was trained on feature files whose encoder it doesn't have, so it can't read a slide's "
                "pixels. Give it feature files from the same tool and settings.",
            )
        places = tuple((each.folder, each.bundled, each.digest) for each in self.stored)
        return (partial(load_once, _load) if self.on_worker else _load)(places, self.choice, self.precision)

    @property
    def kind(self) -> FeatureKind:
        """Of what the encoders give, side by side."""
        return FeatureKind(
            width=sum(each.record.embedding_size for each in self.stored),
            encoder="+".join(each.name for each in self.stored),
            digest="+".join(each.digest for each in self.stored),
            tile_um=self.tile_um or TILE_MPP * self.tile_size,
        )

    @property
    def tile_size(self) -> int:
        return max((each.record.input_size for each in self.stored), default=1)

    @property
    def device(self) -> Device:
        return next(iter(self.embedders.values())).device

    @property
    def needs(self) -> list[str]:
        return [*self.embedders, _REJECTED]

    def encode(self, tiles: Pixels) -> Columns:
        found = {key: each.stage().run(resize_tiles(tiles, each.input_size)) for key, each in self.embedders.items()}
        return found | {_REJECTED: reject(image_stats(tiles), None, QUALITY) > 0}

    def rejects(self, tiles: Pixels) -> Flags:
        """An encoder has not learnt from pale slides as a model may have, so pale tiles count too, if most are."""
        stats = image_stats(tiles)
        rejected: Flags = (reject(stats, None, QUALITY) > 0) | (stats.faded & (stats.faded.mean() > 0.5))
        return rejected

    def settings(self, mpp: float | None = None, min_tissue: float = MIN_TISSUE) -> ScanSettings:
        tile_mpp = self.tile_um / self.tile_size if self.tile_um else TILE_MPP
        return ScanSettings.checked(mpp, tile_mpp, min_tissue)

    def read(self, task: ScanTask, progress: Progress, background: bool = False, within: Path | None = None) -> Tiles:
        """Of a slide or a feature file. Outside the annotations in `within`, tiles are scanned but not used."""
        if is_features(task.scene.path):
            if task.region or within:
                raise InputError("bad_region", "Annotations apply to slides, and not to files of features.")
            return read_file(task.scene.path)
        if not (tiles := self.tiles_in(scan_slide(task, self, progress, background), within=within)).count:
            raise InputError("no_tissue", "It has no tile of tissue that is in focus and stained like H&E.")
        return tiles

    def tiles_in(self, stored: StoredScan, keep_rejected: bool = False, within: Path | None = None) -> Tiles:
        with stored:
            layout, boxes = stored.layout, stored.boxes
            assert layout
            wanted = inside(read_areas(within, layout.geometry.origin).area if within else None, centres(boxes))
            if wanted.any() and not keep_rejected:
                wanted &= ~stored.read([_REJECTED])[_REJECTED]
        read = partial(_stored_rows, stored, list(self.embedders), np.flatnonzero(wanted))
        return Tiles(self.kind, int(wanted.sum()), read, stored, layout, boxes[wanted])


def read_file(path: Path) -> Tiles:
    if not (file := read_features(path)).shape[0]:
        raise InputError("no_tissue", "It has no tiles.")
    kind = FeatureKind(width=file.shape[1], encoder=file.encoder, digest=file.digest, tile_um=file.tile_um)
    return Tiles(kind, file.shape[0], file.features)


def _stored_rows(stored: StoredScan, names: list[str], rows: Indices, wanted: slice) -> Floats:
    with stored:
        return np.hstack(stored.take(names, rows[wanted]))


def _load(
    places: Sequence[tuple[Path, bool, str]], device: DeviceChoice, precision: Precision | None
) -> dict[str, Embedder]:
    """A worker may have the package, and so the bundled encoders, in another folder."""
    embedders = []
    for folder, bundled, digest in places:
        stored = read_encoder(BUNDLED / "encoders" / folder.name if bundled else folder, bundled=bundled)
        if stored.digest != digest:
            raise ModelError("other_encoder", f"A worker has a different encoder {stored.name}: {stored.digest}.")
        embedders.append(Embedder(stored, device, precision))
    return {f"{each.digest}/{each.precision}/embedding": each for each in embedders}
