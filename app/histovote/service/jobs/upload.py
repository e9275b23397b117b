"""Receiving a slide: as a file that streams to the workspace, or as a path below --slides."""

import json
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import parse_qs

from anyio import CapacityLimiter, from_thread, to_thread
from filelock import FileLock
from starlette.requests import Request

from histovote.files import flush
from histovote.service.errors import HttpError
from histovote.service.jobs.records import Plan, Slide
from histovote.service.jobs.workspace import UNFINISHED, Workspace, new_id, remove_upload
from histovote.service.settings import MB, Settings
from histovote.service.uploads import Body, Part

_RESERVE_BYTES = 256 * MB
"""How much of the workspace is taken at a time by an upload that states no length."""
_FORM_BYTES = 16_384
"""The most that a body holds beside its file."""
_SLOWEST = 100_000
"""An upload gets a second beyond --upload-timeout for every this many bytes that have arrived."""


async def receive_slide(request: Request, workspace: Workspace, settings: Settings, plan: Plan) -> str:
    """Queue the slide that a body holds or names. Nothing is kept of one that is refused or cut short."""
    most = settings.max_slide_mb * MB
    too_large = HttpError(413, "slide_too_large", f"The slide is over {settings.max_slide_mb:,} MB (--max-slide-mb).")
    body = Body(request, most + _FORM_BYTES, too_large, settings.upload_timeout, _SLOWEST)

    def receive() -> str:
        pieces = _from_loop(body.parts("file", "path") if body.is_form else body.chunks())
        part = next(pieces, None) if body.is_form else None
        if part is None or part.field == "path":
            return add_by_path(workspace, _read_path(pieces, body), plan)
        id, name = new_id(), PureWindowsPath(part.name or "").name[-255:] or "slide"
        with workspace.writing(), _unfinished(workspace, path := workspace.upload_path(id, name)):
            if (size := _write(workspace, path, pieces, body.length)) > most or not size:
                raise too_large if size else _no_slide()
            return workspace.add(id, name, True, plan)

    # On a thread of its own, so that slow uploads hold up no other request.
    return await to_thread.run_sync(receive, limiter=CapacityLimiter(1))


def add_by_path(workspace: Workspace, name: str, plan: Plan) -> str:
    path = workspace.below_slide_folder(name)
    if path.is_dir():
        raise HttpError(422, "not_a_file", "That is a folder. Name the slide's file: for DICOM, any one of its files.")
    return workspace.add(new_id(), path.relative_to(workspace.below_slide_folder("")).as_posix(), False, plan)


def remove_abandoned_uploads(workspace: Workspace) -> None:
    """Those that a process was receiving when it was killed, or that were open when they were deleted."""
    with workspace.db.changing():
        for lock in workspace.root.glob(f"uploads/*/{UNFINISHED}"):
            with suppress(OSError):
                FileLock(lock).acquire(blocking=False).lock.release()
                _settle(workspace, lock)


@contextmanager
def _unfinished(workspace: Workspace, path: Path) -> Iterator[None]:
    """Lend a new folder for an upload, which stays only if the block adds its slide."""
    lock = FileLock(marker := path.with_name(UNFINISHED))
    with workspace.db.changing():  # Or it might be taken for abandoned, between the lock's making and its taking.
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
        _settle(workspace, marker)


def _settle(workspace: Workspace, marker: Path) -> None:
    if workspace.db.count(Slide, "id LIKE ?", f"{marker.parent.name}%"):
        marker.unlink(missing_ok=True)
    else:
        remove_upload(marker.parent)


def _from_loop(pieces: AsyncIterator[Any]) -> Iterator[Any]:
    """A body's pieces, for a thread. A form may have only one part."""
    parts = 0
    while (piece := from_thread.run(anext, pieces, None)) is not None:
        parts += isinstance(piece, Part)
        if parts > 1:
            raise HttpError(422, "one_slide", "Send one slide in each request.")
        yield piece


def _write(workspace: Workspace, path: Path, pieces: Iterable[memoryview], length: int) -> int:
    """The file is given its length at once, so that uploads in any process count against the limit."""
    with path.open("wb") as file:
        reserved = 0
        for piece in pieces:
            if (needed := max(length, file.tell() + len(piece))) > reserved:
                with workspace.db.changing(), workspace.writing():
                    spare = workspace.check_room(needed - reserved)
                    reserved = file.truncate(needed + (0 if length else min(spare // 2, _RESERVE_BYTES)))
            file.write(piece)
        size = file.truncate()
    flush(path)
    flush(path.parent)
    return size


def _read_path(pieces: Iterable[bytes], body: Body) -> str:
    """The `path` of a JSON object or of a form."""
    data = b""
    for piece in pieces:
        if len(data := data + piece) > _FORM_BYTES:
            raise _no_slide()
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        if body.kind == b"application/json":
            return str.encode(json.loads(data)["path"]).decode()
        if data:
            return data.decode() if body.is_form else parse_qs(data.decode())["path"][0]
    raise _no_slide()


def _no_slide() -> HttpError:
    return HttpError(422, "no_slide", "Send a slide in the multipart field `file`, or give its `path` below --slides.")
