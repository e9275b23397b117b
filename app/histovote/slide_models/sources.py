"""Where a slide's features come from: a file of them, or a stored scan that encoders fill from the slide's pixels."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np

from histovote.arrays import Floats, Indices
from histovote.embedding.embedder import Embedder
from histovote.embedding.feature_files import read_features
from histovote.embedding.slides import TILE_MPP, Encoders
from histovote.errors import InputError, UsageError
from histovote.imaging.files import FEATURE_SUFFIXES, find_files
from histovote.imaging.resample import check_mpp
from histovote.model.card import FeatureKind, SlideCard
from histovote.model.slide_model import Bag
from histovote.names import DeviceChoice
from histovote.progress import Progress
from histovote.registry.disk import ENCODERS_IN_VERSION
from histovote.registry.encoder import StoredEncoder, read_encoder
from histovote.slides.annotations import read_areas
from histovote.slides.cluster import load_once
from histovote.slides.outputs.summary import ScanSettings
from histovote.slides.readers.find import StrPath, find_slides, is_slide, stem
from histovote.slides.scan import ScanTask, scan_slide
from histovote.slides.stored_scan import StoredScan
from histovote.slides.tiling import centres, inside
from histovote.slides.tissue import check_min_tissue


def is_features(path: Path) -> bool:
    return path.suffix.lower() in FEATURE_SUFFIXES


def refuse_tile_options(model: object, options: Mapping[str, object]) -> None:
    """Those for tiles' classes and areas."""
    if option := next((name for name, value in options.items() if value), None):
        raise UsageError("slide_model", f"{model} is a slide model.", option.removesuffix("s"), "Leave out {}.")


def find_inputs(places: StrPath | Iterable[StrPath]) -> list[Path]:
    """Slides and feature files. In a folder, an HDF5 file stands for a slide or a .pt file of the same name."""
    found: list[Path] = []
    for place in map(Path, [places] if isinstance(places, str | os.PathLike) else places):
        paths = find_files(place, lambda path: is_features(path) or is_slide(path)) if place.is_dir() else []
        files = {path for path in paths if is_features(path) and path.suffix.lower() != ".pt"}
        taken = {stem(path) for path in files}
        found += [path for path in paths if path in files or stem(path) not in taken] or [place]
    return find_slides(found)


@dataclass(frozen=True, eq=False)
class Tiles:
    """A slide's tiles, less those that were rejected. It can be sent from a Dask worker."""

    kind: FeatureKind
    bag: Bag
    stored: StoredScan | None = None
    rows: Indices | None = None
    """Which of the stored scan's tiles they are."""


@dataclass(frozen=True, eq=False)
class Reader:
    """Gives the features of a slide or a feature file. With no encoders, it takes only the latter."""

    encoders: Sequence[StoredEncoder]
    tile_um: float | None = None
    device: DeviceChoice = "auto"

    @classmethod
    def of(cls, folder: Path, card: SlideCard, device: DeviceChoice) -> "Reader":
        encoders = [read_encoder(folder / ENCODERS_IN_VERSION / each.name) for each in card.encoders]
        return cls(encoders, card.features.tile_um, device)

    @property
    def kind(self) -> FeatureKind:
        """Of what the encoders give, side by side."""
        return FeatureKind(
            width=sum(each.record.embedding_size for each in self.encoders),
            encoder="+".join(each.name for each in self.encoders),
            digest="+".join(each.digest for each in self.encoders),
            tile_um=self.tile_um or TILE_MPP * self.tile_size,
        )

    @property
    def tile_size(self) -> int:
        return max((each.record.input_size for each in self.encoders), default=1)

    def settings(self, mpp: float | None, min_tissue: float) -> ScanSettings:
        tile_mpp = self.tile_um / self.tile_size if self.tile_um else TILE_MPP
        given = None if mpp is None else check_mpp(mpp)
        return ScanSettings(mpp=given, tile_mpp=tile_mpp, min_tissue=check_min_tissue(min_tissue))

    def loader(self, on_cluster: bool = False) -> Callable[[], Encoders]:
        """Loads the encoders when they are first needed, once for a run or once on each worker."""
        places = tuple((each.folder, each.bundled, each.digest) for each in self.encoders)
        return partial(partial(load_once, _load) if on_cluster else cache(_load), places, self.device)

    def read(
        self,
        load: Callable[[], Encoders],
        task: ScanTask,
        progress: Progress,
        background: bool = False,
        within: Path | None = None,
    ) -> Tiles:
        """`within` is a file of annotations, outside which tiles are scanned but not used."""
        if is_features(task.scene.path):
            if task.region or within:
                raise InputError("bad_region", "Annotations apply to slides, and not to files of features.")
            return read_file(task.scene.path)
        with scan_slide(task, encoders := load(), progress, background) as stored:
            assert stored.layout
            *names, rejected = encoders.needs
            area = read_areas(within, stored.layout.geometry.origin).area if within else None
            wanted = inside(area, centres(stored.boxes))
            rows = np.flatnonzero(wanted & ~stored.read([rejected])[rejected] if wanted.any() else wanted)
        if not len(rows):
            raise InputError("no_tissue", "It has no tile of tissue that is in focus and stained like H&E.")
        return Tiles(self.kind, Bag([(len(rows), partial(_stored_rows, stored, names, rows))]), stored, rows)


def read_file(path: Path) -> Tiles:
    if not (file := read_features(path)).shape[0]:
        raise InputError("no_tissue", "It has no tiles.")
    kind = FeatureKind(width=file.shape[1], encoder=file.encoder, digest=file.digest, tile_um=file.tile_um)
    return Tiles(kind, Bag([(file.shape[0], file.features)]))


def _stored_rows(stored: StoredScan, names: list[str], rows: Indices, wanted: slice) -> Floats:
    first, last = (rows := rows[wanted])[[0, -1]].tolist()
    with stored:
        return np.hstack([each[rows - first] for each in stored.read(names, first, last + 1).values()])


def _load(places: Sequence[tuple[Path, bool, str]], device: DeviceChoice) -> Encoders:
    """The digests keep a worker from reusing encoders that have since been replaced."""
    if not places:
        raise InputError(
            "no_encoder",
            "This model was trained on feature files whose encoder it doesn't have, so it can't read a slide's pixels. "
            "Give it feature files from the same tool and settings.",
        )
    return Encoders([Embedder(read_encoder(folder, bundled=bundled), device) for folder, bundled, _ in places])
