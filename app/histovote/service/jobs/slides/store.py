"""The slide jobs of a workspace: where their files lie, and each change of their state.

A job exists for as long as its `job.json` does. An upload is kept for as long as one of its scenes has a job.
"""

import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock

from histovote.errors import InputError, NotFoundError
from histovote.service.errors import Cause, HttpError
from histovote.service.jobs.slides.records import Plan, SlideJob, scene_ids
from histovote.service.jobs.slides.row_file import RowFile
from histovote.service.jobs.workspace import Workspace
from histovote.slides.errors import reading
from histovote.slides.identity import SlideFile
from histovote.slides.outputs.folder import read_record, write_record
from histovote.slides.readers.confinement import check_inside
from histovote.slides.readers.find import Scene, find_scenes

_ID = re.compile(r"[0-9a-f]{16}(-[0-9]{1,5})?")
_SUFFIX = re.compile(r"\.[A-Za-z0-9]{1,10}")
_RECORD = "job.json"
_MOST_KILLS = 5


def new_id() -> str:
    return secrets.token_hex(8)


@dataclass(frozen=True)
class JobFiles:
    folder: Path
    revision: int

    @property
    def corners(self) -> RowFile:
        """Each tile's `x` and `y`. A tile's row here is its number everywhere."""
        return RowFile(self.folder / "corners.rows")

    @property
    def answers(self) -> RowFile:
        return RowFile(self.folder / f"answers-{self.revision}.rows")

    @property
    def embeddings(self) -> RowFile:
        return RowFile(self.folder / "embeddings.rows")

    @property
    def overview(self) -> RowFile:
        """The `pixels` of the whole slide at low power."""
        return RowFile(self.folder / "overview.rows")

    @property
    def masks(self) -> RowFile:
        """Which of the overview's pixels are `tissue`, and which are `ink`."""
        return RowFile(self.folder / "masks.rows")

    @property
    def labels(self) -> Path:
        return self.folder / "labels.json"

    @property
    def results(self) -> Path:
        """Each revision has its own, since a run that was replaced may still be writing."""
        return self.folder / f"results-{self.revision}"


