"""The slides that are being viewed. Each stays open while tiles are asked for, since opening is slow."""

import asyncio
import weakref
from contextlib import ExitStack

from histovote.service.jobs.slides.records import SlideJob
from histovote.service.jobs.slides.store import SlideJobs
from histovote.slides.deep_zoom import DeepZoom
from histovote.slides.errors import reading
from histovote.slides.readers.open import open_slide

_MOST_OPEN = 3
"""Each has a cache of decoded pixels."""
_IDLE_SECONDS = 60


class OpenSlides:
    """Used from the event loop alone."""

    def __init__(self, jobs: SlideJobs) -> None:
        self._jobs = jobs
        self._open: dict[str, tuple[asyncio.Future[DeepZoom], asyncio.TimerHandle]] = {}
        """The least recently used first."""

    async def get(self, job: SlideJob) -> DeepZoom:
        loop = asyncio.get_running_loop()
        opening = self.forget(job.id) or loop.run_in_executor(None, self._open_slide, job)
        if len(self._open) == _MOST_OPEN:
            self.forget(next(iter(self._open)))
        self._open[job.id] = opening, loop.call_later(_IDLE_SECONDS, self.forget, job.id)
        try:
            return await asyncio.shield(opening)
        except Exception:
            self.forget(job.id)
            raise

    def forget(self, id: str) -> asyncio.Future[DeepZoom] | None:
        """The slide is closed when its last reader has finished."""
        opening, timer = self._open.pop(id, (None, None))
        if timer:
            timer.cancel()
        return opening

    def _open_slide(self, job: SlideJob) -> DeepZoom:
        scene, settings = self._jobs.scene(job), job.plan.settings
        assert job.layout
        overview = self._jobs.files(job).overview.read_whole(job.layout.overview_height)
        with ExitStack() as opened, reading():
            slide = opened.enter_context(open_slide(scene.path, settings.mpp, settings.tile_mpp, scene.number))
            zoom = DeepZoom(slide, overview["pixels"])
            weakref.finalize(zoom, opened.pop_all().close)
        return zoom
