"""`histovote.scan`"""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import tifffile

from histovote.arrays import Pixels
from histovote.data.tables import read_table
from histovote.errors import UsageError
from histovote.imaging.decode import read_image
from histovote.imaging.resample import given_mpp
from histovote.model.model import Model
from histovote.model.slide_model import SlideModel
from histovote.names import DEFAULT_MODEL
from histovote.registry import Registry
from histovote.slides import Cohort, SlideResult, scan_slides
from histovote.slides.cohort.tables import HEADINGS
from histovote.slides.readers.find import StrPath

if TYPE_CHECKING:
    import pandas as pd

    from histovote.api.arguments import AnyModel

Places: TypeAlias = "StrPath | Iterable[StrPath] | pd.DataFrame"


def scan(
    slides: "Places | Pixels", model: "AnyModel" = DEFAULT_MODEL, *, out: StrPath | None = None, **options: Any
) -> SlideResult | Cohort:
    """Classify the tissue of slides, as `histovote slide` does. Files are written only to `out`.

    One file, or one RGB array with its `mpp`, gives its result or raises its error. A folder, a list, a data frame with
    a column of paths or a file of several scenes gives a list of results. A slide model also takes feature files, and
    its results' `summary` is its answer. `options` are `mpp`, `tile_mpp`, `min_tissue`, `region`, `fusion`, `cascade`,
    `patients`, `ratios`, `min_ratio_area`, `zones`, `hotspot`, `keep_features`, `force`, `progress`, `scheduler`,
    `device` and `registry`.
    """
    with _as_paths(slides) as places:
        named = model if isinstance(model, str | Model | SlideModel) else model.model
        options = {"progress": True} | options | {"mpp": given_mpp(slides, options.get("mpp"))}
        if isinstance(named, str) and (version := Registry(options.get("registry")).resolve(named)).is_slide_model:
            named = version.open_slide_model()
        if isinstance(named, SlideModel):
            from histovote.slide_models.answers import answer_slides

            results = answer_slides(places, out, named, **options)
        else:
            results = scan_slides(places, out, model=named, **options)
        return only(places, results) or results


def paths_in(table: "pd.DataFrame") -> list[str]:
    """A data frame's column of paths, or else of slides."""
    return [row["path"] for _, row in read_table(table, {"path": ("path", *HEADINGS["slide"])}, ["path"]).records()]


def only(places: object, results: list[Any]) -> Any:
    """The result of a caller who named one file, or else None."""
    if not isinstance(places, str | os.PathLike) or os.path.isdir(places) or len(results) > 1:  # noqa: PTH112
        return None
    if results[0].error:
        raise results[0].error
    return results[0]


@contextmanager
def _as_paths(slides: Any) -> Iterator[Any]:
    if not isinstance(slides, np.ndarray) or slides.ndim == 1:
        yield paths_in(slides) if hasattr(slides, "columns") else slides
        return
    if slides.ndim != 3:
        raise UsageError("bad_pixels", f"A slide's array has the shape [H,W,3], not {list(slides.shape)}.")
    with tempfile.TemporaryDirectory(prefix="histovote-") as scratch:
        tifffile.imwrite(path := Path(scratch, "array.tif"), read_image(slides, slides.size).pixels, tile=(256, 256))
        yield path
