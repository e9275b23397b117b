"""What scanning returns: each slide's result, and the cohort's, as data frames, arrays and pictures."""

import base64
import html
import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

from PIL import Image

from histovote.arrays import Floats
from histovote.errors import InputError, UsageError
from histovote.safe_paths import valid_utf8
from histovote.slides.cohort.tables import MakeTables, Study
from histovote.slides.identity import SlideFile
from histovote.slides.outputs.summary import SlideFailure, Summary
from histovote.slides.stored_scan import StoredScan

if TYPE_CHECKING:
    import pandas as pd


class Details(Protocol):
    """All that a model of either kind says of a slide."""

    @property
    def stored(self) -> StoredScan: ...
    @property
    def summary(self) -> Any: ...
    def columns(self) -> dict[str, Any]: ...
    def features(self) -> Floats: ...
    def map(self, title: str) -> Image.Image: ...
    def write(self, out: Path, name: str) -> Any: ...


@dataclass(frozen=True)
class SlideResult:
    path: Path
    name: str
    """What its files in the output folder start with."""
    status: Literal["scanned", "skipped", "failed"]
    summary: Summary | Any = field(default=None, repr=False)
    """None if it failed. A slide model's is its answer."""
    error: InputError | None = None
    scene: int | None = None
    """Its number, where the slide has several."""
    stored: StoredScan | None = field(default=None, repr=False, compare=False)
    _reopen: Callable[[], Details] | None = field(default=None, repr=False, compare=False)

    @cached_property
    def tiles(self) -> "pd.DataFrame":
        """A row for each tile, in the columns of `NAME.tiles.csv`."""
        import pandas as pd

        with self.details() as details:
            return pd.DataFrame(details.columns())

    @cached_property
    def features(self) -> Floats:
        """`[N,D]`, with a row for each of `tiles`: the features of the model's networks, side by side."""
        with self.details() as details:
            return details.features()

    def map(self) -> Image.Image:
        """The picture of `NAME.map.png`."""
        with self.details() as details:
            return details.map(self.name)

    def to_anndata(self) -> Any:
        """For scanpy and LazySlide: `X` is `features`, `obs` is `tiles`, and `obsm["spatial"]` holds their centres."""
        try:
            import anndata
        except ImportError as error:
            raise UsageError("no_anndata", 'This needs the `anndata` extra: pip install ".[anndata]".') from error
        if not {"minx", "label"} <= set(tiles := self.tiles):
            raise UsageError("slide_model", "Only a scan by a model for tiles converts to AnnData.")
        centres = tiles[["minx", "miny"]].to_numpy() + tiles[["width", "height"]].to_numpy() / 2
        about = {"slide": self.name, "mpp": self.summary.geometry.mpp[0], "summary": self.summary.model_dump_json()}
        obs = tiles.astype({"label": "category", "verdict": "category"}).rename(index=str)
        return anndata.AnnData(self.features, obs, obsm={"spatial": centres}, uns=about)

    @property
    def failure(self) -> SlideFailure:
        assert self.error
        file = SlideFile(path=valid_utf8(self.path), scene=self.scene)
        return SlideFailure(slide=file, code=self.error.code, message=valid_utf8(self.error.message))

    def __str__(self) -> str:
        if (summary := self.summary) is None:
            return f"{self.path}{f', scene {self.scene}' if self.scene else ''}: {self.error}"
        line = "finished earlier" if self.status == "skipped" and isinstance(summary, Summary) else summary
        return "; ".join([f"{self.name}: {line}", *summary.warnings])

    def _repr_html_(self) -> str:
        try:
            self.map().save(picture := io.BytesIO(), "JPEG", quality=85)
        except InputError:
            return f"<p>{html.escape(str(self))}</p>"
        source = f"data:image/jpeg;base64,{base64.b64encode(picture.getvalue()).decode()}"
        return f'<p>{html.escape(str(self))}</p><img src="{source}" alt="The map of classes" style="max-width:100%">'

    @contextmanager
    def details(self) -> Iterator[Details]:
        if not self._reopen:
            raise self.error or ValueError("The result has no scan.")
        with (details := self._reopen()).stored:
            yield details


class Cohort(list[SlideResult]):
    """A result for each slide of a run. Its data frames have the columns of an output folder's tables."""

    def __init__(self, results: Iterable[SlideResult], study: Study, tabulate: MakeTables) -> None:
        super().__init__(results)
        self.study, self._tabulate = study, tabulate

    def to_frame(self, by: Literal["slide", "annotation", "patient"] = "slide") -> "pd.DataFrame":
        summaries = {each.name: each.summary for each in self if each.summary}
        tables = self._tabulate(summaries, {each.name: each.failure for each in self if each.error}, self.study)
        return {"slide": tables.slides, "annotation": tables.annotations, "patient": tables.patients}[by].to_frame()

    def _repr_html_(self) -> str:
        return str(self.to_frame().to_html(max_rows=60, na_rep=""))
