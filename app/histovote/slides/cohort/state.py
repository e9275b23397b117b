"""What an output folder keeps from run to run: its slides and their names, the study, and the tables."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from histovote.data.tables import TableSource, table_name
from histovote.errors import InputError, UsageError
from histovote.safe_paths import valid_utf8
from histovote.slides.cohort.patients import pair_slides, read_patients
from histovote.slides.cohort.ratios import parse_ratio
from histovote.slides.cohort.tables import Study, write_tables
from histovote.slides.identity import SlideFile
from histovote.slides.outputs import folder
from histovote.slides.outputs.summary import SlideFailure, Summary
from histovote.slides.readers.find import Scene, find_scenes

STUDY = "cohort.study.json"

_log = logging.getLogger(__name__)


def named_slides(out: Path) -> dict[str, SlideFile]:
    """The slides that have a name in the folder. One that failed, and is gone, is forgotten."""
    with folder.locked(out):
        earlier = {name: each.slide for name, each in folder.read_records(out, folder.SUMMARY, Summary).items()}
        for name, failure in folder.read_records(out, folder.ERROR, SlideFailure).items():
            if name not in earlier and failure.slide.is_gone:
                (out / (name + folder.ERROR)).unlink()
            else:
                earlier.setdefault(name, failure.slide)
    return earlier


def scenes_to_scan(paths: Sequence[Path], out: Path) -> tuple[dict[Scene, InputError | None], dict[str, SlideFile]]:
    """Each scene, with the error of a slide that can't be opened, and the slides that have a name in the folder."""
    earlier = named_slides(out)
    names_of = defaultdict(list)
    for name, file in earlier.items():
        names_of[file.path].append(name)
    scenes: dict[Scene, InputError | None] = {}
    for path in paths:
        before = {name: Scene(path, earlier[name].scene) for name in names_of[valid_utf8(path)]}
        try:
            scenes |= dict.fromkeys(find_scenes(path))
        except InputError as error:
            scenes |= dict.fromkeys(before.values() or [Scene(path)], InputError(error.code, error.message))
        # The result of a scene that the file no longer has would count its tissue twice.
        for name in [name for name, scene in before.items() if scene not in scenes]:
            with folder.locked(out):
                folder.remove(out, name)
            del earlier[name]
    return scenes, earlier


def update_study(
    out: Path, table: "TableSource | None", ratios: Sequence[str], classes: Sequence[str], paths: Mapping[str, str]
) -> None:
    """Check the patients and ratios before any scan, and keep them in place of the folder's earlier ones."""
    changes: dict[str, object] = {}
    if ratios:
        changes["ratios"] = parsed = [parse_ratio(text, classes) for text in ratios]
        if len({ratio.name for ratio in parsed}) < len(parsed):
            raise UsageError("bad_ratio", "Two ratios have the same name.")
    if table is not None:
        patients, columns = read_patients(table)
        changes |= {"patients": patients, "columns": columns}
        paired = pair_slides(patients, paths)
        if paired.problems or not paired.values:
            causes = [*paired.problems, f"none of its slides, such as {next(iter(patients))}, is in this run."]
            raise InputError("bad_csv", f"In {table_name(table)}, {causes[0]}")
    if changes:
        with folder.locked(out):
            study = folder.read_record(out / STUDY, Study) or Study()
            folder.write_record(out / STUDY, study.model_copy(update=changes))


def refresh_tables(out: Path, from_workers: Mapping[str, Summary]) -> None:
    """A network file system may be slow to show the summaries that a cluster's workers wrote, so they are given too."""
    with folder.locked(out):
        summaries = folder.read_records(out, folder.SUMMARY, Summary)
        failures = folder.read_records(out, folder.ERROR, SlideFailure)
        failures = {name: failure for name, failure in failures.items() if name not in from_workers}
        study = folder.read_record(out / STUDY, Study) or Study()
        for warning in write_tables(out, {**summaries, **from_workers}, failures, study):
            _log.warning(warning)
