"""The FastAPI application."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from importlib.metadata import version
from typing import Any, cast

from fastapi import APIRouter, FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from histovote.errors import HistovoteError
from histovote.service.errors import HttpError
from histovote.service.middleware import RequestMiddleware, handle_error
from histovote.service.model_cache import ModelCache
from histovote.service.routes import docs, health, images, models, page, v2
from histovote.service.service import Service
from histovote.service.settings import Settings


class _App(FastAPI):
    service: Service

    def build_middleware_stack(self) -> ASGIApp:
        return RequestMiddleware(super().build_middleware_stack(), self.service.settings, self.service.metrics)

    def openapi(self) -> dict[str, Any]:
        schema = super().openapi()
        docs.add_record(schema, v2.InferRequest)
        if self.service.settings.api_key is not None:
            docs.add_security(schema)
        return schema


def create_app(settings: Settings) -> FastAPI:
    """The app of a service in one process, with its default model loaded and warm."""
    return build_app(service := Service(settings), *service_tasks(service))


def service_tasks(service: Service) -> list[AbstractAsyncContextManager[None]]:
    """What the main process does between requests. It takes the workspace now, if there is one."""
    following = cast(ModelCache, service.models).running()
    if not service.settings.workspace:
        return [following]
    from histovote.service.jobs.runner import Runner

    return [following, Runner(service.settings, service.models).running()]


def build_app(service: Service, *running: AbstractAsyncContextManager[None]) -> FastAPI:
    """`app.state.service` is the service. What is `running` lasts as long as the app."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            for each in running:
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
    app.service = app.state.service = service
    for kind in (HistovoteError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, handle_error)
    for group in (images, models, health, v2, page):
        app.include_router(group.router)
    for router in _job_routers() if service.settings.workspace else [_no_workspace()]:
        app.include_router(router)
    docs.mount_assets(app)
    return app


def _job_routers() -> list[APIRouter]:
    from histovote.service.routes.jobs import cohort, labels, slides, training, viewer

    # The last route of `slides` matches any name below a slide.
    return [viewer.router, labels.router, cohort.router, slides.router, training.router]


def _no_workspace() -> APIRouter:
    """What those routes answer when the service has no workspace."""

    async def refuse() -> None:
        cause = "The service keeps no slides or labels unless it has a folder for them. Start it with --workspace DIR."
        raise HttpError(409, "no_workspace", cause)

    router = APIRouter(prefix="/api/v1", include_in_schema=False)
    for name in (
        *("revision", "slides", "slide-folder", "study", "cohort", "cohort{table}csv"),
        *("labels", "labels.csv", "labels.zip", "training", "versions", "promotion"),
    ):
        for path in (f"/{name}", f"/{name}/{{rest:path}}"):
            router.add_api_route(path, refuse, methods=["GET", "POST", "PUT", "PATCH", "DELETE"])
    return router