@dataclass(frozen=True)
class SlideJobs:
    workspace: Workspace

    def files(self, job: SlideJob) -> JobFiles:
        return JobFiles(self._folder(job.id), job.revision)

    def get(self, id: str) -> SlideJob:
        if job := self._read(id):
            return job
        raise _no_job()

    def all(self) -> list[SlideJob]:
        """Oldest first."""
        jobs = filter(None, (self._read(folder.name) for folder in self._own_folders("jobs")))
        return sorted(jobs, key=lambda job: (job.created, job.scene or 0))

    def unreadable(self) -> list[str]:
        """The ids of the jobs that `all` leaves out, since their records are damaged."""
        folders = self._own_folders("jobs")
        return sorted(each.name for each in folders if (each / _RECORD).exists() and not self._read(each.name))

    def upload_path(self, file_id: str, name: str) -> Path:
        """Readers may go by the suffix. The rest of a client's name never reaches the disk."""
        suffix = Path(name).suffix
        return self.workspace.root / "uploads" / file_id / f"slide{suffix if _SUFFIX.fullmatch(suffix) else ''}"

    def below_slide_folder(self, name: str) -> Path:
        if not (root := self.workspace.slide_folder):
            raise HttpError(409, "no_slide_folder", "To name slides by path, start the service with --slides DIR.")
        path = Path(os.path.normpath(root / name))
        if "\0" in name or not path.is_relative_to(root) or not Path(os.path.realpath(path)).is_relative_to(root):
            raise InputError("outside_folder", "The path leads outside the folder that --slides gave.")
        if not os.path.exists(path):  # noqa: PTH110 - Path.exists raises for a name that is too long
            raise NotFoundError("slide_not_found", "There is nothing at that path in the folder that --slides gave.")
        return path

    def slide_path(self, file_id: str, name: str, uploaded: bool) -> Path:
        """It is checked before each opening, since the folder of slides may have changed."""
        path = self.upload_path(file_id, name) if uploaded else self.below_slide_folder(name)
        check_inside(path, path.parent if uploaded else self.below_slide_folder(""))
        return path

    def scene(self, job: SlideJob) -> Scene:
        scene = Scene(self.slide_path(job.file_id, job.name, job.uploaded), job.scene)
        if job.layout:
            with reading():
                now, first = SlideFile.of(scene), job.layout.file
            if (now.bytes, now.sample_sha256) != (first.bytes, first.sample_sha256):
                raise InputError("slide_changed", "The file has changed since this job began. Send it as a new job.")
        return scene

    def add(self, file_id: str, name: str, uploaded: bool, plan: Plan) -> SlideJob:
        """Queue a job for each scene of a file, and return the first."""
        path = self.slide_path(file_id, name, uploaded)
        scenes = [Scene(path)]
        with suppress(InputError):  # Its job fails for the same cause.
            scenes = find_scenes(path)
        common: dict[str, Any] = {"name": name, "uploaded": uploaded, "plan": plan, "created": datetime.now(UTC)}
        ids = scene_ids(file_id, len(scenes))
        jobs = [SlideJob(id=id, scene=at.number, scenes=len(ids), **common) for id, at in zip(ids, scenes, strict=True)]
        with self.workspace.locked():
            for job in jobs:
                self._folder(job.id).mkdir(parents=True)
                self._save(job)
        return jobs[0]

    def claim(self, job: SlideJob) -> SlideJob | None:
        """Start a run, unless the job has changed since it was read."""
        with self.workspace.locked():
            return self._save(job, state="running", run=new_id()) if self._read(job.id) == job else None

    @contextmanager
    def writing(self, job: SlideJob) -> Iterator[None]:
        """Let a run write to its job, or raise if that has been cancelled, deleted or started again."""
        with self.workspace.locked():
            if (now := self._read(job.id)) is None or now.run != job.run:
                raise InputError("stopped", "The job no longer belongs to this run.")
            yield

    def update(self, job: SlideJob, **changes: Any) -> SlideJob:
        """Change the job of a run."""
        with self.writing(job):
            return self._save(self.get(job.id), **changes)

    def cancel(self, id: str) -> SlideJob:
        with self.workspace.locked():
            if (job := self.get(id)).state not in ("queued", "running"):
                return job
            return self._save(job, state="failed", error=Cause(code="cancelled", message="The scan was cancelled."))

    def scan_again(self, id: str, plan: Plan) -> SlideJob:
        """Queue a job again. It keeps whatever still holds under the new plan."""
        with self.workspace.locked():
            job = self.get(id)
            files, same_tiles = self.files(job), plan.has_tiles_of(job.plan)
            if not same_tiles and files.labels.exists():
                raise HttpError(
                    409,
                    "has_labels",
                    "That would cut the slide into other tiles than those that have labels. "
                    "Remove its labels, or send the slide again as a new job.",
                )
            if not same_tiles or plan.base != job.plan.base:
                files.embeddings.path.unlink(missing_ok=True)
            if plan != job.plan:
                files.answers.path.unlink(missing_ok=True)
                for results in files.folder.glob("results-*"):
                    shutil.rmtree(results, ignore_errors=True)
                job = job.model_copy(update={"plan": plan, "revision": job.revision + 1})
            return self._save(job, state="queued", error=None, killed_at=(), layout=job.layout if same_tiles else None)

    def requeue_running(self, *, killed: bool) -> None:
        """A slide that keeps ending the service, perhaps for lack of memory, is given up."""
        with self.workspace.locked():
            for job in (each for each in self.all() if each.state == "running"):
                done = len(self.files(job).answers)
                kills = (*(at for at in job.killed_at if at == done), done) if killed else ()
                if len(kills) < _MOST_KILLS:
                    self._save(job, state="queued", killed_at=kills)
                else:
                    message = f"The service ended {len(kills)} times at this point of the slide. It may lack memory."
                    self._save(job, state="failed", error=Cause(code="killed", message=message))

    def delete(self, id: str) -> None:
        """Also a job whose record can't be read, or its upload would stay for ever."""
        with self.workspace.locked():
            if not _ID.fullmatch(id) or not (record := self._folder(id) / _RECORD).exists():
                raise _no_job()
            record.unlink()
        self.remove_unused()

    def remove_unused(self) -> None:
        """Remove the files of deleted jobs, and uploads that have no job and that no process is receiving."""
        with self.workspace.locked():
            unused = [folder for folder in self._own_folders("jobs") if not (folder / _RECORD).exists()]
            wanted = {folder.name.partition("-")[0] for folder in self._own_folders("jobs") if folder not in unused}
            for folder in self._own_folders("uploads"):
                if folder.name not in wanted:
                    with suppress(OSError), FileLock(folder / ".lock", blocking=False):
                        unused.append(folder)
        for folder in unused:
            shutil.rmtree(folder, ignore_errors=True)

    def _folder(self, id: str) -> Path:
        return self.workspace.root / "jobs" / id

    def _own_folders(self, kind: str) -> list[Path]:
        """Anything else that lies there is not the service's to remove."""
        return [folder for folder in self.workspace.root.glob(f"{kind}/*/") if _ID.fullmatch(folder.name)]

    def _read(self, id: str) -> SlideJob | None:
        return read_record(self._folder(id) / _RECORD, SlideJob) if _ID.fullmatch(id) else None

    def _save(self, job: SlideJob, **changes: Any) -> SlideJob:
        job = job.model_copy(update=changes)
        job = job if job.state == "running" else job.model_copy(update={"run": None})
        write_record(self._folder(job.id) / _RECORD, job)
        self.workspace.notify()
        return job


def _no_job() -> NotFoundError:
    return NotFoundError("slide_not_found", "There is no such slide. It may have been deleted.")
