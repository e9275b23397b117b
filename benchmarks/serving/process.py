"""Starts a server, with telemetry off, and stops it with all that it started."""

import contextlib
import os
import signal
import socket
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.serving.client import connect, exchange

HISTOVOTE = str(Path(sysconfig.get_path("scripts"), "histovote"))

_NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "OTEL_SDK_DISABLED": "true", "DO_NOT_TRACK": "1"}


@dataclass(frozen=True)
class Running:
    port: int
    pid: int
    ready_seconds: float
    """From the start of the process to its first answer to a tile."""

    def megabytes(self) -> float:
        """The resident memory of all its processes. Pages that they share count once."""
        return sum(process.memory_full_info().pss for process in self._processes()) / 1e6

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self._processes())

    def _processes(self) -> list[psutil.Process]:
        return [parent := psutil.Process(self.pid), *parent.children(recursive=True)]


def checkout_variables(checkout: Path | None) -> dict[str, str]:
    """What makes `histovote` run the code of another checkout."""
    return {"PYTHONPATH": f"{checkout.resolve()}/app:{checkout.resolve()}/training"} if checkout else {}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def launch(command: Sequence[str], variables: dict[str, str], port: int, first_request: bytes) -> Iterator[Running]:
    """Runs `command` in an empty folder, and waits until it answers `first_request`."""
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as output:
        started = time.perf_counter()
        process = subprocess.Popen(
            command,
            env=os.environ | _NO_TELEMETRY | variables,
            cwd=folder,
            stdout=output,
            stderr=output,
        )
        try:
            while not _answers(port, first_request):
                if process.poll() is not None or time.perf_counter() > started + 60:
                    raise RuntimeError(f"{command} did not start:\n{log.read_text()[-2000:]}")
                time.sleep(0.02)
            yield Running(port, process.pid, time.perf_counter() - started)
        finally:
            _stop(process)


def _answers(port: int, request: bytes) -> bool:
    try:
        with connect(port) as connection:
            exchange(connection, request)
    except ConnectionError:
        return False
    return True


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Peers start processes of their own, and Triton needs the interrupt to free its shared memory."""
    family = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
    process.send_signal(signal.SIGINT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(6)
    process.kill()
    process.wait()
    for child in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
