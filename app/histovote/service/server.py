"""`histovote serve`: take the port, load the default model, and serve from this process or from workers."""

import ipaddress
import logging
import socket
from functools import partial
from typing import cast

from histovote.errors import HistovoteError, UsageError
from histovote.service.allocator import set_malloc_thresholds
from histovote.service.app import build_app, service_tasks
from histovote.service.http_server import HttpServer
from histovote.service.model_cache import ModelCache
from histovote.service.monitoring import json_logs, log
from histovote.service.service import Service
from histovote.service.settings import Settings
from histovote.service.workers import SUPPORTED, Supervisor, default_workers


def run(settings: Settings) -> None:
    """Serve until SIGTERM or Ctrl+C."""
    if (settings.workers or 1) > 1 and not SUPPORTED:
        raise UsageError("bad_workers", "More than one worker needs Linux. Leave out --workers, or use Docker.")
    with json_logs(settings.log_level), _listen(settings.host, settings.port) as listener:
        set_malloc_thresholds()
        service = Service(settings)
        running = service_tasks(service)
        workers = settings.workers or default_workers(service.models.default)
        started = partial(_log_start, settings, listener, workers)
        if workers > 1:
            supervisor = Supervisor(service, cast(ModelCache, service.models), workers)
            server = HttpServer(build_app(service, *running, supervisor.running()), started, supervisor.protocol())
            server.on_signal = supervisor.stop
        else:
            server = HttpServer(build_app(service, *running), started)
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
