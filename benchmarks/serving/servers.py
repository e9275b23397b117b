"""Installs, starts and stops our service and its peers. All listen on 127.0.0.1, with telemetry off."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnxruntime
import psutil

from benchmarks.serving.client import connect, exchange, form_request, tensor_request
from benchmarks.serving.workload import Workload
from histovote.model.engine import served_files
from histovote.model.threads import cpu_budget

HISTOVOTE = str(Path(sysconfig.get_path("scripts"), "histovote"))

_PACKAGES = {
    "fastapi": ["fastapi", "uvicorn[standard]", "python-multipart"],
    "litserve": ["litserve==0.2.19", "python-multipart"],
    # With NumPy 2, this Triton corrupts its inputs.
    "triton": ["nvidia-pytriton==0.7.0", "numpy<2"],
}
_NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "OTEL_SDK_DISABLED": "true", "DO_NOT_TRACK": "1"}


@dataclass(frozen=True)
class Server:
    title: str
    path: str
    peer: str | None = None
    tuned: bool = True
    """Whether it runs the graphs that we serve, rather than the float32 ones."""

    def request(self, files: Sequence[bytes]) -> bytes:
        return (tensor_request if self.peer == "triton" else form_request)(self.path, files)


SERVERS = {
    "ours": Server("histovote", "/api/v1/predict"),
    "cascade": Server("histovote, cascade", "/api/v1/predict?cascade=true"),
    "fastapi": Server("FastAPI, float", "/predict", "fastapi", tuned=False),
    "litserve": Server("LitServe, float", "/predict", "litserve", tuned=False),
    "triton": Server("Triton, float", "/v2/models/ensemble/infer", "triton", tuned=False),
    "fastapi-tuned": Server("FastAPI, our graphs", "/predict", "fastapi"),
    "litserve-tuned": Server("LitServe, our graphs", "/predict", "litserve"),
    "triton-tuned": Server("Triton, our graphs", "/v2/models/ensemble/infer", "triton"),
}


def install(peer: str, environments: Path) -> Path:
    """The Python of the peer's own environment, which is made once."""
    folder = environments.resolve() / peer
    packages = [*_PACKAGES[peer], f"onnxruntime=={onnxruntime.__version__}", "pillow"]
    python, stamp = folder / "bin/python", folder / "installed.txt"
    if not stamp.exists() or stamp.read_text().split() != packages:
        print(f"Installing {peer} into {folder}", flush=True)
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        subprocess.run(
            [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *packages], check=True
        )
        stamp.write_text("\n".join(packages))
    return python


@dataclass(frozen=True)
class Running:
    port: int
    pid: int
    ready_seconds: float
    """From the start of the process to its first answer to a tile."""

    def peak_megabytes(self) -> float:
        """The sum of each process's largest resident size."""
        family = [self.pid, *(child.pid for child in psutil.Process(self.pid).children(recursive=True))]
        lines = [line for pid in family for line in Path(f"/proc/{pid}/status").read_text().splitlines()]
        return sum(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e6


@contextlib.contextmanager
def start(server: Server, work: Workload, environments: Path) -> Iterator[Running]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command, variables = _command(server, work, environments, port)
    first_request = server.request(work.files["TIFF"][:1])
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as output:
        started = time.perf_counter()
        process = subprocess.Popen(
            command,
            env=os.environ | _NO_TELEMETRY | variables,
            cwd=folder,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            while not _answers(port, first_request):
                if process.poll() is not None or time.perf_counter() > started + 60:
                    raise RuntimeError(f"{server.title} did not start:\n{log.read_text()[-2000:]}")
                time.sleep(0.02)
            yield Running(port, process.pid, time.perf_counter() - started)
        finally:
            _stop(process)


def _command(server: Server, work: Workload, environments: Path, port: int) -> tuple[list[str], dict[str, str]]:
    if server.peer is None:
        return [HISTOVOTE, "serve", "--host", "127.0.0.1", "--port", str(port), *work.model_options], {}
    folder, card = work.version.folder.resolve(), work.card
    floats = [folder / member.graphs["float32"].file for member in card.members]
    files = [str(file) for file in (served_files(folder, card, "cpu") if server.tuned else floats)]
    settings = {"port": port, "cores": cpu_budget(), "classes": card.classes, "tile_size": card.tile_size}
    # Triton's Python backend loads libpython by name.
    libraries = os.pathsep.join(filter(None, [f"{sys.base_prefix}/lib", os.environ.get("LD_LIBRARY_PATH")]))
    script = Path(__file__).resolve().with_name("peers") / f"serve_{server.peer}.py"
    variables = {"PEER": json.dumps(settings | {"files": files}), "LD_LIBRARY_PATH": libraries, "PYTHONPATH": ""}
    return [str(install(server.peer, environments)), str(script)], variables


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
