"""One row per tile, from class folders, from a table, or from class folders with a table inside."""

import fnmatch
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from histovote.data.class_names import class_name, normalise_name
from histovote.data.not_tiles import SLIDE_ADVICE, check_no_masks, check_no_slides
from histovote.data.tables import WORKBOOK_SUFFIXES, TableSource, table_name, top_cells
from histovote.data.tile_table import PARTS, ListedTile, Part, read_tile_table
from histovote.errors import InputError, UsageError
from histovote.imaging.files import FEATURE_SUFFIXES, IMAGE_SUFFIXES, SCANNER_SUFFIXES, find_files, find_images, is_junk

_SLIDE_COLUMN = re.compile(r"^(slide|wsi)", re.IGNORECASE | re.MULTILINE)
_Listing = tuple[list[ListedTile], list[str]]


def list_tiles(
    source: TableSource, exclude: Sequence[str], columns: Mapping[str, str]
) -> tuple[Path, list[ListedTile], list[str]]:
    """The folder that paths start from, the tiles of a folder or a table, and notes on how they were read."""
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    if path and not path.exists():
        raise InputError("not_found", f"There is no folder or table at {path}.")
    if path and path.is_file() and path.suffix.lower() in IMAGE_SUFFIXES | {".zip"}:
        raise InputError("bad_csv", f"{path} is not a table. Give a folder of class folders, or a CSV of path,label.")
    root = Path() if path is None else path if path.is_dir() else path.parent
    is_excluded = _matcher(exclude, root)
    images = cache(lambda: find_images(root) if path else [])
    try:
        if path == root:
            rows, notes = _list_folder(root, images(), is_excluded, columns)
        else:
            rows, notes = read_tile_table(source, root, columns, images, is_excluded)
    except InputError as error:
        # Masks have their tiles' names, and their folders look like classes.
        if error.code in ("ambiguous_name", "bad_layout"):
            check_no_masks(root, [image for image in images() if not is_excluded(image)])
        if error.code == "no_header" and path != root and _SLIDE_COLUMN.search("\n".join(top_cells(source))):
            raise InputError(error.code, f"{error.message} If it lists slides: {SLIDE_ADVICE}") from error
        if error.code == "no_tiles" and path == root:
            check_no_slides(find_files(root, lambda file: file.suffix.lower() in SCANNER_SUFFIXES | FEATURE_SUFFIXES))
        raise
    if not rows:
        raise InputError("no_tiles", f"{table_name(source)} has tiles,", "exclude", "but {} leaves none of them.")
    check_no_slides([row.path for row in rows])
    check_no_masks(root, [row.path for row in rows])
    if exclude:
        notes.append(f"Images that are excluded: {sum(map(is_excluded, images())):,}.")
    return root, rows, notes


def _matcher(globs: Sequence[str], root: Path) -> Callable[[Path], bool]:
    """A glob matches a path below `root`, its end, or one of its folders. `*` also matches slashes."""
    tidied = [
        glob.replace("\\", "/").removeprefix("./").removeprefix(f"{root.as_posix()}/").strip("/") for glob in globs
    ]
    forms = [form for glob in tidied for form in (glob, f"*/{glob}", f"*/{glob}/*")]
    pattern = re.compile("|".join(map(fnmatch.translate, forms)))
    return lambda path: bool(globs and pattern.match(f"/{relative_name(path, root)}"))


def relative_name(path: Path, root: Path) -> str:
    """A path from `root`, with forward slashes. One that lies elsewhere stays whole."""
    depth = len(root.parts)
    return "/".join(path.parts[depth:]) if path.parts[:depth] == root.parts and depth else path.as_posix()


def _list_folder(
    root: Path, found: list[Path], is_excluded: Callable[[Path], bool], columns: Mapping[str, str]
) -> _Listing:
    images = [image for image in found if not is_excluded(image)]
    if found and not images:
        return [], []
    tables, failure = _read_tables(root, found, is_excluded, columns)
    if len(tables) != 1:
        several = f"{' and '.join(file.name for file in tables)} each list tiles. To use one, give it as DATA."
        if tables:
            failure = InputError("several_tables", several)
        if columns or (failure and failure.code in ("ambiguous_column", "ambiguous_name")):
            raise failure or UsageError(
                "bad_column", f"No table in {root} lists its tiles,", "columns", "and {} needs one."
            )
        if failure and len({image.parts[len(root.parts)] for image in images if image.parent != root}) < 2:
            raise failure
        rows, notes = _list_class_folders(root, images)
        return rows, [
            *notes,
            "The folders give the classes, and no CSV is used. To use one, give it as DATA.",
        ] if failure else notes

    ((file, (listed, notes)),) = tables.items()
    if not _describes_folders(listed, images, root):
        if unlisted := len(set(images) - {row.path for row in listed}):
            notes.append(f"Images that it does not list, and are left out: {unlisted:,}.")
        return listed, [f"{file.name} gives the tiles and their classes.", *notes]
    rows, folder_notes = _list_class_folders(root, images)
    rows, join_notes = _join(rows, listed, file)
    return rows, [*folder_notes, *join_notes, *notes]


