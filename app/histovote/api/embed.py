"""`histovote.embed`"""

import os
from collections.abc import Iterable, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np

from histovote import load_encoder
from histovote.api.scan import Places, only, paths_in
from histovote.arrays import Floats
from histovote.embedding.embedder import Embedder
from histovote.embedding.feature_files import feature_file, read_features
from histovote.embedding.slides import SlideEmbedding, embed_slides
from histovote.errors import HistovoteError, InputError, UsageError, spelled
from histovote.files import writing
from histovote.imaging.decode import Source, read_header
from histovote.imaging.files import SCANNER_SUFFIXES, find_images
from histovote.names import DEFAULT_ENCODER, DeviceChoice, Precision
from histovote.progress import Advance, Progress, ignore
from histovote.runtime.streams import source_name
from histovote.slides.readers.find import StrPath, find_slides, is_slide

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class TileEmbeddings:
    """A row for each image that could be used. NumPy and scikit-learn take it as its `features`."""

    shape: tuple[int, int]
    paths: list[str | None] = field(repr=False)
    failures: list[tuple[str, InputError]] = field(repr=False)
    _source: Floats | Path = field(repr=False)

    @cached_property
    def features(self) -> Floats:
        return read_features(self._source).features() if isinstance(self._source, Path) else self._source

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.features, dtype, copy=copy)

    def __len__(self) -> int:
        return self.shape[0]

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.features, pd.Index(self.paths, name="path"))


def embed_tiles(
    embedder: Embedder, images: Sequence[Source], out: Path | None, progress: Advance = ignore
) -> TileEmbeddings:
    """Write `features` and `paths`, in order. An unusable image gets no row, and if all are so, `out` stays.

    With no `out` such an image raises InputError, so that the rows are those of the caller's list.
    """
    if out is None:
        features = embedder.embed(images)
        return TileEmbeddings(features.shape, [*map(source_name, images)], [], features)
    paths: list[str | None] = []
    failures: list[tuple[str, InputError]] = []
    with writing(out, HistovoteError):
        out.parent.mkdir(parents=True, exist_ok=True)
    with feature_file(out, embedder) as (file, append), closing(embedder.stream(images)) as outcomes:
        for outcome in outcomes:
            failures += [(name or f"image {number}", error) for number, (name, error) in sorted(outcome.errors.items())]
            if outcome.numbers:
                append(outcome.rows)
                paths += [source_name(images[number]) for number in outcome.numbers]
            progress(len(outcome.numbers) + len(outcome.errors))
        if failures and not paths:
            name, error = failures[0]
            raise InputError(error.code, f"No image could be embedded. {name}: {error.message}")
        file.create_dataset("paths", data=[path or "" for path in paths], dtype=h5py.string_dtype())
    return TileEmbeddings((len(paths), embedder.embedding_size), paths, failures, out)


_LARGEST_USUAL_TILE, _SMALLEST_USUAL_SLIDE = 512, 1024
_SAMPLE = 10


def embed(
    data: "Places | Source | Iterable[Source]",
    encoder: str = DEFAULT_ENCODER,
    *,
    out: StrPath | None = None,
    precision: Precision | None = None,
    device: DeviceChoice = "auto",
    registry: StrPath | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> TileEmbeddings | SlideEmbedding | list[SlideEmbedding]:
    """The embeddings of tiles, or of the tissue in slides, as `histovote embed` gives them. Only `out` is written to.

    A `.h5` file as `out` means tiles, and a folder slides. With no `out`, slides are told by their format or size, or
    by any of `options`, which are those of `embed_slides`. One slide gives its result, and several give a list.
    """
    given = _listed(data)
    paths = [Path(each) for each in given if isinstance(each, str | os.PathLike)]
    if out is None:
        as_slides = bool(options) or _are_slides(paths)
    elif as_slides := Path(out).suffix.lower() not in (".h5", ".hdf5") or Path(out).is_dir():
        _refuse_tiles(paths, len(given))
    else:
        _refuse_slides(paths, out, options.keys() - {"force", "report"})
    if as_slides:
        options |= {"encoder": encoder, "registry": registry, "device": device, "precision": precision}
        results = embed_slides(given, out, progress=progress, **options)
        return only(data, results) or results
    images = [image for each in given for image in _images_in(each)]
    with (
        nullcontext(progress) if progress else Progress() as shown,
        load_encoder(encoder, registry, device, precision) as embedder,
    ):
        advance = shown.step(f"{embedder.name} on {embedder.device}, {embedder.precision}", len(images), "images")
        return embed_tiles(embedder, images, None if out is None else Path(out), advance)


def _listed(data: Any) -> list[Any]:
    if hasattr(data, "columns"):
        return paths_in(data)
    is_one = isinstance(data, str | bytes) or (isinstance(data, np.ndarray) and data.ndim in (2, 3))
    return [data] if is_one or not isinstance(data, Iterable) else list(data)


def _images_in(source: Any) -> list[Any]:
    if not isinstance(source, str | os.PathLike) or not os.path.isdir(source):  # noqa: PTH112 - never raises
        return [source]
    if not (found := find_images(Path(source))):
        raise InputError("no_images", f"There are no images under {source}.")
    return found


def _are_slides(paths: list[Path]) -> bool:
    try:
        found = [path for path in find_slides(paths[:_SAMPLE])[:_SAMPLE] if is_slide(path)]
        return any(path.suffix.lower() in SCANNER_SUFFIXES or _side(path) > _SMALLEST_USUAL_SLIDE for path in found)
    except InputError as error:
        return error.code == "too_large"


def _side(path: Path) -> int:
    return max(read_header(path).size)


def _refuse_slides(paths: list[Path], out: StrPath, options: set[str]) -> None:
    advice = "For slides, give a folder as {}."
    for path in paths:
        if path.suffix.lower() in SCANNER_SUFFIXES:
            raise UsageError("bad_out", f"{path} is a slide, and {out} would be a file of tiles.", "out", advice)
    if options:
        cause = f"{spelled(min(options))} is for slides, and {out} would be a file of tiles."
        raise UsageError("bad_out", cause, "out", advice)


def _refuse_tiles(paths: list[Path], count: int) -> None:
    """Say once that these are tiles, which would otherwise each fail as a slide."""
    advice = "To embed tiles, give a file as {}, such as tiles.h5."
    if len(paths) < count:
        raise UsageError("bad_out", "Images in memory are embedded as tiles.", "out", advice)
    try:
        images = [path for path in find_slides(paths)[:_SAMPLE] if path.suffix.lower() not in SCANNER_SUFFIXES]
    except InputError as error:
        raise InputError(error.code, error.message, "out", advice) from error
    with suppress(InputError):  # A slide may be no image to that reader.
        if len(images) > 1 and all(_side(path) <= _LARGEST_USUAL_TILE for path in images):
            raise UsageError("bad_out", f"{images[0]} is a tile, not a slide.", "out", advice)
