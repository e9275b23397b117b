"""Receiving a slide: as a file that streams to the workspace, or as a path below --slides."""

import asyncio
import io
import json
from contextlib import ExitStack, suppress
from pathlib import PureWindowsPath
from typing import BinaryIO
from urllib.parse import parse_qs

from filelock import FileLock
from python_multipart.multipart import parse_options_header
from starlette.requests import Request

from histovote.files import flush
from histovote.service.errors import HttpError
from histovote.service.jobs.records import Plan, Slide
from histovote.service.jobs.slides import UNFINISHED, Slides, Workspace, new_id, remove_upload
from histovote.service.settings import MB, Settings
from histovote.service.uploads import Form, read_chunks, stated_length

_RESERVE_BYTES = 256 * MB
"""How much of the workspace is taken at a time by an upload that states no length."""
_FORM_BYTES = 16_384
"""The most that a body holds beside its file."""
_SLOWEST = 100_000
"""An upload gets a second beyond --upload-timeout for every this many bytes that have arrived."""


async def receive_slide(request: Request, slides: Slides, settings: Settings, plan: Plan) -> str:
    """Queue the slide that a body holds or names. Nothing is kept of one that is refused or cut short."""
    kind, options = parse_options_header(request.headers.get("content-type", ""))
    if kind != b"multipart/form-data":
        return await asyncio.to_thread(add_by_path, slides, await _read_path(request, settings, kind), plan)
    form = _SlideForm(slides, stated_length(request), most := settings.max_slide_mb)
    try:
        with form.parsing(options.get(b"boundary")) as write:
            async for data in read_chunks(request, settings, most * MB + _FORM_BYTES, form.too_large, _SLOWEST):
                await asyncio.to_thread(write, data)
        return await asyncio.to_thread(form.finish, plan)
    finally:
        await asyncio.to_thread(form.cleanup.close)


def add_by_path(slides: Slides, name: str, plan: Plan) -> str:
    path = slides.below_slide_folder(name)
    if path.is_dir():
        raise HttpError(422, "not_a_file", "That is a folder. Name the slide's file: for DICOM, any one of its files.")
    return slides.add(new_id(), path.relative_to(slides.below_slide_folder("")).as_posix(), False, plan)


def remove_abandoned_uploads(workspace: Workspace) -> None:
    """Those that a process was receiving when it was killed, or that were open when they were deleted."""
    with workspace.db.changing():
        for lock in workspace.root.glob(f"uploads/*/{UNFINISHED}"):
            with suppress(OSError):
                FileLock(lock).acquire(blocking=False).lock.release()
                lock.unlink(missing_ok=True)
                if not workspace.db.count(Slide, "id LIKE ?", f"{lock.parent.name}%"):
                    remove_upload(lock.parent)


class _SlideForm(Form):
    fields = ("file", "path")

    def __init__(self, slides: Slides, length: int, most_mb: int) -> None:
        super().__init__(max_files=2)
        self.cleanup = ExitStack()
        self._slides, self._workspace, self._length, self._most_mb = slides, slides.workspace, length, most_mb
        self._id, self._reserved = new_id(), 0
        self._file: BinaryIO | None = None

    def on_headers_finished(self) -> None:
        if self.uploads:
            raise HttpError(422, "one_slide", "Send one slide in each request.")
        super().on_headers_finished()
        if self.field == "file":
            self.name = PureWindowsPath(self.name or "").name[-255:] or "slide"
            path = self._slides.upload_path(self._id, self.name)
            with self._workspace.db.changing(), self._workspace.writing():
                path.parent.mkdir(parents=True)
                self._discard = self.cleanup.enter_context(ExitStack())
                self._discard.callback(remove_upload, path.parent)
                self.cleanup.callback(path.with_name(UNFINISHED).unlink, missing_ok=True)
                self.cleanup.enter_context(FileLock(path.with_name(UNFINISHED), thread_local=False))
                self._file = self.cleanup.enter_context(io.FileIO(path, "w"))
            self._reserve(self._length)

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        if not self._file:
            if end - start + self.data.tell() > _FORM_BYTES:
                raise _no_slide()
            return super().on_part_data(data, start, end)
        if (size := self._file.tell() + end - start) > self._most_mb * MB:
            raise self.too_large()
        self._reserve(size)
        with self._workspace.writing():
            while start < end:
                start += self._file.write(memoryview(data)[start:end])
        return None

    def too_large(self) -> HttpError:
        return HttpError(413, "slide_too_large", f"The slide is over {self._most_mb:,} MB (--max-slide-mb).")

    def _reserve(self, size: int) -> None:
        """The file is given its length at once, so that uploads in any process count against the limit."""
        if self._file and size > self._reserved:
            with self._workspace.db.changing(), self._workspace.writing():
                spare = self._workspace.check_room(size - self._reserved)
                self._reserved = size + (0 if self._length else min(spare // 2, _RESERVE_BYTES))
                self._file.truncate(self._reserved)

    def finish(self, plan: Plan) -> str:
        if not self.uploads or not (self._file.tell() if self._file else self.uploads[0].data):
            raise _no_slide()
        if not self._file or not self.name:
            return add_by_path(self._slides, self.uploads[0].data.decode(errors="replace"), plan)
        with self._workspace.writing():
            self._file.truncate()
            path = self._slides.upload_path(self._id, self.name)
            for each in (path, path.parent):
                flush(each)
        self._slides.add(self._id, self.name, True, plan)
        self._discard.pop_all()
        return self._id


async def _read_path(request: Request, settings: Settings, kind: bytes) -> str:
    """The `path` of a JSON object or of a plain form."""
    text = b"".join([data async for data in read_chunks(request, settings, _FORM_BYTES, _no_slide)])
    try:
        path = json.loads(text)["path"] if kind == b"application/json" else parse_qs(text.decode())["path"][0]
        return str.encode(path).decode()
    except (ValueError, LookupError, TypeError, RecursionError):
        raise _no_slide() from None


def _no_slide() -> HttpError:
    return HttpError(422, "no_slide", "Send a slide in the multipart field `file`, or give its `path` below --slides.")
