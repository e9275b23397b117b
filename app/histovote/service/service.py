"""The parts that routes share, and the way from a request's images to their results."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractContextManager, asynccontextmanager
from functools import partial

from starlette.requests import Request

from histovote.imaging.picture import Header
from histovote.imaging.windows import Windows
from histovote.model.model import Model
from histovote.model.result_dicts import ResultDict, with_failures
from histovote.runtime.pipeline import pipeline
from histovote.runtime.tables import Table
from histovote.runtime.work import Finish, Finished, Input, Prepare, Queue, Submission
from histovote.service.admission import Admission, Reservation
from histovote.service.errors import HttpError
from histovote.service.middleware import add_log_fields
from histovote.service.models.loaded import LoadedModels
from histovote.service.models.registry import ServedRegistry
from histovote.service.monitoring.logs import log, traceback_fields
from histovote.service.monitoring.metrics import Metrics
from histovote.service.options import Options
from histovote.service.settings import MB, Settings
from histovote.service.uploads import body_too_large, stated_length, while_connected

_GRID_BYTES = 2000
"""About what one window of a grid holds until the answer is sent."""


class Service:
    def __init__(
        self, settings: Settings, models: LoadedModels, metrics: Metrics, admission: Admission | None = None
    ) -> None:
        """A worker is given the `admission` that it shares with the others."""
        self.settings = settings
        self.registry = ServedRegistry(settings)
        self.models = models
        self.metrics = metrics
        self.admission = admission or Admission(settings.queue_mb * MB, settings.queue_tiles)
        self.stopping = False
        self.metrics.queue_tiles.set_function(lambda: self.admission.tiles.used)
        self.metrics.queue_bytes.set_function(lambda: self.admission.bytes.used)
        self.metrics.ready.set_function(lambda: self.not_ready_reason is None)

    @property
    def not_ready_reason(self) -> str | None:
        """Why no more requests should be sent here. A full queue is no reason: it empties by itself."""
        return "The service is shutting down." if self.stopping else self.models.fault

    def admit(self, request: Request) -> AbstractContextManager[Reservation]:
        """Refuse a request before its body is read, or hold its place for the block."""
        if (length := stated_length(request)) > self.settings.max_body_mb * MB:
            raise body_too_large(self.settings.max_body_mb, self.settings)
        return self.admission.admit(length)

    @asynccontextmanager
    async def use_model(
        self, request: Request, reservation: Reservation, ref: str, images: int
    ) -> AsyncIterator[Model]:
        """Charge for the images of a body that has been read, and lend the model until the client leaves."""
        reservation.add_images(images)
        # In this order, a client that leaves can't interrupt a load.
        async with self.models.use(ref) as model, while_connected(request):
            add_log_fields(request.scope, model=f"{model.card.name}@{model.card.version}", images=images)
            yield model

    async def classify(
        self, model: Model, images: Sequence[Input], options: Options, reservation: Reservation
    ) -> list[ResultDict]:
        """A result for each image, in order."""

        def prepare(_: int, header: Header) -> Windows:
            windows = model.prepare(header, options.mpp)
            if options.grid:
                reservation.add_bytes(len(windows) * _GRID_BYTES)
            return windows

        queue = Queue(model.stage(options.cascade), on_batch=partial(self.metrics.count_batch, model.card))
        finish = model.result_builder(options.fusion, options.grid)
        results = with_failures(await self.run(queue, images, prepare, finish, reservation))
        self.metrics.count_results(model.card, results)
        return results

    async def run(
        self, queue: Queue, images: Sequence[Input], prepare: Prepare, finish: Finish[Table], reservation: Reservation
    ) -> Finished[Table]:
        """Send a request's images through the pipeline, and charge the request for their pixels and windows."""

        def charged(number: int, header: Header) -> Windows:
            if len(windows := prepare(number, header)) > 1:
                reservation.add_windows(len(windows) - 1)
            return windows

        submission = Submission(queue, images, charged, finish, on_large=reservation.expect_pixels)
        queued = time.perf_counter()
        future, ended, loop = pipeline().submit(submission), asyncio.Event(), asyncio.get_running_loop()
        future.add_done_callback(lambda _: loop.call_soon_threadsafe(ended.set))
        try:
            await ended.wait()
        except asyncio.CancelledError:
            pipeline().cancel(future)
            # The request must hold the model, and its place in the queue, until no thread is using them.
            await ended.wait()
            raise
        if submission.started:
            self.metrics.queue_seconds.observe(submission.started - queued)
        if (error := future.exception()) is None:
            return future.result()
        if isinstance(error, HttpError):
            raise error
        # The runtime's own errors say what is wrong with the device, and it is never told a file's name.
        detail = {"message": str(error)[:500]} if type(error).__module__.startswith("onnxruntime") else {}
        log("batch_failed", logging.ERROR, images=len(images), **detail, **traceback_fields(error))
        error.__traceback__ = None
        self.models.request_self_test()
        raise HttpError(500, "inference_failed", "Inference failed. The log has the cause.")


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service
