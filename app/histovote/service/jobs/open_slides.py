"""The slides that are being viewed. Each stays open while tiles are asked for, since opening is slow."""

import asyncio
import weakref
from contextlib import ExitStack

from histovote.service.errors import HttpError
from histovote.service.jobs.records import Result
from histovote.service.jobs.slides import Slides
from histovote.slides.deep_zoom import DeepZoom
from histovote.slides.errors import reading
from histovote.slides.readers.find import Scene
from histovote.slides.readers.open import open_slide
from histovote.slides.stored_scan import Layout, StoredScan

_MOST_OPEN = 3
"""Each has a cache of decoded pixels."""
_IDLE_SECONDS = 60


class OpenSlides:
    """Used from the event loop alone."""

    def __init__(self) -> None:
        self._open: dict[str, tuple[asyncio.Future[DeepZoom], asyncio.TimerHandle]] = {}
        """The least recently used first."""

    async def get(self, slides: Slides, id: str) -> DeepZoom:
        """The file is checked each time, so that other pixels are never shown under the map."""
        loop, (scene, result) = asyncio.get_running_loop(), await asyncio.to_thread(_checked, slides, id)
        opening = self.forget(id) or loop.run_in_executor(None, _open, slides, scene, result)
        if len(self._open) == _MOST_OPEN:
            self.forget(next(iter(self._open)))
        self._open[id] = opening, loop.call_later(_IDLE_SECONDS, self.forget, id)
        try:
            return await asyncio.shield(opening)
        except Exception:
            self.forget(id)
            raise

    def forget(self, id: str) -> asyncio.Future[DeepZoom] | None:
        """The slide is closed when its last reader has finished."""
        opening, timer = self._open.pop(id, (None, None))
        if timer:
            timer.cancel()
        return opening


def layout_of(slides: Slides, result: Result) -> Layout:
    if not (layout := slides.progress(result)[0]):
        raise HttpError(409, "not_open", f"The job is {result.state}, and its slide has not been opened.")
    return layout


def _checked(slides: Slides, id: str) -> tuple[Scene, Result]:
    slide, result = slides.find(id)
    return slides.scene(slide, layout_of(slides, result)), result


def _open(slides: Slides, scene: Scene, result: Result) -> DeepZoom:
    settings = result.plan.settings
    with StoredScan(slides.scan_path(result)) as stored, ExitStack() as opened, reading():
        slide = opened.enter_context(open_slide(scene.path, settings.mpp, settings.tile_mpp, scene.number))
        zoom = DeepZoom(slide, stored.tissue.overview)
        weakref.finalize(zoom, opened.pop_all().close)
    return zoom
