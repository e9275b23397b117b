"""A training set on disk that slides are added to: class folders and `labels.csv`, with the user's corrections."""

import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import TypeVar

import numpy as np
import shapely
from pydantic import TypeAdapter, ValidationError

from histovote.data.class_names import normalise_name
from histovote.data.tables import Table, read_table
from histovote.data.tile_table import HEADINGS
from histovote.errors import HistovoteError, InputError
from histovote.files import move_durably, replacing
from histovote.imaging.files import find_files, find_images
from histovote.safe_paths import file_name
from histovote.slides.identity import SlideFile, name_slides
from histovote.slides.outputs.folder import locked
from histovote.slides.readers.find import Scene
from histovote.spreadsheet import write_csv

SAME_PLACE = 0.5
"""Tiles that share more than this of their area stand for one place. A scan's last row and column share up to half."""
MAX_OVERLAP = 0.2
"""A new tile that shares more than this with a corrected one would bring back part of the mistake."""


@dataclass(frozen=True)
class Tile:
    x: int
    y: int
    width: int
    height: int
    cut_as: str
    """The class folder that it was first written to."""
    path: str | None
    """Where it is below the set's folder. None until it is written, and once the user has deleted it."""
    reclassified: bool = False
    """Whether its class comes from a correction made in QuPath."""
    edited: bool = False
    """Whether the user moved, relabelled or deleted it in the set."""

    @property
    def is_correction(self) -> bool:
        return self.reclassified or self.edited

    def file(self, slide: str) -> str:
        return f"{slide}_x{self.x}_y{self.y}.png"


def class_folder(label: str) -> str:
    """Its label in the set too, so that the folder and the list agree. QuPath's "A: B" is "A - B"."""
    return file_name(label.replace(": ", " - "))


def folder_of(path: str) -> str:
    return PurePosixPath(path).parent.name


def find_edit(tile: Tile, copies: Sequence[str], label: str | None) -> tuple[Tile, str | None]:
    """The tile as the user left it, and which of the `copies` of its file is the one that counts.

    `label` is its label in `labels.csv`, which is empty if its line was deleted, and None if the list says nothing.
    """
    before = normalise_name(folder_of(tile.path or ""))
    moved = [path for path in copies if normalise_name(folder_of(path)) != before]
    found = next(iter(moved or [path for path in copies if path == tile.path] or copies), None)
    wanted = found
    if (
        found
        and label
        and normalise_name(label) != before
        and normalise_name(class_folder(label)) not in (before, normalise_name(folder_of(found)))
    ):
        wanted = f"{class_folder(label)}/{PurePosixPath(found).name}"
    elif label == "" and not moved:
        wanted = None
    return replace(tile, path=wanted, edited=tile.edited or normalise_name(folder_of(wanted or "")) != before), found


def merge(earlier: Sequence[Tile], new: Sequence[Tile]) -> tuple[list[Tile], list[Tile]]:
    """The earlier tiles that stay, and the new ones to add.

    Corrections stay until QuPath gives the place another class. Other tiles stay only if nothing but corrections came.
    """
    seen = {(tile.x, tile.y, tile.cut_as) for tile in earlier if tile.reclassified and tile.edited}
    reclassified = [tile for tile in new if tile.reclassified and (tile.x, tile.y, tile.cut_as) not in seen]
    kept = _apart([tile for tile in earlier if tile.is_correction], reclassified, SAME_PLACE)
    if drawn := [tile for tile in new if not tile.reclassified]:
        return kept, reclassified + _apart(drawn, kept + reclassified, MAX_OVERLAP)
    return kept + _apart([tile for tile in earlier if not tile.is_correction], reclassified, MAX_OVERLAP), reclassified


