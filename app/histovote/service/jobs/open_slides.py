"""The slides that are being viewed. Each stays open while tiles are asked for, since opening is slow."""

import asyncio
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from histovote.runtime.threads import pool
from histovote.service.errors import HttpError
from histovote.service.jobs.records import Result
from histovote.service.jobs.slides import Slides, Workspace
from histovote.service.settings import Settings
from histovote.slides.deep_zoom import DeepZoom
from histovote.slides.errors import reading
from histovote.slides.readers.open import open_slide
from histovote.slides.stored_scan import Layout, StoredScan

_MOST_OPEN = 3
"""Each has a cache of decoded pixels."""
_IDLE_SECONDS = 60


@dataclass(frozen=True)
class _Viewed:
    zoom: DeepZoom
    is_unchanged: Callable[[], bool]

    def jpeg(self, place: tuple[int, int, int]) -> bytes | None:
        return self.zoom.jpeg(*place) if self.is_unchanged() else None


class OpenSlides:
    """Used from the event loop alone."""

    def __init__(self) -> None:
        self._open: dict[str, tuple[asyncio.Future[_Viewed], asyncio.TimerHandle]] = {}
        """The least recently used first."""

    async def jpeg(self, settings: Settings, id: str, place: tuple[int, int, int]) -> bytes:
        """A slide that has changed is checked and opened again, so that other pixels are never shown under the map."""
        # A scan gives way between its batches to what waits for the shared pool, but not to other threads.
        while not (jpeg := await asyncio.wrap_future(pool().submit((await self._get(settings, id)).jpeg, place))):
            self.forget(id)
        return jpeg

    async def _get(self, settings: Settings, id: str) -> _Viewed:
        loop = asyncio.get_running_loop()
        opening = self.forget(id) or loop.run_in_executor(None, _open, settings, id)
        if len(self._open) == _MOST_OPEN:
            self.forget(next(iter(self._open)))
        self._open[id] = opening, loop.call_later(_IDLE_SECONDS, self.forget, id)
        try:
            return await asyncio.shield(opening)
        except Exception:
            self.forget(id)
            raise

    def forget(self, id: str) -> asyncio.Future[_Viewed] | None:
        """The slide is closed when its last reader has finished."""
        opening, timer = self._open.pop(id, (None, None))
        if timer:
            timer.cancel()
        return opening


def layout_of(slides: Slides, result: Result) -> Layout:
    if not (layout := slides.progress(result)[0]):
        raise HttpError(409, "not_open", f"The job is {result.state}, and its slide has not been opened.")
    return layout


def _open(settings: Settings, id: str) -> _Viewed:
    slides = Slides(Workspace.of(settings))
    record, result = slides.find(id)
    path, folder = slides.slide_path(record.file_id, record.name, record.uploaded), slides.folder(id)

    def stamp() -> object:
        """Far quicker than reading the records for each tile. A slide's folder goes when any process deletes it."""
        with suppress(OSError):
            return (now := path.stat()).st_ino, now.st_mtime_ns, now.st_ctime_ns, now.st_size, folder.exists()
        return None

    first, scene, scan = stamp(), slides.scene(record, layout_of(slides, result)), result.plan.settings
    with StoredScan(slides.scan_path(result)) as stored, ExitStack() as opened, reading():
        slide = opened.enter_context(open_slide(scene.path, scan.mpp, scan.tile_mpp, scene.number))
        zoom = DeepZoom(slide, stored.tissue.overview)
        weakref.finalize(zoom, opened.pop_all().close)
    return _Viewed(zoom, lambda: stamp() == first)
