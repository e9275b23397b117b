"""Ratios between the areas of classes, such as the tumour-stroma ratio."""

import re
from collections.abc import Collection, Sequence

from histovote.errors import UsageError
from histovote.records import Record
from histovote.slides.outputs.areas import Areas, UncertainArea
from histovote.slides.zones import MIN_TILES, Zone, parse_zone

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
