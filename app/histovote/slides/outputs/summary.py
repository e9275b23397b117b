"""The records of a scan: its settings, its tiles' answers, their areas and ratios, and its summary or failure."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from histovote.arrays import Flags, Floats, Indices
from histovote.errors import UsageError
from histovote.imaging.resample import check_mpp
from histovote.model.results import Identity
from histovote.model.scores import Scores
from histovote.model.verdicts import Judgement
from histovote.names import Device, FusionRule
from histovote.records import Record
from histovote.runtime.tables import take
from histovote.slides.identity import SlideFile
from histovote.slides.tissue import MIN_TISSUE
from histovote.slides.zones import MIN_TILES, Zone, parse_zone


@dataclass(frozen=True, eq=False)
class TileAnswers:
    """One row a tile. `answers[rows]` gives some of them."""

    probabilities: Floats
    labels: Indices
    """-1 for a rejected tile."""
    uncertain: Flags
    plausible: Flags
    """`[N,C]`: the classes that an uncertain tile may be of."""
    wrong_scale: Flags
    """Which tiles look more or less magnified than the model's."""
    reasons: NDArray[np.str_]
    """The code of why a tile is rejected or doubted. It is empty for most."""

    @classmethod
    def empty(cls, tiles: int, classes: int) -> Self:
        shape, no = (tiles, classes), np.zeros(tiles, bool)
        labels, reasons = np.full(tiles, -1), np.full(tiles, "")
        return cls(np.zeros(shape, np.float32), labels, no, np.ones(shape, bool), no.copy(), reasons)

    @classmethod
    def of(cls, scores: Scores, judged: Judgement) -> Self:
        return cls(
            judged.probabilities,
            np.where(judged.verdicts == "rejected", -1, judged.labels),
            judged.verdicts == "uncertain",
            np.ones(judged.probabilities.shape, bool) if judged.plausible is None else judged.plausible,
            np.zeros_like(scores.blank) if scores.wrong_scale is None else scores.wrong_scale & ~scores.blank,
            judged.reasons,
        )

    def __getitem__(self, rows: slice | Indices | Flags) -> Self:
        return take(self, rows)


class ClassArea(Record):
    tiles: int
    area_mm2: float
    """In the fine map, as every area is."""
    confident_mm2: float
    """The part of it that lies in confident tiles."""
    share: float
    """Of the classified area."""
    foci: int | None = None
    largest_focus_mm2: float | None = None
    largest_focus_diameter_mm: float | None = None


class Hotspot(Record):
    value: float
    x: int
    y: int
    """The field's centre, in QuPath's coordinates."""


class UncertainArea(Record):
    """The uncertain areas that have the same plausible classes."""

    classes: list[str]
    area_mm2: float


class Areas(Record):
    tiles: int
    area_mm2: float
    """What was scanned: the classified and the rejected."""
    classified_mm2: float = 0
    rejected_mm2: float = 0
    ink_mm2: float = 0
    """Pen marks, which are not scanned."""
    uncertain_share: float
    """Of the classified area."""
    rejected_share: float
    """Of the scanned area."""
    classes: dict[str, ClassArea]
    uncertain: list[UncertainArea] | None = None
    zones: dict[str, "Areas"] = {}  # noqa: RUF012 - pydantic copies a default
    hotspots: dict[str, Hotspot] = {}  # noqa: RUF012
    """By each ratio's name."""


def share(part: float, whole: float) -> float:
    return round(part / whole, 6) if whole else 0.0


_TUMOUR, _STROMA = re.compile(r"tumou?r|^tum$|carcinoma|cancer", re.I), re.compile(r"stroma|^str$", re.I)