def _read_tables(
    root: Path, images: list[Path], is_excluded: Callable[[Path], bool], columns: Mapping[str, str]
) -> tuple[dict[Path, _Listing], InputError | None]:
    """`labels.csv`, or else each table in `root` that labels most of its images. And why one can't be read."""
    files = [file for file in sorted(root.iterdir()) if file.suffix.lower() in {".csv", ".tsv", *WORKBOOK_SUFFIXES}]
    files = [file for file in files if not (is_junk(file.name) or is_excluded(file))]
    if named := [file for file in files if file.name.lower() == "labels.csv"]:
        return {named[0]: read_tile_table(named[0], root, columns, lambda: images, is_excluded)}, None
    kept = {image for image in images if not is_excluded(image)}
    names = {normalise_name(name) for image in kept for name in (image.name, image.stem)}
    tables, failure = {}, None
    for file in files:
        try:
            cells = {normalise_name(re.split(r"[/\\]", cell)[-1]) for cell in top_cells(file)}
            # What `predict` wrote has paths and labels too.
            if "verdict" in cells or cells.isdisjoint(names):
                continue
            rows, notes = read_tile_table(file, root, columns, lambda: images, is_excluded)
            if 2 * sum(row.path in kept for row in rows) <= len(kept):
                raise InputError("no_tiles", f"{file} lists few of the images. Give it as DATA to use it.")
            tables[file] = rows, notes
        except InputError as error:
            failure = error
    return tables, failure


def _describes_folders(listed: list[ListedTile], images: list[Path], root: Path) -> bool:
    """Whether most of the CSV's tiles that are there lie in a folder named for their class."""
    present, by_name = set(images), {image.name: image for image in images}
    places = [(row.label, row.path if row.path in present else by_name.get(row.path.name)) for row in listed]
    agree = [
        class_name(label) in map(class_name, place.parts[len(root.parts) : -1][:2]) for label, place in places if place
    ]
    return 2 * sum(agree) > len(agree)


def _join(rows: list[ListedTile], listed: list[ListedTile], file: Path) -> _Listing:
    """Add the CSV's groups, scales and parts. People relabel a tile by moving it, so a moved one is known by name."""
    by_path = {row.path: row for row in listed}
    counts = Counter(row.path.name for row in listed)
    by_name = {row.path.name: row for row in listed if counts[row.path.name] == 1}
    joined, relabelled = [], 0
    for row in rows:
        known = by_path.get(row.path) or by_name.get(row.path.name) or row
        if known.path == row.path and class_name(known.label) != class_name(row.label):
            raise InputError(
                "bad_csv",
                f"{file} calls {row.path} {known.label!r}, but its folder says {row.label!r}. Make them agree, or "
                "give the CSV itself as DATA to use its labels.",
            )
        relabelled += class_name(known.label) != class_name(row.label)
        joined.append(replace(row, group=known.group, mpp=known.mpp, part=row.part or known.part))
    fields = {"slides or patients": "group", "scales": "mpp", "split": "part"}
    given = [word for word, field in fields.items() if any(getattr(row, field) for row in listed)]
    notes = [f"The folders give the classes, and {file.name} gives the {' and the '.join(given)}."] if given else []
    if relabelled:
        notes.append(f"Tiles that were moved to another class's folder, and take its class: {relabelled:,}.")
    return joined, notes


def _list_class_folders(root: Path, images: list[Path]) -> _Listing:
    """The tiles under `CLASS/`, `PART/CLASS/` or `CLASS/PART/`, at any depth, and notes for the user."""
    places = sorted(path.parts[len(root.parts) :] for path in images)
    tops = {place[0] for place in places if len(place) > 1}
    seconds = {place[1] if len(place) > 2 else "" for place in places if len(place) > 1}
    parts = {top for top in tops if _part(top)}
    if parts != tops and any(place[0] in parts for place in places if len(place) > 2):
        raise InputError(
            "bad_layout",
            f"{root} holds {', '.join(sorted(parts))} beside other folders ({', '.join(sorted(tops - parts))}), which "
            "could be classes or parts of a split. Move them out, or name one folder.",
        )
    class_at, part_at = (1, 0) if parts == tops else (0, 1) if all(map(_part, seconds)) else (0, None)
    rows = [
        ListedTile(root.joinpath(*place), place[class_at], part=None if part_at is None else _part(place[part_at]))
        for place in places
        if len(place) > class_at + 1
    ]
    if not rows:
        found = f"its {len(places):,} images are in no class folder" if places else "it holds no images"
        raise InputError(
            "no_tiles", f"No labelled tiles in {root}: {found}. Give one subfolder per class, or a CSV of path,label."
        )
    notes = []
    if loose := len(places) - len(rows):
        notes.append(f"Images that are in no class folder, and are left out: {loose:,}.")
    if len(tops) == 1 and not parts and "" not in seconds:
        notes.append("There is only one class folder. If the classes are the folders inside it, name that folder.")
    return rows, notes


def _part(folder: str) -> Part | None:
    return PARTS.get(class_name(folder))
