"""The parts that routes share, and the way from a request's body to its results."""

import asyncio
import io
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Annotated

from fastapi import Path, Request
from pydantic import Field
from python_multipart.multipart import parse_options_header

from histovote.imaging.picture import Header
from histovote.imaging.resample import MAX_MPP, MIN_MPP
from histovote.imaging.windows import Windows
from histovote.model.card import Card
from histovote.model.model import Model
from histovote.names import FusionRule
from histovote.records import Record
from histovote.registry import Version
from histovote.runtime.pipeline import pipeline
from histovote.runtime.tables import Table
from histovote.runtime.work import Finish, Finished, Input, Queue, Stage, Submission
from histovote.service.admission import Admission, Reservation
from histovote.service.errors import HttpError
from histovote.service.middleware import add_log_fields
from histovote.service.model_cache import ModelCache
from histovote.service.monitoring import Metrics, log, traceback_fields
from histovote.service.settings import MB, Settings
from histovote.service.uploads import FIELD, Form, Parsed, Upload, in_turn, parse_json, read_chunks, stated_length

Mpp = Annotated[float, Field(ge=MIN_MPP, le=MAX_MPP)]
Ref = Annotated[str, Path(description="`name`, `name@3` or `name@alias`.")]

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
    def __init__(self, settings: Settings, cache: Callable[[Settings, Metrics], ModelCache]) -> None:
        self.settings, self.metrics = settings, Metrics()
        self.models = cache(settings, self.metrics)
        self.registry = self.models.registry
        self.admission = Admission(settings.queue_mb * MB, settings.queue_tiles)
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
    """A request that holds its place for the block. One that doesn't fit is refused before its body is read."""

    def __init__(self, request: Request, most_mb: int | None = None) -> None:
        self._request, self._service = request, service_of(request)
        self._most_mb = min(most_mb or self._service.settings.max_body_mb, self._service.settings.max_body_mb)
        if (length := stated_length(request)) > self._most_mb * MB:
            raise self._too_large()
        super().__init__(self._service.admission, length)

    async def body(self) -> bytes:
        await self._feed((body := io.BytesIO()).write)
        return body.getvalue()

    async def uploads(self) -> list[Upload]:
        """The files of a multipart body, or any other body as one file."""
        kind, options = parse_options_header(self._request.headers.get("content-type", ""))
        if kind == b"multipart/form-data":
            with (form := Form(self._service.settings.max_files)).parsing(options.get(b"boundary")) as write:
                await self._feed(write)
            uploads = form.uploads
        else:
            uploads = [Upload(None, data)] if (data := await self.body()) or kind else []
        if not uploads:
            raise HttpError(422, "no_files", f"Send images in the multipart field `{FIELD}`, or one image as the body.")
        self.add_work(len(uploads))
        return uploads

    async def upload(self) -> Upload:
        if len(uploads := await self.uploads()) > 1:
            raise HttpError(422, "one_image", f"This route takes one image a request, not {len(uploads):,}.")
        return uploads[0]

    async def _feed(self, write: Callable[[bytes], object]) -> None:
        async for chunk in read_chunks(self._request, self._service.settings, self._most_mb * MB, self._too_large):
            self.add_bytes(len(chunk))
            write(chunk)

    def _too_large(self) -> HttpError:
        advice = " (--max-body-mb). Send fewer files in each request, or send a whole slide to /api/v1/slides"
        advice *= self._most_mb == self._service.settings.max_body_mb
        return HttpError(413, "body_too_large", f"The body is over {self._most_mb:,} MB{advice}.")

    @asynccontextmanager
    async def model(self, ref: str) -> AsyncIterator[Model]:
        async with self._service.models.use(ref) as model:
            add_log_fields(self._request.scope, model=f"{model.card.name}@{model.card.version}")
            yield model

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

        add_log_fields(self._request.scope, images=len(images))
        metrics, loop, ended = self._service.metrics, asyncio.get_running_loop(), asyncio.Event()
        queue = Queue(stage, on_batch=partial(metrics.count_batch, card) if card else None)
        submission = Submission(queue, images, charged, finish, on_large=lambda pixels: self.add_work(pixels=pixels))
        queued, future = time.perf_counter(), pipeline().submit(submission)
        future.add_done_callback(lambda _: loop.call_soon_threadsafe(ended.set))
        # The body has been read, so the next message says that the client has gone.
        gone = asyncio.ensure_future(self._request.receive())
        gone.add_done_callback(lambda _: submission.abandon())
        try:
            await ended.wait()  # The request holds the model, and its place, until no thread is using them.
        finally:
            gone.cancel()
        if submission.started:
            metrics.queue_seconds.observe(submission.started - queued)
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
        self._service.models.request_self_test()
        raise HttpError(500, "inference_failed", "Inference failed. The log has the cause.")


async def read_json(request: Request, kind: type[Parsed], code: str, advice: str, most_mb: int = 1) -> Parsed:
    """Every body of JSON is read here: as `kind`, or else it gets a 422 with this code and advice."""
    with Admitted(request, most_mb) as admitted:
        body = await admitted.body()
        try:
            return await in_turn(len(body), lambda: parse_json(body, kind))
        except ValueError as error:
            raise HttpError(422, code, f"{advice} {error}.") from None
