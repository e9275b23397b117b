"""The records in an output folder: a scan's settings, and its summary or why it failed."""

from typing import Literal, Self

from histovote.model.results import Identity
from histovote.names import Device, FusionRule
from histovote.records import Record
from histovote.slides.cohort.ratios import Measures
from histovote.slides.identity import SlideFile
from histovote.slides.outputs.areas import Areas
from histovote.slides.readers.slide import Slide

WRONG_MPP = "most tiles look more or less magnified than the model's: check the mpp"


class ScanSettings(Record):
    """All that decides a slide's result, apart from the slide and the model."""

    mpp: float | None
    tile_mpp: float
    fusion: FusionRule | None = None
    """None for bare encoders."""
    cascade: bool = False
    min_tissue: float
    region_sha256: str | None = None
    measures: Measures = Measures()


class Geometry(Record):
    size: tuple[int, int]
    origin: tuple[int, int]
    """The CSV's coordinates less this are the GeoJSON's."""
    mpp: tuple[float, float]
    tile: tuple[int, int]
    """A tile's width and height in level 0."""
    downsample: float
    """That of the pyramid level that tiles were read from."""
    mismatched_levels: int = 0
    """How many of the file's levels were not used, since they show something that level 0 doesn't."""

    @classmethod
    def of(cls, slide: Slide, tile_size: int, tile_mpp: float) -> Self:
        return cls(
            size=slide.size,
            origin=slide.origin,
            mpp=slide.mpp,
            tile=slide.field(tile_size, tile_mpp),
            downsample=slide.level_for(tile_mpp).downsample,
            mismatched_levels=slide.mismatched_levels,
        )


class Summary(Areas):
    """`NAME.summary.json`. It is written last, so the files that it lists are whole."""

    annotations: dict[str, Areas] = {}  # noqa: RUF012 - pydantic copies a default
    """The same areas for each named annotation of the region."""
    map: Literal["fine", "tiles"] = "tiles"
    """With no class maps to go by, the map has the outlines of the tiles."""
    contrast_gain: float = 1
    """Over 1 where the slide was faded, and its contrast was restored."""
    wrong_scale: bool = False
    """Whether most tiles look more or less magnified than the model's, which suggests a wrong mpp."""
    warning: str | None = None
    """Why the slide as a whole is unlike the model's tissue, or unlike H&E. No tile is then confident."""
    slide: SlideFile
    model: Identity
    settings: ScanSettings
    device: Device
    geometry: Geometry
    files: dict[str, str]
    """Each file's SHA-256."""

    @property
    def warnings(self) -> list[str]:
        return [text for text in (self.warning, self.wrong_scale and WRONG_MPP) if text]

    def __str__(self) -> str:
        geometry = self.geometry
        if self.tiles:
            largest = sorted(self.classes.items(), key=lambda item: -item[1].share)[:3]
            shares = ", ".join(f"{name} {found.share:.0%}" for name, found in largest if found.tiles)
            shares = f"{shares} ({self.uncertain_share:.0%} uncertain)" if shares else "none classified"
            line = f"{self.tiles:,} tiles, {self.area_mm2:,.2f} mm2: {shares}; rejected {self.rejected_share:.0%}"
        else:
            small = any(side < tile for side, tile in zip(geometry.size, geometry.tile, strict=True))
            line = "smaller than one tile" if small else "no tissue"
        notes = {
            f"pen ink {self.ink_mm2:,.2f} mm2": self.ink_mm2,
            f"faded, so contrast was raised {self.contrast_gain:.1f} times": self.contrast_gain > 1,
            "read without the pyramid levels that don't match the full-size image": geometry.mismatched_levels,
        }
        return "; ".join([line, *filter(notes.get, notes)])


class SlideFailure(Record):
    """`NAME.error.json`. It is there for as long as the last try at the slide is one that failed."""

    slide: SlideFile
    code: str
    message: str
