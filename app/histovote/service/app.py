"""The FastAPI application, and `histovote serve`, which runs it in this process or with workers."""

import ipaddress
import logging
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.staticfiles import StaticFiles

from histovote.errors import HistovoteError, UsageError, command_line
from histovote.service.allocator import set_malloc_thresholds
from histovote.service.errors import HttpError
from histovote.service.http_server import HttpServer
from histovote.service.middleware import KEY_HEADER, STATIC, RequestMiddleware, handle_error, is_public
from histovote.service.monitoring import json_logs, log
from histovote.service.routes import images, page, status, v2
from histovote.service.service import Service
from histovote.service.settings import Settings
from histovote.service.workers import SUPPORTED, Supervisor, default_workers


def create_app(settings: Settings) -> FastAPI:
    """The app, with its workspace taken and its default model loaded."""
    service = Service(settings)
    background = [service.models.running()]
    if settings.workspace:  # It comes first, since it may have promoted another default.
        from histovote.service.jobs.runner import Runner

        background.append(Runner(settings, service.models).running())
    service.models.load_default()
    service.background += background
    return app_for(service)


def app_for(service: Service) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            for each in service.background:
                await stack.enter_async_context(each)
            yield

    settings = service.settings
    app = FastAPI(
        title="histovote",
        version=version("histovote"),
        description="Classifies H&E histopathology tiles with an ensemble of CNNs. For research, not diagnosis.",
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        # A redirect would be built from the Host header, and most clients drop an upload when they follow one.
        redirect_slashes=False,
        # FastAPI would otherwise report requests to any OpenTelemetry exporter that the environment sets up.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.service = service
    app.add_middleware(RequestMiddleware, settings, service.metrics)
    for kind in (RequestValidationError, HTTPException):  # FastAPI would answer these in its own words.
        app.add_exception_handler(kind, handle_error)
    routers = [images.router, status.router, v2.router, page.router]
    for router in routers + (_job_routers(app, settings) if settings.workspace else [_no_workspace()]):
        app.router.routes += router.routes  # `include_router` would put four more layers round each request.
    app.mount(f"{STATIC}swagger", StaticFiles(packages=[("fastapi_offline", "static")]))  # So /docs needs no network.
    app.openapi = partial(_openapi, app.openapi, settings)  # type: ignore[method-assign]
    return app


def _openapi(generate: Callable[[], dict[str, Any]], settings: Settings) -> dict[str, Any]:
    """Add a body that FastAPI doesn't know of, and which operations need the key, so that the page sends it."""
    schema, infer = generate(), v2.InferRequest.model_json_schema(ref_template="#/components/schemas/{model}")
    schema["components"]["schemas"] |= {**infer.pop("$defs"), "InferRequest": infer}
    if settings.api_key is not None:
        schemes = schema["components"]["securitySchemes"] = {
            "ApiKey": {"type": "apiKey", "in": "header", "name": KEY_HEADER},
            "Bearer": {"type": "http", "scheme": "bearer", "description": "The same key. One of the two is enough."},
        }
        for path, operations in schema["paths"].items():
            for operation in () if is_public(path) else operations.values():
                operation["security"] = [{name: []} for name in schemes]
    return schema


def _job_routers(app: FastAPI, settings: Settings) -> list[APIRouter]:
    from histovote.service.jobs.workspace import Workspace
    from histovote.service.routes.jobs import cohort, corrections, slides, viewer

    app.state.workspace = Workspace.of(settings)
    app.state.open_slides = viewer.OpenSlides(app.state.workspace)
    # The last route of `slides` matches any name below a slide.
    return [viewer.router, corrections.router, cohort.router, slides.router]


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


def run(settings: Settings) -> None:
    """Serve until SIGTERM or Ctrl+C."""
    if (settings.workers or 1) > 1 and not SUPPORTED:
        raise UsageError("bad_workers", "More than one worker needs Linux. Leave out --workers, or use Docker.")
    with json_logs(settings.log_level), _listen(settings.host, settings.port) as listener:
        set_malloc_thresholds()
        service = (app := create_app(settings)).state.service
        workers = settings.workers or default_workers(service.models.default)
        started = partial(_log_start, settings, listener, workers)
        if workers > 1:
            supervisor = Supervisor(service, workers)
            server = HttpServer(app, started, supervisor.protocol())
            server.on_signal = supervisor.stop
        else:
            server = HttpServer(app, started)
        with command_line(active=False):  # From here on, errors go to clients.
            server.run([listener])
        log("stopped")


def _log_start(settings: Settings, listener: socket.socket, workers: int) -> None:
    address, port = listener.getsockname()[:2]
    if settings.api_key is None and not ipaddress.ip_address(address).is_loopback:
        log("no_api_key", logging.WARNING, message="Whoever can reach this port can use the service.")
    host = f"[{address}]" if ":" in address else address
    log("listening", url=f"http://{host}:{port}", workers=workers)


def _listen(host: str, port: int) -> socket.socket:
    """Take the port before the model loads, so that a port in use fails at once and early clients just wait."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        cause = f"Can't listen on {host}, port {port}: {error.strerror}. Use another --port or --host."
        raise HistovoteError("cannot_listen", cause) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
