"""The output folder, which several runs may share. A slide's files appear only when whole, and its summary last."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from histovote.errors import HistovoteError
from histovote.files import hash_file, move_durably, replacing, scratch_folder, writing
from histovote.runtime.threads import parallel_map

CSV, GEOJSON, MAP, SUMMARY, ERROR = ".tiles.csv", ".tiles.geojson", ".map.png", ".summary.json", ".error.json"
SCAN = ".scan"
MASK, OUTLINES = ".mask.tif", ".outlines.geojson"
POOLED = ".pooled.npy"
"""All that a patient's answer from a slide model needs of a slide."""

AnyRecord = TypeVar("AnyRecord", bound=BaseModel)
Writers = dict[str, Callable[[Path], object]]
"""For the ending of each file's name, what writes that file."""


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


def write_record(file: Path, record: BaseModel) -> None:
    with replacing(file) as draft:
        draft.write_bytes(record.model_dump_json(indent=2).encode() + b"\n")


def read_records(out: Path, suffix: str, kind: type[AnyRecord]) -> dict[str, AnyRecord]:
    """By each slide's name."""
    files = sorted(out.glob("*" + suffix))
    return {file.name.removesuffix(suffix): record for file in files if (record := read_record(file, kind))}


def is_whole(out: Path, files: dict[str, str]) -> bool:
    """Whether a slide's files are all there, with the hashes that they were written with."""
    try:
        return all(hash_file(out / file) == own for file, own in files.items())
    except OSError:
        return False


@contextmanager
def drafting(out: Path, name: str) -> Iterator[Path]:
    """A hidden folder to write a slide's files in."""
    with writing(out, HistovoteError):
        out.mkdir(parents=True, exist_ok=True)
        with scratch_folder(out / name) as folder:
            yield folder


def write_results(out: Path, name: str, summary: AnyRecord, writers: Writers) -> AnyRecord:
    """Write a slide's files, which start with `name`, and last its summary, which gets their hashes as `files`."""
    with drafting(out, name) as draft:
        parallel_map(lambda kind: writers[kind](draft / (name + kind)), writers)
        files = {name + kind: hash_file(draft / (name + kind)) for kind in sorted(writers)}
        with locked(out):
            (out / (name + SUMMARY)).unlink(missing_ok=True)
            for file in files:
                move_durably(draft / file, out / file)
            publish(out, name, summary := summary.model_copy(update={"files": files}))
    return summary


def publish(out: Path, name: str, summary: BaseModel) -> None:
    """Mark a slide as done. The caller holds the lock."""
    if read_record(out / (name + SUMMARY), type(summary)) != summary:
        write_record(out / (name + SUMMARY), summary)
    (out / (name + ERROR)).unlink(missing_ok=True)


def remove(out: Path, name: str) -> None:
    """Remove a slide's results. The caller holds the lock."""
    for kind in (SUMMARY, ERROR, SCAN, CSV, GEOJSON, MAP, MASK, OUTLINES, POOLED):
        (out / (name + kind)).unlink(missing_ok=True)
