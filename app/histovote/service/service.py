"""The parts that routes share, and the way from a request's body to its results."""

import asyncio
import io
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Annotated, Any

from fastapi import Path, Request
from pydantic import Field

from histovote.imaging.picture import Header
from histovote.imaging.resample import MAX_MPP, MIN_MPP
from histovote.imaging.windows import Windows
from histovote.model.card import Card
from histovote.names import FusionRule
from histovote.records import Record
from histovote.registry import Version
from histovote.runtime.pipeline import pipeline
from histovote.runtime.tables import Table
from histovote.runtime.work import Finish, Finished, Input, Queue, Stage
from histovote.service.admission import Admission, Reservation
from histovote.service.errors import HttpError
from histovote.service.middleware import add_log_fields
from histovote.service.model_cache import Entry, Key, ModelCache
from histovote.service.monitoring import Metrics, log, traceback_fields
from histovote.service.settings import MB, Settings
from histovote.service.uploads import FIELD, Body, Parsed, Part, Upload, in_turn, parse_json, too_many_files

Mpp = Annotated[float, Field(ge=MIN_MPP, le=MAX_MPP)]
Ref = Annotated[str, Path(description="`name`, `name@3` or `name@alias`.")]

CLIENT_GONE = "client_gone"
"""In a request's state, a future that ends with its connection. It costs less than a task that waits to hear so."""

NO_NETWORK = Stage(lambda tiles: tiles)
"""For an image that goes through the pipeline only for its limits on the large images that are held in memory."""


class Options(Record):
    """How a request wants its images classified."""

    fusion: FusionRule | None = None
    """How members are combined. By default, the model's own rule."""
    mpp: Mpp | None = None
    """The images' micrometres per pixel, in place of what their files say."""
    cascade: bool = False
    """Let the cheapest member answer alone when it is sure."""
    grid: bool = False
    """Add each window's answer, for an image larger than a tile."""


class Service:
    def __init__(self, settings: Settings, cache: type[ModelCache] = ModelCache) -> None:
        self.settings, self.metrics = settings, Metrics()
        self.models = cache(settings, self.metrics)
        self.registry = self.models.registry
        self.admission = Admission(settings.queue_mb * MB, settings.queue_tiles)
        self.background: list[AbstractAsyncContextManager[None]] = []
        """What runs for as long as the service does."""
        self.stopping = False
        self.metrics.queue_tiles.set_function(lambda: self.admission.tiles.used)
        self.metrics.queue_bytes.set_function(lambda: self.admission.bytes.used)
        self.metrics.stale.set_function(lambda: len(self.models.stale))
        self.metrics.ready.set_function(lambda: self.not_ready_reason is None)

    @property
    def not_ready_reason(self) -> str | None:
        """Why no more requests should be sent here. A full queue is no reason: it empties by itself."""
        return "The service is shutting down." if self.stopping else self.models.fault

    async def resolve(self, ref: str) -> Version:
        """The version that is loaded for a ref, or else the one that a request would load."""
        return self.models.serving().get(ref) or await asyncio.to_thread(self.registry.resolve, ref)


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


