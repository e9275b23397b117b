"""HDF5 files of features: writing ours, and reading TRIDENT's, STAMP's, CLAM's and any with only `features` too."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from histovote.arrays import Floats
from histovote.embedding.embedder import Embedder
from histovote.errors import HistovoteError, InputError
from histovote.files import replacing, writing
from histovote.imaging.files import FEATURE_SUFFIXES
from histovote.names import Precision
from histovote.records import Record
from histovote.slides.identity import SlideFile

PROVENANCE = "histovote"
MPP_AT_1X = 10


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
    keep_rejected: bool = True
    coords_um: bool = False


class Provenance(Record):
    """Kept in each of our files, so that a rerun knows what is finished."""

    slide: SlideFile
    settings: EmbedSettings


@dataclass(frozen=True)
class FeatureFile:
    """What a file says of its features. A field is None where it doesn't say."""

    path: Path
    shape: tuple[int, int]
    encoder: str | None
    digest: str | None
    tile_um: float | None
    """A tile's side in micrometres."""
    tile_side: float | None
    """The same in the unit of `coords`."""
    in_um: bool
    """Whether `coords` counts micrometres, and not the pixels of level 0."""
    size: tuple[int, int] | None
    """The width and height of level 0."""
    provenance: Provenance | None

    def features(self, rows: slice = slice(None)) -> Floats:
        with _opened(self.path) as file:
            features = np.asarray(_features(file)[rows], np.float32)
            if not np.isfinite(features).all():
                raise ValueError("some of its features are NaN or infinite")
        return features

    def coords(self) -> NDArray[Any] | None:
        """`[N,2]`: each tile's left and top."""
        with _opened(self.path) as file:
            if "coords" not in file:
                return None
            coords: NDArray[Any] = file["coords"][:]
            return coords * _old_stamp_scale(file) if self.in_um else coords


def is_features(path: Path) -> bool:
    return path.suffix.lower() in FEATURE_SUFFIXES


def read_features(path: Path) -> FeatureFile:
    """Read what a file says of itself, but not yet its features. Raises InputError."""
    with _opened(path) as file:
        features, coords = _features(file), file.get("coords")
        if coords is not None and coords.shape != (len(features), 2):
            raise ValueError(f"it has {len(features):,} rows of features, but coords of the shape {coords.shape}")
        about = {**file.attrs, **features.attrs, **(coords.attrs if coords is not None else {})}
        about = {key: value.decode() if isinstance(value, bytes) else value for key, value in about.items()}
        tile_um, side, in_um = _scale(file, about)
        return FeatureFile(
            path=path,
            shape=features.shape,
            encoder=about.get("encoder") or about.get("extractor"),
            digest=about.get("digest"),
            tile_um=float(tile_um) if tile_um else None,
            tile_side=float(side) if side else None,
            in_um=in_um,
            size=(int(about["level0_width"]), int(about["level0_height"])) if "level0_width" in about else None,
            provenance=Provenance.model_validate_json(about[PROVENANCE]) if PROVENANCE in about else None,
        )


def _scale(file: Any, about: dict[str, Any]) -> tuple[float | None, float | None, bool]:
    """A tile's side in micrometres and in the unit of `coords`, and whether that unit is the micrometre."""
    if about.get("unit") == "um" or ("tile_size_um" in about and "unit" not in about):  # STAMP
        side = about.get("tile_size_um") or about["tile_size"]
        return side, side, True
    if _old_stamp_scale(file) != 1:
        return 256, 256, True
    if "target_magnification" in about:  # TRIDENT
        size, target = about["patch_size"], about["target_magnification"]
        side = about.get("patch_size_level0") or size * about["level0_magnification"] / target
        return about.get("tile_size_um") or size * MPP_AT_1X / target, side, False
    return None, about["patch_size"] if about.get("patch_level") == 0 else _stride(file), False


def _old_stamp_scale(file: Any) -> float:
    """STAMP's first files state no unit. They count the pixels of tiles that have 224 of them to 256 µm."""
    is_old = "features" not in file and not {"unit", "tile_size_um"} & set(file.attrs) and _stride(file) == 224
    return 256 / 224 if is_old else 1


def _stride(file: Any) -> float | None:
    """The commonest step from a tile to its neighbour. CLAM starts a new grid for each piece of tissue."""
    if "coords" not in file:
        return None
    coords = np.unique(file["coords"][:].astype(float), axis=0)
    steps = np.abs(np.diff(coords, axis=0))
    sizes, counts = np.unique(steps[steps.min(1) == 0].max(1), return_counts=True)
    return float(sizes[counts.argmax()]) if len(sizes) else None


def _features(file: Any) -> Any:
    features = file.get("features", file.get("feats"))
    if not isinstance(features, h5py.Dataset):
        raise ValueError("it has no dataset called features or feats")
    if features.ndim != 2 or not features.shape[1] or features.dtype.kind not in "fiu":
        raise ValueError(f"its features are {features.dtype} {features.shape}, not a row of numbers for each tile")
    return features


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        # Through a Python file, a missing one has the usual message, and a network share needs no HDF5 locks.
        with path.open("rb") as stream, h5py.File(stream) as file:
            # A file may be an upload. HDF5 lets a dataset lie in any other file, or claim far more than it holds.
            for each in (file.get(name) for name in ("features", "feats", "coords")):
                if isinstance(each, h5py.Dataset) and (each.external or each.is_virtual):
                    raise ValueError("its data lie in another file")
                if isinstance(each, h5py.Dataset) and each.nbytes > 100 * path.stat().st_size:
                    raise ValueError("it holds too little for the shape that it states")
            yield file
    except (OSError, ValueError, TypeError, LookupError, AttributeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError("bad_features", f"{path} can't be read as a slide's features: {cause}.") from error


_CHUNK_BYTES = 2**18


@contextmanager
def feature_file(path: Path, embedder: Embedder, **about: str) -> Iterator[tuple[Any, Callable[[Floats], None]]]:
    """A file with an empty `features`, and a function that appends to it. It replaces `path` once it is whole."""
    with writing(path, HistovoteError), replacing(path) as new, _QuietFile(new, "w+") as stream:

        def append(rows: Floats) -> None:
            features.resize(len(features) + len(rows), axis=0)
            features[len(features) - len(rows) :] = rows
            stream.check()

        # Through a Python file, a network share needs no HDF5 locks.
        with h5py.File(stream, "w") as file:
            width = embedder.embedding_size
            chunks = max(1, _CHUNK_BYTES // (4 * width)), width
            features = file.create_dataset("features", (0, width), np.float32, maxshape=(None, width), chunks=chunks)
            features.attrs.update(encoder=embedder.name, digest=embedder.digest, precision=embedder.precision, **about)
            yield file, append
        stream.check()


class _QuietFile(io.FileIO):
    """Keeps an error, such as a full disk, from HDF5, which then couldn't close the file and would crash at exit."""

    _error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            while rest and not self._error:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self._error = error
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._error = self._error or error
            return 0

    def check(self) -> None:
        if self._error:
            raise self._error
