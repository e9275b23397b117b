"""Uvicorn, set up for the service."""

import gc
import signal
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn
from fastapi import FastAPI

from histovote.service.process.connection import KEEP_ALIVE_SECONDS, Connection
from histovote.service.service import Service


class HttpServer(uvicorn.Server):
    def __init__(self, app: FastAPI, started: Callable[[], None]) -> None:
        """`started` is called once it takes connections and handles signals."""
        self._service: Service = app.state.service
        self._on_started = started
        settings = self._service.settings
        config = uvicorn.Config(
            app,
            http=Connection,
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
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        # Collections would otherwise walk every imported object, again and again, with all requests waiting.
        gc.freeze()
        self._on_started()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Finish the requests in flight, and then exit with 0. A second Ctrl+C doesn't wait."""
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = self._service.stopping = True
