"""What scanning returns: each slide's result, and the cohort's, as data frames, arrays and pictures."""

import base64
import html
import io
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from PIL import Image

from histovote.arrays import Floats
from histovote.errors import InputError, UsageError
from histovote.safe_paths import valid_utf8
from histovote.slides.annotations import read_areas
from histovote.slides.cohort.tables import Study, Tables, make_tables
from histovote.slides.identity import SlideFile
from histovote.slides.outputs.results import Results
from histovote.slides.outputs.summary import SlideFailure, Summary
from histovote.slides.stored_scan import StoredScan

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class SlideResult:
    path: Path
    name: str
    """What its files in the output folder start with."""
    status: Literal["scanned", "skipped", "failed"]
    summary: Summary | None = field(default=None, repr=False)
    error: InputError | None = None
    scene: int | None = None
    """Its number, where the slide has several."""
    stored: StoredScan | None = field(default=None, repr=False, compare=False)
    region: Path | None = field(default=None, repr=False)
    """Its file of annotations."""

    @cached_property
    def tiles(self) -> "pd.DataFrame":
        """A row for each tile, in the columns of `NAME.tiles.csv`."""
        import pandas as pd

        results = self._results()
        answers, classes, rejected = results.answers, results.finished.classes, results.answers.labels < 0
        boxes = results.boxes + np.array([*results.layout.geometry.origin, 0, 0])
        probabilities = np.where(rejected[:, None], np.nan, answers.probabilities)
        return pd.DataFrame(
            dict(zip(("minx", "miny", "width", "height"), boxes.T, strict=True))
            | {f"prob_{name}": column for name, column in zip(classes, probabilities.T, strict=True)}
            | {"label": np.array([*classes, None], object)[answers.labels]}
            | {"verdict": np.select([rejected, answers.uncertain], ["rejected", "uncertain"], "confident")}
        )

    @cached_property
    def features(self) -> Floats:
        """`[N,D]`, with a row for each of `tiles`: the features of the model's networks, side by side."""
        with (results := self._results()).stored:
            return results.features()

    def map(self) -> Image.Image:
        """The picture of `NAME.map.png`."""
        with (results := self._results(self.region)).stored:
            return results.map(self.name)

    def to_anndata(self) -> Any:
        """For scanpy and LazySlide: `X` is `features`, `obs` is `tiles`, and `obsm["spatial"]` holds their centres."""
        try:
            import anndata
        except ImportError as error:
            raise UsageError("no_anndata", 'This needs the `anndata` extra: pip install ".[anndata]".') from error
        tiles = self.tiles
        assert self.summary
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
        geometry = summary.geometry
        if self.status == "skipped":
            return "; ".join([f"{self.name}: finished earlier", *summary.warnings])
        if summary.tiles:
            largest = sorted(summary.classes.items(), key=lambda item: -item[1].share)[:3]
            shares = ", ".join(f"{name} {found.share:.0%}" for name, found in largest if found.tiles)
            shares = f"{shares} ({summary.uncertain_share:.0%} uncertain)" if shares else "none classified"
            line = (
                f"{summary.tiles:,} tiles, {summary.area_mm2:,.2f} mm2: {shares}; rejected {summary.rejected_share:.0%}"
            )
        else:
            small = any(side < tile for side, tile in zip(geometry.size, geometry.tile, strict=True))
            line = "smaller than one tile" if small else "no tissue"
        notes = {
            f"pen ink {summary.ink_mm2:,.2f} mm2": summary.ink_mm2,
            f"faded, so contrast was raised {summary.contrast_gain:.1f} times": summary.contrast_gain > 1,
            "read without the pyramid levels that don't match the full-size image": geometry.mismatched_levels,
        }
        return "; ".join([f"{self.name}: {line}", *filter(notes.get, notes), *summary.warnings])

    def _repr_html_(self) -> str:
        try:
            self.map().save(picture := io.BytesIO(), "JPEG", quality=85)
        except InputError:
            return f"<p>{html.escape(str(self))}</p>"
        source = f"data:image/jpeg;base64,{base64.b64encode(picture.getvalue()).decode()}"
        return f'<p>{html.escape(str(self))}</p><img src="{source}" alt="The map of classes" style="max-width:100%">'

    def _results(self, region: Path | None = None) -> Results:
        if not (self.summary and self.stored):
            raise self.error or ValueError("The result has no scan.")
        annotated = read_areas(region, self.summary.geometry.origin) if region else None
        with self.stored:
            return Results(self.stored, self.summary.model, self.summary.settings, annotated)


class Cohort(list[SlideResult]):
    """A result for each slide of a run. Its data frames have the columns of an output folder's tables."""

    def __init__(self, results: Iterable[SlideResult], study: Study) -> None:
        super().__init__(results)
        self.study = study

    def to_frame(self, by: Literal["slide", "annotation", "patient"] = "slide") -> "pd.DataFrame":
        tables = self._tables()
        return {"slide": tables.slides, "annotation": tables.annotations, "patient": tables.patients}[by].to_frame()

    def _tables(self) -> Tables:
        summaries = {each.name: each.summary for each in self if each.summary}
        return make_tables(summaries, {each.name: each.failure for each in self if each.error}, self.study)

    def _repr_html_(self) -> str:
        return str(self.to_frame().to_html(max_rows=60, na_rep=""))
