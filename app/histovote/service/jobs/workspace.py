"""A workspace's slides and their results: the room for them, where their files lie, and each change of their state.

`jobs/ID` holds a slide's stored scans, its annotations and a folder for each result. `uploads/ID` holds an upload for
as long as one of its scenes is left.
"""

import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, Self

from histovote.errors import HistovoteError, InputError, NotFoundError
from histovote.files import hash_file, move_durably
from histovote.safe_paths import valid_utf8
from histovote.service.errors import Cause, HttpError, cause_of, without_folders
from histovote.service.jobs.database import FILE, Database
from histovote.service.jobs.records import Label, Plan, Result, SavedStudy, Slide, scene_ids
from histovote.service.registry import ServedRegistry
from histovote.service.settings import MB, Settings
from histovote.slide_models.summary import SlideSummary
from histovote.slides.cohort.tables import Study
from histovote.slides.errors import reading
from histovote.slides.identity import SlideFile
from histovote.slides.outputs.folder import SUMMARY, read_record
from histovote.slides.outputs.summary import Summary
from histovote.slides.readers.confinement import check_inside
from histovote.slides.readers.find import Scene, find_scenes
from histovote.slides.stored_scan import Layout, StoredScan

SCRATCH = ".scratch"
UNFINISHED = ".unfinished"
"""Marks an upload that is not wholly there, or not wholly gone. It is locked while the upload arrives."""
MOST_SCENES = 100
CANCELLED = Cause(code="cancelled", message="It was cancelled.")

_ID = re.compile(r"[0-9a-f]{16}(-[0-9]{1,5})?")
_SUFFIX = re.compile(r"\.[A-Za-z0-9]{1,10}")
_KEPT_FREE = 64 * MB
"""Of the disk, so that labels and the states of jobs can still be saved."""
_AMPLE = 1000 * MB
_counted: dict[Path, tuple[int, float]] = {}
"""Each workspace's bytes at the last count, with those asked for since, and until when that may be used."""


def new_id() -> str:
    return secrets.token_hex(8)