class Ratio(Record):
    """The area of some classes, divided by that of others."""

    name: str
    numerator: list[str]
    denominator: list[str]
    zone: Zone | None = None
    """Only the areas in it count."""

    def cells(self, parts: Sequence[Areas], min_area: float | None) -> dict[str, object]:
        """The ratio and its range, by the ends of their columns' names, or a note of why there is none."""
        if missing := {*self.numerator, *self.denominator} - parts[0].classes.keys():
            return {"_note": f"the model has no class {min(missing)}"}
        if zone := self.zone:
            if any(zone.name not in part.zones for part in parts):
                return {"_note": f"{zone.name} was not measured: run the slide again, with a model that has {zone.of}"}
            parts = [part.zones[zone.name] for part in parts]
            if not any(part.area_mm2 for part in parts):
                return {"_note": f"no {zone.of} bed" if not zone.band else f"no tissue in {zone.name}"}
        # With next to no tumour, stroma is not the tumour's, and its share of the two is 1 whatever the tissue.
        tumour = [name for name in self.denominator if name not in self.numerator and _TUMOUR.search(name)]
        is_tumour_stroma = tumour and all(map(_STROMA.search, self.numerator))
        for names in [self.denominator, tumour] if is_tumour_stroma else [self.denominator]:
            found = [part.classes[name] for part in parts for name in set(names)]
            tiles, area = sum(each.tiles for each in found), round(sum(each.area_mm2 for each in found), 6)
            if not area or (tiles < MIN_TILES if min_area is None else area < min_area):
                least = f"{MIN_TILES} tiles" if min_area is None else f"{min_area:g} mm2"
                note = f"only {area:g} mm2 of {' + '.join(names)}, and the least is {least}"
                return {"_note": note if area else f"no {' or '.join(names)}"}
        if is_tumour_stroma and not zone and min_area is None:  # Scattered doubtful specks make no bed either.
            focus = max(each.area_mm2 if each.largest_focus_mm2 is None else each.largest_focus_mm2 for each in found)
            if max(focus, sum(each.confident_mm2 for each in found)) * tiles < MIN_TILES * area:
                return {"_note": f"no {' or '.join(tumour)} bed"}
        return dict(zip(("", "_low", "_high"), self.of(parts), strict=True))

    def of(self, parts: Sequence[Areas]) -> tuple[float | None, float | None, float | None]:
        """The ratio, and its lowest and highest if each uncertain tile were any one of its plausible classes.

        A value is None where the denominator would be 0.
        """
        classes = [(name, found) for part in parts for name, found in part.classes.items()]
        confident = [(self._counts(name), found.confident_mm2) for name, found in classes]
        uncertain = [
            ({self._counts(name) for name in each.classes}, each.area_mm2)
            for part in parts
            for each in _uncertain(part)
        ]

        def extremes(best: tuple[int, int], worst: tuple[int, int]) -> list[tuple[float, float]]:
            # Whether a tile should rather count on both sides or on neither depends on the ratio, so both are tried.
            orders = [best, (1, 1), (0, 0), worst], [best, (0, 0), (1, 1), worst]
            return [
                _totals(confident + [(min(options, key=order.index), area) for options, area in uncertain])
                for order in orders
            ]

        top, bottom = _totals([(self._counts(name), found.area_mm2) for name, found in classes])
        ends = [(top, bottom), *extremes((1, 0), (0, 1)), *extremes((0, 1), (1, 0))]
        values = [round(above / below, 6) for above, below in ends if below]
        unbounded = any(above and not below for above, below in ends)
        return (
            values[0] if bottom else None,
            min(values, default=None),
            None if unbounded else max(values, default=None),
        )

    def _counts(self, name: str) -> tuple[int, int]:
        return int(name in self.numerator), int(name in self.denominator)


class Measures(Record):
    """What a study needs of each slide's map, besides its areas and foci."""

    zones: list[Zone] = []  # noqa: RUF012 - pydantic copies a default
    hotspot: float | None = None
    """The field's diameter in µm, and below, the ratios whose hotspots are found."""
    ratios: list[Ratio] = []  # noqa: RUF012


def _totals(areas: Sequence[tuple[tuple[int, int], float]]) -> tuple[float, float]:
    return sum(counts[0] * area for counts, area in areas), sum(counts[1] * area for counts, area in areas)


def _uncertain(areas: Areas) -> list[UncertainArea]:
    """Where a summary doesn't list the plausible classes, every class is."""
    if areas.uncertain is not None:
        return areas.uncertain
    area = sum(found.area_mm2 - found.confident_mm2 for found in areas.classes.values())
    return [UncertainArea(classes=list(areas.classes), area_mm2=area)]


def parse_ratio(text: str, classes: Collection[str], zones: Sequence[Zone] = ()) -> Ratio:
    """Read `NAME=A/(A+B) in ZONE`. Only the classes are needed. ZONE is written out, or names one of `zones`."""
    # Matching whole names allows for classes such as "CD8+".
    known = "|".join(map(re.escape, sorted(classes, key=len, reverse=True)))
    side = rf"\s*\(?\s*((?:{known})(?:\s*\+\s*(?:{known}))*)\s*\)?\s*"
    if not (found := re.fullmatch(rf"(?:([^=]+)=)?{side}/{side}(?:\bin\s+(.+))?", text, re.IGNORECASE)):
        raise UsageError(
            "bad_ratio",
            f"Can't read the ratio {text!r}. Write it as NAME=A/(A+B), with the classes {', '.join(classes)}.",
        )
    spelling = {name.casefold(): name for name in classes}
    top, bottom = (
        [name if name in classes else spelling[name.casefold()] for name in re.findall(known, part, re.IGNORECASE)]
        for part in (found[2], found[3])
    )
    where = (found[4] or "").strip()
    zone = next((each for each in zones if each.name == where), None) or (parse_zone(where, classes) if where else None)
    name = (found[1] or "").strip() or f"{'_'.join(top)}_to_{'_'.join(bottom)}" + (f"_in_{zone.name}" if zone else "")
    return Ratio(name=name, numerator=top, denominator=bottom, zone=zone)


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

    @classmethod
    def checked(cls, mpp: float | None, tile_mpp: float, min_tissue: float = MIN_TISSUE, **more: Any) -> Self:
        """From a user's `mpp` and `min_tissue`."""
        if not 0 <= min_tissue <= 1:
            raise UsageError("bad_share", f"{min_tissue:g} is no share.", "min_tissue", "{} is a share from 0 to 1.")
        given = None if mpp is None else check_mpp(mpp)
        return cls(mpp=given, tile_mpp=tile_mpp, min_tissue=min_tissue, **more)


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
