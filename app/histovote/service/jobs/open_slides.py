"""The slides that are being viewed. Each stays open while tiles are asked for, since opening is slow."""

import asyncio
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress

from histovote.runtime.threads import pool
from histovote.service.errors import HttpError
from histovote.service.jobs.records import Result
from histovote.service.jobs.workspace import Workspace
from histovote.slides.deep_zoom import DeepZoom
from histovote.slides.errors import reading
from histovote.slides.readers.open import open_slide
from histovote.slides.stored_scan import Layout, StoredScan

_MOST_OPEN = 3
"""Each has a cache of decoded pixels."""
_IDLE_SECONDS = 60


_Reader = Callable[[tuple[int, int, int]], bytes | None]
"""Gives the JPEG at a level, column and row, or None once the slide has changed."""


class OpenSlides:
    """Used from the event loop alone."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._open: dict[str, tuple[asyncio.Future[_Reader], asyncio.TimerHandle]] = {}
        """The least recently used first."""

    async def jpeg(self, id: str, place: tuple[int, int, int]) -> bytes:
        """A slide that has changed is checked and opened again, so that other pixels are never shown under the map."""
        # A scan gives way between its batches to what waits for the shared pool, but not to other threads.
        while not (jpeg := await asyncio.wrap_future(pool().submit(await self._reader(id), place))):
            self.forget(id)
        return jpeg

    async def _reader(self, id: str) -> _Reader:
        loop = asyncio.get_running_loop()
        opening = self.forget(id) or loop.run_in_executor(None, _open, self._workspace, id)
        if len(self._open) == _MOST_OPEN:
            self.forget(next(iter(self._open)))
        self._open[id] = opening, loop.call_later(_IDLE_SECONDS, self.forget, id)
        try:
            return await asyncio.shield(opening)
        except Exception:
            self.forget(id)
            raise

    def forget(self, id: str) -> asyncio.Future[_Reader] | None:
        """The slide is closed when its last reader has finished."""
        opening, timer = self._open.pop(id, (None, None))
        if timer:
            timer.cancel()
        return opening


def layout_of(workspace: Workspace, result: Result) -> Layout:
    if not (layout := workspace.progress(result)[0]):
        raise HttpError(409, "not_open", f"The job is {result.state}, and its slide has not been opened.")
    return layout


def _open(workspace: Workspace, id: str) -> _Reader:
    record, result = workspace.find(id)
    path, folder = workspace.slide_path(record.file_id, record.name, record.uploaded), workspace.folder(id)

    def stamp() -> object:
        """Far quicker than reading the records for each tile. A slide's folder goes when any process deletes it."""
        with suppress(OSError):
            return (now := path.stat()).st_ino, now.st_mtime_ns, now.st_ctime_ns, now.st_size, folder.exists()
        return None

    first, scene, scan = stamp(), workspace.scene(record, layout_of(workspace, result)), result.plan.settings
    with StoredScan(workspace.scan_path(result)) as stored, ExitStack() as opened, reading():
        slide = opened.enter_context(open_slide(scene.path, scan.mpp, scan.tile_mpp, scene.number))
        zoom = DeepZoom(slide, stored.tissue.overview)
        weakref.finalize(zoom, opened.pop_all().close)
    return lambda place: zoom.jpeg(*place) if stamp() == first else None
