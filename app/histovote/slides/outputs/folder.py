"""The output folder. A slide's files appear only when whole, and its summary last."""

import glob
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import ValidationError

from histovote.errors import InputError
from histovote.files import hash_file, move_durably
from histovote.slides.errors import writing
from histovote.slides.outputs.file_names import same_file
from histovote.slides.outputs.summary import Summary

CSV, GEOJSON, MAP, SUMMARY = ".tiles.csv", ".tiles.geojson", ".map.png", ".summary.json"


def read_summary(out: Path, name: str) -> Summary | None:
    try:
        return Summary.model_validate_json((out / (name + SUMMARY)).read_bytes())
    except (OSError, ValidationError):
        return None


def read_summaries(out: Path) -> dict[str, Summary]:
    names = sorted(file.name.removesuffix(SUMMARY) for file in out.glob("*" + SUMMARY))
    return {name: summary for name in names if (summary := read_summary(out, name))}


def is_whole(out: Path, name: str, summary: Summary) -> bool:
    """Whether a slide's files are all there, as they were written."""
    try:
        return summary.files == {name + kind: hash_file(out / (name + kind)) for kind in (CSV, GEOJSON, MAP)}
    except OSError:
        return False


@contextmanager
def drafting(out: Path, name: str) -> Iterator[Path]:
    """A hidden folder to write in. Each try has its own, since a worker given up for dead may still be writing."""
    with writing(out):
        for left in out.glob(f".{glob.escape(name)}.{'[0-9a-f]' * 12}.partial"):
            shutil.rmtree(left, ignore_errors=True)
        draft = out / f".{name}.{uuid.uuid4().hex[:12]}.partial"
        draft.mkdir(parents=True)
        try:
            yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def publish(draft: Path, out: Path, name: str, summary: Summary) -> None:
    """Move a draft's files into place, and then the summary that vouches for them."""
    held = read_summary(out, name)
    if held and held.slide.path != summary.slide.path and not same_file(held.slide, summary.slide):
        raise InputError("name_taken", f"Another run has just given the name {name} to {held.slide.path}. Run again.")
    (draft / (name + SUMMARY)).write_bytes(summary.model_dump_json(indent=2).encode() + b"\n")
    files = [file for file in summary.files if (draft / file).exists()]
    if files:
        (out / (name + SUMMARY)).unlink(missing_ok=True)
    for file in [*files, name + SUMMARY]:
        move_durably(draft / file, out / file)