def _apart(tiles: list[Tile], others: Sequence[Tile], share: float) -> list[Tile]:
    """The tiles that have no more than `share` of the smaller one's area in common with any of the others."""
    ours, theirs = _squares(tiles), _squares(others)
    one, other = shapely.STRtree(theirs).query(ours)
    common = shapely.area(shapely.intersection(ours[one], theirs[other]))
    covered = set(one[common > share * np.minimum(shapely.area(ours[one]), shapely.area(theirs[other]))].tolist())
    return [tile for number, tile in enumerate(tiles) if number not in covered]


def _squares(tiles: Sequence[Tile]) -> np.ndarray:
    corners = np.array([(each.x, each.y, each.x + each.width, each.y + each.height) for each in tiles]).reshape(-1, 4)
    return np.asarray(shapely.box(*corners.T))


_T = TypeVar("_T")

LABELS = "labels.csv"
COLUMNS = ("path", "label", "group", "mpp")

Line = dict[str | int, str]
"""Cells by role for the `COLUMNS`, and by position for any others."""

_SLIDES = ".slides.json"
"""Which slide has which name."""
_CUTS = ".cuts"
"""A file for each slide that says where its tiles were left, so that the next cut can tell what the user changed."""
_SLIDE_FILES = TypeAdapter(dict[str, SlideFile])
_TILES = TypeAdapter(list[Tile])


def check_folder(out: Path) -> None:
    """Refuse a folder that can't be added to, before any work."""
    LabelList(out)
    ours = (out / LABELS).exists() or (out / _SLIDES).exists()
    if not ours and out.is_dir() and any(image.parent != out for image in find_images(out)):
        raise HistovoteError(
            "not_a_set",
            f"{out} holds images but no {LABELS}, so a new one would leave them out.",
            "out",
            "Use another {}.",
        )


def claim_name(out: Path, scene: Scene) -> str:
    """The name that this slide's tiles start with, now and whenever it is cut again."""
    with locked(out):
        slides = _read_record(out / _SLIDES, _SLIDE_FILES) or {}
        (name,) = name_slides([scene], slides)
        with replacing(out / _SLIDES) as draft:
            draft.write_bytes(_SLIDE_FILES.dump_json(slides | {name: SlideFile.of(scene)}, indent=2))
    return name


def slides_of(out: Path) -> list[Path]:
    """The slides that a set was cut from, if they are still there. Any other folder has none."""
    slides = _read_record(out / _SLIDES, _SLIDE_FILES) or {}
    return list(dict.fromkeys(Path(each.path) for each in slides.values() if not each.is_gone))


def add_tiles(
    out: Path, draft: Path, name: str, tiles: Sequence[Tile], *, mpp: float, group: str, default_group: str
) -> tuple[int, int]:
    """Move a slide's tiles from `draft` into the set. Returns how many were added, and how many corrections stayed."""
    names = re.compile(rf"{re.escape(name)}_x(\d+)_y(\d+)\.png")
    record = out / _CUTS / f"{name}.json"
    with locked(out):
        labels = LabelList(out)
        lines, copies = labels.take(names), defaultdict(list)
        for file in find_files(out, lambda path: bool(names.fullmatch(path.name)) and path.parent != out):
            copies[file.name].append(file.relative_to(out).as_posix())

        # With none of the slide's tiles left, the user is starting again.
        earlier = _earlier_tiles(record, name, names, lines, copies, tiles[0]) if copies else {}
        edits = {}
        for each, tile in earlier.items():
            label = lines[each]["label"] if each in lines else "" if lines and tile.path else None
            edits[each] = find_edit(tile, copies[each], label)
        kept, added = merge([tile for tile, _ in edits.values()], tiles)
        added = [replace(tile, path=f"{tile.cut_as}/{tile.file(name)}") for tile in added]

        def line_of(tile: Tile, is_new: bool) -> Line:
            line = lines.get(tile.file(name), {"mpp": str(mpp)})
            own_group = group or line.get("group") or usual_group
            line = line | {"path": tile.path or "", "label": folder_of(tile.path or ""), "group": own_group}
            return line | {"mpp": str(mpp)} if is_new else line

        usual_group = next((line["group"] for line in lines.values() if line["group"]), default_group)
        listed = [*(line_of(tile, False) for tile in kept if tile.path), *(line_of(tile, True) for tile in added)]
        labels.write(draft / LABELS, listed)
        (draft / record.name).write_bytes(_TILES.dump_json(kept + added))

        # In this order, the list never names a file that isn't there, and a kill is never taken for a correction.
        for tile in kept:
            if tile.path and (found := edits[tile.file(name)][1]) and tile.path not in copies[tile.file(name)]:
                _put(Path(shutil.copy(out / found, draft / ".relabelled")), out / tile.path)
        for tile in added:
            _put(draft / tile.file(name), out / tile.cut_as / tile.file(name))
        move_durably(draft / LABELS, out / LABELS)
        now = {tile.file(name): out / tile.path for tile in kept + added if tile.path}
        for each, tile in earlier.items():
            for path in {tile.path, edits[each][1]}.intersection(copies[each]):
                _remove(out / str(path), unless=now.get(each))
        _put(draft / record.name, record)
    return len(added), sum(tile.is_correction for tile in kept)


