"""Running the app as a process: the socket, the log and signals."""

import gc
import ipaddress
import logging
import signal
import socket
from types import FrameType

import uvicorn

from histovote.errors import HistovoteError
from histovote.service.app import create_app
from histovote.service.monitoring.logs import json_logs, log
from histovote.service.process.allocator import set_malloc_thresholds
from histovote.service.process.connection import KEEP_ALIVE_SECONDS, Connection
from histovote.service.service import Service
from histovote.service.settings import Settings


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Service) -> None:
        super().__init__(config)
        self._service = service

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Finish the requests in flight, and then exit with 0. A second Ctrl+C doesn't wait."""
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = self._service.stopping = True


def run(settings: Settings) -> None:
    """Serve until SIGTERM or Ctrl+C."""
    with json_logs(settings.log_level), _listen(settings.host, settings.port) as listener:
        set_malloc_thresholds()
        app = create_app(settings)
        config = uvicorn.Config(
            app,
            http=Connection,
            # uvloop accepts one connection in each turn, so a burst of uploads kept a probe waiting for seconds.
            loop="asyncio",
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            root_path=settings.root_path.rstrip("/"),
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_lame_duck=settings.shutdown_delay,
        )
        address, port = listener.getsockname()[:2]
        if settings.api_key is None and not ipaddress.ip_address(address).is_loopback:
            log("no_api_key", logging.WARNING, message="Whoever can reach this port can use the service.")
        # Collections would otherwise walk every imported object, again and again, with all requests waiting.
        gc.freeze()
        log("listening", url=f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}")
        _Server(config, app.state.service).run([listener])
        log("stopped")


def _listen(host: str, port: int) -> socket.socket:
    """Take the port before the model loads, so that a port in use fails at once and early clients just wait."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise HistovoteError(
            "cannot_listen", f"Can't listen on {host}, port {port}: {error.strerror}. Use another --port or --host."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
