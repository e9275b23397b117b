"""A training set on disk that slides are added to: class folders, and `labels.csv`."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from pydantic import TypeAdapter, ValidationError

from histovote.errors import HistovoteError
from histovote.files import move_durably, replacing, writing
from histovote.imaging.files import find_images
from histovote.slides.identity import SlideFile, file_name, name_slides
from histovote.slides.readers.find import Scene
from histovote.spreadsheet import cell

LABELS = "labels.csv"
COLUMNS = ["path", "label", "group", "mpp"]

_SLIDES = ".slides.json"
"""Which slide has which name."""
_ORIGINS = TypeAdapter(dict[str, SlideFile])


@dataclass(frozen=True)
class Tile:
    slide: str
    label: str
    x: int
    y: int

    @property
    def folder(self) -> str:
        """Its label in the set too, so that the folder and the list agree. QuPath's "A: B" is "A - B"."""
        return file_name(self.label.replace(": ", " - "))

    @property
    def path(self) -> str:
        return f"{self.folder}/{self.slide}_x{self.x}_y{self.y}.png"


def check(out: Path) -> None:
    """Refuse a folder that can't be added to, before any work."""
    _read_labels(out)
    ours = (out / LABELS).exists() or (out / _SLIDES).exists()
    if not ours and out.is_dir() and any(image.parent != out for image in find_images(out)):
        raise HistovoteError(
            "not_a_set", f"{out} holds images but no {LABELS}, so a new one would leave them out. Use another --out."
        )


def claim_name(out: Path, path: Path) -> str:
    """The name that this slide's tiles start with, now and whenever it is cut again."""
    with _locked(out):
        record = out / _SLIDES
        try:
            origins = _ORIGINS.validate_json(record.read_bytes()) if record.exists() else {}
        except ValidationError as error:
            raise HistovoteError("not_a_set", f"{record} is damaged. Delete it, or use another --out.") from error
        (name,) = name_slides([Scene(path)], origins)
        with replacing(record) as draft:
            draft.write_bytes(_ORIGINS.dump_json(origins | {name: SlideFile.of(Scene(path))}, indent=2))
    return name


def replace_tiles(out: Path, draft: Path, name: str, tiles: Sequence[Tile], group: str, mpp: float) -> None:
    """Put the tiles in `draft` in place of this slide's earlier ones. Other rows stay as their user left them."""
    own = re.compile(rf"[^./\\:][^/\\:]*/{re.escape(name)}_x\d+_y\d+\.png")
    with _locked(out):
        columns, rows = _read_labels(out)
        stale = {row["path"] for row in rows if own.fullmatch(row["path"])}
        with (draft / LABELS).open("w", encoding="utf-8", newline="") as file:
            table = csv.DictWriter(file, columns, lineterminator="\n")
            table.writeheader()
            table.writerows(row for row in rows if row["path"] not in stale)
            table.writerows(
                {"path": tile.path, "label": tile.folder, "group": cell(group), "mpp": mpp} for tile in tiles
            )
        # In this order, the list never names a file that isn't there.
        for tile in tiles:
            (out / tile.path).parent.mkdir(exist_ok=True)
            (draft / tile.path).replace(out / tile.path)
        move_durably(draft / LABELS, out / LABELS)
        # Where names ignore case, a class that was only respelt has just been written over its old files.
        fresh = {tile.path.casefold(): out / tile.path for tile in tiles}
        for path in stale:
            with suppress(OSError):
                if path.casefold() not in fresh or not (out / path).samefile(fresh[path.casefold()]):
                    (out / path).unlink()
                    (out / path).parent.rmdir()


@contextmanager
def _locked(out: Path) -> Iterator[None]:
    with writing(out, HistovoteError):
        out.mkdir(parents=True, exist_ok=True)
        with FileLock(out / ".lock"):
            yield


def _read_labels(out: Path) -> tuple[list[str], list[dict[str, str]]]:
    file = out / LABELS
    if not file.exists():
        return COLUMNS, []
    try:
        text = file.read_text(encoding="utf-8-sig")
        # A spreadsheet may have saved it with another delimiter.
        for delimiter in ",;\t":
            table = csv.DictReader(io.StringIO(text), restval="", delimiter=delimiter, skipinitialspace=True)
            table.fieldnames = columns = [_heading(name) for name in table.fieldnames or ()]
            if set(columns) >= set(COLUMNS):
                rows = list(table)
                if len(set(columns)) < len(columns) or any(None in row for row in rows):
                    raise ValueError("each column needs a heading of its own")
                return columns, rows
        raise ValueError(f"its first line must be the header {','.join(COLUMNS)}")
    except (OSError, ValueError, csv.Error) as error:
        raise HistovoteError("not_a_set", f"Can't add to {file}: {error}.") from error


def _heading(name: str) -> str:
    return tidy if (tidy := name.strip().lower()) in COLUMNS else name