class Admitted(Reservation):
    """A request that holds its place and its model for the block. If it doesn't fit, its body is never read."""

    def __init__(self, request: Request, most_mb: int | None = None) -> None:
        self._request, self._service = request, service_of(request)
        self._entry: Entry | None = None
        settings, advice = self._service.settings, ""
        if most_mb is None or most_mb >= settings.max_body_mb:
            most_mb = settings.max_body_mb
            advice = " (--max-body-mb). Send fewer files in each request, or send a whole slide to /api/v1/slides"
        too_large = HttpError(413, "body_too_large", f"The body is over {most_mb:,} MB{advice}.")
        self._body = Body(request, most_mb * MB, too_large, settings.upload_timeout)
        super().__init__(self._service.admission, self._body.length)

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        if self._entry:
            self._service.models.release(self._entry)

    async def body(self) -> bytes:
        body = io.BytesIO()
        async for chunk in self._body.chunks():
            self.add_bytes(body.write(chunk))
        return body.getvalue()

    async def uploads(self) -> list[Upload]:
        """The files of a multipart body, or any other body as one file."""
        files: list[tuple[str | None, io.BytesIO]] = []
        if not self._body.is_form:
            uploads = [Upload(None, data)] if (data := await self.body()) or self._body.kind else []
        else:
            async for piece in self._body.parts(FIELD):
                if not isinstance(piece, Part):
                    self.add_bytes(files[-1][1].write(piece))
                elif len(files) == self._service.settings.max_files:
                    raise too_many_files(len(files))
                else:
                    files.append((piece.name, io.BytesIO()))
            uploads = [Upload(name, file.getvalue()) for name, file in files]
        if not uploads:
            raise HttpError(422, "no_files", f"Send images in the multipart field `{FIELD}`, or one image as the body.")
        self.add_work(len(uploads))
        return uploads

    async def upload(self) -> Upload:
        if len(uploads := await self.uploads()) > 1:
            raise HttpError(422, "one_image", f"This route takes one image a request, not {len(uploads):,}.")
        return uploads[0]

    async def model(self, ref: Key) -> Any:
        """The Model for a ref, or the Embedder for an encoder's name."""
        self._entry = await self._service.models.acquire(ref)
        add_log_fields(self._request.scope, model=self._entry.target.title)
        return self._entry.model

    async def run(
        self,
        stage: Stage,
        images: Sequence[Input],
        prepare: Callable[[Header], Windows],
        finish: Finish[Table],
        card: Card | None = None,
    ) -> Finished[Table]:
        """Send images through the pipeline, until the client leaves. Their batches are counted under `card`."""

        def charged(_: int, header: Header) -> Windows:
            if len(windows := prepare(header)) > 1:
                self.add_work(windows=len(windows) - 1)
            return windows

        def abandon(_: object) -> None:
            queue.abandon()

        add_log_fields(self._request.scope, images=len(images))
        metrics, loop, ended = self._service.metrics, asyncio.get_running_loop(), asyncio.Event()
        on_batch = partial(metrics.count_batch, card) if card else None
        queue = Queue(stage, charged, finish, on_batch=on_batch, on_large=lambda pixels: self.add_work(pixels=pixels))
        queued, future = time.perf_counter(), pipeline().submit(queue, images)
        future.add_done_callback(lambda _: loop.call_soon_threadsafe(ended.set))
        gone = self._request.scope.get("state", {}).get(CLIENT_GONE) or loop.create_future()
        gone.add_done_callback(abandon)
        await ended.wait()  # The request holds the model, and its place, until no thread is using them.
        gone.remove_done_callback(abandon)
        if queue.started:
            metrics.queue_seconds.observe(queue.started - queued)
        if (error := future.exception()) is None:
            return future.result()
        if isinstance(error, HttpError):
            raise error
        cause, error.__traceback__ = traceback_fields(error), None
        if isinstance(error, InterruptedError):  # Logs and metrics give this the status that nginx does.
            raise HttpError(499, "client_gone", "The client left before its answer was ready.")
        # The runtime's own errors say what is wrong with the device, and it is never told a file's name.
        detail = {"message": str(error)[:500]} if type(error).__module__.startswith("onnxruntime") else {}
        log("batch_failed", logging.ERROR, images=len(images), **detail, **cause)
        await self._service.models.request_self_test()
        raise HttpError(500, "inference_failed", "Inference failed. The log has the cause.")


async def read_json(request: Request, kind: type[Parsed], code: str, advice: str, most_mb: int = 1) -> Parsed:
    """Every body of JSON is read here: as `kind`, or else it gets a 422 with this code and advice."""
    with Admitted(request, most_mb) as admitted:
        body = await admitted.body()
        try:
            return await in_turn(len(body), lambda: parse_json(body, kind))
        except ValueError as error:
            raise HttpError(422, code, f"{advice} {error}.") from None
