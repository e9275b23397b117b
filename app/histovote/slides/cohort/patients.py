"""Reading a table of slides and patients, and pairing a table's entries with files."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Generic, TypeVar
from unicodedata import normalize

from histovote.data.tables import PATIENT_HEADINGS, TableSource, is_missing, read_table
from histovote.errors import InputError
from histovote.imaging.files import FEATURE_SUFFIXES, IMAGE_SUFFIXES
from histovote.slides.readers.find import SLIDE_SUFFIXES, stem

_T = TypeVar("_T")

HEADINGS = {
    "slide": ("slide", "slide(id|name|file|filename|path)", "file(name|path)?", "path", "(image|wsi)(id|name|path)?"),
    "patient": PATIENT_HEADINGS,
}


def read_patients(source: TableSource) -> tuple[dict[str, str], dict[str, dict[str, str]]]:
    """Each slide's patient, and each patient's other cells by heading. Where their lines differ, all are given."""
    table = read_table(source, HEADINGS, list(HEADINGS))
    others = [(place, name) for place, name in enumerate(table.header) if name and place not in table.columns.values()]
    patients: dict[str, str] = {}
    spellings: dict[str, str] = {}
    values = defaultdict[str, dict[str, list[str]]](lambda: {name: [] for _, name in others})
    for (number, row), (_, cells) in zip(table.records(), table.lines, strict=True):
        slide, patient = row["slide"], normalize("NFKC", row["patient"])
        if missing := [column for column, cell in row.items() if is_missing(cell)]:
            raise table.error(number, f"the {missing[0]} is missing. Fill it in, or delete the line.")
        if (first := spellings.setdefault(patient.casefold(), patient)) != patient:
            raise table.error(number, f"{patient!r} and {first!r} differ only in case. Spell one patient one way.")
        if patients.setdefault(slide, patient) != patient:
            raise table.error(number, f"an earlier line gives {slide} to the patient {patients[slide]}.")
        for place, name in others:
            values[patient][name].append(cells[place])
    if not patients:
        raise InputError("bad_csv", f"{table.name} lists no slides.")
    return patients, {
        patient: {name: "; ".join(dict.fromkeys(filter(None, cells))) for name, cells in own.items()}
        for patient, own in values.items()
    }


@dataclass(frozen=True)
class Pairing(Generic[_T]):
    values: dict[str, _T]
    """What the table says of each file, by the file's name."""
    unmatched: list[str]
    """The entries that were given no file."""
    unlisted: list[str]
    """The names of the files that were given no entry."""
    problems: list[str]
    """A sentence for each entry that is ambiguous, and so is among the unmatched."""


def pair_slides(entries: Mapping[str, _T], paths: Mapping[str, str]) -> Pairing[_T]:
    """Pair a table's slides, each with its value, with files. `paths` gives each file, or scene of one, by its name.

    An entry is such a name, a file's name with or without its suffix, or a path. A feature file stands for its slide,
    and a slide for its feature file. Of files with one name, those whose folders best fit the entry's are meant.
    """
    by_name, by_stem = defaultdict(list), defaultdict(list)
    for name, path in paths.items():
        for key in {_parts(each)[0] for each in (name, path, Path(path).stem, stem(Path(path)))}:
            by_name[key].append(name)
        by_stem[_bare(path)].append(name)

    values: dict[str, _T] = {}
    unmatched, problems = [], []
    for entry, value in entries.items():
        key, *folders = _parts(entry)
        found = by_name.get(key) or [name for name in by_stem[_bare(key)] if _is_features(key, paths[name])]
        agreement = {name: _common(folders, _parts(paths[name])[1:]) for name in found}
        names = [name for name, count in agreement.items() if count == max(agreement.values())]
        if len(files := sorted({paths[name] for name in names})) > 1:
            problems.append(f"{entry} could be {' or '.join(files[:3])}. Give its folder and suffix too.")
        elif others := [values[name] for name in names if values.setdefault(name, value) != value]:
            problems.append(f"{files[0]} is given to both {others[0]} and {value}.")
        elif names:
            continue
        unmatched.append(entry)
    return Pairing(values, unmatched, [name for name in paths if name not in values], problems)


def _is_features(*paths: str) -> bool:
    return any(Path(path).suffix.lower() in FEATURE_SUFFIXES for path in paths)


def _bare(path: str) -> str:
    """A name without the suffixes of images and feature files. Other dots are part of it."""
    name = Path(_parts(path)[0])
    while name.suffix in FEATURE_SUFFIXES | SLIDE_SUFFIXES | IMAGE_SUFFIXES | {".ome"}:
        name = Path(name.stem)
    return name.name


def _parts(path: str) -> list[str]:
    """The file's name, and then its folders from the inside out."""
    return list(reversed(PurePosixPath(normalize("NFKC", path).casefold().replace("\\", "/")).parts)) or [""]


def _common(one: Sequence[str], other: Sequence[str]) -> int:
    pairs = list(zip(one, other, strict=False))
    return next((count for count, (first, second) in enumerate(pairs) if first != second), len(pairs))
