"""The output folder, which several runs may share. A slide's files appear only when whole, and its summary last."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol, TypeVar

from filelock import FileLock
from pydantic import ValidationError

from histovote.errors import HistovoteError
from histovote.files import hash_file, move_durably, replacing, scratch_folder, writing
from histovote.records import Record

CSV, GEOJSON, MAP, SUMMARY, ERROR = ".tiles.csv", ".tiles.geojson", ".map.png", ".summary.json", ".error.json"
SCAN = ".scan"
MASK, OUTLINES = ".mask.tif", ".outlines.geojson"
RESULTS = (CSV, GEOJSON, MAP, MASK, OUTLINES)
"""The files that a summary lists."""

AnyRecord = TypeVar("AnyRecord", bound=Record)


class _Summary(Protocol):
    """A record of either kind of model, with the hash of each of a slide's files."""

    @property
    def files(self) -> dict[str, str]: ...
    def model_dump_json(self, *, indent: int) -> str: ...


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """Keep other runs from changing the folder. A full or read-only disk is no one slide's fault, and ends the run."""
    with writing(out, HistovoteError):
        out.mkdir(parents=True, exist_ok=True)
        with FileLock(out / ".lock"):
            yield


def read_record(file: Path, kind: type[AnyRecord]) -> AnyRecord | None:
    try:
        return kind.model_validate_json(file.read_bytes())
    except (OSError, ValidationError):
        return None


def write_record(file: Path, record: Record | _Summary) -> None:
    with replacing(file) as draft:
        draft.write_bytes(record.model_dump_json(indent=2).encode() + b"\n")


def read_records(out: Path, suffix: str, kind: type[AnyRecord]) -> dict[str, AnyRecord]:
    """By each slide's name."""
    files = sorted(out.glob("*" + suffix))
    return {file.name.removesuffix(suffix): record for file in files if (record := read_record(file, kind))}


def is_whole(out: Path, name: str, summary: _Summary) -> bool:
    """Whether a slide's files are all there, as they were written."""
    try:
        return name + CSV in summary.files and all(hash_file(out / file) == own for file, own in summary.files.items())
    except OSError:
        return False


@contextmanager
def drafting(out: Path, name: str) -> Iterator[Path]:
    """A hidden folder to write a slide's files in."""
    with writing(out, HistovoteError):
        out.mkdir(parents=True, exist_ok=True)
        with scratch_folder(out / name) as folder:
            yield folder


def publish(out: Path, name: str, summary: _Summary, draft: Path | None = None) -> None:
    """Move a draft's files into place, and then write their summary. With no draft, the files are there already."""
    with locked(out):
        if draft:
            (out / (name + SUMMARY)).unlink(missing_ok=True)
            for file in summary.files:
                move_durably(draft / file, out / file)
        kind: Any = type(summary)
        if read_record(out / (name + SUMMARY), kind) != summary:
            write_record(out / (name + SUMMARY), summary)
        (out / (name + ERROR)).unlink(missing_ok=True)


def remove(out: Path, name: str) -> None:
    """Remove a slide's results. The caller holds the lock."""
    for kind in (SUMMARY, ERROR, SCAN, *RESULTS):
        (out / (name + kind)).unlink(missing_ok=True)
