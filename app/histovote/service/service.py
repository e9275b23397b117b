"""The parts that routes share, and the way from a request's images to their results."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractContextManager, asynccontextmanager

from starlette.requests import Request

from histovote.arrays import Pixels
from histovote.errors import InputError
from histovote.model.integrity import self_test
from histovote.model.model import Model
from histovote.model.results import Result, failed
from histovote.registry import Registry
from histovote.service.admission import Admission, Reservation
from histovote.service.batcher import Batcher
from histovote.service.images import Job, Options
from histovote.service.middleware import add_log_fields
from histovote.service.model_cache import ModelCache
from histovote.service.model_loader import ModelLoader
from histovote.service.monitoring.logs import log
from histovote.service.monitoring.metrics import Metrics
from histovote.service.regions import Regions, count_pixels
from histovote.service.settings import MB, Settings
from histovote.service.uploads import declared_length, while_connected

_GPU_CHECK_SECONDS = 10
_HUNG_SECONDS = 60

Named = tuple[str | None, bytes | Pixels]
"""An image, encoded or not, after its name."""


class Service:
    def __init__(self, settings: Settings) -> None:
        """Load the default model, or raise why it can't be."""
        self.settings = settings
        self.registry = Registry(settings.registry)
        self.metrics = Metrics()
        self.admission = Admission(settings.queue_mb * MB, settings.queue_tiles)
        loader = ModelLoader(self.registry, settings.device, self.metrics)
        self.models = ModelCache(loader, settings.ref, settings.model_memory_mb * MB, self.metrics)
        self.batcher = Batcher(self.models.default.device, self.metrics)
        self.regions = Regions()
        self.stopping = False
        self.needs_self_test = False
        """Set when inference fails outside the batcher, to have the device tested."""
        self._fault: str | None = None
        self.metrics.queue_tiles.set_function(lambda: self.admission.tiles.used)
        self.metrics.queue_bytes.set_function(lambda: self.admission.bytes.used)
        self.metrics.ready.set_function(lambda: self.not_ready_reason is None)

    @property
    def not_ready_reason(self) -> str | None:
        """Why no more requests should be sent here. A full queue is no reason: it empties by itself."""
        return "The service is shutting down." if self.stopping else self._fault

    def admit(self, request: Request) -> AbstractContextManager[Reservation]:
        """Refuse a request before its body is read, or hold its place for the block."""
        return self.admission.admit(declared_length(request, self.settings))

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
        self, model: Model, images: Sequence[Named], options: Options, reservation: Reservation
    ) -> list[Result]:
        """A result for each image, in order."""
        job = Job(model, ((index, *image) for index, image in enumerate(images)), options, reservation)
        results = sorted(await self.batcher.run(job), key=lambda result: result.index)
        regions = deque(
            (index, name, data)
            for index, ((name, data), result) in enumerate(zip(images, results, strict=True))
            if result.error and result.error.code == "too_large" and isinstance(data, bytes)
        )
        if regions:
            for result in await self._classify_regions(model, regions, options, reservation):
                results[result.index] = result
        self.metrics.count_results(model.card, results)
        return results

    async def _classify_regions(
        self, model: Model, regions: deque[tuple[int, str | None, bytes]], options: Options, reservation: Reservation
    ) -> list[Result]:
        """Two at a time, so that one is decoded while the other is scored."""
        reservation.expect_pixels(await asyncio.to_thread(count_pixels, [data for _, _, data in regions]))
        results: list[Result] = []

        async def classify(index: int, name: str | None, data: bytes) -> list[Result]:
            try:
                async with self.regions.decode(data, reservation) as picture:
                    return await self.batcher.run(Job(model, [(index, name, picture)], options, reservation))
            except InputError as error:
                return [failed(index, name, error)]

        async def work() -> None:
            while regions:
                results.extend(await classify(*regions.popleft()))

        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(work())
                group.create_task(work())
        except ExceptionGroup as errors:
            # A job holds its error, whose traceback holds the job. The middleware breaks that cycle for the first only.
            for other in errors.exceptions[1:]:
                other.__traceback__ = None
            raise errors.exceptions[0] from None
        return results

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Follow the registry and watch the device."""
        seconds = self.settings.poll_interval
        tasks = [asyncio.create_task(self.models.follow(seconds)), asyncio.create_task(self._watch_device())]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()

    async def _watch_device(self) -> None:
        """Test the default model after any fault, while it fails, and now and then on a GPU, which can go when idle."""
        faults, checked = 0, time.monotonic()
        while True:
            await asyncio.sleep(0.25)
            due = self.models.default.device == "cuda" and time.monotonic() - checked > _GPU_CHECK_SECONDS
            if due or self._fault or self.needs_self_test or faults != self.batcher.faults:
                faults, self.needs_self_test = self.batcher.faults, False
                await self._check_device()
                checked = time.monotonic()

    async def _check_device(self) -> None:
        async with self.models.use(self.models.default_ref) as model:
            test = asyncio.get_running_loop().run_in_executor(None, self_test, model.engine, model.card)
            if not (await asyncio.wait([test], timeout=_HUNG_SECONDS))[0]:
                self._report(f"The {model.device} device does not answer.")
            try:
                await test
            except Exception as error:
                self._report(f"The model fails its self-test on the {model.device} device.", cause=str(error)[:500])
            else:
                self._report(None)

    def _report(self, fault: str | None, **detail: str) -> None:
        if fault and fault != self._fault:
            log("device_lost", logging.ERROR, message=fault, **detail)
        elif self._fault and not fault:
            log("device_recovered")
        self._fault = fault


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service
