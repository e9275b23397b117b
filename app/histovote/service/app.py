"""The FastAPI application."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from histovote.errors import HistovoteError
from histovote.service.middleware import RequestMiddleware, handle_error
from histovote.service.models.cache import ModelCache
from histovote.service.monitoring.metrics import Metrics
from histovote.service.routes import docs, embed, explain, health, models, no_workspace, page, predict, preview
from histovote.service.routes.v2 import endpoints
from histovote.service.routes.v2.tensors import InferRequest
from histovote.service.service import Service
from histovote.service.settings import Settings


class _App(FastAPI):
    def build_middleware_stack(self) -> ASGIApp:
        service: Service = self.state.service
        return RequestMiddleware(super().build_middleware_stack(), service.settings, service.metrics)

    def openapi(self) -> dict[str, Any]:
        schema = super().openapi()
        docs.add_record(schema, InferRequest)
        if self.state.service.settings.api_key is not None:
            docs.add_security(schema)
        return schema


def create_app(settings: Settings) -> FastAPI:
    """The app of a service in one process, with its default model loaded and warm."""
    metrics = Metrics()
    models = ModelCache(settings, metrics)
    return build_app(Service(settings, models, metrics), job_runner(settings, models))


def job_runner(settings: Settings, models: ModelCache) -> AbstractAsyncContextManager[None]:
    """Takes the workspace now, if there is one, and runs its jobs for the block."""
    if not settings.workspace:
        return nullcontext()
    from histovote.service.jobs.runner import Runner

    return Runner(settings, models).running()


def build_app(service: Service, *running: AbstractAsyncContextManager[None]) -> FastAPI:
    """`app.state.service` is the service. What is `running` lasts as long as the app: jobs, and workers."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            for each in (service.models.running(), *running):
                await stack.enter_async_context(each)
            yield

    app = _App(
        title="histovote",
        version=version("histovote"),
        description="Classifies H&E histopathology tiles with an ensemble of CNNs. For research, not diagnosis.",
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        # A redirect would be built from the Host header, and most clients drop an upload when they follow one.
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        # FastAPI would otherwise report requests to any OpenTelemetry exporter that the environment sets up.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.service = service
    for kind in (HistovoteError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, handle_error)
    for group in (predict, explain, embed, preview, models, health, endpoints, page):
        app.include_router(group.router)
    for router in _job_routers() if service.settings.workspace else [no_workspace.router]:
        app.include_router(router)
    docs.mount_assets(app)
    return app


def _job_routers() -> list[APIRouter]:
    from histovote.service.routes.jobs import cohort, labels, slides, training, viewer

    # The last route of `slides` matches any name below a slide.
    return [viewer.router, labels.router, cohort.router, slides.router, training.router]
