"""What a study asks of a cohort: which patient each slide is from, and ratios between classes."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PurePosixPath
from unicodedata import normalize

from histovote.data.tables import GROUP_HEADINGS, MISSING, read_table
from histovote.errors import InputError, UsageError
from histovote.records import Record
from histovote.slides.outputs.areas import Areas, UncertainArea
from histovote.slides.readers.find import stem

_HEADINGS = {
    "slide": ("slide", "slide(id|name|file|filename|path)", "file(name|path)?", "path", "(image|wsi)(id|name|path)?"),
    # In this table a "group" is more likely an arm of the study.
    "patient": tuple(heading for heading in GROUP_HEADINGS if not heading.startswith("group")),
}


class Ratio(Record):
    """The area of some classes, divided by that of others."""

    name: str
    numerator: list[str]
    denominator: list[str]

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


def _totals(areas: Sequence[tuple[tuple[int, int], float]]) -> tuple[float, float]:
    return sum(counts[0] * area for counts, area in areas), sum(counts[1] * area for counts, area in areas)


def _uncertain(areas: Areas) -> list[UncertainArea]:
    """Where a summary doesn't list the plausible classes, every class is."""
    if areas.uncertain is not None:
        return areas.uncertain
    area = sum(found.area_mm2 - found.confident_mm2 for found in areas.classes.values())
    return [UncertainArea(classes=list(areas.classes), area_mm2=area)]


def parse_ratio(text: str, classes: Collection[str]) -> Ratio:
    """Read `NAME=A/(A+B)`. The name and the brackets may be left out."""
    # Matching whole names allows for classes such as "CD8+".
    known = "|".join(map(re.escape, sorted(classes, key=len, reverse=True)))
    side = rf"\s*\(?\s*((?:{known})(?:\s*\+\s*(?:{known}))*)\s*\)?\s*"
    if not (found := re.fullmatch(rf"(?:([^=]+)=)?{side}/{side}", text, re.IGNORECASE)):
        raise UsageError(
            "bad_ratio",
            f"Can't read the ratio {text!r}. Write it as NAME=A/(A+B), with the classes {', '.join(classes)}.",
        )
    spelling = {name.casefold(): name for name in classes}
    top, bottom = (
        [name if name in classes else spelling[name.casefold()] for name in re.findall(known, part, re.IGNORECASE)]
        for part in (found[2], found[3])
    )
    name = (found[1] or "").strip() or f"{'_'.join(top)}_to_{'_'.join(bottom)}"
    return Ratio(name=name, numerator=top, denominator=bottom)


class Study(Record):
    """`cohort.study.json`, which keeps these for later runs into the same folder."""

    patients: dict[str, str] = {}  # noqa: RUF012 - pydantic copies a default
    """By each slide's name or path, as the user's table gives it."""
    ratios: list[Ratio] = []  # noqa: RUF012


def read_patients(file: Path) -> dict[str, str]:
    table = read_table(file, _HEADINGS, list(_HEADINGS))
    patients: dict[str, str] = {}
    spellings: dict[str, str] = {}
    for number, row in table.records():
        slide, patient = row["slide"], normalize("NFKC", row["patient"])
        for column, value in row.items():
            if not value or value.upper() in MISSING:
                raise table.error(number, f"the {column} is missing. Fill it in, or delete the line.")
        if (first := spellings.setdefault(patient.casefold(), patient)) != patient:
            raise table.error(number, f"{patient!r} and {first!r} differ only in case. Spell one patient one way.")
        if patients.setdefault(slide, patient) != patient:
            raise table.error(number, f"an earlier line gives {slide} to the patient {patients[slide]}.")
    if not patients:
        raise InputError("bad_csv", f"{file} lists no slides.")
    return patients


def match_slides(entries: Collection[str], paths: Mapping[str, str]) -> dict[str, list[str]]:
    """The results that each entry of a patient table means. `paths` gives each result's slide, by its name.

    An entry is a result's name, a file's name with or without its suffix, or a path. Among slides of one name, those
    whose folders agree best with the entry's are meant.
    """
    by_key = defaultdict(list)
    for name, path in paths.items():
        for key in {_parts(each)[0] for each in (name, path, Path(path).stem, stem(Path(path)))}:
            by_key[key].append(name)

    def match(entry: str) -> list[str]:
        key, *folders = _parts(entry)
        agreement = {name: _common(folders, _parts(paths[name])[1:]) for name in by_key.get(key, ())}
        return [name for name, count in agreement.items() if count == max(agreement.values())]

    return {entry: match(entry) for entry in entries}


def assign_patients(patients: Mapping[str, str], paths: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """Each result's patient, by its name, and a sentence for each entry that is ambiguous and so is not used."""
    assigned: dict[str, str] = {}
    problems = []
    for entry, names in match_slides(patients, paths).items():
        if len(files := sorted({paths[name] for name in names})) > 1:
            problems.append(f"{entry} could be {' or '.join(files[:3])}. Give its folder and suffix too.")
        elif any(assigned.setdefault(name, patients[entry]) != patients[entry] for name in names):
            problems.append(f"{files[0]} is given to both {assigned.get(names[0])} and {patients[entry]}.")
    return assigned, problems


def _parts(path: str) -> list[str]:
    """The file's name, and then its folders from the inside out."""
    return list(reversed(PurePosixPath(normalize("NFKC", path).casefold().replace("\\", "/")).parts)) or [""]


def _common(one: Sequence[str], other: Sequence[str]) -> int:
    pairs = list(zip(one, other, strict=False))
    return next((count for count, (first, second) in enumerate(pairs) if first != second), len(pairs))