@dataclass(frozen=True)
class Workspace:
    """It is sent to Dask's workers, so it holds none of the other settings, such as the key."""

    root: Path
    db: Database
    limit_mb: int
    slide_folder: Path | None
    registry: ServedRegistry

    @classmethod
    def of(cls, settings: Settings) -> Self:
        assert settings.workspace
        root, slide_folder = settings.workspace.resolve(), settings.slides.resolve() if settings.slides else None
        return cls(root, Database(root / FILE), settings.workspace_mb, slide_folder, ServedRegistry(settings))

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise HttpError(507, "write_failed", f"Can't write to the workspace: {error.strerror}.") from error

    def scratch(self) -> Path:
        """A folder for files that last only as long as a request."""
        with self.writing():
            (self.root / SCRATCH).mkdir(exist_ok=True)
        return self.root / SCRATCH

    def used_bytes(self) -> int:
        """Weights that versions share, as hard links, count once."""
        sizes = {}
        for folder, _, names in os.walk(self.root):
            for name in names:
                with suppress(FileNotFoundError):
                    status = Path(folder, name).lstat()
                    sizes[status.st_ino or (folder, name)] = status.st_size
        return sum(sizes.values())

    def check_room(self, needed: int) -> int:
        """Refuse this many more bytes unless they fit. Returns how many would fit beyond them."""
        # Counting visits every file. Far from the limit it gets a twentieth of the time, however many slides arrive.
        used, until = _counted.get(self.root, (0, 0))
        if (began := time.monotonic()) >= until or self.limit_mb * MB - used < _AMPLE + 100 * needed:
            used = self.used_bytes()
            until = began + 20 * (time.monotonic() - began)
        _counted[self.root] = used + needed, until
        left, free = self.limit_mb * MB - used, shutil.disk_usage(self.root).free - _KEPT_FREE
        if needed > min(left, free):
            limit = f"its limit of {self.limit_mb:,} MB" if needed > left else "its disk"
            raise HttpError(
                507,
                "workspace_full",
                f"The workspace is full: this needs {needed / MB:,.1f} MB, and {max(min(left, free), 0) / MB:,.1f} MB "
                f"of {limit} is left. Delete some slides, or versions that were trained here.",
            )
        return min(left, free) - needed

    def cause(self, error: HistovoteError) -> Cause:
        """An error as a client is told it, without the service's folders."""
        message = without_folders(valid_utf8(cause_of(error).message), self.root, self.slide_folder, self.registry.root)
        return Cause(code=error.code, message=message, option=error.option)

    def results(self, id: str) -> list[Result]:
        return self.db.select(Result, "slide = ?", id)

    def shown(self, where: str = "1", *values: object) -> list[Result]:
        """The results that these slides show."""
        return self.db.select(Result, f"id IN (SELECT shown FROM slides WHERE {where})", *values)

    def find(self, id: str, model: str | None = None) -> tuple[Slide, Result]:
        """A slide, and the result that it shows or else that of a model."""
        with self.db.reading():
            slide, results = self.db.get(Slide, id), self.results(id)
        if not slide:
            raise NotFoundError("slide_not_found", "There is no such slide. It may have been deleted.")
        digest = self.registry.resolve(model).digest() if model else None
        if not (own := [each for each in results if digest in (None, each.plan.model.digest)]):
            raise NotFoundError("result_not_found", f"The slide has not been scanned with {model}.")
        return slide, next((each for each in own if each.id == slide.shown), own[-1])

    def folder(self, id: str) -> Path:
        """Of a slide or a result."""
        return self.root / "jobs" / id

    def scan_path(self, result: Result) -> Path:
        return self.folder(result.slide) / result.plan.scan_file

    def progress(self, result: Result) -> tuple[Layout | None, int]:
        """What was found when the slide was opened, and how many tiles have an answer."""
        with suppress(InputError), StoredScan(self.scan_path(result)) as stored:  # A damaged one is made again.
            if stored.layout:
                if result.plan.kind == "slide":  # Encoders note each tile's quality.
                    return stored.layout, stored.rows("quality/rejected")
                return stored.layout, stored.answered(result.plan.key)
        return None, 0

    def summary(self, slide: Slide, result: Result) -> Summary | SlideSummary | None:
        file = self.folder(result.id) / (slide.stem + SUMMARY)
        if result.state != "done":
            return None
        return read_record(file, SlideSummary) if result.plan.kind == "slide" else read_record(file, Summary)

    def annotations_path(self, id: str, sha256: str) -> Path:
        return self.folder(id) / f"annotations-{sha256[:16]}"

    def upload_path(self, file_id: str, name: str) -> Path:
        """Readers may go by the suffix. The rest of a client's name never reaches the disk."""
        suffix = Path(name).suffix
        return self.root / "uploads" / file_id / f"slide{suffix if _SUFFIX.fullmatch(suffix) else ''}"

    def below_slide_folder(self, name: str) -> Path:
        if not (root := self.slide_folder):
            raise HttpError(409, "no_slide_folder", "To name slides by path, start the service with --slides DIR.")
        path = Path(os.path.normpath(root / name))
        if "\0" in name or not path.is_relative_to(root) or not Path(os.path.realpath(path)).is_relative_to(root):
            raise InputError("outside_folder", "The path leads outside the service's folder of slides.")
        if not os.path.exists(path):  # noqa: PTH110 - Path.exists raises for a name that is too long
            raise NotFoundError("slide_not_found", f"There is no {name[-200:]} in the service's folder of slides.")
        return path

    def slide_path(self, file_id: str, name: str, uploaded: bool) -> Path:
        """It is checked before each opening, since the folder of slides may have changed."""
        path = self.upload_path(file_id, name) if uploaded else self.below_slide_folder(name)
        check_inside(path, path.parent if uploaded else self.below_slide_folder(""))
        return path

    def scene(self, slide: Slide, layout: Layout | None) -> Scene:
        """Raises if the file is no longer the one whose tiles were found."""
        scene = Scene(self.slide_path(slide.file_id, slide.name, slide.uploaded), slide.scene)
        if layout:
            with reading():
                now = _identify(scene, (status := scene.path.stat()).st_mtime_ns, status.st_ctime_ns, status.st_size)
            if (now.bytes, now.sample_sha256) != (layout.slide.bytes, layout.slide.sample_sha256):
                message = "The slide's file has changed since it was scanned. Put it back, or add it as a new slide."
                raise HttpError(409, "slide_changed", message)
        return scene

    def add(self, file_id: str, name: str, uploaded: bool, plan: Plan) -> str:
        """Queue each scene of a file as a slide, and return the first one's id."""
        scenes = [Scene(self.slide_path(file_id, name, uploaded))]
        with suppress(InputError):  # Its scan fails for the same cause.
            scenes = find_scenes(scenes[0].path)
        if len(scenes) > MOST_SCENES:
            raise InputError("too_many_scenes", f"The file has {len(scenes):,} scenes, and may have {MOST_SCENES}.")
        common: dict[str, Any] = {"name": name, "uploaded": uploaded, "created": datetime.now(UTC)}
        with self.db.changing():
            for id, scene in zip(scene_ids(file_id, len(scenes)), scenes, strict=True):
                slide = self.db.save(Slide(id=id, scene=scene.number, scenes=len(scenes), **common))
                self.db.save(slide, shown=self.queue(slide, plan).id)
        return file_id

    def queue(self, slide: Slide, plan: Plan, **fields: Any) -> Result:
        """Ask for one more result. The earlier one of that model stays until this is done."""
        usable = [each.plan for each in self.results(slide.id) if each.state == "done" and each.has_features]
        redraw = any((each.scan_file, each.base) == (plan.scan_file, plan.base) for each in usable)
        fields |= {"lane": "redraw" if redraw else "scan", "has_features": redraw or not plan.settings.cascade}
        id = f"{slide.id}/results-{new_id()}"
        return self.db.save(Result(id=id, slide=slide.id, plan=self._applied(plan, slide), **fields))

    def show(self, id: str, plan: Plan) -> None:
        """Show the result of a plan. It is queued unless it is there already, or if it is the one that is shown."""
        with self.db.changing():
            slide, shown = self.find(id)
            plan, retiled = self._applied(plan, slide), plan.scan_file != shown.plan.scan_file
            if retiled and self.db.count(Label, "slide = ?", id):
                raise HttpError(
                    409,
                    "has_labels",
                    "That would cut the slide into other tiles than those that have labels. "
                    "Remove its labels, or add it again as a new slide.",
                )
            ready = [each for each in self.results(id) if each.plan == plan and each != shown and not each.error]
            result, revision = ready[-1] if ready else self.queue(slide, plan), slide.revision + (plan != shown.plan)
            tiled_at = revision if retiled and self.progress(shown)[0] else slide.tiled_at
            self.db.save(slide, shown=result.id, revision=revision, tiled_at=tiled_at)
            if shown.state != "done":
                self.db.delete(shown)

    def annotate(self, id: str, file: Path | None) -> None:
        """Take this file, or none, as the slide's annotations, and compute each model's result again."""
        sha256 = hash_file(file) if file else None
        with self.db.changing(), self.writing():
            slide = self.find(id)[0]
            if file and sha256:
                self.folder(id).mkdir(parents=True, exist_ok=True)
                move_durably(file, self.annotations_path(id, sha256))
            self._redraw(self.db.save(slide, annotations=sha256))

    def study(self) -> Study:
        return (self.db.get(SavedStudy, "study") or SavedStudy()).study

    def change_study(self, changes: dict[str, Any]) -> Study:
        """Other zones or hotspots are measured on every slide, from its stored scan."""
        with self.db.changing():
            study = self.db.save(SavedStudy(study=self.study().model_copy(update=changes))).study
            measures = study.measures()
            for shown in self.shown():
                if shown.plan.kind == "tiles" and shown.plan.settings.measures != measures and not shown.error:
                    self._redraw(self.find(shown.slide)[0])
        return study

    def _redraw(self, slide: Slide) -> None:
        shown = self.find(slide.id)[1]
        for plan in {each.plan.model: each.plan for each in self.results(slide.id)}.values():
            if plan.model != shown.plan.model:
                self.queue(slide, plan)
        self.show(slide.id, shown.plan)

    def _applied(self, plan: Plan, slide: Slide) -> Plan:
        """With the slide's annotations and the study's measures."""
        study = self.study() if plan.kind == "tiles" else Study()
        changes = {"region_sha256": slide.annotations, "measures": study.measures()}
        return plan.model_copy(update={"settings": plan.settings.model_copy(update=changes)})

    def is_running(self, result: Result) -> bool:
        """A run asks after each batch, also from another machine."""
        return bool(self.db.count(Result, "id = ? AND state = 'running'", result.id))

    def finish(self, result: Result, error: Cause | None) -> bool:
        """Record how a run ended, unless it has been stopped. A result replaces the earlier ones of its model."""
        with self.db.changing():
            if not self.is_running(result):
                return False
            self.db.save(result, state="failed" if error else "done", error=error)
            results, (slide, shown) = self.results(result.slide), self.find(result.slide)
            # Judging the slide as a whole may have changed answers that a viewer has read.
            if shown.id == result.id and (summary := self.summary(slide, shown)) and summary.warnings:
                self.db.save(slide, revision=slide.revision + 1)
            for each in results[: [each.id for each in results].index(result.id)]:
                # Other models' results at a scale that has been corrected are wrong.
                outdated = each.plan.model == result.plan.model or each.plan.settings.mpp != shown.plan.settings.mpp
                if outdated and not error and each != shown:
                    self.db.delete(each)
        return True

    def cancel(self, id: str) -> None:
        with self.db.changing():
            if (shown := self.find(id)[1]).state in ("queued", "running"):
                self.db.save(shown, state="failed", error=CANCELLED)

    def withdraw(self, result: Result) -> None:
        """Remove a result. A slide that shows it goes back to another model's, or keeps it if it has no other."""
        with self.db.changing():
            slide, plan = self.find(result.slide)[0], result.plan
            if slide.shown == result.id:
                done = (each for each in self.results(slide.id) if each.state == "done")
                others = [each for each in done if each.plan.model != plan.model]
                if not (others := [each for each in others if each.plan.scan_file == plan.scan_file]):
                    self.cancel(slide.id)
                    return
                earlier = next((each for each in others if each.plan == result.before), others[-1])
                self.db.save(slide, shown=earlier.id, revision=slide.revision + 1)
            self.db.delete(result)

    def delete(self, id: str, labels: Literal["keep", "delete"] | None) -> None:
        """Its files go first, so that this works on a full disk. So do those of a slide whose record was lost."""
        with self.db.changing():
            if not (_ID.fullmatch(id) and self.folder(id).exists()):
                self.find(id)
            if (own := self.db.select(Label, "slide = ?", id)) and not labels:
                message = f"The slide has labels on {len(own):,} of its tiles. Set `labels` to `keep` or `delete`."
                raise HttpError(409, "has_labels", message, "labels")
            shutil.rmtree(self.folder(id), ignore_errors=True)
            file_id = id.partition("-")[0]
            if not self.db.count(Slide, "id LIKE ? AND id != ?", f"{file_id}%", id):
                remove_upload(self.upload_path(file_id, "").parent)
            for label in own if labels == "keep" else ():
                self.db.save(label, slide=None)
            self.db.run("DELETE FROM slides WHERE id = ?", id)

    def remove_unused(self, id: str) -> None:
        """Remove those of a slide's files that no record names. A run that was stopped may have written them."""
        with self.db.changing():
            results = self.results(id)
            wanted = {path for each in results for path in (self.folder(each.id), self.scan_path(each))}
            wanted |= {self.annotations_path(id, each.plan.settings.region_sha256 or "") for each in results}
            for path in self.folder(id).glob("*-*") if results else [self.folder(id)]:
                if path.with_name(path.name.removesuffix("-journal")) not in wanted:
                    with suppress(OSError):
                        shutil.rmtree(path) if path.is_dir() else path.unlink()


def remove_upload(folder: Path) -> None:
    """On Windows or a network share, a file that is open may stay. It is then marked for the runner to remove."""
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        (folder / UNFINISHED).touch()


@lru_cache
def _identify(scene: Scene, *_stamp: int) -> SlideFile:
    """A viewer asks for each of its tiles, so a file is sampled again only if its times or size have changed."""
    return SlideFile.of(scene)