def _earlier_tiles(
    record: Path, name: str, names: re.Pattern[str], lines: dict[str, Line], copies: dict[str, list[str]], like: Tile
) -> dict[str, Tile]:
    """By file name, as the last cut left them. One with no record is older than the records, or the user added it."""
    earlier = {tile.file(name): tile for tile in _read_record(record, _TILES) or ()}
    for each in sorted({*lines, *copies} - earlier.keys()):
        x, y = map(int, names.findall(each)[0])
        path = lines[each]["path"] if each in lines else copies[each][0]
        earlier[each] = Tile(x, y, like.width, like.height, folder_of(path), path, edited=each not in lines)
    return earlier


def _put(source: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    source.replace(target)


def _remove(file: Path, unless: Path | None) -> None:
    """Where names ignore case, two spellings of a class are one folder, so `unless` is compared as a file."""
    with suppress(OSError):
        if not (unless and file.samefile(unless)):
            file.unlink()
            file.parent.rmdir()


def _read_record(file: Path, kind: TypeAdapter[_T]) -> _T | None:
    try:
        return kind.validate_json(file.read_bytes()) if file.exists() else None
    except ValidationError as error:
        raise HistovoteError("not_a_set", f"{file} is damaged.", "out", "Delete it, or use another {}.") from error


class LabelList:
    """The set's `labels.csv`. Lines and columns that the user added or changed are written back as they were."""

    def __init__(self, out: Path) -> None:
        table = Table(LABELS, list(COLUMNS), {role: place for place, role in enumerate(COLUMNS)}, [])
        if (out / LABELS).exists():
            try:
                table = read_table(out / LABELS, {role: HEADINGS[role] for role in COLUMNS}, COLUMNS)
            except InputError as error:
                raise HistovoteError("not_a_set", f"Can't add to this set. {error.message}") from error
        roles = {place: role for role, place in table.columns.items()}
        self._header = table.header
        self._keys: list[str | int] = [roles.get(place, place) for place in range(len(table.header))]
        self._lines: list[Line] = [dict(zip(self._keys, cells, strict=True)) for _, cells in table.lines]

    def take(self, names: re.Pattern[str]) -> dict[str, Line]:
        """Remove the lines of the files with such a name in a class folder, and return them by that name."""
        taken, rest = {}, []
        for line in self._lines:
            path = line["path"].replace("\\", "/").removeprefix("./")
            folder, _, name = path.rpartition("/")
            if names.fullmatch(name) and re.fullmatch(r"[^./:][^:]*", folder):
                taken[name] = line | {"path": path}
            else:
                rest.append(line)
        self._lines = rest
        return taken

    def write(self, path: Path, added: Iterable[Line]) -> None:
        with path.open("w", encoding="utf-8", newline="") as file:
            rows = ([line.get(key, "") for key in self._keys] for line in (*self._lines, *added))
            write_csv(file, [self._header, *rows], "\n")
