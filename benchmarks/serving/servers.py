"""Our service and its peers: how each is installed and started. All listen on 127.0.0.1."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import onnxruntime

from benchmarks.serving.client import form_request, tensor_request
from benchmarks.serving.process import Running, free_port, launch
from benchmarks.serving.workload import Workload
from histovote.model.members import served_files
from histovote.runtime.threads import cpu_budget

HISTOVOTE = str(Path(sysconfig.get_path("scripts"), "histovote"))

_PACKAGES = {
    "fastapi": ["fastapi", "uvicorn[standard]", "python-multipart"],
    "litserve": ["litserve==0.2.19", "python-multipart"],
    # With NumPy 2, this Triton corrupts its inputs.
    "triton": ["nvidia-pytriton==0.7.0", "numpy<2"],
}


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


def start(server: Server, work: Workload, environments: Path) -> AbstractContextManager[Running]:
    port = free_port()
    return launch(*_command(server, work, environments, port), port, server.request(work.files["TIFF"][:1]))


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
